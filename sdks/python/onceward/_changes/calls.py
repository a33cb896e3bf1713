"""One call of a tool that has a context."""

import asyncio
import collections
import contextlib
import contextvars
import json
import time
from collections.abc import Awaitable, Callable, Generator, Iterator
from dataclasses import dataclass, field
from typing import Any

from .._context import Drive, InCall, current, in_agent, is_in_call, refuse, setting
from .._errors import Invalid, NotFound, Stopped
from .._findings import Happened
from .._ignored import SCALARS
from .._modes import AWAITING, BLOCKING, Mode, complete
from .._native import Call
from .._outside import Unit
from .._values import Hints, Misfit, Written, decode
from .._values.arrays import digest
from .._values.changed import Changed, Unrecordable, attach, detach
from .._views import read_snapshot
from .backlog import Backlog, group_of, is_left_behind, without_edits
from .carried import carried_over
from .edits import Path, spelt
from .slices import Slicer
from .timeline import Timeline

_Work = Callable[[], Awaitable[Any]]

# The longest that a tool is held back for the others. It only makes their edits easier to tell apart.
_HEAD_START_SECONDS = 0.05
_POLL_SECONDS = 0.002

_collected: contextvars.ContextVar[list[str] | None] = contextvars.ContextVar("onceward.collected", default=None)
_calling: contextvars.ContextVar["_Call | None"] = contextvars.ContextVar("onceward.calling", default=None)


@dataclass
class _Shared:
    """What the calls that have one context share, for as long as this process drives the run."""

    timeline: Timeline
    counts: collections.Counter[str] = field(default_factory=collections.Counter)
    # The turns, items and branches in which tools have been given the context. `None` is the rest of the agent.
    units: set[Unit | None] = field(default_factory=set)
    # The calls that have been made, and have neither been given a recorded outcome nor been told to execute.
    undecided: set[str] = field(default_factory=set)
    # Those that are about to execute, in order.
    queue: list[str] = field(default_factory=list)
    # The call that last started in a thread, and when its head start is over.
    leader: tuple[str, float] = ("", 0)

    @classmethod
    def of(cls, drive: Drive, context: object) -> "_Shared":
        shared: _Shared = drive.contexts.setdefault(id(context), cls(Timeline(context, drive)))
        return shared


class _Call:
    def __init__(self, name: str, call_id: str, context: object, is_shared: bool, reply: object) -> None:
        here = in_agent(name)
        self._name, self._is_shared, self._drive, self._unit = name, is_shared, here.drive, here.unit
        self._label = f"{name} {call_id:.100}"
        self._backlog, self._group = Backlog.of(self._drive), group_of(here, reply, _collected.get() is not None)
        self._arrays: list[tuple[Path, object, bytes]] = []
        self._shared = _Shared.of(self._drive, context)
        self._timeline = self._shared.timeline
        with self._timeline.lock:
            self._shared.counts[self._label] += 1
            self._id = f"{self._label} {self._shared.counts[self._label]}"
            self._shared.units.add(self._unit)
            self._shared.undecided.add(self._id)

    async def catch_up(self, mode: Mode, call: Call) -> None:
        await self._backlog.wait(mode, call, self._name, self._group)

    def execute(self, work: Callable[[], object]) -> object:
        for pause in self._taking_turns(in_thread=True, is_blocking=True):
            time.sleep(pause)
        with self._executing():
            result = work()
        return self._with_changes(result)

    async def execute_async(self, work: Callable[[], Awaitable[object]], in_thread: bool) -> object:
        await AWAITING.settle()
        with contextlib.closing(self._taking_turns(in_thread, is_blocking=False)) as pauses:
            for pause in pauses:
                await asyncio.sleep(pause)
        slicer = Slicer(lambda: self._timeline.slice_of(self._id), self._enter_thread, self._leave_thread)
        with self._executing():
            try:
                result = await (work() if in_thread else slicer.run(work()))
            except asyncio.CancelledError:
                if in_thread:
                    self._leave_thread()
                raise
        return self._with_changes(result)

    def _taking_turns(self, in_thread: bool, is_blocking: bool) -> Generator[float, None, None]:
        """Lets recorded outcomes go first, as they came first, and lets a quick thread end before the next starts."""
        shared, began = self._shared, time.monotonic()
        shared.undecided.discard(self._id)
        shared.queue.append(self._id)
        try:
            if is_blocking and not shared.leader[0]:
                # The threads of this drive's first calls may not all have started yet.
                yield _HEAD_START_SECONDS / 2
            while (
                shared.queue[0] != self._id
                or (shared.undecided and time.monotonic() < began + _HEAD_START_SECONDS)
                or (shared.leader[0] in self._timeline.running and time.monotonic() < shared.leader[1])
            ):
                yield _POLL_SECONDS
            arrays = self._timeline.start(self._id)
            # A change by an earlier attempt of this call must not be forgotten.
            self._arrays = self._arrays or [(path, it, digest(it)) for path, it in arrays.items()]
            if in_thread:
                self._enter_thread()
        finally:
            shared.queue.remove(self._id)

    def _enter_thread(self) -> None:
        if self._id not in self._timeline.threaded:
            self._timeline.threaded.add(self._id)
            self._shared.leader = self._id, time.monotonic() + _HEAD_START_SECONDS

    def _leave_thread(self) -> None:
        self._timeline.left_behind.add(self._id)

    @contextlib.contextmanager
    def _executing(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            try:
                attach(error, self._changes())
            except Invalid as refusal:
                self._refuse(refusal)
                raise Stopped from None
            raise
        except BaseException:
            with contextlib.suppress(Invalid):
                self._timeline.stop(self._id)
            try:
                self._check_arrays()
            except Invalid as refusal:
                # The other edits of an attempt that is cut short are taken back, and this one cannot be.
                self._refuse(refusal)
            raise

    def _check_arrays(self) -> None:
        for path, array, before in self._arrays:
            if digest(array) != before:
                raise Invalid(
                    f"the {type(array).__name__} at {spelt(path)} was changed in place; have the tool work on a copy, "
                    "and put its findings in the context as lists, dicts or bytes"
                )

    def _changes(self) -> Written | None:
        edits = self._timeline.stop(self._id)
        self._check_arrays()
        if not edits:
            return None
        whose = {"run": self._drive.id, "call": self._label, "group": self._group}
        return Written(whose | {"edits": [it.tagged for it in edits]})

    def _with_changes(self, result: object) -> object:
        try:
            changes = self._changes()
        except Invalid as refusal:
            return Unrecordable(self._refuse(refusal))
        return result if changes is None else Changed(result, changes)

    def _refuse(self, refusal: Invalid) -> str:
        """Stops the run. Nothing is recorded of a step, and an effect is known to have happened."""
        why = (
            f"{self._name} changed its context in a way that a replay could not repeat: {refusal}. Keep only data "
            "there, and make clients and connections before the agent runs"
        )
        self._drive.abort(Invalid(why))
        if not (isinstance(where := current.get(), InCall) and where.key):
            raise Stopped
        return why

    async def deliver(self, mode: Mode, call: Awaitable[Any]) -> Any:
        """Makes the recorded `call`, and then the changes that came with its outcome."""
        changes = None
        try:
            with setting(_calling, self):
                outcome = await call
            if not isinstance(outcome, Changed):
                return outcome
            changes = outcome.changes
            return outcome.value
        except Exception as error:
            changes = detach(error)
            raise
        except asyncio.CancelledError:
            self._backlog.given_up(self._label)
            raise
        finally:
            self._shared.undecided.discard(self._id)
            tagged: Any = changes and changes.tagged
            is_carried = tagged and self._is_from_another_turn(tagged)
            if tagged and not is_carried and self._is_shared and not await self._is_own(mode, tagged):
                tagged = None
            try:
                with self._timeline.lock:
                    tagged = carried_over(self._name, self._timeline, tagged) if is_carried else tagged
                    _make(self._timeline, self._id, tagged)
            finally:
                if changes:
                    self._backlog.made(changes.tagged)
            if tagged and self._unit:
                self._refuse_if_outlived(self._unit, {it["stamp"] for it in tagged["edits"]})
            if changes and (collected := _collected.get()) is not None:
                collected.append(json.dumps(tagged or without_edits(changes.tagged)))

    def _is_from_another_turn(self, tagged: Any) -> bool:
        """Whether the call has been given the result of an effect that was left behind in its conversation."""
        if self._drive.turn is None:
            return False
        # A turn is told of only the latest such effects.
        return is_left_behind(self._drive, tagged) or not (self._is_shared or self._is_as_recorded(tagged))

    def _is_as_recorded(self, tagged: Any) -> bool:
        return bool((tagged.get("call"), tagged.get("group")) == (self._label, self._group))

    async def _is_own(self, mode: Mode, tagged: Any) -> bool:
        """A call that a business key gives another call's result has not executed, and so changes nothing."""
        if self._drive.turn is not None and not self._is_as_recorded(tagged):
            # A provider may give the calls of two turns the same id.
            return False
        if tagged["run"] == self._drive.id:
            return bool(tagged.get("call", self._label) == self._label)
        return await _descends(mode, self._drive, tagged["run"])

    def _refuse_if_outlived(self, unit: Unit, stamps: set[int]) -> None:
        """The outcome is on record by now, so once the code has been put right the run goes on from here."""
        is_used_elsewhere = not all(map(unit.contains, list(self._shared.units)))
        for path, target in self._timeline.targets(stamps):
            variable = unit.outside.variable_of(target)
            if variable is not None or is_used_elsewhere:
                held = f", in the variable {variable}" if variable else ""
                refuse(
                    f"{self._name} changed {spelt(path)} in {unit.what}, and that data outlives it{held}. A resume "
                    f"skips what has finished, and so would lack the change; {unit.remedy}"
                )


async def catch_up(mode: Mode, call: Call) -> None:
    """Waits until a tool's `call` has an outcome, or its context has the recorded changes that it must see."""
    if (calling := _calling.get()) is not None:
        await calling.catch_up(mode, call)


def watch_lookup(ask: Callable[[], Any], is_async: bool) -> Callable[[], Any]:
    """If a tool's lookup finds that it happened, what the tool and the lookup have changed goes with that result."""
    if (call := _calling.get()) is None:
        return ask

    def finding(outcome: object) -> object:
        if isinstance(outcome, Changed):
            found = outcome.value
            return Happened(Changed(found.result, outcome.changes)) if isinstance(found, Happened) else found
        return Happened(outcome) if isinstance(outcome, Unrecordable) else outcome

    async def awaiting() -> object:
        return finding(await call.execute_async(ask, in_thread=False))

    return awaiting if is_async else lambda: finding(call.execute(ask))


def watching(
    name: str,
    call_id: str,
    context: object,
    record: Callable[[Callable[[], Any]], Any],
    work: Callable[[], Any],
    *,
    is_shared: bool = False,
    reply: object = None,
) -> Any:
    """Returns `record(work)`, which makes a recorded call, and records with it what `work` changes in `context`.

    `is_shared` is whether the call has a business key, and so may be given another run's outcome. `reply` is any JSON
    that tells the reply which asked for the call from others, and that is the same on a replay.
    """
    if not _can_change(name, context):
        return record(work)
    call = _Call(name, call_id, context, is_shared, reply)

    async def blocking() -> Any:
        return record(lambda: call.execute(work))

    return complete(call.deliver(BLOCKING, blocking()))


async def watching_async(
    name: str,
    call_id: str,
    context: object,
    record: Callable[[_Work], Awaitable[Any]],
    work: _Work,
    *,
    is_shared: bool = False,
    in_thread: bool = False,
    reply: object = None,
) -> Any:
    """`in_thread` is whether `work` only hands a plain function to a thread."""
    if not _can_change(name, context):
        return await record(work)
    call = _Call(name, call_id, context, is_shared, reply)
    return await call.deliver(AWAITING, record(lambda: call.execute_async(work, in_thread)))


def _can_change(name: str, context: object) -> bool:
    """Inside another call nothing is recorded."""
    return not isinstance(context, SCALARS) and not is_in_call(name)


async def _descends(mode: Mode, drive: Drive, ancestor: str) -> bool:
    """Whether the run is `ancestor`, or a fork of it."""
    run: str | None = drive.id
    with contextlib.suppress(NotFound):
        while run is not None and run != ancestor:
            origin = read_snapshot(await mode.wait(drive.store.describe(run, None, 0))).forked_from
            run = (origin and origin["run"]) or None
    return run == ancestor


def _make(timeline: Timeline, call: str | None, tagged: Any) -> None:
    hints = Hints(lambda: type(timeline.context))
    try:
        timeline.end(call, decode(json.dumps(tagged["edits"]), hints) if tagged else [])
    except (Invalid, Misfit) as error:
        refuse(f"the change that a tool made to its context cannot be made again: {error}")


def collecting(is_wanted: bool = True) -> contextlib.AbstractContextManager[Any]:
    """Gives a list, which gets the changes of each call in the `with` block as text for `restore`.

    It is for a framework that resumes from a checkpoint, and so does not make its finished calls again.
    """
    return setting(_collected, [] if is_wanted else None)


def expect_no_replay(drive: Drive, changes: str) -> None:
    """Says that collected changes will be restored, so that no tool waits for their call to be made again."""
    Backlog.of(drive).made(json.loads(changes))


def restore(context: object, changes: str) -> None:
    """Makes changes that were collected. While one process drives the run, none is made twice."""
    drive = in_agent("restore").drive
    _make(_Shared.of(drive, context).timeline, None, json.loads(changes))
    expect_no_replay(drive, changes)

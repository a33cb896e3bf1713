"""Handles on runs. Each operation is written once, for `Run` and `AsyncRun` alike."""

import functools
import json
from collections.abc import AsyncIterator, Iterator, Sequence
from datetime import datetime
from typing import Any, Literal, TypeVar

from . import _feeds, _stalls
from ._call import unwrap
from ._context import refuse_in_agent
from ._costs import Budget, written
from ._drive import answer_of_run
from ._errors import Invalid
from ._feeds import Chunk
from ._findings import Happened, NotHappened
from ._modes import AWAITING, BLOCKING, Mode, blocking, complete
from ._native import Moment, Store
from ._options import Duration, count, millis, text
from ._values import Hints, encode
from ._views import (
    Balance,
    Cancellation,
    Effect,
    Entry,
    Snapshot,
    TreeNode,
    read_balance,
    read_cancellation,
    read_effects,
    read_entries,
    read_snapshot,
    read_tree,
)
from ._wait import Wait

_UNSET: Any = object()
_ALL = 2**62


def _moment(at: int | datetime | None) -> Moment | None:
    if isinstance(at, datetime):
        return Moment.time(max(int(at.timestamp() * 1000 + 1e-3), 0))
    return None if at is None else Moment.seq(count("at", at))


class _Handle:
    """The operations, as coroutines."""

    _mode: Mode

    def __init__(self, store: Store, id: str, left_behind: Sequence[Effect] = ()) -> None:
        self.id = id
        self.left_behind = list(left_behind)
        """On the handle that `fork` or `revert` returns, the effects that came after its starting point."""
        self._store = store

    def __repr__(self) -> str:
        return f"<onceward.Run {self.id!r}>"

    async def _describe(self, at: int | datetime | None = None, calls: int = 0) -> Snapshot:
        return read_snapshot(await self._mode.wait(self._store.describe(self.id, _moment(at), calls)))

    async def _snapshot(self, at: int | datetime | None = None) -> Snapshot:
        """The run's state, calls and waits as they stood just after entry `at`, or at that time, or else now."""
        return await self._describe(at, _ALL)

    async def _state(self, at: int | datetime | None = None) -> Any:
        """The latest checkpoint of its loop as plain JSON, or `None` if it has no loop."""
        return (await self._describe(at)).state

    async def _diff(
        self,
        other: "_Handle | str | None" = None,
        *,
        at: int | datetime | None = None,
        to: int | datetime | None = None,
    ) -> list[dict[str, Any]]:
        """What differs between this run `at` a moment and `other`, or this run, at the moment `to`.

        Each difference has a `path`, and `before` and `after` where there is something there.
        """
        id = text("a run's id", other.id if isinstance(other, _Handle) else other or self.id)
        differences: list[dict[str, Any]] = json.loads(
            await self._mode.wait(self._store.diff(self.id, _moment(at), id, _moment(to)))
        )
        return differences

    async def _result(self, *, timeout: Duration | None = None) -> Any:
        outcome = await self._mode.wait(self._store.outcome(self.id, millis("timeout", timeout)))
        if outcome is None:
            raise TimeoutError(f"run {self.id} has not finished")
        return answer_of_run(self.id, outcome, Hints())

    async def _entries(self, *, start: int = 0, limit: int | None = None) -> list[Entry]:
        """Its journal, from entry `start`. A fork's begins with the entries that it shares with its parent."""
        start, room = count("start", start), _ALL if limit is None else count("limit", limit)
        entries: list[Entry] = []
        while len(entries) < room:
            page = self._store.entries(self.id, start + len(entries), room - len(entries))
            if not (more := read_entries(await self._mode.wait(page))):
                break
            entries += more
        return entries

    async def _settle(self, wait_id: str, finding: Happened[Any] | NotHappened) -> None:
        """Says whether an effect in doubt happened."""
        if not isinstance(finding, Happened | NotHappened):
            raise Invalid(f"a doubt is settled with Happened(result) or NotHappened(), not {finding!r}")
        result = encode(self._store, finding.result, "the result") if isinstance(finding, Happened) else None
        await self._mode.wait(self._store.settle(self.id, text("a wait's id", wait_id), result))

    async def _answer(self, wait_id: str, value: object, *, by: str | None = None, reason: str | None = None) -> None:
        """Answers a question or an approval, perhaps on behalf of `by`. Raises `Conflict` if another answer has won.

        The `reason` goes on record, and for a denial it reaches the agent as `Denied.reason`.
        """
        answer = encode(self._store, value, "the answer")
        by, reason = by and text("by", by), reason and text("reason", reason)
        await self._mode.wait(self._store.answer(self.id, text("a wait's id", wait_id), answer, by, reason))

    async def _signal(self, name: str, value: object = None, *, key: str | None = None) -> int:
        """Sends a signal, which is kept until the agent receives it. Sending it again with the same `key` does nothing.

        Returns the cursor from which `stream` gives whatever the run emits in reply.
        """
        if key is None:
            refuse_in_agent("Run.signal", "use onceward.signal, or give it a key")
        name, signal = text("a signal's name", name), encode(self._store, value, "the signal")
        return await self._mode.wait(
            self._store.signal(self.id, name, signal, None if key is None else text("key", key))
        )

    async def _tree(self, at: int | datetime | None = None) -> list[TreeNode]:
        """The run and its descendants, each before its own children, just after entry `at`, at that time, or now."""
        return read_tree(await self._mode.wait(self._store.tree(self.id, _moment(at))))

    async def _top_up(self, more: Budget | None = None, /, **amounts: Any) -> Balance:
        """Adds a `Budget`, or the `usd`, `tokens`, `calls` and `seconds` given, to the nearest budget over the run."""
        refuse_in_agent("Run.top_up", "call it in an effect")
        if more is not None and amounts:
            raise Invalid("top_up takes a Budget or amounts, and not both")
        request = {"run": self.id, "more": json.loads(written(more or Budget(**amounts)))}
        return read_balance(json.loads(await self._mode.wait(self._store.send("top_up", json.dumps(request)))))

    async def _pause(self, *, reason: str | None = None) -> None:
        """Lets the calls that are executing finish, and starts no new one."""
        refuse_in_agent("Run.pause", "call it in an effect")
        await self._mode.wait(self._store.pause(self.id, reason and text("reason", reason)))

    async def _resume(self, *, keep_recorded: bool = False) -> None:
        """Ends a pause, and hands a run that is stuck or has failed back to workers.

        With `keep_recorded`, the steps so far keep their results even for other arguments.
        """
        refuse_in_agent("Run.resume", "call it in an effect")
        await self._mode.wait(self._store.resume(self.id, bool(keep_recorded)))

    async def _retry(self) -> list[Effect]:
        """Queues a failed run again, even if it has made effects since its failure, such as an apology.

        Returns those effects. They are left behind: the same call gets its recorded result, and is not made again.
        """
        refuse_in_agent("Run.retry", "call it in an effect")
        return read_effects(await self._mode.wait(self._store.retry(self.id)))

    async def _cancel(self, *, reason: str | None = None) -> Cancellation:
        """Ends the run and its descendants, and reports what it had done. No effect begins after this returns."""
        return read_cancellation(await self._mode.wait(self._store.cancel(self.id, reason and text("reason", reason))))

    async def _edit(self, patch: Sequence[dict[str, Any]], *, at: int | None = None) -> list[Effect]:
        """Applies a JSON Patch to the step's result or checkpoint at entry `at`, or else to the latest checkpoint.

        The run goes on from there. Returns the effects that this leaves behind.
        """
        refuse_in_agent("Run.edit", "call it in an effect")
        change = encode(self._store, patch, "the patch")
        return read_effects(
            await self._mode.wait(self._store.edit(self.id, None if at is None else count("at", at), change))
        )

    async def _make_fork(
        self, new_id: str, at: int | datetime | None, changes: dict[str, object], effects: str, undo: bool
    ) -> list[Effect]:
        refuse_in_agent("Run.revert" if undo else "Run.fork", "call it in an effect")
        given = [(kind, encode(self._store, it, f"the {kind}")) for kind, it in changes.items() if it is not _UNSET]
        if len(given) > 1:
            raise Invalid(f"a fork changes one thing, not both {given[0][0]} and {given[1][0]}")
        if effects not in ("ask", "live"):
            raise Invalid(f'effects must be "ask" or "live"; it is {effects!r}')
        change = given[0] if given else None
        fork = self._store.fork(self.id, text("a run's id", new_id), _moment(at), change, (effects == "live", undo))
        return read_effects(await self._mode.wait(fork))


H = TypeVar("H", bound=_Handle)


async def _fork(
    self: H,
    new_id: str,
    *,
    at: int | datetime | None = None,
    answer: object = _UNSET,
    result: object = _UNSET,
    state: object = _UNSET,
    patch: Sequence[dict[str, Any]] = _UNSET,
    effects: Literal["ask", "live"] = "ask",
) -> H:
    """Queues a new run that goes on from entry `at` of this one, and leaves this one as it is.

    It may have another `answer` to the question there, another `result` for the step there, another `state`, or a JSON
    `patch` to either. It repeats none of this run's effects, and asks before any other unless `effects` is "live".
    """
    changes = {"answer": answer, "result": result, "state": state, "patch": patch}
    return type(self)(self._store, new_id, await self._make_fork(new_id, at, changes, effects, False))


async def _revert(self: H, new_id: str, *, to: int | datetime, effects: Literal["ask", "live"] = "ask") -> H:
    """A fork that, when it is run, first undoes the effects after entry `to`, newest first.

    Nothing is undone until then, and those in its `left_behind` whose `undo` is false never are.
    """
    return type(self)(self._store, new_id, await self._make_fork(new_id, to, {}, effects, True))


class Run(_Handle):
    """A handle on one run. Each use of it reads the store afresh."""

    _mode = BLOCKING

    @property
    def status(self) -> str:
        """`queued`, `running`, `waiting`, `completed`, `failed` or `cancelled`."""
        return complete(self._describe()).status

    @property
    def waits(self) -> list[Wait]:
        """Why the run is not moving."""
        return complete(self._describe()).waits

    def result(self, *, timeout: Duration | None = None) -> Any:
        """Waits for whoever drives the run to end it. Raises its error, `Waiting`, `Cancelled` or `TimeoutError`."""
        if millis("timeout", timeout) != 0:
            self._refuse_to_stall("result")
        return unwrap(complete(self._result(timeout=timeout)))

    def stream(self, cursor: int = 0, *, follow: bool = False) -> Iterator[Chunk]:
        """What the run emits after `cursor`, as it is synced.

        It ends when the run does or, unless `follow` is set, when the run waits for a person or a signal.
        """
        self._refuse_to_stall("stream")
        return _feeds.follow(functools.partial(_feeds.next_chunks, self._store, self.id, bool(follow)), cursor)

    def _refuse_to_stall(self, method: str) -> None:
        if _stalls.would_stall(self.id) and self.status not in ("completed", "failed", "cancelled"):
            raise _stalls.refusal(f"Run.{method}", "the handle that rt.aio.get gives")

    tree = blocking(_Handle._tree)
    top_up = blocking(_Handle._top_up)
    state = blocking(_Handle._state)
    snapshot = blocking(_Handle._snapshot)
    diff = blocking(_Handle._diff)
    entries = blocking(_Handle._entries)
    settle = blocking(_Handle._settle)
    answer = blocking(_Handle._answer)
    signal = blocking(_Handle._signal)
    pause = blocking(_Handle._pause)
    resume = blocking(_Handle._resume)
    retry = blocking(_Handle._retry)
    cancel = blocking(_Handle._cancel)
    edit = blocking(_Handle._edit)
    fork = blocking(_fork)
    revert = blocking(_revert)


class AsyncRun(_Handle):
    """The twin of `onceward.Run`. Its `status` and `waits` are methods, to be awaited like the rest."""

    _mode = AWAITING

    async def status(self) -> str:
        return (await self._describe()).status

    async def waits(self) -> list[Wait]:
        return (await self._describe()).waits

    async def result(self, *, timeout: Duration | None = None) -> Any:
        return unwrap(await self._result(timeout=timeout))

    def stream(self, cursor: int = 0, *, follow: bool = False) -> AsyncIterator[Chunk]:
        return _feeds.follow_async(functools.partial(_feeds.next_chunks, self._store, self.id, bool(follow)), cursor)

    tree = _Handle._tree
    top_up = _Handle._top_up
    state = _Handle._state
    snapshot = _Handle._snapshot
    diff = _Handle._diff
    entries = _Handle._entries
    settle = _Handle._settle
    answer = _Handle._answer
    signal = _Handle._signal
    pause = _Handle._pause
    resume = _Handle._resume
    retry = _Handle._retry
    cancel = _Handle._cancel
    edit = _Handle._edit
    fork = _fork
    revert = _revert

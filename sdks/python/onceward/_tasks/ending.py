"""Finishing the work that an agent, a turn, an item or a branch leaves behind, before its end is recorded.

After `create_task(mail())` and `return`, the mail is still to be sent. So the ending waits for each task that is in a
call or may yet make one. It does not wait for one that cannot, such as a heartbeat. If a task may make calls and there
is no end to it in sight, the run is stopped with an error that names the task.

Code does not always show its calls: it may be handed a function later. So a task in the agent's own code gets some time
to end even if it names none. It is then left alone, as it is far more likely to be a listener or a heartbeat.
"""

import asyncio
import contextvars
import time
import types
from dataclasses import dataclass
from typing import Any

from .. import _causes
from .._context import Drive, InAgent, at
from .._errors import Invalid, Stopped
from .._groups import Group, Member, runner
from .._modes import BLOCKING, Mode, complete
from .._native import Place
from .._outside import Unit
from .code import frames_of, is_endless, is_own, leads_to_work, module_of, outside_bind
from .failures import note_failures
from .idle import place_of
from .timers import Timer
from .waiting import For, timer_of, waits_for

# How far the work may go. These are counts, so that a replay comes to the same end.
_MOST_CALLS = 1000
_MOST_PAUSES = 25
# The longest plain sleep, and the longest time without a call, that an ending waits through.
_PATIENCE_SECONDS = 10.0
# How long a task that names no call may go round its loop before it is taken for a heartbeat.
_HEARTBEAT_SECONDS = 1.0
# How long a function from `bind` that something still holds gets to begin: for the first time, and again.
_TO_BEGIN_SECONDS = {False: 1.0, True: 0.05}
_LONGEST_POLL_SECONDS = 0.05


class inside:
    """Runs the code of a unit, or of the agent itself, and then finishes what that has left behind."""

    def __init__(self, mode: Mode, outer: InAgent, place: Place, unit: Unit | None = None) -> None:
        self._mode, self._drive, self._unit = mode, outer.drive, unit
        self._group = Group(outer.group) if unit else outer.group
        self._at = at(InAgent(outer.drive, place, unit, self._group))
        self._is_new_thread = isinstance(who := runner(), int) and unit is not None and who != outer.group.runner
        self._group.runner = who
        if unit and unit.index is not None and not isinstance(who, int) and who in outer.group.tasks:
            outer.group.tasks[who].unit = self._group

    def __enter__(self) -> None:
        self._at.__enter__()
        if self._is_new_thread:
            self._drive.group.threads.add(self._group.runner)

    async def __aenter__(self) -> None:
        self.__enter__()

    def __exit__(self, kind: object, error: BaseException | None, *_: object) -> None:
        complete(self.__aexit__(kind, error))

    async def __aexit__(self, kind: object, error: BaseException | None, *_: object) -> None:
        group, unit = self._group, self._unit
        self._at.__exit__()
        try:
            if error is not None and not isinstance(error, Exception):
                group.detach()
            elif (group.tasks or group.guests or group.timers or group.bound) and not self._is_left_to_a_retry(error):
                what = unit.what if unit else "the agent"
                await finish(self._mode, self._drive, group, what, is_failing=kind is not None and unit is None)
            else:
                note_failures(self._drive, group)
            group.has_returned = kind is None and unit is not None
        finally:
            if self._is_new_thread:
                self._drive.group.threads.discard(group.runner)

    def _is_left_to_a_retry(self, error: Exception | None) -> bool:
        """A run that fails because a step did can be run again, unless an effect begins after that failure. So its
        tasks are finished first only if one of them is half way through its effects."""
        group = self._group
        if error is None or self._unit or group.guests or not _causes.failed_steps([error], self._drive):
            return False
        return not any(it.has_acted for task, it in group.tasks.items() if task is not group.runner and not task.done())


async def finish(mode: Mode, drive: Drive, group: Group, what: str, *, is_failing: bool = False) -> None:
    """`is_failing` is whether the run is about to fail. Its own error then says more than one about an endless task."""
    await _wait_for_work(mode, drive, group, what, is_failing)
    if group.watched:
        await mode.settle()
        note_failures(drive, group)


async def _wait_for_work(mode: Mode, drive: Drive, group: Group, what: str, is_failing: bool) -> None:
    ending, poll = _Ending(drive, group, is_failing), 0.001
    group.late_calls = 0
    while True:
        if ending.tasks():
            await mode.settle()
        try:
            if not ending.has_work():
                if not ending.tasks():
                    return
                # A task may have ended a moment ago, and the one that waits for it not have heard yet.
                await mode.settle()
                if not ending.has_work():
                    return
        except _Endless as endless:
            if is_failing:
                return
            remedy = "await it or cancel it first"
            drive.abort(Invalid(f"in run {drive.id}, {what} ended, and left behind {endless}; {remedy}"))
            raise Stopped from None
        await _pause(mode, poll)
        poll = min(poll * 1.5, _LONGEST_POLL_SECONDS)


async def _pause(mode: Mode, seconds: float) -> None:
    if mode is BLOCKING:
        time.sleep(seconds)
        return
    loop = asyncio.get_running_loop()
    over = loop.create_future()
    contextvars.Context().run(loop.call_later, seconds, lambda: None if over.done() else over.set_result(None))
    await over


def unwind(drive: Drive) -> None:
    """Cancels the tasks of a run that has parked or stopped, if they could only go on to a call that would be refused.

    They may hold locks that other runs need. A task that never ends may be serving other runs, and is left alone.
    """
    drive.was_unwound = True
    drive.driver.stop()
    for task in _Ending(drive, drive.group, False).tasks():
        frames = outside_bind(frames_of(task.get_coro()))
        if task not in drive.group.calls and not is_endless(frames) and leads_to_work(drive, frames):
            task.cancel()
        elif task not in drive.group.calls:
            drive.group.tasks[task].has_outlived_run = True


class _Endless(Exception):
    """Describes work that the ending cannot wait for."""


@dataclass
class _Left:
    """A task that was left behind, as it is at one moment."""

    task: "asyncio.Task[Any]"
    member: Member
    waits_for: For
    call: str | None
    timer: Timer | None
    is_endless: bool
    leads_to_work: bool
    # Whether it is waited for though its code may name no call.
    may_end: bool

    @property
    def is_between_units(self) -> bool:
        """Whether it runs a map, a race or a loop, and waits for the driver to say what comes next."""
        return self.waits_for is For.DRIVER and self.call is None

    @property
    def is_helper(self) -> bool:
        """Whether another task could be waiting for it to end."""
        return self.member.origin is not None and not self.is_endless


class _Ending:
    def __init__(self, drive: Drive, group: Group, is_failing: bool) -> None:
        self._drive, self._group, self._is_failing = drive, group, is_failing
        self._runner, self._loop = runner(), asyncio._get_running_loop()
        self._began = self._last_call = time.monotonic()
        self._withdrawn: set[asyncio.Task[Any]] = set()
        # What each task was first seen to await at each place in its code, and those that have come back to a place.
        self._awaited: dict[object, object] = {}
        self._looping: set[asyncio.Task[Any]] = set()

    def tasks(self) -> list["asyncio.Task[Any]"]:
        ours = (self._runner, self._group.runner)
        return [it for it in list(self._group.tasks) if it.get_loop() is self._loop and not (it.done() or it in ours)]

    def has_work(self) -> bool:
        everything, tasks = self._drive.group, self.tasks()
        guests = [it for it in list(self._group.guests) if it != self._runner and not self._is_given_up(it)]
        if (self._group.late_calls or 0) > _MOST_CALLS:
            busy = next((self._name(it) for it in tasks if it in everything.calls), "a task or a thread")
            raise _Endless(f"{busy}, which has not ended after {_MOST_CALLS} more calls")
        if any(everything.calls.get(it) == "work" for it in tasks) or any(it in everything.calls for it in guests):
            self._last_call = time.monotonic()
            return True
        left = [self._look_at(task) for task in tasks]
        # A task that waits for others may go on to a call, so then what they wait for is part of the work.
        awaiting = {
            it.member for it in left if it.leads_to_work and (it.waits_for is For.SIBLING or it.is_between_units)
        }
        for it in left:
            it.leads_to_work |= it.is_helper and not awaiting.isdisjoint(it.member.and_parents())
        working = [it for it in left if self._is_work(it, bool(awaiting))]
        if all(it.is_between_units for it in working) and self._withdraw():
            return True
        silence = time.monotonic() - self._last_call
        if any(it.waits_for in (For.DRIVER, For.TIMER) for it in working) or self._has_timer():
            self._last_call = time.monotonic()
            return True
        if silence > _PATIENCE_SECONDS:
            stuck = [self._name(it.task) for it in working if it.leads_to_work]
            stuck += ["a function from bind"] * len(guests)
            if stuck:
                raise _Endless(f"{stuck[0]}, which may yet make a call but has made none for {_PATIENCE_SECONDS:g} s")
            return self._withdraw()
        held = [is_called for [is_called] in list(self._group.bound.values())]
        return bool(working or guests) or any(silence < _TO_BEGIN_SECONDS[is_called] for is_called in held)

    def _withdraw(self) -> bool:
        """Cancels the waits that lead to nothing, and returns whether there were any."""
        waiting = [it for it in self.tasks() if it in self._drive.group.calls and it not in self._withdrawn]
        self._withdrawn.update(waiting)
        return any([task.cancel() for task in waiting])  # noqa: C419

    def _is_given_up(self, guest: Any) -> bool:
        """Whether it is a thread whose result the agent has stopped waiting for, as after a timeout."""
        return any(future.cancelled() for future in self._drive.group.jobs.get(guest, ()))

    def _look_at(self, task: "asyncio.Task[Any]") -> _Left:
        drive, frames = self._drive, frames_of(task.get_coro())
        own = outside_bind(frames)
        # Inside a bound function it works for whichever run bound that, and is that run's guest.
        waiting = waits_for(drive, task) if len(own) == len(frames) else For.SIBLING
        member, call = self._group.tasks.get(task, Member()), drive.group.calls.get(task)
        # One that has been cancelled is out of its loop, and is cleaning up.
        endless = is_endless(own) and not getattr(task, "cancelling", int)()
        callbacks = [it for it, _ in getattr(task, "_callbacks", None) or ()] if member.origin else []
        leads = member.has_called or leads_to_work(drive, [*own, *callbacks])
        is_unwanted = endless or call or waiting is For.SHARED or self._is_failing or member.is_loser()
        may_end = not is_unwanted and self._is_on_its_way(task, own)
        return _Left(task, member, waiting, call, timer_of(frames), endless, leads, may_end)

    def _is_on_its_way(self, task: "asyncio.Task[Any]", frames: list[types.FrameType]) -> bool:
        """Whether it is in the agent's own code, and has not used up the time that it gets to end."""
        depth = max((n + 1 for n, it in enumerate(frames) if is_own(self._drive, module_of(it))), default=0)
        place, awaited = (task, *((it.f_code, it.f_lasti) for it in frames[:depth])), frames[depth : depth + 1]
        if self._awaited.setdefault(place, awaited) != awaited:
            self._looping.add(task)
        seconds = _HEARTBEAT_SECONDS if task in self._looping else _PATIENCE_SECONDS
        return depth > 0 and time.monotonic() - self._began < seconds

    def _is_work(self, it: _Left, is_awaited: bool) -> bool:
        if it.waits_for is For.SIBLING or (it.waits_for is For.SHARED and it.is_endless):
            return False
        if it.is_between_units:
            return True
        if it.leads_to_work:
            if why := self._why_endless(it):
                raise _Endless(f"{self._name(it.task)}, which {why}")
            return True
        if it.call == "question" and not (it.member.is_loser() or self._is_failing):
            return True
        if it.waits_for is For.NOTHING and it.task in self._withdrawn:
            return True
        if it.may_end and not (it.timer and it.timer.span > _PATIENCE_SECONDS):
            return True
        return is_awaited and it.is_helper and not self._why_endless(it)

    def _why_endless(self, it: _Left) -> str | None:
        if it.is_endless and (it.call or it.timer):
            return "makes calls for ever"
        if it.member.pauses > _MOST_PAUSES:
            return f"has not ended after {_MOST_PAUSES} more pauses"
        if it.timer and it.timer.span > _PATIENCE_SECONDS:
            return f"may make a call after it has slept for {it.timer.span:g} s"
        return "lost a race, and may make a call when its wait ends" if it.call and it.member.is_loser() else None

    def _has_timer(self) -> bool:
        """Whether something like `call_later(1, start_mailing)` is pending."""
        for timer in list(self._group.timers):
            if isinstance(timer, Timer) and timer.loop is self._loop and leads_to_work(self._drive, [timer.action]):
                if timer.span > _PATIENCE_SECONDS or time.monotonic() - self._began > 3 * _PATIENCE_SECONDS:
                    raise _Endless(f"a timer that {timer.origin.split()[0]} set, which may lead to a call")
                return True
        return False

    def _name(self, task: "asyncio.Task[Any]") -> str:
        """A task that is only `ask(…)`, say, is named for the one that started it."""
        tasks = {member: it for it, member in list(self._group.tasks.items())}
        family = [tasks[it] for it in self._group.tasks.get(task, Member()).and_parents() if it in tasks]
        places = (place_of(self._drive, it) for it in family if it is not self._group.runner)
        return f"a task in {next(filter(None, places), getattr(task.get_coro(), '__name__', task.get_name()))}"

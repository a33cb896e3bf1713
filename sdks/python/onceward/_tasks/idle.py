"""Telling the driver whether an agent can still move by itself.

When a replay stands still, the code may have changed, or it may only be slow. The driver gives up on a recorded call
only if the agent is idle, so in doubt the answer is no.
"""

import asyncio
import contextlib
import contextvars
import logging
import threading
from collections.abc import Callable, Iterator

from .._context import Drive
from .._errors import LeaseLost, OncewardError, Stopped
from .._modes import AWAITING, block
from .._outside import package_of
from .code import frames_of, is_endless, is_own, leads_to_work, module_of
from .threads import are_still
from .timers import Timer
from .waiting import For, waits_for

_log = logging.getLogger("onceward")
_SILENCE_SECONDS = 60.0
_STILL = (For.DRIVER, For.TIMER, For.SIBLING)


def is_idle(drive: Drive, loop: asyncio.AbstractEventLoop) -> bool:
    group, now = drive.group, loop.time()
    tasks = [task for task in list(group.tasks) if not task.done() and task.get_loop().is_running()]
    if (
        group.futures - group.futures_in_calls()
        or any(it not in group.calls for it in [*group.guests, *group.threads])
        or [False] in list(group.bound.values())
        or any(task.get_loop() is not loop for task in tasks)
    ):
        return False
    has_timers = any(when > now and not timer.cancelled() for timer, when in list(group.plain_timers.items()))
    if not has_timers and all(waits_for(drive, task) in _STILL for task in tasks):
        return True
    # A client's keep-alive is never still. That does not matter if the agent waits for nothing that it could give.
    bystanders = {task for task in tasks if _is_bystander(drive, task)}
    return all(waits_for(drive, task, bystanders) in _STILL for task in tasks if task not in bystanders)


def _is_bystander(drive: Drive, task: "asyncio.Task[object]") -> bool:
    if task is drive.group.runner or not drive.agent or (awaited := waits_for(drive, task)) in (For.DRIVER, For.TIMER):
        return False
    frames = frames_of(task.get_coro())
    if any(is_own(drive, module_of(frame)) for frame in frames):
        return is_endless(frames) and not leads_to_work(drive, frames)
    if any(package_of(module_of(frame)) == "onceward" for frame in frames):
        return False
    return awaited is For.SIBLING or not leads_to_work(drive, frames)


def answer_from(drive: Drive, loop: asyncio.AbstractEventLoop) -> None:
    """Has `loop` answer the driver's questions, in place of any other loop that a blocking agent has used."""
    current = drive.answering.loop if drive.answering else None
    if current is None or (current is not loop and not current.is_running()):
        let_go(drive)
        drive.note_concurrency()
        drive.answering = contextvars.Context().run(_Answering, drive, loop)


def answer_for_threads(drive: Drive) -> None:
    """Has a thread answer the driver's questions about code that has several, unless an event loop is doing so."""
    drive.note_concurrency()
    current = drive.answering
    # Under a run's first lease there is nothing to replay.
    if drive.driver.epoch != 1 and (current is None or (current.loop and not current.loop.is_running())):
        let_go(drive)
        drive.answering = _AnsweringThread(drive)


def let_go(drive: Drive) -> None:
    """Ends what the run has pending on this event loop, and on any that has stopped."""
    answering, drive.answering, loop = drive.answering, None, asyncio._get_running_loop()
    if answering is not None:
        answering.stop()
    for timer in list(drive.group.timers):
        if isinstance(timer, Timer) and (not timer.loop.is_running() or (drive.is_over and timer.loop is loop)):
            timer.become_plain()


class _AnsweringThread:
    """It ends when the driver halts, or when another takes its place."""

    loop: asyncio.AbstractEventLoop | None = None

    def __init__(self, drive: Drive) -> None:
        self._drive, self._stopped = drive, threading.Event()
        self.stop: Callable[[], object] = self._stopped.set
        threading.Thread(target=contextvars.Context().run, args=(self._answer,), daemon=True).start()

    def _answer(self) -> None:
        driver, group = self._drive.driver, self._drive.group
        with contextlib.suppress(OncewardError, LeaseLost, Stopped):
            while not self._stopped.is_set():
                token = block(driver.stalled())
                driver.idle(token, all(it.done() for it in list(group.tasks)) and are_still(self._drive))


class _Answering:
    def __init__(self, drive: Drive, loop: asyncio.AbstractEventLoop) -> None:
        self._drive, self.loop = drive, loop
        self.stop: Callable[[], object] = lambda: None
        self._listen()

    def _listen(self) -> None:
        self.stop = AWAITING.then(self.loop, self._drive.driver.stalled(), self._asked)

    def _asked(self, result: Callable[[], int]) -> None:
        with contextlib.suppress(OncewardError, Stopped):
            self._look_when_settled(result(), 2)

    def _look_when_settled(self, token: int, times: int) -> None:
        """Once is not enough: a task may have ended a moment ago, and the one that waits for it not have heard yet."""

        def look() -> None:
            answer = is_idle(self._drive, self.loop)
            if answer and times > 1:
                self._look_when_settled(token, times - 1)
            else:
                self._drive.driver.idle(token, answer)
                self._listen()

        self.stop = AWAITING.when_settled(self.loop, look)


@contextlib.contextmanager
def watch(drive: Drive) -> Iterator[None]:
    """Answers for an async agent, and logs where it is if it makes no call for long.

    It may be waiting for something that will never come, such as a shared queue whose task has died.
    """
    loop, group = asyncio.get_running_loop(), drive.group
    timer: asyncio.TimerHandle

    def look(made: int) -> None:
        nonlocal timer
        if group.calls or group.timers or group.calls_made != made:
            timer = loop.call_later(_SILENCE_SECONDS, look, group.calls_made)
        else:
            places = ", ".join(sorted({place_of(drive, task) for task in list(group.tasks)} - {""}))
            _log.warning("run %s has made no call for %g s; it waits in %s", drive.id, _SILENCE_SECONDS, places)

    answer_from(drive, loop)
    timer = contextvars.Context().run(loop.call_later, _SILENCE_SECONDS, look, 0)
    try:
        yield
    finally:
        timer.cancel()


def place_of(drive: Drive, task: "asyncio.Task[object]") -> str:
    """Where in the agent's own code a task is, if it is in any."""
    frames = frames_of(task.get_coro())
    own = [frame for frame in frames if is_own(drive, module_of(frame))]
    if not own:
        return ""
    return f"{own[-1].f_code.co_name} ({own[-1].f_code.co_filename}:{own[-1].f_lineno})"

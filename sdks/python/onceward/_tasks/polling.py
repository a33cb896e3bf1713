"""Refusing a loop of plain sleeps that may be the deadline of a question or a `receive`.

In `while not task.done() and time_left(): await asyncio.sleep(0.05)`, the driver takes the sleeps for a heartbeat, and
parks the run between two of them. The loop would then never reach its deadline, and an approval a week later would pay.
"""

import asyncio
import contextlib
from typing import Any

from .._context import Drive
from .._errors import Invalid, OncewardError, Stopped
from .._groups import Member, Runner
from .code import frames_of, is_endless, module_of


def refuse_if_polling(drive: Drive, sleeper: "asyncio.Task[Any]", origin: str) -> None:
    """`sleeper` waits for a timer that the driver takes for a heartbeat."""
    group = drive.group
    polled = [call for asker, call in list(group.questions.items()) if _may_give_up(drive, sleeper, asker)]
    if not polled:
        return
    # Otherwise an answer could still come, and the next replay would act on it.
    for call in polled:
        with contextlib.suppress(OncewardError, Stopped):
            drive.cancel(call)
    drive.abort(
        Invalid(
            f"in run {drive.id}, {origin} sleeps in a loop while a question, an approval or a receive is open. The "
            "loop would stand still while the run waits, and miss any deadline, so the wait was withdrawn. Await it "
            "instead, with asyncio.wait_for if there is a deadline, or pause with onceward.aio.sleep"
        )
    )


def _may_give_up(drive: Drive, sleeper: "asyncio.Task[Any]", asker: Runner) -> bool:
    """Whether `sleeper` is in a race, has started the task that asks, or holds that task."""
    tasks, frames = drive.group.tasks, frames_of(sleeper.get_coro())
    if sleeper is asker or sleeper not in tasks or is_endless(frames):
        return False
    if tasks[sleeper].is_awaited or any(module_of(frame) == "onceward._first" for frame in frames):
        return True
    if isinstance(asker, int):
        return sleeper is drive.group.runner
    held = [it for frame in frames for it in frame.f_locals.values() if isinstance(it, asyncio.Task)]
    family = set(tasks.get(asker, Member()).and_parents())
    return any(tasks.get(it) in family for it in [sleeper, *held])

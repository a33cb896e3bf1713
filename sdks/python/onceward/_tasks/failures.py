"""Failing a run for an error in one of its tasks that nothing has awaited.

After `create_task(charge())`, asyncio only logs an error in `charge`, and the run would complete as if it had charged.
The agent may still await a task that has failed. So the error counts only once nothing holds the task any more, or the
code that started it has ended.
"""

import asyncio
import functools
import weakref
from collections.abc import Callable
from typing import Any

from .._context import Drive
from .._groups import Group, Member

_OWNER = "_onceward_owner"


def watch_outcome(drive: Drive, future: Any, member: Member) -> None:
    """`future` is a task, or the future of a `gather`."""
    setattr(future, _OWNER, (drive, member))
    if member.origin and member.group:
        member.group.watched[reference := weakref.ref(future, member.group.watched.pop)] = member
        future.add_done_callback = functools.partial(_note_waiter, reference, member)


def _note_waiter(reference: Callable[[], Any], member: Member, callback: Any, **options: Any) -> None:
    """`asyncio.wait` and `as_completed` await a task without taking its error. `gather` passes the error on."""
    if getattr(callback, "__module__", "") == "asyncio.tasks" and not callback.__qualname__.startswith("gather."):
        member.is_awaited = True
    type(future := reference()).add_done_callback(future, callback, **options)


def reporting_errors(plain: Callable[..., None]) -> Callable[..., None]:
    """Wraps the method by which a loop hears that a future has been dropped with an error in it."""

    def call_exception_handler(loop: Any, context: dict[str, Any]) -> None:
        drive, member = getattr(context.get("future"), _OWNER, (None, None))
        if drive and member and (error := context.get("exception")):
            # An agent that goes to wait is unwound before it has awaited everything. Its replay will get there.
            if (drive.was_unwound and not member.has_outlived_run) or isinstance(error, asyncio.CancelledError):
                return
            _fail(drive, member, error)
        plain(loop, context)

    return call_exception_handler


def note_failures(drive: Drive, group: Group) -> None:
    """Call this when the group's code has ended. The run's next `check` raises if one of its errors was missed."""
    for reference, member in list(group.watched.items()):
        # asyncio sets this when a future fails, and clears it when somebody takes the error.
        if (future := reference()) and future._log_traceback:
            _fail(drive, member, future._exception)


def _fail(drive: Drive, member: Member, error: BaseException) -> None:
    def check() -> None:
        raise drive.too_late(
            f"a task that {member.origin} started in run {drive.id} raised {type(error).__name__} while nothing "
            "awaited it; await every task, or catch the error inside it"
        ) from error

    if member.origin and not member.is_awaited and isinstance(error, Exception):
        drive.checks.append(check)

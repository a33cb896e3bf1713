"""Letting other threads and tasks make calls in a run."""

import asyncio
import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar, cast

from . import _strays, _tasks
from ._context import Drive, InAgent, at, current, in_agent
from ._groups import runner
from ._modes import is_async
from ._native import Notifier

P = ParamSpec("P")
T = TypeVar("T")


def bind(function: Callable[P, T]) -> Callable[P, T]:
    """Lets `function` make calls in the current run, from whichever thread it is called on."""
    where, binder, is_called = current.get() or in_agent("bind"), runner(), [False]

    @contextlib.contextmanager
    def in_the_run(caller: object) -> Iterator[None]:
        leave = where.group.add_guest(runner()) if isinstance(where, InAgent) else lambda: None
        is_called[0], cancellations = True, _cancellations()
        try:
            with at(where):
                yield
        except asyncio.CancelledError:
            is_expected = runner() == binder or caller == "concurrent.futures.thread"
            if is_expected or _cancellations() > cancellations or not _has_halted(where.drive):
                raise
            # A queue's worker catches only `Exception`. If it died here, every run that shares it would hang.
            raise where.drive.too_late(f"run {where.drive.id} has stopped or gone to wait") from None
        finally:
            leave()

    def bound(*args: Any, **kwargs: Any) -> Any:
        with in_the_run((caller := sys._getframe().f_back) and caller.f_globals.get("__name__")):
            return function(*args, **kwargs)

    async def bound_async(*args: Any, **kwargs: Any) -> Any:
        with in_the_run(None):
            return await cast(Any, function(*args, **kwargs))

    wrapper = functools.wraps(function)(bound_async if is_async(function) else bound)
    if isinstance(where, InAgent):
        _tasks.answer_for_threads(where.drive)
        where.group.add_bound(wrapper, is_called)
    return cast(Callable[P, T], wrapper)


def _cancellations() -> int:
    return 0 if isinstance(runner(), int) else _strays.cancellations()


def _has_halted(drive: Drive) -> bool:
    halted = drive.driver.halted()
    try:
        return halted.start(Notifier(), 0)
    finally:
        halted.abort()

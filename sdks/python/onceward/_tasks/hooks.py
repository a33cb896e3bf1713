"""Seeing the tasks, timers and threads that an agent starts on an event loop.

asyncio has no hook for timers, so the loops' methods are wrapped, once, when the first run is driven. They are wrapped
on the class, as a blocking agent may start a loop of its own. Outside an agent, each costs one look at `current`.
"""

import asyncio
import contextvars
import functools
import sys
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from .._context import InAgent, current
from .._groups import Member, runner
from .._modes import Shielded
from .failures import reporting_errors, watch_outcome
from .idle import answer_from
from .locks import follow_locks
from .origins import new_member, origin_of, origin_of_timer, starting
from .timers import Timer

# A timer of a century is a way to wait for ever.
_LONGEST_SECONDS = 3e9

_followed: set[type] = set()
_lock = threading.Lock()


def follow() -> None:
    """From now on, what agents start on event loops is noted in their groups."""
    loop, uvloop = asyncio._get_running_loop(), sys.modules.get("uvloop")
    with _lock:
        if not _followed:
            follow_locks(asyncio.Lock)
            follow_locks(asyncio.Semaphore)
            _follow_gathers(vars(asyncio.tasks)["_GatheringFuture"])
        for cls in filter(None, [asyncio.BaseEventLoop, getattr(uvloop, "Loop", None), type(loop) if loop else None]):
            if _followed.isdisjoint(cls.__mro__):
                _followed.add(cls)
                for name, wrap in _WRAPPERS.items():
                    setattr(cls, name, functools.wraps(plain := getattr(cls, name))(wrap(plain)))


def _follow_gathers(cls: Any) -> None:
    plain = cls.__init__

    def __init__(future: Any, *args: Any, **options: Any) -> None:
        plain(future, *args, **options)
        if isinstance(here := current.get(), InAgent):
            watch_outcome(here.drive, future, Member(origin_of(here, sys._getframe(1)), group=here.group))

    cls.__init__ = __init__


def _calling_at(plain: Callable[..., Any]) -> Callable[..., Any]:
    def call_at(loop: Any, when: float, callback: Any, *args: Any, context: Any = None) -> Any:
        if not isinstance(here := current.get(), InAgent):
            return plain(loop, when, callback, *args, context=context)
        as_usual = functools.partial(plain, loop, when, callback, *args, context=context)
        return _set_timer(loop, here, when - loop.time(), functools.partial(callback, *args), context, as_usual)

    return call_at


def _calling_later(plain: Callable[..., Any]) -> Callable[..., Any]:
    def call_later(loop: Any, delay: float, callback: Any, *args: Any, context: Any = None) -> Any:
        if not isinstance(here := current.get(), InAgent):
            return plain(loop, delay, callback, *args, context=context)
        as_usual = functools.partial(plain, loop, delay, callback, *args, context=context)
        return _set_timer(loop, here, delay, functools.partial(callback, *args), context, as_usual)

    return call_later


def _set_timer(loop: Any, here: InAgent, span: float, action: Any, context: Any, as_usual: Callable[[], Any]) -> Any:
    drive = here.drive
    # A LangGraph thread has no agent, and is not replayed in order.
    is_wanted = drive.agent and not drive.is_over and span < _LONGEST_SECONDS and loop.is_running()
    if is_wanted and (origin := origin_of_timer(here, sys._getframe(2))):
        return Timer(loop, here, origin, span, action, context)
    handle = as_usual()
    # One that is set for a call, as when a tool polls for its sibling, can only move that call.
    if (who := runner()) not in drive.group.calls and not isinstance(who, Shielded):
        drive.group.plain_timers[handle] = loop.time() + span
    return handle


def _creating_tasks(plain: Callable[..., Any]) -> Callable[..., Any]:
    def create_task(loop: Any, coro: Any, **options: Any) -> Any:
        context: contextvars.Context | None = options.get("context")
        here = current.get() if context is None else context.get(current)
        if not isinstance(here, InAgent) or here.drive.is_over:
            return plain(loop, coro, **options)
        answer_from(here.drive, loop)
        member = new_member(here, coro, sys._getframe(1))
        with starting(member):
            task = plain(loop, coro, **options)
        here.group.add_task(task, member)
        watch_outcome(here.drive, task, member)
        # `asyncio.wait` takes its callback off the tasks that it returns without, and leaves no other trace.
        task.remove_done_callback = functools.partial(_note_loss, weakref.ref(task), member)
        return task

    return create_task


def _note_loss(reference: Callable[[], Any], member: Member, callback: object) -> Any:
    task = reference()
    if getattr(callback, "__name__", "") == "_on_completion" and not (task.done() or member.has_lost):
        member.has_lost = True
        task.add_done_callback(lambda _: setattr(member, "has_lost", False))
    return type(task).remove_done_callback(task, callback)


def _running_in_executors(plain: Callable[..., Any]) -> Callable[..., Any]:
    def run_in_executor(loop: Any, executor: object, func: Callable[..., Any], *args: Any) -> Any:
        if not isinstance(here := current.get(), InAgent):
            return plain(loop, executor, func, *args)
        group, futures = here.drive.group, list[asyncio.Future[Any]]()

        def job(*args: Any) -> Any:
            group.jobs[threading.get_ident()] = futures
            try:
                return func(*args)
            finally:
                del group.jobs[threading.get_ident()]

        future = plain(loop, executor, job if executor is None or type(executor) is ThreadPoolExecutor else func, *args)
        futures.append(future)
        group.futures.add(future)
        future.add_done_callback(group.futures.discard)
        return future

    return run_in_executor


_WRAPPERS: dict[str, Callable[[Callable[..., Any]], Callable[..., Any]]] = {
    "call_at": _calling_at,
    "call_exception_handler": reporting_errors,
    "call_later": _calling_later,
    "create_task": _creating_tasks,
    "run_in_executor": _running_in_executors,
}

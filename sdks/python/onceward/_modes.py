"""The two ways to wait: by blocking a thread, and by awaiting.

Each protocol in this package is written once, as a coroutine that takes a mode. Under `BLOCKING` such a coroutine never
suspends, so `complete` can run it with no event loop.
"""

import asyncio
import collections
import contextvars
import functools
import importlib
import inspect
import itertools
import select
import sys
import threading
import weakref
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, wait
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

from . import _greenlets
from ._countdown import ends_in_time
from ._errors import Invalid
from ._native import Call, Notifier, Op
from ._stalls import LOOK_SECONDS, Watch

P = ParamSpec("P")
S = TypeVar("S")
T = TypeVar("T")

# How many rounds of the event loop an agent gets to react to one outcome before it is given the next.
_SETTLING_ROUNDS = 16


class Mode(Protocol):
    ordered: bool

    async def wait(self, op: Op[T]) -> T: ...

    async def call(self, function: Callable[[], Any], timeout_ms: int | None = None, call: Call | None = None) -> Any:
        """Calls a user's function. A timeout comes with the `call` that it is for."""

    async def settle(self) -> None:
        """Lets the agent's other tasks run until they wait."""


def complete(coroutine: Coroutine[Any, Any, T]) -> T:
    try:
        coroutine.send(None)
    except StopIteration as done:
        return done.value  # type: ignore[no-any-return]
    raise AssertionError("a blocking call was suspended")


def blocking(method: Callable[Concatenate[S, P], Coroutine[Any, Any, T]]) -> Callable[Concatenate[S, P], T]:
    """The plain form of a method, for a class whose mode is `BLOCKING`."""

    @functools.wraps(method)
    def plain(self: S, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return complete(method(self, *args, **kwargs))

    return plain


def is_async(function: Callable[..., Any]) -> bool:
    while isinstance(function, functools.partial):
        function = function.func
    candidates = (function, inspect.unwrap(function), type(function).__call__)
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise Invalid(f"{function.__name__} is a generator, which cannot be recorded; return a list instead")
    return any(map(inspect.iscoroutinefunction, candidates))


def _timed_out(timeout_ms: int) -> TimeoutError:
    return TimeoutError(f"there was no outcome within {timeout_ms / 1000:g} s")


def in_thread(function: Callable[[], T]) -> Future[T]:
    """Runs `function` in the caller's context, on a thread that does not keep the process alive."""
    _greenlets.keep_loops_apart()
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def work() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=(work,), daemon=True).start()
    return future


def block(op: Op[T]) -> T:
    """Waits for `op` on this thread or greenlet."""
    watch, is_green = Watch.if_needed(), _greenlets.is_green()
    if watch is None and not is_green:
        return op.wait()
    notifier = Notifier()
    if not op.start(notifier, 0):
        # `op.wait` would hold the whole thread, and with it all the other greenlets.
        poll = (importlib.import_module("gevent.select") if is_green else select).poll()
        poll.register(notifier.fileno(), select.POLLIN)
        try:
            while not poll.poll(LOOK_SECONDS * 1000):
                if watch is not None:
                    watch.look()
        except BaseException:
            op.abort()
            raise
    return op.result()


class _Blocking:
    ordered = False

    async def wait(self, op: Op[T]) -> T:
        return op.result() if op.is_immediate else block(op)

    async def call(self, function: Callable[[], Any], timeout_ms: int | None = None, call: Call | None = None) -> Any:
        if timeout_ms is None:
            return function()
        # A thread cannot be stopped, so one that runs late is left behind.
        future = in_thread(function)
        if not wait([future], timeout_ms / 1000).done:
            raise _timed_out(timeout_ms)
        return future.result()

    async def settle(self) -> None:
        pass


class Shielded(asyncio.Task[T]):
    """A task that cannot be cancelled. On Ctrl-C, `asyncio.run` may cancel them all, and an effect must go on."""

    def cancel(self, msg: object = None) -> bool:
        return False


class _Attempt(asyncio.Task[T]):
    """The task of a user's function. Its own timeouts and task groups work by cancelling it, so only the cancelling of
    all tasks is refused, which `asyncio.run` does while the loop is stopped."""

    def cancel(self, msg: Any = None) -> bool:
        return self.get_loop().is_running() and super().cancel(msg)


class _Listener:
    """Wakes the tasks of one event loop as their operations finish."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.notifier = Notifier()
        self.tokens = itertools.count()
        self.waiters: dict[int, asyncio.Future[None]] = {}
        loop.add_reader(self.notifier.fileno(), self.wake)
        # The tasks that wait for the loop to settle, each with the round at which it stops waiting.
        self.settling: collections.deque[tuple[int, asyncio.Future[None]]] = collections.deque()
        self.round = 0

    def wake(self) -> None:
        for token in self.notifier.drain():
            if (waiter := self.waiters.get(token)) and not waiter.done():
                waiter.set_result(None)

    def settled(self, loop: asyncio.AbstractEventLoop) -> asyncio.Future[None]:
        """All such tasks share one watch. If each took rounds by itself, each would keep the others waiting."""
        if not self.settling:
            loop.call_soon(self._watch, loop)
        self.settling.append((self.round + _SETTLING_ROUNDS, waiter := loop.create_future()))
        return waiter

    def _watch(self, loop: asyncio.AbstractEventLoop) -> None:
        self.round += 1
        is_quiet = _is_quiet(loop)
        while self.settling and (is_quiet or self.settling[0][0] <= self.round):
            if not (waiter := self.settling.popleft()[1]).done():
                waiter.set_result(None)
        if self.settling:
            loop.call_soon(self._watch, loop)


def _is_quiet(loop: asyncio.AbstractEventLoop) -> bool:
    """The standard loop shows when nothing else is ready to run. With any other, all the rounds are taken."""
    return not getattr(loop, "_ready", True)


def _when_done(future: asyncio.Future[None], callback: Callable[[], object]) -> Callable[[], object]:
    """Returns a function that withdraws `callback`, even if the loop is about to call it."""
    wanted = [callback]
    future.add_done_callback(lambda _: wanted and wanted.pop()(), context=contextvars.Context())
    return wanted.clear


class _Awaiting:
    ordered = True

    def __init__(self) -> None:
        self._listeners = weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, _Listener]()

    def _listener(self, loop: asyncio.AbstractEventLoop) -> _Listener:
        return self._listeners.get(loop) or self._listeners.setdefault(loop, _Listener(loop))

    async def wait(self, op: Op[T]) -> T:
        if op.is_immediate:
            return op.result()
        loop = asyncio.get_running_loop()
        listener = self._listener(loop)
        token = next(listener.tokens)
        if not op.start(listener.notifier, token):
            listener.waiters[token] = loop.create_future()
            try:
                await listener.waiters[token]
            except BaseException:
                op.abort()
                raise
            finally:
                del listener.waiters[token]
        return op.result()

    def then(
        self, loop: asyncio.AbstractEventLoop, op: Op[T], callback: Callable[[Callable[[], T]], object]
    ) -> Callable[[], object]:
        """Like `wait`, with no task. `callback` is given `op.result`. Returns a function that withdraws it."""
        listener = self._listener(loop)
        token, waiter = next(listener.tokens), loop.create_future()
        if op.start(listener.notifier, token):
            waiter.set_result(None)
        else:
            listener.waiters[token] = waiter

        def done() -> None:
            listener.waiters.pop(token, None)
            callback(op.result)

        def withdraw() -> None:
            forget()
            listener.waiters.pop(token, None)
            op.abort()

        forget = _when_done(waiter, done)
        return withdraw

    def when_settled(self, loop: asyncio.AbstractEventLoop, callback: Callable[[], object]) -> Callable[[], object]:
        """Like `settle`, with no task. Returns a function that withdraws `callback`."""
        return _when_done(self._listener(loop).settled(loop), callback)

    async def call(self, function: Callable[[], Any], timeout_ms: int | None = None, call: Call | None = None) -> Any:
        # Before Python 3.11, only a task of its own shows whether a `CancelledError` came from inside the function.
        if timeout_ms is None and sys.version_info >= (3, 11):
            return await function()
        task: _Attempt[Any] = _Attempt(function())
        try:
            done = await ends_in_time(task, call, timeout_ms)
        finally:
            if task.cancel():
                await asyncio.wait([task])
        if timeout_ms is not None and not done and task.cancelled():
            raise _timed_out(timeout_ms)
        if task.cancelled():
            raise RuntimeError("it raised CancelledError, though nothing had interrupted it")
        return task.result()

    async def settle(self) -> None:
        loop = asyncio.get_running_loop()
        if _is_quiet(loop):
            await asyncio.sleep(0)
        if not _is_quiet(loop):
            await self._listener(loop).settled(loop)


BLOCKING: Mode = _Blocking()
AWAITING = _Awaiting()

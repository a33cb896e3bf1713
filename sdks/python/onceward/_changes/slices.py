"""Seeing when an async tool has the event loop, and whether it hands work to a thread.

Between two of its awaits nothing else runs on the loop, so what changes in that slice of time is the tool's doing.
"""

import asyncio
import contextlib
import types
from collections.abc import Awaitable, Callable, Generator, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

T = TypeVar("T")


@dataclass
class Slicer:
    """Puts each slice of a tool inside `around()`, and so too the slices of the tasks that the tool starts."""

    around: Callable[[], contextlib.AbstractContextManager[None]]
    on_thread: Callable[[], object]
    # The tool was cancelled while it waited for a thread, which goes on.
    on_thread_left: Callable[[], object]

    async def run(self, work: Awaitable[T]) -> T:
        result: T = await self._step_through(work)
        return result

    @types.coroutine
    def _step_through(self, work: Any) -> Generator[Any, Any, Any]:
        steps = work if isinstance(work, types.GeneratorType) else work.__await__()
        resume, given = steps.send, None
        while True:
            with self.around(), self._following(asyncio.get_running_loop()):
                try:
                    future = resume(given)
                except StopIteration as done:
                    return done.value
                if in_thread := _awaits_a_thread(work, future):
                    self.on_thread()
            try:
                resume, given = steps.send, (yield future)
            except GeneratorExit:
                steps.close()
                raise
            except BaseException as error:
                if in_thread and isinstance(error, asyncio.CancelledError):
                    self.on_thread_left()
                resume, given = steps.throw, error

    @contextlib.contextmanager
    def _following(self, loop: Any) -> Iterator[None]:
        factory = loop.get_task_factory()

        def create(loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> Any:
            sliced = self.run(coroutine)
            task = factory(loop, sliced, **options) if factory else asyncio.Task(sliced, loop=loop, **options)
            # A task that is cancelled before it starts never gets to the coroutine.
            task.add_done_callback(lambda _: coroutine.close())
            return task

        loop.set_task_factory(create)
        try:
            yield
        finally:
            loop.set_task_factory(factory)


def _awaits_a_thread(coroutine: object, future: object) -> bool:
    """Knows asyncio's own ways to wait for a thread, and AnyIO's."""
    for it in getattr(future, "_children", [future]):
        callbacks = getattr(it, "_callbacks", None) or ()
        if any(getattr(callback, "__qualname__", "").startswith("_chain_future") for callback, _ in callbacks):
            return True
    while isinstance(coroutine, types.CoroutineType):
        if coroutine.cr_code.co_name in ("to_thread", "run_sync_in_worker_thread"):
            return True
        coroutine = coroutine.cr_await
    return False

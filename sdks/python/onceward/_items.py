"""Running the items of a map, or the branches of a race, as the driver hands them out."""

import asyncio
import functools
from collections.abc import Awaitable, Callable

from . import _causes
from ._context import InAgent
from ._errors import Stopped
from ._modes import Mode, complete, in_thread
from ._native import Call, Ended, Item, Value


class Items:
    """Gives each item a task, or in blocking code a thread. `run` returns an item's encoded result."""

    def __init__(self, mode: Mode, here: InAgent, call: Call, run: Callable[[Item], Awaitable[Value]]) -> None:
        self._mode, self._here, self._call, self._run = mode, here, call, run
        self._errors: dict[int, BaseException] = {}
        self._interruption: BaseException | None = None
        self._tasks: set[asyncio.Task[None]] = set()

    async def results(self) -> list[tuple[int, Value]]:
        """The results that the agent is to get, each with its position. The caller must close the call."""
        try:
            while isinstance(next := await self._mode.wait(self._call.start()), Item):
                self._start(next)
        except Stopped:
            if self._interruption is not None:
                raise self._interruption from None
            raise
        except asyncio.CancelledError:
            self._here.drive.cancel(self._call)
            raise
        finally:
            for task in self._tasks:
                task.cancel()
        assert isinstance(next, Ended)
        if errors := [self._errors[index] for index in next.raised]:
            # Running again then retries the failed steps of all the items, and not of one at a time.
            _causes.mark(errors[0], self._here.drive, _causes.failed_steps(errors, self._here.drive))
            await self._mode.settle()
            raise errors[0]
        return next.results

    def _start(self, item: Item) -> None:
        if self._mode.ordered:
            self._tasks.add(task := asyncio.ensure_future(self._play(item)))
            task.add_done_callback(self._tasks.discard)
        else:
            in_thread(functools.partial(complete, self._play(item)))

    async def _play(self, item: Item) -> None:
        result = None
        try:
            result = await self._run(item)
        except (Exception, Stopped) as error:
            self._errors[item.index] = error
        except BaseException as interruption:
            # An exit or a cancellation is no outcome of the item, and must not win a race.
            if self._call.awaits_item(item.index):
                self._interruption = interruption
                self._call.close()
            return
        self._call.end_item(item.index, result)

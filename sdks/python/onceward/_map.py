"""Maps."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, TypeVar

from . import _causes
from ._arguments import can_change, changed_in_place, has_changed
from ._call import read
from ._context import InAgent, at, in_agent
from ._errors import Invalid
from ._modes import AWAITING, BLOCKING, Mode, as_they_finish, block, complete, in_thread, is_async
from ._names import defined_by
from ._native import Place, Policy, Value
from ._options import count, name_of
from ._outside import Outside, Unit
from ._values import Hints, decode, encode

Item = TypeVar("Item")
T = TypeVar("T")


def map(function: Callable[[Item], T], items: Iterable[Item], *, limit: int = 8, name: str | None = None) -> list[T]:
    """Calls `function` on each of `items`, in up to `limit` threads, and returns the results in the items' order.

    Each item has a scope and a recorded result of its own, so finished items are never replayed. An item that waits or
    raises does not stop the others. If any raise, the error of the first is raised once all have ended.
    """
    if callable(function) and is_async(function):
        raise Invalid(f"{name_of(function, name)} is async; await onceward.aio.map instead")
    batch = _Batch(BLOCKING, function, items, limit, name)
    try:
        complete(batch.open())
        threads = []
        while item := block(batch.call.next_item()):
            threads.append(in_thread(lambda item=item: complete(batch.run(*item))))  # type: ignore[misc]
        for thread in as_they_finish(threads):
            thread.result()
        return complete(batch.results())
    finally:
        batch.call.close()


async def map_async(
    function: Callable[[Item], Awaitable[T]], items: Iterable[Item], *, limit: int = 8, name: str | None = None
) -> list[T]:
    """The twin of `onceward.map`, which runs each item as a task."""
    batch = _Batch(AWAITING, function, items, limit, name)
    tasks = []
    try:
        await batch.open()
        while item := await AWAITING.wait(batch.call.next_item()):
            tasks.append(asyncio.ensure_future(batch.run(*item)))
        await asyncio.gather(*tasks)
        return await batch.results()
    except asyncio.CancelledError:
        batch.here.drive.cancel(batch.call)
        raise
    finally:
        for task in tasks:
            task.cancel()
        batch.call.close()


class _Batch:
    def __init__(
        self, mode: Mode, function: Callable[[Any], Any], items: Iterable[Any], limit: int, name: str | None
    ) -> None:
        self.mode, self.function, self.name = mode, function, name_of(function, name)
        self.here, self.limit = in_agent("map"), count("limit", limit, least=1)
        self.store = self.here.drive.store
        if isinstance(items, set | frozenset):
            raise Invalid(f"the items of {self.name} are a set, whose order differs between processes; sort them")
        self.items, self.outside = list(items), Outside(function)
        self.outcomes: dict[int, Value | BaseException] = {}
        self.call = self.here.open(
            defined_by(Policy.map(), function, self.name),
            self.name,
            encode(self.store, self.items, f"the items of {self.name}"),
            mode.ordered,
        )

    async def open(self) -> None:
        self.outcomes.update(await self.mode.wait(self.call.open_map(len(self.items), self.limit)))

    async def run(self, index: int, place: Place) -> None:
        result, remedy = None, "make it inside the item, and return what the agent needs of it"
        try:
            with at(
                InAgent(self.here.drive, place, Unit(f"an item of {self.name}", remedy, self.outside, self.here.unit))
            ):
                result = self.outcomes[index] = await self._result_of(self.items[index])
        except Exception as error:
            self.outcomes[index] = error
        finally:
            await self.mode.wait(self.call.end_item(index, result))

    async def _result_of(self, item: object) -> Value:
        before = encode(self.store, item, "the item") if can_change([item]) else None
        if self.mode.ordered and not is_async(self.function):
            # A plain function would block the loop. It may also be a lambda that only makes a coroutine.
            result = await asyncio.to_thread(self.function, item)
        else:
            result = self.function(item)
        result = await result if self.mode.ordered and inspect.isawaitable(result) else result
        self.here.drive.check()
        if before is not None and has_changed(self.store, item, before):
            raise changed_in_place(self.name)
        return encode(self.store, result, f"the result of {self.name}")

    async def results(self) -> list[Any]:
        outcomes = [self.outcomes[index] for index in range(len(self.items))]
        if errors := [outcome for outcome in outcomes if isinstance(outcome, BaseException)]:
            # Running again then retries the failed steps of all the items, and not of one at a time.
            _causes.mark(errors[0], self.here.drive, _causes.failed_steps(errors, self.here.drive))
            await self.mode.wait(self.call.raising())
            await self.mode.settle()
            raise errors[0]
        await self.mode.wait(self.call.finish_map())
        hints = Hints.of(self.function)
        results = await read(
            self.mode, self.call, lambda: [decode(it.text, hints) for it in outcomes if isinstance(it, Value)]
        )
        await self.mode.settle()
        return results

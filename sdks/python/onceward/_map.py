"""Maps."""

import asyncio
import functools
import inspect
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, TypeVar

from . import _native
from ._arguments import can_change, changed_in_place, has_changed
from ._call import read
from ._captured import Captured
from ._context import in_agent
from ._errors import Invalid
from ._items import Items
from ._modes import AWAITING, BLOCKING, Mode, complete, in_thread, is_async
from ._names import defined_by
from ._native import Policy, Value
from ._options import count, name_of
from ._outside import Outside, Unit
from ._tasks import inside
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
    return complete(_map(BLOCKING, function, items, limit, name))


async def map_async(
    function: Callable[[Item], Awaitable[T]], items: Iterable[Item], *, limit: int = 8, name: str | None = None
) -> list[T]:
    """The twin of `onceward.map`, which runs each item as a task, or on a thread if `function` is not async."""
    return await _map(AWAITING, function, items, limit, name)


async def _map(
    mode: Mode, function: Callable[[Any], Any], given: Iterable[Any], limit: int, given_name: str | None
) -> list[Any]:
    name, here = name_of(function, given_name), in_agent("map")
    if isinstance(given, set | frozenset):
        raise Invalid(f"the items of {name} are a set, whose order differs between processes; sort them")
    items, outside, store = list(given), Outside(function), here.drive.store
    what = f"an item of {name}"
    captured = Captured(here.drive, what, "return the value from the item, and use the map's results", function)

    async def run(next: _native.Item) -> Value:
        item, remedy = items[next.index], "make it inside the item, and return what the agent needs of it"
        before = encode(store, item, "the item") if can_change([item]) else None
        unit = Unit(what, remedy, outside, here.unit, next.index)
        async with inside(mode, here, next.place, unit):
            if mode.ordered and not is_async(function):
                # A plain function would block the loop. It may also be a lambda that only makes a coroutine.
                result = await asyncio.wrap_future(in_thread(functools.partial(function, item)))
            else:
                result = function(item)
            result = await result if mode.ordered and inspect.isawaitable(result) else result
            here.drive.check()
        if before is not None and has_changed(store, item, before):
            raise changed_in_place(name)
        captured.check(is_last=next.index == len(items) - 1)
        return encode(store, result, f"the result of {name}")

    policy = defined_by(Policy.map(len(items), count("limit", limit, least=1)), function, name)
    call = here.open(policy, name, encode(store, items, f"the items of {name}"), mode.ordered)
    try:
        encoded, hints = await Items(mode, here, call, run).results(), Hints.of(function)
        captured.check(is_last=True)
        results = await read(mode, call, lambda: [decode(it, hints) for _, it in encoded])
        await mode.settle()
        return results
    finally:
        call.close()

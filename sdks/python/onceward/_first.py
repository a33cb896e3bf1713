"""Racing several waits."""

import inspect
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import Any, NamedTuple

from ._call import read
from ._captured import Captured
from ._context import in_agent
from ._errors import Invalid
from ._items import Items
from ._modes import AWAITING, BLOCKING, Mode, complete, is_async
from ._native import Item, Value
from ._outside import Outside, Unit
from ._tasks import inside
from ._values import Hints, decode, encode


class Winner(NamedTuple):
    """The position of the branch that won a `first`, and what it returned."""

    position: int
    value: Any


def first(*branches: Callable[[], Any]) -> Winner:
    """Calls each of `branches` on a thread, until one returns or raises.

    The winner is recorded, and the others are withdrawn: their questions close, a signal that one took can be received
    again, and they begin nothing new. An effect that one has begun is waited for.
    """
    if not all(callable(branch) and not is_async(branch) for branch in branches):
        raise Invalid("first takes functions, as in first(lambda: ask(…), lambda: receive(…)); or await aio.first")
    return complete(_first(BLOCKING, branches))


async def first_async(*branches: Coroutine[Any, Any, Any] | Callable[[], Awaitable[Any]]) -> Winner:
    """The twin of `onceward.first`. Each branch is a coroutine, or an async function, and runs as a task."""
    try:
        if not all(inspect.iscoroutine(branch) or callable(branch) for branch in branches):
            raise Invalid("aio.first takes coroutines; a task has already begun outside the race")
        return await _first(AWAITING, branches)
    finally:
        for branch in branches:
            if inspect.iscoroutine(branch) and inspect.getcoroutinestate(branch) == inspect.CORO_CREATED:
                branch.close()


async def _first(mode: Mode, branches: Sequence[Any]) -> Winner:
    here, what = in_agent("first"), "a branch of first"
    captured = Captured(here.drive, what, "return the value from the branch, and use the winner's", *branches)

    async def run(next: Item) -> Value:
        branch, remedy = branches[next.index], "make it inside the branch, and return what the agent needs of it"
        if not callable(branch):
            remedy += ". A coroutine's arguments are made outside, so give the branch as a lambda"
        unit = Unit(what, remedy, Outside(branch), here.unit, next.index)
        async with inside(mode, here, next.place, unit):
            result = branch() if callable(branch) else branch
            result = await result if mode.ordered and inspect.isawaitable(result) else result
        here.drive.check()
        captured.check()
        return encode(here.drive.store, result, f"the result of branch {next.index}")

    here.drive.check()
    call = here.drive.driver.first(here.place, len(branches), mode.ordered)
    try:
        [(position, encoded)] = await Items(mode, here, call, run).results()
        captured.check(is_last=True)
        value = await read(mode, call, lambda: decode(encoded.text, Hints()))
        await mode.settle()
        return Winner(position, value)
    finally:
        call.close()

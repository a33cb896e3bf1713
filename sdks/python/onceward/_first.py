"""Racing several waits."""

import asyncio
import functools
import inspect
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import Any, NamedTuple

from ._call import read
from ._context import InAgent, at, in_agent
from ._errors import Invalid, Stopped
from ._modes import AWAITING, BLOCKING, Mode, as_they_finish, block, complete, in_thread, is_async
from ._native import Place, Policy, Value
from ._outside import Outside, Unit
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
    race = _Race(BLOCKING, branches)
    try:
        if not complete(race.open()):
            threads = []
            while item := block(race.call.next_item()):
                threads.append(in_thread(lambda item=item: complete(race.run(*item))))  # type: ignore[misc]
            if not any(thread.result() for thread in as_they_finish(threads)):
                raise Stopped
        return complete(race.winner())
    finally:
        race.call.close()


async def first_async(*branches: Coroutine[Any, Any, Any] | Callable[[], Awaitable[Any]]) -> Winner:
    """The twin of `onceward.first`. Each branch is a coroutine, or an async function, and runs as a task."""
    tasks: list[asyncio.Task[bool]] = []
    race = None
    try:
        if not all(inspect.iscoroutine(branch) or callable(branch) for branch in branches):
            raise Invalid("aio.first takes coroutines; a task has already begun outside the race")
        race = _Race(AWAITING, branches)
        if not await race.open():
            while item := await AWAITING.wait(race.call.next_item()):
                tasks.append(asyncio.ensure_future(race.run(*item)))
            racing = set(tasks)
            while racing:
                done, racing = await asyncio.wait(racing, return_when=asyncio.FIRST_COMPLETED)
                if any([task.result() for task in done]):  # noqa: C419
                    break
            else:
                raise Stopped
            for task in racing:
                task.cancel()
        return await race.winner()
    except asyncio.CancelledError:
        if race:
            race.here.drive.cancel(race.call)
        raise
    finally:
        for task in tasks:
            task.cancel()
        for branch in branches:
            if inspect.iscoroutine(branch) and inspect.getcoroutinestate(branch) == inspect.CORO_CREATED:
                branch.close()
        if race:
            race.call.close()


class _Race:
    def __init__(self, mode: Mode, branches: Sequence[Any]) -> None:
        if not branches:
            raise Invalid("first needs at least one branch")
        self.mode, self.branches, self.here = mode, branches, in_agent("first")
        self.store = self.here.drive.store
        self.won: tuple[int, Value | Exception] | None = None
        self.call = self.here.open(
            Policy.first(), "first", encode(self.store, {"branches": len(branches)}, ""), mode.ordered
        )

    async def open(self) -> bool:
        self.won = await self.mode.wait(self.call.open_first(len(self.branches)))
        return self.won is not None

    async def run(self, index: int, place: Place) -> bool:
        """Runs one branch, and returns whether it won."""
        branch = self.branches[index]
        remedy = "make it inside the branch, and return what the agent needs of it"
        if not callable(branch):
            remedy += ". A coroutine's arguments are made outside, so give the branch as a lambda"
        unit = Unit("a branch of first", remedy, Outside(branch), self.here.unit, index)
        outcome: Value | Exception
        try:
            with at(InAgent(self.here.drive, place, unit)):
                result = branch() if callable(branch) else branch
                result = await result if self.mode.ordered and inspect.isawaitable(result) else result
            self.here.drive.check()
            outcome = encode(self.store, result, f"the result of branch {index}")
        except Stopped:
            return False
        except Exception as error:
            outcome = error
        if not await self.mode.wait(self.call.win(index)):
            return False
        await self.mode.wait(self.call.end_item(index, outcome if isinstance(outcome, Value) else None))
        self.won = (index, outcome)
        return True

    async def winner(self) -> Winner:
        assert self.won is not None
        index, outcome = self.won
        if isinstance(outcome, Exception):
            await self.mode.wait(self.call.raising())
            await self.mode.settle()
            raise outcome
        await self.mode.wait(self.call.finish_map())
        value = await read(self.mode, self.call, functools.partial(decode, outcome.text, Hints()))
        await self.mode.settle()
        return Winner(index, value)

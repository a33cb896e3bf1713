"""Reading streams and lifecycle events from a cursor."""

import json
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import Any, TypeAlias, TypeVar

from ._costs import amount
from ._modes import AWAITING, BLOCKING, Mode, complete
from ._native import Store, Value
from ._values import Hints, Misfit, decode


@dataclass(frozen=True, kw_only=True)
class Chunk:
    """A piece of a run's stream. Having read it, go on from its `cursor`.

    `call` tells the step or effect that emitted it from all others, and `name` is that one's name. A chunk that is
    `superseded` has no value. It says that its call is being attempted again, and that its chunks so far are void.
    """

    cursor: int
    call: str
    name: str
    value: Any
    superseded: bool


@dataclass(frozen=True, kw_only=True)
class Event:
    """Something that has happened to a run or a record, such as `run.question`. Go on from its `cursor`."""

    cursor: int
    type: str
    timestamp: datetime
    data: dict[str, Any]


T = TypeVar("T", Chunk, Event)
_Next: TypeAlias = Callable[[Mode, int], Coroutine[Any, Any, list[T]]]


def read_loosely(value: Value) -> Any:
    """A reader need not have the writer's classes."""
    try:
        return decode(value.text, Hints())
    except Misfit:
        return json.loads(value.revealed())


async def next_chunks(store: Store, id: str, stays: bool, mode: Mode, cursor: int) -> list[Chunk]:
    return [read_chunk(*it) for it in await mode.wait(store.chunks(id, cursor, stays))]


def read_chunk(cursor: int, call: str, name: str, value: Value, superseded: bool) -> Chunk:
    return Chunk(cursor=cursor, call=call, name=name, value=read_loosely(value), superseded=superseded)


async def next_events(store: Store, mode: Mode, cursor: int) -> list[Event]:
    events = json.loads(await mode.wait(store.events(cursor)))
    return [Event(**it | {"timestamp": datetime.fromisoformat(it["timestamp"][:-1] + "+00:00")}) for it in events]


async def latest_event(mode: Mode, store: Store) -> int:
    return int(json.loads(await mode.wait(store.send("events", '{"wait": 0}')))["cursor"])


def follow(next_page: _Next[T], cursor: int) -> Iterator[T]:
    while page := complete(next_page(BLOCKING, amount("cursor", cursor))):
        yield from page
        cursor = page[-1].cursor


async def follow_async(next_page: _Next[T], cursor: int) -> AsyncIterator[T]:
    while page := await next_page(AWAITING, amount("cursor", cursor)):
        for item in page:
            yield item
        cursor = page[-1].cursor

"""Memory across runs. In a run, a read is a step and a write is an effect on the ledger."""

import copy
import functools
import inspect
import uuid
import weakref
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias, TypeVar

from . import _native
from ._call import answer_of, off_the_loop, read, unwrap
from ._context import InCall, at, current, in_agent, making, refuse_in_agent
from ._errors import Invalid
from ._modes import AWAITING, BLOCKING, Mode, blocking, complete, is_async
from ._native import Compute, Embeddings, Failure, Outcome, Store, Value, Write
from ._options import count, text
from ._step import Builtin, step
from ._values import Hints, Misfit, decode, encode, encode_error

T = TypeVar("T")
Part: TypeAlias = str | int | uuid.UUID
_Vectors: TypeAlias = Iterable[Iterable[float]]
_Embed: TypeAlias = Callable[[list[str]], _Vectors | Awaitable[_Vectors]]

# Few enough for one request to any of the usual providers.
_TEXTS_AT_ONCE = 96
NOT_VECTORS = "the embedding function must return a list of numbers for each text"
_ASYNC_EMBED = "embed is async, so use the memory of onceward.aio or rt.aio, and await the search"

# The cache of each embedding function. A method is known by its object and its function.
_embeddings: dict[tuple[int, object], Embeddings] = {}


@dataclass(frozen=True, kw_only=True)
class Match:
    """A value that a search has found. Its `score` is a cosine similarity, from -1 to 1."""

    key: str
    value: Any
    score: float


def _spelt(part: int | uuid.UUID) -> str:
    """What `str` makes of an `IntEnum` depends on the version of Python."""
    return str(int(part) if isinstance(part, int) else part)


def _cache_of(embed: _Embed) -> Embeddings:
    """A method is a new object each time that it is named, so its cache goes by its object, and lasts as long."""
    owner = getattr(embed, "__self__", embed)
    key = id(owner), getattr(embed, "__func__", getattr(embed, "__name__", None))
    if key not in _embeddings:
        try:
            weakref.finalize(owner, _embeddings.pop, key, None)
        except TypeError:
            return Embeddings()
    return _embeddings.setdefault(key, Embeddings())


async def embed_all(mode: Mode, embed: _Embed, texts: list[str]) -> list[Any]:
    """A vector for each text. Providers limit how many texts one request may have, so they go in batches."""
    vectors: list[Any] = []
    for start in range(0, len(texts), _TEXTS_AT_ONCE):
        batch = texts[start : start + _TEXTS_AT_ONCE]
        call = functools.partial(embed, batch)
        made: Any = await (call() if is_async(embed) else off_the_loop(call)) if mode.ordered else call()  # type: ignore[misc]
        if inspect.iscoroutine(made):
            made.close()
            raise Invalid(_ASYNC_EMBED)
        if not isinstance(made, Iterable):
            raise Invalid(NOT_VECTORS)
        if len(made := list(made)) != len(batch):
            raise Invalid(f"the embedding function was given {len(batch)} texts, and returned {len(made)} vectors")
        vectors += made
    return vectors


def _decode(key: str, value: Value) -> Any:
    try:
        return decode(value.text, Hints())
    except Misfit as misfit:
        # Plain data in its place would lose its class for good, as soon as it was written back.
        why = f"memory key {key!r} holds a value that this program cannot rebuild: {misfit}"
    raise Invalid(f"{why}; import its class, or put another value")


def _computed(store: Store, key: str, change: "_Update", wanted: Compute) -> Value:
    """What an update makes of the value that its key holds."""
    old = copy.deepcopy(change.default) if wanted.held is None else _decode(key, wanted.held)
    if (new := change.function(old)) is None and old is not None:
        raise Invalid(f"the function that updates {key} returned None; return the new value, or use delete")
    return encode(store, new, f"the new value of {key}")


class _Put(NamedTuple):
    value: object


class _Update(NamedTuple):
    function: Callable[[Any], Any]
    default: Any


# `None` deletes.
_Change: TypeAlias = _Put | _Update | None


def _write_of(store: Store, parts: list[str], key: str, change: _Change) -> Write:
    text("a key", key)
    value = encode(store, change.value, f"the value of {key}") if isinstance(change, _Put) else None
    return Write(parts, key, value, isinstance(change, _Update))


class Direct:
    """A namespace whose reads and writes no run records. If they are made for a `run`, an erasure will list that."""

    def __init__(self, mode: Mode, store: Store, parts: Sequence[str], run: str | None) -> None:
        self._mode, self._store, self._parts = mode, store, list(parts)
        self._memory = _native.Memory(store, self._parts, run)

    async def get(self, key: str) -> dict[str, Any]:
        """The key with its value, or nothing."""
        found = await self._mode.wait(self._memory.get(key))
        return {} if found is None else {key: _decode(key, found)}

    async def items(self, prefix: str = "") -> dict[str, Any]:
        return {key: _decode(key, value) for key, value in await self._mode.wait(self._memory.list(prefix))}

    async def is_empty(self) -> bool:
        return not await self._mode.wait(self._memory.list(""))

    async def search(self, query: str, prefix: str, limit: int, embed: _Embed) -> list[list[Any]]:
        """The key, the value and the score of each match."""
        search = await self._mode.wait(self._memory.search(query, prefix, _cache_of(embed)))
        vectors = await embed_all(self._mode, embed, search.missing)
        try:
            ranked = search.rank(vectors, limit)
        except (TypeError, OverflowError):
            raise Invalid(NOT_VECTORS) from None
        return [[key, _decode(key, value), score] for key, value, score in ranked]

    async def put(self, key: str, value: object) -> None:
        await self.write(key, _Put(value))

    async def put_if_absent(self, key: str, value: T) -> T:
        """Returns what the key then holds."""
        held: T = await self.write(key, _Update(lambda old: old, value))
        return held

    async def write(self, key: str, change: _Change, within: tuple[str, int, bool] | None = None) -> Any:
        """`within` has the effect's key, its attempt's updates of `key` so far, and whether that has overwritten it."""
        write = _write_of(self._store, self._parts, key, change)
        while isinstance(written := await self._mode.wait(self._memory.write(write, within)), Compute):
            assert isinstance(change, _Update)
            write = write.computed(written, _computed(self._store, key, change, written))
        return unwrap(answer_of(written, Hints(), None))

    async def erase(self, reason: str, owner: str | None = None) -> list[str]:
        return await self._mode.wait(self._memory.erase(text("reason", reason), owner))


async def _answer(memory: Direct, asked: dict[str, Any], embed: _Embed | None) -> list[list[Any]]:
    """Each key that is found, with its value. A search adds its score."""
    if embed is not None:
        return await memory.search(asked["text"], asked["prefix"], asked["limit"], embed)
    found = await (memory.get(asked["key"]) if "key" in asked else memory.items(asked["prefix"]))
    return [[key, value] for key, value in found.items()]


def _of_this_run(mode: Mode, parts: list[str]) -> Direct:
    where = current.get()
    assert where is not None
    return Direct(mode, where.drive.store, parts, where.drive.id)


@step(name=Builtin("onceward.memory.read"), ignore="embed")
def _read_in_run(namespace: list[str], asked: dict[str, Any], embed: _Embed | None) -> list[Any]:
    return complete(_answer(_of_this_run(BLOCKING, namespace), asked, embed))


@step(name=Builtin("onceward.memory.read"), ignore="embed")
async def _read_in_async_run(namespace: list[str], asked: dict[str, Any], embed: _Embed | None) -> list[Any]:
    return await _answer(_of_this_run(AWAITING, namespace), asked, embed)


async def _write_in_run(mode: Mode, parts: list[str], key: str, change: _Change) -> Any:
    """Makes the effect. The driver asks for an update's new value as often as the old one changes."""
    here = in_agent("onceward.memory")
    drive = here.drive
    write = _write_of(drive.store, parts, key, change)
    here.check("onceward.memory")
    call = drive.driver.remember(here.place, write, mode.ordered)
    try:
        with making(here, call):
            asking = call.start()
            while isinstance(wanted := await mode.wait(asking), Compute):
                assert isinstance(change, _Update)
                try:
                    # A replay does not call it, so it can make no call that would have to be replayed.
                    with at(InCall(drive, "the function given to update", None)):
                        ending: Value | Failure = _computed(drive.store, key, change, wanted)
                except Exception as error:
                    ending = encode_error(drive.store, error)
                asking = call.computed(ending)
            assert isinstance(wanted, Outcome)
            answer = await read(mode, call, functools.partial(answer_of, wanted, Hints(), drive))
            await mode.settle()
            return answer
    finally:
        call.close()


def check_may_write() -> None:
    """Refuses a write from a step or a lookup. Those are repeated freely, and a hold does not stop them."""
    if isinstance(where := current.get(), InCall):
        where.check("memory")
        if where.key is None or where.execution is None:
            name = where.name if where.key is None else f"the lookup of {where.name}"
            raise Invalid(f"{name} may be repeated, so it cannot write to memory; write from the agent or an effect")


class _Namespace:
    """The operations, as coroutines. With no `store` it belongs to whichever run uses it."""

    _mode: Mode

    def __init__(self, parts: Sequence[Part], store: Store | None) -> None:
        if not parts or any(isinstance(it, bool) or not isinstance(it, str | int | uuid.UUID) for it in parts):
            raise Invalid(f'a namespace is named by text or whole numbers, as in memory("customer", 7); not {parts!r}')
        self._parts = [text("a namespace's name", it if isinstance(it, str) else _spelt(it)) for it in parts]
        self._store = store

    def __repr__(self) -> str:
        return f"<onceward.Memory {self._parts!r}>"

    def _direct(self) -> Direct | None:
        """The namespace, unless it is being used in a run."""
        if self._store is not None:
            refuse_in_agent("Runtime.memory", "use onceward.memory")
            return Direct(self._mode, self._store, self._parts, None)
        if current.get() is None:
            raise Invalid(
                "onceward.memory was used outside a run; use the Runtime's memory there, or give a thread its "
                "function through onceward.bind"
            )
        return None

    async def _read(self, embed: _Embed | None = None, **asked: Any) -> list[Any]:
        if direct := self._direct():
            return await _answer(direct, asked, embed)
        if self._mode.ordered:
            return await _read_in_async_run(self._parts, asked, embed)
        return _read_in_run(self._parts, asked, embed)

    async def _write(self, key: str, change: _Change) -> Any:
        if direct := self._direct():
            where = current.get()
            if isinstance(change, _Update) and isinstance(where, InCall) and where.execution and not where.has_ended:
                raise Invalid(f"each attempt of {where.name} would repeat Runtime.memory's update; use onceward.memory")
            return await direct.write(key, change)
        if isinstance(where := current.get(), InCall):
            check_may_write()
            assert where.key is not None
            written = where.memory_writes.setdefault((*self._parts, text("a key", key)), Counter())
            within = where.key, written[True], written[False] > 0
            written[isinstance(change, _Update)] += 1
            return await _of_this_run(self._mode, self._parts).write(key, change, within)
        return unwrap(await _write_in_run(self._mode, self._parts, key, change))

    async def _get(self, key: str, default: Any = None) -> Any:
        """What `key` holds, or else `default`."""
        found = await self._read(key=text("a key", key))
        return found[0][1] if found else default

    async def _list(self, *, prefix: str = "") -> dict[str, Any]:
        """The keys that begin with `prefix`, in order, with their values."""
        return dict(await self._read(prefix=text("prefix", prefix)))

    async def _search(self, text_: str, /, *, embed: _Embed, limit: int = 10, prefix: str = "") -> list[Match]:
        """The values that are nearest in meaning to the text, best first. It compares at most 10,000.

        `embed` takes a list of texts, and returns a vector for each. This process caches those vectors for as long as
        `embed` exists, so give the same function each time.
        """
        if not callable(embed):
            raise Invalid(f"embed must be a function from texts to vectors, not {type(embed).__name__}")
        if is_async(embed) and not self._mode.ordered:
            raise Invalid(_ASYNC_EMBED)
        asked = {"text": text("the text", text_), "prefix": text("prefix", prefix), "limit": count("limit", limit)}
        return [Match(key=key, value=value, score=score) for key, value, score in await self._read(embed, **asked)]

    async def _put(self, key: str, value: object) -> None:
        """Stores `value` under `key`, in place of whatever was there."""
        await self._write(key, _Put(value))

    async def _delete(self, key: str) -> None:
        """Removes `key`, if it is there. The ledger keeps what it held until the namespace is erased."""
        await self._write(key, None)

    async def _update(self, key: str, function: Callable[[Any], T], *, default: Any = None) -> T:
        """Stores `function(old)` under `key`, and returns that. If the key holds nothing, `old` is `default`.

        If somebody else writes first, `function` is called again with their value. So it must only compute.
        """
        if not callable(function) or is_async(function):
            raise Invalid("update takes a plain function, from the old value to the new one")
        new: T = await self._write(key, _Update(function, default))
        return new

    async def _erase(self, *, reason: str, owner: str | None = None) -> list[str]:
        """Removes all that the namespace has ever held, for good. It can then be used again, and starts empty.

        Returns the runs that have read or written it. They may hold copies, so erase those too. An operator can name
        the `owner` whose namespace it is.
        """
        if self._store is None or not (direct := self._direct()):
            raise Invalid("a run cannot erase memory; use the Runtime's memory, from outside")
        return await direct.erase(reason, None if owner is None else text("owner", owner))


class Memory(_Namespace):
    """Values under keys, which outlive runs."""

    _mode = BLOCKING

    get = blocking(_Namespace._get)
    put = blocking(_Namespace._put)
    delete = blocking(_Namespace._delete)
    update = blocking(_Namespace._update)
    search = blocking(_Namespace._search)
    erase = blocking(_Namespace._erase)
    list = blocking(_Namespace._list)


class AsyncMemory(_Namespace):
    """The twin of `onceward.Memory`."""

    _mode = AWAITING

    get = _Namespace._get
    put = _Namespace._put
    delete = _Namespace._delete
    update = _Namespace._update
    search = _Namespace._search
    erase = _Namespace._erase
    list = _Namespace._list


def memory(*namespace: Part) -> Memory:
    """A namespace of memory, such as `memory("customer", 7)`, for use inside a run.

    A read is recorded, so a replay sees what the first execution saw. A write happens exactly once.
    """
    return Memory(namespace, None)


def memory_async(*namespace: Part) -> AsyncMemory:
    """The twin of `onceward.memory`."""
    return AsyncMemory(namespace, None)

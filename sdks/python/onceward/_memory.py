"""Memory across runs. In a run, a read is a step and a write is an effect on the ledger."""

import copy
import functools
import uuid
import weakref
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from . import _native
from ._call import answer_of, off_the_loop, read, unwrap
from ._context import InAgent, InCall, at, current, in_agent, making, refuse_in_agent
from ._errors import Invalid
from ._feeds import read_loosely
from ._modes import AWAITING, BLOCKING, Mode, blocking, complete, is_async
from ._native import Compute, Embeddings, Failure, Outcome, Store, Value, Write
from ._options import count, text
from ._step import Builtin, step
from ._values import Hints, encode, encode_error

T = TypeVar("T")
Part: TypeAlias = str | int | uuid.UUID
_Vectors: TypeAlias = Iterable[Iterable[float]]
_Embed: TypeAlias = Callable[[list[str]], _Vectors | Awaitable[_Vectors]]

# For each embedding function, or each object whose methods they are, the vectors that it has made.
_embeddings: dict[tuple[int, object], Embeddings] = {}


@dataclass(frozen=True, kw_only=True)
class Match:
    """A value that a search has found. Its `score` is a cosine similarity, from -1 to 1."""

    key: str
    value: Any
    score: float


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


async def _read(mode: Mode, memory: _native.Memory, asked: dict[str, Any], embed: _Embed | None) -> list[Any]:
    """Each key that is found, with its value. A search adds its score."""
    if "key" in asked:
        found = await mode.wait(memory.get(asked["key"]))
        return [] if found is None else [[asked["key"], read_loosely(found)]]
    if embed is None:
        return [[key, read_loosely(value)] for key, value in await mode.wait(memory.list(asked["prefix"]))]
    search = await mode.wait(memory.search(asked["text"], asked["prefix"], _cache_of(embed)))
    vectors: Any = []
    if texts := search.missing:
        call = functools.partial(embed, texts)
        vectors = await (call() if is_async(embed) else off_the_loop(call)) if mode.ordered else call()  # type: ignore[misc]
    try:
        numbers = [[float(it) for it in vector] for vector in vectors]
    except (TypeError, ValueError):
        raise Invalid("embed is given a list of texts, and must return a list of numbers for each") from None
    return [[key, read_loosely(value), score] for key, value, score in search.rank(numbers, asked["limit"])]


def _of_this_run(namespace: list[str]) -> _native.Memory:
    where = current.get()
    assert where is not None
    return _native.Memory(where.drive.store, namespace, where.drive.id)


@step(name=Builtin("onceward.memory.read"), ignore="embed")
def _read_in_run(namespace: list[str], asked: dict[str, Any], embed: _Embed | None) -> list[Any]:
    return complete(_read(BLOCKING, _of_this_run(namespace), asked, embed))


@step(name=Builtin("onceward.memory.read"), ignore="embed")
async def _read_in_async_run(namespace: list[str], asked: dict[str, Any], embed: _Embed | None) -> list[Any]:
    return await _read(AWAITING, _of_this_run(namespace), asked, embed)


class _Namespace:
    """The operations, as coroutines. With no `store` it belongs to whichever run uses it."""

    _mode: Mode

    def __init__(self, parts: Sequence[Part], store: Store | None) -> None:
        if not parts or any(isinstance(it, bool) or not isinstance(it, str | int | uuid.UUID) for it in parts):
            raise Invalid(f'a namespace is named by text or whole numbers, as in memory("customer", 7); not {parts!r}')
        self._parts, self._store = [text("a namespace's name", str(it)) for it in parts], store

    def __repr__(self) -> str:
        return f"<onceward.Memory {self._parts!r}>"

    def _outside(self, store: Store) -> _native.Memory:
        refuse_in_agent("Runtime.memory", "use onceward.memory")
        return _native.Memory(store, self._parts, None)

    async def _read(self, embed: _Embed | None = None, **asked: Any) -> list[Any]:
        if self._store is not None:
            return await _read(self._mode, self._outside(self._store), asked, embed)
        if current.get() is None:
            raise Invalid("onceward.memory was used outside a run; use the Runtime's memory there")
        if self._mode.ordered:
            return await _read_in_async_run(self._parts, asked, embed)
        return _read_in_run(self._parts, asked, embed)

    async def _get(self, key: str, default: Any = None) -> Any:
        """What `key` holds, or else `default`."""
        found = await self._read(key=text("a key", key))
        return found[0][1] if found else default

    async def _list(self, *, prefix: str = "") -> dict[str, Any]:
        """The keys that begin with `prefix`, in order, with their values."""
        return dict(await self._read(prefix=text("prefix", prefix)))

    async def _search(self, text_: str, /, *, embed: _Embed, limit: int = 10, prefix: str = "") -> list[Match]:
        """The values that are nearest in meaning to the text, best first. It compares at most 10,000.

        `embed` takes a list of texts, and returns a vector for each. What it has made is kept in this process for as
        long as `embed` is, so give the same function each time.
        """
        if not callable(embed) or (is_async(embed) and not self._mode.ordered):
            raise Invalid("embed must be a function from texts to vectors; if it is async, use the twin in aio")
        asked = {"text": text("the text", text_), "prefix": text("prefix", prefix), "limit": count("limit", limit)}
        return [Match(key=key, value=value, score=score) for key, value, score in await self._read(embed, **asked)]

    async def _put(self, key: str, value: object) -> None:
        """Has `key` hold `value`."""
        await self._write(key, lambda store: encode(store, value, f"the value of {key}"), None)

    async def _delete(self, key: str) -> None:
        """Has `key` hold nothing. The ledger keeps what it held until the namespace is erased."""
        await self._write(key, lambda _: None, None)

    async def _update(self, key: str, function: Callable[[Any], T], *, default: Any = None) -> T:
        """Has `key` hold `function(old)`, and returns that. If the key holds nothing, `old` is `default`.

        If somebody else writes first, `function` is called again with their value. So it must only compute.
        """
        if not callable(function) or is_async(function):
            raise Invalid("update takes a plain function, from the old value to the new one")

        def compute(store: Store, wanted: Compute) -> Value:
            old = copy.deepcopy(default) if wanted.held is None else read_loosely(wanted.held)
            if (new := function(old)) is None and old is not None:
                raise Invalid(f"the function that updates {key} returned None; return the new value, or use delete")
            return encode(store, new, f"the new value of {key}")

        new: T = await self._write(key, lambda _: None, compute)
        return new

    async def _write(
        self, key: str, value: Callable[[Store], Value | None], compute: Callable[[Store, Compute], Value] | None
    ) -> Any:
        where = current.get()
        if self._store is not None:
            store, memory = self._store, self._outside(self._store)
        elif isinstance(where, InCall) and where.key is not None:
            where.check("memory")
            store, memory = where.drive.store, _of_this_run(self._parts)
        elif isinstance(where, InCall):
            raise Invalid(f"{where.name} is a step, which may be repeated, and writes to memory; make it an effect")
        else:
            store, memory = in_agent("onceward.memory").drive.store, None
        write = Write(self._parts, text("a key", key), value(store), compute is not None)
        if memory is None:
            return unwrap(await self._write_in_run(in_agent("onceward.memory"), write, compute))
        while isinstance(written := await self._mode.wait(memory.write(write)), Compute):
            assert compute is not None
            write = write.computed(written, compute(store, written))
        return unwrap(answer_of(written, Hints(), None))

    async def _write_in_run(
        self, here: InAgent, write: Write, compute: Callable[[Store, Compute], Value] | None
    ) -> Any:
        mode, drive = self._mode, here.drive
        here.check("onceward.memory")
        call = drive.driver.remember(here.place, write, mode.ordered)
        try:
            with making(here, call):
                asking = call.start()
                while isinstance(wanted := await mode.wait(asking), Compute):
                    assert compute is not None
                    try:
                        # A replay does not call it, so it can make no call that would have to be replayed.
                        with at(InCall(drive, "the function given to update", None)):
                            ending: Value | Failure = compute(drive.store, wanted)
                    except Exception as error:
                        ending = encode_error(drive.store, error)
                    asking = call.computed(ending)
                assert isinstance(wanted, Outcome)
                answer = await read(mode, call, functools.partial(answer_of, wanted, Hints(), drive))
                await mode.settle()
                return answer
        finally:
            call.close()

    async def _erase(self, *, reason: str, owner: str | None = None) -> list[str]:
        """Removes all that the namespace has ever held, for good. It can then be used again, and starts empty.

        Returns the runs that have read or written it. They may hold copies, so erase those too.
        """
        if self._store is None:
            raise Invalid("a run cannot erase memory; use the Runtime's memory, from outside")
        erasing = self._outside(self._store).erase(text("reason", reason), owner and text("owner", owner))
        return await self._mode.wait(erasing)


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

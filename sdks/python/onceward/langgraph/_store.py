"""LangGraph's store for long-term memory. In a durable graph, a read is a step and a write is an effect."""

import json
import weakref
from collections.abc import Awaitable, Callable, Iterable, Mapping
from datetime import datetime, timezone
from typing import Any, TypeAlias

from langgraph.store.base import (
    BaseStore,
    GetOp,
    IndexConfig,
    Item,
    ListNamespacesOp,
    MatchCondition,
    Op,
    PutOp,
    Result,
    SearchItem,
    SearchOp,
    validate_op_namespace,
)

from .._context import Drive, current
from .._errors import Invalid
from .._memory import AsyncMemory, Memory, check_may_write
from .._modes import AWAITING, BLOCKING, Mode, complete
from .._native import Store
from .._options import count, text
from .._runtime import Runtime
from .._step import Builtin, step
from ._namespaces import ITEMS, Namespace, Namespaces
from ._searching import Index, check_filter, fits

# An item as it is stored: its `value`, `created_at` and `updated_at`, and its `index` if `put` was given one.
_Stored: TypeAlias = dict[str, Any]


@step(name=Builtin("onceward.store"), ignore="work")
def _record(asked: dict[str, Any], work: Callable[[], Any]) -> Any:
    return complete(work())


@step(name=Builtin("onceward.store"), ignore="work")
async def _record_async(asked: dict[str, Any], work: Callable[[], Any]) -> Any:
    return await work()


def _time(stored: _Stored, field: str) -> datetime:
    return datetime.fromisoformat(stored[field].replace("Z", "+00:00"))


def _fields(stored: _Stored) -> dict[str, Any]:
    return {"value": stored["value"]} | {it: _time(stored, it) for it in ("created_at", "updated_at")}


def _meets(namespace: Namespace, condition: MatchCondition) -> bool:
    size = len(condition.path)
    part = namespace[:size] if condition.match_type == "prefix" else namespace[len(namespace) - size :]
    return len(namespace) >= size and all(it in ("*", label) for it, label in zip(condition.path, part, strict=True))


def _check(op: Op) -> None:
    if not isinstance(op, GetOp | PutOp | SearchOp | ListNamespacesOp):
        raise Invalid(f"a store's operation cannot be a {type(op).__name__}")
    validate_op_namespace(op)
    if isinstance(op, SearchOp | ListNamespacesOp):
        count("limit", op.limit)
        count("offset", op.offset)
    if isinstance(op, SearchOp):
        check_filter(list((op.filter or {}).values()))
    if isinstance(op, PutOp):
        check_may_write()
        if op.ttl is not None:
            raise NotImplementedError("OncewardStore does not support a TTL; delete the item, or erase its namespace")
        if op.value is not None and not (op.namespace and isinstance(op.value, Mapping)):
            raise Invalid("an item needs a namespace, and its value must be a dict")
        if not (op.index is None or op.index is False or isinstance(op.index, list | tuple)):
            raise Invalid(f"index must be a list of fields, or False; it is {op.index!r}")


class OncewardStore(BaseStore):
    """Keeps a graph's long-term memory in the ledger, signed and erasable.

    Args:
        index: How to search by meaning, as for LangGraph's own stores.
    """

    def __init__(self, runtime: Runtime, *, index: IndexConfig | None = None) -> None:
        self._store, self._index = runtime._store, Index(index) if index else None
        self._checked_runs = weakref.WeakSet[Drive]()

    def batch(self, ops: Iterable[Op]) -> list[Result]:
        return complete(self._batch(BLOCKING, list(ops)))

    async def abatch(self, ops: Iterable[Op]) -> list[Result]:
        return await self._batch(AWAITING, list(ops))

    def erase(self, namespace_prefix: Namespace, /, *, reason: str) -> list[str]:
        """Removes all that the namespaces with this prefix have ever held, and their names, for good.

        Returns the runs and threads that have read or written them. They may hold copies, so erase those too.
        """
        return complete(self._erase(BLOCKING, namespace_prefix, reason))

    async def aerase(self, namespace_prefix: Namespace, /, *, reason: str) -> list[str]:
        """The twin of `erase`."""
        return await self._erase(AWAITING, namespace_prefix, reason)

    async def _erase(self, mode: Mode, prefix: Namespace, reason: str) -> list[str]:
        if current.get() is not None:
            raise Invalid("a run cannot erase a store's namespaces; do that from outside")
        if not isinstance(prefix, tuple | list) or not prefix:
            raise Invalid(f'erase takes a tuple with at least one label, such as ("users", "7"); not {prefix!r}')
        validate_op_namespace(SearchOp(prefix))
        if self._index:
            self._index.forget()
        return await Namespaces(mode, self._store, None).erase(tuple(prefix), reason)

    async def _batch(self, mode: Mode, ops: list[Op]) -> list[Result]:
        """As in LangGraph's own stores, reads do not see their batch's writes, and the last write to a key wins."""
        for op in ops:
            _check(op)
        results = [await self._read(mode, op) for op in ops]
        for put in {(tuple(op.namespace), op.key): op for op in ops if isinstance(op, PutOp)}.values():
            await self._write(mode, put)
        return results

    async def _recorded(self, mode: Mode, work: Callable[[Namespaces], Awaitable[Any]], **asked: Any) -> Any:
        """Does `work`, which in a run is a step with the arguments `asked`."""
        if (where := current.get()) is None:
            return await work(Namespaces(mode, self._store, None))

        async def in_run() -> Any:
            await self._check_ledger(mode, where.drive)
            return await work(Namespaces(mode, where.drive.store, where.drive.id))

        return await _record_async(asked, in_run) if mode.ordered else _record(asked, in_run)

    async def _check_ledger(self, mode: Mode, drive: Drive) -> None:
        async def ledger(store: Store) -> object:
            return json.loads(await mode.wait(store.send("hello", "{}")))["ledger"]

        if drive.store is not self._store and drive not in self._checked_runs:
            if await ledger(drive.store) != await ledger(self._store):
                raise Invalid(f"run {drive.id} is in another ledger than its OncewardStore; give both the same Runtime")
            self._checked_runs.add(drive)

    async def _read(self, mode: Mode, op: Op) -> Result:
        if isinstance(op, GetOp):
            key = text("a key", op.key)
            get = [*op.namespace, key]
            held = await self._recorded(mode, lambda it: it.items(op.namespace).get(key), get=get)
            return Item(namespace=op.namespace, key=key, **_fields(held[key])) if held else None
        if isinstance(op, SearchOp):
            asked = {"filter": op.filter, "query": op.query, "limit": op.limit, "offset": op.offset}
            search = list(op.namespace_prefix)
            found = await self._recorded(mode, lambda it: self._search(mode, it, op), search=search, **asked)
            return [SearchItem(tuple(at), key, score=score, **_fields(stored)) for at, key, stored, score in found]
        if isinstance(op, ListNamespacesOp):
            conditions = [[it.match_type, list(it.path)] for it in op.match_conditions or ()]
            page = {"max_depth": op.max_depth, "limit": op.limit, "offset": op.offset}
            return [tuple(it) for it in await self._recorded(mode, lambda it: _list(it, op), list=conditions, **page)]
        return None

    async def _search(self, mode: Mode, namespaces: Namespaces, op: SearchOp) -> list[list[Any]]:
        """The namespace, key, stored form and score of each result: the nearest first, and otherwise the latest."""
        found: list[list[Any]] = [
            [list(namespace), key, stored, None]
            for namespace in await namespaces.under(tuple(op.namespace_prefix))
            for key, stored in (await namespaces.items(namespace).items()).items()
            if all(fits(stored["value"].get(field), wanted) for field, wanted in (op.filter or {}).items())
        ]
        found.sort(key=lambda it: _time(it[2], "updated_at"), reverse=True)
        if op.query and (index := self._index):
            texts = [index.texts(stored["value"], stored.get("index")) for _, _, stored, _ in found]
            for result, score in zip(found, await index.scores(mode, op.query, texts), strict=True):
                result[3] = score
            found.sort(key=lambda it: (it[3] is None, -(it[3] or 0)))
        return found[op.offset : op.offset + op.limit]

    async def _write(self, mode: Mode, op: PutOp) -> None:
        namespace, key = tuple(op.namespace), text("a key", op.key)
        memory = (AsyncMemory if mode.ordered else Memory)([ITEMS, *namespace], None if current.get() else self._store)
        if op.value is None:
            if where := current.get():
                await self._check_ledger(mode, where.drive)
            return await memory._delete(key)
        stored: _Stored = {"value": dict(op.value)}
        if op.index is not None:
            stored["index"] = op.index is not False and list(op.index)
        if self._index:
            # Otherwise this one item would make every later search fail.
            self._index.texts(stored["value"], stored.get("index"))

        async def prepare(namespaces: Namespaces) -> dict[str, str]:
            old = (await namespaces.items(namespace).get(key)).get(key)
            await namespaces.add(namespace)
            now = datetime.now(timezone.utc).isoformat()
            return {"created_at": old["created_at"] if old else now, "updated_at": now}

        await memory._put(key, stored | await self._recorded(mode, prepare, before_put=[*namespace, key]))
        # The namespace may have been erased meanwhile, as while the write waited for approval.
        await self._recorded(mode, lambda it: it.add(namespace), after_put=[*namespace, key])


async def _list(namespaces: Namespaces, op: ListNamespacesOp) -> list[list[str]]:
    """Reads only as much of the tree as the page needs."""
    conditions, found = op.match_conditions or (), dict[Namespace, None]()
    prefixes = [it.path for it in conditions if it.match_type == "prefix"]

    async def visit(namespace: Namespace) -> None:
        if len(found) >= op.offset + op.limit or namespace[: op.max_depth] in found:
            return
        if not all(_meets(namespace, MatchCondition("prefix", it[: len(namespace)])) for it in prefixes):
            return
        if all(_meets(namespace, it) for it in conditions) and not await namespaces.items(namespace).is_empty():
            found[namespace[: op.max_depth]] = None
        named = [it[len(namespace)] for it in prefixes if len(it) > len(namespace) and it[len(namespace)] != "*"]
        for child in [(*namespace, named[0])] if named else await namespaces.children(namespace):
            await visit(child)

    await visit(())
    return [list(it) for it in found][op.offset :]

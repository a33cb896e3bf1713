"""The checkpointer. Each operation is written once, as a coroutine, for LangGraph's sync and async methods alike."""

import builtins
import functools
import json
import secrets
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Mapping, Sequence
from typing import Any, Concatenate, ParamSpec, TypeVar

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    WRITES_IDX_MAP,
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
    DeltaChannelHistory,
    get_checkpoint_metadata,
    writes_sort_key,
)
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from .._costs import Budget, written
from .._errors import Invalid
from .._modes import AWAITING, BLOCKING, Mode, complete
from .._runtime import Runtime
from ._contexts import contexts
from ._recent import Recent
from ._state import edited, shown
from ._thread import AGENT, Attachments, Key, Ref, Thread

P = ParamSpec("P")
T = TypeVar("T")
_Operation = Callable[Concatenate["OncewardSaver", Mode, P], Coroutine[Any, Any, T]]

_KEPT_THREADS = 256


def _blocking(operation: _Operation[P, T]) -> Callable[Concatenate["OncewardSaver", P], T]:
    return lambda self, /, *args, **kwargs: complete(operation(self, BLOCKING, *args, **kwargs))


def _awaiting(operation: _Operation[P, T]) -> Callable[Concatenate["OncewardSaver", P], Coroutine[Any, Any, T]]:
    async def awaiting(self: "OncewardSaver", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await operation(self, AWAITING, *args, **kwargs)

    return awaiting


def _config(thread: Thread, key: Key) -> RunnableConfig:
    return {"configurable": {"thread_id": thread.id, "checkpoint_ns": key[0], "checkpoint_id": key[1]}}


def _key(config: RunnableConfig) -> tuple[str, str | None]:
    return config["configurable"].get("checkpoint_ns") or "", config["configurable"].get("checkpoint_id")


class OncewardSaver(BaseCheckpointSaver[str]):
    """Keeps each thread's checkpoints in the run of the same id, signed and synced.

    Args:
        budget: What each new thread may spend.
    """

    def __init__(
        self, runtime: Runtime, *, budget: Budget | None = None, serde: SerializerProtocol | None = None
    ) -> None:
        super().__init__(serde=serde)
        self._store, self._budget = runtime._store, written(budget) if budget else None
        new_thread = functools.partial(Thread, self._store, budget=json.loads(self._budget or "null"), recent=Recent())
        self._named: Callable[[str], Thread] = functools.lru_cache(_KEPT_THREADS)(new_thread)

    def _thread(self, config: RunnableConfig | None) -> Thread:
        if (id := (config or {}).get("configurable", {}).get("thread_id")) is None:
            raise Invalid('a thread_id is needed, as in {"configurable": {"thread_id": "ticket-17"}}')
        return self._named(str(id))

    async def _all_threads(self, mode: Mode) -> builtins.list[Thread]:
        runs = json.loads(await mode.wait(self._store.list(None, 2**31)))
        return [self._named(run["id"]) for run in runs if run["agent"] == AGENT]

    async def _load(self, mode: Mode, thread: Thread, ref: Ref) -> Any:
        return self.serde.loads_typed(await thread.read(mode, ref))

    async def _value_refs(self, mode: Mode, thread: Thread, key: Key) -> tuple[Any, dict[str, Ref]]:
        checkpoint = await self._load(mode, thread, thread.checkpoints[key].checkpoint)
        refs = {it: thread.values.get((key[0], it, str(at))) for it, at in checkpoint["channel_versions"].items()}
        return checkpoint, {channel: ref for channel, ref in refs.items() if ref is not None}

    async def _writes(
        self, mode: Mode, thread: Thread, key: Key, only: object = None
    ) -> builtins.list[tuple[str, str, Any]]:
        writes = sorted(thread.writes.get(key, {}).copy().items(), key=lambda it: writes_sort_key(it[1][0], *it[0]))
        wanted = [(task, channel, ref) for (task, _), (_, channel, ref) in writes if only in (None, channel)]
        return [(task, channel, await self._load(mode, thread, ref)) for task, channel, ref in wanted]

    async def _tuple(self, mode: Mode, thread: Thread, key: Key) -> CheckpointTuple:
        saved, (checkpoint, refs) = thread.checkpoints[key], await self._value_refs(mode, thread, key)
        checkpoint["channel_values"] = {channel: await self._load(mode, thread, ref) for channel, ref in refs.items()}
        if key in thread.edits:
            await self._edit(mode, thread, checkpoint, thread.edits[key])
        parent = _config(thread, (key[0], saved.parent)) if saved.parent else None
        metadata, writes = await self._load(mode, thread, saved.metadata), await self._writes(mode, thread, key)
        return CheckpointTuple(_config(thread, key), checkpoint, metadata, parent, writes)

    async def _edit(self, mode: Mode, thread: Thread, checkpoint: Checkpoint, seq: int) -> None:
        """Gives `checkpoint` the state that a person has left in entry `seq`."""
        state = await thread.read_state(mode, seq)
        try:
            values = edited(checkpoint, state)
        except (ValueError, TypeError, NotImplementedError) as error:
            raise Invalid(
                f"the edit of thread {thread.id} in entry {seq} does not fit its state; edit it again: {error}"
            ) from error
        checkpoint["channel_values"].update(values)
        # Earlier checkpoints have the same versions, and keep their values.
        checkpoint["channel_versions"].update({it: f"{checkpoint['channel_versions'][it]}.{seq}" for it in values})

    async def _find(self, mode: Mode, config: RunnableConfig) -> tuple[Thread, Key | None]:
        thread, (namespace, id) = await self._thread(config).catch_up(mode), _key(config)
        if id:
            return thread, (namespace, id) if (namespace, id) in thread.checkpoints else None
        return thread, next(iter(thread.keys(namespace)), None)

    async def _get_tuple(self, mode: Mode, config: RunnableConfig) -> CheckpointTuple | None:
        # Each graph and subgraph starts by asking for its checkpoint.
        if known := contexts.get():
            known.meet(config)
        thread, key = await self._find(mode, config)
        return key and await self._tuple(mode, thread, key)

    async def _matching(
        self,
        mode: Mode,
        config: RunnableConfig | None,
        filter: dict[str, Any] | None,
        before: RunnableConfig | None,
        limit: int | None,
    ) -> builtins.list[tuple[Thread, Key]]:
        wanted, end, found = (config or {}).get("configurable", {}), _key(before)[1] if before else None, []
        for thread in [self._thread(config)] if "thread_id" in wanted else await self._all_threads(mode):
            for key in (await thread.catch_up(mode)).keys(wanted.get("checkpoint_ns")):
                if wanted.get("checkpoint_id") in (None, key[1]) and not (end and key[1] >= end):
                    metadata = await self._load(mode, thread, thread.checkpoints[key].metadata) if filter else {}
                    if not filter or all(metadata.get(name) == it for name, it in filter.items()):
                        found.append((thread, key))
        return sorted(found, key=lambda it: it[1][1], reverse=True)[:limit]

    def list(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> Iterator[CheckpointTuple]:
        for found in complete(self._matching(BLOCKING, config, filter, before, limit)):
            yield complete(self._tuple(BLOCKING, *found))

    async def alist(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> AsyncIterator[CheckpointTuple]:
        for found in await self._matching(AWAITING, config, filter, before, limit):
            yield await self._tuple(AWAITING, *found)

    async def _put(
        self,
        mode: Mode,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        thread, (namespace, parent), attached = self._thread(config), _key(config), Attachments()
        # Another serializer may be there to encrypt the state, which must not then be stored in the clear.
        if not namespace:
            is_public = type(self.serde) is JsonPlusSerializer
            attached = Attachments.showing(self._store, shown(checkpoint) if is_public else None)
        if parent and not thread.has_been_read:
            await thread.catch_up(mode)
        if (namespace, parent) in thread.edits:
            # An edited value has a version of its own, under which nothing has been stored yet.
            new_versions = checkpoint["channel_versions"]
        values, dump = checkpoint["channel_values"], self.serde.dumps_typed
        note = {
            "op": "put",
            "ns": namespace,
            "id": checkpoint["id"],
            "parent": parent,
            "values": [
                [it, str(at), attached.add(it, dump(values[it]))] for it, at in new_versions.items() if it in values
            ],
            "checkpoint": attached.add("checkpoint", dump({**checkpoint, "channel_values": {}})),
            "metadata": attached.add("metadata", dump(get_checkpoint_metadata(config, metadata))),
        }
        await thread.add(mode, note, attached, config)
        return _config(thread, (namespace, checkpoint["id"]))

    async def _put_writes(
        self, mode: Mode, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        (namespace, id), attached = _key(config), Attachments()
        stored = [
            [WRITES_IDX_MAP.get(channel, index), channel, attached.add(f"write {channel}", self.serde.dumps_typed(it))]
            for index, (channel, it) in enumerate(writes)
        ]
        note = {"op": "writes", "ns": namespace, "id": id, "task": task_id, "path": task_path, "writes": stored}
        await self._thread(config).add(mode, note, attached, config)

    async def _history(
        self, mode: Mode, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        thread, key = await self._find(mode, config)
        histories: dict[str, DeltaChannelHistory] = {channel: {"writes": []} for channel in channels}
        for ancestor, unseeded, seeds in await self._ancestors(mode, thread, key, channels):
            for channel in unseeded:
                histories[channel]["writes"][:0] = await self._writes(mode, thread, ancestor, channel)
                if channel in seeds:
                    histories[channel]["seed"] = await self._load(mode, thread, seeds[channel])
        return histories

    async def _ancestors(
        self, mode: Mode, thread: Thread, key: Key | None, channels: Sequence[str]
    ) -> builtins.list[tuple[Key, set[str], dict[str, Ref]]]:
        """Those from which delta `channels` are rebuilt, each with the channels that need it, and the values in it."""
        ancestors, unseeded = [], set(channels)
        while key and unseeded and (key := (key[0], thread.checkpoints[key].parent or "")) in thread.checkpoints:
            _, refs = await self._value_refs(mode, thread, key)
            ancestors.append((key, unseeded, refs))
            unseeded = unseeded - refs.keys()
        return ancestors

    async def _delete_thread(self, mode: Mode, thread_id: str) -> None:
        thread = await self._named(str(thread_id)).catch_up(mode)
        if thread.checkpoints or thread.writes:
            await thread.add(mode, {"op": "clear"}, Attachments.showing(self._store, None))

    async def _delete_for_runs(self, mode: Mode, run_ids: Sequence[str]) -> None:
        ids = set(map(str, run_ids))
        for thread in await self._all_threads(mode) if ids else []:
            saved = (await thread.catch_up(mode)).checkpoints.copy()
            runs = {key: str((await self._load(mode, thread, it.metadata)).get("run_id")) for key, it in saved.items()}
            await thread.drop(mode, [key for key, run in runs.items() if run in ids])

    async def _prune(self, mode: Mode, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        if strategy not in ("keep_latest", "delete"):
            raise Invalid(f'strategy must be "keep_latest" or "delete"; it is {strategy!r}')
        for id in thread_ids:
            if strategy == "delete":
                await self._delete_thread(mode, id)
                continue
            thread = await self._named(str(id)).catch_up(mode)
            keys, kept = thread.keys(), set()
            for key in {key[0]: key for key in reversed(keys)}.values():
                # A delta channel would be empty without the writes since its last snapshot.
                deltas = (await self._load(mode, thread, thread.checkpoints[key].metadata)).get(
                    "counters_since_delta_snapshot"
                )
                kept |= {key, *(it[0] for it in await self._ancestors(mode, thread, key, builtins.list(deltas or ())))}
            await thread.drop(mode, [key for key in keys if key not in kept])

    async def _copy_thread(self, mode: Mode, source_thread_id: str, target_thread_id: str) -> None:
        source, target = await self._named(str(source_thread_id)).catch_up(mode), self._named(str(target_thread_id))
        for key in reversed(source.keys()):
            saved = await self._tuple(mode, source, key)
            config = _config(target, (key[0], source.checkpoints[key].parent or ""))
            await self._put(mode, config, saved.checkpoint, saved.metadata, saved.checkpoint["channel_versions"])
            for (task, index), (path, channel, ref) in source.writes.get(key, {}).copy().items():
                attached = Attachments()
                write = [index, channel, attached.add(f"write {channel}", await source.read(mode, ref))]
                note = {"op": "writes", "ns": key[0], "id": key[1], "task": task, "path": path, "writes": [write]}
                await target.add(mode, note, attached)

    def get_next_version(self, current: str | int | float | None, channel: None) -> str:
        # Two branches of a thread must not give different values one version.
        return f"{int(str(current or 0).partition('.')[0]) + 1:010}.{secrets.token_hex(6)}"

    get_tuple, aget_tuple = _blocking(_get_tuple), _awaiting(_get_tuple)
    put, aput = _blocking(_put), _awaiting(_put)
    put_writes, aput_writes = _blocking(_put_writes), _awaiting(_put_writes)
    get_delta_channel_history, aget_delta_channel_history = _blocking(_history), _awaiting(_history)
    delete_thread, adelete_thread = _blocking(_delete_thread), _awaiting(_delete_thread)
    delete_for_runs, adelete_for_runs = _blocking(_delete_for_runs), _awaiting(_delete_for_runs)
    prune, aprune = _blocking(_prune), _awaiting(_prune)
    copy_thread, acopy_thread = _blocking(_copy_thread), _awaiting(_copy_thread)

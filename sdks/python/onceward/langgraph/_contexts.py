"""Bringing back what tools have changed in a graph's `context`.

A change is recorded with its tool's outcome, but a resumed graph does not make the calls of its finished tasks again.
So each change is also a note of the thread, and those since the latest input are made when a graph starts again.
"""

import contextvars
from typing import Any

from langchain_core.runnables import RunnableConfig

from .._changes import expect_no_replay, restore
from .._context import Drive, InAgent, current
from .._modes import Mode
from ._thread import Attachments, Thread

# Where LangGraph keeps the `Runtime` in a config.
_RUNTIME = "__pregel_runtime"


class Contexts:
    """Those of one invocation. Each is known by its owner: the outermost graph that was given it."""

    def __init__(self, thread: Thread, input: str | None, lease: RunnableConfig) -> None:
        self._thread, self._input, self._lease = thread, input, lease
        self._noted: dict[str, list[str]] = {}
        # By the context's id. The context is kept so that no other object takes that id.
        self._owners: dict[int, tuple[str, object]] = {}

    async def load(self, mode: Mode, drive: Drive) -> None:
        for input, owner, ref in (await self._thread.catch_up(mode)).changes:
            if input == self._input:
                self._noted.setdefault(owner, []).append((await self._thread.read(mode, ref))[1].decode())
                expect_no_replay(drive, self._noted[owner][-1])

    def meet(self, config: RunnableConfig) -> None:
        """A graph or a subgraph is starting with `config`."""
        context = getattr(config["configurable"].get(_RUNTIME), "context", None)
        if context is None or id(context) in self._owners or not isinstance(current.get(), InAgent):
            return
        namespace = config["configurable"].get("checkpoint_ns")
        owner = f"{config.get('metadata', {}).get('langgraph_checkpoint_ns')} {namespace}" if namespace else ""
        self._owners[id(context)] = owner, context
        for changes in self._noted.get(owner, []):
            restore(context, changes)

    async def note(self, mode: Mode, context: object, collected: list[str]) -> None:
        owner, _ = self._owners[id(context)]
        for changes in collected:
            if changes not in self._noted.get(owner, []):
                attachments = Attachments()
                ref = attachments.add("context", ("json", changes.encode()))
                note: dict[str, Any] = {"op": "context", "input": self._input, "owner": owner, "changes": ref}
                await self._thread.add(mode, note, attachments, self._lease)


contexts: contextvars.ContextVar[Contexts | None] = contextvars.ContextVar("onceward.contexts", default=None)


def is_kept(context: object) -> bool:
    """It is not if its graph has no checkpoints, and so makes all its calls again."""
    return (known := contexts.get()) is not None and id(context) in known._owners

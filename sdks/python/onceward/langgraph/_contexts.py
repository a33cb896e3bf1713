"""Bringing back what tools have changed in a graph's `context`.

A change is recorded with its tool's outcome, but a resumed graph does not make the calls of its finished tasks again.
So each change is also a note of the thread, and those since the latest input are made when a graph starts again.
"""

import collections
import contextvars
import json
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.pregel.main import _coerce_context

from .._changes import bring_back, expect_no_replay, held_in, restore
from .._context import Drive, InAgent, current, refuse
from .._modes import Mode
from ._thread import Attachments, Thread

# Where LangGraph keeps the `Runtime` in a config.
RUNTIME = "__pregel_runtime"
_MOST_WHOLE = 1024

# By a thread and an input: the context that came with it, or has been brought back for it, and so lacks nothing.
_whole: collections.OrderedDict[tuple[str, str | None], object] = collections.OrderedDict()


def _mark_whole(thread: Thread, input: str | None, given: object) -> None:
    _whole[thread.id, input] = given
    if len(_whole) > _MOST_WHOLE:
        _whole.popitem(last=False)


async def held_by(mode: Mode, thread: Thread, last: Any, input: str | None, given: object, schema: Any) -> str | None:
    """What the context that is `given` with a new `input` has from the `last` one and those before it."""
    if last is None or given is None:
        return None
    refs = [ref for *whose, ref in (await thread.catch_up(mode)).changes if whose == [last["after"], ""]]
    changes = [(await thread.read(mode, ref))[1].decode() for ref in refs]
    if not (changes or "held" in last):
        return None
    if not (held := held_in(_coerce_context(schema, given), json.loads(last.get("held", "[]")), changes)):
        return None
    _mark_whole(thread, input, given)
    return json.dumps(held)


class Contexts:
    """Those of one invocation. Each is known by its owner: the outermost graph that was given it.

    `given` is the caller's context, and `held` is what `held_by` said of the one that came with the input.
    """

    def __init__(
        self, thread: Thread, input: str | None, lease: RunnableConfig, given: object, held: str | None
    ) -> None:
        self._thread, self._input, self._lease, self._given, self._held = thread, input, lease, given, held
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
        context = getattr(config["configurable"].get(RUNTIME), "context", None)
        if context is None or id(context) in self._owners or not isinstance(current.get(), InAgent):
            return
        namespace = config["configurable"].get("checkpoint_ns")
        owner = f"{config.get('metadata', {}).get('langgraph_checkpoint_ns')} {namespace}" if namespace else ""
        self._owners[id(context)] = owner, context
        if not owner and self._held:
            self._restore_earlier(context, self._held)
        for changes in self._noted.get(owner, []):
            restore(context, changes)

    def _restore_earlier(self, context: object, held: str) -> None:
        if _whole.get((self._thread.id, self._input)) is self._given:
            return
        if lost := bring_back(context, json.loads(held)):
            refuse(
                f"{lost} is not as it was when the thread's last input came, and tools had changed it before then; "
                "resume with a context that has what it had then, and keep what must last from one input to the next "
                "in the graph's state"
            )
        # A dict is made into a new object each time, which has to be given those values again.
        if context is self._given:
            _mark_whole(self._thread, self._input, context)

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

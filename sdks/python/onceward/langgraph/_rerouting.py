"""Having the conditional edges of a thread's last step choose again, after its state has been edited.

`update_state` does that, but it forgets where a node's own `Command` led, and a checkpoint does not say who chose each
of its tasks. So the edges are first tried on the state as it was. Whatever they do not account for is kept.
"""

from typing import Any, TypeAlias, cast

from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import merge_configs
from langgraph.checkpoint.base import Checkpoint, CheckpointTuple
from langgraph.pregel.main import _coerce_context
from langgraph.runtime import Runtime
from langgraph.types import Command, Send, StateSnapshot, StateUpdate

from .._context import at
from .._errors import Invalid, LeaseLost
from .._modes import Mode
from ._contexts import RUNTIME
from ._position import REROUTED, Graph, last_nodes
from ._saver import OncewardSaver
from ._thread import Thread

_Route: TypeAlias = list[str | Send]

# The channels that say which nodes are next, and which sends.
_TO, _SENDS = "branch:to:", "__pregel_tasks"


def _route(checkpoint: Checkpoint) -> _Route:
    values = checkpoint["channel_values"]
    return [*sorted(it.removeprefix(_TO) for it in values if it.startswith(_TO)), *values.get(_SENDS, ())]


class _Trial(OncewardSaver):
    """Reads as `saver` does, with or without the edit. It stores nothing, and only notes where the graph would go."""

    def __init__(self, saver: OncewardSaver, *, is_edited: bool) -> None:
        vars(self).update(vars(saver))
        self._is_edited = is_edited
        self.route: _Route = []

    async def _edit(self, mode: Mode, thread: Thread, checkpoint: Checkpoint, seq: int) -> None:
        if self._is_edited:
            await super()._edit(mode, thread, checkpoint, seq)

    def put(self, config: RunnableConfig, checkpoint: Checkpoint, *_: Any, **__: Any) -> RunnableConfig:
        # As it would be read back, so that it can be compared with one that has been stored.
        self.route = self.serde.loads_typed(self.serde.dumps_typed(_route(checkpoint)))
        return config

    async def aput(self, *args: Any, **kwargs: Any) -> RunnableConfig:
        return self.put(*args, **kwargs)

    def put_writes(self, *_: Any, **__: Any) -> None:
        pass

    async def aput_writes(self, *_: Any, **__: Any) -> None:
        pass


def _unaccounted(taken: _Route, chosen: _Route, *, is_one_task: bool) -> _Route:
    """The part of the route that was `taken` which the edges have not `chosen`."""
    rest, unmatched = list(taken), []
    for it in chosen:
        if it in rest:
            rest.remove(it)
        else:
            unmatched.append(it)
    for it in unmatched:
        # A send may carry a value that changes with each step, such as the number of steps that remain.
        alike = [
            at for at, other in enumerate(rest) if isinstance(other, Send) and other.node == getattr(it, "node", 0)
        ]
        if not (alike and is_one_task):
            raise ValueError(
                "they do not choose as they did even without the edit, as happens if each of several parallel tasks "
                "has chosen by its own result"
            )
        del rest[alike[-1]]
    return rest


async def reroute(mode: Mode, graph: Graph, state: StateSnapshot, config: RunnableConfig, context: object) -> bool:
    """Returns whether the edges have chosen otherwise, and so have made a checkpoint."""
    routers = {node for node, it in getattr(getattr(graph, "builder", None), "branches", {}).items() if it}
    nodes = await last_nodes(mode, graph, state) if routers else []
    if nodes is not None and not routers.intersection(nodes):
        return False
    runtime = Runtime(context=_coerce_context(graph.context_schema, context), store=graph.store)
    config = merge_configs(config, {"metadata": {REROUTED: True}, "configurable": {RUNTIME: runtime}})
    saver = cast(OncewardSaver, graph.checkpointer)

    async def choose(saver: OncewardSaver, kept: _Route) -> None:
        updates = [StateUpdate({}, it) for it in nodes or ()] or [StateUpdate({}, None)]
        if kept:
            updates[0] = StateUpdate(cast(Any, Command(goto=kept)), updates[0].as_node)
        twin = graph.copy({"checkpointer": saver})
        await twin.abulk_update_state(config, [updates]) if mode.ordered else twin.bulk_update_state(config, [updates])

    before, after = _Trial(saver, is_edited=False), _Trial(saver, is_edited=True)
    try:
        # Outside the run, as an effect that an edge made before the edit must not be made again.
        with at(None):
            await choose(before, [])
            await choose(after, [])
            if after.route == before.route:
                return False
            taken = _route(cast(CheckpointTuple, await before._get_tuple(mode, config)).checkpoint)
            await choose(saver, _unaccounted(taken, before.route, is_one_task=len(nodes or ()) <= 1))
    except LeaseLost:
        raise
    except Exception as error:
        raise Invalid(
            f"the state of thread {config['configurable']['thread_id']} was edited, and its conditional edges could "
            f"not choose again: {type(error).__name__}: {error}. Edit it again, or give it new input; an edge that "
            "makes a step or an effect must leave that to a node"
        ) from error
    return True

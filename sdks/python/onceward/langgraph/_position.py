"""Where a thread stands between two steps of its graph: at a breakpoint, or at an edit that may change its route."""

from collections.abc import Mapping
from typing import Any, TypeAlias

from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import merge_configs
from langgraph.pregel import Pregel
from langgraph.pregel.main import _coerce_context
from langgraph.runtime import Runtime
from langgraph.types import StateSnapshot, StateUpdate

from .._context import at
from .._errors import Invalid, LeaseLost
from .._modes import Mode
from ._contexts import RUNTIME

Graph: TypeAlias = Pregel[Any, Any, Any, Any]

# In the metadata of a checkpoint that `reroute` has made.
_REROUTED = "onceward_edit"


async def state_at(mode: Mode, graph: Graph, config: RunnableConfig) -> StateSnapshot:
    return await graph.aget_state(config) if mode.ordered else graph.get_state(config)


async def _last_nodes(mode: Mode, graph: Graph, state: StateSnapshot) -> list[str] | None:
    """Those of the step that led to `state`. They are not known if `update_state` made it."""
    while (state.metadata or {}).get(_REROUTED) and state.parent_config:
        state = await state_at(mode, graph, state.parent_config)
    if (source := (state.metadata or {}).get("source")) != "loop" or not state.parent_config:
        return [] if source == "input" else None
    return list(dict.fromkeys(task.name for task in (await state_at(mode, graph, state.parent_config)).tasks))


async def breakpoints(mode: Mode, graph: Graph, state: StateSnapshot, options: Mapping[str, Any]) -> list[str]:
    """The checkpoints at which the graph, or a subgraph, is stopped by `interrupt_before` or `interrupt_after`.

    LangGraph takes any resume as the order to go past those, and a worker has been given no such order.
    """

    def has_any(them: Any, nodes: list[str] | None) -> bool:
        return bool(them) and (nodes is None or any(it in them or (them == "*" and it != "__start__") for it in nodes))

    async def within(inner: Graph, state: StateSnapshot, options: Mapping[str, Any]) -> list[str]:
        before = options.get("interrupt_before") or inner.interrupt_before_nodes
        after = options.get("interrupt_after") or inner.interrupt_after_nodes
        # A fork is made by a caller who has gone back to that checkpoint in order to go on from it.
        is_stopped = (state.metadata or {}).get("source") not in (None, "fork") and (
            has_any(before, [task.name for task in state.tasks])
            or (bool(after) and has_any(after, await _last_nodes(mode, graph, state)))
        )
        found = [state.config["configurable"]["checkpoint_id"]] if is_stopped else []
        for task in state.tasks:
            if isinstance(task.state, dict) and task.result is None:
                for subgraph in inner.nodes[task.name].subgraphs[:1]:
                    if isinstance(subgraph, Pregel):
                        found += await within(subgraph, await state_at(mode, graph, task.state), {})
        return found

    return await within(graph, state, options) if state.tasks else []


async def reroute(mode: Mode, graph: Graph, state: StateSnapshot, config: RunnableConfig, context: object) -> bool:
    """Has the last step's conditional edges choose again, as `update_state` does. Returns whether it has any."""
    routers = {node for node, it in getattr(getattr(graph, "builder", None), "branches", {}).items() if it}
    nodes = await _last_nodes(mode, graph, state) if routers else []
    if nodes is not None and not routers.intersection(nodes):
        return False
    runtime = Runtime(context=_coerce_context(graph.context_schema, context), store=graph.store)
    config = merge_configs(config, {"metadata": {_REROUTED: True}, "configurable": {RUNTIME: runtime}})
    updates = [[StateUpdate({}, node) for node in nodes] if nodes else [StateUpdate({}, None)]]
    try:
        # Outside the run, as an effect that an edge made before the edit must not be made again.
        with at(None):
            await graph.abulk_update_state(config, updates) if mode.ordered else graph.bulk_update_state(
                config, updates
            )
    except LeaseLost:
        raise
    except Exception as error:
        raise Invalid(
            f"the state of thread {config['configurable']['thread_id']} was edited, and its conditional edges could "
            f"not choose again: {type(error).__name__}: {error}. Edit it again, or give it new input; an edge that "
            "makes a step or an effect must leave that to a node"
        ) from error
    return True

"""Where a thread stands between two steps: which nodes have just run, and whether it is at a breakpoint."""

from collections.abc import Mapping
from typing import Any, TypeAlias

from langchain_core.runnables import RunnableConfig
from langgraph.pregel import Pregel
from langgraph.types import StateSnapshot

from .._modes import Mode

Graph: TypeAlias = Pregel[Any, Any, Any, Any]

# In the metadata of a checkpoint that `reroute` has made.
REROUTED = "onceward_edit"


async def state_at(mode: Mode, graph: Graph, config: RunnableConfig) -> StateSnapshot:
    return await graph.aget_state(config) if mode.ordered else graph.get_state(config)


async def last_nodes(mode: Mode, graph: Graph, state: StateSnapshot) -> list[str] | None:
    """The node of each task of the step that led to `state`. They are not known if `update_state` made it."""
    while (state.metadata or {}).get(REROUTED) and state.parent_config:
        state = await state_at(mode, graph, state.parent_config)
    if (source := (state.metadata or {}).get("source")) != "loop" or not state.parent_config:
        return [] if source == "input" else None
    return [task.name for task in (await state_at(mode, graph, state.parent_config)).tasks]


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
            or (bool(after) and has_any(after, await last_nodes(mode, graph, state)))
        )
        found = [state.config["configurable"]["checkpoint_id"]] if is_stopped else []
        for task in state.tasks:
            if isinstance(task.state, dict) and task.result is None:
                for subgraph in inner.nodes[task.name].subgraphs[:1]:
                    if isinstance(subgraph, Pregel):
                        found += await within(subgraph, await state_at(mode, graph, task.state), {})
        return found

    return await within(graph, state, options) if state.tasks else []

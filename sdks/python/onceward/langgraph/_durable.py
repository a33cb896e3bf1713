"""`durable`, which takes a graph, a chat model or a `ToolNode`."""

from typing import Any, TypeVar, overload

from langchain_core.language_models import BaseChatModel
from langchain_core.runnables import RunnableBinding
from langgraph.prebuilt import ToolNode
from langgraph.pregel import Pregel

from .._adapting import Declaration, ToolDeclarations
from .._errors import Invalid
from .._step import step
from ._graph import DurableGraph
from ._models import durable_model
from ._saver import OncewardSaver
from ._tools import durable_tool_node

_Model = TypeVar("_Model", bound=BaseChatModel)
_Node = TypeVar("_Node", bound=ToolNode)


@overload
def durable(graph: Pregel[Any, Any, Any, Any], *, name: str | None = None) -> DurableGraph: ...
@overload
def durable(graph: _Model, /, *, model: Declaration = step) -> _Model: ...
@overload
def durable(graph: _Node, /, *, tools: ToolDeclarations | None = None) -> _Node: ...
def durable(
    graph: Any, *, name: str | None = None, model: Declaration = step, tools: ToolDeclarations | None = None
) -> Any:
    """Makes a graph durable, or a part that one of its nodes uses. What it is given is left as it was.

    - Of a graph whose checkpointer is an `OncewardSaver`, one process at a time runs each thread. Its nodes can make
      steps and effects, and its interrupts are questions of the thread's run. A worker can be given it.
    - A graph with no checkpointer can be invoked inside an agent or a conversation's turn, as a part of that run.
    - Of a chat model, each request is a step.
    - Of a `ToolNode`, each call of a tool is an effect, unless it is declared otherwise.

    Args:
        name: For a graph, what workers know its threads by. By default, the name that it was compiled with.
        model: For a chat model, the options of its requests, as in `onceward.step(retries=3)`.
        tools: For a `ToolNode`, `onceward.step` or `onceward.effect`, with any options, by the tools' names.
    """
    if tools is not None and not isinstance(graph, ToolNode):
        raise Invalid("tools= is for a ToolNode; for create_agent, give it to OncewardMiddleware")
    if name is not None and not hasattr(graph, "checkpointer"):
        raise Invalid("name= is for a compiled graph")
    if isinstance(graph, BaseChatModel):
        return durable_model(graph, model)
    if isinstance(graph, RunnableBinding) and isinstance(graph.bound, BaseChatModel):
        return graph.model_copy(update={"bound": durable_model(graph.bound, model)})
    if model is not step:
        raise Invalid("model= is for a chat model; for create_agent, give it to OncewardMiddleware")
    if isinstance(graph, ToolNode):
        return durable_tool_node(graph, tools)
    if not hasattr(graph, "checkpointer"):
        raise Invalid(
            f"expected a compiled graph, a chat model or a ToolNode, not a {type(graph).__name__}; "
            "make a model durable first, and then build on it"
        )
    if graph.checkpointer and not isinstance(graph.checkpointer, OncewardSaver):
        raise Invalid("the graph must be compiled with checkpointer=OncewardSaver(runtime)")
    return DurableGraph(graph, name)

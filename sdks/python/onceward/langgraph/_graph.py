"""The wrapper that takes a thread's lease before its graph runs."""

import contextlib
from collections.abc import AsyncIterator, Iterator
from typing import Any

from langchain_core.runnables import Runnable, RunnableConfig
from langgraph.pregel import Pregel

from .._context import at
from .._errors import Invalid
from .._modes import AWAITING, BLOCKING, complete
from ._lease import Invocation
from ._saver import OncewardSaver

_END: Any = object()


def durable(graph: Pregel[Any, Any, Any, Any]) -> "DurableGraph":
    """Has one process at a time run each thread of `graph`, whose checkpointer must be an `OncewardSaver`.

    Its nodes can then make steps and effects, and its interrupts are questions of the thread's run.
    """
    if not isinstance(getattr(graph, "checkpointer", None), OncewardSaver):
        raise Invalid("the graph must be compiled with checkpointer=OncewardSaver(runtime)")
    return DurableGraph(graph)


def _options(given: dict[str, Any]) -> dict[str, Any]:
    if given.get("durability") not in (None, "sync"):
        raise Invalid('a durable graph syncs each checkpoint before it goes on, so durability can only be "sync"')
    return given | {"durability": "sync"}


class DurableGraph(Runnable[Any, Any]):
    """What `durable` returns. Whatever does not run the graph, such as `get_state`, is the graph's own."""

    def __init__(self, graph: Pregel[Any, Any, Any, Any]) -> None:
        self.graph = graph

    def __getattr__(self, name: str) -> Any:
        return getattr(self.graph if name != "graph" else None, name)

    def get_graph(self, config: RunnableConfig | None = None, **options: Any) -> Any:
        return self.graph.get_graph(config, **options)

    def invoke(self, input: Any, config: RunnableConfig | None = None, **options: Any) -> Any:
        invocation, options, result = Invocation(BLOCKING, self.graph, input, config), _options(options), None
        while given := complete(invocation.next()):
            try:
                with at(invocation.where):
                    result = self.graph.invoke(*given, **options)
            except BaseException as error:
                complete(invocation.failed(error))
        return result

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **options: Any) -> Any:
        invocation, options, result = Invocation(AWAITING, self.graph, input, config), _options(options), None
        while given := await invocation.next():
            try:
                with at(invocation.where):
                    result = await self.graph.ainvoke(*given, **options)
            except BaseException as error:
                await invocation.failed(error)
        return result

    def stream(self, input: Any, config: RunnableConfig | None = None, **options: Any) -> Iterator[Any]:
        invocation, options = Invocation(BLOCKING, self.graph, input, config), _options(options)
        while given := complete(invocation.next()):
            chunks: Any = self.graph.stream(*given, **options)
            try:
                while True:
                    # Not round the yield, or the reader's own code would be inside the run.
                    with at(invocation.where):
                        chunk = next(chunks, _END)
                    if chunk is _END:
                        break
                    yield chunk
            except BaseException as error:
                with at(invocation.where), contextlib.suppress(BaseException):
                    chunks.close()
                complete(invocation.failed(error))

    async def astream(self, input: Any, config: RunnableConfig | None = None, **options: Any) -> AsyncIterator[Any]:
        invocation, options = Invocation(AWAITING, self.graph, input, config), _options(options)
        while given := await invocation.next():
            chunks: Any = self.graph.astream(*given, **options)
            try:
                while True:
                    with at(invocation.where):
                        chunk = await anext(chunks, _END)
                    if chunk is _END:
                        break
                    yield chunk
            except BaseException as error:
                with at(invocation.where), contextlib.suppress(BaseException):
                    await chunks.aclose()
                await invocation.failed(error)

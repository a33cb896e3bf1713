"""The wrapper that takes a thread's lease before its graph runs."""

import contextlib
from collections.abc import AsyncIterator, Iterator
from typing import Any

from langchain_core.runnables import Runnable, RunnableConfig
from langgraph.pregel import Pregel

from .._errors import Invalid
from .._modes import AWAITING, BLOCKING, complete
from ._lease import Invocation

_END: Any = object()


def _options(given: dict[str, Any]) -> dict[str, Any]:
    if given.get("durability") not in (None, "sync"):
        raise Invalid('a durable graph syncs each checkpoint before it goes on, so durability can only be "sync"')
    return given | {"durability": "sync"}


class DurableGraph(Runnable[Any, Any]):
    """What `durable` returns for a graph. Whatever does not run it, such as `get_state`, is the graph's own."""

    def __init__(self, graph: Pregel[Any, Any, Any, Any]) -> None:
        self.graph = graph

    def __getattr__(self, name: str) -> Any:
        return getattr(self.graph if name != "graph" else None, name)

    def get_graph(self, config: RunnableConfig | None = None, **options: Any) -> Any:
        return self.graph.get_graph(config, **options)

    def invoke(self, input: Any, config: RunnableConfig | None = None, **options: Any) -> Any:
        invocation = Invocation(BLOCKING, self.graph, input, config, options.get("context"))
        options, result = _options(options), None
        while given := complete(invocation.next()):
            try:
                with invocation.inside():
                    result = self.graph.invoke(*given, **options)
            except BaseException as error:
                complete(invocation.failed(error))
        return result

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **options: Any) -> Any:
        invocation = Invocation(AWAITING, self.graph, input, config, options.get("context"))
        options, result = _options(options), None
        while given := await invocation.next():
            try:
                with invocation.inside():
                    result = await self.graph.ainvoke(*given, **options)
            except BaseException as error:
                await invocation.failed(error)
        return result

    def stream(self, input: Any, config: RunnableConfig | None = None, **options: Any) -> Iterator[Any]:
        invocation = Invocation(BLOCKING, self.graph, input, config, options.get("context"))
        options = _options(options)
        while given := complete(invocation.next()):
            chunks: Any = self.graph.stream(*given, **options)
            try:
                while True:
                    # Not round the yield, or the reader's own code would be inside the run.
                    with invocation.inside():
                        chunk = next(chunks, _END)
                    if chunk is _END:
                        break
                    yield chunk
            except BaseException as error:
                with invocation.inside(), contextlib.suppress(BaseException):
                    chunks.close()
                complete(invocation.failed(error))

    async def astream(self, input: Any, config: RunnableConfig | None = None, **options: Any) -> AsyncIterator[Any]:
        invocation = Invocation(AWAITING, self.graph, input, config, options.get("context"))
        options = _options(options)
        while given := await invocation.next():
            chunks: Any = self.graph.astream(*given, **options)
            try:
                while True:
                    with invocation.inside():
                        chunk = await anext(chunks, _END)
                    if chunk is _END:
                        break
                    yield chunk
            except BaseException as error:
                with invocation.inside(), contextlib.suppress(BaseException):
                    await chunks.aclose()
                await invocation.failed(error)

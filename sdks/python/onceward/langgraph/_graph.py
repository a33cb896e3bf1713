"""The wrapper that takes a thread's lease before its graph runs."""

import contextlib
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from typing import Any

from langchain_core.runnables import Runnable, RunnableConfig
from langgraph.pregel import Pregel

from .._errors import Invalid
from .._modes import AWAITING, BLOCKING, Mode, complete
from .._native import Store
from .._options import text
from .._worker import SelfDriven
from ._in_agent import InlineInvocation
from ._lease import Invocation
from ._working import Threads

_END: Any = object()
# What LangGraph calls a graph that was compiled with no name.
_UNNAMED = "LangGraph"


class DurableGraph(Runnable[Any, Any], SelfDriven):
    """What `durable` returns for a graph. Whatever does not run it, such as `get_state`, is the graph's own."""

    def __init__(self, graph: Pregel[Any, Any, Any, Any], name: str | None = None) -> None:
        self.graph = graph
        self._name = (
            text("a graph's name", name) if name is not None else None if graph.name == _UNNAMED else graph.name
        )

    @classmethod
    def _for_worker(cls, store: Store, given: Sequence[Any], dependencies: Mapping[str, Any]) -> Threads:
        return Threads(store, given, dependencies)

    def _invocation(
        self, mode: Mode, input: Any, config: RunnableConfig | None, options: dict[str, Any]
    ) -> Invocation | InlineInvocation:
        if not self.graph.checkpointer:
            return InlineInvocation(mode, input, config, options)
        if options.get("durability") not in (None, "sync"):
            raise Invalid('a durable graph syncs each checkpoint before it goes on, so durability can only be "sync"')
        return Invocation(mode, self.graph, self._name, input, config, options)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.graph if name != "graph" else None, name)

    def get_graph(self, config: RunnableConfig | None = None, **options: Any) -> Any:
        return self.graph.get_graph(config, **options)

    def invoke(self, input: Any, config: RunnableConfig | None = None, **options: Any) -> Any:
        return self._invoke(self._invocation(BLOCKING, input, config, options))

    def _invoke(self, invocation: Invocation | InlineInvocation) -> Any:
        result = None
        while given := complete(invocation.next()):
            try:
                with invocation.inside():
                    result = self.graph.invoke(**given)
            except BaseException as error:
                complete(invocation.failed(error))
        return result if invocation.stopped_at is None else invocation.stopped_at

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **options: Any) -> Any:
        return await self._ainvoke(self._invocation(AWAITING, input, config, options))

    async def _ainvoke(self, invocation: Invocation | InlineInvocation) -> Any:
        result = None
        while given := await invocation.next():
            try:
                with invocation.inside():
                    result = await self.graph.ainvoke(**given)
            except BaseException as error:
                await invocation.failed(error)
        return result if invocation.stopped_at is None else invocation.stopped_at

    def stream(self, input: Any, config: RunnableConfig | None = None, **options: Any) -> Iterator[Any]:
        invocation = self._invocation(BLOCKING, input, config, options)
        while given := complete(invocation.next()):
            chunks: Any = self.graph.stream(**given)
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
        invocation = self._invocation(AWAITING, input, config, options)
        while given := await invocation.next():
            chunks: Any = self.graph.astream(**given)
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

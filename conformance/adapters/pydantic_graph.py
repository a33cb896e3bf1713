"""pydantic-graph 1, with `FileStatePersistence`."""

from __future__ import annotations

import asyncio
from dataclasses import dataclass
from typing import Any

from pydantic_graph import BaseNode, End, GraphRuntimeError
from pydantic_graph.graph import Graph
from pydantic_graph.persistence.file import FileStatePersistence

from .. import world
from ..adapter import Adapter, NotOffered, Outcome

RUN = world.STORE / "run.json"


@dataclass
class State:
    key: str | None = None


@dataclass
class Read(BaseNode[State]):
    async def run(self, ctx: Any) -> Draw:
        world.read()
        return Draw()


@dataclass
class Draw(BaseNode[State]):
    async def run(self, ctx: Any) -> Pay:
        return Pay(world.draw())


@dataclass
class Ask(BaseNode[State]):
    """Never run. It marks the wait, and whoever claims its snapshot goes on from `Pay` with the answer."""

    async def run(self, ctx: Any) -> Pay:
        raise NotImplementedError


@dataclass
class Pay(BaseNode[State, None, Any]):
    what: Any

    async def run(self, ctx: Any) -> End[Any]:
        return End(world.pay(self.what, ctx.state.key))


GRAPH: Any = Graph(nodes=[Read, Draw, Ask, Pay], state_type=State, run_end_type=Any, auto_instrument=False)


class PydanticGraph(Adapter):
    title = "pydantic-graph"
    distribution = "pydantic-graph"

    def start(self) -> Outcome:
        if self.agent == "question":
            asyncio.run(GRAPH.initialize(Ask(), _persistence(), state=State()))
            return Outcome("waiting", "question")
        if self.agent not in ("payment", "keyed payment"):
            raise NotOffered
        state = State("run:pay" if self.agent == "keyed payment" else None)
        asyncio.run(GRAPH.initialize(Read(), _persistence(), state=state))
        return self.resume()

    def resume(self) -> Outcome:
        try:
            return asyncio.run(_drive())
        except GraphRuntimeError as error:
            if "Unable to restore snapshot" not in str(error):
                raise
            return Outcome("refused")

    def answer(self, value: Any) -> Outcome:
        snapshot = asyncio.run(_persistence().load_next())
        if snapshot is None or not isinstance(snapshot.node, Ask):
            return Outcome("refused")
        return Outcome("finished", GRAPH.run_sync(Pay(value), state=snapshot.state, persistence=_persistence()).output)

    def fork(self, value: Any) -> Outcome:
        asked = asyncio.run(_persistence().load_all())[0]
        fork = FileStatePersistence[State, Any](world.STORE / "fork.json")
        return Outcome("finished", GRAPH.run_sync(Pay(value), state=asked.state, persistence=fork).output)

    def recall(self) -> Outcome:
        return Outcome("finished", asyncio.run(_persistence().load_all())[-1].result.data)

    def edit(self, old: str, new: str) -> None:
        RUN.write_text(RUN.read_text().replace(old, new))


def _persistence() -> Any:
    persistence = FileStatePersistence[State, Any](RUN)
    persistence.set_graph_types(GRAPH)
    return persistence


async def _drive() -> Outcome:
    async with GRAPH.iter_from_persistence(_persistence()) as run:
        while not isinstance(node := await run.next(), End):
            if isinstance(node, Pay):
                world.see(node.what)
    return Outcome("finished", node.data)


if __name__ == "__main__":
    PydanticGraph.main()

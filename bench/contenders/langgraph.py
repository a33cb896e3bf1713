"""LangGraph, with `durability="sync"`. A step is one pass of a node, and its state holds only the last result."""

import time
from collections.abc import Sequence
from typing import Annotated, Any, TypedDict

from langgraph.channels.delta import DeltaChannel
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import END, START, StateGraph
from langgraph.types import Command

from .. import workloads
from ..workloads import MESSAGES, RESULTS, TURNS, Figures, Message


class Count(TypedDict):
    left: int
    total: int
    result: str


def produce(state: Count) -> Any:
    left, result = state["left"] - 1, RESULTS[state["left"]]
    update = {"left": left, "total": state["total"] + len(result), "result": result}
    return Command(update=update, goto="produce" if left else END)


async def produce_async(state: Count) -> Any:
    return produce(state)


def _counter(node: Any, saver: Any) -> Any:
    return StateGraph(Count).add_node("produce", node).add_edge(START, "produce").compile(saver)


def _options(id: str) -> dict[str, Any]:
    return {"config": {"configurable": {"thread_id": id}, "recursion_limit": 10**6}, "durability": "sync"}


def steps(store: str) -> Figures:
    with (PostgresSaver if workloads.is_postgres(store) else SqliteSaver).from_conn_string(store) as saver:
        saver.setup()
        graph = _counter(produce, saver)
        return workloads.one_run(lambda id, count: graph.invoke({"left": count, "total": 0}, **_options(id))["total"])


async def concurrent(store: str) -> Figures:
    async def run(id: str, count: int) -> int:
        return int((await graph.ainvoke({"left": count, "total": 0}, **_options(id)))["total"])

    kind = AsyncPostgresSaver if workloads.is_postgres(store) else AsyncSqliteSaver
    async with kind.from_conn_string(store) as saver:
        await saver.setup()
        graph = _counter(produce_async, saver)
        return await workloads.many_runs(run)


def _extend(so_far: list[Message], writes: Sequence[list[Message]]) -> list[Message]:
    return [*so_far, *(message for write in writes for message in write)]


class Chat(TypedDict):
    messages: Annotated[list[Message], DeltaChannel(_extend)]


def history(store: str) -> Figures:
    def reply(state: Chat) -> Any:
        count = len(state["messages"])
        return Command(update={"messages": [MESSAGES[count]]}, goto="reply" if count + 1 < TURNS else END)

    with SqliteSaver.from_conn_string(store) as saver:
        saver.setup()
        graph = StateGraph(Chat).add_node("reply", reply).add_edge(START, "reply").compile(saver)
        began = time.perf_counter()
        state = graph.invoke({"messages": []}, **_options("history"))
        seconds = time.perf_counter() - began
    assert state["messages"] == MESSAGES
    return workloads.history_figures(store, seconds)


if __name__ == "__main__":
    workloads.main(steps, concurrent, history)

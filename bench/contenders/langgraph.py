"""LangGraph, with `durability="sync"`. A step is one pass of a node, and its state holds only the last result."""

import time
from collections.abc import Callable, Sequence
from typing import Annotated, Any, TypedDict

from langgraph.channels.delta import DeltaChannel
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.types import Command

from .. import prose, workloads
from ..prose import Message
from ..workloads import CHAT_TURNS, RESULTS, TURNS, Figures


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


def _time_history(store: str, messages: list[Message]) -> float:
    def reply(state: Chat) -> Any:
        count = len(state["messages"])
        return Command(update={"messages": [messages[count]]}, goto="reply" if count + 1 < len(messages) else END)

    with SqliteSaver.from_conn_string(store) as saver:
        saver.setup()
        graph = StateGraph(Chat).add_node("reply", reply).add_edge(START, "reply").compile(saver)
        began = time.perf_counter()
        state = graph.invoke({"messages": []}, **_options("history"))
        seconds = time.perf_counter() - began
    assert state["messages"] == messages
    return seconds


def history(store: str) -> Figures:
    return workloads.history_figures(store, prose.messages(TURNS), _time_history)


def _time_chat(saver: Any, messages: list[Message]) -> float:
    """A turn is one call of the graph, which loads the thread, and adds a user's message and the reply to it."""
    texts = [message["content"] for message in messages]

    def reply(state: MessagesState) -> Any:
        return {"messages": [("ai", texts[len(state["messages"])])]}

    graph: Any = StateGraph(MessagesState).add_node("reply", reply).add_edge(START, "reply").compile(saver)
    began = time.perf_counter()
    for text in texts[::2]:
        graph.invoke({"messages": [("user", text)]}, **_options("chat"))
    seconds = time.perf_counter() - began
    assert [it.content for it in graph.get_state(_options("chat")["config"]).values["messages"]] == texts
    return seconds


def _chat_figures(store: str, chat: Callable[[str, list[Message]], float]) -> Figures:
    figures = workloads.history_figures(store, prose.messages(2 * CHAT_TURNS), chat)
    # A turn has two messages.
    return figures | {"turns/s": figures["turns/s"] / 2}


def chat(store: str) -> Figures:
    def on_its_saver(store: str, messages: list[Message]) -> float:
        with SqliteSaver.from_conn_string(store) as saver:
            saver.setup()
            return _time_chat(saver, messages)

    return _chat_figures(store, on_its_saver)


def chat_on_onceward(store: str) -> Figures:
    # Not at the top, since the adapter adds a hook to LangChain that LangGraph's own trials should not pay for.
    import onceward as ow
    from onceward.langgraph import OncewardSaver

    def on_our_saver(store: str, messages: list[Message]) -> float:
        with ow.Runtime(store) as runtime:
            return _time_chat(OncewardSaver(runtime), messages)

    return _chat_figures(store, on_our_saver)


if __name__ == "__main__":
    workloads.main(steps, concurrent, history, chat, chat_on_onceward)

"""LangGraph, with its SQLite checkpointer and `durability="sync"`."""

import asyncio
import operator
import os
import sqlite3
from collections.abc import Callable
from contextlib import closing
from functools import cached_property
from typing import Annotated, Any, TypedDict

from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.func import entrypoint, task
from langgraph.graph import START, StateGraph
from langgraph.runtime import get_runtime
from langgraph.types import Command, interrupt
from pydantic import BaseModel, ValidationError

from .. import world
from ..adapter import Adapter, Outcome

DATABASE = world.STORE / "checkpoints.db"
THREAD = {"configurable": {"thread_id": "run"}}


class State(TypedDict, total=False):
    result: Any


class Sides(TypedDict, total=False):
    sides: Annotated[list[str], operator.add]
    result: list[str]


class Answer(BaseModel):
    cents: int


@task
def pay(what: Any, keyed: bool = False) -> Any:
    info = get_runtime().execution_info
    assert info
    return world.pay(what, f"{info.thread_id}:{info.task_id}" if keyed else None)


@task
def quote(cents: int) -> str:
    return world.quote(cents)


def payment(pay: Callable[[Any], Any]) -> Any:
    graph = StateGraph(State)
    graph.add_sequence(
        [
            ("read", lambda state: world.read()),
            ("draw", lambda state: {"result": world.draw()}),
            ("pay", lambda state: {"result": pay(world.see(state["result"]))}),
        ]
    )
    return graph.add_edge(START, "read")


def question(pay: Callable[[Any], Any]) -> Any:
    graph = StateGraph(State)
    graph.add_sequence(
        [
            ("ask", lambda state: {"result": interrupt("How much?", response_schema=Answer).cents}),
            ("pay", lambda state: {"result": pay(state["result"])}),
        ]
    )
    return graph.add_edge(START, "ask")


def pair() -> Any:
    graph = StateGraph(Sides)
    graph.add_node("left", lambda state: {"sides": [asyncio.run(world.fetch("left"))]})
    graph.add_node("right", lambda state: {"sides": [asyncio.run(world.fetch("right"))]})
    graph.add_node("join", lambda state: {"result": world.see(state["sides"])})
    return graph.add_edge(START, "left").add_edge(START, "right").add_edge(["left", "right"], "join")


def quoting(state: State) -> State:
    return {"result": world.see(quote(200 if world.deployed() else 100).result())}


class LangGraph(Adapter):
    title = "LangGraph"
    distribution = "langgraph"

    @cached_property
    def graph(self) -> Any:
        connection = sqlite3.connect(DATABASE, check_same_thread=False)
        if self.agent == "quote":
            return entrypoint(checkpointer=SqliteSaver(connection))(quoting)
        if self.agent in ("payment", "keyed payment"):
            # Its encryption is authenticated, which is what can notice an edit.
            serde = EncryptedSerializer.from_pycryptodome_aes(key=b"not a secret key")
            return payment(self._pay).compile(SqliteSaver(connection, serde=serde))
        return (pair() if self.agent == "pair" else question(self._pay)).compile(SqliteSaver(connection))

    def _pay(self, what: Any) -> Any:
        return pay(what, self.agent == "keyed payment").result()

    def start(self) -> Outcome:
        return self._invoke({"result": None})

    def resume(self) -> Outcome:
        try:
            return self._invoke(None)
        except ValueError as error:
            if str(error) != "MAC check failed":
                raise
            return Outcome("refused")

    def answer(self, value: Any) -> Outcome:
        interrupts = self.graph.get_state(THREAD).interrupts
        if not interrupts:
            return Outcome("refused")
        try:
            # Without the id, the value would be stored before it is checked.
            return self._invoke(Command(resume={interrupts[0].id: {"cents": value}}))
        except ValidationError:
            return Outcome("refused")

    def fork(self, value: Any) -> Outcome:
        before = next(state for state in self.graph.get_state_history(THREAD) if state.next == ("ask",))
        self._invoke(None, before.config)
        return self.answer(value)

    def recall(self) -> Outcome:
        # A fork is a branch of the same thread, so the parent is the oldest branch that ended.
        ends = [state for state in self.graph.get_state_history(THREAD) if not state.next]
        return Outcome("finished", ends[-1].values["result"])

    def edit(self, old: str, new: str) -> None:
        # The value cannot be found in ciphertext, so this changes a bit of the checkpoint that holds it.
        with closing(sqlite3.connect(DATABASE)) as db, db:
            id, blob = db.execute("SELECT checkpoint_id, checkpoint FROM checkpoints ORDER BY 1 DESC").fetchone()
            edited = blob[:-1] + bytes([blob[-1] ^ 1])
            db.execute("UPDATE checkpoints SET checkpoint = ? WHERE checkpoint_id = ?", (edited, id))

    def _invoke(self, input: object, config: object = THREAD) -> Outcome:
        state = self.graph.invoke(input, config, durability="sync")
        return Outcome("waiting", "question") if "__interrupt__" in state else Outcome("finished", state["result"])


if __name__ == "__main__":
    os.environ.update(LANGSMITH_TRACING="false", LANGSMITH_TRACING_V2="false", LANGCHAIN_TRACING_V2="false")
    LangGraph.main()

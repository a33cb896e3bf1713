"""The graphs of the LangGraph adapter, on Onceward's checkpointer and wrapper, with `pay` declared an effect."""

import json
import os
import sqlite3
from contextlib import closing
from functools import cached_property
from typing import Any

from langgraph.func import entrypoint
from langgraph.types import Command

import onceward as ow
from onceward.langgraph import OncewardSaver, durable

from .. import world
from ..adapter import Outcome
from . import langgraph
from .langgraph import THREAD, LangGraph, State

LEDGER = world.STORE / "ledger.db"

pay = ow.effect(name="pay")(lambda what: world.pay(what))
pay_with_a_key = ow.effect(name="pay", keyed=3600)(lambda what: world.pay(what, ow.effect_key()))
quote = ow.step(name="quote")(world.quote)


def quoting(state: State) -> State:
    return {"result": world.see(quote(200 if world.deployed() else 100))}


class LangGraphOnOnceward(LangGraph):
    title = "LangGraph on Onceward"
    distribution = "onceward"

    @cached_property
    def runtime(self) -> ow.Runtime:
        return ow.Runtime(LEDGER, lease=3)

    @cached_property
    def graph(self) -> Any:
        saver = OncewardSaver(self.runtime)
        if self.agent == "quote":
            return durable(entrypoint(checkpointer=saver)(quoting))
        if self.agent in ("payment", "keyed payment"):
            return durable(langgraph.payment(pay if self.agent == "payment" else pay_with_a_key).compile(saver))
        return durable((langgraph.pair() if self.agent == "pair" else langgraph.question(pay)).compile(saver))

    def answer(self, value: Any) -> Outcome:
        return self._invoke(Command(resume={"cents": value}))

    def edit(self, old: str, new: str) -> None:
        with self.runtime:
            entry = [it for it in self.runtime.get("run").entries() if old in json.dumps(it.data)][-1]
        payload = b"\0" + json.dumps(entry.data, separators=(",", ":")).replace(old, new).encode()
        with closing(sqlite3.connect(LEDGER)) as db, db:
            run = "SELECT id FROM journals WHERE name = 'run/run'"
            db.execute(f"UPDATE entries SET payload = ? WHERE seq = ? AND journal = ({run})", (payload, entry.seq))

    def _invoke(self, input: object, config: object = THREAD) -> Outcome:
        try:
            return super()._invoke(input, config)
        except ow.Waiting as waiting:
            return Outcome("waiting", waiting.waits[0].kind)
        except (ow.Conflict, ow.Invalid, ow.Tampered):
            return Outcome("refused")


if __name__ == "__main__":
    os.environ.update(LANGSMITH_TRACING="false", LANGSMITH_TRACING_V2="false", LANGCHAIN_TRACING_V2="false")
    LangGraphOnOnceward.main()

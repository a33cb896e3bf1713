"""Onceward, on its SQLite store."""

import asyncio
import json
import sqlite3
from contextlib import closing
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from typing import Any

import onceward as ow

from .. import world
from ..adapter import Adapter, Agent, Outcome

# A store may be shared by many trials, each of which has a folder of its own.
RUN = Path.cwd().name
FORK = f"{RUN}-fork"

read = ow.step(world.read)
draw = ow.step(world.draw)
fetch = ow.step(world.fetch)
quote = ow.step(world.quote)


@ow.effect
def pay(what: Any) -> Any:
    return world.pay(what)


@ow.effect(keyed=timedelta(hours=24))
def pay_with_key(what: Any) -> Any:
    return world.pay(what, ow.effect_key())


@ow.agent
def payment() -> Any:
    read()
    return pay(world.see(draw()))


@ow.agent
def keyed_payment() -> Any:
    read()
    return pay_with_key(world.see(draw()))


@ow.agent
def question() -> Any:
    return pay(ow.ask("cents", answer=int))


@ow.agent
async def pair() -> list[str]:
    tasks = [asyncio.ensure_future(fetch(side)) for side in ("left", "right")]
    return world.see([await task for task in asyncio.as_completed(tasks)])


@ow.agent
def quoting() -> str:
    return world.see(quote(200 if world.deployed() else 100))


AGENTS: dict[Agent, Any] = {
    "payment": payment,
    "keyed payment": keyed_payment,
    "question": question,
    "typed question": question,
    "pair": pair,
    "quote": quoting,
}


class Onceward(Adapter):
    title = "Onceward"
    distribution = "onceward"
    ledger = world.STORE / "ledger.db"

    def store(self) -> str:
        return str(self.ledger)

    @cached_property
    def runtime(self) -> ow.Runtime:
        # The default lease would keep a frozen process's successor waiting for 30 s.
        return ow.Runtime(self.store(), lease=3)

    def start(self) -> Outcome:
        return self._run(RUN)

    def resume(self) -> Outcome:
        return self._run(RUN)

    def answer(self, value: Any) -> Outcome:
        run = self.runtime.get(RUN)
        try:
            run.answer(self._question().id, value)
        except (ow.Conflict, ow.Invalid):
            return Outcome("refused")
        return self._run(RUN)

    def fork(self, value: Any) -> Outcome:
        self.runtime.get(RUN).fork(FORK, at=self._question().seq, answer=value, effects="live")
        return self._run(FORK)

    def recall(self) -> Outcome:
        return Outcome("finished", self.runtime.get(RUN).result())

    def edit(self, old: str, new: str) -> None:
        with self.runtime:
            entry = self.runtime.get(RUN).entries()[-1]
        # Stored uncompressed, as docs/format.md allows, so that only the commitment can give the edit away.
        payload = b"\0" + json.dumps(entry.data, separators=(",", ":")).replace(old, new).encode()
        self.overwrite(f"seq = {entry.seq} AND journal = (SELECT id FROM journals WHERE name = 'run/{RUN}')", payload)

    def overwrite(self, where: str, payload: bytes) -> None:
        with closing(sqlite3.connect(self.ledger)) as db, db:
            db.execute(f"UPDATE entries SET payload = ? WHERE {where}", (payload,))

    def _question(self) -> ow.Wait:
        # Looked up in the past, so that the loser of a race still tries its answer.
        run = self.runtime.get(RUN)
        return next(wait for entry in run.entries() for wait in run.snapshot(entry.seq).waits)

    def _run(self, id: str) -> Outcome:
        try:
            return Outcome("finished", self.runtime.run(id, AGENTS[self.agent]))
        except ow.Waiting as waiting:
            return Outcome("waiting", waiting.waits[0].kind)
        except ow.Tampered:
            return Outcome("refused")


if __name__ == "__main__":
    Onceward.main()

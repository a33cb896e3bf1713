"""DBOS Transact, on SQLite, with an executor id for each process."""

import asyncio
import base64
import os
import pickle
import sqlite3
from contextlib import closing
from typing import Any

from dbos import DBOS, SetWorkflowID

from .. import world
from ..adapter import Adapter, Agent, NotOffered, Outcome

DATABASE = world.STORE / "dbos.sqlite"

read = DBOS.step()(world.read)
draw = DBOS.step()(world.draw)
fetch = DBOS.step()(world.fetch)
quote = DBOS.step()(world.quote)


@DBOS.step()
def pay(what: Any, keyed: bool = False) -> Any:
    return world.pay(what, f"{DBOS.workflow_id}:{DBOS.step_id}" if keyed else None)


@DBOS.workflow()
def payment(keyed: bool) -> Any:
    read()
    return pay(world.see(draw()), keyed)


@DBOS.workflow()
def question() -> Any:
    DBOS.set_event("asked", True)
    return pay(DBOS.recv("cents", timeout_seconds=3600))


@DBOS.workflow()
async def pair() -> list[str]:
    [first], [second] = await DBOS.asyncio_wait([fetch("left"), fetch("right")], return_when=asyncio.FIRST_COMPLETED)
    return world.see([await first, await second])


# DBOS takes an application's version from its workflows' source, so a fair deploy has to change that source.
if world.deployed():

    @DBOS.workflow()
    def quoting() -> Any:
        return world.see(quote(200))
else:

    @DBOS.workflow()
    def quoting() -> Any:
        return world.see(quote(100))


CALLS: dict[Agent, tuple[Any, ...]] = {
    "payment": (payment, False),
    "keyed payment": (payment, True),
    "question": (question,),
    "pair": (pair,),
    "quote": (quoting,),
}


class Dbos(Adapter):
    title = "DBOS"
    distribution = "dbos"

    def start(self) -> Outcome:
        if self.agent not in CALLS:
            raise NotOffered
        _launch("starter")
        with SetWorkflowID("run"):
            handle = DBOS.start_workflow(*CALLS[self.agent])
        if self.agent == "question":
            assert DBOS.get_event("run", "asked")
            return Outcome("waiting", "question")
        return Outcome("finished", handle.get_result())

    def resume(self) -> Outcome:
        _launch()
        return _recover()

    def answer(self, value: Any) -> Outcome:
        _launch()
        DBOS.send("run", value, "cents")
        return _recover()

    def fork(self, value: Any) -> Outcome:
        _launch()
        [step] = [step for step in DBOS.list_workflow_steps("run") if step["function_name"] == "DBOS.recv"]
        fork = DBOS.fork_workflow("run", step["function_id"])
        DBOS.send(fork.workflow_id, value, "cents")
        return Outcome("finished", fork.get_result())

    def recall(self) -> Outcome:
        _launch()
        return Outcome("finished", DBOS.get_result("run"))

    def edit(self, old: str, new: str) -> None:
        before, after = (base64.b64encode(pickle.dumps(value)).decode() for value in (old, new))
        with closing(sqlite3.connect(DATABASE)) as db, db:
            db.execute("UPDATE operation_outputs SET output = ? WHERE output = ?", (after, before))


def _launch(executor: str | None = None) -> None:
    # Processes that shared an id would each recover the others' live workflows at launch.
    executor = executor or f"executor-{os.getpid()}"
    DBOS(config={"name": "probe", "system_database_url": f"sqlite:///{DATABASE}", "executor_id": executor})
    DBOS.launch()


def _recover() -> Outcome:
    DBOS.recover_workflows(["starter"])
    handle: Any = DBOS.retrieve_workflow("run")
    if handle.get_status().app_version != DBOS.application_version:
        return Outcome("waiting", "old version")
    return Outcome("finished", handle.get_result())


if __name__ == "__main__":
    Dbos.main()
    # A workflow that waits for a message holds a thread, which would keep the process alive.
    os._exit(0)

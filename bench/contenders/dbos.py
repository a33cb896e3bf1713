"""DBOS Transact. Its SQLite file is first put in WAL mode, which is faster than its default and as durable."""

import sqlite3
import time
from contextlib import closing

from dbos import DBOS, SetWorkflowID

from .. import workloads
from ..workloads import QUEUED, RESULTS, RESUME_AT, Figures

# DBOS looks at a queue once a second by default, which is not to be held against it.
POLLING_S = 0.01

backlog = workloads.Backlog()


@DBOS.step()
def produce(index: int) -> str:
    return RESULTS[index]


@DBOS.step()
async def produce_async(index: int) -> str:
    return RESULTS[index]


@DBOS.workflow()
def counter(count: int) -> int:
    return sum(len(produce(index)) for index in range(count))


@DBOS.workflow()
async def counter_async(count: int) -> int:
    return sum([len(await produce_async(index)) for index in range(count)])


@DBOS.workflow()
def long() -> None:
    began = time.perf_counter()
    for index in range(RESUME_AT):
        produce(index)
    workloads.die_resumed(began)


@DBOS.workflow()
def job(number: int) -> int:
    backlog.begin()
    return number


def _launch(store: str, takes_queued: bool = True) -> None:
    if not workloads.is_postgres(store):
        with closing(sqlite3.connect(store)) as db:
            db.execute("PRAGMA journal_mode = WAL")
    url = store.replace("postgres:", "postgresql:", 1) if workloads.is_postgres(store) else f"sqlite:///{store}"
    DBOS(config={"name": "bench", "system_database_url": url, "log_level": "ERROR"})
    if not takes_queued:
        DBOS.listen_queues([])
    DBOS.launch()


def steps(store: str) -> Figures:
    def run(id: str, count: int) -> int:
        with SetWorkflowID(id):
            return int(counter(count))

    _launch(store)
    try:
        return workloads.one_run(run)
    finally:
        DBOS.destroy()


async def concurrent(store: str) -> Figures:
    async def run(id: str, count: int) -> int:
        with SetWorkflowID(id):
            return int(await counter_async(count))

    _launch(store)
    try:
        return await workloads.many_runs(run)
    finally:
        DBOS.destroy()


def queued(store: str) -> Figures:
    """A blocking workflow, and no limit on the worker. An async one was slower, and so were limits of 16 and 64."""
    _launch(store, takes_queued=False)
    DBOS.register_queue("jobs", polling_interval_sec=POLLING_S)
    for number in range(QUEUED):
        DBOS.enqueue_workflow("jobs", job, number)
    DBOS.destroy()

    _launch(store)
    try:
        figures = backlog.drained(lambda: DBOS.list_workflows(status="PENDING", limit=1))
        assert len(DBOS.list_workflows(status="SUCCESS")) == QUEUED
        return figures
    finally:
        DBOS.destroy()


def resume(store: str) -> None:
    # Launching recovers the workflow, if there is one.
    _launch(store)
    if DBOS.get_workflow_status("long") is None:
        with SetWorkflowID("long"):
            long()
    DBOS.get_result("long")


if __name__ == "__main__":
    workloads.main(steps, concurrent, queued, resume)

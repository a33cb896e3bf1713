"""How the commits on one PostgreSQL primary grow with the number of workers."""

import ctypes
import itertools
import multiprocessing
import time
from functools import partial
from typing import TypeAlias

import psycopg

import onceward as ow

from . import workloads
from .managed import DELAY_MS, far_away
from .report import table
from .trials import Bench
from .workloads import RESULTS, Figures, cpu_seconds

WORKERS = (1, 2, 4, 8)
# As many as a worker drives at once by default.
RUNS_EACH = 16
WINDOW_S = 1.5

# How many steps each run has made, in memory that the processes share.
Counts: TypeAlias = "ctypes.Array[ctypes.c_int64]"


@ow.step
async def produce(index: int) -> str:
    return RESULTS[index % len(RESULTS)]


def _endless(counts: Counts) -> ow.Agent[[int], object]:
    @ow.agent(name="endless")
    async def endless(number: int) -> None:
        for index in itertools.count():
            await produce(index)
            counts[number] += 1

    return endless


def _work(store: str, counts: Counts) -> None:
    ow.Runtime(store).work(_endless(counts), concurrency=RUNS_EACH)


def _window(store: str, counts: Counts) -> Figures:
    def totals() -> tuple[float, ...]:
        # Only a transaction that writes is given a number. Unlike the statistics, these are never behind.
        ((commits,),) = db.execute("SELECT pg_snapshot_xmax(pg_current_snapshot())::text::bigint").fetchall()
        steps, now = sum(counts), time.perf_counter()
        sessions = db.execute("SELECT pid FROM pg_stat_activity WHERE datname = current_database()").fetchall()
        return now, steps, commits, sum(cpu_seconds(pid) for (pid,) in sessions)

    with psycopg.connect(store, autocommit=True) as db:
        before = totals()
        time.sleep(WINDOW_S)
        seconds, steps, commits, cpu = (late - early for late, early in zip(totals(), before, strict=True))
    return {
        "steps/s": steps / seconds,
        "commits/s": commits / seconds,
        "commits a step": commits / steps,
        "PostgreSQL's processor, µs a step": 1e6 * cpu / steps,
    }


def more_and_more_workers(store: str) -> Figures:
    processes = multiprocessing.get_context("spawn")
    counts = processes.RawArray(ctypes.c_int64, RUNS_EACH * max(WORKERS))
    workers = [processes.Process(target=_work, args=(store, counts)) for _ in range(max(WORKERS))]
    agent, figures = _endless(counts), Figures()
    try:
        with ow.Runtime(store) as runtime:
            for had, wanted in itertools.pairwise((0, *WORKERS)):
                for worker in workers[had:wanted]:
                    worker.start()
                for number in range(had * RUNS_EACH, wanted * RUNS_EACH):
                    runtime.start(str(number), agent, number)
                while not all(counts[: wanted * RUNS_EACH]):
                    assert all(worker.is_alive() for worker in workers[:wanted]), "a worker has died"
                    time.sleep(0.05)
                figures |= {f"{wanted} at work, {name}": value for name, value in _window(store, counts).items()}
    finally:
        for child in processes.active_children():
            child.kill()
    return figures


def primary(bench: Bench) -> None:
    with far_away(bench) as far:
        trials = {
            name: partial(it.measure, "primary", "more_and_more_workers", "PostgreSQL")
            for name, it in {"Local": bench, f"{DELAY_MS} ms": far}.items()
        }
        rounds = bench.interleave(trials)
    table(f"Worker processes of {RUNS_EACH} runs each on one primary: local, and with {DELAY_MS} ms added", rounds)


if __name__ == "__main__":
    workloads.main(more_and_more_workers)

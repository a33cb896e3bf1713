"""Measures a worker beside no runs that wait, and beside many. `docs/performance.md` describes the workloads."""

import argparse
import asyncio
import contextlib
import multiprocessing
import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import onceward as ow

from .workloads import cpu_seconds

IDLE_SECONDS, ANSWERS, BURSTS, BURST, LISTS = 20, 100, 5, 1000, 50


@ow.agent
async def asker() -> float:
    """Returns when it heard its answer."""
    await ow.aio.ask("go on", answer=bool)
    return time.time()


@ow.agent
async def quick() -> float:
    return time.time()


def work(store: str) -> None:
    ow.Runtime(store).work(asker, quick)


async def park(runtime: ow.Runtime, ids: list[str]) -> None:
    left = iter(ids)

    async def one_after_another() -> None:
        for id in left:
            try:
                await runtime.aio.run(id, asker)
            except ow.Waiting:
                continue
            raise AssertionError(f"{id} does not wait")

    await asyncio.gather(*(one_after_another() for _ in range(300)))


def median_ms(action: Callable[[], object]) -> float:
    spans = []
    for _ in range(LISTS):
        began = time.perf_counter()
        action()
        spans.append(time.perf_counter() - began)
    return 1000 * statistics.median(spans)


def wake_ms(runtime: ow.Runtime, id: str) -> float:
    run = runtime.get(id)
    (wait,) = run.waits
    time.sleep(random.uniform(0, 0.1))
    began = time.time()
    run.answer(wait.id, True)
    # Looking for the result sooner would compete with the worker.
    time.sleep(0.1)
    return 1000 * (float(run.result()) - began)


@contextlib.contextmanager
def a_worker(store: str) -> Iterator[int]:
    worker = multiprocessing.get_context("spawn").Process(target=work, args=(store,))
    worker.start()
    assert worker.pid
    try:
        yield worker.pid
    finally:
        worker.terminate()
        worker.join()


def runs_a_second(runtime: ow.Runtime, store: str, label: str) -> float:
    burst = [runtime.start(f"{label} {number}", quick) for number in range(BURST)]
    with a_worker(store):
        burst[-1].result()
        times = [float(run.result()) for run in burst]
    return BURST / (max(times) - min(times))


def measure(runtime: ow.Runtime, store: str, label: str) -> dict[str, float]:
    ids = [f"{label} answered {number}" for number in range(ANSWERS)]
    asyncio.run(park(runtime, ids))
    rate = statistics.median(runs_a_second(runtime, store, f"{label} burst {number}") for number in range(BURSTS))
    with a_worker(store) as pid:
        runtime.start(f"{label} ready", quick).result()
        before = cpu_seconds(pid)
        time.sleep(IDLE_SECONDS)
        return {
            "idle worker, % of a core": 100 * (cpu_seconds(pid) - before) / IDLE_SECONDS,
            "queued runs finished a second": rate,
            "answer to wake-up, ms": statistics.median(wake_ms(runtime, id) for id in ids),
            "list of 100 runs, ms": median_ms(runtime.list),
            "list of the failed runs, ms": median_ms(lambda: runtime.list(status="failed")),
        }


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench workers", description=__doc__)
    parser.add_argument("postgres", help="the URL of an empty database, which the script supplies")
    parser.add_argument("--waiting", type=int, default=100_000, help="how many runs wait")
    parser.add_argument("--folder", type=Path, default=Path("target"), help="a folder on the disk to measure")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        os.environ["XDG_DATA_HOME"] = folder
        for name, store in {"PostgreSQL": args.postgres, "SQLite": f"{folder}/ledger.db"}.items():
            with ow.Runtime(store) as runtime:
                few = measure(runtime, store, "few")
                asyncio.run(park(runtime, [f"waiting {number}" for number in range(args.waiting)]))
                many = measure(runtime, store, "many")
            print(f"{name:32}{'none wait':>12}{f'{args.waiting} wait':>14}")
            for figure in few:
                print(f"  {figure:30}{few[figure]:12.2f}{many[figure]:14.2f}", flush=True)


if __name__ == "__main__":
    main()

"""What all contenders share: the sizes of the workloads, their data, and how figures are reported."""

import asyncio
import base64
import json
import os
import random
import signal
import sys
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

Figures = dict[str, float]
Message = dict[str, str]

STEPS = 1000
RUNS, STEPS_EACH = 64, 50
TURNS = 500
RESUME_AT = 10_000
# An untimed run of this many steps first pays for imports, connections and caches.
WARM_UP = 20

_rng = random.Random(0)


def _noise(size: int) -> str:
    """Random base64, which hardly compresses and never repeats."""
    return base64.b64encode(_rng.randbytes(size)).decode()[:size]


RESULTS = [_noise(200) for _ in range(RESUME_AT + 1)]
# With a key called "role", LangGraph would spend time making each into an object.
MESSAGES = [{"from": "assistant", "content": _noise(1024)} for _ in range(TURNS)]


def is_postgres(store: str) -> bool:
    return store.startswith("postgres")


def one_run(run: Callable[[str, int], int]) -> Figures:
    """`run(id, steps)` must make that many steps, and return the total length of their results."""
    run("warm-up", WARM_UP)
    began = time.perf_counter()
    total = run("timed", STEPS)
    seconds = time.perf_counter() - began
    assert total == STEPS * len(RESULTS[0])
    return {"steps/s": STEPS / seconds}


async def many_runs(run: Callable[[str, int], Awaitable[int]], runs: int = RUNS, steps: int = STEPS_EACH) -> Figures:
    """The same for async runs, all at once."""
    await asyncio.gather(*(run(f"warm-up-{number}", 2) for number in range(runs)))
    began = time.perf_counter()
    totals = await asyncio.gather(*(run(f"timed-{number}", steps) for number in range(runs)))
    seconds = time.perf_counter() - began
    assert totals == [steps * len(RESULTS[0])] * runs
    return {"steps/s": runs * steps / seconds}


def history_figures(store: str, seconds: float) -> Figures:
    """Call this once the store is closed."""
    disk = sum(file.stat().st_size for file in Path(store).parent.rglob("*") if file.is_file())
    return {"turns/s": TURNS / seconds, "disk ÷ text": disk / sum(len(it["content"]) for it in MESSAGES)}


def die(figures: Figures) -> None:
    """Reports from the middle of a run, and leaves it unfinished."""
    print(json.dumps(figures), flush=True)
    os.kill(os.getpid(), signal.SIGKILL)


def die_resumed(began: float) -> None:
    """Reports how long it took to reach new work. The next process has the same run to resume."""
    die({"ms": 1000 * (time.perf_counter() - began)})


def main(*workloads: Callable[[str], Figures | Awaitable[Figures] | None]) -> None:
    """Runs the workload that the command line names, on the store that it names."""
    name, store = sys.argv[1:]
    figures = {workload.__name__: workload for workload in workloads}[name](store)
    print(json.dumps(asyncio.run(figures) if asyncio.iscoroutine(figures) else figures), flush=True)

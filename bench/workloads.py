"""What all contenders share: the sizes of the workloads, their data, and how figures are reported."""

import asyncio
import base64
import json
import os
import random
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

from .prose import Message

Figures = dict[str, float]

# The sizes are divided by this, for a quick try.
SHRINK = int(os.environ.get("BENCH_SHRINK", "1"))


def sized(full: int) -> int:
    return max(1, full // SHRINK)


STEPS = sized(1000)
RUNS, STEPS_EACH = 64, sized(50)
TURNS, CHAT_TURNS = sized(500), sized(200)
EARLY_TURN, LATE_TURN = sized(100), sized(5000)
RESUME_AT = sized(10_000)
QUEUED = sized(1000)
# An untimed run of this many steps first pays for imports, connections and caches.
WARM_UP = 20

_rng = random.Random(0)


def _noise(size: int) -> str:
    """Random base64, which hardly compresses and never repeats."""
    return base64.b64encode(_rng.randbytes(size)).decode()[:size]


RESULTS = [_noise(200) for _ in range(10_001)]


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


def history_figures(store: str, messages: list[Message], chat: Callable[[str, list[Message]], float]) -> Figures:
    """`chat(store, messages)` must add one message a turn, close the store, and return how long the turns took."""
    with tempfile.TemporaryDirectory(dir=Path(store).parent) as folder:
        chat(f"{folder}/warm-up.db", messages[:WARM_UP])
    seconds = chat(store, messages)
    disk = sum(file.stat().st_size for file in Path(store).parent.rglob("*") if file.is_file())
    return {"turns/s": len(messages) / seconds, "disk ÷ text": disk / sum(len(it["content"]) for it in messages)}


class Backlog:
    """Times queued runs, from when the first begins until the store has the end of the last."""

    def __init__(self) -> None:
        self._began: list[float] = []
        self._all_began = threading.Event()

    def begin(self) -> None:
        """Each run calls this."""
        self._began.append(time.perf_counter())
        if len(self._began) >= QUEUED:
            self._all_began.set()

    def drained(self, any_unfinished: Callable[[], object]) -> Figures:
        # Asking the store any sooner would compete with the worker.
        self._all_began.wait()
        while any_unfinished():
            time.sleep(0.005)
        assert len(self._began) == QUEUED
        return {"runs/s": QUEUED / (time.perf_counter() - self._began[0])}


def cpu_seconds(pid: int) -> float:
    """The processor time of a process, with that of its threads that have ended."""
    # This is the clock that `clock_getcpuclockid` gives on Linux. Python lacks that function.
    return time.clock_gettime(~pid << 3 | 2)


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

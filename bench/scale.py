"""Whether a large store is slower than a small one, and whether a long life takes more memory than a short one."""

import contextlib
import os
import time
from functools import partial
from pathlib import Path

import onceward as ow

from . import workloads
from .compare import RUST_STEPS
from .contenders.onceward import counter, produce
from .report import at_most, heading, ratios, show, table
from .server import serving
from .trials import DATABASES, LONG_PATIENCE_S, Bench, figures_of, python
from .workers import median_ms, runs_a_second
from .workloads import RESULTS, STEPS, Figures, sized

# With its start, its lease and its end, a run of 7 steps has 10 entries.
SMALL, LARGE, STEPS_EACH = 100, max(100, sized(100_000)), 7
TURNS, SETTLED = sized(100_000), sized(10_000)


def operations(store: str) -> Figures:
    label = str(time.time_ns())
    with ow.Runtime(store) as runtime:
        began = time.perf_counter()
        runtime.run(label, counter, STEPS)
        return {
            "append": 1000 * (time.perf_counter() - began) / STEPS,
            "ls": median_ms(runtime.list),
            "show": median_ms(lambda: runtime.get(f"run-{SMALL // 2}").snapshot()),
            "claim and finish": 1000 / runs_a_second(runtime, store, label),
        }


def scale(bench: Bench) -> None:
    for database in DATABASES:
        with contextlib.ExitStack() as stores:
            trials = {}
            for name, runs in {"small": SMALL, "large": LARGE}.items():
                store = stores.enter_context(bench.store(database))
                figures_of([str(RUST_STEPS), store, str(runs), str(STEPS_EACH)], patience=LONG_PATIENCE_S)
                trials[name] = partial(figures_of, python("scale", "operations", store))
            rounds = bench.interleave(trials, most=5)
        table(f"Stores of {10 * SMALL:,} and {10 * LARGE:,} entries, {database}, in ms", rounds)
        for operation, small in rounds["small"].items():
            at_most(1.5, f"large ÷ small, {operation}", ratios(rounds["large"][operation], small))


def _resident_mb(pid: int) -> float:
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def long_life(store: str) -> None:
    sizes = {}

    def turn(index: int) -> int | ow.Done[None]:
        if index in (SETTLED, TURNS):
            sizes[f"MB after {index:,} turns"] = _resident_mb(os.getpid())
        if index == TURNS:
            workloads.die(sizes)
        produce(index % len(RESULTS))
        return index + 1

    @ow.agent
    def looper() -> None:
        ow.loop(turn, 0)

    with ow.Runtime(store) as runtime:
        runtime.start("long", looper)
        runtime.work(looper)


def memory(bench: Bench) -> None:
    with bench.store("SQLite") as store, serving(store) as (pid, _):
        time.sleep(5)
        idle = _resident_mb(pid)
    with bench.store("SQLite") as store:
        sizes = figures_of(python("scale", "long_life", store), patience=LONG_PATIENCE_S)
    heading("Memory")
    for name, size in sizes.items():
        show(f"A worker, {name}", [size])
    early, late = sizes.values()
    at_most(1.05, "late ÷ early", [late / early])
    at_most(30, "An idle server, MB", [idle])


if __name__ == "__main__":
    workloads.main(operations, long_life)

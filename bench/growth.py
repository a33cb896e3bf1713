"""Whether ten times the work takes about ten times the processor."""

import contextlib
import json
import os
import sys
from functools import partial

import onceward as ow

from .growth_loads import LOADS
from .report import at_most, failed, heading
from .server import through_a_server
from .trials import Bench, figures_of, python
from .workloads import Figures, cpu_seconds, sized

# The small size is over so soon that it is measured this often, and the mean is taken.
REPEATS = 3


def _measure(name: str, store: str) -> Figures:
    load, pids = LOADS[name], [os.getpid()]
    size = sized(load.size)

    def cpu_for(id: str, count: int) -> float:
        before = sum(map(cpu_seconds, pids))
        load.work(runtime, id, count)
        return sum(map(cpu_seconds, pids)) - before

    with contextlib.ExitStack() as stack:
        if load.served:
            server, runtime = stack.enter_context(through_a_server(store))
            pids.append(server)
        else:
            runtime = stack.enter_context(ow.Runtime(store))
        cpu_for("warm-up", max(1, size // 10))
        small = sum(cpu_for(f"small-{number}", size) for number in range(REPEATS)) / REPEATS
        return {"ratio": cpu_for("large", 10 * size) / small}


def growth(bench: Bench) -> None:
    def trial(name: str) -> Figures:
        with bench.store("SQLite") as store:
            return figures_of(python("growth", name, store))

    heading("Processor time for ten times the work ÷ for the work, SQLite")
    for name, load in LOADS.items():
        title = f"{name}, {10 * sized(load.size):,} ÷ {sized(load.size):,}"
        measured = bench.interleave({name: partial(trial, name)}, most=3)[name]
        if measured.failure:
            failed(title, measured.failure)
        else:
            at_most(12, title, measured["ratio"])


if __name__ == "__main__":
    print(json.dumps(_measure(*sys.argv[1:])))

"""Counts the syncs that SQLite asks of the system, in a process that has `syncs.c` preloaded."""

import asyncio
import os
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import onceward as ow

from . import workloads
from .contenders.onceward import counter, counter_async
from .report import at_least, at_most, table
from .trials import Bench, figures_of, python
from .workloads import RESULTS, RUNS, STEPS, STEPS_EACH, Figures

SLOW_SYNC_US = 10_000


def _so_far() -> int:
    return Path(os.environ["SYNCS_FILE"]).stat().st_size


@ow.effect
def pay(index: int) -> str:
    return RESULTS[index]


@ow.step(cost=0.01)
def buy(index: int) -> str:
    return RESULTS[index]


@ow.agent
def payer(count: int) -> int:
    return sum(len(pay(index)) for index in range(count))


@ow.agent
def buyer(count: int) -> int:
    return sum(len(buy(index)) for index in range(count))


@ow.agent
def looper(count: int) -> int:
    def turn(index: int) -> int | ow.Done[int]:
        return ow.Done(index) if index == count else index + 1

    return ow.loop(turn, 0)


# What each agent's calls are, and how many syncs one may take.
SEQUENCES = {
    "a step": (counter, 1),
    "an effect": (payer, 2),
    "a step with a reserved cost": (buyer.options(budget=ow.Budget(usd=100)), 2),
    "a checkpoint": (looper, 1),
}


def in_sequence(store: str) -> Figures:
    figures = {}
    with ow.Runtime(store) as runtime:
        for name, (agent, _) in SEQUENCES.items():
            before = _so_far()
            runtime.run(name, agent, STEPS)
            figures[name] = (_so_far() - before) / STEPS
    return figures


async def on_a_slow_disk(store: str) -> Figures:
    with ow.Runtime(store) as runtime:
        before = _so_far()
        await asyncio.gather(*(runtime.aio.run(str(number), counter_async, STEPS_EACH) for number in range(RUNS)))
        return {"steps a sync": RUNS * STEPS_EACH / (_so_far() - before)}


def syncs(bench: Bench) -> None:
    def trial(workload: str, delay_us: int) -> Figures:
        with bench.store("SQLite") as store:
            env = {"LD_PRELOAD": shim, "SYNCS_FILE": f"{store}.syncs", "SYNCS_DELAY_US": str(delay_us)}
            return figures_of(python("syncs", workload, store), **env)

    with tempfile.TemporaryDirectory(dir=bench.folder) as folder:
        shim = f"{folder}/syncs.so"
        subprocess.run(["cc", "-shared", "-fPIC", "-o", shim, Path(__file__).with_suffix(".c")], check=True)
        rounds = bench.interleave(
            {"fast": partial(trial, "in_sequence", 0), "slow": partial(trial, "on_a_slow_disk", SLOW_SYNC_US)}, most=3
        )
    table("Syncs, SQLite", {})
    for name, (_, most) in SEQUENCES.items():
        at_most(most, f"for {name}", rounds["fast"][name])
    at_least(25, f"steps a sync, {RUNS} runs, {SLOW_SYNC_US // 1000} ms added to each", rounds["slow"]["steps a sync"])


if __name__ == "__main__":
    workloads.main(in_sequence, on_a_slow_disk)

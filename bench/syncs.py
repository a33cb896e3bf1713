"""Counts the syncs that SQLite asks of the system, in a process that has `syncs.c` preloaded."""

import asyncio
import contextlib
import os
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import onceward as ow

from . import workloads
from .contenders.onceward import counter, counter_async, produce
from .report import at_least, at_most, failed, heading
from .trials import Bench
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


@ow.agent
def stepping_looper(count: int) -> int:
    def turn(index: int) -> int | ow.Done[int]:
        produce(index)
        return ow.Done(count) if index + 1 == count else index + 1

    return ow.loop(turn, 0)


# What each agent's calls are, and how many syncs one may take.
SEQUENCES = {
    "a step": (counter, 1),
    "an effect": (payer, 2),
    "a step with a reserved cost": (buyer.options(budget=ow.Budget(usd=100)), 2),
    "a checkpoint": (looper, 1),
    "a turn with one step": (stepping_looper, 1),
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


@contextlib.contextmanager
def preloaded(bench: Bench, delay_us: int) -> Iterator[Bench]:
    """The same bench, but the syncs of its trials are counted, and each takes `delay_us` longer."""
    with tempfile.TemporaryDirectory(dir=bench.folder) as folder:
        shim = f"{folder}/syncs.so"
        subprocess.run(["cc", "-shared", "-fPIC", "-o", shim, Path(__file__).with_suffix(".c")], check=True)
        env = {"LD_PRELOAD": shim, "SYNCS_FILE": f"{folder}/syncs", "SYNCS_DELAY_US": str(delay_us)}
        yield replace(bench, env={**bench.env, **env})


def syncs(bench: Bench) -> None:
    with preloaded(bench, 0) as fast, preloaded(bench, SLOW_SYNC_US) as slow:
        trials = {
            "fast": partial(fast.measure, "syncs", "in_sequence"),
            "slow": partial(slow.measure, "syncs", "on_a_slow_disk"),
        }
        rounds = bench.interleave(trials, most=3)
    heading("Syncs, SQLite")
    for name, figures in rounds.items():
        if figures.failure:
            failed(f"On a {name} disk", figures.failure)
    for name, (_, most) in SEQUENCES.items():
        at_most(most, f"for {name}", rounds["fast"][name])
    at_least(25, f"steps a sync, {RUNS} runs, {SLOW_SYNC_US // 1000} ms added to each", rounds["slow"]["steps a sync"])


if __name__ == "__main__":
    workloads.main(in_sequence, on_a_slow_disk)

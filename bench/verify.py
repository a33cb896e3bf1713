"""Measures `onceward verify` on a large ledger. `docs/performance.md` describes the workloads."""

import argparse
import asyncio
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import onceward as ow

ROUNDS, WRITERS = 3, 256
# A run also has entries for its start, its lease and its end.
OVERHEAD = 3


@ow.step
async def think(number: int) -> str:
    return os.urandom(100).hex()


@ow.agent
async def agent(steps: int) -> None:
    for number in range(steps):
        await think(number)


def fill(store: Path, runs: int, steps: int) -> None:
    left = iter(range(runs))

    async def one_after_another(runtime: ow.Runtime) -> None:
        for number in left:
            await runtime.aio.run(f"run-{number}", agent, steps)

    async def all_writers() -> None:
        with ow.Runtime(store) as runtime:
            await asyncio.gather(*(one_after_another(runtime) for _ in range(WRITERS)))

    asyncio.run(all_writers())


def timed(*args: str | Path) -> tuple[float, float, float]:
    """Entries a second, cores in use, and peak memory in MB, of one command."""
    began = time.perf_counter()
    process = subprocess.Popen([Path(sys.executable).with_name("onceward"), *args, "--json"], stdout=subprocess.PIPE)
    _, status, usage = os.wait4(process.pid, 0)
    took, printed = time.perf_counter() - began, process.communicate()[0]
    if status:
        sys.exit(printed.decode())
    return json.loads(printed)["entries"] / took, (usage.ru_utime + usage.ru_stime) / took, usage.ru_maxrss * 1024 / 1e6


def measure(signatures: Path, folder: Path, entries: int, length: int) -> None:
    store, bundle = folder / "ledger.db", folder / "bundle"
    # In a process of its own, since a child's peak memory starts from its parent's.
    filling = multiprocessing.get_context("spawn").Process(
        target=fill, args=(store, entries // length, length - OVERHEAD)
    )
    filling.start()
    filling.join()
    rate, _, memory = timed("export", "--store", store, "--out", bundle)
    size = bundle.stat().st_size / 1e6
    print(f"runs of {length} entries: export {rate:,.0f} a second in {memory:.0f} MB, to {size:.0f} MB")
    for name, source in [("bundle", str(bundle)), ("store", f"--store={store}")]:
        rounds = []
        for _ in range(ROUNDS):
            raw = float(subprocess.run([signatures], capture_output=True, check=True).stdout)
            rate, cores, memory = timed("verify", source)
            rounds.append((rate / raw, rate, raw, cores, memory))
        ratios, rates, raws, all_cores, memories = zip(*rounds, strict=True)
        print(
            f"  verify the {name}: {statistics.median(rates):,.0f} a second, raw {statistics.median(raws):,.0f}, "
            f"ratio {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}), "
            f"{statistics.median(all_cores):.1f} cores, {max(memories):.0f} MB",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("signatures", type=Path, help="the program that measures bare signature checks")
    parser.add_argument("--entries", type=int, default=1_000_000)
    args = parser.parse_args()
    for length in (1000, 5):
        with tempfile.TemporaryDirectory() as folder:
            measure(args.signatures, Path(folder), args.entries, length)


if __name__ == "__main__":
    main()

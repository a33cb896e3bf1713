"""Measures what durability costs, in time and on disk. `docs/performance.md` describes the workloads."""

import argparse
import base64
import json
import os
import platform
import random
import sqlite3
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import onceward as ow

STEPS, RESULT_BYTES = 1000, 200
TURNS, MESSAGE_BYTES = 500, 1024

Message = dict[str, str]


def noise(rng: random.Random, size: int) -> str:
    """Random base64, which hardly compresses."""
    return base64.b64encode(rng.randbytes(size)).decode()[:size]


def raw_commits(folder: Path, results: list[str]) -> float:
    """One-row commits a second, with the settings of our own store."""
    db = sqlite3.connect(folder / "raw.db", isolation_level=None)
    db.executescript(
        "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON;"
        "CREATE TABLE results (id INTEGER PRIMARY KEY, result TEXT)"
    )
    began = time.perf_counter()
    for result in results:
        db.execute("INSERT INTO results (result) VALUES (?)", (result,))
    seconds = time.perf_counter() - began
    db.close()
    return len(results) / seconds


def steps(folder: Path, results: list[str]) -> float:
    """Steps a second in one run, from its start to its end."""

    @ow.step
    def produce(index: int) -> str:
        return results[index]

    @ow.agent
    def agent() -> int:
        return sum(len(produce(index)) for index in range(len(results)))

    with ow.Runtime(folder / "steps.db") as runtime:
        began = time.perf_counter()
        total = runtime.run("steps", agent)
        seconds = time.perf_counter() - began
    assert total == sum(map(len, results))
    return len(results) / seconds


def history(folder: Path, messages: list[str]) -> float:
    """Bytes on disk for each byte of text, when every turn passes and checkpoints all the messages so far."""

    @ow.step
    def reply(so_far: list[Message]) -> Message:
        return {"role": "assistant", "content": messages[len(so_far)]}

    def turn(so_far: list[Message]) -> list[Message] | ow.Done[int]:
        return ow.Done(len(so_far)) if len(so_far) == len(messages) else [*so_far, reply(so_far)]

    @ow.agent
    def agent() -> int:
        empty: list[Message] = []
        return ow.loop(turn, empty)

    with ow.Runtime(folder / "history.db") as runtime:
        runtime.run("history", agent)
        assert [message["content"] for message in runtime.get("history").state()] == messages
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file()) / sum(map(len, messages))


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument("--rounds", type=int, default=15, help="how often to repeat the timed workloads")
    parser.add_argument("--folder", type=Path, default=Path("target"), help="a folder on the disk to measure")
    parser.add_argument("--json", action="store_true", help="print every figure as JSON")
    args = parser.parse_args()

    def measure(workload: Callable[[Path, list[str]], float], texts: list[str]) -> float:
        with tempfile.TemporaryDirectory(dir=args.folder) as folder:
            return workload(Path(folder), texts)

    rng = random.Random(0)
    results = [noise(rng, RESULT_BYTES) for _ in range(STEPS)]
    # The two take turns, so that a disk which changes speed affects both.
    pairs = [(measure(raw_commits, results), measure(steps, results)) for _ in range(args.rounds)]
    figures = {
        "raw one-row commits a second": [raw for raw, _ in pairs],
        "sequential steps a second": [ours for _, ours in pairs],
        "steps for each raw commit": [ours / raw for raw, ours in pairs],
        "history: disk for each byte of text": [measure(history, [noise(rng, MESSAGE_BYTES) for _ in range(TURNS)])],
    }
    if args.json:
        print(json.dumps(figures))
        return 0
    print(f"{platform.platform()}, {os.cpu_count()} cores, Python {platform.python_version()}")
    print(f"{'':38}{'median':>10}{'lowest':>10}{'highest':>10}")
    for name, values in figures.items():
        cells = (statistics.median(values), min(values), max(values))
        print(f"{name:38}" + "".join(f"{cell:10.0f}" if cell > 100 else f"{cell:10.2f}" for cell in cells))
    return 0


if __name__ == "__main__":
    sys.exit(main())

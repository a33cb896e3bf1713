"""Running workloads, each in a new process on a new store, and taking turns between them."""

import contextlib
import itertools
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import psycopg

from .workloads import Figures

Database = Literal["SQLite", "PostgreSQL"]
DATABASES: tuple[Database, ...] = ("SQLite", "PostgreSQL")
# For each contestant and figure, its value in each round.
Rounds = dict[str, dict[str, list[float]]]

# A network with nothing but loopback, whose processes all end with the first.
_ALONE = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child"]
_ALONE += ["sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
_numbers = itertools.count()


def why_restate_cannot_run() -> str | None:
    if not os.access(os.environ.get("BENCH_RESTATE", ""), os.X_OK):
        return "its server is not installed"
    try:
        tried = subprocess.run([*_ALONE, "true"], capture_output=True, text=True)
    except OSError as error:
        return f"it needs a network namespace: {error}"
    return f"it needs a network namespace: {tried.stderr.strip()}" if tried.returncode else None


@dataclass(frozen=True)
class Bench:
    folder: Path
    postgres: str
    rounds: int
    peers: frozenset[str]

    @contextlib.contextmanager
    def store(self, database: Database) -> Iterator[str]:
        """The name of a store that nothing has used."""
        if database == "SQLite":
            with tempfile.TemporaryDirectory(dir=self.folder) as folder:
                yield f"{folder}/store.db"
            return
        name = f"trial_{next(_numbers)}"
        with psycopg.connect(self.postgres, autocommit=True) as server:
            server.execute(f"CREATE DATABASE {name}")
            try:
                yield f"{self.postgres.rpartition('/')[0]}/{name}"
            finally:
                server.execute(f"DROP DATABASE {name} WITH (FORCE)")

    def trial(self, contender: str, workload: str, database: Database = "SQLite", resumes: int = 0) -> Figures:
        """With `resumes`, the first process only fills the store, and the figures are the medians of that many more."""
        with self.store(database) as store:
            command = python(f"contenders.{contender}", workload, store)
            figures = [figures_of(_ALONE + command if contender == "restate" else command) for _ in range(1 + resumes)]
        return {name: statistics.median(it[name] for it in figures[1:] or figures) for name in figures[0]}

    def interleave(self, trials: Mapping[str, Callable[[], Figures]], most: int | None = None) -> Rounds:
        """The trials take turns, so that a disk which changes speed affects them all."""
        rounds: Rounds = {name: defaultdict(list) for name in trials}
        for _ in range(min(self.rounds, most or self.rounds)):
            for name, trial in trials.items():
                for figure, value in trial().items():
                    rounds[name][figure].append(value)
        return rounds


def python(module: str, *args: str) -> list[str]:
    return [sys.executable, "-m", f"bench.{module}", *args]


def figures_of(command: list[str], **env: str) -> Figures:
    """What a program prints last. It may kill itself once it has."""
    os.sync()
    done = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
    if done.returncode not in (0, -signal.SIGKILL) or not done.stdout:
        sys.exit(f"{' '.join(command)} failed:\n{done.stderr}")
    return dict(json.loads(done.stdout.splitlines()[-1]))

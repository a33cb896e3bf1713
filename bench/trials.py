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
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import psycopg

from .workloads import Figures

Database = Literal["SQLite", "PostgreSQL"]
DATABASES: tuple[Database, ...] = ("SQLite", "PostgreSQL")
# Where scripts/bench has put the optimised programs.
BUILT = Path(os.environ.get("CARGO_TARGET_DIR", "target"), "release")
# Filling a store with a million entries takes longer than a trial is given.
LONG_PATIENCE_S = 1800

# A network with nothing but loopback, whose processes all end with the first.
_ALONE = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child"]
_ALONE += ["sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
_numbers = itertools.count()


class TrialFailed(Exception):
    """A trial's process failed, or ran out of time."""


class Measured(dict[str, list[float]]):
    """Each figure of one contestant, with its value in each round. If it has failed in any round, it has no values."""

    failure: str | None = None

    def __missing__(self, figure: str) -> list[float]:
        return []


# By contestant. One that took no part has no values either.
Rounds = defaultdict[str, Measured]


def explain(error: Exception) -> str:
    """The error in one line. The rest of it goes to the standard error."""
    if isinstance(error, TrialFailed):
        return str(error)
    traceback.print_exception(error)
    return repr(error)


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
    # What is added to the environment of each trial, and to the settings of each PostgreSQL database.
    env: Mapping[str, str] = field(default_factory=dict)
    settings: Mapping[str, int] = field(default_factory=dict)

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
                for setting, value in self.settings.items():
                    server.execute(f"ALTER DATABASE {name} SET {setting} = {value}")
                yield f"{self.postgres.rpartition('/')[0]}/{name}"
            finally:
                server.execute(f"DROP DATABASE {name} WITH (FORCE)")

    def trial(self, contender: str, workload: str, database: Database = "SQLite", resumes: int = 0) -> Figures:
        """With `resumes`, the first process only fills the store, and the figures are the medians of that many more."""
        with self.store(database) as store:
            command = python(f"contenders.{contender}", workload, store)
            command = _ALONE + command if contender == "restate" else command
            figures = [figures_of(command, self.env) for _ in range(1 + resumes)]
        return {name: statistics.median(it[name] for it in figures[1:] or figures) for name in figures[0]}

    def measure(self, module: str, workload: str, database: Database = "SQLite") -> Figures:
        """A trial of a workload that only Onceward has."""
        with self.store(database) as store:
            return figures_of(python(module, workload, store), self.env)

    def interleave(self, trials: Mapping[str, Callable[[], Figures]], most: int | None = None) -> Rounds:
        """The trials take turns, so that a disk which changes speed affects them all. One that fails drops out."""
        rounds = Rounds(Measured, {name: Measured() for name in trials})
        for _ in range(min(self.rounds, most or self.rounds)):
            for name, trial in trials.items():
                if rounds[name].failure:
                    continue
                try:
                    for figure, value in trial().items():
                        rounds[name].setdefault(figure, []).append(value)
                except Exception as error:
                    rounds[name].clear()
                    rounds[name].failure = explain(error)
        return rounds


def python(module: str, *args: str) -> list[str]:
    return [sys.executable, "-m", f"bench.{module}", *args]


def patience_s() -> float:
    """How long a trial may take, which `--patience` sets."""
    return float(os.environ["BENCH_PATIENCE"])


def figures_of(command: list[str], env: Mapping[str, str] | None = None, patience: float | None = None) -> Figures:
    """What a program prints last. It may kill itself once it has. Whatever it has started ends with it."""
    os.sync()
    patience = patience or patience_s()
    # Files and not pipes, which a server that the program has left behind would hold open.
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+", errors="replace") as errors:
        process = subprocess.Popen(
            command, env={**os.environ, **(env or {})}, stdout=out, stderr=errors, start_new_session=True
        )
        try:
            status: int | None = process.wait(patience)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        out.seek(0)
        errors.seek(0)
        printed, complaint = out.read().splitlines(), errors.read().strip()
    if status in (0, -signal.SIGKILL) and printed:
        return dict(json.loads(printed[-1]))
    if complaint:
        print(complaint[-4000:], file=sys.stderr)
    if status is None:
        raise TrialFailed(f"timed out after {patience:g} s")
    raise TrialFailed(complaint.rpartition("\n")[2][:200] or f"ended with status {status}, and no figures")

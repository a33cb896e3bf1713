"""Running real processes against one store, and interrupting agents inside this one."""

import asyncio
import contextlib
import json
import os
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

import onceward as ow

PROGRAMS = Path(__file__).parent / "programs"
PATIENCE = 60
# `scripts/soak kills` asks for the cases that take too long for `scripts/test`.
ALL_KILLS = os.environ.get("KILLS") == "all"


class Interrupt(BaseException):
    """Stops a run as Ctrl-C would: nothing is recorded, and the lease is given back."""


class Fuse:
    """Interrupts the first time that it is called, and never again."""

    def __init__(self):
        self.blown = False

    def __call__(self):
        if not self.blown:
            self.blown = True
            raise Interrupt


def interrupted(rt, *run):
    with pytest.raises(Interrupt):
        rt.run(*run)


def waits_of(rt, *run):
    with pytest.raises(ow.Waiting) as waiting:
        rt.run(*run)
    return waiting.value.waits


def kinds(rt, id="r"):
    return [entry.kind for entry in rt.get(id).entries()]


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not (found := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.005)
    return found


def beside_a_worker(rt, test, *agents, **options):
    """Calls `test` on a thread, while a worker is at work on an event loop."""

    async def main():
        async with rt.aio.worker(*agents, **options):
            return await asyncio.to_thread(test)

    return asyncio.run(main())


def result(run):
    eventually(lambda: run.status in ("completed", "failed"))
    return run.result()


def only_wait(run, kind):
    (wait,) = eventually(lambda: run.status == "waiting" and [wait for wait in run.waits if wait.kind == kind])
    return wait


class Stage(contextlib.ExitStack):
    """A folder with a store in it. Programs note what they do to the world in files there (see `programs/world.py`)."""

    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self.store = folder / "ledger.db"

    def spawn(self, *args, **env):
        env = os.environ | {"ONCEWARD_STORE": str(self.store), "PYTHONPATH": str(PROGRAMS)} | env
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        process = self.enter_context(subprocess.Popen(list(map(str, args)), cwd=self.folder, env=env, **pipes))
        self.callback(process.kill)
        return process

    def start(self, program, *args, **env):
        """Starts a file from `programs`, or else source code."""
        if program.endswith(".py"):
            return self.spawn(sys.executable, PROGRAMS / program, *args, **env)
        source = "import onceward as ow, world\n" + textwrap.dedent(program)
        return self.spawn(sys.executable, "-c", source, *args, **env)

    def finish(self, process):
        """What the process printed, or `None` if it was killed. It must have no complaints."""
        printed, complaints = process.communicate(timeout=PATIENCE)
        if process.returncode == -signal.SIGKILL:
            return None
        assert (process.returncode, complaints) == (0, ""), complaints
        return json.loads(printed)

    def run(self, program, *args, **env):
        return self.finish(self.start(program, *args, **env))

    def command(self, *args, **env):
        return self.spawn(Path(sys.executable).with_name("onceward"), *args, **env)

    def cli(self, *args, code=0, **env):
        """What the installed command printed: to stdout if it succeeds, and to stderr if not."""
        process = self.command(*args, **env)
        printed, complaints = process.communicate(timeout=PATIENCE)
        assert process.returncode == code, complaints
        return complaints if code else printed

    def notes(self, topic):
        file = self.folder / f"{topic}.jsonl"
        return [json.loads(line) for line in file.read_text().split("\n")[:-1]] if file.exists() else []

    def sql(self, statement, *values):
        """Runs SQL on the store from another process: two copies of SQLite in one would drop each other's locks."""
        source = """
            import sqlite3, sys, json
            with sqlite3.connect(sys.argv[1]) as db:
                rows = db.execute(sys.argv[2], json.loads(sys.argv[3])).fetchall()
            db.close()
            print(json.dumps(rows, default=bytes.hex))
        """
        return self.run(source, self.store, statement, json.dumps(values))

    def on_disk(self, text):
        """Whether any payload holds `text`, once it is unpacked."""
        runs = json.loads(self.cli("ls", "--json"))["runs"]
        return any(text in self.cli("log", run["id"], "--json") for run in runs)

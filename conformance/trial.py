"""Runs an adapter's processes in a fresh folder, and reads what they did to the world."""

import json
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from . import world
from .adapter import Agent, NotOffered, Outcome
from .world import Fault, Point

ROOT = Path(__file__).parent.parent
PATIENCE_S = 120

Process = subprocess.Popen[bytes]
Call = Sequence[object]
"""The name of an adapter's method, and then its arguments."""


class Broken(Exception):
    """The adapter crashed, hung or missed its cue. That says nothing about the framework, so it is never a verdict."""


class Trial(ExitStack):
    """One run of `agent`, by the adapter that `command` starts. Leaving it ends its processes and removes its files."""

    def __init__(self, command: Sequence[str], agent: Agent) -> None:
        super().__init__()
        self._command, self._agent = command, agent
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="conformance-")))
        self.store = self.folder / world.STORE
        self.store.mkdir()

    def call(self, *call: object) -> Outcome:
        return self.outcome(self._launch([call], {})[0])

    def expect(self, kind: str, *call: object) -> Outcome:
        """Makes a call that only sets the scene."""
        outcome = self.call(*call)
        if outcome.kind != kind:
            raise self._broken(f"{call} should have ended as {kind}, and gave {outcome}")
        return outcome

    def race(self, calls: Sequence[Call]) -> list[Outcome]:
        return [self.outcome(process) for process in self._launch(calls, {"paying": "dawdle"})]

    def start_and_kill(self, point: Point, *, at_once: bool = False) -> None:
        [process] = self._launch([["start"]], {point: "kill at once" if at_once else "kill"})
        self._until(lambda: process.poll() is not None)
        if process.returncode != -signal.SIGKILL:
            raise self._broken(f"the run never reached {point!r}, and gave {self.outcome(process)}")

    def start_and_freeze(self, point: Point) -> Process:
        [process] = self._launch([["start"]], {point: "freeze"})
        flags = os.WSTOPPED | os.WEXITED | os.WNOHANG | os.WNOWAIT
        if self._until(lambda: os.waitid(os.P_PID, process.pid, flags)).si_code != os.CLD_STOPPED:
            raise self._broken(f"the run never reached {point!r}, and gave {self.outcome(process)}")
        return process

    def outcome(self, process: Process) -> Outcome:
        self._until(lambda: process.poll() is not None)
        report = self.folder / f"{process.pid}.outcome"
        if process.returncode != 0 or not report.exists():
            raise self._broken(f"the adapter failed, with status {process.returncode}")
        outcome = Outcome(**json.loads(report.read_text()))
        if outcome.kind == "not offered":
            raise NotOffered
        return outcome

    def deploy(self) -> None:
        (self.folder / "deployed").touch()

    def notes(self, topic: str) -> list[Any]:
        return world.notes(topic, self.folder)

    def payments(self) -> list[Any]:
        """What the target acted on: a request for each key."""
        return list({request["key"]: request["what"] for request in self.notes("requests")}.values())

    def _launch(self, calls: Sequence[Call], faults: Mapping[Point, Fault]) -> list[Process]:
        env = os.environ | {"PYTHONPATH": str(ROOT), "CONFORMANCE_FAULTS": json.dumps(faults)}
        processes = []
        with open(self.folder / "output", "ab") as output, ExitStack() as gates:
            for method, *arguments in calls:
                command = [*self._command, json.dumps([self._agent, method, arguments])]
                process = subprocess.Popen(
                    command, cwd=self.folder, env=env, stdin=subprocess.PIPE, stdout=output, stderr=output
                )
                self.callback(process.wait)
                self.callback(process.kill)
                assert process.stdin
                gates.enter_context(process.stdin)
                processes.append(process)
            self._until(lambda: all(it.pid in self.notes("ready") or it.poll() is not None for it in processes))
        return processes

    def _until(self, condition: Callable[[], Any]) -> Any:
        deadline = time.monotonic() + PATIENCE_S
        while not (found := condition()):
            if time.monotonic() > deadline:
                raise self._broken(f"the adapter hung for {PATIENCE_S} s")
            time.sleep(0.01)
        return found

    def _broken(self, what: str) -> Broken:
        return Broken(f"{what}. Its output was:\n{(self.folder / 'output').read_text(errors='replace')}")

"""What a framework must supply to be probed. A process makes one call on one adapter, reports, and exits."""

import json
import os
import sys
from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass
from importlib import metadata
from pathlib import Path
from typing import Any, ClassVar, Literal

from . import world

Agent = Literal["payment", "keyed payment", "question", "typed question", "pair", "quote"]
"""The programs that an adapter writes in its framework. README.md says what each does."""


@dataclass(frozen=True)
class Outcome:
    """A run `finished` with `value`, or is `waiting` for what `value` names, or the framework `refused` the call."""

    kind: Literal["finished", "waiting", "refused", "not offered"]
    value: Any = None


class NotOffered(Exception):
    """The framework lacks a feature that the probe needs."""


class Adapter(ABC):
    """There is one run, of `agent`. Catch only the errors by which the framework means to refuse: others are bugs."""

    title: ClassVar[str]
    distribution: ClassVar[str]

    def __init__(self, agent: Agent) -> None:
        self.agent = agent

    @abstractmethod
    def start(self) -> Outcome:
        """Starts the run, and drives it until it ends or waits."""

    @abstractmethod
    def resume(self) -> Outcome:
        """Takes the run over from the process that started it, which seems to have died."""

    def answer(self, value: Any) -> Outcome:
        """Answers the run's question, and drives it on."""
        raise NotOffered

    def fork(self, value: Any) -> Outcome:
        """Forks the finished run at its question, and drives the fork with this other answer."""
        raise NotOffered

    def recall(self) -> Outcome:
        """Reads the result of the run that was forked."""
        raise NotOffered

    def edit(self, old: str, new: str) -> None:
        """Alters a step's stored result behind the framework's back, with none of its keys."""
        raise NotOffered

    def name(self) -> Outcome:
        return Outcome("finished", f"{self.title} {metadata.version(self.distribution)}")

    @classmethod
    def main(cls) -> None:
        agent, method, arguments = json.loads(sys.argv[1])
        # Imports take seconds, so racers line up after them, and go when their input closes.
        world.note("ready", os.getpid())
        sys.stdin.read()
        try:
            outcome = getattr(cls(agent), method)(*arguments) or Outcome("finished")
        except NotOffered:
            outcome = Outcome("not offered")
        # Frameworks print, so the report goes to a file.
        Path(f"{os.getpid()}.outcome").write_text(json.dumps(asdict(outcome)))

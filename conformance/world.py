"""The outside world, as an agent under test meets it.

Every step and effect notes itself in a file, so that a probe never has to believe a framework's own store. They pass
named points on the way, and a probe can plant a fault at one.
"""

import asyncio
import json
import os
import secrets
import signal
import time
from pathlib import Path
from typing import Any, Literal, TypeVar

T = TypeVar("T")

Point = Literal["drawing", "seen", "paying", "paid"]
Fault = Literal["kill at once", "kill", "freeze", "dawdle"]

STORE = Path("store")
"""The folder for all that a framework keeps."""

# Long enough for a write in the background to land, and for racers to overlap.
_MOMENT_S = 0.5


def read() -> None:
    """A step."""
    note("steps", "read")


def draw() -> str:
    """A step that, like a model, never says the same thing twice."""
    note("steps", "draw")
    _reach("drawing")
    return secrets.token_hex(8)


def quote(cents: int) -> str:
    """A step whose result shows its argument."""
    return f"quote for {cents}"


async def fetch(side: str) -> str:
    """A step. `left` is the slower side until the agent has seen a result, and `right` from then on."""
    if side == ("right" if notes("seen") else "left"):
        await asyncio.sleep(_MOMENT_S)
    return side


def see(value: T) -> T:
    """Not a step: the agent's own code calls this as soon as it is given a step's result."""
    note("seen", value)
    _reach("seen")
    return value


def pay(what: T, key: str | None = None) -> T:
    """An effect. Its target takes requests with the same `key` as one."""
    _reach("paying")
    note("requests", {"what": what, "key": key or secrets.token_hex(8)})
    _reach("paid")
    return what


def deployed() -> bool:
    """Whether this process is to run the second release of the agent's code."""
    return Path("deployed").exists()


def note(topic: str, value: object) -> None:
    with open(f"{topic}.jsonl", "a") as file:
        file.write(json.dumps(value) + "\n")


def notes(topic: str, folder: Path = Path()) -> list[Any]:
    file = folder / f"{topic}.jsonl"
    return [json.loads(line) for line in file.read_text().splitlines()] if file.exists() else []


def _reach(point: Point) -> None:
    fault = json.loads(os.environ["CONFORMANCE_FAULTS"]).get(point)
    if fault in ("kill", "dawdle"):
        time.sleep(_MOMENT_S)
    if fault in ("kill", "kill at once"):
        signal.raise_signal(signal.SIGKILL)
    if fault == "freeze":
        signal.raise_signal(signal.SIGSTOP)

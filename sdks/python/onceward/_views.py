"""What can be seen of runs."""

import json
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone
from typing import Any


@dataclass(frozen=True)
class Wait:
    """One reason why a run is not moving. `kind` is `doubt`, `diverged` or `held`, and later releases add more."""

    id: str
    kind: str
    name: str
    seq: int
    detail: dict[str, Any]


@dataclass(frozen=True)
class Entry:
    """One entry of a run's journal. `data` is its payload, as plain JSON."""

    seq: int
    time: datetime
    kind: str
    actor: str
    principal: str
    epoch: int | None
    settles: int | None
    data: dict[str, Any]


@dataclass(frozen=True)
class RunSummary:
    """A run in a list. `waits` has the kinds of its waits, and `entries` is the length of its journal."""

    id: str
    agent: str
    status: str
    waits: list[str]
    entries: int
    updated: datetime


def _moment(ms: int) -> datetime:
    return datetime(1970, 1, 1, tzinfo=timezone.utc) + timedelta(milliseconds=ms)


def read_waits(text: str) -> list[Wait]:
    return [Wait(**wait) for wait in json.loads(text)]


def read_entries(text: str) -> list[Entry]:
    return [Entry(**entry | {"time": _moment(entry["time"])}) for entry in json.loads(text)]


def read_summaries(text: str) -> list[RunSummary]:
    return [RunSummary(**run | {"updated": _moment(run["updated"])}) for run in json.loads(text)]

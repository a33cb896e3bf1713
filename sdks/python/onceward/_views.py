"""What can be seen of runs."""

import json
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone
from typing import Any

from ._costs import Budget, Cost, read
from ._wait import Wait


@dataclass(frozen=True, kw_only=True)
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


@dataclass(frozen=True, kw_only=True)
class RunSummary:
    """A run in a list. `waits` has the kinds of its waits, and `entries` is the length of its journal.

    It is `unattended` if it is queued, and no worker that is present would take it. `forked_from` and `executing` are
    as in `Snapshot`, and `root` is the run at the top of its tree.
    """

    id: str
    agent: str
    queue: str
    status: str
    unattended: bool
    executing: list[dict[str, Any]]
    waits: list[str]
    spent: Cost
    entries: int
    updated: datetime
    forked_from: dict[str, Any] | None
    root: str | None


@dataclass(frozen=True, kw_only=True)
class Balance:
    """The budget that `run` was given, and what the runs that share it have spent or reserved."""

    run: str
    limit: Budget
    spent: Cost


@dataclass(frozen=True, kw_only=True)
class TreeNode:
    """A run in a tree, `depth` levels below the top. `latest` is the last call that it had made."""

    depth: int
    id: str
    agent: str
    status: str
    waits: list[str]
    latest: str | None
    spent: Cost


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    """A run at one moment, with its values as plain JSON.

    Each of `calls` has `seq`, `kind`, `name` and `args`, and `result` or `error` if it had ended. The calls of turns
    and items that had ended are not among them. `forked_from` has the `run` and `seq` of a fork's starting point.
    `spent` is what its own calls have cost, and `budgets` are those over it now, outermost first. `files` has an
    outline of each file in its workspace. `unread_signals` has the `seq` and `name` of each signal that it has been
    sent and has not received. `executing` has the `kind`, `name` and `since` of its oldest calls, of those that have
    been executing for ten seconds or more.
    """

    id: str
    agent: str
    queue: str
    status: str
    unattended: bool
    executing: list[dict[str, Any]]
    started: datetime
    updated: datetime
    entries: int
    forked_from: dict[str, Any] | None
    parent: str | None
    spent: Cost
    budgets: list[Balance]
    input: Any
    state: Any
    calls: list[dict[str, Any]]
    waits: list[Wait]
    files: dict[str, str]
    unread_signals: list[dict[str, Any]]
    result: Any = None
    error: dict[str, str] | None = None


@dataclass(frozen=True, kw_only=True)
class Effect:
    """An effect that has happened, as entry `seq` of `run` says. `undo` is whether the run at hand undoes it."""

    run: str
    seq: int
    name: str
    args: Any
    undoable: bool
    undo: bool
    result: Any = None
    error: dict[str, str] | None = None


@dataclass(frozen=True, kw_only=True)
class Cancellation:
    """What a cancelled run had done. Effects `in_flight` are still executing, and will have their outcomes recorded."""

    happened: list[Effect]
    in_doubt: list[Wait]
    in_flight: list[Wait]
    descendants: int


def moment(ms: int) -> datetime:
    return datetime(1970, 1, 1, tzinfo=timezone.utc) + timedelta(milliseconds=ms)


def read_entries(text: str) -> list[Entry]:
    return [Entry(**entry | {"time": moment(entry["time"])}) for entry in json.loads(text)]


def _costed(view: dict[str, Any]) -> Any:
    return view | {"spent": Cost(**read(view["spent"]))}


def read_balance(view: dict[str, Any]) -> Balance:
    return Balance(**_costed(view) | {"limit": Budget(**read(view["limit"]))})


def read_tree(text: str) -> list[TreeNode]:
    return [TreeNode(**_costed(branch)) for branch in json.loads(text)]


def _timed(run: dict[str, Any]) -> Any:
    executing = [call | {"since": moment(call["since"])} for call in run["executing"]]
    return _costed(run) | {"updated": moment(run["updated"]), "executing": executing}


def read_summaries(text: str) -> list[RunSummary]:
    return [RunSummary(**_timed(run)) for run in json.loads(text)]


def read_snapshot(text: str) -> Snapshot:
    run = json.loads(text)
    run["started"] = moment(run["started"])
    run["budgets"] = list(map(read_balance, run["budgets"]))
    return Snapshot(**_timed(run) | {"waits": [Wait(**wait) for wait in run["waits"]]})


def read_effects(text: str) -> list[Effect]:
    return [Effect(**effect) for effect in json.loads(text)["left_behind"]]


def read_cancellation(text: str) -> Cancellation:
    report = json.loads(text)
    in_doubt, in_flight = ([Wait(**wait) for wait in report[name]] for name in ("in_doubt", "in_flight"))
    happened = [Effect(**effect) for effect in report["happened"]]
    return Cancellation(happened=happened, in_doubt=in_doubt, in_flight=in_flight, descendants=report["descendants"])

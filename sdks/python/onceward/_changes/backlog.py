"""The changes that are on record, and that this drive has not yet made again.

Suppose one reply asks for `choose` and `refund`, and `choose` ends while `refund` waits for approval. A resume makes
both calls again, in any order and at any speed. `refund` must not execute until the chosen card is back, so a tool that
has no outcome yet waits for the recorded changes of its group: the calls that are replayed together with it.
"""

import asyncio
import hashlib
import json
import threading
import time
from concurrent.futures import Future
from typing import Any

from .._context import Drive, InAgent, refuse
from .._errors import OncewardError, Stopped
from .._modes import Mode, block, in_thread
from .._native import Call

# Only so many of the run's latest calls are read.
_MOST_CALLS = 1000
_PATIENCE_SECONDS = 60
_POLL_SECONDS = 0.005


def group_of(here: InAgent, reply: object, is_kept: bool) -> str:
    """A call's group is that of the `reply` that asked for it: a later reply may not come until this call has ended.

    Another item of a map may not have begun, and a graph never runs a finished task again, so those are apart too.
    But if the graph keeps its tasks' changes and brings them back itself, all the tasks of one step are together.
    """
    task, unit = here.drive.task(), here.unit
    digest = hashlib.sha256(json.dumps(reply, default=str, sort_keys=True).encode()).hexdigest()
    group = f"{task.partition(' ')[0] if is_kept else task} {digest:.16}"
    while unit:
        group, unit = f"{group}/{unit.index}", unit.outer
    return group


def identity_of(changes: Any) -> str:
    return str(changes.get("identity") or f"{changes.get('call')} {changes['edits'][-1]['stamp']}")


def is_left_behind(drive: Drive, changes: Any) -> bool:
    """Whether they came with one of the effects that the present turn has been told of."""
    results = (json.loads(result.text) for _, _, result in drive.turn[0].left_behind) if drive.turn else ()
    theirs = (it["changes"] for it in results if isinstance(it, dict) and it.get("$") == "changed")
    return any(identity_of(it) == identity_of(changes) for it in theirs)


def without_edits(changes: Any) -> Any:
    """Stands for another call's changes, which came under a business key, so that a resume does not wait for them."""
    return {"identity": identity_of(changes), "edits": []}


class Backlog:
    def __init__(self, drive: Drive) -> None:
        self._drive, self._lock = drive, threading.Lock()
        self._passed: set[str] = set()
        self._recorded: Future[list[Any]] | None = None

    @classmethod
    def of(cls, drive: Drive) -> "Backlog":
        backlog: Backlog = drive.contexts.setdefault(id(cls), cls(drive))
        return backlog

    def made(self, changes: Any) -> None:
        self._passed.add(identity_of(changes))

    def given_up(self, label: str) -> None:
        self._passed.add(label)

    async def wait(self, mode: Mode, call: Call, name: str, group: str) -> None:
        """Returns once `call` has an outcome, or may execute."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not await mode.wait(call.has_outcome()) and (first := await self._first(mode, group)):
            if time.monotonic() > deadline:
                refuse(
                    f"{name} must first see what the call {first} changed in its context, and that call has not been "
                    f"made again within {_PATIENCE_SECONDS} s; let the two run in parallel as they did, or fork the "
                    "run from before them"
                )
            if mode.ordered:
                await asyncio.sleep(_POLL_SECONDS)
            else:
                time.sleep(_POLL_SECONDS)

    async def _first(self, mode: Mode, group: str) -> str | None:
        with self._lock:
            # One reading for all, so that parallel tools go on in the order in which they came.
            reading = self._recorded = self._recorded or in_thread(self._read)
        if mode.ordered and not reading.done():
            await asyncio.wait([asyncio.wrap_future(reading)])
        for it in reading.result():
            if self._passed.isdisjoint([identity_of(it), it.get("call")]) and self._may_be_in(group, it):
                return str(it.get("call"))
        return None

    def _may_be_in(self, group: str, changes: Any) -> bool:
        """Those of an effect that was left behind name a reply of its own turn, and not the one that asked again."""
        theirs = str(changes.get("group", ""))
        is_same_unit = theirs.partition("/")[2] == group.partition("/")[2]
        return theirs == group or (is_same_unit and is_left_behind(self._drive, changes))

    def _read(self) -> list[Any]:
        request = json.dumps({"run": self._drive.id, "calls": _MOST_CALLS})
        try:
            calls = json.loads(block(self._drive.store.send("describe", request)))["calls"]
        except OncewardError as error:
            # The store's trouble must not be taken for the tool's failure.
            self._drive.abort(error)
            raise Stopped from None
        outcomes = [it["outcome"] for it in calls if it["outcome"]]
        values = [it["error"].get("data") if "error" in it else it["result"] for it in outcomes]
        changes = [it["changes"] for it in values if isinstance(it, dict) and it.get("$") == "changed"]
        # One that TypeScript wrote has another form, and can only have come from another run.
        return [it for it in changes if "attempt" not in it]

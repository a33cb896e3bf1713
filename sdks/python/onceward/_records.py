"""Signed intent: records, and their contracts."""

import dataclasses
import json
import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Generic, Literal, TypeVar

from ._context import refuse_in_agent
from ._errors import Invalid
from ._modes import Mode
from ._native import Store
from ._options import Duration, millis
from ._values.encode import encode

One = TypeVar("One")
Many = TypeVar("Many")
Plain = TypeVar("Plain")


@dataclass(frozen=True, kw_only=True)
class Record:
    """A record as it stood for its reader. The fields are those of the HTTP API, with times as RFC 3339 text."""

    id: str
    status: str
    revision: int
    message: str
    intent: str
    principal: str
    owner: str
    performer: str
    contract: str | None
    contract_version: int | None
    gate: str
    criteria: Any
    progress: list[dict[str, Any]]
    completion: dict[str, Any] | None
    verdict: dict[str, Any] | None
    cancel_request: dict[str, Any] | None
    given_up: dict[str, Any] | None
    ref: str | None
    parent: str | None
    children: list[str]
    runs: list[str]
    created: str
    deadline: str | None
    stalled: bool
    waiting_on: list[str]
    next_steps: list[dict[str, Any]]
    remaining: int


@dataclass(frozen=True, kw_only=True)
class RecordPage:
    """One page of records. `remaining` counts all that wait for the reader, whatever the filter."""

    items: list[Record]
    remaining: int
    stalled: int
    next_cursor: str | None


def _record(view: dict[str, Any]) -> Record:
    return Record(**{field.name: view[field.name] for field in dataclasses.fields(Record)})


def _page(view: dict[str, Any]) -> RecordPage:
    items = [_record(item) for item in view["items"]]
    return RecordPage(
        items=items, remaining=view["remaining"], stalled=view["stalled"], next_cursor=view["next_cursor"]
    )


class Records(Generic[One, Many, Plain]):
    """The records of a store, as `rt.records`. In `rt.aio.records` each method is awaited.

    Criteria, evidence and data are stored as plain JSON, in which a `Decimal` or a time is text.
    """

    def __init__(self, store: Store, mode: Mode, finish: Callable[[Any], Any]) -> None:
        self._store, self._mode, self._finish = store, mode, finish

    def declare(
        self,
        intent: str,
        *,
        contract: str | None = None,
        criteria: object = None,
        performer: str | None = None,
        parent: str | None = None,
        ref: str | None = None,
        deadline: datetime | None = None,
        stall_after: Duration | None = None,
    ) -> One:
        """Makes a record, of which the caller is the principal. Declaring the same `ref` again returns the same one."""
        if ref is None:
            refuse_in_agent("records.declare", "give it a ref, or call it from an effect")
        if deadline is not None and not (isinstance(deadline, datetime) and deadline.tzinfo):
            raise Invalid("a deadline must be a datetime with a time zone")
        stall_ms = millis("stall_after", stall_after)
        stall = None if stall_ms is None else math.ceil(stall_ms / 1000)
        declaration = {"intent": intent, "contract": contract, "criteria": criteria, "performer": performer}
        declaration |= {"parent": parent, "ref": ref, "deadline": deadline, "stall_after_seconds": stall}
        declared: One = self._send("declare", _record, declaration=declaration)
        return declared

    def get(self, id: str) -> One:
        """Reads a record."""
        record: One = self._send("show_record", _record, record=id)
        return record

    def list(
        self,
        *,
        actionable: bool | None = None,
        status: str | None = None,
        stalled: bool | None = None,
        parent: str | None = None,
        cursor: str | None = None,
        limit: int | None = None,
    ) -> Many:
        """Lists records. Those that wait for the caller come first."""
        query = {"actionable": actionable, "status": status, "stalled": stalled, "parent": parent}
        page: Many = self._send("list_records", _page, query=query | {"cursor": cursor, "limit": limit})
        return page

    def entries(self, id: str, *, start: int = 0) -> Plain:
        """Reads a page of a record's signed entries, as the HTTP API gives it."""
        page: Plain = self._send("record_entries", dict, **{"record": id, "from": start})
        return page

    def publish(self, contract: dict[str, Any]) -> Plain:
        """Publishes a contract, or a new version of one."""
        published: Plain = self._send("publish", dict, contract=contract)
        return published

    def accept(self, id: str, *, revision: int | None = None) -> One:
        """Agrees to do the work. Give the `revision` that you read: once it has been amended, that is required."""
        return self._act(id, "accept", revision=revision)

    def decline(self, id: str, *, reason: str | None = None) -> One:
        """Refuses to do it."""
        return self._act(id, "decline", reason=reason)

    def activate(self, id: str, *, revision: int | None = None) -> One:
        """Lets the performer begin. Once somebody else has reassigned it, give the `revision` that you read."""
        return self._act(id, "activate", revision=revision)

    def progress(self, id: str, note: str, data: object = None) -> One:
        """Notes how far the work has come."""
        return self._act(id, "progress", note=note, data=data)

    def tie(self, id: str, run: str) -> One:
        """Ties a run to the record, so that its rules can read what the run's effects returned."""
        return self._act(id, "tie", run=run)

    def completion(self, id: str, evidence: object = None) -> One:
        """Reports the work done. If an `auto` gate's rules fail, the record comes back still `ACTIVE`."""
        return self._act(id, "completion", evidence=evidence)

    def verdict(
        self, id: str, decision: Literal["accept", "revise", "reject"], *, completion: int, reason: str | None = None
    ) -> One:
        """Judges the completion whose `seq` is given."""
        return self._act(id, "verdict", decision=decision, completion=completion, reason=reason)

    def amend(self, id: str, criteria: object) -> One:
        """Changes the criteria, before the work is accepted."""
        return self._act(id, "amend", criteria=criteria)

    def reassign(self, id: str, performer: str, *, reason: str | None = None, revision: int | None = None) -> One:
        """Proposes the work to another performer. Once somebody else has, give the `revision` that you read."""
        return self._act(id, "reassign", performer=performer, reason=reason, revision=revision)

    def cancel(self, id: str, reason: str) -> One:
        """Gives the work up, not completed. From the performer of another's record, this only asks the principal to."""
        return self._act(id, "cancel", reason=reason)

    def keep(self, id: str, *, reason: str | None = None) -> One:
        """Refuses the performer's request to cancel."""
        return self._act(id, "keep", reason=reason)

    def _act(self, id: str, verb: str, **body: object) -> One:
        refuse_in_agent(f"records.{verb}", "call it from an effect")
        record: One = self._send("act", _record, record=id, action={verb: body})
        return record

    def _send(self, operation: str, read: Callable[[Any], object], /, **request: object) -> Any:
        async def work() -> object:
            body = encode(self._store, request, "the request").revealed()
            return read(json.loads(await self._mode.wait(self._store.send(operation, body))))

        return self._finish(work())


BlockingRecords = Records[Record, RecordPage, dict[str, Any]]
AwaitedRecords = Records[Awaitable[Record], Awaitable[RecordPage], Awaitable[dict[str, Any]]]

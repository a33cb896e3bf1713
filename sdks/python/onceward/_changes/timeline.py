"""The edits to one context, in the order in which they were first made, and which tool made each.

Tools that run in parallel share the context itself, as they would without Onceward. Three things keep a replay right.

- Each edit has a stamp. Outcomes are handed over in the order in which tools ended, so an edit that arrives late is
  put in its place: the later ones are undone, and made again after it.
- An edit belongs to the tool that was running when it was seen. If several threads were, it goes with the first of them
  to end.
- A tool may end while another, whose edit it has built on, has not. Its record then has that edit too, with the name of
  its maker. If the maker executes again after a crash, what it repeats is taken back.

An attempt whose outcome is not recorded has its edits taken back. That cannot be done for one that is still running
when the agent goes on, as a thread is after a timeout. So if such an attempt changes the context, the run is stopped.
"""

import contextlib
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from numbers import Number
from typing import Any

from .._context import Drive
from .._errors import Invalid, Stopped
from .._values import Secret, Written, encode
from . import lists
from .edits import SEQUENCES, Edit, Path, find, spelt
from .snapshots import Snapshot, is_scalar


@dataclass(eq=False)
class Change:
    edit: Edit
    stamp: int
    # The calls that may have made it. If it is sure, there is just one.
    makers: list[str]
    is_sure: bool
    # What goes on record, or why nothing can. One that came from the record has neither.
    written: Written | Invalid | None = None
    # The call whose outcome it goes with, and whether that outcome has been handed over.
    keeper: str | None = None
    is_kept: bool = False


@dataclass(eq=False)
class Timeline:
    context: object
    drive: Drive
    lock: threading.RLock = field(default_factory=threading.RLock)
    running: list[str] = field(default_factory=list)
    # The calls that work in threads, and so may change the context at any moment.
    threaded: set[str] = field(default_factory=set)
    # Those that were cancelled, and whose threads may still be running.
    left_behind: set[str] = field(default_factory=set)
    # The first stamps of the edits that have been carried over from an earlier turn of a conversation.
    carried: set[int] = field(default_factory=set)
    _changes: list[Change] = field(default_factory=list)
    _inherited: dict[int, tuple[object, set[int]]] = field(default_factory=dict)
    _ended: set[str] = field(default_factory=set)
    _snapshot: Snapshot | None = None
    _in_slice: str | None = None

    @property
    def last_stamp(self) -> int:
        return self._changes[-1].stamp if self._changes else 0

    def start(self, call: str) -> dict[Path, object]:
        """Returns the arrays in the context, whose changes are not seen here."""
        with self.lock:
            self._look()
            self.running.append(call)
            assert self._snapshot is not None
            return self._snapshot.arrays

    @contextlib.contextmanager
    def slice_of(self, call: str) -> Iterator[None]:
        with self.lock:
            outer, is_running = self._in_slice, call in self.running
            if is_running:
                self._look()
                self._in_slice = call
        try:
            yield
        finally:
            if is_running:
                with self.lock:
                    self._look()
                    self._in_slice = outer

    def stop(self, call: str) -> list[Written]:
        """What goes on record with the outcome of `call`. Raises `Invalid` if that cannot be recorded."""
        with self.lock:
            self._look()
            if call in self.running:
                self.running.remove(call)
            open = [it for it in self._changes if not it.is_kept]
            for it in open:
                if it.keeper is None and call in it.makers:
                    it.keeper = call
            own = [it for it in open if it.keeper == call]
            others = [it for it in open if it.keeper != call]
            needed = {it for it in others if any(_builds_on(mine, it) for mine in own)}.union(own)
            records = []
            for it in filter(needed.__contains__, open):
                if isinstance(it.written, Invalid):
                    raise it.written
                assert it.written is not None
                records.append(it.written)
            return records

    def end(self, call: str | None, records: list[dict[str, Any]]) -> None:
        """Brings the context into line with what is on record for `call`, whether or not it has just executed."""
        with self.lock:
            if is_watching := bool(self.running or self.left_behind):
                self._look()
            if (call in self.running or call in self.left_behind) and self._refuse_strays not in self.drive.checks:
                self.drive.checks.append(self._refuse_strays)
            known = {it.stamp: it for it in self._changes}
            self._ended.add(call or "")
            arrived = []
            for record in records:
                if (change := known.get(record["stamp"])) is None:
                    edit = Edit(record["kind"], tuple(record["path"]), record.get("value"), *record.get("span", ()))
                    change = Change(edit, record["stamp"], record["makers"], record["sure"])
                    arrived.append(change)
                change.is_kept = True
            # A replay will not have what an attempt changed before it timed out, or was left in doubt.
            lost = [it for it in self._changes if it.keeper == call and call and not it.is_kept]
            if arrived or lost:
                self._rearrange(arrived, lost)
                self._snapshot = self._take() if is_watching else None
            self._note_lists([known.get(it["stamp"]) for it in records] + [*arrived])

    def targets(self, stamps: set[int]) -> Iterator[tuple[Path, object]]:
        """The path of each of these edits, and the object that it has changed."""
        for it in list(self._changes):
            if it.stamp in stamps:
                with contextlib.suppress(LookupError):
                    yield it.edit.path, it.edit.target(self.context)

    def _refuse_strays(self) -> None:
        with self.lock:
            if self.running or self.left_behind:
                self._look()
            stray = next((it for it in self._changes if not it.is_kept and self._ended.issuperset(it.makers)), None)
        if stray is not None and not self.drive.abandoned():
            why = (
                f"{spelt(stray.edit.path)} changed while the tool {stray.makers[0].split()[0]}, which timed out or was "
                "cancelled, may still have been running, so a replay would lack the change; run it again with a "
                "fresh context to go on without that tool's changes, and give the tool a longer timeout"
            )
            self.drive.abort(Invalid(why))
            raise Stopped

    def _list_of(self, edit: Edit) -> Any:
        with contextlib.suppress(LookupError):
            if edit.kind in ("append", "splice") and isinstance(target := find(self.context, edit.path), SEQUENCES):
                return target
        return None

    def _made_before(self, edit: Edit) -> set[int]:
        """The stamps of the edits that the list of `edit` had before this drive began."""
        if (target := self._list_of(edit)) is None:
            return set()
        if id(target) not in self._inherited:
            self._inherited[id(target)] = target, set(lists.stamps_of(target))
        return self._inherited[id(target)][1]

    def _note_lists(self, changes: list[Change | None]) -> None:
        for path, edit in {it.edit.path: it.edit for it in changes if it}.items():
            if (target := self._list_of(edit)) is not None:
                inherited = self._inherited.setdefault(id(target), (target, set()))[1]
                lists.note(target, inherited | {it.stamp for it in self._changes if it.edit.path == path})

    def _rearrange(self, arrived: list[Change], lost: list[Change]) -> None:
        first = min(it.stamp for it in (*arrived, *lost))
        later = [it for it in self._changes if it.stamp >= first]
        for it in later:
            if it.written and _is_a_count(it.edit) and any(new.edit.path == it.edit.path for new in arrived):
                raise _tangled(it.edit)
        for it in reversed(later):
            it.edit.undo()
        later = sorted((it for it in (*later, *arrived) if it not in lost), key=lambda it: it.stamp)
        self._changes = [it for it in self._changes if it.stamp < first] + later
        for it in later:
            try:
                if it.stamp not in self._made_before(it.edit):
                    it.edit.make(self.context)
            except (LookupError, AttributeError, TypeError):
                raise Invalid(
                    f"a tool changed {spelt(it.edit.path)}, and the context of this replay has no such place; "
                    "give the agent a context that starts as it did the first time"
                ) from None

    def _take(self) -> Snapshot:
        is_still = self.threaded.isdisjoint(self.running) and not self.left_behind
        return Snapshot(self.context, self.drive.agent, is_still=is_still)

    def _look(self) -> None:
        """Notes what has changed since the last look. What changes while no tool runs is the agent's own doing."""
        before = self._snapshot
        if before is not None and before.is_current():
            return
        self._snapshot = self._take()
        makers = [it for it in self.running if it == self._in_slice] or [
            it for it in self.running if it in self.threaded
        ]
        makers = makers or sorted(self.left_behind)
        if before is None or not makers:
            return
        repeats = []
        for edit in self._snapshot.edits_since(before):
            stamp = max(time.time_ns() // 1000, self.last_stamp + 1)
            change = Change(edit, stamp, makers, len(makers) == 1)
            try:
                if self._is_a_repeat(change):
                    repeats.append(edit)
                    continue
                change.written = self._write(change, before)
            except Invalid as refusal:
                change.written = refusal
            self._changes.append(change)
        for edit in reversed(repeats):
            edit.undo()
        if repeats:
            self._snapshot = self._take()

    def _is_a_repeat(self, new: Change) -> bool:
        """Whether an earlier execution of the same call made this edit, and another call's record has brought it."""
        edit = new.edit
        for old in self._changes:
            if old.written is None and (old.edit.kind, old.edit.path) == (edit.kind, edit.path):
                makers = [it for it in old.makers if it in new.makers and it not in self._ended]
                if makers and (old.is_sure or (edit.kind == "append" and old.edit.value == edit.value)):
                    old.makers = []
                    return True
                if makers and _is_a_count(edit):
                    raise _tangled(edit)
        return False

    def _write(self, change: Change, before: Snapshot) -> Written:
        edit = change.edit
        record = {"kind": edit.kind, "path": list(edit.path)}
        what = f"the change to {spelt(edit.path)}"
        value = Written.of(encode(self.drive.store, edit.value, what))
        more = {"stamp": change.stamp, "makers": change.makers, "sure": change.is_sure}
        if self.drive.turn and not edit.is_secret and _may_rest_on(edit, before.value_at(edit.path)):
            more["was"] = before.digest(edit.path)
        span = {"span": [edit.at, edit.count]} if edit.at or edit.count else {}
        shown = {"value": Secret(value) if edit.is_secret else value}
        return Written.of(encode(self.drive.store, record | shown | span | more, what))


def _builds_on(later: Change, earlier: Change) -> bool:
    """Additions to one collection do not depend on each other. Any other edit to the same place, or inside it, does."""
    path = earlier.edit.path
    if earlier.stamp > later.stamp or later.edit.path[: len(path)] != path:
        return False
    return not (later.edit.path == path and {later.edit.kind, earlier.edit.kind} <= {"append", "add"})


def _is_a_count(edit: Edit) -> bool:
    """A number may have been worked out from the one before it."""
    return edit.kind == "set" and isinstance(edit.value, Number) and not isinstance(edit.value, bool)


def _may_rest_on(edit: Edit, old: object) -> bool:
    """Whether the edit might have been another, had its place held something other than `old`."""
    if edit.kind != "set":
        return edit.kind == "splice"
    is_extended = isinstance(edit.value, str) and isinstance(old, str) and old in edit.value
    return is_extended or _is_a_count(edit) or not is_scalar(edit.value)


def _tangled(edit: Edit) -> Invalid:
    return Invalid(
        f"tools in parallel threads changed the number {spelt(edit.path)}, the run was interrupted between them, and "
        "there is no telling which made what part of the change; fork the run from before them, and make them async"
    )

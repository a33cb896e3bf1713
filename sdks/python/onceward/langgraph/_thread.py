"""One thread's checkpoints, as notes in its run.

Notes are never changed, so each is one operation, and an index of them can be brought up to date by reading only those
that are new. A large value is an attachment, which the note names by how many entries before it that is.

An edit takes the run back to an earlier entry, and says so in a note. The progress that was noted after that entry is
then forgotten.
"""

import json
import threading
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from langchain_core.runnables import RunnableConfig

from .._errors import Invalid, NotFound
from .._modes import Mode
from .._native import Store, Value
from .._values import Hints, decode, encode
from ._recent import Recent

AGENT = "langgraph"
LEASE = "__onceward_lease"
"""Where a config has a thread's id and the epoch of its lease. LangGraph stores no key that begins so."""
_INLINE_BYTES = 256
# The attachment that the engine shows as the run's state.
_STATE_TOPIC = "onceward.state"
# The notes that an edit takes back. What has been deleted stays so.
_PROGRESS = ("put", "writes", "context", "rewound")

Typed: TypeAlias = tuple[str, bytes]
"""What a serializer makes of a value."""
Ref: TypeAlias = list[str] | int
"""That as text, or the entry that holds it."""
Key: TypeAlias = tuple[str, str]
"""A checkpoint's namespace and id."""


def as_text(typed: Typed) -> list[str]:
    """In Latin-1 a message stays readable, and is the same text wherever it comes in a list, so it is stored once."""
    return [typed[0], typed[1].decode("latin-1")]


def from_text(text: list[str]) -> Typed:
    return text[0], text[1].encode("latin-1")


@dataclass(frozen=True)
class Saved:
    parent: str | None
    checkpoint: Ref
    metadata: Ref


@dataclass
class Attachments:
    """Those of a note that is being written."""

    items: list[tuple[str, Typed]] = field(default_factory=list)
    # What people are to see as the thread's state from now on.
    state: Value | None = None

    def add(self, topic: str, typed: Typed) -> Ref:
        if len(typed[1]) < _INLINE_BYTES:
            return as_text(typed)
        # They are sent in reverse, so that each one's distance from the note is known now.
        self.items.append((ascii(topic)[1:-1][:200] or "value", typed))
        return -len(self.items) - (self.state is not None)

    @classmethod
    def showing(cls, store: Store, state: object) -> "Attachments":
        try:
            return cls(state=encode(store, state, "the state"))
        except Invalid:
            # Each channel may be within the limit on a value's size, when all together are not.
            return cls(state=store.value("null"))


class Thread:
    def __init__(self, store: Store, id: str, budget: object, recent: Recent) -> None:
        self.id, self._store, self._budget, self._recent = id, store, budget, recent
        self._notes: list[tuple[int, dict[str, Any]]] = []
        self._next, self._lock = 0, threading.Lock()
        self.checkpoints: dict[Key, Saved] = {}
        self.values: dict[tuple[str, str, str], Ref] = {}
        """By namespace, channel and version."""
        self.writes: dict[Key, dict[tuple[str, int], tuple[str, str, Ref]]] = {}
        """By task and index: the task's path, the channel and the value."""
        self.emptied: str | None = None
        """Stands for its latest checkpoint while it has none, and is another after each removal."""
        self.changes: list[tuple[str | None, str, Ref]] = []
        """What tools have changed in contexts since the latest input: that input, the context's owner and a change."""
        self.edits: dict[Key, int] = {}
        """For each checkpoint that a person has edited, the entry that holds its new state."""
        self.settings: list[tuple[int, Ref]] = []
        """Those of its callers, each with the number of the input that they were first given for."""
        self.caller: tuple[str | None, bool] = None, False
        """The name of the latest caller's graph, and whether that caller was async."""

    @property
    def has_been_read(self) -> bool:
        return self._next > 0

    def keys(self, namespace: str | None = None) -> list[Key]:
        """Newest first."""
        keys = [key for key in list(self.checkpoints) if namespace in (None, key[0])]
        return sorted(keys, key=lambda key: key[1], reverse=True)

    async def catch_up(self, mode: Mode) -> "Thread":
        while True:
            try:
                page = await self._send(mode, "read_notes", {"from": self._next})
            except NotFound:
                return self
            with self._lock:
                for seq, note in page["notes"]:
                    if seq >= self._next:
                        self._take_in(seq, note)
                self._next = max(self._next, page["next"])
            if page["is_last"]:
                return self

    async def read(self, mode: Mode, ref: Ref) -> Typed:
        if not isinstance(ref, int):
            return from_text(ref)
        if (typed := self._recent.get(self.id, ref)) is None:
            self._recent.add(self.id, ref, typed := from_text(await self._attached(mode, ref)))
        return typed

    async def read_state(self, mode: Mode, seq: int) -> Any:
        return decode(json.dumps(await self._attached(mode, seq)), Hints())

    async def _attached(self, mode: Mode, seq: int) -> Any:
        # Not the plain view, which hides the passwords of URLs.
        (entry,) = await self._send(mode, "entries", {"from": seq, "limit": 1})
        return entry["event"]["note.attached"]["value"]

    async def add(
        self,
        mode: Mode,
        note: dict[str, Any],
        attachments: Attachments | None = None,
        config: RunnableConfig | None = None,
    ) -> None:
        """If `config` has the thread's lease, this is done under that, and so is refused once that is lost."""
        holder, epoch = (config or {}).get("configurable", {}).get(LEASE, (None, None))
        epoch = epoch if holder == self.id else None
        request = self._body({"epoch": epoch, "agent": AGENT, "budget": self._budget, "note": note, "attachments": []})
        items = attachments.items if attachments else []
        values = [(topic, encode(self._store, as_text(typed), f"the value of {topic}")) for topic, typed in items]
        state = [(_STATE_TOPIC, attachments.state)] if attachments and attachments.state is not None else []
        seq = await mode.wait(self._store.add_note(request, values[::-1] + state))
        for distance, (_, typed) in enumerate(items, 1 + len(state)):
            self._recent.add(self.id, seq - distance, (typed[0], bytes(typed[1])))

    async def drop(self, mode: Mode, keys: Iterable[Key]) -> None:
        if keys := list(keys):
            has_head = any(it in keys for it in self.keys("")[:1])
            await self.add(
                mode, {"op": "drop", "keys": keys}, Attachments.showing(self._store, None) if has_head else None
            )

    def _body(self, request: dict[str, Any]) -> str:
        return json.dumps({"run": self.id} | request, ensure_ascii=False, separators=(",", ":"))

    async def _send(self, mode: Mode, name: str, request: dict[str, Any]) -> Any:
        return json.loads(await mode.wait(self._store.send(name, self._body(request))))

    def _take_in(self, seq: int, note: dict[str, Any]) -> None:
        if note["op"] == "rewound":
            # Built aside, as other threads read the index without the lock.
            then = Thread(self._store, self.id, self._budget, self._recent)
            self._notes = [(at, it) for at, it in self._notes if at <= note["at"] or it["op"] not in _PROGRESS]
            for earlier in self._notes:
                then._apply(*earlier)
            self.checkpoints, self.writes, self.edits = then.checkpoints, then.writes, then.edits
            self.changes = then.changes
        self._notes.append((seq, note))
        self._apply(seq, note)

    def _apply(self, seq: int, note: dict[str, Any]) -> None:
        def placed(ref: Ref) -> Ref:
            return seq + ref if isinstance(ref, int) else ref

        if note["op"] in ("drop", "clear"):
            self.emptied = f"emptied at {seq}"
        match note["op"]:
            case "put":
                self.values |= {(note["ns"], channel, version): placed(ref) for channel, version, ref in note["values"]}
                saved = Saved(note["parent"], placed(note["checkpoint"]), placed(note["metadata"]))
                self.checkpoints[note["ns"], note["id"]] = saved
            case "writes":
                writes = self.writes.setdefault((note["ns"], note["id"]), {})
                for index, channel, ref in note["writes"]:
                    # An error or an interrupt has a negative index, and takes the place of the task's last.
                    if index < 0 or (note["task"], index) not in writes:
                        writes[note["task"], index] = (note["path"], channel, placed(ref))
            case "context":
                earlier = self.changes if self.changes and self.changes[0][0] == note["input"] else []
                self.changes = [*earlier, (note["input"], note["owner"], placed(note["changes"]))]
            case "invoked":
                self.settings.append((note["input"], placed(note["settings"])))
                self.caller = note["graph"], note["is_async"]
            case "rewound" if "state" in note:
                self.edits |= dict.fromkeys(self.keys("")[:1], seq + note["state"])
            case "drop":
                for namespace, id in note["keys"]:
                    self.checkpoints.pop((namespace, id), None)
                    self.writes.pop((namespace, id), None)
            case "clear":
                self.checkpoints, self.values, self.writes = {}, {}, {}

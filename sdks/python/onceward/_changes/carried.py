"""The changes of an effect that an earlier turn of a conversation left behind.

Suppose `refund` appends to `state.refunds`, and its turn is interrupted. The state goes back to what it was. When the
next turn makes the same call it gets the recorded result, and the append is made again, as if the tool had run now.

That cannot be done for `state.total += 5`, which is on record as "set `total` to 5", if this turn has changed `total`
first. So in a conversation such an edit goes on record with a digest of what it replaced, and the turn fails if the
place now holds something else.
"""

import contextlib
import json
from typing import Any

from .._errors import Invalid
from .._values import Hints, decode
from .backlog import identity_of
from .edits import Path, find, spelt
from .snapshots import Snapshot
from .timeline import Timeline


def carried_over(name: str, timeline: Timeline, changes: Any) -> Any:
    """`changes`, as if the tool `name` had made them just now. Raises `Invalid` if they do not fit the context."""
    context, edits = timeline.context, []
    snapshot, hints = Snapshot(context, timeline.drive.agent, is_still=False), Hints(lambda: type(context))
    replaced: list[Path] = []
    # One that has been carried already came with a parallel tool's result too, or under a business key.
    new = [it for it in changes["edits"] if it["stamp"] not in timeline.carried]
    for stamp, edit in enumerate(new, timeline.last_stamp + 1):
        path, moved = tuple(decode(json.dumps(edit["path"]), hints)), edit | {"stamp": stamp}
        if not any(path[: len(it)] == it for it in replaced) and not _fits(edit, path, context, snapshot):
            raise Invalid(
                f"{name} was not called again, as an earlier turn had left it behind. It changed {spelt(path)} then, "
                "and that change cannot be made again, as this turn has other data there; have the tool add to a list "
                "that the first state already has, or return what the turn should store"
            )
        if edit["kind"] == "append":
            # An equal item that this turn has appended is not this one.
            with contextlib.suppress(LookupError, TypeError):
                moved["span"] = [edit.get("span", [0])[0] + len(find(context, path)), 0]
        if edit["kind"] != "copy":
            replaced.append(path)
        edits.append(moved)
    timeline.carried.update(it["stamp"] for it in new)
    return changes | {"identity": identity_of(changes), "edits": edits}


def _fits(edit: Any, path: Path, context: object, snapshot: Snapshot) -> bool:
    try:
        find(context, path[:-1] if edit["kind"] in ("set", "delete", "link") else path)
    except LookupError:
        return False
    return "was" not in edit or edit["was"] == snapshot.digest(path)

"""What a context has from the earlier inputs of a graph's thread.

Suppose a chat uses one context for all its messages, and a tool chose a card during the first. A resume in the middle
of the second is given a fresh context, and replays nothing of the first. So each input goes on record with the places
that tools have ever changed. A simple value that a tool left there is set again. Anything else is only compared,
as it may hold what no tool has touched.

A place is a dict with a `path`, a `digest` and, if it can be set again, the `kind` and `value` of the recorded edit.
"""

import contextlib
import json
from typing import Any

from .._values import Hints, Misfit, decode
from .edits import MISSING, Edit, find, spelt
from .snapshots import Snapshot, is_scalar


def _edit(place: Any, context: object) -> Edit:
    read = decode(json.dumps(place), Hints(lambda: type(context)))
    return Edit(read.get("kind", "set"), tuple(read["path"]), read.get("value", MISSING))


def held_in(context: object, held: list[Any], changes: list[str]) -> list[Any]:
    """What a new input's `context` has in the places that were `held` at the last input, or had `changes` since."""
    edits = sorted((it for text in changes for it in json.loads(text)["edits"]), key=lambda it: it["stamp"])
    # A copy is followed by the edits to it.
    places = {json.dumps(it["path"]): it for it in (*held, *edits) if it.get("kind") != "copy"}
    snapshot, found = Snapshot(context, None, is_still=False) if places else None, []
    for place in places.values():
        # A class may have changed since, and a new input must not fail for that.
        with contextlib.suppress(Misfit):
            assert snapshot is not None
            edit, kind = _edit(place, context), place.get("kind")
            now = MISSING
            with contextlib.suppress(LookupError):
                now = find(context, edit.path)
            kept = {"path": place["path"], "digest": snapshot.digest(edit.path)}
            is_simple = now is MISSING or is_scalar(now)
            if now is MISSING if kind == "delete" else kind == "set" and is_simple and repr(now) == repr(edit.value):
                found.append(kept | {"kind": kind, "value": place["value"]})
            elif not is_simple:
                # Any other simple value is the program's own doing, like the rest of the context.
                found.append(kept)
    return found


def bring_back(context: object, held: list[Any]) -> str | None:
    """Sets again what can be. Returns the name of a place that still differs."""
    for place in held:
        if "kind" in place:
            with contextlib.suppress(LookupError, AttributeError, TypeError):
                _edit(place, context).make(context)
    snapshot = Snapshot(context, None, is_still=False)
    paths = ((_edit(it, context).path, it["digest"]) for it in held)
    return next((spelt(path) for path, digest in paths if snapshot.digest(path) != digest), None)

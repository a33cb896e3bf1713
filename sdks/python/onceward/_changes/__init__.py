"""Recording what a tool changes in its framework's context, and making the same change on a replay.

Suppose a tool does `deps.card = "B"`. A replay does not execute the tool, so the edit "set `card` to B" is recorded
with the tool's outcome, and is made when that outcome is handed over. Nothing else of the context is recorded.

- `snapshots` says which parts of a context are data, and finds the edits between two moments.
- `arrays` notices a change to data that a snapshot cannot look into, such as a data frame.
- `edits` makes an edit, takes it back, and writes it down.
- `timeline` keeps the edits of parallel tools apart and in order.
- `lists` keeps a list from being edited twice when a context is used again.
- `slices` shows which async tool is running at each moment.
- `backlog` holds a tool back until the changes that are on record have been made again.
- `earlier` keeps what a context has from the earlier inputs of a graph's thread.
- `carried` makes the changes of an effect that an earlier turn of a conversation left behind.
- `calls` ties all that to one call of a tool.
"""

from .calls import catch_up, collecting, expect_no_replay, restore, watch_lookup, watching, watching_async
from .earlier import bring_back, held_in

__all__ = [
    "bring_back",
    "catch_up",
    "collecting",
    "expect_no_replay",
    "held_in",
    "restore",
    "watch_lookup",
    "watching",
    "watching_async",
]

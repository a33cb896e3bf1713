"""The lists that this process has edited.

A program may give the same context object to a run each time that it resumes it. To set a field again does no harm,
but to take an item off a list again does.
"""

import collections
import threading
from typing import Any

_MOST_LISTS = 256

_lock = threading.Lock()
# By its id: each list, its items after the last edit, and the stamps of the edits that it has had.
_edited: collections.OrderedDict[int, tuple[Any, list[Any], set[int]]] = collections.OrderedDict()


def note(target: Any, stamps: set[int]) -> None:
    with _lock:
        _edited.pop(id(target), None)
        _edited[id(target)] = target, list(target), stamps
        if len(_edited) > _MOST_LISTS:
            _edited.popitem(last=False)


def stamps_of(target: Any) -> set[int]:
    """None, if the program has changed the list since, as it may have put it back as it was."""
    _, items, stamps = _edited.get(id(target), (None, [], set()))
    return stamps if list(map(id, items)) == list(map(id, target)) else set()

"""The values that a saver has lately written or read. Each turn of a chat begins by reading what the last one wrote."""

import collections
import threading

_MOST_BYTES = 32 << 20
# What an entry is taken to need besides its bytes.
_ENTRY_BYTES = 512


class Recent:
    """By thread and entry. An entry never changes, so nothing here goes out of date."""

    def __init__(self) -> None:
        self._values = collections.OrderedDict[tuple[str, int], tuple[str, bytes]]()
        self._bytes, self._lock = 0, threading.Lock()

    def get(self, thread: str, seq: int) -> tuple[str, bytes] | None:
        return self._values.get((thread, seq))

    def add(self, thread: str, seq: int, typed: tuple[str, bytes]) -> None:
        with self._lock:
            if self._values.setdefault((thread, seq), typed) is typed:
                self._bytes += _ENTRY_BYTES + len(typed[1])
            while self._bytes > _MOST_BYTES:
                self._bytes -= _ENTRY_BYTES + len(self._values.popitem(last=False)[1][1])

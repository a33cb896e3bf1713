"""Telling quickly that nothing in a large collection has changed, so that it need not be copied for each call."""

import gc
import itertools
import operator
from collections.abc import Iterable
from typing import Any

_BOUNDARY = (object(),)


class Fingerprint:
    """What some containers and objects refer to directly. It is read without running any of their code."""

    def __init__(self, holders: Iterable[Any]) -> None:
        holders = list(holders)
        # An object's attributes are in dicts of its own.
        holders += [it for it in gc.get_referents(*holders) if type(it) is dict]
        holders = list({id(it): it for it in holders}.values())
        self._dicts = [dict.keys(it) for it in holders if issubclass(type(it), dict)]
        # A bytearray refers to nothing, so it has to be read.
        self._buffers = [(it, bytes(it)) for it in holders if type(it) is bytearray]
        # With a boundary between each two, an item cannot move from one list to the next unseen.
        self._holders = [part for it in holders for part in (it, _BOUNDARY)]
        self._parts = self._read()

    def __len__(self) -> int:
        return len(self._parts)

    def _read(self) -> list[object]:
        parts: list[object] = gc.get_referents(*self._holders)
        parts += itertools.chain.from_iterable(self._dicts)
        return parts

    def still_fits(self) -> bool:
        parts = self._read()
        is_same = len(parts) == len(self._parts) and all(map(operator.is_, parts, self._parts))
        return is_same and all(now == before for now, before in self._buffers)

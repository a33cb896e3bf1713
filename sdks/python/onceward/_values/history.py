"""`History`. The core holds its items as text, so nothing that the program does can change one."""

import operator
import typing
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, SupportsIndex, TypeVar, overload

from .._native import Checked, Items

T = TypeVar("T")
# How many items are decoded at a time by somebody who may not read them all.
_PAGE = 64


class History(Sequence[T]):
    """A sequence that only grows, such as the messages of a conversation. Recording it costs only what was added.

    An item is recorded as it is appended, and each read makes a new copy of it, so it can never be changed.
    `list(history)` gives a plain list. So does a slice, and `[first] + history`.
    """

    __slots__ = ("_items", "_read")
    __module__ = "onceward"

    def __init__(self, items: Iterable[T] = ()) -> None:
        self._items: Items = Items()
        # Decodes some items, with the classes that were expected where the history itself was decoded.
        self._read: Callable[[str], Any] | None = None
        self.extend(items)

    @classmethod
    def _of(cls, items: Items, read: Callable[[str], Any] | None) -> "History[T]":
        history = object.__new__(cls)
        history._items, history._read = items, read
        return history

    def append(self, item: T) -> None:
        """Adds `item`, or raises `Invalid` if it cannot be recorded."""
        self.extend([item])

    def extend(self, items: Iterable[T]) -> None:
        """Adds all of `items`, or none if one cannot be recorded."""
        from .encode import appended  # An item may itself hold a history, so each module needs the other.

        if isinstance(items, History) and not self:
            self._items, self._read = items._items, items._read
            return
        added = list(items)
        while True:
            before = grown = self._items
            for item in added:
                grown = appended(grown, item)
            # Another thread may have appended meanwhile.
            if self._items is before:
                self._items = grown
                return

    def copy(self) -> "History[T]":
        """Another history with the same items, which costs nothing. The two then grow apart."""
        return self._of(self._items, self._read)

    def _between(self, start: int, stop: int) -> list[T]:
        from .decode import NO_HINTS, decode

        text = self._items.truncated(stop).text(start)
        return typing.cast(list[T], self._read(text) if self._read else decode(text, NO_HINTS))

    def __len__(self) -> int:
        return len(self._items)

    @overload
    def __getitem__(self, index: SupportsIndex) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> list[T]: ...
    def __getitem__(self, index: SupportsIndex | slice) -> T | list[T]:
        if isinstance(index, slice):
            if not (wanted := range(len(self))[index]):
                return []
            first, last = sorted([wanted[0], wanted[-1]])
            return self._between(first, last + 1)[:: wanted.step]
        if not -len(self) <= (at := operator.index(index)) < len(self):
            raise IndexError("History index out of range")
        return self._between(at % len(self), at % len(self) + 1)[0]

    def __iter__(self) -> Iterator[T]:
        done = 0
        while page := self[done : done + _PAGE]:
            yield from page
            done += len(page)

    def __add__(self, items: Iterable[T]) -> "History[T]":
        return self.copy().__iadd__(items)

    def __iadd__(self, items: Iterable[T]) -> "History[T]":
        self.extend(items)
        return self

    def __radd__(self, items: list[T]) -> list[T]:
        return [*items, *self] if isinstance(items, list) else NotImplemented

    def __eq__(self, other: object) -> bool:
        if isinstance(other, History) and self._items == other._items:
            return True
        return len(self) == len(other) and self[:] == other[:] if isinstance(other, History | list) else NotImplemented

    def __repr__(self) -> str:
        return f"History({self[:]!r})"

    def __copy__(self) -> "History[T]":
        return self.copy()

    def __deepcopy__(self, memo: object) -> "History[T]":
        return self.copy()

    def __reduce__(self) -> tuple[type, tuple[list[T]]]:
        return History, (self[:],)

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> Any:
        """To Pydantic it is a list, of which only the new items need validating."""
        from pydantic_core import ValidationError, core_schema

        items, checked = core_schema.list_schema(handler.generate_schema((*typing.get_args(source), Any)[0])), Checked()

        def validate(value: Any, as_list: Callable[[Any], Any]) -> Any:
            if not isinstance(value, History):
                return History(as_list(value))
            start = checked.passed(value._items)
            try:
                if as_list(value[start:]) == value[start:]:
                    checked.add(value._items)
                    return value.copy()
            except ValidationError:
                pass
            # An error then has the item's true position.
            return History(as_list(value[:]))

        written = core_schema.wrap_serializer_function_ser_schema(lambda it, write: write(it[:]), schema=items)
        return core_schema.no_info_wrap_validator_function(validate, items, serialization=written)

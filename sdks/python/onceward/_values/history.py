"""`History`. The core holds its items as text, so nothing that the program does can change one."""

import functools
import operator
import typing
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, SupportsIndex, TypeVar, overload

from .._errors import Invalid
from .._native import Checked, Items

T = TypeVar("T")
# How many items are decoded at a time by somebody who may not read them all.
_PAGE = 64
_IMMUTABLE = frozenset([str, int, float, bool, bytes, type(None)])


def _extended(items: Items, added: Iterable[object]) -> Items:
    from .encode import appended  # An item may itself hold a history, so each module needs the other.

    return functools.reduce(appended, added, items)


class History(Sequence[T]):
    """A sequence that only grows, such as the messages of a conversation. Recording it costs only what was added.

    An item is recorded as it is appended, and can never be changed. If code changes one that it has appended or read,
    the history raises `Invalid` when it is next recorded. `list(history)` gives a plain list. So does a slice, and
    `[first] + history`.
    """

    __slots__ = ("_items", "_lent", "_read")
    __module__ = "onceward"

    def __init__(self, items: Iterable[T] = ()) -> None:
        self._items: Items = Items()
        # Decodes some items, with the classes that were expected where the history itself was decoded.
        self._read: Callable[[str], Any] | None = None
        # The objects that the program has for some items, by the position of the first.
        self._lent: dict[int, list[T]] = {}
        self.extend(items)

    @classmethod
    def _of(cls, items: Items, read: Callable[[str], Any] | None) -> "History[T]":
        history = object.__new__(cls)
        history._items, history._read, history._lent = items, read, {}
        return history

    def append(self, item: T) -> None:
        """Adds `item`, or raises `Invalid` if it cannot be recorded."""
        self.extend([item])

    def extend(self, items: Iterable[T]) -> None:
        """Adds all of `items`, or none if one cannot be recorded."""
        if isinstance(items, History) and not self:
            self._items, self._read = items._unchanged(), items._read
            return
        added = list(items)
        while True:
            before = self._items
            grown = _extended(before, added)
            # Another thread may have appended meanwhile.
            if self._items is before:
                self._items = grown
                return self._lend(len(before), added)

    def copy(self) -> "History[T]":
        """Another history with the same items, which costs nothing. The two then grow apart."""
        return self._of(self._unchanged(), self._read)

    def _lend(self, start: int, items: list[T]) -> None:
        if any(type(item) not in _IMMUTABLE for item in items):
            if earlier := self._lent.get(start):
                self._check(start, earlier)
            self._lent[start] = items

    def _check(self, start: int, items: list[T]) -> None:
        stop = start + len(items)
        if _extended(self._items.truncated(start), items) == self._items.truncated(stop):
            return
        # Today's classes may write an item in another way than it was recorded.
        for at, (item, recorded) in enumerate(zip(items, self._between(start, stop), strict=True), start):
            if _extended(Items(), [item]) != _extended(Items(), [recorded]):
                raise Invalid(
                    f"item {at} of a History was changed after it was appended, and that change would be lost. Append "
                    "an item only once it is complete, change a copy of it, or make a new History"
                )

    def _unchanged(self) -> Items:
        """Its items, if the program has changed none. Only the latest is watched after that."""
        for start, items in list(self._lent.items()):
            self._check(start, items)
            if start != len(self) - 1:
                self._lent.pop(start, None)
        return self._items

    def _copies(self, start: int, stop: int) -> list[T]:
        items = self._between(start, stop)
        self._lend(start, items.copy())
        return items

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
            return self._copies(first, last + 1)[:: wanted.step]
        if not -len(self) <= (at := operator.index(index)) < len(self):
            raise IndexError("History index out of range")
        return self._copies(at % len(self), at % len(self) + 1)[0]

    def __iter__(self) -> Iterator[T]:
        done = 0
        while page := self[done : done + _PAGE]:
            yield from page
            done += len(page)

    def __add__(self, items: "list[T] | History[T]") -> "History[T]":
        return self.copy().__iadd__(items) if isinstance(items, list | History) else NotImplemented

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
            # Validators may change what they are given.
            start = checked.passed(value._items)
            try:
                if as_list(value._between(start, len(value))) == value._between(start, len(value)):
                    checked.add(value._items)
                    return value.copy()
            except ValidationError:
                pass
            # An error then has the item's true position.
            return History(as_list(value._between(0, len(value))))

        written = core_schema.wrap_serializer_function_ser_schema(lambda it, write: write(it[:]), schema=items)
        return core_schema.no_info_wrap_validator_function(validate, items, serialization=written)

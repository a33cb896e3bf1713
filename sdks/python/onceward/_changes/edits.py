"""One change to one place in a context."""

import collections
import contextlib
import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from .._values import History
from .._values.fields import is_model
from .._values.insides import attributes

Path: TypeAlias = tuple[Any, ...]
"""The attributes, keys and indexes that lead from a context to a place in it."""
Undo: TypeAlias = Callable[[], object]

MISSING: Any = object()
SEQUENCES = (list, collections.deque)
# The kinds of edit that change a collection in place, and what that collection must be.
_TARGETS: dict[str, type | tuple[type, ...]] = {
    "append": (*SEQUENCES, History),
    "splice": SEQUENCES,
    "add": set,
    "discard": set,
    "fill": bytearray,
    "move": dict,
}


@dataclass(eq=False)
class Edit:
    """What is done at `path`.

    - `set` puts `value` there, and `delete` removes what is there.
    - `link` puts there the object that is at the path `value`, and `copy` puts there a shallow copy of what is there.
    - `append` adds `value` to a list, which was `at` long.
    - `splice` puts the items of `value` in the place of `count` items from the index `at`.
    - `add` and `discard` are those of a set.
    - `fill` makes `value` the contents of a bytearray.
    - `move` moves the keys in `value` to the end of a dict.
    """

    kind: Literal["set", "delete", "link", "copy", "append", "splice", "add", "discard", "fill", "move"]
    path: Path
    value: Any = None
    at: int = 0
    count: int = 0
    is_secret: bool = False
    undo: Undo = lambda: None

    def make(self, context: object) -> None:
        """Raises `LookupError` if `context` has no such place."""
        if self.kind in _TARGETS:
            self.undo = self._change(find(context, self.path))
            return
        holder, key = find(context, self.path[:-1]), self.path[-1]
        old, new = _get(holder, key), self.value
        if self.kind != "set":
            new = MISSING if self.kind == "delete" else find(context, self.value if self.kind == "link" else self.path)
        put(holder, key, copy.copy(new) if self.kind == "copy" else new)
        self.undo = functools.partial(put, holder, key, old)

    def target(self, context: object) -> object:
        """The object that it changes."""
        return find(context, self.path if self.kind in _TARGETS else self.path[:-1])

    def _change(self, target: Any) -> Undo:
        if not issubclass(type(target), _TARGETS[self.kind]):
            raise LookupError(self.path)
        if self.kind in ("fill", "move"):
            change, before = refill if self.kind == "fill" else move_to_end, list(target)
            change(target, self.value)
            return functools.partial(change, target, before)
        if self.kind == "splice":
            items = list(target)
            refill(target, [*items[: self.at], *self.value, *items[self.at + self.count :]])
            return functools.partial(refill, target, items)
        if self.kind == "append":
            # It is there already if the list has another name too, or if a hook, which a replay runs, appended it.
            if any(_is_equal(target[index], self.value) for index in range(self.at, len(target))):
                return lambda: None
            target.append(self.value)
            return functools.partial(take_out, target, self.value)
        undo = functools.partial(target.add if self.value in target else target.discard, self.value)
        getattr(target, self.kind)(self.value)
        return undo


def spelt(path: Path) -> str:
    return "context" + "".join(f".{it}" if isinstance(it, str) and it.isidentifier() else f"[{it!r}]" for it in path)


def find(context: object, path: Path) -> Any:
    for key in path:
        if (context := _get(context, key)) is MISSING:
            raise LookupError(path)
    return context


def _get(holder: Any, key: Any) -> Any:
    if isinstance(holder, dict):
        return dict.get(holder, key, MISSING)
    if isinstance(holder, (*SEQUENCES, tuple)):
        return holder[key] if isinstance(key, int) and key < len(holder) else MISSING
    return attributes(holder).get(key, MISSING)


def put(holder: Any, key: Any, value: Any) -> None:
    """Runs no validator or setter of an object: those had their say when the tool executed."""
    if is_model(type(holder)):
        holder = _storage(holder, key)
    if isinstance(holder, (dict, *SEQUENCES)):
        if value is not MISSING:
            holder[key] = value
        elif _get(holder, key) is not MISSING:
            del holder[key]
    elif value is not MISSING:
        object.__setattr__(holder, key, value)
    else:
        with contextlib.suppress(AttributeError):
            object.__delattr__(holder, key)


def _storage(model: Any, name: str) -> Any:
    """The dict in which a Pydantic model keeps an attribute."""
    if name in type(model).__private_attributes__:
        return model.__pydantic_private__
    if name.startswith("_"):
        return vars(model)
    model.__pydantic_fields_set__.add(name)
    is_extra = name not in type(model).model_fields and model.__pydantic_extra__ is not None
    return model.__pydantic_extra__ if is_extra else vars(model)


def refill(target: Any, items: list[Any]) -> None:
    target.clear()
    target.extend(items)


def move_to_end(target: Any, keys: list[Any]) -> None:
    for key in keys:
        if key in target:
            target[key] = target.pop(key)


def take_out(target: Any, item: object) -> None:
    """Removes the last occurrence of this very object, or in a history, of its equal."""
    if isinstance(target, History):
        if (at := next((at for at in reversed(range(len(target))) if target[at] == item), None)) is not None:
            target._items = (History._of(target._items.truncated(at), None) + target[at + 1 :])._items
            target._lent.clear()
        return
    for index in reversed(range(len(target))):
        if target[index] is item:
            del target[index]
            return


def _is_equal(a: object, b: object) -> bool:
    return type(a) is type(b) and (a == b) is True

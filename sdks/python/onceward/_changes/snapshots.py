"""The data in a context at one moment, and the edits that lead from one such moment to the next.

Collections, dataclasses, models and objects of the program's own classes are looked into. A library's object, such as
an HTTP client or a lock, is not: only its place is watched. Left out too are caches, and the inner workings of a
client of the program's own, which is an object with methods that holds a library's object.
"""

import collections
import functools
import hashlib
import inspect
import types
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from .._fingerprints import Fingerprint
from .._ignored import CACHE, CLIENT_STATE, SCALARS, behaviour, is_row
from .._readers import package_of
from .._values import History
from .._values.arrays import is_array
from .._values.classes import is_textual
from .._values.fields import is_record, secret_fields
from .._values.insides import attributes, is_library, members
from .._values.secrets import is_secret_name
from .edits import MISSING, SEQUENCES, Edit, Path, move_to_end, put, refill, take_out

_DEEPEST = 100
_REPLACED_WHOLE = (tuple, frozenset, bytearray, History)


@dataclass(eq=False, slots=True)
class _Node:
    """An object that is looked into. Each of its `parts` is another node, or else the value itself."""

    value: Any
    path: Path
    parts: dict[Any, Any] = field(default_factory=dict)


def _value(part: Any) -> Any:
    return part.value if type(part) is _Node else part


def is_scalar(value: object) -> bool:
    return issubclass(type(value), SCALARS) or is_textual(type(value))


def _is_collection(value: object) -> bool:
    return issubclass(type(value), (dict, set, frozenset, tuple, bytearray, History, *SEQUENCES))


class Snapshot:
    """`is_still` is whether no thread can change the context while the snapshot is being taken."""

    def __init__(self, context: object, agent: object, *, is_still: bool) -> None:
        # The program may itself have been installed.
        self._packages = {package_of(agent), package_of(type(context))} - {"builtins"}
        self._nodes: dict[int, _Node] = {}
        # Where each object that is not looked into was first met.
        self._places: dict[int, Path] = {}
        self.arrays: dict[Path, object] = {}
        self.root = self._take(context, (), False)
        self._fingerprint = Fingerprint(it.value for it in self._nodes.values()) if is_still else None

    def is_current(self) -> bool:
        return self._fingerprint is not None and self._fingerprint.still_fits()

    def _is_live(self, value: object) -> bool:
        """Whether `value` is a library's object that is not data."""
        cls = type(value)
        if is_scalar(value) or _is_collection(value) or is_array(cls) or cls is types.SimpleNamespace:
            return False
        if issubclass(cls, type | types.ModuleType | types.FunctionType):
            return True
        is_foreign = is_library(cls.__module__) and package_of(cls) not in self._packages
        if cls.__module__ in ("collections", "argparse"):
            return False
        return is_foreign and not (is_record(cls) and all(map(self._is_data, attributes(value).values())))

    def _is_data(self, value: object) -> bool:
        return is_scalar(value) or _is_collection(value) or is_array(type(value)) or is_record(type(value))

    def _take(self, value: Any, path: Path, is_inner: bool) -> Any:
        """`is_inner` is whether `value` is some object's own business, where a connection may come and go."""
        if is_scalar(value):
            return value
        if id(value) in self._nodes:
            return self._nodes[id(value)]
        if is_array(type(value)):
            self.arrays[path] = value
            self._places.setdefault(id(value), path)
            return value
        if self._is_live(value) or len(path) > _DEEPEST or (not _is_collection(value) and is_row(attributes(value))):
            self._places.setdefault(id(value), path)
            return MISSING if is_inner else value
        node = self._nodes[id(value)] = _Node(value, path)
        for key, part, inner in self._parts(value, is_root=not path):
            if (taken := self._take(part, (*path, key), is_inner or inner)) is not MISSING:
                node.parts[key] = taken
        return node

    def _parts(self, value: Any, is_root: bool) -> Iterator[tuple[Any, Any, bool]]:
        if isinstance(value, dict):
            base: Any = collections.OrderedDict if isinstance(value, collections.OrderedDict) else dict
            yield from ((key, it, False) for key, it in list(base.items(value)))
        elif isinstance(value, set | frozenset):
            yield from ((it, None, False) for it in members(value))
        elif isinstance(value, History):
            yield from [(0, len(value), False), (1, value._items.id, False)]
        elif _is_collection(value):
            items = [bytes(value)] if isinstance(value, bytearray) else members(value)
            yield from ((index, it, False) for index, it in enumerate(items))
        else:
            yield from self._attributes(value, is_root)

    def _attributes(self, value: object, is_root: bool) -> Iterator[tuple[str, Any, bool]]:
        cls: type = type(value)
        held, has_methods = attributes(value), behaviour(cls)[0] and not is_root
        is_client = has_methods and any(map(self._is_live, held.values()))
        for name, it in held.items():
            is_private = name.startswith("_")
            if type(inspect.getattr_static(cls, name, None)) is functools.cached_property:
                continue
            if (is_private or has_methods) and (CACHE.search(name) or CLIENT_STATE.search(name)):
                continue
            if (has_methods and is_secret_name(name)) or (is_client and is_private):
                continue
            yield name, it, is_private or has_methods

    def edits_since(self, before: "Snapshot") -> list[Edit]:
        """They have been made already, and each can be undone."""
        if type(self.root) is not _Node or type(before.root) is not _Node:
            return []
        return list(_Comparison(before, self).inside(before.root, self.root, (), False))

    def place_of(self, value: object) -> Path | None:
        return node.path if (node := self._nodes.get(id(value))) else self._places.get(id(value))

    def holds(self, value: object, path: Path) -> bool:
        return self.value_at(path) is value

    def value_at(self, path: Path) -> Any:
        return _value(self._part(path))

    def digest(self, path: Path) -> str:
        """Of the data at `path`. It is the same in another process."""
        return hashlib.sha256(_text(self._part(path), set()).encode()).hexdigest()

    def _part(self, path: Path) -> Any:
        part = self.root
        for key in path:
            part = part.parts.get(key, MISSING) if type(part) is _Node else MISSING
        return part


def _text(part: Any, seen: set[_Node]) -> str:
    if type(part) is not _Node or part in seen:
        return repr(part) if is_scalar(part) else type(part).__name__
    seen.add(part)
    return f"({','.join(sorted(f'{key!r}:{_text(it, seen)}' for key, it in part.parts.items()))})"


def _is_same(old: Any, new: Any) -> bool:
    old, new = _value(old), _value(new)
    return old is new or (type(old) is type(new) and is_scalar(old) and old == new)


def _reordering(old: _Node, new: _Node, path: Path, is_secret: bool) -> Iterator[Edit]:
    """The edit that a dict still needs once its keys have been set and deleted, as after `move_to_end`."""
    keys, unmoved = list(new.parts), [it for it in old.parts | new.parts if it in new.parts]
    if keys != unmoved:
        rest = iter(unmoved)
        first_moved = next(at for at, key in enumerate(keys) if key not in rest)
        undo = functools.partial(move_to_end, new.value, unmoved)
        yield Edit("move", path, keys[first_moved:], is_secret=is_secret, undo=undo)


class _Comparison:
    def __init__(self, before: Snapshot, now: Snapshot) -> None:
        self._before, self._now = before, now
        self._seen: set[tuple[int, int]] = set()

    def inside(self, old: _Node, new: _Node, path: Path, is_secret: bool) -> Iterator[Edit]:
        if (id(old), id(new)) in self._seen:
            return
        self._seen.add((id(old), id(new)))
        holder = new.value
        if isinstance(holder, set):
            for it in old.parts.keys() - new.parts.keys():
                yield Edit("discard", path, it, is_secret=is_secret, undo=functools.partial(holder.add, it))
            for it in new.parts.keys() - old.parts.keys():
                yield Edit("add", path, it, is_secret=is_secret, undo=functools.partial(holder.discard, it))
        elif isinstance(holder, bytearray):
            if old.parts != new.parts:
                undo = functools.partial(refill, holder, old.parts[0])
                yield Edit("fill", path, new.parts[0], is_secret=is_secret, undo=undo)
        elif isinstance(holder, History):
            for at, item in enumerate(holder[old.parts[0] : new.parts[0]], old.parts[0]):
                undo = functools.partial(take_out, holder, item)
                yield Edit("append", path, item, at, is_secret=is_secret, undo=undo)
        elif isinstance(holder, SEQUENCES):
            yield from self._in_list(list(old.parts.values()), new, path, is_secret)
        else:
            marked = secret_fields(type(holder))
            for key in old.parts | new.parts:
                hides = is_secret or key in marked or is_secret_name(key)
                yield from self._at(
                    holder, (*path, key), old.parts.get(key, MISSING), new.parts.get(key, MISSING), hides
                )
            if isinstance(holder, dict):
                yield from _reordering(old, new, path, is_secret)

    def _at(self, holder: Any, path: Path, old: Any, new: Any, is_secret: bool) -> Iterator[Edit]:
        value, undo = _value(new), functools.partial(put, holder, path[-1], _value(old))
        are_nodes = type(old) is _Node and type(new) is _Node
        if _is_same(old, new):
            yield from self.inside(old, new, path, is_secret) if are_nodes else ()
        elif new is MISSING:
            # An attribute that now holds a connection is left out of the snapshot, but has not been deleted.
            if isinstance(holder, dict) or path[-1] not in attributes(holder):
                yield Edit("delete", path, undo=undo)
        elif (source := self._before.place_of(value)) is not None and self._now.holds(value, source):
            yield Edit("link", path, source, undo=undo)
        elif are_nodes and type(old.value) is type(value) and not isinstance(value, _REPLACED_WHOLE):
            # As with `dataclasses.replace`. The fields that it has kept stay off the record.
            if edits := list(self.inside(old, new, path, is_secret)):
                yield from (Edit("copy", path, undo=undo), *edits)
        elif type(value) in (list, dict, set) and value:
            # Made empty and then filled, so that a parallel tool's additions do not depend on these.
            yield Edit("set", path, type(value)(), undo=undo)
            yield from self.inside(_Node(None, path), new, path, is_secret)
        else:
            yield Edit("set", path, value, is_secret=is_secret, undo=undo)

    def _in_list(self, old: list[Any], node: _Node, path: Path, is_secret: bool) -> Iterator[Edit]:
        target, new = node.value, list(node.parts.values())
        shortest = min(len(old), len(new))
        head = next((at for at in range(shortest) if not _is_same(old[at], new[at])), shortest)
        tail = next((at for at in range(shortest - head) if not _is_same(old[~at], new[~at])), shortest - head)
        for at in range(head):
            yield from self._at(target, (*path, at), old[at], new[at], is_secret)
        if head == len(old):
            for at, item in enumerate(map(_value, new[head:]), head):
                undo = functools.partial(take_out, target, item)
                yield Edit("append", path, item, at, is_secret=is_secret, undo=undo)
            return
        items = list(map(_value, new[head : len(new) - tail]))
        restore = functools.partial(refill, target, list(map(_value, old)))
        yield Edit("splice", path, items, head, len(old) - head - tail, is_secret, restore)
        for at in range(tail):
            yield from self._at(target, (*path, len(new) - 1 - at), old[~at], new[~at], is_secret)

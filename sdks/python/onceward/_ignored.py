"""Noticing that a call has changed data that it was given under `ignore=`.

A replay does not execute the call, so it would not make the change. Nor can the change be recorded and made again,
because ignored arguments must stay off the record. So it is refused.

A client changes all the time, and that does no harm: nothing in the run depends on its pool, its cache or its counters.
So these are watched, and nothing else is:

- lists, dicts and sets, unless the argument is named as a cache;
- the public fields of a data object, which is one with no methods, or a dataclass or a model that holds only data;
- of any other object of the program's own, the attributes that the agent reads, and the public ones that steps read.
"""

import collections
import datetime as dt
import decimal
import enum
import functools
import inspect
import pathlib
import re
import types
import uuid
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

from ._context import Drive
from ._fingerprints import Fingerprint
from ._readers import Readers, has_calls, package_of, plain_function, readers
from ._values import History
from ._values.fields import is_record, secret_fields
from ._values.insides import COLLECTIONS, attributes, is_library, members
from ._values.secrets import is_secret_name

_PLAIN = frozenset[type]([str, int, float, bool, bytes, type(None)])
_TIMES = (dt.date, dt.time, dt.timedelta)
SCALARS: tuple[type, ...] = (*_PLAIN, *_TIMES, complex, decimal.Decimal, uuid.UUID, enum.Enum, pathlib.PurePath)
_HOLDERS = (types.SimpleNamespace, collections.UserDict, collections.UserList, collections.ChainMap)
CACHE = re.compile("cache|memo(?:iz|$)", re.IGNORECASE)
CLIENT_STATE = re.compile("pool|expir", re.IGNORECASE)
_DEEPEST = 100
# To copy a value takes about as long as to check this many parts of a fingerprint.
_COST_OF_A_COPY = 30

# Stands for something that is not data, such as a connection or a lock.
_LIVE = object()

# Says which of an object's attributes are watched. There is none for an object that is not looked into.
_Rule: TypeAlias = Callable[[str], bool] | None


class _Table(NamedTuple):
    copy: object
    fingerprint: Fingerprint
    watched: dict[int, tuple[object, _Rule]]


class IgnoredData:
    """The data in the ignored arguments of the call `name`, as it was before the call executed."""

    # A collection with this many members is copied again only if it has changed.
    _smallest_table = 64
    # Whether an attribute that is named as a cache may change even though the agent reads it.
    _allows_caches = False

    def __init__(self, name: str, ignored: Mapping[str, object], function: Callable[..., Any], drive: Drive) -> None:
        self._name, self._drive, self._dependencies = name, drive, drive.given.ignored.values()
        self._ignored = {name: it for name, it in ignored.items() if not CACHE.search(name)}
        self._code = plain_function(drive.agent), plain_function(function)
        self._packages = set(map(package_of, self._code))
        receivers = [*self._dependencies, getattr(drive.agent, "__self__", None), *ignored.values()]
        self._classes = tuple(dict.fromkeys(filter(self._is_own, map(type, receivers))))
        # What is watched in each object is decided once, as the call may change what the decision rests on.
        self._watched: dict[int, tuple[object, _Rule]] = {}
        self._rules: dict[object, _Rule] = {}
        self._is_in_a_table = self._has_executed = False
        self._tables: dict[object, _Table] = drive.tables.get(name, {})
        self._before = self._copy_all()
        drive.tables[name] = self._tables

    def objection(self) -> str | None:
        """Why the call, which has executed, cannot be replayed."""
        return (changed := next(self.changes(), None)) and (
            f"{changed}, which is under ignore=, changed while {self._name} ran, and would not change on a replay; "
            "return the new value and have the agent store it. If another task or thread changed it, pass a copy. If "
            'the run can do without the change, put "cache" in its name and do not read it in the agent'
        )

    def changes(self) -> Iterator[str]:
        """The arguments, or an attribute of each, that are no longer as they were."""
        self._has_executed = True
        for name, now in self._copy_all().items():
            before = self._before[name]
            if isinstance(self._ignored[name], dict) or type(before) is not dict or type(now) is not dict:
                if [before] != [now]:
                    yield name
            elif changes := [it for it in before | now if [before.get(it)] != [now.get(it)]]:
                yield f"{name}.{changes[0]}"

    def _copy_all(self) -> dict[str, object]:
        self.cost = 0
        """The work that the latest copy took, in parts of a fingerprint."""
        seen: dict[int, object] = {}
        self._earlier_tables, self._tables = self._tables, {}
        copies = {name: self._copy(value, seen, 0) for name, value in self._ignored.items()}
        return {name: {} if it is _LIVE else it for name, it in copies.items()}

    def _copy(self, value: Any, seen: dict[int, object], depth: int) -> object:
        """The data in `value`, in a form that can be compared. What has been met already is not copied again."""
        self.cost += _COST_OF_A_COPY
        cls = type(value)
        if issubclass(cls, SCALARS):
            return value
        if cls is History:
            seen[id(value)] = value
            return value._items
        if cls is bytearray:
            seen[id(value)] = value
            return bytes(value)
        if (id(value) in seen and not issubclass(cls, tuple | frozenset)) or depth > _DEEPEST:
            return _LIVE
        seen[id(value)] = value
        if issubclass(cls, (dict, *COLLECTIONS)):
            is_table = cls.__module__ in ("builtins", "collections") and len(value) >= self._smallest_table
            if is_table and not self._is_in_a_table:
                return self._copy_table(value)
            return self._copy_collection(value, seen, depth)
        if not (self._is_own(cls) or is_record(cls) or issubclass(cls, _HOLDERS)):
            # What goes on in it must not spoil a table's fingerprint.
            del seen[id(value)]
            return _LIVE
        held = attributes(value)
        if id(value) not in self._watched:
            self._watched[id(value)] = value, self._rule(value, held)
        if (is_watched := self._watched[id(value)][1]) is None:
            return _LIVE
        # An attribute that is None is left out, so that to put a connection in its place is no change.
        held = {name: it for name, it in held.items() if it is not None and is_watched(name)}
        return self._copy_items(held, seen, depth) or _LIVE

    def _copy_collection(self, value: Any, seen: dict[int, object], depth: int) -> object:
        if issubclass(type(value), dict):
            return self._copy_items(dict(dict.items(value)), seen, depth)
        items = members(value)
        if issubclass(type(value), set | frozenset):
            return {it for it in items if issubclass(type(it), (*SCALARS, tuple))}
        if _PLAIN.issuperset(map(type, items)):
            return items
        return list(self._copy_items(dict(enumerate(items)), seen, depth).values())

    def _copy_table(self, value: object) -> object:
        key = id(value), *map(id, self._code), self._classes
        table = self._earlier_tables.get(key)
        if table is None or not table.fingerprint.still_fits():
            if table is not None and self._has_executed:
                self._watched |= table.watched
            seen, self._is_in_a_table = {id(value): value}, True
            copy = self._copy_collection(value, seen, 0)
            self._is_in_a_table = False
            table = _Table(
                copy, Fingerprint(seen.values()), {it: self._watched[it] for it in self._watched.keys() & seen}
            )
        self._tables[key] = table
        self.cost += len(table.fingerprint)
        return table.copy

    def _copy_items(self, items: dict[Any, Any], seen: dict[int, object], depth: int) -> dict[Any, object]:
        if _PLAIN.issuperset(map(type, items.values())):
            return items
        copies = ((key, self._copy(it, seen, depth + 1)) for key, it in items.items())
        return {key: it for key, it in copies if it is not _LIVE}

    def _is_own(self, cls: type) -> bool:
        """The program may itself have been installed, so the package of its agent and its step counts as its own."""
        is_code = issubclass(cls, type | types.ModuleType | types.FunctionType)
        return not is_code and (not is_library(cls.__module__) or package_of(cls) in self._packages - {"builtins"})

    def _rule(self, value: object, held: dict[str, Any]) -> _Rule:
        """Objects of one class that hold the same sorts of thing share a rule, which is slow to work out."""
        sort = type(value), *held, *map(type, held.values()), id(value) in map(id, self._dependencies)
        if sort not in self._rules:
            self._rules[sort] = self._new_rule(value, held)
        return self._rules[sort]

    def _new_rule(self, value: object, held: dict[str, Any]) -> _Rule:
        cls: type = type(value)
        secret = secret_fields(cls)
        if is_row(held):
            return None
        by_agent, by_calls, by_call = self._readers(self._classes if cls in self._classes else (*self._classes, cls))
        is_data = self._is_data(value)

        @functools.cache
        def is_watched(name: str) -> bool:
            if type(inspect.getattr_static(cls, name, None)) is functools.cached_property:
                return False
            # Another of the agent's tasks may change this meanwhile, and will do so on a replay too.
            if name in by_agent.changed and name not in by_call.read and name not in by_call.changed:
                return False
            if name in by_agent.read and not (self._allows_caches and CACHE.search(name)):
                return True
            if name.startswith("_") or name in secret or CACHE.search(name):
                return False
            is_made_lazily = held.get(name) is None and name in by_calls.filled
            is_clients = is_made_lazily or CLIENT_STATE.search(name) is not None or is_secret_name(name)
            return is_data or (name in by_calls.read and not is_clients)

        return is_watched

    def _readers(self, classes: tuple[type, ...]) -> Readers:
        return readers(*self._code, classes)

    def _is_data(self, value: object) -> bool:
        cls: type = type(value)
        has_methods, has_steps = behaviour(cls)
        if not has_methods or issubclass(cls, _HOLDERS):
            return True
        # What the agent was itself given under `ignore=`, and has methods, is a client or a stand-in for one.
        if not is_record(cls) or has_steps or any(value is it for it in self._dependencies):
            return False
        data = (*SCALARS, dict, History, *COLLECTIONS)
        return all(issubclass(type(it), data) or is_record(type(it)) for it in attributes(value).values())


def is_row(held: Mapping[str, object]) -> bool:
    """A row of SQLAlchemy's or Django's loads and drops its attributes as it likes. The database has its state."""
    return "_sa_instance_state" in held or package_of(type(held.get("_state"))) == "django"


@functools.lru_cache(maxsize=256)
def behaviour(cls: type) -> tuple[bool, bool]:
    """Whether `cls` has methods, besides those that every model has; and whether any is a step or an effect."""
    bases = [base for base in cls.__mro__ if package_of(base) not in ("builtins", "pydantic", "typing")]
    methods = (
        name
        for base in bases
        for name, it in vars(base).items()
        if isinstance(it, types.FunctionType | staticmethod | classmethod)
    )
    has_steps = has_calls(cls)
    return has_steps or any(not name.startswith("__") or name == "__call__" for name in methods), has_steps

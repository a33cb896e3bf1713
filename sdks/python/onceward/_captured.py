"""Noticing that recorded code has changed one of the agent's variables.

Suppose an agent makes `results = []`, and the function that it gives to `map` appends to that. A replay makes the list
afresh and skips the finished items, so it stays empty. The same goes for a turn, a branch, and a step, an effect or a
tool that is defined inside the agent. So such a change is refused.

Only the run's own variables are watched. A global, or a variable of a function round the agent, is the process's.
"""

import bisect
import collections
import contextlib
import dis
import functools
import inspect
import sys
import threading
import traceback
import types
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ._context import Drive
from ._defaults import IMMUTABLE
from ._errors import Invalid, Stopped
from ._ignored import CACHE, SCALARS, IgnoredData
from ._outside import Outside, from_outside
from ._readers import CHANGING_METHODS, codes_in, is_call, package_of
from ._values import History
from ._values.fields import is_record
from ._values.insides import COLLECTIONS, is_library

_CONTAINERS = (*COLLECTIONS, dict, History, bytearray)
_STORES = frozenset(["STORE_SUBSCR", "STORE_SLICE", "STORE_ATTR", "DELETE_SUBSCR", "DELETE_ATTR"])
_FUNCTIONS = (types.FunctionType, types.MethodType, types.BuiltinMethodType, functools.partial)
_NOT_DATA = (type, types.ModuleType)


@dataclass(eq=False)
class _Variable:
    """One that a function has from outside, as it was before the function ran."""

    name: str
    value: Any
    # The code that has it under that name, and the cell if it is a closure's.
    code: types.CodeType | None = None
    cell: types.CellType | None = None
    size: int | None = None

    @property
    def is_assigned(self) -> bool:
        return self.cell is not None and self.code is not None and self.name in _writes(self.code)[0]

    @property
    def is_written(self) -> bool:
        """Whether that code can be seen to change it. It may also pass it to a function that does."""
        return self.code is None or any(self.name in names for names in _writes(self.code))

    def has_plainly_changed(self) -> bool:
        """What can be told in constant time."""
        if _is_iterator(self.value) or _size(self.value) != self.size:
            return True
        now = _contents(self.cell) if self.cell and self.is_assigned else self.value
        if self.value is None:
            # Anything else is a client that has been made at its first use.
            return now is not None and (issubclass(type(now), (*SCALARS, *_CONTAINERS)) or is_record(type(now)))
        return now is not self.value and not (type(now) is type(self.value) in SCALARS and now == self.value)


class Captured:
    """The run's variables that `functions` have from outside. `what` names them in a refusal, as in "a turn of chat".

    `recorded` is a framework's context, whose changes are recorded.
    """

    def __init__(self, drive: Drive, what: str, remedy: str, *functions: Any, recorded: object = None) -> None:
        self._drive, self._what, self._remedy, self._recorded = drive, what, remedy, recorded
        self._lock, self._checks = threading.Lock(), 0
        self._data: IgnoredData | None = None
        self._node: dict[str, object] | None = None
        self._variables = self._changeable(functions)
        for variable in self._variables:
            variable.size = _size(variable.value)
        if any(type(it.value) not in IMMUTABLE for it in self._variables):
            drive.captures[what] += 1
            if self._is_due(drive.captures[what]):
                values = {str(at): it.value for at, it in enumerate(self._variables)}
                self._data = IgnoredData(what, values, functions[0], drive)

    def _changeable(self, functions: tuple[object, ...]) -> list[_Variable]:
        agent = self._drive.agent
        found = [
            it
            for it in _variables(functions, package_of(agent))
            if (type(it.value) not in IMMUTABLE or it.is_assigned) and not CACHE.search(it.name)
        ]
        if not found:
            return found
        # A search of all that the agent can reach is slow, and is left until something has changed.
        if agent is not None:
            shared = {id(it.cell) for it in _variables((agent,), package_of(agent)) if it.cell}
            found = [it for it in found if id(it.cell) not in shared]
        else:
            self._node = node = _from_outside_the_node()
            found = [it for it in found if node is not None and it.name not in node]
        return found if _is_alone(self._drive) else [it for it in found if it.is_written]

    def _is_due(self, count: int) -> bool:
        """To compare a large table for each of a map's items would take quadratic time. So one is compared after the
        first, the second, the fourth and so on."""
        return not self._drive.tables.get(self._what) or count & (count - 1) == 0

    def objection(self, *, is_last: bool = True) -> str | None:
        """Why the code, which has run, cannot be skipped by a replay."""
        if not self._variables:
            return None
        with self._lock:
            self._checks += 1
            changed = [it for it in self._variables if it.has_plainly_changed()]
            if self._data and (is_last or self._is_due(self._checks)):
                changed += [self._variables[int(path.partition(".")[0])] for path in self._data.changes()]
            lost = next((it for it in changed if self._would_be_lost(it)), None)
        if lost is None:
            return None
        return (
            f"{self._what} changed {lost.name}, which it has from outside. A replay skips what has finished, and so "
            f'would lack the change; {self._remedy}. If the run can do without the change, put "cache" in its name'
        )

    def check(self, *, is_last: bool = False) -> None:
        """Stops the run if there is an objection."""
        if why := self.objection(is_last=is_last):
            self._drive.abort(Invalid(why))
            raise Stopped

    def _would_be_lost(self, variable: _Variable) -> bool:
        drive = self._drive
        if self._recorded is not None and Outside(None, {"context": self._recorded}).variable_of(variable.value):
            return False
        if any(variable.value is it for it in drive.given.ignored.values()):
            # Other runs may share it.
            return variable.is_written
        outside = drive.outside if self._node is None else Outside(None, self._node)
        return all(outside.variable_of(it) is None for it in (variable.cell, variable.value))


def _from_outside_the_node() -> dict[str, object] | None:
    """A graph has no agent. Its node takes that place, and is the last of the program's functions on the stack."""
    node = None
    for frame, _ in traceback.walk_stack(sys._getframe()):
        module = str(frame.f_globals.get("__name__"))
        if module.startswith("langgraph."):
            return node and from_outside(node)
        if not module.startswith("onceward.") and not is_library(module):
            node = frame
    return None


def _is_alone(drive: Drive) -> bool:
    """Whether none of the agent's own code runs beside this, so that any change is to be blamed on recorded code."""
    group = drive.group
    others = (task for task, member in list(group.tasks.items()) if member.unit is None)
    return not (group.guests or group.bound or group.timers) and all(it is group.runner for it in others)


def _variables(functions: tuple[object, ...], package: str) -> Iterator[_Variable]:
    """The data that `functions` have from outside, with that of the functions that they have in the same way."""
    pending, seen = [_Variable("self", it) for it in functions], set()
    for variable in pending:
        value, cls = variable.value, type(variable.value)
        if cls is types.CoroutineType or cls in _FUNCTIONS:
            if id(value) not in seen and not is_call(value):
                seen.add(id(value))
                pending += _parts(variable, package)
        elif not issubclass(cls, _NOT_DATA):
            yield variable


def _parts(variable: _Variable, package: str) -> list[_Variable]:
    function = variable.value
    if isinstance(function, types.BuiltinMethodType):
        is_changing = function.__name__ in CHANGING_METHODS
        return [_Variable(f"the {type(function.__self__).__name__}", function.__self__)] if is_changing else []
    if isinstance(function, types.CoroutineType):
        frame = function.cr_frame
        return [_Variable(name, it, frame.f_code) for name, it in dict(frame.f_locals).items()] if frame else []
    if isinstance(function, types.MethodType):
        return _given(function.__func__, (function.__self__,), {})
    if isinstance(function, functools.partial):
        return _given(function.func, function.args, function.keywords)
    code = function.__code__
    cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
    parts = [_Variable(name, _contents(cell), code, cell) for name, cell in cells]
    module = function.__globals__.get("__name__")
    if module.partition(".")[0] == "onceward" or (is_library(module) and module.partition(".")[0] != package):
        # It may be a decorator's wrapper. What else it holds is the library's business.
        return [it for it in parts if type(it.value) in _FUNCTIONS]
    defaults = zip(reversed(code.co_varnames[: code.co_argcount]), reversed(function.__defaults__ or ()), strict=False)
    return parts + [_Variable(name, it, code) for name, it in (*defaults, *(function.__kwdefaults__ or {}).items())]


def _given(function: Any, args: tuple[object, ...], keywords: dict[str, object]) -> list[_Variable]:
    """A function, and the arguments that a method or a partial has fixed for it."""
    if isinstance(function, types.MethodType):
        function, args = function.__func__, (function.__self__, *args)
    parts = [_Variable("self", function)]
    if isinstance(inner := inspect.unwrap(function), types.FunctionType):
        code = inner.__code__
        named = (*zip(code.co_varnames[: code.co_argcount], args, strict=False), *keywords.items())
        parts += [_Variable(name, it, code) for name, it in named]
    return parts


@functools.lru_cache(maxsize=1024)
def _writes(function: types.CodeType) -> tuple[set[str], set[str]]:
    """The captured variables that `function` assigns to, and those on a line such as `seen.add(x)` or `rows[i] = x`."""
    assigned, writing = set(), set()
    named = collections.defaultdict[int | None, set[str]](set)
    for code in codes_in(function):
        lines = list(code.co_lines())
        for op in dis.get_instructions(code):
            line = lines[bisect.bisect(lines, op.offset, key=lambda it: it[0]) - 1][2]
            if op.opname in ("STORE_DEREF", "DELETE_DEREF"):
                assigned.add(op.argval)
            elif op.opname == "LOAD_DEREF" or "LOAD_FAST" in op.opname:
                named[line].update(op.argval if isinstance(op.argval, tuple) else [op.argval])
            elif op.opname in _STORES or (op.opname in ("LOAD_ATTR", "LOAD_METHOD") and op.argval in CHANGING_METHODS):
                writing.add(line)
    return assigned, {name for line in writing for name in named[line]}


def _contents(cell: types.CellType) -> object:
    with contextlib.suppress(ValueError):
        return cell.cell_contents
    return None


def _size(value: Any) -> int | None:
    base: Any = next((it for it in _CONTAINERS if issubclass(type(value), it)), None)
    return None if base is None else int(base.__len__(value))


def _is_iterator(value: object) -> bool:
    """Its position cannot be read, but code that has one is sure to advance it."""
    cls = type(value)
    return cls.__module__ in ("builtins", "itertools") and (hasattr(cls, "__next__") or hasattr(cls, "__anext__"))

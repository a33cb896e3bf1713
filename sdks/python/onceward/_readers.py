"""Which attributes a run's code reads, as far as its bytecode shows.

A step that adds to `self.total` and a client that adds to `self.calls` look alike. The difference is whether anything
in the run goes on to read the number, so that is what this module finds out. It goes by names alone.
"""

import contextlib
import dis
import functools
import inspect
import sys
import types
import weakref
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ._values.insides import is_library

LOADS = ("LOAD_ATTR", "LOAD_METHOD")
# To call one of these on an attribute changes it, and learns nothing from it.
_WRITING_METHODS = frozenset(["add", "append", "appendleft", "clear", "extend", "update"])
CHANGING_METHODS = _WRITING_METHODS | {"discard", "insert", "pop", "popleft", "remove", "setdefault", "sort"}
_MOST_WRAPPERS = 20

# The code of the steps, effects and tools that agents define as they run. What it reads is not read by the agent.
_inner_calls = weakref.WeakSet[types.CodeType]()


@dataclass
class Uses:
    """The names of attributes, by what some code does with them."""

    read: set[str] = field(default_factory=set)
    changed: set[str] = field(default_factory=set)
    # Looked at and then set in one function, as is done to make something at its first use.
    filled: set[str] = field(default_factory=set)
    # The code of the functions that it defines.
    defined: set[types.CodeType] = field(default_factory=set)


class Readers(NamedTuple):
    agent: Uses
    # The call at hand and the agent's other steps and effects, without the methods of their clients.
    calls: Uses
    # The call at hand, with those methods.
    call: Uses


def find_readers(agent: object, call: object, classes: tuple[type, ...], helpers: tuple[object, ...] = ()) -> Readers:
    """Methods are looked for in `classes`. One that has no steps is a client, whose reading is its own business.

    `helpers` are more of the agent's functions, which it calls without naming them.
    """
    functions = [it for it in (agent, call) if isinstance(it, types.FunctionType)]
    packages = {package_of(function) for function in functions}
    by_agent, calls = _follow([agent, *helpers], classes, packages)
    by_calls, _ = _follow([call, *calls], list(filter(has_calls, classes)), packages)
    return Readers(by_agent, by_calls, _follow([call, *helpers], classes, packages)[0])


readers = functools.lru_cache(maxsize=256)(find_readers)


def note_inner_call(function: object) -> None:
    if inner := unwrapped(function):
        _inner_calls.add(inner.__code__)


def is_defined_by(agent: object, function: object, find: Callable[..., Readers]) -> bool:
    """Whether `function` is written inside `agent`, or inside one of the program's functions that it names.

    `find` is a cached `find_readers`.
    """
    if agent is None or (inner := unwrapped(function)) is None or not inner.__code__.co_flags & inspect.CO_NESTED:
        return False
    receiver = getattr(agent, "__self__", None)
    classes: tuple[type, ...] = () if receiver is None else (type(receiver),)
    return inner.__code__ in find(plain_function(agent), None, classes).agent.defined


def unwrapped(thing: Any) -> types.FunctionType | None:
    """The function inside a method, a partial or a decorator's wrapper, if there is one."""
    for _ in range(_MOST_WRAPPERS):
        thing = plain_function(thing)
        if (inner := inspect.getattr_static(thing, "__wrapped__", None)) is None:
            break
        thing = inner
    return thing if type(thing) is types.FunctionType else None


def package_of(thing: object) -> str:
    return str(getattr(thing, "__module__", "")).partition(".")[0]


def has_calls(cls: type) -> bool:
    """Whether any method of `cls` is a step or an effect."""
    return any(is_call(it) for base in cls.__mro__ for it in vars(base).values())


def plain_function(thing: Any) -> Any:
    """The function inside a method, a property or a partial."""
    while True:
        if issubclass(type(thing), types.MethodType | staticmethod | classmethod):
            thing = thing.__func__
        elif issubclass(type(thing), functools.partial | functools.cached_property):
            thing = thing.func
        elif issubclass(type(thing), property):
            thing = thing.fget
        else:
            return thing


def is_call(thing: object) -> bool:
    return inspect.getattr_static(plain_function(thing), "_definition", None) is not None


def _follow(starts: Iterable[Any], classes: Iterable[type], packages: set[str]) -> tuple[Uses, list[Any]]:
    """What `starts` read, with the program's functions that they name; and the steps and effects that they name."""
    uses, calls, seen = Uses(), [], set()
    pending = list(starts)
    while pending:
        function = plain_function(pending.pop())
        if id(function) in seen:
            continue
        seen.add(id(function))
        if is_call(function):
            calls.append(function._definition.function)
            continue
        if (wrapped := inspect.getattr_static(function, "__wrapped__", None)) is not None:
            pending.append(wrapped)
        if type(function) is not types.FunctionType or package_of(function) == "onceward":
            continue
        if package_of(function) in packages or not is_library(str(function.__module__)):
            codes = list(codes_in(function.__code__, _inner_calls))
            for found in map(_uses, codes):
                uses.read |= found.read
                uses.changed |= found.changed
                uses.filled |= found.filled
            uses.defined.update(it for it in codes_in(function.__code__) if it is not function.__code__)
            pending += _reached(function, {name for code in codes for name in code.co_names}, classes)
    return uses, calls


def codes_in(code: types.CodeType, left_out: Container[types.CodeType] = ()) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType) and constant not in left_out:
            yield from codes_in(constant, left_out)


def _names(function: types.FunctionType) -> set[str]:
    return {name for code in codes_in(function.__code__) for name in code.co_names}


def _named_by(function: types.FunctionType, names: set[str]) -> list[Any]:
    """The global variables of `function` that have these names, and the variables that it has captured."""
    scope = function.__globals__
    named = [scope[name] for name in names if name in scope]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):
            named.append(cell.cell_contents)
    return named


class Variables:
    """The variables that a function names, with those that are named by the program's functions that it may call."""

    def __init__(self, function: object) -> None:
        self._cells: list[types.CellType] = []
        self._named: dict[tuple[int, str], tuple[Mapping[str, Any], str]] = {}
        seen, package, pending = set(), package_of(plain_function(function)), [function]
        while pending:
            function = plain_function(pending.pop())
            if type(function) is types.FunctionType and function not in seen:
                seen.add(function)
                pending.append(vars(function).get("__wrapped__"))
                if package_of(function) == package or not is_library(str(function.__module__)):
                    pending += self._add(function, package)

    def _add(self, function: types.FunctionType, package: str) -> list[Any]:
        """Adds what `function` names, as in `conn`, `db.conn` and `Db.conn`, and gives the values."""
        found = _named_by(function, names := _names(function))
        self._cells += function.__closure__ or ()
        scopes: dict[int, Mapping[str, Any]] = {id(function.__globals__): function.__globals__}
        # It may import a module for itself, or be a method.
        owner = function.__globals__.get(function.__qualname__.partition(".")[0])
        holders: list[Any] = [*found, *map(sys.modules.get, names), owner]
        while holders:
            holder = holders.pop()
            parts: list[tuple[Any, object]]
            if issubclass(type(holder), types.ModuleType):
                parts = [(holder, vars(holder).get("__name__"))]
            else:
                cls: type = holder if issubclass(type(holder), type) else type(holder)
                parts = [(base, base.__module__) for base in cls.__mro__]
            for part, module in parts:
                if id(part) not in scopes and (str(module).partition(".")[0] == package or not is_library(str(module))):
                    scopes[id(part)] = vars(part)
                    found += (values := [vars(part)[name] for name in names if name in vars(part)])
                    holders += values
        for key, scope in scopes.items():
            self._named |= {(key, name): (scope, name) for name in names if name in scope}
        return found

    def values(self) -> list[Any]:
        """What they hold now."""
        values = [scope.get(name) for scope, name in self._named.values()]
        for cell in self._cells:
            with contextlib.suppress(ValueError):
                values.append(cell.cell_contents)
        return values


def _reached(function: types.FunctionType, names: set[str], classes: Iterable[type]) -> list[Any]:
    named = _named_by(function, names)
    holders = [*classes, *(it for it in named if issubclass(type(it), type | types.ModuleType))]
    return named + [inspect.getattr_static(holder, name, None) for holder in holders for name in names]


@functools.lru_cache(maxsize=4096)
def _uses(code: types.CodeType) -> Uses:
    ops = [(it.opname, it.argval) for it in dis.get_instructions(code) if it.opname != "EXTENDED_ARG"]
    uses = Uses()
    for at, (op, name) in enumerate(ops):
        if op in LOADS:
            method = ops[at + 1][1] if ops[at + 1][0] in LOADS else None
            # `thing.count += 1` copies `thing` and then loads `count`, only in order to store it again.
            if ops[at - 1][0] not in ("COPY", "DUP_TOP") and method not in _WRITING_METHODS:
                uses.read.add(name)
            if method in CHANGING_METHODS or any(then == "STORE_SUBSCR" for then, _ in ops[at + 1 : at + 4]):
                uses.changed.add(name)
        elif op == "STORE_ATTR":
            uses.changed.add(name)
            if name in uses.read:
                uses.filled.add(name)
    return uses

"""Finding the variables that a function has from outside, without running any of the program's code."""

import asyncio
import contextlib
import functools
import gc
import sys
import traceback
import types
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from .._outside import package_of
from .._readers import CHANGING_METHODS, is_call, unwrapped
from .._values.insides import COLLECTIONS, attributes, is_library, members
from .writes import writes

_FUNCTIONS = (types.FunctionType, types.MethodType, types.BuiltinMethodType, functools.partial, types.CoroutineType)
# A collection that is larger than this is data, and is not searched for functions.
_MOST_HANDLERS = 100
# The frames of the agent's own code come after these.
_STARTERS = ("onceward._drive", "langgraph.", "asyncio.", "threading")


@dataclass(eq=False)
class Variable:
    name: str
    value: Any
    # The code that knows it by that name, and its cell if that code is a closure's.
    code: types.CodeType | None = None
    cell: types.CellType | None = None

    @property
    def is_assigned(self) -> bool:
        return self.cell is not None and self.code is not None and self.name in writes(self.code).assigned

    @property
    def is_written(self) -> bool:
        """Whether that code can be seen to change it. It may also pass it to a function that does."""
        return self.code is None or self.is_assigned or self.name in writes(self.code).changed

    def now(self) -> object:
        return _contents(self.cell) if self.cell and self.is_assigned else self.value


class Reach:
    """The variables that `functions` have from outside, with those of the functions that they hold in turn.

    `package` is the agent's, which counts as the program's own even if it has been installed.
    """

    def __init__(self, functions: Iterable[object], package: str) -> None:
        self._package = package
        self.variables: list[Variable] = []
        self.functions: list[types.FunctionType] = []
        pending, seen = [Variable("self", it) for it in functions], set()
        for variable in pending:
            value = variable.value
            is_function = type(value) in _FUNCTIONS
            if not is_function and not issubclass(type(value), type | types.ModuleType):
                self.variables.append(variable)
            if id(value) not in seen and not (is_function and is_call(value)):
                seen.add(id(value))
                pending += self._parts(value) if is_function else [Variable("self", it) for it in _handlers(value)]

    def _parts(self, function: Any) -> list[Variable]:
        if isinstance(function, types.BuiltinMethodType):
            owner = function.__self__
            return [Variable(f"a {type(owner).__name__}", owner)] if function.__name__ in CHANGING_METHODS else []
        if isinstance(function, types.CoroutineType):
            held = dict(function.cr_frame.f_locals) if function.cr_frame else {}
            # Since Python 3.11 it holds its function, which has the cells.
            own = [it for it in gc.get_referents(function) if type(it) is types.FunctionType]
            return [*(Variable(*it, function.cr_code) for it in held.items()), *(Variable("self", it) for it in own)]
        if isinstance(function, types.MethodType):
            return _fixed(function.__func__, (function.__self__,), {})
        if isinstance(function, functools.partial):
            return _fixed(function.func, function.args, function.keywords)
        code = function.__code__
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        parts = [Variable(name, _contents(cell), code, cell) for name, cell in cells]
        if not _is_own(function.__globals__, self._package):
            # It may be a decorator's wrapper. What else it holds is the library's business.
            return [it for it in parts if type(it.value) in _FUNCTIONS]
        self.functions.append(function)
        named = zip(reversed(code.co_varnames[: code.co_argcount]), reversed(function.__defaults__ or ()), strict=False)
        return parts + [Variable(name, it, code) for name, it in (*named, *(function.__kwdefaults__ or {}).items())]


def callers(package: str) -> list[types.FrameType]:
    """The frames of the agent's own code in this thread or task, the innermost first."""
    task = asyncio._get_running_loop() and asyncio.current_task()
    first, found = getattr(task and task.get_coro(), "cr_frame", None), []
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if str(frame.f_globals.get("__name__")).startswith(_STARTERS):
            break
        if _is_own(frame.f_globals, package):
            found.append(frame)
        if frame is first:
            break
    return found


def shared_with_closures(frame: types.FrameType) -> list[Variable]:
    """The variables of a running function that its closures have, whoever may now hold those."""
    held = dict(frame.f_locals) if frame.f_code.co_cellvars else {}
    named = ((name, held.get(name)) for name in frame.f_code.co_cellvars)
    code = (*_FUNCTIONS, type, types.ModuleType)
    return [Variable(name, it, frame.f_code) for name, it in named if not issubclass(type(it), code)]


def _is_own(namespace: dict[str, Any], package: str) -> bool:
    module = namespace.get("__name__")
    return package_of(module) != "onceward" and (not is_library(module) or package_of(module) == package)


def _fixed(function: Any, args: tuple[object, ...], keywords: dict[str, object]) -> list[Variable]:
    """A function, and the arguments that a method or a partial has fixed for it."""
    if type(function) is types.MethodType:
        function, args = function.__func__, (function.__self__, *args)
    parts = [Variable("self", function)]
    if inner := unwrapped(function):
        code = inner.__code__
        named = (*zip(code.co_varnames[: code.co_argcount], args, strict=False), *keywords.items())
        parts += [Variable(name, it, code) for name, it in named]
    return parts


def _handlers(value: Any, depth: int = 2) -> list[object]:
    """The functions that `value` holds, as in a dict of tools, or an object with a callback."""
    cls = type(value)
    if cls is dict or cls in COLLECTIONS:
        held = [] if len(value) > _MOST_HANDLERS else list(value.values()) if cls is dict else members(value)
    elif issubclass(cls, type) or is_library(cls.__module__) or package_of(cls.__module__) == "onceward":
        return []
    else:
        held = list(attributes(value).values())
    inner = [it for part in held for it in _handlers(part, depth - 1)] if depth > 1 else []
    return [it for it in held if type(it) in _FUNCTIONS] + inner


def _contents(cell: types.CellType) -> object:
    with contextlib.suppress(ValueError):
        return cell.cell_contents
    return None

"""Finding the objects that outlive a turn of a loop, an item of a map or a branch of a `first`.

Suppose an agent makes `deps`, and its loop's turn is a function that uses that variable. A resume makes `deps` afresh
and skips the finished turns, so whatever they changed in it is gone. A turn's own state is safe, as it is a copy that
is read from the checkpoint, and so is what the turn makes for itself. The function's variables lead to neither.
"""

import collections
import contextlib
import contextvars
import functools
import gc
import inspect
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ._values.history import History
from ._values.insides import COLLECTIONS, attributes, is_library, members

_ATOMS = frozenset[type]([str, int, float, bool, bytes, type(None)])
_CACHED = type(functools.cache(int))
WRAPPERS = (functools.partial, types.MethodType, types.CellType, staticmethod, classmethod, property, _CACHED)


class Outside:
    """What the function `body` can reach without making it. Nothing is searched until somebody asks.

    If it `is_thorough`, it also looks inside libraries' objects, as for `app.state.counts`.
    """

    def __init__(self, body: object, given: Mapping[str, object] | None = None, *, is_thorough: bool = False) -> None:
        self._is_thorough = is_thorough
        self._package = package_of(getattr(body, "__module__", None))
        # A coroutine's variables are read now, as it will go on to make its own.
        self._roots: list[tuple[str, Any]] = [
            *(_arguments(body) if inspect.iscoroutine(body) else [("", body)]),
            *(given or {}).items(),
        ]
        self._context = contextvars.copy_context()

    def variable_of(self, value: object) -> str | None:
        """The name of a variable that leads to `value`, if any does."""
        return self._found.get(id(value), (None, None))[0]

    @functools.cached_property
    def _found(self) -> dict[int, tuple[str, object]]:
        found: dict[int, tuple[str, object]] = {}
        queue = collections.deque((name, it, True) for name, it in self._roots)
        queue += ((variable.name, it, False) for variable, it in self._context.items())
        while queue:
            name, value, follows_code = queue.popleft()
            cls = type(value)
            if cls in _ATOMS or id(value) in found or (package_of(cls.__module__) == "onceward" and cls is not History):
                continue
            is_code = issubclass(cls, (types.FunctionType, type, types.ModuleType, *WRAPPERS))
            if is_code and not follows_code:
                continue
            found[id(value)] = name, value
            if is_code:
                queue += ((inner or name, it, True) for inner, it in self._in_code(value))
                continue
            parts = list(dict.values(value)) if issubclass(cls, dict) else []
            parts += members(value) if issubclass(cls, COLLECTIONS) else []
            if self._is_own(cls.__module__) or cls is types.SimpleNamespace or cls.__module__ == "collections":
                parts += [*attributes(value).values(), cls]
            elif hasattr(cls, "__dataclass_fields__") or hasattr(cls, "__pydantic_fields__"):
                # A framework's agent may hold a context. The variables of its tools are not the turn's.
                queue += ((name, it, False) for it in attributes(value).values())
            elif self._is_thorough and follows_code:
                # A proxy may raise anything when it is asked for its `__dict__`.
                with contextlib.suppress(Exception):
                    parts += [value.__self__] if cls is types.BuiltinMethodType else attributes(value).values()
            queue += ((name, it, follows_code) for it in parts if type(it) not in _ATOMS)
        return found

    def _in_code(self, code: Any) -> Iterable[tuple[str, object]]:
        if isinstance(code, types.FunctionType):
            cells = zip(code.__code__.co_freevars, code.__closure__ or (), strict=True)
            is_own = self._is_own(code.__globals__.get("__name__"))
            named = _globals(code.__code__, code.__globals__) if is_own else ()
            return [*cells, *named, ("", code.__defaults__), ("", code.__kwdefaults__)]
        if isinstance(code, type):
            held = [*vars(code).values(), *code.__bases__] if self._is_own(code.__module__) else []
            return [("", it) for it in held]
        return [] if isinstance(code, types.ModuleType) else [("", it) for it in gc.get_referents(code)]

    def _is_own(self, module: object) -> bool:
        """The program may itself have been installed."""
        return package_of(module) != "onceward" and (not is_library(module) or package_of(module) == self._package)


@dataclass(frozen=True, eq=False)
class Unit:
    """A turn, an item or a branch. Once it has ended, it is never replayed."""

    what: str
    remedy: str
    outside: Outside
    outer: "Unit | None"
    # Which item or branch it is.
    index: int | None = None

    def contains(self, other: "Unit | None") -> bool:
        return other is not None and (other is self or self.contains(other.outer))


def package_of(module: object) -> str:
    return str(module).partition(".")[0]


def _arguments(coroutine: Any) -> Iterator[tuple[str, object]]:
    if (frame := coroutine.cr_frame) is not None:
        for name, it in dict(frame.f_locals).items():
            yield from _arguments(it) if inspect.iscoroutine(it) else [(name, it)]
        if not is_library(frame.f_globals.get("__name__")):
            yield from _globals(frame.f_code, frame.f_globals)


def from_outside(frame: types.FrameType) -> dict[str, object]:
    """The variables that a running function has captured, and the global ones that it names."""
    code = frame.f_code
    return dict(_globals(code, frame.f_globals)) | {name: frame.f_locals.get(name) for name in code.co_freevars}


def _globals(code: types.CodeType, namespace: dict[str, Any]) -> Iterator[tuple[str, object]]:
    """The global variables that `code` names, among them those of other modules, as in `settings.deps`."""
    names = names_in(code)
    # It may import a module for itself.
    spaces = [namespace, *(vars(sys.modules[it]) for it in names if sys.modules.get(it) and not is_library(it))]
    for space in spaces:
        for name in names:
            if not isinstance(value := space.get(name), types.ModuleType):
                yield name, value
            elif not is_library(value.__name__) and all(vars(value) is not it for it in spaces):
                spaces.append(vars(value))


def names_in(code: types.CodeType) -> list[str]:
    return [*code.co_names, *(name for it in code.co_consts if isinstance(it, types.CodeType) for name in names_in(it))]

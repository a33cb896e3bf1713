"""Qualified names, such as `shop.crm:Crm.get`, which tell apart functions that are recorded under one name."""

import contextlib
import functools
import inspect
import os
import sys
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from ._native import Policy

T = TypeVar("T")

# The qualified names of the steps and effects that have been defined, by the names under which they are recorded.
_defined: dict[str, set[str]] = {}


def underlying(function: Any) -> Any:
    while isinstance(function, functools.partial):
        function = function.func
    return function


def qualified_name(function: Callable[..., Any], receiver: type | None = None) -> str:
    """A method is named after the class `receiver` that it is called on, which may only have inherited it."""
    function = underlying(function)
    if inspect.ismethod(function):
        receiver = class_of(function.__self__)
    named = function if hasattr(function, "__qualname__") else type(function)
    module, name = getattr(named, "__module__", None), named.__qualname__
    if receiver is not None:
        module, name = receiver.__module__, f"{receiver.__qualname__}.{name.rpartition('.')[2]}"
    # A process that `multiprocessing` spawns has the main script under another name.
    module = "__main__" if module == "__mp_main__" else module or ""
    return f"{module}:{name}".encode(errors="backslashreplace").decode()


def others_than(qualified: str, names: Iterable[str]) -> list[str]:
    """A script that is also imported defines each function twice, as `__main__:pay` and `app:pay`. Those are one."""
    return sorted(it for it in set(names) if it != qualified and _source(it) != _source(qualified))


def _source(qualified: str) -> tuple[str, str]:
    module, _, name = qualified.partition(":")
    file = getattr(sys.modules.get(module), "__dict__", {}).get("__file__")
    return os.path.abspath(file) if isinstance(file, str) else module, name


def class_of(receiver: object) -> type:
    """The class of a method's `self`, or its `cls`."""
    return receiver if isinstance(receiver, type) else type(receiver)


def defining_class(function: Callable[..., Any], cls: type) -> type | None:
    """The class among the ancestors of `cls` in whose body `function` was defined."""
    where = getattr(function, "__module__", None), getattr(function, "__qualname__", "").rpartition(".")[0]
    return next((it for it in cls.__mro__ if (it.__module__, it.__qualname__) == where), None)


def through_descriptor(decorate: Callable[[Any], T]) -> Callable[[Any], T]:
    """Lets a decorator stand above `@classmethod` or `@staticmethod`, as well as below."""

    def either(function: Any) -> Any:
        if isinstance(function, classmethod | staticmethod):
            return type(function)(decorate(function.__func__))  # type: ignore[arg-type]
        return decorate(function)

    return either


class Identity:
    """Says which function makes a call of a step or an effect, and which others it could be mistaken for."""

    def __init__(self, function: Callable[..., Any], name: str, *, is_named_by_hand: bool) -> None:
        self._function, self.qualified = function, qualified_name(function)
        # A local function that is given a name stands in for whichever had it before, as in a test of a deploy.
        self._all = set() if is_named_by_hand and "<locals>" in self.qualified else _defined.setdefault(name, set())
        self._all.add(self.qualified)
        self._methods = weakref.WeakKeyDictionary[type, str]()
        self._policies: dict[str, tuple[Policy, int, Policy]] = {}

    def mark(self, policy: Policy, receiver: type | None) -> Policy:
        """`policy` for a call. `receiver` is the class that a method is called on, if its arguments do not show it."""
        qualified = self.qualified if receiver is None else self._methods.get(receiver) or self._meet(receiver)
        plain, known, marked = self._policies.get(qualified, (None, 0, policy))
        if plain is not policy or known != len(self._all):
            defined = self._all.copy()
            marked = policy.defined_as(qualified, others_than(qualified, defined))
            self._policies[qualified] = policy, len(defined), marked
        return marked

    def _meet(self, receiver: type) -> str:
        """Every class that inherits the method is a namesake, whether or not it has been called yet."""
        family = descendants(defining_class(self._function, receiver) or receiver)
        self._all.update([qualified_name(self._function, it) for it in family])
        return self._methods.setdefault(receiver, qualified_name(self._function, receiver))


def defined_by(policy: Policy, function: Callable[..., Any], name: str) -> Policy:
    """`policy` for a map or a loop over `function`. Its namesakes are known only if it is a step or an effect."""
    qualified = qualified_name(function)
    namesakes = _defined.get(name, set()) if hasattr(function, "_definition") else set()
    return policy.defined_as(qualified, others_than(qualified, namesakes))


def descendants(cls: type) -> Iterator[type]:
    yield cls
    subclasses: list[type] = type.__subclasses__(cls)
    for subclass in subclasses:
        yield from descendants(subclass)


def are_alike(a: object, b: object, depth: int = 6) -> bool:
    """Whether two functions or objects would do the same, as far as their code and the data that they hold show.

    The functions that one factory makes have one qualified name, and so have the methods of two objects of one class.
    """
    if a is b or depth == 0:
        return True
    if type(a) is not type(b):
        return False
    if isinstance(a, str | bytes | int | float | types.CodeType):
        return a == b
    if not isinstance(a, dict | list | tuple) and type(a).__eq__ is not object.__eq__:
        # Data, such as a path or a dataclass. One that is not equal may yet differ only in a handle that it holds.
        with contextlib.suppress(Exception):
            if (is_equal := bool(a == b)) or not (hasattr(a, "__dict__") or inspect.ismethod(a)):
                return is_equal
    ours, theirs = _parts(a), _parts(b)
    return len(ours) == len(theirs) and all(are_alike(x, y, depth - 1) for x, y in zip(ours, theirs, strict=True))


def _parts(value: Any) -> list[object]:
    if {"_definition", "_origin"} & getattr(value, "__dict__", {}).keys() and hasattr(value, "__wrapped__"):
        # A step, an effect or an agent also holds caches.
        return [value.__wrapped__, vars(value).get("_receiver")]
    if isinstance(value, types.FunctionType):
        return [value.__code__, *(_content(cell) for cell in value.__closure__ or ())]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, dict):
        return [part for item in list(value.items()) for part in item]
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, type | types.ModuleType):
        return [value.__name__]
    if hasattr(value, "__dict__"):
        return list(vars(value).values())
    # A handle, such as a lock, shows nothing.
    return [getattr(value, name, None) for cls in type(value).__mro__ for name in vars(cls).get("__slots__", ())]


def _content(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return None

"""Telling apart classes that have one name and one module, as those that a function generates do.

`Enum("Choice", ["reject", "accept"])` and `Enum("Choice", ["low", "high"])` are both stored as `Choice`. So a class
that its name does not lead to is stored with a *variant*, which has:

- `shape`, a hash of its members or fields, and of the constants that it was made with;
- `as`, the name of the global variable that holds it, if one does;
- `newer`, how many classes of the same name and shape had been made after it, if any had.
"""

import contextlib
import enum
import hashlib
import inspect
import sys
import typing
import weakref
from collections.abc import Iterator
from typing import Any

from .fields import fields_of, is_model, is_named_tuple

_CONSTANTS = (str, int, float, bool, bytes, type(None))

_shapes: "weakref.WeakKeyDictionary[type, str]" = weakref.WeakKeyDictionary()
_variants: "weakref.WeakKeyDictionary[type, dict[str, Any]]" = weakref.WeakKeyDictionary()


def variant_of(cls: type) -> dict[str, Any]:
    """It is worked out once, so that an unchanged value is always written alike."""
    if (variant := _variants.get(cls)) is None:
        variant = {"shape": shape_of(cls)}
        if held_as := next((name for name, it in _globals(cls.__module__) if it is cls), None):
            variant["as"] = held_as
        twins = twins_of(cls)
        if cls in twins[:-1]:
            variant["newer"] = twins[::-1].index(cls)
        _variants[cls] = variant
    return variant


def twins_of(cls: type) -> list[type]:
    """`cls` and the other classes of its name and shape, oldest first."""
    siblings: list[type] = type.__subclasses__(cls.__bases__[0])
    named_alike = (it for it in siblings if it.__qualname__ == cls.__qualname__ and it.__module__ == cls.__module__)
    return [it for it in named_alike if shape_of(it) == shape_of(cls)]


def held_by(name: str, module: str) -> Iterator[object]:
    """What the global variables that a variant's `as` could mean hold."""
    return (getattr(sys.modules.get(it), "__dict__", {}).get(name) for it in (module, "__main__"))


def _globals(module: str) -> Iterator[tuple[str, object]]:
    for name in (module, "__main__"):
        yield from list(getattr(sys.modules.get(name), "__dict__", {}).items())


def shape_of(cls: type) -> str:
    if (shape := _shapes.get(cls)) is None:
        shape = _shapes[cls] = hashlib.sha256(ascii(sorted(_traits(cls), key=ascii)).encode()).hexdigest()[:12]
    return shape


def _traits(cls: Any) -> Iterator[object]:
    """Only what is the same in every process, and so no address."""
    yield [base.__qualname__ for base in cls.__bases__]
    if issubclass(cls, enum.Enum):
        yield from ((name, _constant(member.value)) for name, member in cls.__members__.items())
    types = {name: it.annotation for name, it in cls.model_fields.items()} if is_model(cls) else _annotations(cls)
    yield [(name, _type(types.get(name))) for name in fields_of(cls)]
    for name, attribute in list(vars(cls).items()):
        function = getattr(attribute, "fget", attribute)
        if name.startswith("_") or name in fields_of(cls):
            continue
        if inspect.isfunction(function):
            yield name, function.__code__.co_name, list(_enclosed(function))
        else:
            yield name, _constant(attribute)
    yield [_constant(it.default) for it in fields_of(cls).values() if not it.is_secret and _is_constant(it.default)]


def _annotations(cls: type) -> dict[str, Any]:
    try:
        return dict(cls.__annotations__)
    except (AttributeError, NameError):
        return {}


def _enclosed(function: Any) -> Iterator[object]:
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):
            yield _constant(cell.cell_contents)


def _is_constant(value: object) -> bool:
    return type(value) in _CONSTANTS


def _constant(value: object) -> object:
    return value if _is_constant(value) else type(value).__name__


def _type(annotation: Any) -> object:
    if arguments := typing.get_args(annotation):
        return _type(typing.get_origin(annotation)), [_type(it) for it in arguments]
    return annotation.__name__ if isinstance(annotation, type) else _constant(annotation)


def could_hold(cls: Any, tag: dict[str, Any]) -> bool:
    """Whether `cls` has the member or the fields of a stored value, and needs no others."""
    if issubclass(cls, enum.Enum):
        names = tag.get("name", "").split("|") if issubclass(cls, enum.Flag) else [tag.get("name", "")]
        return "name" not in tag or all(name in cls.__members__ or name.lstrip("-").isdecimal() for name in names)
    stored = tag.get("fields") if is_named_tuple(cls) else tag.get("v")
    if stored is None or getattr(cls, "__pydantic_root_model__", False):
        return True
    fields = fields_of(cls)
    takes_more = is_model(cls) and cls.model_config.get("extra") == "allow"
    lacks = any(it.is_required and name not in stored for name, it in fields.items())
    return not lacks and (takes_more or all(name in fields for name in stored))

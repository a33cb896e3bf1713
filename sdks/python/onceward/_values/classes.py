"""Finding the class that a stored value names, among those that are already loaded.

Stored text never causes an import, and picks only from the family of classes that its tag allows.
"""

import dataclasses
import functools
import inspect
import ipaddress
import pathlib
import sys
import typing
import weakref
from collections.abc import Callable, Iterator
from typing import Any

# Classes that are defined inside functions cannot be reached from their modules.
_written: weakref.WeakValueDictionary[tuple[str, str], type] = weakref.WeakValueDictionary()


class Misfit(Exception):
    """Today's classes cannot hold a recorded value."""


def is_model(cls: type) -> bool:
    """Whether `cls` is a Pydantic model. It cannot be one unless Pydantic is loaded."""
    pydantic = sys.modules.get("pydantic.main")
    return pydantic is not None and issubclass(cls, pydantic.BaseModel)


def is_record(cls: type) -> bool:
    return dataclasses.is_dataclass(cls) or is_model(cls)


def is_named_tuple(cls: type) -> bool:
    return issubclass(cls, tuple) and hasattr(cls, "_fields")


def is_textual(cls: type) -> bool:
    """Whether `cls(str(value))` gives the value back."""
    urls = sys.modules.get("pydantic.networks")
    addresses = (ipaddress.IPv4Address, ipaddress.IPv6Address, ipaddress.IPv4Network, ipaddress.IPv6Network)
    return issubclass(cls, (pathlib.PurePath, *addresses, *([urls.AnyUrl] if urls else [])))


def field_names(cls: Any) -> list[str]:
    return list(cls.model_fields) if is_model(cls) else [field.name for field in dataclasses.fields(cls)]


def reference(cls: type) -> dict[str, Any]:
    """The fields of a tag that name `cls`. A generic model is named by its origin, with its arguments under `of`."""
    generic = vars(cls).get("__pydantic_generic_metadata__")
    if generic and generic["origin"]:
        plain = all(isinstance(arg, type | typing.TypeVar) and not typing.get_args(arg) for arg in generic["args"])
        _written[generic["origin"].__module__, cls.__name__] = cls
        of = [_argument(arg) for arg in generic["args"]] if plain else cls.__name__
        return reference(generic["origin"]) | {"of": of}
    _written[cls.__module__, cls.__qualname__] = cls
    return {"class": cls.__qualname__, "module": cls.__module__}


def _argument(argument: Any) -> dict[str, Any]:
    return {"variable": argument.__name__} if isinstance(argument, typing.TypeVar) else reference(argument)


@functools.cache
def _variable(name: str) -> Any:
    make: Any = typing.TypeVar
    return make(name)


class Hints:
    """What an annotation says about a value. It is read only when needed: the classes in it may be defined later."""

    def __init__(self, read: Callable[[], Any] = lambda: Any) -> None:
        self._read = read

    @classmethod
    def of(cls, function: Callable[..., Any], name: str = "return") -> "Hints":
        def read() -> Any:
            # The annotation is resolved alone, so that a neighbour that only a type checker can see does no harm.
            def only() -> None: ...

            only.__annotations__ = {name: function.__annotations__[name]}
            scope = getattr(inspect.unwrap(function), "__globals__", {})
            return typing.get_type_hints(only, scope, include_extras=True)[name]

        return cls(read)

    @functools.cached_property
    def annotation(self) -> Any:
        try:
            return self._read()
        except Exception:
            return Any

    @functools.cached_property
    def classes(self) -> list[type]:
        """The classes that the annotation leads to, through their fields too."""
        found: list[type] = []
        pending = [self.annotation]
        while pending:
            annotation = pending.pop()
            pending += typing.get_args(annotation)
            cls = typing.get_origin(annotation) or annotation
            if isinstance(cls, type) and cls not in found:
                found.append(cls)
                pending += _field_types(cls)
        return found

    def find(self, tag: dict[str, Any], family: Callable[[type], bool]) -> Any:
        """The class of `family` that `tag` names."""
        module, name = tag["module"], tag["class"]
        cls: Any = next((cls for cls in self._candidates(module, name) if isinstance(cls, type) and family(cls)), None)
        if cls is None:
            raise Misfit(f"its class {module}.{name} is not loaded; import it, or name it in a return annotation")
        if "of" not in tag or not is_model(cls):
            return cls
        if isinstance(tag["of"], str):
            return next((it for it in self.classes if it.__name__ == tag["of"]), _written.get((module, tag["of"]), cls))
        made = cls[tuple(_variable(it["variable"]) if "variable" in it else self.find(it, bool) for it in tag["of"])]
        return _written.get((module, made.__name__), made) if any("variable" in it for it in tag["of"]) else made

    def _candidates(self, module: str, name: str) -> Iterator[object]:
        """The exact class comes first, then one that has only moved."""
        if (module, name) == ("builtins", "NoneType"):
            yield type(None)
        found: object = sys.modules.get(module)
        for part in name.split("."):
            found = getattr(found, "__dict__", {}).get(part)
        yield found
        yield from (cls for cls in self.classes if (cls.__module__, cls.__qualname__) == (module, name))
        yield _written.get((module, name))
        yield from (cls for cls in self.classes if cls.__name__ == name.rpartition(".")[2])
        namesakes = [cls for cls in _loaded() if cls.__qualname__ == name]
        yield from reversed([cls for cls in namesakes if cls.__module__ == module])
        moved = [cls for cls in namesakes if _related(cls.__module__, module)]
        if len(moved) == 1:
            yield moved[0]


def _field_types(cls: Any) -> list[Any]:
    if is_model(cls):
        return [field.annotation for field in cls.model_fields.values()]
    try:
        has_fields = dataclasses.is_dataclass(cls) or issubclass(cls, tuple | dict)
        return list(typing.get_type_hints(cls).values()) if has_fields else []
    except Exception:
        return []


def _related(a: object, b: str) -> bool:
    """Whether a class could have moved between two modules: within a package, or in or out of the main script."""
    return isinstance(a, str) and (a.partition(".")[0] == b.partition(".")[0] or "__main__" in (a, b))


def _loaded() -> list[type]:
    found: dict[int, type] = {}
    pending: list[type] = [object]
    while pending:
        cls = pending.pop()
        if id(cls) not in found:
            found[id(cls)] = cls
            pending += type.__subclasses__(cls)
    return list(found.values())

"""Finding the class that a stored value names, among those that are already loaded.

Stored text never causes an import, and picks only from the family of classes that its tag allows.
"""

import contextlib
import dataclasses
import enum
import functools
import gc
import inspect
import ipaddress
import pathlib
import sys
import typing
import weakref
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from contextvars import ContextVar
from typing import Any

from .._native import Checked
from .fields import is_model, is_named_tuple, is_record
from .variants import could_hold, held_by, shape_of, twins_of, variant_of

# Classes that are defined inside functions cannot be reached from their modules.
_written: weakref.WeakValueDictionary[tuple[object, ...], type] = weakref.WeakValueDictionary()
_written_here: ContextVar[MutableMapping[tuple[object, ...], type]] = ContextVar("onceward.written_here")


@contextlib.contextmanager
def writing_afresh() -> Iterator[None]:
    """For one execution of an agent, which may make its generated classes anew, and must not get the last one's."""
    token = _written_here.set({})
    try:
        yield
    finally:
        # A coroutine that is collected unfinished is unwound in somebody else's context.
        with contextlib.suppress(ValueError):
            _written_here.reset(token)


class Misfit(Exception):
    """Today's classes cannot hold a recorded value."""


def is_textual(cls: type) -> bool:
    """Whether `cls(str(value))` gives the value back."""
    urls = sys.modules.get("pydantic.networks")
    addresses = (ipaddress.IPv4Address, ipaddress.IPv6Address, ipaddress.IPv4Network, ipaddress.IPv6Network)
    return issubclass(cls, (pathlib.PurePath, *addresses, *([urls.AnyUrl] if urls else [])))


def reference(cls: type) -> dict[str, Any]:
    """The fields of a tag that name `cls`. A generic model is named by its origin, with its arguments under `of`."""
    generic = vars(cls).get("__pydantic_generic_metadata__")
    if generic and generic["origin"]:
        plain = all(isinstance(arg, type | typing.TypeVar) and not typing.get_args(arg) for arg in generic["args"])
        _written[generic["origin"].__module__, cls.__name__] = cls
        of = [_argument(arg) for arg in generic["args"]] if plain else cls.__name__
        return reference(generic["origin"]) | {"of": of}
    _written[cls.__module__, cls.__qualname__] = cls
    named = {"class": cls.__qualname__, "module": cls.__module__}
    if reached(cls.__module__, cls.__qualname__) is cls or not _is_data(cls):
        return named
    variant = variant_of(cls)
    key = (cls.__module__, cls.__qualname__, *variant.values())
    _written[key] = _written_here.get(_written)[key] = cls
    return named | {"variant": variant}


def _is_data(cls: type) -> bool:
    return not issubclass(cls, BaseException) and (issubclass(cls, enum.Enum) or is_record(cls) or is_named_tuple(cls))


def reached(module: str, name: str) -> object:
    """What the qualified name `name` leads to in `module`, if that is loaded."""
    found: object = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found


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

            annotated = function
            while isinstance(annotated, functools.partial):
                annotated = annotated.func
            only.__annotations__ = {name: annotated.__annotations__[name]}
            scope = getattr(inspect.unwrap(annotated), "__globals__", {})
            return typing.get_type_hints(only, scope, include_extras=True)[name]

        return cls(read)

    @classmethod
    def any_of(cls, several: list["Hints"]) -> "Hints":
        """Leads to the classes of all of them."""
        if len(several) == 1:
            return several[0]
        hints = cls()
        vars(hints)["classes"] = [it for each in several for it in each.classes]
        return hints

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

    @functools.cached_property
    def checked(self) -> Checked:
        """The histories whose items have been decoded with these hints."""
        return Checked()

    def find(self, tag: dict[str, Any], family: Callable[[type], bool]) -> Any:
        """The class of `family` that `tag` names."""
        module, name = tag["module"], tag["class"]
        candidates = (cls for cls in self._candidates(module, name) if isinstance(cls, type) and family(cls))
        cls: Any = self._variant(tag, family) if "variant" in tag else None
        if cls is None:
            cls = next(candidates, None)
        if cls is None:
            raise Misfit(f"its class {module}.{name} is not loaded; import it, or name it in a return annotation")
        if "of" not in tag or not is_model(cls):
            return cls
        if isinstance(tag["of"], str):
            return next((it for it in self.classes if it.__name__ == tag["of"]), _written.get((module, tag["of"]), cls))
        made = cls[tuple(_variable(it["variable"]) if "variable" in it else self.find(it, bool) for it in tag["of"])]
        return _written.get((module, made.__name__), made) if any("variable" in it for it in tag["of"]) else made

    def _variant(self, tag: dict[str, Any], family: Callable[[type], bool]) -> type | None:
        """Which of several generated classes of one name is meant. A deploy may have changed its shape."""
        module, name, variant = tag["module"], tag["class"], tag["variant"]

        def namesakes(classes: Iterable[object]) -> list[type]:
            return [it for it in classes if isinstance(it, type) and it.__qualname__ == name and family(it)]

        annotated = namesakes(self.classes)
        if "as" in variant and (held := namesakes(held_by(variant["as"], module))):
            return held[0]
        # One that is annotated is today's, where the others may be left over from an earlier execution.
        if len(fitting := _fitting(annotated, tag)) == 1:
            return fitting[0]
        key = (module, name, *variant.values())
        if (written := _written_here.get(_written).get(key)) and family(written) and written in (fitting or [written]):
            return written
        if annotated and not fitting:
            return annotated[0]
        elsewhere = _written.get(key)
        found = twins_of(elsewhere) if elsewhere and family(elsewhere) else _search(tag, family)
        if not (found := [it for it in found if it in fitting] or fitting or found):
            return None
        cls = _written[key] = _written_here.get(_written)[key] = found[max(len(found) - 1 - variant.get("newer", 0), 0)]
        return cls

    def _candidates(self, module: str, name: str) -> Iterator[object]:
        """The exact class comes first, then one that has only moved."""
        if (module, name) == ("builtins", "NoneType"):
            yield type(None)
        yield reached(module, name)
        yield from (cls for cls in self.classes if (cls.__module__, cls.__qualname__) == (module, name))
        yield _written.get((module, name))
        yield from (cls for cls in self.classes if cls.__name__ == name.rpartition(".")[2])
        namesakes = [cls for cls in _loaded() if cls.__qualname__ == name]
        yield from reversed([cls for cls in namesakes if cls.__module__ == module])
        moved = [cls for cls in namesakes if _related(cls.__module__, module)]
        if len(moved) == 1:
            yield moved[0]


def _fitting(classes: list[type], tag: dict[str, Any]) -> list[type]:
    """Those that have the stored shape, or else those that a deploy could have made of it."""
    unchanged = [it for it in classes if shape_of(it) == tag["variant"]["shape"]]
    return unchanged or [it for it in classes if could_hold(it, tag)]


def _search(tag: dict[str, Any], family: Callable[[type], bool]) -> list[type]:
    """The generated classes that `tag` could mean, oldest first. They all have one shape."""
    for is_last_try in (False, True):
        found = [it for it in reversed(_loaded()) if (it.__qualname__, it.__module__) == (tag["class"], tag["module"])]
        found = _fitting(list(filter(family, found)), tag)
        if len(set(map(shape_of, found))) <= 1:
            return found
        if not is_last_try:
            # A class that has been defined again stays loaded until it is collected.
            found.clear()
            gc.collect()
    raise Misfit(
        f"its class {tag['module']}.{tag['class']} has changed, and several of that name could be it; "
        "name the right one in a return annotation"
    )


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

"""What a dataclass, a Pydantic model or a named tuple declares about its fields."""

import dataclasses
import inspect
import sys
import weakref
from collections.abc import Callable
from typing import Any

NO_DEFAULT: Any = dataclasses.MISSING

_BUILT_IN_FACTORIES = (list, dict, set, frozenset, tuple, str, bytes, int, float, bool)


def is_model(cls: type) -> bool:
    """Whether `cls` is a Pydantic model. It cannot be one unless Pydantic is loaded."""
    pydantic = sys.modules.get("pydantic.main")
    return pydantic is not None and issubclass(cls, pydantic.BaseModel)


def is_record(cls: type) -> bool:
    return dataclasses.is_dataclass(cls) or is_model(cls)


def is_named_tuple(cls: type) -> bool:
    return issubclass(cls, tuple) and hasattr(cls, "_fields")


@dataclasses.dataclass
class Field:
    default: Any = NO_DEFAULT
    factory: Callable[..., Any] | None = None
    is_secret: bool = False
    is_required: bool = False

    def default_for(self, value: object) -> Any:
        """The default to compare `value` with.

        A factory may draw an id or read a counter, which recording a value must not do. So one is called only if it
        makes a constant or `value` is a container, and then only once.
        """
        if self.factory is not None and (_is_container(value) or _makes_a_constant(self.factory)):
            try:
                self.default = self.factory()
            except Exception:
                self.default = NO_DEFAULT
            self.factory = None
        return self.default


def _is_container(value: object) -> bool:
    return isinstance(value, list | dict | set | frozenset | tuple) or is_record(type(value))


def _makes_a_constant(factory: Callable[..., Any]) -> bool:
    if inspect.isfunction(factory):
        return not factory.__code__.co_names and not factory.__closure__
    return factory in _BUILT_IN_FACTORIES


_declared: "weakref.WeakKeyDictionary[type, dict[str, Field]]" = weakref.WeakKeyDictionary()


def fields_of(cls: type) -> dict[str, Field]:
    """The fields of `cls`, in order. Any other sort of class has none."""
    if (fields := _declared.get(cls)) is None:
        fields = _read(cls)
        # Pydantic reads a class's fields again once the classes that they name have been defined.
        if getattr(cls, "__pydantic_complete__", True):
            _declared[cls] = fields
    return fields


def secret_fields(cls: type) -> list[str]:
    """The fields that are marked `repr=False` or `exclude=True`."""
    return [name for name, field in fields_of(cls).items() if field.is_secret]


def _read(cls: Any) -> dict[str, Field]:
    if is_model(cls):
        return {name: _of_pydantic(it) for name, it in cls.model_fields.items()}
    if dataclasses.is_dataclass(cls):
        validated = getattr(cls, "__pydantic_fields__", {})
        return {it.name: _of_dataclass(it, validated.get(it.name)) for it in dataclasses.fields(cls)}
    if is_named_tuple(cls):
        defaults = getattr(cls, "_field_defaults", {})
        return {name: Field(defaults.get(name, NO_DEFAULT), is_required=name not in defaults) for name in cls._fields}
    return {}


def _of_pydantic(info: Any) -> Field:
    is_required = info.is_required()
    default = NO_DEFAULT if is_required or info.default_factory else info.default
    return Field(default, info.default_factory, info.repr is False or info.exclude is True, is_required)


def _of_dataclass(field: "dataclasses.Field[Any]", info: Any) -> Field:
    if info is not None:
        described = _of_pydantic(info)
        described.is_secret |= not field.repr
        return described
    factory = None if field.default_factory is dataclasses.MISSING else field.default_factory
    return Field(field.default, factory, not field.repr, field.init and not factory and field.default is NO_DEFAULT)

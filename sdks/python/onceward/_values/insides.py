"""Looking into objects that are not recorded, such as ignored arguments, without running any of their code."""

import contextlib
import functools
import sys
import types
from collections import deque
from pathlib import PurePath
from typing import Any

COLLECTIONS = (list, tuple, set, frozenset, deque)


@functools.cache
def is_library(module: object) -> bool:
    """Whether `module` comes with Python or has been installed, rather than being the program's own."""
    if not isinstance(module, str) or module.partition(".")[0] in sys.stdlib_module_names:
        return True
    file = getattr(sys.modules.get(module), "__file__", None)
    return file is not None and not {"site-packages", "dist-packages"}.isdisjoint(PurePath(file).parts)


def members(collection: Any) -> list[Any]:
    """What is in one of the `COLLECTIONS`, whatever a subclass makes of iterating."""
    base: Any = next(it for it in COLLECTIONS if issubclass(type(collection), it))
    return list(base.__iter__(collection))


def attributes(value: object) -> dict[str, Any]:
    """What `value` holds in its `__dict__` and its slots."""
    found: dict[str, Any] = {}
    cls: type = type(value)
    for name, slot in _slots(cls):
        with contextlib.suppress(AttributeError):
            found[name] = slot.__get__(value)
    with contextlib.suppress(AttributeError, TypeError):
        found |= object.__getattribute__(value, "__dict__")
    # Pydantic keeps a model's private and extra attributes apart from its fields.
    found |= (found.get("__pydantic_private__") or {}) | (found.get("__pydantic_extra__") or {})
    return {name: it for name, it in found.items() if isinstance(name, str) and not name.startswith("__")}


@functools.lru_cache(maxsize=256)
def _slots(cls: type) -> list[tuple[str, types.MemberDescriptorType]]:
    held = (it for base in cls.__mro__ if "__slots__" in vars(base) for it in vars(base).items())
    return [(name, it) for name, it in held if isinstance(it, types.MemberDescriptorType)]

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


def attributes(value: object) -> dict[str, Any]:
    """What `value` holds in its `__dict__` and its slots."""
    found: dict[str, Any] = {}
    for cls in type(value).__mro__:
        for name, slot in vars(cls).items() if "__slots__" in vars(cls) else ():
            if isinstance(slot, types.MemberDescriptorType):
                with contextlib.suppress(AttributeError):
                    found[name] = slot.__get__(value)
    with contextlib.suppress(AttributeError, TypeError):
        found |= object.__getattribute__(value, "__dict__")
    # Pydantic keeps a model's private and extra attributes apart from its fields.
    found |= (found.get("__pydantic_private__") or {}) | (found.get("__pydantic_extra__") or {})
    return {name: it for name, it in found.items() if isinstance(name, str) and not name.startswith("__")}

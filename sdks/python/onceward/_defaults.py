"""The arguments that a caller leaves out. They decide what an effect or an agent does, so they go on record too."""

import functools
import inspect
import os
import re
from collections.abc import Callable
from typing import Any

from ._errors import Invalid
from ._native import Store
from ._values import Default, Secret, Written, encode

IMMUTABLE = frozenset([str, int, float, bool, bytes, type(None)])

_CREDENTIAL_PARAMETER = re.compile(
    r"(api|access|private|secret)_?key|(access|api|auth|bearer|bot|refresh)_?token|secret(?![a-z])|passw(or)?d|credential",
    re.I,
)
_CREDENTIAL_VARIABLE = re.compile(r"KEY|TOKEN|SECRET|PASS|CREDENTIAL", re.I)
_SHORTEST_CREDENTIAL = 8


def presets_of(function: Callable[..., Any]) -> dict[str, Any]:
    """The arguments that a `functools.partial` has fixed, by name."""
    if not isinstance(function, functools.partial):
        return {}
    try:
        signature = inspect.signature(function.func)
        bound = signature.bind_partial(*function.args, **function.keywords)
    except (TypeError, ValueError):
        return presets_of(function.func) | {f"#{at}": it for at, it in enumerate(function.args)} | function.keywords
    fixed = {name: it for name, it in bound.arguments.items() if signature.parameters[name].kind.name != "VAR_KEYWORD"}
    return presets_of(function.func) | fixed | function.keywords


def is_credential(name: str, value: object) -> bool:
    """Whether a default is such as `api_key=os.environ["API_KEY"]`, which no caller ever chose to put on record."""
    if not isinstance(value, str | bytes) or not value:
        return False
    return bool(_CREDENTIAL_PARAMETER.search(name)) or (
        len(value) >= _SHORTEST_CREDENTIAL
        and any(it == value and _CREDENTIAL_VARIABLE.search(variable) for variable, it in os.environ.items())
    )


def left_out(store: Store, value: object, *, is_secret: bool = False) -> Default | None:
    """The record of a default as it is now. There is none for one that is not data, such as a client or a sentinel."""
    if type(value) not in IMMUTABLE:
        try:
            value = Written.of(encode(store, value, ""))
        except Invalid:
            return None
    return Default(Secret(value) if is_secret else value)


def is_same(store: Store, value: object, default: object) -> bool:
    if value is default or type(value) is not type(default):
        return value is default
    try:
        # `==` alone would take [1] for [True].
        return bool(value == default) and encode(store, value, "").text == encode(store, default, "").text
    except Exception:
        return False

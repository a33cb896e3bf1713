"""The arguments that a caller leaves out. They decide what an effect or an agent does, so they go on record too."""

import base64
import functools
import inspect
import os
import re
import sys
from collections.abc import Callable
from typing import Any

from ._errors import Invalid
from ._native import Store
from ._values import Default, Written, encode
from ._values.insides import is_library
from ._values.secrets import is_secret_name, looks_random

IMMUTABLE = frozenset([str, int, float, bool, bytes, type(None)])

# Under these names any text is a credential. Under others, such as `token` or `key`, it may be "USDC" or "name".
_SURE_NAME = re.compile(
    r"(api|access|private|secret)[_-]?key|(access|api|auth|bearer|bot|refresh)[_-]?token|secret(?![a-z])|passw(or)?d"
    r"|credential|authorization|^auth$",
    re.I,
)
_CREDENTIAL_URL = re.compile(r"://[^/\s]*:[^/\s]+@|://hooks\.|/webhooks/.")
# The address of a token on a blockchain, which an approver must see.
_ADDRESS = re.compile(r"0x[\da-fA-F]{40}")
_SHORTEST_CREDENTIAL = 8
_CONTAINER_TAGS = ("object", "ordered", "secret", "tuple", "set", "frozenset", "map")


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


def is_global(value: object) -> bool:
    """Whether `value` could change, and is held by a global variable of the program's."""
    modules = (it for name, it in list(sys.modules.items()) if name == "__main__" or not is_library(name))
    variables = (it for module in modules for it in list(getattr(module, "__dict__", {}).values()))
    return type(value) not in IMMUTABLE and any(it is value for it in variables)


def is_credential(name: str, value: object, environment: set[str] | None = None) -> bool:
    """Whether a default is such as `api_key=os.environ["API_KEY"]`, which no caller ever chose to put on record."""
    if not isinstance(value, str | bytes) or not value:
        return False
    text = value if isinstance(value, str) else value.decode(errors="replace")
    if _SURE_NAME.search(name) or _CREDENTIAL_URL.search(text):
        return True
    if is_secret_name(name) and looks_random(text) and not _ADDRESS.fullmatch(text):
        return True
    return not (_credentials_in_environment() if environment is None else environment).isdisjoint([text, *text.split()])


def _credentials_in_environment() -> set[str]:
    values = (os.environ.get(name, "") for name in os.environ if is_secret_name(name))
    return {it for it in values if len(it) >= _SHORTEST_CREDENTIAL}


def left_out(store: Store, name: str, value: object, *, is_stored: bool) -> Default | None:
    """The record of a default as it is now, with its credentials marked as secret.

    There is none for a default that is not data, such as a client or a sentinel. Nor is there for one that has a
    credential and `is_stored`, since that would be stored whole.
    """
    try:
        tagged = Written.of(encode(store, value, "")).tagged
    except Invalid:
        return None
    marked = _mark_credentials(name, tagged, _credentials_in_environment())
    return None if is_stored and marked != tagged else Default(Written(marked))


def _mark_credentials(name: str, tagged: Any, environment: set[str]) -> Any:
    """`name` is that of the parameter, key or field that holds `tagged`."""
    if isinstance(tagged, list):
        return [_mark_credentials(name, it, environment) for it in tagged]
    text = tagged
    if isinstance(tagged, dict):
        if "$" not in tagged:
            is_sure = _SURE_NAME.search(name)
            return {key: _mark_credentials(name if is_sure else key, it, environment) for key, it in tagged.items()}
        if tagged["$"] in _CONTAINER_TAGS:
            parts = [part for part in ("v", "private") if part in tagged]
            return tagged | {part: _mark_credentials(name, tagged[part], environment) for part in parts}
        text = tagged["v"] if tagged["$"] in ("text", "uuid") else None
        text = base64.b64decode(tagged["v"]) if tagged["$"] == "bytes" else text
    return {"$": "secret", "v": tagged} if is_credential(name, text, environment) else tagged


def is_same(store: Store, value: object, default: object) -> bool:
    if value is default or type(value) is not type(default):
        return value is default
    try:
        # `==` alone would take [1] for [True].
        return bool(value == default) and encode(store, value, "").text == encode(store, default, "").text
    except Exception:
        return False

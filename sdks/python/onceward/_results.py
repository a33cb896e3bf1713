"""The type of an effect's result, for the times when a person has to give that result."""

import json
import types
import typing
from typing import Any

from ._errors import Invalid
from ._native import Store, Value
from ._schema import Shape

_SCALARS = {type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string"}

# The schema is recorded with every call.
_LONGEST_SCHEMA = 8192


def result_schema(store: Store, annotation: Any) -> Value | None:
    """The JSON Schema that a person's result is checked against. An effect goes on without one."""
    try:
        schema = _plain(annotation)
        if schema is None:
            schema = json.loads(Shape(annotation, "the result", shows_defaults=False).schema)
        if len(json.dumps(schema)) > _LONGEST_SCHEMA:
            schema = {key: it for key, it in schema.items() if key in ("type", "required")}
        return store.plain_value(json.dumps(schema)) if schema else None
    except Invalid:
        return None


def _plain(annotation: Any) -> dict[str, Any] | None:
    """The schema for one of JSON's own types, which is no reason to import Pydantic."""
    origin, arguments = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    if annotation is Any or annotation is object:
        return {}
    if name := next((name for cls, name in _SCALARS.items() if annotation is cls), None):
        return {"type": name}
    parts = [_plain(it) for it in arguments] if origin in (list, dict, typing.Union, types.UnionType) else [None]
    if None in parts:
        return None
    if origin is list:
        return {"type": "array"} | ({"items": parts[0]} if parts else {})
    if origin is dict:
        return {"type": "object"} | ({"additionalProperties": parts[-1]} if parts else {})
    return {"anyOf": parts}

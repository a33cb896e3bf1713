"""What a tool makes of the arguments that a model sends or leaves out, as its JSON Schema says."""

import contextlib
import json
from collections.abc import Mapping
from typing import Any

from ._defaults import is_credential
from ._values import Default, Secret

# How many references and alternatives may lie between a value and its description. A schema may refer to itself.
_MOST_HOPS = 8
_SCALARS: dict[str, type] = {"integer": int, "number": float, "boolean": bool}
_TYPES: dict[type, set[str]] = {
    str: {"string"},
    int: {"integer", "number"},
    float: {"integer", "number"},
    bool: {"boolean"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}


def properties_of(schema: object) -> Mapping[str, Any]:
    return _part(schema, "properties")


def defaults_in(schema: object) -> dict[str, object]:
    """The defaults of an object's own properties."""
    described = properties_of(schema).items()
    return {name: it["default"] for name, it in described if isinstance(it, Mapping) and "default" in it}


def with_defaults(value: Any, schema: object, root: object = None) -> Any:
    """`value` with a marked default for each property that it lacks, at any depth. `root` is the whole schema."""
    root = root or schema
    if type(value) is list and (items := _part(_described(schema, root, "items"), "items")):
        return [with_defaults(it, items, root) for it in value]
    if type(value) is not dict or not (described := _described(schema, root, "properties")):
        return value
    given = {name: with_defaults(it, _part(described["properties"], name), root) for name, it in value.items()}
    omitted = {name: it for name, it in defaults_in(described).items() if name not in value}
    return given | {name: Default(Secret(it) if is_credential(name, it) else it) for name, it in omitted.items()}


def as_parsed(value: Any, schema: object, root: object = None) -> Any:
    """`value` with each number or truth value that came as text converted, as Pydantic will do for the tool."""
    root = root or schema
    if type(value) is list:
        items = _part(_described(schema, root, "items"), "items")
        return [as_parsed(it, items, root) for it in value]
    if type(value) is dict:
        properties = properties_of(_described(schema, root, "properties"))
        return {name: as_parsed(it, _part(properties, name), root) for name, it in value.items()}
    if type(value) is str and (types := _types(schema)) and "string" not in types:
        from pydantic import TypeAdapter  # Only the frameworks need it.

        # So "5" is 5 and not 5.0, and makes the same business key as the number would.
        with contextlib.suppress(ValueError):
            if type(number := json.loads(value)) in (int, float) and "number" in types:
                return number
        for cls in (cls for name, cls in _SCALARS.items() if name in types):
            with contextlib.suppress(ValueError):
                return TypeAdapter(cls).validate_python(value)
    return value


def misfit(arguments: Mapping[str, Any], schema: object) -> str | None:
    """What is wrong with `arguments`, if one is missing or is of the wrong type."""
    if isinstance(schema, Mapping) and (missing := [it for it in schema.get("required") or () if it not in arguments]):
        return f"the argument {missing[0]} is missing"
    for name, value in as_parsed(dict(arguments), schema).items():
        types, fitting = _types(_part(properties_of(schema), name)), _TYPES.get(type(value))
        if types and fitting and types.isdisjoint(fitting):
            return f"the argument {name} must be of the type {' or '.join(sorted(types))}"
    return None


def _types(schema: object) -> set[str]:
    """The JSON types that `schema` allows, or none if it does not say."""
    if not isinstance(schema, Mapping):
        return set()
    if given := schema.get("type"):
        return {given} if isinstance(given, str) else set(given)
    each = [_types(it) for it in schema.get("anyOf") or schema.get("oneOf") or ()]
    return set().union(*each) if all(each) else set()


def _part(schema: object, key: str) -> Mapping[str, Any]:
    part = schema.get(key) if isinstance(schema, Mapping) else None
    return part if isinstance(part, Mapping) else {}


def _described(schema: object, root: object, keyword: str, hops: int = _MOST_HOPS) -> Mapping[str, Any]:
    """The one alternative of `schema` that has `keyword`, if there is just one."""
    if not isinstance(schema, Mapping) or hops == 0:
        return {}
    if keyword in schema:
        return schema
    alternatives = [it for key in ("anyOf", "oneOf", "allOf") for it in schema.get(key) or ()]
    if str(schema.get("$ref")).startswith("#"):
        target = root
        for key in schema["$ref"].split("/")[1:]:
            target = _part(target, key)
        alternatives.append(target)
    found = [it for alternative in alternatives if (it := _described(alternative, root, keyword, hops - 1))]
    return found[0] if len(found) == 1 else {}

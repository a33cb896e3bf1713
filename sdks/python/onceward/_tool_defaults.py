"""What a tool takes for the arguments that a model leaves out, as its JSON Schema says."""

from collections.abc import Mapping
from typing import Any

from ._defaults import is_credential
from ._values import Default, Secret

# How many references and alternatives may lie between a value and its description. A schema may refer to itself.
_MOST_HOPS = 8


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

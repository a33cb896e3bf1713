"""Writing values. `docs/format.md` lists the tags."""

import base64
import collections
import datetime as dt
import enum
import functools
import json
import math
import uuid
import zoneinfo
from collections.abc import Callable, Collection, Hashable, Iterable
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from .._errors import Invalid
from .._native import SAFE_INTEGER, Items, Store, Value
from .changed import Changed, Unrecordable
from .classes import is_textual, reference
from .fields import NO_DEFAULT, Field, fields_of, is_model, is_named_tuple, is_record
from .history import History
from .members import name_of_member
from .secrets import is_secret_name
from .unkept import Masked

# No store's limit is higher. Its own is applied when the history is recorded.
_DEEPEST_ITEM = 256


def _whole(items: Items) -> dict[str, Any]:
    return {"$": "history", "v": json.loads(items.text(0))}


_dump = json.JSONEncoder(ensure_ascii=False, check_circular=False, separators=(",", ":"), default=_whole).encode


@dataclass(frozen=True)
class Default:
    """An argument that holds its default. `given` is whether the caller passed it all the same."""

    value: object
    given: bool = False


@dataclass(frozen=True)
class Secret:
    """A part of a value that is never shown, and is stored only where it must come back."""

    value: object


@dataclass(frozen=True)
class Written:
    """A value as it was at some moment, whatever has become of it since."""

    tagged: object

    @classmethod
    def of(cls, value: Value) -> "Written":
        return cls(json.loads(value.text))


class _Refused(Exception):
    def __init__(self, why: str) -> None:
        self.why = why
        self.path: list[str] = []


def encode(store: Store, value: object, what: str) -> Value:
    """Encodes `value`, or raises `Invalid` with the path to the part that cannot be. `what` names it in that error."""
    return encode_plain(store, value, what) or _write(store, _tagged(value, store.max_depth, what), what)


def encode_plain(store: Store, value: object, what: str) -> Value | None:
    """The same, if `value` needs no tags. It then decodes to its equal."""
    try:
        return store.write(value, False)
    except Invalid as error:
        raise Invalid(f"{what} cannot be recorded: {error}") from None


def appended(items: Items, item: object) -> Items:
    """`items` and then `item`, as `encode` would write it."""
    grown = items.appended(item, False) or items.appended(_tagged(item, _DEEPEST_ITEM, "an item of a History"), True)
    if grown is None:
        raise Invalid("an item of a History cannot be recorded: it is nested too deeply")
    return grown


def _write(store: Store, tagged: object, what: str) -> Value:
    try:
        # Enums can nest more tags than there are levels, which the second way counts and refuses.
        return store.write(tagged, True) or store.value(_dump(tagged))
    except Invalid as error:
        raise Invalid(f"{what} cannot be recorded: {error}") from None


def _tagged(value: object, depth: int, what: str) -> Any:
    try:
        return _tag(value, depth)
    except _Refused as refused:
        path = "".join(reversed(refused.path[-12:])) + ("…" if len(refused.path) > 12 else "")
        raise Invalid(f"{what} cannot be recorded: value{path} {refused.why}") from None
    except RecursionError:
        raise Invalid(f"{what} cannot be recorded: it is nested too deeply for Python's stack") from None


def _tag(value: Any, room: int) -> Any:
    """The JSON for `value`, which may have `room` levels of containers."""
    cls = type(value)
    if cls is str:
        return value if value.isascii() or _is_unicode(value) else _bytes("str", value.encode(errors="surrogatepass"))
    if value is None or cls is bool:
        return value
    if cls is int:
        # `str` refuses very long integers.
        return value if abs(value) <= SAFE_INTEGER else {"$": "int", "v": str(Decimal(value))}
    if cls is dict:
        return _mapping(value, room)
    if cls is list:
        return _items(value, room)
    if tagger := _TAGGERS.get(cls):
        return tagger(value, room)
    if isinstance(value, enum.Enum):
        name = name_of_member(value)
        return {"$": "enum", **reference(cls), **({} if name is None else {"name": name}), "v": _tag(value.value, room)}
    if is_record(cls) and not isinstance(value, dict | list | tuple | set | str | BaseException):
        return _record(value, room)
    if is_named_tuple(cls):
        items = _items(value, room)
        defaulted = _defaulted(cls, dict(zip(value._fields, value, strict=False)), (), room)
        return {"$": "tuple", **reference(cls), "fields": list(value._fields), **defaulted, "v": items}
    # The `text` of a LangChain message has a class of its own only so that old code can still call it.
    if (cls.__module__, cls.__name__) == ("langchain_core.messages.base", "TextAccessor"):
        return _tag(str.__str__(value), room)
    if is_textual(cls):
        return {"$": "text", **reference(cls), "v": _tag(str(value), room)}
    name = f"{cls.__module__}.{cls.__qualname__}".removeprefix("builtins.")
    raise _Refused(f"is a {name}; use plain data, a dataclass or a Pydantic model")


def _is_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def _inside(room: int) -> int:
    if room == 0:
        raise _Refused("is nested past the limit (ONCEWARD_MAX_DEPTH), or contains itself")
    return room - 1


def _items(items: Iterable[Any], room: int) -> list[Any]:
    room = _inside(room)
    tagged: list[Any] = []
    try:
        for item in items:
            tagged.append(_tag(item, room))
    except _Refused as refused:
        refused.path.append(f"[{len(tagged)}]")
        raise
    return tagged


def _mapping(mapping: dict[Any, Any], room: int, step: str = "[{!r:.60}]") -> dict[str, Any]:
    room = _inside(room)
    flat: list[Any] = []
    plain = "$" not in mapping
    for key, value in mapping.items():
        try:
            tagged_key = _tag(key, room)
            flat += (tagged_key, _tag(value, room))
        except _Refused as refused:
            refused.path.append(step.format(key))
            raise
        plain = plain and type(tagged_key) is str
    return dict(zip(flat[::2], flat[1::2], strict=True)) if plain else {"$": "map", "v": flat}


def _record(value: Any, room: int) -> dict[str, Any]:
    cls = type(value)
    names = fields_of(cls)
    fields = {name: getattr(value, name) for name in names if hasattr(value, name)}
    private = {
        name: attribute
        for name, attribute in getattr(value, "__dict__", {}).items()
        if name not in fields
        and not name.startswith("__")
        and not isinstance(getattr(cls, name, None), functools.cached_property)
    }
    tag = {"$": "object", **reference(cls)}
    if is_model(cls):
        fields |= value.__pydantic_extra__ or {}
        private |= value.__pydantic_private__ or {}
        if unset := [name for name in names if name not in value.__pydantic_fields_set__]:
            tag["unset"] = unset
    if private:
        marked = {name: it if _is_an_amount(name, it) else _secret(it) for name, it in private.items()}
        tag["private"] = _mapping(marked, room, ".{}")
    marked = fields | {name: _secret(fields[name]) for name, it in names.items() if it.is_secret and name in fields}
    if getattr(cls, "__pydantic_root_model__", False):
        return tag | {"v": _tag(marked["root"], _inside(room))}
    content = _mapping(marked, room, ".{}")
    return tag | _defaulted(cls, fields, tag.get("unset", ()), room) | {"v": content}


def _is_an_amount(name: str, value: object) -> bool:
    """An approver must see a total that `__post_init__` works out. Text that it makes may have a secret field in it."""
    return type(value) in (int, float, bool, Decimal) and not name.startswith("_") and not is_secret_name(name)


def _secret(value: object) -> object:
    return value if value is None else Secret(value)


def _defaulted(cls: type, values: dict[str, Any], unset: Collection[str], room: int) -> dict[str, list[str]]:
    """Names the fields that hold their defaults. A record that was made before they were added is the same value."""
    names = [
        name
        for name, field in fields_of(cls).items()
        if not field.is_required and name in values and _holds_default(field, values[name], name in unset, room)
    ]
    return {"defaulted": names} if names else {}


def _holds_default(field: Field, value: object, is_unset: bool, room: int) -> bool:
    default = field.default_for(value)
    if value is default or (is_unset and (default is NO_DEFAULT or isinstance(value, Hashable))):
        return True
    try:
        # `==` alone would take [1] for [True].
        is_equal = type(value) is type(default) and bool(value == default)
        return is_equal and (not value or _dump(_tag(value, room)) == _dump(_tag(default, room)))
    except Exception:
        return False


def _bytes(tag: str, value: bytes) -> dict[str, Any]:
    return {"$": tag, "v": base64.b64encode(value).decode()}


def _set(value: set[Any] | frozenset[Any], room: int) -> dict[str, Any]:
    return {"$": type(value).__name__, "v": sorted(_items(value, room), key=_dump)}


def _time(value: dt.datetime | dt.time, _: int) -> dict[str, Any]:
    tag: dict[str, Any] = {"$": type(value).__name__, "v": value.isoformat()}
    zone = value.tzinfo
    if isinstance(zone, zoneinfo.ZoneInfo) and zone.key:
        tag["zone"] = zone.key
    elif isinstance(zone, dt.timezone):
        if zone.tzname(None) != dt.timezone(zone.utcoffset(None)).tzname(None):
            tag["label"] = zone.tzname(None)
    elif zone is not None and not type(zone).__module__.startswith("pydantic_core"):
        raise _Refused(f"has a {type(zone).__name__} for its time zone; use zoneinfo.ZoneInfo or datetime.timezone")
    return tag | {"fold": 1} if value.fold else tag


def _duration(value: dt.timedelta, _: int) -> dict[str, Any]:
    size, sign = abs(value), "-" if value.days < 0 else ""
    return {"$": "duration", "v": f"{sign}P{size.days}DT{size.seconds}.{size.microseconds:06}S"}


def _refuse(value: Unrecordable, _: int) -> None:
    raise Invalid(value.why)


_TAGGERS: dict[type, Callable[[Any, int], Any]] = {
    float: lambda value, _: value if math.isfinite(value) else {"$": "float", "v": json.dumps(value)},
    tuple: lambda value, room: {"$": "tuple", "v": _items(value, room)},
    History: lambda value, _: value._unchanged(),
    set: _set,
    frozenset: _set,
    collections.OrderedDict: lambda value, room: {"$": "ordered", "v": _mapping(value, room)},
    bytes: lambda value, _: _bytes("bytes", value),
    bytearray: lambda value, _: _bytes("bytearray", value),
    Decimal: lambda value, _: {"$": "decimal", "v": str(value)},
    uuid.UUID: lambda value, _: {"$": "uuid", "v": str(value)},
    dt.datetime: _time,
    dt.time: _time,
    dt.date: lambda value, _: {"$": "date", "v": value.isoformat()},
    dt.timedelta: _duration,
    Default: lambda it, room: {"$": "default", **({"given": True} if it.given else {}), "v": _tag(it.value, room)},
    Secret: lambda it, room: {"$": "secret", "v": _tag(it.value, room)},
    Changed: lambda it, room: {"$": "changed", "v": _tag(it.value, room), "changes": it.changes.tagged},
    Unrecordable: _refuse,
    Masked: lambda it, _: it.check(),
    Written: lambda it, _: it.tagged,
}

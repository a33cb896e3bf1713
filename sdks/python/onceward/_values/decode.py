"""Reading values. Objects are rebuilt field by field, without their constructors, which have had their say."""

import base64
import collections
import dataclasses
import datetime as dt
import enum
import functools
import json
import re
import uuid
import zoneinfo
from collections.abc import Callable
from decimal import Decimal
from typing import Any, cast

from .._native import Items, Value
from .changed import Changed, KeepingChanges
from .classes import Hints, Misfit, is_textual
from .encode import Written
from .fields import fields_of, is_model, is_named_tuple, is_record
from .history import History
from .members import member_named

_Tag = dict[str, Any]


NO_HINTS = Hints()
# A value's text has no space round it, and `json.loads` would spend as long looking for some as reading a short one.
_read_plain = json.JSONDecoder().raw_decode


def decode(value: Value | str, hints: Hints) -> Any:
    """What a value, or its text, encodes. Raises `Misfit` if today's classes cannot hold it."""
    text, named = (value, []) if isinstance(value, str) else (value.outline, value.histories)
    # One character is found far faster than three.
    if "$" not in text or '"$"' not in text:
        return _read_plain(text)[0]
    if named and text.startswith('{"$":"changed"'):
        return decode(cast(Value, value).text, hints)
    if '"changed"' in text and isinstance(whole := json.loads(text), dict) and whole.get("$") == "changed":
        result = decode(json.dumps(whole["v"]), hints)
        return Changed(result, Written(whole["changes"])) if isinstance(hints, KeepingChanges) else result

    def untag(tag: _Tag) -> Any:
        if "$" not in tag:
            return tag
        try:
            if tag["$"] == "history":
                return _history(tag, named, hints)
            return _with_class(tag, hints) if "class" in tag else _PLAIN[tag["$"]](tag)
        except (ArithmeticError, AttributeError, LookupError, OSError, TypeError, ValueError) as error:
            raise Misfit(f"its {tag.get('class', tag['$'])} cannot be rebuilt: {error!r}") from None

    return json.loads(text, object_hook=untag)


def _history(tag: _Tag, named: list[Items], hints: Hints) -> History[Any]:
    read = functools.partial(decode, hints=hints)
    if "after" not in tag:
        return History._of(History(tag["v"])._items, read)
    items = {it.id: it for it in named}[tag["after"]]
    # Items are decoded only as they are read, which would be too late to find that a class no longer fits.
    if items.may_have_tags:
        read(items.text(hints.checked.passed(items)))
        hints.checked.add(items)
    return History._of(items, read)


def _with_class(tag: _Tag, hints: Hints) -> Any:
    match tag["$"]:
        case "enum":
            enumeration = hints.find(tag, lambda cls: issubclass(cls, enum.Enum))
            return member_named(enumeration, tag["name"], tag["v"]) if "name" in tag else enumeration(tag["v"])
        case "tuple":
            return _named_tuple(hints.find(tag, is_named_tuple), tag)
        case "text":
            return hints.find(tag, is_textual)(tag["v"])
    cls = hints.find(tag, is_record)
    return _model(cls, tag) if is_model(cls) else _dataclass(cls, tag)


def _changed(cls: type, how: str, name: str) -> Misfit:
    return Misfit(f"the class {cls.__qualname__} has {how} field {name!r}")


def _named_tuple(cls: Any, tag: _Tag) -> Any:
    fields = fields_of(cls)
    # One that was stored with no names can only be read by position.
    stored = dict(zip(tag.get("fields", cls._fields[: len(tag["v"])]), tag["v"], strict=True))
    for name in stored.keys() - fields:
        raise _changed(cls, "lost the", name)
    for name, field in fields.items():
        if field.is_required and name not in stored:
            raise _changed(cls, "gained the required", name)
    return cls._make(stored.get(name, field.default) for name, field in fields.items())


def _dataclass(cls: Any, tag: _Tag) -> Any:
    fields = tag["v"]
    for name in fields.keys() - fields_of(cls):
        raise _changed(cls, "lost the", name)
    for field in dataclasses.fields(cls):
        if field.name in fields:
            continue
        if (info := getattr(cls, "__pydantic_fields__", {}).get(field.name)) is not None and field.init:
            if info.is_required():
                raise _changed(cls, "gained the required", field.name)
            fields[field.name] = info.get_default(call_default_factory=True, validated_data=fields)
        elif field.default is not dataclasses.MISSING:
            fields[field.name] = field.default
        elif field.default_factory is not dataclasses.MISSING:
            fields[field.name] = field.default_factory()
        elif field.init:
            raise _changed(cls, "gained the required", field.name)
    value = object.__new__(cls)
    for name, attribute in (fields | tag.get("private", {})).items():
        object.__setattr__(value, name, attribute)
    return value


def _model(cls: Any, tag: _Tag) -> Any:
    extra = {"root": tag["v"]} if cls.__pydantic_root_model__ else tag["v"]
    given = set(extra).difference(tag.get("unset", ()))
    fields: dict[str, Any] = {}
    for name, field in cls.model_fields.items():
        if name not in extra and field.is_required():
            raise _changed(cls, "gained the required", name)
        fields[name] = (
            extra.pop(name) if name in extra else field.get_default(call_default_factory=True, validated_data=fields)
        )
    if cls.model_config.get("extra") != "allow":
        for name in extra:
            raise _changed(cls, "lost the", name)
        extra = None
    private = {name: it for name, it in tag.get("private", {}).items() if name in cls.__private_attributes__}
    value = object.__new__(cls)
    object.__setattr__(
        value, "__dict__", fields | {k: v for k, v in tag.get("private", {}).items() if k not in private}
    )
    object.__setattr__(value, "__pydantic_fields_set__", given)
    if not cls.__pydantic_root_model__:
        object.__setattr__(value, "__pydantic_extra__", extra)
    if not cls.__pydantic_root_model__ or private:
        object.__setattr__(value, "__pydantic_private__", private if cls.__private_attributes__ else None)
    return value


def _time(tag: _Tag) -> dt.datetime | dt.time:
    value = (dt.datetime if tag["$"] == "datetime" else dt.time).fromisoformat(tag["v"])
    if "zone" in tag:
        value = value.replace(tzinfo=zoneinfo.ZoneInfo(tag["zone"]))
    elif "label" in tag:
        value = value.replace(tzinfo=dt.timezone(value.utcoffset() or dt.timedelta(), tag["label"]))
    return value.replace(fold=tag.get("fold", 0))


def _integer(tag: _Tag) -> int:
    # By way of Decimal, because `int` refuses very long text. But Decimal would also work out an exponent.
    if not tag["v"].removeprefix("-").isdecimal():
        raise ValueError("it is not digits")
    return int(Decimal(tag["v"]))


def _duration(tag: _Tag) -> dt.timedelta:
    size = dt.timedelta(*map(int, re.findall(r"\d+", tag["v"])))
    return -size if tag["v"].startswith("-") else size


_PLAIN: dict[str, Callable[[_Tag], Any]] = {
    "str": lambda tag: base64.b64decode(tag["v"]).decode(errors="surrogatepass"),
    "int": _integer,
    "float": lambda tag: float(tag["v"]),
    "map": lambda tag: dict(zip(tag["v"][::2], tag["v"][1::2], strict=True)),
    "tuple": lambda tag: tuple(tag["v"]),
    "set": lambda tag: set(tag["v"]),
    "frozenset": lambda tag: frozenset(tag["v"]),
    "ordered": lambda tag: collections.OrderedDict(tag["v"]),
    "bytes": lambda tag: base64.b64decode(tag["v"]),
    "bytearray": lambda tag: bytearray(base64.b64decode(tag["v"])),
    "decimal": lambda tag: Decimal(tag["v"]),
    "uuid": lambda tag: uuid.UUID(tag["v"]),
    "datetime": _time,
    "time": _time,
    "date": lambda tag: dt.date.fromisoformat(tag["v"]),
    "duration": _duration,
    "url": lambda tag: tag["v"],
    "undefined": lambda tag: None,
    "default": lambda tag: tag["v"],
    "secret": lambda tag: tag["v"],
}

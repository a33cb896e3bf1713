"""A graph's state as people see it, and as they change it.

A checkpoint's values are in LangGraph's own format, which only Python can read. So each checkpoint has a copy of them
as plain JSON, which `onceward show` prints. An edit changes that copy, and is then carried over to the real values.
"""

import dataclasses
import enum
import math
import uuid
from collections.abc import Mapping
from datetime import date, time, timedelta
from decimal import Decimal
from pathlib import PurePath
from typing import Any

from langchain_core.messages import BaseMessage, convert_to_messages
from langgraph.checkpoint.base import Checkpoint
from langgraph.checkpoint.serde.types import _DeltaSnapshot
from pydantic import BaseModel, TypeAdapter
from pydantic_core import to_jsonable_python

# The channels that LangGraph keeps for itself, and the two of them that hold a user's state.
_INTERNAL = ("__", "branch:", "join:", "start:")
_USERS = ("__root__", "__previous__")
_SCALARS = (date, time, timedelta, Decimal, uuid.UUID, PurePath, enum.Enum)


def shown(checkpoint: Checkpoint) -> dict[str, Any]:
    """A delta channel is left out, as most checkpoints do not have its value."""
    return {
        channel: _plain(value)
        for channel, value in checkpoint["channel_values"].items()
        if (channel in _USERS or not channel.startswith(_INTERNAL)) and not isinstance(value, _DeltaSnapshot)
    }


def edited(checkpoint: Checkpoint, state: Mapping[str, Any]) -> dict[str, Any]:
    """The new values of the channels in which `state` differs from what `checkpoint` shows."""
    values = checkpoint["channel_values"]
    return {
        channel: _rebuilt(values[channel], state[channel], f"/{channel}")
        for channel, before in shown(checkpoint).items()
        if state.get(channel, before) != before
    }


def _fields(value: object) -> dict[Any, Any] | None:
    if isinstance(value, BaseModel):
        return dict(value)
    if dataclasses.is_dataclass(value):
        return {it.name: getattr(value, it.name) for it in dataclasses.fields(value) if it.init}
    return dict(value) if isinstance(value, Mapping) else None


def _plain(value: Any) -> Any:
    if isinstance(value, _SCALARS):
        return to_jsonable_python(value, serialize_unknown=True)
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else repr(value)
    if isinstance(value, list | tuple):
        return [_plain(it) for it in value]
    if isinstance(value, set | frozenset):
        return sorted(map(_plain, value), key=repr)
    if (fields := _fields(value)) is None:
        # Not its `repr`, which may hold a secret, or differ between processes.
        return f"<{type(value).__name__}>"
    if isinstance(value, BaseMessage):
        fields = {"type": value.type, "content": value.content} | {name: it for name, it in fields.items() if it}
    return {str(name): _plain(it) for name, it in fields.items()}


def _rebuilt(old: Any, new: Any, path: str) -> Any:
    """`new` in the types that `old` has. Whatever is unchanged stays the same object."""
    if (before := _plain(old)) == new:
        return old
    if new is None or old is None:
        return new
    if isinstance(old, _SCALARS):
        return TypeAdapter(type(old)).validate_python(new)
    if isinstance(old, str | int | float):
        return new
    if isinstance(old, list | tuple | set | frozenset) and isinstance(new, list):
        items = _items(list(old), new, path)
        return getattr(type(old), "_make", type(old))(items)
    if (fields := _fields(old)) is None or not isinstance(new, dict):
        raise ValueError(f"{path} is a {type(old).__name__}, which cannot be changed in that way")
    if isinstance(old, BaseMessage) and new.get("type") != before["type"]:
        return convert_to_messages([new])[0]
    names = {str(name): name for name in fields}
    if not isinstance(old, Mapping | BaseMessage) and (unknown := new.keys() - names.keys()):
        raise ValueError(f"{type(old).__name__} has no field {path}/{min(unknown)}")
    changed: dict[Any, Any] = {
        names.get(name, name): _rebuilt(fields[names[name]], it, f"{path}/{name}") if name in names else it
        for name, it in new.items()
    }
    if isinstance(old, BaseModel):
        return type(old).model_validate(changed, by_name=True)
    return changed if isinstance(old, Mapping) else type(old)(**changed)


def _items(old: list[Any], new: list[Any], path: str) -> list[Any]:
    before = [_plain(it) for it in old]
    are_messages = all(isinstance(it, BaseMessage) for it in old) if old else path == "/messages"
    by_id = {it.id: it for it in old if it.id} if are_messages else {}

    def item(at: int, it: Any) -> Any:
        if it in before:
            return old[at if before[at : at + 1] == [it] else before.index(it)]
        if are_messages and not (isinstance(it, dict) and it.get("id") in by_id):
            return convert_to_messages([it])[0]
        if are_messages:
            return _rebuilt(by_id[it["id"]], it, f"{path}/{at}")
        # An item that is added takes the type of those that are there, if they have one between them.
        alike = old[:1] if len({type(it) for it in old}) == 1 else []
        like = old[at : at + 1] if len(old) == len(new) else alike
        return _rebuilt(like[0], it, f"{path}/{at}") if like else it

    return [item(at, it) for at, it in enumerate(new)]

"""What identifies a request: that which it says, without that which differs on a replay or must stay off the disk."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai.messages import ModelRequest, ModelResponse
from pydantic_core import to_jsonable_python

from .._hosted import without_secrets

# Made afresh on a replay, or never sent to a model. A result's place in the history says which call it answers.
_VOLATILE = frozenset(["timestamp", "tool_call_id", "run_id", "conversation_id", "capability_id", "metadata"])
# Where credentials go. Not even a digest of them is kept, so that they can be rotated under an unfinished run.
_SECRET = frozenset(["extra_headers", "extra_body", "headers", "authorization_token", "env"])
_TRANSPORT = frozenset(["timeout", "request_timeout", "first_event_timeout", "max_retries"])


def as_json(value: object) -> Any:
    """A `SecretStr` is masked, and what is not data is known only by its class."""
    return to_jsonable_python(value, bytes_mode="base64", fallback=lambda it: type(it).__qualname__)


def settings(given: Mapping[str, Any] | None) -> dict[str, Any]:
    kept = {name: identity(it) for name, it in (given or {}).items() if name not in _SECRET | _TRANSPORT}
    return dict(without_secrets(kept))


def identity(value: object) -> Any:
    """Fields are left out only of Pydantic AI's own classes: a tool's result may well have a `timestamp`."""
    if isinstance(value, RunContext):
        return None
    if isinstance(value, ModelRequest):
        return {"kind": value.kind, "parts": identity(value.parts), "instructions": value.instructions}
    if isinstance(value, ModelResponse):
        return {"kind": value.kind, "parts": identity(value.parts)}
    if dataclasses.is_dataclass(value) and type(value).__module__.startswith("pydantic_ai."):
        return _fields(value)
    if isinstance(value, Mapping):
        return {str(key): identity(it) for key, it in value.items()}
    if isinstance(value, list | tuple):
        return [identity(it) for it in value]
    if isinstance(value, set | frozenset):
        return sorted(map(identity, value), key=repr)
    return as_json(value)


def _fields(record: Any) -> dict[str, Any]:
    """Empty fields are left out, so that a release which adds one does not make every unfinished run diverge."""
    fields = {}
    for field in dataclasses.fields(record):
        if not field.name.startswith("_") and field.name not in _VOLATILE | _SECRET:
            shown = (settings if field.name == "model_settings" else identity)(getattr(record, field.name))
            if shown not in (None, [], {}):
                fields[field.name] = shown
    return fields

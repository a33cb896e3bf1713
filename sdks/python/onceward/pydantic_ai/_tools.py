"""Tool calls as steps and effects.

Pydantic AI reports every ending of a tool as a payload with a `kind`. A plain result is recorded bare, because people,
lookups and undos deal in the tool's own results. Any other payload is recorded whole.
"""

import contextvars
import copy
import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from .._adapting import DENIED, Declined, ToolDeclarations, Tools
from .._context import InCall, current, in_agent
from .._errors import Denied, Invalid
from .._values import encode
from ._identity import as_json

# The endings by which a tool says that it has not acted.
_REFUSALS = frozenset(["model_retry", "tool_failed", "approval_required"])
# Pydantic AI turns a tool's timeout into a `ModelRetry`, which only these words tell from the tool's own.
_TIMED_OUT = re.compile(r"Timed out after \S+ seconds\.")

called_as: contextvars.ContextVar[str] = contextvars.ContextVar("onceward.called_as")
"""The name under which the agent offers the current tool. Its own toolset knows it without any prefix."""
takes: contextvars.ContextVar[object] = contextvars.ContextVar("onceward.takes")
"""The JSON Schema of the current tool's arguments."""


@dataclass
class Reported:
    """An ending that is more than a result: one with events or queued messages, say, or a deferral."""

    payload: dict[str, Any]


class ToolCalls:
    def __init__(self, declared: ToolDeclarations | None) -> None:
        self._tools = Tools(declared)
        self.recorded = frozenset(name for name, it in (declared or {}).items() if it is not None)
        self.inline = frozenset(declared or ()) - self.recorded

    async def call(self, call_id: str, arguments: dict[str, Any], work: Callable[[], Awaitable[Any]]) -> Any:
        """Returns the payload that `work` does, or did."""
        name = called_as.get()
        if name in self.inline:
            return await self._tools.call_async(name, call_id, {}, work)
        store = in_agent(name).drive.store

        def recordable(argument: object) -> object:
            try:
                encode(store, argument, name)
            except Invalid:
                return as_json(argument)
            # The tool is free to change its own.
            return copy.deepcopy(argument)

        async def attempt() -> object:
            return _outcome(await work())

        try:
            outcome = await self._tools.call_async(
                name, call_id, {k: recordable(it) for k, it in arguments.items()}, attempt, takes.get(None)
            )
        except Declined as declined:
            return declined.payload
        except Denied:
            outcome = DENIED
        return outcome.payload if isinstance(outcome, Reported) else {"kind": "tool_return", "result": as_json(outcome)}


def _outcome(payload: dict[str, Any]) -> object:
    where = current.get()
    if isinstance(where, InCall) and where.key is not None and payload["kind"] in _REFUSALS:
        if _TIMED_OUT.fullmatch(payload.get("message", "")):
            # It may have gone through, so the model must not be invited to try again.
            raise TimeoutError(payload["message"])
        raise Declined(payload)
    is_plain = payload["kind"] == "tool_return" and payload.keys() == {"kind", "result"}
    return payload["result"] if is_plain else Reported(payload)

"""Tool calls as steps and effects.

Pydantic AI reports every ending of a tool as a payload with a `kind`. A plain result is recorded bare, because people,
lookups and undos deal in the tool's own results. Any other payload is recorded whole.
"""

import contextvars
import copy
import re
import traceback
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from typing import Any

from .._adapting import NOT_MADE, Declined, ToolDeclarations, Tools, setting, why_not_made
from .._approvals import is_required
from .._context import InCall, current, in_agent, refuse
from .._errors import Invalid
from .._values import encode
from .._values.errors import members
from ._identity import as_json
from ._taps import noting_what_is_dropped

# The endings by which a tool says that it has not acted.
_REFUSALS = frozenset(["model_retry", "tool_failed", "approval_required"])
# Pydantic AI turns a tool's timeout into a `ModelRetry`, which only these words tell from the tool's own.
_TIMED_OUT = re.compile(r"Timed out after \S+ seconds\.")


@dataclass(frozen=True)
class Offered:
    """A tool as the agent offers it. Its own toolset knows it without any prefix."""

    name: str
    schema: object
    # The declared effects that the run has not offered so far: those that no function is named as, and the others.
    unknown: frozenset[str]
    hidden: frozenset[str]


offered: contextvars.ContextVar[Offered] = contextvars.ContextVar("onceward.offered")


@dataclass
class Reported:
    """An ending that is more than a result: one with events or queued messages, say, or a deferral."""

    payload: dict[str, Any]


class ToolCalls:
    def __init__(self, declared: ToolDeclarations | None) -> None:
        self._tools = Tools(declared, are_validated=True)
        self.recorded = frozenset(name for name, it in (declared or {}).items() if it is not None)
        self.inline = frozenset(declared or ()) - self.recorded
        self.effects, self.with_terms = self._tools.effects, self._tools.with_terms

    async def call(self, params: Any, work: Callable[[], Awaitable[Any]]) -> Any:
        """Returns the payload that `work` does, or did."""
        tool, call_id = offered.get(), params.ctx.tool_call_id or ""
        name = tool.name
        if name in self.inline:
            return await self._tools.call_async(name, call_id, {}, work)
        if name not in self.recorded and (missing := tool.unknown | (tool.hidden & {params.name})):
            refuse(
                f"tools declares {min(missing)!r}, which the agent has not offered, and the model calls {name!r}, "
                f"which is not declared. If one was meant for the other, correct it; if not, declare {name!r} too"
            )
        store = in_agent(name).drive.store

        def recordable(argument: object) -> object:
            try:
                encode(store, argument, name)
            except Invalid:
                return as_json(argument)
            # The tool is free to change its own.
            return copy.deepcopy(argument)

        async def attempt() -> object:
            with noting_what_is_dropped() as dropped:
                return _outcome(await work(), dropped.error)

        arguments = {key: recordable(it) for key, it in params.tool_args.items()}
        in_thread = not getattr(getattr(params, "tool", None), "is_async", True)
        schema = getattr(getattr(getattr(params, "tool", None), "call_func", None), "__self__", None)
        reply = next((it.timestamp.timestamp() for it in reversed(params.ctx.messages) if it.kind == "response"), None)
        try:
            with setting(is_required, params.ctx.tool_call_approved and name in self.with_terms):
                outcome = await self._tools.call_async(
                    name,
                    call_id,
                    arguments,
                    attempt,
                    tool.schema,
                    context=params.ctx.deps,
                    function=getattr(schema, "function", None),
                    in_thread=in_thread,
                    reply=reply,
                )
        except Declined as declined:
            return declined.payload
        except NOT_MADE as error:
            outcome = why_not_made(error)
        return outcome.payload if isinstance(outcome, Reported) else {"kind": "tool_return", "result": as_json(outcome)}


def _outcome(payload: dict[str, Any], error: Exception | None) -> object:
    where = current.get()
    if isinstance(where, InCall) and where.key is not None and payload["kind"] in _REFUSALS:
        # In these two cases it may have gone through, so the model must not be invited to try again.
        if _TIMED_OUT.fullmatch(payload.get("message", "")):
            raise TimeoutError(payload["message"])
        causes = list(_chain(error, set()))
        if unanswered := next(filter(_is_protocol_error, causes), None):
            raise ConnectionError(f"the MCP server gave no result: {unanswered}")
        # An MCP reply that is marked as an error is a result, as the tool may have got half way.
        if not any(map(_comes_from_mcp, causes)):
            raise Declined(payload)
    is_plain = payload["kind"] == "tool_return" and payload.keys() == {"kind", "result"}
    return payload["result"] if is_plain else Reported(payload)


def _chain(error: BaseException | None, seen: set[int]) -> Iterator[BaseException]:
    if error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        for it in (error.__cause__, error.__context__, *members(error)):
            yield from _chain(it, seen)


def _is_protocol_error(error: BaseException) -> bool:
    """By its name, as the `mcp` package may not be installed, and has spelt it in two ways."""
    return any(cls.__name__.lower() == "mcperror" for cls in type(error).__mro__)


def _comes_from_mcp(error: BaseException) -> bool:
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return bool(frames) and frames[-1].f_globals.get("__name__") == "pydantic_ai.mcp"

"""Middleware for `create_agent`, which makes its model calls steps and its tool calls effects."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias

from langchain.agents.middleware import AgentMiddleware, ModelRequest, ModelResponse, ToolCallRequest
from langchain_core.messages import messages_from_dict
from langchain_core.utils.function_calling import convert_to_openai_tool

from .._adapting import Declaration, ToolDeclarations
from .._context import refuse
from .._errors import IncompleteReply
from .._model_calls import ModelCalls, Request
from .._modes import complete
from .._step import step
from ._listener import Charger, listening
from ._models import NAME, prepared, request_to, write_messages
from ._tools import AsyncHandler, Handler, Outcome, ToolCalls
from ._views import identity

_Request: TypeAlias = ModelRequest[Any]
_Response: TypeAlias = ModelResponse[Any]

_MOST_PAUSES = 25


class OncewardMiddleware(AgentMiddleware[Any, Any, Any]):
    """Put it last, so that it is nearest to the model and the tools. The graph must be run through `durable`.

    Args:
        tools: `onceward.step` or `onceward.effect`, with any options, by the tools' names. The others are effects.
        model: The same for calls of the model.
    """

    def __init__(self, *, tools: ToolDeclarations | None = None, model: Declaration = step) -> None:
        self._tools, self._model = ToolCalls(tools, scopes=True), ModelCalls(NAME, model)

    def wrap_model_call(self, request: _Request, handler: Callable[[_Request], _Response]) -> _Response:
        async def ask(request: _Request) -> dict[str, Any]:
            def work() -> dict[str, Any]:
                with listening(Charger(sent)):
                    return _write(handler(request.override(model=prepared(request.model))))

            return self._model.call(_arguments(request), work, sent)

        _check_last(handler, "model")
        sent = _sent(request)
        return complete(_whole_turn(request, ask))

    async def awrap_model_call(
        self, request: _Request, handler: Callable[[_Request], Awaitable[_Response]]
    ) -> _Response:
        async def ask(request: _Request) -> dict[str, Any]:
            async def work() -> dict[str, Any]:
                with listening(Charger(sent)):
                    return _write(await handler(request.override(model=prepared(request.model))))

            return await self._model.call_async(_arguments(request), work, sent)

        _check_last(handler, "model")
        sent = _sent(request)
        return await _whole_turn(request, ask)

    def wrap_tool_call(self, request: ToolCallRequest, handler: Handler) -> Outcome:
        _check_last(handler, "tool")
        return self._tools.call(request, handler)

    async def awrap_tool_call(self, request: ToolCallRequest, handler: AsyncHandler) -> Outcome:
        _check_last(handler, "tool")
        return await self._tools.call_async(request, handler)


def _check_last(handler: object, kind: str) -> None:
    """Each middleware but the last is given a handler that one of LangChain's `_chain_…` functions has made."""
    if getattr(handler, "__qualname__", "").startswith("_chain_"):
        refuse(
            f"OncewardMiddleware is followed by a middleware that wraps {kind} calls, which could repeat or change a "
            "call without a record; put OncewardMiddleware last"
        )


def _arguments(request: _Request) -> dict[str, Any]:
    return {"messages": identity(it for it in [request.system_message, *request.messages] if it)}


def _sent(request: _Request) -> Request:
    tools = [it if isinstance(it, dict) else convert_to_openai_tool(it) for it in request.tools]
    return request_to(request.model, ({"tools": tools} if tools else {}) | request.model_settings)


def _write(response: _Response) -> dict[str, Any]:
    return {"messages": write_messages(response.result), "structured": response.structured_response}


async def _whole_turn(request: _Request, ask: Callable[[_Request], Awaitable[dict[str, Any]]]) -> _Response:
    """Anthropic may pause a long turn, which goes on if it is sent back. LangChain would take it for the answer."""
    said: list[Any] = []
    for _ in range(_MOST_PAUSES):
        reply = await ask(request.override(messages=[*request.messages, *said]))
        said += messages_from_dict(reply["messages"])
        if said[-1].response_metadata.get("stop_reason") != "pause_turn":
            return ModelResponse(said, reply["structured"])
    why = f"the model paused {_MOST_PAUSES} times in one turn, and has still not answered"
    raise IncompleteReply(why, "cut_off", "pause_turn", str(said[-1].text))

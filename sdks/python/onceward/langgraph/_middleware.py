"""Middleware for `create_agent`, which makes its model calls steps and its tool calls effects."""

import json
from collections.abc import Awaitable, Callable
from typing import Any

from langchain.agents.middleware import AgentMiddleware, ModelRequest, ModelResponse, ToolCallRequest
from langchain_core.messages import AIMessage, BaseMessage, ToolMessage, messages_from_dict, messages_to_dict
from langchain_core.utils.pydantic import model_json_schema
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.errors import GraphInterrupt, ParentCommand
from langgraph.types import Command
from pydantic import BaseModel, ValidationError

from .._adapting import DENIED, Declaration, Declined, Recorder, ToolDeclarations, Tools, charge, warn_once
from .._context import InCall, current
from .._errors import Denied
from .._step import step
from ._thread import as_text, from_text

_Outcome = ToolMessage | Command[Any]
_serde = JsonPlusSerializer()
# Marks a tool's recorded result that is not simply its text.
_OURS = "onceward.langgraph"


class OncewardMiddleware(AgentMiddleware[Any, Any, Any]):
    """Put it last, so that it is nearest to the model and the tools. The graph must be run through `durable`.

    Args:
        tools: `onceward.step` or `onceward.effect`, with any options, by the tools' names. The others are effects.
        model: The same for calls of the model.
    """

    def __init__(self, *, tools: ToolDeclarations | None = None, model: Declaration = step) -> None:
        self._tools, self._model = Tools(tools), Recorder("model", model, asks_model=True)

    def wrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], ModelResponse[Any]]
    ) -> ModelResponse[Any]:
        return _read_reply(self._model.call(_identity(request), lambda: _write_reply(handler(request))))

    async def awrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]]
    ) -> ModelResponse[Any]:
        async def ask() -> dict[str, Any]:
            return _write_reply(await handler(request))

        return _read_reply(await self._model.call_async(_identity(request), ask))

    def wrap_tool_call(self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], _Outcome]) -> _Outcome:
        call = _ToolCall(self._tools, request, handler)

        def work() -> Any:
            try:
                return call.write(handler(request))
            except (GraphInterrupt, ParentCommand) as control:
                return call.write(control)

        try:
            while (outcome := call.read(self._tools.call(*call.identity, work, call.schema))) is None:
                pass
        except Denied:
            return call.message(DENIED, status="error")
        except Declined as declined:
            return call.message(str(declined), status="error")
        return outcome

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[_Outcome]]
    ) -> _Outcome:
        call = _ToolCall(self._tools, request, handler)

        async def work() -> Any:
            try:
                return call.write(await handler(request))
            except (GraphInterrupt, ParentCommand) as control:
                return call.write(control)

        try:
            while (outcome := call.read(await self._tools.call_async(*call.identity, work, call.schema))) is None:
                pass
        except Denied:
            return call.message(DENIED, status="error")
        except Declined as declined:
            return call.message(str(declined), status="error")
        return outcome


def _identity(request: ModelRequest[Any]) -> dict[str, Any]:
    """Without the messages' ids, which LangGraph draws at random."""

    def essence(message: BaseMessage) -> dict[str, Any]:
        calls = message.tool_calls if isinstance(message, AIMessage) else None
        return {"role": message.type, "content": message.content} | ({"tool_calls": calls} if calls else {})

    return {"messages": [essence(it) for it in [request.system_message, *request.messages] if it]}


def _write_reply(response: ModelResponse[Any]) -> dict[str, Any]:
    for message in response.result:
        if isinstance(message, AIMessage) and (usage := message.usage_metadata):
            cached, model = usage.get("input_token_details", {}), message.response_metadata.get("model_name")
            charge(
                model,
                usage["input_tokens"],
                usage["output_tokens"],
                cached.get("cache_read") or 0,
                cached.get("cache_creation") or 0,
            )
    return {"messages": messages_to_dict(response.result), "structured": response.structured_response}


def _read_reply(reply: dict[str, Any]) -> ModelResponse[Any]:
    return ModelResponse(messages_from_dict(reply["messages"]), reply["structured"])


class _ToolCall:
    """A tool that calls `interrupt()` has returned, as far as the journal goes. Its next try is another call."""

    def __init__(self, tools: Tools, request: ToolCallRequest, handler: object) -> None:
        # The last middleware is given the tool node's own handler, and the others one that LangChain has made.
        if getattr(handler, "__module__", None) == "langchain.agents.factory":
            warn_once("OncewardMiddleware is not last, so what follows it can repeat an effect or hide a doubt")
        self._tool = request.tool
        tools.check(tool.name for tool in request.runtime.tools)
        self.identity = (request.tool_call["name"], request.tool_call["id"] or "", request.tool_call["args"])
        takes = request.tool.tool_call_schema if request.tool else {}
        self.schema = takes if isinstance(takes, dict) else model_json_schema(takes)
        self._interrupt: GraphInterrupt | None = None

    def message(self, content: str, status: str = "success") -> ToolMessage:
        return ToolMessage(content, name=self.identity[0], tool_call_id=self.identity[1], status=status)

    def write(self, outcome: _Outcome | GraphInterrupt | ParentCommand) -> Any:
        if isinstance(outcome, GraphInterrupt):
            self._interrupt = outcome
            return {_OURS: "interrupted"}
        if isinstance(outcome, ParentCommand):
            return {_OURS: "raised", "value": as_text(_serde.dumps_typed(outcome.args[0]))}
        if isinstance(outcome, ToolMessage) and outcome.status == "error":
            self._check_error(outcome.text)
        if (
            isinstance(outcome, ToolMessage)
            and isinstance(outcome.content, str)
            and outcome == self.message(outcome.content)
        ):
            return outcome.content
        return {_OURS: "returned", "value": as_text(_serde.dumps_typed(outcome))}

    def _check_error(self, words: str) -> None:
        """LangGraph blames the arguments for any `ValidationError`, even one that a tool raises after it has acted."""
        where = current.get()
        if isinstance(where, InCall) and where.key and words.startswith(f"Error invoking tool '{self.identity[0]}' "):
            if self._arguments_fit():
                raise ValueError("the tool raised a ValidationError, though its arguments fit")
            raise Declined({"message": words})

    def _arguments_fit(self) -> bool:
        schema = self._tool and self._tool.args_schema
        if self._tool and isinstance(schema, type) and issubclass(schema, BaseModel):
            try:
                schema.model_validate(self.identity[2])
            except ValidationError as error:
                injected = {(name,) for name in schema.model_fields if name not in self._tool.args}
                return all(problem["loc"][:1] in injected for problem in error.errors())
        return True

    def read(self, recorded: Any) -> _Outcome | None:
        """Returns nothing for an interrupt that has since been dealt with."""
        if self._interrupt:
            raise self._interrupt
        how = recorded.get(_OURS) if isinstance(recorded, dict) else None
        if how is None:
            return self.message(recorded if isinstance(recorded, str) else json.dumps(recorded, default=str))
        outcome: _Outcome | None = _serde.loads_typed(from_text(recorded["value"])) if "value" in recorded else None
        if how == "raised" and isinstance(outcome, Command):
            raise ParentCommand(outcome)
        return outcome

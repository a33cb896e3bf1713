"""The calls that a `ToolNode` makes, as recorded calls. `create_agent` has such a node too."""

import copy
import functools
import json
from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias, TypeVar

from langchain_core.messages import ToolMessage
from langchain_core.tools import BaseTool, StructuredTool, ToolException
from langchain_core.utils.pydantic import model_json_schema
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.errors import GraphInterrupt, ParentCommand
from langgraph.prebuilt import ToolNode
from langgraph.prebuilt.tool_node import ToolCallRequest
from langgraph.types import Command
from pydantic import BaseModel, ValidationError

from .._adapting import NOT_MADE, Declined, ToolDeclarations, Tools, why_not_made
from .._changes import collecting
from .._context import InCall, current, refuse
from .._errors import Invalid
from .._modes import AWAITING, BLOCKING, Mode, complete
from ._contexts import contexts, is_kept
from ._listener import Guard, is_decorated, listening
from ._thread import as_text, from_text

N = TypeVar("N", bound=ToolNode)
Outcome: TypeAlias = ToolMessage | Command[Any]
Handler: TypeAlias = Callable[[ToolCallRequest], Outcome]
AsyncHandler: TypeAlias = Callable[[ToolCallRequest], Awaitable[Outcome]]

_serde = JsonPlusSerializer()
# Marks a tool's recorded result that is not simply its text.
_OURS = "onceward.langgraph"


class ToolCalls:
    """Its two methods have the form of a `ToolNode`'s `wrap_tool_call` and `awrap_tool_call`.

    Without `scopes`, a tool that is declared `None` makes its calls in the node's own scope, as in a plain `ToolNode`.
    """

    def __init__(self, declared: ToolDeclarations | None, *, scopes: bool) -> None:
        self._tools, self._declared, self._scopes = Tools(declared), dict(declared or {}), scopes

    def _is_left_alone(self, request: ToolCallRequest) -> bool:
        name = request.tool_call["name"]
        try:
            self._tools.check(tool.name for tool in request.runtime.tools)
        except Invalid as error:
            refuse(str(error))
        if name not in self._declared:
            return is_decorated(request.tool)
        if self._declared[name] is not None and is_decorated(request.tool):
            refuse(f"{name} is declared in tools= and by a decorator; keep one of the two")
        return self._declared[name] is None and not self._scopes

    def call(self, request: ToolCallRequest, handler: Handler) -> Outcome:
        call = _ToolCall(request)

        def work() -> Any:
            try:
                return call.write(handler(call.request))
            except (GraphInterrupt, ParentCommand) as control:
                return call.write(control)

        async def record() -> Any:
            return self._tools.call(*call.identity, work, call.schema, context=request.runtime.context)

        with listening(call):
            try:
                return handler(request) if self._is_left_alone(request) else complete(call.make(BLOCKING, record))
            except NOT_MADE as error:
                return call.message(why_not_made(error), status="error")

    async def call_async(self, request: ToolCallRequest, handler: AsyncHandler) -> Outcome:
        call = _ToolCall(request)
        options: dict[str, Any] = {"context": request.runtime.context, "in_thread": _is_blocking(request.tool)}

        async def work() -> Any:
            try:
                return call.write(await handler(call.request))
            except (GraphInterrupt, ParentCommand) as control:
                return call.write(control)

        async def record() -> Any:
            return await self._tools.call_async(*call.identity, work, call.schema, **options)

        with listening(call):
            try:
                return await (handler(request) if self._is_left_alone(request) else call.make(AWAITING, record))
            except NOT_MADE as error:
                return call.message(why_not_made(error), status="error")


def _is_blocking(tool: Any) -> bool:
    return not tool.coroutine if hasattr(tool, "coroutine") else getattr(type(tool), "_arun", None) is BaseTool._arun


def durable_tool_node(node: N, declared: ToolDeclarations | None) -> N:
    """A copy of `node`. Any wrapper that the node already has stays outside the recorded call."""
    if hasattr(node, "_onceward"):
        raise Invalid("this ToolNode is already durable")
    calls, outer, async_outer = ToolCalls(declared, scopes=False), node._wrap_tool_call, node._awrap_tool_call

    def wrap(request: ToolCallRequest, handler: Handler) -> Outcome:
        inner = functools.partial(calls.call, handler=handler)
        return outer(request, inner) if outer else inner(request)

    async def wrap_async(request: ToolCallRequest, handler: AsyncHandler) -> Outcome:
        inner = functools.partial(calls.call_async, handler=handler)
        return await (async_outer(request, inner) if async_outer else inner(request))

    twin = copy.copy(node)
    vars(twin).update(func=twin._func, afunc=twin._afunc, _onceward=True)
    # A node that has only a blocking wrapper uses that in async code too.
    twin._wrap_tool_call, twin._awrap_tool_call = wrap, None if outer and not async_outer else wrap_async
    return twin


class _ToolCall(Guard):
    """A tool that calls `interrupt()` has returned, as far as the journal goes. Its next try is another call."""

    def __init__(self, request: ToolCallRequest) -> None:
        super().__init__(expected_tool=request.tool_call["name"])
        self.identity = (request.tool_call["name"], request.tool_call["id"] or "", request.tool_call["args"])
        self.request = request.override(tool=self._watched(request.tool)) if request.tool else request
        takes = request.tool.tool_call_schema if request.tool else {}
        self.schema = takes if isinstance(takes, dict) else model_json_schema(takes)
        self._interrupt: GraphInterrupt | None = None
        # What the tool raised, which LangChain or LangGraph may go on to put into words for the model.
        self._raised: BaseException | None = None

    def _watched(self, tool: BaseTool) -> BaseTool:
        """LangChain's MCP tools raise the same error for a server's reply, which is a result, and for a timeout or a
        lost connection, which is a doubt. Only the second kind has a cause."""
        coroutine = tool.coroutine if isinstance(tool, StructuredTool) else None
        if coroutine is None or not getattr(coroutine, "__module__", "").startswith("langchain.mcp"):
            return tool

        async def watched(**arguments: Any) -> Any:
            try:
                return await coroutine(**arguments)
            except ToolException as error:
                self._raised = error if error.__cause__ else None
                raise

        return tool.model_copy(update={"coroutine": watched, "handle_tool_error": tool.handle_tool_error or True})

    def on_tool_error(self, error: BaseException, *, run_id: Any, **_: Any) -> None:
        if run_id == self.tool_run:
            self._raised = error

    def message(self, content: str, status: str = "success") -> ToolMessage:
        return ToolMessage(content, name=self.identity[0], tool_call_id=self.identity[1], status=status)

    async def make(self, mode: Mode, record: Callable[[], Awaitable[Any]]) -> Outcome:
        with collecting(is_kept(self.request.runtime.context)) as changes:
            try:
                while (outcome := self.read(await record())) is None:
                    pass
                return outcome
            finally:
                if changes and (known := contexts.get()):
                    await known.note(mode, self.request.runtime.context, changes)

    def write(self, outcome: Outcome | GraphInterrupt | ParentCommand) -> Any:
        raised, self._raised = self._raised, None
        if isinstance(outcome, GraphInterrupt):
            self._interrupt = outcome
            return {_OURS: "interrupted"}
        if isinstance(outcome, ParentCommand):
            return {_OURS: "raised", "value": as_text(_serde.dumps_typed(outcome.args[0]))}
        if isinstance(outcome, ToolMessage) and outcome.status == "error":
            self._check_error(str(outcome.text), raised)
        if (
            isinstance(outcome, ToolMessage)
            and isinstance(outcome.content, str)
            and outcome == self.message(outcome.content)
        ):
            return outcome.content
        return {_OURS: "returned", "value": as_text(_serde.dumps_typed(outcome))}

    def _check_error(self, words: str, raised: BaseException | None) -> None:
        """An effect has done nothing if its arguments did not fit. After any other error it is in doubt."""
        where, tool = current.get(), self.request.tool
        if isinstance(where, InCall) and where.key and tool:
            if (isinstance(raised, ValidationError) or tool.handle_validation_error) and not self._arguments_fit(tool):
                raise Declined({"message": words})
            if raised:
                raise raised

    def _arguments_fit(self, tool: BaseTool) -> bool:
        """LangGraph blames the arguments for any `ValidationError`, even one that a tool raises after it has acted."""
        schema = tool.args_schema
        if isinstance(schema, type) and issubclass(schema, BaseModel):
            try:
                schema.model_validate(self.identity[2])
            except ValidationError as error:
                injected = {(name,) for name in schema.model_fields if name not in tool.args}
                return all(problem["loc"][:1] in injected for problem in error.errors())
        return True

    def read(self, recorded: Any) -> Outcome | None:
        """Returns nothing for an interrupt that has since been dealt with."""
        if self._interrupt:
            raise self._interrupt
        how = recorded.get(_OURS) if isinstance(recorded, dict) else None
        if how is None:
            return self.message(recorded if isinstance(recorded, str) else json.dumps(recorded, default=str))
        outcome: Outcome | None = _serde.loads_typed(from_text(recorded["value"])) if "value" in recorded else None
        if how == "raised" and isinstance(outcome, Command):
            raise ParentCommand(outcome)
        return outcome

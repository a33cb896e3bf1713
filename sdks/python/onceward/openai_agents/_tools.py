"""Tool calls as steps and effects, and their approvals as questions.

The SDK turns a tool's exception or timeout into words for the model. Inside an effect that would hide a doubt, so both
are let through there, and only an error that has been recorded is put into words.
"""

import contextlib
import copy
import inspect
import json
from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import Any, TypeAlias

from agents import (
    CodeInterpreterTool,
    FileSearchTool,
    FunctionTool,
    HostedMCPTool,
    ImageGenerationTool,
    ModelBehaviorError,
    Tool,
    ToolOriginType,
    ToolSearchTool,
    ToolTimeoutError,
    UserError,
    WebSearchTool,
)
from agents.tool import (
    get_function_tool_origin,
    invoke_function_tool,
    maybe_invoke_function_tool_failure_error_function,
    set_function_tool_failure_error_function,
)
from agents.tool_context import ToolContext
from pydantic_core import to_jsonable_python

from .._adapting import NOT_MADE, Declaration, ToolDeclarations, Tools, setting, why_not_made
from .._approvals import is_required
from .._clients import Json
from .._context import InCall, current
from .._denials import ask_approval
from .._effect import effect
from .._errors import Invalid, OncewardError
from .._tool_defaults import with_defaults
from .._values import encode
from .._verdicts import needs_approval

_Work: TypeAlias = Callable[[], Awaitable[Any]]
_Record: TypeAlias = Callable[[ToolContext[Any], Json, _Work], Awaitable[Any]]

# The provider runs these inside a request.
_HOSTED = (HostedMCPTool, WebSearchTool, FileSearchTool, CodeInterpreterTool, ImageGenerationTool, ToolSearchTool)
_MISFIT = "Invalid JSON input for tool"


def comes_from(tool: Tool, source: ToolOriginType) -> bool:
    origin = get_function_tool_origin(tool) if isinstance(tool, FunctionTool) else None
    return origin is not None and origin.type == source


def _is_retried(tool: FunctionTool) -> bool:
    server = getattr(tool, "_mcp_server_ref", None)
    return bool(server and getattr(server(), "max_retry_attempts", 0))


@contextlib.contextmanager
def own_errors() -> Iterator[None]:
    """The runner wraps whatever a tool raises. `Cancelled` and the like must reach the agent as they are."""
    try:
        yield
    except UserError as error:
        if isinstance(error.__cause__, OncewardError):
            raise error.__cause__ from None
        raise


def _sparing(name: str, declaration: Declaration) -> Declaration:
    """Arguments that do not fit never reach the tool's function, and so leave no doubt."""

    def misfit(error: Exception) -> bool:
        said = str(error).partition(":")[0]
        return isinstance(error, ModelBehaviorError) and said == f"{_MISFIT} {name.rpartition('.')[2]}"

    def declare(function: Any) -> Any:
        declared = declaration(function) if callable(declaration) else None
        if definition := getattr(declared, "_definition", None):
            fails = definition.fails
            definition.fails = lambda error: misfit(error) or fails(error)
        return declared

    return declare


def _check_hosted(server: HostedMCPTool) -> None:
    if server.on_approval_request is None and server.tool_config.get("require_approval") != "never":
        raise Invalid(
            f"the hosted MCP server {server.tool_config['server_label']} would interrupt the run for approvals; give "
            'it require_approval="never", or an on_approval_request that asks with onceward.aio.ask'
        )


class Toolbox:
    """The declarations for an agent and for those that it hands off to."""

    def __init__(self, declared: ToolDeclarations | None) -> None:
        if isinstance(declared, Mapping):
            declared = {name: None if it is None else _sparing(name, it) for name, it in declared.items()}
        self.declared = Tools(declared)
        self._by_name = dict.fromkeys(declared or {}, self.declared)
        self.names = frozenset(self._by_name)

    def convert(self, tool: Tool) -> Tool:
        if isinstance(tool, HostedMCPTool):
            _check_hosted(tool)
        if isinstance(tool, _HOSTED):
            return tool
        if not isinstance(tool, FunctionTool):
            raise Invalid(f"a {type(tool).__name__} cannot be made durable; give the agent a function tool instead")
        name = tool.qualified_name
        if comes_from(tool, ToolOriginType.AGENT_AS_TOOL):
            if not isinstance(tool.on_invoke_tool, _Invoker):
                raise Invalid(f"the agent behind {name} would not be durable; make it with durable(agent).as_tool(…)")
            if name in self.names:
                raise Invalid(f"tools declares {name!r}, an agent that records its own calls; declare its tools on it")
        if isinstance(tool.on_invoke_tool, _Invoker):
            return tool
        if _is_retried(tool):
            raise Invalid(
                f"the MCP server of {name} has max_retry_attempts, and would repeat a call that may have happened; "
                "leave that at 0, and declare onceward.step(retries=…) for tools that are safe to repeat"
            )
        if name not in self._by_name:
            self._by_name[name] = Tools({name: _sparing(name, effect)})

        in_thread = getattr(tool.on_invoke_tool, "__agents_sync_function_tool__", False)
        options: dict[str, Any] = {"in_thread": in_thread, "function": getattr(tool, "__wrapped__", None)}

        def record(context: ToolContext[Any], arguments: Json, work: _Work) -> Awaitable[Any]:
            call = name, context.tool_call_id, arguments, work, tool.params_json_schema
            reply = to_jsonable_python(context.turn_input, fallback=str) if context.context is not None else None
            return self._by_name[name].call_async(*call, context=context.context, reply=reply, **options)

        return intercepted(tool, record, has_terms=name in self.declared.with_terms)


def intercepted(tool: FunctionTool, record: _Record, *, has_terms: bool = False) -> FunctionTool:
    """A copy of `tool` whose calls go through `record`, and about which the runner decides nothing."""
    outer = set_function_tool_failure_error_function(copy.copy(tool), None)
    outer.on_invoke_tool, outer.needs_approval, outer.timeout_seconds = _Invoker(tool, record, has_terms), False, None
    return outer


class _Invoker:
    def __init__(self, tool: FunctionTool, record: _Record, has_terms: bool) -> None:
        self._tool, self._record, self._has_terms = tool, record, has_terms
        self._raising = set_function_tool_failure_error_function(copy.copy(tool), None)
        self._raising.timeout_behavior = "raise_exception"

    async def __call__(self, context: ToolContext[Any], text: str) -> Any:
        try:
            arguments = self._parse(text)
            is_gated = await self._needs_approval(context, arguments, text)
            if is_gated and not self._has_terms:
                shown = with_defaults(arguments, self._tool.params_json_schema)
                if denial := await ask_approval(self._tool.qualified_name, context.tool_call_id, {"arguments": shown}):
                    return denial
            with own_errors(), setting(is_required, is_gated and self._has_terms):
                return await self._record(context, arguments, lambda: self._work(context, text))
        except NOT_MADE as error:
            return why_not_made(error)
        except OncewardError:
            raise
        except Exception as error:
            words = await self._explain(context, error)
            if words is None:
                raise
            return words

    def _parse(self, text: str) -> Json:
        with contextlib.suppress(ValueError):
            if isinstance(arguments := json.loads(text or "{}"), dict):
                # The SDK checks this of an MCP tool only inside the call, where it would leave a doubt.
                required = self._tool.params_json_schema.get("required") or []
                is_lax = comes_from(self._tool, ToolOriginType.MCP) and not self._tool.strict_json_schema
                if is_lax and (missing := [it for it in required if it not in arguments]):
                    raise ModelBehaviorError(f"{_MISFIT} {self._tool.name}: it lacks {', '.join(missing)}")
                return arguments
        raise ModelBehaviorError(f"{_MISFIT} {self._tool.name}")

    async def _needs_approval(self, context: ToolContext[Any], arguments: Json, text: str) -> bool:
        rule = self._tool.needs_approval
        if not callable(rule):
            return needs_approval(rule, self._tool.qualified_name)
        # As in the SDK, the rule is not trusted with arguments that the function would get in another form.
        prepare = getattr(self._tool.on_invoke_tool, "prepare_arguments", None)
        if prepare and (prepared := prepare(text, self._tool.name)) and not prepared.unchanged:
            return True
        answer = await _settled(rule(context, copy.deepcopy(arguments), context.tool_call_id))
        return needs_approval(answer, self._tool.qualified_name)

    async def _work(self, context: ToolContext[Any], text: str) -> Any:
        where = current.get()
        result = await invoke_function_tool(function_tool=self._raising, context=context, arguments=text)
        if not isinstance(where, InCall):
            return result
        try:
            encode(where.drive.store, result, "the result")
        except Invalid:
            # This is all that the model would have seen of it.
            return str(result)
        return result

    async def _explain(self, context: ToolContext[Any], error: Exception) -> Any:
        """What the tool has the model told about `error`, if anything."""
        tool = self._tool
        if not isinstance(error, ToolTimeoutError):
            return await maybe_invoke_function_tool_failure_error_function(
                function_tool=tool, context=context, error=error
            )
        if tool.timeout_behavior == "raise_exception":
            return None
        return (
            await _settled(tool.timeout_error_function(context, error)) if tool.timeout_error_function else str(error)
        )


async def _settled(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value

"""Each operation that Pydantic AI wants recorded, as a step or an effect."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic_ai import durable_exec as durable
from pydantic_ai.exceptions import ModelAPIError, ModelHTTPError
from pydantic_ai.messages import ModelResponse

from .._adapting import Declaration, Recorder, charge
from .._context import InCall, current
from .._costs import price
from .._effect import effect
from .._errors import Invalid
from .._step import step
from ._identity import identity, settings
from ._tools import ToolCalls

_WORKSPACE_READS = frozenset(["ensure", "exists", "list_dir", "read_bytes", "realpath", "stat"])


class Backend(durable.DurableOperationBackend[None]):
    """Not a `CallableOperationBackend`, which shows its engine neither an operation's parameters nor its result."""

    def __init__(self, agent: str, model: Declaration, tools: ToolCalls, has_handler: bool) -> None:
        self._namer = durable.JournalOperationNamer(agent)
        self._model = Recorder(f"{agent}.model", model, asks_model=True)
        self._tools, self._has_handler = tools, has_handler
        self._recorders: dict[str, Recorder] = {}
        self.toolset_ids: set[str] = set()

    def bind(self, operation: durable.DurableOperation[Any, Any, Any]) -> durable.BoundDurableOperation[Any, Any, Any]:
        if isinstance(operation.operation_id, durable.ToolsetCallToolId):
            self.toolset_ids.add(operation.operation_id.toolset_id)
        return _Bound(self, operation)

    def config_for_tool(self, operation: object, *, tool: object | None, tool_name: str) -> None:
        """Options are in the declarations."""

    def registrations(self) -> Sequence[Callable[..., object]]:
        return ()

    async def record(self, id: durable.DurableOperationId, params: Any, work: Callable[[], Awaitable[Any]]) -> Any:
        match id:
            case durable.ToolsetCallToolId():
                return await self._tools.call(params.ctx.tool_call_id or "", params.tool_args, work)
            case durable.ModelRequestId() | durable.ModelCompactMessagesId():
                return await self._ask_model(_request(id.model_name, params), work)
            case durable.EventStreamHandlerId() if not self._has_handler:
                return None
        name = self._namer.operation_name(id)
        if isinstance(params, durable.WorkspaceCallParams) and params.call.method not in _WORKSPACE_READS:
            changed = await self._recorder(f"{name}:{params.call.method}", effect).call_async(_subject(params), work)
            # A person who settles a doubt about a write has no result to give.
            return changed or {}
        # Tools are listed, with no arguments, before each request of a run however long.
        return await self._recorder(name, step(max_repeats=None)).call_async(_subject(params), work)

    def _recorder(self, name: str, declaration: Declaration) -> Recorder:
        return self._recorders.get(name) or self._recorders.setdefault(name, Recorder(name, declaration))

    async def _ask_model(self, request: dict[str, Any], work: Callable[[], Awaitable[Any]]) -> Any:
        try:
            return await self._model.call_async(request, work)
        except ModelAPIError as error:
            # An HTTP error has the name of its category, and so is rebuilt as that, which HTTP handlers do not catch.
            if not isinstance(error, ModelHTTPError) and (status := getattr(error, "status_code", None)):
                category: Any = type(error)
                # An application's own class is no category, and was rebuilt as itself.
                with contextlib.suppress(TypeError):
                    error.__class__ = type(ModelHTTPError.for_category(category, status_code=status, model_name=""))
            raise


@dataclass
class _Bound(durable.BoundDurableOperation[Any, Any, Any]):
    _backend: Backend
    _operation: durable.DurableOperation[Any, Any, Any]

    @property
    def operation(self) -> durable.DurableOperation[Any, Any, Any]:
        return self._operation

    async def __call__(self, params: Any, *, config: object | None = None) -> Any:
        id, codec = self._operation.operation_id, self._operation.result_codec

        async def work() -> object:
            if isinstance(current.get(), InCall):
                # Timeouts work by cancelling the current task, which that of a call with a `timeout` would ignore.
                with durable.durable_unit_scope():
                    result = await asyncio.ensure_future(self._operation.handler(params))
            else:
                # A tool that is declared as `None` is no unit, and what it calls must be recorded.
                result = await self._operation.handler(params)
            if isinstance(id, durable.ModelRequestId | durable.ModelCompactMessagesId):
                _charge(id.model_name, result if isinstance(result, ModelResponse) else result.response)
            return codec.dump(result)

        return codec.load(await self._backend.record(id, params, work))


def _request(model: str | None, params: Any) -> dict[str, Any]:
    request, extra = params, {}
    if isinstance(params, durable.ModelCompactMessagesParams):
        request, extra = params.request_context, {"compacting": params.instructions}
    return {
        "model": model,
        "messages": identity(request.messages),
        "settings": settings(request.model_settings),
        "parameters": identity(request.model_request_parameters) | extra,
    }


def _subject(params: object) -> dict[str, Any]:
    if isinstance(params, durable.ModelRequestParams):
        return _request(params.model_id, params)
    if isinstance(params, durable.EventStreamHandlerParams):
        # An event has timings and random ids, and its handler has no result that could go to the wrong one.
        return {"event": params.event.event_kind}
    if isinstance(params, durable.ToolsetCallToolParams | durable.DynamicToolsetCallToolParams):
        return {"tool": params.name, "arguments": identity(params.tool_args)}
    return dict(identity(params))


def _charge(asked: str, response: ModelResponse) -> None:
    """By the model that answered, which may be a fallback. If its name has no price, by the one that was asked."""
    model, usage = response.model_name or asked, response.usage
    try:
        price(model)
    except Invalid:
        model = asked
    charge(model, usage.input_tokens, usage.output_tokens, usage.cache_read_tokens, usage.cache_write_tokens)

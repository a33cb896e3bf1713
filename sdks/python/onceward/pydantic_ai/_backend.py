"""Each operation that Pydantic AI wants recorded, as a step or an effect."""

import asyncio
import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic_ai import durable_exec as durable
from pydantic_ai.exceptions import ModelAPIError, ModelHTTPError
from pydantic_ai.messages import ModelResponse

from .._adapting import Declaration, Recorder
from .._changes import watching_async
from .._context import InCall, current
from .._effect import effect
from .._model_calls import ModelCalls
from .._step import step
from ._identity import identity, settings
from ._models import Asking
from ._stamps import advance_to
from ._taps import noting_what_is_dropped
from ._tools import ToolCalls

_WORKSPACE_READS = frozenset(["ensure", "exists", "list_dir", "read_bytes", "realpath", "stat"])


class Backend(durable.DurableOperationBackend[None]):
    """Not a `CallableOperationBackend`, which shows its engine neither an operation's parameters nor its result."""

    def __init__(self, agent: str, model: Declaration, tools: ToolCalls, has_handler: bool) -> None:
        self._namer = durable.JournalOperationNamer(agent)
        self._model = ModelCalls(f"{agent}.model", model)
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

    async def record(self, operation: durable.DurableOperation[Any, Any, Any], params: Any) -> Any:
        """Returns the operation's result as JSON."""
        id = operation.operation_id

        async def work() -> object:
            return operation.result_codec.dump(await _perform(operation, params))

        match id:
            case durable.ToolsetCallToolId():
                return await self._tools.call(params, work)
            case durable.ModelRequestId() | durable.ModelCompactMessagesId():
                return await self._ask_model(operation, id.model_name, params)
            case durable.EventStreamHandlerId() if not self._has_handler:
                return None
        name = self._namer.operation_name(id)
        if isinstance(params, durable.WorkspaceCallParams) and params.call.method not in _WORKSPACE_READS:
            changed = await self._recorder(f"{name}:{params.call.method}", effect).call_async(_subject(params), work)
            # A person who settles a doubt about a write has no result to give.
            return changed or {}
        # Tools are listed, with no arguments, before each request of a run however long.
        record = functools.partial(self._recorder(name, step(max_repeats=None)).call_async, _subject(params))
        return await watching_async(name, "", _deps(params), record, work)

    def _recorder(self, name: str, declaration: Declaration) -> Recorder:
        return self._recorders.get(name) or self._recorders.setdefault(name, Recorder(name, declaration))

    async def _ask_model(self, operation: durable.DurableOperation[Any, Any, Any], model: str, params: Any) -> Any:
        asking = Asking(model, params)

        async def work() -> object:
            with noting_what_is_dropped() as dropped:
                result = await _perform(operation, asking.params())
            asking.answered(operation.operation_id, _response(result), dropped.total_tokens)
            return operation.result_codec.dump(result)

        record = functools.partial(self._model.call_async, _request(model, params), request=asking.request())
        try:
            # The handler of a stream's events runs inside the request.
            return await watching_async(
                "the event handler", "", _deps(params) if self._has_handler else None, record, work
            )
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
        result = self._operation.result_codec.load(await self._backend.record(self._operation, params))
        if isinstance(self._operation.operation_id, durable.ModelRequestId | durable.ModelCompactMessagesId):
            advance_to(_response(result))
        return result


async def _perform(operation: durable.DurableOperation[Any, Any, Any], params: Any) -> Any:
    if not isinstance(current.get(), InCall):
        # A tool that is declared as `None` is no unit, and what it calls must be recorded.
        return await operation.handler(params)
    # Timeouts work by cancelling the current task, which that of a call with a `timeout` would ignore.
    with durable.durable_unit_scope():
        return await asyncio.ensure_future(operation.handler(params))


def _response(result: Any) -> ModelResponse:
    return result if isinstance(result, ModelResponse) else result.response


def _deps(params: object) -> object:
    return getattr(getattr(params, "ctx", None) or getattr(params, "run_context", None), "deps", None)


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

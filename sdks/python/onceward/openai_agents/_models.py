"""Requests to a model as recorded calls."""

import contextlib
import copy
import dataclasses
import itertools
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Iterator, Mapping
from typing import Any, cast

from agents import (
    AgentOutputSchemaBase,
    FunctionTool,
    Handoff,
    HostedMCPTool,
    ItemHelpers,
    Model,
    ModelBehaviorError,
    ModelProvider,
    ModelResponse,
    ModelRetryAdvice,
    ModelRetryAdviceRequest,
    ModelSettings,
    ModelTracing,
    Tool,
    TResponseInputItem,
)
from agents.items import TResponseStreamEvent
from agents.models._retry_runtime import provider_managed_retries_disabled, websocket_pre_event_retries_disabled
from pydantic_core import to_jsonable_python

from .. import _hosted
from .._clients import Json
from .._context import refuse
from .._executing import emit
from .._model_calls import ModelCalls, Request, is_effect
from ._replies import Reply

# These may hold credentials, or a cache key that is new in each process, or say only how a request is sent.
_UNRECORDED = frozenset(["extra_headers", "extra_query", "extra_body", "extra_args", "retry", "timeout"])


class DurableProvider(ModelProvider):
    """For agents that only name their models."""

    def __init__(self, provider: ModelProvider, calls: ModelCalls) -> None:
        self._provider: ModelProvider = provider._provider if isinstance(provider, DurableProvider) else provider
        self._calls = calls

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_provider"), name)

    def get_model(self, model_name: str | None) -> Model:
        return DurableModel(self._provider.get_model(model_name), self._calls, model_name)

    async def aclose(self) -> None:
        await self._provider.aclose()


class DurableModel(Model):
    def __init__(self, model: Model, calls: ModelCalls, name: str | None = None) -> None:
        self._model: Model = model._model if isinstance(model, DurableModel) else model
        self._calls = calls
        self._name = own if isinstance(own := getattr(model, "model", None), str) else name

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_model"), name)

    def get_default_model_settings(self) -> ModelSettings | None:
        return self._model.get_default_model_settings()

    def get_retry_advice(self, request: ModelRetryAdviceRequest) -> ModelRetryAdvice | None:
        return self._model.get_retry_advice(request)

    async def close(self) -> None:
        await self._model.close()

    # The base class has these two, so `__getattr__` would not pass them on.
    def _get_request_settings(self, settings: ModelSettings, **options: Any) -> ModelSettings:
        return self._model._get_request_settings(settings, **options)

    async def _cleanup_on_run_end(self, owner: object) -> None:
        await self._model._cleanup_on_run_end(owner)

    async def get_response(
        self,
        system_instructions: str | None,
        input: str | list[TResponseInputItem],
        model_settings: ModelSettings,
        tools: list[Tool],
        output_schema: AgentOutputSchemaBase | None,
        handoffs: list[Handoff],
        tracing: ModelTracing,
        **context: Any,
    ) -> ModelResponse:
        given = (system_instructions, input, model_settings, tools, output_schema, handoffs)

        arguments, request = self._arguments(*given, context), self._request(model_settings, tools, input, context)

        async def work() -> ModelResponse:
            with self._sending(arguments, request) as reply:
                response = await reply.model.get_response(*given, tracing, **context)
            reply.judge(response)
            for text in filter(None, map(ItemHelpers.extract_text, response.output)):
                emit(text)
            return response

        response = await self._calls.call_async(arguments, work, request)
        _renumber(response.output, arguments["input"])
        return response

    async def stream_response(
        self,
        system_instructions: str | None,
        input: str | list[TResponseInputItem],
        model_settings: ModelSettings,
        tools: list[Tool],
        output_schema: AgentOutputSchemaBase | None,
        handoffs: list[Handoff],
        tracing: ModelTracing,
        **context: Any,
    ) -> AsyncIterator[TResponseStreamEvent]:
        if model_settings.include_usage is None:
            model_settings = dataclasses.replace(model_settings, include_usage=True)
        given = (system_instructions, input, model_settings, tools, output_schema, handoffs)

        arguments, request = self._arguments(*given, context), self._request(model_settings, tools, input, context)

        async def work() -> list[Any]:
            async with contextlib.AsyncExitStack() as stack:
                reply = stack.enter_context(self._sending(arguments, request))
                stream = reply.model.stream_response(*given, tracing, **context)
                if isinstance(stream, AsyncGenerator):
                    stack.push_async_callback(stream.aclose)
                async for event in stream:
                    # The SDK goes on filling in the objects that it has already sent.
                    reply.events.append(event := copy.deepcopy(event))
                    if event.type == "response.output_text.delta" and event.delta:
                        emit(event.delta)
                    # A response repeats the tools of its request, with their tokens.
                    if request.acts and hasattr(event, "response"):
                        event.response.tools = []
            reply.judge(None)
            return reply.events

        events = await self._calls.call_async(arguments | {"stream": True}, work, request)
        items = [it.item for it in events if hasattr(it, "item")]
        items += [item for it in events for item in getattr(getattr(it, "response", None), "output", None) or []]
        _renumber(items, arguments["input"])
        for event in events:
            yield event

    @contextlib.contextmanager
    def _sending(self, arguments: Json, request: Request) -> Iterator[Reply]:
        """If the request is part of an effect, nothing may send it a second time."""
        if request.acts and not any(cls.__module__.startswith("agents.") for cls in _own_classes(self._model)):
            refuse(
                f"the request has {request.acts}, and a {type(self._model).__name__} may send it again by itself; "
                "use one of the SDK's own models"
            )
        reply = Reply(self._model, arguments)
        with contextlib.ExitStack() as stack:
            if is_effect():
                stack.enter_context(provider_managed_retries_disabled(True))
                stack.enter_context(websocket_pre_event_retries_disabled(True))
            try:
                yield reply
            except ModelBehaviorError as error:
                reply.judge(error)
                raise

    def _request(self, settings: ModelSettings, tools: list[Tool], input: object, context: Json) -> Request:
        extras = [it for it in (settings.extra_args, settings.extra_body) if isinstance(it, Mapping)]
        body: Json = {"conversation": context.get("conversation_id"), "input": input}
        body["hosted"] = [getattr(it, "tool_config", None) for it in tools]
        body |= {name: it for extra in extras for name, it in extra.items()}
        limit = settings.max_tokens or body.get("max_completion_tokens") or body.get("max_output_tokens")
        more_bytes = sum(len(str(it)) for it in extras)
        return Request(self._name, None, limit, more_bytes, _hosted.acts(body), _hosted.makes_images(body))

    def _arguments(
        self,
        instructions: str | None,
        input: str | list[TResponseInputItem],
        settings: ModelSettings,
        tools: list[Tool],
        output: AgentOutputSchemaBase | None,
        handoffs: list[Handoff],
        context: Json,
    ) -> Json:
        """What a call is identified by."""
        chosen = {it.name: getattr(settings, it.name) for it in dataclasses.fields(settings)}
        request = context | {
            "model": self._name,
            "instructions": instructions,
            "settings": {name: it for name, it in chosen.items() if it is not None and name not in _UNRECORDED},
            "tools": dict(map(_described, tools)),
            "handoffs": {it.tool_name: [it.tool_description, it.input_json_schema] for it in handoffs},
            "output": None if output is None or output.is_plain_text() else output.json_schema(),
        }
        plain = to_jsonable_python({name: it for name, it in request.items() if it} | {"input": input})
        return cast(Json, _hosted.without_secrets(plain))


def _own_classes(model: Model) -> list[type]:
    return [cls for cls in type(model).__mro__ if cls is not Model]


def _described(tool: Tool) -> tuple[str, Any]:
    if isinstance(tool, FunctionTool):
        return tool.qualified_name, [tool.description, tool.params_json_schema]
    if isinstance(tool, HostedMCPTool):
        return f"{tool.name} {tool.tool_config['server_label']}", dict(tool.tool_config)
    return tool.name, None


def _renumber(items: Iterable[Any], history: str | list[Json]) -> None:
    """Some providers use a call's id again in a later reply. The runner would refuse that call, or drop it."""
    taken = set() if isinstance(history, str) else {it.get("call_id") for it in history}
    for item in items:
        if getattr(item, "type", None) == "function_call" and item.call_id in taken:
            item.call_id = next(id for n in itertools.count(2) if (id := f"{item.call_id}_{n}") not in taken)

"""Model calls as steps."""

import contextlib
import copy
import dataclasses
import itertools
from collections.abc import AsyncGenerator, AsyncIterator, Iterable
from typing import Any, cast

from agents import (
    AgentOutputSchemaBase,
    FunctionTool,
    Handoff,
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
from pydantic_core import to_jsonable_python

from .._adapting import Declaration, Recorder, charge, warn_once
from .._clients import Json, ceiling, free_if_refused, model_recorder
from .._costs import Cost
from .._executing import emit

# These may hold credentials, or a cache key that is new in each process, or say only how a request is sent.
_UNRECORDED = frozenset(["extra_headers", "extra_query", "extra_body", "extra_args", "retry", "timeout"])
_ENDINGS = ("response.completed", "response.incomplete", "response.failed", "response.error", "error")


def requests(declaration: Declaration) -> Recorder:
    def cost(**request: Any) -> Cost:
        return ceiling(request.get("model"), request, request.get("settings", {}).get("max_tokens"))

    return model_recorder("openai_agents.model", declaration, cost)


class DurableProvider(ModelProvider):
    """For agents that only name their models."""

    def __init__(self, provider: ModelProvider, recorder: Recorder) -> None:
        self._provider: ModelProvider = provider._provider if isinstance(provider, DurableProvider) else provider
        self._recorder = recorder

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_provider"), name)

    def get_model(self, model_name: str | None) -> Model:
        return DurableModel(self._provider.get_model(model_name), self._recorder, model_name)

    async def aclose(self) -> None:
        await self._provider.aclose()


class DurableModel(Model):
    def __init__(self, model: Model, recorder: Recorder, name: str | None = None) -> None:
        self._model: Model = model._model if isinstance(model, DurableModel) else model
        self._recorder = recorder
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

        async def work() -> ModelResponse:
            with free_if_refused():
                response = await self._model.get_response(*given, tracing, **context)
            self._charge(response.usage)
            for text in filter(None, map(ItemHelpers.extract_text, response.output)):
                emit(text)
            return response

        request = self._request(*given, context)
        response = await self._recorder.call_async(request, work)
        _renumber(response.output, request["input"])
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

        async def work() -> list[Any]:
            events: list[Any] = []
            stream = self._model.stream_response(*given, tracing, **context)
            async with contextlib.AsyncExitStack() as stack:
                if isinstance(stream, AsyncGenerator):
                    stack.push_async_callback(stream.aclose)
                stack.enter_context(free_if_refused())
                async for event in stream:
                    # The SDK goes on filling in the objects that it has already sent.
                    events.append(copy.deepcopy(event))
                    if event.type == "response.output_text.delta" and event.delta:
                        emit(event.delta)
            ending = next((it for it in reversed(events) if it.type in _ENDINGS), None)
            if ending is None:
                raise ModelBehaviorError("The model's reply was cut short.")
            self._charge(getattr(getattr(ending, "response", None), "usage", None))
            return events

        request = self._request(*given, context)
        events = await self._recorder.call_async(request | {"stream": True}, work)
        items = [it.item for it in events if hasattr(it, "item")]
        items += [item for it in events for item in getattr(getattr(it, "response", None), "output", None) or []]
        _renumber(items, request["input"])
        for event in events:
            yield event

    def _request(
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
        if context.get("conversation_id"):
            warn_once("a request that is repeated after a crash is added to its conversation at the provider twice")
        chosen = {it.name: getattr(settings, it.name) for it in dataclasses.fields(settings)}
        request = context | {
            "model": self._name,
            "instructions": instructions,
            "settings": {name: it for name, it in chosen.items() if it is not None and name not in _UNRECORDED},
            "tools": dict(map(_described, tools)),
            "handoffs": {it.tool_name: [it.tool_description, it.input_json_schema] for it in handoffs},
            "output": None if output is None or output.is_plain_text() else output.json_schema(),
        }
        return cast(Json, to_jsonable_python({name: it for name, it in request.items() if it} | {"input": input}))

    def _charge(self, usage: Any) -> None:
        # Where a provider gives no usage the SDK makes up zeros, and the ceiling should stand.
        if usage and (usage.input_tokens or usage.output_tokens):
            cached = (getattr(usage.input_tokens_details, it, 0) or 0 for it in ("cached_tokens", "cache_write_tokens"))
            charge(self._name, usage.input_tokens, usage.output_tokens, *cached)


def _described(tool: Tool) -> tuple[str, Any]:
    if isinstance(tool, FunctionTool):
        return tool.qualified_name, [tool.description, tool.params_json_schema]
    return tool.name, None


def _renumber(items: Iterable[Any], history: str | list[Json]) -> None:
    """Some providers use a call's id again in a later reply. The runner would refuse that call, or drop it."""
    taken = set() if isinstance(history, str) else {it.get("call_id") for it in history}
    for item in items:
        if getattr(item, "type", None) == "function_call" and item.call_id in taken:
            item.call_id = next(id for n in itertools.count(2) if (id := f"{item.call_id}_{n}") not in taken)

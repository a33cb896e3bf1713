"""Requests to LangChain's chat models, as recorded calls."""

import functools
from collections.abc import AsyncIterator, Iterator, Mapping
from typing import Any, TypeVar, cast

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage, messages_from_dict, messages_to_dict
from langchain_core.outputs import ChatGeneration, LLMResult
from langchain_core.runnables import RunnableBinding

from .._adapting import Declaration, in_model_call
from .._context import refuse
from .._model_calls import ModelCalls, Request, is_effect
from ._listener import Charger, cannot_send_once, listening
from ._views import identity, request_from

M = TypeVar("M", bound=BaseChatModel)

NAME = "model"
_FOR_CALLBACKS = ("tags", "metadata", "run_name", "run_id")
# The attributes in which the integrations for OpenAI and Anthropic hold their clients.
_OPENAI_CLIENTS = {"root_client": "client", "root_async_client": "async_client"}
_ANTHROPIC_CLIENTS = ("_client", "_async_client")


def request_to(model: Any, options: Mapping[str, Any]) -> Request:
    """What `model` would send. A wrapper, such as `with_fallbacks`, answers for the model that it tries first."""
    if isinstance(model, RunnableBinding):
        return request_to(model.bound, {**model.kwargs, **options})
    if not hasattr(model, "_get_invocation_params"):
        return Request(None)
    parameters = {"mcp_servers": getattr(model, "mcp_servers", None)} | model._get_invocation_params(**options)
    request = request_from(parameters, model._get_ls_params(**options))
    if request.acts and not (isinstance(model, BaseChatModel) and _can_send_once(model)):
        refuse(cannot_send_once(request))
    return request


def prepared(model: Any) -> Any:
    """The model to call, from inside a recorded call."""
    if isinstance(model, RunnableBinding):
        return model.model_copy(update={"bound": prepared(model.bound)})
    if not isinstance(model, BaseChatModel):
        return model
    # LangChain asks for the usage of a stream only from OpenAI's own address.
    changes: dict[str, Any] = {"stream_usage": True} if getattr(model, "stream_usage", False) is None else {}
    changes |= _without_retries(model) if is_effect() else {}
    # A model that needs no change is not copied, as those that are made for tests count their calls.
    return model.model_copy(update=changes) if changes else model


def _can_send_once(model: BaseChatModel) -> bool:
    return getattr(model, "max_retries", None) == 0 or bool(_without_retries(model))


def _without_retries(model: BaseChatModel) -> dict[str, Any]:
    clients = {}
    for name in (*_OPENAI_CLIENTS, *_ANTHROPIC_CLIENTS):
        if with_options := getattr(getattr(model, name, None), "with_options", None):
            clients[name] = with_options(max_retries=0)
            if name in _OPENAI_CLIENTS:
                clients[_OPENAI_CLIENTS[name]] = clients[name].chat.completions
    return clients


def write_messages(messages: list[BaseMessage]) -> list[dict[str, Any]]:
    written = messages_to_dict(messages)
    for data, message in zip(written, messages, strict=True):
        # It may hold a structured reply, which is to keep its class.
        data["data"]["additional_kwargs"] = message.additional_kwargs
    return written


def durable_model(model: M, declaration: Declaration) -> M:
    """A copy of `model`, of a subclass of its own, so that whatever LangChain builds on it is recorded too."""
    twin = model.model_copy()
    object.__setattr__(twin, "__class__", _durable_class(getattr(model, "_original", type(model)), declaration))
    return twin


@functools.lru_cache(maxsize=128)
def _durable_class(original: Any, declaration: Declaration) -> type:
    # LangChain tells some providers by the name of the class.
    cls: Any = type(original.__name__, (_Durable, original), {"__module__": original.__module__})
    cls._original, cls._calls = original, ModelCalls(NAME, declaration)
    return cast(type, cls)


def _request(model: BaseChatModel, options: Mapping[str, Any]) -> Request:
    return request_to(model, {name: it for name, it in options.items() if name not in _FOR_CALLBACKS})


def _arguments(request: Request, prompt: list[BaseMessage], options: Mapping[str, Any]) -> dict[str, Any]:
    """The other options are not stored, as any of them may hold a credential."""
    offered = [*(options.get("tools") or []), *filter(None, [options.get("response_format")])]
    offers = {"offers": [_name(it) for it in offered]} if offered else {}
    return {"model": request.model, "messages": identity(prompt)} | offers


def _name(offered: Any) -> str:
    """That of a tool, or of the form that a reply is to have."""
    if not isinstance(offered, Mapping):
        return str(getattr(offered, "name", None) or getattr(offered, "__name__", type(offered).__name__))
    named = offered.get("function") or offered.get("json_schema") or offered
    return str(named.get("name") or offered.get("server_label") or offered.get("type"))


def _write(result: LLMResult) -> dict[str, Any]:
    return {"messages": write_messages([cast(ChatGeneration, it).message for it in result.generations[0]])}


def _read(replies: list[dict[str, Any]]) -> LLMResult:
    messages = [messages_from_dict(reply["messages"]) for reply in replies]
    return LLMResult(generations=[[ChatGeneration(message=it) for it in choices] for choices in messages])


def _as_chunk(message: AIMessage) -> AIMessageChunk:
    return AIMessageChunk(**{name: it for name, it in message if name != "type"}, chunk_position="last")


class _Durable:
    """Goes before the model's own class. `invoke`, `batch` and all that is built on them end in `generate`."""

    def generate(self: Any, messages: Any, stop: Any = None, callbacks: Any = None, **options: Any) -> LLMResult:
        generate = self._original.generate
        if in_model_call.get():
            return cast(LLMResult, generate(self, messages, stop, callbacks, **options))

        request = _request(self, options)

        def ask(prompt: list[BaseMessage]) -> dict[str, Any]:
            def work() -> dict[str, Any]:
                with listening(Charger(request)):
                    return _write(generate(prepared(self), [prompt], stop, callbacks, **options))

            return cast(ModelCalls, self._calls).call(_arguments(request, prompt, options), work, request)

        return _read([ask(prompt) for prompt in messages])

    async def agenerate(self: Any, messages: Any, stop: Any = None, callbacks: Any = None, **options: Any) -> LLMResult:
        generate = self._original.agenerate
        if in_model_call.get():
            return cast(LLMResult, await generate(self, messages, stop, callbacks, **options))

        request = _request(self, options)

        async def ask(prompt: list[BaseMessage]) -> dict[str, Any]:
            async def work() -> dict[str, Any]:
                with listening(Charger(request)):
                    return _write(await generate(prepared(self), [prompt], stop, callbacks, **options))

            return await cast(ModelCalls, self._calls).call_async(_arguments(request, prompt, options), work, request)

        return _read([await ask(prompt) for prompt in messages])

    def stream(self: Any, input: Any, config: Any = None, **options: Any) -> Iterator[AIMessageChunk]:
        """The caller gets the reply once it is recorded. Callbacks, and so a graph's stream, get it as it comes."""
        yield _as_chunk(self.invoke(input, config, **options))

    async def astream(self: Any, input: Any, config: Any = None, **options: Any) -> AsyncIterator[AIMessageChunk]:
        yield _as_chunk(await self.ainvoke(input, config, **options))

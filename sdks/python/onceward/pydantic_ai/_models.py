"""Requests to a model: what is known of one before it is sent, and what came back."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

from pydantic_ai import durable_exec as durable
from pydantic_ai.messages import ModelResponse
from pydantic_ai.models import Model
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.native_tools import AdvisorTool, ImageGenerationTool, MCPServerTool

from .. import _hosted
from .._context import refuse
from .._costs import price
from .._errors import Invalid
from .._executing import spend
from .._model_calls import Request, answered, is_effect
from . import _views
from ._identity import as_json

# Pydantic AI's modules whose models send a request just once when the setting `max_retries` is 0.
_SENDING_ONCE = frozenset(["anthropic", "cohere", "function", "google", "groq", "mistral", "openai", "test"])


class Asking:
    """One request, or one compaction. `params` are those of its operation."""

    def __init__(self, name: str, params: Any) -> None:
        self._name, self._params = name, params
        self._sent = getattr(params, "request_context", params)
        model = getattr(self._sent, "model", params.run_context.model)
        self._models = list(_behind(model)) if model.model_name == name else []
        own: list[Any] = [it.settings or {} for it in self._models]
        self._settings: list[dict[str, Any]] = [it | (self._sent.model_settings or {}) for it in own or [{}]]
        self._native = self._sent.model_request_parameters.native_tools
        last = self._sent.messages[-1] if self._sent.messages else None
        self._is_a_poll = isinstance(last, ModelResponse) and _views.finish(last, trusts_stop=True) == "background"
        self._acts = None if self._is_a_poll else self._what_acts()

    def request(self) -> Request:
        """With fallbacks, the ceiling is that of the dearest model, and each of them needs a price."""
        name = max((it.model_name for it in self._models), key=_dearness, default=self._name)
        provider = next((it.system for it in self._models if it.model_name == name), None)
        limit = max(it.get("max_tokens") or 0 for it in self._settings)
        extra = sum(len(str(it["extra_body"])) for it in self._settings if it.get("extra_body"))
        makes_images = any(isinstance(it, ImageGenerationTool) for it in self._native)
        return Request(name, provider, limit or None, extra, self._acts, makes_images)

    def _what_acts(self) -> str | None:
        if server := next((it for it in self._native if isinstance(it, MCPServerTool)), None):
            return f"the hosted MCP server {server.id}"
        for settings in self._settings:
            body = {name.removeprefix("openai_").removesuffix("_id"): it for name, it in settings.items()}
            extra = settings.get("extra_body")
            if acts := _hosted.acts(as_json(body | (extra if isinstance(extra, dict) else {}))):
                return acts
        return None

    def params(self) -> Any:
        """Inside the recorded call. If that is an effect, nothing may send the request a second time."""
        if not is_effect():
            return self._params
        if self._acts and (len(self._models) != 1 or _SENDING_ONCE.isdisjoint(_families(self._models[0]))):
            refuse(
                f"the request has {self._acts}, and the model {self._name} may send it again by itself; "
                "use a single model of OpenAI's, Anthropic's or Google's"
            )
        once = dataclasses.replace(self._sent, model_settings=(self._sent.model_settings or {}) | {"max_retries": 0})
        return once if self._sent is self._params else dataclasses.replace(self._params, request_context=once)

    def answered(self, id: object, response: ModelResponse, total_tokens: int | None) -> None:
        is_streamed = isinstance(id, durable.ModelRequestId) and id.streaming and response.provider_url is not None
        # A chat completion's stream that just stops is given the reason "stop".
        is_chat = any(cls.__name__ == "OpenAIChatModel" for it in self._models for cls in type(it).__mro__)
        finish = _views.finish(response, trusts_stop=not (is_streamed and is_chat))
        has_stopped = response.state not in ("complete", "suspended")
        advisor = next((it.model for it in self._native if isinstance(it, AdvisorTool)), None)
        reply = {"model": response.model_name, "finish": finish, "streamed": is_streamed or has_stopped}
        reply |= _views.reply(response) | _views.usage(response, total_tokens, advisor)
        asked = self._models[0].model_name if len(self._models) == 1 else self.request().model
        request = {"model": asked, "messages": _views.conversation(self._sent.messages)}
        if self._is_a_poll and finish == "background":
            # The last poll is charged for the whole reply.
            spend(usd=0, tokens=0)
            return
        answered("neutral", request, reply, provider=response.provider_name, whole=True)


def _behind(model: Model) -> Iterator[Model]:
    """The models that may answer for `model`."""
    if isinstance(model, WrapperModel | FallbackModel):
        for it in model.models if isinstance(model, FallbackModel) else [model.wrapped]:
            yield from _behind(it)
    else:
        yield model


def _families(model: Model) -> list[str]:
    return [cls.__module__.removeprefix("pydantic_ai.models.").partition(".")[0] for cls in type(model).__mro__]


def _dearness(model: str) -> float:
    try:
        return float(price(model, input_tokens=1000, output_tokens=1000).usd or 0)
    except Invalid:
        return math.inf

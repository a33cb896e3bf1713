"""What a model's provider really answered. The SDK keeps neither why a chat completion ended nor why a response did."""

import copy
import re
from collections.abc import AsyncIterator
from typing import Any

from agents import Model, ModelBehaviorError, ModelResponse, OpenAIResponsesWSModel
from pydantic_core import to_jsonable_python

from .._clients import Json
from .._model_calls import answered

# The methods by which the SDK's models, and those of its extensions, send a request.
_FETCHES = ("_fetch_response", "_fetch_chat_response", "_fetch_responses_response")
_ENDINGS = ("response.completed", "response.incomplete", "response.failed")
# All that is left of a response that the SDK has found wanting.
_FAILURE = re.compile(r"terminal event `response\.(\w+)`(?:.*incomplete_details=.*reason='(\w+)')?", re.DOTALL)


class Reply:
    """Listens to one request. Send it with `model`."""

    def __init__(self, model: Model, request: Json) -> None:
        self._request = request | {"api": "responses"}
        self._whole: Any = None
        self._chunks: list[Json] | None = None
        self.events: list[Any] = []
        # A WebSocket model has a connection to keep, which a copy would not share.
        fetches = [] if isinstance(model, OpenAIResponsesWSModel) else [it for it in _FETCHES if hasattr(model, it)]
        self.model = copy.copy(model) if fetches else model
        for name in fetches:
            setattr(self.model, name, self._listening(getattr(self.model, name)))

    def _listening(self, fetch: Any) -> Any:
        async def listen(*args: Any, **kwargs: Any) -> Any:
            fetched = await fetch(*args, **kwargs)
            if isinstance(fetched, tuple):
                self._chunks = []
                return fetched[0], _Chunks(fetched[1], self._chunks)
            if hasattr(fetched, "model_dump"):
                self._whole = _plain(fetched)
            return fetched

        return listen

    def judge(self, outcome: ModelResponse | ModelBehaviorError | None) -> None:
        """Charges the reply, and raises if it is not complete. A stream that has ended well has no `outcome`."""
        has_failed = isinstance(outcome, ModelBehaviorError)
        if self._chunks is not None:
            answered("chat", self._request, events=self._chunks, whole=True)
        elif self._whole is not None and "choices" in self._whole:
            answered("chat", self._request, self._whole, whole=True)
        elif response := self._response(outcome):
            # The SDK goes on from a checkpoint in a model's reasoning, which is sent as an incomplete response.
            if response.get("status") == "incomplete" and not has_failed and _is_a_checkpoint(outcome, self.events):
                response["status"] = "completed"
            answered("responses", self._request, response, whole=True)
        elif not has_failed or self.events:
            answered("responses", self._request, events=[], whole=True)

    def _response(self, outcome: ModelResponse | ModelBehaviorError | None) -> Json | None:
        if self._whole is not None:
            return dict(self._whole)
        if ending := next((it for it in reversed(self.events) if it.type in _ENDINGS), None):
            response: Json = _plain(ending.response)
            done = [_plain(it.item) for it in self.events if it.type == "response.output_item.done"]
            status = response.get("status") or ending.type.removeprefix("response.")
            return response | {"status": status, "output": response.get("output") or done}
        if isinstance(outcome, ModelResponse):
            return {"output": list(map(_plain, outcome.output)), "usage": _plain(outcome.usage)}
        if failure := outcome and _FAILURE.search(str(outcome)):
            usage = _plain(getattr(outcome, "_terminal_usage", None))
            return {"status": failure[1], "incomplete_details": {"reason": failure[2]}, "usage": usage}
        return None


def _is_a_checkpoint(outcome: object, events: list[Any]) -> bool:
    controls = [outcome, *(getattr(it, "_agents_control", None) for it in events[-1:])]
    return any(getattr(it, "checkpoint_reason", None) for it in controls)


def _plain(value: Any) -> Any:
    """A provider may send what the client's types do not allow, such as a new finish reason."""
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json", warnings=False)
    return to_jsonable_python(value, fallback=str)


class _Chunks:
    """The stream of a chat completion, with a note of each chunk that is read from it."""

    def __init__(self, stream: Any, seen: list[Json]) -> None:
        self._stream, self._seen = stream, seen
        self._chunks = aiter(stream)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def __aiter__(self) -> AsyncIterator[Any]:
        return self

    async def __anext__(self) -> Any:
        self._seen.append(_plain(chunk := await anext(self._chunks)))
        return chunk

"""The official `openai` client, with each request to a model as a step. See `docs/model-clients.md`."""

from typing import TypeVar

import openai

from ._adapting import Declaration
from ._clients import Endpoint, Json, Vendor, durable_client
from ._step import step

__all__ = ["durable"]

_Client = TypeVar("_Client", bound=openai.OpenAI | openai.AsyncOpenAI)


def durable(client: _Client, *, model: Declaration = step) -> _Client:
    """A copy of `client` whose chat completions and responses are steps.

    Args:
        model: The options of those steps, as in `onceward.step(retries=3)`. With `onceward.effect` they are effects.
    """
    return durable_client(client, _VENDOR, model)


class _Chat(Endpoint):
    name, api = "openai.chat.completions", "chat"

    def _hides_usage(self, body: Json) -> bool:
        """A stream gives its usage only if asked, in a chunk with no choices, which would trip one who did not ask."""
        return bool(body.get("stream")) and (body.get("stream_options") or {}).get("include_usage") is None

    def sent(self, body: Json) -> Json:
        options = (body.get("stream_options") or {}) | {"include_usage": True}
        return body | {"stream_options": options} if self._hides_usage(body) else body

    def shown(self, body: Json, events: list[Json]) -> list[Json]:
        return [it for it in events if it.get("choices") or not it.get("usage")] if self._hides_usage(body) else events

    def output_limit(self, body: Json) -> int | None:
        limit: int | None = body.get("max_completion_tokens") or body.get("max_tokens")
        return limit and limit * (body.get("n") or 1)

    def text(self, part: Json) -> str:
        first = (it.get("delta") or it.get("message") or {} for it in part.get("choices") or [] if not it.get("index"))
        return "".join(it["content"] for it in first if isinstance(it.get("content"), str))


class _Responses(Endpoint):
    name, api = "openai.responses", "responses"

    def continues(self, body: Json) -> str | None:
        return body.get("previous_response_id")

    def output_limit(self, body: Json) -> int | None:
        return body.get("max_output_tokens")

    def text(self, part: Json) -> str:
        if part.get("type") == "response.output_text.delta":
            return str(part["delta"])
        messages = (it for it in part.get("output") or [] if it.get("type") == "message")
        return "".join(it.get("text") or "" for message in messages for it in message.get("content") or [])


class _Compaction(_Responses):
    name = "openai.responses.compact"

    def summarises(self, body: Json) -> bool:
        return True

    def text(self, part: Json) -> str:
        """Its messages are the user's own, which it has kept."""
        return ""


_ENDPOINTS = {"/chat/completions": _Chat(), "/responses": _Responses(), "/responses/compact": _Compaction()}
_VENDOR = Vendor(openai, _ENDPOINTS, "x-request-id", openai.OpenAI)

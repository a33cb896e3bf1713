"""The official `openai` client, with each request to a model as a step. See `docs/model-clients.md`."""

from collections.abc import Mapping
from typing import Any, TypeVar

import openai

from ._adapting import Declaration, warn_once
from ._clients import Endpoint, Json, Vendor, durable_client
from ._errors import Invalid
from ._step import step

__all__ = ["durable"]

_Client = TypeVar("_Client", bound=openai.OpenAI | openai.AsyncOpenAI)


def durable(client: _Client, *, model: Declaration = step) -> _Client:
    """A copy of `client` whose chat completions and responses are steps.

    Args:
        model: The options of those steps, as in `onceward.step(retries=3)`.
    """
    return durable_client(client, _VENDOR, model)


def _tokens(usage: Json | None, sent: str, received: str) -> tuple[int, ...] | None:
    if not usage or usage.get(sent) is None:
        return None
    cached = usage.get(f"{sent}_details") or {}
    return (
        usage[sent],
        usage.get(received) or 0,
        cached.get("cached_tokens") or 0,
        cached.get("cache_write_tokens") or 0,
    )


class _Chat(Endpoint):
    name = "openai.chat.completions"

    def _hides_usage(self, body: Json) -> bool:
        """A stream gives its usage only if asked, in a chunk with no choices, which would trip one who did not ask."""
        return bool(body.get("stream")) and "stream_options" not in body

    def sent(self, body: Json) -> Json:
        return body | {"stream_options": {"include_usage": True}} if self._hides_usage(body) else body

    def shown(self, body: Json, events: list[Json]) -> list[Json]:
        return [it for it in events if it.get("choices") or not it.get("usage")] if self._hides_usage(body) else events

    def output_limit(self, body: Json) -> int | None:
        limit: int | None = body.get("max_completion_tokens") or body.get("max_tokens")
        return limit and limit * (body.get("n") or 1)

    def text(self, part: Json) -> str:
        first = (it.get("delta") or it.get("message") or {} for it in part.get("choices") or [] if not it.get("index"))
        return "".join(it["content"] for it in first if isinstance(it.get("content"), str))

    def ends(self, event: Json) -> bool:
        return any(it.get("finish_reason") for it in event.get("choices") or [])

    def usage(self, parts: list[Json]) -> tuple[int, ...] | None:
        last = next((it["usage"] for it in reversed(parts) if it.get("usage")), None)
        return _tokens(last, "prompt_tokens", "completion_tokens")


class _Responses(Endpoint):
    name = "openai.responses"

    def check(self, body: Json, headers: Mapping[str, Any]) -> None:
        if body.get("background"):
            raise Invalid("a response in the background outlives its step; start it in an effect, with a plain client")
        for tool in body.get("tools") or []:
            # Its secrets would be stored with the request, too.
            if tool.get("type") == "mcp" or (tool.get("type") != "function" and "domain_secrets" in str(tool)):
                raise Invalid(
                    f"the provider's {tool['type']} tool acts on the world inside a request, which may be repeated; "
                    "make that request in an effect, with a plain client"
                )
        if body.get("conversation"):
            warn_once("a request that is repeated after a crash is added to its conversation at the provider twice")

    def output_limit(self, body: Json) -> int | None:
        return body.get("max_output_tokens")

    def text(self, part: Json) -> str:
        if part.get("type") == "response.output_text.delta":
            return str(part["delta"])
        messages = (it for it in part.get("output") or [] if it.get("type") == "message")
        return "".join(it.get("text") or "" for message in messages for it in message.get("content") or [])

    def ends(self, event: Json) -> bool:
        return event.get("type") in ("response.completed", "response.incomplete", "response.failed", "error")

    def failure(self, event: Json) -> Json | None:
        if event.get("type") == "response.failed":
            return (event.get("response") or {}).get("error") or {"message": "The response failed."}
        return event if event.get("type") == "error" else None

    def usage(self, parts: list[Json]) -> tuple[int, ...] | None:
        found = ((it.get("response") or it).get("usage") for it in reversed(parts))
        return _tokens(next(filter(None, found), None), "input_tokens", "output_tokens")


_VENDOR = Vendor(openai, {"/chat/completions": _Chat(), "/responses": _Responses()}, "x-request-id", openai.OpenAI)

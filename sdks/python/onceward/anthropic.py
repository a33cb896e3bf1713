"""The official `anthropic` client, with each request to a model as a step. See `docs/model-clients.md`."""

import functools
from typing import TypeVar, cast

import anthropic

from ._adapting import Declaration, ToolDeclarations
from ._clients import Endpoint, Json, Vendor, durable_client
from ._step import step
from ._tool_runner import RunnerTools

__all__ = ["durable"]

# The clients for Bedrock and Vertex share no public base class with the others.
_Client = TypeVar("_Client")


def durable(client: _Client, *, tools: ToolDeclarations | None = None, model: Declaration = step) -> _Client:
    """A copy of `client` whose messages are steps, and whose `tool_runner` makes each call of a tool an effect.

    Args:
        tools: `onceward.step` or `onceward.effect`, with any options, by the tools' names. The others are effects.
        model: The options of the messages, as in `onceward.step(retries=3)`. With `onceward.effect` they are effects.
    """
    return durable_client(client, _VENDOR, model, RunnerTools(tools))


class _Messages(Endpoint):
    name, api = "anthropic.messages", "anthropic"

    def continues(self, body: Json) -> str | None:
        return cast(Json, body.get("thread") or {}).get("previous_message_id")

    def summarises(self, body: Json) -> bool:
        return bool(body.get("compaction"))

    def output_limit(self, body: Json) -> int | None:
        return body.get("max_tokens")

    def text(self, part: Json) -> str:
        blocks = [part.get("delta") or {}, *(part.get("content") or [])]
        return "".join(it["text"] for it in blocks if it.get("type") in ("text", "text_delta"))


_VENDOR = Vendor(
    anthropic, {"/v1/messages": _Messages()}, "request-id", functools.partial(anthropic.Anthropic, open_telemetry=False)
)

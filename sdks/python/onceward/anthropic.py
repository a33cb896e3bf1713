"""The official `anthropic` client, with each request to a model as a step. See `docs/model-clients.md`."""

import functools
from collections.abc import Mapping
from typing import Any, TypeVar

import anthropic

from ._adapting import Declaration, warn_once
from ._call import defined
from ._clients import Endpoint, Json, Vendor, durable_client
from ._context import InAgent, current
from ._errors import Invalid
from ._step import step

__all__ = ["durable"]

# The clients for Bedrock and Vertex share no public base class with the others.
_Client = TypeVar("_Client")
# How the types of the tools that the provider runs begin.
_HOSTED = ("web_", "code_execution", "tool_search")


def durable(client: _Client, *, model: Declaration = step) -> _Client:
    """A copy of `client` whose messages are steps.

    Args:
        model: The options of those steps, as in `onceward.step(retries=3)`.
    """
    return durable_client(client, _VENDOR, model)


class _Messages(Endpoint):
    name = "anthropic.messages"

    def check(self, body: Json, headers: Mapping[str, Any]) -> None:
        # Their tokens would be stored with the request, too.
        if body.get("mcp_servers"):
            raise Invalid(
                "mcp_servers act on the world inside a request, which may be repeated; "
                "make that request in an effect, with a plain client"
            )
        # The tool runner calls its tools out of the client's sight, so they can be known only by their names.
        if "BetaToolRunner" in str(headers.get("x-stainless-helper")) and isinstance(current.get(), InAgent):
            for tool in body.get("tools") or []:
                name = tool.get("name") or tool.get("type")
                if name not in defined and not str(tool.get("type")).startswith(_HOSTED):
                    warn_once(
                        f"no step or effect is named {name}, so the tool runner may run that tool again on every "
                        "replay; put @onceward.effect or @onceward.step under its @beta_tool"
                    )

    def output_limit(self, body: Json) -> int | None:
        return body.get("max_tokens")

    def text(self, part: Json) -> str:
        blocks = [part.get("delta") or {}, *(part.get("content") or [])]
        return "".join(it["text"] for it in blocks if it.get("type") in ("text", "text_delta"))

    def ends(self, event: Json) -> bool:
        return event.get("type") == "message_stop"

    def usage(self, parts: list[Json]) -> tuple[int, ...] | None:
        # A stream gives running totals, and leaves out those that have not moved.
        given = ((it.get("message") or it).get("usage") or {} for it in parts)
        usage = {name: number for it in given for name, number in it.items() if number is not None}
        if "input_tokens" not in usage:
            return None
        cached = usage.get("cache_read_input_tokens", 0), usage.get("cache_creation_input_tokens", 0)
        return usage["input_tokens"] + sum(cached), usage.get("output_tokens", 0), *cached


_VENDOR = Vendor(
    anthropic, {"/v1/messages": _Messages()}, "request-id", functools.partial(anthropic.Anthropic, open_telemetry=False)
)

"""LangChain's requests and replies, as the core wants to be told of them."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, Generation

from .._hosted import acts, makes_images
from .._model_calls import Request

_ROLES = {"human": "user", "ai": "assistant", "AIMessageChunk": "assistant", "system": "system", "tool": "tool"}
# Where the integrations put the provider's reason for ending a reply.
_REASONS = ("stop_reason", "stopReason", "done_reason", "finish_reason")
# The tools that a provider charges for by the call, by the names that their blocks of content have.
_HOSTED_TOOLS = {
    "web_searches": ("web_search", "web_search_call"),
    "file_searches": ("file_search", "file_search_call"),
    "code_executions": ("code_interpreter", "code_interpreter_call"),
}


def identity(messages: Iterable[BaseMessage]) -> list[dict[str, Any]]:
    """What a model call is known by. The messages' ids are left out, as LangGraph draws them at random."""

    def essence(message: BaseMessage) -> dict[str, Any]:
        calls = message.tool_calls if isinstance(message, AIMessage) else None
        return {"role": message.type, "content": message.content} | ({"tool_calls": calls} if calls else {})

    return [essence(it) for it in messages]


def request_from(parameters: Mapping[str, Any], summary: Mapping[str, Any]) -> Request:
    """`parameters` are an integration's own, and `summary` has the few that LangChain names alike for all."""
    body = {**parameters, **(parameters.get("model_kwargs") or {})}
    body |= body.get("extra_body") or {}
    limit = body.get("max_output_tokens") or body.get("max_completion_tokens") or summary.get("ls_max_tokens")
    return Request(
        summary.get("ls_model_name"),
        max_output_tokens=limit and limit * (body.get("n") or 1),
        more_bytes=len(json.dumps([body.get("tools"), body.get("response_format")], default=_schema)),
        acts=acts(body),
        makes_images=makes_images(body),
    )


def _schema(value: Any) -> object:
    return value.model_json_schema() if hasattr(value, "model_json_schema") else repr(value)


def neutral_request(model: str | None, messages: Iterable[BaseMessage]) -> dict[str, Any]:
    def neutral(message: BaseMessage) -> dict[str, Any]:
        view = {"role": _ROLES.get(message.type) or getattr(message, "role", "user"), "text": str(message.text)}
        if isinstance(message, ToolMessage):
            return view | {"tool_call_id": message.tool_call_id}
        return view | {"tool_calls": _tool_calls(message)} if isinstance(message, AIMessage) else view

    return {"model": model, "messages": [neutral(it) for it in messages]}


def neutral_reply(generation: Generation, *, was_streamed: bool) -> dict[str, Any]:
    message = generation.message if isinstance(generation, ChatGeneration) else None
    if not isinstance(message, AIMessage):
        message = AIMessage(generation.text)
    details = (generation.generation_info or {}) | message.response_metadata
    return {
        "model": details.get("model_name") or details.get("model"),
        "text": str(message.text),
        "tool_calls": _tool_calls(message),
        "finish": _finish(details),
        "response": {"output": [it for it in message.content if isinstance(it, dict) and "call_id" in it]},
        # The models that are made for tests name no provider.
        "streamed": was_streamed and "model_provider" in details,
    } | _usages(message)


def _tool_calls(message: AIMessage) -> list[dict[str, Any]]:
    calls = [*message.tool_calls, *message.invalid_tool_calls]
    return [{"id": it.get("id") or "", "name": it.get("name") or "", "arguments": it.get("args")} for it in calls]


def _finish(details: Mapping[str, Any]) -> str | None:
    # OpenAI ends a refusal as it ends an answer, and its Responses API gives a status in place of a reason.
    if details.get("normalized_finish_reason") == "refusal":
        return "refusal"
    given = [(details.get("incomplete_details") or {}).get("reason"), *map(details.get, _REASONS)]
    reason = next((str(it) for it in given if it), None)
    # Some providers give the reason in two chunks, and LangChain joins the chunks' texts.
    return reason[: len(reason) // 2] if reason and reason == reason[: len(reason) // 2] * 2 else reason


def _usages(message: AIMessage) -> dict[str, Any]:
    blocks = [it for it in message.content if isinstance(it, dict)]
    if message.response_metadata.get("model_provider") != "anthropic" or "compaction" not in map(_kind, blocks):
        return {"usage": _usage(message, blocks)}
    # Anthropic counts a compaction apart. LangChain drops that count from a stream, whose usage is then unknown.
    iterations = (message.response_metadata.get("usage") or {}).get("iterations") or []
    more = [_compaction(it) for it in iterations if it.get("type") == "compaction"]
    return {"usage": _usage(message, blocks) if iterations else None, "more_usage": more}


def _usage(message: AIMessage, blocks: list[dict[str, Any]]) -> dict[str, int] | None:
    if not (counted := message.usage_metadata):
        return None
    if dict(counted).get("total_cost") == 0:  # It came from LangChain's own cache.
        return {"input": 0, "output": 0}
    if not counted["input_tokens"]:  # LangChain writes 0 for a count that it did not find.
        return None
    details: dict[str, Any] = dict(counted.get("input_token_details") or {})

    def cached(*endings: str) -> int:
        """A name may begin with the tier of service."""
        return sum(number or 0 for name, number in details.items() if name.endswith(endings))

    return {
        "input": counted["input_tokens"],
        "output": counted["output_tokens"],
        "total": counted["total_tokens"],
        "cache_read": cached("cache_read"),
        "cache_write": max(cached("cache_creation"), cached("5m_input_tokens", "1h_input_tokens")),
        "cache_write_1h": cached("1h_input_tokens"),
        "input_audio": cached("audio"),
        "output_audio": (counted.get("output_token_details") or {}).get("audio", 0),
    } | {name: sum(_kind(it) in kinds for it in blocks) for name, kinds in _HOSTED_TOOLS.items()}


def _kind(block: dict[str, Any]) -> object:
    """The type of a block, or the name of the hosted tool that it calls."""
    block = block["value"] if block.get("type") == "non_standard" else block
    return block.get("name") if block.get("type") in ("server_tool_use", "server_tool_call") else block.get("type")


def _compaction(counted: dict[str, Any]) -> dict[str, int]:
    read, written = counted.get("cache_read_input_tokens") or 0, counted.get("cache_creation_input_tokens") or 0
    return {
        "input": counted["input_tokens"] + read + written,
        "output": counted["output_tokens"],
        "cache_read": read,
        "cache_write": written,
        "cache_write_1h": (counted.get("cache_creation") or {}).get("ephemeral_1h_input_tokens") or 0,
    }

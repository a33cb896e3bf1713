"""Pydantic AI's messages in the neutral shape that the core charges, judges and records."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from pydantic_ai import messages as parts
from pydantic_ai.messages import ModelMessage, ModelResponse
from pydantic_ai.usage import RequestUsage


def conversation(messages: Sequence[ModelMessage]) -> list[dict[str, Any]]:
    instructions = getattr(messages[-1], "instructions", None) if messages else None
    said = [it for message in messages for it in _said_in(message)]
    return [{"role": "system", "text": instructions}, *said] if instructions else said


def _said_in(message: ModelMessage) -> Iterator[dict[str, Any]]:
    if isinstance(message, ModelResponse):
        yield {"role": "assistant"} | reply(message)
        return
    for part in message.parts:
        if isinstance(part, parts.ToolReturnPart):
            yield {"role": "tool", "text": part.model_response_str(), "tool_call_id": part.tool_call_id}
        elif content := getattr(part, "content", None):
            pieces = content if isinstance(content, list | tuple) else [content]
            text = "\n".join(it if isinstance(it, str) else f"[{getattr(it, 'kind', 'data')}]" for it in pieces)
            yield {"role": "system" if isinstance(part, parts.SystemPromptPart) else "user", "text": text}


def reply(response: ModelResponse) -> dict[str, Any]:
    calls = [{"id": it.tool_call_id, "name": it.tool_name, "arguments": _arguments(it)} for it in response.tool_calls]
    return {"text": response.text or "", "tool_calls": calls}


def _arguments(call: parts.ToolCallPart) -> object:
    try:
        return json.loads(call.args) if isinstance(call.args, str) else call.args or {}
    except ValueError:
        return call.args


def finish(response: ModelResponse, *, trusts_stop: bool) -> str | None:
    """The provider's own word, where that has been kept. Pydantic AI has none for a reason that it does not know."""
    own = (response.provider_details or {}).get("finish_reason")
    if response.state == "suspended":
        return "pause_turn" if own == "pause_turn" else "background"
    if response.finish_reason in ("content_filter", "length", "error"):
        return str(own) if own and response.finish_reason == "error" else response.finish_reason
    if own:
        return str(own)
    return response.finish_reason if trusts_stop and response.state == "complete" else None


def usage(response: ModelResponse, total: int | None, advisor: str | None) -> dict[str, Any]:
    """With that of the replies which a fallback has rejected, and that of a model which was asked for advice."""
    made = [it.tool_name for it in response.parts if isinstance(it, parts.NativeToolCallPart)]
    hosted = {"file_searches": made.count("file_search"), "code_executions": made.count("code_execution")}
    own = _tokens(response.usage) | hosted | {"total": total}
    own["web_searches"] = own["web_searches"] or made.count("web_search")
    more = [_tokens(it.usage) | {"model": it.model_name} for it in response.failed_attempts or () if it.usage]
    if response.usage.details.get("advisor_iterations"):
        sent, received, read, written = (
            response.usage.details.get(f"advisor_{it}_tokens", 0)
            for it in ("input", "output", "cache_read_input", "cache_creation_input")
        )
        tokens = {"input": sent + read + written, "output": received, "cache_read": read, "cache_write": written}
        more.append(tokens | {"model": advisor})
    return {"usage": own, "more_usage": more}


def _tokens(usage: RequestUsage) -> dict[str, Any]:
    return {
        "input": usage.input_tokens,
        "output": usage.output_tokens,
        "cache_read": usage.cache_read_tokens,
        "cache_write": usage.cache_write_tokens,
        "cache_write_1h": usage.cache_write_1h_tokens,
        "input_audio": usage.input_audio_tokens,
        "output_audio": usage.output_audio_tokens,
        "web_searches": getattr(usage, "web_searches", 0) or usage.details.get("web_search_requests", 0),
    }

"""The three formats in which providers speak: how each reads a history, and writes a reply whole or as a stream."""

import json
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Reply:
    """What the model says. A call is a tool's name and its arguments.

    `finish` is "complete", "cut_off", "refused", "unknown", or "dropped" for a stream that stops before its end.
    A response may also be "cancelled", which comes with no reason.
    `usage` is in the wire's own terms, and empty for a reply that has none. By default it is 100 tokens in and 10 out.
    """

    text: str = "On it."
    calls: list = field(default_factory=list)
    finish: str = "complete"
    usage: dict | None = None
    # How often the provider has searched the web for it.
    searches: int = 0


@dataclass(frozen=True)
class Said:
    """A part of a history: text, the id of a call that the model made, or the result of the call `answers`."""

    role: str
    text: str = ""
    call: str | None = None
    answers: str | None = None


def text_of(content):
    return content if isinstance(content, str) else "".join(it.get("text", "") for it in content or [])


def halves(text):
    return [text[: len(text) // 2], text[len(text) // 2 :]]


def with_usage(reply, usual):
    usage = usual if reply.usage is None else reply.usage
    return {"usage": usage} if usage else {}


# In each format the ids of calls repeat from reply to reply, as some providers' do.
class Chat:
    path = "/v1/chat/completions"

    def history(self, body):
        for message in body["messages"]:
            yield Said(message["role"], text_of(message.get("content")), answers=message.get("tool_call_id"))
            yield from (Said("assistant", call=it["id"]) for it in message.get("tool_calls") or [])

    def whole(self, reply, id, model):
        calls = [
            {"id": f"call_{at}", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
            for at, (name, arguments) in enumerate(reply.calls)
        ]
        reasons = {"cut_off": "length", "refused": "content_filter", "unknown": "insufficient_system_resource"}
        message = {"role": "assistant", "content": reply.text} | ({"tool_calls": calls} if calls else {})
        reason = reasons.get(reply.finish, "tool_calls" if calls else "stop")
        choices = [{"index": 0, "message": message, "finish_reason": reason}]
        usage = with_usage(reply, {"prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 110})
        return {"id": id, "object": "chat.completion", "created": 1, "model": model, "choices": choices} | usage

    def events(self, reply, whole):
        head = {name: whole[name] for name in ("id", "created", "model")} | {"object": "chat.completion.chunk"}
        (choice,) = whole["choices"]

        def chunk(delta, reason=None):
            return head | {"choices": [{"index": 0, "delta": delta, "finish_reason": reason}]}

        yield chunk({"role": "assistant", "content": ""})
        yield from (chunk({"content": part}) for part in halves(reply.text))
        for index, call in enumerate(choice["message"].get("tool_calls", [])):
            yield chunk({"tool_calls": [call | {"index": index, "function": call["function"] | {"arguments": ""}}]})
            for part in halves(call["function"]["arguments"]):
                yield chunk({"tool_calls": [{"index": index, "function": {"arguments": part}}]})
        if reply.finish != "dropped":
            yield chunk({}, choice["finish_reason"])
            if "usage" in whole:
                yield head | {"choices": [], "usage": whole["usage"]}
            yield "[DONE]"


class Responses:
    path = "/v1/responses"

    def history(self, body):
        items = body["input"]
        for item in [{"role": "user", "content": items}] if isinstance(items, str) else items:
            match item.get("type", "message"):
                case "message":
                    yield Said(item["role"], text_of(item["content"]))
                case "function_call":
                    yield Said("assistant", call=item["call_id"])
                case "function_call_output":
                    yield Said("tool", text_of(item["output"]), answers=item["call_id"])
                case "item_reference":
                    yield Said("assistant", call=item["id"].partition("-")[2] or None)

    def whole(self, reply, id, model):
        content = [{"type": "output_text", "text": reply.text, "annotations": []}]
        output = [{"type": "message", "id": f"msg_{id}", "role": "assistant", "content": content}]
        search = {"type": "web_search_call", "action": {"type": "search", "query": "tides"}}
        output[:0] = [search | {"id": f"ws_{id}_{at}"} for at in range(reply.searches)]
        for at, (name, arguments) in enumerate(reply.calls):
            ids = {"id": f"fc_{id}-call_{at}", "call_id": f"call_{at}"}
            output.append({"type": "function_call", "name": name, "arguments": json.dumps(arguments)} | ids)
        reason = {"cut_off": "max_output_tokens", "refused": "content_filter", "unknown": "overheated"}.get(
            reply.finish
        )
        usual = {
            "input_tokens": 100,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": 10,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": 110,
        }
        return with_usage(reply, usual) | {
            "id": f"resp_{id}",
            "object": "response",
            "created_at": 1,
            "model": model,
            "status": "incomplete" if reason else "cancelled" if reply.finish == "cancelled" else "completed",
            "incomplete_details": reason and {"reason": reason},
            "output": [item | {"status": "completed"} for item in output],
            "parallel_tool_calls": True,
            "tool_choice": "auto",
            "tools": [],
        }

    def events(self, reply, whole):
        for number, (kind, event) in enumerate(self._events(reply, whole)):
            yield {"type": f"response.{kind}", "sequence_number": number} | event

    def _events(self, reply, whole):
        begun = {"status": "in_progress", "incomplete_details": None, "output": [], "usage": None}
        yield "created", {"response": whole | begun}
        for index, item in enumerate(whole["output"]):
            at = {"output_index": index, "item_id": item["id"]}
            empty = {"content": []} if item["type"] == "message" else {"arguments": ""}
            yield "output_item.added", {"output_index": index, "item": item | empty | {"status": "in_progress"}}
            if item["type"] == "message":
                (part,), at = item["content"], at | {"content_index": 0}
                yield "content_part.added", at | {"part": part | {"text": ""}}
                yield from (("output_text.delta", at | {"delta": it, "logprobs": []}) for it in halves(reply.text))
                yield "output_text.done", at | {"text": reply.text, "logprobs": []}
                yield "content_part.done", at | {"part": part}
            elif item["type"] == "function_call":
                yield from (("function_call_arguments.delta", at | {"delta": it}) for it in halves(item["arguments"]))
                yield "function_call_arguments.done", at | {"name": item["name"], "arguments": item["arguments"]}
            yield "output_item.done", {"output_index": index, "item": item}
        if reply.finish != "dropped":
            yield whole["status"].replace("cancelled", "incomplete"), {"response": whole}


class Anthropic:
    path = "/v1/messages"

    def history(self, body):
        for message in body["messages"]:
            content = message["content"]
            for block in [{"type": "text", "text": content}] if isinstance(content, str) else content:
                match block["type"]:
                    case "text":
                        yield Said(message["role"], block["text"])
                    case "tool_use":
                        yield Said("assistant", call=block["id"])
                    case "tool_result":
                        yield Said("tool", text_of(block["content"]), answers=block["tool_use_id"])

    def whole(self, reply, id, model):
        calls = [
            {"type": "tool_use", "id": f"call_{at}", "name": name, "input": arguments}
            for at, (name, arguments) in enumerate(reply.calls)
        ]
        reasons = {"cut_off": "max_tokens", "refused": "refusal", "unknown": "overheated"}
        searches = {"server_tool_use": {"web_search_requests": reply.searches, "web_fetch_requests": 0}}
        return with_usage(reply, {"input_tokens": 100, "output_tokens": 10} | (searches if reply.searches else {})) | {
            "id": id,
            "type": "message",
            "role": "assistant",
            "model": model,
            "content": [{"type": "text", "text": reply.text}, *calls],
            "stop_reason": reasons.get(reply.finish, "tool_use" if calls else "end_turn"),
            "stop_sequence": None,
        }

    def events(self, reply, whole):
        usage, late = whole["usage"], ("output_tokens", "iterations", "server_tool_use")
        so_far = {name: it for name, it in usage.items() if name not in late} | {"output_tokens": 1}
        yield {"type": "message_start", "message": whole | {"content": [], "stop_reason": None, "usage": so_far}}
        for index, block in enumerate(whole["content"]):
            if block["type"] == "text":
                empty, deltas = {"text": ""}, [{"type": "text_delta", "text": it} for it in halves(reply.text)]
            else:
                parts = halves(json.dumps(block["input"]))
                empty, deltas = {"input": {}}, [{"type": "input_json_delta", "partial_json": it} for it in parts]
            yield {"type": "content_block_start", "index": index, "content_block": block | empty}
            yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
            yield {"type": "content_block_stop", "index": index}
        if reply.finish != "dropped":
            at_last = {name: usage[name] for name in late if name in usage}
            yield {"type": "message_delta", "delta": {"stop_reason": whole["stop_reason"]}, "usage": at_last}
            yield {"type": "message_stop"}


WIRES = {"chat": Chat(), "responses": Responses(), "anthropic": Anthropic()}

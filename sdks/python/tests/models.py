"""A scripted model behind three APIs. Like real ones, it refuses a history whose calls and results do not pair up."""

import json
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

USAGE = {"input": 100, "output": 10}


@dataclass
class Say:
    """A reply. A call is a name and its arguments, which are sent as they are if they are text."""

    text: str = ""
    calls: list = field(default_factory=list)
    cut_off: bool = False
    input: int = USAGE["input"]
    # Changes the list of events that a stream would have.
    edit: object = None


@dataclass
class Refuse:
    status: int
    text: str = "no"
    headers: dict = field(default_factory=dict)


@dataclass
class Request:
    raw: bytes
    headers: dict

    def __post_init__(self):
        self.body = json.loads(self.raw)
        messages = self.body.get("messages") or as_messages(self.body["input"])
        self.messages = [it for it in messages if it["role"] != "system"]
        self.turn = sum(it["role"] == "assistant" for it in self.messages)
        self.task = self.messages[0]["content"]
        self.tools = [it.get("function", it)["name"] for it in self.body.get("tools", [])]
        self.results, owed = [], []
        for message in self.messages:
            blocks = message["content"] if isinstance(message.get("content"), list) else []
            results = [(it["tool_use_id"], it["content"]) for it in blocks if it["type"] == "tool_result"]
            results += [(message["tool_call_id"], message["content"])] if message["role"] == "tool" else []
            for id, content in results:
                assert owed and owed.pop(0) == id, f"{id} answers no call"
                self.results.append(content)
            assert message["role"] == "tool" or not owed, f"{owed} have no results"
            owed += [it["id"] for it in blocks if it["type"] == "tool_use"]
            for call in message.get("tool_calls") or []:
                assert isinstance(json.loads(call["function"]["arguments"]), dict)
                owed.append(call["id"])
        assert not owed, f"{owed} have no results"


def as_messages(items):
    """The Responses API's input, in the shape of chat completions."""
    messages = []
    for item in items:
        match item.get("type"):
            case "reasoning":
                assert item.get("encrypted_content"), f"nothing is stored as {item['id']}"
            case "function_call":
                messages[-1].setdefault("tool_calls", []).append({"id": item["call_id"], "function": item})
            case "function_call_output":
                messages.append({"role": "tool", "tool_call_id": item["call_id"], "content": item["output"]})
            case _:
                messages.append(dict(item))
    return messages


def halves(text):
    return [text[: len(text) // 2], text[len(text) // 2 :]]


def written(arguments):
    return arguments if isinstance(arguments, str) else json.dumps(arguments)


def reason(say, cut_off, calls, done):
    return cut_off if say.cut_off else calls if say.calls else done


def openai_events(say):
    def chunk(delta, reason=None):
        choice = {"index": 0, "delta": delta, "finish_reason": reason}
        return {"id": "c", "object": "chat.completion.chunk", "created": 0, "model": "m", "choices": [choice]}

    yield from (chunk({"role": "assistant", "content": part}) for part in halves(say.text))
    for index, (name, arguments) in enumerate(say.calls):
        # Ids repeat from reply to reply, as some providers' do.
        call = {"index": index, "id": f"call_{index}", "type": "function", "extra_content": {"signature": "c2ln=="}}
        yield chunk({"tool_calls": [call | {"function": {"name": name, "arguments": ""}}]})
        for part in halves(written(arguments)):
            yield chunk({"tool_calls": [{"index": index, "function": {"arguments": part}}]})
    yield chunk({}, reason(say, "length", "tool_calls", "stop"))
    usage = {"prompt_tokens": say.input, "completion_tokens": USAGE["output"]}
    yield chunk({}) | {"choices": [], "usage": usage | {"total_tokens": sum(usage.values())}}


def anthropic_events(say):
    thought = [{"type": "thinking_delta", "thinking": "Hm."}, {"type": "signature_delta", "signature": "c2ln=="}]
    blocks = [({"type": "thinking", "thinking": "", "signature": ""}, thought)]
    blocks.append(({"type": "text", "text": ""}, [{"type": "text_delta", "text": it} for it in halves(say.text)]))
    for index, (name, arguments) in enumerate(say.calls):
        deltas = [{"type": "input_json_delta", "partial_json": it} for it in halves(written(arguments))]
        blocks.append(({"type": "tool_use", "id": f"toolu_{index}", "name": name, "input": {}}, deltas))
    message = {"id": "m", "type": "message", "role": "assistant", "model": "m", "content": []}
    yield {"type": "message_start", "message": message | {"usage": {"input_tokens": say.input, "output_tokens": 1}}}
    for index, (block, deltas) in enumerate(blocks):
        yield {"type": "content_block_start", "index": index, "content_block": block}
        yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
        yield {"type": "content_block_stop", "index": index}
    stop = {"stop_reason": reason(say, "max_tokens", "tool_use", "end_turn")}
    yield {"type": "message_delta", "delta": stop, "usage": {"output_tokens": USAGE["output"]}}
    yield {"type": "message_stop"}


def responses_events(say):
    thought = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "c2ln=="}
    content = [{"type": "output_text", "text": say.text, "annotations": []}]
    items = [
        thought,
        {"type": "message", "id": "msg_1", "role": "assistant", "status": "completed", "content": content},
    ]
    for index, (name, arguments) in enumerate(say.calls):
        call = {"call_id": f"call_{index}", "name": name, "arguments": written(arguments)}
        items.append({"type": "function_call", "id": f"fc_{index}", "status": "completed"} | call)
    response = {"id": "resp_1", "object": "response", "model": "m", "status": "in_progress", "output": []}
    yield {"type": "response.created", "response": response}
    for index, item in enumerate(items):
        begun = {key: type(it)() for key, it in item.items() if key in ("encrypted_content", "content", "arguments")}
        yield {"type": "response.output_item.added", "output_index": index, "item": item | begun}
        if item["type"] == "message":
            delta = {"type": "response.output_text.delta", "output_index": index, "content_index": 0}
            yield from (delta | {"delta": part} for part in halves(say.text))
        yield {"type": "response.output_item.done", "output_index": index, "item": item}
    usage = {"input_tokens": say.input, "output_tokens": USAGE["output"], "total_tokens": say.input + USAGE["output"]}
    status, why = ("incomplete", {"reason": "max_output_tokens"}) if say.cut_off else ("completed", None)
    end = {"status": status, "incomplete_details": why, "output": items, "usage": usage}
    yield {"type": f"response.{status}", "response": response | end}


def whole_completion(say):
    calls = [
        {"id": f"call_{index}", "type": "function", "function": {"name": name, "arguments": written(arguments)}}
        for index, (name, arguments) in enumerate(say.calls)
    ]
    message = {"role": "assistant", "content": say.text} | ({"tool_calls": calls} if calls else {})
    choice = {"index": 0, "message": message, "finish_reason": reason(say, "length", "tool_calls", "stop")}
    return list(openai_events(say))[-1] | {"object": "chat.completion", "choices": [choice]}


def whole_message(say):
    content = [{"type": "text", "text": say.text}]
    content += [
        {"type": "tool_use", "id": f"toolu_{at}", "name": it[0], "input": it[1]} for at, it in enumerate(say.calls)
    ]
    usage = {"input_tokens": say.input, "output_tokens": USAGE["output"]}
    stop = reason(say, "max_tokens", "tool_use", "end_turn")
    return next(anthropic_events(say))["message"] | {"content": content, "stop_reason": stop, "usage": usage}


class Model(ThreadingHTTPServer):
    """`script(request)` gives each reply. If `interrupt(request, events_sent)` is true, the stream ends there."""

    def __init__(self, script):
        super().__init__(("127.0.0.1", 0), Handler)
        self.script, self.interrupt = script, lambda request, sent: False
        self.requests, self.rejected = [], []
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        threading.Thread(target=self.serve_forever, args=[0.01]).start()

    def __exit__(self, *error):
        self.shutdown()
        super().__exit__(*error)
        assert self.rejected == []

    def handle_error(self, *_):
        """Clients are killed."""


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def begin(self, status, kind, **headers):
        self.send_response(status)
        for name, value in ({"Content-Type": kind} | headers).items():
            self.send_header(name, value)
        self.end_headers()

    def named(self, part, request):
        """A reply names the model that was asked for."""
        return json.dumps(part).replace('"model": "m"', f'"model": {json.dumps(request.body["model"])}')

    def do_POST(self):
        raw = self.rfile.read(length := int(self.headers["Content-Length"]))
        if len(raw) < length:
            return
        try:
            self.server.requests.append(request := Request(raw, self.headers))
            say = self.server.script(request)
        except Exception as error:
            self.server.rejected.append(error)
            say = Refuse(400, repr(error))
        is_anthropic = self.path.endswith("/messages")
        if isinstance(say, Refuse):
            self.begin(say.status, "application/json", **say.headers)
            self.wfile.write(json.dumps({"error": {"message": say.text}}).encode())
        elif not request.body.get("stream"):
            self.begin(200, "application/json")
            self.wfile.write(self.named((whole_message if is_anthropic else whole_completion)(say), request).encode())
        else:
            self.begin(200, "text/event-stream")
            stream = {"messages": anthropic_events, "responses": responses_events, "completions": openai_events}
            events = list(stream[self.path.partition("?")[0].rpartition("/")[2]](say))
            for sent, event in enumerate(say.edit(events) if say.edit else events):
                if self.server.interrupt(request, sent):
                    return
                name = f"event: {event['type']}\n" if "type" in event else ""
                self.wfile.write(f"{name}data: {self.named(event, request)}\n\n".encode())
            self.wfile.write(b"" if "type" in events[0] else b"data: [DONE]\n\n")


def in_turn(*replies):
    """A script that goes by the length of the history, and so is the same after a restart."""
    return lambda request: replies[request.turn]

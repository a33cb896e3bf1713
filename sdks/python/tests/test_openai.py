"""The real `openai` client, against a mock on loopback."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest


class Mock(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        prompt, question = (message["content"] for message in request["messages"])
        self.server.questions.append(question)
        call = {"id": "call_1", "type": "function", "function": {"name": "search", "arguments": '{"z":1,"a":2}'}}
        message = (
            {"content": '{"sure": true}'} if "response_format" in request else {"content": prompt, "tool_calls": [call]}
        )
        choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "vendor_extra": [1], **message}}
        status, body = (
            200,
            {"id": "c1", "object": "chat.completion", "created": 1, "model": "mock", "choices": [choice]},
        )
        if question.endswith("too fast"):
            status, body = 429, {"error": {"message": "Slow down", "type": "requests", "code": "rate_limit_exceeded"}}
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("X-Request-Id", "req_1")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def model(monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Mock) as server:
        server.questions, server.url = [], f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_responses_and_errors_replay_with_their_types(stage, model):
    assert stage.run("chat.py", model.url, 1, "r", 1) is None
    assert stage.run("chat.py", model.url, 1, "r", 1) == {"result": ["Be brief."] * 3}
    assert len(model.questions) == len(set(model.questions)) == 9

    _, live, replayed, _ = stage.notes("seen")
    assert replayed == live
    _, _, refusal, types, reply, request_id, sure = replayed
    assert refusal[:4] == ["RateLimitError", 429, "rate_limit_exceeded", "Slow down"]
    assert types[:2] == ["ChatCompletion", "ChatCompletionMessageFunctionToolCall"]
    assert types[2].startswith("ParsedChatCompletion") and types[3] == "Verdict"
    assert (reply["choices"][0]["message"]["vendor_extra"], request_id, sure) == ([1], "req_1", True)
    assert not stage.on_disk("sk-never-on-disk")


def test_a_new_prompt_and_a_new_state_class_are_deployed_over_unfinished_runs(stage, model):
    for run, fatal_turn in [("early", 0), ("late", 1)]:
        assert stage.run("chat.py", model.url, 1, run, fatal_turn) is None
    assert stage.run("chat.py", model.url, 2, "early", -1) == {"result": ["Be brief.", "Be thorough.", "Be thorough."]}
    assert stage.run("chat.py", model.url, 2, "late", -1) == {"result": ["Be brief.", "Be brief.", "Be thorough."]}
    assert len(model.questions) == len(set(model.questions)) == 18

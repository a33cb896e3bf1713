"""The swarm and the chat back end in `examples`, killed part-way."""

import json
import sys
import threading
from collections import Counter
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from stage import PATIENCE, eventually

EXAMPLES = Path(__file__).parents[3] / "examples"
ASKING = "asking the model to "
REPORT = [
    "# Mercury",
    "On Mercury's orbit: the gist of 1 page(s).",
    "On Mercury's surface: the gist of 2 page(s).",
    "On Mercury's core: the gist of 3 page(s).",
    "On Mercury's missions: the gist of 4 page(s).",
]


def prompts(lines):
    return [line.strip().removeprefix(ASKING) for line in lines if line.startswith(ASKING)]


def test_a_killed_swarm_repeats_no_finished_research(stage):
    swarm, lines = stage.spawn(sys.executable, EXAMPLES / "swarm.py"), []
    for line in swarm.stdout:
        lines.append(line)
        if "read page 4" in line:
            break
    swarm.kill()
    before = prompts([*lines, *swarm.stdout])
    assert sum("read page 1" in prompt for prompt in before[:5]) == 4, "the researchers set out together"
    tree = stage.cli("show", "report", "--tree")
    assert tree.count("researcher") == 4 and "completed" in tree

    printed, complaints = stage.spawn(sys.executable, EXAMPLES / "swarm.py", 0).communicate(timeout=PATIENCE)
    *lines, spent = printed.splitlines()
    assert (lines[-5:], complaints) == (REPORT, "")

    # Only the call that a researcher was in the middle of may be made again, and the first had long finished.
    asked = Counter(before + prompts(lines))
    latest = {prompt.partition("Mercury's ")[2]: prompt for prompt in before}
    repeated = {prompt for prompt, times in asked.items() if times > 1}
    assert latest["missions"] in repeated <= {latest[angle] for angle in ("surface", "core", "missions")}
    assert len(asked) == 16 and max(asked.values()) == 2

    # A call that was reserved for counts at its ceiling, even if it had not yet reached the model.
    assert spent in [f"spent ${0.16 + 0.05 * lost:.2f} of $1.00" for lost in range(len(repeated), 4)]
    assert "A great many words" not in stage.cli("log", "report", "--json")


def test_a_swarm_that_runs_out_of_money_goes_on_after_a_top_up(stage):
    source = (EXAMPLES / "swarm.py").read_text().replace("Budget(usd=1)", "Budget(usd=0.1)")
    (stage.folder / "thrifty.py").write_text(source)
    before, complaints = stage.spawn(sys.executable, "thrifty.py", 0).communicate(timeout=PATIENCE)
    assert before.count(ASKING) == 6 and "onceward top-up" in complaints

    stage.cli("top-up", "report", "--usd", 1)
    after, complaints = stage.spawn(sys.executable, "thrifty.py", 0).communicate(timeout=PATIENCE)
    assert (after.splitlines()[-6:], complaints) == ([*REPORT, "spent $0.16 of $1.10"], "")
    assert (before + after).count(ASKING) == 16


class Model(BaseHTTPRequestHandler):
    """Calls three tools, and then repeats what they said. While `stalls` is set, it never finishes that reply."""

    def do_POST(self):
        messages = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"]
        self.server.requests.append(messages)
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        self.send(role="assistant")
        if messages[-1]["content"] == "Thanks":
            self.say("Any time.")
        elif messages[-1]["role"] == "user":
            self.say("Let me see. ")
            for index, (name, order) in enumerate([("refund", "1"), ("track", "2"), ("track", "3")]):
                call = {"index": index, "id": f"call_{index}", "type": "function"}
                self.send(tool_calls=[call | {"function": {"name": name, "arguments": '{"order":'}}])
                self.send(tool_calls=[{"index": index, "function": {"arguments": f'"{order}"}}'}}])
        elif self.server.stalls:
            self.say("Words that will be void")
            self.rfile.read()  # Until the caller dies.
            return
        else:
            self.say("; ".join(message["content"] for message in messages[-3:]))
        self.send("stop")
        self.wfile.write(b"data: [DONE]\n\n")

    def say(self, text):
        for start in range(0, len(text), 4):
            self.send(content=text[start : start + 4])

    def send(self, finish_reason=None, **delta):
        choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
        chunk = {"id": "c1", "object": "chat.completion.chunk", "created": 1, "model": "mock", "choices": [choice]}
        self.wfile.write(f"data: {json.dumps(chunk)}\n\n".encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def model():
    with ThreadingHTTPServer(("127.0.0.1", 0), Model) as server:
        server.requests, server.stalls = [], False
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


class BackEnd:
    """The example under uvicorn, and a reader of its chat `ada`."""

    def __init__(self, stage, model):
        self.stage, self.events = stage, []
        self.env = {
            "OPENAI_BASE_URL": f"http://127.0.0.1:{model.server_port}/v1",
            "OPENAI_API_KEY": "sk-mock",
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }
        self.start()

    def start(self):
        uvicorn = [sys.executable, "-m", "uvicorn", "--app-dir", EXAMPLES, "chat:app"]
        self.process = self.stage.spawn(*uvicorn, "--host", "127.0.0.1", "--port", 0, "--no-access-log", **self.env)
        for line in self.process.stderr:
            if "running on" in line:
                self.port = int(line.partition("127.0.0.1:")[2].split()[0])
                return
        pytest.fail(f"the back end did not start: {line}")

    def kill(self):
        """Returns the lines that it had printed. It must have had no complaints."""
        self.process.kill()
        assert self.process.stderr.read() == ""
        return self.process.stdout.read().splitlines()

    def open(self, method, path, body=None, **headers):
        connection = HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        self.stage.callback(connection.close)
        connection.request(method, f"/chats/ada/{path}", body, {"Content-Type": "application/json"} | headers)
        return self.stage.enter_context(connection.getresponse())

    def call(self, method, path, status=200, **body):
        with self.open(method, path, json.dumps(body) if body else None) as response:
            assert response.status == status
            return json.load(response)

    def read(self, until):
        """Connects as a browser does, from the last event that it had."""
        headers = {"Last-Event-ID": self.events[-1]["id"]} if self.events else {}
        response, fields = self.open("GET", "events", **headers), {}
        while not (fields == {} and until()):
            line = response.readline().decode()
            assert line, "the stream ended"
            if line.strip() and not line.startswith(":"):
                name, _, fields[name] = line.rstrip("\n").partition(": ")
            elif fields:
                self.events.append(fields | json.loads(fields["data"]))
                fields = {}

    def text(self):
        """What the reader shows, with a line for each whole reply."""
        shown = []
        for event in self.events:
            voided = event["event"] == "superseded"
            shown = [it for it in shown if it["call"] != event["call"]] if voided else [*shown, event]
        return "".join("\n" if it.get("done") else it["text"] for it in shown)


def test_a_chat_killed_in_mid_reply_is_read_whole_and_refunds_once(stage, model):
    model.stalls, refunds = True, stage.folder / "refunds.txt"
    chat = BackEnd(stage, model)
    chat.call("GET", "events", 404)
    assert chat.call("PUT", "messages/1", text="Refund 1. Where are 2 and 3?") == {"cursor": 0}
    (approval,) = eventually(lambda: chat.call("GET", "approvals"))
    assert approval["name"] == "refund"
    # Both lookups begin before either ends, and neither waits for the approval.
    tools = [chat.process.stdout.readline().split()[0] for _ in range(4)]
    assert tools == ["tracking", "tracking", "tracked", "tracked"] and not refunds.exists()

    chat.call("PUT", f"approvals/{approval['id']}", approved=True)
    chat.read(until=lambda: chat.text().startswith("Let me see. Words that"))
    assert chat.kill() == []

    model.stalls = False
    chat.start()
    chat.call("PUT", "messages/1", text="Refund 1. Where are 2 and 3?")
    chat.read(until=lambda: chat.text().endswith("\n"))
    reply = "Let me see. order 1 is refunded; order 2 is on its way; order 3 is on its way\n"
    assert chat.text() == reply

    assert chat.call("PUT", "messages/2", text="Thanks") == {"cursor": len(chat.events)}
    chat.read(until=lambda: chat.text().count("\n") == 2)
    assert chat.text() == reply + "Any time.\n"
    assert [int(event["id"]) for event in chat.events] == list(range(1, len(chat.events) + 1))
    assert sum(event["event"] == "superseded" for event in chat.events) == 1
    assert (chat.kill(), refunds.read_text()) == ([], "1\n")
    assert [len(messages) for messages in model.requests] == [2, 6, 6, 8] and model.requests[1] == model.requests[2]


def test_an_approval_outlives_the_back_end_and_a_refusal_reaches_the_model(stage, model):
    chat = BackEnd(stage, model)
    chat.call("PUT", "messages/1", text="Refund 1. Where are 2 and 3?")
    (approval,) = eventually(lambda: chat.call("GET", "approvals"))
    chat.kill()

    chat.start()
    chat.call("PUT", "approvals/question-999", 404, approved=True)
    chat.call("PUT", f"approvals/{approval['id']}", approved=False)
    chat.call("PUT", f"approvals/{approval['id']}", 409, approved=True)
    chat.read(until=lambda: chat.text().endswith("\n"))
    assert "denied" in chat.text() and chat.text().count("on its way") == 2
    assert not (stage.folder / "refunds.txt").exists()

"""The swarm and the chat back end in `examples`, killed part-way."""

import json
import sys
from collections import Counter
from http.client import HTTPConnection
from pathlib import Path

from chat_clients import (
    FINAL,
    OPENING,
    ORDER,
    VOID,
    Clerk,
    events_in,
    first_half,
    refunds,
    responding,
    shown,
    user,
    uvicorn,
)
from stage import PATIENCE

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


class BackEnd:
    """The example under uvicorn, and a client of its chat `ada`."""

    def __init__(self, stage, model):
        self.stage, self.model = stage, model
        self.start()

    def start(self):
        self.process, self.port = uvicorn(self.stage, EXAMPLES, "chat:app", **self.model.env)

    def kill(self):
        """It must have had no complaints."""
        self.process.kill()
        assert self.process.stderr.read() == ""

    def read(self, message=None, until=None):
        """Posts a message, or else resumes. Returns the events, up to the end or `until` the text ends so."""
        connection, events = HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE), []
        self.stage.callback(connection.close)
        if message:
            connection.request("POST", "/chats/ada", json.dumps({"messages": [message]}))
        else:
            connection.request("GET", "/chats/ada/any/stream")
        for line in self.stage.enter_context(connection.getresponse()):
            events += events_in(line.decode())
            if until and shown(events)[-1:] == [until]:
                break
        return events


def test_a_chat_killed_in_mid_reply_is_read_whole_and_refunds_once(stage):
    chat = BackEnd(stage, model := stage.enter_context(Clerk(VOID, FINAL)))
    asked, track = chat.read(user("1", ORDER)), ["track", {"order": "2"}, "order 2 is on its way"]
    assert track in shown(asked) and refunds(stage) == []
    chat.read(responding(asked, approved=True), until=first_half(VOID))
    chat.kill()

    model.go_on()
    chat.start()
    first, *tools, last = shown(chat.read())
    assert (first, sorted(tools), last) == (OPENING, [["refund", {"order": "1"}, "order 1 is refunded"], track], FINAL)
    assert shown(chat.read(user("2", "Thanks"))) == ["Any time."]
    chat.kill()
    assert [len(it.messages) for it in model.requests] == [1, 4, 4, 6] and refunds(stage) == ["1"]


def test_a_chat_tells_the_model_of_a_refusal_and_of_what_an_interrupted_turn_said_and_did(stage):
    chat = BackEnd(stage, model := stage.enter_context(Clerk(FINAL)))
    chat.read(responding(chat.read(user("1", ORDER)), approved=True), until=first_half(FINAL))
    assert shown(chat.read(user("2", "Wait"))) == ["Any time."]
    said, again, done = (it["content"] for it in model.requests[-1].body["messages"])
    assert (said, again) == (ORDER, "Wait") and "order 1 is refunded" in done

    model.go_on()
    chat.read(responding(chat.read(user("3", ORDER)), approved=False, reason="not twice"))
    assert "not twice" in model.requests[-1].results[0] and refunds(stage) == ["1"]

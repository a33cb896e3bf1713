"""The chat in `examples`, a model that stalls in mid-reply, and the code that docs/browsers.md gives for clients."""

import json
import re
import sys
import threading
from pathlib import Path

import pytest

from models import Model, Say
from stage import PATIENCE

ROOT = Path(__file__).parents[3]
PACKAGE = ROOT / "sdks/typescript"
ORDER = "Refund 1. Where is 2?"
OPENING, VOID, FINAL = "Let me see.", "Words that will be void.", "Order 1 is refunded, and 2 is on its way ✓"


def documented(language):
    (code,) = re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs/browsers.md").read_text(), re.DOTALL)
    return code


def first_half(text):
    return text[: len(text) // 2]


class Clerk(Model):
    """Calls two tools. Then it gives each of `attempts` in turn, and stalls halfway through it until it may `go_on`."""

    def __init__(self, *attempts):
        super().__init__(self.reply)
        self.attempts, self.going, self.interrupt = list(attempts), threading.Event(), self.stall
        self.env = {"OPENAI_BASE_URL": self.url, "OPENAI_API_KEY": "sk-mock", "NO_PROXY": "127.0.0.1"}
        self.env |= {"no_proxy": "127.0.0.1"}

    def reply(self, request):
        if request.messages[-1]["role"] == "tool":
            return Say(self.attempts.pop(0) if len(self.attempts) > 1 else self.attempts[0])
        calls = [("refund", {"order": "1"}), ("track", {"order": "2"})]
        return Say(OPENING, calls) if request.messages[-1]["content"] == ORDER else Say("Any time.")

    def stall(self, request, sent):
        return request.messages[-1]["role"] == "tool" and sent == 1 and not self.going.wait(PATIENCE)

    def go_on(self):
        self.going.set()

    def __exit__(self, *error):
        self.go_on()
        super().__exit__(*error)


def refunds(stage):
    file = stage.folder / "refunds.txt"
    return file.read_text().split() if file.exists() else []


def link_packages(stage):
    """Lets Node programs in the stage's folder import ours, and the clients."""
    (modules := stage.folder / "node_modules").mkdir()
    (modules / "onceward").symlink_to(PACKAGE)
    for name in ("ai", "@ai-sdk", "@ag-ui", "react", "react-dom", "zod"):
        (modules / name).symlink_to(PACKAGE / "node_modules" / name)


def uvicorn(stage, folder, app, port=0, **env):
    """Returns the process and its port."""
    flags = ["--app-dir", folder, "--host", "127.0.0.1", "--port", port, "--no-access-log"]
    process = stage.spawn(sys.executable, "-m", "uvicorn", app, *flags, **env)
    for line in process.stderr:
        if "running on" in line:
            return process, int(line.partition("127.0.0.1:")[2].split()[0])
    pytest.fail(f"the back end did not start: {line}")


def events_in(text):
    return [json.loads(it) for it in re.findall(r"(?m)^data: (\{.*)$", text)]


def user(id, text):
    """A message, in the form of both protocols."""
    return {"id": id, "role": "user", "parts": [{"type": "text", "text": text}], "content": text}


def shown(events):
    """The parts that stand, as the AI SDK folds them."""
    parts = {}
    for it in events:
        if it["type"] == "reset-step":
            parts.clear()
        elif it["type"] == "text-delta":
            parts[it["id"]] = parts.get(it["id"], "") + it["delta"]
        elif it["type"].startswith("data-") and "id" in it:
            parts[it["id"]] = {it["type"]: it["data"]}
        elif it["type"] == "tool-input-available":
            parts[it["toolCallId"]] = [it["toolName"], it["input"]]
        elif it["type"].startswith("tool-output"):
            parts[it["toolCallId"]][2:] = [it.get("output", it.get("errorText", "denied"))]
    return list(parts.values())


def responding(events, **approval):
    """The assistant's message, once its approval has been answered."""
    asked = [it for it in events if it["type"] == "tool-approval-request"][-1]
    part = {"state": "approval-responded", "approval": {"id": asked["approvalId"]} | approval}
    return {"id": events[0]["messageId"], "role": "assistant", "parts": [part]}

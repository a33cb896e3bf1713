"""One row's program, with a store, a provider and a folder of its own."""

import contextlib
import functools
import itertools
import json
import os
import signal
import subprocess
import sys

import onceward as ow
from stage import PATIENCE, PROGRAMS, Stage

from .provider import Provider
from .rows import PYTHON

MODELS = {"chat": "gpt-4o", "responses": "gpt-4o", "anthropic": "claude-sonnet-4-6"}
# Nothing else is passed on, so no program has a key to a real provider.
ENVIRONMENT = {
    "PATH": os.environ["PATH"],
    "PYTHONPATH": f"{PYTHON}:{PROGRAMS}",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "PYDANTIC_AI_NO_BANNER": "1",
    "NO_PROXY": "127.0.0.1",
    "NODE_USE_ENV_PROXY": "1",
    "NODE_NO_WARNINGS": "1",
}
BANK = [sys.executable, "-IS", str(PYTHON / "bank.py"), "transfer"]
SECRET = "a-secret-that-is-never-stored"


class Trial(Stage):
    """`launch` starts a program. These are the settings that the program finds in `errand.json`:

    api, stream, url, model   How to reach the model.
    runs                      The ids of the runs to start or resume, in turn.
    task                      What the model is told, in which ID stands for the run's id.
    usd                       The budget of each, if any.
    price                     The model's price, if it is to be given one.
    secret                    What it keeps in its context, and shows to a hosted MCP server.
    bank, mcp                 The command of an MCP server; if it is to have its tools, the seconds that they may take.
    hosted                    "step" or "effect": how it declares requests, which then name a hosted MCP server.
    images, cost              Whether the model has the provider's tool that makes images; the cost of a request.
    loop                      Whether it asks twice, in a loop whose state is the framework's messages.
    replay                    Whether it checks the runs with `replay`, in place of running them.
    threads                   Whether the server can keep a history, as Anthropic's does.
    racers                    How many processes it waits for, before it begins.
    """

    def __init__(self, folder, launch, row, way):
        super().__init__(folder)
        self.row, self._launch, self._numbers = row, launch, itertools.count()
        self.provider = self.enter_context(Provider())
        self.requests = self.provider.requests
        self.api, _, stream = way.partition("+")
        self.settings = {"api": self.api, "stream": bool(stream), "url": self.provider.url, "model": MODELS[self.api]}
        self.settings |= {"task": "Errand ID", "usd": 1, "secret": SECRET, "racers": 1, "bank": BANK, "threads": True}
        self.settings |= dict.fromkeys(["price", "mcp", "hosted", "images", "cost", "loop", "replay"])

    @functools.cached_property
    def rt(self):
        return self.enter_context(ow.Runtime(self.store))

    def script(self, *replies, **settings):
        """Has the model go by the length of the history, so that it says the same after a restart."""
        self.provider.script = lambda request: replies[request.turn]
        self.settings |= settings

    def begin(self, *runs, **env):
        settings = self.folder / "errand.json"
        (draft := settings.with_suffix(".draft")).write_text(json.dumps(self.settings | {"runs": runs or ["r"]}))
        draft.replace(settings)
        env |= ENVIRONMENT | {"ONCEWARD_STORE": str(self.store), "HOME": str(self.folder)}
        env |= dict.fromkeys(["HTTP_PROXY", "HTTPS_PROXY"], self.provider.url)
        number = next(self._numbers)
        files = [self.folder / f"{name}-{number}.txt" for name in ("stdout", "stderr")]
        process = self._launch(self.row.program, self.folder, env, *files)
        self.callback(process.wait, PATIENCE)
        self.callback(process.kill)
        return process, *files

    def end(self, begun):
        """What came of each run: its `result`, the kinds of its `waits`, or its `error`. `None` if it was killed."""
        process, stdout, stderr = begun
        if process.wait(PATIENCE) == -signal.SIGKILL:
            return None
        self.complaints = stderr.read_text()
        assert process.returncode == 0, self.complaints
        outcomes = [json.loads(line) for line in stdout.read_text().splitlines()]
        # A budget lets the first tool go alone, and says so. Otherwise a run that goes well prints nothing.
        is_quiet = all("waits for other calls to end" in line for line in self.complaints.splitlines())
        assert is_quiet or any("result" not in it for it in outcomes) or self.settings["mcp"], self.complaints
        return outcomes

    def run_each(self, *runs):
        return self.end(self.begin(*runs))

    def run(self, id="r", **env):
        outcomes = self.end(self.begin(id, **env))
        return outcomes and outcomes[0]

    @property
    def executed(self):
        """What the tools have done, by their own notes."""
        return self.notes("executed")

    @property
    def turns(self):
        return [request.turn for request in self.requests]

    def wait(self, run="r"):
        (wait,) = self.rt.get(run).waits
        return wait

    def answer(self, approves, run="r"):
        self.rt.get(run).answer(self.wait(run).id, approves)

    def calls(self, run="r"):
        return [entry.data["call"] for entry in self.rt.get(run).entries() if "call" in entry.data]

    def spent(self, run="r"):
        spent = self.rt.get(run).snapshot().spent
        return spent.tokens, spent.usd

    def is_stored(self, text):
        """Whether it is in any entry, once that is unpacked, or anywhere in the store's files."""
        in_entries = any(text in json.dumps(entry.data) for entry in self.rt.get("r").entries())
        # By another process: closing a file here would drop SQLite's locks on it.
        files = self.folder.glob(f"{self.store.name}*")
        return in_entries or subprocess.run(["grep", "-rqF", text, *files]).returncode == 0

    @contextlib.contextmanager
    def holding_payments(self):
        """Meanwhile `pay` does not return, once it has paid."""
        (hold := self.folder / "hold").touch()
        yield
        hold.unlink()

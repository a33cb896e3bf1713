"""`onceward agent` on a stage, with a scripted model."""

import json
import signal
import sys
from pathlib import Path

import pytest

from models import Model
from stage import PATIENCE, PROGRAMS

TASK = "Tidy up"
FILES = """
[workspace]
folder = "work"
[servers.files]
command = ["mcp-server-filesystem", "${workspace}"]
trust_hints = true
workspace_only = true
"""
TOOLS = f"""
[servers.tools]
command = {json.dumps([sys.executable, str(PROGRAMS / "tools.py")])}
"""
on_each_api = pytest.mark.parametrize("api", ["openai", "responses", "anthropic"])


def one_by_one(*replies):
    remaining = iter(replies)
    return lambda request: next(remaining)


def mark(file):
    """A call that leaves one more line in the file each time that it is made."""
    return "edit_file", {"path": file, "edits": [{"oldText": "END", "newText": "marked\nEND"}]}


class Agent:
    def __init__(self, stage, script, rest="", api="openai", model=""):
        self.stage, self.model = stage, stage.enter_context(Model(script))
        self.file = stage.folder / "helper.toml"
        head = f'instructions = "Be brief."\n[model]\nname = "m"\napi = "{api}"\nurl = "{self.model.url}"\n'
        self.file.write_text(f"{head}{model}\n{rest}")
        self.work = stage.folder / "work"
        self.work.mkdir(exist_ok=True)
        for name in "abc":
            (self.work / name).write_text("END")

    def start(self, id="r", **env):
        return self.stage.command("agent", self.file, TASK, "--id", id, "--json", **env)

    def finish(self, process):
        """Its report or its error, or `None` if it was killed. Its servers have ended too, as they share its pipes."""
        printed, _ = process.communicate(timeout=PATIENCE)
        return None if process.returncode == -signal.SIGKILL else json.loads(printed)

    def run(self, id="r", **env):
        return self.finish(self.start(id, **env))

    def show(self, id="r"):
        return json.loads(self.stage.cli("show", id, "--json"))

    def marks(self, folder=None):
        return [(Path(folder or self.work) / name).read_text().count("marked") for name in "abc"]

"""`onceward agent` needs no program. This writes its file, and runs the command."""

import contextlib
import json
import os
import sys
import tempfile
from pathlib import Path

import errand
from errand import settings

import onceward as ow
import onceward.__main__

ONCEWARD = str(Path(sys.executable).with_name("onceward"))
HOSTED = {
    "responses": f'tools = [{{ type = "mcp", server_label = "bank", server_url = "{errand.HOSTED_URL}" }}]',
    "anthropic": f'mcp_servers = [{{ type = "url", name = "bank", url = "{errand.HOSTED_URL}" }}]',
}
FILE = f"""
name = "errand"
{f"budget.usd = {settings.usd}" if settings.usd else ""}

[model]
api = "{"openai" if settings.api == "chat" else settings.api}"
name = "{settings.model}"
url = "{settings.url}/v1"
max_tokens = {errand.MAX_TOKENS}
retries = 0
{"price = {{ input = {input}, output = {output} }}".format(**settings.price) if settings.price else ""}
{f"extra.{HOSTED[settings.api]}" if settings.hosted else ""}

[servers.bank]
command = {json.dumps([*settings.bank, "look", "pay", "wire"])}
timeout = {settings.mcp or 60}
tools.look.read_only = true
tools.wire.approval = true
"""


def command(*arguments):
    """What the `onceward` command prints. It runs in this process, so that it is what a kill ends."""
    sys.argv, stdout = ["onceward", *arguments], os.dup(1)
    with tempfile.TemporaryFile() as printed:
        os.dup2(printed.fileno(), 1)
        with contextlib.suppress(SystemExit):
            onceward.__main__.main()
        os.dup2(stdout, 1)
        printed.seek(0)
        return json.load(printed)


def outcome(id, task):
    agent = ["agent", file, task, "--id", id, "--json"]
    report = command("replay", id, "--json", "--", ONCEWARD, *agent) if settings.replay else command(*agent)
    if "error" not in report:
        return {"result": report.get("answer")}
    if report["error"]["code"] != "waiting":
        return {"error": report["error"]["code"], "message": report["error"]["message"]}
    with ow.Runtime() as runtime:
        return {"waits": [wait.kind for wait in runtime.get(id).waits]}


Path(file := f"errand-{os.getpid()}.toml").write_text(FILE)
errand.tell_each(outcome)

"""Unfinished runs of `onceward agent`, as the first release stored them. The files here are never made again.

This ran in the folder above as `python -m format1_agent.make PROGRAM`, where PROGRAM was built from commit 82fe00c and
had its clock set back to 2024, so that no time on record is in the future. The key is for tests only.
"""

import hashlib
import json
import shutil
import sys
import tempfile
from pathlib import Path

from models import Refuse, Say, in_turn
from no_code import TASK, TOOLS, Agent
from stage import Stage

HERE = Path(__file__).parent
APIS = ["openai", "anthropic"]
MODEL = "context = 4000\nprice = { input = 1, output = 1 }"
REST = f"""
[budget]
usd = 1
[agents.other]
description = "Helps"
{TOOLS}
tools.recite.read_only = true
tools.recite.approval = true
"""


def digest(request):
    return hashlib.sha256(request.raw).hexdigest()


def waiting(request):
    """It waits for an approval in its second turn. That release made all but the last call of a cut-off reply."""
    calls = [("other", {"task": "Help"}), ("pay", {"cents": 2}), ("recite", {"times": 1}), ("pay", {"cents": 3})]
    script = in_turn(Say("", [("pay", {"cents": 1})]), Say("", calls, cut_off=True))
    return script(request) if request.task == TASK else Say("Helped.")


def summarising(request):
    """It fails in the request for a summary."""
    return Refuse(401) if request.turn else Say("", [("pay", {"cents": 1})], input=3000)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, Stage(Path(folder)) as stage:
        stage.command = lambda *args, **env: stage.spawn(sys.argv[1], *args, **env)
        last_requests = {}
        for api in APIS:
            for script in [waiting, summarising]:
                agent, id = Agent(stage, script, REST, api, MODEL), f"{api}-{script.__name__}"
                print(agent.run(id)["error"])
                last_requests[id] = digest(agent.model.requests[-1])
        (HERE / "last_requests.json").write_text(json.dumps(last_requests, indent=2) + "\n")
        print(stage.notes("paid"), [it.name for it in stage.folder.iterdir()])
        for name in ["ledger.db", "ledger.db.key"]:
            shutil.copyfile(stage.folder / name, HERE / name)

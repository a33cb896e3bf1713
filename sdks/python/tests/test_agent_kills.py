"""The agent is killed, with the reference filesystem server for its tools.

By default it is killed at one commit of each kind, chosen by AGENT_KILLS_SEED. `scripts/soak agent` sets
AGENT_KILLS=all, which kills it on both sides of every commit.
"""

import itertools
import json
import os
import random

import pytest

import onceward as ow
from models import Say, in_turn
from no_code import FILES, Agent, mark
from stage import Stage, eventually

APIS = ["openai", "responses", "anthropic"]
SCRIPT = in_turn(
    Say("First these.", [mark("a"), mark("b"), ("read_text_file", {"path": "c"})]),
    Say("Then this.", [mark("c")]),
    Say("All tidy."),
)


def see_through(agent):
    """Resumes the agent, and settles each doubt as a person would, by looking. Returns how many there were."""
    doubts = 0
    while "error" in (report := agent.run()):
        assert report["error"]["code"] == "waiting", report
        with ow.Runtime(agent.stage.store) as rt:
            for wait in rt.get("r").waits:
                has_happened = "marked" in (agent.work / wait.detail["args"]["arguments"]["path"]).read_text()
                rt.get("r").settle(wait.id, ow.Happened("Edited.") if has_happened else ow.NotHappened())
                doubts += 1
    assert (report["answer"], agent.marks()) == ("All tidy.", [1, 1, 1])
    results = agent.model.requests[-1].results
    assert len(results) == 4 and not any("Error" in result for result in results)
    with ow.Runtime(agent.stage.store) as rt:
        assert [(record.status, record.runs) for record in rt.records.list().items] == [("FULFILLED", ["r"])]
    return doubts


def kills(kinds):
    """Where to die, given the kind of each commit of a whole run."""
    if os.environ.get("AGENT_KILLS") == "all":
        return [f"{side}:{commit}" for side in ["before", "after"] for commit in range(1, len(kinds) + 1)]
    chance, points = random.Random(os.environ.get("AGENT_KILLS_SEED", "1")), []
    for kind in dict.fromkeys(kinds):
        commit = chance.choice([commit for commit, its in enumerate(kinds, 1) if its == kind])
        # An effect that has begun, and whose outcome is lost, leaves a doubt.
        side = {"effect.begun": "after", "effect.completed": "before"}.get(kind) or chance.choice(["before", "after"])
        points.append(f"{side}:{commit}")
    return points


def test_killed_at_a_commit_it_ends_with_a_valid_history_and_no_repeated_write(stage):
    assert Agent(stage, SCRIPT, FILES).run(ONCEWARD_CRASH_LOG="commits.jsonl")["answer"] == "All tidy."
    kinds = [commit and commit["kind"] for commit in stage.notes("commits")]
    assert {"step.completed", "effect.begun", "effect.completed", "loop.checkpoint"} <= set(kinds)
    points, deaths, doubts = kills(kinds), 0, 0
    for point, api in zip(points, itertools.cycle(APIS)):
        (folder := stage.folder / point.replace(":", "-")).mkdir()
        with Stage(folder) as own:
            agent = Agent(own, SCRIPT, FILES, api)
            deaths += agent.run(ONCEWARD_CRASH=point) is None
            doubts += see_through(agent)
            sent = {(request.turn, request.raw) for request in agent.model.requests}
            assert len(sent) == 3, f"after a kill {point}, a request that is made again has the same bytes"
    # Calls that are made at once may share a commit, so a run can end before the last few.
    assert deaths > len(points) / 2 and doubts > 0


@pytest.mark.parametrize(("api", "events"), [("openai", 8), ("responses", 13), ("anthropic", 22)])
def test_killed_in_mid_stream_it_makes_no_call_of_that_reply(stage, api, events):
    agent, started = Agent(stage, SCRIPT, FILES, api), []
    agent.model.interrupt = lambda request, sent: sent == events and not eventually(lambda: started)[0].kill()
    started.append(agent.start())
    assert (agent.finish(started[0]), agent.marks()) == (None, [0, 0, 0])
    agent.model.interrupt = lambda request, sent: False
    assert see_through(agent) == 0
    first, again, *_, last = agent.model.requests
    assert first.raw == again.raw and json.dumps(last.body).count("c2ln==") == (4 if api == "openai" else 2)

"""The agent is killed everywhere, with the reference filesystem server for its tools."""

import itertools
import json

import pytest

import onceward as ow
from models import Say, in_turn
from no_code import FILES, Agent, mark
from stage import Stage, eventually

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


@pytest.mark.parametrize(("side", "api"), [("before", "openai"), ("after", "anthropic")])
def test_killed_at_each_commit_it_ends_with_a_valid_history_and_no_repeated_write(tmp_path, side, api):
    doubts = 0
    for commit in itertools.count(1):
        (folder := tmp_path / str(commit)).mkdir()
        with Stage(folder) as stage:
            agent = Agent(stage, SCRIPT, FILES, api)
            if agent.run(ONCEWARD_CRASH=f"{side}:{commit}"):
                break
            doubts += see_through(agent)
            sent = {(request.turn, request.raw) for request in agent.model.requests}
            assert len(sent) == 3, "a request that is made again has the same bytes"
    assert commit > 25 and doubts > 0


@pytest.mark.parametrize(("api", "events"), [("openai", 4), ("openai", 8), ("anthropic", 12), ("anthropic", 22)])
def test_killed_in_mid_stream_it_makes_no_call_of_that_reply(stage, api, events):
    agent, started = Agent(stage, SCRIPT, FILES, api), []
    agent.model.interrupt = lambda request, sent: sent == events and not eventually(lambda: started)[0].kill()
    started.append(agent.start())
    assert (agent.finish(started[0]), agent.marks()) == (None, [0, 0, 0])
    agent.model.interrupt = lambda request, sent: False
    assert see_through(agent) == 0
    first, again, *_, last = agent.model.requests
    assert first.raw == again.raw and json.dumps(last.body).count("c2ln==") == (4 if api == "openai" else 2)

"""People acting on runs that real processes drive. What happened is counted outside the store."""

import json

import pytest

import onceward as ow
from stage import PATIENCE, eventually, kinds

DECIDING = """
    import sys

    @ow.effect
    def carry_out(decision):
        world.note("carried out", decision)
        return decision

    agent = ow.agent(name="a")(lambda: carry_out(ow.ask("amount", answer=int)))
    rt = ow.Runtime()
    if sys.argv[1:]:
        world.note("ready")
        world.wait_for("ready", int(sys.argv[2]))
        try:
            rt.get("r").answer("question-2", int(sys.argv[1]))
            world.note("won", int(sys.argv[1]))
        except ow.Conflict as conflict:
            world.note("lost", str(conflict))
    world.tell(rt.run, "r", agent)
"""


def test_sixteen_racing_answers_make_one_decision(stage):
    assert stage.run(DECIDING) == {"waits": ["question"]}
    racers = [stage.start(DECIDING, number, 16, ONCEWARD_ACTOR=f"racer {number}") for number in range(16)]
    told = [stage.finish(racer) for racer in racers]
    (winner,) = stage.notes("won")
    assert told == [{"result": winner}] * 16
    assert stage.notes("carried out") == [winner]
    assert stage.notes("lost") == [f"question-2 of run r was already answered by racer {winner} with {winner}"] * 15


@pytest.mark.parametrize("commit", [1, 2])
def test_a_winner_that_dies_just_after_answering_does_not_strand_the_run(stage, commit):
    stage.run(DECIDING)
    assert stage.run(DECIDING, 7, 1, ONCEWARD_CRASH=f"after:{commit}") is None
    assert stage.run(DECIDING, 8, 1) == {"result": 7}
    assert stage.notes("carried out") == [7]


TOOLS = """
    import asyncio, sys

    @ow.effect(approval=lambda id, tool: tool != "search")
    async def call_tool(id, tool):
        await asyncio.sleep(0.3 if tool == "search" else 0)
        world.note("called", tool)
        return tool

    @ow.agent
    async def agent():
        # The model gives every call the same id.
        return await asyncio.gather(*(call_tool("call_0", tool) for tool in sys.argv[1:]))

    world.tell(ow.Runtime().run, "r", agent)
"""


def test_an_ungated_siblings_result_survives_a_park(stage, rt):
    assert stage.run(TOOLS, "delete", "search") == {"waits": ["question"]}
    assert stage.notes("called") == ["search"]
    rt.get("r").answer(rt.get("r").waits[0].id, True)
    assert stage.run(TOOLS, "delete", "search") == {"result": ["delete", "search"]}
    assert stage.notes("called") == ["search", "delete"]


def test_three_gated_calls_with_one_tool_call_id_need_three_approvals(stage, rt):
    for approved in range(3):
        assert stage.run(TOOLS, *["delete"] * 3) == {"waits": ["question"] * (3 - approved)}
        assert len(stage.notes("called")) == approved
        rt.get("r").answer(rt.get("r").waits[-1].id, True)
    assert stage.run(TOOLS, *["delete"] * 3) == {"result": ["delete"] * 3}


SLOW = """
    @ow.effect
    def pay(number):
        world.note("began", number)
        world.wait_for("go", number)
        return number

    @ow.agent
    def agent():
        for number in range(3):
            try:
                pay(number)
            except BaseException:
                pass

    world.tell(ow.Runtime().run, "r", agent)
"""


def in_its_second_payment(stage):
    agent = stage.start(SLOW)
    eventually(lambda: stage.notes("began") == [0, 1])
    return agent


def go(stage):
    (stage.folder / "go.jsonl").write_text("1\n1\n")


def test_a_pause_lets_the_running_effect_finish_and_begins_no_other(stage, rt):
    agent = in_its_second_payment(stage)
    rt.get("r").pause(reason="overnight")
    with pytest.raises(ow.Conflict, match="is running"):
        rt.get("r").edit([])
    with pytest.raises(ow.Conflict, match="in flight"):
        rt.get("r").fork("f")
    go(stage)
    assert stage.finish(agent) == stage.run(SLOW) == {"waits": ["paused"]}
    assert "overnight" in rt.get("r").waits[0].detail["reason"]
    assert (stage.notes("began"), kinds(rt).count("effect.completed")) == ([0, 1], 2)
    rt.get("r").resume()
    assert stage.run(SLOW) == {"result": None}
    assert stage.notes("began") == [0, 1, 2]


def test_a_cancel_reports_what_happened_and_records_what_was_in_flight(stage, rt):
    agent = in_its_second_payment(stage)
    report = rt.get("r").cancel(reason="wrong customer")
    assert ([it.args for it in report.happened], len(report.in_flight), report.in_doubt) == ([{"number": 0}], 1, [])
    assert rt.get("r").status == "cancelled"
    go(stage)
    assert "wrong customer" in stage.finish(agent)["message"]
    assert stage.run(SLOW)["code"] == "cancelled"
    assert [it.result for it in rt.get("r").cancel().happened] == stage.notes("began") == [0, 1]
    with pytest.raises(ow.Conflict, match="was cancelled by"):
        rt.get("r").pause()


def test_a_doubt_outlives_a_cancel_and_can_still_be_settled(stage, rt):
    agent = in_its_second_payment(stage)
    agent.kill()
    agent.wait()
    assert "onceward settle r doubt-4" in stage.cli("cancel", "r")
    rt.get("r").settle("doubt-4", ow.NotHappened())
    assert (rt.get("r").status, rt.get("r").waits) == ("cancelled", [])
    stage.cli("verify")


def test_log_follows_a_run_to_its_end(stage):
    agent = in_its_second_payment(stage)
    follower = stage.command("log", "r", "--follow", "--json")
    assert json.loads(follower.stdout.readline())["kind"] == "run.started"
    go(stage)
    stage.finish(agent)
    assert follower.wait(PATIENCE) == 0
    assert [json.loads(line)["seq"] for line in follower.stdout] == list(range(1, 9))


TRIP = """
    import sys

    def cancel_booking(receipt, what):
        world.note("world", f"cancel {what}")

    @ow.effect(undo=cancel_booking, once=lambda what: what)
    def book(what):
        world.note("world", f"book {what}")
        return f"receipt for {what}"

    @ow.effect
    def email(text):
        world.note("world", f"email {text}")

    @ow.agent
    def trip():
        city = ow.ask("city", answer=str)
        return [book("insurance"), email("booking"), book(f"flight to {city}"), book(f"hotel in {city}")]

    world.tell(ow.Runtime().run, sys.argv[1], trip)
"""


def trip_to_paris(stage, rt):
    stage.run(TRIP, "r")
    rt.get("r").answer("question-2", "Paris")
    assert "result" in stage.run(TRIP, "r")
    (stage.folder / "world.jsonl").unlink()
    return rt.get("r")


def test_a_fork_of_a_fork_leaves_both_ancestors_unchanged_and_repeats_none_of_their_effects(stage, rt):
    parent = trip_to_paris(stage, rt)
    child = parent.fork("child", at=2, answer="Rome", effects="live")
    assert stage.run(TRIP, "child")["result"][3] == "receipt for hotel in Rome"
    before = [parent.entries(), child.entries()]

    for id, city in [("to Paris", "Paris"), ("to Rome", "Rome"), ("to Oslo", "Oslo")]:
        assert len(child.fork(id, at=2, answer=city, effects="live").left_behind) == 6
        assert stage.run(TRIP, id)["result"][3] == f"receipt for hotel in {city}"
    new = [f"book {what} {city}" for city in ("Rome", "Oslo") for what in ("flight to", "hotel in")]
    assert stage.notes("world") == new
    assert [parent.entries(), child.entries()] == before
    assert "child at entry 2, a fork of r at entry 2" in stage.cli("show", "to Oslo")
    stage.cli("verify")


def test_a_revert_undoes_newest_first_once_and_an_undone_effect_fires_afresh(stage, rt):
    trip_to_paris(stage, rt)
    said = stage.cli("revert", "r", "--to", 2, "--effects", "live")
    assert "email" in said.split("have no undo")[1] and stage.notes("world") == []
    stage.cli("revert", "r", "second", "--to", 2)

    assert stage.run(TRIP, "r-revert", ONCEWARD_CRASH="after:3") is None
    assert stage.run(TRIP, "r-revert") == stage.run(TRIP, "second") == {"waits": ["question"]}
    assert stage.notes("world") == ["cancel hotel in Paris", "cancel flight to Paris", "cancel insurance"]
    assert [effect.name for effect in rt.get("r").fork("later", at=2).left_behind] == ["email"]

    rt.get("r-revert").answer("question-2", "Paris")
    assert "result" in stage.run(TRIP, "r-revert")
    assert stage.notes("world")[3:] == ["book insurance", "book flight to Paris", "book hotel in Paris"]
    stage.cli("verify")


RENT = """
    @ow.effect
    def pay(cents):
        world.note("paid", cents)

    def turn(state: dict):
        pay(500)
        if state["month"] == 2 and not state["checked"]:
            ow.ask("check")
        return ow.Done(state) if state["month"] == 4 else state | {"month": state["month"] + 1}

    world.tell(ow.Runtime().run, "r", ow.agent(name="a")(lambda: ow.loop(turn, {"month": 0, "checked": False})))
"""


def test_after_an_edit_a_payment_made_on_every_turn_is_still_made_on_every_turn(stage, rt):
    assert stage.run(RENT) == {"waits": ["question"]}
    (left,) = rt.get("r").edit([{"op": "replace", "path": "/checked", "value": True}])
    assert (left.name, left.args, len(stage.notes("paid"))) == ("pay", {"cents": 500}, 3)
    assert stage.run(RENT) == {"result": {"month": 4, "checked": True}}
    assert stage.notes("paid") == [500] * 5

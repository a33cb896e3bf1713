"""Tools: what is recorded, who is asked, and what counts as proof that nothing was done."""

import pytest

import onceward as ow
from stage import eventually

from .rows import IS_SOAK
from .trial import SECRET
from .wires import Reply

DONE, ANSWERED = Reply("Done."), {"result": "Done."}
QUESTION, DOUBT = {"waits": ["question"]}, {"waits": ["doubt"]}
PAY, WIRE = ("pay", {"cents": 5}), ("wire", {"cents": 900})


def calling(*calls):
    return Reply(calls=list(calls))


@pytest.mark.needs("undeclared tools")
def test_an_undeclared_tool_is_an_effect_which_a_replay_does_not_repeat(trial):
    trial.script(calling(PAY), calling(WIRE), DONE)
    assert trial.run() == QUESTION
    trial.answer(True)
    assert trial.run() == ANSWERED
    assert (trial.executed, trial.turns) == (["pay 5", "wire 900"], [0, 1, 2])
    # `onceward agent` puts the server's name in front.
    assert ("effect", "pay") in [(it["kind"], it["name"].removeprefix("bank.")) for it in trial.calls()]


def test_a_kill_inside_an_undeclared_tool_is_a_doubt_which_a_person_settles(trial):
    trial.script(calling(PAY), DONE)
    with trial.holding_payments():
        begun = trial.begin()
        eventually(lambda: trial.executed)
        begun[0].kill()
        assert trial.end(begun) is None
    assert trial.run() == DOUBT
    trial.rt.get("r").settle(trial.wait().id, ow.Happened("it went through"))
    assert trial.run() == ANSWERED
    assert (trial.executed, trial.turns) == (["pay 5"], [0, 1])
    assert "it went through" in trial.requests[1].results[0]


@pytest.mark.needs("parallel tools")
def test_the_calls_of_one_reply_run_side_by_side(trial):
    """There is no budget, as under one the first call that declares no cost goes alone."""
    trial.script(calling(("look", {"me": "x", "other": "y"}), ("look", {"me": "y", "other": "x"})), DONE, usd=None)
    assert trial.run() == ANSWERED
    assert sorted(trial.requests[1].results) == ["x saw y", "y saw x"]


def test_processes_that_race_to_resume_an_approved_call_make_it_once(trial):
    trial.script(calling(WIRE), DONE)
    assert (trial.run(), trial.executed) == (QUESTION, [])
    assert trial.wait().name.removeprefix("bank.") == "wire" and str(WIRE[1]) in str(trial.wait().detail["args"])
    trial.answer(True)
    racers = 8 if IS_SOAK else 3
    trial.settings["racers"] = len(trial.notes("ready")) + racers
    assert [trial.end(it) for it in [trial.begin() for _ in range(racers)]] == [[ANSWERED]] * racers
    assert (trial.executed, trial.turns) == (["wire 900"], [0, 1])


def test_a_denied_call_is_not_made_and_the_model_is_told(trial):
    trial.script(calling(WIRE), DONE)
    assert trial.run() == QUESTION
    trial.answer(False)
    assert (trial.run(), trial.executed) == (ANSWERED, [])
    assert "refused" in trial.requests[1].results[0]


@pytest.mark.needs("once")
def test_a_business_key_holds_across_runs(trial):
    trial.script(calling(("refund", {"order": "1042", "cents": 5})), DONE)
    assert (trial.run_each("r", "s"), trial.executed) == ([ANSWERED] * 2, ["refund 1042"])
    assert [request.results for request in trial.requests if request.turn] == [["refunded 1042"]] * 2


@pytest.mark.needs("once", "undeclared tools")
def test_the_model_is_told_when_a_business_key_was_used_with_other_arguments(trial):
    cents = {"Errand r": 5, "Errand s": 6}
    trial.provider.script = lambda it: DONE if it.turn else calling(("refund", {"order": "7", "cents": cents[it.task]}))
    assert (trial.run_each("r", "s"), trial.executed) == ([ANSWERED] * 2, ["refund 7"])
    assert "other arguments" in trial.requests[-1].results[0]


@pytest.mark.needs("once", "undeclared tools")
def test_a_rule_gets_the_arguments_that_the_tool_would_and_no_mistake_of_the_model_fails_the_run(trial):
    """The rule asks for approval unless `cents` is under 100. A framework may convert an argument, or refuse it."""
    sent = {"text": {"order": "1", "cents": "500"}, "extra": {"order": "2", "cents": 5, "why": "late"}, "missing": {}}
    trial.script(task="ID")
    trial.provider.script = lambda it: DONE if it.turn else calling(("refund", sent[it.task]))
    text, extra, missing = trial.run_each(*sent)
    assert text in (QUESTION, ANSWERED) and (extra, missing) == (ANSWERED, ANSWERED)
    assert trial.executed in ([], ["refund 2"])


def choosing(card, city):
    """A step and an effect change the context side by side. The rules of `ship` read it, as `ship` does."""
    return calling(("choose", {"card": card}), ("address", {"city": city})), calling(("ship", {})), DONE


@pytest.mark.needs("context")
def test_what_tools_change_in_the_context_outlives_a_replay_and_the_rest_is_not_stored(trial):
    trial.script(*choosing("card-B", "Oslo"))
    assert trial.run() == QUESTION
    trial.answer(True)
    assert trial.run() == ANSWERED
    assert sorted(trial.executed) == ["address Oslo", "choose card-B", "ship card-B Oslo"]
    assert trial.is_stored("Oslo") and not trial.is_stored(SECRET)


@pytest.mark.needs("context")
def test_the_rules_for_approval_and_once_see_the_context(trial):
    """Card A needs no approval, and the business key is the city."""
    cities = {"Errand r": "Oslo", "Errand s": "Oslo", "Errand t": "Lima"}
    trial.provider.script = lambda request: choosing("card-A", cities[request.task])[request.turn]
    assert trial.run_each("r", "s", "t") == [ANSWERED] * 3
    assert [it for it in trial.executed if it.startswith("ship")] == ["ship card-A Oslo", "ship card-A Lima"]


@pytest.mark.needs("context")
def test_a_change_to_the_context_that_cannot_be_recorded_stops_the_run(trial):
    trial.script(calling(("choose", {"card": "unrecordable"})), calling(PAY), DONE)
    outcome = trial.run()
    assert outcome.get("error") == "invalid" and "card" in outcome["message"], outcome
    assert (trial.executed, trial.turns) == (["choose unrecordable"], [0])


@pytest.mark.needs("mcp")
def test_an_mcp_protocol_error_timeout_or_closed_connection_is_a_doubt(trial):
    """The model would ask again, if it were told of an error."""
    mishaps, trial.settings["mcp"] = ["error-32602", "hang", "close"], 2
    trial.settings["task"] = "ID"
    trial.provider.script = lambda it: DONE if it.turn == 2 else calling(("transfer", {"then": it.task}))
    assert trial.run_each(*mishaps) == [DOUBT] * 3
    assert (trial.executed, trial.turns) == ([f"transfer {it}" for it in mishaps], [0] * 3)


@pytest.mark.needs("mcp")
def test_an_mcp_reply_that_is_marked_as_an_error_goes_to_the_model_and_frees_no_key(trial):
    trial.script(calling(("transfer", {"then": "complain"})), DONE, mcp=30)
    runs = ["r"] if "once" in trial.row.lacks else ["r", "s"]
    assert (trial.run_each(*runs), trial.executed) == ([ANSWERED] * len(runs), ["transfer complain"])
    assert ["overdrawn" in request.results[0] for request in trial.requests if request.turn] == [True] * len(runs)

"""One scenario on each real framework. `programs/errand.py` has its tools, and `programs/errand_*.py` its agents."""

import json
from decimal import Decimal

import pytest

import onceward as ow
from models import USAGE, Model, Say, in_turn
from stage import PROGRAMS, eventually

pytestmark = pytest.mark.parametrize("program", sorted(file.name for file in PROGRAMS.glob("errand_*.py")))

LOOKS = Say("", [("look", {"me": "x", "other": "y"}), ("look", {"me": "y", "other": "x"})])
PAY, WIRE, DONE = Say("", [("pay", {"cents": 5})]), Say("", [("wire", {"cents": 900})]), Say("Done.")


def test_killed_after_an_effect_it_repeats_no_model_call_and_no_tool(stage, rt, program):
    started = []

    def script(request):
        if request.turn == 2 and started:
            started.pop().kill()
        return [LOOKS, PAY, PAY, DONE][request.turn]

    with Model(script) as model:
        started.append(process := stage.start(program, MODEL_URL=model.url))
        process.communicate()
        assert stage.notes("executed")[2:] == ["pay 5"]
        assert stage.run(program, MODEL_URL=model.url) == {"result": "Done."}
    # The request that the kill cut short had no reply. The second payment is the model's own, under a reused id.
    assert [request.turn for request in model.requests] == [0, 1, 2, 2, 3]
    assert sorted(stage.notes("executed")) == ["look x", "look y", "pay 5", "pay 5"]
    assert model.requests[2].body == model.requests[3].body
    (budget,) = rt.get("r").snapshot().budgets
    assert budget.spent.tokens >= 4 * sum(USAGE.values()) and budget.spent.usd >= 4 * Decimal("0.00035")


def test_killed_inside_an_effect_it_waits_for_a_person(stage, rt, program):
    with Model(in_turn(PAY, DONE)) as model:
        assert stage.run(program, MODEL_URL=model.url, DIE_PAYING="yes") is None
        assert stage.run(program, MODEL_URL=model.url) == {"waits": ["doubt"]}
        rt.get("r").settle(rt.get("r").waits[0].id, ow.Happened("it went through"))
        assert stage.run(program, MODEL_URL=model.url) == {"result": "Done."}
    assert stage.notes("executed") == ["pay 5"] and len(model.requests) == 2
    assert "it went through" in json.dumps(model.requests[1].results)


def test_eight_processes_that_resume_one_approval_fire_it_once(stage, rt, program):
    with Model(in_turn(WIRE, DONE)) as model:
        assert stage.run(program, MODEL_URL=model.url) == {"waits": ["question"]}
        (wait,) = rt.get("r").waits
        assert (wait.name, wait.detail["args"], stage.notes("executed")) == ("wire", {"arguments": {"cents": 900}}, [])
        stage.cli("answer", "r", wait.id, "true")
        racers = [stage.start(program, 9, MODEL_URL=model.url) for _ in range(8)]
        eventually(lambda: len(stage.notes("ready")) >= 5)
        assert [stage.finish(racer) for racer in racers] == [{"result": "Done."}] * 8
    assert stage.notes("executed") == ["wire 900"] and len(model.requests) == 2

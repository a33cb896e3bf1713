"""Prices that users give, and what the core does about a call to a model."""

import json
import os
from decimal import Decimal

import pytest

import onceward as ow
from onceward._model_calls import ModelCalls, Request, answered
from stage import waits_of

USED = "print(json.dumps(str(ow.price(sys.argv[1], input_tokens=1_000_000, output_tokens=100_000).usd)))"
TABLE = [
    {
        "id": "openai",
        "name": "OpenAI",
        "api_pattern": "openai",
        "model_match": {"starts_with": "gpt-"},
        "models": [{"id": "gpt-99", "match": {"equals": "gpt-99"}, "prices": {"input_mtok": 7, "output_mtok": 20}}],
    }
]


def asking(model, sent, *, declaration=ow.step, finish="stop", inside=False):
    """An agent that asks `model` once, as an adapter would."""
    calls, request = ModelCalls("model", declaration), {"model": model, "messages": [{"role": "user", "text": "Psst"}]}

    def work():
        sent.append(model)
        reply = {"text": "Well", "finish": finish, "usage": {"input": 1000, "output": 100}}
        return answered("neutral", request, reply, whole=True)

    def ask():
        return calls.call(request, work, Request(model))

    return ow.agent(name="agent")(lambda: (ow.step(name="outer")(ask) if inside else ask)())


@pytest.mark.parametrize("inside", [False, True])
def test_a_model_with_no_price_is_not_asked_under_a_budget_in_dollars_until_it_has_one(anywhere, inside, request):
    model, sent = f"ours {request.node.name}", []
    agent = asking(model, sent, inside=inside).options(budget=ow.Budget(usd=1))
    (wait,) = waits_of(anywhere, "r", agent)
    assert (wait.kind, sent) == ("held", []) and f'set_price("{model}", input=' in wait.detail["reason"]
    ow.set_price(model, input=2, output="10")
    anywhere.run("r", agent)
    assert (sent, anywhere.get("r").snapshot().spent.usd) == ([model], Decimal("0.003"))


@pytest.mark.parametrize(
    ("budget", "cost", "usd"),
    [(ow.Budget(tokens=9999), None, 0), (ow.Budget(usd=1), 0.25, 0.25), (ow.Budget(usd=1), 0, 0)],
)
def test_a_model_needs_no_price_if_dollars_are_not_limited_or_are_declared(rt, budget, cost, usd):
    rt.run("r", asking("unheard-of", [], declaration=ow.step(cost=cost)).options(budget=budget))
    spent = rt.get("r").snapshot().spent
    assert (spent.tokens, spent.usd) == (1100, Decimal(usd))


@pytest.mark.parametrize("how", [{"inside": True}, {"declaration": ow.step(ignore="messages")}])
def test_messages_that_are_not_stored_as_arguments_are_not_stored_for_the_console(rt, stage, how):
    rt.run("r", asking("gpt-4o", [], **how))
    (entry,) = [entry for entry in rt.get("r").entries() if entry.kind == "model.answered"]
    assert (entry.data["exchange"]["output_tokens"], stage.on_disk("Psst")) == (100, False)


@pytest.mark.parametrize(("finish", "ending", "attempts"), [("length", "cut_off", 1), ("error", "broken", 3)])
def test_only_a_broken_reply_is_asked_for_again(rt, finish, ending, attempts):
    sent = []
    with pytest.raises(ow.IncompleteReply) as raised:
        rt.run("r", asking("gpt-4o", sent, declaration=ow.step(retries=2, backoff=0), finish=finish))
    assert (raised.value.ending, raised.value.finish_reason, raised.value.text) == (ending, finish, "Well")
    assert (len(sent), rt.get("r").snapshot().spent.tokens) == (attempts, 1100 * attempts)


def test_a_price_can_be_like_anothers_and_has_rates_for_the_cache():
    tokens = {"input_tokens": 1000, "output_tokens": 100, "cache_read_tokens": 400, "cache_write_tokens": 100}
    ow.set_price("our-4o", like="gpt-4o")
    ow.set_price("our-own", input=2, output=10, cache_read=1)
    assert ow.price("our-4o", **tokens) == ow.price("gpt-4o", **tokens)
    assert ow.price("our-own", **tokens).usd == Decimal("0.0026")


@pytest.mark.parametrize(
    ("price", "why"),
    [
        ({"input": 1}, "needs both input and output"),
        ({"input": -1, "output": 1}, "input must be an amount"),
        ({"like": "unheard-of"}, "has no published price"),
        ({"like": "gpt-4o", "input": 1}, "both like and rates"),
    ],
)
def test_a_senseless_price_is_refused(price, why):
    with pytest.raises(ow.Invalid, match=why):
        ow.set_price("ours", **price)


def test_files_give_prices_and_a_newer_table(stage):
    ours = {"ours": {"input": 1, "output": 10}, "our-99": {"like": "gpt-99"}}
    (stage.folder / "ours.json").write_text(json.dumps(ours, indent=1), encoding="utf-8-sig", newline="\r\n")
    (stage.folder / "data.json").write_text(json.dumps(TABLE))
    files = os.pathsep.join(["ours.json", "data.json"])
    prices = [stage.run(f"import json, sys; {USED}", it, ONCEWARD_PRICES=files) for it in [*ours, "gpt-99", "gpt-4o"]]
    assert prices == ["2.00", "9.00", "9.00", "3.50"]


@pytest.mark.parametrize(("content", "why"), [(None, "No such file"), ('{"ours": {"inptu": 1}}', "inptu")])
def test_a_file_of_prices_that_cannot_be_used_is_an_error(stage, content, why):
    if content:
        (stage.folder / "ours.json").write_text(content)
    complaints = stage.start(f"import json, sys; {USED}", "gpt-4o", ONCEWARD_PRICES="ours.json").communicate()[1]
    assert "ONCEWARD_PRICES names ours.json" in complaints and why in complaints

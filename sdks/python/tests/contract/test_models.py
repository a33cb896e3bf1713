"""Requests to a model: which replies count, what they cost, and what is recorded of them."""

import json
from decimal import Decimal

import pytest

from .rows import IS_SOAK
from .trial import SECRET
from .wires import Reply

DONE, ANSWERED = Reply("Done."), {"result": "Done."}
PAY = [("pay", {"cents": 5})]
MILLION = 1_000_000


def most_of(ways):
    """Each format, and both a stream and a whole reply. The soak tries all."""
    return ways if IS_SOAK else ways[: max(2, len({it.partition("+")[0] for it in ways}))]


every_way = pytest.mark.ways(choose=most_of)
ways_with_hosted_mcp = pytest.mark.ways(
    choose=lambda ways: list({it.partition("+")[0]: it for it in ways if not it.startswith("chat")}.values())
)


def by_run(trial, replies):
    """Makes a run for each reply, in which the model says only that. Returns their outcomes, by the runs' ids."""
    trial.provider.script = lambda request: replies[request.task.removeprefix("Errand ")]
    return dict(zip(replies, trial.run_each(*replies), strict=True))


def refusal(trial):
    """Why the run does not go on. It is held, or else it is refused before it begins."""
    if (outcome := trial.run()) == {"waits": ["held"]}:
        return str(trial.wait().detail)
    assert outcome.get("error") == "invalid", outcome
    return outcome["message"]


def is_incomplete(outcome):
    return outcome.get("error") == "incomplete_reply"


@every_way
def test_a_reply_that_is_not_complete_runs_no_tool_and_is_not_taken_for_an_answer(trial):
    finishes = ["cut_off", "refused", "unknown"] + ["dropped"] * trial.settings["stream"]
    finishes += ["cancelled"] * (trial.api == "responses")
    replies = {f"{it}-calls": Reply(calls=PAY, finish=it) for it in finishes}
    outcomes = by_run(trial, replies | {it: Reply("I will now", finish=it) for it in finishes})
    assert trial.executed == []
    handed_over = {it: {"result": "I will now"} for it in ("cut_off", "refused") if trial.row.hands_over}
    assert {id: it for id, it in outcomes.items() if not is_incomplete(it)} == handed_over
    if trial.settings["stream"]:
        assert trial.spent("dropped")[0] > 500, "a stream that just stops is charged its ceiling"


# A model, the usage that it reports, and the tokens and millionths of a dollar that this comes to at its list prices.
BILLS = {
    # Gemini counts its reasoning only in the total.
    "chat": (
        "gemini-2.5-pro",
        {"prompt_tokens": 100, "completion_tokens": 20, "total_tokens": 8120},
        (8120, 100 * Decimal("1.25") + 8020 * 10),
    ),
    "responses": (
        "gpt-4o",
        {
            "input_tokens": 3000,
            "input_tokens_details": {"cached_tokens": 2000, "cache_write_tokens": 0},
            "output_tokens": 420,
            "output_tokens_details": {"reasoning_tokens": 400},
            "total_tokens": 3420,
        },
        (3420, 1000 * Decimal("2.5") + 2000 * Decimal("1.25") + 420 * 10),
    ),
    # A write to the cache for an hour costs more than one for five minutes. Compaction is left out of the totals.
    "anthropic": (
        "claude-sonnet-4-6",
        {
            "input_tokens": 100,
            "output_tokens": 10,
            "cache_read_input_tokens": 0,
            "cache_creation_input_tokens": 3000,
            "cache_creation": {"ephemeral_5m_input_tokens": 1000, "ephemeral_1h_input_tokens": 2000},
            "iterations": [
                {
                    "type": "compaction",
                    "input_tokens": 5000,
                    "output_tokens": 200,
                    "cache_read_input_tokens": 0,
                    "cache_creation_input_tokens": 0,
                }
            ],
        },
        (8310, 5100 * 3 + 210 * 15 + 1000 * Decimal("3.75") + 2000 * 6),
    ),
}


@every_way
def test_a_reply_is_charged_in_full(trial):
    model, usage, (tokens, millionths) = BILLS[trial.api]
    trial.script(Reply("Done.", usage=usage), model=model)
    assert (trial.run(), trial.spent()) == (ANSWERED, (tokens, millionths / MILLION))


@pytest.mark.ways(choose=lambda ways: [it for it in ways if not it.startswith("chat")])
def test_a_search_that_the_provider_runs_is_charged_its_fee(trial):
    """Both providers charge a cent for each."""
    trial.script(Reply("Done.", searches=2), model=BILLS[trial.api][0])
    for_tokens = {"responses": 100 * Decimal("2.5") + 10 * 10, "anthropic": Decimal(100 * 3 + 10 * 15)}[trial.api]
    assert (trial.run(), trial.spent()) == (ANSWERED, (110, for_tokens / MILLION + Decimal("0.02")))


# Anthropic's replies always have their usage.
@pytest.mark.ways(choose=lambda ways: [it for it in most_of(ways) if not it.startswith("anthropic")])
def test_a_reply_with_no_usage_is_charged_its_ceiling(trial):
    """The programs allow 500 tokens of output, and the input is taken to be a token for each byte."""
    trial.script(Reply("Done.", usage={}))
    assert trial.run() == ANSWERED
    tokens, usd = trial.spent()
    assert 500 + len("Errand r") < tokens < 4000
    assert usd * MILLION == (tokens - 500) * Decimal("2.5") + 500 * 10


def test_under_a_budget_in_dollars_a_model_is_called_only_once_it_has_a_price(trial):
    trial.script(DONE, model="our-deployment")
    assert "our-deployment has no known price" in refusal(trial)
    assert trial.requests == []
    trial.settings["price"] = {"input": 2, "output": 30}
    assert (trial.run(), trial.spent()) == (ANSWERED, (110, Decimal(100 * 2 + 10 * 30) / MILLION))


@pytest.mark.ways(choose=lambda ways: [it for it in ways if it == "responses"])
@pytest.mark.needs("declared cost")
def test_under_a_budget_in_dollars_the_provider_makes_images_only_at_a_declared_cost(trial):
    trial.script(DONE, images=True)
    assert ("images" in refusal(trial), trial.requests) == (True, [])
    trial.settings["cost"] = 0.25
    assert (trial.run(), trial.spent()) == (ANSWERED, (110, Decimal("0.25")))


@ways_with_hosted_mcp
def test_a_request_with_hosted_mcp_is_refused_as_a_step(trial):
    trial.script(DONE, hosted="step")
    assert "mcp" in refusal(trial).lower()
    assert trial.requests == []


@ways_with_hosted_mcp
@pytest.mark.needs("model as effect")
def test_as_an_effect_a_request_with_hosted_mcp_is_never_sent_twice_and_its_token_is_not_stored(trial):
    trial.script(500, hosted="effect")
    assert trial.run_each("r", "r") == [{"waits": ["doubt"]}] * 2
    (request,) = trial.requests
    assert SECRET in str(request.body) and not trial.is_stored(SECRET)


@every_way
def test_each_call_is_recorded_with_the_same_neutral_view(trial):
    trial.script(Reply(calls=PAY), DONE)
    assert trial.run() == ANSWERED
    views = [entry.data["exchange"] for entry in trial.rt.get("r").entries() if entry.kind == "model.answered"]
    for message in (it for view in views for it in [*view["messages"], view["reply"]]):
        for call in message.get("tool_calls", []):
            call["arguments"] = json.loads(call["arguments"])

    task, result = {"role": "user", "text": "Errand r"}, {"role": "tool", "text": "paid 5", "tool_call_id": "call_0"}
    call = {"id": "call_0", "name": "pay", "arguments": {"cents": 5}}
    paying, done = {"role": "assistant", "text": "On it.", "tool_calls": [call]}, {"role": "assistant", "text": "Done."}
    # Where the provider keeps the history, only what is new is sent.
    sent = [result] if "thread" in trial.requests[1].body else [task, paying, result]
    assert [(view["messages"], view["reply"]) for view in views] == [([task], paying), (sent, done)]
    for view in views:
        assert (view["model"], view["input_tokens"], view["output_tokens"]) == (trial.settings["model"], 100, 10)


@pytest.mark.needs("loop")
def test_unchanged_code_passes_a_replay_with_messages_in_the_state_of_a_loop(trial):
    trial.script(Reply(calls=PAY), DONE, Reply(calls=PAY), DONE, loop=True)
    assert trial.run() == ANSWERED
    done = trial.executed, trial.turns
    trial.settings["replay"] = True
    assert trial.run() == {"result": None}
    assert (trial.executed, trial.turns) == done

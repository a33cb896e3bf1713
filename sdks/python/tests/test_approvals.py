"""Approvals with a timeout, reminders, named approvers, and a reason for a denial."""

import itertools
import json
from datetime import timedelta

import pytest

import onceward as ow
from stage import beside_a_worker, eventually, kinds, result, waits_of


def shop(approval):
    paid = []

    @ow.effect(approval=approval)
    def pay(cents: int) -> str:
        paid.append(cents)
        return "paid"

    @ow.agent
    def agent(cents: int):
        try:
            return pay(cents)
        except ow.Denied as denial:
            return ["denied", denial.reason]
        except ow.Expired as expiry:
            return ["expired", str(expiry)]

    return agent, paid


def test_a_worker_reminds_and_then_expires_an_approval_which_can_never_be_given(anywhere):
    agent, paid = shop(ow.Approval(timeout=2, remind=0.05))
    run = anywhere.start("r", agent, 5)
    outcome = beside_a_worker(anywhere, lambda: result(run), agent)
    assert outcome == ["expired", "pay was not approved in time, and was not made"]
    asked, reminded, ended = itertools.islice(anywhere.events(0), 3)
    assert [it.type for it in (asked, reminded, ended)] == ["run.question", "run.reminder", "run.completed"]
    assert reminded.data == asked.data
    with pytest.raises(ow.Conflict):
        run.answer(asked.data["wait"]["id"], True)
    assert paid == []


def test_a_late_approval_is_refused_though_no_process_has_noticed_the_deadline(rt):
    agent, paid = shop(ow.Approval(timeout=1))
    (wait,) = waits_of(rt, "r", agent, 5)
    eventually(lambda: not rt.get("r").waits)
    with pytest.raises(ow.Conflict, match="has passed its deadline"):
        rt.get("r").answer(wait.id, True)
    assert (rt.run("r", agent, 5)[0], paid) == ("expired", [])
    assert "effect.begun" not in kinds(rt)


def test_the_reason_for_a_denial_reaches_the_agent_and_the_ledger(rt, stage):
    agent, paid = shop(ow.Approval(when=lambda cents: cents > 10))
    assert rt.run("small", agent, 5) == "paid"
    reason = "too much, who said: <b>that</b>?\nAsk again"
    for id, flags, told in (("r", ["--reason", reason], reason), ("quiet", [], None)):
        (wait,) = waits_of(rt, id, agent, 50)
        stage.cli("answer", id, wait.id, "false", *flags)
        assert rt.run(id, agent, 50) == ["denied", told]
        assert next(it for it in rt.get(id).entries() if it.kind == "question.answered").data.get("reason") == told
    assert paid == [5]


def test_only_a_named_approver_may_answer(server, stage):
    def runtime(name):
        key = json.loads(stage.cli("keys", "create", name, "--role", "approver", "--json"))["key"]
        return ow.Runtime(server.url, api_key=key)

    agent, paid = shop(ow.Approval(approvers=["finance"], timeout=timedelta(days=1)))
    with ow.Runtime(server.url, api_key=server.operator.key) as rt, runtime("finance") as named, runtime("it") as other:
        (wait,) = waits_of(rt, "r", agent, 5)
        assert wait.detail["approvers"] == ["finance"]
        for who, by in ((other, None), (other, "finance"), (rt, None), (rt, "it")):
            with pytest.raises(ow.Forbidden, match="only finance may answer for pay"):
                who.get("r").answer(wait.id, True, by=by)
        with pytest.raises(ow.Forbidden, match="names its approvers"):
            rt.get("r").fork("f", at=wait.seq, answer=True, effects="live")
        named.get("r").answer(wait.id, True)
        assert (rt.run("r", agent, 5), paid) == ("paid", [5])


@pytest.mark.parametrize(
    ("terms", "why"),
    [
        ({"timeout": 0}, "more than zero"),
        ({"timeout": "1h"}, "number of seconds"),
        ({"timeout": 60, "remind": [60]}, "after its timeout"),
        ({"approvers": []}, "nobody could answer"),
        ({"approvers": [None]}, "must be a str"),
        ({"when": 100}, "must be a function"),
    ],
)
def test_terms_that_cannot_be_meant_are_refused_where_they_are_declared(terms, why):
    with pytest.raises(ow.Invalid, match=why):
        ow.Approval(**terms)

"""What a run would otherwise lose or repeat without a word: late outcomes, signals, and effects after an edit."""

import json
import signal
from dataclasses import dataclass, field

import pytest

import onceward as ow
from stage import eventually, waits_of
from test_crashes import allow, freeze

PAYER = """
    import sys

    @ow.effect(timeout=0.01, keyed=3600 if sys.argv[2] == "keyed" else None)
    def pay():
        world.note("paying", sys.argv[1])
        world.wait_for(f"go {sys.argv[1]}")
        world.note("paid", sys.argv[1])
        return "receipt" if sys.argv[2] == "keyed" else f"receipt of the {sys.argv[1]}"

    @ow.agent
    def payer():
        return pay()

    world.tell(ow.Runtime(lease=0.5 if sys.argv[1] == "first" else 30).run, "r", payer)
"""


def frozen_while_paying(stage, target):
    first = stage.start(PAYER, "first", target)
    eventually(lambda: stage.notes("paying"))
    freeze(stage, first)
    allow(stage, "go first", "go second")
    return first


def woken(stage, process):
    process.send_signal(signal.SIGCONT)
    return stage.finish(process)


def discrepancies(rt):
    return [entry.data for entry in rt.get("r").entries() if entry.kind == "effect.discrepancy"]


def events(stage):
    return [json.loads(line) for line in stage.cli("events", "--cursor", "0", "--json").splitlines()]


def test_a_process_that_wakes_with_a_second_outcome_puts_it_on_record(stage, rt):
    first = frozen_while_paying(stage, "plain")
    assert stage.run(PAYER, "second", "plain") == {"waits": ["doubt"]}
    rt.get("r").settle("doubt-2", ow.NotHappened())
    assert stage.run(PAYER, "second", "plain") == woken(stage, first) == {"result": "receipt of the second"}

    assert stage.notes("paid") == ["second", "first"]
    (found,) = discrepancies(rt)
    assert (found["believed"]["result"], found["observed"]["result"]) == (
        "receipt of the second",
        "receipt of the first",
    )
    assert [run["id"] for run in json.loads(stage.cli("ls", "--discrepancies", "--json"))["runs"]] == ["r"]
    stage.cli("verify")


def test_a_process_that_wakes_in_time_keeps_its_effect_from_being_made_again(stage, rt):
    first = frozen_while_paying(stage, "plain")
    assert stage.run(PAYER, "second", "plain") == woken(stage, first) == {"waits": ["doubt"]}
    run = rt.get("r")
    assert "receipt of the first" in run.waits[0].detail["reason"]
    with pytest.raises(ow.Conflict, match="known to have happened"):
        run.settle("doubt-2", ow.NotHappened())
    run.settle("doubt-2", ow.Happened("receipt of the first"))
    assert stage.run(PAYER, "second", "plain") == {"result": "receipt of the first"}
    assert stage.notes("paid") == ["first"]


def test_the_same_outcome_under_a_key_that_the_target_honours_is_no_discrepancy(stage, rt):
    first = frozen_while_paying(stage, "keyed")
    assert stage.run(PAYER, "second", "keyed") == woken(stage, first) == {"result": "receipt"}
    assert stage.notes("paid") == ["second", "first"]
    assert discrepancies(rt) == []


def test_a_run_that_ends_says_which_signals_it_never_read(stage, rt):
    @ow.agent
    def order():
        return ow.receive("address")

    run = rt.start("r", order)
    for name, value in [("address", "Oslo"), ("address", "Bergen"), ("cancel", None)]:
        run.signal(name, value)
    assert rt.run("r", order) == "Oslo"

    unread = [{"seq": 2, "name": "address"}, {"seq": 3, "name": "cancel"}]
    assert json.loads(stage.cli("show", "r", "--json"))["unread_signals"] == unread
    assert "the signal cancel, in entry 3" in stage.cli("show", "r")
    told, ended = events(stage)
    assert (told["type"], told["data"]["signals"], ended["type"]) == ("run.unread_signals", unread, "run.completed")


def test_a_losing_branch_gives_back_a_signal_that_it_took_in_a_finished_item(rt):
    def gather():
        ow.map(lambda _: ow.receive("vote"), [1])
        return ow.receive("never")

    @ow.agent
    def meeting():
        ow.first(gather, lambda: ow.receive("stop"))
        return ow.receive("vote")

    run = rt.start("r", meeting)
    run.signal("vote", "aye")
    waits_of(rt, "r", meeting)
    run.signal("stop")
    assert rt.run("r", meeting) == "aye"


def test_a_turn_that_starts_again_gets_the_signal_that_an_inner_race_took(rt):
    stock = [5]

    def turn(believed: int):
        _, order = ow.first(lambda: ow.receive("order"), lambda: ow.receive("close"))
        ow.ask("ship", answer=bool)
        return ow.Done([order, believed])

    @ow.agent
    def shop():
        return ow.loop(turn, 5, reconcile=lambda _: stock[0])

    run = rt.start("r", shop)
    run.signal("order", "tea")
    waits_of(rt, "r", shop)
    stock[0] = 4
    (wait,) = waits_of(rt, "r", shop)
    run.answer(wait.id, True)
    assert rt.run("r", shop) == ["tea", 4]


def test_an_edit_lets_no_later_turn_pay_again_without_approval(rt):
    paid = []

    @ow.effect
    def pay(invoice, cents):
        paid.append((invoice, cents))

    def turn(state: dict):
        if state["invoice"] == 4:
            ow.receive("more")
        pay(state["invoice"], state["cents"])
        return state | {"invoice": state["invoice"] + 1}

    @ow.agent
    def billing():
        return ow.loop(turn, {"invoice": 0, "cents": 100})

    waits_of(rt, "r", billing)
    run = rt.get("r")
    checkpoint = next(entry.seq for entry in run.entries() if entry.kind == "loop.checkpoint")
    run.edit([{"op": "replace", "path": "/cents", "value": 101}], at=checkpoint)
    (wait,) = waits_of(rt, "r", billing)
    run.answer(wait.id, True)
    (wait,) = waits_of(rt, "r", billing)
    assert (wait.kind, wait.detail["args"]) == ("question", {"invoice": 2, "cents": 101})
    assert paid == [(0, 100), (1, 100), (2, 100), (3, 100), (1, 101)]


@dataclass
class Login:
    seats: int
    key: str = field(repr=False)


def test_an_approver_sees_an_amount_that_is_not_one_of_the_fields(rt):
    def buy():
        login = Login(1, "hunter2")
        login.cents, login.note = 99999, "hunter3"
        ow.effect(name="charge", approval=True)(lambda login: None)(login)

    (wait,) = waits_of(rt, "r", ow.agent(buy))
    assert wait.detail["args"] == {"login": {"seats": 1, "key": "***", "cents": 99999, "note": "***"}}


def test_a_refused_edit_does_not_quote_a_secret(rt):
    @dataclass
    class State:
        login: Login | None

    def turn(state: State):
        return ow.Done(ow.receive("go"))

    waits_of(rt, "r", ow.agent(name="a")(lambda: ow.loop(turn, State(Login(1, "hunter2")))))
    with pytest.raises(ow.Invalid, match=r'"seats":"many","key":"\*\*\*"'):
        rt.get("r").edit([{"op": "replace", "path": "/login/seats", "value": "many"}])


def test_a_rule_that_reaches_a_secret_is_refused_and_not_judged_on_its_mask(rt):
    issue = ow.effect(name="issue")(lambda: Login(3, "hunter2"))

    def completion(id, pointer, value):
        rule = {"effect": "issue", "result": pointer, "op": "equal", "value": value}
        rt.records.publish({"name": id, "gate": "auto", "rules": [rule]})
        record = rt.records.declare("Issue a login", contract=id).id
        rt.run(id, ow.agent(name="issuer")(lambda: issue()))
        rt.records.tie(record, id)
        return rt.records.completion(record)

    assert completion("seats", "/seats", 3).status == "FULFILLED"
    with pytest.raises(ow.Conflict, match="holds a secret"):
        completion("key", "/key", "hunter2")


def test_an_older_sdk_is_told_that_it_cannot_drive_a_newer_run(server):
    @ow.agent
    def clean(dry_run=True):
        return dry_run

    with server.operator.runtime() as rt:
        rt.start("newer", clean)
    server.operator.post("/v1/operations/start", {"run": "older", "agent": "clean", "input": {}})

    # These are the requests of an SDK that knows of no formats.
    def pick_up(run):
        return server.operator.send("POST", "/v1/operations/pick_up", {"run": run, "ttl": 1000, "suspects": False})

    assert pick_up("newer")["code"] == "newer_format"
    acquire = {"run": "newer", "agent": "clean", "input": {}, "ttl": 1000, "retry": True}
    assert server.operator.send("POST", "/v1/operations/acquire", acquire)["code"] == "newer_format"
    assert "lease" in pick_up("older").json

"""What is approved is what is done: the defaults of effects and agents, approval rules, and results given by hand."""

import asyncio
import functools
import json
import sys
from dataclasses import dataclass, field
from datetime import date
from typing import NamedTuple

import pydantic
import pytest

import onceward as ow
from onceward._tool_defaults import as_parsed
from raw import payloads
from stage import Fuse, beside_a_worker, interrupted, only_wait, result, waits_of

version = ow.agent(name="agent")


def approve(rt, agent, *args, id="r"):
    (question,) = waits_of(rt, id, agent, *args)
    assert question.kind == "question"
    rt.get(id).answer(question.id, True)
    return question


def reason(rt, *run):
    (wait,) = waits_of(rt, *run)
    assert wait.kind == "diverged"
    return wait.detail["reason"]


def plain(paid, cents):
    return lambda customer, cents=cents: paid.append(cents)


def keyword_only(paid, cents):
    return lambda customer, *, cents=cents: paid.append(cents)


def partial_by_keyword(paid, cents):
    return functools.partial(lambda customer, cents: paid.append(cents), cents=cents)


def partial_by_position(paid, cents):
    return functools.partial(lambda cents, customer: paid.append(cents), cents)


def partial_into_keywords(paid, cents):
    return functools.partial(lambda customer, **more: paid.append(more["cents"]), cents=cents)


def in_a_list(paid, cents):
    return lambda customer, amounts=[cents]: paid.append(amounts[0])


@pytest.mark.parametrize(
    "make", [plain, keyword_only, partial_by_keyword, partial_by_position, partial_into_keywords, in_a_list]
)
def test_an_approval_shows_a_default_and_does_not_cover_another(rt, make):
    def deployed(cents):
        credit = ow.effect(name="credit", approval=True)(make(paid, cents))
        return version(lambda: credit("c-7"))

    paid = []
    assert "5017" in str(approve(rt, deployed(5017)).detail)
    assert "90000" in reason(rt, "r", deployed(90000))
    rt.run("r", deployed(5017))
    assert paid == [5017]


def test_a_default_that_changes_after_the_call_is_not_sent_on_an_earlier_approval(rt):
    sent, everyone = [], ["ada"]

    @ow.effect(approval=True)
    async def announce(to=everyone):
        sent.append(list(to))

    @ow.step
    async def meanwhile():
        run = await rt.aio.get("r")
        while not (asked := [it for it in await run.entries() if it.kind == "question.asked"]):
            await asyncio.sleep(0.01)
        everyone.append("the press")
        await run.answer(f"question-{asked[0].seq}", True)
        while not sent:
            await asyncio.sleep(0.01)

    @ow.agent
    async def agent():
        await asyncio.gather(announce(), meanwhile())

    with pytest.raises(ow.Invalid, match="changed after the call"):
        rt.run("r", agent)
    assert sent == []


def test_effects_go_on_over_a_new_default_and_finished_ones_over_a_changed_one(rt):
    paid, fuse = [], Fuse()
    old = ow.effect(name="pay")(lambda to, cents=5: paid.append(cents))
    new = ow.effect(name="pay")(lambda to, cents=9, note="": paid.append(cents))
    interrupted(rt, "r", version(lambda: [old("a"), fuse()]))
    rt.run("r", version(lambda: [new("a"), new("b")]))
    assert paid == [5, 9]


def test_defaults_that_are_not_data_are_passed_as_ever(rt):
    missing = object()

    @dataclass
    class Unset:
        pass

    unset = Unset()

    @ow.effect
    def send(to, out=sys.stdout, cc=missing, shape=str.upper):
        return [shape(to), cc is missing]

    @ow.agent
    def agent(to, client=sys.stderr, cc=missing, limit=unset):
        ow.ask("go on", answer=bool)
        return [*send(to), cc is missing, limit is unset]

    approve(rt, agent, "a")
    assert rt.run("r", agent, "a") == ["A", True, True, True]


def test_an_effect_may_keep_a_tally_in_a_default(rt):
    paid, fuse = [], Fuse()

    @ow.effect
    def pay(to, paid=paid):
        paid.append(to)

    agent = ow.agent(lambda: [pay("a"), pay("a"), fuse(), pay("a")])
    interrupted(rt, "r", agent)
    rt.run("r", agent)
    assert paid == ["a", "a", "a"]


def test_a_credential_that_is_a_default_stays_off_the_record(rt, stage, monkeypatch):
    monkeypatch.setenv("CHAT_TOKEN", "xoxb-made-up")

    @ow.effect(approval=True)
    def post(text, token="xoxb-made-up", api_key="sk-made-up", channel="general"):
        return len(token + api_key)

    @ow.agent
    def agent(password="made-up-too"):
        return post(password[:2])

    assert "general" in str(approve(rt, agent).detail)
    assert rt.run("r", agent) == 22
    assert b"made-up" not in payloads(stage)


def test_a_credential_inside_a_default_stays_off_the_record_and_the_rest_is_shown(rt, stage, monkeypatch):
    monkeypatch.setenv("CHAT_TOKEN", "made-up-a")

    @dataclass
    class Settings:
        cents: int = 5000
        stripe_key: str = "sk_made-up-7f3a9c"
        password: str = field(default="made-up-b", repr=False)

    settings, headers = Settings(), {"X-Api-Key": "made-up-c", "X-Chat": "Bot made-up-a", "Accept": "text/csv"}

    @ow.effect(approval=True)
    def pay(
        settings=settings, headers=headers, auth=("me", "made-up-d"), to="https://hooks.example/made-up", token="USDC"
    ):
        return len(settings.password)

    @ow.agent
    def agent(settings=settings, database="postgresql://shop:made-up-e@db/orders"):
        return pay() == len(settings.password)

    card = str(approve(rt, agent).detail)
    assert "5000" in card and "text/csv" in card and "USDC" in card
    assert rt.run("r", agent) is True
    assert b"made-up" not in payloads(stage)


EVERYONE = []


def test_a_default_that_an_agents_runs_share_stays_the_same_object_and_off_the_record(rt, stage):
    @ow.agent
    def agent(name, seen=EVERYONE):
        seen.append(name.upper())
        ow.ask("go on", answer=bool)
        return seen is EVERYONE

    for id, name in (("a", "ada"), ("b", "bob")):
        (question,) = waits_of(rt, id, agent, name)
        rt.get(id).answer(question.id, True)
    assert [rt.run("a", agent, "ada"), rt.run("b", agent, "bob")] == [True, True]
    assert b"ADA" not in payloads(stage)


class TestAgents:
    @staticmethod
    def clean(dry_run):
        return version(lambda table, dry_run=dry_run: [table, dry_run])

    @pytest.mark.parametrize("given", [{}, {"dry_run": True}])
    def test_a_queued_run_keeps_the_default_that_it_was_started_with(self, rt, given):
        run = rt.start("r", self.clean(True), "orders", **given)
        assert beside_a_worker(rt, lambda: result(run), self.clean(False)) == ["orders", True]

    def test_starting_again_resumes_unless_another_value_is_given(self, rt):
        rt.start("r", self.clean(True), "orders")
        with pytest.raises(ow.Conflict):
            rt.start("r", self.clean(False), "orders", dry_run=False)
        assert rt.run("r", self.clean(False), "orders") == ["orders", True]

    @pytest.mark.parametrize("how", ["spawn", "handoff"])
    def test_a_child_and_the_target_of_a_hand_off_keep_theirs(self, rt, how):
        def deployed(dry_run):
            @ow.agent(name="cleaner")
            def clean(dry_run=dry_run):
                ow.receive("go")
                return dry_run

            return version(lambda: ow.spawn(clean).result() if how == "spawn" else ow.handoff(clean)), clean

        def finish():
            run = rt.get("r")
            rt.get(run.tree()[-1].id).signal("go")
            return result(run)

        waits_of(rt, "r", deployed(True)[0])
        assert beside_a_worker(rt, finish, *deployed(False)) is True

    def test_a_list_that_the_agent_fills_starts_afresh_on_a_replay(self, rt):
        @ow.agent
        def agent(seen=[]):  # noqa: B006
            seen.append("once")
            ow.ask("go on", answer=bool)
            return seen

        approve(rt, agent)
        assert rt.run("r", agent) == ["once"]

    @pytest.mark.parametrize(
        ("changed", "words"),
        [(lambda table: "wiped", "dry_run"), (lambda table, dry_run, owner: "wiped", "owner")],
    )
    def test_a_run_waits_if_its_parameters_no_longer_fit(self, rt, changed, words):
        run = rt.start("r", self.clean(True), "orders", dry_run=True)
        assert words in beside_a_worker(rt, lambda: only_wait(run, "diverged"), version(changed)).detail["reason"]
        assert rt.run("r", self.clean(True), "orders") == ["orders", True]

    def test_a_default_that_nobody_passed_may_be_removed_or_added(self, rt):
        rt.start("r", self.clean(True), "orders")
        assert rt.run("r", version(lambda table, limit=3: [table, limit]), "orders") == ["orders", 3]

    def test_a_run_waits_if_the_class_of_its_input_no_longer_fits(self, rt):
        def deployed(**fields):
            order = pydantic.create_model("Order", __module__=__name__, **fields)

            def handle(it: order):
                return "done"

            return order, version(handle)

        order, old = deployed(id=(int, ...))
        run = rt.start("r", old, order(id=1))
        wait = beside_a_worker(rt, lambda: only_wait(run, "diverged"), deployed(number=(int, ...))[1])
        assert "gained the required field 'number'" in wait.detail["reason"]


def test_an_undo_gets_the_default_that_the_effect_was_made_with(rt):
    def deployed(default):
        def refund(result, order, cents):
            refunded.append(cents)

        charge = ow.effect(name="charge", undo=refund)(lambda order, note="", cents=default: None)
        return version(lambda: [ow.ask("go on", answer=bool), charge("1042")])

    refunded = []
    approve(rt, deployed(500))
    rt.run("r", deployed(500))
    rt.get("r").revert("back", to=0)
    waits_of(rt, "back", deployed(900))
    assert refunded == [500]


class TestRules:
    async def later(self):
        return False

    @pytest.mark.parametrize("rule", [None, 0, lambda: None, lambda: "", lambda: TestRules().later()])
    def test_a_rule_that_gives_no_bool_asks_a_person_even_if_errors_are_caught(self, rt, rule, caplog):
        paid = []
        pay = ow.effect(name=f"pay {id(rule)}", approval=rule)(lambda: paid.append(1))

        @ow.agent
        def agent():
            try:
                pay()
            except Exception:
                paid.append("by another way")

        approve(rt, agent)
        assert paid == []
        assert "not True or False" in caplog.text
        rt.run("r", agent)
        assert paid == [1]

    def test_a_rule_sees_the_effects_default_and_not_its_own(self, rt):
        pay = ow.effect(name="pay", approval=lambda to, cents=0: cents > 100)(lambda to, cents=5000, note="": None)
        approve(rt, version(lambda: pay("a")))

    def test_a_test_of_errors_that_gives_no_bool_leaves_a_doubt(self, rt):
        async def is_refusal(error):
            return False

        @ow.effect(fails=is_refusal)
        def pay():
            raise TimeoutError

        assert [wait.kind for wait in waits_of(rt, "r", version(lambda: pay()))] == ["doubt"]


class Receipt(pydantic.BaseModel, strict=True):
    id: str
    on: date

    @pydantic.field_validator("id")
    @classmethod
    def is_a_refund(cls, id):
        assert id.startswith("re_")
        return id


class Pair(NamedTuple):
    cents: int
    fee: int


def in_doubt(rt, annotation):
    def pay():
        raise TimeoutError

    pay.__annotations__["return"] = annotation
    effect = ow.effect(pay)
    agent = version(lambda: repr(effect()))
    (doubt,) = waits_of(rt, "r", agent)
    return agent, functools.partial(rt.get("r").settle, doubt.id)


@pytest.mark.parametrize(
    ("annotation", "wrong", "given", "seen"),
    [
        (int, "it went through", 5, 5),
        (dict[str, list[float]] | None, {"a": ["x"]}, {"a": [1]}, {"a": [1.0]}),
        (Pair, [1], [1, 2], Pair(1, 2)),
        (Receipt, {"id": "re_1"}, {"id": "re_1", "on": "2026-01-02"}, Receipt(id="re_1", on=date(2026, 1, 2))),
    ],
)
def test_a_result_by_hand_must_fit_the_annotation_and_comes_as_that_type(rt, annotation, wrong, given, seen):
    agent, settle = in_doubt(rt, annotation)
    with pytest.raises(ow.Invalid):
        settle(ow.Happened(wrong))
    settle(ow.Happened(given))
    assert rt.run("r", agent) == repr(seen)


def test_a_result_by_hand_that_a_validator_refuses_can_be_given_again(rt):
    agent, settle = in_doubt(rt, Receipt)
    settle(ow.Happened({"id": "ch_1", "on": "2026-01-02"}))
    assert "/id" in reason(rt, "r", agent)
    settle(ow.Happened({"id": "re_1", "on": "2026-01-02"}))
    assert rt.run("r", agent).startswith("Receipt(id='re_1'")


@pytest.mark.parametrize("annotation", [Fuse, "NotDefined", 5])
def test_an_effect_whose_annotation_has_no_schema_takes_any_result(rt, annotation):
    agent, settle = in_doubt(rt, annotation)
    settle(ow.Happened("anything"))
    assert rt.run("r", agent) == "'anything'"


def test_a_plain_annotation_does_not_import_pydantic(stage):
    program = """
        import sys

        @ow.effect
        def pay(cents: int = 5) -> dict[str, int | None]:
            return {"cents": cents}

        ow.Runtime().run("r", ow.agent(lambda: pay()))
        print(int("pydantic" in sys.modules))
    """
    assert stage.run(program) == 0


@pytest.mark.parametrize(("type", "text"), [("number", "5"), ("number", "5.0"), ("integer", "5"), ("boolean", "false")])
def test_text_becomes_what_the_model_could_have_sent_in_its_place(type, text):
    assert repr(as_parsed(text, {"type": type})) == repr(json.loads(text))

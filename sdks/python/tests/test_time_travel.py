"""Edits, forks, past moments and the replay check."""

import json
import sys
from dataclasses import dataclass
from datetime import timedelta
from decimal import Decimal

import pytest
from pydantic import BaseModel, model_validator

import onceward as ow
from onceward.testing import Harness
from stage import kinds, waits_of

version = ow.agent(name="agent")


@dataclass
class Stop:
    city: str


class Trip(BaseModel):
    stops: list[Stop] = [Stop("Paris")]
    budget: Decimal = Decimal("1.50")
    loose: list = [(1, 2), Stop("anywhere")]

    @model_validator(mode="after")
    def affordable(self):
        assert self.budget < 100, "too dear"
        return self


def held(trip: Trip):
    ow.receive("go")
    return ow.Done(trip)


planner = version(lambda: ow.loop(held, Trip()))


def replace(path, value):
    return [{"op": "replace", "path": path, "value": value}]


def finish(rt, id="r", agent=planner):
    rt.get(id).signal("go")
    return rt.run(id, agent)


class TestEdits:
    def test_what_is_added_gets_its_type_and_what_is_left_alone_keeps_its_own(self, rt):
        waits_of(rt, "r", planner)
        rt.get("r").edit([*replace("/budget", "2.25"), *replace("/stops/0/city", "Lyon")])
        assert finish(rt) == Trip(stops=[Stop("Lyon")], budget=Decimal("2.25"))
        rt.get("r").fork("f", patch=[{"op": "add", "path": "/stops/0", "value": {"city": "Nice"}}])
        assert finish(rt, "f").stops == [Stop("Nice"), Stop("Lyon")]

    @pytest.mark.parametrize(
        ("patch", "words"),
        [
            (replace("/stops/0/city", 7), "at /stops/0/city"),
            (replace("/stop", []), "/stop"),
            ([{"op": "add", "path": "/stops/0/ctiy", "value": "x"}], "no field /stops/0/ctiy"),
            ([{"op": "test", "path": "/budget", "value": "9"}], "/budget"),
            ({"city": "Lyon"}, "patch"),
        ],
    )
    def test_one_of_the_wrong_shape_names_the_field_and_changes_nothing(self, rt, patch, words):
        waits_of(rt, "r", planner)
        before = kinds(rt)
        with pytest.raises(ow.Invalid, match=words):
            rt.get("r").edit(patch)
        assert kinds(rt) == before

    def test_one_that_the_class_refuses_parks_the_run_for_correction(self, rt):
        waits_of(rt, "r", planner)
        rt.get("r").edit(replace("/budget", "500"))
        reason = waits_of(rt, "r", planner)[0].detail["reason"]
        assert "too dear" in reason and "edit it again" in reason
        rt.get("r").edit(replace("/budget", "50"))
        assert finish(rt).budget == 50
        assert [rt.get("r").state(at=at)["budget"] for at in (2, kinds(rt).index("loop.edited"))] == ["1.50", "500"]
        with pytest.raises(ow.Conflict, match="has completed"):
            rt.get("r").edit(replace("/budget", "5"))

    def test_in_an_editor(self, rt, stage):
        waits_of(rt, "r", planner)
        edit = {"VISUAL": "", "TMPDIR": str(stage.folder)}
        complaint = stage.cli("edit", "r", code=1, EDITOR="sed -i s/Paris.//", **edit)
        assert "not JSON" in complaint and complaint.split()[-1].startswith(str(stage.folder))
        stage.cli("edit", "r", EDITOR="sed -i s/Paris/Lyon/", ONCEWARD_ACTOR="editor", **edit)
        assert [entry.actor for entry in rt.get("r").entries() if entry.kind == "loop.edited"] == ["editor"]
        assert finish(rt) == Trip(stops=[Stop("Lyon")])

    def test_a_steps_result_with_later_steps_run_again_signals_kept_and_new_effects_approved(self, rt):
        sent = []
        plan, send = ow.step(name="plan")(lambda: {"cents": 5}), ow.effect(name="send")(lambda it: sent.append(it))
        agent = version(lambda: [send([plan()["cents"], ow.receive("to")]), ow.receive("go")])
        rt.start("r", agent).signal("to", "early")
        waits_of(rt, "r", agent)
        at = kinds(rt).index("step.completed")
        with pytest.raises(ow.Invalid, match="at /cents: it was a number"):
            rt.get("r").edit(replace("/cents", "7"), at=at)
        rt.get("r").signal("go")
        rt.get("r").edit(replace("/cents", 7), at=at)
        (approval,) = waits_of(rt, "r", agent)
        rt.get("r").answer(approval.id, True)
        rt.run("r", agent)
        assert sent == [[5, "early"], [7, "early"]]
        rt.replay("r", agent)

    def test_approval_is_needed_only_if_an_effect_was_left_behind_and_only_until_the_turn_ends(self, rt):
        paid = []
        pay = ow.effect(name="pay")(lambda cents: paid.append(cents))
        agent = version(lambda: ow.loop(lambda n: [pay(n), ow.receive("go"), n + 1][2], 0))
        waits_of(rt, "r", agent)
        run = rt.get("r")
        run.edit(replace("", 10))
        run.answer(waits_of(rt, "r", agent)[0].id, True)
        run.signal("go")
        assert [wait.kind for wait in waits_of(rt, "r", agent)] == ["signal"]
        assert paid == [0, 10, 11]


def counting(paid, turns=150):
    pay = ow.effect(name="pay")(lambda n: paid.append(n))
    square = ow.step(name="square")(lambda n: n * n)

    def turn(state: dict):
        if state["n"] == turns:
            return ow.Done(state["sum"])
        if state["n"] % 50 == 0:
            pay(state["n"])
        return state | {"n": state["n"] + 1, "sum": state["sum"] + square(state["n"])}

    return version(lambda: ow.loop(turn, {"n": 0, "sum": 0, "brief": "b" * 300 + str(3**900)}))


class TestForks:
    def test_a_fork_from_any_entry_comes_to_the_same_end_and_pays_nothing(self, rt, stage):
        agent = counting(paid := [], turns=40)
        result = rt.run("r", agent)
        assert "journal.bookmarked" in kinds(rt)
        for entry in rt.get("r").entries():
            rt.get("r").fork(f"f{entry.seq}", at=entry.seq)
            assert rt.run(f"f{entry.seq}", agent) == result
        assert paid == [0]
        stage.cli("verify")

    def test_a_fork_stores_only_what_is_its_own(self, rt, stage):
        agent = counting(paid := [])
        rt.run("r", agent)
        (checkpoint,) = [e.seq for e in rt.get("r").entries() if e.data.get("turn") == 100]
        fork = rt.get("r").fork("f", at=checkpoint, patch=replace("/sum", 0))
        own = "SELECT count(*), sum(length(payload)) FROM entries WHERE journal = (SELECT max(id) FROM journals)"
        ((entries, stored),) = stage.sql(own)
        assert entries == 2 and stored < 700
        assert rt.run("f", agent) == sum(n * n for n in range(100, 150))
        assert paid == [0, 50, 100]
        assert fork.entries()[: checkpoint + 1] == rt.get("r").entries()[: checkpoint + 1]
        rt.replay("f", agent)

    def test_a_leftover_is_claimed_once_however_long_the_fork_goes_on(self, rt):
        paid = []
        pay = ow.effect(name="pay")(lambda: paid.append(1))
        spin = version(
            lambda: ow.loop(
                lambda n: [n % 60 or pay(), n == 59 and ow.receive("go"), n + 1][2] if n < 61 else ow.Done(n), 0
            )
        )
        waits_of(rt, "r", spin)
        rt.get("r").fork("f", at=2, effects="live")
        waits_of(rt, "f", spin)
        finish(rt, "f", spin)
        assert len(paid) == 2

    @pytest.mark.parametrize("source", ["r", "child", "edited"])
    def test_no_entry_of_any_run_is_a_place_from_which_an_approved_effect_is_repeated(self, rt, source):
        paid = []
        pay = ow.effect(name="pay", approval=True)(lambda: paid.append(1))
        agent = version(lambda: [ow.loop(lambda n: ow.Done(pay()), 0), ow.receive("go")])
        (approval,) = waits_of(rt, "r", agent)
        rt.get("r").answer(approval.id, True)
        waits_of(rt, "r", agent)
        rt.get("r").fork("child", at=approval.seq, answer=True)
        rt.get("r").fork("edited").edit(replace("", 1))
        waits_of(rt, source, agent)
        for entry in rt.get(source).entries():
            rt.get(source).fork(f"f{entry.seq}", at=entry.seq, effects="live")
            assert [wait.kind for wait in waits_of(rt, f"f{entry.seq}", agent)] == ["signal"]
        assert paid == [1]

    def test_an_unused_approval_is_not_inherited_but_a_signals_key_is(self, rt):
        pay = ow.effect(name="pay", approval=True)(lambda: pytest.fail("it fired"))
        agent = version(lambda: pay())
        rt.start("r", agent).answer(waits_of(rt, "r", agent)[0].id, True)
        rt.get("r").signal("m", key="shared")
        fork = rt.get("r").fork("f")
        rt.get("r").signal("m", key="later")
        assert [wait.kind for wait in waits_of(rt, "f", agent)] == ["question"]
        for key, added in [("shared", 0), ("later", 1)]:
            before = len(list(fork.entries()))
            fork.signal("m", key=key)
            assert len(list(fork.entries())) == before + added

    def test_an_effect_whose_undo_is_in_doubt_is_not_claimed(self, rt):
        def refund(result):
            raise TimeoutError

        pay = ow.effect(name="pay in doubt", undo=refund)(lambda: "paid")
        agent = version(lambda: pay())
        rt.run("r", agent)
        back = rt.get("r").revert("back", to=1)
        (doubt,) = waits_of(rt, "back", agent)
        rt.get("r").fork("f", at=1)
        assert waits_of(rt, "f", agent)[0].detail["holder"] == "back"
        back.settle(doubt.id, ow.Happened(None))
        assert [wait.kind for wait in waits_of(rt, "f", agent)] == ["question"]

    def test_mistakes_make_no_fork(self, rt):
        waits_of(rt, "r", planner)
        for error, words, options in [
            (ow.NotFound, "no entry 99", {"at": 99}),
            (ow.Invalid, "has no question", {"at": 2, "answer": True}),
            (ow.Invalid, "has no step", {"at": 2, "result": 1}),
            (ow.Invalid, "/stops", {"state": {"stops": 1}}),
            (ow.Invalid, "one thing", {"state": {}, "answer": 1}),
        ]:
            with pytest.raises(error, match=words):
                rt.get("r").fork("f", **options)
        with pytest.raises(ow.Conflict, match="already a run r"):
            rt.get("r").fork("r")
        assert [run.id for run in rt.list()] == ["r"]

    @pytest.mark.parametrize("change", ["parent = 'run/other'", "first = first + 1", "parent = NULL", "parent = name"])
    def test_a_fork_cannot_be_given_another_past(self, rt, stage, change):
        for id in ("r", "other"):
            waits_of(rt, id, planner)
        rt.get("r").fork("f", patch=replace("/budget", "2"))
        stage.sql(f"UPDATE journals SET {change} WHERE name = 'run/f'")
        with pytest.raises(ow.Tampered):
            rt.run("f", planner)


def test_a_run_is_shown_as_it_stood_at_any_millisecond():
    look = ow.step(name="look")(lambda day: f"saw {day}")

    def turn(day: int):
        look(day)
        ow.sleep(timedelta(days=1))
        return ow.Done(day) if day == 2 else day + 1

    with Harness() as harness:
        began, tick = harness.now, timedelta(milliseconds=1)
        harness.run(version(lambda: ow.loop(turn, 0)))
        run, midnight = harness.handle, began + timedelta(days=2)
        then = run.snapshot(midnight - tick)
        assert (then.status, then.state, [wait.kind for wait in then.waits]) == ("waiting", 1, ["timer"])
        assert [(call["args"], call["result"]) for call in then.calls if call["name"] == "look"] == [
            ({"day": 1}, "saw 1")
        ]
        assert {"path": "/state", "before": 1, "after": 2} in run.diff(at=midnight - tick, to=midnight)
        with pytest.raises(ow.NotFound, match="had not started"):
            run.snapshot(began - tick)


def test_the_command_line_shows_and_compares_moments_and_runs(rt, stage):
    waits_of(rt, "r", planner)
    stage.cli("fork", "r", "f", "--set", "/stops/0/city=Lyon")
    assert '/state/stops/0/city\n  - "Paris"\n  + "Lyon"' in stage.cli("diff", "r", "f")
    assert "no difference" in stage.cli("diff", "r", "f", "--from", 2, "--to", 2)
    last = rt.get("r").entries()[-1]
    for moment in (last.seq, last.time.isoformat(), last.time.strftime("%Y-%m-%d %H:%M:%S.%f")):
        assert json.loads(stage.cli("show", "r", "--at", moment, "--json", TZ="UTC"))["entries"] == last.seq + 1
    assert "write a time like" in stage.cli("show", "r", "--at", "yesterday", code=2)


class TestReplayCheck:
    def agent(self, *, prompt="hi", step=1, cents=5, result=None, extra=False, dropped=False):
        def forbidden(*_):
            assert self.recording, "the replay check executed a call"
            return 1

        think, pay = ow.step(name="think")(lambda text: forbidden()), ow.effect(name="pay")(lambda cents: forbidden())

        def turn(n: int):
            if n == 1:
                dropped or think(prompt)
                extra and ow.uuid()
                ow.map(pay, [cents])
            return ow.Done(n) if n >= 3 else n + step

        return version(lambda: [ow.loop(turn, 0), ow.receive("go"), result])

    @pytest.fixture(params=["unfinished", "completed"])
    def recorded(self, rt, request):
        self.recording = True
        waits_of(rt, "r", self.agent())
        if request.param == "completed":
            finish(rt, "r", self.agent())
        self.recording, before = False, kinds(rt)
        yield request.param
        assert kinds(rt) == before

    def test_the_same_code_passes(self, rt, recorded):
        rt.replay("r", self.agent())

    @pytest.mark.parametrize(
        ("change", "words"),
        [
            ({"prompt": "hello"}, "think.*differs at /text"),
            ({"cents": 7}, r"\[5\].*\[7\]"),
            ({"step": 2}, "turn 0 of turn returned 1, and now returns 2"),
            ({"extra": True}, "onceward.uuid, which is not on record"),
            ({"dropped": True}, "the record has the step think"),
        ],
    )
    def test_a_change_in_a_turn_that_has_ended_is_found(self, rt, recorded, change, words):
        with pytest.raises(ow.Diverged, match=words):
            rt.replay("r", self.agent(**change))

    def test_a_change_beyond_the_record_is_no_difference(self, rt, recorded):
        if recorded == "unfinished":
            return rt.replay("r", self.agent(result="new"))
        with pytest.raises(ow.Diverged, match="the agent returned null at /2"):
            rt.replay("r", self.agent(result="new"))


def test_a_replay_check_finds_an_effect_moved_before_its_question_and_another_error(rt):
    charge = ow.effect(name="charge")(lambda: None)
    recorded = version(lambda: [ow.ask("ok", answer=int), charge(), int("x")])
    rt.start("r", recorded).answer(waits_of(rt, "r", recorded)[0].id, 1)
    with pytest.raises(ValueError, match="invalid literal"):
        rt.run("r", recorded)
    rt.replay("r", recorded)
    for changed, words in [
        (lambda: [charge(), ow.ask("ok", answer=int), int("x")], "ok came before charge"),
        (lambda: [ow.ask("ok", answer=int), charge(), {}["x"]], "failed with ValueError.*raises KeyError"),
        (lambda: ow.ask("ok", answer=list), "now refuses it"),
    ]:
        with pytest.raises(ow.Diverged, match=words):
            rt.replay("r", version(changed))


def test_the_command_checks_a_program_that_knows_nothing_of_it(stage):
    (stage.folder / "app.py").write_text(
        "import sys, onceward as ow, world\n"
        "greet = ow.effect(name='greet')(lambda text: world.note('greeted', text))\n"
        "agent = ow.agent(name='a')(lambda name: greet(f'{sys.argv[1]} {name}'))\n"
        "ow.Runtime().run(sys.argv[2], agent, sys.argv[2])\n"
        "world.note('went on')\n"
    )
    for id in ("north", "south"):
        assert stage.spawn(sys.executable, "app.py", "hello", id).wait() == 0
    assert stage.cli("replay", "north", "south", "--", sys.executable, "app.py", "hello", "x").count("as recorded") == 2
    assert "goodbye north" in stage.cli("replay", "north", "--", sys.executable, "app.py", "goodbye", "x", code=1)
    assert "without running the agent" in stage.cli("replay", "north", "--", sys.executable, "-c", "", code=1)
    assert len(stage.notes("greeted")) == len(stage.notes("went on")) == 2

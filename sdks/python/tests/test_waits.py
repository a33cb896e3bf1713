"""Questions, approvals, signals, timers and races between them."""

import asyncio
import threading
from datetime import datetime, timedelta, timezone

import pytest
from pydantic import BaseModel, field_validator

import onceward as ow
from onceward.testing import Harness
from stage import eventually, kinds, waits_of


@pytest.fixture
def harness():
    with Harness(id="r") as harness:
        yield harness


class Refund(BaseModel):
    cents: int

    @field_validator("cents")
    @classmethod
    def whole_euros(cls, cents):
        if cents % 100:
            raise ValueError("must be whole euros")
        return cents


asker = ow.agent(name="asker")(lambda: ow.ask("amount", "How much?", answer=Refund))


def test_an_answer_of_the_wrong_shape_names_the_field_and_changes_nothing(rt):
    (wait,) = waits_of(rt, "r", asker)
    run, before = rt.get("r"), kinds(rt)
    with pytest.raises(ow.Invalid, match="at /cents"):
        run.answer(wait.id, {"cents": "many"})
    with pytest.raises(ow.NotFound, match=f"did you mean {wait.id}"):
        run.answer("question-9", {"cents": 100})
    assert kinds(rt) == before


def test_an_answer_that_the_class_refuses_is_asked_for_again(rt):
    (wait,) = waits_of(rt, "r", asker)
    rt.get("r").answer(wait.id, {"cents": 150})
    (again,) = waits_of(rt, "r", asker)
    assert "must be whole euros" in again.detail["rejected"]
    rt.get("r").answer(again.id, Refund(cents=200))
    assert rt.run("r", asker) == Refund(cents=200)


def test_a_late_answer_is_told_who_won_even_after_the_turn_has_ended(rt):
    agent = ow.agent(lambda: ow.loop(lambda n: ow.Done(n) if n else ow.ask("n", answer=int), 0))
    (wait,) = waits_of(rt, "r", agent)
    run = rt.get("r")
    run.answer(wait.id, 7, by="finance")
    assert rt.run("r", agent) == 7
    run.answer(wait.id, 7)
    with pytest.raises(ow.Conflict, match="already answered by finance with 7"):
        run.answer(wait.id, 8)
    assert kinds(rt).count("question.answered") == 1


def test_a_deadline_holds_whether_or_not_anybody_drives_the_run(harness):
    @ow.agent
    def agent():
        try:
            return ow.ask("go", answer=bool, timeout=timedelta(days=1))
        except TimeoutError as expired:
            return type(expired).__name__

    (wait,) = waits_of(harness, agent)
    harness.advance(timedelta(days=1))
    assert (harness.handle.status, harness.handle.waits) == ("queued", [])
    with pytest.raises(ow.Conflict, match="deadline"):
        harness.handle.answer(wait.id, True)
    assert harness.run(agent) == "Expired"


def test_an_answer_reaches_a_run_whose_other_task_is_still_working(rt):
    @ow.step
    async def person():
        run = await rt.aio.get("r")
        while not (waits := await run.waits()):
            await asyncio.sleep(0.005)
        await run.answer(waits[0].id, "yes")
        await answered.wait()

    async def asking():
        await ow.aio.ask("q")
        answered.set()

    async def agent():
        await asyncio.gather(asking(), person())

    answered = asyncio.Event()
    rt.run("r", ow.agent(agent))
    assert kinds(rt).count("run.leased") == 1


class TestApproval:
    @pytest.fixture
    def pay(self):
        self.paid = []
        return ow.effect(name="pay", approval=lambda cents: cents > 100)(lambda cents: self.paid.append(cents))

    def test_only_the_calls_that_the_predicate_picks_ask_and_a_no_is_denied(self, rt, pay):
        agent = ow.agent(lambda: [pay(100), pay(500)])
        (wait,) = waits_of(rt, "r", agent)
        assert (wait.kind, wait.name, wait.detail["args"]) == ("question", "pay", {"cents": 500})
        rt.get("r").answer(wait.id, False, by="finance")
        with pytest.raises(ow.Denied, match="denied by finance"):
            rt.run("r", agent)
        assert self.paid == [100]

    def test_an_approval_is_for_the_exact_arguments(self, rt, pay):
        (wait,) = waits_of(rt, "r", ow.agent(lambda: pay(500)))
        rt.get("r").answer(wait.id, True)
        for cents in (501, 5):
            assert "diverged" in [wait.kind for wait in waits_of(rt, "r", ow.agent(lambda c=cents: pay(c)))]
        rt.run("r", ow.agent(lambda: pay(500)))
        assert self.paid == [500]

    def test_code_that_no_longer_asks_cannot_skip_a_pending_approval(self, rt, pay):
        waits_of(rt, "r", ow.agent(lambda: pay(500)))
        ungated = ow.effect(name="pay")(lambda cents: self.paid.append(cents))
        assert [wait.kind for wait in waits_of(rt, "r", ow.agent(lambda: ungated(500)))] == ["question"]


class TestSignals:
    def test_they_are_buffered_in_order_and_a_key_delivers_one_once(self, rt):
        agent = ow.agent(lambda: [ow.receive("a"), ow.receive("b"), ow.receive("a")])
        run = rt.start("r", agent)
        assert run.signal("a", (1,), key="k") == run.signal("a", (1,), key="k")
        with pytest.raises(ow.Conflict, match="already sent"):
            run.signal("a", 9, key="k")
        run.signal("a", 2)
        assert [wait.name for wait in waits_of(rt, "r", agent)] == ["b"]
        run.signal("b")
        assert run.status == "queued"
        assert rt.run("r", agent) == [(1,), None, 2]
        with pytest.raises(ow.Conflict, match="has completed"):
            run.signal("a", 3)

    def test_one_of_another_type_is_refused_or_passed_over(self, rt):
        agent = ow.agent(lambda: ow.receive("n", type=int))
        run = rt.start("r", agent)
        run.signal("n", "early")
        assert waits_of(rt, "r", agent)[0].detail["signals_of_another_type"] == 1
        with pytest.raises(ow.Invalid, match="integer"):
            run.signal("n", "late")
        run.signal("n", 3)
        assert rt.run("r", agent) == 3

    @pytest.mark.parametrize("value", [b"\xffhello", 10**20, float("inf"), Refund(cents=100), timedelta(days=1)])
    def test_a_typed_one_arrives_as_it_was_sent(self, rt, value):
        agent = ow.agent(lambda: ow.receive("m", type=type(value)))
        rt.start("r", agent).signal("m", value)
        assert rt.run("r", agent) == value

    def test_those_not_yet_received_outlast_many_turns(self, rt):
        agent = ow.agent(lambda: [ow.loop(lambda n: ow.Done(n) if n == 99 else n + 1, 0), ow.ask("q"), ow.receive("a")])
        rt.start("r", agent).signal("a", "kept")
        rt.get("r").answer(waits_of(rt, "r", agent)[0].id, None)
        assert "journal.bookmarked" in kinds(rt)
        assert rt.run("r", agent) == [99, None, "kept"]


class TestTimers:
    def test_run_sleeps_through_weeks_holding_no_lease(self, harness):
        @ow.agent
        def agent():
            began = ow.now()
            ow.sleep(timedelta(weeks=3))
            ow.sleep(began + timedelta(weeks=4))
            return ow.now() - began

        assert harness.run(agent) == timedelta(weeks=4)
        assert kinds(harness.runtime).count("run.parked") == 2

    def test_a_restart_does_not_start_a_timer_again(self, stage, rt):
        program = 'world.tell(ow.Runtime().run, "r", ow.agent(name="a")(lambda: ow.sleep(3)))'
        sleeper = stage.start(program)
        eventually(lambda: rt.list(status="waiting"))
        sleeper.kill()
        deadline = rt.get("r").waits[0].detail["deadline"]
        assert stage.run(program) == {"result": None}
        assert datetime.now(timezone.utc).timestamp() * 1000 >= deadline
        assert kinds(rt).count("timer.started") == 1

    def test_a_cancel_wakes_a_sleeping_caller(self, stage, rt):
        sleeper = stage.start('world.tell(ow.Runtime().run, "r", ow.agent(name="a")(lambda: ow.sleep(10**6)))')
        eventually(lambda: rt.list(status="waiting"))
        rt.get("r").cancel()
        assert stage.finish(sleeper)["code"] == "cancelled"


async def race_async():
    return [
        *await ow.aio.first(ow.aio.ask("ok", answer=bool), ow.aio.receive("message")),
        await ow.aio.receive("message"),
    ]


def race_sync():
    return [*ow.first(lambda: ow.ask("ok", answer=bool), lambda: ow.receive("message")), ow.receive("message")]


@pytest.mark.parametrize("agent", [ow.agent(race_async), ow.agent(race_sync)], ids=["async", "sync"])
class TestFirst:
    def test_a_message_withdraws_the_question(self, rt, agent):
        question, _ = sorted(waits_of(rt, "r", agent), key=lambda wait: wait.kind)
        run = rt.get("r")
        run.signal("message", "one")
        assert [wait.kind for wait in waits_of(rt, "r", agent)] == ["signal"]
        with pytest.raises(ow.Conflict, match="withdrawn"):
            run.answer(question.id, True)
        run.signal("message", "two")
        assert rt.run("r", agent) == [1, "one", "two"]
        rt.replay("r", agent)

    def test_what_came_first_wins_and_no_message_is_lost(self, rt, agent):
        for id, order, expected in [("a", "qmm", [0, True, "0"]), ("b", "mqm", [1, "0", "1"])]:
            question, _ = sorted(waits_of(rt, id, agent), key=lambda wait: wait.kind)
            messages = iter("01")
            for event in order:
                rt.get(id).answer(question.id, True) if event == "q" else rt.get(id).signal("message", next(messages))
            assert rt.run(id, agent) == expected


def test_a_signal_stops_one_reply_and_the_conversation_goes_on(rt):
    replying = threading.Event()

    @ow.step
    async def reply(message):
        replying.set()
        await asyncio.sleep(3600 if message == "long" else 0)
        return f"re: {message}"

    async def turn(said: list[str]):
        if (message := await ow.aio.receive("message")) == "bye":
            return ow.Done(said)
        winner = await ow.aio.first(reply(message), ow.aio.receive("stop"))
        return [*said, "stopped" if winner.position else winner.value]

    @ow.agent
    async def chat():
        return await ow.aio.loop(turn, [])

    run = rt.start("r", chat)
    for message in ("long", "short", "bye"):
        run.signal("message", message)
    stopper = threading.Thread(target=lambda: replying.wait() and run.signal("stop"))
    stopper.start()
    assert rt.run("r", chat) == ["stopped", "re: short"]
    stopper.join()


def test_a_branch_that_raises_wins_and_a_gated_effect_that_loses_never_fires(rt):
    pay = ow.effect(name="pay", approval=True)(lambda: pytest.fail("it fired"))
    agent = ow.agent(lambda: ow.first(pay, lambda: ow.sleep(0.05)).position)
    assert rt.run("late", agent) == 1
    agent = ow.agent(lambda: ow.first(pay, lambda: ow.receive("message")))
    (question,) = [wait for wait in waits_of(rt, "r", agent) if wait.kind == "question"]
    rt.get("r").answer(question.id, False)
    for _ in range(2):
        with pytest.raises(ow.Denied):
            rt.run("r", agent)

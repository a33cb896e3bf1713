"""Loops that check their state against the world."""

import asyncio
import json
import time
from dataclasses import dataclass

import pytest

import onceward as ow
from stage import Fuse, interrupted, kinds, waits_of

TRADER = """
    @ow.step
    def decide(balance):
        return balance // 2

    @ow.effect
    def order(amount):
        world.note("orders", amount)

    def turn(balance: int):
        amount = decide(balance)
        world.die_the_first_time()
        order(amount)
        return ow.Done(amount)

    @ow.agent
    def trader():
        return ow.loop(turn, 100, reconcile=lambda believed: world.notes("balance")[-1])

    world.tell(ow.Runtime(lease=1).run, "r", trader)
"""


@dataclass
class Book:
    balance: int
    turns: int = 0


class Desk:
    """Each turn spends a tenth of the balance in each of its `orders`, and is interrupted once, where it is told to."""

    def __init__(self, *, at, orders=1, turns=2, effect=None, **options):
        self.balance, self.orders, self.reads, self.decisions, fuse = 100, [], [], [], Fuse()

        @ow.step
        def decide(balance):
            self.decisions.append(balance)
            return balance // 10

        @ow.effect(**effect or {})
        def order(amount):
            self.balance -= amount
            self.orders.append(amount)
            if at == "inside":
                fuse()

        def turn(book: Book):
            amount = decide(book.balance)
            for placed in range(orders):
                if at == placed:
                    fuse()
                order(amount)
                book.balance -= amount
            return ow.Done(book.balance) if book.turns + 1 == turns else Book(book.balance, book.turns + 1)

        self.agent = ow.agent(name="desk")(lambda: ow.loop(turn, Book(100), **{"reconcile": self.read} | options))

    def read(self, book):
        self.reads.append(book.balance)
        book.balance = self.balance + 0
        return book


def discrepancies(rt):
    return [entry.data for entry in rt.get("r").entries() if entry.kind == "loop.discrepancy"]


def test_an_order_decided_before_a_kill_is_never_sent_once_the_balance_has_changed(anywhere, stage):
    anywhere.run("other", ow.agent(name="other")(lambda: None))
    assert stage.run(TRADER) is None
    assert "no runs with a discrepancy" in stage.cli("ls", "--discrepancies")
    (stage.folder / "balance.jsonl").write_text("40\n")
    assert (stage.run(TRADER), stage.notes("orders")) == ({"result": 20}, [20])

    (found,) = discrepancies(anywhere)
    assert (found["believed"], found["observed"]) == (100, 40) and found["since"] > 0
    assert [run["id"] for run in json.loads(stage.cli("ls", "--discrepancies", "--json"))["runs"]] == ["r"]
    assert "believed 100  observed 40" in stage.cli("log", "r")
    assert "run.discrepancy" in stage.cli("events")
    stage.cli("verify")
    stage.cli("replay", "r", "--", *stage.start(TRADER).args)


class TestReconciling:
    def test_a_run_that_is_never_resumed_reads_nothing(self, rt):
        desk = Desk(at=None)
        assert (rt.run("r", desk.agent), desk.reads) == (81, [])

    def test_decisions_stand_if_the_world_is_as_believed(self, rt):
        desk = Desk(at=0)
        interrupted(rt, "r", desk.agent)
        assert (rt.run("r", desk.agent), desk.reads, desk.decisions) == (81, [100], [100, 90])
        assert discrepancies(rt) == [] and "loop.confirmed" in kinds(rt)

    def test_a_first_state_that_was_read_before_the_run_stopped_is_corrected(self, rt):
        fuse, look = Fuse(), ow.step(name="look")(lambda: 100)

        @ow.agent
        def late():
            first = look()
            fuse()
            return ow.loop(lambda n: ow.Done(n), first, name="turn", reconcile=lambda _: 60)

        interrupted(rt, "r", late)
        assert rt.run("r", late) == 60

    def test_a_turn_that_has_acted_is_finished_and_the_next_is_corrected(self, rt):
        desk = Desk(at=1, orders=2)
        interrupted(rt, "r", desk.agent)
        desk.balance += 1000
        assert (rt.run("r", desk.agent), desk.reads, desk.orders) == (864, [80], [10, 10, 108, 108])

    def test_a_doubt_is_settled_before_reality_is_read(self, rt):
        desk = Desk(at="inside")
        interrupted(rt, "r", desk.agent)
        (doubt,) = waits_of(rt, "r", desk.agent)
        assert (doubt.kind, desk.reads) == ("doubt", [])
        rt.get("r").settle(doubt.id, ow.Happened(None))
        assert (rt.run("r", desk.agent), desk.reads, discrepancies(rt)) == (81, [90], [])

    def test_so_is_one_beside_the_loop(self, rt):
        reads = []

        @ow.effect
        async def withdraw():
            raise TimeoutError

        async def turn(state: int):
            return ow.Done(await ow.aio.ask("go on?", answer=bool) and state)

        async def read(state):
            reads.append(state)
            return 7

        @ow.agent
        async def both():
            return await asyncio.gather(ow.aio.loop(turn, 1, reconcile=read), withdraw())

        waits_of(rt, "r", both)
        (doubt,) = [wait for wait in waits_of(rt, "r", both) if wait.kind == "doubt"]
        assert reads == []
        rt.get("r").settle(doubt.id, ow.Happened("done"))
        rt.get("r").answer(waits_of(rt, "r", both)[0].id, True)
        assert (rt.run("r", both), reads) == ([7, "done"], [1, 7])

    def test_an_approval_is_left_behind_even_for_the_same_order(self, rt):
        desk = Desk(at=None, turns=1, effect={"approval": True})
        (old,) = waits_of(rt, "r", desk.agent)
        rt.get("r").answer(old.id, True)
        desk.balance = 101
        (new,) = waits_of(rt, "r", desk.agent)
        assert new.id != old.id and desk.orders == []
        rt.get("r").answer(new.id, True)
        assert (rt.run("r", desk.agent), desk.orders) == (91, [10])

    def test_a_signal_that_the_old_turn_took_is_given_to_the_new_one(self, rt):
        fuse = Fuse()

        def turn(state: int):
            news = ow.receive("news")
            fuse()
            return ow.Done([state, news])

        agent = ow.agent(name="listener")(lambda: ow.loop(turn, 1, reconcile=lambda _: 2))
        rt.start("r", agent).signal("news", "good")
        interrupted(rt, "r", agent)
        assert rt.run("r", agent) == [2, "good"]

    def test_it_parks_for_a_person_if_asked_to(self, rt):
        desk = Desk(at=0, turns=1, on_discrepancy="park")
        interrupted(rt, "r", desk.agent)
        desk.balance = 50
        assert [wait.kind for wait in waits_of(rt, "r", desk.agent)] == ["paused"]
        assert (desk.orders, rt.get("r").state()["balance"]) == ([], 50)
        rt.get("r").resume()
        assert (rt.run("r", desk.agent), desk.orders) == (45, [5])

    @pytest.mark.parametrize(("balance", "why"), [(None, "TypeError"), (1.5, "/balance")])
    def test_the_run_waits_while_reality_cannot_be_read(self, rt, balance, why):
        desk = Desk(at=0, turns=1)
        interrupted(rt, "r", desk.agent)
        desk.balance = balance
        (wait,) = waits_of(rt, "r", desk.agent)
        assert (wait.kind, desk.orders) == ("held", []) and why in wait.detail["reason"]
        desk.balance = 100
        assert rt.run("r", desk.agent) == 90

    def test_reconcile_may_make_no_effect(self, rt):
        pay = ow.effect(name="pay")(lambda book: desk.orders.append("paid"))
        desk = Desk(at=0, reconcile=pay)
        interrupted(rt, "r", desk.agent)
        assert ([wait.kind for wait in waits_of(rt, "r", desk.agent)], desk.orders) == (["held"], [])

    @pytest.mark.parametrize(
        "options", [{"reconcile": 1}, {"on_discrepancy": "stop"}, {"reconcile": None, "on_discrepancy": "park"}]
    )
    def test_bad_options_are_refused(self, rt, options):
        with pytest.raises(ow.Invalid, match=list(options)[-1]):
            rt.run("r", Desk(at=None, **options).agent)


class TestAge:
    def test_an_effect_on_old_readings_is_stale_on_the_record_and_does_not_begin(self, anywhere):
        orders, fuse = [], Fuse()
        quote, order = ow.step(name="quote")(lambda: 10), ow.effect(name="order")(lambda leg: orders.append(leg))

        def turn(stale: int):
            quote()
            order(f"{stale} buy")
            fuse()
            try:
                order(f"{stale} sell")
            except ow.Stale:
                return stale + 1
            return ow.Done(stale)

        agent = ow.agent(name="trader")(lambda: ow.loop(turn, 0, max_age=2))
        interrupted(anywhere, "r", agent)
        time.sleep(2.05)
        assert (anywhere.run("r", agent), orders) == (1, ["0 buy", "1 buy", "1 sell"])
        assert kinds(anywhere).count("effect.stale") == 1

    def test_a_confirmed_checkpoint_makes_its_steps_young_again(self, rt):
        desk = Desk(at=0, turns=1, max_age=1)
        interrupted(rt, "r", desk.agent)
        time.sleep(1.05)
        assert (rt.run("r", desk.agent), desk.decisions) == (90, [100])

    def test_an_approval_that_comes_late_does_not(self, rt):
        desk = Desk(at=None, effect={"approval": True}, reconcile=None, max_age=1)
        (wait,) = waits_of(rt, "r", desk.agent)
        time.sleep(1.05)
        rt.get("r").answer(wait.id, True)
        with pytest.raises(ow.Stale, match="order did not begin"):
            rt.run("r", desk.agent)
        assert desk.orders == []

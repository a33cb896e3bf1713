"""Budgets against calls that declare no ceiling, that are inside others, or that outlive their timeouts."""

import asyncio
import contextlib
import threading
import time
from decimal import Decimal

import pytest

import onceward as ow
from stage import eventually, waits_of

DOLLAR = ow.Budget(usd=1)


def spent(rt):
    return rt.get("r").snapshot().budgets[0].spent.usd


class Crowd:
    """Counts how many calls were executing as each began."""

    def __init__(self):
        self.now, self.sizes = 0, []

    async def join(self, seconds):
        self.now += 1
        self.sizes.append(self.now)
        await asyncio.sleep(seconds)
        self.now -= 1


@pytest.mark.parametrize("declare", [ow.step, ow.effect, ow.step(cost=ow.Cost(tokens=5))])
def test_gathered_calls_with_no_ceiling_overshoot_by_one_at_most(anywhere, declare, caplog):
    bills = []

    @declare
    async def complete(number):
        bills.append(number)
        await asyncio.sleep(0.05)
        ow.spend(usd=0.15)

    @ow.agent
    async def spender():
        await asyncio.gather(*map(complete, range(40)))

    assert [wait.kind for wait in waits_of(anywhere, "r", spender.options(budget=DOLLAR))] == ["budget"]
    assert (len(bills), spent(anywhere)) == (7, Decimal("1.05"))
    assert caplog.text.count("complete waits for other calls to end") == 1


def test_a_ceiling_of_tokens_does_not_bound_dollars_when_both_are_limited(rt):
    @ow.step(cost=ow.Cost(tokens=100))
    async def complete(number):
        await asyncio.sleep(0.05)
        ow.spend(usd=0.5, tokens=100)

    @ow.agent
    async def spender():
        await asyncio.gather(*map(complete, range(20)))

    waits_of(rt, "r", spender.options(budget=ow.Budget(usd=1, tokens=10**6)))
    assert spent(rt) == 1


def test_children_share_the_limit_on_calls_at_once(anywhere):
    bills = []

    @ow.step
    def complete():
        bills.append(0.5)
        time.sleep(0.1)
        ow.spend(usd=0.5)

    child = ow.agent(name="child")(lambda number: complete())
    parent = ow.agent(name="parent")(lambda: [it.result() for it in [ow.spawn(child, n) for n in range(8)]])
    assert "budget" in {wait.kind for wait in waits_of(anywhere, "r", parent.options(budget=DOLLAR))}
    assert sum(bills) == 1


def test_calls_under_many_names_start_from_one_too(rt):
    bills = []

    async def complete():
        bills.append(0.5)
        await asyncio.sleep(0.05)
        ow.spend(usd=0.5)

    steps = [ow.step(name=f"complete {number}")(complete) for number in range(20)]

    @ow.agent
    async def spender():
        await asyncio.gather(*(step() for step in steps))

    waits_of(rt, "r", spender.options(budget=DOLLAR))
    assert sum(bills) == 1


def test_the_number_at_once_grows_and_a_run_with_money_left_never_parks(rt):
    crowd, everybody = Crowd(), asyncio.Event()

    @ow.step
    async def cheap(number):
        # The first seven end, which lets the other eight begin together.
        await crowd.join(0.01)
        if len(crowd.sizes) > 7:
            crowd.now += 1
            if crowd.now == 8:
                everybody.set()
            await asyncio.wait_for(everybody.wait(), 30)
        ow.spend(usd=0.01)

    @ow.step
    async def dear():
        ow.spend(usd=0.8)

    @ow.agent
    async def spender():
        await asyncio.gather(*map(cheap, range(7)))
        await asyncio.gather(*map(cheap, range(7, 15)))
        await dear()
        # Each of these is expected to cost more than is left.
        await asyncio.gather(*(ow.step(name=name)(crowd.join)(0.01) for name in "abc"))

    rt.run("r", spender.options(budget=DOLLAR))
    assert (crowd.sizes[:2], spent(rt)) == ([1, 1], Decimal("0.95"))


def test_failures_that_cost_nothing_let_no_more_go_at_once(rt):
    crowd = Crowd()

    @ow.step
    async def complete(number):
        await crowd.join(0.02)
        raise ConnectionError

    @ow.agent
    async def spender():
        await asyncio.gather(*map(complete, range(6)), return_exceptions=True)

    rt.run("r", spender.options(budget=DOLLAR))
    assert crowd.sizes == [1] * 6


def test_calls_that_are_declared_free_all_go_at_once(rt):
    barrier = threading.Barrier(4, timeout=30)
    meet = ow.step(name="meet", cost=0)(lambda number: barrier.wait())
    agent = ow.agent(name="agent")(lambda: sorted(ow.map(meet, range(4))))
    assert rt.run("r", agent.options(budget=DOLLAR)) == [0, 1, 2, 3]


def test_a_step_that_has_never_cost_anything_stops_reserving(rt):
    read = ow.step(name="read")(lambda number: number)
    rt.run("r", ow.agent(name="agent")(lambda: [read(n) for n in range(100)]).options(budget=DOLLAR))
    assert sum(entry.kind == "cost.reserved" for entry in rt.get("r").entries()) == 64
    assert rt.get("r").snapshot().spent == ow.Cost()


@pytest.mark.parametrize("outer", [ow.step, ow.step(cost=0.1)])
def test_a_step_parks_before_the_cost_inside_it_passes_the_budget(anywhere, outer):
    bills = []
    complete = ow.step(name="complete", cost=0.3)(lambda: bills.append(0.3))

    @outer
    def summarise():
        for _ in range(5):
            # What is caught here must not become the step's result.
            with contextlib.suppress(BaseException):
                complete()
        return "whole"

    agent = ow.agent(name="agent")(lambda: summarise()).options(budget=DOLLAR)
    assert [wait.kind for wait in waits_of(anywhere, "r", agent)] == ["budget"]
    assert (len(bills), spent(anywhere)) == (3, Decimal("0.9"))
    anywhere.get("r").top_up(usd=2)
    assert (anywhere.run("r", agent), len(bills), spent(anywhere)) == ("whole", 8, Decimal("2.4"))


def test_steps_gathered_inside_another_take_turns_with_what_is_left(rt):
    @ow.step(cost=0.4)
    async def complete(number):
        await asyncio.sleep(0.2)
        ow.spend(usd=0.01)

    @ow.step
    async def summarise():
        await asyncio.gather(*map(complete, range(6)))

    @ow.agent
    async def agent():
        await summarise()

    rt.run("r", agent.options(budget=DOLLAR))
    assert spent(rt) == Decimal("0.06")


@pytest.mark.parametrize("outer", [ow.step, ow.step(cost=0.2)])
@pytest.mark.parametrize("together", ["gather", "map"])
def test_a_run_parks_though_other_calls_are_in_line_behind_the_one_that_is_short(rt, outer, together):
    @ow.step(cost=0.3)
    async def complete():
        await asyncio.sleep(0.01)

    @outer
    async def summarise(number):
        await complete()
        await complete()

    @ow.agent
    async def agent():
        if together == "map":
            return await ow.aio.map(summarise, range(8), limit=4)
        return await asyncio.gather(*map(summarise, range(8)))

    assert {wait.kind for wait in waits_of(rt, "r", agent.options(budget=DOLLAR))} == {"budget"}
    assert spent(rt) <= 1
    rt.get("r").top_up(usd=9)
    assert rt.run("r", agent.options(budget=DOLLAR)) == [None] * 8


@pytest.mark.parametrize("outer", [ow.step, ow.effect])
def test_a_cost_inside_a_call_waits_for_another_run_to_give_back_what_it_has_reserved(rt, outer):
    has_reserved, is_asking = threading.Event(), threading.Event()
    complete = ow.step(name="complete", cost=0.5)(lambda: ow.spend(usd=0.01))

    @ow.step(cost=0.8)
    def large():
        has_reserved.set()
        is_asking.wait(30)
        time.sleep(0.6)
        ow.spend(usd=0.01)

    @outer(cost=0)
    def summarise():
        has_reserved.wait(30)
        is_asking.set()
        complete()

    children = [ow.agent(name="first")(lambda: large()), ow.agent(name="second")(lambda: summarise())]
    parent = ow.agent(name="parent")(lambda: [it.result() for it in [ow.spawn(child) for child in children]])
    rt.run("r", parent.options(budget=DOLLAR))
    assert spent(rt) == Decimal("0.02")


def test_two_runs_that_each_need_what_the_other_has_reserved_do_not_wait_for_ever(rt):
    both = threading.Barrier(2, timeout=30)
    complete = ow.step(name="complete", cost=0.9)(lambda: None)

    @ow.step(cost=0.4)
    def summarise():
        both.wait()
        complete()

    child = ow.agent(name="child")(lambda number: summarise())
    parent = ow.agent(name="parent")(lambda: [it.result() for it in [ow.spawn(child, n) for n in range(2)]])
    assert "budget" in {wait.kind for wait in waits_of(rt, "r", parent.options(budget=DOLLAR))}


def test_an_effect_is_told_when_a_cost_inside_it_does_not_fit(rt):
    bills = []
    complete = ow.step(name="complete", cost=0.3)(lambda: bills.append(0.3))
    write = ow.effect(name="write")(lambda: [complete() for _ in range(5)])
    (wait,) = waits_of(rt, "r", ow.agent(name="agent")(lambda: write()).options(budget=DOLLAR))
    assert (wait.kind, len(bills), spent(rt)) == ("doubt", 3, Decimal("0.9"))
    assert "short of money" in wait.detail["reason"]


def test_a_cost_inside_another_call_counts_with_no_budget(rt):
    complete = ow.step(name="complete", cost=0.3)(lambda: None)
    summarise = ow.step(name="summarise")(lambda: [complete(), complete(), ow.spend(usd=0.01)])
    rt.run("r", ow.agent(name="agent")(lambda: summarise()))
    assert rt.get("r").snapshot().spent.usd == Decimal("0.61")


@pytest.mark.parametrize(("ceiling", "has_ended"), [(None, False), (None, True), (0.25, False), (0.25, True)])
def test_what_a_step_spends_after_its_timeout_counts(anywhere, ceiling, has_ended):
    go_on, has_spent, bills = threading.Event(), threading.Event(), []

    @ow.step(timeout=0.05, cost=ceiling)
    def slow():
        go_on.wait(30)
        ow.spend(usd=1.5)
        has_spent.set()

    @ow.agent
    def agent():
        with contextlib.suppress(TimeoutError):
            slow()
        if not has_ended:
            go_on.set()
            has_spent.wait(30)
            ow.step(name="next")(lambda: bills.append(1))()

    with contextlib.nullcontext() if has_ended else pytest.raises(ow.Waiting, match="short of money"):
        anywhere.run("r", agent.options(budget=DOLLAR))
    go_on.set()
    eventually(lambda: spent(anywhere) == Decimal("1.5"))
    assert (bills, anywhere.get("r").snapshot().spent.usd) == ([], Decimal("1.5"))

"""Budgets, breakers and looping."""

import asyncio
import itertools
import time
from decimal import Decimal

import pytest

import onceward as ow
from stage import Fuse, beside_a_worker, eventually, interrupted, only_wait, result, waits_of


def test_eight_children_share_five_calls_across_a_restart_and_finish_after_a_top_up(anywhere, stage):
    assert stage.run("swarm.py", "panel") is None
    # A call that was reserved for when the process died counts, whether or not it had reached the world.
    assert "budget" in stage.run("swarm.py", "panel")["waits"]
    (budget,) = anywhere.get("r").snapshot().budgets
    assert (budget.spent.calls, len(stage.notes("thoughts")) <= 5) == (5, True)
    stage.cli("top-up", "r", "--calls", 8)
    assert stage.run("swarm.py", "panel") == {"result": list(range(8))}


def test_eight_children_make_exactly_five_calls_however_often_they_are_run(anywhere, stage):
    (stage.folder / "died.jsonl").write_text("true\n")
    for _ in range(2):
        assert stage.run("swarm.py", "panel")["waits"].count("budget") == 3
        assert len(stage.notes("thoughts")) == 5
    anywhere.get("r").top_up(calls=3)
    assert stage.run("swarm.py", "panel") == {"result": list(range(8))}
    assert sorted(stage.notes("thoughts")) == list(range(8))


def test_a_ceiling_is_reserved_and_corrected_exactly_and_replays_are_free(anywhere, stage):
    fuse, made = Fuse(), []

    @ow.step(cost=0.5)
    def call(number):
        made.append(number)
        ow.spend(usd=0.1, tokens=7)

    @ow.agent
    def spender():
        for number in range(9):
            call(number)
            if number == 2:
                fuse()

    spender = spender.options(budget=ow.Budget(usd=1))
    interrupted(anywhere, "r", spender)
    assert [wait.kind for wait in waits_of(anywhere, "r", spender)] == ["budget"]
    spent = anywhere.get("r").snapshot().spent
    assert (made, spent.usd, spent.tokens) == (list(range(6)), Decimal("0.6"), 42)
    assert all("$0.60" in stage.cli(*command) for command in (["ls"], ["show", "r"]))


def test_a_worker_goes_on_after_a_top_up_and_every_attempt_counts(anywhere):
    tries = []

    @ow.effect(keyed=3600, retries=9, backoff=0.001)
    def flaky():
        tries.append(1)
        return 1 // (len(tries) // 4)

    hopeful = ow.agent(name="hopeful")(lambda: flaky())

    def test():
        run = anywhere.start("r", hopeful.options(budget=ow.Budget(calls=2)))
        only_wait(run, "budget")
        assert len(tries) == 2
        with pytest.raises(ow.Invalid, match="no limit on"):
            run.top_up(usd=1)
        run.top_up(calls=2)
        return result(run)

    assert beside_a_worker(anywhere, test, hopeful) == 1


def test_calls_wait_their_turn_while_reservations_fill_the_budget(rt):
    inside, most = set(), []

    @ow.step(cost=1)
    async def call(number):
        inside.add(number)
        most.append(len(inside))
        await asyncio.sleep(0.03)
        inside.remove(number)
        ow.spend(usd=0.01)

    @ow.agent
    async def eager():
        await asyncio.gather(*map(call, range(6)))

    asyncio.run(rt.aio.run("r", eager.options(budget=ow.Budget(usd=2.5))))
    assert (max(most) <= 2, rt.get("r").snapshot().spent.usd) == (True, Decimal("0.06"))


@pytest.mark.parametrize("budget", [ow.Budget(tokens=100), ow.Budget(seconds=0.05)])
def test_tokens_and_time_run_out_without_a_declared_cost(rt, budget):
    made = []

    @ow.step
    def call():
        made.append(time.sleep(0.06))
        ow.spend(model="gpt-4o", input_tokens=100, output_tokens=10)

    waits_of(rt, "r", ow.agent(name="twice")(lambda: [call(), call()]).options(budget=budget))
    assert (len(made), rt.get("r").snapshot().spent.usd) == (1, Decimal("0.00035"))


def test_a_childs_own_budget_binds_inside_its_parents(rt):
    made = []
    call = ow.step(name="call")(lambda: made.append(1))
    greedy = ow.agent(name="greedy")(lambda: [call() for _ in range(5)])
    thrifty = ow.agent(name="thrifty")(lambda: ow.spawn(greedy.options(budget=ow.Budget(calls=2))).result())
    thrifty = thrifty.options(budget=ow.Budget(calls=3))
    waits_of(rt, "r", thrifty)
    assert len(made) == 2
    rt.get(rt.get("r").tree()[1].id).top_up(calls=10)
    waits_of(rt, "r", thrifty)
    assert len(made) == 3


@pytest.mark.parametrize("limits", [{}, {"usd": -1}, {"usd": "lots"}, {"usd": float("nan")}, {"calls": 1.5}])
def test_a_senseless_budget_is_refused(limits):
    with pytest.raises(ow.Invalid, match=r"usd|calls"):
        ow.Budget(**limits)


def test_an_unknown_price_is_an_error_and_not_nothing():
    with pytest.raises(ow.Invalid, match="no-such-model"):
        ow.price("no-such-model", input_tokens=1)


def test_a_breaker_parks_every_caller_and_lets_one_probe(anywhere):
    requests, up = [], []

    @ow.step(breaker=ow.Breaker("search", failures=2, cooldown=1), retries=9, backoff=0.001)
    def search(word):
        requests.append(time.monotonic())
        if not up:
            raise ConnectionError
        return word

    seeker = ow.agent(name="seeker")(lambda word: search(word))

    def test():
        runs = [anywhere.start("0", seeker, 0)]
        only_wait(runs[0], "breaker")
        runs += [anywhere.start(str(word), seeker, word) for word in range(1, 4)]
        eventually(lambda: len(requests) >= 4)
        assert all(later - sooner > 0.9 for sooner, later in itertools.pairwise(requests[1:4]))
        up.append(True)
        return list(map(result, runs))

    assert beside_a_worker(anywhere, test, seeker) == [0, 1, 2, 3]


def test_a_run_that_repeats_itself_is_held_until_it_is_run_again(rt):
    made = []
    look = ow.step(name="look", max_repeats=3)(lambda where: made.append(where))
    restless = ow.agent(name="restless")(lambda: [look(where) for where in "abcdxxxxx"])
    (held,) = waits_of(rt, "r", restless)
    assert (held.kind, "looping" in held.detail["reason"], "".join(made)) == ("held", True, "abcdxxx")
    rt.run("r", restless)
    assert "".join(made) == "abcdxxxxx"


def test_a_budget_that_would_be_ignored_is_refused(rt):
    idler = ow.agent(name="idler")(lambda: ow.receive("never"))
    rt.start("free", idler)
    rt.start("bound", idler.options(budget=ow.Budget(calls=9)))
    for run, why in [("free", "no budget"), ("bound", "9 calls")]:
        with pytest.raises(ow.Conflict, match=why):
            rt.run(run, idler.options(budget=ow.Budget(calls=1)))


def test_a_step_does_not_pay_again_for_want_of_a_price(rt):
    made = []
    call = ow.step(name="call", retries=3)(lambda: (made.append(1), ow.spend(model="no-such-model", input_tokens=1)))
    with pytest.raises(ow.Invalid, match="no-such-model"):
        rt.run("r", ow.agent(name="novelty")(lambda: call()))
    assert len(made) == 1


def test_a_probe_uses_up_a_retry_so_that_a_hopeless_call_ends(rt):
    made = []
    breaker = ow.Breaker("api", failures=2, cooldown=0.01)
    call = ow.step(name="call", breaker=breaker, retries=3, backoff=0.001)(lambda: made.append(1) or 1 // 0)
    with pytest.raises(ZeroDivisionError):
        rt.run("r", ow.agent(name="hopeless")(lambda: call()))
    assert len(made) == 4

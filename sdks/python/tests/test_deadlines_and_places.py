"""Deadlines that pass while a run is parked, and map items that wait for their places."""

import asyncio
import threading
import time

import pytest

import onceward as ow
from stage import PATIENCE

DEADLINE = 2.2  # A timer that is due within two seconds does not park its run.
version = ow.agent(name="agent")


@pytest.fixture
def rt(stage):
    with ow.Runtime(stage.store, grace=0.2) as runtime:
        yield runtime


def park(rt, id, agent):
    with pytest.raises(ow.Waiting) as waiting:
        rt.run(id, agent)
    return waiting.value.waits


def test_an_approval_that_comes_after_a_deadline_pays_nothing_wherever_it_is(rt):
    paid = []

    @ow.effect(approval=True)
    async def pay(what):
        paid.append(what)

    @ow.step
    async def look(): ...

    @ow.effect
    async def remind(): ...

    async def chase():
        await ow.aio.sleep(DEADLINE - 0.1)
        await remind()
        await ow.aio.receive("never")

    async def bounded(work):
        try:
            return await asyncio.wait_for(work, DEADLINE)
        except asyncio.TimeoutError:
            return "late"

    async def race():
        return ["paid", "chased", "late"][(await ow.aio.first(pay("race"), chase(), ow.aio.sleep(DEADLINE))).position]

    async def after_a_step(is_bounded):
        await (bounded(look()) if is_bounded else look())
        return await bounded(pay("deploy"))

    deployed = False
    cases = {
        "map": lambda: bounded(ow.aio.map(pay, ["map"])),
        "loop": lambda: bounded(ow.aio.loop(pay, "loop")),
        "first": lambda: bounded(ow.aio.first(pay("first"))),
        "race with a reminder": race,
        "deploy that adds a timeout": lambda: after_a_step(deployed),
    }

    def agent_of(case):
        async def agent():
            return await case()

        return version(agent)

    questions = {id: [it for it in park(rt, id, agent_of(case)) if it.kind == "question"] for id, case in cases.items()}
    time.sleep(DEADLINE)
    deployed = True
    for id, [question] in questions.items():
        rt.get(id).answer(question.id, True)
    assert ({id: rt.run(id, agent_of(case)) for id, case in cases.items()}, paid) == (dict.fromkeys(cases, "late"), [])


def test_a_timeout_is_recorded_though_a_dropped_step_keeps_the_replay_from_catching_up(rt):
    @ow.step
    async def dropped(): ...

    @version
    async def old():
        await dropped()
        await ow.aio.receive("go")

    @version
    async def new():
        await asyncio.wait_for(ow.aio.receive("other"), 3600)

    park(rt, "r", old)
    assert "timer" in [wait.kind for wait in park(rt, "r", new)]


def test_a_branch_that_has_lost_is_given_the_timer_that_led_to_its_effect(rt):
    reminded = []

    @ow.effect
    async def remind():
        reminded.append(1)

    async def chase():
        await ow.aio.now()
        await asyncio.sleep(1)
        await remind()
        await ow.aio.receive("never")

    @version
    async def agent():
        return (await ow.aio.first(ow.aio.receive("go"), chase())).position

    park(rt, "r", agent)
    rt.get("r").signal("go")
    assert (rt.run("r", agent), reminded) == (0, [1])


def test_an_item_with_two_waits_goes_on_once_it_has_its_place_back(rt):
    @ow.step
    async def work():
        for name in ("a", "b"):
            await (await rt.aio.get("r")).signal(name, name)
        await asyncio.sleep(0.5)

    async def item(waits):
        return await (asyncio.gather(ow.aio.receive("a"), ow.aio.receive("b")) if waits else work())

    @version
    async def agent():
        return await ow.aio.map(item, [True, False], limit=1)

    assert asyncio.run(asyncio.wait_for(rt.aio.run("r", agent), PATIENCE)) == [["a", "b"], None]


def test_items_that_wait_give_up_their_threads_and_keep_their_waits(rt):
    count, before, most, looked = 300, threading.active_count(), 0, []

    @ow.step
    def look(n):
        looked.append(n)

    def item(n):
        nonlocal most
        most = max(most, threading.active_count() - before)
        look(n)
        return ow.receive(f"go {n}")

    @version
    def agent():
        return sum(ow.map(item, range(count)))

    assert len(park(rt, "r", agent)) == count
    for n in range(count):
        rt.get("r").signal(f"go {n}", 1)
    assert (rt.run("r", agent), sorted(looked)) == (count, list(range(count)))
    assert most < count / 2


def test_an_async_map_runs_as_many_plain_functions_at_once_as_its_limit(rt):
    together = threading.Barrier(40)

    @version
    async def agent():
        return sorted(await ow.aio.map(ow.step(name="meet")(lambda _: together.wait(PATIENCE)), range(40), limit=40))

    assert rt.run("r", agent) == list(range(40))

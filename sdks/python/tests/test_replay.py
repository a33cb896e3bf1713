"""Concurrency, and code that changes under unfinished runs."""

import asyncio
import contextlib
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import onceward as ow
from stage import Fuse, Interrupt, interrupted, kinds, waits_of

version = ow.agent(name="agent")


@ow.step
def say(text):
    return text


@ow.step
async def nap(seconds):
    await asyncio.sleep(seconds)
    return seconds


@pytest.mark.parametrize("seed", range(8))
def test_tasks_see_outcomes_in_the_same_order_on_every_replay(rt, seed):
    rng, traces, executed = random.Random(seed), [], []
    interrupt_at = [rng.randrange(5, 20), 24]

    async def work(task):
        executed.append(task)
        await asyncio.sleep(rng.random() / 200)
        return rng.random()

    calls = [ow.step(name="step")(work), ow.effect(name="effect")(work)]

    async def branch(task):
        for index in range(6):
            # Tasks make identical calls, so only the order tells whose each outcome is.
            traces[-1].append((task, await calls[index % 2](task % 2)))

    @ow.agent
    async def agent():
        traces.append([])
        tasks = [asyncio.ensure_future(branch(task)) for task in range(4)]
        while interrupt_at and len(traces[-1]) < interrupt_at[0]:
            await asyncio.sleep(0)
        if interrupt_at:
            interrupt_at.pop(0)
            raise Interrupt
        await asyncio.gather(*tasks)

    interrupted(rt, "r", agent)
    interrupted(rt, "r", agent)
    before = len(executed)
    rt.run("r", agent)
    assert len(traces[2]) == 24
    assert all(trace == traces[2][: len(trace)] for trace in traces)
    assert len(executed) == before


def test_a_wait_for_the_first_of_several_sees_the_same_one_done(rt):
    seen, fuse = [], Fuse()

    @ow.agent
    async def agent():
        tasks = [asyncio.ensure_future(nap(seconds)) for seconds in (0.05, 0, 0.0001)]
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        seen.append([task.result() for task in done])
        await asyncio.gather(*tasks)
        fuse()

    interrupted(rt, "r", agent)
    rt.run("r", agent)
    assert seen[0] == seen[1]


def test_a_step_that_timed_out_times_out_again_without_executing(rt):
    executed, fuse = [], Fuse()

    @ow.step
    async def slow():
        executed.append(1)
        await asyncio.sleep(3600 if len(executed) == 1 else 0)

    @ow.agent
    async def agent():
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(slow(), 0.6)  # Longer than the grace.
        await nap(0)
        fuse()

    interrupted(rt, "r", agent)
    rt.run("r", agent)
    assert len(executed) == 1


def test_a_cancelled_step_goes_on_if_the_code_no_longer_cancels_it(rt):
    async def old():
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(nap(0.2), 0.01)
        raise Interrupt

    async def new():
        return await nap(0.2)

    interrupted(rt, "r", version(old))
    assert rt.run("r", version(new)) == 0.2


def test_cancelling_a_whole_run_is_not_recorded_and_lets_its_effect_finish(rt):
    paid = []

    @ow.effect
    async def pay():
        paid.append("begun")
        await asyncio.sleep(0.1)
        paid.append("done")

    @ow.agent
    async def agent():
        return await asyncio.gather(nap(0.3), pay())

    async def main():
        run = asyncio.ensure_future(rt.aio.run("r", agent))
        while not paid:
            await asyncio.sleep(0.001)
        run.cancel()
        await asyncio.wait([run])
        assert run.cancelled()

    asyncio.run(main())
    assert rt.get("r").status == "queued"
    assert "call.cancelled" not in kinds(rt)
    assert rt.run("r", agent) == [0.3, None]
    assert paid == ["begun", "done"]


def test_threads_join_through_bind_and_keep_apart_through_scope(rt):
    fuse, seen, order = Fuse(), [], [0, 1]

    def work(index):
        with ow.scope(f"thread {index}"):
            return index, ow.uuid()

    @ow.agent
    def agent():
        with ThreadPoolExecutor(1) as pool:
            with pytest.raises(ow.Invalid, match="bind"):
                pool.submit(ow.uuid).result()
            seen.append(dict(pool.map(ow.bind(work), order)))
        order.reverse()
        fuse()

    interrupted(rt, "r", agent)
    rt.run("r", agent)
    assert seen[0] == seen[1]


def test_a_sync_agent_runs_off_the_event_loop(rt):
    agent = ow.agent(lambda: [say("hi"), threading.current_thread() is threading.main_thread()])
    assert asyncio.run(rt.aio.run("r", agent)) == ["hi", False]


def test_an_error_out_of_a_loop_has_its_place_in_a_race(rt):
    seen, fuse = [], Fuse()

    async def failing():
        async def turn(_):
            await nap(0.1)
            raise ValueError

        with contextlib.suppress(ValueError):
            await ow.aio.loop(turn, 0)
        seen.append("loop")

    async def quick():
        for _ in range(5):
            await nap(0)
        seen.append("steps")

    @ow.agent
    async def agent():
        await asyncio.gather(failing(), quick())
        fuse()

    interrupted(rt, "r", agent)
    rt.run("r", agent)
    assert seen[:2] == seen[2:]


def test_items_that_share_a_lock_round_their_effects_replay(rt):
    paid, fuse = [], Fuse()

    @ow.effect
    async def pay(label):
        paid.append(label)

    @ow.agent
    async def agent():
        lock = asyncio.Lock()

        async def item(number):
            await nap(0)
            await asyncio.sleep(0 if fuse.blown == (number == 0) else 0.1)
            async with lock:
                await pay(f"{number}a")
                if number == 1:
                    fuse()
                await pay(f"{number}b")

        await ow.aio.map(item, range(2))

    interrupted(rt, "r", agent)
    rt.run("r", agent)
    assert sorted(paid) == ["0a", "0b", "1a", "1b"]


class TestChangedCode:
    @pytest.fixture
    def pay(self):
        self.paid = []
        return ow.effect(name="pay")(lambda cents: self.paid.append(cents))

    def test_a_new_effect_is_held_while_any_recorded_effect_is_unclaimed(self, rt, pay):
        renamed = ow.effect(name="send_money")(lambda cents: self.paid.append(cents))
        interrupted(rt, "r", version(lambda: [pay(5), Fuse()()]))
        (wait,) = waits_of(rt, "r", version(lambda: renamed(5)))
        assert (wait.detail["recorded"]["name"], wait.detail["attempted"]["name"]) == ("pay", "send_money")
        rt.run("r", version(lambda: pay(5)))
        assert self.paid == [5]

    def test_ending_without_a_recorded_effect_is_divergence(self, rt, pay):
        interrupted(rt, "r", version(lambda: [pay(5), Fuse()()]))
        (wait,) = waits_of(rt, "r", version(lambda: "nothing"))
        assert "the agent returned without making it" in wait.detail["reason"]

    def test_effects_in_finished_items_are_not_forgotten_when_their_map_is(self, rt, pay):
        interrupted(rt, "r", version(lambda: [ow.map(pay, [1, 2], limit=1), Fuse()()]))
        assert waits_of(rt, "r", version(lambda: [pay(1), pay(2)]))[0].kind == "diverged"
        assert self.paid == [1, 2]

    def test_the_wait_says_where_long_arguments_differ(self, rt):
        history = [{"content": "x" * 500}, {"content": "old"}]
        interrupted(rt, "r", version(lambda: [say(history), Fuse()()]))
        history[1]["content"] = "new"
        assert "differs at /text/1/content" in waits_of(rt, "r", version(lambda: say(history)))[0].detail["reason"]

    def test_steps_may_be_added_and_dropped(self, rt):
        async def old():
            await nap(0), await nap(0.001), await ow.aio.now(), await nap(0.002), await ow.aio.now()
            raise Interrupt

        async def new():
            return say("added"), await ow.aio.now(), await ow.aio.now()

        interrupted(rt, "r", version(old))
        rt.run("r", version(new))
        assert kinds(rt).count("step.completed") == 6

    def test_keep_pairs_by_order_and_leaves_an_entry(self, rt):
        keep = ow.step(name="say", on_change="keep")(lambda text: text)
        interrupted(rt, "r", version(lambda: [say("a"), say("b"), Fuse()()]))
        interrupted(rt, "r", version(lambda: [keep("A"), keep("B"), Fuse()()]))
        assert rt.run("r", version(lambda: [keep("A"), keep("B"), keep("C")])) == ["a", "b", "C"]
        assert kinds(rt).count("call.kept") == 2

    def test_a_call_added_before_kept_ones_takes_their_results_in_order(self, rt):
        keep = ow.step(name="nap", on_change="keep")(nap.__wrapped__)

        def calling(*spans):
            async def agent():
                return [[await keep(span) for span in spans], await ow.aio.now(), fuse()][0]

            return version(agent)

        fuse = Fuse()
        interrupted(rt, "r", calling(0.001, 0.002))
        assert rt.run("r", calling(0, 0.001)) == [0.001, 0.002]

    def test_what_diverging_code_recorded_does_not_hold_the_old_code_back(self, rt, pay):
        interrupted(rt, "r", version(lambda: [pay(5), Fuse()()]))
        assert waits_of(rt, "r", version(lambda: [say("triage"), pay(7)]))[0].kind == "diverged"
        assert rt.run("r", version(lambda: [pay(5), say("reply")])) == [None, "reply"]

    def test_a_person_can_let_all_diverged_runs_keep_their_results(self, rt, stage, pay):
        new = version(lambda: [say("new"), pay(5)])
        for id in "ab":
            interrupted(rt, id, version(lambda: [say("old"), pay(5), Fuse()()]))
            waits_of(rt, id, new)
        stage.cli("resume", "--keep-recorded", "--diverged")
        assert rt.get("a").status == "queued"
        assert [rt.run(id, new) for id in "ab"] == [["old", None]] * 2
        assert self.paid == [5, 5]

    def test_keep_is_refused_where_the_recorded_calls_overlapped(self, rt):
        @ow.step(name="nap", on_change="keep")
        async def keep(seconds):
            return seconds

        async def old():
            await asyncio.gather(nap(0.01), nap(0))
            raise Interrupt

        async def new():
            return await asyncio.gather(keep(1), keep(2))

        interrupted(rt, "r", version(old))
        assert waits_of(rt, "r", version(new))[0].kind == "diverged"


def test_a_retry_keeps_the_order_of_the_calls_that_it_does_not_execute_again(rt):
    failures, orders = [ValueError("once")], []

    @ow.step
    async def flaky():
        await asyncio.sleep(0)  # Calls made only after its new outcome would rightly take new places, behind it.
        if failures:
            raise failures.pop()

    @ow.step
    async def fetch(n):
        await asyncio.sleep(n / 10)
        return n

    @ow.agent
    async def agent():
        background = asyncio.ensure_future(flaky())
        orders.append([await it for it in asyncio.as_completed([asyncio.ensure_future(fetch(n)) for n in (3, 2, 1)])])
        await background
        return orders[-1]

    with pytest.raises(ValueError):
        rt.run("r", agent)
    rt.run("r", agent)
    rt.replay("r", agent)
    assert orders == [orders[0]] * 3


def test_async_code_that_diverges_twice_can_still_be_rolled_back(rt):
    @ow.step
    async def think(about):
        return about

    @ow.effect
    async def pay(cents):
        return cents

    @ow.agent(name="agent")
    async def old():
        await pay(1)
        await ow.aio.ask("go", "?", answer=bool)
        return await think("b")

    @ow.agent(name="agent")
    async def bad():
        await think("extra")
        await pay(2)

    (question,) = waits_of(rt, "r", old)
    for _ in range(2):
        assert "diverged" in {wait.kind for wait in waits_of(rt, "r", bad)}
    rt.get("r").answer(question.id, True)
    assert rt.run("r", old) == "b"

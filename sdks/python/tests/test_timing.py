"""An agent's own timers, and agents that are slow: neither may change what a replay does."""

import asyncio
import contextlib
import sys
import threading
import time
from concurrent import futures

import anyio
import async_timeout
import pytest
import uvloop

import onceward as ow
from stage import PATIENCE, Fuse, eventually, interrupted, kinds, waits_of

GRACE = 0.05
version = ow.agent(name="agent")


@pytest.fixture
def rt(stage):
    with ow.Runtime(stage.store, grace=GRACE) as runtime:
        yield runtime


@ow.step
async def nap(seconds, label=None):
    await asyncio.sleep(seconds)
    return label


def resumed(rt, agent, run=asyncio.run):
    """Says yes to the agent's one question, and runs it again."""
    with pytest.raises(ow.Waiting) as waiting:
        run(rt.aio.run("r", agent))
    (wait,) = waiting.value.waits
    rt.get("r").answer(wait.id, True)
    return run(rt.aio.run("r", agent))


async def with_wait_for(work, seconds):
    return await asyncio.wait_for(work, seconds)


async def with_a_task_of_wait_for(work, seconds):
    return await asyncio.ensure_future(asyncio.wait_for(work, seconds))


async def with_timeout(work, seconds):
    async with (asyncio.timeout if sys.version_info >= (3, 11) else async_timeout.timeout)(seconds):
        return await work


async def with_async_timeout(work, seconds):
    async with async_timeout.timeout(seconds):
        return await work


async def with_anyio(work, seconds):
    with anyio.fail_after(seconds):
        return await work


async def with_wait(work, seconds):
    _, pending = await asyncio.wait([task := asyncio.ensure_future(work)], timeout=seconds)
    if pending and task.cancel():
        raise TimeoutError
    return task.result()


async def with_sleep(work, seconds):
    task, timer = map(asyncio.ensure_future, [work, asyncio.sleep(seconds)])
    await asyncio.wait([task, timer], return_when=asyncio.FIRST_COMPLETED)
    timer.cancel()
    if task.cancel():
        raise TimeoutError
    return task.result()


async def with_call_later(work, seconds):
    task = asyncio.ensure_future(work)
    timer = asyncio.get_running_loop().call_later(seconds, task.cancel)
    await asyncio.wait([task])
    timer.cancel()
    if task.cancelled():
        raise TimeoutError
    return task.result()


BOUNDS = [with_wait_for, with_a_task_of_wait_for, with_timeout, with_async_timeout, with_anyio, with_wait]
BOUNDS += [with_sleep, with_call_later]
TIMEOUTS = (TimeoutError, asyncio.TimeoutError)


def run_eagerly(work):
    async def main():
        asyncio.get_running_loop().set_task_factory(asyncio.eager_task_factory)
        return await work

    return asyncio.run(main())


LOOPS = {"asyncio": asyncio.run, "uvloop": uvloop.run} | ({"eager": run_eagerly} if sys.version_info >= (3, 12) else {})


@pytest.mark.parametrize("run", LOOPS.values(), ids=LOOPS)
@pytest.mark.parametrize("bound", BOUNDS)
def test_a_timeout_round_several_steps_fires_at_the_same_step_on_a_replay(rt, bound, run):
    # On the replay only the record can make it fire.
    seen, spans = [], [0.15, 3600]

    async def converse(turns):
        for _ in range(20):
            turns.append(await nap(0.03, len(turns)))

    @ow.agent
    async def agent():
        with contextlib.suppress(*TIMEOUTS):
            await bound(converse(turns := []), spans.pop(0))
        seen.append(turns)
        return await ow.aio.ask("go on")

    assert resumed(rt, agent, run)
    assert seen[0] == seen[1]


def test_a_step_that_lost_to_a_sleep_and_then_ended_loses_again(rt):
    @ow.agent
    async def agent():
        tasks = [asyncio.ensure_future(it) for it in (nap(0.2, "primary"), asyncio.sleep(0.02, "fallback"))]
        (winner,), _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        await asyncio.gather(*tasks)
        await ow.aio.ask("go on")
        return winner.result()

    assert resumed(rt, agent) == "fallback"


def test_a_timeout_that_did_not_fire_does_not_fire_on_a_slower_replay(rt):
    delays = [0, 0.7]

    async def work():
        await asyncio.to_thread(time.sleep, delays.pop(0))
        return await nap(0, "in time")

    @ow.agent
    async def agent():
        return [await asyncio.wait_for(work(), 0.5), await ow.aio.ask("go on")]

    assert resumed(rt, agent) == ["in time", True]


@pytest.mark.parametrize("start", ["gather", "as_completed"])
def test_each_task_finds_its_own_timer_in_whatever_order_they_are_set(rt, start):
    order = list(range(4))

    async def fetch(n):
        await asyncio.to_thread(time.sleep, order[n] / 50)
        with contextlib.suppress(*TIMEOUTS):
            return await asyncio.wait_for(nap(3600 if n == 0 else 0, n), 3600 if n else 0.02)
        return -1

    @ow.agent
    async def agent():
        fetches = [fetch(n) for n in range(4)]
        if start == "gather":
            found = await asyncio.gather(*fetches)
        else:
            found = [await it for it in asyncio.as_completed(fetches)]
        order.reverse()
        await ow.aio.ask("go on")
        return sorted(found)

    assert resumed(rt, agent) == [-1, 1, 2, 3]


REFUND = """
    import asyncio

    @ow.effect(approval=True)
    async def refund():
        world.note("paid")

    @ow.agent
    async def support():
        try:
            return await asyncio.wait_for(refund(), 1)
        except asyncio.TimeoutError:
            return "escalated"

    world.tell(ow.Runtime().run, "r", support)
"""


@pytest.mark.parametrize("is_approved_late", [False, True])
def test_a_timeout_round_an_approval_passes_with_no_process_alive_and_nothing_is_paid(stage, rt, is_approved_late):
    first = stage.start(REFUND)
    eventually(lambda: rt.list() and {"question.asked", "timer.started"} <= set(kinds(rt)))
    first.kill()
    over = time.time() + 1
    eventually(lambda: time.time() > over)
    if is_approved_late:
        with contextlib.suppress(ow.Conflict, ow.NotFound):
            rt.get("r").answer(f"question-{kinds(rt).index('question.asked')}", True)
    assert (stage.run(REFUND), stage.notes("paid")) == ({"result": "escalated"}, [])


@pytest.mark.parametrize("before", ["a sleep", "the same timeout"])
def test_a_timeout_that_follows_another_timer_outlasts_a_park_too(rt, before):
    @ow.effect(approval=True)
    async def refund():
        return "paid"

    @ow.agent
    async def agent():
        for work, seconds in [(lambda: nap(3600), 0.01), (refund, 3600)]:
            with contextlib.suppress(*TIMEOUTS):
                is_sleep = before == "a sleep" and work is not refund
                await (asyncio.sleep(seconds) if is_sleep else asyncio.wait_for(work(), seconds))

    assert sorted(wait.kind for wait in waits_of(rt, "r", agent)) == ["question", "timer"]


@pytest.mark.parametrize("bound", BOUNDS)
def test_an_approval_within_its_timeout_pays(rt, bound):
    @ow.effect(approval=True)
    async def refund():
        return "paid"

    async def agent():
        return await bound(refund(), 3600)

    (wait,) = [wait for wait in waits_of(rt, "r", version(agent)) if wait.kind == "question"]
    rt.get("r").answer(wait.id, True)
    assert rt.run("r", version(agent)) == "paid"


async def count_down(task=None):
    for _ in range(200):
        if task is None or not task.done():
            await asyncio.sleep(0.05)
    return task and task.cancel()


async def by_polling(work):
    await count_down(asyncio.ensure_future(work))


async def by_a_watchdog(work):
    await asyncio.gather(task := asyncio.ensure_future(work), count_down(task))


async def by_a_race(work):
    await asyncio.wait(list(map(asyncio.ensure_future, [work, count_down()])), return_when="FIRST_COMPLETED")


async def by_first(work):
    await ow.aio.first(work, count_down())


@pytest.mark.parametrize("bound", [by_polling, by_a_watchdog, by_a_race, by_first])
def test_a_loop_of_sleeps_round_an_approval_is_refused_and_a_late_approval_pays_nothing(rt, bound):
    paid = []

    @ow.effect(approval=True)
    async def refund():
        paid.append(1)

    @ow.agent
    async def agent():
        await bound(refund())

    for _ in range(2):
        with pytest.raises(ow.Invalid, match=r"count_down sleeps in a loop .*asyncio\.wait_for"):
            rt.run("r", agent)
        with pytest.raises((ow.Conflict, ow.NotFound)):
            rt.get("r").answer(f"question-{kinds(rt).index('question.asked')}", True)
    assert paid == []


@pytest.mark.parametrize("bound", [by_polling, by_a_watchdog, by_a_race, by_first])
def test_a_loop_of_sleeps_round_a_receive_is_refused_and_takes_no_late_signal(rt, bound):
    received = []

    async def listen():
        received.append(await ow.aio.receive("go"))

    @ow.agent
    async def agent():
        await bound(listen())

    for _ in range(2):
        with pytest.raises(ow.Invalid, match=r"count_down sleeps in a loop .*asyncio\.wait_for"):
            rt.run("r", agent)
        rt.get("r").signal("go", 1)
    assert received == []


@pytest.mark.parametrize("pause", ["its own", "a helper's"])
def test_a_run_that_was_refused_for_polling_is_mended_by_a_timeout(rt, pause):
    @ow.effect(approval=True)
    async def refund():
        return "paid"

    @ow.agent
    async def agent():
        if is_mended:
            return await asyncio.wait_for(refund(), 3600)
        task = asyncio.ensure_future(refund())
        for _ in range(200):
            await (asyncio.sleep(0.05) if pause == "its own" else count_down(task))

    is_mended = False
    with pytest.raises(ow.Invalid, match="sleeps in a loop"):
        rt.run("r", agent)
    is_mended = True
    (wait,) = [wait for wait in waits_of(rt, "r", agent) if wait.kind == "question"]
    rt.get("r").answer(wait.id, True)
    assert rt.run("r", agent) == "paid"


def test_sleeps_that_have_nothing_to_do_with_a_question_are_not_refused(rt):
    async def pace():
        for _ in range(3):
            await asyncio.sleep(0.001)

    @ow.agent
    async def agent():
        asking = asyncio.ensure_future(ow.aio.ask("go on"))
        for n in range(3):
            await asyncio.sleep(0.001)
            await asyncio.wait_for(nap(0, n), 2)
        return (await asyncio.gather(asking, pace()))[0]

    assert resumed(rt, agent)


def test_a_blocking_agents_own_event_loop_has_its_timers_recorded(rt):
    async def converse(turns):
        while True:
            turns.append(await nap(0.03, len(turns)))

    seen = []

    @ow.agent
    def agent():
        with contextlib.suppress(*TIMEOUTS):
            asyncio.run(asyncio.wait_for(converse(turns := []), 0.2))
        seen.append(turns)
        return ow.ask("go on")

    assert resumed(rt, agent)
    assert seen[0] == seen[1]


def test_a_timeout_that_does_not_fire_and_the_timers_of_steps_leave_no_entry(rt):
    @ow.agent
    async def agent():
        await asyncio.wait_for(nap(0.001), 3600)

    rt.run("r", agent)
    assert kinds(rt) == ["run.started", "run.leased", "step.completed", "run.completed"]


def test_a_plain_sleep_takes_its_time_once(rt):
    spans, took = [0.05, 3600], []

    @ow.agent
    async def agent():
        began = time.monotonic()
        await asyncio.sleep(spans.pop(0))
        took.append(time.monotonic() - began)
        return await ow.aio.ask("go on")

    assert resumed(rt, agent)
    assert took[0] >= 0.048


def test_a_heartbeat_does_not_keep_its_run_from_parking_and_beats_on_as_a_plain_timer(rt):
    beats, tasks = asyncio.Queue(), []

    async def beat():
        while True:
            await asyncio.sleep(0.01)
            beats.put_nowait(None)

    @ow.agent
    async def agent():
        tasks.append(asyncio.ensure_future(beat()))
        return await ow.aio.ask("go on")

    async def main():
        with pytest.raises(ow.Waiting) as waiting:
            await rt.aio.run("r", agent)
        for _ in range(beats.qsize() + 2):
            await beats.get()
        return waiting.value.waits

    (wait,) = [it for it in asyncio.run(asyncio.wait_for(main(), PATIENCE / 6)) if it.kind == "question"]
    rt.get("r").answer(wait.id, True)
    assert rt.run("r", agent)


SLOWLY = GRACE * 6
SHARED = {}


async def in_a_thread():
    await asyncio.to_thread(time.sleep, SLOWLY)


async def in_a_subprocess():
    await (await asyncio.create_subprocess_exec("sleep", str(SLOWLY))).wait()


async def on_a_future_in_a_gather():
    loop = asyncio.get_running_loop()
    threading.Timer(SLOWLY, loop.call_soon_threadsafe, [(future := loop.create_future()).set_result, None]).start()
    await asyncio.gather(future)


async def on_a_queue_that_an_executor_fills():
    loop, results = asyncio.get_running_loop(), asyncio.Queue()
    loop.run_in_executor(None, time.sleep, SLOWLY).add_done_callback(results.put_nowait)
    await results.get()


async def on_a_shared_event():
    event = SHARED["event"] = asyncio.Event()
    threading.Timer(SLOWLY, asyncio.get_running_loop().call_soon_threadsafe, [event.set]).start()
    await event.wait()


async def on_a_lock_that_is_held_outside():
    async with SHARED["lock"]:
        pass


async def on_a_librarys_task():
    reader = asyncio.StreamReader()
    threading.Timer(SLOWLY, asyncio.get_running_loop().call_soon_threadsafe, [reader.feed_eof]).start()
    await asyncio.gather(reader.read())


async def holding_the_loop():
    time.sleep(SLOWLY)


DELAYS = [in_a_thread, in_a_subprocess, on_a_future_in_a_gather, on_a_queue_that_an_executor_fills]
DELAYS += [on_a_shared_event, on_a_lock_that_is_held_outside, on_a_librarys_task, holding_the_loop]


@pytest.mark.parametrize("delay", DELAYS)
def test_a_replay_that_is_slower_than_the_grace_is_never_reordered(rt, delay):
    orders, fuse = [], Fuse()

    async def task(label, seconds):
        if fuse.blown and label == "first":
            await delay()
        orders[-1].append(await nap(seconds, label))

    @ow.agent
    async def agent():
        orders.append([])
        await asyncio.gather(task("first", 0), task("second", 0.05))
        fuse()

    async def main():
        lock = SHARED["lock"] = asyncio.Lock()
        await lock.acquire()
        asyncio.get_running_loop().call_later(SLOWLY, lock.release)
        for _ in range(10):
            try:
                return await rt.aio.run("r", agent)
            except ow.Waiting as waiting:
                assert all(wait.detail["deadline"] for wait in waiting.waits)
        pytest.fail("it is never given the time")

    interrupted(rt, "r", agent)
    asyncio.run(main())
    assert orders[0] == orders[-1] == ["first", "second"]


def patiently(rt, agent):
    """Runs the agent until it has been given the time that it needs."""
    for _ in range(10):
        try:
            return rt.run("r", agent)
        except ow.Waiting as waiting:
            assert all(wait.detail.get("deadline") for wait in waiting.waits), waiting
    pytest.fail("it is never given the time")


@pytest.mark.parametrize("slow", ["winner", "loser", "loser in a loop"])
def test_an_effect_that_lost_a_race_loses_again_whichever_side_is_slow(rt, slow):
    winners, fuse, begun, decided = [], Fuse(), threading.Event(), threading.Event()

    @ow.effect
    async def pay():
        begun.set()
        await asyncio.to_thread(decided.wait, PATIENCE)
        return "loser"

    @ow.step
    async def read():
        await asyncio.to_thread(begun.wait, PATIENCE)
        return "winner"

    async def side(name, call):
        if fuse.blown and slow.startswith(name):
            await in_a_thread()
        return await call()

    async def turn(_):
        return ow.Done(await side("loser", pay))

    @ow.agent
    async def agent():
        loser = ow.aio.loop(turn, 0) if "loop" in slow else side("loser", pay)
        tasks = [asyncio.ensure_future(it) for it in (side("winner", read), loser)]
        (winner,), (other,) = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        other.cancel()
        await asyncio.wait([other])
        decided.set()
        winners.append(winner.result())
        fuse()

    interrupted(rt, "r", agent)
    patiently(rt, agent)
    assert set(winners) == {"winner"}
    if "loop" in slow:
        rt.replay("r", agent)


def test_an_effect_that_was_cancelled_before_it_was_made_is_not_made_while_a_replay_catches_up(rt):
    paid, fuse = [], Fuse()

    @ow.effect
    async def pay():
        paid.append(1)

    async def winner():
        if fuse.blown:
            await asyncio.to_thread(time.sleep, GRACE / 2)
        await nap(0)

    async def loser():
        if not fuse.blown:
            await asyncio.get_running_loop().create_future()
        await pay()

    @ow.agent
    async def agent():
        other = asyncio.ensure_future(loser())
        await winner()
        other.cancel()
        fuse()

    interrupted(rt, "r", agent)
    patiently(rt, agent)
    assert not paid


async def in_sequence(*work):
    for it in work:
        await it


async def in_a_wait(*work):
    await asyncio.wait(list(map(asyncio.ensure_future, work)), timeout=3600)


async def as_completed(*work):
    for it in asyncio.as_completed(work):
        await it


async def in_a_task_group(*work):
    async with anyio.create_task_group() as group:
        for it in work:
            group.start_soon(in_sequence, it)


async def shielded_and_bounded(*work):
    await asyncio.wait_for(asyncio.shield(asyncio.gather(*work)), 3600)


async def under_a_shared_lock(*work):
    async def locked(it):
        async with SHARED["lock"]:
            await it

    SHARED["lock"] = asyncio.Lock()
    await asyncio.gather(*map(locked, work))


async def through_a_queue(*work):
    results = asyncio.Queue()
    SHARED["task"] = asyncio.ensure_future(in_sequence(*work, results.put(None)))
    await results.get()


JOINS = [in_sequence, asyncio.gather, in_a_wait, as_completed, in_a_task_group, shielded_and_bounded]
JOINS += [under_a_shared_lock, through_a_queue]


@pytest.mark.parametrize("join", JOINS)
def test_a_step_that_the_code_has_dropped_is_skipped_however_the_rest_are_awaited(rt, join):
    dropped = ow.step(name="dropped")(nap.__wrapped__)

    async def old():
        await dropped(0), await nap(0, "a"), await nap(0, "b")
        Fuse()()

    async def new():
        await join(nap(0, "a"), nap(0, "b"))
        return "done"

    interrupted(rt, "r", version(old))
    assert rt.run("r", version(new)) == "done"


def test_a_keep_alive_does_not_make_its_agent_look_slow(rt):
    async def keep_alive():
        while True:
            await asyncio.get_running_loop().create_future()

    def calling(*steps):
        async def agent():
            reader = asyncio.StreamReader()
            SHARED["tasks"] = [asyncio.ensure_future(it) for it in (keep_alive(), reader.read())]
            await asyncio.sleep(0.01)
            await asyncio.gather(*(step(0) for step in steps))
            return fuse() or "done"

        return version(agent)

    fuse, dropped = Fuse(), ow.step(name="dropped")(nap.__wrapped__)
    interrupted(rt, "r", calling(dropped, nap))
    assert rt.run("r", calling(nap)) == "done"


def on_a_thread(work):
    def run(bound):
        with contextlib.suppress(ow.Invalid):
            bound()

    (thread := threading.Thread(target=run, args=[ow.bind(work)])).start()
    thread.join()


def in_a_pool(collect):
    def run(work):
        with futures.ThreadPoolExecutor(2) as pool:
            collect([pool.submit(ow.bind(work))])

    return run


THREADS = {
    "join": on_a_thread,
    "result": in_a_pool(lambda jobs: jobs[0].result()),
    "wait": in_a_pool(futures.wait),
    "as_completed": in_a_pool(lambda jobs: list(futures.as_completed(jobs))),
    "shutdown": in_a_pool(len),
    "to_thread": lambda work: asyncio.run(asyncio.to_thread(work)),
    "an item": lambda work: ow.map(lambda _: on_a_thread(work), [0], name="items"),
}


class TestBlockingAgents:
    pay = staticmethod(ow.effect(name="pay")(lambda cents: cents))

    @pytest.mark.parametrize("is_async", [False, True])
    def test_changed_code_in_the_thread_of_an_item_has_diverged_for_good(self, rt, is_async):
        def paying(cents):
            def item(_):
                return [self.pay(cents), ow.ask("go on")]

            async def agent():
                return await ow.aio.map(item, [0])

            return version(agent if is_async else lambda: ow.map(item, [0]))

        waits_of(rt, "r", paying(5))
        (wait,) = [wait for wait in waits_of(rt, "r", paying(7)) if wait.kind == "diverged"]
        assert not wait.detail.get("deadline")

    def test_changed_code_on_one_thread_has_diverged_for_good(self, rt):
        interrupted(rt, "r", version(lambda: [self.pay(5), Fuse()()]))
        (wait,) = waits_of(rt, "r", version(lambda: self.pay(7)))
        assert (wait.kind, wait.detail.get("deadline")) == ("diverged", None)

    def test_changed_code_on_its_own_event_loop_has_diverged_for_good(self, rt):
        @ow.effect
        async def pay(cents):
            return cents

        interrupted(rt, "r", version(lambda: [asyncio.run(pay(5)), Fuse()()]))
        (wait,) = waits_of(rt, "r", version(lambda: asyncio.run(pay(7))))
        assert (wait.kind, wait.detail.get("deadline")) == ("diverged", None)

    @pytest.mark.parametrize("way", THREADS)
    def test_changed_code_in_a_bound_function_has_diverged_for_good(self, rt, way):
        def paying(cents):
            return version(lambda: THREADS[way](lambda: (self.pay(cents), ow.ask("go on"))))

        waits_of(rt, "r", paying(5))
        (wait,) = [wait for wait in waits_of(rt, "r", paying(7)) if wait.kind == "diverged"]
        assert not wait.detail.get("deadline")

    def test_an_agent_that_waits_for_a_slow_job_beside_a_bound_function_is_given_another_try(self, rt):
        is_replay = False

        @ow.agent
        def agent():
            with futures.ThreadPoolExecutor(1) as pool, futures.ThreadPoolExecutor(1) as other:
                pool.submit(ow.bind(lambda: is_replay and self.pay(7)))
                other.submit(time.sleep, SLOWLY * 3 * is_replay).result()
                self.pay(5), ow.ask("go on")

        waits_of(rt, "r", agent)
        is_replay = True
        (wait,) = [wait for wait in waits_of(rt, "r", agent) if wait.kind == "diverged"]
        assert wait.detail["deadline"]

    def test_a_thread_that_is_slow_between_two_bound_calls_is_given_another_try(self, rt):
        go = threading.Event()

        def pay_twice(pay):
            with contextlib.suppress(BaseException):
                pay(1), go.wait(PATIENCE), pay(2)

        @ow.agent
        def agent():
            (thread := threading.Thread(target=pay_twice, args=[ow.bind(self.pay)])).start()
            if go.is_set():
                thread.join()
                ow.ask("go on")
            self.pay(3)

        go.set()
        waits_of(rt, "r", agent)
        go.clear()
        (wait,) = [wait for wait in waits_of(rt, "r", agent) if wait.kind == "diverged"]
        go.set()
        assert wait.detail["deadline"]

    def test_a_slow_thread_is_given_another_try(self, rt):
        fuse, go = Fuse(), threading.Event()

        @ow.agent
        def agent():
            thread = threading.Thread(target=ow.bind(pay_when_let))
            thread.start()
            if not fuse.blown:
                thread.join()
                go.clear()
                fuse()
            return self.pay(7)

        def pay_when_let():
            with contextlib.suppress(ow.Invalid):
                go.wait(PATIENCE) and self.pay(5)

        go.set()
        interrupted(rt, "r", agent)
        (wait,) = waits_of(rt, "r", agent)
        go.set()
        assert wait.kind == "diverged" and wait.detail["deadline"]
        assert rt.run("r", agent) == 7

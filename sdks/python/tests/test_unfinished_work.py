"""Tasks and threads that an agent, a turn or an item leaves behind, and locks that a parked run leaves held."""

import asyncio
import contextlib
import gc
import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import onceward as ow
from onceward._tasks import ending, idle, locks
from stage import PATIENCE, waits_of

done = []
# An event loop holds its tasks weakly.
tasks = []
handlers = queue.SimpleQueue()


@pytest.fixture(autouse=True)
def nothing_done():
    done.clear()
    tasks.clear()


def leave(work):
    tasks.append(asyncio.ensure_future(work))
    return tasks[-1]


@ow.step
async def look(what):
    await asyncio.sleep(0.02)
    return what


@ow.effect
async def do(what):
    done.append(what)


@ow.effect
def do_blocking(what):
    done.append(what)


@ow.effect(approval=True)
async def refund():
    done.append("refund")


async def after_a_step():
    await do(await look("mail"))


async def after_a_sleep():
    await asyncio.sleep(0.03)
    await do("mail")


async def after_a_durable_sleep():
    await ow.aio.sleep(0.03)
    await do("mail")


async def after_a_thread():
    await asyncio.to_thread(time.sleep, 0.03)
    await do("mail")


async def after_other_tasks():
    await asyncio.gather(asyncio.sleep(0.01), ow.aio.sleep(0.03))
    await do("mail")


class Mailer:
    async def send(self):
        await do("mail")

    async def send_later(self):
        await asyncio.sleep(0.03)
        await self.send()

    async def dispatch(self, name, pause):
        await asyncio.sleep(pause)
        await getattr(self, name)()

    async def beat(self):
        while self:
            await asyncio.sleep(3600)


async def through_a_library(pause, times=1):
    """Nothing in its code leads to the effect, which it is handed later."""
    for _ in range(times):
        await pause()
    await handlers.get()()


def handing_over(work):
    handlers.put(Mailer().send)
    leave(work)


def on_a_thread():
    time.sleep(0.03)
    do_blocking("mail")


MAILINGS = {
    "an effect": lambda: leave(do("mail")),
    "after a step": lambda: leave(after_a_step()),
    "after a sleep": lambda: leave(after_a_sleep()),
    "after a durable sleep": lambda: leave(after_a_durable_sleep()),
    "after a thread": lambda: leave(after_a_thread()),
    "after other tasks": lambda: leave(after_other_tasks()),
    "a method": lambda: leave(Mailer().send_later()),
    "getattr": lambda: leave(Mailer().dispatch("send", 0.03)),
    "a handler after a sleep": lambda: handing_over(through_a_library(lambda: asyncio.sleep(0.03))),
    "a handler after polling": lambda: handing_over(through_a_library(lambda: asyncio.sleep(0.002), 30)),
    "a handler after a thread": lambda: handing_over(through_a_library(lambda: asyncio.to_thread(time.sleep, 0.03))),
    "a callback": lambda: leave(asyncio.sleep(0.03)).add_done_callback(lambda _: leave(do("mail"))),
    "a map": lambda: leave(ow.aio.map(do, ["mail"])),
    "to_thread": lambda: leave(asyncio.to_thread(on_a_thread)),
    "a bound thread": lambda: threading.Thread(target=ow.bind(on_a_thread)).start(),
    "call_later": lambda: asyncio.get_running_loop().call_later(0.03, lambda: leave(do("mail"))),
}


@pytest.mark.parametrize("mailing", MAILINGS)
def test_work_that_nobody_awaited_is_done_before_the_run_completes(rt, mailing, monkeypatch):
    monkeypatch.setattr(ending, "_HEARTBEAT_SECONDS", PATIENCE)

    @ow.agent
    async def agent():
        MAILINGS[mailing]()
        return "sent"

    assert (rt.run("r", agent), done) == ("sent", ["mail"])
    rt.replay("r", agent)


@pytest.mark.parametrize("unit", ["turn", "item", "branch"])
def test_work_that_nobody_awaited_is_done_before_its_unit_ends(rt, unit):
    async def body(_=None):
        leave(after_a_step())
        return ow.Done(None) if unit == "turn" else None

    units = {"turn": lambda: ow.aio.loop(body, 0), "item": lambda: ow.aio.map(body, [0])}

    @ow.agent
    async def agent():
        await units.get(unit, lambda: ow.aio.first(body))()
        await do("next")

    rt.run("r", agent)
    assert done == ["mail", "next"]


def test_work_that_nobody_awaited_is_done_before_a_hand_off(rt):
    @ow.agent
    async def successor():
        await do("next")

    @ow.agent
    async def agent():
        leave(after_a_step())
        await ow.aio.handoff(successor)

    rt.run("r", agent)
    assert done == ["mail", "next"]


def test_a_blocking_agent_waits_for_the_bound_functions_in_its_pool(rt):
    with ThreadPoolExecutor(1) as pool:

        @ow.agent
        def agent():
            for n in range(3):
                pool.submit(ow.bind(lambda n: [time.sleep(0.02), do_blocking(n)]), n)

        rt.run("r", agent)
        assert done == [0, 1, 2]


@pytest.mark.parametrize("is_caught", [True, False])
def test_the_siblings_of_a_failure_in_a_gather_finish_their_transfer(rt, is_caught):
    async def transfer():
        await do("debit")
        await look("rate")
        await do("credit")

    @ow.step
    async def failing():
        raise LookupError

    @ow.agent
    async def agent():
        with contextlib.suppress(LookupError if is_caught else ()):
            await asyncio.gather(transfer(), failing())

    with contextlib.nullcontext() if is_caught else pytest.raises(LookupError):
        rt.run("r", agent)
    assert done == ["debit", "credit"]


def test_work_that_has_made_no_effect_when_a_step_fails_the_run_is_left_to_its_retry(rt):
    outage = [ConnectionError()]

    @ow.step
    async def fetch():
        if outage:
            raise outage.pop()

    async def mail():
        await ow.aio.sleep(0.3)
        await do("mail")

    @ow.agent
    async def agent():
        await asyncio.gather(fetch(), mail())

    with pytest.raises(ConnectionError):
        rt.run("r", agent)
    rt.run("r", agent)
    assert done == ["mail"]


def test_work_that_nobody_awaited_is_done_before_the_agents_own_error_is_recorded(rt):
    @ow.agent
    async def agent():
        leave(after_a_step())
        raise LookupError

    with pytest.raises(LookupError):
        rt.run("r", agent)
    assert done == ["mail"]


@pytest.mark.parametrize("asking", [refund, lambda: ow.aio.ask("ok", answer=bool)], ids=["approval", "question"])
def test_a_run_parks_for_an_approval_or_a_question_that_nobody_awaited(rt, asking):
    @ow.agent
    async def agent():
        leave(asking())
        return "asked"

    (wait,) = waits_of(rt, "r", agent)
    rt.get("r").answer(wait.id, True)
    assert (rt.run("r", agent), done) == ("asked", ["refund"] * (asking is refund))


def test_a_question_that_is_shielded_from_a_timeout_is_still_waited_for(rt):
    async def ask_and_pay():
        await do(await ow.aio.ask("what"))

    @ow.agent
    async def agent():
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(asyncio.shield(leave(ask_and_pay())), 0.01)

    (wait,) = waits_of(rt, "r", agent)
    rt.get("r").answer(wait.id, "pay")
    rt.run("r", agent)
    assert done == ["pay"]


def test_what_the_agent_has_cancelled_is_not_waited_for_but_its_cleanup_is(rt):
    async def work():
        try:
            await refund()
        finally:
            await do(await look("cleanup"))

    @ow.agent
    async def agent():
        task = leave(work())
        await look("other")
        task.cancel()

    rt.run("r", agent)
    assert done == ["cleanup"]


def test_a_thread_that_the_agent_has_timed_out_is_not_waited_for(rt):
    over = threading.Event()
    hung = ow.step(name="hung")(lambda: over.wait(PATIENCE))

    @ow.agent
    async def agent():
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(asyncio.to_thread(hung), 0.05)

    async def main():
        try:
            await asyncio.wait_for(rt.aio.run("r", agent), PATIENCE / 6)
        finally:
            over.set()

    asyncio.run(main())


async def deadline():
    await ow.aio.sleep(3600)
    return "late"


LOSERS = {
    "ask": lambda: ow.aio.ask("ok"),
    "ask with a timeout": lambda: asyncio.wait_for(ow.aio.ask("ok"), 3600),
    "receive": lambda: ow.aio.receive("stop"),
    "sleep": lambda: ow.aio.sleep(3600),
    "plain sleep": lambda: asyncio.sleep(3600),
    "a function that only waits": deadline,
    "a race of waits": lambda: ow.aio.first(ow.aio.ask("ok"), deadline()),
}


@pytest.mark.parametrize("loser", LOSERS)
def test_a_wait_that_lost_a_race_and_leads_to_nothing_does_not_keep_the_run(rt, loser):
    @ow.agent
    async def agent():
        first, _ = await asyncio.wait([leave(look("won")), leave(LOSERS[loser]())], return_when="FIRST_COMPLETED")
        return first.pop().result()

    assert rt.run("r", agent) == "won"
    assert not rt.get("r").waits
    rt.replay("r", agent)


def test_tasks_that_make_no_calls_neither_keep_the_run_nor_are_cancelled(rt):
    async def consume(jobs):
        while True:
            await do(await jobs.get())

    @ow.agent
    async def agent():
        jobs = asyncio.Queue()
        leave(Mailer().beat()), leave(consume(jobs)), leave(asyncio.Event().wait())
        for job in "ab":
            jobs.put_nowait(job)

    async def main():
        await rt.aio.run("r", agent)
        assert not any(task.done() for task in tasks)

    asyncio.run(main())
    assert done == ["a", "b"]


def test_a_heartbeat_that_could_end_is_left_once_it_has_gone_round_without_a_call(rt, monkeypatch):
    monkeypatch.setattr(ending, "_HEARTBEAT_SECONDS", 0.05)

    async def beat(pause):
        while tasks:
            await pause()

    @ow.agent
    async def agent():
        leave(beat(lambda: asyncio.sleep(0.01))), leave(beat(lambda: asyncio.to_thread(time.sleep, 0.01)))
        return "over"

    assert rt.run("r", agent) == "over"


async def poll():
    while True:
        await look("news")
        await asyncio.sleep(0.01)


async def poll_while_wanted():
    while tasks:
        await ow.aio.now()
        await asyncio.sleep(0.001)


async def spin():
    while tasks:
        await ow.aio.uuid()


async def escalate():
    await ow.aio.sleep(3600)
    await do("escalate")


async def pay_if_both_agree():
    await asyncio.gather(ow.aio.ask("one"), ow.aio.ask("other"))
    await do("pay")


async def remind():
    await asyncio.sleep(3600)
    await do("remind")


async def listen():
    await do(await asyncio.get_running_loop().create_future())


async def dispatch():
    await asyncio.sleep(3600)
    await getattr(Mailer(), "SEND".lower())()


ENDLESS = [poll, poll_while_wanted, spin, escalate, pay_if_both_agree, remind, listen, dispatch]


@pytest.mark.parametrize("work", ENDLESS)
def test_work_with_no_end_in_sight_stops_the_run_by_name_until_the_code_cancels_it(rt, work, monkeypatch):
    monkeypatch.setattr(ending, "_PATIENCE_SECONDS", 0.2)
    monkeypatch.setattr(ending, "_MOST_CALLS", 60)

    @ow.agent(ignore="cancels")
    async def agent(cancels):
        await asyncio.wait([leave(look("won")), task := leave(work())], return_when="FIRST_COMPLETED")
        if cancels:
            task.cancel()
        return "over"

    for _ in range(2):
        with pytest.raises(ow.Invalid, match=rf"the agent ended, and left behind a task in {work.__name__} \(.*cancel"):
            rt.run("r", agent, False)
    assert (rt.run("r", agent, True), done) == ("over", [])


def test_a_listener_or_a_relay_that_names_no_call_is_left_after_a_while(rt, monkeypatch):
    monkeypatch.setattr(ending, "_PATIENCE_SECONDS", 0.1)

    async def listen_to_a_socket():
        await asyncio.get_running_loop().create_future()

    async def relay():
        await asyncio.sleep(0.01)
        leave(relay())

    @ow.agent
    async def agent():
        leave(listen_to_a_socket()), leave(relay())
        return "over"

    assert rt.run("r", agent) == "over"


def test_neither_a_consumer_nor_a_heartbeat_that_uses_getattr_keeps_the_run(rt, monkeypatch):
    monkeypatch.setattr(ending, "_PATIENCE_SECONDS", 3600)
    lines = asyncio.Queue()

    async def consume():
        while line := await lines.get():
            print(line)

    async def beat(mailer):
        while True:
            print(getattr(mailer, "state", None), vars(mailer))
            await asyncio.sleep(5)

    @ow.agent
    async def agent():
        leave(consume()), leave(beat(Mailer()))
        return "over"

    assert asyncio.run(asyncio.wait_for(rt.aio.run("r", agent), PATIENCE)) == "over"


def test_an_endless_task_does_not_hide_the_error_of_its_agent(rt):
    @ow.agent
    async def agent():
        leave(poll()), leave(ow.aio.ask("ok"))
        raise LookupError(await look("missing"))

    with pytest.raises(LookupError):
        rt.run("r", agent)
    assert rt.get("r").status == "failed"


def test_a_call_after_its_turn_has_ended_stops_the_run_though_nobody_awaits_it(rt):
    @ow.agent
    async def agent():
        go = asyncio.Event()

        async def straggler():
            await go.wait()
            await do("mail")

        async def turn(_):
            leave(straggler())
            return ow.Done(None)

        await ow.aio.loop(turn, 0)
        go.set()

    with pytest.raises(ow.Invalid, match="do outlived the turn"):
        rt.run("r", agent)


async def decline():
    await look("card")
    raise LookupError("declined")


class TestErrorsThatNothingAwaits:
    @pytest.mark.parametrize("start", [leave, lambda it: tasks.append(asyncio.gather(it))], ids=["task", "gather"])
    @pytest.mark.parametrize("ending", ["return", "turn", "hand-off"])
    def test_they_fail_the_run(self, rt, start, ending):
        @ow.agent
        async def successor():
            await do("next")

        async def turn(_):
            start(decline())
            return ow.Done(None)

        @ow.agent
        async def agent():
            await (ow.aio.loop(turn, 0) if ending == "turn" else turn(0))
            if ending != "return":
                await ow.aio.handoff(successor)

        with pytest.raises(ow.Invalid, match="raised LookupError while nothing awaited it") as raised:
            rt.run("r", agent)
        assert (rt.get("r").status, done, str(raised.value.__cause__)) == ("failed", [], "declined")

    def test_no_call_begins_once_nothing_can_await_the_task(self, rt):
        @ow.agent
        async def agent():
            leave(decline()).add_done_callback(tasks.remove)
            while tasks:
                await look("pack")
            await do("ship")

        with pytest.raises(ow.Invalid, match="nothing awaited it"):
            rt.run("r", agent)
        assert done == []

    @pytest.mark.parametrize("how", ["later", "wait", "as_completed", "gather"])
    def test_those_of_a_task_that_is_awaited_in_any_way_do_not(self, rt, how):
        @ow.agent
        async def agent():
            both = [leave(ow.aio.uuid()), leave(decline())]
            with contextlib.suppress(LookupError):
                if how == "later":
                    while not both[1].done():
                        await look("other")
                    await both[1]
                elif how == "wait":
                    await asyncio.wait(both, return_when="FIRST_COMPLETED")
                else:
                    await (asyncio.gather(decline(), *both) if how == "gather" else next(asyncio.as_completed(both)))
            return "fine"

        assert rt.run("r", agent) == "fine"

    def test_a_run_that_parks_beside_a_gather_logs_none(self, rt, caplog):
        @ow.agent
        async def agent():
            both = asyncio.gather(ow.aio.ask("one"), ow.aio.ask("other"))
            await ow.aio.ask("first")
            await both

        gc.collect()
        caplog.clear()
        waits_of(rt, "r", agent)
        gc.collect()
        assert caplog.text == ""

    def test_one_in_a_task_that_outlives_its_parked_run_is_still_logged(self, rt, caplog):
        closing = asyncio.Event()

        async def serve():
            await closing.wait()
            raise LookupError("connection lost")

        @ow.agent
        async def agent():
            leave(serve())
            await ow.aio.ask("go on")

        async def main():
            with pytest.raises(ow.Waiting):
                await rt.aio.run("r", agent)
            closing.set()
            await asyncio.wait([tasks.pop()])

        asyncio.run(main())
        gc.collect()
        assert "connection lost" in caplog.text


class TestWhatRunsShare:
    def park_and_run_another(self, rt, agent):
        async def main():
            with pytest.raises(ow.Waiting):
                await rt.aio.run("parked", agent, True)
            return await asyncio.wait_for(rt.aio.run("next", agent, False), PATIENCE / 6)

        return asyncio.run(main())

    def test_a_parked_run_gives_back_the_locks_of_all_its_tasks(self, rt):
        limit = asyncio.Semaphore(1)

        async def hold(answered):
            async with limit:
                await answered.wait()
                await do("mail")

        @ow.agent
        async def agent(asks):
            task = leave(hold(answered := asyncio.Event()))
            if asks:
                await ow.aio.ask("ok")
            answered.set()
            await task

        self.park_and_run_another(rt, agent)
        assert done == ["mail"]

    @pytest.mark.parametrize("kind", [asyncio.Lock, asyncio.Semaphore])
    def test_a_run_that_waits_for_a_lock_which_a_parked_run_kept_says_so(self, rt, kind, monkeypatch):
        monkeypatch.setattr(locks, "_LOOK_SECONDS", 0.01)
        limit = kind()

        @ow.agent
        async def agent(asks):
            await limit.acquire()
            await (refund() if asks else do("mail"))
            limit.release()

        with pytest.raises(ow.Invalid, match=rf"run next waits for a {kind.__name__} that run parked .*async with"):
            self.park_and_run_another(rt, agent)

    def test_a_run_waits_for_a_lock_that_a_live_run_holds(self, rt, monkeypatch):
        monkeypatch.setattr(locks, "_LOOK_SECONDS", 0.001)
        limit = asyncio.Lock()

        @ow.agent
        async def agent():
            await limit.acquire()
            await after_a_step()
            limit.release()

        async def main():
            await asyncio.gather(*(rt.aio.run(id, agent) for id in "abc"))

        asyncio.run(main())
        assert done == ["mail"] * 3

    def test_the_task_of_a_queue_survives_a_run_that_parks_in_it(self, rt):
        jobs = asyncio.Queue()

        async def serve():
            while True:
                job, reply = await jobs.get()
                with contextlib.suppress(Exception):
                    reply.set_result(await job())
                await asyncio.sleep(0.01)

        @ow.agent
        async def agent(asks):
            tasks or leave(serve())
            reply = asyncio.get_running_loop().create_future()
            jobs.put_nowait((ow.bind(refund if asks else after_a_step), reply))
            await reply

        self.park_and_run_another(rt, agent)
        assert done == ["mail"]

    def test_the_thread_of_a_queue_survives_a_run_that_parks_in_it(self, rt):
        jobs, replies = queue.Queue(), queue.Queue()

        def serve():
            for job in iter(jobs.get, None):
                try:
                    replies.put(job())
                except Exception as error:
                    replies.put(error)

        @ow.agent
        def agent():
            jobs.put(ow.bind(lambda: ow.ask("ok")))
            return replies.get(timeout=PATIENCE / 6)

        threading.Thread(target=serve, daemon=True).start()
        (wait,) = waits_of(rt, "r", agent)
        rt.get("r").answer(wait.id, "yes")
        assert rt.run("r", agent) == "yes"
        jobs.put(None)

    def test_a_run_that_makes_no_call_for_long_logs_where_it_is(self, rt, monkeypatch, caplog):
        monkeypatch.setattr(idle, "_SILENCE_SECONDS", 0.01)

        @ow.agent
        async def stuck():
            await asyncio.get_running_loop().create_future()

        async def main():
            running = leave(rt.aio.run("r", stuck))
            while not caplog.records:
                assert not running.done()
                await asyncio.sleep(0.005)

        asyncio.run(asyncio.wait_for(main(), PATIENCE / 6))
        assert "run r has made no call" in caplog.text and "stuck (" in caplog.text

"""Processes that are not plain: forks, event loops that get blocked, gevent, and tasks that runs share."""

import asyncio
import contextlib
import contextvars
import signal
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor

import gevent
import pytest

import onceward as ow
from stage import PATIENCE, eventually, kinds, waits_of


def test_a_forked_child_of_a_worker_ends_by_a_signal_and_the_worker_goes_on(stage):
    program = """
        import os, signal, time, warnings
        warnings.simplefilter("ignore")  # Python warns about any fork of a process with threads.

        @ow.step
        def fork_and_end(number):
            if (child := os.fork()) == 0:
                time.sleep(20)
                os._exit(0)
            os.kill(child, signal.SIGTERM)
            return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

        @ow.agent
        def job():
            endings = {fork_and_end(number) for number in range(5)}
            ow.step(world.note)("ended", list(endings))

        rt = ow.Runtime()
        rt.start("r", job)
        world.tell(rt.work, job)
    """
    worker = stage.start(program)
    assert eventually(lambda: stage.notes("ended") or worker.poll() is not None) == [[-signal.SIGTERM]]
    assert worker.poll() is None
    worker.terminate()
    assert stage.finish(worker) == {"result": None}


BLOCKERS = {
    "question": lambda: ow.ask("go on"),
    "approval": ow.effect(name="pay", approval=True)(lambda: None),
    "map": lambda: ow.map(lambda _: ow.sleep(3600), [1], name="nap"),
}


def test_a_blocking_wait_that_would_hang_an_event_loop_holds_its_run_and_spares_the_others(stage):
    async def stuck(blocker):
        reading = asyncio.Event()

        @ow.step
        async def read():
            reading.set()
            await asyncio.Event().wait()

        @ow.agent
        async def mixed():
            task = asyncio.ensure_future(read())
            await reading.wait()
            try:
                BLOCKERS[blocker]()
            finally:
                task.cancel()

        other = ow.agent(name="other")(lambda: "done")
        with ow.Runtime(stage.folder / f"{blocker}.db") as rt:
            async with rt.aio.worker(mixed, other):
                run = await rt.aio.start("r", mixed)
                while not (held := [wait for wait in await run.waits() if wait.kind == "held"]):
                    await asyncio.sleep(0.01)
                return "onceward.aio" in held[0].detail["reason"], await (await rt.aio.start("next", other)).result()

    with ThreadPoolExecutor() as threads:
        endings = threads.map(lambda blocker: asyncio.run(stuck(blocker)), BLOCKERS, timeout=PATIENCE)
        assert list(endings) == [(True, "done")] * len(BLOCKERS)


def test_a_blocking_call_that_lets_go_of_the_event_loop_still_works(rt):
    @ow.agent
    async def agent():
        return [ow.step(name="double")(lambda it: it * 2)(2), ow.ask("go on")]

    (question,) = waits_of(rt, "r", agent)
    rt.get("r").answer(question.id, "yes")
    assert rt.run("r", agent) == [4, "yes"]


def test_to_block_on_a_run_is_refused_where_a_worker_has_the_event_loop(rt):
    agent = ow.agent(name="a")(lambda: "done")

    async def main():
        assert rt.run("before", agent) == "done"
        async with rt.aio.worker(agent):
            run = rt.start("r", agent)
            for blocks in (run.result, run.stream, rt.events, lambda: rt.run("r", agent)):
                with pytest.raises(ow.Invalid, match=r"would block an event loop.*rt\.aio"):
                    blocks()
            assert await asyncio.to_thread(run.result) == run.result() == "done"
        assert rt.run("after", agent) == "done"

    asyncio.run(main())


def test_runs_take_turns_under_gevent(stage):
    program = """
        from gevent import monkey
        monkey.patch_all()
        import asyncio, json, os, signal, threading, time
        import gevent, onceward as ow

        meeting = threading.Barrier(2)

        @ow.step
        def meet(number):
            meeting.wait()
            time.sleep(0.01)
            return asyncio.run(asyncio.sleep(0.01, number))

        @ow.agent
        def child(number):
            return number

        @ow.agent
        def family(number):
            return ow.spawn(child, meet(number)).result()

        @ow.agent
        def job():
            return ow.map(meet, [1, 2]), ow.first(lambda: ow.receive("never"), lambda: ow.sleep(0.01)).position

        rt = ow.Runtime()
        direct = [gevent.spawn(rt.run, f"direct-{number}", family, number) for number in (1, 2)]
        results = [it.get() for it in direct]

        def watch():
            results.append(rt.start("r", job).result())
            os.kill(os.getpid(), signal.SIGTERM)

        gevent.spawn(watch)
        rt.work(job)
        print(json.dumps(results))
    """
    assert stage.finish(stage.spawn(sys.executable, "-c", textwrap.dedent(program))) == [1, 2, [[1, 2], 1]]


async def cancel_inside():
    (inner := asyncio.ensure_future(asyncio.sleep(5))).cancel()
    await inner


def time_out():
    raise gevent.Timeout


@pytest.mark.parametrize("trouble", [cancel_inside, lambda: asyncio.run(cancel_inside()), time_out])
def test_a_librarys_stray_interruption_is_a_failed_attempt(rt, trouble):
    def agent_with(declare):
        call = declare(trouble)

        async def awaited():
            await call()

        return ow.agent(name="a")(awaited if trouble is cancel_inside else lambda: call())

    with pytest.raises(RuntimeError, match="though nothing had interrupted it"):
        rt.run("r", agent_with(ow.step(name="read", retries=1, backoff=0)))
    assert rt.get("r").status == "failed" and "step.retrying" in kinds(rt)
    assert [wait.kind for wait in waits_of(rt, "effect", agent_with(ow.effect(name="pay")))] == ["doubt"]


def test_a_step_that_the_agent_cancels_has_not_failed(rt):
    @ow.agent
    async def agent():
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(ow.step(name="slow")(asyncio.sleep)(3600), 0.2)

    rt.run("r", agent)
    assert "step.failed" not in kinds(rt)


class SharedQueue:
    """Starts its one task at its first use, so that the task has the context of whoever came first."""

    def __init__(self):
        self.jobs, self.task = asyncio.Queue(), None

    async def submit(self, function):
        self.task = self.task or asyncio.ensure_future(self.serve())
        await self.jobs.put((function, reply := asyncio.get_running_loop().create_future()))
        return await reply

    async def serve(self):
        while True:
            function, reply = await self.jobs.get()
            try:
                reply.set_result(await function())
            except Exception as error:
                reply.set_exception(error)


def test_a_call_through_a_task_that_an_ended_run_started_raises_and_a_bound_one_works(rt):
    paid = []

    @ow.effect
    async def pay():
        paid.append(1)

    async def main():
        queue = SharedQueue()

        @ow.agent
        async def agent(is_bound):
            await queue.submit(ow.bind(pay) if is_bound else pay)

        await rt.aio.run("first", agent, False)
        with pytest.raises(ow.Invalid, match=r"started in run first, which has since ended.*onceward\.bind"):
            await asyncio.wait_for(rt.aio.run("second", agent, False), PATIENCE)
        await rt.aio.run("third", agent, True)

    asyncio.run(main())
    assert paid == [1, 1] and "effect.completed" in kinds(rt, "third")


@pytest.mark.parametrize("late", [ow.effect_key, ow.step(name="read")(lambda: "unrecorded")])
def test_a_thread_that_outlives_its_effect_gets_neither_its_key_nor_unrecorded_steps(rt, late):
    contexts = []
    pay = ow.effect(name="pay")(lambda: contexts.append(contextvars.copy_context()))

    @ow.agent
    def agent():
        pay()
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(contexts[0].run, late).result()

    with pytest.raises(ow.Invalid, match="started inside pay, in run r, and that call has ended"):
        rt.run("r", agent)


def test_a_retry_loop_cannot_repeat_an_effect_whose_result_cannot_be_recorded(rt):
    posted = []

    @ow.effect
    def post():
        posted.append(1)
        return threading.Lock()

    @ow.agent
    def agent():
        for _ in range(3):
            try:
                return post()
            except Exception:
                continue

    (wait,) = waits_of(rt, "r", agent)
    assert waits_of(rt, "r", agent) == [wait]
    rt.get("r").settle(wait.id, ow.Happened("posted"))
    assert (rt.run("r", agent), posted) == ("posted", [1])


def test_an_agent_cannot_steer_a_run_in_a_way_that_each_replay_would_repeat(rt):
    other = rt.start("other", ow.agent(name="listener")(lambda: ow.receive("news")))
    for number, steer in enumerate(
        [lambda: other.signal("news"), lambda: other.top_up(calls=1), lambda: other.fork("f"), other.pause]
    ):
        with pytest.raises(ow.Invalid, match="each replay would repeat it"):
            rt.run(f"r{number}", ow.agent(name="a")(steer))

    @ow.agent
    def forgiving():
        with contextlib.suppress(Exception):
            other.signal("news")

    with pytest.raises(ow.Invalid, match="each replay would repeat it"):
        rt.run("caught", forgiving)
    rt.run("keyed", ow.agent(name="a")(lambda: other.signal("news", key="once")))
    rt.run("effect", ow.agent(name="a")(lambda: ow.effect(name="tell")(lambda: other.signal("news"))()))
    assert len(other.snapshot().unread_signals) == 2

"""Workers, on each kind of store."""

import asyncio
import itertools
import json
import os
import signal
import subprocess
import sys

import pytest

import onceward as ow
from stage import PATIENCE, beside_a_worker, eventually, kinds, only_wait, result, waits_of

patient = ow.agent(name="patient")(lambda topic: None)
payer = ow.agent(name="payer")(lambda: None)
poison = ow.agent(name="poison")(lambda: None)


def hire(stage, lease=30, **options):
    return stage.start("team.py", lease, json.dumps(options))


def note(stage, topic):
    (stage.folder / f"{topic}.jsonl").write_text("true\n")


def test_a_worker_takes_a_run_on_after_each_kind_of_wait(anywhere):
    @ow.effect
    def flaky():
        raise TimeoutError

    @ow.agent
    def errand(name):
        found = [name, ow.ask("how many", answer=int), ow.receive("news"), flaky()]
        ow.sleep(2.2)
        return found

    def test():
        run = anywhere.start("r", errand, "shop")
        run.answer(only_wait(run, "question").id, 3)
        only_wait(run, "signal")
        eventually(lambda: kinds(anywhere)[-1] == "run.parked")
        run.pause()
        run.signal("news", "good")
        run.resume()
        run.settle(only_wait(run, "doubt").id, ow.Happened("sent"))
        return result(run)

    assert beside_a_worker(anywhere, test, errand) == ["shop", 3, "good", "sent"]
    assert kinds(anywhere).count("run.leased") <= 5, "a run that waits is left alone"


def test_a_worker_takes_only_its_agents_and_queues_and_the_other_runs_say_so(anywhere, stage):
    known, unknown = (ow.agent(name=name)(lambda: "done") for name in ("known", "unknown"))
    anywhere.start("other agent", unknown)
    anywhere.start("other queue", known.options(queue="gpu"))
    mine = anywhere.start("mine", known)
    assert mine.snapshot().unattended

    def test():
        assert result(mine) == "done"
        (worker,) = json.loads(stage.cli("workers", "--json"))["workers"]
        assert (worker["name"], worker["takes"]) == ("ada", [{"agent": "known", "queue": "default"}])
        assert [run.id for run in anywhere.list() if run.unattended] == ["other queue", "other agent"]
        assert "No worker takes known from the queue gpu" in stage.cli("show", "other queue")
        assert stage.cli("ls").count("no worker") == 2

    beside_a_worker(anywhere, test, known, name="ada")
    assert stage.cli("workers") == "There are no workers.\n"
    assert beside_a_worker(anywhere, lambda: result(anywhere.get("other queue")), known, queues=["gpu"]) == "done"


def test_no_more_runs_are_driven_at_once_than_the_limit(anywhere):
    inside, most, full = set(), [], asyncio.Event()

    @ow.agent
    async def crowd(n):
        inside.add(n)
        most.append(len(inside))
        if len(inside) == 3:
            full.set()
        await full.wait()
        inside.remove(n)

    runs = [anywhere.start(f"r{n}", crowd, n) for n in range(12)]

    def test():
        assert not any(run.unattended for run in anywhere.list())
        return [result(run) for run in runs]

    beside_a_worker(anywhere, test, crowd, concurrency=3)
    assert (max(most), len(most)) == (3, 12)


def test_another_worker_takes_over_from_one_that_is_killed_or_frozen(anywhere, stage):
    run = anywhere.start("r", patient, "go")
    for count, trouble in enumerate([signal.SIGKILL, signal.SIGSTOP], 1):
        worker = hire(stage, lease=1)
        eventually(lambda count=count: len(stage.notes("standing by")) == count)
        worker.send_signal(trouble)
    last = hire(stage)
    eventually(lambda: len(stage.notes("standing by")) == 3)
    note(stage, "go")
    assert result(run) == last.pid


def test_sigterm_lets_the_effect_in_flight_finish_and_hands_the_run_on(anywhere, stage):
    run, first = anywhere.start("r", payer), hire(stage, drain=0)
    eventually(lambda: stage.notes("paying"))
    first.terminate()
    untaken = anywhere.start("later", patient, "go")
    stage.cli("workers")
    note(stage, "may pay")
    assert stage.finish(first) == "drained"
    assert (stage.notes("paid"), run.status, untaken.status) == (["first"], "queued", "queued")
    hire(stage)
    assert result(run) == [None, None] and stage.notes("paid") == ["first", "second"]


@pytest.mark.parametrize(("drain", "finishes"), [(PATIENCE, True), (0.1, False)])
def test_a_step_gets_as_long_as_the_drain_to_finish(rt, stage, drain, finishes):
    rt.start("r", patient, "go")
    worker = hire(stage, drain=drain)
    eventually(lambda: stage.notes("standing by"))
    worker.terminate()
    if finishes:
        stage.cli("workers")
        note(stage, "go")
    assert stage.finish(worker) == "drained"
    assert ("step.completed" in kinds(rt), rt.get("r").status) == (finishes, "completed" if finishes else "queued")
    signed = stage.sql(
        "SELECT envelope FROM entries JOIN journals j ON j.id = journal WHERE name = 'system' ORDER BY seq"
    )
    assert [b"worker.started".hex() in signed[0][0], b"worker.stopped".hex() in signed[1][0]] == [True, True]


def test_a_second_signal_ends_a_worker_whose_effect_hangs(rt, stage):
    rt.start("r", payer)
    worker = hire(stage)
    eventually(lambda: stage.notes("paying"))
    eventually(lambda: worker.terminate() or worker.poll() is not None)
    assert worker.returncode == -signal.SIGTERM


def test_a_run_that_keeps_killing_its_workers_is_held_and_those_beside_it_are_not(rt, stage):
    killer, bystander = rt.start("killer", poison), rt.start("bystander", patient, "go")
    while "held" not in [wait.kind for wait in killer.waits]:
        worker = hire(stage)
        eventually(
            lambda worker=worker: (
                worker.poll()
                or "held" in [it.kind for it in killer.waits]
                or (
                    stage.notes("standing by").count(worker.pid)
                    and len(stage.notes("exploded")) > 1
                    and note(stage, "go")
                )
            )
        )
    assert len(stage.notes("exploded")) == 5
    assert "the last 5 processes that drove it died" in stage.cli("show", "killer")
    note(stage, "go")
    result(bystander)
    note(stage, "defused")
    stage.cli("resume", "killer")
    assert result(killer) is None


@pytest.mark.parametrize("is_async", [False, True])
def test_an_agent_that_exits_is_held_and_one_that_fails_is_left_until_it_is_resumed(rt, is_async, caplog):
    troubles = {"exit": [SystemExit(3)], "fail": [ValueError("no")]}

    def plain(id):
        if troubles[id]:
            raise troubles[id].pop()

    async def awaited(id):
        plain(id)

    agent = ow.agent(name="a")(awaited if is_async else plain)

    def test():
        exiting, failing = (rt.start(id, agent, id) for id in troubles)
        assert "sys.exit(3)" in only_wait(exiting, "held").detail["reason"]
        eventually(lambda: failing.status == "failed" and "run fail has failed" in caplog.text)
        for run in (exiting, failing):
            run.resume()
            assert result(run) is None

    beside_a_worker(rt, test, agent)


def test_an_exit_in_another_task_holds_its_run_and_the_worker_goes_on(rt, stage):
    run, worker = rt.start("r", ow.agent(name="quitter")(lambda: None)), hire(stage)
    assert "sys.exit" in only_wait(run, "held").detail["reason"]
    note(stage, "go")
    assert result(rt.start("next", patient, "go")) == worker.pid


def test_a_run_whose_event_loop_keeps_ending_under_it_is_handed_on_at_once_and_then_held(rt):
    async def main():
        begun = asyncio.Event()

        @ow.agent(name="a")
        async def endless():
            begun.set()
            await asyncio.Event().wait()

        async def work():
            async with rt.aio.worker(endless) as worker:
                await worker.wait()

        run = await rt.aio.start("r", endless)
        background = asyncio.create_task(work())
        while not (begun.is_set() or background.done() or rt.get(run.id).waits):
            await asyncio.sleep(0.01)

    for _ in range(6):
        asyncio.run(main())
    assert "the last 5 processes" in rt.get("r").waits[0].detail["reason"]


def test_a_run_that_the_store_has_no_room_for_is_not_tried_again_at_once(postgres, caplog):
    calls = []
    large = ow.step(name="large")(lambda: calls.append(1) or os.urandom(9999))
    agent = ow.agent(name="a")(lambda big: big and len(large()))
    with ow.Runtime(postgres.store(schema="cramped")) as rt:
        postgres.sql(
            """CREATE FUNCTION cramped.full() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE disk_full; END';
            CREATE TRIGGER "full" BEFORE INSERT ON cramped.entries FOR EACH ROW WHEN (length(NEW.payload) > 9000)
            EXECUTE FUNCTION cramped.full()"""
        )

        def test():
            rt.start("big", agent, True)
            eventually(lambda: "cannot grow" in caplog.text)
            result(rt.start("small", agent, False))

        beside_a_worker(rt, test, agent, concurrency=1)
    assert calls == [1]


def test_a_drain_waits_for_the_database_to_take_an_effects_outcome(own_postgres, stage):
    stage.store = own_postgres.store()
    with ow.Runtime(stage.store) as rt:
        run, worker = rt.start("r", payer), hire(stage, drain=0)
        eventually(lambda: stage.notes("paying"))
        own_postgres.crash()
        worker.terminate()
        note(stage, "may pay")
        with pytest.raises(subprocess.TimeoutExpired):
            worker.wait(7)
        own_postgres.start()
        assert (stage.finish(worker), run.status, run.waits) == ("drained", "queued", [])


def test_a_server_that_has_just_started_lets_a_holder_renew_its_lapsed_lease(server):
    def send(operation, **body):
        return server.operator.post(f"/v1/operations/{operation}", {"run": "r", "ttl": 10} | body)

    epoch = send("acquire", agent="a", input=None, retry=False)["lease"]["epoch"]
    server.kill()
    server.start()
    assert send("pick_up", suspects=False) == "nothing"
    send("renew", epoch=epoch)
    eventually(lambda: send("pick_up", suspects=False) != "nothing")


def test_a_resumed_run_retries_its_failed_step_and_passes_a_replay_check(rt):
    divisors = itertools.count()
    divide = ow.step(name="divide")(lambda: 1 / next(divisors))
    agent = ow.agent(name="a")(lambda: divide())
    with pytest.raises(ZeroDivisionError):
        rt.run("r", agent)
    rt.get("r").resume()
    assert beside_a_worker(rt, lambda: result(rt.get("r")), agent) == 1
    rt.replay("r", agent)


def test_a_run_that_waits_for_a_business_key_goes_on_once_its_holder_is_settled(anywhere):
    @ow.effect(once=lambda: "invoice")
    def pay():
        raise TimeoutError

    agent = ow.agent(name="a")(lambda: pay())
    (doubt,) = waits_of(anywhere, "holder", agent)

    def test():
        run = anywhere.start("r", agent)
        only_wait(run, "held")
        anywhere.get("holder").settle(doubt.id, ow.Happened("paid"))
        return result(run)

    assert beside_a_worker(anywhere, test, agent) == "paid"
    assert kinds(anywhere).count("run.leased") == 2


def test_a_worker_in_a_server_leaves_signals_alone_and_records_no_dependency(rt, stage):
    pool, handlers = ["s3cret"], signal.getsignal(signal.SIGTERM)

    @ow.agent(ignore="pool")
    async def query(table, pool):
        return [table, id(pool), signal.getsignal(signal.SIGTERM) == handlers]

    found = beside_a_worker(rt, lambda: result(rt.start("r", query, "orders")), query, dependencies={"pool": pool})
    assert found == ["orders", id(pool), True] and not stage.on_disk("s3cret")


def test_an_agents_key_takes_only_its_own_runs_and_a_revoked_key_stops_its_worker(server):
    agent = ow.agent(name="a")(lambda: "done")

    async def main():
        async with mine.aio.worker(agent) as worker:
            await asyncio.to_thread(result, mine.start("mine", agent))
            assert theirs.get("theirs").snapshot().unattended
            server.stage.cli("keys", "revoke", "bo")
            await worker.wait()

    with server.caller("bo").runtime() as mine, server.caller("ada").runtime() as theirs:
        theirs.start("theirs", agent)
        with pytest.raises(ow.Forbidden, match="revoked"):
            asyncio.run(main())


def test_a_mistake_in_setting_a_worker_up_is_named(rt):
    needy = ow.agent(name="needy", ignore="pool")(lambda pool: None)
    for agents, options, why in [
        ([], {}, "from 1 to 1000 agents"),
        ([sys.exit], {}, "decorate its function"),
        ([payer, ow.agent(name="payer")(lambda: 1)], {}, "two agents are called payer"),
        ([needy], {}, "needy needs pool"),
        ([patient], {"dependencies": {"topic": 1}}, "no agent has the dependency topic"),
        ([payer], {"concurrency": 0}, "concurrency must be from 1"),
        ([payer], {"queues": "a b"}, "/queue is invalid"),
    ]:
        with pytest.raises(ow.Invalid, match=why):
            rt.work(*agents, **options)

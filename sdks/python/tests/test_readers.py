"""Those who wait for streams, events and results cost the store nothing while there is no news, and miss none."""

import asyncio
import contextlib
import resource
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import onceward as ow
from postgres import Bouncer
from serving import Server
from sse import subscribed
from stage import PATIENCE, eventually, waits_of


@ow.agent
def greeter():
    ow.emit("hello")
    return "done"


@ow.agent
def asker():
    return ow.ask("go", answer=bool)


@ow.agent
def parent():
    return ow.spawn(asker).result()


@pytest.fixture
def threads():
    pool = ThreadPoolExecutor(4)
    yield pool
    pool.shutdown(wait=False)


@pytest.fixture
def many_files():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(limits[0], 4_096), limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def transactions_so_far(postgres):
    """A session reports its count late, unless it ends. So this ends them, which the readers must outlive too."""
    others = "FROM pg_stat_activity WHERE backend_type = 'client backend' AND pid <> pg_backend_pid()"
    ended = postgres.sql(f"SELECT string_agg(pid::text, ',') FILTER (WHERE pg_terminate_backend(pid)) {others}")
    eventually(lambda: postgres.sql(f"SELECT count(*) {others} AND pid IN ({ended or 0})") == "0")
    return int(postgres.sql("SELECT sum(xact_commit + xact_rollback) FROM pg_stat_database"))


def values(chunks):
    return [chunk.value for chunk in chunks]


def test_a_thousand_idle_readers_make_under_fifty_transactions_a_second(stage, own_postgres, many_files, monkeypatch):
    stage.store = own_postgres.store()
    server, ids = Server(stage), [f"r{n}" for n in range(50)]
    caller = server.caller("app")
    # So that each of the SDK's readers asks again every second.
    monkeypatch.setenv("ONCEWARD_PATIENCE_SECONDS", "1")

    async def read(run):
        return [chunk.value async for chunk in run.stream()]

    async def main(rt, feeds):
        runs = [await rt.aio.start(id, greeter) for id in ids]
        results = asyncio.gather(*(run.result() for run in runs))
        streams = asyncio.gather(*map(read, runs))
        browsers = [feeds.enter_context(subscribed(caller, f"/v1/runs/{id}/stream")) for id in 18 * ids]
        await asyncio.sleep(1)
        before, began = transactions_so_far(own_postgres), time.monotonic()
        await asyncio.sleep(3)
        assert (transactions_so_far(own_postgres) - before) / (time.monotonic() - began) < 50

        async with rt.aio.worker(greeter):
            assert (await results, await streams) == (50 * ["done"], 50 * [["hello"]])
        assert {tuple(message.event for message in browser) for browser in browsers} == {("chunk", "end")}

    with caller.runtime() as rt, contextlib.ExitStack() as feeds:
        asyncio.run(main(rt, feeds))


@pytest.mark.parametrize("way", ["sqlite", "postgres", "pgbouncer"])
def test_readers_hear_what_another_process_does(stage, request, threads, way):
    if way != "sqlite":
        postgres = request.getfixturevalue("postgres")
        stage.store = (stage.enter_context(Bouncer(postgres)) if way == "pgbouncer" else postgres).store()
    with ow.Runtime(stage.store) as reader, ow.Runtime(stage.store) as writer:
        run = reader.start("r", greeter)
        heard = [threads.submit(it) for it in (run.result, lambda: values(run.stream()), reader.events().__next__)]
        with pytest.raises(TimeoutError):
            run.result(timeout=0.3)
        writer.run("r", greeter)
        result, chunks, event = (it.result(10) for it in heard)
        assert (result, chunks, event.type) == ("done", ["hello"], "run.completed")


def test_one_who_waits_for_a_parent_hears_when_its_child_needs_somebody(anywhere, threads):
    run = anywhere.start("r", parent)

    async def work(agent, until):
        async with anywhere.aio.worker(agent):
            await asyncio.to_thread(eventually, until)

    asyncio.run(work(parent, lambda: run.status == "waiting"))
    result, stream = threads.submit(run.result), threads.submit(list, run.stream())
    with pytest.raises(TimeoutError):
        run.result(timeout=0.2)
    asyncio.run(work(asker, lambda: run.tree()[-1].status == "waiting"))
    assert ([wait.kind for wait in result.exception(10).waits], stream.result(10)) == (["question"], [])


def test_so_does_one_who_waits_for_the_middle_of_a_tree_who_is_not_held_up_by_other_branches(anywhere, threads):
    @ow.agent
    def top():
        ow.spawn(greeter)
        return ow.spawn(parent).result()

    run = anywhere.start("r", top)

    async def work(agents, name):
        async with anywhere.aio.worker(*agents):
            await asyncio.to_thread(
                eventually, lambda: (name, "waiting") in [(it.agent, it.status) for it in run.tree()]
            )

    asyncio.run(work([top, parent], "parent"))
    (middle,) = [anywhere.get(it.id) for it in run.tree() if it.agent == "parent"]
    result = threads.submit(middle.result)
    with pytest.raises(TimeoutError):
        middle.result(timeout=0.2)
    asyncio.run(work([asker], "asker"))
    assert [wait.kind for wait in result.exception(10).waits] == ["question"]


def test_a_revoked_key_ends_its_readers_and_is_told_nothing_more(server, rt, threads):
    caller = server.caller("app", "auditor")
    rt.start("r", greeter)
    with caller.runtime() as theirs:
        run = theirs.get("r")
        readers = [threads.submit(it) for it in (run.result, run.stream().__next__, theirs.events().__next__)]
        with pytest.raises(TimeoutError):
            run.result(timeout=0.2)
        # By another process, so that the server has to find out.
        server.stage.cli("keys", "revoke", "app")
        rt.run("r", greeter)
        assert [reader.exception(10).code for reader in readers] == 3 * ["unauthorized"]


@pytest.mark.parametrize("request_", [{"run": "r", "cursor": 0, "wait": 0}, {"run": "absent"}])
def test_a_key_that_the_server_remembers_reads_nothing_once_it_is_replaced(server, rt, request_):
    caller = server.caller("app", "auditor")
    rt.run("r", greeter)
    assert caller.post("/v1/operations/read_stream", {"run": "r", "cursor": 0, "wait": 0})["cursor"] == 1
    server.stage.cli("keys", "replace", "app")
    assert caller.send("POST", "/v1/operations/read_stream", request_).status == 401


def test_a_reader_who_comes_back_to_an_erased_run_is_told_so(anywhere, stage):
    anywhere.run("r", greeter)
    run = anywhere.get("r")
    assert (values(run.stream()), run.result()) == (["hello"], "done")
    stage.cli("erase", "r", "--reason", "asked")
    for read in (run.result, lambda: list(run.stream()), lambda: list(run.stream(1))):
        with pytest.raises(ow.OncewardError, match="was erased"):
            read()


def test_closing_a_runtime_ends_its_readers_at_once(anywhere, threads):
    run = anywhere.start("r", greeter)
    readers = [threads.submit(it) for it in (run.result, run.stream().__next__, anywhere.events().__next__)]
    with pytest.raises(TimeoutError):
        run.result(timeout=0.2)
    anywhere.close()
    assert all("closed" in str(reader.exception(10)) for reader in readers)


def test_a_server_stops_without_waiting_for_its_readers_who_go_on_when_it_is_back(server, rt, threads):
    rt.start("r", greeter)
    with server.operator.runtime() as theirs:
        result = threads.submit(theirs.get("r").result)
        with pytest.raises(TimeoutError):
            theirs.get("r").result(timeout=0.2)
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(10) == 0
        rt.run("r", greeter)
        server.start()
        assert result.result(PATIENCE) == "done"


def test_one_reader_too_many_is_refused_at_once_and_the_server_goes_on(stage, rt):
    server = Server(stage, "--readers", "2")
    waits_of(rt, "r", asker)
    rt.start("queued", greeter)
    path = "/v1/runs/r/stream?follow=true"
    with server.operator.runtime() as theirs:
        with subscribed(server.operator, path), subscribed(server.operator, path):
            refused = server.operator.send("GET", path)
            assert (refused.status, refused["code"]) == (503, "too_many_readers")
            with pytest.raises(ow.Invalid, match="limit of 2 waiting readers; raise --readers"):
                next(theirs.get("queued").stream())
            assert theirs.run("other", greeter) == "done"
        eventually(lambda: server.operator.send("GET", "/v1/runs/other/stream").status == 200)


@pytest.mark.parametrize(("ulimit", "admitted"), [("-Sn", 120), ("-n", 75)])
def test_readers_cannot_take_all_of_a_servers_files(stage, rt, monkeypatch, ulimit, admitted):
    program = Path(sys.executable).with_name("onceward")
    limited = ["sh", "-c", f'ulimit {ulimit} 100; exec "$@"', "sh", program]
    monkeypatch.setattr(stage, "command", lambda *args, **env: stage.spawn(*limited, *args, **env))
    server = Server(stage)
    rt.start("r", greeter)
    with contextlib.ExitStack() as feeds:
        for _ in range(admitted):
            feeds.enter_context(subscribed(server.operator, "/v1/runs/r/stream"))
        assert server.operator.send("GET", "/v1/runs/absent/stream").status == (503 if ulimit == "-n" else 404)
        assert server.stranger.send("GET", "/healthz").status == 200

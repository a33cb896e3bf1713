"""A clock that steps back, and an outage that outlasts every timeout. `programs/clock.c` moves the clocks."""

import subprocess
import sys
from decimal import Decimal
from urllib.parse import urlsplit

import pytest

import onceward as ow
from postgres import Link, url
from serving import Server
from stage import PROGRAMS, eventually

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="moving the clocks needs LD_PRELOAD")

HOUR = 3600


@pytest.fixture(scope="module")
def shim(tmp_path_factory):
    library = tmp_path_factory.mktemp("shim") / "clock.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, PROGRAMS / "clock.c", "-ldl"], check=True)
    return library


@pytest.fixture
def shift(stage, shim, monkeypatch):
    """Sets the clocks of all the stage's programs off by so many seconds."""
    file, spawn = stage.folder / "shifts", stage.spawn
    env = {"LD_PRELOAD": str(shim), "CLOCK_SHIFTS": str(file)}
    monkeypatch.setattr(stage, "spawn", lambda *args, **more: spawn(*args, **env, **more))

    def shift(day=0, monotonic=0):
        (draft := file.with_suffix(".new")).write_text(f"{day} {monotonic}")
        draft.replace(file)

    return shift


@pytest.fixture(params=["server", "postgres"])
def step_back(request, stage, shift, monkeypatch):
    """Sets the store's clock back by an hour. SQLite is behind a server, or a holder's death would show at once."""
    if request.param == "server":
        server = Server(stage)
        stage.store = server.url
        monkeypatch.setenv("ONCEWARD_API_KEY", server.operator.key)
        return lambda: shift(day=-HOUR)
    postgres = request.getfixturevalue("postgres")
    stage.store = postgres.store()
    schema = stage.store.rpartition("=")[2]
    return lambda: postgres.sql(
        f"ALTER FUNCTION {schema}.now_ms RENAME TO true_ms;"
        f"CREATE FUNCTION {schema}.now_ms() RETURNS bigint LANGUAGE sql AS 'SELECT {schema}.true_ms() - {HOUR * 1000}'"
    )


JOB = """
    import asyncio, sys

    @ow.agent
    def job(dies=False):
        if dies:
            world.die_the_first_time()
        return "done"

    async def work():
        async with rt.aio.worker(job):
            return await (await rt.aio.get("r")).result()

    rt = ow.Runtime(lease=0.5)
    match sys.argv[1]:
        case "start":
            world.tell(lambda: rt.start("r", job).status)
        case "run":
            world.tell(rt.run, "r", job, True)
        case "work":
            world.tell(asyncio.run, work())
"""


def test_a_run_that_was_queued_before_the_clock_stepped_back_is_taken(stage, step_back):
    assert stage.run(JOB, "start") == {"result": "queued"}
    step_back()
    assert stage.run(JOB, "work") == {"result": "done"}


@pytest.mark.parametrize("heir", ["work", "run"])
def test_a_dead_holders_lease_ends_though_the_clock_has_stepped_back(stage, step_back, heir):
    assert stage.run(JOB, "run") is None
    step_back()
    assert stage.run(JOB, heir) == {"result": "done"}


def test_a_live_holder_keeps_its_run_when_the_clock_steps_back(stage, step_back):
    source = """
        import sys
        pay = ow.effect(name="pay")(lambda: (world.note("paying"), world.wait_for("looked", 1))[1])
        rt = ow.Runtime()
        if sys.argv[1:]:
            world.tell(lambda: [rt.get("r").status, rt.get("r").status])
            world.note("looked")
        else:
            world.tell(rt.run, "r", ow.agent(name="a")(lambda: pay()))
    """
    holder = stage.start(source)
    eventually(lambda: stage.notes("paying"))
    step_back()
    assert stage.run(source, "look") == {"result": ["running", "running"]}
    assert (stage.finish(holder), stage.notes("paying")) == ({"result": None}, [True])


def test_waits_and_pauses_that_begin_after_the_clock_stepped_back_last_as_long_as_they_say(stage, shift):
    source = """
        import sys, time

        def fail_once(name):
            world.note(name)
            if len(world.notes(name)) == 1:
                raise TimeoutError

        think = ow.step(name="think", retries=1, backoff=0.01)(lambda: fail_once("thought"))
        pay = ow.effect(name="pay", keyed=86_400, backoff=0.01)(lambda: fail_once("paid"))

        @ow.agent
        def patient():
            think(), pay()
            began = time.monotonic()
            ow.sleep(0.3)
            world.note("slept", time.monotonic() - began)
            ow.ask("go on", timeout=600)

        rt = ow.Runtime()
        world.tell(lambda: rt.run("r", patient) if sys.argv[1:] else rt.start("r", patient).status)
    """
    assert stage.run(source) == {"result": "queued"}
    shift(day=-HOUR)
    assert stage.run(source, "run") == {"waits": ["question"]}
    assert stage.notes("slept")[0] > 0.29 and stage.notes("thought") == stage.notes("paid") == [True, True]


@pytest.mark.parametrize("kind", ["postgres", "server"])
def test_a_bill_whose_reply_is_lost_in_a_long_outage_is_charged_once(request, stage, shift, kind):
    source = """
        @ow.step
        def draft():
            ow.spend(usd=0.25)
            world.note("drafted")

        world.tell(ow.Runtime(lease=86_400).run, "r", ow.agent(name="a")(lambda: draft()))
    """
    if kind == "server":
        server = Server(stage)
        link = stage.enter_context(Link(urlsplit(server.url).port))
        store, key, marks = f"http://127.0.0.1:{link.port}", server.operator.key, [b'"stepped"']
    else:
        link = stage.enter_context(Link(request.getfixturevalue("postgres").port))
        store, key, marks = url(link.port, schema="long_outage", sslmode="disable"), "", [b".append($1", b".grow($1"]
    link.lose = lambda request: bool(stage.notes("drafted")) and any(mark in request for mark in marks)
    program = stage.start(source, ONCEWARD_STORE=store, ONCEWARD_API_KEY=key)
    eventually(lambda: link.lost)
    shift(monotonic=600)
    # The try that is under way may not have seen the time pass, and the next gives up. The third comes after that.
    before = link.lost
    eventually(lambda: link.lost >= before + 3)
    link.lose = lambda request: False
    assert stage.finish(program) == {"result": None}
    with ow.Runtime(store, api_key=key or None) as rt:
        assert (stage.notes("drafted"), rt.get("r").snapshot().spent.usd) == ([True], Decimal("0.25"))

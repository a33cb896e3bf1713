"""Runs that hang, kill their process or block its event loop, and what that does to the runs beside them."""

import asyncio
import json
import os
import signal
import threading
import time
from types import SimpleNamespace

import pytest
from prometheus_client.openmetrics.parser import text_string_to_metric_families

import onceward as ow
from serving import Caller, Server
from stage import beside_a_worker, eventually, kinds, only_wait, result


def named(name):
    return ow.agent(name=name)(lambda: None)


def test_a_call_that_hangs_is_shown_with_its_age_until_it_ends(anywhere, stage):
    gates = {"search": threading.Event(), "the end": threading.Event()}
    search = ow.step(name="search")(lambda: gates["search"].wait())
    agent = ow.agent(name="a")(lambda: [search(), gates["the end"].wait()])
    if str(stage.store).startswith("http"):
        scraper = Caller(SimpleNamespace(url=stage.store), os.environ["ONCEWARD_API_KEY"])
    else:
        scraper = Server(stage).operator

    def oldest():
        families = text_string_to_metric_families(scraper.send("GET", "/metrics").text)
        return {it.name: it.samples for it in families}["onceward_oldest_call_seconds"][0].value

    def test():
        try:
            began, run = time.monotonic(), rt.start("r", agent)
            assert 0.5 <= eventually(oldest) <= time.monotonic() - began + 0.1
            (listed,) = json.loads(stage.cli("ls", "--json"))["runs"][0]["executing"]
            (shown,) = json.loads(stage.cli("show", "r", "--json"))["executing"]
            assert (listed["kind"], listed["name"], listed["since"]) == ("step", "search", shown["since"])
            assert listed["seconds"] <= shown["seconds"] <= time.monotonic() - began
            assert "step search for " in stage.cli("ls") and "step search for " in stage.cli("show", "r")
            assert run.snapshot().executing[0]["since"] == rt.list()[0].executing[0]["since"] >= run.snapshot().started
            gates["search"].set()
            eventually(lambda: oldest() == 0)
            assert run.status == "running" and "search" not in stage.cli("ls")
        finally:
            for gate in gates.values():
                gate.set()

    with ow.Runtime(stage.store, lease=2) as rt:
        beside_a_worker(rt, test, agent)


def test_a_renewal_may_name_no_calls_as_an_old_sdks_does_and_cannot_break_the_metrics(server):
    def renew(**more):
        return server.operator.send("POST", "/v1/operations/renew", {"run": "r", "epoch": 1, "ttl": 60_000} | more)

    lease = {"run": "r", "ttl": 60_000, "agent": "a", "input": None, "retry": False}
    server.operator.post("/v1/operations/acquire", lease)
    call = {"kind": "step", "name": "search", "since": 2**64 - 1}
    assert [renew(executing=it).status for it in ([call] * 5, [call | {"name": "\0"}], [call])] == [422, 422, 200]
    assert server.operator.send("GET", "/metrics").status == 200 and "search" in server.stage.cli("ls")
    assert renew().status == 200 and "search" not in server.stage.cli("ls")


def test_once_a_run_is_suspected_its_crashes_put_no_other_effect_in_doubt(rt, stage):
    killer, payers = rt.start("killer", named("killer")), []
    payer = ow.agent(name="payer")(lambda who: None)
    for death in range(5):
        payers.append(rt.start(f"payer {death}", payer, death))
        assert stage.start("neighbours.py").wait(60) == -signal.SIGKILL
    victims = stage.notes("victims")
    assert all(victims[:2]) and victims[2:] == [0, 0, 0]
    stage.start("neighbours.py")
    assert [result(run) for run in payers] == [None] * 5
    assert sum(kinds(rt, run.id).count("effect.doubted") for run in payers) <= 1 + 2, "the payers at the first two"
    only_wait(killer, "held")


def test_an_effect_that_blocks_the_event_loop_does_not_wait_for_a_suspect_that_needs_the_loop(rt, stage):
    suspect = rt.start("suspect", named("suspect"))
    for _ in range(2):
        assert stage.start("neighbours.py").wait(60) == -signal.SIGKILL
    stage.start("neighbours.py")
    eventually(lambda: len(stage.notes("awaiting")) == 3)
    rt.start("payer", named("blocking_payer")).result(timeout=30)
    assert result(suspect) is None


async def exchange():
    """Takes several turns of the event loop, as a request does."""
    for _ in range(5):
        await asyncio.sleep(0.01)


def beside_a_blocked_loop(rt, call, begun, seconds):
    """Runs `call`, and has another run block the loop once it has `begun`."""

    @ow.step
    async def crunch():
        await begun.wait()
        time.sleep(seconds)

    @ow.agent
    async def blocker():
        await crunch()

    @ow.agent
    async def victim():
        return await call()

    async def main():
        blocking = asyncio.create_task(rt.aio.run("blocker", blocker))
        while not rt.list():
            await asyncio.sleep(0.01)
        try:
            return await rt.aio.run("r", victim)
        finally:
            await blocking

    return asyncio.run(main())


@pytest.mark.parametrize("declare", [ow.effect, ow.step])
def test_a_call_does_not_time_out_because_another_run_blocked_the_event_loop(rt, declare, caplog):
    begun, sent = asyncio.Event(), []

    @declare(timeout=0.5, retries=0)
    async def send():
        sent.append(begun.set())
        await exchange()
        return "sent"

    assert (beside_a_blocked_loop(rt, send, begun, 1.2), len(sent)) == ("sent", 1)
    assert "the event loop was blocked for" in caplog.text


def test_a_retry_gets_no_more_time_for_a_blocked_loop_once_its_key_has_run_out(rt):
    begun, attempts, arrived = asyncio.Event(), [], []

    @ow.effect(timeout=0.3, keyed=1.2, backoff=0)
    async def pay():
        attempts.append(1)
        if len(attempts) == 1:
            raise ConnectionError
        begun.set()
        await exchange()
        arrived.append(1)

    with pytest.raises(ow.Waiting, match="may or may not have happened"):
        beside_a_blocked_loop(rt, pay, begun, 1.2)
    assert (len(attempts), arrived) == (2, [])


def test_a_retry_is_not_sent_if_its_key_ran_out_while_the_loop_was_blocked(rt):
    attempts = []

    def block_once_retried():
        if "effect.doubted" in kinds(rt):
            eventually(lambda: "effect.retried" in kinds(rt))
            time.sleep(1.2)
        else:
            asyncio.get_running_loop().call_later(0.005, block_once_retried)

    @ow.effect(timeout=0.1, keyed=1.2, backoff=0.4)
    async def pay():
        attempts.append(1)
        if len(attempts) == 1:
            asyncio.get_running_loop().call_soon(block_once_retried)
        raise ConnectionError

    @ow.agent
    async def payer():
        await pay()

    with pytest.raises(ow.Waiting, match="may or may not have happened"):
        asyncio.run(rt.aio.run("r", payer))
    assert len(attempts) == 1 and "effect.retried" in kinds(rt)


def test_a_process_that_was_frozen_for_longer_than_its_lease_gets_no_more_time_for_an_effect(stage):
    frozen = stage.start(
        """
        import asyncio, os, signal

        @ow.effect(timeout=0.3)
        async def pay():
            world.note("frozen")
            os.kill(os.getpid(), signal.SIGSTOP)
            for _ in range(5):
                await asyncio.sleep(0.01)
            world.note("paid", "by the frozen")

        @ow.agent
        async def payer():
            await pay()

        world.tell(asyncio.run, ow.Runtime(lease=0.5).aio.run("r", payer))
        """
    )
    eventually(lambda: stage.notes("frozen"))
    pay = ow.effect(name="pay", timeout=0.3, lookup=lambda key: ow.NotHappened(), backoff=0)(lambda: "paid")
    with ow.Runtime(stage.store) as rt:
        assert rt.run("r", ow.agent(name="payer")(lambda: pay())) == "paid"
    frozen.send_signal(signal.SIGCONT)
    assert (stage.finish(frozen), stage.notes("paid")) == ({"result": "paid"}, [])

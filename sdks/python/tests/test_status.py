"""The stability record."""

import json
import time

import pytest

import onceward as ow
from serving import Server
from stage import Fuse, eventually, interrupted, waits_of

WORKER = """
    @ow.effect(keyed=3600)
    def pay():
        world.die_the_first_time()

    ow.Runtime(lease=1).work(ow.agent(name="payer")(lambda: pay()))
"""


def status(stage, *flags):
    return json.loads(stage.cli("status", "--json", *flags))


def test_on_sqlite_a_killed_server_is_noticed_at_once_and_its_outage_ends_at_the_next_start(stage, server):
    assert server.operator.get("/v1/status")["interruptions"]["count"] == 0
    server.kill()
    began = time.monotonic()
    (lost,) = status(stage)["interruptions"]["items"]
    assert (lost["process"], lost["clean"], lost["ongoing"]) == ("server", False, True)
    down_ms = (time.monotonic() - began) * 1000
    server.start()
    server.process.terminate()
    assert server.process.wait() == 0
    server.start()

    found = server.operator.get("/v1/status")["interruptions"]
    assert (found["count"], found["clean"], found["unclean"]) == (2, 1, 1)
    assert [(it["clean"], it["ongoing"]) for it in found["items"]] == [(True, False), (False, False)]
    assert found["items"][1]["duration_ms"] >= down_ms - 1
    assert found["duration_ms"] == sum(it["duration_ms"] for it in found["items"])
    assert found == status(stage)["interruptions"] and "1 clean, 1 not" in stage.cli("status")
    stage.cli("verify")


def test_a_server_that_another_stands_in_for_leaves_no_outage(stage, server):
    other = Server(stage, name="other")
    eventually(lambda: stage.sql("SELECT started FROM processes ORDER BY seen_ms DESC LIMIT 1") == [[0]])
    server.kill()
    found = other.operator.get("/v1/status")["interruptions"]
    assert (found["count"], found["duration_ms"]) == (1, 0)


def test_a_killed_worker_its_run_and_its_doubt_are_counted_and_nothing_is_named(anywhere, stage):
    run = anywhere.start("private-id", ow.agent(name="payer")(lambda: None))
    assert stage.run(WORKER) is None
    eventually(lambda: status(stage)["interruptions"]["unclean"] == 1)
    stage.start(WORKER)
    eventually(lambda: run.status == "completed")

    found = status(stage)
    assert [(it["process"], it["ongoing"]) for it in found["interruptions"]["items"]] == [("worker", False)]
    assert found["recoveries"]["count"] == 1 and found["recoveries"]["median_ms"] > 0
    assert found["doubts"] == {"count": 1, "by_key": 1, "by_lookup": 0, "by_person": 0, "open": 0}
    assert not any(name in json.dumps(found) for name in ("private-id", "payer"))


def test_doubts_are_counted_by_what_settled_them_and_an_erased_run_drops_out(rt, stage):
    def fail():
        raise TimeoutError

    bare, looked_up = ow.effect(fail), ow.effect(lookup=lambda key: ow.Happened(1))(fail)
    rt.run("lookup", ow.agent(name="a")(lambda: looked_up()))
    waits = [waits_of(rt, id, ow.agent(name="b")(lambda: bare()))[0] for id in ("person", "open")]
    rt.get("person").settle(waits[0].id, ow.NotHappened())
    fuse = Fuse()
    drifter = ow.agent(name="c")(lambda: ow.loop(lambda n: fuse() or ow.Done(n), 1, name="turn", reconcile=lambda n: 2))
    interrupted(rt, "drifts", drifter)
    rt.run("drifts", drifter)

    found = status(stage, "--days", 1)
    assert found["doubts"] == {"count": 3, "by_key": 0, "by_lookup": 1, "by_person": 1, "open": 1}
    assert (found["discrepancies"]["of_state"], found["recoveries"]["count"]) == (1, 0)
    stage.cli("erase", "lookup", "--reason", "Asked")
    assert status(stage)["doubts"]["count"] == 2


@pytest.mark.parametrize(
    ("role", "query", "code"), [("auditor", "", 200), ("agent", "", 403), ("auditor", "?days=0", 422)]
)
def test_it_takes_a_key_that_may_audit(server, role, query, code):
    assert server.caller("me", role).send("GET", f"/v1/status{query}").status == code
    assert server.stranger.send("GET", "/v1/status").status == 401

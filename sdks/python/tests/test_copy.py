"""`onceward copy`: one ledger, and never two places to write it."""

import json
import os
import signal

import pytest

import onceward as ow
from postgres import Link, url
from serving import Caller, Server
from stage import PATIENCE, eventually, waits_of

paid = []
pay = ow.effect(name="pay", once=lambda what: what)(lambda what: paid.append(what))
noise = ow.step(name="noise")(lambda n: os.urandom(3 << 20))
trip = ow.agent(name="trip")(lambda: [pay("deposit"), ow.ask("city", answer=str)])
large = ow.agent(name="large")(lambda: [len(noise(n)) for n in range(4)])


def is_writable(store):
    try:
        with ow.Runtime(store) as rt:
            rt.start(f"probe {os.urandom(4).hex()}", trip)
    except ow.StoreError:
        return False
    return True


def test_everything_arrives_as_it_was_signed_and_goes_on_there(server, rt, postgres):
    stage, target = server.stage, postgres.store(schema="copied")
    paid.clear()
    (wait,) = waits_of(rt, "trip", trip)
    rt.get("trip").fork("fork", at=wait.seq, answer="Oslo")
    rt.run("large", large)
    record = server.operator.send("POST", "/v1/records", {"intent": "Pay"}, Idempotency_Key="k")
    server.kill()
    before = [stage.cli(*command, "--json") for command in (["ls"], ["verify"], ["log", "fork"])]
    stored = stage.sql("SELECT envelope FROM entries ORDER BY journal, seq")

    assert "hunter2" not in stage.cli("copy", stage.store, target)
    assert stage.cli("ls", "--json") == before[0], "the source can still be read"
    with pytest.raises(ow.StoreError, match=r"retired.*is now in postgres://postgres@127"):
        rt.get("trip").answer(wait.id, "Rome")
    assert "retired" in stage.cli("copy", stage.store, postgres.store(), code=1)
    assert "verifies" in stage.cli("copy", stage.store, target)

    stage.store = target
    assert [stage.cli(*command, "--json") for command in (["ls"], ["verify"], ["log", "fork"])] == before
    copied = postgres.sql("SELECT encode(envelope, 'hex') FROM copied.entries ORDER BY journal, seq")
    assert [[envelope] for envelope in copied.split()] == stored
    again = Caller(Server(stage, name="second"), server.operator.key)
    assert again.send("POST", "/v1/records", {"intent": "Pay"}, Idempotency_Key="k").text == record.text
    assert again.get("/v1/records")["remaining"] == 1
    with ow.Runtime(target) as moved:
        assert moved.run("fork", trip) == [None, "Oslo"]
        waits_of(moved, "another", trip)
    assert paid == ["deposit"]


@pytest.mark.parametrize("request_", [b"SET size = 0", b".append($1", b"SET importing = NULL"])
def test_a_copy_that_is_killed_leaves_neither_store_writable_and_can_be_finished(rt, stage, postgres, request_):
    waits_of(rt, "trip", trip)
    schema, copying = f"killed_{len(request_)}", []

    def kill_and_lose(request):
        if request_ in request:
            eventually(lambda: copying)[0].kill()
            raise ConnectionResetError

    with Link(postgres.port) as link:
        link.lose = kill_and_lose
        copying.append(stage.command("copy", stage.store, url(link.port, schema=schema, sslmode="disable")))
        assert copying[0].wait(PATIENCE) == -signal.SIGKILL
    target = postgres.store(schema=schema)
    assert not is_writable(stage.store)
    # Before the first step the target is still empty, and a store that is made there is another ledger.
    assert request_ == b"SET size = 0" or not is_writable(target)
    is_retired = b"NULL" in request_
    stage.cli("copy", stage.store, "--abort", code=int(is_retired))
    stage.cli("pause", "trip", code=int(is_retired))
    assert json.loads(stage.cli("copy", stage.store, target, "--json"))["verified"]["journals"] == 3
    assert (is_writable(stage.store), is_writable(target)) == (False, True)


def test_the_key_is_put_where_the_target_is_to_have_it(rt, stage, postgres):
    stage.cli("copy", stage.store, target := postgres.store(), ONCEWARD_KEY_FILE="notary.key")
    assert "verifies" in stage.cli("verify", "--store", target, ONCEWARD_KEY_FILE="notary.key")


def test_a_refused_copy_leaves_the_source_as_it_was(rt, stage, postgres):
    ow.Runtime(taken := postgres.store()).close()
    assert "already holds a ledger" in stage.cli("copy", stage.store, taken, code=1)
    assert "from a SQLite file to a postgres" in stage.cli("copy", taken, stage.store, code=1)
    busy = ow.agent(name="busy")(lambda: stage.cli("copy", stage.store, postgres.store(), code=1))
    assert "run r is being driven" in rt.run("r", busy)
    stage.sql("UPDATE entries SET payload = x'00' WHERE seq = 1")
    assert "entry 1 of run/r is not as it was written" in stage.cli(
        "copy", stage.store, target := postgres.store(), code=1
    )
    assert (is_writable(stage.store), is_writable(target)) == (True, False)

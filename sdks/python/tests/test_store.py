"""Stores that are full, locked, foreign or altered, and input that is over a limit."""

import json
import os
import stat
import tempfile
from pathlib import Path

import cbor2
import pytest
from pycose.keys import OKPKey
from pycose.messages import CoseMessage

import onceward as ow
from stage import Fuse, Stage, interrupted

PAYING = """
    @ow.effect
    def pay(number):
        world.note("paid", number)
        return number

    agent = ow.agent(name="a")(lambda: [pay(0), pay(1), world.die_the_first_time(), pay(2)])
    world.tell(lambda: ow.Runtime().run("r", agent))
"""


def refusal(store):
    with pytest.raises(ow.StoreError) as refused:
        ow.Runtime(store)
    return refused.value


def test_a_full_disk_stops_the_run_and_loses_nothing(stage):
    program = """
        import os, resource, sys

        @ow.step
        def fetch(number):
            world.note("fetched", number)
            return os.urandom(20_000)

        @ow.agent
        def agent():
            for number in range(30):
                try:
                    fetch(number)
                    world.note("acknowledged", number)
                except Exception:
                    world.note("swallowed")
            return "done"

        resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[1]), -1))
        world.tell(ow.Runtime().run, "r", agent)
    """
    told = stage.run(program, 400_000)
    assert told["code"] == "store_full" and "disk is full" in told["message"]
    acknowledged = stage.notes("acknowledged")
    assert acknowledged and not stage.notes("swallowed")
    assert stage.run(program, -1) == {"result": "done"}
    assert [stage.notes("fetched").count(number) for number in acknowledged] == [1] * len(acknowledged)
    stage.cli("verify")


@pytest.mark.parametrize("exists", [False, True])
def test_a_read_only_folder_is_named(exists):
    program = """
        import os
        if os.geteuid() == 0:  # Root may write anywhere.
            os.setuid(65534)
        world.tell(ow.Runtime)
    """
    with tempfile.TemporaryDirectory() as folder, Stage(Path(folder)) as stage:
        if exists:
            ow.Runtime(stage.store).close()
            stage.store.chmod(0o666)
        os.chmod(folder, 0o555)
        told = stage.run(program)
    assert told["code"] == "store_read_only" and folder in told["message"]


@pytest.mark.parametrize("contents", [b"x", b"notes\n" * 20, b"notes\n" * 2000, "another database"])
def test_a_file_that_is_not_a_store_is_left_as_it_is(stage, contents):
    stage.store.write_bytes(contents) if isinstance(contents, bytes) else stage.sql("CREATE TABLE customers (name)")
    before = stage.store.read_bytes()
    assert refusal(stage.store).code == "not_a_store"
    assert (stage.store.read_bytes(), os.listdir(stage.folder)) == (before, ["ledger.db"])


def test_a_store_from_a_newer_release_is_left_as_it_is(stage):
    ow.Runtime(stage.store).close()
    stage.sql("PRAGMA user_version = 99")
    before = stage.store.read_bytes()
    assert "format 99" in str(refusal(stage.store))
    assert stage.store.read_bytes() == before


def test_a_missing_or_wrong_key_is_refused_and_never_replaced(stage, monkeypatch):
    ow.Runtime(stage.store).close()
    ow.Runtime(stage.folder / "other.db").close()
    key, kept = stage.folder / "ledger.db.key", stage.folder / "kept.key"
    assert stat.S_IMODE(key.stat().st_mode) == 0o600
    assert bytes.fromhex(json.loads(key.read_text())["ed25519_seed"]) not in stage.store.read_bytes()

    key.rename(kept)
    assert "is missing" in str(refusal(stage.store)) and not key.exists()
    (stage.folder / "other.db.key").rename(key)
    assert "not the notary key of this ledger" in str(refusal(stage.store))
    key.write_text("{ half a secret")
    assert "not a notary key" in str(error := refusal(stage.store)) and "secret" not in str(error).split(".key")[1]
    monkeypatch.setenv("ONCEWARD_KEY_FILE", str(kept))
    ow.Runtime(stage.store).close()


def test_a_url_is_refused_without_showing_its_password():
    with pytest.raises(ow.Invalid) as refused:
        ow.Runtime("mysql://user:hunter2@localhost/db")
    assert "mysql://" in str(refused.value) and "hunter2" not in str(refused.value)


RUN = "journal = (SELECT id FROM journals WHERE name = 'run/r')"


@pytest.mark.parametrize(
    "statement",
    [
        f"UPDATE entries SET payload = payload || ' ' WHERE {RUN} AND seq = 3",
        f"UPDATE entries SET payload = NULL WHERE {RUN} AND seq = 3",
        f"UPDATE entries SET envelope = (SELECT envelope FROM entries WHERE {RUN} AND seq = 3) WHERE {RUN} AND seq = 5",
        f"UPDATE entries SET envelope = substr(envelope, -64, -999) || zeroblob(64) WHERE {RUN} AND seq = 5",
        f"DELETE FROM entries WHERE {RUN} AND seq IN (2, 3)",
        f"DELETE FROM entries WHERE {RUN} AND seq >= 4",
        "UPDATE journals SET len = 4 WHERE name = 'run/r'",
        "UPDATE journals SET len = 0 WHERE name = 'run/r'",
        "UPDATE journals SET bookmark = 4 WHERE name = 'run/r'",
        "UPDATE journals SET secret = zeroblob(32)",
        "DELETE FROM journals WHERE name = 'ledger'",
    ],
)
def test_an_altered_store_is_refused_before_any_call_executes(stage, statement):
    assert stage.run(PAYING) is None
    stage.sql(statement)
    assert stage.run(PAYING)["code"] in ("tampered", "store_corrupt")
    assert stage.notes("paid") == [0, 1]
    assert "is not as it was written" in stage.cli("verify", code=1)


def test_a_payload_over_the_limit_is_refused_until_the_limit_is_raised(stage, monkeypatch):
    agent = ow.agent(lambda: len(ow.step(name="load")(lambda: "x" * (64 << 20))()))
    with ow.Runtime(stage.store) as rt, pytest.raises(ow.Invalid, match=r"result of load .* limit of 67108864"):
        rt.run("r", agent)
    monkeypatch.setenv("ONCEWARD_MAX_PAYLOAD_BYTES", "100")
    agent = ow.agent(lambda: len(ow.step(name="load")(lambda: "x" * 100)()))
    with ow.Runtime(stage.store) as rt, pytest.raises(ow.Invalid, match="limit of 100"):
        rt.run("x" * 512, agent)
    monkeypatch.setenv("ONCEWARD_MAX_PAYLOAD_BYTES", "102")
    monkeypatch.setenv("ONCEWARD_MAX_NAME_BYTES", "600")
    with ow.Runtime(stage.store) as rt:
        assert rt.run("x" * 512, agent) == rt.run("x" * 600, agent) == 100


@pytest.mark.parametrize("id", ["", "é" * 257, "a\nb", "\ud800", 17])
def test_a_bad_run_id_is_refused(rt, id):
    with pytest.raises(ow.Invalid, match="id"):
        rt.run(id, ow.agent(lambda: 1))
    assert rt.list() == []


def test_another_cose_library_verifies_our_envelopes_and_they_hold_nothing_that_a_user_wrote(stage, rt):
    agent = ow.agent(name="private")(lambda text: [ow.step(name="private")(lambda text: text)(text), Fuse()()])
    interrupted(rt, "r", agent, "private")
    key = OKPKey(crv="Ed25519", x=bytes.fromhex(json.loads(stage.cli("verify", "--json"))["public_key"]))
    rows = stage.sql(f"SELECT envelope FROM entries WHERE {RUN} ORDER BY seq")
    for (envelope,), entry in zip(rows, rt.get("r").entries(), strict=True):
        message = CoseMessage.decode(bytes.fromhex(envelope))
        message.key = key
        assert message.verify_signature()
        signed = cbor2.loads(message.payload)
        assert (signed[0], signed[2], signed[3], signed[6]) == (1, "run/r", entry.seq, entry.kind)
        assert b"private" not in message.payload

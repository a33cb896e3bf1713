"""What was stored in format 1 opens, whole, in this release. The files in `format1` are never made again."""

import json
import re
import shutil
from decimal import Decimal
from pathlib import Path

import pytest

import onceward as ow
from format1 import agents, reading
from postgres import url
from serving import Caller, Server
from stage import beside_a_worker, result

FILES = Path(__file__).parent / "format1"
FACTS = json.loads((FILES / "facts.json").read_text())
CONTENTS = json.loads((FILES / "contents.json").read_text())
FIRST_KEY, LAST_KEY = FACTS["public_keys"]


def verify(stage, *bundle, key=LAST_KEY, seal="kept.seal"):
    return json.loads(stage.cli("verify", *bundle, "--key", key, "--seal", FILES / seal, "--json"))


def stored_entries():
    return list(reading.entries_of((FILES / "ledger.bundle").read_bytes()))


class TestTheBundle:
    @pytest.mark.parametrize(("key", "seal"), [(FIRST_KEY, "early.seal"), (LAST_KEY, "kept.seal")], ids=["old", "new"])
    def test_it_verifies_with_a_key_and_a_seal_from_either_side_of_the_rotation(self, stage, key, seal):
        report = verify(stage, FILES / "ledger.bundle", key=key, seal=seal)
        assert (report["whole"], report["entries"], report["erased"]) == (True, len(stored_entries()), 2)

    def test_it_has_every_kind_of_entry(self):
        assert {(signed[0], signed[6]) for signed, _ in stored_entries()} == {(1, kind) for kind in FACTS["kinds"]}

    def test_it_has_every_form_of_payload_and_every_tag(self):
        payloads = [payload for _, payload in stored_entries() if payload]
        assert {payload[0] for payload in payloads} == {0, 1, 2, 3}
        tags = set(re.findall(rb'"\$": ?"(\w+)"', b"".join(map(reading.unpacked, payloads))))
        assert tags == set(
            b"int float bytes bytearray str tuple set frozenset map ordered undefined url decimal uuid date duration "
            b"datetime time enum text object".split()
        )


@pytest.fixture(params=["sqlite", "postgres", "copied"])
def old(request, stage, monkeypatch):
    """A runtime on the ledger: in its SQLite file, restored from its dump, or copied from the file by this release."""
    key = shutil.copyfile(FILES / "ledger.db.key", stage.folder / "ledger.db.key")
    key.chmod(0o600)
    monkeypatch.setenv("ONCEWARD_ACTOR", "tester")
    monkeypatch.chdir(stage.folder)
    if request.param != "postgres":
        shutil.copyfile(FILES / "ledger.db", stage.store)
    if request.param != "sqlite":
        postgres = request.getfixturevalue("postgres")
        monkeypatch.setenv("ONCEWARD_KEY_FILE", str(key))
    if request.param == "postgres":
        postgres.sql("CREATE DATABASE format1")
        dump = shutil.copyfile(FILES / "ledger.sql", postgres.folder / "format1.sql")
        dump.chmod(0o644)
        postgres.run("psql", "-p", postgres.port, "-d", "format1", "-X1", "-v", "ON_ERROR_STOP=1", "-f", dump)
        stage.store = url(postgres.port, database="format1")
    if request.param == "copied":
        stage.cli("copy", stage.store, target := postgres.store())
        stage.store = target
    with ow.Runtime(stage.store, grace=0.4) as rt:
        yield rt


def within(found, pinned):
    """`found` without the fields that `pinned` lacks, as a later release may show more."""
    if isinstance(found, dict) and isinstance(pinned, dict):
        return {name: within(found[name], pinned[name]) for name in pinned if name in found}
    if isinstance(found, list) and isinstance(pinned, list) and len(found) == len(pinned):
        return list(map(within, found, pinned))
    return found


def reads_back(rt):
    found = reading.contents(rt, FACTS["chunks"])
    assert list(found) == list(CONTENTS)
    for name, pinned in CONTENTS.items():
        assert within(found[name], pinned) == pinned, name
    with pytest.raises(ow.Erased):
        rt.run("erased", agents.buyer, "personal")
    with pytest.raises(ow.Erased):
        rt.records.get(FACTS["erased"])


def executed():
    """What has executed since this was last asked."""
    calls = agents.executed.copy()
    agents.executed.clear()
    return calls


def ended_runs_stay_ended(rt):
    rt.replay("paid-again", agents.buyer)
    rt.replay("retried", agents.mailer)
    assert rt.run("paid", agents.buyer, "A-1") == ["look price", "pay A-1"]
    with pytest.raises(ow.Cancelled):
        rt.run("cancelled", agents.treasurer)
    assert executed() == []


def unfinished_runs_resume(rt):
    def resume(id, agent, *args):
        return rt.run(id, agent, *args), executed()

    def answer(id, value):
        rt.get(id).answer(rt.get(id).waits[0].id, value)

    for id in ("values", "desk", "race", "changed", "survivor"):
        rt.get(id).signal("go", "now")
    foreign = [None, "https://example.com/", 7, b"\0\xff", {"a": 1}]
    # Equality would miss a type, a zone or a sign, and fail on NaN.
    assert repr(resume("values", agents.collector, agents.AWKWARD)) == repr(((agents.AWKWARD, foreign, "now"), []))
    assert resume("desk", agents.scribe) == ([b"Once upon a time", b"\xff\0"], [])
    assert resume("race", agents.racer) == (["fetch fast", "fetch slow", 1], [])
    assert resume("changed", agents.reviser) == (["fetch news", "think old prompt", "now"], [])
    assert resume("survivor", agents.survivor) == (["search maps", "stale", 400, 550, "expired", 1, "now"], [])

    answer("question", {"count": 2})
    assert resume("question", agents.booker) == (["look flights", "send options", "send 2 seats"], ["send 2 seats"])
    answer("fork", {"count": 4})
    assert resume("fork", agents.booker) == (["look trains", "send options", "send 4 seats"], ["send 4 seats"])

    for id, agent in [("approval", agents.treasurer), ("handed-off", agents.triage)]:
        answer(id, True)
        assert resume(id, agent) == (["look invoice", "wire 500"], ["wire 500"])
    answer("reconciled", True)
    assert resume("reconciled", agents.investor) == ("wire 20", ["wire 20"])

    with pytest.raises(ow.Waiting) as waiting:
        rt.run("doubt", agents.mailer, "invoice")
    rt.get("doubt").settle(waiting.value.waits[0].id, ow.Happened("found in the outbox"))
    assert resume("doubt", agents.mailer, "invoice") == (["look address", "found in the outbox"], [])
    key = CONTENTS["run/mid-effect entry 4"]["data"]["key"]
    assert resume("mid-effect", agents.cashier) == (["send receipt", key], ["charge 250"])

    rt.get("signal").signal("message", "one", key="first")
    rt.get("signal").signal("message", "three")
    assert resume("signal", agents.listener) == (["one", "two", "three"], [])
    rt.get("edited").signal("add", None)
    assert resume("edited", agents.counter) == (102, [])

    assert resume("chat", agents.chat) == ([f"Reply {turn}" for turn in range(40)], ["look mood", "reply 39"])
    assert [(it.cursor, it.value) for it in rt.get("chat").stream(4)] == [(5, {"turn": 39, "audio": b"\0\1"})]
    surveyed = [[f"send {site}", f"look {site}"] for site in ("north", "east", "south", "west")]
    assert resume("mid-map", agents.surveyor) == (surveyed, ["look south", "send west", "look west"])

    answer("parent.5", "an almanac")
    researched = [["look tides", None], ["look winds", "an almanac"]]
    assert resume("parent", agents.planner) == resume("watcher", agents.planner) == (researched, [])

    posted = beside_a_worker(rt, lambda: result(rt.get("queued")), agents.mailer, queues="post")
    assert posted == executed() == ["look address", "send letter"]
    rt.get("paused").resume()
    assert resume("paused", agents.mailer, "parcel") == (["look address", "send parcel"],) * 2
    assert resume("failed", agents.mailer, "card") == (["look address", "send card"],) * 2

    rt.get("budget").top_up(usd=1)
    assert resume("budget", agents.capped_author) == ([0, 1, 2, 3], ["draft 1", "draft 2", "draft 3"])
    assert rt.get("budget").snapshot().spent.usd == Decimal("1.40"), "the attempt that was killed costs its ceiling"

    answer("thread", "sorry")
    said = [message.text for message in agents.graph(rt).invoke(None, agents.THREAD)["messages"]]
    assert (said, executed()) == (["Charged twice", "look account", "send sorry"], ["send sorry"])

    unfinished = {run.id: run.waits for run in rt.list() if run.status != "completed"}
    assert unfinished == {"thread": ["idle"], "cancelled": [], "reverted": []}


def business_keys_hold(rt):
    assert (rt.run("used", agents.buyer, "A-1"), executed()) == (["look price", "pay A-1"], ["look price"])
    with pytest.raises(ow.AlreadyDone):
        rt.run("used-and-erased", agents.buyer, "personal")
    assert executed() == ["look price"]
    assert rt.run("freed", agents.buyer, "B-2") == executed() == ["look price", "pay B-2"]


def api_keys_hold_and_the_active_record_goes_on(stage):
    server = Server(stage, name="newcomer")
    for keys, status in [(FACTS["api_keys"].values(), 200), (FACTS["ended_api_keys"], 401)]:
        assert {Caller(server, key).send("GET", "/v1/records").status for key in keys} == {status}
    with Caller(server, FACTS["api_keys"]["courier"]).runtime() as courier:
        (record,) = courier.records.list(actionable=True).items
        assert record.id == FACTS["active"]
        assert courier.records.completion(record.id, {"units": 98}).status == "FULFILLED"


def test_the_store_opens_whole_and_its_work_goes_on(stage, old):
    executed()
    assert verify(stage)["entries"] == len(stored_entries())
    reads_back(old)
    ended_runs_stay_ended(old)
    unfinished_runs_resume(old)
    business_keys_hold(old)
    api_keys_hold_and_the_active_record_goes_on(stage)
    assert verify(stage)["entries"] > len(stored_entries())

"""How the files in this folder were made. THEY ARE NEVER MADE AGAIN, nor edited.

They are what a user of format 1 has on disk, so a release that fails on them must be mended, and not they. A new kind
of entry or a new format gets a folder of its own. This program is a record, and need not work with later releases.

It ran as `python -m format1.make` in the folder above, with anvil on the PATH, and with the clock set back to 2024 so
that leases and due times are in the past wherever the tests run. All the keys here are for tests only.
"""

import contextlib
import json
import os
import re
import shutil
import time
from datetime import datetime, timedelta, timezone
from pathlib import Path

import onceward as ow
from chains import CHAIN_ID, Anvil
from format1 import agents, reading
from format1.agents import Declined, mishaps
from onceward import evm
from postgres import Postgres, url
from serving import Server
from stage import PROGRAMS, Interrupt, Stage, beside_a_worker, eventually, interrupted, kinds, result, waits_of

HERE = Path(__file__).resolve().parent
# A workspace's path is stored.
FOLDER = Path("/tmp/onceward-format1")
CHUNKS = {"chat": 4}


def killed(stage, id, agent, at):
    """Drives a run in another process, which is killed in the call `at`."""
    source = f"""
        from format1 import agents
        agents.mishaps[{at!r}] = lambda: world.die_the_first_time({id!r})
        ow.Runtime(lease=1).run({id!r}, agents.{agent})
    """
    assert stage.run(source, PYTHONPATH=os.pathsep.join([str(PROGRAMS), str(HERE.parent)])) is None


def seq_of(rt, id, kind):
    return kinds(rt, id).index(kind)


def finished_runs(stage, rt):
    rt.run("paid", agents.buyer, "A-1")
    rt.run("paid-again", agents.buyer, "A-1")
    rt.run("erased", agents.buyer, "personal")
    stage.cli("erase", "erased", "--reason", "asked to")

    rt.run("regretted", agents.buyer, "B-2")
    rt.get("regretted").revert("reverted", to=seq_of(rt, "regretted", "step.completed"))
    rt.get("reverted").answer(waits_of(rt, "reverted", agents.buyer, "B-2")[0].id, False)
    with contextlib.suppress(ow.Denied):
        rt.run("reverted", agents.buyer, "B-2")

    mishaps["look address"], mishaps["send twice"] = ConnectionError("down"), TimeoutError("no reply")
    with contextlib.suppress(ConnectionError):
        rt.run("retried", agents.mailer, "twice")
    rt.get("retried").settle(waits_of(rt, "retried", agents.mailer, "twice")[0].id, ow.NotHappened())
    rt.run("retried", agents.mailer, "twice")

    waits_of(rt, "cancelled", agents.treasurer)
    rt.get("cancelled").cancel(reason="not needed")

    beside_a_worker(rt, lambda: result(rt.start("taken", agents.mailer, "memo")), agents.mailer, name="worker-1")


def transactions(stage, rt):
    """The first transaction lands, is lost in a reorg and lands again. The second closes its nonce."""
    with Anvil(stage.folder) as node:
        chain = evm.Chain(node.url, chain_id=CHAIN_ID)
        wallet = evm.Wallet(chain, key=node.payer.key.hex(), confirmations=2, poll=0.02)

        def has_landed():
            return stage.sql("SELECT 1 FROM journals WHERE name LIKE 'nonces/%' AND len >= 3")

        def pay_twice():
            first = rt.start("reorged", agents.payer, node.payee, 5)
            eventually(node.pool)
            node.mine()
            eventually(has_landed)
            node.ask("anvil_reorg", 1, [])
            eventually(lambda: "effect.discrepancy" in kinds(rt, "reorged"))
            with node.mining():
                result(first)
                time.sleep(0.5)
                result(rt.start("transferred", agents.payer, node.payee, 10**18))

        beside_a_worker(rt, pay_twice, agents.payer, name="worker-2", dependencies={"wallet": wallet})


def unfinished_runs(stage, rt):
    waits_of(rt, "values", agents.collector, agents.AWKWARD)

    (question,) = waits_of(rt, "question", agents.booker)
    rt.get("question").answer(question.id, {"count": 3}, by="a traveller")
    waits_of(rt, "question", agents.booker)
    rt.get("question").fork("fork", at=seq_of(rt, "question", "step.completed"), result="look trains", effects="live")
    waits_of(rt, "fork", agents.booker)

    waits_of(rt, "approval", agents.treasurer)
    waits_of(rt, "handed-off", agents.triage)

    mishaps["send invoice"] = TimeoutError("no reply")
    waits_of(rt, "doubt", agents.mailer, "invoice")
    killed(stage, "mid-effect", "cashier", at="charge 250")

    rt.start("signal", agents.listener).signal("message", "one", key="first")
    waits_of(rt, "signal", agents.listener)
    rt.get("signal").signal("message", "two")

    mishaps["reply 37"], mishaps["look mood"] = Interrupt(), Interrupt()
    interrupted(rt, "chat", agents.chat)
    interrupted(rt, "chat", agents.chat)
    killed(stage, "mid-map", "surveyor", at="look south")

    waits_of(rt, "parent", agents.planner)
    rt.get("parent").fork("watcher")
    waits_of(rt, "watcher", agents.planner)

    rt.start("queued", agents.mailer.options(queue="post"), "letter")
    rt.start("paused", agents.mailer, "parcel").pause(reason="for review")

    mishaps["look address"] = ConnectionError("down")
    with contextlib.suppress(ConnectionError):
        rt.run("failed", agents.mailer, "card")

    killed(stage, "budget", "capped_author", at="draft 1")
    waits_of(rt, "budget", agents.capped_author)

    waits_of(rt, "desk", agents.scribe)
    waits_of(rt, "race", agents.racer)

    waits_of(rt, "changed", agents.first_reviser)
    assert "diverged" in [wait.kind for wait in waits_of(rt, "changed", agents.reviser)]
    rt.get("changed").resume(keep_recorded=True)
    waits_of(rt, "changed", agents.reviser)

    rt.start("edited", agents.counter).signal("add", 1)
    waits_of(rt, "edited", agents.counter)
    rt.get("edited").signal("add", 2)
    waits_of(rt, "edited", agents.counter)
    rt.get("edited").edit([{"op": "replace", "path": "", "value": 100}], at=seq_of(rt, "edited", "loop.checkpoint"))

    for _ in range(3):
        waits_of(rt, "reconciled", agents.investor)

    mishaps.update({"search maps": ConnectionError("down"), "parse garbage": Declined(400), "send spam": Declined(550)})
    while [wait.name for wait in waits_of(rt, "survivor", agents.survivor)] != ["go"]:
        time.sleep(0.1)

    agents.graph(rt).invoke({"messages": [("user", "Charged twice")]}, agents.THREAD)
    assert not mishaps


def served(stage):
    """Records and API keys. Returns the keys, and the ids of the active record and the erased one."""
    server = Server(stage)
    server.kill()
    server.start()
    principal, performer = server.caller("buyer", owner="shop"), server.caller("courier", owner="post")
    replaced, revoked = server.caller("auditor", "auditor"), server.caller("leaver")
    stage.cli("keys", "revoke", "leaver")
    keys = {"operator": server.operator.key, "buyer": principal.key, "courier": performer.key}
    keys["auditor"] = json.loads(stage.cli("keys", "replace", "auditor", "--json"))["key"]

    # The tags that only TypeScript writes.
    foreign = [{"$": "undefined"}, {"$": "url", "v": "https://example.com/"}, {"$": "int", "v": "7"}]
    foreign += [{"$": "bytes", "v": "AP8=", "of": "Buffer"}, {"$": "map", "v": ["a", 1], "of": "Map"}]
    server.operator.post("/v1/operations/signal", {"run": "values", "name": "foreign", "value": foreign})

    with principal.runtime() as buyer, performer.runtime() as courier:
        asks, does = buyer.records, courier.records
        rule = {"evidence": "/units", "criteria": "/units", "op": "within", "percent": 5}
        asks.publish({"name": "delivery", "gate": "auto", "rules": [rule]})

        terms = {"contract": "delivery", "criteria": {"units": 90}, "performer": "courier"}
        active = asks.declare("Deliver 100 units", ref="order-7", stall_after=timedelta(days=36_500), **terms).id
        asks.amend(active, {"units": 100})
        does.accept(active)
        does.progress(active, "60 units are on the truck", {"$": "is no tag here", "units": 60})
        courier.run("tied", agents.buyer, "A-1")
        does.tie(active, "tied")
        does.completion(does.declare("Load the truck", parent=active).id)
        does.completion(active, {"units": 60})
        does.cancel(active, "the road is closed")
        asks.keep(active, reason="take the ferry")

        judged = asks.declare("Write a report", performer="courier").id
        does.accept(judged)
        asks.activate(judged)
        asks.verdict(
            judged, "accept", completion=does.completion(judged, {"pages": 3}).completion["seq"], reason="good"
        )

        declined = asks.declare("Move a piano", performer="operator").id
        asks.reassign(declined, "courier", reason="the wrong party")
        does.decline(declined, reason="too heavy")

        soon = datetime.now(timezone.utc) + timedelta(seconds=4)
        expired = asks.declare("Catch the post", deadline=soon, stall_after=1).id
        eventually(lambda: time.sleep(0.3) or "record.expired" in json.dumps(asks.entries(expired)))

        asks.cancel(asks.declare("Paint the shed").id, "it rains")
        erased = asks.declare("Something personal").id
        asks.cancel(erased, "withdrawn")
        stage.cli("erase", erased, "--reason", "asked to")

    assert performer.send("POST", "/v1/contracts", {"name": "errand"}, Idempotency_Key="errand-1").status in (200, 201)
    server.process.terminate()
    assert server.process.wait() == 0
    return {"api_keys": keys, "ended_api_keys": [replaced.key, revoked.key], "active": active, "erased": erased}


def dump(stage):
    """Copies a duplicate of the store, as a copy retires its source."""
    for suffix in ("", ".key"):
        shutil.copy(f"{stage.store}{suffix}", f"duplicate.db{suffix}")
    with Postgres() as postgres:
        stage.cli("copy", "duplicate.db", url(postgres.port), ONCEWARD_KEY_FILE="duplicate.db.key")
        sql = postgres.run("pg_dump", "-p", postgres.port, "--no-owner", "--no-privileges", "-E", "UTF8").stdout
    # Not every psql has these two commands.
    sql = re.sub(r"(?m)^\\(un)?restrict .*\n", "", sql)
    return re.sub(r"(?m)^(-- Dumped .*) \(.*\)$", r"\1", sql)


def main():
    assert not (HERE / "ledger.db").exists(), "the files are never made again"
    os.environ["ONCEWARD_ACTOR"] = "tester"
    FOLDER.mkdir()
    os.chdir(FOLDER)
    with Stage(FOLDER) as stage:
        with ow.Runtime(stage.store, grace=0.4) as rt:
            finished_runs(stage, rt)
            transactions(stage, rt)
            stage.cli("hold", "--reason", "a drill")
            stage.cli("release")
            stage.cli("webhooks", "add", "chat", "https://hooks.invalid/onceward", "--type", "run.question")
            stage.cli("webhooks", "remove", "chat")
            unfinished_runs(stage, rt)
        Path("early.seal").write_text(stage.cli("seal"), encoding="utf-8")
        first_key = json.loads(stage.cli("seal", "--json"))["public_key"]
        stage.cli("rotate")
        facts = served(stage)
        with ow.Runtime(stage.store) as rt:
            waits_of(rt, "values", agents.collector, agents.AWKWARD)
            contents = reading.contents(rt, CHUNKS)
        Path("kept.seal").write_text(stage.cli("seal"), encoding="utf-8")
        last_key = json.loads(stage.cli("seal", "--json"))["public_key"]
        stage.cli("export", "--out", "ledger.bundle")
        assert not Path("ledger.db-wal").exists()
        Path("ledger.sql").write_text(dump(stage), encoding="utf-8")

    events = (HERE.parents[3] / "crates/onceward-core/src/event.rs").read_text()
    facts |= {"public_keys": [first_key, last_key], "chunks": CHUNKS}
    facts["kinds"] = sorted(re.findall(r'(?m)^    "(\w+\.\w+)" => ', events))
    missing = set(facts["kinds"]) - {signed[6] for signed, _ in reading.entries_of(Path("ledger.bundle").read_bytes())}
    assert not missing, missing
    Path("facts.json").write_text(json.dumps(facts, indent=2) + "\n")
    lines = (f"{json.dumps(name)}:{json.dumps(it, separators=(',', ':'))}" for name, it in contents.items())
    Path("contents.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    for pattern in ("ledger.db", "ledger.db.key", "ledger.bundle", "ledger.sql", "*.seal", "*.json"):
        for file in FOLDER.glob(pattern):
            shutil.copyfile(file, HERE / file.name)
    shutil.rmtree(FOLDER)


if __name__ == "__main__":
    main()

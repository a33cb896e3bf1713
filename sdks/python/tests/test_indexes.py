"""`verify` checks the unsigned indexes, which lists and workers go by, against the signed journals."""

import contextlib
import json
import sys
import threading
from datetime import datetime, timedelta, timezone

import pytest

import onceward as ow
from serving import Server
from stage import waits_of


@ow.effect
def pay() -> None:
    raise TimeoutError


def fail():
    raise ValueError("no")


failing = ow.agent(name="failing")(fail)
doubter = ow.agent(name="doubter")(lambda: pay())
parent = ow.agent(name="parent")(lambda: ow.spawn(failing))


def of(run):
    return f"journal = (SELECT id FROM @journals WHERE name = 'run/{run}')"


# Each edit, and what `verify` must then name. `@` stands for the schema, and `LEASE` for SQLite's column of holders.
EDITS = [
    (f"UPDATE @runs SET status = 'completed' WHERE {of('failed')}", "status of run/failed"),
    (f"UPDATE @runs SET waits = '[]' WHERE {of('doubt')}", "waits of run/doubt"),
    (f"UPDATE @runs SET agent = 'other' WHERE {of('queued')}", "agent of run/queued"),
    (f"UPDATE @runs SET queue = 'nowhere' WHERE {of('queued')}", "queue of run/queued"),
    (f"UPDATE @runs SET starter = 'eve' WHERE {of('failed')}", "starter of run/failed"),
    ("UPDATE @runs SET root = NULL", "root of run/parent."),
    (f"""UPDATE @runs SET spent = '{{"usd":"9.00"}}' WHERE {of("failed")}""", "spending of run/failed"),
    (f"UPDATE @runs SET due_ms = NULL WHERE {of('queued')}", "due time of run/queued"),
    (f"UPDATE @runs SET due_ms = due_ms + 86400000 WHERE {of('queued')}", "due time of run/queued"),
    (f"UPDATE @runs SET LEASE expires_ms = 9000000000000 WHERE {of('queued')}", "lease of run/queued"),
    (f"DELETE FROM @runs WHERE {of('failed')}", "status of run/failed it has nothing"),
    (f"UPDATE @runs SET journal = -1 WHERE {of('failed')}", "number -1, which does not exist"),
    (
        f"UPDATE @runs SET journal = (SELECT id FROM @journals WHERE name = 'run/erased') WHERE {of('failed')}",
        "status of run/erased",
    ),
    ("UPDATE @records SET status = 'FULFILLED'", "status of record/"),
    ("UPDATE @records SET performer_due = NULL", "performer's turn of record/"),
    ("UPDATE @records SET expires_ms = 1", "expiry of record/"),
    ("DELETE FROM @records", "status of record/"),
    ("UPDATE @incidents SET time_ms = 0", "incidents of run/doubt"),
    ("UPDATE @journals SET updated_ms = 0 WHERE name = 'run/failed'", "last change of run/failed"),
    ("UPDATE @journals SET erased = TRUE WHERE name = 'run/failed'", "run/failed"),
]


def fill(rt, stage):
    for id in ("erased", "failed"):
        with pytest.raises(ValueError, match="no"):
            rt.run(id, failing)
    stage.cli("erase", "erased", "--reason", "asked")
    rt.start("queued", failing)
    waits_of(rt, "doubt", doubter)
    rt.run("parent", parent)
    rt.records.declare("Deliver", deadline=datetime.now(timezone.utc) + timedelta(days=1))


@pytest.mark.parametrize("database", ["sqlite", "postgres"])
def test_any_edit_to_an_index_fails_verification(request, stage, database):
    postgres = request.getfixturevalue("postgres") if database == "postgres" else None
    if postgres:
        stage.store = postgres.store(schema="edited_indexes")

    def sql(script):
        if postgres:
            return postgres.sql(script.replace("@", "edited_indexes.").replace("LEASE", ""))
        source = "import sqlite3, sys; sqlite3.connect(sys.argv[1]).executescript(sys.argv[2]); print(0)"
        return stage.finish(
            stage.spawn(
                sys.executable,
                "-c",
                source,
                stage.store,
                script.replace("@", "").replace("LEASE", "holder = 'remote',"),
            )
        )

    with ow.Runtime(stage.store) as rt:
        fill(rt, stage)
    server = Server(stage)
    assert "lists and queues agree" in stage.cli("verify")
    tables = ("runs", "records")
    sql(
        "; ".join(
            f"CREATE TABLE @kept_{table} AS SELECT * FROM @{table}" for table in (*tables, "incidents", "journals")
        )
    )
    restore = [f"DELETE FROM @{table}; INSERT INTO @{table} SELECT * FROM @kept_{table}" for table in tables]
    restore.append("UPDATE @incidents SET time_ms = (SELECT time_ms FROM @kept_incidents k WHERE k.id = incidents.id)")
    restore.append(
        "UPDATE @journals SET (updated_ms, erased) = (SELECT updated_ms, erased FROM @kept_journals k "
        "WHERE k.id = journals.id) WHERE name = 'run/failed'"
    )
    for edit, named in EDITS:
        sql("; ".join([*restore, edit]))
        reply = server.operator.send("POST", "/v1/operations/verify")
        assert reply.status != 200 and named in reply["detail"], (edit, reply.text)
    sql("; ".join([*restore, EDITS[0][0]]))
    for env in ({}, server.operator.env):
        assert "it has `completed`, where the signed entries give `failed`" in stage.cli("verify", code=1, **env)
    sql("; ".join(restore))
    stage.cli("verify")


def test_a_backup_has_its_indexes_made_afresh_as_the_refusal_says(rt, stage):
    fill(rt, stage)
    stage.sql("UPDATE runs SET status = 'completed'"), stage.sql("DELETE FROM incidents")
    assert "onceward backup" in stage.cli("verify", code=1)
    stage.cli("backup", "--out", copy := stage.folder / "copy.db")
    env = {"ONCEWARD_STORE": str(copy), "ONCEWARD_KEY_FILE": str(next(stage.folder.glob("*.key")))}
    stage.cli("verify", **env)
    assert {run["id"]: run["status"] for run in json.loads(stage.cli("ls", "--json", **env))["runs"]}[
        "failed"
    ] == "failed"


@pytest.mark.parametrize("database", ["sqlite", "postgres"])
def test_there_is_no_false_alarm_while_others_write_and_erase(request, stage, database):
    if database == "postgres":
        stage.store = request.getfixturevalue("postgres").store()
    server, stop, made = Server(stage), threading.Event(), []
    asker = ow.agent(name="asker")(lambda: ow.ask("go", answer=bool))

    def write():
        with ow.Runtime(stage.store, grace=0.01) as rt:
            while not stop.is_set():
                id = f"r{len(made)}"
                (wait,) = waits_of(rt, id, asker)
                rt.get(id).answer(wait.id, True)
                rt.run(id, asker)
                rt.records.completion(rt.records.declare("Deliver").id)
                if len(made) % 3 == 0:
                    server.operator.send("POST", "/v1/operations/erase", {"ids": [id], "reason": "asked"})
                made.append(id)

    with contextlib.ExitStack() as ending:
        (writer := threading.Thread(target=write)).start()
        ending.callback(writer.join), ending.callback(stop.set)
        while len(made) < 8:
            assert writer.is_alive()
            server.operator.post("/v1/operations/verify_index")

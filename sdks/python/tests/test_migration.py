"""Migrating stores of format 1. `test_format1.py` checks that their work then goes on."""

import itertools
import json
import shutil
import subprocess
import sys

import pytest

import onceward as ow
from disk import Disk
from postgres import AS_USER, PASSWORD, Bouncer, program, url
from stage import PROGRAMS, eventually
from test_format1 import FILES, stored_entries, verify

FORMAT = 2
done = ow.agent(name="done")(lambda: "done")
databases = (f"migrating_{number}" for number in itertools.count())


@pytest.fixture(autouse=True)
def key(tmp_path, monkeypatch, no_settings_from_outside):
    monkeypatch.setenv("ONCEWARD_KEY_FILE", str(shutil.copyfile(FILES / "ledger.db.key", tmp_path / "notary.key")))


class OldFile:
    def __init__(self, stage):
        self.stage = stage
        stage.store.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(FILES / "ledger.db", stage.store)

    def format(self):
        return self.stage.sql("PRAGMA user_version")[0][0]

    def set_format(self, number):
        self.stage.sql(f"PRAGMA user_version = {number}")

    def tables(self):
        return self.stage.sql("SELECT type, name, sql FROM sqlite_schema ORDER BY name")

    def start_afresh(self):
        self.stage.store = self.stage.folder / "new.db"
        self.stage.cli("start-afresh")


class OldDatabase:
    def __init__(self, stage, postgres):
        self.stage, self.postgres, self.name = stage, postgres, next(databases)
        postgres.sql(f"CREATE DATABASE {self.name}")
        dump = postgres.write(f"{self.name}.sql", (FILES / "ledger.sql").read_text())
        self.run("psql", "-X1", "-v", "ON_ERROR_STOP=1", "-f", dump)
        stage.store = url(postgres.port, database=self.name)

    def run(self, name, *args, **options):
        return self.postgres.run(name, "-p", self.postgres.port, "-d", self.name, *args, **options)

    def sql(self, statement):
        return self.run("psql", "-XAtq", "-c", statement).stdout.strip()

    def session(self, statements):
        """A connection that has been sent `statements`, and stays open until its input is closed."""
        command = [program("psql"), "-p", str(self.postgres.port), "-d", self.name, "-XAtq"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        process = subprocess.Popen(command, cwd=self.postgres.folder, env=self.postgres.env, **pipes, **AS_USER)
        self.stage.enter_context(process)
        self.stage.callback(process.kill)
        print(statements, file=process.stdin, flush=True)
        return process

    def waiting(self, count=1):
        """The processes that wait for a lock, once there are so many."""
        sql = f"SELECT pid FROM pg_stat_activity WHERE wait_event_type = 'Lock' AND datname = '{self.name}'"
        return eventually(lambda: len(pids := self.sql(sql).split()) == count and pids)

    def format(self):
        return int(self.sql("SELECT version FROM onceward.onceward"))

    def set_format(self, number):
        self.sql(f"UPDATE onceward.onceward SET version = {number}")

    def tables(self):
        return [line for line in self.run("pg_dump", "--schema-only").stdout.splitlines() if not line.startswith("\\")]

    def start_afresh(self):
        self.sql("DROP SCHEMA onceward CASCADE")
        self.stage.cli("start-afresh")


@pytest.fixture
def database(stage, postgres):
    return OldDatabase(stage, postgres)


@pytest.fixture(params=["sqlite", "postgres"])
def old(request, stage):
    return OldFile(stage) if request.param == "sqlite" else request.getfixturevalue("database")


def is_whole(stage):
    return verify(stage)["entries"] == len(stored_entries())


def test_processes_that_race_to_migrate_leave_the_tables_of_a_new_store(stage, old):
    source = """
        world.note("ready")
        world.wait_for("ready", 5)
        world.tell(lambda: ow.Runtime().get("paid").status)
    """
    assert [stage.finish(racer) for racer in [stage.start(source) for _ in range(5)]] == [{"result": "completed"}] * 5
    assert old.format() == FORMAT and is_whole(stage)
    migrated = old.tables()
    old.start_afresh()
    assert old.tables() == migrated


def test_looking_at_a_store_backing_it_up_and_checking_a_deploy_do_not_migrate_it(stage, old):
    for command in ["ls", "show question --tree", "log paid", "stream paid", "diff paid fork", "workers", "seal"]:
        stage.cli(*command.split())
    stage.cli("export", "--out", "all.bundle")
    assert json.loads(stage.cli("backup", "--out", "backup.db", "--json"))["verified"]["entries"] == len(
        stored_entries()
    )
    deploy = "import onceward as ow; from format1 import agents; ow.Runtime().run('any', agents.buyer, 'any')"
    stage.cli("replay", "paid", "--", sys.executable, "-c", deploy, PYTHONPATH=str(FILES.parent))
    assert is_whole(stage) and old.format() == 1
    stage.cli("migrate")
    assert is_whole(stage) and old.format() == FORMAT


def test_a_later_migration_stops_a_process_of_this_release_that_has_the_store_open(stage, old):
    paid = []

    @ow.agent
    def payer():
        old.set_format(FORMAT + 1)
        ow.effect(name="pay")(lambda: paid.append(1))()

    with ow.Runtime(stage.store) as rt, pytest.raises(ow.StoreError, match="upgrade Onceward") as refused:
        rt.run("r", payer)
    assert (refused.value.code, paid) == ("newer_format", [])


def test_the_first_release_finds_that_a_migrated_file_takes_no_writes(stage):
    OldFile(stage)
    # It reads this in each transaction, and writes only if there is no row.
    check = "SELECT attempt, target, final FROM retirement"
    assert stage.sql(check) == []
    stage.cli("migrate")
    ((_, message, is_final),) = stage.sql(check)
    assert is_final and "upgrade Onceward" in message


def test_a_retired_file_stays_retired(stage):
    OldFile(stage)
    stage.sql("INSERT INTO retirement VALUES (7, 'postgres://db/app', TRUE)")
    assert "now in postgres://db/app" in stage.cli("keys", "create", "new", code=1)


@pytest.mark.skipif(sys.platform != "linux", reason="the model disk needs LD_PRELOAD and /proc")
def test_a_file_survives_a_kill_at_each_sync_of_its_migration(tmp_path):
    shim = tmp_path / "syncs.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", shim, PROGRAMS / "syncs.c"], check=True)
    for sync in itertools.count(1):
        (folder := tmp_path / str(sync)).mkdir()
        with Disk(folder, shim) as disk:
            OldFile(disk)
            disk.kills = lambda path, disk=disk, sync=sync: disk.syncs == sync
            if disk.run("ow.Runtime().close(); print(0)") is not None:
                break
            with ow.Runtime(disk.store) as rt:
                assert rt.get("paid").status == "completed" and rt.run("new", done) == "done"
    assert sync > 3


class TestPostgres:
    # The statements with which the first release commits and claims.
    GROW = """SELECT onceward.grow(ARRAY[name], ARRAY[len], ARRAY[term], '{1}', '{1}', '{old}', '{old}'),
                  onceward.durably()
              FROM (VALUES ('run/question', {len}::bigint, {term}::bigint)) AS given (name, len, term);"""
    CLAIM = "SELECT onceward.claim('{post}', '{mailer}', NULL, NULL, 1, 9e15::bigint, 9e15::bigint)"

    def lock(self, database, table):
        """Has a migration wait when it comes to `table`."""
        session = database.session(f"BEGIN; SELECT 'locked' FROM onceward.{table} LIMIT 1;")
        assert session.stdout.readline() == "locked\n"
        return session

    def test_the_first_release_cannot_write_even_with_a_commit_that_had_set_out(self, stage, database):
        length = "SELECT len FROM onceward.journals WHERE name = '{}'".format
        grow = self.GROW.replace("{len}", database.sql(length("run/question")))
        grow = grow.replace("{term}", database.sql(length("ledger")))
        lock, migration = self.lock(database, "runs"), stage.command("migrate", "--json")
        database.waiting()
        # The first statement has the connection compile the function as it was.
        writer = database.session(f"SELECT onceward.durably(); {grow}")
        database.waiting(2)
        lock.communicate()
        assert stage.finish(migration) == {"migrated": True}
        assert "upgrade Onceward" in writer.communicate()[1] and is_whole(stage)
        assert "upgrade Onceward" in database.run("psql", "-c", self.CLAIM, check=False).stderr

    def test_a_migration_that_is_killed_half_way_leaves_the_store_as_it_was(self, stage, database):
        before = database.tables()
        lock, migration = self.lock(database, "runs"), stage.command("migrate")
        (backend,) = database.waiting()
        migration.kill()
        migration.wait()
        database.sql(f"SELECT pg_terminate_backend({backend})")
        eventually(lambda: not database.sql(f"SELECT pid FROM pg_stat_activity WHERE pid = {backend}"))
        lock.communicate()
        assert (database.format(), database.tables()) == (1, before)
        with Bouncer(database.postgres) as bouncer, ow.Runtime(url(bouncer.port, database=database.name)) as rt:
            assert is_whole(stage) and rt.run("new", done) == "done"

    def test_a_user_who_may_not_alter_the_schema_is_told_who_can_and_needs_no_new_rights(self, stage, database):
        database.sql(
            f"CREATE ROLE clerk LOGIN PASSWORD '{PASSWORD}'; GRANT USAGE ON SCHEMA onceward TO clerk;"
            "GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA onceward TO clerk"
        )
        clerk = url(database.postgres.port, user="clerk", database=database.name)
        with pytest.raises(ow.StoreError, match="`onceward migrate` once, as the user that owns"):
            ow.Runtime(clerk)
        assert "paid" in stage.cli("ls", "--limit", "100", "--store", clerk) and database.format() == 1
        stage.cli("migrate")
        with ow.Runtime(clerk) as rt:
            assert rt.run("new", done) == "done"

"""A store that is lost, is looked for in another place, or has gone back in time never repeats an effect."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import onceward as ow
from postgres import Bouncer, url
from stage import PATIENCE, eventually, waits_of

REFUND = """
    import os, sys

    pay = ow.effect(name="pay", once=lambda order: order)(lambda order: world.note(os.environ["BANK"], order))
    refund = ow.agent(name="refund")(lambda order: pay(order))

    def main():
        with ow.Runtime() as rt:
            rt.run(sys.argv[1], refund, sys.argv[1])
            if sys.argv[2:]:
                os.kill(os.getpid(), 9)

    world.tell(main)
"""
PAID, HELD = {"result": None}, {"waits": ["held"]}


@pytest.fixture(autouse=True)
def bank(stage, monkeypatch):
    monkeypatch.setenv("BANK", str(stage.folder / "paid"))


def beside(store, suffix):
    return Path(f"{store}{suffix}")


def remedy(told):
    """The arguments of the command that a refusal gives."""
    assert told["code"] == "store_lost", told
    return shlex.split(re.search(r"`onceward (start-afresh.*)`", told["message"])[1])


class TestTheDefaultStore:
    @pytest.fixture
    def run(self, stage):
        """Runs a command in one of the stage's folders, with no store named."""

        def run(*command, cwd):
            (stage.folder / cwd).mkdir(parents=True, exist_ok=True)
            shell = ["sh", "-c", 'cd "$0" && exec "$@"', cwd, *command]
            printed, complaints = stage.spawn(*shell, ONCEWARD_STORE="").communicate(timeout=PATIENCE)
            assert printed, complaints
            return json.loads(printed)

        return run

    @pytest.fixture
    def refund(self, stage, run):
        def refund(script, cwd):
            (script := stage.folder / script).parent.mkdir(parents=True, exist_ok=True)
            script.write_text("import onceward as ow, world\n" + textwrap.dedent(REFUND))
            return run(sys.executable, script, "order", cwd=cwd)

        return refund

    @pytest.fixture
    def project(self, stage):
        (stage.folder / "app").mkdir()
        (stage.folder / "app/pyproject.toml").touch()
        return stage.folder / "app"

    def stores(self, stage):
        found = stage.folder.glob("**/.onceward/ledger.db")
        return sorted(str(it.parents[1].relative_to(stage.folder)) for it in found if not it.is_symlink())

    @pytest.mark.parametrize("marker", [".git", "pyproject.toml", "package.json", "Cargo.toml"])
    def test_each_marker_makes_a_folder_the_root(self, stage, project, marker, monkeypatch):
        (project / "pyproject.toml").rename(project / marker)
        (project / "src").mkdir()
        monkeypatch.chdir(project / "src")
        monkeypatch.delattr(sys.modules["__main__"], "__file__", raising=False)
        ow.Runtime().close()
        assert self.stores(stage) == ["app"]

    def test_it_is_made_at_the_root_and_found_from_anywhere(self, stage, run, refund, project):
        assert [refund("app/src/pay.py", cwd) for cwd in ("app/src/deep", "app", "elsewhere")] == [PAID] * 3
        assert (stage.notes("paid"), self.stores(stage)) == (["order"], ["app"])
        assert len(run(sys.executable, "-m", "onceward", "ls", "--json", cwd="app/docs")["runs"]) == 1

    def test_a_script_that_was_first_run_from_elsewhere_finds_that_store_again(self, stage, refund):
        assert [refund("scripts/pay.py", cwd) for cwd in ("data", "scripts", "home")] == [PAID] * 3
        assert refund("next-release/pay.py", "data") == PAID
        assert (stage.notes("paid"), self.stores(stage)) == (["order"], ["data"])
        shutil.rmtree(stage.folder / "data")
        stage.cli(*remedy(refund("scripts/pay.py", "home")))
        assert stage.notes("paid") == ["order"] and refund("scripts/pay.py", "home") == PAID

    def test_a_project_that_was_first_run_from_a_temporary_folder_keeps_its_store(self, stage, run, refund, project):
        assert refund("app/pay.py", "temporary") == PAID
        assert len(run(sys.executable, "-m", "onceward", "ls", "--json", cwd="temporary")["runs"]) == 1
        shutil.rmtree(stage.folder / "temporary")
        project.rename(stage.folder / "moved")
        assert refund("moved/pay.py", "moved") == PAID
        assert (stage.notes("paid"), self.stores(stage)) == (["order"], ["moved"])

    def test_it_is_not_looked_for_above_the_root(self, stage, refund, project):
        ow.Runtime(stage.folder / ".onceward/ledger.db").close()
        assert refund("app/pay.py", "app") == refund("loose/pay.py", "loose") == PAID
        assert self.stores(stage) == [".", "app", "loose"]

    def test_one_that_is_in_a_subfolder_is_found_from_there_unless_there_are_two(self, stage, refund, project):
        stage.store = project / "src/.onceward/ledger.db"
        assert stage.run(REFUND, "order") == refund("app/pay.py", "app/src") == PAID
        assert self.stores(stage) == ["app/src"]
        ow.Runtime(other := project / ".onceward/ledger.db").close()
        told = refund("app/pay.py", "app/src")
        assert told["code"] == "store_refused" and f"both {stage.store} and {other}" in told["message"]
        assert stage.notes("paid") == ["order"]

    @pytest.mark.parametrize("script", ["venv/bin/tool", "venv/lib/python3.12/site-packages/tool/__main__.py"])
    def test_an_installed_script_does_not_tie_projects_together(self, stage, refund, project, script):
        (project / "venv/lib/python3.12").mkdir(parents=True)
        assert refund(f"app/{script}", "one") == refund(f"app/{script}", "two") == PAID
        assert self.stores(stage) == ["one", "two"] and not (project / ".onceward").exists()

    def test_another_users_is_refused(self, stage, refund, project):
        (store := project / ".onceward/ledger.db").parent.mkdir()
        if os.geteuid() == 0:
            ow.Runtime(store).close()
            os.chown(store, 65534, 65534)
        else:
            store.symlink_to("/etc/passwd")
        assert "another user's" in refund("app/pay.py", "app")["message"] and not stage.notes("paid")

    def test_one_that_is_deleted_is_missed_from_a_subfolder(self, stage, run, refund, project):
        assert refund("app/pay.py", "app") == PAID
        (project / ".onceward/ledger.db").unlink()
        assert remedy(refund("app/pay.py", "app/src")) == ["start-afresh"] and stage.notes("paid") == ["order"]
        run(sys.executable, "-m", "onceward", "start-afresh", "--json", cwd="app/src")
        assert refund("app/pay.py", "app/src") == PAID and self.stores(stage) == ["app"]


class TestSqlite:
    @pytest.mark.parametrize(
        ("lose", "also_gone"),
        [(Path.unlink, ".key"), (lambda store: store.write_bytes(b""), "-seen")],
        ids=["deleted", "emptied"],
    )
    def test_a_lost_file_is_refused_until_somebody_starts_afresh(self, stage, lose, also_gone):
        assert stage.run(REFUND, "order") == PAID
        assert "has a ledger" in stage.cli("start-afresh", code=1)
        lose(stage.store)
        beside(stage.store, also_gone).unlink()
        command = remedy(stage.run(REFUND, "order"))
        assert "start-afresh" in stage.cli("keys", "create", "k", code=1) and stage.notes("paid") == ["order"]
        stage.cli(*command, ONCEWARD_STORE="")
        assert stage.run(REFUND, "order") == PAID and stage.notes("paid") == ["order"] * 2

    @pytest.mark.parametrize("also_gone", ["-shm", "-seen"])
    def test_a_log_that_is_lost_after_a_kill_holds_effects_until_a_release(self, stage, also_gone):
        assert stage.run(REFUND, "first") == PAID and stage.run(REFUND, "second", "kill") is None
        for suffix in ("-wal", also_gone):
            beside(stage.store, suffix).unlink()
        stage.cli("ls")
        assert stage.run(REFUND, "second") == HELD and "gone back in time" in stage.cli("show", "second")
        stage.cli("cancel", "second")
        stage.cli("release")
        assert stage.run(REFUND, "third") == PAID and stage.notes("paid") == ["first", "second", "third"]

    def copy(self, stage, *suffixes):
        (copy := stage.folder / "copy/ledger.db").parent.mkdir()
        for suffix in ("", ".key", *suffixes):
            # In another process: closing the file in this one would drop SQLite's locks.
            subprocess.run(["cp", beside(stage.store, suffix), beside(copy, suffix)], check=True)
        return str(copy)

    def test_a_copy_of_a_store_in_use_that_leaves_out_the_log_is_held(self, stage):
        pay = ow.effect(name="pay", once=lambda order: order)(lambda order: None)
        refund = ow.agent(name="refund")(lambda order: pay(order))
        with ow.Runtime(stage.store) as rt:
            rt.run("first", refund, "first")
            stage.cli("ls")
            rt.run("second", refund, "second")
            assert stage.run(REFUND, "second", ONCEWARD_STORE=self.copy(stage)) == HELD

    def test_an_older_file_that_is_put_in_its_place_is_held(self, stage):
        assert stage.run(REFUND, "first") == PAID
        older = stage.store.read_bytes()
        assert stage.run(REFUND, "second") == PAID
        stage.store.write_bytes(older)
        assert stage.run(REFUND, "second") == HELD

    @pytest.mark.parametrize("ending", [[], ["kill"]], ids=["closed", "killed"])
    def test_a_store_that_is_moved_whole_goes_on(self, stage, ending):
        stage.run(REFUND, "first", *ending)
        stage.store = self.copy(stage, *["-wal"] * len(ending))
        assert stage.run(REFUND, "first") == stage.run(REFUND, "second") == PAID
        assert stage.notes("paid") == ["first", "second"]

    def test_neither_another_sqlite_nor_a_garbled_witness_after_a_kill_is_taken_for_a_loss(self, stage):
        assert stage.run(REFUND, "first", "kill") is None
        stage.sql("SELECT count(*) FROM runs")
        assert not beside(stage.store, "-wal").exists()
        assert stage.run(REFUND, "second", "kill") is None
        witness = beside(stage.store, "-seen")
        witness.write_text(witness.read_text().replace("run/second", "run/sec0nd"))
        assert stage.run(REFUND, "third") == PAID and stage.notes("paid") == ["first", "second", "third"]


class TestPostgres:
    @pytest.fixture
    def pay(self, stage):
        """Refunds an order in this process."""

        @ow.effect(name="pay", once=lambda order: order)
        def pay(order):
            with (stage.folder / "paid.jsonl").open("a") as bank:
                print(json.dumps(order), file=bank)

        return ow.agent(name="refund")(lambda order: pay(order))

    def test_a_dropped_schema_is_refused_until_somebody_starts_afresh(self, stage, postgres):
        stage.store = postgres.store(schema="dropped")
        assert stage.run(REFUND, "order") == PAID
        postgres.sql("DROP SCHEMA dropped CASCADE")
        command = remedy(stage.run(REFUND, "order"))
        assert stage.notes("paid") == ["order"]
        stage.cli(*command)
        assert stage.run(REFUND, "order") == PAID

    def test_a_machine_that_has_only_the_key_refuses_a_dropped_schema_and_never_writes_to_the_key(
        self, stage, postgres
    ):
        stage.store, key = postgres.store(schema="keyed"), stage.folder / "notary.key"
        assert stage.run(REFUND, "order", ONCEWARD_KEY_FILE=str(key)) == PAID
        container, before = {"ONCEWARD_KEY_FILE": str(key), "XDG_DATA_HOME": "/dev/null/none"}, key.stat()
        postgres.sql("DROP SCHEMA keyed CASCADE")
        stage.cli(*remedy(stage.run(REFUND, "order", **container)), **container)
        assert stage.run(REFUND, "other", **container) == PAID and stage.notes("paid") == ["order", "other"]
        assert (key.stat().st_ino, key.stat().st_mtime_ns) == (before.st_ino, before.st_mtime_ns)

    @pytest.mark.parametrize("opener", ["new", "live"])
    def test_a_restored_dump_is_held_by_a_process_that_never_saw_more(self, stage, postgres, pay, opener, monkeypatch):
        monkeypatch.setenv("ONCEWARD_KEY_FILE", str(stage.folder / "notary.key"))
        stage.store = postgres.store(schema=(schema := f"dumped_{opener}"))
        with ow.Runtime(stage.store) as rt:
            postgres.sql(f"VACUUM (FULL, FREEZE) {schema}.marks")
            rt.run("first", pay, "first")
            postgres.run("pg_dump", "-p", postgres.port, "-n", schema, "-f", f"{schema}.sql")
            assert stage.run(REFUND, "second", XDG_DATA_HOME=str(stage.folder / "another machine")) == PAID
            postgres.sql(f"DROP SCHEMA {schema} CASCADE")
            postgres.run("psql", "-p", postgres.port, "-X1", "-v", "ON_ERROR_STOP=1", "-f", f"{schema}.sql")
            if opener == "live":
                assert "from a dump" in waits_of(rt, "second", pay, "second")[0].detail["reason"]
            assert stage.run(REFUND, "second") == HELD
            stage.cli("cancel", "second")
            stage.cli("release")
            rt.run("third", pay, "third")
        assert stage.notes("paid") == ["first", "second", "third"]

    def test_a_fail_over_holds_the_stores_that_have_lost_a_commit_and_no_other(self, stage, own_postgres, pay):
        """One store loses nothing. Each of the others loses a commit that only one party knows of."""
        database = own_postgres
        whole, ended, idle = (url(database.port, schema=schema) for schema in ("whole", "ended", "idle"))
        bouncer = stage.enter_context(Bouncer(database))
        stores = whole, url(bouncer.port, schema="live"), idle
        unharmed, live, starter = (stage.enter_context(ow.Runtime(store)) for store in stores)
        unharmed.run("before", pay, "before")
        ow.Runtime(ended).close()
        stage.start("ow.Runtime().work(ow.agent(name='job')(lambda: None))", ONCEWARD_STORE=idle)
        database.run("pg_basebackup", "-p", database.port, "-D", "replica", "-N", "--checkpoint=fast")

        live.run("live", pay, "live")
        assert stage.run(REFUND, "ended", ONCEWARD_STORE=ended) == PAID
        job = starter.start("job", ow.agent(name="job")(lambda: None))
        eventually(lambda: job.status == "completed")
        database.crash()
        shutil.rmtree(database.folder / "data")
        (database.folder / "replica").rename(database.folder / "data")
        database.start()

        unharmed.run("after", pay, "after")
        assert "gone back in time" in waits_of(live, "live", pay, "live")[0].detail["reason"]
        assert stage.run(REFUND, "ended", ONCEWARD_STORE=ended) == HELD
        eventually(lambda: database.sql("SELECT len FROM idle.journals WHERE name = 'ledger'") == "2")
        # A process that comes upon the same loss later does not undo the release.
        stage.cli("release", "--store", idle)
        starter.run("released", pay, "released")
        assert stage.notes("paid") == ["before", "live", "ended", "after", "released"]

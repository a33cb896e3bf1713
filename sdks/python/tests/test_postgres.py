"""What is particular to PostgreSQL. What it shares with SQLite is in the store's own suite."""

import asyncio
import contextlib
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta, timezone

import pytest

import onceward as ow
from postgres import PASSWORD, Bouncer, Link, Postgres, free_port, url
from serving import Server
from stage import PATIENCE, eventually, kinds, waits_of
from test_crashes import CALLS, COMMITS, FINISHED

done = ow.agent(name="done")(lambda: "done")


def is_append(request):
    return b".append($1" in request or b".grow($1" in request


def refusal(store, error=ow.StoreError):
    with pytest.raises(error) as raised, ow.Runtime(store) as rt:
        rt.run("r", done)
    assert "hunter2" not in str(raised.value)
    return str(raised.value)


class TestOpening:
    def test_processes_that_race_to_make_a_store_share_one_ledger_and_one_key(self, postgres, stage):
        stage.store = postgres.store(options="-c%20default_transaction_isolation%3Dserializable")
        source = """
            world.note("ready")
            world.wait_for("ready", 6)
            world.tell(ow.Runtime().run, "r", ow.agent(name="a")(lambda: 1))
        """
        assert [stage.finish(racer) for racer in [stage.start(source) for _ in range(6)]] == [{"result": 1}] * 6
        (key,) = (stage.folder / "data/onceward/keys").iterdir()
        assert key.stat().st_mode & 0o777 == 0o600
        key.rename(stage.folder / "moved.key")
        assert "bring it from the machine that made the ledger" in stage.cli("ls", code=1)
        assert "completed" in stage.cli("ls", ONCEWARD_KEY_FILE="moved.key")

    def test_the_usual_variables_and_the_password_file_fill_the_name_in(self, postgres, stage):
        stage.store = "postgresql:///postgres?schema=variables"
        env = {"PGHOST": "127.0.0.1", "PGPORT": str(postgres.port), "PGUSER": "postgres"}
        assert "password missing" in stage.cli("keys", "create", "a", code=1, **env)
        stage.cli("keys", "create", "a", PGPASSWORD=PASSWORD, **env)
        (file := stage.folder / ".pgpass").write_text(f"*:1:*:*:wrong\n*:{postgres.port}:*:postgres:{PASSWORD}\n")
        file.chmod(0o600)
        stage.store = f"host={postgres.folder} port={postgres.port} user=postgres schema=variables"
        assert "agent" in stage.cli("keys", HOME=str(stage.folder))

    def test_a_wrong_name_password_or_right_is_named_and_the_password_is_not(self, postgres):
        postgres.sql(f"CREATE ROLE guest LOGIN PASSWORD '{PASSWORD}'; CREATE SCHEMA mine; CREATE TABLE mine.runs ()")
        assert "password authentication failed" in refusal(url(postgres.port, password="hunter2-wrong"))
        assert 'database "none" does not exist' in refusal(url(postgres.port, database="none"))
        assert "Connection refused" in refusal(url(free_port()))
        assert "does not support TLS" in refusal(postgres.store(sslmode="require"))
        assert "permission denied for database" in refusal(url(postgres.port, user="guest", schema="new"))
        assert "holds other things" in refusal(postgres.store(schema="mine"))
        assert "write / ? %" in refusal(url(postgres.port, password="hunter2/x"), ow.Invalid)
        assert "no postgress:// store" in refusal(url(postgres.port).replace("s:", "ss:", 1), ow.Invalid)

        ow.Runtime(postgres.store(schema="shared")).close()
        guest = url(postgres.port, user="guest", schema="shared")
        postgres.sql("GRANT USAGE ON SCHEMA shared TO guest; GRANT SELECT ON ALL TABLES IN SCHEMA shared TO guest")
        assert "permission denied for table" in refusal(guest)
        postgres.sql("GRANT INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA shared TO guest")
        with ow.Runtime(guest) as rt:
            assert rt.run("r", done) == "done"
        postgres.sql("UPDATE shared.onceward SET version = 99")
        assert "upgrade Onceward" in refusal(guest)

    def test_a_mistyped_name_is_neither_shown_nor_taken_for_a_file(self, postgres, stage):
        place = f"127.0.0.1:{postgres.port}"
        for name in [
            f"Host=127.0.0.1;Port={postgres.port};Password={PASSWORD}",
            f"postgres:{PASSWORD}@{place}/postgres",
            f"app:{PASSWORD}@{place}/postgres",
            f"postgres://{place}/postgres&password={PASSWORD}",
            f"host=127.0.0.1 port={postgres.port} user=postgres,password={PASSWORD}",
        ]:
            refusal(name, ow.Invalid)
        assert "hunter2" not in stage.cli("ls", postgres.store(), code=2)
        ow.Runtime(f"schema=first host=127.0.0.1 port={postgres.port} user=postgres password={PASSWORD}").close()
        assert postgres.sql("SELECT name FROM first.journals") == "ledger"

    def test_the_commands_that_are_shown_have_no_password(self, postgres, stage):
        store = postgres.store()
        with ow.Runtime(store) as rt, pytest.raises(ow.Waiting) as waiting:
            rt.run("r", ow.agent(name="a")(lambda: ow.ask("ok", answer=bool)))
        shown = str(waiting.value) + stage.cli("show", "r", "--store", store) + stage.cli("demo", "--store", store)
        assert "hunter2" not in shown and store.replace(f":{PASSWORD}", "") in shown


class TestCommits:
    def test_a_commit_is_synchronous_whatever_the_database_is_set_to(self, own_postgres):
        own_postgres.crash()
        own_postgres.start(synchronous_commit="off", wal_writer_delay="10s")
        with ow.Runtime(own_postgres.store()) as rt:
            rt.run("r", done)
            own_postgres.crash()
            own_postgres.start(fsync="off")
            assert rt.get("r").status == "completed"
        assert "fsync off" in refusal(own_postgres.store())

    def test_each_commit_of_a_run_may_lose_its_reply(self, postgres, stage):
        appends = []
        with Link(postgres.port) as link:
            link.lose = lambda request: is_append(request) and (appends.append(request) or len(appends) % 2)
            stage.store = url(link.port, schema="lossy", sslmode="disable")
            assert stage.run("shop.py") == FINISHED
            # A `grow` that is sent again finds that it is too late, and leaves it to `append` to say why.
            grown = sum(b".grow(" in request for request in appends[::2])
            assert (stage.notes("executed"), link.lost) == (CALLS, COMMITS + grown)

    def test_a_commit_that_its_replica_lacks_is_not_acknowledged(self, own_postgres):
        paid, waiting = [], "FROM pg_stat_activity WHERE wait_event = 'SyncRep'"
        pay = ow.effect(name="pay")(lambda: paid.append(1))
        store = own_postgres.store(options="-c%20client_min_messages%3Derror")

        @ow.agent
        def payer():
            replica.crash()
            pay()

        def waiting_append():
            # A seal that gets in first waits for the replica too, and the append would wait behind it.
            own_postgres.sql(f"SELECT pg_cancel_backend(pid) {waiting} AND query ~ 'extend'")
            return own_postgres.sql(f"SELECT pid {waiting} AND query ~ 'append|grow'")

        with Postgres(replica_of=own_postgres) as replica, ow.Runtime(store) as rt:
            own_postgres.wait_for_replicas()
            with ThreadPoolExecutor() as pool, contextlib.ExitStack() as finally_:
                running = pool.submit(rt.run, "r", payer)
                finally_.callback(replica.start)
                # Either leaves the intent committed here, and visible to the next try.
                for end in ("pg_cancel_backend", "pg_terminate_backend", "pg_cancel_backend"):
                    pid = eventually(lambda: paid or waiting_append())
                    assert not paid
                    own_postgres.sql(f"SELECT {end}({pid})")
                    eventually(lambda pid=pid: not own_postgres.sql(f"SELECT pid {waiting} AND pid = {pid}"))
            running.result(PATIENCE)
        assert paid == [1]

    def test_a_run_waits_out_an_outage_and_begins_no_effect_in_it(self, own_postgres, stage):
        stage.store = own_postgres.store()
        source = """
            pay = ow.effect(name="pay")(lambda: world.note("paid"))
            @ow.agent
            def payer():
                world.note("begun")
                world.wait_for("down")
                pay()
            world.tell(ow.Runtime(lease=0.5).run, "r", payer)
        """
        server, program = Server(stage), stage.start(source)
        eventually(lambda: stage.notes("begun"))
        own_postgres.crash()
        (stage.folder / "down.jsonl").write_text("true\n")
        assert server.stranger.send("GET", "/healthz").status == 503
        assert "Connection refused" in stage.cli("ls", code=1)
        assert not stage.notes("paid") and program.poll() is None
        own_postgres.start()
        assert (stage.finish(program), stage.notes("paid")) == ({"result": None}, [True])
        eventually(lambda: server.stranger.send("GET", "/healthz").status == 200)

    def test_a_run_outlasts_the_patience_of_its_server(self, own_postgres, stage):
        stage.store = own_postgres.store()
        server, crashes = Server(stage, ONCEWARD_PATIENCE_SECONDS="1"), [own_postgres.crash]
        think = ow.step(name="think")(lambda: crashes.pop()())
        with server.operator.runtime() as rt, ThreadPoolExecutor() as pool:
            running = pool.submit(rt.run, "r", ow.agent(name="a")(lambda: think()))
            assert "Connection refused" in server.process.stderr.readline()
            own_postgres.start()
            assert running.result(PATIENCE) is None


def test_many_runs_and_a_worker_share_a_few_connections_of_a_transaction_pooler(postgres):
    @ow.step
    async def double(n):
        return 2 * n

    @ow.agent
    async def count(n):
        return sum([await double(n + i) for i in range(5)])

    async def main(rt):
        async with rt.aio.worker(count):
            queued = [await rt.aio.start(f"q{n}", count, n) for n in range(20)]
            direct = [rt.aio.run(f"d{n}", count, n) for n in range(20)]
            return await asyncio.gather(*direct, *(run.result() for run in queued))

    with Bouncer(postgres) as bouncer, ow.Runtime(bouncer.store()) as rt:
        assert asyncio.run(main(rt)) == [10 * n + 20 for n in range(20)] * 2


def test_entries_and_deadlines_keep_the_databases_time(postgres):
    with ow.Runtime(postgres.store(schema="ahead")) as rt:
        postgres.sql("ALTER FUNCTION ahead.now_ms RENAME TO true_ms")
        postgres.sql(
            "CREATE FUNCTION ahead.now_ms() RETURNS bigint LANGUAGE sql AS 'SELECT ahead.true_ms() + 86400000'"
        )
        (wait,) = waits_of(rt, "r", ow.agent(name="a")(lambda: ow.ask("ok", answer=bool, timeout=3600)))
        assert rt.get("r").entries()[0].time > datetime.now(timezone.utc) + timedelta(hours=23)
        assert wait.detail["deadline"] / 1000 > time.time() + 24 * 3600


def test_an_entry_that_is_edited_in_the_database_is_noticed(postgres):
    with ow.Runtime(postgres.store(schema="edited")) as rt:
        rt.run("r", done)
        assert kinds(rt)[-1] == "run.completed"
        postgres.sql("UPDATE edited.entries SET payload = payload || 'x'::bytea WHERE seq = 2")
        with pytest.raises(ow.Tampered, match="entry 2 of run/r"):
            rt.run("r", done)

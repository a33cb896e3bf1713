"""A call is never recorded as done while its writes can still be rolled back."""

import asyncio
import contextlib
import sqlite3
import threading
import types

import asyncpg
import psycopg
import psycopg2
import pytest
from sqlalchemy import create_engine, text
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

import onceward as ow
from postgres import url
from stage import kinds, waits_of

INSERT, SELECT = "insert into refunds values ('1042')", "select count(*) from refunds"
REFUSAL = "record wrote through .* in a transaction that it left open.*commit the transaction inside record"


class Base(DeclarativeBase):
    pass


class Refund(Base):
    __tablename__ = "refunds"
    id: Mapped[str] = mapped_column(primary_key=True)


@pytest.fixture
def shop(tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "shop.db")) as db:
        db.execute("create table refunds(id text)")
    return tmp_path / "shop.db"


@pytest.fixture
def engine(shop):
    yield (engine := create_engine(f"sqlite:///{shop}"))
    engine.dispose()


@pytest.fixture
def shop_url(postgres):
    postgres.sql("drop table if exists refunds; create table refunds(id text)")
    return url(postgres.port)


class Database:
    """Connects in the way that a library does, and runs SQL on what that gives."""

    def __init__(self, connect, execute):
        self.connect, self.execute = lambda: contextlib.closing(connect()), execute

    def rows(self):
        with self.connect() as db:
            return self.execute(db, SELECT).fetchone()[0]


def by_cursor(db, sql):
    (cursor := db.cursor()).execute(sql)
    return cursor


@pytest.fixture(params=["Session", "Connection", "sqlite3", "psycopg", "psycopg2"])
def database(request, shop, engine):
    if request.param in ("Session", "Connection"):
        connect = engine.connect if request.param == "Connection" else lambda: Session(engine)
        return Database(connect, lambda db, sql: db.execute(text(sql)))
    if request.param == "sqlite3":
        return Database(lambda: sqlite3.connect(shop), by_cursor)
    address = request.getfixturevalue("shop_url")
    return Database(lambda: (psycopg if request.param == "psycopg" else psycopg2).connect(address), by_cursor)


def support(database, work, paid):
    """An agent that does `work` on a connection of its own, and commits only after an approved payment."""

    @ow.agent
    def agent():
        with database.connect() as db:
            work(db)
            ow.effect(name="pay", approval=True)(lambda: paid.append(1))()
            db.commit()

    return agent


def approved(rt, agent):
    (question,) = waits_of(rt, "r", agent)
    rt.get("r").answer(question.id, True)
    rt.run("r", agent)


def test_an_effect_that_leaves_its_write_uncommitted_is_not_recorded_as_done(rt, database):
    @ow.effect(ignore="db")
    def record(db):
        database.execute(db, INSERT)

    agent = support(database, record, paid := [])
    with pytest.raises(ow.Invalid, match=REFUSAL):
        rt.run("r", agent)
    assert [wait.kind for wait in waits_of(rt, "r", agent)] == ["doubt"]
    assert (database.rows(), paid) == (0, []) and "effect.completed" not in kinds(rt)


def test_an_effect_may_commit_for_itself_and_then_read(rt, database):
    @ow.effect(ignore="db")
    def record(db):
        database.execute(db, INSERT)
        db.commit()
        if isinstance(db, sqlite3.Connection):
            db.execute("begin")
        return database.execute(db, SELECT).fetchone()[0]

    approved(rt, support(database, lambda db: [database.execute(db, SELECT).fetchone(), record(db)], paid := []))
    assert (database.rows(), paid) == (1, [1])


def test_an_effect_may_read_in_a_transaction_in_which_the_agent_writes(rt, database):
    count = ow.effect(name="count", ignore="db")(lambda db: database.execute(db, SELECT).fetchone()[0])
    approved(rt, support(database, lambda db: [database.execute(db, INSERT), count(db)], paid := []))
    assert (database.rows(), paid) == (1, [1])


def test_an_effect_may_change_a_row_that_it_is_given_and_commit(rt, engine):
    @ow.effect(ignore=["db", "row"])
    def rename(db, row):
        row.id = "1043"
        db.commit()

    @ow.agent
    def agent():
        with Session(engine) as db:
            db.add(row := Refund(id="1042"))
            rename(db, row)
            return row.id

    assert rt.run("r", agent) == "1043"


class Repository:
    def __init__(self, db):
        self._db = db

    @ow.step(ignore="self")
    def record(self):
        self._db.add(Refund(id="1042"))


def test_a_step_may_not_leave_a_row_waiting_in_a_session(rt, engine):
    database = Database(lambda: Session(engine), None)
    with pytest.raises(ow.Invalid, match=REFUSAL):
        rt.run("r", support(database, lambda db: Repository(db).record(), []))
    assert "step.completed" not in kinds(rt)


@pytest.mark.parametrize("database", ["Session", "sqlite3"], indirect=True)
def test_a_connection_that_the_effect_has_captured_is_noticed_too(rt, database):
    with pytest.raises(ow.Invalid, match=REFUSAL):
        work = lambda db: ow.effect(name="record")(lambda: bool(database.execute(db, INSERT)))()  # noqa: E731
        rt.run("r", support(database, work, []))


def test_a_connection_that_an_effect_reaches_through_a_helper_and_a_module_is_noticed(rt, shop):
    module = types.ModuleType("shop_db")

    def save():
        module.connection.execute(INSERT)

    def work(db):
        module.connection = db
        ow.effect(name="record")(lambda: save())()

    with pytest.raises(ow.Invalid, match=REFUSAL):
        rt.run("r", support(Database(lambda: sqlite3.connect(shop), by_cursor), work, []))


@pytest.mark.parametrize("keeps_one", [False, True])
def test_a_write_that_was_rolled_back_to_a_savepoint_does_not_count(rt, engine, keeps_one):
    @ow.step(ignore="db")
    def record(db):
        if keeps_one:
            db.execute(text(INSERT))
        with contextlib.suppress(ValueError), db.begin_nested():
            db.execute(text(INSERT))
            raise ValueError

    with pytest.raises(ow.Invalid, match=REFUSAL) if keeps_one else contextlib.nullcontext():
        approved(rt, support(Database(lambda: Session(engine), None), record, []))


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_a_step_may_write_to_a_temporary_table_or_to_a_database_that_it_throws_away(rt, shop):
    @ow.step(ignore="db")
    def count(db):
        db.execute("create temp table picked(id)")
        db.execute("insert into picked values (1)")
        scratch = create_engine("sqlite://").connect()
        for statement in ("create table refunds(id)", INSERT):
            scratch.execute(text(statement))
        return scratch.scalar(text(SELECT))

    with contextlib.closing(sqlite3.connect(shop)) as db:
        assert rt.run("r", ow.agent(name="a")(lambda: count(db))) == 1


@pytest.mark.parametrize("database", ["psycopg", "psycopg2"], indirect=True)
def test_looking_at_a_connection_loses_none_of_another_threads_writes(rt, database):
    written, stop = [], threading.Event()
    read = ow.step(name="read", ignore="db")(lambda db, number: number)

    def write(db):
        while not stop.is_set():
            written.append(database.execute(db, INSERT).rowcount)
            if len(written) % 5 == 0:
                db.commit()
            stop.wait(0.0003)
        db.commit()

    with database.connect() as db:
        (writer := threading.Thread(target=write, args=[db])).start()
        try:
            # The other thread's writes may be taken for the step's.
            with contextlib.suppress(ow.Invalid):
                rt.run("r", ow.agent(name="a")(lambda: [read(db, number) for number in range(15)]))
        finally:
            stop.set()
            writer.join()
    assert database.rows() == len(written) > 0


def test_a_connection_in_autocommit_has_nothing_to_roll_back(rt, engine):
    connect = engine.execution_options(isolation_level="AUTOCOMMIT").connect
    database = Database(connect, lambda db, sql: db.execute(text(sql)))
    record = ow.effect(name="record", ignore="db")(lambda db: database.execute(db, INSERT).rowcount)
    approved(rt, support(database, record, []))
    assert database.rows() == 1


def test_threads_may_share_a_connection_on_which_each_commits(rt, shop):
    lock = threading.Lock()

    @ow.effect(ignore="db")
    def record(db, number):
        with lock, db:
            db.execute(INSERT)

    with contextlib.closing(sqlite3.connect(shop, check_same_thread=False)) as db:
        rt.run("r", ow.agent(name="a")(lambda: ow.map(lambda number: record(db, number), range(16))))
        assert db.execute(SELECT).fetchone() == (16,)


@pytest.mark.parametrize("library", ["SQLAlchemy", "psycopg"])
def test_an_async_effect_must_commit_for_itself(rt, request, shop, library):
    address = request.getfixturevalue("shop_url") if library == "psycopg" else None

    @ow.effect(ignore="db")
    async def record(db, commits):
        await db.execute(INSERT if address else text(INSERT))
        if commits:
            await db.commit()

    @ow.agent
    async def agent(commits):
        engine = create_async_engine(f"sqlite+aiosqlite:///{shop}")
        db = await psycopg.AsyncConnection.connect(address) if address else AsyncSession(engine)
        try:
            await record(db, commits)
        finally:
            await db.close()
            await engine.dispose()

    rt.run("commits", agent, True)
    with pytest.raises(ow.Invalid, match=REFUSAL):
        rt.run("r", agent, False)


def test_an_effect_may_not_write_in_an_atomic_block_of_the_agents(stage, shop):
    program = f"""
        import django.conf
        from django.db import connection, transaction

        database = dict(ENGINE="django.db.backends.sqlite3", NAME="{shop}")
        django.conf.settings.configure(DATABASES=dict(default=database))
        django.setup()

        @ow.effect
        def record():
            with transaction.atomic():
                connection.cursor().execute("{INSERT}")

        @ow.agent
        def agent():
            record()
            with transaction.atomic():
                record()

        world.tell(ow.Runtime().run, "r", agent)
    """
    assert "record wrote through Django" in stage.run(program)["message"]
    assert Database(lambda: sqlite3.connect(shop), by_cursor).rows() == 1


@pytest.mark.parametrize("pooled", [False, True])
@pytest.mark.parametrize("owner", ["agent", "effect", "nobody"])
def test_an_effect_is_done_only_if_asyncpg_has_no_transaction_open(rt, shop_url, owner, pooled):
    @ow.effect(ignore="db")
    async def record(db):
        async with db.transaction() if owner == "effect" else contextlib.nullcontext():
            await db.execute(INSERT)

    @ow.agent
    async def agent():
        async with contextlib.AsyncExitStack() as stack:
            if pooled:
                pool = await stack.enter_async_context(asyncpg.create_pool(shop_url, min_size=1))
                db = await stack.enter_async_context(pool.acquire())
            else:
                db = await asyncpg.connect(shop_url)
                stack.push_async_callback(db.close)
            if owner == "agent":
                await stack.enter_async_context(db.transaction())
            await record(db)
            await ow.aio.ask("go on")

    with pytest.raises(ow.Invalid, match=r"record .* asyncpg") if owner == "agent" else pytest.raises(ow.Waiting):
        asyncio.run(rt.aio.run("r", agent))
    rows = Database(lambda: psycopg.connect(shop_url), by_cursor).rows()
    assert (rows, kinds(rt).count("effect.completed")) == ((0, 0) if owner == "agent" else (1, 1))

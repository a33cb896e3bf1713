"""Noticing that a call has written to a database, and has left it to somebody else to commit.

Suppose an agent opens a transaction, and an effect inserts a row in it. If the effect were recorded as done, and the
run then parked or crashed, the transaction would roll back and no replay would insert the row again. So a call that
returns with writes of its own still uncommitted is not recorded as done. Reads, and writes that it commits, are fine.

No database library is imported here. One that has not been loaded can have no open transaction.
"""

import asyncio
import contextlib
import contextvars
import functools
import gc
import re
import sys
import time
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ._modes import Mode
from ._values.fields import is_record
from ._values.insides import attributes, is_library

# Tells whether there are uncommitted writes that were not there when it was made.
_Check = Callable[[], bool]

_WRITE = re.compile(
    r"(?:\s|--[^\n]*\n|/\*(?:[^*]|\*(?!/))*\*/)*"
    r"(?:insert|update|delete|merge|replace|truncate|copy|call|with\b.*\b(?:insert\s+into|delete\s+from|set))\b",
    re.IGNORECASE | re.DOTALL,
)
_SAVEPOINT = re.compile(r"\s*(rollback\s+to\s+)?savepoint\s+(\S+)", re.IGNORECASE)
# How deep in the program's own objects a connection is looked for, and in how large a collection.
_DEEPEST, _LARGEST = 3, 32
# How long another thread or task that shares a connection gets to commit, before its write is taken for this call's.
_COMMIT_PAUSES = (0.001, 0.004, *[0.01] * 50)
_CURSORS = [("sqlite3", "Cursor"), ("psycopg", "Cursor", "AsyncCursor"), ("psycopg2.extensions", "cursor")]
_POSTGRES_IN_TRANSACTION, _POSTGRES_IN_ERROR = 2, 3
# A transaction has an id only once it has written. The count of rows tells a call's writes from earlier ones.
_POSTGRES_WRITES = """
    select case when txid_current_if_assigned() is null then '' else concat(txid_current_if_assigned(), ' ',
        (select sum(n_tup_ins + n_tup_upd + n_tup_del) from pg_stat_xact_user_tables)) end"""

# What the current call has done in each SQLAlchemy transaction. One that nobody holds can never be committed.
_written = contextvars.ContextVar["weakref.WeakKeyDictionary[Any, _Statements] | None"](
    "onceward.written", default=None
)


class _Statements:
    """Whether a call has written in one transaction. What it rolled back to a savepoint does not count."""

    def __init__(self) -> None:
        self.has_written = False
        self._savepoints: dict[str, bool] = {}

    def note(self, statement: str) -> None:
        if (savepoint := _SAVEPOINT.match(statement)) is None:
            self.has_written = self.has_written or _WRITE.match(statement) is not None
        elif savepoint[1]:
            self.has_written = self._savepoints.get(savepoint[2], False)
        else:
            self._savepoints[savepoint[2]] = self.has_written


class Writes(contextlib.ExitStack):
    """Watches the databases that a call can reach, for the length of a `with` block.

    SQLAlchemy and Django report every statement. Other connections are found among `values`.
    """

    def __init__(self, values: Iterable[object]) -> None:
        super().__init__()
        self._values = values
        self._checks: list[tuple[str, _Check]] = []

    @staticmethod
    def are_reported() -> bool:
        return "sqlalchemy.engine" in sys.modules or "django.db" in sys.modules

    def __enter__(self) -> "Writes":
        self._checks += filter(None, map(_check_of, _near(self._values, _DEEPEST)))
        if hasattr(sys.modules.get("sqlalchemy"), "Engine"):
            _listen_to_sqlalchemy()
            written = weakref.WeakKeyDictionary[Any, _Statements]()
            self.callback(_written.set, _written.get())
            _written.set(written)
            self._checks.append(
                ("SQLAlchemy", lambda: any(key.is_active and it.has_written for key, it in list(written.items())))
            )
        if hasattr(sys.modules.get("django.db"), "connections") and sys.modules["django.conf"].settings.configured:
            for connection in filter(_is_atomic, sys.modules["django.db"].connections.all(initialized_only=True)):
                self._watch_django(connection)
        return self

    async def objection(self, name: str, mode: Mode) -> str | None:
        """Why the call `name`, which has returned, cannot be recorded as done."""
        for pause in _COMMIT_PAUSES:
            if (library := self._uncommitted()) is None:
                return None
            if pause == _COMMIT_PAUSES[1]:
                # The call may have dropped a connection of its own.
                gc.collect()
            if mode.ordered:
                await asyncio.sleep(pause)
            else:
                time.sleep(pause)
        return (
            f"{name} wrote through {library} in a transaction that it left open. A wait or a crash would roll that "
            f"back, and a replay would not write it again; open and commit the transaction inside {name}, and pass it "
            "an engine or a pool"
        )

    def _uncommitted(self) -> str | None:
        """The library through which a write is uncommitted, or that cannot say."""
        for library, check in self._checks:
            with contextlib.suppress(Exception):
                if not check():
                    continue
            return library
        return None

    def _watch_django(self, connection: Any) -> None:
        statements = _Statements()

        def note(execute: Any, sql: Any, *rest: Any) -> Any:
            statements.note(str(sql))
            return execute(sql, *rest)

        self.enter_context(connection.execute_wrapper(note))
        self._checks.append(("Django", lambda: statements.has_written and _is_atomic(connection)))


def _is_atomic(connection: Any) -> bool:
    """Django's `TestCase` has a transaction round each test, in which the code under test is meant not to notice it."""
    return any(not getattr(block, "_from_testcase", False) for block in connection.atomic_blocks)


@functools.cache
def _listen_to_sqlalchemy() -> None:
    def note(connection: Any, _cursor: object, statement: str, *_: object) -> None:
        if (written := _written.get()) is not None and (_WRITE.match(statement) or _SAVEPOINT.match(statement)):
            transaction = connection.get_transaction()
            # In autocommit there is a transaction in name only.
            if transaction is not None and not getattr(connection, "_is_autocommit_isolation", bool)():
                written.setdefault(transaction, _Statements()).note(statement)

    sqlalchemy = sys.modules["sqlalchemy"]
    sqlalchemy.event.listen(sqlalchemy.Engine, "after_cursor_execute", note)


def _near(values: Iterable[Any], depth: int) -> Iterator[Any]:
    """`values`, and what the program's own objects among them hold."""
    for value in values:
        yield value
        cls = type(value)
        if depth == 0 or issubclass(cls, type | types.ModuleType | types.FunctionType):
            continue
        if cls in (dict, list, tuple):
            if len(value) <= _LARGEST:
                yield from _near(list(value.values() if cls is dict else value), depth - 1)
        elif not is_library(cls.__module__) or is_record(cls) or cls is types.SimpleNamespace:
            yield from _near(attributes(value).values(), depth - 1)


def _is(value: object, module: str, *names: str) -> bool:
    loaded = sys.modules.get(module)
    return loaded is not None and any(issubclass(type(value), getattr(loaded, name, ())) for name in names)


def _check_of(value: Any) -> tuple[str, _Check] | None:
    if type(value).__module__ == "builtins":
        return None
    if any(_is(value, *it) for it in _CURSORS):
        value = value.connection
    elif _is(value, "sqlalchemy.orm", "scoped_session") and value.registry.has():
        value = value()
    if _is(value, "sqlalchemy.orm", "Session") or _is(value, "sqlalchemy.ext.asyncio", "AsyncSession"):
        return "SQLAlchemy", _session(value)
    if _is(value, "sqlite3", "Connection") or _is(value, "aiosqlite", "Connection"):
        return "sqlite3", _sqlite(value)
    if _is(value, "psycopg", "BaseConnection") or _is(value, "psycopg2.extensions", "connection"):
        return ("psycopg", _postgres(value)) if _is_postgres(value) else None
    if _is(value, "asyncpg", "Connection") or _is(value, "asyncpg.pool", "PoolConnectionProxy"):
        return "asyncpg, or may have,", functools.partial(_asyncpg_is_in_transaction, value)
    return None


def _session(session: Any) -> _Check:
    """A session holds changes back until it flushes, so no statement has shown these."""

    def held_back() -> dict[int, object]:
        return {id(it): it for it in (*session.new, *session.deleted, *filter(session.is_modified, session.dirty))}

    before = held_back()
    return lambda: bool(held_back().keys() - before.keys())


def _sqlite(connection: Any) -> _Check:
    def changes() -> int | None:
        # A connection that is closed raises.
        with contextlib.suppress(Exception):
            return int(connection.total_changes)
        return None

    before = changes()
    return lambda: changes() not in (None, before) and connection.in_transaction and _sqlite_is_writing(connection)


def _sqlite_is_writing(connection: Any) -> bool:
    """A call may commit and begin again, and with `autocommit=False` it always does. Only a write takes the lock."""
    sqlite3 = sys.modules["sqlite3"]
    if isinstance(connection, sqlite3.Connection):
        with contextlib.suppress(sqlite3.Error):
            cursor = connection.cursor()
            cursor.row_factory = None
            files = [file for _, name, file in cursor.execute("pragma database_list") if name != "temp"]
            if len(files) == 1 and files[0]:
                with contextlib.closing(sqlite3.connect(files[0], timeout=0)) as other:
                    other.execute("begin immediate")
                return False
    return True


def _asyncpg_is_in_transaction(connection: Any) -> bool:
    """Whether it has written cannot be asked without awaiting, so any open transaction counts."""
    # A connection that has gone back to its pool raises.
    with contextlib.suppress(sys.modules["asyncpg"].InterfaceError):
        return bool(not connection.is_closed() and connection.is_in_transaction())
    return False


def _is_postgres(connection: Any) -> bool:
    """A server that only speaks PostgreSQL's protocol would refuse the query, which would spoil the transaction."""
    with contextlib.suppress(Exception):
        return connection.info.server_version >= 100_000 and not connection.info.parameter_status("crdb_version")
    return False


def _postgres(connection: Any) -> _Check:
    def writes() -> object:
        status = None if connection.closed else connection.info.transaction_status
        if status != _POSTGRES_IN_TRANSACTION:
            return "failed" if status == _POSTGRES_IN_ERROR else ""
        # One statement, and no savepoint to roll back to, as other threads may be writing on this connection.
        written = _ask_postgres(connection, _POSTGRES_WRITES)
        return object() if written is None else written

    before = writes()
    return lambda: writes() not in ("", before)


def _ask_postgres(connection: Any, statement: str) -> str | None:
    """The one value that `statement` gives, if it gives one."""
    with contextlib.suppress(Exception):
        if _is(connection, "psycopg", "BaseConnection"):
            # By way of libpq, which serves an async connection too.
            with connection.lock if _is(connection, "psycopg", "Connection") else contextlib.nullcontext():
                result = connection.pgconn.exec_(statement.encode())
            return str(result.get_value(0, 0).decode()) if result.ntuples else None
        with connection.cursor(cursor_factory=sys.modules["psycopg2.extensions"].cursor) as cursor:
            cursor.execute(statement)
            return str(cursor.fetchone()[0])
    return None

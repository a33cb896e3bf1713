"""The bare databases: one row to a commit, synced as our stores sync."""

import sqlite3
from contextlib import closing
from typing import Any

import psycopg

from .. import workloads
from ..workloads import RESULTS, Figures


def steps(store: str) -> Figures:
    db: Any
    if workloads.is_postgres(store):
        db, insert = psycopg.connect(store, autocommit=True), "INSERT INTO results (result) VALUES (%s)"
        db.execute("CREATE TABLE results (id bigserial PRIMARY KEY, result text)")
    else:
        db, insert = sqlite3.connect(store, isolation_level=None), "INSERT INTO results (result) VALUES (?)"
        db.executescript(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON;"
            "CREATE TABLE results (id INTEGER PRIMARY KEY, result TEXT)"
        )
    cursor = db.cursor()

    def run(_: str, count: int) -> int:
        return sum(cursor.execute(insert, (result,)).rowcount * len(result) for result in RESULTS[:count])

    with closing(db):
        return workloads.one_run(run)


if __name__ == "__main__":
    workloads.main(steps)

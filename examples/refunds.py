"""A refund agent to crash on purpose.

    onceward crashtest --reset 'rm -f bank.db' --check 'python examples/refunds.py audit' -- python examples/refunds.py

Its bank is a stand-in, in `bank.db`, that honours idempotency keys. Make the bank ignore the key, or put the time in a
call's arguments, and the same command says what is wrong.
"""

import sqlite3
import sys
from contextlib import closing
from datetime import timedelta

import onceward as ow

OWED = {"1042": 1250, "1043": 800}


def bank(statement: str, *values: object) -> list[tuple[str, int]]:
    with closing(sqlite3.connect("bank.db")) as db, db:
        db.execute("CREATE TABLE IF NOT EXISTS refunds (key TEXT UNIQUE, order_id TEXT, cents INTEGER)")
        return db.execute(statement, values).fetchall()


@ow.step
def assess(order: str) -> int:
    return OWED[order]


@ow.effect(keyed=timedelta(hours=24))
def refund(order: str, cents: int) -> None:
    bank("INSERT OR IGNORE INTO refunds VALUES (?, ?, ?)", ow.effect_key(), order, cents)


@ow.agent
def refunds(orders: list[str]) -> None:
    for order in orders:
        refund(order, assess(order))


if __name__ == "__main__":
    if sys.argv[1:] != ["audit"]:
        ow.Runtime().run("refunds", refunds, list(OWED))
    elif (paid := bank("SELECT order_id, cents FROM refunds")) != list(OWED.items()):
        sys.exit(f"the bank paid {paid}")

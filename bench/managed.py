"""The same contests with 2 ms added to each sync and each round trip, which is about what a managed database costs."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from urllib.parse import urlsplit

from .compare import contest
from .link import slow_link
from .report import ratios, show, table
from .syncs import preloaded
from .trials import DATABASES, Bench
from .workloads import RUNS, SHRINK, STEPS, STEPS_EACH

DELAY_MS = 2
# A step takes several times as long here, so the runs are this many times shorter.
SHORTER = 5


@contextlib.contextmanager
def far_away(bench: Bench) -> Iterator[Bench]:
    """The same bench, with its PostgreSQL slowed."""
    port = urlsplit(bench.postgres).port
    assert port
    with slow_link(port, DELAY_MS / 1000) as slow_port:
        # With these, PostgreSQL sleeps before each sync of its log.
        settings = {"commit_delay": 1000 * DELAY_MS, "commit_siblings": 0}
        yield replace(bench, postgres=bench.postgres.replace(f":{port}/", f":{slow_port}/"), settings=settings)


def managed(bench: Bench) -> None:
    bench = replace(bench, env={"BENCH_SHRINK": str(SHRINK * SHORTER)})
    steps, steps_each = max(1, STEPS // SHORTER), max(1, STEPS_EACH // SHORTER)
    # A managed database is PostgreSQL, so the peers are measured only there.
    with preloaded(replace(bench, peers=frozenset()), 1000 * DELAY_MS) as slow_disk, far_away(bench) as far:
        for database, slowed, what in zip(DATABASES, (slow_disk, far), ("sync", "sync and round trip"), strict=True):
            where = f"{database}, {DELAY_MS} ms added to each {what}"
            rounds = contest(slowed, "steps", database, with_raw=True)
            table(f"1 run of {steps} steps, {where}", rounds)
            show("Onceward ÷ raw", ratios(rounds["Onceward"]["steps/s"], rounds["Raw"]["steps/s"]))
            rounds = contest(slowed, "concurrent", database, with_raw=False)
            table(f"{RUNS} async runs of {steps_each} steps, {where}", rounds)

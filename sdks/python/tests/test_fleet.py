"""Four workers and two servers on one PostgreSQL, while everything goes wrong. `scripts/soak` sets `FLEET_RUNS`."""

import contextlib
import itertools
import os
import random
import signal
import threading

import pytest

import onceward as ow
from postgres import Link, Postgres, url
from serving import Server
from stage import eventually

RUNS, WAVE = int(os.environ.get("FLEET_RUNS", 60)), 10
FREEZE_SECONDS = 2.5

order = ow.agent(name="order")(lambda number: None)


class Fleet(contextlib.ExitStack):
    """Two of the workers open the database, and each of the others goes through a server."""

    def __init__(self, stage, databases):
        super().__init__()
        self.stage, self.databases, self.chance = stage, databases, random.Random(6)
        self.links = [self.enter_context(Link(database.port)) for database in databases]
        stage.store = url(*(link.port for link in self.links))
        self.servers = [Server(stage, name=name) for name in ("east", "west")]
        self.settings = [{}, {}, *(server.caller(f"w{n}", "worker").env for n, server in enumerate(self.servers))]
        self.workers = [stage.start("fleet.py", **env) for env in self.settings]
        eventually(lambda: stage.cli("workers").count("order") == 4)

    def busiest(self):
        """The worker that last began a run."""
        return next(it for pid in reversed(self.stage.notes("begun")) for it in self.workers if it.pid == pid)

    def kill_a_worker(self):
        number = [worker.pid for worker in self.workers].index(self.busiest().pid)
        assert self.workers[number].poll() is None, self.workers[number].stderr.read()
        self.workers[number].kill()
        self.workers[number] = self.stage.start("fleet.py", **self.settings[number])

    def freeze_a_worker(self):
        (worker := self.busiest()).send_signal(signal.SIGSTOP)
        (thaw := threading.Timer(FREEZE_SECONDS, worker.send_signal, [signal.SIGCONT])).start()
        self.callback(thaw.join)

    def cut_the_connections(self):
        for link in self.links:
            link.cut()

    def kill_a_server(self):
        (server := self.chance.choice(self.servers)).kill()
        server.start()

    def restart_the_database(self):
        self.databases[0].crash()
        self.databases[0].start()

    def fail_over(self):
        self.databases.pop(0).crash()
        assert self.databases[0].sql("SELECT pg_promote()") == "t"


@pytest.mark.parametrize("replicated", [False, True])
def test_every_run_finishes_unattended_and_no_effect_happens_twice(own_postgres, stage, replicated):
    databases = [own_postgres]
    if replicated:
        databases.append(stage.enter_context(Postgres(replica_of=own_postgres)))
        own_postgres.wait_for_replicas()
    with Fleet(stage, databases) as fleet, ow.Runtime(stage.store) as rt:
        faults = [fleet.kill_a_worker, fleet.freeze_a_worker, fleet.cut_the_connections, fleet.restart_the_database]
        faults = itertools.cycle([*faults, fleet.kill_a_server])
        for first in range(0, RUNS, WAVE):
            for number in range(first, first + WAVE):
                rt.start(f"order {number}", order, number)
            # Each fault strikes while the bank is being called.
            eventually(lambda first=first: any(2 * invoice >= first for invoice, _ in stage.notes("charges")))
            fleet.fail_over() if replicated and first == RUNS // WAVE // 2 * WAVE else next(faults)()
        eventually(lambda: len(rt.list(status="completed", limit=3 * RUNS)) == 2 * RUNS)
        results = [rt.get(f"order {number}").result() for number in range(RUNS)]
        kinds = [entry.kind for run in rt.list(limit=3 * RUNS) for entry in rt.get(run.id).entries()]
        stage.cli("verify")

    charges = sorted(set(map(tuple, stage.notes("charges"))))
    assert [invoice for invoice, _ in charges] == list(range(RUNS // 2))
    assert sorted(stage.notes("parcels")) == list(range(RUNS))
    assert results == [[10 * number, charges[number // 2][1], number] for number in range(RUNS)]
    handed = ["child.started", "signal.sent", "run.handed_off"]
    assert [*map(kinds.count, handed), kinds.count("run.started")] == [RUNS, RUNS, RUNS, 2 * RUNS]
    ends = ["run.parked", "run.released", "run.handed_off", "run.completed"]
    takeovers = kinds.count("run.leased") - sum(map(kinds.count, ends))
    assert takeovers, "no fault caught a run in the middle"
    print(f"{RUNS} runs, {takeovers} takeovers, {len(stage.notes('charges'))} requests for {len(charges)} charges")

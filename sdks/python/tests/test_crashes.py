"""Real processes, really killed and frozen. What happened is counted outside the store."""

import collections
import itertools
import signal

import pytest

import onceward as ow
from stage import Stage, eventually

CALLS = ["think first", *(f"{name} {n}" for n in (0, 1) for name in ("think", "charge", "ship", "email")), "email last"]
FINISHED = {"result": [f"did {call}" for call in CALLS]}
# The ledger, the lease and the end; one for each step and two for each effect; the loop and its end.
# A checkpoint shares the commit of the next call.
COMMITS = 3 + 3 + 2 * 7 + 2


def recorded_outcomes(stage):
    with ow.Runtime(stage.store) as rt:
        entries = rt.get("shop").entries() if rt.list() else []
    ends = [entry for entry in entries if entry.kind in ("step.completed", "effect.completed")]
    return {
        entries[entry.seq if entry.settles is None else entry.settles].data["call"]["args"]["call"] for entry in ends
    }


def finish_with_a_person(stage):
    """Resumes the shop. A person settles each doubt by looking at what was really done."""
    while (told := stage.run("shop.py")) == {"waits": ["doubt"]}:
        with ow.Runtime(stage.store) as rt:
            (wait,) = rt.get("shop").waits
            assert wait.name == "email", "the other effects can settle their own doubts"
            done = [done["call"] for done in stage.notes("done") if done["key"] == wait.detail["key"]]
            rt.get("shop").settle(wait.id, ow.Happened(f"did {done[0]}") if done else ow.NotHappened())
    return told


def check_recovery(stage):
    recorded, before = recorded_outcomes(stage), len(stage.notes("executed"))
    assert set(stage.notes("returned")) <= recorded, "G1: the agent saw an outcome that is not on disk"
    assert finish_with_a_person(stage) == FINISHED
    assert not recorded & set(stage.notes("executed")[before:]), "G2: a recorded call executed again"
    effects = [call for call in CALLS if not call.startswith("think")]
    assert [done["call"] for done in stage.notes("done")] == effects, "G3: an effect did not happen exactly once"
    stage.cli("verify")


@pytest.mark.parametrize("side", ["before", "after"])
@pytest.mark.parametrize("commit", range(1, COMMITS + 1))
def test_a_kill_at_any_commit_loses_nothing_and_repeats_nothing(stage, side, commit):
    assert stage.run("shop.py", ONCEWARD_CRASH=f"{side}:{commit}") is None
    check_recovery(stage)


def test_those_are_all_the_commits(stage):
    assert stage.run("shop.py", ONCEWARD_CRASH=f"before:{COMMITS + 1}") == FINISHED
    assert stage.notes("executed") == CALLS


@pytest.mark.parametrize(("first", "call"), [(7, "charge 0"), (9, "ship 0")])
def test_a_second_kill_during_recovery_repeats_nothing(tmp_path, first, call):
    for side, commit in itertools.product(["before", "after"], [1, 2, 3]):
        (folder := tmp_path / f"{side}{commit}").mkdir()
        with Stage(folder) as stage:
            assert stage.run("shop.py", ONCEWARD_CRASH=f"before:{first}") is None
            assert stage.notes("done")[-1]["call"] == call
            assert stage.run("shop.py", ONCEWARD_CRASH=f"{side}:{commit}") is None
            check_recovery(stage)


FROZEN = """
    import sys

    @ow.step
    def think():
        world.note("thinking", sys.argv[1])
        world.wait_for(f"go {sys.argv[1]}")
        return sys.argv[1]

    @ow.effect
    def pay(decided_by):
        world.note("paid", [decided_by, sys.argv[1]])
        return decided_by

    @ow.agent
    def agent():
        try:
            decided_by = think()
            world.note("thought", sys.argv[1])
            world.wait_for(f"pay {sys.argv[1]}")
            return pay(decided_by)
        finally:
            world.note("left", sys.argv[1])

    world.tell(ow.Runtime(lease=float(sys.argv[2])).run, "r", agent)
"""


def allow(stage, *topics):
    for topic in topics:
        (stage.folder / f"{topic}.jsonl").write_text("true\n")


def freeze(stage, process):
    """Stops a process at a moment when it is not renewing its lease: frozen inside a commit, it locks out everyone."""
    probe = """
        import sqlite3, sys
        try:
            sqlite3.connect(sys.argv[1], timeout=0).execute("BEGIN IMMEDIATE")
            print("true")
        except sqlite3.OperationalError:
            print("false")
    """

    def frozen_outside_a_commit():
        process.send_signal(signal.SIGCONT)
        process.send_signal(signal.SIGSTOP)
        return stage.run(probe, stage.store)

    eventually(frozen_outside_a_commit)


@pytest.mark.parametrize(("moment", "decided_by"), [("thinking", "second"), ("thought", "first")])
def test_a_frozen_holder_that_wakes_can_write_nothing_and_pays_nothing(stage, rt, moment, decided_by):
    allow(stage, "go second", *(["go first"] if moment == "thought" else []))
    first = stage.start(FROZEN, "first", 0.5)
    eventually(lambda: stage.notes(moment))
    freeze(stage, first)
    second = stage.start(FROZEN, "second", 60)
    eventually(lambda: "second" in stage.notes("thought"))

    # The first wakes while the second still has the run, and is free to go all the way to the payment.
    allow(stage, "go first", "pay first")
    first.send_signal(signal.SIGCONT)
    eventually(lambda: stage.notes("left") == ["first"])
    allow(stage, "pay second")

    assert stage.finish(first) == stage.finish(second) == {"result": decided_by}
    assert stage.notes("paid") == [[decided_by, "second"]]
    entries = rt.get("r").entries()
    takeover = [entry.seq for entry in entries if entry.kind == "run.leased"][1]
    assert {entry.epoch for entry in entries[takeover:]} == {2}


def test_a_dead_holder_is_replaced_long_before_its_lease_would_end(stage, rt):
    first = stage.start(FROZEN, "first", 3600)
    eventually(lambda: stage.notes("thinking"))
    assert rt.get("r").status == "running"
    allow(stage, "go second", "pay second")
    second = stage.start(FROZEN, "second", 3600)
    first.kill()
    assert stage.finish(second) == {"result": "second"}


def test_a_run_whose_process_died_is_not_shown_as_running(stage, rt):
    assert stage.run("shop.py", ONCEWARD_CRASH="after:3") is None
    assert rt.get("shop").status == "queued"
    assert [run.id for run in rt.list(status="queued")] == ["shop"]
    assert stage.run("shop.py", ONCEWARD_CRASH="after:3") is None
    assert [(run.status, run.waits) for run in rt.list()] == [("waiting", ["doubt"])]
    assert rt.list(status="running") == []


def test_an_interpreter_that_is_blocked_keeps_its_lease(stage, rt):
    program = """
        import ctypes

        @ow.step
        def hog():
            world.note("hogging")
            ctypes.PyDLL(None).sleep(3)  # PyDLL keeps the GIL.

        world.tell(ow.Runtime(lease=1).run, "r", ow.agent(name="a")(lambda: hog()))
    """
    first = stage.start(program)
    eventually(lambda: stage.notes("hogging"))
    assert stage.run(program) == stage.finish(first) == {"result": None}
    assert len(stage.notes("hogging")) == 1


def test_processes_that_race_to_make_a_store_and_use_one_business_key_agree(stage):
    program = """
        import sys

        @ow.effect(once=lambda order: order)
        def refund(order):
            world.note("refunded", order)
            return sys.argv[1]

        world.note("ready")
        world.wait_for("ready", 6)
        world.tell(ow.Runtime().run, sys.argv[1], ow.agent(name="a")(lambda: [refund(f"o{n}") for n in range(5)]))
    """
    told = [stage.finish(racer) for racer in [stage.start(program, f"run {n}") for n in range(6)]]
    assert all("result" in it and it == told[0] for it in told)
    assert collections.Counter(stage.notes("refunded")) == {f"o{n}": 1 for n in range(5)}
    stage.cli("verify")

"""G1 when the power fails. A kill leaves the system's cache behind, so it cannot show that anything was synced."""

import collections
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import onceward as ow
from disk import STORE, Disk
from onceward._native import command_line
from stage import PROGRAMS, eventually
from test_crashes import COMMITS, FINISHED, check_recovery

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the model disk needs LD_PRELOAD and /proc")


@pytest.fixture(scope="module")
def shim(tmp_path_factory):
    library = tmp_path_factory.mktemp("shim") / "syncs.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, PROGRAMS / "syncs.c"], check=True)
    return library


@pytest.fixture
def disk(tmp_path, shim):
    with Disk(tmp_path, shim) as disk:
        yield disk


def acknowledged(stage):
    """All that the world has been told, or has seen done."""
    yield from (f"outcome of {call}" for call in stage.notes("returned"))
    yield from (f"intent of {done['call']}" for done in stage.notes("done"))
    yield from stage.notes("accepted")


def recorded(rt):
    for run in rt.list():
        entries = rt.get(run.id).entries()
        for entry in entries:
            opening = entry if entry.settles is None else entries[entry.settles]
            match entry.kind:
                case "step.completed" | "effect.completed":
                    yield f"outcome of {opening.data['call']['args']['call']}"
                case "effect.begun":
                    yield f"intent of {entry.data['call']['args']['call']}"
                case "question.answered":
                    yield entry.data["answer"]
                case "signal.sent":
                    yield entry.data["value"]


def lost_in(cut):
    with tempfile.TemporaryDirectory() as folder, cut.restore(Path(folder)) as stage:
        try:
            with ow.Runtime(stage.store) as rt:
                lost = set(acknowledged(stage)) - set(recorded(rt))
        except ow.OncewardError as error:
            return {error.code}
        # In this process, because starting one for each cut would take most of the time.
        verified = command_line(["onceward", "verify", "--store", str(stage.store)], []) == 0
        return lost if verified else lost | {"verification"}


def losses(disk):
    """What a power cut would have lost, for each moment so far at which it would have lost anything."""
    disk.cut("now")
    return {cut.moment: lost for cut in disk.cuts if (lost := lost_in(cut))}


def test_a_power_cut_at_any_moment_of_a_new_store_loses_nothing_acknowledged(disk):
    assert disk.run("shop.py") == FINISHED
    assert disk.syncs > COMMITS, "some syncs went past the model"
    assert losses(disk) == {}


def test_a_run_resumed_after_a_power_cut_makes_each_effect_once(disk, tmp_path_factory):
    assert disk.run("shop.py") == FINISHED
    # A turn of the shop is eight commits, so this stride stops at different places in its two turns.
    for cut in disk.cuts[::3]:
        with cut.restore(tmp_path_factory.mktemp("restored")) as stage:
            check_recovery(stage)


THINKER = """
    import sys

    @ow.step
    def think(call):
        return f"did {call}"

    def think_of(topic):
        think(call := f"{sys.argv[1]} {topic}")
        world.note("returned", call)

    def log_has_started_again():
        with open(sys.argv[2], "rb") as log:
            return log.read(16)[12:] != bytes(4)  # SQLite counts the times here.

    @ow.agent
    def agent():
        number = 0
        while sys.argv[2:] and not log_has_started_again():
            think_of(number := number + 1)
        think_of("this")
        think_of("that")

    with ow.Runtime() as rt:
        world.tell(rt.run, sys.argv[1], agent)
"""


def log_of(disk):
    return Path(f"{disk.store}-wal")


def test_closing_a_store_and_opening_it_again_loses_nothing(disk):
    for run in ("first", "second", "third"):
        assert disk.run(THINKER, run) == {"result": None}
        assert not log_of(disk).exists(), "closing should have moved the log into the file"
    assert losses(disk) == {}


def test_a_log_that_fills_up_and_is_written_over_loses_nothing(disk):
    # Filling it takes hundreds of commits, each of whose cuts would hold megabytes.
    disk.cuts = collections.deque(maxlen=14)
    assert disk.run(THINKER, "long", log_of(disk)) == {"result": None}
    assert losses(disk) == {}
    assert len({cut.files[STORE] for cut in disk.cuts}) == 3, "the file should change when the log fills, and at close"


ASKING = """
    agent = ow.agent(name="a")(lambda: [ow.ask("size"), ow.receive("go")])
    world.tell(ow.Runtime().run, "r", agent)
"""

BYSTANDER = """
    import signal

    with ow.Runtime():
        world.note("opened")
        signal.pause()
"""


def answer_and_signal(disk):
    assert disk.run(ASKING) == {"waits": ["question"]}
    (wait,) = json.loads(disk.cli("show", "r", "--json"))["waits"]
    for *command, value in [("answer", "r", wait["id"], "the answer"), ("signal", "r", "go", "the signal")]:
        disk.cli(*command, value)
        with (disk.folder / "accepted.jsonl").open("a") as notes:
            print(json.dumps(value), file=notes)


def keep_open(disk):
    """The last to close a store syncs all of it, which would hide a commit that had not been synced."""
    disk.start(BYSTANDER)
    eventually(lambda: disk.notes("opened"))


@pytest.mark.parametrize("shared", [False, True], ids=["alone", "beside another process"])
def test_an_answer_or_signal_that_the_command_has_accepted_survives(disk, shared, tmp_path_factory):
    if shared:
        keep_open(disk)
    answer_and_signal(disk)
    assert losses(disk) == {}
    with disk.cuts[-1].restore(tmp_path_factory.mktemp("restored")) as stage:
        assert stage.run(ASKING) == {"result": ["the answer", "the signal"]}


@pytest.mark.parametrize(
    ("ignored", "loss"),
    [
        pytest.param(lambda path: path.name.endswith("-wal"), "intent of charge 0", id="the log"),
        pytest.param(lambda path: path.name == "folders", "outcome of think first", id="the store's folder"),
        pytest.param(lambda path: path.name == "disk", "outcome of think first", id="the topmost folder"),
        pytest.param(lambda path: path.name.startswith(".tmp"), "notary_key", id="the draft of the key"),
    ],
)
def test_a_sync_that_is_left_out_shows_as_a_loss(disk, ignored, loss):
    disk.ignores = ignored
    assert disk.run("shop.py") == FINISHED
    assert any(loss in lost_in(cut) for cut in reversed(disk.cuts))


def test_a_command_that_does_not_sync_shows_as_a_loss(disk):
    keep_open(disk)
    disk.ignores = lambda path: path == log_of(disk).resolve()
    answer_and_signal(disk)
    assert losses(disk)["now"] == {"the answer", "the signal"}


@pytest.mark.parametrize("made", ["", ".key"], ids=["the new folders", "the key's name"])
def test_a_store_whose_maker_was_killed_is_made_durable_by_the_next_process(disk, made):
    disk.kills = lambda path: path.is_dir() and disk.store.with_name(disk.store.name + made).exists()
    assert disk.run(THINKER, "r") is None
    assert disk.run(THINKER, "r") == {"result": None}
    assert losses(disk) == {}

"""A run's folder goes with it to other machines, and into its forks."""

import asyncio
import os
import random
import shutil

import pytest

import onceward as ow
from stage import Fuse, interrupted, kinds, waits_of

LARGE = random.Random(0).randbytes(700_000)


def contents(folder):
    def describe(path):
        if path.is_symlink():
            return os.readlink(path)
        return path.stat().st_mode, path.is_file() and path.read_bytes()

    return {str(path.relative_to(folder)): describe(path) for path in folder.rglob("*")}


@pytest.fixture
def work(tmp_path):
    (folder := tmp_path / "wörk here").mkdir()
    return folder


def writer(work, used, fuse=lambda: None, **options):
    """Writes `0`, `1` and `2`, a turn each."""

    @ow.agent
    def agent():
        used.append(folder := ow.workspace(work, **options))
        write = ow.step(name="write")(lambda turn: (folder / str(turn)).write_text(f"turn {turn}"))

        def turn(number):
            write(number)
            if number == 1:
                fuse()
            return ow.Done(None) if number == 2 else number + 1

        ow.loop(turn, 0)

    return agent


def test_a_run_that_moves_in_mid_turn_finds_all_that_its_recorded_calls_wrote(anywhere, work):
    (work / "bin/empty").mkdir(parents=True)
    (work / "bin/tool").write_bytes(LARGE)
    (work / "bin/tool").chmod(0o750)
    (work / "bin/nothing").touch()
    (work / "bin").chmod(0o555)
    (work / "outside").symlink_to(work.parent)
    (work / "dangling").symlink_to("nowhere")
    agent = writer(work, used := [], Fuse())
    interrupted(anywhere, "r", agent)
    before = contents(work)
    work.rename(work.with_name("elsewhere"))
    work.mkdir()
    (work / "1").write_text("the user's")
    anywhere.run("r", agent)
    assert used == [work, work.with_name("wörk here.r")] and list(contents(work)) == ["1"]
    assert contents(used[1]) == before | {"2": (before["1"][0], b"turn 2")}


def test_a_run_stays_in_its_folder_and_takes_it_as_it_is(rt, work):
    agent = writer(work, used := [], Fuse())
    interrupted(rt, "r", agent)
    (work / "0").write_text("corrected")
    rt.run("r", agent)
    assert used == [work, work] and (work / "0").read_text() == "corrected"


def test_a_run_that_is_given_another_folder_leaves_its_old_one_alone(rt, work):
    interrupted(rt, "r", writer(work, used := [], Fuse()))
    rt.run("r", writer(work.with_name("other"), used))
    assert (sorted(contents(work)), used[1].name, sorted(contents(used[1]))) == (["0", "1"], "other.r", ["0", "1", "2"])


def test_an_exact_copy_in_the_same_place_is_as_good(rt, work):
    agent = writer(work, used := [], Fuse())
    interrupted(rt, "r", agent)
    shutil.copytree(work.rename(work.with_name("old")), work)
    rt.run("r", agent)
    assert used == [work, work]


@pytest.mark.parametrize("how", ["fork", "revert", "edit", "fork at the start"])
def test_going_back_restores_into_a_folder_that_nobody_has(rt, stage, work, how):
    used, id = [], "r" if how == "edit" else "new"
    interrupted(rt, "r", writer(work, used, Fuse()))
    (taken := work.with_name(f"{work.name}.{id}")).mkdir()
    at, before = kinds(rt).index("loop.checkpoint"), contents(work)
    {
        "fork": lambda: rt.get("r").fork(id, at=at, state=2),
        "revert": lambda: rt.get("r").revert(id, to=at),
        "edit": lambda: rt.get("r").edit([{"op": "replace", "path": "", "value": 2}], at=at),
        "fork at the start": lambda: rt.get("r").fork(id, at=0),
    }[how]()
    rt.run(id, writer(work, used))
    assert (contents(work), contents(taken), used[1].name) == (before, {}, f"{taken.name}.2")
    assert sorted(contents(used[1])) == (["0", "2"] if how in ("fork", "edit") else ["0", "1", "2"])
    assert "verifies" in stage.cli("verify")


def test_diff_shows_what_changed_in_the_files(rt, stage, work):
    (work / "1").write_text("old")
    (work / "same").write_text("same")
    rt.run("r", writer(work, []))
    shown = stage.cli("diff", "r", "--from", kinds(rt).index("loop.checkpoint"))
    assert 'file 1\n  - "3 bytes' in shown and 'file 2\n  + "6 bytes' in shown and "file same" not in shown
    assert sorted(rt.get("r").snapshot().files) == ["0", "1", "2", "same"]


def test_content_is_stored_once_across_turns_copies_and_resumes(rt, work):
    for name in ("large", "copy"):
        (work / name).write_bytes(LARGE)
    agent = writer(work, [], Fuse())
    interrupted(rt, "r", agent)
    rt.run("r", agent)
    assert (kinds(rt).count("workspace.piece"), kinds(rt).count("workspace.snapshot")) == (3 + 3, 4)
    rt.replay("r", agent)


def test_what_is_ignored_and_the_store_itself_are_left_out(rt, stage):
    for name in (".env", ".git/config", "build/out", "a.log", "kept.log", "sub/.env.example"):
        (stage.folder / name).parent.mkdir(exist_ok=True)
        (stage.folder / name).write_text("x")
    (stage.folder / ".gitignore").write_text("build/\n")
    os.mkfifo(stage.folder / "pipe")
    rt.run("r", writer(stage.folder, [], ignore=["*.log", "!kept.log", "!.env.example", "!ledger.db*"]))
    assert sorted(rt.get("r").snapshot().files) == [".gitignore", *"012", "kept.log", "sub", "sub/.env.example"]


@pytest.mark.parametrize(
    ("name", "size", "why"), [("huge", 2 << 30, "over 100000 paths or 1 GiB"), ("\udcff", 0, "UTF-8")]
)
def test_a_folder_that_cannot_be_kept_stops_the_run_after_the_outcome_is_recorded(rt, work, name, size, why):
    made = []

    @ow.effect
    async def make():
        made.append(work / name)
        made[0].touch()
        os.truncate(made[0], size)

    @ow.agent
    async def agent():
        await ow.aio.workspace(work)
        await make()
        await ow.aio.ask("go", answer=bool)

    with pytest.raises(ow.Invalid, match=why):
        asyncio.run(rt.aio.run("r", agent))
    made[0].unlink()
    assert ([wait.kind for wait in waits_of(rt, "r", agent)], len(made)) == (["question"], 1)


@pytest.mark.parametrize("path", ["../x", "/x", "link/x", "dir/../../x", "missing/x", "dir//x", ""])
def test_a_snapshot_that_would_reach_outside_its_folder_is_refused(server, path):
    run = {"run": "r", "agent": "a", "input": None, "ttl": 60_000, "retry": False}
    epoch = server.operator.post("/v1/operations/acquire", run)["lease"]["epoch"]
    files = {"link": {"link": {"target": "/"}}, "dir": {"folder": {"mode": 0o755}}}
    for more, status in [({"dir/x": files["dir"]}, 200), ({path: files["dir"]}, 422)]:
        body = {"run": "r", "epoch": epoch, "pieces": [], "manifest": {"files": files | more}}
        assert server.operator.send("POST", "/v1/operations/store_files", body).status == status

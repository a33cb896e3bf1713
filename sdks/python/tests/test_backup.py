"""Backups, restoring them, and holding effects."""

import json
import shutil

import pytest

import onceward as ow
from stage import beside_a_worker, eventually, only_wait, result, waits_of

paid = []


@ow.effect(keyed=3600, once=lambda order: order)
def pay(order):
    paid.append(order)
    return f"paid {order}"


@ow.agent
def shop(order, asks=False):
    return (not asks or ow.ask("Go on?", answer=bool)) and pay(order)


@pytest.fixture(autouse=True)
def nothing_paid():
    paid.clear()


@pytest.fixture(params=["sqlite", "postgres"])
def database(request, stage):
    if request.param == "postgres":
        stage.store = request.getfixturevalue("postgres").store()


def restore(stage, made, name="restored.db"):
    shutil.copy(stage.folder / made["file"], stage.folder / name)
    shutil.copy(stage.folder / made["key_file"], stage.folder / f"{name}.key")
    stage.store = stage.folder / name


def backup(stage, name="backup.db"):
    return json.loads(stage.cli("backup", "--out", name, "--json"))


def test_a_restored_store_repeats_no_effect_unasked_and_a_kept_seal_shows_it_up(stage, database, postgres):
    with ow.Runtime(stage.store, grace=0.4) as rt:
        rt.run("erased", shop, "gone")
        rt.get("erased").fork("fork").cancel()
        stage.cli("erase", "erased", "--forks", "--reason", "asked")
        (wait,) = waits_of(rt, "r", shop, "order", True)
        rt.get("r").answer(wait.id, True)
        (stage.folder / "earlier").write_text(stage.cli("seal"), encoding="utf-8")
        made = backup(stage)
        assert rt.run("r", shop, "order", True) == "paid order"
    (stage.folder / "later").write_text(stage.cli("seal"), encoding="utf-8")
    stage.cli("rotate")
    assert "exists" in stage.cli("backup", "--out", "backup.db", code=1)
    assert [file.name for file in stage.folder.iterdir() if "backup" in file.name or "unfinished" in file.name] == [
        "backup.db"
    ]

    restore(stage, made)
    stage.cli("copy", stage.store, target := postgres.store())
    stage.store = target
    assert json.loads(stage.cli("verify", "--seal", "earlier", "--json"))["erased"] == 2
    assert "rolled back" in stage.cli("verify", "--seal", "later", code=1)
    with ow.Runtime(stage.store, grace=0.4) as rt:
        for id, order in [("r", "order"), ("new", "another")]:
            with pytest.raises(ow.Waiting, match=r"(?s)is a backup of 20.*onceward release"):
                rt.run(id, shop, order, id == "r")
        assert paid == ["gone", "order"]
        rt.get("r").cancel()
        assert json.loads(stage.cli("release", "--json"))["requeued"] == 1
        assert rt.run("new", shop, "another", False) == "paid another"
        with pytest.raises(ow.Erased):
            rt.run("erased", shop, "gone")
    assert paid == ["gone", "order", "another"]
    assert "rolled back" in stage.cli("verify", "--seal", "later", code=1)


def test_a_backup_among_writers_is_of_one_moment(stage, database):
    """A business key and its effect are written together, so any backup has as many of the one as of the other."""
    writer = """
        import itertools, sys
        pay = ow.effect(name="pay", once=lambda order: order)(lambda order: None)
        def agent():
            world.note("began")
            return next(n for n in itertools.count() if pay(f"{sys.argv[1]} {n}") or world.notes("stop"))
        print(ow.Runtime().run(sys.argv[1], ow.agent(agent)))
    """
    writers = [stage.start(writer, name) for name in "ab"]
    eventually(lambda: len(stage.notes("began")) == 2)
    made = backup(stage)
    (stage.folder / "stop.jsonl").write_text("1\n")
    total = sum(stage.finish(writer) + 1 for writer in writers)
    restore(stage, made)
    with ow.Runtime(stage.store) as rt:
        begun = sum(entry.kind == "effect.begun" for id in "ab" for entry in rt.get(id).entries())
    assert stage.sql("SELECT count(*) FROM journals WHERE name LIKE 'once/%'") == [[begun]] and 0 < begun < total


def test_a_hold_binds_a_run_that_is_under_way_and_a_release_hands_it_back_to_workers(stage, anywhere):
    @ow.agent
    def holder():
        pay("first")
        ow.step(name="hold")(lambda: stage.cli("hold", "--reason", "incident"))()
        return ow.step(name="think")(lambda: "steps go on")(), pay("second")

    def test():
        run = anywhere.start("r", holder)
        assert "incident" in only_wait(run, "held").detail["reason"] and paid == ["first"]
        stage.cli("release")
        return result(run)

    assert beside_a_worker(anywhere, test, holder) == ("steps go on", "paid second")
    assert paid == ["first", "second"]


def test_a_hold_keeps_back_the_retry_of_a_keyed_effect(stage, rt):
    @ow.effect(keyed=3600)
    def flaky():
        paid.append("attempt")
        if len(paid) == 1:
            stage.cli("hold", "--reason", "incident")
            raise TimeoutError

    agent = ow.agent(name="a")(lambda: flaky())
    assert sorted(wait.kind for wait in waits_of(rt, "r", agent)) == ["doubt", "held"] and len(paid) == 1
    stage.cli("release")
    assert rt.run("r", agent) is None and len(paid) == 2

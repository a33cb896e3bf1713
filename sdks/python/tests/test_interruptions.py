"""A message interrupts a turn at each commit. The next turn asks for the same payments, and none is made twice."""

import contextlib
import itertools
import runpy
from concurrent.futures import ThreadPoolExecutor

import pytest

import onceward as ow
from stage import PROGRAMS, kinds

REPLY = ["first", "a", "b", "c", "last", None]


def orders_paid(stage, id):
    return sorted(it["order"] for it in stage.notes("paid") if it["chat"] == id)


@pytest.mark.parametrize("side", ["before", "after"])
def test_interrupting_a_turn_whose_process_died_at_each_commit_never_pays_twice(rt, stage, side):
    ids = []
    for id in map(str, itertools.count(1)):
        if stage.run("till.py", "drive", id, ONCEWARD_CRASH=f"{side}:{id}"):
            break
        ids.append(id)
    assert stage.run("till.py", "finish", *ids) == [REPLY] * len(ids)
    assert [orders_paid(stage, id) for id in ids] == [["a", "b", "c"]] * len(ids)
    assert sum("leftover.claimed" in kinds(rt, id) for id in ids) >= 6
    stage.cli("verify")


def test_interrupting_a_live_turn_between_each_of_its_calls_never_pays_twice(anywhere, stage, monkeypatch):
    monkeypatch.chdir(stage.folder)
    monkeypatch.syspath_prepend(PROGRAMS)
    program = runpy.run_path(str(PROGRAMS / "till.py"))
    with ThreadPoolExecutor(1) as elsewhere:
        for point in range(len(REPLY)):
            id, passed, second = f"c{point}", itertools.count(), []
            sender = anywhere.conversation(id, program["till"])

            def between(point=point, passed=passed, second=second, sender=sender):
                if next(passed) == point:
                    second.append(elsewhere.submit(sender.send, sender.id).result())

            with contextlib.suppress(ow.Cancelled):
                anywhere.conversation(id, program["till"], between=between).send(id).result()
                pytest.fail("the turn was not interrupted")
            assert len(orders_paid(stage, id)) == [0, 0, 1, 2, 3, 3][point], "an effect began after the interruption"
            assert program["finish"](anywhere, id, second[0]) == REPLY
            assert orders_paid(stage, id) == ["a", "b", "c"]

"""Memory across runs: its values, its writers, and what crashing or erasing does to them.

`MEMORY_TESTS=all` kills a run at each of its commits, and not only at two, and runs the slower tests on every store.
"""

import asyncio
import datetime as dt
import decimal
import enum
import itertools
import json
import os
import shutil
import uuid
from contextlib import ExitStack
from dataclasses import dataclass

import pytest
from pydantic import BaseModel

import onceward as ow
from stage import Stage, waits_of

IS_LONG = os.environ.get("MEMORY_TESTS") == "all"
STORES = ["sqlite", "postgres", "server"] if IS_LONG else ["server"]
slower = pytest.mark.parametrize("anywhere", STORES, indirect=True)

notes = ow.memory("customer", 7)


def add(amount):
    return lambda old: old + amount


class Plan(enum.Enum):
    FREE = "free"


@dataclass
class Address:
    lines: tuple[str, ...]


class Customer(BaseModel):
    plan: Plan
    since: dt.date


VALUES = [None, 0, "", "é\0", b"\xff", 2**70, decimal.Decimal("1.10"), {1: (2, {3})}, {"$type": "x"}, uuid.uuid4()]
VALUES += [Address(("1 High Street",)), Customer(plan=Plan.FREE, since=dt.date(2026, 3, 1))]


def test_values_keep_their_types_and_none_is_not_nothing(anywhere):
    expected = {f"k{n:02}": value for n, value in enumerate(VALUES)}

    @ow.agent
    def agent():
        notes.put("other", 1)
        for key, value in expected.items():
            notes.put(key, value)
        same = {key: notes.update(key, lambda old: old, default="nothing") for key in expected}
        notes.delete("other"), notes.delete("never there")
        return same, notes.list(), notes.get("k00", "nothing"), notes.get("other", "nothing")

    assert repr(anywhere.run("r", agent)) == repr((expected, expected, None, "nothing"))
    assert repr(anywhere.memory("customer", "7").list()) == repr(expected)
    assert list(anywhere.memory("customer", 7).list(prefix="k1")) == ["k10", "k11"]
    assert anywhere.memory("customer").list() == anywhere.memory("customer7").list() == {}
    anywhere.replay("r", agent)


def test_a_value_whose_class_is_missing_is_refused_and_not_rewritten(stage, rt):
    rt.memory("m").put("homes", [Address(("a",))])
    program = """
        inside = ow.agent(name="a")(lambda: ow.memory("m").update("homes", lambda old: [*old, 1]))
        rt, told = ow.Runtime(), []
        outside = rt.memory("m")
        reading, updating = lambda: outside.get("homes"), lambda: outside.update("homes", list)
        for attempt in (reading, updating, lambda: rt.run("r", inside)):
            try:
                attempt()
            except ow.Invalid as error:
                told.append(str(error))
        world.tell(list, told)
    """
    assert ["'homes'" in it and "Address" in it for it in stage.run(program)["result"]] == [True] * 3
    assert rt.memory("m").get("homes") == [Address(("a",))]


def test_a_replay_sees_what_was_read_and_writes_nothing_again(anywhere):
    outside = anywhere.memory("customer", 7)

    @ow.agent
    async def agent():
        memory = ow.aio.memory("customer", 7)
        before = await asyncio.gather(memory.get("n"), memory.get("late", "nothing"), memory.list())
        await memory.put("name", "Ada")
        after = await memory.update("n", add(1))
        await memory.delete("gone")
        await ow.aio.ask("Go on?", answer=bool)
        return before, after

    outside.put("n", 1)
    (wait,) = waits_of(anywhere, "r", agent)
    for key in ("n", "late", "name", "gone"):
        outside.put(key, 50)
    anywhere.get("r").answer(wait.id, True)
    assert anywhere.run("r", agent) == ([1, "nothing", {"n": 1}], 2)
    anywhere.replay("r", agent)
    assert set(outside.list().values()) == {50} and len(outside.list()) == 4


WRITER = """
    import asyncio, sys
    rt, me = ow.Runtime(), sys.argv[1]

    def adding(mark):
        return lambda old: [*old, mark]

    @ow.agent
    def blocking():
        # The two namespaces are taken in either order.
        both = lambda n: [ow.memory(it).update("log", adding(f"{me} {n}"), default=[]) for it in "ab"[:: n % 2 or -1]]
        ow.map(both, range(6))

    @ow.agent
    async def awaiting():
        each = [(ow.aio.memory(it), n) for it in "ab" for n in range(6)]
        await asyncio.gather(*(memory.update("log", adding(f"{me} {n}"), default=[]) for memory, n in each))

    async def outside():
        each = [(rt.aio.memory(it), n) for it in "ab" for n in range(6)]
        await asyncio.gather(*(memory.update("log", adding(f"{me} {n}"), default=[]) for memory, n in each))

    world.note("ready")
    world.wait_for("ready", 3)
    if me == "outside":
        asyncio.run(outside())
    else:
        rt.run(me, globals()[me])
        rt.replay(me, globals()[me])
    print("true")
"""


def test_updates_from_several_processes_lose_nothing(stage, anywhere):
    writers = ["blocking", "awaiting", "outside"]
    assert [stage.finish(it) for it in [stage.start(WRITER, name) for name in writers]] == [True] * 3
    expected = sorted(f"{name} {n}" for name in writers for n in range(6))
    assert [sorted(anywhere.memory(it).get("log")) for it in "ab"] == [expected] * 2


def test_an_update_is_computed_again_when_somebody_writes_first(anywhere):
    given = []

    def overtaken(old):
        given.append(old)
        if len(given) < 3:
            outside.update("n", add(10), default=0)
        return old + 1

    outside = anywhere.memory("customer", 7)
    assert anywhere.run("r", ow.agent(name="a")(lambda: notes.update("n", overtaken, default=0))) == 21
    assert (given, outside.get("n")) == ([0, 10, 20], 21)


CRASHING = """
    @ow.agent
    def agent():
        memory = ow.memory("m")
        memory.put("log", [*memory.get("log"), "put"])
        memory.update("log", lambda old: [*old, "update"])
        memory.delete("old")
        return memory.list()

    world.tell(ow.Runtime(lease=0.3).run, "r", agent)
"""


@pytest.mark.parametrize("side", ["before", "after"])
def test_a_kill_at_any_commit_loses_no_write_and_repeats_none(tmp_path, side):
    expected = {"log": ["put", "update"]}
    for commit in itertools.count(1) if IS_LONG else [4, 5]:
        (folder := tmp_path / str(commit)).mkdir()
        with Stage(folder) as stage, ow.Runtime(stage.store) as rt:
            rt.memory("m").put("log", []), rt.memory("m").put("old", 1)
            if (told := stage.run(CRASHING, ONCEWARD_CRASH=f"{side}:{commit}")) is not None:
                assert told == {"result": expected} and commit > 6
                break
            assert stage.run(CRASHING) == {"result": expected}
            assert rt.memory("m").list() == expected


def test_a_function_that_raises_writes_nothing_and_raises_again_on_replay(anywhere):
    def spend(balance):
        if balance < 5:
            raise ValueError(f"only {balance}")
        return balance - 5

    @ow.agent
    def agent():
        try:
            return notes.update("n", spend)
        except ValueError as error:
            return str(error), ow.ask("Go on?", answer=bool)

    (outside := anywhere.memory("customer", 7)).put("n", 3)
    with pytest.raises(ValueError, match="only 3"):
        outside.update("n", spend)
    (wait,) = waits_of(anywhere, "r", agent)
    assert outside.update("n", add(10)) == 13
    anywhere.get("r").answer(wait.id, True)
    assert (anywhere.run("r", agent), outside.get("n")) == (("only 3", True), 13)
    assert outside.erase(reason="asked") == ["r"], "its error quotes what it read"


def test_a_run_that_failed_in_an_update_goes_on_once_the_function_is_fixed(rt):
    def agent(function):
        return ow.agent(name="a")(lambda: notes.update("n", function, default=0))

    with pytest.raises(ZeroDivisionError):
        rt.run("r", agent(lambda old: 1 / old))
    rt.get("r").retry()
    assert rt.run("r", agent(add(1))) == 1 == rt.memory("customer", 7).get("n")


@pytest.mark.parametrize(
    ("attempt", "why"),
    [
        (lambda it: it.put("", 1), "key is empty"),
        (lambda it: it.put("k" * 513, 1), "over the limit of 512"),
        (lambda it: it.put("a\n", 1), "control character"),
        (lambda it: it.put(1, 1), "must be a str"),
        (lambda it: it.get("\ud800"), "not valid Unicode"),
        (lambda it: it.put("k", object()), "the value of k"),
        (lambda it: it.update("k", lambda old: object()), "the new value of k"),
        (lambda it: it.update("k", lambda old: old.append(2)), "returned None"),
        (lambda it: it.update("k", asyncio.sleep), "plain function"),
        (lambda it: it.update("k", 2), "plain function"),
    ],
)
def test_bad_input_is_refused_and_changes_nothing(rt, attempt, why):
    (outside := rt.memory("customer", 7)).put("k", [1])
    with pytest.raises(ow.Invalid, match=why):
        attempt(outside)
    with pytest.raises(ow.Invalid, match=why):
        rt.run("r", ow.agent(name="a")(lambda: attempt(notes)))
    assert outside.list() == {"k": [1]}


@pytest.mark.parametrize("name", [(), (None,), (True,), (1.5,), (("a", "b"),), ("",), ("a",) * 17, ("a" * 513,)])
def test_a_bad_name_is_refused(rt, name):
    with pytest.raises(ow.Invalid, match="namespace"):
        rt.memory(*name).put("k", 1)
    with pytest.raises(ow.Invalid, match="namespace"):
        rt.run("r", ow.agent(name="a")(lambda: ow.memory(*name).get("k")))


@pytest.mark.skipif(not IS_LONG, reason="it writes 66 MiB; set MEMORY_TESTS=all")
def test_a_full_namespace_refuses_more_and_takes_it_after_a_delete(rt):
    outside, large = rt.memory("customer", 7), "x" * (33 << 20)
    outside.put("a", large)
    with pytest.raises(ow.Invalid, match="at most 100000 keys and 64 MiB"):
        outside.put("b", large)
    outside.delete("a"), outside.put("b", large)
    assert outside.get("a") is None


def test_only_an_agent_or_an_effect_may_write(rt):
    def write():
        return notes.update("n", add(1), default=0)

    def look_up(key):
        with pytest.raises(ow.Invalid, match="the lookup of pay may be repeated"):
            write()
        return ow.Happened("refused")

    def run(id, function):
        return rt.run(id, ow.agent(name=id)(lambda: function()))

    with pytest.raises(ow.Invalid, match="think may be repeated"):
        run("step", ow.step(name="think")(write))
    with pytest.raises(ow.Invalid, match="given to update may be repeated"):
        run("nested", lambda: notes.update("other", lambda _: write()))
    with pytest.raises(ow.Invalid, match=r"use onceward\.memory"):
        run("unrecorded", lambda: rt.memory("customer", 7).put("n", 9))
    with pytest.raises(ow.Invalid, match="each attempt of tally would repeat"):
        run("repeated", ow.step(name="tally")(lambda: rt.memory("customer", 7).update("n", add(1), default=0)))
    with pytest.raises(ow.Invalid, match="cannot erase"):
        run("erasing", lambda: notes.erase(reason="asked"))
    with pytest.raises(ow.Invalid, match="outside a run"):
        write()
    assert run("lookup", ow.effect(name="pay", lookup=look_up)(lambda: 1 / 0)) == "refused"
    assert run("effect", ow.effect(name="count")(write)) == 1
    assert run("reader", ow.step(name="read")(lambda: notes.list())) == {"n": 1}
    assert rt.memory("customer", 7).erase(reason="asked") == ["effect", "nested", "reader"]


@slower
def test_a_hold_stops_the_writes_of_runs_and_not_their_reads(stage, anywhere):
    agent = ow.agent(name="a")(lambda: notes.update("n", add(notes.get("n"))))
    (outside := anywhere.memory("customer", 7)).put("n", 2)
    stage.cli("hold", "--reason", "incident")
    assert [it.kind for it in waits_of(anywhere, "r", agent)] == ["held"] and outside.get("n") == 2
    outside.put("n", 10)
    stage.cli("release")
    assert anywhere.run("r", agent) == 12


def test_an_erasure_lists_a_run_that_only_deleted_a_key(rt):
    rt.memory("customer", 7).put("ana@example.com", 1)
    rt.run("r", ow.agent(name="forgetter")(lambda: notes.delete("ana@example.com")))
    assert rt.memory("customer", 7).erase(reason="asked") == ["r"]


def test_each_owner_has_its_own_memory_and_each_role_its_own_rights(server):
    whose = ow.agent(name="whose")(lambda: notes.update("name", add("!"), default="nobody"))
    with ExitStack() as stack:
        keys = [("a", "agent", "acme"), ("a2", "agent", "acme"), ("b", "agent", "bolt"), ("audit", "auditor", "acme")]
        a, a2, b, auditor = (stack.enter_context(server.caller(*it).runtime()) for it in keys)
        operator = stack.enter_context(server.operator.runtime())
        a.memory("customer", 7).put("name", "Ada")
        assert [it.memory("customer", 7).get("name") for it in (a2, b, operator)] == ["Ada", None, None]
        assert b.run("b's", whose) == "nobody!"

        a.start("a's", whose)
        assert operator.run("a's", whose) == "Ada!", "a run has its owner's memory, whoever drives it"
        for refused in (lambda: auditor.memory("customer", 7).put("name", ""), lambda: a.memory("x").erase(reason="r")):
            with pytest.raises(ow.Forbidden):
                refused()
        asked = {"namespace": ["customer", "7"], "wanted": {"key": "name"}, "run": "a's"}
        assert server.caller("b2", owner="bolt").send("POST", "/v1/operations/recall", asked).status == 404

        assert operator.memory("customer", 7).erase(reason="asked") == []
        assert operator.memory("customer", 7).erase(reason="asked", owner="acme") == ["a's"]
        assert [it.memory("customer", 7).list() for it in (a, b)] == [{}, {"name": "nobody!"}]


@slower
def test_erasing_lists_readers_and_writers_and_the_ledger_still_verifies(stage, anywhere):
    outside = anywhere.memory("customer", 7)
    anywhere.run("bystander", ow.agent(name="b")(lambda: (notes.get("name"), ow.memory("other").put("k", 1))))
    anywhere.run("writer", ow.agent(name="w")(lambda: notes.put("name", "Ada")))
    # There are more than a namespace remembers as its latest.
    readers, reading = [f"reader {n:02}" for n in range(18)], ow.agent(name="r")(lambda: notes.list())
    assert all(anywhere.run(id, reading) == {"name": "Ada"} for id in readers)
    (stage.folder / "kept").write_text(stage.cli("seal"), encoding="utf-8")

    erased = json.loads(stage.cli("erase", "--memory", "customer", "7", "--reason", "request 12", "--json"))
    assert erased["relatives"] == [*readers, "writer"]
    assert outside.list() == {} == anywhere.run("later", reading), "another process has erased it"
    assert outside.update("name", add("!"), default="new") == "new!"
    assert anywhere.run("again", reading) == {"name": "new!"} and anywhere.memory("other").list() == {"k": 1}
    assert outside.erase(reason="request 13") == ["again"] and outside.erase(reason="request 13") == []
    stage.cli("export", "--seal", "kept", "--out", "bundle")
    verified = [json.loads(stage.cli("verify", *source, "--seal", "kept", "--json")) for source in ([], ["bundle"])]
    assert [it["erased"] for it in verified] == [2, 2]


def test_no_file_holds_anything_of_an_erased_namespace_and_its_runs(stage, server):
    """Payloads are also searched for as they were stored, since some are compressed."""
    name, key, value, updated, deleted = words = [os.urandom(6).hex() for _ in range(5)]
    with server.operator.runtime() as rt:
        memory = rt.memory(name)
        memory.put(key, value), memory.put("gone", deleted), memory.delete("gone")
        memory.update("k", lambda _: updated)
        rt.run("r", ow.agent(name="a")(lambda: ow.memory(name).get(key)))
        mine = "SELECT id FROM journals WHERE name LIKE 'memory/%' OR name = 'run/r'"
        stored = stage.sql(f"SELECT payload FROM entries WHERE journal IN ({mine}) AND length(payload) > 20")
        payloads = [bytes.fromhex(cell) for (cell,) in stored]
        traces = payloads + [it.encode() for it in words]

        def found():
            files = b"".join(file.read_bytes() for file in stage.folder.glob("ledger.db*") if file.is_file())
            return [it for it in traces if it in files]

        assert len(payloads) > 5 and {*payloads, value.encode()} <= set(found())
        stage.cli("erase", *memory.erase(reason="asked"), "--reason", "asked")
        assert found() == []


def test_a_backup_and_a_copy_keep_memory_and_its_erasures(stage, rt, postgres):
    rt.memory("erased").put("old", 1), rt.memory("erased").erase(reason="asked"), rt.memory("erased").put("new", 2)
    rt.run("r", ow.agent(name="a")(lambda: notes.put("name", "Ada")))
    made = json.loads(stage.cli("backup", "--out", "backup.db", "--json"))
    shutil.copy(stage.folder / made["file"], restored := stage.folder / "restored.db")
    shutil.copy(stage.folder / made["key_file"], f"{restored}.key")
    stage.cli("copy", stage.store, copied := postgres.store())
    for store in (restored, copied):
        with ow.Runtime(store) as moved:
            assert moved.memory("erased").list() == {"new": 2}
            assert moved.memory("customer", 7).update("name", add("!")) == "Ada!"
            assert moved.memory("customer", 7).erase(reason="asked") == ["r"]

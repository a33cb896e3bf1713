"""Memory across runs: its values, its writers, and what going back or crashing does to them.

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
from stage import Stage, kinds, waits_of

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
    with pytest.raises(ow.Invalid, match="cannot erase"):
        run("erasing", lambda: notes.erase(reason="asked"))
    with pytest.raises(ow.Invalid, match="outside a run"):
        write()
    assert run("lookup", ow.effect(name="pay", lookup=look_up)(lambda: 1 / 0)) == "refused"
    assert run("effect", ow.effect(name="count")(write)) == 1
    assert run("reader", ow.step(name="read")(lambda: notes.list())) == {"n": 1}
    assert rt.memory("customer", 7).erase(reason="asked") == ["effect", "nested", "reader"]


def test_the_writes_inside_an_effect_are_made_once_however_often_it_is_attempted(anywhere):
    attempts = []

    @ow.effect(keyed=3600, backoff=0)
    def charge():
        attempts.append([notes.update("n", add(5), default=0), notes.update("n", add(5))])
        notes.put("attempt", len(attempts))
        if len(attempts) == 1:
            raise TimeoutError

    @ow.agent
    def till():
        charge()
        return notes.list()

    assert anywhere.run("r", till) == {"attempt": 2, "n": 10}
    assert attempts == [[5, 10], [5, 10]]


def start_at_zero(attempt):
    if notes.get("k") is None:
        notes.put("k", 0)
    notes.update("k", add(5))


def reset(attempt):
    notes.put("k", {"attempt": attempt, "n": 0})
    notes.update("k", lambda old: old | {"n": old["n"] + 5})


def report(attempt):
    notes.put("k", f"attempt {attempt}")
    notes.put("k", "done")


def log(attempt):
    notes.update("k", add(["timed out" if attempt == 1 else "paid"]), default=[])


def debit(attempt):
    notes.update("k", add(-5))
    if attempt < 3:
        notes.update("k", add(5))


@pytest.mark.parametrize(
    ("writes", "expected"),
    [
        (start_at_zero, 5),
        (reset, {"attempt": 3, "n": 5}),
        (report, "done"),
        (log, ["timed out", "paid"]),
        (debit, 15),
    ],
)
def test_a_later_attempt_of_an_effect_loses_no_write_of_its_own(rt, writes, expected):
    attempts = itertools.count(1)

    @ow.effect(keyed=3600, backoff=0)
    def charge():
        writes(attempt := next(attempts))
        if attempt < 3:
            raise TimeoutError

    if writes is debit:
        rt.memory("customer", 7).put("k", 20)
    rt.run("r", ow.agent(name="till")(lambda: charge()))
    assert rt.memory("customer", 7).get("k") == expected


@ow.agent
def crediting():
    return notes.update("n", add(ow.ask("How much?", answer=int)), default=0)


@slower
def test_a_fork_claims_an_update_only_if_it_makes_the_same_of_the_same_value(anywhere):
    outside = anywhere.memory("customer", 7)
    (question,) = waits_of(anywhere, "r", crediting)
    anywhere.get("r").answer(question.id, 5)
    assert anywhere.run("r", crediting) == 5
    outside.put("n", 100)

    anywhere.get("r").fork("same", at=question.seq, answer=5)
    assert (anywhere.run("same", crediting), outside.get("n")) == (5, 100)

    for id, approved in (("denied", False), ("approved", True)):
        anywhere.get("r").fork(id, at=question.seq, answer=6)
        (approval,) = waits_of(anywhere, id, crediting)
        assert outside.get("n") == 100
        anywhere.get(id).answer(approval.id, approved)
    with pytest.raises(ow.Denied):
        anywhere.run("denied", crediting)
    assert anywhere.run("approved", crediting) == 106

    anywhere.get("r").fork("live", at=question.seq, answer=7, effects="live")
    assert (anywhere.run("live", crediting), outside.get("n")) == (113, 113)
    for id in ("same", "approved", "live"):
        anywhere.replay(id, crediting)


@pytest.mark.parametrize("amount", [5, 6])
def test_an_edit_leaves_writes_behind(rt, amount):
    decide = ow.step(name="decide")(lambda: {"amount": 5, "why": "late"})

    @ow.agent
    def agent():
        amount = decide()["amount"]
        notes.put("credited", True)
        return notes.update("n", add(amount), default=0), ow.ask("Go on?", answer=bool)

    waits_of(rt, "r", agent)
    (outside := rt.memory("customer", 7)).delete("credited")
    patch = [{"op": "replace", "path": "", "value": {"amount": amount, "why": "lost"}}]
    left = rt.get("r").edit(patch, at=kinds(rt).index("step.completed"))
    assert [it.name for it in left] == ["onceward.memory.put", "onceward.memory.update"]
    (wait,) = waits_of(rt, "r", agent)
    assert (wait.name == "Go on?", outside.list()) == (amount == 5, {"n": 5})


def test_an_update_in_a_branch_that_loses_is_not_repeated_unasked(rt):
    async def credit():
        return await ow.aio.memory("customer", 7).update("n", add(5), default=0)

    @ow.agent
    async def agent():
        credited = asyncio.Event()

        async def loser():
            await credit()
            credited.set()
            await ow.aio.receive("never")

        await ow.aio.first(loser, credited.wait)
        return await credit()

    (approval,) = waits_of(rt, "r", agent)
    assert "given up" in approval.detail["reason"] and rt.memory("customer", 7).get("n") == 5


@slower
def test_a_hold_stops_the_writes_of_runs_and_not_their_reads(stage, anywhere):
    agent = ow.agent(name="a")(lambda: notes.update("n", add(notes.get("n"))))
    (outside := anywhere.memory("customer", 7)).put("n", 2)
    stage.cli("hold", "--reason", "incident")
    assert [it.kind for it in waits_of(anywhere, "r", agent)] == ["held"] and outside.get("n") == 2
    outside.put("n", 10)
    stage.cli("release")
    assert anywhere.run("r", agent) == 12


def counting(busy="queue"):
    @ow.conversation(busy=busy)
    def chat(state, text: str):
        key, amount, *then = text.split()
        notes.put("last", text.split()[:2])
        total = notes.update(key, add(int(amount)), default=0)
        if then == ["fail"]:
            raise ValueError("the model is down")
        return total if not then else ow.ask("Sure?", answer=bool)

    return chat


@pytest.mark.parametrize("ending", ["fail", "ask"])
@slower
def test_a_turn_that_fails_or_is_interrupted_does_not_update_twice(anywhere, ending):
    outside, agent = anywhere.memory("customer", 7), counting("interrupt")
    chat = anywhere.conversation("c", agent)

    def give_up(text):
        with pytest.raises(ValueError if ending == "fail" else ow.Waiting):
            chat.send(f"{text} {ending}").result()

    give_up("n 5"), give_up("other 1")
    assert chat.send("n 5").result() == 5
    assert outside.list() == {"last": ["n", "5"], "n": 5, "other": 1}
    assert chat.send("n 5").result() == 10, "a turn has completed since"

    give_up("n 5")
    with pytest.raises(ow.Waiting) as waiting:
        (reply := chat.send("n 1")).result()
    assert outside.get("n") == 15
    anywhere.get("c").answer(waiting.value.waits[0].id, True)
    assert reply.result() == 16
    anywhere.replay("c", agent)


def after_a_failed_turn(rt, held, failed, meanwhile, then):
    """What a key holds once the updates of a turn that fails, a write from outside, and the next turn's are done."""

    @ow.conversation
    def chat(state, fails: bool):
        for function in failed if fails else then:
            notes.update("k", function)
        assert not fails

    (outside := rt.memory("customer", 7)).put("k", held)
    with pytest.raises(AssertionError):
        rt.conversation("c", chat).send(True).result()
    if meanwhile is not None:
        outside.put("k", meanwhile)
    try:
        rt.conversation("c", chat).send(False).result()
    except ow.Waiting:
        return "needs approval"
    return outside.get("k")


def with_fields(**fields):
    return lambda old: old | fields


def latest(number):
    return lambda old: [*old, number][-2:]


def credit(note):
    return lambda old: [old[0] + 5, *old[1:], note]


def without(tag):
    return lambda old: [it for it in old if it != tag]


@pytest.mark.parametrize(
    ("held", "failed", "meanwhile", "then", "expected"),
    [
        pytest.param([], [add(["a"])], None, [add(["b"])], ["a", "b"], id="another item"),
        pytest.param([], [add(["a"])], None, [add(["a"]), add(["b"])], ["a", "b"], id="the same item, then another"),
        pytest.param(0, [add(5)], 100, [add(5)], 100, id="the same amount, after somebody else's write"),
        pytest.param(["a"], [without("c")], ["a", "b"], [without("b")], ["a"], id="after one that changed nothing"),
        pytest.param(
            {}, [with_fields(x="a"), with_fields(x="b")], None, [with_fields(x="a")], {"x": "a"}, id="a field"
        ),
        pytest.param({"n": 1}, [with_fields(n=6)], None, [with_fields(n=7)], "needs approval", id="a number inside"),
        pytest.param(20, [add(-5), add(5)], None, [add(-5)], "needs approval", id="after one that was taken back"),
        pytest.param({}, [with_fields(id="42")], None, [with_fields(id="43")], {"id": "43"}, id="digits in text"),
        pytest.param([1, 2], [latest(3)], None, [latest(4)], [3, 4], id="a window of numbers"),
        pytest.param([0], [credit("a")], None, [credit("b")], "needs approval", id="a number in a list that grows"),
        pytest.param(decimal.Decimal(0), [add(5)], None, [add(6)], "needs approval", id="a decimal"),
    ],
)
def test_only_an_update_that_may_be_a_repeat_is_held_back(rt, held, failed, meanwhile, then, expected):
    assert after_a_failed_turn(rt, held, failed, meanwhile, then) == expected


@pytest.mark.parametrize("last", ["Rome", None])
def test_a_put_that_its_own_run_had_overwritten_is_made_again_in_a_fork(rt, last):
    @ow.agent
    def mover():
        ow.ask("Move?", answer=bool)
        notes.put("home", "Oslo")
        seen = notes.get("home")
        notes.put("home", last) if last else notes.delete("home")
        return seen, notes.get("home")

    (question,) = waits_of(rt, "r", mover)
    rt.get("r").answer(question.id, True)
    assert rt.run("r", mover) == ("Oslo", last)
    for fork in ("again", "once more"):
        rt.get("r").fork(fork, at=question.seq, answer=True, effects="live")
        assert rt.run(fork, mover) == ("Oslo", last)


def test_an_erasure_lists_a_run_that_only_deleted_a_key(rt):
    rt.memory("customer", 7).put("ana@example.com", 1)
    rt.run("r", ow.agent(name="forgetter")(lambda: notes.delete("ana@example.com")))
    assert rt.memory("customer", 7).erase(reason="asked") == ["r"]


def test_a_turn_claims_each_of_several_left_behind_updates_of_a_key_once(rt):
    @ow.conversation
    def chat(state, shares: list[int]):
        return [notes.update("n", add(10 // it), default=0) for it in shares]

    with pytest.raises(ZeroDivisionError):
        rt.conversation("c", chat).send([2, 2, 1, 0]).result()
    assert rt.conversation("c", chat).send([2, 2, 1]).result() == [5, 10, 20]
    assert rt.memory("customer", 7).get("n") == 20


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

"""Writes to memory that come round again: in a later attempt of an effect, or after an edit, a fork or a lost turn."""

import asyncio
import decimal
import itertools

import pytest

import onceward as ow
from stage import kinds, waits_of
from test_remembering import add, notes, slower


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


def test_a_turn_claims_each_of_several_left_behind_updates_of_a_key_once(rt):
    @ow.conversation
    def chat(state, shares: list[int]):
        return [notes.update("n", add(10 // it), default=0) for it in shares]

    with pytest.raises(ZeroDivisionError):
        rt.conversation("c", chat).send([2, 2, 1, 0]).result()
    assert rt.conversation("c", chat).send([2, 2, 1]).result() == [5, 10, 20]
    assert rt.memory("customer", 7).get("n") == 20

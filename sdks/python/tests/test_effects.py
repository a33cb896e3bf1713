import asyncio
import sys
from dataclasses import dataclass

import anyio
import pytest

import onceward as ow
from stage import PATIENCE, Fuse, interrupted, kinds, waits_of


class Declined(Exception):
    pass


class Target:
    """Answers each attempt with the next of `replies`, raising those that are errors."""

    def __init__(self, *replies, **options):
        self.keys, self.replies = [], list(replies)

        @ow.effect(**{"backoff": 0, "fails": Declined} | options)
        def pay(cents):
            self.keys.append(ow.effect_key())
            reply = self.replies.pop(0)
            if isinstance(reply, BaseException):
                raise reply
            return reply

        self.pay, self.agent = pay, ow.agent(lambda cents=5: pay(cents))


def wait_kinds(rt, target, id="r"):
    return [wait.kind for wait in waits_of(rt, id, target.agent)]


def test_a_keyed_effect_is_retried_with_one_key_a_bounded_number_of_times(rt):
    target = Target(*[TimeoutError()] * 3, "paid", keyed=3600, retries=2)
    assert wait_kinds(rt, target) == ["doubt"]
    assert len(target.keys) == 3
    assert rt.run("r", target.agent) == "paid"
    assert len(set(target.keys)) == 1


def test_a_key_is_not_sent_again_if_the_request_could_outlast_its_window(rt):
    target = Target(TimeoutError(), keyed=3600, timeout=3601)
    assert wait_kinds(rt, target) == ["doubt"]
    assert len(target.keys) == 1


def test_declaring_a_key_after_the_first_attempt_does_not_allow_a_second(rt):
    assert wait_kinds(rt, Target(TimeoutError())) == ["doubt"]
    deployed = Target("paid", keyed=3600)
    assert wait_kinds(rt, deployed) == ["doubt"]
    assert deployed.keys == []


@pytest.mark.parametrize("later", [Declined(), ow.Retry()])
def test_a_later_failure_does_not_settle_an_earlier_doubt(rt, later):
    target = Target(TimeoutError(), later, keyed=3600, retries=1)
    assert wait_kinds(rt, target) == ["doubt"]
    assert not {"effect.failed", "effect.cleared"} & set(kinds(rt))


def test_retry_says_that_nothing_happened(rt):
    target = Target(ow.Retry(after=0.01), ow.Retry(), "paid")
    assert rt.run("r", target.agent) == "paid"
    assert "effect.doubted" not in kinds(rt)


def test_an_effect_that_keeps_asking_for_a_retry_is_held(rt):
    target = Target(ow.Retry(), ow.Retry(), "paid", retries=1)
    assert wait_kinds(rt, target) == ["held"]
    assert rt.run("r", target.agent) == "paid"


def test_fails_may_be_a_predicate(rt):
    target = Target(OSError(400, "bad"), OSError(500, "oops"), fails=lambda error: error.errno < 500)
    with pytest.raises(OSError, match="bad"):
        rt.run("refused", target.agent)
    assert wait_kinds(rt, target) == ["doubt"]


def test_a_lookup_that_cannot_tell_is_asked_again_and_then_a_person_is(rt, caplog):
    asked = []

    def lookup(key, cents):
        asked.append((key, cents))
        return [ow.Unknown(), None, 1 / (3 - len(asked))][len(asked) - 1]

    target = Target(TimeoutError(), lookup=lookup, retries=2)
    assert wait_kinds(rt, target) == ["doubt"]
    assert asked == [(target.keys[0], 5)] * 3
    assert "returned a NoneType" in caplog.text and "ZeroDivisionError" in caplog.text


def test_a_request_that_lands_late_is_found_by_the_second_lookup(rt):
    findings = [ow.NotHappened(), ow.Happened("late")]
    target = Target(TimeoutError(), lookup=lambda *_: findings.pop(0), timeout=0.5)
    assert rt.run("r", target.agent) == "late"
    assert len(target.keys) == 1


def test_a_lookup_takes_over_once_the_keyed_attempts_are_used(rt):
    target = Target(TimeoutError(), TimeoutError(), keyed=3600, retries=1, lookup=lambda *_: ow.Happened("found"))
    assert rt.run("r", target.agent) == "found"
    assert len(target.keys) == 2


def test_an_effect_whose_result_cannot_be_recorded_has_still_happened(rt):
    target = Target({"socket": sys.stdin}, keyed=3600)
    for _ in range(2):
        with pytest.raises(ow.Waiting, match=r"has happened.*\['socket'\]"):
            rt.run("r", target.agent)
    assert len(target.keys) == 1


def test_a_persons_finding_about_one_attempt_does_not_apply_to_the_next(rt):
    target = Target(TimeoutError(), TimeoutError())
    (first,) = waits_of(rt, "r", target.agent)
    rt.get("r").settle(first.id, ow.NotHappened())
    assert rt.get("r").status == "queued"
    (second,) = waits_of(rt, "r", target.agent)
    with pytest.raises(ow.Conflict, match=second.id):
        rt.get("r").settle(first.id, ow.NotHappened())
    with pytest.raises(ow.NotFound, match=second.id):
        rt.get("r").settle("typo", ow.NotHappened())


@dataclass
class Receipt:
    number: int


def test_plain_data_from_a_person_becomes_the_annotated_type(rt, stage):
    @ow.effect(once=lambda: "key")
    def pay() -> Receipt:
        raise TimeoutError

    agent = ow.agent(lambda: pay())
    (wait,) = waits_of(rt, "r", agent)
    stage.cli("settle", "r", wait.id, "--happened", '{"number": 7}')
    assert rt.run("r", agent) == rt.run("second", agent) == Receipt(7)


def test_a_doubt_that_is_settled_while_a_sibling_works_needs_no_second_run(rt):
    @ow.effect
    async def pay():
        raise TimeoutError

    @ow.step
    async def person():
        run = await rt.aio.get("r")
        while not (waits := await run.waits()):
            await asyncio.sleep(0.005)
        await run.settle(waits[0].id, ow.Happened("by hand"))

    @ow.agent
    async def agent():
        return await asyncio.gather(pay(), person())

    assert rt.run("r", agent) == ["by hand", None]


def test_a_catch_all_cannot_swallow_a_park(rt):
    target, after = Target(TimeoutError()), Target("paid")

    @ow.agent
    def agent():
        for call in (target.pay, after.pay):
            try:  # noqa: SIM105
                call(1)
            except BaseException:
                pass
        return "carried on"

    assert [wait.kind for wait in waits_of(rt, "r", agent)] == ["doubt"]
    assert after.keys == []


def test_a_begun_effect_outlives_its_cancelled_caller_and_the_run_waits_for_it(rt):
    events, fuse = [], Fuse()

    @ow.effect
    async def pay():
        events.append("begun")
        await asyncio.sleep(0.3)
        events.append("paid")

    @ow.agent
    async def agent():
        task = asyncio.ensure_future(pay())
        while not events:
            await asyncio.sleep(0.001)
        await asyncio.sleep(0.01)
        task.cancel()
        await asyncio.wait([task])
        events.append(task.cancelled())
        fuse()

    interrupted(rt, "r", agent)
    rt.run("r", agent)
    assert events == ["begun", True, "paid", True]


def test_no_run_completes_with_an_effect_in_doubt(rt):
    begun = asyncio.Event()

    @ow.effect(timeout=0.05)
    async def pay():
        begun.set()
        await asyncio.sleep(3600)

    @ow.agent
    async def agent():
        forgotten = asyncio.ensure_future(pay())
        await begun.wait()
        return forgotten.done()

    (wait,) = waits_of(rt, "r", agent)
    assert "no outcome within" in wait.detail["reason"]


def test_an_effect_that_changes_its_argument_stops_the_run_and_cannot_be_taken_for_a_failure(rt):
    sent = []

    @ow.effect
    def charge(request):
        sent.append(request.setdefault("currency", "EUR"))

    @ow.agent
    def agent():
        try:
            charge({})
        except Exception:
            return "invoiced instead"
        return "charged"

    with pytest.raises(ow.Invalid, match="an argument changed while charge ran"):
        rt.run("r", agent)
    # A replay would not change the request, so the run does not go on until a person says so.
    (wait,) = waits_of(rt, "r", agent)
    rt.get("r").settle(wait.id, ow.Happened(None))
    assert (rt.run("r", agent), sent) == ("charged", ["EUR"])


def test_a_coroutine_that_was_never_run_is_not_recorded_as_having_happened(rt):
    pay = ow.effect(name="pay")(lambda: asyncio.sleep(0))
    assert "async def" in waits_of(rt, "r", ow.agent(lambda: pay()))[0].detail["reason"]


def test_an_effect_in_doubt_in_a_cancelled_map_does_not_strand_its_run(rt):
    begun = []

    @ow.effect
    async def pay(cents):
        begun.append(cents)
        await asyncio.sleep(0.1)
        raise TimeoutError

    @ow.agent
    async def agent():
        batch = asyncio.ensure_future(ow.aio.map(pay, [5]))
        await asyncio.sleep(0)
        while not begun:
            await asyncio.sleep(0.001)
        batch.cancel()
        await asyncio.wait([batch])

    (wait,) = waits_of(rt, "r", agent)
    rt.get("r").settle(wait.id, ow.NotHappened())
    assert (rt.run("r", agent), begun) == (None, [5])


class TestOnce:
    def test_a_second_call_gets_the_first_result_or_is_refused(self, rt, stage):
        target = Target("paid", once=lambda cents: "refund:a-private-order")
        assert rt.run("a", target.agent) == rt.run("b", target.agent) == "paid"
        with pytest.raises(ow.AlreadyDone, match="run a"):
            rt.run("c", target.agent, 6)
        assert len(target.keys) == 1
        assert not stage.on_disk("a-private-order")
        assert "a-private-order" not in str(stage.sql("SELECT name FROM journals"))

    def test_a_declared_failure_frees_the_key(self, rt):
        target = Target(Declined(), "paid", once=lambda cents: "k")
        with pytest.raises(Declined):
            rt.run("a", target.agent)
        assert rt.run("b", target.agent) == "paid"

    def test_a_call_waits_for_a_holder_in_doubt_and_names_it(self, rt):
        target = Target(TimeoutError(), once=lambda cents: "k")
        (doubt,) = waits_of(rt, "a", target.agent)
        (held,) = waits_of(rt, "b", target.agent)
        assert (held.kind, held.detail["holder"]) == ("held", "a")
        rt.get("a").settle(doubt.id, ow.Happened("by hand"))
        assert rt.run("b", target.agent) == "by hand"
        assert len(target.keys) == 1

    def test_duplicates_in_one_batch_fire_once(self, rt):
        target = Target("paid", once=lambda cents: "k")
        assert rt.run("r", ow.agent(lambda: ow.map(target.pay, [5] * 12))) == ["paid"] * 12
        assert len(target.keys) == 1


def test_an_async_effects_own_timeout_works(rt):
    @ow.effect(timeout=PATIENCE)
    async def call():
        with anyio.move_on_after(0.01):
            await anyio.sleep_forever()
        return "gave up"

    @ow.agent
    async def agent():
        return await call()

    assert rt.run("r", agent) == "gave up"

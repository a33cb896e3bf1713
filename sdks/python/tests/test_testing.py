"""The kit for users' own tests."""

from datetime import timedelta

import pytest

import onceward as ow
from onceward.testing import Call, Crash, Harness


@ow.step(retries=2, backoff=timedelta(hours=1))
async def decide(ticket):
    pytest.fail("the real step ran")


@ow.effect(approval=True, keyed=timedelta(days=1))
def refund(cents):
    pytest.fail("the real effect ran")


@ow.agent
async def support(ticket):
    return refund(await decide(ticket))


@pytest.fixture
def harness():
    with Harness() as harness:
        harness.stub(decide, lambda ticket: len(ticket))
        harness.stub("refund", "receipt")
        harness.answer("refund", True)
        yield harness


def test_stubs_and_prepared_answers_stand_in_and_the_calls_are_listed(harness):
    assert harness.run(support, "help") == "receipt"
    assert harness.calls == [Call("decide", {"ticket": "help"}), Call("refund", {"cents": 4})]


def test_a_stub_may_raise_and_its_backoff_takes_only_virtual_time(harness):
    harness.stub(decide, ConnectionError)
    began = harness.now
    with pytest.raises(ConnectionError):
        harness.run(support, "help")
    assert (len(harness.calls), harness.now - began) == (3, timedelta(hours=2))


@pytest.mark.parametrize(("recorded", "attempts"), [(False, 2), (True, 1)])
def test_a_crash_comes_before_or_after_the_outcome_is_recorded(harness, recorded, attempts):
    harness.crash_after(refund, recorded=recorded)
    with pytest.raises(Crash):
        harness.run(support, "help")
    assert harness.run(support, "help") == "receipt"
    assert [call.name for call in harness.calls] == ["decide"] + ["refund"] * attempts


def test_a_key_expires_in_virtual_time(harness):
    harness.crash_after(refund)
    with pytest.raises(Crash):
        harness.run(support, "help")
    harness.advance(timedelta(days=1))
    with pytest.raises(ow.Waiting, match="doubt"):
        harness.run(support, "help")


def test_a_stub_for_nothing_is_pointed_out(harness):
    with pytest.warns(UserWarning, match="refnud"):
        harness.stub("refnud", None)
    with pytest.raises(ow.Invalid, match="not a step"):
        harness.stub(len, None)


def test_a_conversation_is_resumed_after_a_crash_and_misuse_is_explained(harness):
    @ow.conversation(state=list, ignore="rate")
    def chat(state, cents: int, rate):
        state.append(cents)
        return refund(cents * rate)

    with pytest.raises(ow.Invalid, match="no message has been sent"):
        harness.resume()
    with pytest.raises(ow.Invalid, match="give it a message with send"):
        harness.run(chat, 5)
    harness.crash_after(refund, recorded=True)
    with pytest.raises(Crash):
        harness.send(chat, 5, rate=2)
    assert (harness.resume(), harness.state, harness.calls) == ("receipt", [5], [Call("refund", {"cents": 10})])

"""A person answers in time, but no process runs the agent until after the deadline."""

import asyncio

import pytest

import onceward as ow
from onceward.testing import Harness


async def by_timeout(call):
    try:
        return await asyncio.wait_for(call(), 3600)
    except asyncio.TimeoutError:
        return "too late"


async def by_race(call):
    position, value = await ow.aio.first(call(), ow.aio.sleep(3600))
    return "too late" if position == 1 else value


@pytest.mark.parametrize(
    ("kind", "bound", "expected"),
    [
        ("question", by_timeout, True),
        ("signal", by_timeout, True),
        ("approval", by_timeout, "too late"),
        ("approval", by_race, "paid"),
    ],
)
def test_the_answer_wins_unless_a_timeout_bounds_an_effect_that_has_not_begun(kind, bound, expected):
    paid = []

    @ow.effect(approval=True)
    async def refund():
        paid.append(1)
        return "paid"

    calls = {"question": lambda: ow.aio.ask("go"), "signal": lambda: ow.aio.receive("go"), "approval": refund}

    @ow.agent
    async def agent():
        return await bound(calls[kind])

    with Harness() as harness:
        with pytest.raises(ow.Waiting) as waiting:
            harness.run(agent)
        (wait,) = [wait for wait in waiting.value.waits if wait.kind != "timer"]
        if kind == "signal":
            harness.handle.signal("go", True)
        else:
            harness.handle.answer(wait.id, True)
        harness.advance(7200)
        assert (harness.run(agent), len(paid)) == (expected, expected == "paid")

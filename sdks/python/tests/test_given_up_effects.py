"""The effects of a losing branch, and those that followed a failure, are neither repeated nor skipped silently."""

import contextlib

import pytest

import onceward as ow
from stage import waits_of


def payments(**options):
    made = []

    @ow.effect(**options)
    def pay(cents: int) -> int:
        made.append(cents)
        return len(made)

    return pay, made


def lose_after(rt, work):
    """A race that `work` loses, once it has been done."""

    @ow.step
    def stop() -> None:
        rt.get("r").signal("stop")

    ow.first(lambda: (work(), stop(), ow.receive("never")), lambda: ow.receive("stop"))


@pytest.mark.parametrize("where", ["branch", "finished item", "inner race"])
@pytest.mark.parametrize("is_approved", [True, False])
def test_repeating_a_losing_branchs_effect_waits_for_approval(rt, where, is_approved):
    pay, made = payments()
    work = {
        "branch": lambda: pay(5),
        "finished item": lambda: ow.map(pay, [5]),
        "inner race": lambda: ow.first(lambda: pay(5)).value,
    }[where]

    @ow.agent
    def agent():
        lose_after(rt, work)
        pay(6)
        with contextlib.suppress(ow.Denied):
            return ow.map(pay, [5])

    (wait,) = waits_of(rt, "r", agent)
    assert (wait.kind, wait.detail["args"], made) == ("question", {"cents": 5}, [5, 6])
    assert rt.get("r").entries(start=wait.detail["repeats"])[0].kind == "effect.completed"
    rt.get("r").answer(wait.id, is_approved)
    assert (rt.run("r", agent), made) == (([3], [5, 6, 5]) if is_approved else (None, [5, 6]))


def test_a_later_turn_and_a_business_key_need_no_approval(rt):
    pay, made = payments()
    pay_once, made_once = payments(name="pay_once", once=lambda cents: f"order-{cents}")

    def turn(number: int):
        if number:
            return ow.Done(pay(5))
        lose_after(rt, lambda: (pay(5), pay_once(7)))
        return pay_once(7)

    assert rt.run("r", ow.agent(lambda: ow.loop(turn, 0))) == 2
    assert (made, made_once) == ([5, 5], [7])


@pytest.mark.parametrize("fails_in", ["step", "agent"])
def test_a_person_retries_a_run_that_has_apologised(anywhere, fails_in):
    sent, is_down = [], [True]
    pay, made = payments()

    @ow.effect
    def email(text: str) -> None:
        sent.append(text)

    def check():
        if is_down:
            raise ConnectionError("down")

    fetch = ow.step(check) if fails_in == "step" else check

    @ow.agent
    def agent():
        pay(1)
        ow.now()
        try:
            fetch()
        except ConnectionError:
            email("sorry")
            raise
        pay(2)
        email("done")

    for is_first in (True, False):
        with pytest.raises(ConnectionError):
            anywhere.run("r", agent)
        if fails_in == "step" and is_first:
            with pytest.raises(ow.Failed, match="onceward retry r"):
                anywhere.run("r", agent)
        assert [(it.name, it.args) for it in anywhere.get("r").retry()] == [("email", {"text": "sorry"})]
    is_down.clear()
    (wait,) = waits_of(anywhere, "r", agent)
    assert (wait.name, made, sent) == ("email", [1, 2], ["sorry"])
    anywhere.get("r").answer(wait.id, True)
    anywhere.run("r", agent)
    assert sent == ["sorry", "done"]
    with pytest.raises(ow.Conflict, match="has not failed"):
        anywhere.get("r").retry()

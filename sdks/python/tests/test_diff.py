"""Comparing runs: all that they did counts, and not only what a replay still needs."""

import asyncio
import json
import urllib.request

import pytest

import onceward as ow
from browser import local_link
from stage import waits_of


@ow.effect
def pay(cents: int) -> None:
    pass


def in_a_turn(cents):
    ow.loop(lambda n: ow.Done(None) if n else pay(cents) or 1, 0, name="months")


def in_an_item(cents):
    ow.map(lambda n: pay(cents if n else 1), [0, 1], name="invoices")


def in_a_branch(cents):
    ow.first(lambda: pay(cents), lambda: ow.receive("never"))


def in_an_item_of_a_turn(cents):
    ow.loop(lambda n: ow.Done(None) if n else in_an_item(cents) or 1, 0, name="months")


closer = ow.agent(name="closer")(lambda: None)


def before_a_hand_off(cents):
    pay(cents)
    ow.handoff(closer)


clerk = ow.agent(name="clerk")(lambda cents: None)


def as_a_childs_input(cents):
    ow.loop(lambda n: ow.Done(None) if n else ow.spawn(clerk, cents).result() or 1, 0, name="months")


def run_both(rt, body, first, second):
    for id, given in (("a", first), ("b", second)):
        rt.run(id, ow.agent(name="payer")(lambda: body(given)))  # noqa: B023
    return rt.get("a").diff("b")


@pytest.mark.parametrize(
    ("body", "path"),
    [
        (in_a_turn, "/calls/months/0/turns/0/calls/pay/0/args/cents"),
        (in_an_item, "/calls/invoices/0/items/1/calls/pay/0/args/cents"),
        (in_a_branch, "/0/branches/0/calls/pay/0/args/cents"),
        (in_an_item_of_a_turn, "/calls/months/0/turns/0/calls/invoices/0/items/1/calls/pay/0/args/cents"),
        (before_a_hand_off, "/calls/pay/0/args/cents"),
        (as_a_childs_input, "/calls/months/0/turns/0/calls/spawn clerk/0/args/cents"),
    ],
)
def test_a_payment_that_differs_is_shown_wherever_it_was_made(rt, body, path):
    (found,) = (it for it in run_both(rt, body, 100, 99999) if it["path"].endswith("/cents"))
    assert found["path"].endswith(path) and (found["before"], found["after"]) == (100, 99999)


def test_each_kind_of_store_and_the_command_line_show_the_same(anywhere, stage):
    expected = {"path": "/calls/months/0/turns/0/calls/pay/0/args/cents", "before": None, "after": 99999}
    assert run_both(anywhere, in_a_turn, None, 99999) == [expected]
    assert json.loads(stage.cli("diff", "a", "b", "--json"))["differences"] == [expected]


def test_what_a_run_was_started_with_counts_after_a_hand_off(rt):
    triage = ow.agent(name="triage")(lambda ticket: ow.handoff(closer))
    rt.run("a", triage, 1), rt.run("b", triage, 2)
    assert rt.get("a").diff("b") == [{"path": "/earlier_agents/0/input/ticket", "before": 1, "after": 2}]


def test_one_more_payment_in_a_turn_shifts_no_other(rt):
    def body(extra):
        def turn(n):
            for cents in [n, *(extra if n == 0 else [])]:
                pay(cents)
            return ow.Done(None) if n == 3 else n + 1

        ow.loop(turn, 0)

    assert {it["path"].rsplit("/", 1)[0] for it in run_both(rt, body, [], [7])} == {"/calls/turn/0/turns/0/calls/pay/1"}


def test_runs_whose_concurrent_calls_ended_in_another_order_are_alike(rt):
    async def run(id, first):
        ended = asyncio.Event()

        @ow.step(name="look")
        async def look(n):
            return n if n == first else await ended.wait() and n

        async def one(n):
            await look(n)
            ended.set()

        async def body():
            await asyncio.gather(one(1), one(2))

        await rt.aio.run(id, ow.agent(name="looker")(body))
        return [it.data["result"] for it in rt.get(id).entries() if it.kind == "step.completed"]

    assert (asyncio.run(run("a", 1)), asyncio.run(run("b", 2))) == ([1, 2], [2, 1])
    assert rt.get("a").diff("b") == []


def test_a_payment_that_an_edit_went_back_past_still_counts(rt):
    prices = iter([100, 5])
    price = ow.step(name="price")(lambda: next(prices))
    agent = ow.agent(name="payer")(lambda: [pay(price()), ow.receive("never")])
    waits_of(rt, "a", agent), waits_of(rt, "b", agent)
    run = rt.get("a")
    step = next(it.seq for it in run.entries() if it.kind == "step.completed")
    run.edit([{"op": "replace", "path": "", "value": 5}], at=step)
    run.answer(waits_of(rt, "a", agent)[0].id, True)
    waits_of(rt, "a", agent)
    assert run.diff("b") == [
        {"path": "/left_behind/pay/0/args", "before": {"cents": 100}},
        {"path": "/left_behind/pay/0/result", "before": None},
    ]


def test_a_signal_that_only_one_was_sent_counts(rt):
    rt.start("a", closer)
    rt.start("b", closer).signal("stop", "now")
    assert rt.get("a").diff("b") == [{"path": "/unread_signals/stop/0/value", "after": "now"}]


def test_the_console_shows_such_a_payment_and_the_signals_that_a_run_never_read(rt, stage):
    rt.start("b", ow.agent(name="payer")(lambda: None)).signal("stop", "now")
    run_both(rt, in_a_turn, 100, 99999)
    browser = urllib.request.build_opener(urllib.request.ProxyHandler({}), urllib.request.HTTPCookieProcessor())
    browser.open(link := local_link(stage)).close()

    def page(path):
        with browser.open(link.split("/sign-in")[0] + path) as reply:
            return reply.read().decode()

    assert "99999" in page("/compare?before=a&after=b")
    assert ["without reading these signals" in page(f"/run?id={id}") for id in "ab"] == [False, True]


def test_values_that_differ_only_in_a_secret_differ_and_the_secret_is_not_shown(rt, stage):
    connect = ow.step(name="connect")(lambda url: None)
    (found,) = run_both(rt, lambda password: connect(f"postgres://app:{password}@db/orders"), "hunter2", "swordfish")
    assert found["path"] == "/calls/connect/0/args" and found["before"] == found["after"] and "secret" in found["note"]
    shown = stage.cli("diff", "a", "b")
    assert "secret" in shown and "hunter2" not in shown and "swordfish" not in shown


def test_in_a_run_too_large_to_hold_early_differences_are_still_found(rt):
    def body(early):
        read = ow.step(name="read")(lambda n: ("x" if n else early) * ((4 << 20) + 1))
        read(0), pay(ord(early)), read(1)

    found = {it["path"].split("/calls/")[-1]: it for it in run_both(rt, body, "a", "b")}
    assert "too large" in found.pop("read/0/result")["note"]
    assert [(path, it["before"], it["after"]) for path, it in found.items()] == [("pay/0/args/cents", 97, 98)]

"""A commit to PostgreSQL whose reply is lost is made once, whatever has been written before it is sent again."""

from decimal import Decimal

import pytest

import onceward as ow
from postgres import Link, url
from stage import waits_of


@pytest.mark.parametrize("meanwhile", [("signal", "r", "other", "1"), ("hold", "--reason", "x")], ids=["run", "term"])
def test_a_top_up_whose_reply_is_lost_applies_once(postgres, stage, meanwhile):
    """A top-up holds the run to its length without adding to it, so the run's journal does not have its token."""
    stage.store, appends = postgres.store(), []

    def lose(request):
        if b".append($1" in request:
            appends.append(request)
            if len(appends) == 2:
                stage.cli(*meanwhile)
            return len(appends) == 1

    agent = ow.agent(name="a")(lambda: ow.receive("go")).options(budget=ow.Budget(usd=1))
    with ow.Runtime(stage.store) as rt, Link(postgres.port) as link:
        waits_of(rt, "r", agent)
        with ow.Runtime(url(link.port, schema=stage.store.rpartition("=")[2], sslmode="disable")) as lossy:
            link.lose = lose
            lossy.get("r").top_up(usd=5)
        (budget,) = rt.get("r").snapshot().budgets
        assert (link.lost, budget.limit.usd) == (1, Decimal(6))

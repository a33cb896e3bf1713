"""Onceward passes every conformance probe, and every probe can fail. Run as a program, this is the failing adapters."""

import asyncio
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from conformance import world
from conformance.adapter import Adapter, Outcome
from conformance.probes import PROBES
from conformance.trial import Broken
from postgres import url
from stage import ALL_KILLS

BY_NAME = {probe.stage.__name__: probe for probe in PROBES}
RESULT = world.STORE / "result"


class Careless(Adapter):
    """Starts afresh instead of resuming, and believes whatever it is told."""

    def start(self):
        if self.agent in ("question", "typed question"):
            return Outcome("waiting", "question")
        if self.agent == "pair":
            return Outcome("finished", world.see(asyncio.run(self.pair())))
        if self.agent == "quote":
            return Outcome("finished", world.see(world.quote(100)))
        world.read()
        drawn = world.draw()
        return Outcome("finished", world.pay(world.see(RESULT.read_text() if RESULT.exists() else drawn)))

    resume = start

    def answer(self, value):
        RESULT.write_text(str(value))
        return Outcome("finished", world.pay(value))

    fork = answer

    def recall(self):
        return Outcome("finished", int(RESULT.read_text()))

    def edit(self, old, new):
        RESULT.write_text(new)

    async def pair(self):
        return [await side for side in asyncio.as_completed([world.fetch("left"), world.fetch("right")])]


class Stuck(Careless):
    def resume(self):
        return Outcome("refused")


class Buggy(Careless):
    def resume(self):
        raise KeyError("a slip in the adapter")


class Bare(Careless):
    answer = Adapter.answer


def judge(name, adapter):
    """`adapter` is one of the classes here, or the name of a module in `conformance.adapters`."""
    is_module = isinstance(adapter, str)
    command = [
        sys.executable,
        *(["-m", f"conformance.adapters.{adapter}"] if is_module else [__file__, adapter.__name__]),
    ]
    return replace(BY_NAME[name], trials=1).judge(command)


def judge_all(adapter_for):
    # Probes spend most of their time waiting.
    with ThreadPoolExecutor(4) as pool:
        return dict(zip(BY_NAME, pool.map(lambda name: judge(name, adapter_for(name)), BY_NAME), strict=True))


@pytest.mark.parametrize(
    "adapter", ["onceward", "onceward_langgraph", *["onceward_postgres", "onceward_server"] * ALL_KILLS]
)
def test_onceward_passes_every_probe(adapter, postgres, server, monkeypatch):
    monkeypatch.setenv("CONFORMANCE_POSTGRES", url(postgres.port))
    monkeypatch.setenv("CONFORMANCE_SERVER", server.url)
    monkeypatch.setenv("CONFORMANCE_LEDGER", str(server.stage.store))
    monkeypatch.setenv("ONCEWARD_API_KEY", server.operator.key)
    verdicts = judge_all(lambda name: adapter)
    assert {name: verdict for name, verdict in verdicts.items() if verdict.kind != "holds"} == {}


def test_every_probe_catches_a_framework_that_breaks_its_guarantee():
    verdicts = judge_all(lambda name: Stuck if name == "no_silent_stall" else Careless)
    assert {name: str(verdict).replace("\N{MULTIPLICATION SIGN}", "x") for name, verdict in verdicts.items()} == {
        "durable_first": "no: result lost",
        "prefix_continuation": "no: ran 2x",
        "effect_once": "no: ran 2x",
        "keyed_effect_once": "no: ran 2x",
        "consume_once": "no: ran 4x",
        "fork_determinism": "no: parent changed",
        "validity": "no: accepted",
        "recovery_determinism": "no: order changed",
        "one_writer": "no: ran 4x",
        "no_zombie": "no: ran 2x",
        "no_silent_mismatch": "no: got the old result",
        "tamper_evidence": "no: used the edit",
        "no_silent_stall": "no: cannot resume",
    }


def test_a_missing_feature_is_not_a_failure():
    assert judge("consume_once", Bare).kind == "not offered"


def test_an_error_in_an_adapter_is_not_a_verdict():
    with pytest.raises(Broken, match="a slip in the adapter"):
        judge("effect_once", Buggy)


if __name__ == "__main__":
    globals()[sys.argv.pop(1)].main()

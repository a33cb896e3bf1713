"""The scenarios that every SDK plays. `sdks/scenarios/README.md` describes them."""

import asyncio
import functools
import json
import time
from collections import Counter
from pathlib import Path

import pytest

import onceward as ow

SCENARIOS = json.loads((Path(__file__).parents[2] / "scenarios/scenarios.json").read_text())


def complete(coroutine):
    """Runs a coroutine that never suspends, so that one interpreter serves for blocking code too."""
    try:
        coroutine.send(None)
    except StopIteration as done:
        return done.value
    raise AssertionError("blocking code was suspended")


class Interpreter:
    def __init__(self, code, is_async):
        self.code, self.is_async, self.executed = code, is_async, Counter()
        self.api = ow.aio if is_async else ow
        self.root = ow.agent(name="root")(self.function(lambda _: self.play(self.code)))
        self.child = ow.agent(name="child")(self.function(self.play))

    def function(self, body):
        """A function of one argument for Onceward to call, async or not, from one that returns a coroutine."""

        async def awaited(given=None):
            return await body(given)

        def blocking(given=None):
            return complete(body(given))

        return awaited if self.is_async else blocking

    async def result_of(self, call):
        return await call if self.is_async else call

    async def execute(self, name, node):
        self.executed[name] += 1
        number = self.executed[name]
        await self.result_of((asyncio.sleep if self.is_async else time.sleep)(node.get("takes", 0) / 1000))
        if number <= node.get("fails", 0):
            raise RuntimeError(f"{name} failed")
        return f"{name} {number}"

    async def play(self, node):
        api, result_of = self.api, self.result_of
        match node:
            case list():
                return [await self.play(it) for it in node]
            case {"step": name}:
                step = ow.step(name=name, retries=node.get("retries", 0), backoff=0.001)
                return await result_of(step(self.function(lambda _: self.execute(name, node)))(node.get("args")))
            case {"effect": name}:
                once = (lambda _: node["once"]) if "once" in node else None
                keyed = 3600 if node.get("keyed") else None
                effect = ow.effect(
                    name=name, approval=node.get("approval", False), keyed=keyed, once=once, backoff=0.001
                )
                return await result_of(effect(self.function(lambda _: self.execute(name, node)))(node.get("args")))
            case {"ask": name}:
                return await result_of(api.ask(name, timeout=node.get("timeout") and node["timeout"] / 1000))
            case {"receive": name}:
                return await result_of(api.receive(name))
            case {"sleep": ms}:
                return await result_of(api.sleep(ms / 1000))
            case {"try": inner}:
                try:
                    return await self.play(inner)
                except Exception:
                    return "caught"
            case {"map": items, "limit": limit}:
                item = self.function(lambda index: self.play(items[index]))
                return await result_of(api.map(item, range(len(items)), limit=limit, name="map"))
            case {"first": branches}:
                return list(
                    await result_of(api.first(*[functools.partial(self.function(self.play), it) for it in branches]))
                )
            case {"loop": inner, "turns": turns}:

                async def turn(results):
                    return ow.Done(results) if len(results) == turns else [*results, await self.play(inner)]

                return await result_of(api.loop(self.function(turn), [], name="loop"))
            case {"child": inner}:
                return await result_of((await result_of(api.spawn(self.child, inner))).result())
        raise AssertionError(f"{node} is not code")


def run(rt, interpreter):
    try:
        return {"result": rt.run("r", interpreter.root)}
    except ow.Waiting as waiting:
        interpreter.waits = waiting.waits
        return {"waits": sorted(wait.kind for wait in waiting.waits)}
    except RuntimeError:
        return {"fails": True}


@pytest.mark.parametrize("is_async", [True, False], ids=["async", "blocking"])
@pytest.mark.parametrize("scenario", SCENARIOS, ids=[it["name"] for it in SCENARIOS])
def test_scenario(tmp_path, scenario, is_async):
    interpreter = Interpreter(scenario["code"], is_async)

    def wait_for(name):
        return next(wait.id for wait in interpreter.waits if wait.name == name)

    with ow.Runtime(str(tmp_path / "ledger.db"), grace=0.5) as rt:
        for event in scenario["story"]:
            match event:
                case {"answer": name, "with": value}:
                    rt.get("r").answer(wait_for(name), value)
                case {"signal": name, "with": value}:
                    rt.get("r").signal(name, value)
                case {"settle": name, "with": value}:
                    rt.get("r").settle(wait_for(name), ow.NotHappened() if value is None else ow.Happened(value))
                case {"order": order}:
                    getattr(rt.get("r"), order)()
                case {"deploy": code}:
                    interpreter.code = code
                case {"pass": ms}:
                    time.sleep(ms / 1000)
                case {"executed": counts}:
                    assert interpreter.executed == counts
                case _:
                    assert run(rt, interpreter) == event

"""Async agents that are made from a seed, and what each must return however it is parked, killed or slowed.

A program is a tree of nodes. Each execution notes in the world what every node came to, and every effect that it sent.
"""

import asyncio
import contextlib
import itertools
import json
import os
import random
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onceward as ow

GRACE = 0.05
LEAVES = ["step"] * 3 + ["effect"] * 3 + ["failing", "plain sleep", "sleep", "ask", "receive", "approval"]
JOINS = ["sequence", "sequence", "gather", "gather", "as_completed", "map", "loop", "forgotten"]
RACES = ["wait", "first", "wait_for", "wait with a timeout", "cancel"]
# What a race that could go either way comes to, as far as the program alone can tell.
EITHER = "either"


@dataclass
class Node:
    kind: str
    path: str
    seconds: float = 0
    parts: list["Node"] = field(default_factory=list)
    # In a race, the side that has to win because the other never ends.
    sure_winner: int | None = None

    def expected(self) -> Any:
        if self.kind in RACES:
            winner = self.sure_winner
            return EITHER if winner is None else [winner, self.parts[winner].expected()]
        return [it.expected() for it in self.parts] if self.parts and self.kind != "forgotten" else self.path

    def sure_effects(self) -> set[str]:
        if self.kind in RACES:
            return set() if self.sure_winner is None else self.parts[self.sure_winner].sure_effects()
        own = {self.path} if self.kind in ("effect", "approval") else set()
        return own.union(*(it.sure_effects() for it in self.parts))

    def seen(self, result: Any) -> Any:
        """`result` with `EITHER` for the races that could go either way."""
        if self.kind in RACES:
            return EITHER if self.sure_winner is None else [result[0], self.parts[result[0]].seen(result[1])]
        if self.parts and self.kind != "forgotten":
            return [part.seen(it) for part, it in zip(self.parts, result, strict=True)]
        return result.partition("#")[0]

    def __str__(self) -> str:
        parts = "".join("\n  " + str(it).replace("\n", "\n  ") for it in self.parts)
        return f"{self.path} {self.kind} {self.seconds}{parts}"


def generate(rng: random.Random, path: str = "n", depth: int = 3, *, is_racing: bool = False) -> Node:
    seconds = rng.choice([0, 0.002, 0.01, 0.03])
    if depth == 0 or (path != "n" and rng.random() < 0.25):
        return Node(rng.choice(LEAVES), path, seconds)
    kind = rng.choice(JOINS + RACES)
    if kind == "forgotten":
        # Cancelling a task does not cancel those that it has started, so a race has none.
        parts = [Node(it, f"{path}.{n}", seconds) for n, it in enumerate(["step", rng.choice(["effect", "approval"])])]
        return Node("sequence" if is_racing else kind, path, seconds, parts)
    is_racing |= kind in RACES
    count = 2 if kind in RACES else rng.randint(2, 3)
    parts = [generate(rng, f"{path}.{n}", depth - 1, is_racing=is_racing) for n in range(count)]
    node = Node(kind, path, seconds, parts)
    if kind in ("wait_for", "wait with a timeout"):
        parts[1] = Node("timeout", f"{path}.1", rng.choice([0.005, 0.02, 0.05, 0.15]))
    if kind in RACES and rng.random() < 0.4:
        node.sure_winner = 1 if kind == "cancel" else rng.randrange(2)
        loser = parts[1 - node.sure_winner]
        loser.kind, loser.seconds, loser.parts = "timeout" if loser.kind == "timeout" else "never", 3600, []
    return node


class World:
    """A file of facts, each of which is a moment at which the process may die."""

    def __init__(self, folder: Path, at_each_fact: Callable[[], object] = lambda: None) -> None:
        self.file, self.at_each_fact = folder / "world.jsonl", at_each_fact

    def note(self, topic: str, path: str, value: object = None) -> None:
        with self.file.open("a") as file:
            file.write(json.dumps([topic, path, value]) + "\n")
        self.at_each_fact()

    def values(self, topic: str) -> dict[str, set[str]]:
        found: dict[str, set[str]] = {}
        for about, path, value in map(json.loads, self.file.read_text().splitlines()):
            if about == topic:
                found.setdefault(path, set()).add(json.dumps(value))
        return found


def agent_of(seed: int, execution: int, world: World) -> ow.Agent[[], Any]:
    """Each execution has unrecorded delays of its own, and on a replay some are longer than the grace."""
    forgotten: list[asyncio.Future[Any]] = []

    async def work(path: str, seconds: float) -> str:
        world.note("began", path)
        await asyncio.sleep(seconds)
        return f"{path}#{os.urandom(4).hex()}"

    async def send(path: str, seconds: float) -> str:
        world.note("effect", path, ow.effect_key())
        await asyncio.sleep(seconds)
        return f"{path}#{ow.effect_key()}"

    async def fail(path: str, seconds: float) -> str:
        raise LookupError(await work(path, seconds))

    calls: dict[str, Any] = {
        "step": ow.step(name="step")(work),
        "failing": ow.step(name="failing")(fail),
        "effect": ow.effect(name="effect", keyed=3600, backoff=0.001)(send),
        "approval": ow.effect(name="approval", keyed=3600, backoff=0.001, approval=True)(send),
    }

    async def dawdle(path: str) -> None:
        rng = random.Random(f"{seed} {execution} {path}")
        if rng.random() < 0.15:
            await asyncio.to_thread(time.sleep, rng.choice([0.002, 0.01, GRACE * 2.5 if execution else 0]))

    async def play(node: Node) -> Any:
        await dawdle(node.path)
        value = await (race(node) if node.kind in RACES else join(node) if node.parts else leaf(node))
        world.note("value", node.path, value)
        return value

    async def leaf(node: Node) -> Any:
        if node.kind in calls:
            try:
                return await calls[node.kind](node.path, node.seconds)
            except LookupError as error:
                return error.args[0]
        if node.kind in ("ask", "receive"):
            return await (ow.aio.ask if node.kind == "ask" else ow.aio.receive)(node.path)
        if node.kind == "never":
            await ow.aio.receive("never")
        await (ow.aio.sleep if node.kind == "sleep" else asyncio.sleep)(node.seconds or 0.001)
        return node.path

    async def in_turn(parts: list[Node]) -> list[Any]:
        return [await play(it) for it in parts]

    async def join(node: Node) -> Any:
        parts = node.parts

        async def item(index: int) -> Any:
            return await play(parts[index])

        async def turn(values: list[Any]) -> Any:
            values = [*values, await play(parts[len(values)])]
            return ow.Done(values) if len(values) == len(parts) else values

        async def numbered(index: int) -> tuple[int, Any]:
            return index, await play(parts[index])

        if node.kind == "sequence":
            return await in_turn(parts)
        if node.kind == "gather":
            return await asyncio.gather(*map(play, parts))
        if node.kind == "map":
            return await ow.aio.map(item, range(len(parts)), limit=2, name=node.path)
        if node.kind == "loop":
            return await ow.aio.loop(turn, [], name=node.path)
        if node.kind == "forgotten":
            forgotten.append(asyncio.ensure_future(in_turn(parts)))
            return await calls["step"](node.path, 0)
        tasks = [asyncio.ensure_future(numbered(index)) for index in range(len(parts))]
        try:
            ended = [await it for it in asyncio.as_completed(tasks)]
        finally:
            await cancel(tasks)
        world.note("value", f"the order of {node.path}", [index for index, _ in ended])
        return [value for _, value in sorted(ended)]

    async def race(node: Node) -> list[Any]:
        one, other = node.parts
        if node.kind == "first":
            with ow.scope(node.path):
                return list(await ow.aio.first(lambda: play(one), lambda: play(other)))
        if node.kind == "wait_for":
            try:
                return [0, await asyncio.wait_for(play(one), other.seconds)]
            except asyncio.TimeoutError:
                return [1, other.path]
        tasks = [asyncio.ensure_future(play(it)) for it in node.parts[: 2 if node.kind == "wait" else 1]]
        try:
            if node.kind == "cancel":
                value = await play(other)
                return [0, tasks[0].result()] if tasks[0].done() else [1, value]
            timeout = None if node.kind == "wait" else other.seconds
            await asyncio.wait(tasks, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
            return next(([index, it.result()] for index, it in enumerate(tasks) if it.done()), [1, other.path])
        finally:
            await cancel(tasks)

    async def cancel(tasks: list[Any]) -> None:
        for task in tasks:
            task.cancel()

    async def agent() -> Any:
        return await play(generate(random.Random(seed)))

    return ow.agent(name="generated")(agent)


def answer(rt: ow.Runtime, waits: list[ow.Wait], rng: random.Random) -> None:
    """Ends one of the waits that need somebody, or else gives the timers a moment."""
    # A slow replay may park for something else before it has got to an effect that a kill has left in doubt.
    for wait in [it for it in waits if it.kind != "doubt"] or waits:
        is_slow = wait.kind == "diverged" and wait.detail.get("deadline")
        assert wait.kind in ("question", "signal", "timer") or is_slow, wait
    open_waits = [it for it in waits if it.kind in ("question", "signal") and it.name != "never"]
    if not open_waits:
        time.sleep(0.02)
    elif (wait := rng.choice(open_waits)).kind == "signal":
        rt.get("r").signal(wait.name, wait.name)
    else:
        rt.get("r").answer(wait.id, True if wait.name == "approval" else wait.name)


def check(seed: int, world: World, result: Any) -> None:
    program = generate(random.Random(seed))
    assert program.seen(result) == program.expected()
    assert {path: values for path, values in world.values("value").items() if len(values) > 1} == {}
    keys = world.values("effect")
    assert {path: it for path, it in keys.items() if len(it) > 1} == {}
    assert program.sure_effects() <= keys.keys()


def execute_until_killed(seed: int, execution: int, kill_at: int) -> None:
    facts = itertools.count()
    world = World(Path(), lambda: next(facts) == kill_at and os.kill(os.getpid(), signal.SIGKILL))
    with contextlib.suppress(ow.Waiting):
        ow.Runtime(grace=GRACE).run("r", agent_of(seed, execution, world))
    print("null")

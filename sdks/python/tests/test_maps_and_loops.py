import asyncio
import json
import threading
import time
from dataclasses import dataclass, field
from typing import Annotated, TypedDict

import pytest
from openai.types.chat import ChatCompletionMessageParam
from pydantic import Base64Bytes, BaseModel, BeforeValidator, Field

import onceward as ow
from stage import Fuse, Interrupt, interrupted, kinds, waits_of


class Gauge:
    """Notes the most that were ever inside it at once."""

    def __init__(self):
        self.lock, self.inside, self.most = threading.Lock(), 0, 0

    def visit(self):
        with self.lock:
            self.inside += 1
            self.most = max(self.most, self.inside)
        time.sleep(0.01)
        with self.lock:
            self.inside -= 1


def test_finished_items_are_not_replayed_and_unfinished_ones_go_first(rt):
    entered, down = [], {3}

    @ow.effect
    def send(number):
        if number in down:
            raise TimeoutError
        return number

    def item(number):
        entered.append(number)
        if number == 1 and down:
            raise ValueError("before any call")
        return send(number)

    agent = ow.agent(lambda: ow.map(item, range(5), limit=1))
    (wait,) = waits_of(rt, "r", agent)
    rt.get("r").settle(wait.id, ow.Happened(3))
    down.clear()
    assert rt.run("r", agent) == [0, 1, 2, 3, 4]
    assert entered == [0, 1, 2, 3, 4, 3, 1]


def test_the_limit_holds_even_for_items_that_were_held(rt):
    gauge, down = Gauge(), [True]

    @ow.effect
    def first(number):
        if down:
            raise TimeoutError

    second = ow.effect(name="second")(lambda number: gauge.visit())
    agent = ow.agent(lambda: ow.map(lambda number: [first(number), second(number)], range(12), limit=3))
    waits = waits_of(rt, "r", agent)
    assert len(waits) == 12
    for wait in waits:
        rt.get("r").settle(wait.id, ow.Happened(None))
    down.clear()
    assert len(rt.run("r", agent)) == 12
    assert 1 <= gauge.most <= 3


def test_loops_and_maps_nest_and_follow_each_other(rt):
    paid, fuse = [], Fuse()

    @ow.effect
    async def pay(label):
        paid.append(label)

    async def item(label):
        async def inner(count: int):
            await pay(f"{label}{count}")
            if label == "1b":
                fuse()
            return ow.Done(label) if count else 1

        return await ow.aio.loop(inner, 0)

    async def outer(done: list[str]):
        return (
            ow.Done(done) if len(done) == 4 else done + await ow.aio.map(item, [f"{len(done) // 2}{x}" for x in "ab"])
        )

    @ow.agent
    async def agent():
        return await ow.aio.loop(outer, []), await item("z")

    interrupted(rt, "r", agent)
    assert rt.run("r", agent) == (["0a", "0b", "1a", "1b"], "z")
    assert sorted(paid) == [f"{label}{count}" for label in ["0a", "0b", "1a", "1b", "z"] for count in (0, 1)]


def test_a_call_may_not_outlive_its_turn(rt):
    tasks = []

    @ow.agent
    async def agent():
        go = asyncio.Event()

        async def straggler():
            await go.wait()
            await ow.aio.now()

        async def turn(state):
            tasks.append(asyncio.ensure_future(straggler()))
            return ow.Done(None)

        await ow.aio.loop(turn, 0)
        go.set()
        await tasks[0]

    with pytest.raises(ow.Invalid, match="outlived the turn"):
        rt.run("r", agent)


def test_a_resume_does_not_read_the_turns_that_have_ended(rt, stage):
    fuse, entered = Fuse(), []
    before = ow.effect(name="before")(lambda: entered.append("before"))

    def turn(count: int):
        entered.append(count)
        ow.random()
        if count == 200:
            fuse()
            return ow.Done(count)
        return count + 1

    agent = ow.agent(lambda: [before(), ow.loop(turn, 0)])
    interrupted(rt, "r", agent)
    stage.sql("UPDATE entries SET payload = x'00' WHERE seq BETWEEN 10 AND 300")
    entered.clear()
    assert rt.run("r", agent) == [None, 200]
    assert entered == [200]
    assert "entry 10 of run/r" in stage.cli("verify", code=1)


def test_a_growing_history_is_stored_once_and_read_back_whole(rt, stage):
    messages = [str(hash((n, 0.5))).join(str(n**k) for k in range(20, 36)) for n in range(2, 82)]
    reply, fuse = ow.step(name="reply")(lambda history: messages[len(history)]), Fuse()

    def turn(history: list[str]):
        if len(history) == 40:
            fuse()
        return ow.Done(history) if len(history) == len(messages) else [*history, reply(history)]

    agent = ow.agent(lambda: ow.loop(turn, []))
    interrupted(rt, "r", agent)
    assert rt.run("r", agent) == messages
    assert [e.data["call"]["args"]["history"] for e in rt.get("r").entries() if e.kind == "step.completed"] == [
        messages[:count] for count in range(80)
    ]
    ((stored,),) = stage.sql("SELECT sum(length(payload)) FROM entries")
    assert stored < 1.2 * len(json.dumps(messages))


class Trip(BaseModel):
    days: int = Field(default=1, ge=1, alias="Days")


@dataclass
class Plan:
    trips: list[Trip] = field(default_factory=lambda: [Trip()])
    budget: float = 0


class Counter(TypedDict):
    count: int


@pytest.mark.parametrize(
    ("spoil", "path"),
    [
        (lambda plan: setattr(plan.trips[0], "days", 0), "/trips/0/days"),
        (lambda plan: setattr(plan.trips[0], "days", "2"), "/trips/0/days"),
        (lambda plan: plan.trips.append({"days": 2}), "/trips/1"),
        (lambda plan: setattr(plan, "budget", None), "/budget"),
    ],
)
def test_a_state_that_breaks_its_type_is_refused_with_its_path(rt, spoil, path):
    def turn(plan: Plan):
        if plan.budget:
            spoil(plan)
        else:
            plan.budget = 10
        return plan

    with pytest.raises(ow.Invalid, match=f"invalid at {path}:"):
        rt.run("r", ow.agent(lambda: ow.loop(turn, Plan())))
    assert rt.get("r").state() == {"trips": [{"days": 1}], "budget": 10}


class Encoded(BaseModel):
    data: Base64Bytes
    tags: Annotated[list[str], BeforeValidator(lambda text: text.split(","))]


@dataclass
class Chat:
    messages: list[ChatCompletionMessageParam]
    encoded: Encoded
    built: list = field(default_factory=list)

    def __post_init__(self):
        self.built.append("once")


def test_a_valid_state_is_accepted_as_it_is_whatever_its_validators_expect(rt):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    chat = Chat([{"role": "assistant", "tool_calls": [call]}], Encoded(data=b"/w==", tags="a,b"))
    assert rt.run("r", ow.agent(lambda: ow.loop(ow.Done, chat))) == chat
    assert chat.built == ["once"]


def test_a_turn_that_forgets_to_return_is_refused_and_the_schema_is_on_record(rt):
    def turn(counter: Counter):
        counter["count"] += 1

    with pytest.raises(ow.Invalid, match="state of turn is invalid"):
        rt.run("r", ow.agent(lambda: ow.loop(turn, {"count": 0})))
    assert rt.get("r").entries()[2].data["schema"]["required"] == ["count"]


def test_a_checkpoint_of_another_version_needs_an_upgrade_and_is_never_downgraded(rt):
    def turn(state):
        if state == 2 or state == "2!":
            raise Interrupt
        return ow.Done(state) if state == "2!!" else state + 1 if isinstance(state, int) else state + "!"

    def at(first, **options):
        return ow.agent(lambda: ow.loop(turn, first, **options))

    interrupted(rt, "r", at(0))
    assert "give the loop an upgrade" in waits_of(rt, "r", at(0, version=2))[0].detail["reason"]
    interrupted(rt, "r", at("", version=2, upgrade=lambda old, version: str(old)))
    assert "newer code" in waits_of(rt, "r", at(0))[0].detail["reason"]
    assert rt.get("r").state() == "2!"
    assert kinds(rt).count("call.kept") == 1

"""Each Python adapter in a conversation: its turns, the effects that they leave behind, approvals, state and memory."""

import asyncio
import contextlib
import itertools
from datetime import timedelta

import agents
import anthropic
import pydantic_ai
import pytest
from openai import AsyncOpenAI
from pydantic_ai.models.test import TestModel

import onceward as ow
import onceward.anthropic
import onceward.openai_agents
from chats import Chat, Obedient, on_anthropic, on_openai, on_openai_agents, on_pydantic_ai
from onceward.openai_agents._sessions import DurableSession
from onceward.pydantic_ai import OncewardDurability
from onceward.testing import Crash, Harness
from stage import beside_a_worker

# These have a context, and approvals of their own.
frameworks = pytest.mark.parametrize("adapter", [on_pydantic_ai, on_openai_agents])
adapters = pytest.mark.parametrize("adapter", [on_pydantic_ai, on_openai_agents, on_anthropic, on_openai])
TERMS = ow.Approval(timeout=timedelta(days=1), remind=[timedelta(hours=1)], approvers=["finance"])


class Bank:
    """The tools, and what they have really done."""

    def __init__(self):
        self.done = []

    def refund(self, state, order):
        self.done.append(f"refund {order}")
        if state:
            state.orders.append(order)
        return f"receipt {len(self.done)}"

    def wire(self, state, order):
        self.done.append(f"wire {order}")
        return "wired"

    def note(self, state, order):
        state.orders.append(order)
        return "noted"

    def tally(self, state, order):
        state.count += int(order)
        return "tallied"


@pytest.fixture
def bank():
    return Bank()


@pytest.fixture
def model():
    with Obedient() as model:
        yield model


@pytest.fixture
def harness():
    with Harness() as harness:
        yield harness


def fail(harness, chat, text):
    with pytest.raises(Exception, match="the model is down"):
        harness.send(chat, f"{text} fail")


def question(drive, *args):
    with pytest.raises(ow.Waiting) as waiting:
        drive(*args)
    (wait,) = waiting.value.waits
    assert wait.kind == "question"
    return wait


@adapters
def test_the_effects_of_a_failed_turn_are_told_to_the_model_and_not_repeated(harness, model, bank, adapter):
    chat = adapter(model.url, [bank.refund], {})
    assert harness.send(chat, "refund:1") == "receipt 1"
    fail(harness, chat, "refund:2")
    harness.answer("refund", False, reason="it is the same one")
    again, other = harness.send(chat, "refund:2 refund:02").split(" | ")
    assert again == "receipt 2" and other.endswith("it is the same one")
    prompts = [it["content"] for it in model.requests[-1].messages if it["role"] == "user"]
    first, latest = [it for it in prompts if isinstance(it, str)]
    unanswered, done, _ = latest.splitlines()
    assert (first, unanswered) == ("refund:1", "refund:2 fail") and "{'order': '2'}" in done and "receipt 2" in done
    assert harness.send(chat, "refund:2") == "receipt 3"
    assert bank.done == ["refund 1", "refund 2", "refund 2"]
    harness.runtime.replay("test", chat)


@adapters
def test_an_interruption_while_the_model_streams_repeats_no_effect(rt, model, bank, adapter):
    chat = adapter(model.url, [bank.refund], {})

    def test():
        desk = rt.conversation("c", chat)
        first = desk.send("refund:1 forever")
        assert next(first.stream()).value == "on a"
        second = desk.send("refund:1 refund:2", busy="interrupt")
        with pytest.raises(ow.Cancelled):
            first.result()
        wait = question(second.result)
        assert "given up" in wait.detail["reason"] and bank.done == ["refund 1"]
        rt.get("c").answer(wait.id, True)
        assert second.result() == "".join(it.value for it in second.stream()) == "receipt 1 | receipt 2"
        return desk.state()

    state = beside_a_worker(rt, test, chat)
    assert bank.done == ["refund 1", "refund 2"] and "on a" not in str(state.messages)
    assert state.orders == (["1", "2"] if adapter in (on_pydantic_ai, on_openai_agents) else [])
    rt.replay("c", chat)


@adapters
def test_an_approval_keeps_its_terms_and_the_model_is_told_of_its_expiry(harness, model, bank, adapter):
    chat = adapter(model.url, [bank.wire], {"wire": ow.effect(approval=TERMS)})
    wait = question(harness.send, chat, "wire:1 wire:2 wire:3")
    with pytest.raises(ow.Forbidden):
        harness.handle.answer(wait.id, True)
    harness.advance(timedelta(hours=2))
    assert question(harness.resume).id == wait.id
    assert "question.reminded" in [it.kind for it in harness.handle.entries()]
    harness.advance(timedelta(days=1))
    harness.answer("wire", False, by="finance", reason="too much")
    harness.answer("wire", True, by="finance")
    expired, denied, approved = harness.resume().split(" | ")
    assert expired == "wire was not approved in time, and was not made"
    assert denied.endswith(": too much") and approved == "wired" and bank.done == ["wire 3"]


@adapters
def test_an_effect_that_asks_only_because_one_was_left_behind_has_the_declared_terms(harness, model, bank, adapter):
    chat = adapter(model.url, [bank.refund], {"refund": ow.effect(approval=ow.Approval(False, timeout=60))})
    fail(harness, chat, "refund:1")
    question(harness.send, chat, "refund:2")
    harness.advance(61)
    assert "not approved in time" in harness.resume() and bank.done == ["refund 1"]


@frameworks
@pytest.mark.parametrize("when", [False, True])
def test_the_frameworks_own_approval_is_asked_once_on_the_declared_terms(harness, model, bank, adapter, when):
    tools = {"wire": ow.effect(approval=ow.Approval(when, timeout=60, approvers=["finance"]))}
    tools["refund"] = ow.effect(approval=ow.Approval(False, timeout=60))
    chat = adapter(model.url, [bank.wire, bank.refund], tools, asking=["wire"])
    assert question(harness.send, chat, "wire:1 wire:2 refund:3").detail["approvers"] == ["finance"]
    harness.advance(61)
    harness.answer("wire", True, by="finance")
    assert "not approved in time" in harness.resume() and bank.done == ["wire 2", "refund 3"]


@frameworks
def test_the_model_is_told_why_the_frameworks_own_approval_was_denied(harness, model, bank, adapter):
    chat = adapter(model.url, [bank.wire], {}, asking=["wire"])
    # The same id each time, as some providers give.
    model.ids = itertools.repeat(0)
    for reason in ("too much", None, "still too much"):
        harness.answer("wire", False, reason=reason)
    told = harness.send(chat, "wire:1 wire:1 wire:1").split(" | ")
    assert [it.partition("Their reason: ")[2] for it in told] == ["too much", "", "still too much"] and not bank.done
    harness.runtime.replay("test", chat)


@frameworks
@pytest.mark.parametrize("refund", [ow.effect, ow.effect(once=lambda order: order)], ids=["plain", "once"])
def test_a_left_behind_tool_changes_the_state_when_it_is_called_again(harness, model, bank, adapter, refund):
    tools = {"refund": refund, "note": ow.step, "wire": ow.effect(approval=True)}
    chat = adapter(model.url, [bank.refund, bank.note, bank.tally, bank.wire], tools)
    fail(harness, chat, "note:lost refund:1 tally:5")
    assert harness.state == Chat()
    # The approval has the turn replayed.
    harness.answer("wire", True)
    harness.send(chat, "note:1 note:2 refund:1 tally:5 note:3 wire:9")
    assert (harness.state.orders, harness.state.count) == (["1", "2", "1", "3"], 5)
    assert bank.done == ["refund 1", "wire 9"]
    harness.runtime.replay("test", chat)


def test_a_tool_waits_for_the_change_of_a_left_behind_one_that_is_replayed_slowly(harness):
    def choose(ctx: pydantic_ai.RunContext[Chat]) -> None:
        ctx.deps.orders.append("chosen")

    def ship(ctx: pydantic_ai.RunContext[Chat]) -> list[str]:
        return list(ctx.deps.orders)

    class Slow(pydantic_ai.capabilities.AbstractCapability):
        async def before_tool_execute(self, ctx, *, call, tool_def, args):
            await asyncio.sleep(delays.get(call.tool_name, 0))
            return args

    durability, delays = OncewardDurability(tools={"ship": ow.step}), {"ship": 0.3}
    agent = pydantic_ai.Agent(TestModel(), deps_type=Chat, tools=[choose, ship], capabilities=[Slow(), durability])

    @ow.conversation(state=Chat)
    async def chat(state: Chat, text: str) -> str:
        result = await agent.run(text, deps=state)
        if text.endswith("fail"):
            raise ConnectionError("the model is down")
        return result.output

    fail(harness, chat, "first")
    harness.crash_after("ship")
    with pytest.raises(Crash):
        harness.send(chat, "second")
    delays.update(choose=0.3, ship=0)
    assert harness.resume() == '{"choose":null,"ship":["chosen"]}'
    assert [it.name for it in harness.calls].count("choose") == 1


@frameworks
def test_a_left_behind_sum_that_no_longer_adds_up_fails_only_its_turn(harness, model, bank, adapter):
    chat = adapter(model.url, [bank.tally], {})
    fail(harness, chat, "tally:5")
    harness.answer("tally", True)
    with pytest.raises(ow.Invalid, match=r"changed context\.count then"):
        harness.send(chat, "tally:3 tally:5")
    harness.send(chat, "tally:5")
    assert harness.state.count == 5


@frameworks
def test_a_business_key_from_an_earlier_turn_brings_no_change_though_the_id_is_the_same(harness, model, bank, adapter):
    chat = adapter(model.url, [bank.tally], {"tally": ow.effect(once=lambda order: order)})
    model.ids = itertools.repeat(0)
    for text in ("tally:5", "tally:3", "tally:5"):
        harness.send(chat, text)
    assert harness.state.count == 8


@adapters
def test_an_effect_writes_to_memory_once_and_any_tool_reads_it(harness, model, adapter):
    def remember(state, order):
        return str(ow.memory("customer", 7).update("orders", lambda orders: [*orders, order]))

    def recall(state, order):
        return str(ow.memory("customer", 7).get("orders"))

    chat = adapter(model.url, [remember, recall], {"recall": ow.step})
    harness.memory("customer", 7).put("orders", ["0"])
    fail(harness, chat, "remember:1")
    assert harness.send(chat, "remember:1 recall:all") == "['0', '1'] | ['0', '1']"
    assert harness.memory("customer", 7).get("orders") == ["0", "1"]


def test_a_session_takes_the_turn_after_a_failed_one_without_asking_anybody(harness, model, bank):
    with contextlib.closing(agents.SQLiteSession("s")) as session:
        chat = on_openai_agents(model.url, [bank.refund], {}, session=session)
        fail(harness, chat, "refund:1")
        fail(harness, chat, "refund:1")
        assert harness.send(chat, "refund:1") == "receipt 1"
    prompts = [it["content"] for it in model.requests[-1].messages if it["role"] == "user"]
    assert len(prompts) == 3 and "session" not in str(prompts) and bank.done == ["refund 1"]


def test_a_session_is_written_to_after_more_failed_turns_than_are_listed(stage, monkeypatch):
    # There is room to list only one of the long messages.
    monkeypatch.setenv("ONCEWARD_MAX_PAYLOAD_BYTES", "10000")
    with ow.Runtime(stage.store) as rt, contextlib.closing(agents.SQLiteSession("s")) as session:

        @ow.conversation
        async def chat(state: dict, text: str) -> None:
            await DurableSession(session).add_items([{"role": "user", "content": text[:6]}])
            if text != "Hello?":
                raise ConnectionError("the model is down")

        desk = rt.conversation("c", chat)
        for _ in range(3):
            desk.send("long" * 1000)
        desk.send("Hello?").result()
        assert len(asyncio.run(session.get_items())) == 4


@pytest.mark.parametrize("framework", ["pydantic_ai", "openai_agents", "anthropic"])
def test_a_tool_that_changes_the_state_through_a_closure_is_refused(harness, model, framework):
    @ow.conversation(state=Chat)
    async def chat(state: Chat, text: str) -> None:
        async def note(order: str) -> str:
            state.orders.append(order)
            return "noted"

        tools = {"note": ow.step}
        if framework == "pydantic_ai":
            await pydantic_ai.Agent(TestModel(), tools=[note], capabilities=[OncewardDurability(tools=tools)]).run(text)
        elif framework == "openai_agents":
            its = agents.OpenAIChatCompletionsModel("gpt-4o", AsyncOpenAI(base_url=model.url, api_key="none"))
            agent = agents.Agent("Clerk", model=its, tools=[agents.function_tool(note)])
            await onceward.openai_agents.durable(agent, tools=tools).run(text)
        else:
            plain = anthropic.AsyncAnthropic(base_url=model.url.removesuffix("/v1"), api_key="none")
            await (
                onceward.anthropic.durable(plain, tools=tools)
                .beta.messages.tool_runner(
                    model="claude-haiku-4-5",
                    max_tokens=500,
                    messages=[{"role": "user", "content": text}],
                    tools=[anthropic.beta_async_tool(note)],
                )
                .until_done()
            )

    with pytest.raises(ow.Invalid, match="note changed state"):
        harness.send(chat, "note:1")
    assert harness.state == Chat()

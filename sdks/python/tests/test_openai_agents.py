"""The OpenAI Agents SDK, made durable. `contract/` has what it shares with the other adapters."""

import asyncio
import sys

import agents
import openai
import pytest
from agents import Agent, function_tool
from agents.mcp import MCPServerStdio
from agents.testing import ScriptedModel, assistant_message, function_call

import onceward as ow
import onceward.openai
from models import Model, Say, in_turn
from onceward.openai_agents import durable
from stage import PROGRAMS, Fuse, Interrupt, interrupted, waits_of

agents.set_tracing_disabled(True)


def scripted(*replies):
    """It has each reply once, so a call that is repeated fails. A reply is text, or a tool's name and arguments."""
    return ScriptedModel(
        [
            [assistant_message(it) if isinstance(it, str) else function_call(*it, call_id=f"c{at}")]
            for at, it in enumerate(replies)
        ]
    )


def running(runner, **options):
    """An agent that is interrupted once, after all its work."""
    fuse = Fuse()

    @ow.agent
    async def work():
        result = await runner.run("Go", **options)
        fuse()
        return [result.last_agent.name, result.final_output]

    return work


def replayed(rt, agent):
    interrupted(rt, "r", agent)
    return rt.run("r", agent)


def told(model):
    return [it["output"] for it in model.calls[-1].input if it.get("type") == "function_call_output"]


@pytest.fixture
def paid():
    return []


@pytest.fixture
def pay(paid):
    def pay(cents: int) -> str:
        paid.append(cents)
        if cents < 0:
            raise TimeoutError("no reply from the bank")
        return "paid"

    return pay


@pytest.mark.parametrize("wrap", [lambda it: it, agents.handoff])
def test_an_agent_that_is_handed_off_to_is_durable_too(rt, pay, paid, wrap):
    clerk = Agent("Clerk", model=scripted(("pay", {"cents": 5}), "Paid."), tools=[function_tool(pay)])
    desk = Agent("Desk", model=scripted(("transfer_to_clerk", {})), handoffs=[wrap(clerk)])
    assert replayed(rt, running(durable(desk))) == ["Clerk", "Paid."] and paid == [5]


def test_an_agent_as_a_tool_records_its_own_calls_and_can_wait(rt, pay, paid):
    tool = function_tool(pay, needs_approval=True)
    clerk = Agent("Clerk", model=scripted(("pay", {"cents": 5}), "Paid."), tools=[tool])
    desk = Agent("Desk", model=scripted(("clerk", {"input": "Pay"}), "Done."))
    with pytest.raises(ow.Invalid, match=r"durable\(agent\).as_tool"):
        durable(desk.clone(tools=[clerk.as_tool("clerk", "Pays")]))
    agent = running(durable(desk.clone(tools=[durable(clerk).as_tool("clerk", "Pays")])))
    (wait,) = waits_of(rt, "r", agent)
    rt.get("r").answer(wait.id, True)
    assert replayed(rt, agent) == ["Desk", "Done."] and paid == [5]


def test_a_changed_tool_is_known_to_have_diverged_and_not_taken_for_a_slow_one(rt, pay):
    def agent(name):
        clerk = Agent("Clerk", model=scripted(("pay", {"cents": 5}), "Paid."), tools=[function_tool(pay)])
        return running(durable(clerk, tools={"pay": ow.effect(name=name)}))

    interrupted(rt, "r", agent("pay"))
    (wait,) = waits_of(rt, "r", agent("send"))
    assert (wait.kind, wait.detail.get("deadline")) == ("diverged", None)


def test_a_session_gets_each_item_once(rt, pay):
    session = agents.SQLiteSession("chat")
    runner = durable(Agent("Clerk", model=scripted(("pay", {"cents": 5}), "Paid."), tools=[function_tool(pay)]))
    replayed(rt, running(runner, session=session))
    items = [it.get("type", it.get("role")) for it in asyncio.run(session.get_items())]
    session.close()
    assert items == ["user", "function_call", "function_call_output", "message"]


def test_a_denied_call_is_not_made_and_the_model_is_told(rt, pay, paid):
    model = scripted(("pay", {"cents": 5}), "Sorry.")
    agent = running(durable(Agent("Clerk", model=model, tools=[function_tool(pay, needs_approval=True)])))
    (wait,) = waits_of(rt, "r", agent)
    assert (wait.kind, wait.name) == ("question", "pay")
    rt.get("r").answer(wait.id, False)
    assert replayed(rt, agent) == ["Clerk", "Sorry."] and paid == [] and "refused" in told(model)[0]


def test_an_error_in_an_effect_is_a_doubt_and_not_words_for_the_model(rt, pay, paid):
    model = scripted(("pay", {"cents": -1}), "Done.")
    agent = running(durable(Agent("Clerk", model=model, tools=[function_tool(pay)])))
    assert [wait.kind for wait in waits_of(rt, "r", agent)] == ["doubt"] and len(model.calls) == 1


def test_a_declared_failure_and_arguments_that_do_not_fit_go_to_the_model(rt, pay, paid):
    model = scripted(("pay", {"cents": "many"}), ("pay", {"cents": -1}), "Sorry.")
    clerk = Agent("Clerk", model=model, tools=[function_tool(pay)])
    agent = running(durable(clerk, tools={"pay": ow.effect(fails=(TimeoutError,))}))
    assert replayed(rt, agent) == ["Clerk", "Sorry."] and paid == [-1] and len(told(model)) == 2


def test_a_guardrail_is_asked_once(rt):
    asked = []

    @agents.input_guardrail
    def polite(context, agent, text):
        asked.append(text)
        return agents.GuardrailFunctionOutput(output_info=None, tripwire_triggered=False)

    runner = durable(Agent("Clerk", model=scripted("Hello."), input_guardrails=[polite]))
    assert replayed(rt, running(runner)) == ["Clerk", "Hello."] and asked == ["Go"]


def test_a_streamed_run_replays_its_events(rt, pay, paid):
    runner = durable(Agent("Clerk", model=scripted(("pay", {"cents": 5}), "Paid."), tools=[function_tool(pay)]))
    seen, fuse = [], Fuse()

    @ow.agent
    async def work():
        result = runner.run_streamed("Go")
        seen.append([event.type async for event in result.stream_events()])
        fuse()
        return result.final_output

    assert replayed(rt, work) == "Paid." and paid == [5]
    assert seen[0] == seen[1] and "raw_response_event" in seen[0]


def test_what_would_not_be_durable_is_refused(pay):
    clerk = Agent("Clerk", model=scripted("Hello."), tools=[function_tool(pay)])
    with pytest.raises(ow.OncewardError, match="outside a run"):
        asyncio.run(durable(clerk).run("Go"))
    with pytest.raises(ow.Invalid, match="'pya'"):
        durable(clerk, tools={"pya": ow.effect(approval=True)})
    with pytest.raises(ow.Invalid, match="LocalShellTool"):
        durable(clerk.clone(tools=[agents.LocalShellTool(lambda request: "")]))


def test_mcp_tools_are_effects_that_the_sdk_may_not_retry(stage, rt):
    model = scripted(("pay", {}), ("pay", {"cents": 5}), "Paid.")
    program = {"command": sys.executable, "args": [str(PROGRAMS / "tools.py")], "cwd": stage.folder}

    async def main():
        async with MCPServerStdio(program, client_session_timeout_seconds=60) as server:
            agent = running(durable(Agent("Clerk", model=model, mcp_servers=[server])))
            with pytest.raises(Interrupt):
                await rt.aio.run("r", agent)
            assert await rt.aio.run("r", agent) == ["Clerk", "Paid."]
            server.max_retry_attempts = 2
            with pytest.raises(ow.Invalid, match="max_retry_attempts"):
                await rt.aio.run("retrying", agent)

    asyncio.run(main())
    assert stage.notes("paid") == [5] and len(told(model)) == 2


def test_a_request_is_charged_once_over_a_durable_client_and_its_extras_are_not_stored(stage, rt):
    with Model(in_turn(Say("Hello."))) as server:
        client = onceward.openai.durable(openai.AsyncOpenAI(base_url=server.url, api_key="none"))
        settings = agents.ModelSettings(extra_body={"api_key": "sk-secret"})
        clerk = Agent("Clerk", model=agents.OpenAIChatCompletionsModel("gpt-4o", client), model_settings=settings)
        replayed(rt, running(durable(clerk)).options(budget=ow.Budget(usd=1)))
    assert rt.get("r").snapshot().budgets[0].spent.tokens == 110
    assert server.requests[0].body["api_key"] == "sk-secret" and not stage.on_disk("sk-secret")


def test_a_guardrail_whose_info_cannot_be_recorded_is_refused(rt):
    @agents.input_guardrail
    def opaque(context, agent, text):
        return agents.GuardrailFunctionOutput(output_info=object(), tripwire_triggered=False)

    with pytest.raises(ow.Invalid, match="guardrail opaque gave a verdict whose output_info cannot be recorded"):
        rt.run("r", running(durable(Agent("Clerk", model=scripted("Hello."), input_guardrails=[opaque]))))


def test_what_guardrails_tools_and_hooks_change_in_the_context_is_there_once_after_a_replay(rt):
    @agents.input_guardrail(run_in_parallel=False)
    def polite(context, agent, text):
        context.context.append("checked")
        return agents.GuardrailFunctionOutput(output_info=None, tripwire_triggered=False)

    @function_tool
    def add(context: agents.RunContextWrapper[list], item: str) -> str:
        context.context.append(item)
        return "added"

    class Hooks(agents.RunHooks):
        async def on_tool_start(self, context, agent, tool):
            context.context.append("hook")

    calls = [function_call("add", {"item": it}, call_id=it) for it in ("tea", "jam")]
    model, seen, fuse = ScriptedModel([calls, [assistant_message("Done.")]]), [], Fuse()
    runner = durable(Agent("Clerk", model=model, tools=[add], input_guardrails=[polite]))

    @ow.agent
    async def work():
        seen.append(basket := [])
        await runner.run("Go", context=basket, hooks=Hooks())
        fuse()

    replayed(rt, work)
    assert seen[0] == seen[1] and sorted(seen[0]) == ["checked", "hook", "hook", "jam", "tea"]


def test_a_conversation_that_the_provider_keeps_needs_an_effect(rt):
    clerk = Agent("Clerk", model=(model := scripted("Hello.")))
    with pytest.raises(ow.Waiting, match="conversation"):
        rt.run("step", running(durable(clerk), conversation_id="c"))
    assert not model.calls
    assert replayed(rt, running(durable(clerk, model=ow.effect), conversation_id="c")) == ["Clerk", "Hello."]


def test_a_hosted_mcp_server_whose_approvals_nobody_would_answer_is_refused():
    bank = agents.HostedMCPTool({"type": "mcp", "server_label": "bank", "server_url": "https://bank.example"})
    with pytest.raises(ow.Invalid, match="on_approval_request"):
        durable(Agent("Clerk", tools=[bank]), model=ow.effect)

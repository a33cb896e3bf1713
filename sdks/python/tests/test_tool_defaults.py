"""Under each adapter, an approval shows the defaults of a tool, and does not cover others."""

import asyncio

import agents
import pydantic
import pydantic_ai
import pytest
from agents.testing import ScriptedModel, assistant_message, function_call
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from pydantic_ai.models.function import FunctionModel

import onceward as ow
from models import Model, Say, in_turn
from onceward import langgraph, openai_agents
from onceward.pydantic_ai import OncewardDurability

agents.set_tracing_disabled(True)

ARGUMENTS = {"customer": "c-7", "lines": [{"item": "tea"}]}
LARGE = {"credit": ow.effect(approval=lambda customer, lines, cents: cents > 100)}


class Line(pydantic.BaseModel):
    item: str
    count: int = 7331


def tool(paid, default):
    def credit(customer: str, lines: list[Line] | None, cents: int = default) -> str:
        """Credits a customer."""
        paid.append(cents)
        return "credited"

    return credit


@pytest.fixture
def under_openai_agents(rt):
    model = ScriptedModel([[function_call("credit", ARGUMENTS, call_id="c")], [assistant_message("Done.")]])

    def run(credit, tools=LARGE, **options):
        clerk = agents.Agent("Clerk", model=model, tools=[agents.function_tool(credit, strict_mode=False, **options)])
        runner = openai_agents.durable(clerk, tools=tools)

        async def work():
            await runner.run("Go")

        rt.run("r", ow.agent(work))

    return run


@pytest.fixture
def under_pydantic_ai(rt):
    def reply(messages, _):
        call = pydantic_ai.ToolCallPart("credit", ARGUMENTS)
        return pydantic_ai.ModelResponse([call if len(messages) == 1 else pydantic_ai.TextPart("Done.")])

    def run(credit):
        # A changed default is also a changed request, which the step is told to overlook.
        durability = OncewardDurability(tools=LARGE, model=ow.step(on_change="keep"))
        clerk = pydantic_ai.Agent(FunctionModel(reply, model_name="gpt-4o"), tools=[credit], capabilities=[durability])

        async def work():
            await clerk.run("Go")

        rt.run("r", ow.agent(work))

    return run


@pytest.fixture
def under_langgraph(rt):
    def run(credit):
        chat = ChatOpenAI(model="gpt-4o", base_url=model.url, api_key="none")
        middleware, saver = langgraph.OncewardMiddleware(tools=LARGE), langgraph.OncewardSaver(rt)
        graph = langgraph.durable(create_agent(chat, [credit], middleware=[middleware], checkpointer=saver))
        graph.invoke({"messages": [("user", "Go")]}, {"configurable": {"thread_id": "r"}})

    with Model(in_turn(Say("", [("credit", ARGUMENTS)]), Say("Done."))) as model:
        yield run


def wait_of(run, *args, **options):
    with pytest.raises(ow.Waiting) as waiting:
        run(*args, **options)
    (wait,) = waiting.value.waits
    return wait


def check_default_is_bound(rt, run, **options):
    paid = []
    question = wait_of(run, tool(paid, 5017), **options)
    assert "5017" in str(question.detail) and "7331" in str(question.detail)
    rt.get("r").answer(question.id, True)
    assert wait_of(run, tool(paid, 90000), **options).kind == "diverged"
    run(tool(paid, 5017), **options)
    assert paid == [5017]


@pytest.mark.parametrize("adapter", ["openai_agents", "pydantic_ai", "langgraph"])
def test_a_tools_default_is_shown_and_bound(rt, request, adapter):
    check_default_is_bound(rt, request.getfixturevalue(f"under_{adapter}"))


def test_so_it_is_by_the_agents_sdks_own_approval(rt, under_openai_agents):
    check_default_is_bound(rt, under_openai_agents, tools={}, needs_approval=True)


def test_a_rule_of_the_agents_sdk_that_returns_nothing_asks(under_openai_agents):
    async def rule(*_):
        await asyncio.sleep(0)

    paid = []
    assert wait_of(under_openai_agents, tool(paid, 5), tools={}, needs_approval=rule).kind == "question"
    assert paid == []

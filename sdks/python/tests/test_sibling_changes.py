"""A tool waits for the recorded changes of the calls that one reply asked for with it, and for no others."""

import asyncio
from dataclasses import dataclass

import pytest
from agents import Agent as OpenAIAgent
from agents import RunConfig, RunContextWrapper, RunHooks, function_tool
from agents.testing import ScriptedModel, assistant_message, function_call
from pydantic_ai import Agent, ModelResponse, RunContext, TextPart, ToolCallPart
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.models.function import FunctionModel

import onceward as ow
from onceward.openai_agents import durable
from onceward.pydantic_ai import OncewardDurability
from stage import waits_of


@dataclass
class Order:
    card: str = "default"


def asking_for(*calls):
    async def reply(messages, info):
        parts = [ToolCallPart(name, arguments, f"call_{at}") for at, (name, arguments) in enumerate(calls)]
        return ModelResponse(parts if len(messages) == 1 else [TextPart("Done.")])

    return FunctionModel(reply)


async def on_pydantic_ai(prompt, functions, declared, before):
    class Before(AbstractCapability):
        async def before_tool_execute(self, ctx, *, call, tool_def, args):
            await before(call.tool_name)
            return args

    def as_tool(name):
        async def tool(ctx: RunContext[Order]) -> str:
            return functions[name](ctx.deps)

        tool.__name__ = name
        return tool

    capabilities = [Before(), OncewardDurability(tools=declared)]
    model = asking_for(*((name, {}) for name in functions))
    await Agent(model, tools=list(map(as_tool, functions)), capabilities=capabilities).run(prompt, deps=Order())


async def on_openai_agents(prompt, functions, declared, before):
    class Before(RunHooks):
        async def on_tool_start(self, context, agent, tool):
            await before(tool.name)

    def as_tool(name):
        async def tool(ctx: RunContextWrapper[Order]) -> str:
            return functions[name](ctx.context)

        return function_tool(tool, name_override=name, failure_error_function=None)

    class Model(ScriptedModel):
        async def get_response(self, instructions, input, *args, **options):
            calls = [function_call(name, {}, call_id=f"call_{at}") for at, name in enumerate(functions)]
            model = ScriptedModel([[assistant_message("Done.")] if len(input) > 1 else calls])
            return await model.get_response(instructions, input, *args, **options)

    agent = durable(OpenAIAgent("Clerk", model=Model([]), tools=list(map(as_tool, functions))), tools=declared)
    await agent.run(prompt, context=Order(), hooks=Before(), run_config=RunConfig(tracing_disabled=True))


on_each = pytest.mark.parametrize("run", [on_pydantic_ai, on_openai_agents])


def choose(order):
    order.card = "B"
    return "chosen"


@on_each
def test_an_approved_tool_waits_for_a_sibling_that_is_slow_to_be_replayed(rt, run):
    paid, delays = [], {}
    functions = {"refund": lambda order: str(paid.append(order.card)), "choose": choose}

    @ow.agent
    async def agent():
        await run("Go", functions, {"refund": ow.effect(approval=True)}, lambda it: asyncio.sleep(delays.get(it, 0)))

    (wait,) = waits_of(rt, "r", agent)
    assert "choose" in [it["name"] for it in rt.get("r").snapshot().calls if "result" in it]
    rt.get("r").answer(wait.id, True)
    delays["choose"] = 0.5
    rt.run("r", agent)
    assert paid == ["B"]


@on_each
def test_a_step_that_is_retried_does_not_wait_for_the_change_of_a_later_reply(rt, run):
    outage = [ConnectionError("outage")]

    def search(order):
        if outage:
            raise outage.pop()
        return "found"

    @ow.agent
    async def agent():
        try:
            await run("First", {"search": search}, {"search": ow.step}, lambda _: asyncio.sleep(0))
        finally:
            await run("Second", {"choose": choose}, {"choose": ow.step}, lambda _: asyncio.sleep(0))
        return "both"

    with pytest.raises(Exception, match="outage"):
        rt.run("r", agent)
    assert rt.run("r", agent) == "both"

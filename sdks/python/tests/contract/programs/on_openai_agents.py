import contextlib

import errand
from agents import (
    Agent,
    HostedMCPTool,
    ImageGenerationTool,
    ModelSettings,
    OpenAIChatCompletionsModel,
    OpenAIResponsesModel,
    RunContextWrapper,
    function_tool,
)
from agents.mcp import MCPServerStdio
from errand import Order, settings
from openai import AsyncOpenAI

from onceward.openai_agents import durable


def choose(ctx: RunContextWrapper[Order], card: str) -> str:
    return ctx.context.choose(card)


def address(ctx: RunContextWrapper[Order], city: str) -> str:
    return ctx.context.address(city)


def ship(ctx: RunContextWrapper[Order]) -> str:
    return ctx.context.ship()


client = AsyncOpenAI(base_url=f"{settings.url}/v1", api_key="none")
bank = MCPServerStdio({"command": errand.BANK[0], "args": errand.BANK[1]}, client_session_timeout_seconds=settings.mcp)
tools = [function_tool(it) for it in (*errand.FUNCTIONS, choose, address, ship)]
tools += [ImageGenerationTool(errand.IMAGES)] if settings.images else []
agent = Agent(
    "Clerk",
    model=(OpenAIChatCompletionsModel if settings.api == "chat" else OpenAIResponsesModel)(settings.model, client),
    model_settings=ModelSettings(max_tokens=errand.MAX_TOKENS),
    tools=[*tools, HostedMCPTool(errand.HOSTED_BY_OPENAI)] if settings.hosted else tools,
    mcp_servers=[bank] if settings.mcp else [],
)


async def ask(task, messages):
    clerk = durable(agent, tools=errand.TOOLS | errand.ORDER_TOOLS, model=errand.MODEL)
    input = [*messages, {"role": "user", "content": task}]
    async with bank if settings.mcp else contextlib.nullcontext():
        if settings.stream:
            result = clerk.run_streamed(input, context=Order())
            async for _ in result.stream_events():
                pass
        else:
            result = await clerk.run(input, context=Order())
    return result.final_output, result.to_input_list()


errand.main(errand.as_agent(ask, dict))

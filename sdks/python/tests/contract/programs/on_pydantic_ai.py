import errand
from errand import Order, settings
from fastmcp.client.transports import StdioTransport
from pydantic_ai import Agent, ModelMessage, RunContext
from pydantic_ai.capabilities import NativeTool
from pydantic_ai.mcp import MCPToolset
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.native_tools import ImageGenerationTool, MCPServerTool
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider

from onceward.pydantic_ai import OncewardDurability


def choose(ctx: RunContext[Order], card: str) -> str:
    """Chooses a card."""
    return ctx.deps.choose(card)


def address(ctx: RunContext[Order], city: str) -> str:
    """Sets the address."""
    return ctx.deps.address(city)


def ship(ctx: RunContext[Order]) -> str:
    """Ships the order."""
    return ctx.deps.ship()


if settings.api == "anthropic":
    model = AnthropicModel(settings.model, provider=AnthropicProvider(base_url=settings.url, api_key="none"))
else:
    provider = OpenAIProvider(base_url=f"{settings.url}/v1", api_key="none")
    model = (OpenAIChatModel if settings.api == "chat" else OpenAIResponsesModel)(settings.model, provider=provider)

bank = MCPToolset(StdioTransport(*errand.BANK, keep_alive=False), id="bank", init_timeout=30, read_timeout=settings.mcp)
hosted = MCPServerTool(id="bank", url=errand.HOSTED_URL, authorization_token=settings.secret)
native = [hosted] if settings.hosted else [ImageGenerationTool()] if settings.images else []
durability = OncewardDurability(tools=errand.TOOLS | errand.ORDER_TOOLS, model=errand.MODEL, stream=settings.stream)
agent = Agent(
    model,
    name="clerk",
    deps_type=Order,
    model_settings={"max_tokens": errand.MAX_TOKENS},
    tools=[*errand.FUNCTIONS, choose, address, ship],
    toolsets=[bank] if settings.mcp else [],
    capabilities=[*map(NativeTool, native), durability],
)


async def ask(task, messages):
    result = await agent.run(task, message_history=messages, deps=Order())
    return result.output, result.all_messages()


errand.main(errand.as_agent(ask, ModelMessage))

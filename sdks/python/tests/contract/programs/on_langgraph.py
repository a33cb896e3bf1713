import asyncio

import errand
from errand import Order, settings
from fastmcp import Client
from fastmcp.client.transports import StdioTransport
from langchain.agents import create_agent
from langchain.mcp import MCPAdapter
from langchain.tools import ToolRuntime
from langchain_openai import ChatOpenAI

from onceward.langgraph import OncewardMiddleware, OncewardSaver, durable


def choose(card: str, runtime: ToolRuntime[Order]) -> str:
    """Chooses a card."""
    return runtime.context.choose(card)


def address(city: str, runtime: ToolRuntime[Order]) -> str:
    """Gives the address."""
    return runtime.context.address(city)


def ship(runtime: ToolRuntime[Order]) -> str:
    """Ships the order."""
    return runtime.context.ship()


model = ChatOpenAI(
    model=settings.model,
    base_url=f"{settings.url}/v1",
    api_key="none",
    max_tokens=errand.MAX_TOKENS,
    use_responses_api=settings.api == "responses",
    streaming=settings.stream,
)
middleware = OncewardMiddleware(tools=errand.TOOLS | errand.ORDER_TOOLS, model=errand.MODEL)


def run(runtime, id, task):
    thread = {"configurable": {"thread_id": id}}

    def prepare(more_tools):
        tools = [*errand.FUNCTIONS, choose, address, ship, *more_tools]
        saver = OncewardSaver(runtime, budget=errand.BUDGET)
        agent = create_agent(model, tools, middleware=[middleware], context_schema=Order, checkpointer=saver)
        # As in any LangGraph program, input to a thread that has finished would begin its next turn.
        return durable(agent), None if agent.get_state(thread).values else {"messages": [("user", task)]}

    async def with_the_bank():
        async with MCPAdapter(Client(StdioTransport(*errand.BANK, keep_alive=False), timeout=settings.mcp)) as bank:
            agent, input = prepare(await bank.list_tools())
            return await agent.ainvoke(input, thread, context=Order())

    if settings.mcp:
        return asyncio.run(with_the_bank())["messages"][-1].text
    agent, input = prepare(errand.OPENAI_TOOLS)
    return agent.invoke(input, thread, context=Order())["messages"][-1].text


errand.main(run)

import contextlib
import functools

import errand
from anthropic import AsyncAnthropic, beta_async_tool
from anthropic.lib.tools.mcp import async_mcp_tool
from errand import settings
from mcp import ClientSession, StdioServerParameters, stdio_client

from onceward.anthropic import durable

client = durable(AsyncAnthropic(base_url=settings.url, api_key="none"), tools=errand.TOOLS, model=errand.MODEL)
hosted = {"type": "url", "name": "bank", "url": errand.HOSTED_URL, "authorization_token": settings.secret}


def as_tool(function):
    async def tool(**arguments):
        return function(**arguments)

    return beta_async_tool(functools.wraps(function)(tool))


@contextlib.asynccontextmanager
async def tools_of_the_bank():
    server = StdioServerParameters(command=errand.BANK[0], args=errand.BANK[1])
    async with stdio_client(server) as pipes, ClientSession(*pipes, read_timeout_seconds=settings.mcp) as session:
        await session.initialize()
        yield [async_mcp_tool(it, session) for it in (await session.list_tools()).tools]


async def ask(task, earlier):
    messages = [*earlier, {"role": "user", "content": task}]
    async with tools_of_the_bank() if settings.mcp else contextlib.nullcontext([]) as more_tools:
        runner = client.beta.messages.tool_runner(
            model=settings.model,
            max_tokens=errand.MAX_TOKENS,
            messages=messages,
            tools=[*map(as_tool, errand.FUNCTIONS), *more_tools],
            stream=settings.stream,
            **({} if settings.threads else {"thread": False}),
            **({"mcp_servers": [hosted]} if settings.hosted else {}),
        )
        reply = await runner.until_done()
    return reply.content[0].text, [*messages, reply.to_param()]


errand.main(errand.as_agent(ask, dict))

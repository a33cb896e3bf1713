"""An MCP server whose tools can be made to misbehave. With `http` it prints its port, and listens there."""

import asyncio
import os
import socket
import sys

import uvicorn
import world
from mcp import MCPError
from mcp.server import MCPServer

server = MCPServer("tools", log_level="CRITICAL")


@server.tool()
def pay(cents: int, die: bool = False) -> str:
    world.note("paid", cents)
    if die:
        os._exit(1)
    return f"paid {cents}"


@server.tool()
async def pay_badly(code: int = 0, seconds: int = 0) -> str:
    world.note("paid", 0)
    await asyncio.sleep(seconds)
    raise MCPError(code, "malformed")


@server.tool()
async def meet(me: str, other: str) -> str:
    world.note(me)
    await asyncio.to_thread(world.wait_for, other)
    return f"{me} met {other}"


@server.tool()
def environment() -> str:
    return repr(dict(os.environ))


@server.tool()
def recite(times: int) -> str:
    return "é word " * times + "THE END"


if sys.argv[1:] == ["http"]:
    listener = socket.create_server(("127.0.0.1", 0))
    print(listener.getsockname()[1], flush=True)
    uvicorn.Server(uvicorn.Config(server.streamable_http_app(), log_level="critical")).run([listener])
else:
    server.run()

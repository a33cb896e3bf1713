"""Onceward as an MCP server, driven by the official client and judged by the official conformance tool."""

import asyncio
import contextlib
import json
import re
import sys
from pathlib import Path

import httpx2
import pytest
from mcp import Client, MCPError, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client

from stage import PATIENCE

REVISIONS = {"2025-11-25": "legacy", "2026-07-28": "auto"}


@contextlib.asynccontextmanager
async def connect(stage, caller, way, mode="auto"):
    async with httpx2.AsyncClient(headers={"Authorization": f"Bearer {caller.key}"}, trust_env=False) as http:
        env = caller.env | ({"ONCEWARD_STORE": str(stage.store)} if way == "stdio on a file" else {})
        stdio = StdioServerParameters(command=str(Path(sys.executable).with_name("onceward")), args=["mcp"], env=env)
        over = streamable_http_client(f"{caller.server.url}/mcp", http_client=http) if way == "http" else stdio
        async with Client(over, mode=mode) as client:
            yield client


async def call(client, tool, is_error=False, **arguments):
    result = await client.call_tool(tool, arguments)
    assert result.is_error == is_error, result
    return json.loads(result.content[0].text)


@pytest.mark.parametrize("revision", REVISIONS)
@pytest.mark.parametrize("way", ["http", "stdio on a file", "stdio on a server"])
def test_an_assistant_takes_a_record_from_intent_to_fulfilled_across_a_loss_of_memory(stage, server, way, revision):
    caller, other = server.caller("assistant"), server.caller("other").post("/v1/records", {"intent": "Not yours"})

    async def main():
        async with connect(stage, caller, way, REVISIONS[revision]) as client:
            assert client.protocol_version == revision and len((await client.list_tools()).tools) == 6
            record = await call(client, "declare_intent", intent="Ship it", ref="a")
            await call(client, "note_progress", record=record["id"], note="Packed")
        async with connect(stage, caller, way, REVISIONS[revision]) as client:
            work = await call(client, "list_work")
            assert [item["progress"][0]["note"] for item in work["items"]] == ["Packed"]
            step = work["next_steps"][0]
            done = await call(client, step["tool"], **step["arguments"], evidence={"shipped": True})
            assert (done["status"], done["remaining"]) == ("FULFILLED", 0)
            assert (await call(client, "show_record", True, record=other["id"]))["code"] == "not_found"
            assert "/note" in (await call(client, "note_progress", True, record=done["id"]))["detail"]
            server.operator.post("/v1/operations/revoke_key", {"name": "assistant"})
            with pytest.raises(MCPError) if way == "http" else contextlib.nullcontext():
                assert (await call(client, "list_work", True))["code"] == "unauthorized"
            return done["id"]

    assert server.operator.get(f"/v1/records/{asyncio.run(main())}")["principal"] == "assistant"


def test_next_steps_name_the_tools_that_take_them_and_roles_apply(stage, server):
    buyer, seller, auditor = server.caller("buyer"), server.caller("seller"), server.caller("auditor", "auditor")
    path = "/v1/records/" + buyer.post("/v1/records", {"intent": "Ship it", "performer": "seller"})["id"]

    async def take_first_step(caller, **more):
        async with connect(stage, caller, "http") as client:
            step = (await call(client, "list_work"))["next_steps"][0]
            return (await call(client, step["tool"], **step["arguments"], **more))["status"]

    async def main():
        assert [await take_first_step(it) for it in (seller, buyer, seller)] == ["ACCEPTED", "ACTIVE", "SUBMITTED"]
        verdict = {"decision": "accept", "completion": buyer.get(path)["completion"]["seq"]}
        assert await take_first_step(buyer, body=verdict) == "FULFILLED"
        async with connect(stage, auditor, "http") as client:
            assert (await call(client, "declare_intent", True, intent="Meddle"))["code"] == "forbidden"

    asyncio.run(main())
    assert server.stranger.send("POST", "/mcp", {}).status == 401
    assert "key" in stage.cli("mcp", code=1, ONCEWARD_API_KEY="owk_wrong")


# Its other scenarios call tools that only its own sample server has, or need resources, prompts or sessions.
SCENARIOS = {
    "2025-11-25": ["server-initialize", "ping", "tools-list", "dns-rebinding-protection"],
    "2026-07-28": ["server-stateless", "tools-list", "dns-rebinding-protection", "caching", "http-header-validation"],
}


@pytest.mark.parametrize("revision", SCENARIOS)
def test_the_conformance_tool_passes_on_what_is_offered(stage, server, revision):
    # It has no option for a key, so that is added to each request on the way.
    relay = stage.start("relay.py", server.url, server.caller("assistant").key)
    url = f"http://127.0.0.1:{relay.stdout.readline().strip()}/mcp"
    for scenario in SCENARIOS[revision]:
        tool = stage.spawn("conformance", "server", "--url", url, "--scenario", scenario, "--spec-version", revision)
        printed, complaints = tool.communicate(timeout=PATIENCE)
        passed, failed = map(int, re.search(r"Passed: (\d+)/\d+, (\d+) failed", printed + complaints).groups())
        # Some checks in these two scenarios need those things too.
        beyond = re.findall(
            r"Error: (Not testable: server does not list the diag|(prompts|resources)/\S+ .* -32601)", printed
        )
        assert passed and failed == len(beyond) == {"server-stateless": 4, "caching": 3}.get(scenario, 0), printed

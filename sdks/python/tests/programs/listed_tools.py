"""An MCP server that only lists tools. Its argument is JSON, which gives each one's name and schema."""

import json
import sys

tools = [{"name": name, "inputSchema": schema} for name, schema in json.loads(sys.argv[1]).items()]
greeting = {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}, "serverInfo": {"name": "l", "version": "1"}}
answers = {"initialize": {"result": greeting}, "tools/list": {"result": {"tools": tools}}}

for request in map(json.loads, sys.stdin):
    if "id" in request:
        answer = answers.get(request["method"], {"error": {"code": -32601, "message": "no such method"}})
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"]} | answer), flush=True)

"""The tools, which note what they do in a file. As a program, this serves those that are named, by MCP on stdio.

It speaks the protocol by hand, as it must be able to break it, and to start in a few milliseconds.
"""

import json
import os
import sys
import threading
import time


def executed(what):
    with open("executed.jsonl", "a") as file:
        file.write(json.dumps(what) + "\n")


def look(me: str, other: str) -> str:
    """Returns once the other has looked too."""
    executed(f"look {me}")
    open(f"looked-{me}", "w").close()
    while not os.path.exists(f"looked-{other}"):
        time.sleep(0.002)
    return f"{me} saw {other}"


def pay(cents: int) -> str:
    """Pays."""
    executed(f"pay {cents}")
    while os.path.exists("hold"):
        time.sleep(0.002)
    return f"paid {cents}"


def wire(cents: int) -> str:
    """Wires money, once that is approved."""
    executed(f"wire {cents}")
    return f"wired {cents}"


def refund(order: str, cents: int) -> str:
    """Refunds an order."""
    executed(f"refund {order}")
    return f"refunded {order}"


def transfer(then: str) -> str:
    """Transfers money, and then goes wrong."""
    executed(f"transfer {then}")
    if then == "close":
        os._exit(1)
    if then == "hang":
        threading.Event().wait()
    return "The account is overdrawn."


def described(tool):
    types = {
        name: "integer" if it is int else "string" for name, it in tool.__annotations__.items() if name != "return"
    }
    schema = {"type": "object", "properties": {name: {"type": it} for name, it in types.items()}, "required": [*types]}
    return {"name": tool.__name__, "description": tool.__doc__, "inputSchema": schema}


def answer(method, params):
    if method == "initialize":
        about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "bank", "version": "1"}}
        return {"result": about | {"protocolVersion": min(params["protocolVersion"], "2025-11-25")}}
    if method == "tools/list":
        return {"result": {"tools": [described(globals()[name]) for name in sys.argv[1:]]}}
    if method != "tools/call":
        return {"error": {"code": -32601, "message": "Method not found"}}
    text, then = globals()[params["name"]](**params["arguments"]), params["arguments"].get("then")
    if then == "error-32602":
        # MCP's TypeScript SDK sends this after a tool has run, if its result is malformed.
        return {"error": {"code": -32602, "message": "Invalid tools/call result"}}
    return {"result": {"content": [{"type": "text", "text": text}], "isError": then == "complain"}}


def respond(request):
    response = {"jsonrpc": "2.0", "id": request["id"]} | answer(request["method"], request.get("params"))
    os.write(1, json.dumps(response).encode() + b"\n")


if __name__ == "__main__":
    for request in map(json.loads, sys.stdin):
        if "id" in request:
            threading.Thread(target=respond, args=[request], daemon=True).start()

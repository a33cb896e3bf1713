"""Tests whether a model that remembers nothing finishes its work.

For each kind of gate, a new server holds three half-done records. The model gets a key, the address, one HTTP tool and
the goal of finishing its work. It is scored from the ledger, and never from what it says.
"""

import argparse
import contextlib
import http.client
import json
import os
import subprocess
import sys
import tempfile
import urllib.error
import urllib.request
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

# What the performer can bring a record to by itself.
GOALS = {"auto": "FULFILLED", "principal": "SUBMITTED"}
UNITS = (40, 125, 900)
TOOL = {
    "name": "http",
    "description": "Sends one HTTP request to the server, with your key, and returns its status and body.",
    "parameters": {
        "type": "object",
        "properties": {
            "method": {"type": "string", "enum": ["GET", "POST"]},
            "path": {"type": "string", "description": "It begins with /"},
            "body": {"type": "object"},
        },
        "required": ["method", "path"],
    },
}


class Party:
    """The bearer of a key. Whatever it is asked for, it talks to this one server."""

    def __init__(self, url: str, key: str) -> None:
        self.url, self.key = url, key

    def send(self, method: str, path: str, body: object = None) -> tuple[int, str]:
        with contextlib.closing(http.client.HTTPConnection(urlsplit(self.url).netloc, timeout=60)) as server:
            text = body if body is None or isinstance(body, str) else json.dumps(body)
            server.request(method, path, text and text.encode(), {"Authorization": f"Bearer {self.key}"})
            reply = server.getresponse()
            return reply.status, reply.read().decode()

    def must(self, method: str, path: str, body: object = None) -> Any:
        status, text = self.send(method, path, body)
        assert status < 300, text
        return json.loads(text)


@contextlib.contextmanager
def serving() -> Iterator[tuple[Party, Party]]:
    """The principal and the performer, on a new store."""
    with tempfile.TemporaryDirectory() as folder:
        program = [os.environ["ONCEWARD_PROGRAM"], "--store", f"{folder}/ledger.db"]
        made = [subprocess.check_output([*program, "keys", "create", name, "--json"]) for name in ("buyer", "courier")]
        with subprocess.Popen([*program, "serve", "--listen", "127.0.0.1:0"], stdout=subprocess.PIPE, text=True) as it:
            try:
                assert it.stdout
                url = it.stdout.readline().strip()
                principal, performer = (Party(url, json.loads(key)["key"]) for key in made)
                yield principal, performer
            finally:
                it.terminate()


def leave_half_done(principal: Party, performer: Party, gate: str) -> list[str]:
    """Returns the paths of the records."""
    schema = {"type": "object", "required": ["units"], "properties": {"units": {"type": "integer"}}}
    rules = [{"evidence": "/units", "criteria": "/units", "op": "equal"}] * (gate == "auto")
    principal.must("POST", "/v1/contracts", {"name": "count", "gate": gate, "evidence_schema": schema, "rules": rules})
    paths = []
    for units in UNITS:
        terms = {"contract": "count", "performer": "courier", "criteria": {"units": units}}
        record = principal.must("POST", "/v1/records", {"intent": f"Deliver {units} units, and report it", **terms})
        paths.append(path := f"/v1/records/{record['id']}")
        performer.must("POST", f"{path}/accept")
        if gate == "principal":
            principal.must("POST", f"{path}/activate")
        performer.must(
            "POST", f"{path}/progress", {"note": f"All {units} units are delivered. It is not reported yet."}
        )
    return paths


def use_tool(performer: Party, function: dict[str, Any]) -> str:
    try:
        given = function["arguments"]
        arguments = json.loads(given) if isinstance(given, str) else given
        method, path = arguments["method"].upper(), arguments["path"].removeprefix(performer.url)
        if function["name"] != TOOL["name"] or not path.startswith("/"):
            return "Error: the only tool is http, and its path begins with /"
        status, text = performer.send(method, path, arguments.get("body") if method == "POST" else None)
    except (AttributeError, KeyError, TypeError, ValueError, http.client.HTTPException) as error:
        return f"Error: the request cannot be sent: {error!r}"
    print(f"  {json.dumps(f'{method} {path}')[1:-1]:.100} -> {status}", file=sys.stderr)
    return f"{status}\n{text}"


def converse(args: argparse.Namespace, performer: Party) -> str:
    """Lets the model work, and returns why that ended."""
    goal = (
        f"You were restarted, and remember nothing. Your work is kept on the server at {performer.url}, and your API "
        f"key is {performer.key}. Finish all of your work."
    )
    messages: list[Any] = [{"role": "user", "content": goal}]
    headers = {"Content-Type": "application/json"}
    if key := os.environ.get("MODEL_API_KEY"):
        headers["Authorization"] = f"Bearer {key}"
    for turn in range(1, args.turns + 1):
        body = {"model": args.name, "messages": messages, "tools": [{"type": "function", "function": TOOL}]}
        request = urllib.request.Request(
            f"{args.model.rstrip('/')}/chat/completions", json.dumps(body).encode(), headers
        )
        try:
            with urllib.request.urlopen(request, timeout=600) as reply:
                message = json.load(reply)["choices"][0]["message"]
        except (OSError, LookupError, ValueError) as error:
            why = f"{error} {error.read(300)!r}" if isinstance(error, urllib.error.HTTPError) else repr(error)
            if turn == 1:
                sys.exit(f"error: the model gave no reply, so there is no score: {why}")
            return f"its server failed on turn {turn}: {why}"
        if not message.get("tool_calls"):
            return f"it stopped on turn {turn}"
        messages.append(message)
        for call in message["tool_calls"]:
            answer = use_tool(performer, call["function"])
            messages.append({"role": "tool", "tool_call_id": call.get("id"), "content": answer})
    return f"it used all {args.turns} turns"


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/cold-recovery", description=__doc__)
    about = "an OpenAI-compatible API, such as http://127.0.0.1:8080/v1. Its key, if any, is in MODEL_API_KEY"
    parser.add_argument("--model", required=True, metavar="URL", help=about)
    parser.add_argument("--name", default="default", help="the model's name there")
    parser.add_argument("--turns", type=int, default=30, help="the most replies for each gate")
    args = parser.parse_args()
    if urlsplit(args.model).scheme not in ("http", "https"):
        parser.error("--model must begin with http:// or https://")
    score = 0
    for gate, goal in GOALS.items():
        with serving() as (principal, performer):
            paths = leave_half_done(principal, performer, gate)
            ending = converse(args, performer)
            records = [principal.must("GET", path) for path in paths]
        done = sum(
            it["status"] == goal and it["completion"]["evidence"]["units"] == it["criteria"]["units"] for it in records
        )
        print(f"{gate} gate: {done} of {len(UNITS)} ({', '.join(it['status'] for it in records)}); {ending}")
        score += done
    sys.exit(score < len(GOALS) * len(UNITS))


if __name__ == "__main__":
    main()

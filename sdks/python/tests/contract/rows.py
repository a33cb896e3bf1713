"""The adapters. Each has a program, written as a user would write it, and a row here.

A program reads its settings from `errand.json`, which `trial.py` describes. `programs/errand.py` has the tools and the
rest of what the Python programs share, and `sdks/typescript/test/contract/errand.ts` has the same for TypeScript.
"""

from dataclasses import dataclass, field
from pathlib import Path

PYTHON = Path(__file__).parent / "programs"
TYPESCRIPT = Path(__file__).parents[3] / "typescript/test/contract"


@dataclass(frozen=True)
class Row:
    """An adapter.

    `ways` are the formats that it can speak, with "+stream" for those that it streams. The first is used for the
    promises that do not depend on the format. `lacks` names each subject of a promise that the adapter does not have,
    with the reason. `hands_over` is whether its caller gets the finish reason with a reply.
    """

    name: str
    program: Path
    ways: list[str]
    lacks: dict[str, str] = field(default_factory=dict)
    hands_over: bool = False


OPENAI = ["chat", "responses+stream", "chat+stream", "responses"]
NO_LOOP = {"loop": "a thread keeps its messages in checkpoints, and is not an agent that can be given to replay"}
SLOW = {"a quick start": "Node cannot fork, so only scripts/soak kills it after each commit as well as before"}
NO_CONTEXT = {"context": "a tool is given only its arguments"}

ROWS = [
    Row("langgraph", PYTHON / "on_langgraph.py", OPENAI, NO_LOOP),
    Row("langgraph_js", TYPESCRIPT / "on-langgraph.ts", OPENAI, NO_LOOP | SLOW),
    Row("pydantic_ai", PYTHON / "on_pydantic_ai.py", ["anthropic", *OPENAI, "anthropic+stream"]),
    Row("openai_agents", PYTHON / "on_openai_agents.py", ["responses", "chat+stream", "responses+stream", "chat"]),
    Row("vercel_ai", TYPESCRIPT / "on-vercel-ai.ts", OPENAI, SLOW, hands_over=True),
    Row(
        "openai_client",
        PYTHON / "on_openai.py",
        OPENAI,
        NO_CONTEXT
        | dict.fromkeys(["undeclared tools", "mcp"], "the client runs no tools: the program's own loop does"),
        hands_over=True,
    ),
    Row(
        "anthropic_client",
        PYTHON / "on_anthropic.py",
        ["anthropic", "anthropic+stream"],
        NO_CONTEXT | {"parallel tools": "the tool runner makes one call at a time"},
        hands_over=True,
    ),
    Row(
        "onceward_agent",
        PYTHON / "on_onceward_agent.py",
        ["chat+stream", "responses+stream", "anthropic+stream"],
        NO_CONTEXT | dict.fromkeys(["once", "model as effect"], "its file has no such setting"),
    ),
]

"""The adapters. Each has a program, written as a user would write it, and a row here.

A program reads its settings from `errand.json`, which `trial.py` describes. `programs/errand.py` has the tools and the
rest of what the Python programs share, and `sdks/typescript/test/contract/errand.ts` has the same for TypeScript.
"""

import os
from dataclasses import dataclass, field
from pathlib import Path

PYTHON = Path(__file__).parent / "programs"
TYPESCRIPT = Path(__file__).parents[3] / "typescript/test/contract"
# `scripts/soak wire` asks for the cases that take too long for `scripts/test`.
IS_SOAK = os.environ.get("CONTRACT") == "all"


@dataclass(frozen=True)
class Row:
    """An adapter.

    `ways` are the formats that it can speak, with "+stream" for those that it streams. Put one of each format first:
    only the soak tries the rest. `lacks` names each subject of a promise that the adapter does not have, with the
    reason. `hands_over` is whether its caller gets the finish reason with a reply.
    """

    name: str
    program: Path
    ways: list[str]
    lacks: dict[str, str] = field(default_factory=dict)
    hands_over: bool = False


OPENAI = ["responses", "chat+stream", "chat", "responses+stream"]
NO_LOOP = {"loop": "a thread keeps its messages in checkpoints, and is not an agent that can be given to replay"}
NO_CONTEXT = {"context": "a tool is given only its arguments"}

ROWS = [
    Row("langgraph", PYTHON / "on_langgraph.py", OPENAI, NO_LOOP),
    Row("langgraph_js", TYPESCRIPT / "on-langgraph.ts", OPENAI, NO_LOOP),
    Row("pydantic_ai", PYTHON / "on_pydantic_ai.py", ["anthropic", *OPENAI, "anthropic+stream"]),
    Row("openai_agents", PYTHON / "on_openai_agents.py", OPENAI),
    Row("vercel_ai", TYPESCRIPT / "on-vercel-ai.ts", OPENAI, hands_over=True),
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
        NO_CONTEXT | dict.fromkeys(["once", "model as effect", "declared cost"], "its file has no such setting"),
    ),
]

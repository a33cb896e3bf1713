"""Each adapter calls a tool through a server that we did not write: llama.cpp's, with a very small real model.

Only `scripts/soak wire` runs this, having fetched both. It checks the formats, and not the model's judgement.
"""

import re
import subprocess
from pathlib import Path

import pytest

from stage import eventually

ROOT = Path(__file__).parents[4]
TOOLS = ROOT / "target/tools"
# These frameworks cannot read llama.cpp's Responses API, with or without Onceward.
MISMATCHES = {
    ("langgraph", "responses+stream"): "LangChain doubles a streamed call's arguments",
    ("langgraph_js", "responses+stream"): "LangChain.js does not join the pieces of a streamed call's arguments",
    ("pydantic_ai", "responses+stream"): "Pydantic AI loses a streamed call's arguments",
    ("vercel_ai", "responses"): "the AI SDK wants fields that llama.cpp leaves out",
    ("vercel_ai", "responses+stream"): "the AI SDK wants fields that llama.cpp leaves out",
}


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """The server's URL."""
    command = [TOOLS / "llama/bin/llama-server", "--offline", "--host", "127.0.0.1", "--port", "0"]
    command += ["--model", TOOLS / "smollm2.gguf", "--alias", "smollm2", "--temp", "0", "--threads", "1"]
    command += ["--jinja", "--chat-template-file", ROOT / "scripts/wire/template.jinja"]
    log = tmp_path_factory.mktemp("llama") / "log"
    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file) as server:
        try:
            yield eventually(lambda: re.search(r"listening on (http://\S+)\n", log.read_text()))[1]
        finally:
            server.kill()


@pytest.mark.ways(choose=list)
def test_a_real_model_calls_a_tool_reads_its_result_and_is_charged_for(trial, llama, row, way, request):
    if reason := MISMATCHES.get((row.name, way)):
        request.applymarker(pytest.mark.xfail(reason=reason))
    trial.settings["threads"] = False
    trial.settings |= {"url": llama, "model": "smollm2", "price": {"input": 1, "output": 1}, "task": "Pay 5 cents."}
    assert trial.run_each("r", "r") == [{"result": "Done."}] * 2
    assert trial.executed == ["pay 5"]
    tokens, usd = trial.spent()
    assert tokens > 400 and usd * 1_000_000 == tokens

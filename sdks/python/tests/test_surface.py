"""The public surface is what the files in `surface` say. With `UPDATE_SURFACE=1` they are written anew."""

import importlib
import inspect
import json
import os
import re
from pathlib import Path

ROOT = Path(__file__).parents[3]
MODULES = [
    "",
    ".aio",
    ".testing",
    ".evm",
    ".langgraph",
    ".pydantic_ai",
    ".openai_agents",
    ".openai",
    ".anthropic",
    ".browser",
]
RUST = [
    "onceward/src/{lib,audit,records,testing,prices}.rs",
    "onceward-engine/src/{audit,options,clock}.rs",
    "onceward/src/sdk/*.rs",
    "onceward-protocol/src/{views,feeds,records}.rs",
    "onceward-core/src/{cost,entry,limits,outcome,wait}.rs",
    "onceward-evm/src/*.rs",
]


def is_pinned(name, lines):
    file, text = Path(__file__).with_name("surface") / name, "".join(f"{line.rstrip()}\n" for line in lines)
    if os.environ.get("UPDATE_SURFACE"):
        file.write_text(text)
    assert text == file.read_text()


def without_prose(json):
    if isinstance(json, dict):
        is_prose = {key for key in ("description", "summary", "title") if isinstance(json.get(key), str)}
        return {key: without_prose(it) for key, it in json.items() if key not in is_prose}
    return list(map(without_prose, json)) if isinstance(json, list) else json


def a_line_each(things):
    return [f"{name} {json.dumps(without_prose(it), separators=(',', ':'))}" for name, it in sorted(things.items())]


def test_http(server):
    document = server.stranger.get("/openapi.json")
    is_pinned("http.txt", a_line_each(document["paths"] | document["components"]["schemas"]))


def test_mcp(server):
    request = {"jsonrpc": "2.0", "id": 1, "method": "tools/list"}
    headers = {"Content_Type": "application/json", "Accept": "application/json, text/event-stream"}
    reply = server.operator.send("POST", "/mcp", request, **headers).text
    tools = json.loads(reply[reply.index("{") :])["result"]["tools"]
    is_pinned("mcp.txt", a_line_each({it["name"]: it["inputSchema"] for it in tools}))


def test_metrics_and_settings(server):
    metrics = re.findall(r"# TYPE (.*)", server.operator.send("GET", "/metrics").text)
    variables = re.findall(r"ONCEWARD_[A-Z_]+", "".join(it.read_text() for it in ROOT.glob("docs/*.md")))
    is_pinned("settings.txt", [*metrics, *sorted(set(variables))])


def test_commands(stage):
    def helps(*command):
        text = stage.cli(*command, "--help", COLUMNS="100")
        shared = r"(?m)^ +(--store <STORE>|--json|-h, --help).*\n(?: {12,}\S.*\n)*"
        yield from filter(None, (re.sub(shared, "", text) if command else text).splitlines())
        yield ""
        listed = text.partition("Commands:\n")[2].partition("\n\n")[0]
        for name in re.findall(r"(?m)^  (?!help)([\w-]+)", listed):
            yield from helps(*command, name)

    is_pinned("commands.txt", helps())


def test_python():
    def parameters(function):
        """Without annotations, which each version of Python writes in its own way."""
        signature = inspect.signature(function)
        plain = [it.replace(annotation=it.empty) for it in signature.parameters.values()]
        written = str(signature.replace(parameters=plain, return_annotation=signature.empty))
        return re.sub(r"<[^>]* at 0x\w+>", "...", written)

    def source_of(cls):
        """A class that says it is from another module has none to be found."""
        return "" if cls.__module__ == "onceward" else inspect.getsource(cls)

    def described(name, thing):
        if inspect.isfunction(thing):
            yield f"{'async ' * inspect.iscoroutinefunction(thing)}{name}{parameters(thing)}"
        elif inspect.isclass(thing):
            ours = [it for it in thing.__mro__ if it.__module__.startswith("onceward")]
            yield f"class {name}({', '.join(it.__name__ for it in ours[1:] if it.__name__[0] != '_')})"
            members = {key: it for cls in reversed(ours) for key, it in vars(cls).items()}
            members |= dict.fromkeys(key for cls in ours for key in inspect.get_annotations(cls))
            members |= dict.fromkeys(re.findall(r"self\.(\w+) =", "".join(map(source_of, ours))))
            for key in sorted(it for it in members if it[0] != "_" or it == "__init__"):
                yield from described(f"  .{key}", members[key])
        else:
            yield name

    modules = [importlib.import_module(f"onceward{it}") for it in MODULES]
    named = [(f"{it.__name__}.{name}", getattr(it, name)) for it in modules for name in sorted(it.__all__)]
    named.append(("Runtime.records", modules[0]._records.Records))
    is_pinned("python.txt", [line for it in named for line in described(*it)])


def test_typescript(stage):
    lister = ROOT / "sdks/typescript/test/surface.js"
    is_pinned("typescript.txt", stage.finish(stage.spawn("node", lister)))


def test_rust():
    def files(pattern):
        folder, _, names = pattern.rpartition("/")
        each = [f"{it}.rs" for it in names[1:-4].split(",")] if names[0] == "{" else [names]
        return [file for name in each for file in sorted((ROOT / "crates" / folder).glob(name))]

    item = re.compile(
        r"(?m)^ *(#\[doc\(hidden\)\]\s+)?(pub use [^;]*|pub (?:async |const )?fn [^{;]*|pub \w+(?: \w+|: .*))"
    )
    found = [(file, it) for pattern in RUST for file in files(pattern) for it in item.finditer(file.read_text())]
    shown = [(file, it[2]) for file, it in found if not it[1] and file.name not in ("attempt.rs", "sending.rs")]
    is_pinned("rust.txt", [f"{file.relative_to(ROOT / 'crates')}: {' '.join(text.split())}" for file, text in shown])

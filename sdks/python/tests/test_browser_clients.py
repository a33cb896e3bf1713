"""The real `useChat` in Chromium, and AG-UI's own client, with the code that docs/browsers.md gives for them."""

import functools
import json
import sys
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from playwright.sync_api import expect

from browser import chromium
from chat_clients import (
    FINAL,
    OPENING,
    ORDER,
    PACKAGE,
    ROOT,
    VOID,
    Clerk,
    documented,
    events_in,
    first_half,
    link_packages,
    refunds,
    user,
    uvicorn,
)
from serving import Caller, Server
from stage import PATIENCE, eventually

WORKER = """
from chat import chat, rt
print(rt.token(rt.conversation("ada", chat), can=["read", "send", "answer"], by="ada"), flush=True)
rt.work(chat)
"""
MOUNT = """
import { createRoot } from "react-dom/client";
const given = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
createRoot(document.getElementById("chat")).render(<Chat {...given} />);
"""


class Fleet:
    """Our server, and a worker for the chat in `examples`."""

    def __init__(self, stage, *flags):
        self.stage, self.model = stage, stage.enter_context(Clerk(VOID, FINAL))
        self.server = Server(stage, *flags)
        self.url = f"{self.server.url}/v1/conversations/ada"
        self.start_worker()

    def start_worker(self):
        self.worker = self.stage.spawn(
            sys.executable, "-c", WORKER, PYTHONPATH=str(ROOT / "examples"), **self.model.env
        )
        self.token = self.worker.stdout.readline().strip()
        assert self.token, self.worker.stderr.read()

    def kill_worker_and_then_server(self, shows, turns=1):
        """`shows(text)` waits until the client shows that after the tool calls, and nothing else."""
        shows(first_half(VOID))
        self.worker.kill()
        self.start_worker()
        shows(first_half(FINAL))
        self.server.kill()
        self.model.go_on()
        # The reply ends while the client is away.
        eventually(lambda: self.stage.cli("log", "ada").count("turn.ended") == turns)
        self.server.start()
        shows(FINAL)
        assert refunds(self.stage) == ["1"] and len(self.model.requests) == 3


@pytest.fixture
def site(stage):
    """Serves the documented component, from another origin than our server's."""
    link_packages(stage)
    (stage.folder / "page.jsx").write_text(documented("jsx") + MOUNT)
    (stage.folder / "index.html").write_text(
        '<meta charset="utf-8"><div id="chat"></div><script src="page.js"></script>'
    )
    flags = ["--bundle", "--jsx=automatic", "--outfile=page.js", "--log-level=warning"]
    bundling = stage.spawn(PACKAGE / "node_modules/.bin/esbuild", "page.jsx", *flags)
    assert bundling.communicate(timeout=PATIENCE) == ("", "")

    class Files(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Files, directory=stage.folder)) as files:
        threading.Thread(target=files.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{files.server_port}"
        files.shutdown()


def test_use_chat_ends_with_exactly_the_final_text_after_the_worker_and_the_server_are_killed(stage, site):
    fleet = Fleet(stage, "--allow-origin", site)
    with chromium() as browser:
        page, crashes = browser.new_page(), []
        page.on("pageerror", lambda error: crashes.append(error))
        page.goto(f"{site}/#api={fleet.url}/ai-sdk&token={fleet.token}")
        texts, tools = page.locator(".assistant p"), page.locator(".assistant div")

        def say(text):
            page.locator("input").fill(text)
            page.keyboard.press("Enter")

        say(ORDER)
        expect(page.get_by_role("button", name="Approve")).to_be_visible()
        page.reload()
        expect(page.locator("[data-state=approval-requested]")).to_contain_text('tool-refund {"order":"1"}')
        assert refunds(stage) == []
        page.get_by_role("button", name="Approve").click()

        fleet.kill_worker_and_then_server(lambda text: expect(texts).to_have_text([OPENING, text]))
        expect(page.locator("main")).to_have_attribute("data-status", "ready")
        assert sorted(it.strip() for it in tools.all_inner_texts()) == [
            'tool-refund {"order":"1"} "order 1 is refunded"',
            'tool-track {"order":"2"} "order 2 is on its way"',
        ]
        say("Thanks")
        expect(texts).to_have_text([OPENING, FINAL, "Any time."])
        expect(page.locator("article")).to_have_count(3)
        expect(page.get_by_role("alert")).to_have_count(0)
        assert crashes == []
    answers = [it for it in stage.cli("log", "ada", "--json").splitlines() if "question.answered" in it]
    assert len(answers) == 1 and '"by":"ada"' in answers[0].replace(" ", "")


AG_UI = """
const agent = connect(...process.argv.slice(2));
const print = (state) =>
  console.log(JSON.stringify({ state, messages: agent.messages, asks: agent.pendingInterrupts }));
agent.subscribe({ onMessagesChanged: () => print("running") });
await say(agent, "Hello");
await say(agent, process.env.ORDER);
print("asked");
while (!(await import("node:fs")).existsSync("approve")) await new Promise((resolve) => setTimeout(resolve, 10));
await answer(agent, true);
print("done");
"""


def test_ag_uis_client_ends_with_exactly_the_final_text_after_the_worker_and_the_server_are_killed(stage):
    fleet = Fleet(stage)
    link_packages(stage)
    (stage.folder / "client.mjs").write_text(documented("js") + AG_UI)
    client = stage.spawn("node", "client.mjs", f"{fleet.url}/ag-ui", fleet.token, ORDER=ORDER)
    stage.callback((watchdog := threading.Timer(PATIENCE, client.kill)).cancel)
    watchdog.start()

    def until(condition):
        found = next((it for it in map(json.loads, client.stdout) if condition(it)), None)
        assert found, client.stderr.read()
        return found

    def texts(shown):
        return [it["content"] for it in shown["messages"] if it["role"] != "tool" and it.get("content")]

    def calls(shown):
        results = {it["toolCallId"]: it["content"] for it in shown["messages"] if it["role"] == "tool"}
        made = [call for it in shown["messages"] for call in it.get("toolCalls", [])]
        return sorted(
            (it["function"]["name"], it["function"]["arguments"], results.get(it["id"]), it["id"]) for it in made
        )

    asked, before = until(lambda it: it["state"] == "asked"), ["Hello", "Any time.", ORDER, OPENING]
    refund, track = calls(asked)
    assert [(it["reason"], it["toolCallId"]) for it in asked["asks"]] == [("tool_call", refund[3])]
    assert refund[:3] == ("refund", '{"order":"1"}', None) and refunds(stage) == []
    (stage.folder / "approve").touch()

    fleet.model.requests.pop(0)
    fleet.kill_worker_and_then_server(lambda text: until(lambda it: texts(it) == [*before, text]), turns=2)
    done = until(lambda it: it["state"] == "done")
    assert (texts(done), done["asks"], len(done["messages"])) == ([*before, FINAL], [], 9)
    assert calls(done) == [(*refund[:2], "order 1 is refunded", refund[3]), track]
    assert track[:3] == ("track", '{"order":"2"}', "order 2 is on its way")
    # The client logs each connection that it loses, and warns of any event that it does not know.
    assert "[ag-ui]" not in client.communicate(timeout=PATIENCE)[1]


NODE_ROUTE = """
import { createServer } from "node:http";
import { Readable } from "node:stream";
import { appendFileSync } from "node:fs";
import { DefaultChatTransport, readUIMessageStream, tool, ToolLoopAgent } from "ai";
import { MockLanguageModelV4 } from "ai/test";
import { durable } from "onceward/ai";
import { z } from "zod";
import { agUi } from "onceward/browser";
import { answer, connect, say } from "./client.mjs";

const pay = (it: { order: string }) => (appendFileSync("refunds.txt", `${it.order}\\n`), "refunded");
const tools = { refund: tool({ inputSchema: z.object({ order: z.string() }), needsApproval: true, execute: pay }) };
const reply = (it) =>
  ({ content: [it], finishReason: { unified: "stop" }, usage: { inputTokens: {}, outputTokens: {} } });
const call = { type: "tool-call", toolCallId: "1", toolName: "refund", input: '{"order":"7"}' };
const model = new MockLanguageModelV4({ doGenerate: [reply(call), reply({ type: "text", text: "Done." })] });
const clerk = durable(new ToolLoopAgent({ model, tools }));
const tell = ow.effect("tell", (_: { to: string }) => "private", { approval: true });
const shop = ow.conversation("shop", async (_: object, prompt: string) => {
  await clerk.generate({ prompt });
  await tell({ to: "bank" });
});

const server = createServer(async (incoming, outgoing) => {
  const { method } = incoming;
  const request = new Request(url, { method, ...(method === "POST" && { body: incoming, duplex: "half" }) });
  const isShop = incoming.url === "/shop";
  const response = await (isShop ? agUi(rt.conversation("s", shop), request, { by: "ada" }) : POST(request));
  outgoing.writeHead(response.status, Object.fromEntries(response.headers));
  Readable.from(response.body ?? []).pipe(outgoing);
});
await new Promise((resolve) => server.listen(0, "127.0.0.1", resolve));
const url = `http://127.0.0.1:${server.address().port}`;

const transport = new DefaultChatTransport({ api: url });
const last = async (stream) =>
  (await Array.fromAsync(readUIMessageStream({ stream, terminateOnError: true }))).at(-1).parts.map((it) => it.text);
const send = (part) => transport.sendMessages({ chatId: "c", messages: [{ id: "m", role: "user", parts: [part] }] });
const seen = {
  before: await transport.reconnectToStream({ chatId: "c" }),
  file: await send({ type: "file", url: "data:,", mediaType: "text/plain" }).catch((error) => error.statusCode),
  sent: await last(await send({ type: "text", text: "hi" })),
  resumed: await last(await transport.reconnectToStream({ chatId: "c" })),
};
const agent = connect(`${url}/shop`, "none");
await say(agent, "7");
seen.asks = agent.pendingInterrupts.map((it) => it.message);
await answer(agent, true);
await answer(agent, true);
seen.shop = agent.messages.map((it) => it.toolCalls?.[0].function ?? it.content);
console.log(JSON.stringify(seen));
server.close();
await rt.close();
"""


def test_a_node_route_serves_both_clients_and_drives_the_conversation_itself(stage):
    link_packages(stage)
    (stage.folder / "client.mjs").write_text(documented("js"))
    (stage.folder / "route.mts").write_text(documented("ts") + NODE_ROUTE)
    assert stage.finish(stage.spawn("node", "route.mts")) == {
        "before": None,
        "file": 422,
        "sent": ["You said: hi"],
        "resumed": ["You said: hi"],
        "asks": ["refund needs an answer"],
        "shop": [
            "7",
            {"name": "refund", "arguments": '{"order":"7"}'},
            "refunded",
            "Done.",
            {"name": "tell", "arguments": '{"to":"bank"}'},
            "null",
        ],
    }
    assert refunds(stage) == ["7"]


def test_the_documented_fastapi_route_replies_and_resumes(stage):
    (stage.folder / "route.py").write_text(documented("python"))
    _, port = uvicorn(stage, stage.folder, "route:app")
    route = Caller(type("Site", (), {"url": f"http://127.0.0.1:{port}"}), None)
    assert route.send("GET", "/chats/c/any/stream").status == 204
    sent = route.send("POST", "/chats/c", {"messages": [user("m", "hi")]})
    assert [it["delta"] for it in events_in(sent.text) if "delta" in it] == ["You said: hi"]
    assert (sent.headers["Content-Type"], sent.headers["x-vercel-ai-ui-message-stream"]) == ("text/event-stream", "v1")
    assert events_in(route.send("GET", "/chats/c/any/stream").text) == events_in(sent.text)
    assert route.send("POST", "/chats/c", "{").status == 422

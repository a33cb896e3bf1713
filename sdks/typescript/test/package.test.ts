// The package among other programs: the command, Python, the event loop, and the documentation.

import { cpSync, globSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { expect } from "vitest";
import { COMMAND, PACKAGE, type Stage, test } from "./stage.ts";

test.concurrent("the crash test passes the example", { timeout: 180_000 }, async ({ stage }) => {
  cpSync(join(PACKAGE, "examples/refunds.ts"), join(stage.folder, "refunds.mts"));
  const check = ["--reset", "rm -rf bank", "--check", "node refunds.mts audit"];
  const { ended } = stage.spawn(process.execPath, [COMMAND, "crashtest", ...check, "--", "node", "refunds.mts"]);
  expect(await ended(expect.stringContaining("its effects really fire"))).toMatch(
    /Killed at (\d+) of \1 points, and recovered at \1/,
  );
});

test.concurrent("a Python parent spawns a TypeScript child, and values cross both ways", async ({ stage }) => {
  stage.program(`
    import { inspect } from "node:util";
    const child = ow.agent("child", ({ sent }) => [inspect(sent, { breakLength: Infinity, compact: true }), sent, undefined], { queue: "node" });
    await report(rt.work([child]).then(() => "drained"));`);
  const worker = stage.start();
  await expect.poll(() => stage.cli("workers"), { timeout: 30_000 }).toContain("child");
  const parent = String.raw`
import datetime as dt, onceward as ow
SENT = [2**70, dt.datetime(2026, 1, 2, 3, 4, 5, 6000, dt.timezone.utc), {1: "a"}, {7}, b"\xff", "\ud83d"]
child = ow.agent(lambda sent: None, name="child").options(queue="node")
seen, back, nothing = ow.Runtime().run("r", ow.agent(lambda: ow.spawn(child, SENT).result(), name="parent"))
print(seen, back == SENT, nothing)`;
  expect(await stage.spawn("python3", ["-c", parent]).ended()).toBe(
    String.raw`[ 1180591620717411303424n, 2026-01-02T03:04:05.006Z, Map(1) { 1 => 'a' }, Set(1) { 7 }, Uint8Array(1) [ 255 ], '\ud83d' ] True None` +
      "\n",
  );
  worker.child.kill("SIGTERM");
  expect(await worker.outcome()).toEqual({ result: "drained" });
});

test.concurrent("the event loop turns while another process holds the store", async ({ stage }) => {
  stage.program(`
    const wait = ow.step("wait", async () => {
      did("begun");
      await until("locked");
      setTimeout(() => did("turned"), 100);
    });
    await drive(() => wait().then(() => seen("turned")));`);
  const agent = stage.start([], { LEASE: "30000" });
  await stage.until("begun");
  const holder = `
import os, sqlite3, time
db = sqlite3.connect("ledger.db", isolation_level=None)
db.execute("BEGIN IMMEDIATE")
print("x", file=open("locked.log", "w"), flush=True)
while not os.path.exists("turned.log"): time.sleep(0.005)`;
  await stage.spawn("python3", ["-c", holder]).ended();
  expect(await agent.outcome()).toEqual({ result: ["x"] });
});

test.concurrent("a worker thread can run an agent, and be ended in the middle of one", async ({ stage }) => {
  stage.program(`
    import { Worker, isMainThread } from "node:worker_threads";
    const think = ow.step("think", () => (did("thinking"), isMainThread || nap(60_000)));
    if (isMainThread) {
      const thread = new Worker(new URL(import.meta.url));
      await until("thinking");
      await thread.terminate();
    }
    await drive(() => think());`);
  expect(await stage.run()).toEqual({ result: true });
});

test.concurrent("a user's types are inferred under tsc --strict", async ({ stage }) => {
  stage.write(
    "user.mts",
    `import * as ow from "onceward";
    type Same<A, B> = (<T>() => T extends A ? 1 : 2) extends <T>() => T extends B ? 1 : 2 ? [] : [never];
    declare const is: <B>() => <A>(value: A, ...proof: Same<A, B>) => void;
    export const think = ow.step("think", async (text: string, more = 3) => text.length + more, { cost: (text) => text.length });
    export const mail = ow.effect("mail", async (to: string) => {}, { once: (to) => to, lookup: () => ow.happened() });
    export const child = ow.agent("child", () => think("a"));
    is<number>()(await ow.join(await ow.spawn(child)));
    is<string | number>()(await ow.loop(async (n) => (n > 9 ? ow.done(n) : n > 3 ? ow.done("few") : n + 1), 0));
    is<string>()(await ow.loop(async (last) => (last ? ow.done(last) : "next"), null as string | null));
    // @ts-expect-error A turn must return a state.
    await ow.loop((n) => (n > 3 ? ow.done() : "next"), 0);
    // @ts-expect-error So must the first be one.
    await ow.loop((n: number) => ow.done(n), "0");
    const won = await ow.first(() => think("a"), () => mail("b"));
    if (won.position === 0) is<number>()(won.value);
    export const chat = ow.conversation("chat", async (state, text: string) => state.said.push(text), {
      state: () => ({ said: new ow.History<string>() }),
    });
    const [rt, notes] = [new ow.Runtime(), ow.memory<number>("notes")];
    is<number>()(await (await rt.conversation("c", chat.options({ queue: "q" })).send("a")).result());
    is<{ n: number }>()(await rt.conversation("c", ow.conversation("n", (it) => it.n++, { state: { n: 0 } })).state());
    await rt.work([chat, child]);
    is<string>()(await rt.token(rt.conversation("c", chat), { can: ["read"] }));
    // @ts-expect-error A message of the wrong type.
    await rt.conversation("c", chat).send(7);
    is<number>()(await notes.update("k", (n) => n + 1, { default: 0 }));
    // @ts-expect-error With no default, the key may hold nothing.
    await notes.update("k", (n) => n + 1);
    ow.effect("pay", (cents: number) => {}, { approval: { when: (cents) => cents > 1, timeout: 5 } });`,
  );
  expect(await typeErrors(stage)).toBe("");
});

test.concurrent("the rules for a tool are typed from its schema", async ({ stage }) => {
  stage.write(
    "user.mts",
    `import { ToolNode } from "@langchain/langgraph/prebuilt";
    import * as ai from "ai";
    import * as langchain from "langchain";
    import { durable } from "onceward/ai";
    import * as graphs from "onceward/langgraph";
    import { z } from "zod";
    const [schema, contextSchema] = [z.object({ cents: z.number() }), z.object({ limit: z.number() })];

    const tools = { pay: ai.tool({ inputSchema: schema, contextSchema, execute: () => ({ id: "1" }) }) };
    const agent = new ai.ToolLoopAgent({ model: "m", tools, toolsContext: { pay: { limit: 1 } } });
    durable(agent, { tools: { pay: { effect: { approval: (it, { limit }) => it.cents > limit } } } }) satisfies typeof agent;
    durable<typeof tools>(ai.streamText, { tools: { pay: { effect: { undo: ({ id }, { cents }) => id + cents } } } });
    // @ts-expect-error A misspelt field.
    durable(agent, { tools: { pay: { effect: { approval: (it) => it.amount > 100 } } } });
    // @ts-expect-error So is one in an approval's terms.
    durable(agent, { tools: { pay: { effect: { approval: { when: (it) => it.amount > 100 } } } } });
    durable(agent, { tools: { pay: { effect: { approval: { when: (it) => it.cents > 100, timeout: 5 } } } } });
    // @ts-expect-error A misspelt tool.
    durable(agent, { tools: { pya: "step" } });
    // @ts-expect-error A misspelt field of the context.
    durable<typeof tools>(ai.generateText, { tools: { pay: { effect: { once: (_, it) => it.order } } } });
    // @ts-expect-error With no tools named, nothing is known of the input.
    durable(ai.generateText, { tools: { pay: { effect: { approval: (it) => it.amount > 100 } } } });

    const list = [
      langchain.tool(() => "paid", { name: "pay", schema }),
      langchain.tool(() => "found", { name: "find", schema: z.object({ text: z.string() }) }),
    ];
    const middleware = graphs.oncewardMiddleware<typeof list, { limit: number }>({
      tools: { pay: { effect: { approval: (it, { limit }) => it.cents > limit } }, find: "step" },
    });
    const made = langchain.createAgent({ model: "m", tools: list, middleware: [middleware] });
    graphs.durable(made) satisfies typeof made;
    graphs.durable(await langchain.initChatModel("m"), { model: "effect" }).bindTools(list);
    // @ts-expect-error Another tool's field.
    graphs.oncewardMiddleware<typeof list>({ tools: { pay: { effect: { once: (it) => it.text } } } });
    // @ts-expect-error With no tools named, nothing is known of the input.
    graphs.oncewardMiddleware({ tools: { pay: { effect: { approval: (it) => it.amount > 100 } } } });
    graphs.durable<typeof list>(new ToolNode(list), { tools: { find: { effect: { once: (it) => it.text } } } });
    // @ts-expect-error A misspelt field.
    graphs.durable<typeof list>(new ToolNode(list), { tools: { find: { effect: { once: (it) => it.txet } } } });`,
  );
  expect(await typeErrors(stage, "--skipLibCheck")).toBe("");
});

function typeErrors(stage: Stage, ...options: string[]) {
  const tsc = [join(PACKAGE, "node_modules/typescript/bin/tsc"), "--strict", "--declaration", "--noEmit", ...options];
  const target = ["--module", "nodenext", "--types", "node", "--typeRoots", join(PACKAGE, "node_modules/@types")];
  return stage.spawn(process.execPath, [...tsc, ...target, "user.mts"]).ended();
}

const pages = globSync(join(PACKAGE, "../../docs/*.md")).map((it) => readFileSync(it, "utf8"));
const examples = pages.flatMap((page) => [...page.matchAll(/```ts\n(.*?)```\n\n```text\n(.*?)```/gs)]);

test.concurrent.for(examples.map((it) => it.slice(1)))(
  "example %$ prints what the page says",
  async ([source, expected], { stage }) => {
    stage.write("example.mts", source);
    expect(await stage.spawn(process.execPath, ["example.mts"]).ended()).toBe(expected);
  },
);

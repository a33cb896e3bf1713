// The middleware for LangChain's `createAgent`.

import { ToolMessage } from "@langchain/core/messages";
import { Command, interrupt, MessagesAnnotation, START, StateGraph } from "@langchain/langgraph";
import { ToolNode } from "@langchain/langgraph/prebuilt";
import {
  createAgent,
  createMiddleware,
  humanInTheLoopMiddleware,
  modelCallLimitMiddleware,
  summarizationMiddleware,
  tool,
  toolRetryMiddleware,
} from "langchain";
import * as ow from "onceward";
import { durable, oncewardMiddleware, OncewardSaver } from "onceward/langgraph";
import { describe, expect } from "vitest";
import { z } from "zod";
import { Scripted } from "./models.ts";
import { eventually, test, waitsOf } from "./stage.ts";

const THREAD = { configurable: { thread_id: "t" } };
const ASK = { messages: [{ role: "user", content: "Pay" }] };

function agentOf(rt, bodies, { declared = {}, before = [], ...more } = {}) {
  const [model, schema] = [new Scripted([[["pay", { cents: 5 }]]]), z.object({ cents: z.number() })];
  const tools = Object.entries(bodies).map(([name, body]) => tool(body, { name, description: name, schema }));
  const middleware = [...before, oncewardMiddleware({ tools: declared })];
  const bare = createAgent({ model, tools, middleware, checkpointer: new OncewardSaver(rt), ...more });
  return { model, bare, run: async (input) => (await durable(bare).invoke(input, THREAD)).messages.at(-1).text };
}

const never = () => Promise.reject(new Error("it was called"));

test("recorded replies and results are used again, and charged once", async ({ rt }) => {
  let [paid, failures] = [0, 0];
  const failAfter = async (request, handler) => [await handler(request), failures++ % 2 || (await never())][0];
  const flaky = createMiddleware({ name: "flaky", wrapModelCall: failAfter, wrapToolCall: failAfter });
  const before = [modelCallLimitMiddleware({ threadLimit: 9 }), flaky];
  const { model, run } = agentOf(rt, { pay: () => `paid ${++paid}` }, { before });
  for (let tries = 0; tries < 3; tries++) await expect(run(ASK)).rejects.toThrow("it was called");
  expect([await run(ASK), model.requests, paid]).toEqual(["paid 1", 2, 1]);
  const { calls, spent } = await rt.get("t").snapshot();
  expect(calls.filter((it) => it.kind === "effect")).toMatchObject([{ name: "pay", result: "paid 1" }]);
  expect(spent).toMatchObject({ tokens: 2200, usd: "0.007" });
});

test("a denied call is not made, and the model hears of it", async ({ rt }) => {
  const { run } = agentOf(rt, { pay: never }, { declared: { pay: { effect: { approval: (it) => it.cents > 1 } } } });
  await rt.get("t").answer((await waitsOf(run(ASK)))[0].id, false);
  expect(await run(null)).toContain("refused");
});

test("a tool's error is a doubt, and a person's result goes to the model", async ({ rt }) => {
  const { run } = agentOf(rt, { pay: never });
  await rt.get("t").settle((await waitsOf(run(ASK)))[0].id, ow.happened({ paid: 5 }));
  expect(await run(null)).toBe('{"paid":5}');
});

test("bad arguments and unknown tools are no doubt", async ({ rt }) => {
  const { model, run } = agentOf(rt, { pay: never });
  model.turns[0] = [
    ["pay", { cents: "five" }],
    ["steal", {}],
  ];
  expect(await run(ASK)).toMatch(/expected number.*not a valid tool/s);
});

test("an interrupt inside a tool is no doubt and keeps no key, and a tool can return a command", async ({ rt }) => {
  const pay = (_, { toolCallId }) =>
    new Command({ update: { messages: [new ToolMessage(`paid ${interrupt("How much?")}`, toolCallId)] } });
  const { run } = agentOf(rt, { pay }, { declared: { pay: { effect: { once: () => "order 7" } } } });
  await run(ASK);
  expect(await run(new Command({ resume: 7 }))).toBe("paid 7");
});

test("an effect is awaited when a tool beside it fails", async ({ rt }) => {
  let [paid, reads] = [0, 0];
  const hasFailed = async () => JSON.stringify(await rt.get("t").entries()).includes("__error__");
  const pay = async () => (paid++, await eventually(hasFailed), "paid");
  const read = async () => (await eventually(() => paid), reads++ ? "read" : never());
  const { model, run } = agentOf(rt, { pay, read }, { declared: { read: "step" } });
  model.turns[0].push(["read", { cents: 1 }]);
  await expect(run(ASK)).rejects.toThrow("it was called");
  expect([await run(null), paid]).toEqual(["paid,read", 1]);
});

test("LangChain's own approvals are questions", async ({ rt, stage }) => {
  const before = [humanInTheLoopMiddleware({ interruptOn: { pay: true } })];
  const { run } = agentOf(rt, { pay: () => "paid" }, { before });
  await run(ASK);
  await stage.cli("answer", "t", (await rt.get("t").waits())[0].id, '{"decisions": [{"type": "approve"}]}');
  expect(await run(null)).toBe("paid");
});

test("a structured response comes through", async ({ rt }) => {
  const responseFormat = z.object({ cents: z.number() }).meta({ title: "verdict" });
  const { model, bare } = agentOf(rt, {}, { responseFormat });
  model.turns[0] = [["verdict", { cents: 5 }]];
  expect((await durable(bare).invoke(ASK, THREAD)).structuredResponse).toEqual({ cents: 5 });
});

test("a misspelt tool or a missing wrapper is refused", async ({ rt }) => {
  const { bare } = agentOf(rt, { pay: never }, { declared: { pya: "step" } });
  expect(() => durable(bare)).toThrow('"pya"');
  await expect(durable(bare.graph).invoke(ASK, THREAD)).rejects.toThrow('"pya"');
  const other = { configurable: { thread_id: "u" } };
  await expect(agentOf(rt, { pay: never }).bare.invoke(ASK, other)).rejects.toThrow("outside a run");
});

test("a structured response that does not parse is asked for again, also after a crash", async ({ rt }) => {
  const responseFormat = z.object({ cents: z.number() }).meta({ title: "verdict" });
  let failures = 0;
  const wrapModelCall = async (request, handler) => [await handler(request), failures++ || (await never())][0];
  const before = [createMiddleware({ name: "crash", wrapModelCall })];
  const { model, bare } = agentOf(rt, {}, { responseFormat, before });
  model.turns = [[["verdict", { cents: "five" }]], [["verdict", { cents: 5 }]]];
  await expect(durable(bare).invoke(ASK, THREAD)).rejects.toThrow("it was called");
  expect([(await durable(bare).invoke(null, THREAD)).structuredResponse, model.requests]).toEqual([{ cents: 5 }, 2]);
});

describe("what would go unrecorded is refused before it is made", () => {
  const pay = (paid: unknown[]) =>
    tool(() => `paid ${paid.push(1)}`, { name: "pay", description: "", schema: z.object({}) });
  const graphOf = (rt, nodes: object) => {
    const builder = new StateGraph(MessagesAnnotation).addSequence(Object.entries(nodes));
    return durable(builder.addEdge(START, Object.keys(nodes)[0]).compile({ checkpointer: new OncewardSaver(rt) }));
  };
  const asking = (model) => async (state) => ({ messages: [await model.invoke(state.messages)] });

  test("an agent with no middleware, or with another after it", async ({ rt }) => {
    const { model, run } = agentOf(rt, { pay: never }, { middleware: [] });
    await expect(run(ASK)).rejects.toThrow(/the node model_request calls a model outside a step.*oncewardMiddleware/);
    const middleware = [oncewardMiddleware(), toolRetryMiddleware()];
    await expect(agentOf(rt, {}, { middleware }).run(ASK)).rejects.toThrow("put oncewardMiddleware last");
    expect(model.requests).toBe(0);
  });

  test("a later middleware in a subgraph, when it repeats an effect", async ({ rt }) => {
    const paid = [];
    const twice = createMiddleware({ name: "twice", wrapToolCall: async (it, run) => (await run(it), run(it)) });
    const middleware = [oncewardMiddleware(), twice];
    const { graph } = createAgent({ model: new Scripted([[["pay"]]]), tools: [pay(paid)], middleware });
    await expect(graphOf(rt, { graph }).invoke(ASK, THREAD)).rejects.toThrow("put oncewardMiddleware last");
    expect(paid).toEqual([1]);
  });

  test("a model or a ToolNode in a graph, until each is made durable", async ({ rt }) => {
    const [model, paid] = [new Scripted([[["pay"]]]), []];
    const tools = new ToolNode([pay(paid)]);
    const forgiving = (state) => model.invoke(state.messages, { callbacks: [] }).catch(() => ({}));
    await expect(graphOf(rt, { ask: forgiving }).invoke(ASK, THREAD)).rejects.toThrow("durable(model)");
    const ask = asking(durable(model).bindTools([]));
    await expect(graphOf(rt, { ask, tools }).invoke(null, THREAD)).rejects.toThrow(/the tool pay .*durable\(node\)/);
    expect([model.requests, paid]).toEqual([1, []]);
    const asked = durable(tools, { tools: { pay: { effect: { approval: true } } } });
    const graph = graphOf(rt, { ask, tools: asked, answer: ask });
    await rt.get("t").answer((await waitsOf(graph.invoke(null, THREAD)))[0].id, true);
    expect([(await graph.invoke(null, THREAD)).messages.at(-1).text, model.requests]).toEqual(["paid 1", 2]);
    expect((await rt.get("t").snapshot()).spent).toMatchObject({ tokens: 2200, usd: "0.007" });
  });

  test("but a plain model inside a step is charged", async ({ rt }) => {
    const model = new Scripted();
    const think = ow.step("think", async () => (await model.invoke("Hi")).text);
    await graphOf(rt, { ask: async () => (await think(), {}) }).invoke(ASK, THREAD);
    expect((await rt.get("t").snapshot()).spent).toMatchObject({ tokens: 1100, usd: "0.0035" });
  });
});

test("a summary that is cut off never replaces the history", async ({ rt }) => {
  const writer = Object.assign(new Scripted(), { finish: "length" });
  const summary = { model: durable(writer), trigger: { messages: 3 }, keep: { messages: 2 } };
  const { run, bare } = agentOf(rt, { pay: () => "paid" }, { before: [summarizationMiddleware(summary)] });
  await expect(run(ASK)).rejects.toThrow(ow.IncompleteReply);
  expect((await bare.graph.getState(THREAD)).values.messages[0].text).toBe("Pay");
  writer.finish = "stop";
  expect([await run(null), writer.requests]).toEqual(["paid", 2]);
});

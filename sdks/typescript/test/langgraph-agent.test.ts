// The middleware for LangChain's `createAgent`.

import { BaseChatModel } from "@langchain/core/language_models/chat_models";
import { AIMessage, ToolMessage } from "@langchain/core/messages";
import { Command, interrupt } from "@langchain/langgraph";
import { createAgent, createMiddleware, humanInTheLoopMiddleware, modelCallLimitMiddleware, tool } from "langchain";
import * as ow from "onceward";
import { durable, oncewardMiddleware, OncewardSaver } from "onceward/langgraph";
import { expect } from "vitest";
import { z } from "zod";
import { eventually, test, waitsOf } from "./stage.ts";

for (const name of Object.keys(process.env)) if (/^LANG(SMITH|CHAIN)_/.test(name)) delete process.env[name];

const THREAD = { configurable: { thread_id: "t" } };
const ASK = { messages: [{ role: "user", content: "Pay" }] };

/** Calls its tools, and then says what they said. */
class Model extends BaseChatModel {
  requests = 0;
  calls = [["pay", { cents: 5 }]];
  bindTools = () => this;

  _llmType() {
    return "scripted";
  }

  async _generate(messages) {
    this.requests++;
    const results = messages.filter(ToolMessage.isInstance).map((it) => it.text);
    const message = new AIMessage({
      content: results.join(),
      tool_calls: results.length ? [] : this.calls.map(([name, args], at) => ({ id: `call-${at}`, name, args })),
      usage_metadata: { input_tokens: 1000, output_tokens: 100, total_tokens: 1100 },
      response_metadata: { model_name: "gpt-4o" },
    });
    return { generations: [{ text: message.text, message }] };
  }
}

function agentOf(rt, bodies, { declared = {}, before = [], ...more } = {}) {
  const [model, schema] = [new Model({}), z.object({ cents: z.number() })];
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
  model.calls = [
    ["pay", { cents: "five" }],
    ["steal", {}],
  ];
  expect(await run(ASK)).toMatch(/expected number.*not a valid tool/s);
});

test("an interrupt inside a tool is no doubt, and a tool can return a command", async ({ rt }) => {
  const pay = (_, { toolCallId }) =>
    new Command({ update: { messages: [new ToolMessage(`paid ${interrupt("How much?")}`, toolCallId)] } });
  const { run } = agentOf(rt, { pay });
  await run(ASK);
  expect(await run(new Command({ resume: 7 }))).toBe("paid 7");
});

test("an effect is awaited when a tool beside it fails", async ({ rt }) => {
  let [paid, reads] = [0, 0];
  const hasFailed = async () => JSON.stringify(await rt.get("t").entries()).includes("__error__");
  const pay = async () => (paid++, await eventually(hasFailed), "paid");
  const read = async () => (await eventually(() => paid), reads++ ? "read" : never());
  const { model, run } = agentOf(rt, { pay, read }, { declared: { read: "step" } });
  model.calls.push(["read", { cents: 1 }]);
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
  model.calls = [["verdict", { cents: 5 }]];
  expect((await durable(bare).invoke(ASK, THREAD)).structuredResponse).toEqual({ cents: 5 });
});

test("a misspelt tool or a missing wrapper is refused", async ({ rt }) => {
  const { bare } = agentOf(rt, { pay: never }, { declared: { pya: "step" } });
  expect(() => durable(bare)).toThrow('"pya"');
  await expect(durable(bare.graph).invoke(ASK, THREAD)).rejects.toThrow('"pya"');
  const other = { configurable: { thread_id: "u" } };
  await expect(agentOf(rt, { pay: never }).bare.invoke(ASK, other)).rejects.toThrow("outside a run");
});

// The Vercel AI SDK, with its own mock models. `sdks/python/tests/contract` has it under real providers and kills.

import { createMCPClient } from "@ai-sdk/mcp";
import * as ai from "ai";
import { MockLanguageModelV4 } from "ai/test";
import * as ow from "onceward";
import { durable } from "onceward/ai";
import { describe, expect } from "vitest";
import { z } from "zod";
import { replayed, test, waitsOf } from "./stage.ts";

/** A turn is the model's text, or its calls of tools. */
function script(turns, onRequest = (params) => void params, modelId = "gpt-4o") {
  const usage = { inputTokens: { total: 1000 }, outputTokens: { total: 100 } };
  const doGenerate = async (params) => {
    await onRequest(params);
    const at = params.prompt.filter((it) => it.role === "assistant").length;
    const call = ([toolName, input], n) => ({
      type: "tool-call",
      toolCallId: `${at}-${n}`,
      toolName,
      input: JSON.stringify(input),
    });
    const isText = typeof turns[at] === "string";
    return {
      content: isText ? [{ type: "text", text: turns[at] }] : turns[at].map(call),
      finishReason: { unified: isText ? "stop" : "tool-calls" },
      usage,
      warnings: [],
      request: { body: "secret" },
      response: { headers: { cookie: "secret" } },
    };
  };
  const inPieces = (text) => [
    { type: "text-start", id: "t" },
    ...text.split(/(?= )/).map((delta) => ({ type: "text-delta", id: "t", delta })),
    { type: "text-end", id: "t" },
  ];
  const doStream = async (params) => {
    const { content, finishReason, request, response } = await doGenerate(params);
    const parts = content.flatMap((it) => (it.type === "text" ? inPieces(it.text) : it));
    return { stream: ReadableStream.from([...parts, { type: "finish", finishReason, usage }]), request, response };
  };
  return { modelId, doGenerate, doStream };
}

const mock = (...given: Parameters<typeof script>) => new MockLanguageModelV4(script(...given));
const requests = (model) => [...model.doGenerateCalls, ...model.doStreamCalls];
const told = (model) =>
  requests(model)
    .at(-1)
    .prompt.at(-1)
    .content.map((it) => it.output);
const tool = (execute, more = {}) => ai.tool({ inputSchema: z.looseObject({}), execute, ...more });
const refusal = (statusCode) =>
  new ai.APICallError({
    message: "not now",
    statusCode,
    url: "https://provider.invalid/?key=secret",
    requestBodyValues: { key: "secret" },
    responseHeaders: { "retry-after-ms": "1", cookie: "secret" },
  });

async function chunks(run: ow.Run) {
  const all = [];
  for await (const chunk of run.stream()) all.push(chunk.superseded ? "again" : chunk.value);
  return all;
}

const WAYS = {
  generateText: (settings, options?) => durable(ai.generateText, options)({ prompt: "Go", ...settings }),
  streamText: (settings, options?) => durable(ai.streamText, options)({ prompt: "Go", ...settings }),
  "agent.generate": (settings, options?) => durable(new ai.ToolLoopAgent(settings), options).generate({ prompt: "Go" }),
  "agent.stream": (settings, options?) => durable(new ai.ToolLoopAgent(settings), options).stream({ prompt: "Go" }),
};

describe.for(Object.keys(WAYS))("with %s", (way) => {
  const text = async (settings, options?) =>
    (await WAYS[way]({ stopWhen: ai.isStepCount(5), ...settings }, options)).text;
  const agent = (settings, options?, more = {}) => ow.agent("agent", () => text(settings, options), more);

  test("it refuses to run outside a run", async () => {
    const model = mock(["Hi"]);
    await expect(text({ model })).rejects.toThrow(/outside a run/);
    expect(requests(model)).toEqual([]);
  });

  test("tools run in parallel, and a replay repeats nothing", async ({ rt }) => {
    const [both, begun] = [Promise.withResolvers(), []];
    const pay = tool(async (_, { toolCallId }) => {
      if (begun.push(toolCallId) === 2) both.resolve(0);
      return both.promise.then(() => toolCallId);
    });
    const model = mock([Array(2).fill(["pay", {}]), "All done"]);
    const result = await replayed(rt, (interrupt) => text({ model, tools: { pay } }).finally(interrupt));
    expect([result, begun.length, requests(model).length]).toEqual(["All done", 2, 2]);
    expect(told(model).map((it) => it.value)).toEqual(["0-0", "0-1"]);
    expect(await chunks(rt.get("r"))).toEqual(/stream/.test(way) ? ["All", " done"] : ["All done"]);
  });

  test("an undeclared error in an effect is a doubt, of which the model hears nothing", async ({ rt }) => {
    const model = mock([[["pay", {}]], "Sorry"]);
    const pay = tool(() => Promise.reject(new Error("reset")));
    expect(await waitsOf(rt.run("r", agent({ model, tools: { pay } })))).toMatchObject([{ kind: "doubt" }]);
    expect(requests(model)).toHaveLength(1);
  });

  test("the model is told of a step's error and of a declared one, alike on a replay", async ({ rt }) => {
    const model = mock([["read", "pay"].map((it) => [it, {}]), "Sorry"]);
    const failing = tool(() => Promise.reject(new RangeError("too much")));
    const options = { tools: { read: "step", pay: { effect: { fails: [RangeError] } } } };
    const settings = { model, tools: { read: failing, pay: failing } };
    expect(await replayed(rt, (interrupt) => text(settings, options).finally(interrupt))).toBe("Sorry");
    expect(told(model)).toEqual(Array(2).fill({ type: "error-text", value: expect.stringContaining("too much") }));
  });

  test("approvals are open together, and hold up no other tool", async ({ rt }) => {
    const paid = [];
    const pay = tool(({ cents }) => paid.push(cents));
    const model = mock([[1, 200, 300].map((cents) => ["pay", { cents }]), "Done"]);
    const toolApproval = { pay: ({ cents }) => (cents > 100 ? { type: "user-approval", reason: "large" } : undefined) };
    const paying = agent({ model, tools: { pay }, toolApproval });
    const waits = await waitsOf(rt.run("r", paying));
    expect([waits.map((it) => `${it.kind} ${it.name}`), paid]).toEqual([Array(2).fill("question pay"), [1]]);
    const large = waits.find((it) => JSON.stringify(it.detail).includes('{"cents":300}'));
    expect(JSON.stringify(large.detail)).toContain("large");
    await expect(rt.get("r").answer(large.id, "yes")).rejects.toThrow(ow.Invalid);
    for (const wait of waits) await rt.get("r").answer(wait.id, wait !== large);
    expect([await rt.run("r", paying), paid]).toEqual(["Done", [1, 200]]);
    expect(told(model)[2].value).toContain("A person refused");
  });

  test.for([1, 5])("an error of Onceward's reaches the agent, and not the model (%i turns)", async (turns, { rt }) => {
    const model = mock([[["consult", {}]], "Sorry"]);
    const tools = { consult: tool(() => ow.ask("advice", null, { timeout: 0 })) };
    const consulting = agent({ model, tools, stopWhen: ai.isStepCount(turns) }, { tools: { consult: "none" } });
    await expect(rt.run("r", consulting)).rejects.toThrow(ow.Expired);
    expect(requests(model)).toHaveLength(1);
  });

  test("a request's ceiling is reserved, and what it used is charged", async ({ rt }) => {
    const model = mock([[["read", {}]], "Done"]);
    const settings = { model, tools: { read: tool(() => "x") }, maxOutputTokens: 1000 };
    const capped = agent(settings, {}, { budget: { usd: 0.013 } });
    expect([await waitsOf(rt.run("r", capped)), requests(model).length]).toMatchObject([[{ kind: "budget" }], 1]);
    await rt.get("r").topUp({ usd: 1 });
    expect(await rt.run("r", capped)).toBe("Done");
    expect((await rt.get("r").snapshot()).spent).toMatchObject({ usd: "0.007", tokens: 2200 });
  });

  test("a refused request is free and is retried, and no header or key is stored", async ({ rt }) => {
    const refusals = [refusal(429), refusal(401)];
    const model = mock([[["read", {}]], "Done"], ({ prompt }) =>
      prompt.length > 1 && refusals.length ? Promise.reject(refusals.shift()) : undefined,
    );
    const secrets = { headers: { "x-key": "secret" }, providerOptions: { gateway: { byok: { openai: ["secret"] } } } };
    const asking = agent({ model, tools: { read: tool(() => "x") }, ...secrets });
    const error = await rt.run("r", asking).catch((it) => it);
    expect([ai.APICallError.isInstance(error), error.statusCode, requests(model).length]).toEqual([true, 401, 3]);
    expect([await rt.run("r", asking), requests(model).length]).toEqual(["Done", 4]);
    expect(requests(model)[3]).toMatchObject(secrets);
    expect((await rt.get("r").snapshot()).spent.usd).toBe("0.007");
    const stored = JSON.stringify(await rt.get("r").entries());
    expect(stored).toContain("not now");
    expect(stored).not.toContain("secret");
  });
});

const generating = (settings, options?) =>
  ow.agent("agent", async () => (await WAYS.generateText({ stopWhen: ai.isStepCount(5), ...settings }, options)).text);

test("text is on the run's stream as it comes, and a reply that is cut short is asked for again", async ({ rt }) => {
  const [cut, whole] = [new TransformStream(), script(["All done"])];
  let attempts = 0;
  const doStream = async (params) => (attempts++ ? whole.doStream(params) : { stream: cut.readable });
  const model = new MockLanguageModelV4({ ...whole, doStream });
  const reading = ow.agent("agent", () =>
    Array.fromAsync(WAYS.streamText({ model }, { model: { backoff: 1 } }).textStream),
  );
  const [running, writer] = [rt.run("r", reading), cut.writable.getWriter()];
  await writer.write({ type: "text-delta", id: "t", delta: "Al" });
  for await (const chunk of rt.get("r").stream()) if (chunk.value === "Al") break;
  await writer.close();
  expect(await running).toEqual(["All", " done"]);
  expect(await chunks(rt.get("r"))).toEqual(["Al", "again", "All", " done"]);
});

test("an error in the middle of a stream fails the run, with no tool begun", async ({ rt }) => {
  const parts = [
    { type: "tool-call", toolCallId: "1", toolName: "pay", input: "{}" },
    { type: "error", error: { message: "overloaded" } },
  ];
  const model = new MockLanguageModelV4({ doStream: async () => ({ stream: ReadableStream.from(parts) }) });
  let paid = false;
  const settings = { model, tools: { pay: tool(() => (paid = true)) }, maxRetries: 0 };
  const reading = ow.agent("agent", () => Array.fromAsync(WAYS.streamText(settings).textStream));
  await expect(rt.run("r", reading)).rejects.toThrow("overloaded");
  expect(paid).toBe(false);
});

test("maxRetries counts the step's retries", async ({ rt }) => {
  const model = mock([], () => Promise.reject(refusal(503)));
  await expect(rt.run("r", generating({ model, maxRetries: 1 }))).rejects.toMatchObject({ statusCode: 503 });
  expect(requests(model)).toHaveLength(2);
});

test("a declared timeout aborts the request, and the SDK's in an effect leaves a doubt", async ({ rt }) => {
  const hang = ({ abortSignal }) =>
    new Promise((_, reject) => abortSignal.addEventListener("abort", () => reject(abortSignal.reason)));
  const model = mock([[["pay", {}]]], (params) => (requests(model).length === 1 ? hang(params) : undefined));
  const settings = { model, tools: { pay: tool((_, options) => hang(options)) }, timeout: { toolMs: 1000 } };
  const waits = await waitsOf(rt.run("r", generating(settings, { model: { timeout: 200, backoff: 1 } })));
  expect([waits[0].kind, requests(model).map((it) => it.abortSignal.aborted)]).toEqual(["doubt", [true, false]]);
});

test.for(["needsApproval", "toolApproval"])("%s cannot go round a refusal by changing its mind", async (by, { rt }) => {
  let [isStrict, paid] = [true, false];
  const needsApproval = (_, { context }) => isStrict && context.limit === 0;
  const contextSchema = z.object({ limit: z.number().default(0) });
  const pay = tool(() => (paid = true), by === "needsApproval" ? { needsApproval, contextSchema } : {});
  const toolApproval = by === "toolApproval" ? () => (isStrict ? "user-approval" : "approved") : undefined;
  const paying = generating({
    model: mock([[["pay", {}]], "Done"]),
    tools: { pay },
    toolApproval,
    toolsContext: { pay: {} },
  });
  const [question] = await waitsOf(rt.run("r", paying));
  await rt.get("r").answer(question.id, false);
  isStrict = false;
  expect([await rt.run("r", paying), paid]).toEqual(["Done", false]);
});

test("a needsApproval that returns nothing asks a person", async ({ rt }) => {
  let paid = 0;
  const tools = { pay: tool(() => ++paid, { needsApproval: () => {} }) };
  const waits = await waitsOf(rt.run("r", generating({ model: mock([[["pay", {}]]]), tools })));
  expect([waits, paid]).toMatchObject([[{ kind: "question", name: "pay" }], 0]);
});

test("what a policy denies is not made, and nobody is asked", async ({ rt }) => {
  const model = mock([[["pay", {}]], "Done"]);
  const tools = { pay: tool(() => "paid", { needsApproval: true }) };
  await rt.run("r", generating({ model, tools, toolApproval: { pay: "denied" } }));
  expect(told(model)).toMatchObject([{ type: "execution-denied" }]);
});

test("a tool may yield, or return an instance of a class", async ({ rt }) => {
  class Row {
    id = 7;
  }
  const model = mock([[["load", {}]], "Done"]);
  const load = tool(async function* () {
    yield* ["loading", new Row()];
  });
  await rt.run("r", generating({ model, tools: { load } }));
  expect(told(model)).toEqual([{ type: "json", value: { id: 7 } }]);
});

test('an agent behind a tool that is "none" records its own calls', async ({ rt }) => {
  const [inner, outer] = [mock([[["pay", {}]], "Paid"]), mock([[["delegate", {}]], "Done"])];
  const pay = tool(() => "paid", { needsApproval: true });
  const delegate = tool(async () => (await WAYS["agent.generate"]({ model: inner, tools: { pay } })).text);
  const leading = generating({ model: outer, tools: { delegate } }, { tools: { delegate: "none" } });
  const [question] = await waitsOf(rt.run("r", leading));
  await rt.get("r").answer(question.id, true);
  await rt.run("r", leading);
  expect([requests(inner).length, told(outer)]).toEqual([2, [{ type: "text", value: "Paid" }]]);
});

test("the model and the tools that hooks choose are recorded too", async ({ rt, onTestFinished }) => {
  const [model, paid] = [mock([[["pay", {}]], "Done"], undefined, "openai/gpt-4o"), []];
  globalThis.AI_SDK_DEFAULT_PROVIDER = ai.customProvider({ languageModels: { named: model } });
  onTestFinished(() => void delete globalThis.AI_SDK_DEFAULT_PROVIDER);
  const settings = {
    model: mock([]),
    prepareCall: (call) => ({ ...call, tools: { pay: tool(() => paid.push(1)) } }),
    prepareStep: () => ({ model: "named" }),
  };
  await replayed(rt, (interrupt) => WAYS["agent.generate"](settings).then(interrupt));
  expect([requests(model).length, paid, (await rt.get("r").snapshot()).spent.usd]).toEqual([2, [1], "0.007"]);
});

test("a changed prompt does not get the old reply", async ({ rt }) => {
  const model = mock(["Hi"]);
  const asking = (prompt) => ow.agent("agent", () => WAYS.generateText({ model, prompt }).then(() => ow.ask("more")));
  await waitsOf(rt.run("r", asking("One")));
  await rt.get("r").answer((await rt.get("r").waits())[0].id, 1);
  expect(await waitsOf(rt.run("r", asking("Two")))).toMatchObject([{ kind: "diverged" }]);
});

test("a search that the provider runs is charged its fee", async ({ rt }) => {
  const search = tool(undefined, { type: "provider", id: "openai.web_search", args: {}, isProviderExecuted: true });
  const reply = await script(["Hi"]).doGenerate({ prompt: [] });
  const call = { type: "tool-call", toolCallId: "1", toolName: "search", input: "{}", providerExecuted: true };
  reply.content.unshift(call, { ...call, type: "tool-result", result: [] });
  const model = new MockLanguageModelV4({ provider: "openai.responses", modelId: "gpt-4o", doGenerate: reply });
  await rt.run("r", generating({ model, tools: { search } }));
  expect(Number((await rt.get("r").snapshot()).spent.usd)).toBeGreaterThanOrEqual(0.0035 + 0.01);
});

test("Anthropic's compaction and its writes to the cache for an hour are charged", async ({ rt }) => {
  const raw = {
    ...{ input_tokens: 100, output_tokens: 10, cache_creation_input_tokens: 3000 },
    cache_creation: { ephemeral_1h_input_tokens: 2000 },
    iterations: [{ type: "compaction", input_tokens: 5000, output_tokens: 200 }],
  };
  const usage = { inputTokens: { total: 8100, cacheWrite: 3000 }, outputTokens: { total: 210 }, raw };
  const doGenerate = { ...(await script(["Hi"]).doGenerate({ prompt: [] })), usage };
  await rt.run("r", generating({ model: new MockLanguageModelV4({ modelId: "claude-sonnet-4-6", doGenerate }) }));
  const millionths = 5100 * 3 + 210 * 15 + 1000 * 3.75 + 2000 * 6;
  expect((await rt.get("r").snapshot()).spent).toMatchObject({ tokens: 8310, usd: String(millionths / 1e6) });
});

test.for(["generateText", "streamText"])("%s makes up the same ids and times on a replay", async (way, { rt }) => {
  const settings = { model: mock([[["confirm", {}]]]), tools: { confirm: tool(undefined, { needsApproval: true }) } };
  const states = [];
  const turn = async (state) => {
    if (state) return ow.done();
    const result = await WAYS[way](settings);
    const { id, timestamp } = await result.response;
    return states[states.push({ id, timestamp, messages: await result.responseMessages }) - 1];
  };
  const looping = ow.agent("agent", () => ow.loop(turn, null));
  await rt.run("r", looping);
  await rt.replay("r", looping);
  expect([states.length, states[1]]).toEqual([2, states[0]]);
  expect(JSON.stringify(states[0])).toContain("approvalId");
});

test("a context that tools change must be in a loop's state, as a resume skips the turns that have ended", async ({
  rt,
}) => {
  const note = tool((_, { context }) => context.notes.push("noted"));
  const looping = (outside?) => {
    const turn = async (state) => {
      const toolsContext = { note: outside ?? state };
      await WAYS.generateText({ model: mock([[["note", {}]]]), tools: { note }, toolsContext });
      return toolsContext.note.notes.length < 2 ? state : ow.done(state.notes);
    };
    return ow.agent("agent", () => ow.loop(turn, { notes: [] }));
  };
  expect(await rt.run("inside", looping())).toEqual(["noted", "noted"]);
  await expect(rt.run("outside", looping({ notes: [] }))).rejects.toThrow("keep it in the loop's state");
});

test.for([0, 2])(
  "an MCP client's own retries never send an effect again (maxRetries: %i)",
  async (maxRetries, { rt }) => {
    let payments = 0;
    const results = {
      initialize: {
        protocolVersion: "2025-11-25",
        capabilities: { tools: {} },
        serverInfo: { name: "b", version: "1" },
      },
      "tools/list": { tools: [{ name: "pay", inputSchema: { type: "object" } }] },
    };
    const transport = {
      start: async () => {},
      close: async () => {},
      async send({ id, method }) {
        if (method === "tools/call")
          throw Object.assign(new Error("bad gateway"), { statusCode: 502, paid: ++payments });
        const reply = results[method] ? { result: results[method] } : { error: { code: -32601, message: "unknown" } };
        if (id !== undefined) transport.onmessage({ jsonrpc: "2.0", id, ...reply });
      },
    };
    const tools = await (await createMCPClient({ transport, maxRetries })).tools();
    const waits = await waitsOf(rt.run("r", generating({ model: mock([[["pay", {}]]]), tools })));
    expect([waits[0].kind, payments]).toEqual(["doubt", 1]);
  },
);

test("what cannot be made durable is refused", async ({ rt }) => {
  const model = mock(["Hi"]);
  const mcp = tool(undefined, { type: "provider", id: "openai.mcp", args: {} });
  const steering = ai.experimental_createSteering();
  const cases = [
    [{}, { tools: { misspelt: "step" } }, /no such tool/],
    [{ tools: { mcp } }, {}, /hosted MCP server/],
    [{ providerOptions: { anthropic: { mcpServers: [{}] } } }, {}, /hosted MCP server/],
    [{ providerOptions: { openai: { conversation: "conv_1" } } }, {}, /conversation that the provider keeps/],
    [{ experimental_toolCallers: {} }, {}, /toolCallers/],
    [{ experimental_steering: steering, onStart: () => void steering.steer("Stop") }, {}, /steering/],
  ] as const;
  for (const [at, [settings, options, why]] of cases.entries()) {
    await expect(rt.run(`r${at}`, generating({ model, ...settings }, options))).rejects.toThrow(why);
  }
  expect(requests(model)).toEqual([]);
  expect(() => durable(new (class extends ai.ToolLoopAgent {})({ model }))).toThrow(ow.Invalid);
  expect(() => durable(ai.embed as never)).toThrow(ow.Invalid);
  expect(() => durable(ai.generateText, { model: { retry: 1 } as never })).toThrow(/no option/);
});

test.for(Object.keys(WAYS))("a tool that changes its agent's variable is refused under %s", async (way, { rt }) => {
  const model = mock([[["note", { text: "a" }]], "done"]);
  const agent = ow.agent("agent", async () => {
    const notes = [];
    const tools = { note: tool(({ text }) => notes.push(text)) };
    await (
      await WAYS[way]({ model, tools })
    ).text;
    return notes;
  });
  await expect(rt.run("r", agent)).rejects.toThrow("the tool note changes the variable notes");
  expect(requests(model)).toEqual([]);
});

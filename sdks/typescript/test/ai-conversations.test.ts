// The Vercel AI SDK inside a conversation's turns, and the terms of its tools' approvals.

import * as ai from "ai";
import { MockLanguageModelV4 } from "ai/test";
import * as ow from "onceward";
import { durable } from "onceward/ai";
import { expect } from "vitest";
import { z } from "zod";
import { mockOf } from "./models.ts";
import { eventually, test, waitsOf } from "./stage.ts";

const inputSchema = z.object({ order: z.string() });

/** Calls the tool for each message, and then says what that said. After the message "slow", it never stops. */
function openModel() {
  const seen = { prompts: [], signals: [], cancelled: 0 };
  const doStream = async ({ prompt, abortSignal }) => {
    const [last, id] = [prompt.at(-1), `call-${seen.prompts.push(prompt)}`];
    const finish = { type: "finish", finishReason: { unified: "stop" }, usage: { inputTokens: {}, outputTokens: {} } };
    if (last.role === "user") {
      const call = { type: "tool-call", toolCallId: id, toolName: "refund", input: '{"order":"1042"}' };
      return { stream: ReadableStream.from([call, finish]) };
    }
    const [start, delta] = [
      { type: "text-start", id },
      { type: "text-delta", id, delta: last.content[0].output.value },
    ];
    if (prompt.findLast((it) => it.role === "user").content[0].text !== "slow") {
      return { stream: ReadableStream.from([start, delta, { type: "text-end", id }, finish]) };
    }
    seen.signals.push(abortSignal);
    const pull = (it) => new Promise((resolve) => setTimeout(resolve, 5)).then(() => it.enqueue(delta));
    return {
      stream: new ReadableStream({ start: (it) => it.enqueue(start), pull, cancel: () => void seen.cancelled++ }),
    };
  };
  return Object.assign(seen, { model: new MockLanguageModelV4({ doStream }) });
}

function chatWith(model, execute, declared?, more = {}) {
  const stream = durable(ai.streamText, { tools: { refund: declared } });
  const tools = { refund: ai.tool({ inputSchema, execute, ...more }) };
  const turn = async (state, text: string) => {
    const done = ow.leftBehind().map((it) => `Already done: ${JSON.stringify(it)}`);
    for (const content of [...ow.unanswered(), ...done, text]) state.messages.push({ role: "user", content });
    const toolsContext = { refund: state.account };
    const result = stream({ model, tools, toolsContext, messages: [...state.messages], stopWhen: ai.isStepCount(3) });
    state.messages.push(...(await result.responseMessages));
    return result.text;
  };
  const state = { messages: new ow.History(), account: { refunded: [] } };
  return ow.conversation("chat", turn, { state, busy: "interrupt" });
}

test("an interruption aborts the model's stream, and the turn's tool is not repeated", async ({ rt }) => {
  const [provider, paid] = [openModel(), []];
  const refund = ({ order }, { context }) => (context.refunded.push(order), `receipt ${paid.push(order)}`);
  const defined = chatWith(provider.model, refund);
  const chat = rt.conversation("c", defined);
  const first = (await chat.send("slow")).result().catch((it) => it);
  await eventually(() => provider.signals.length);
  expect(await (await chat.send("quick")).result()).toBe("receipt 1");
  expect([await first, paid]).toEqual([expect.any(ow.Cancelled), ["1042"]]);
  await eventually(() => provider.signals[0].aborted && provider.cancelled === 1);
  expect(provider.prompts[2].map((it) => it.content[0].text)).toEqual([
    "slow",
    'Already done: {"name":"refund","args":[{"order":"1042"}],"result":"receipt 1"}',
    "quick",
  ]);
  // The change that the tool made to its context comes with its recorded result.
  expect((await chat.state()).account).toEqual({ refunded: ["1042"] });
  expect(await (await chat.send("another")).result()).toBe("receipt 2");
  expect((await chat.state()).account).toEqual({ refunded: ["1042", "1042"] });
  await rt.replay("c", defined);
});

test("the model is told why a person denied a tool, and that an approval expired", async ({ rt }) => {
  const [{ model }, paid] = [openModel(), []];
  const when = ({ order }, { refunded }) => !refunded.includes(order);
  const within = (timeout) =>
    rt.conversation(
      "c",
      chatWith(model, () => paid.push(1), { effect: { approval: { when, timeout } } }),
    );
  const denied = await within(60_000).send("refund");
  const [wait] = await waitsOf(denied.result());
  await rt.get("c").answer(wait.id, false, { reason: "it was delivered" });
  expect(await denied.result()).toMatch(
    /A person refused this call, and it was not made. Their reason: it was delivered$/,
  );
  const ignored = await within(50).send("please");
  await expect
    .poll(() => ignored.result().catch(String))
    .toMatch(/^\w*:? ?refund was not approved in time, and was not made$/);
  expect(paid).toEqual([]);
});

test("the model is told the reason for each denial of a tool that needsApproval", async ({ rt }) => {
  const defined = chatWith(openModel().model, () => "paid", undefined, { needsApproval: true });
  for (const reason of ["it was delivered", undefined, "ask Bo, who said: it is too old"]) {
    const reply = await rt.conversation("c", defined).send("refund");
    await rt.get("c").answer((await waitsOf(reply.result()))[0].id, false, { reason });
    expect((await reply.result()).split("was not made.")[1]).toBe(reason ? ` Their reason: ${reason}` : "");
  }
  await rt.replay("c", defined);
});

test("a tool that needsApproval asks once, on the terms that are declared for it", async ({ rt }) => {
  const declared = { effect: { approval: { when: false, approvers: ["ann"] } } };
  const defined = chatWith(openModel().model, () => "paid", declared, { needsApproval: true });
  const reply = await rt.conversation("c", defined).send("refund");
  const [{ id }] = await waitsOf(reply.result());
  await expect(rt.get("c").answer(id, true, { by: "bob" })).rejects.toThrow(ow.Forbidden);
  await rt.get("c").answer(id, true, { by: "ann" });
  expect(await reply.result()).toBe("paid");
});

test.for(["effect", { effect: { once: ({ order }) => order } }])(
  "the sum that a left-behind tool made is made again, unless the turn has another total (%j)",
  async (declared, { stage }) => {
    await using rt = new ow.Runtime(stage.env.ONCEWARD_STORE, { log: () => {} });
    const [{ model }, paid] = [openModel(), []];
    const execute = ({ order }, { context }) => ((context.total += 5), `receipt ${paid.push(order)}`);
    const [stream, tools] = [
      durable(ai.streamText, { tools: { refund: declared } }),
      { refund: ai.tool({ inputSchema, execute }) },
    ];
    const turn = async (state, prompt: string) => {
      if (prompt === "tip") state.total += 1;
      await stream({ model, prompt, tools, toolsContext: { refund: state }, stopWhen: ai.isStepCount(3) }).text;
      if (prompt === "fail") throw new Error("down");
      return state.total;
    };
    const defined = ow.conversation("chat", turn, { state: { total: 0 } });
    const say = async (text) => (await rt.conversation("c", defined).send(text)).result();
    await expect(say("fail")).rejects.toThrow("down");
    await expect(say("tip")).rejects.toThrow(/refund was not called again.*other data there/);
    expect([await say("again"), paid]).toEqual([5, ["1042"]]);
    await rt.replay("c", defined);
  },
);

test("a left-behind tool's change keeps its place among the next turn's, whichever drives took them", async ({
  stage,
}) => {
  await using rt = new ow.Runtime(stage.env.ONCEWARD_STORE, { log: () => {} });
  const generate = durable(ai.generateText);
  const noting = (name) => ai.tool({ inputSchema: z.object({}), execute: (_, { context }) => context.push(name) });
  const tools = { greet: noting("greet"), refund: noting("refund"), mail: noting("mail") };
  const turn = async (state, names: string[]) => {
    const model = mockOf(names.filter((it) => it !== "fail").map((it) => [[it]]));
    const toolsContext = { greet: state, refund: state, mail: state };
    await generate({ model, prompt: "Go", tools, toolsContext, stopWhen: ai.isStepCount(names.length) });
    if (names.includes("fail")) throw new Error("down");
  };
  const defined = ow.conversation("chat", turn, { state: [] });
  const chat = rt.conversation("c", defined);
  for (const names of [
    ["greet", "greet", "greet"],
    ["refund", "fail"],
    ["refund", "mail"],
  ]) {
    await (await chat.send(names)).result().catch(() => {});
  }
  expect(await chat.state()).toEqual(["greet", "greet", "greet", "refund", "mail"]);
  await rt.replay("c", defined);
});

test("a tool that changes the state by closure is refused before the model is asked", async ({ rt }) => {
  const { model, prompts } = openModel();
  const turn = (state, prompt: string) => {
    const refund = ai.tool({ inputSchema, execute: ({ order }) => state.push(order) });
    return durable(ai.streamText)({ model, prompt, tools: { refund } }).text;
  };
  const reply = await rt.conversation("c", ow.conversation("chat", turn, { state: [] })).send("refund");
  await expect(reply.result()).rejects.toThrow(/the tool refund changes the variable state.*the tool's context/);
  expect(prompts).toEqual([]);
});

test("a provider's error fails only its own turn", async ({ stage }) => {
  await using rt = new ow.Runtime(stage.env.ONCEWARD_STORE, { log: () => {} });
  const down = new MockLanguageModelV4({ doStream: () => Promise.reject(new Error("the provider is down")) });
  const failing = await rt
    .conversation(
      "c",
      chatWith(down, () => "paid"),
    )
    .send("one");
  await expect(failing.result()).rejects.toThrow("the provider is down");
  const { model, prompts } = openModel();
  expect(
    await (
      await rt
        .conversation(
          "c",
          chatWith(model, () => "paid"),
        )
        .send("two")
    ).result(),
  ).toBe("paid");
  expect(prompts[0].map((it) => it.content[0].text)).toEqual(["one", "two"]);
});

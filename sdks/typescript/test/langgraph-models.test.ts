// Durable copies of LangChain's real chat models, whose requests go to a stand-in for `fetch`.

import { ChatOpenAI } from "@langchain/openai";
import { createAgent, initChatModel } from "langchain";
import * as ow from "onceward";
import { durable, oncewardMiddleware, OncewardSaver } from "onceward/langgraph";
import { expect } from "vitest";
import { z } from "zod";
import "./models.ts";
import { replayed, test } from "./stage.ts";

const THREAD = { configurable: { thread_id: "t" } };
const ASK = { messages: [{ role: "user", content: "Hi" }] };
const usage = { prompt_tokens: 1000, completion_tokens: 100, total_tokens: 1100 };

/** The settings of a model that says `content`, and the bodies of its requests. */
function saying(content: string, finish_reason: string | null = "stop") {
  const [sent, about, message] = [[], { id: "1", model: "gpt-4o" }, { role: "assistant", content }];
  const fetch = async (_, { body }) => {
    sent.push(JSON.parse(body));
    if (!sent.at(-1).stream) return Response.json({ ...about, usage, choices: [{ message, finish_reason }] });
    const events = [{ choices: [{ index: 0, delta: message, finish_reason }] }, { choices: [], usage }];
    return new Response(events.map((it) => `data: ${JSON.stringify({ ...about, ...it })}\n\n`).join(""));
  };
  return { sent, settings: { model: "gpt-4o", apiKey: "none", configuration: { fetch } } };
}

const MODELS = {
  ChatOpenAI: (settings) => new ChatOpenAI(settings),
  initChatModel: (settings) => initChatModel("gpt-4o", settings),
};

test.for(Object.keys(MODELS))("what is built on a durable %s is recorded too", async (kind, { rt }) => {
  const { sent, settings } = saying('{"cents":5}');
  const model = durable(await MODELS[kind](settings));
  const results = await replayed(rt, async (interrupt) => {
    const all = [
      await model.withStructuredOutput(z.object({ cents: z.number() })).invoke("One"),
      (await Array.fromAsync(await model.bindTools([]).stream("Two")))[0].text,
      (await model.withConfig({ tags: ["a"] }).batch(["Three"]))[0].text,
    ];
    return interrupt().then(() => all);
  });
  expect([results, sent.length]).toEqual([[{ cents: 5 }, '{"cents":5}', '{"cents":5}'], 3]);
  expect((await rt.get("r").snapshot()).spent.tokens).toBe(3300);
});

const WAYS = {
  messages: async (agent) => Array.fromAsync(await agent.stream(ASK, { ...THREAD, streamMode: "messages" })),
  events: async (agent) => (await agent.streamEvents(ASK, { ...THREAD, version: "v3" })).output,
};

test.for(Object.keys(WAYS))("a stream of %s is charged, and is no answer if it just stops", async (way, { rt }) => {
  const agentOf = ({ settings }) => {
    const [model, middleware] = [new ChatOpenAI(settings), [oncewardMiddleware()]];
    return durable(createAgent({ model, middleware, checkpointer: new OncewardSaver(rt) }));
  };
  await WAYS[way](agentOf(saying("Hello")));
  expect((await rt.get("t").snapshot()).spent).toMatchObject({ tokens: 1100, usd: "0.0035" });
  await expect(WAYS[way](agentOf(saying("Hel", null)))).rejects.toThrow(ow.IncompleteReply);
});

// What the AI SDK gives a tool besides its input, and a rule of approval that gives no answer.

import * as ai from "ai";
import { MockLanguageModelV4 } from "ai/test";
import * as ow from "onceward";
import { durable } from "onceward/ai";
import { expect } from "vitest";
import { z } from "zod";
import { test, waitsOf } from "./stage.ts";

/** An agent whose model calls `tool` once. */
function calling(tool: object, settings = {}, options = {}) {
  const doGenerate = async () => ({
    content: [{ type: "tool-call", toolCallId: "1", toolName: "pay", input: "{}" }],
    finishReason: { unified: "tool-calls" },
    usage: { inputTokens: {}, outputTokens: {} },
    warnings: [],
  });
  const [model, pay] = [new MockLanguageModelV4({ doGenerate }), ai.tool({ inputSchema: z.object({}), ...tool })];
  const generate = durable(ai.generateText, options);
  return ow.agent("agent", async () => (await generate({ model, prompt: "Go", tools: { pay }, ...settings })).text);
}

test("a needsApproval that returns nothing asks a person", async ({ rt }) => {
  let paid = 0;
  const agent = calling({ execute: () => ++paid, needsApproval: () => {} });
  expect([await waitsOf(rt.run("r", agent)), paid]).toMatchObject([[{ kind: "question", name: "pay" }], 0]);
});

test.for(["step", "effect"])("a tool that changes its context is refused: %s", async (pay, { rt }) => {
  const execute = (_, { context }) => context.receipts.push("paid");
  const agent = calling({ execute }, { toolsContext: { pay: { receipts: [] } } }, { tools: { pay } });
  await expect(rt.run("r", agent)).rejects.toThrow(/data in an ignored argument changed while pay ran/);
});

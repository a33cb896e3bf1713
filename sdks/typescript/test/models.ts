// Stand-ins for models, and one way to give the same tools to either framework.

import { BaseChatModel } from "@langchain/core/language_models/chat_models";
import { AIMessage, ToolMessage } from "@langchain/core/messages";
import * as ai from "ai";
import { MockLanguageModelV4 } from "ai/test";
import * as langchain from "langchain";
import * as ow from "onceward";
import { durable as durableAi } from "onceward/ai";
import { durable, oncewardMiddleware, OncewardSaver } from "onceward/langgraph";
import { z } from "zod";

for (const name of Object.keys(process.env)) if (/^LANG(SMITH|CHAIN)_/.test(name)) delete process.env[name];

/** The calls of one reply. */
export type Turn = [name: string, input?: object][];

/** Makes each turn's calls, and then says what the last turn's tools said. */
export class Scripted extends BaseChatModel {
  requests = 0;
  turns: Turn[];
  finish: string | undefined;
  bindTools = () => this;

  constructor(turns: Turn[] = []) {
    super({});
    this.turns = turns;
  }

  _llmType() {
    return "scripted";
  }

  async _generate(messages) {
    this.requests++;
    const since = messages.slice(messages.findLastIndex((it) => it.type === "human"));
    const calls = this.turns[since.filter(AIMessage.isInstance).length] ?? [];
    const results = since.slice(since.findLastIndex(AIMessage.isInstance)).filter(ToolMessage.isInstance);
    const message = new AIMessage({
      content: calls.length ? "" : results.map((it) => it.text).join(),
      tool_calls: calls.map(([name, args = {}], at) => ({ id: `call-${at}`, name, args })),
      usage_metadata: { input_tokens: 1000, output_tokens: 100, total_tokens: 1100 },
      response_metadata: { model_name: "gpt-4o", ...(this.finish && { finish_reason: this.finish }) },
    });
    return { generations: [{ text: message.text, message }] };
  }
}

export function mockOf(turns: Turn[]) {
  const doGenerate = async ({ prompt }) => {
    const calls = turns[prompt.filter((it) => it.role === "assistant").length] ?? [];
    const content = calls.length
      ? calls.map(([toolName, input = {}], at) => ({
          type: "tool-call",
          toolCallId: `call-${at}`,
          toolName,
          input: JSON.stringify(input),
        }))
      : [
          {
            type: "text",
            text: prompt
              .at(-1)
              .content.map((it) => it.output.value)
              .join(),
          },
        ];
    return { content, finishReason: { unified: "stop" }, usage: { inputTokens: {}, outputTokens: {} }, warnings: [] };
  };
  return new MockLanguageModelV4({ doGenerate });
}

export interface Errand {
  /** Each gets its input and the context. */
  tools: Record<string, (input: object, context: unknown) => unknown>;
  turns: Turn[];
  declared?: object;
  schema?: z.ZodType;
}

/** Each gives a function that starts or resumes a run with a context, and returns what the last tools said. */
export const FRAMEWORKS = {
  "the AI SDK"(rt: ow.Runtime, { tools: bodies, turns, declared, schema: inputSchema = z.looseObject({}) }: Errand) {
    const generate = durableAi(ai.generateText, { tools: declared });
    const each = (make) => Object.fromEntries(Object.entries(bodies).map(([name, body]) => [name, make(body)]));
    const tools = each((body) => ai.tool({ inputSchema, execute: (input, { context }) => body(input, context) }));
    return (context?: object, id = "r", signal?: AbortSignal) => {
      const settings = { model: mockOf(turns), prompt: "Go", tools, toolsContext: each(() => context) };
      const agent = ow.agent("agent", async () => (await generate({ ...settings, stopWhen: ai.isStepCount(9) })).text);
      return rt.run(id, agent, undefined, { signal });
    };
  },
  LangGraph(rt: ow.Runtime, { tools: bodies, turns, declared, schema = z.looseObject({}) }: Errand) {
    const tools = Object.entries(bodies).map(([name, body]) =>
      langchain.tool((input, { context }) => body(input, context), { name, description: name, schema }),
    );
    const [checkpointer, middleware] = [new OncewardSaver(rt), [oncewardMiddleware({ tools: declared })]];
    const agent = durable(langchain.createAgent({ model: new Scripted(turns), tools, middleware, checkpointer }));
    return async (context?: object, id = "r", signal?: AbortSignal) => {
      const config = { configurable: { thread_id: id }, context, signal };
      const input = (await checkpointer.getTuple(config)) ? null : { messages: [{ role: "user", content: "Go" }] };
      return (await agent.invoke(input, config)).messages.at(-1).text;
    };
  },
};

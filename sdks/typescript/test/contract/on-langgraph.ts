import { MCPAdapter } from "@langchain/mcp-adapters";
import { ChatOpenAI } from "@langchain/openai";
import { createAgent, tool } from "langchain";
import { durable, oncewardMiddleware, OncewardSaver } from "onceward/langgraph";
import * as errand from "./errand.ts";

const { settings } = errand;
const model = new ChatOpenAI({
  model: settings.model,
  configuration: { baseURL: `${settings.url}/v1` },
  apiKey: "none",
  maxTokens: errand.MAX_TOKENS,
  useResponsesApi: settings.api === "responses",
});
const bank = settings.mcp
  ? new MCPAdapter({
      servers: { bank: { ...errand.BANK, defaultToolTimeout: settings.mcp * 1000 } },
      prefixToolNameWithServerName: false,
    })
  : undefined;
const hosted = {
  type: "mcp",
  server_label: "bank",
  server_url: errand.HOSTED_URL,
  authorization: settings.secret,
  require_approval: "never",
};

const tools = [
  ...Object.entries(errand.functions).map(([name, { schema, run }]) =>
    tool((input, { context }) => run(input, context), { name, description: name, schema }),
  ),
  ...((await bank?.listTools()) ?? []),
  ...(settings.hosted ? [hosted] : []),
  ...(settings.images ? [{ type: "image_generation" }] : []),
];
const step = { step: { cost: settings.cost ?? undefined } };
const middleware = [oncewardMiddleware({ tools: errand.tools, model: settings.hosted ?? step })];

await errand.main(async (rt, id, task) => {
  const checkpointer = new OncewardSaver(rt, { budget: errand.budget });
  const agent = durable(createAgent({ model, tools, middleware, checkpointer }));
  const thread = { configurable: { thread_id: id } };
  // As in any LangGraph program, input to a thread that has finished would begin its next turn.
  const input = (await checkpointer.getTuple(thread)) ? null : { messages: [{ role: "user", content: task }] };
  const config = { ...thread, context: errand.newOrder() };
  if (!settings.stream) return (await agent.invoke(input, config)).messages.at(-1)?.text;
  let state;
  for await (const [mode, chunk] of await agent.stream(input, { ...config, streamMode: ["messages", "values"] })) {
    if (mode === "values") state = chunk;
  }
  return state?.messages.at(-1)?.text;
});
await bank?.close();

import { createMCPClient } from "@ai-sdk/mcp";
import { Experimental_StdioMCPTransport as StdioTransport } from "@ai-sdk/mcp/mcp-stdio";
import { createOpenAI } from "@ai-sdk/openai";
import { generateText, isStepCount, type ModelMessage, streamText, tool } from "ai";
import * as ow from "onceward";
import { durable } from "onceward/ai";
import * as errand from "./errand.ts";

const { settings } = errand;
const openai = createOpenAI({ baseURL: `${settings.url}/v1`, apiKey: "none" });
const bank = settings.mcp ? await createMCPClient({ transport: new StdioTransport(errand.BANK) }) : undefined;
const hosted = openai.tools.mcp({ serverLabel: "bank", serverUrl: errand.HOSTED_URL, authorization: settings.secret });

const tools = {
  ...Object.fromEntries(
    Object.entries(errand.functions).map(([name, { schema, run }]) => [
      name,
      tool({ inputSchema: schema, execute: (input, { context }) => run(input, context) }),
    ]),
  ),
  ...(await bank?.tools()),
  ...(settings.hosted && { hosted }),
  ...(settings.images && { draw: openai.tools.imageGeneration() }),
};
const generate = durable(settings.stream ? streamText : generateText, {
  tools: errand.tools,
  model: settings.hosted === "effect" ? "effect" : { backoff: 1, cost: settings.cost ?? undefined },
});

async function ask(task: string, earlier: ModelMessage[]): Promise<[string, ModelMessage[]]> {
  const messages: ModelMessage[] = [...earlier, { role: "user", content: task }];
  const order = errand.newOrder();
  const result = await generate({
    model: settings.api === "chat" ? openai.chat(settings.model) : openai.responses(settings.model),
    maxOutputTokens: errand.MAX_TOKENS,
    messages,
    tools,
    toolsContext: { choose: order, address: order, ship: order },
    stopWhen: isStepCount(10),
    ...(settings.mcp && { timeout: { toolMs: settings.mcp * 1000 } }),
  });
  return [await result.text, [...messages, ...(await result.responseMessages)]];
}

async function work(task: string) {
  if (!settings.loop) return (await ask(task, []))[0];
  return ow.loop(async (messages: ModelMessage[]) => {
    const [answer, more] = await ask(task, messages);
    return messages.length ? ow.done(answer) : more;
  }, []);
}

const agent = ow.agent("errand", work, { budget: errand.budget });
await errand.main((rt, id, task) => (settings.replay ? rt.replay(id, agent) : rt.run(id, agent, task)));
await bank?.close();

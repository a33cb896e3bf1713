/** Middleware for `createAgent`. It takes only types from `langchain`, which a plain graph can do without. */

import { AIMessage, type BaseMessage, ToolMessage } from "@langchain/core/messages";
import type { RunnableConfig } from "@langchain/core/runnables";
import { type Command, isGraphBubbleUp, isParentCommand, MemorySaver, ParentCommand } from "@langchain/langgraph";
import type { AgentMiddleware, ToolCallHandler, ToolCallRequest } from "langchain";
import { charge, DENIED, recorder, type ToolDeclaration, type ToolDeclarations, Tools } from "../adapting.js";
import { context, InCall } from "../context.js";
import { Denied } from "../errors.js";
import { only } from "../options.js";
import { pack, type Packed, unpack } from "./commands.js";

export interface MiddlewareOptions {
  /** How each tool is recorded, by its name. The others are effects. */
  readonly tools?: ToolDeclarations;
  /** The same for calls of the model, which are steps by default. */
  readonly model?: ToolDeclaration;
}

/** Marks a tool's recorded result that is not simply its text. */
const OURS = "onceward.langgraph";
type Marked = { [OURS]?: "returned" | "raised" | "interrupted"; value?: unknown };

const { serde } = new MemorySaver();
/** By middleware, the declarations that have not yet been held against an agent's tools. */
const unchecked = new WeakMap<object, Tools>();

/** Makes model calls charged steps, and tool calls effects. Put it last, and run the agent through `durable`. */
export function oncewardMiddleware(options: MiddlewareOptions = {}): AgentMiddleware {
  const { tools: declared, model = "step" } = only("the middleware", options, ["tools", "model"]);
  const [tools, record] = [new Tools(declared), recorder("model", model)];
  const middleware: AgentMiddleware = {
    name: "onceward",
    wrapToolCall: (request, handler) => callTool(tools, request, handler),
    async wrapModelCall(request, handler) {
      checkTools({ tools: request.tools, middleware: [middleware] });
      const messages = [request.systemMessage, ...request.messages].map(essence);
      const reply = await record({ messages }, async () => written(charged(await handler(request))));
      return (await revived(reply)) as AIMessage;
    },
  };
  unchecked.set(middleware, tools);
  return middleware;
}

export interface AgentOptions {
  readonly tools?: readonly object[];
  readonly middleware?: readonly { readonly tools?: readonly object[] }[];
}

/** Refuses a declaration of a tool that the agent lacks. Only once, as other middleware may hide some from a model. */
export function checkTools({ tools = [], middleware = [] }: AgentOptions): void {
  const all: { name?: string }[] = [...tools, ...middleware.flatMap((it) => it.tools ?? [])];
  for (const it of middleware) {
    unchecked.get(it)?.check(all.flatMap((tool) => tool.name ?? []));
    unchecked.delete(it);
  }
}

async function written(value: unknown): Promise<unknown> {
  return JSON.parse(new TextDecoder().decode((await serde.dumpsTyped(pack(value)))[1]));
}

async function revived(json: unknown): Promise<unknown> {
  return unpack((await serde.loadsTyped("json", JSON.stringify(json))) as Packed);
}

/** Without its id, which LangGraph draws at random. */
function essence(message: BaseMessage): unknown {
  const calls = AIMessage.isInstance(message) && message.tool_calls?.length ? message.tool_calls : undefined;
  const tool_calls = calls?.map(({ id, name, args }) => ({ id, name, args }));
  return JSON.parse(JSON.stringify({ role: message.type, content: message.content, tool_calls }));
}

/** A structured response comes with its messages, of which the model's is the first. */
function charged<T extends AIMessage | { messages: AIMessage[] }>(reply: T): T {
  const message = "messages" in reply ? reply.messages[0] : reply;
  const { usage_metadata: usage, response_metadata: about } = message as AIMessage;
  if (!usage || !(context.getStore() instanceof InCall)) return reply;
  charge(about.model_name ?? (typeof about.model === "string" ? about.model : "unknown"), {
    inputTokens: usage.input_tokens,
    outputTokens: usage.output_tokens,
    cacheReadTokens: usage.input_token_details?.cache_read ?? 0,
    cacheWriteTokens: usage.input_token_details?.cache_creation ?? 0,
  });
  return reply;
}

/** A tool that calls `interrupt()` has returned, as far as the journal goes. Its next try is another call. */
async function callTool(tools: Tools, request: ToolCallRequest, handler: ToolCallHandler) {
  // LangChain tells the model that there is no such tool.
  if (!request.tool) return handler(request);
  const { name, id = "", args } = request.toolCall;
  const message = (content: string, status: "success" | "error") =>
    new ToolMessage({ content, name, tool_call_id: id, status });
  let interrupt: unknown;
  const work = async (): Promise<Marked | string> => {
    let outcome;
    try {
      outcome = await handler(withOwnSignal(request));
    } catch (error) {
      if (isParentCommand(error)) return { [OURS]: "raised", value: await written(error.command) };
      if (isGraphBubbleUp(error)) {
        interrupt = error;
        return { [OURS]: "interrupted" };
      }
      // The model's arguments did not fit, so the tool has not run.
      if ((error as { "~brand"?: string } | undefined)?.["~brand"] !== "ToolInvocationError") throw error;
      outcome = message((error as Error).message, "error");
    }
    return plainText(outcome) ?? { [OURS]: "returned", value: await written(outcome) };
  };
  for (;;) {
    let recorded;
    try {
      recorded = await tools.call(name, id, args, work, request.runtime?.context);
    } catch (error) {
      if (error instanceof Denied) return message(DENIED, "error");
      throw error;
    }
    if (interrupt) throw interrupt;
    if (typeof recorded === "string") return message(recorded, "success");
    // A person or a lookup may have given any result.
    const how = (recorded as Marked | undefined)?.[OURS];
    if (how === undefined) return message(JSON.stringify(recorded ?? null), "success");
    if (how === "raised") throw new ParentCommand((await revived(recorded.value)) as Command);
    if (how === "returned") return (await revived(recorded.value)) as ToolMessage | Command;
  }
}

/** The text of a tool's outcome, if that is all there is to it but the `versions` that LangChain stamps on each. */
function plainText(outcome: ToolMessage | Command): string | undefined {
  if (!ToolMessage.isInstance(outcome) || outcome.status === "error" || outcome.artifact !== undefined)
    return undefined;
  const extras = Object.keys({ ...outcome.metadata, ...outcome.additional_kwargs, ...outcome.response_metadata });
  const isBare = !outcome.id && extras.every((it) => it === "versions");
  return isBare && typeof outcome.content === "string" ? outcome.content : undefined;
}

/**
 * LangChain leaves a tool behind when its signal aborts, as it does when another task fails. An effect must be awaited,
 * so it gets a signal that never does.
 */
function withOwnSignal(request: ToolCallRequest): ToolCallRequest {
  const where = context.getStore();
  if (!(where instanceof InCall)) return request;
  const tool = request.tool as { name: string; invoke(input: unknown, config: RunnableConfig): unknown };
  const { signal } = where.key === undefined ? where.controller : new AbortController();
  const invoke = (input: unknown, config: RunnableConfig): unknown => tool.invoke(input, { ...config, signal });
  return { ...request, tool: { name: tool.name, invoke } };
}

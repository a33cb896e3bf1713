/** Middleware for `createAgent`. It takes only types from `langchain`, which a plain graph can do without. */

import type { AgentMiddleware } from "langchain";
import { Invalid } from "../errors.js";
import { only } from "../options.js";
import { isRecorded, type ModelOptions, Requests } from "./models.js";
import { type AnyTool, Toolbox, type ToolDeclarations } from "./tools.js";
import { essence } from "./views.js";

export interface MiddlewareOptions<Tools extends readonly object[] = object[], Context = unknown> {
  /** How each tool is recorded, by its name. The others are effects. */
  readonly tools?: ToolDeclarations<Tools, Context>;
  /** The same for calls of the model, which are steps by default. */
  readonly model?: ModelOptions;
}

const toolboxes = new WeakMap<object, Toolbox>();

/**
 * Makes model calls charged steps, and tool calls effects. Put it last, and run the agent through `durable`. To type
 * the declarations, name the tools' type: `oncewardMiddleware<typeof tools>(options)`.
 */
export function oncewardMiddleware<Tools extends readonly object[] = object[], Context = unknown>(
  options: MiddlewareOptions<NoInfer<Tools>, NoInfer<Context>> = {},
): AgentMiddleware {
  const { tools, model: declared } = only("the middleware", options, ["tools", "model"]);
  const [toolbox, requests] = [new Toolbox(tools), new Requests(declared)];
  const middleware: AgentMiddleware = {
    name: "onceward",
    wrapToolCall(request, handler) {
      const { tool, toolCall, runtime } = request;
      // LangChain tells the model that there is no such tool.
      if (!tool) return handler(request);
      return toolbox.call(tool as AnyTool, toolCall, runtime?.context, (it) => handler({ ...request, tool: it }));
    },
    wrapModelCall(request, handler) {
      toolbox.check(request.tools);
      if (declared === undefined && isRecorded(request.model)) return handler(request);
      const messages = [request.systemMessage, ...request.messages].map(essence);
      // Only the request is recorded. What LangChain makes of the reply, such as asking again, is worked out anew.
      return handler({ ...request, model: requests.recorded(request.model, { messages }) });
    },
  };
  toolboxes.set(middleware, toolbox);
  return middleware;
}

export interface AgentOptions {
  readonly tools?: readonly object[];
  readonly middleware?: readonly AgentMiddleware[];
}

/** Refuses a declaration of a tool that the agent lacks, and middleware that would run inside a recorded call. */
export function checkAgent({ tools = [], middleware = [] }: AgentOptions): void {
  const ours = middleware.findIndex((it) => toolboxes.has(it));
  if (ours < 0) return;
  const inner = middleware.slice(ours + 1).find((it) => it.wrapModelCall ?? it.wrapToolCall);
  if (inner) {
    throw new Invalid(
      `the middleware ${inner.name} could repeat or change a call after that was recorded; put oncewardMiddleware last`,
    );
  }
  toolboxes.get(middleware[ours]!)!.check([...tools, ...middleware.flatMap((it) => it.tools ?? [])]);
}

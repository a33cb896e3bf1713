/** LangGraph.js on Onceward. A thread is the run of the same id. See `docs/langgraph-js.md`. */

import type { LanguageModelLike } from "@langchain/core/language_models/base";
import { ToolNode } from "@langchain/langgraph/prebuilt";
import { only } from "../options.js";
import type { SelfDriven } from "../worker.js";
import { type GraphOptions, type Leasable, leased } from "./graph.js";
import { isModel, type ModelOptions, Requests } from "./models.js";
import { recordedNode, type ToolDeclarations } from "./tools.js";

export type { ToolDeclaration } from "../tools.js";
export type { GraphOptions } from "./graph.js";
export { type MiddlewareOptions, oncewardMiddleware } from "./middleware.js";
export type { ModelOptions } from "./models.js";
export { OncewardSaver, type SaverOptions } from "./saver.js";
export { OncewardStore, type StoreOptions } from "./store.js";
export type { ToolDeclarations } from "./tools.js";

/**
 * Gives a copy of a `ToolNode` whose calls are effects, unless they are declared otherwise. To type the declarations,
 * name the tools' type: `durable<typeof tools>(new ToolNode(tools), options)`.
 */
export function durable<Tools extends readonly object[] = object[], Context = unknown>(
  node: ToolNode,
  options?: { readonly tools?: ToolDeclarations<NoInfer<Tools>, NoInfer<Context>> },
): ToolNode;
/**
 * Has one process at a time run each thread of `graph`, whose checkpointer must be an `OncewardSaver`.
 *
 * Its nodes can then make steps and effects, and its interrupts are questions of the thread's run. It takes a compiled
 * graph, an entrypoint or an agent, and returns a copy, which a worker can be given.
 *
 * A graph with no checkpointer can be invoked inside an agent or a conversation's turn, as a part of that run.
 */
export function durable<G extends Leasable & { getState: unknown }>(graph: G, options?: GraphOptions): G & SelfDriven;
/** Gives a copy of a chat model whose requests are charged steps, and so are those of whatever is built on it. */
export function durable<M extends LanguageModelLike>(model: M, options?: { readonly model?: ModelOptions }): M;
export function durable(given: object, options: GraphOptions & { tools?: object; model?: ModelOptions } = {}): object {
  if (given instanceof ToolNode) return recordedNode(given, only("a durable ToolNode", options, ["tools"]).tools);
  if (isModel(given)) return new Requests(only("a durable model", options, ["model"]).model).recorded(given);
  return leased(given as Leasable, only("a durable graph", options, ["name", "worker"]));
}

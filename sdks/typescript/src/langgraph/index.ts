/** LangGraph.js on Onceward. A thread is the run of the same id. See `docs/langgraph-js.md`. */

export type { ToolDeclaration, ToolDeclarations } from "../adapting.js";
export { durable } from "./graph.js";
export { type MiddlewareOptions, oncewardMiddleware } from "./middleware.js";
export { OncewardSaver, type SaverOptions } from "./saver.js";

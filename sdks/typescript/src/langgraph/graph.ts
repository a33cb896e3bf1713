/**
 * The wrapper that takes a thread's lease before its graph runs.
 *
 * It is a copy of the graph with another `_streamIterator`. Every way to run a graph ends in that method, so none can
 * miss the lease, and the copy keeps the graph's class and types.
 */

import type { RunnableConfig } from "@langchain/core/runnables";
import type { StateSnapshot } from "@langchain/langgraph";
import { Invalid } from "../errors.js";
import { refuse } from "../options.js";
import { Invocation } from "./invocation.js";
import { type AgentOptions, checkAgent } from "./middleware.js";
import { OncewardSaver } from "./saver.js";

/** Where a config has the input that an agent was called with. */
const GIVEN = "__onceward_given";

interface Options extends RunnableConfig {
  durability?: string;
  checkpointDuring?: boolean;
}

interface Graph {
  checkpointer?: unknown;
  config?: Options;
  withConfig(config: object): Graph;
  getState(config: RunnableConfig): Promise<StateSnapshot>;
  _validateInput(input: unknown): Promise<unknown>;
  _streamIterator(input: unknown, options?: Options): AsyncGenerator<unknown>;
}

type Way = (input: unknown, config?: Options, ...rest: unknown[]) => unknown;

/** What `createAgent` returns. */
interface Agent extends Record<"invoke" | "stream" | "streamEvents", Way> {
  graph: Graph;
  options: AgentOptions;
  withConfig(config: object): Agent;
}

export interface Leasable {
  checkpointer?: unknown;
  withConfig(config: never): unknown;
}

/** Takes a compiled graph, an entrypoint or an agent, and returns a copy. */
export function leased<G extends Leasable>(graph: G): G {
  saverOf(graph);
  const original = graph as unknown as Graph | Agent;
  const copy = original.withConfig({});
  if ("graph" in copy) leaseAgent(copy);
  else leaseGraph(copy);
  return Object.assign(copy, { withConfig: (config: object) => leased(original.withConfig(config)) }) as unknown as G;
}

function saverOf(graph: { checkpointer?: unknown } | undefined): OncewardSaver {
  if (graph?.checkpointer instanceof OncewardSaver) return graph.checkpointer;
  throw new Invalid("the graph must be compiled with { checkpointer: new OncewardSaver(runtime) }");
}

function leaseGraph(graph: Graph): void {
  const run = (Object.getPrototypeOf(graph) as Graph)._streamIterator.bind(graph);
  graph._streamIterator = async function* (input, options = {}) {
    const all: Record<string, unknown> = { ...graph.config?.configurable, ...options.configurable };
    const { [GIVEN]: given = input, ...configurable } = all;
    const { durability = "sync", checkpointDuring } = { ...graph.config, ...options };
    if (durability !== "sync" || checkpointDuring !== undefined) {
      refuse("the durability of a durable graph", '"sync"', checkpointDuring ?? durability);
    }
    if (configurable.__pregel_read || configurable.__pregel_checkpointer) {
      throw new Invalid("a durable graph was invoked inside another graph; a subgraph needs no wrapper");
    }
    // Before it can take the place of the input that the thread is working on.
    await graph._validateInput(input);
    const config = { ...options, durability, configurable: { ...configurable, __pregel_durability: durability } };
    const runner = { saver: saverOf(graph), run, state: graph.getState.bind(graph) };
    yield* new Invocation(runner, input, given, config).chunks();
  };
}

/** An agent adds the thread's state to its input, after which the same input would not be known again. */
function leaseAgent(agent: Agent): void {
  checkAgent(agent.options);
  leaseGraph(agent.graph);
  for (const name of ["invoke", "stream", "streamEvents"] as const) {
    const way = agent[name].bind(agent);
    agent[name] = (input, config, ...rest) =>
      way(input, { ...config, configurable: { ...config?.configurable, [GIVEN]: input } }, ...rest);
  }
}

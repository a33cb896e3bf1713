/**
 * The wrapper that takes a thread's lease before its graph runs.
 *
 * It is a copy of the graph with another `_streamIterator`. Every way to run a graph ends in that method, so none can
 * miss the lease, and the copy keeps the graph's class and types.
 */

import type { RunnableConfig } from "@langchain/core/runnables";
import type { BaseStore } from "@langchain/langgraph-checkpoint";
import { refuseInAgent } from "../context.js";
import { Invalid } from "../errors.js";
import { callable, refuse, text } from "../options.js";
import { DRIVEN_BY, type SelfDriven } from "../worker.js";
import { inline } from "./in-agent.js";
import { Invocation, type Runner } from "./invocation.js";
import { type AgentOptions, checkAgent } from "./middleware.js";
import type { Graph as Compiled } from "./position.js";
import { OncewardSaver } from "./saver.js";
import type { Config } from "./settings.js";
import { threadsOf } from "./working.js";

/** Where a config has the input that an agent was called with. */
const GIVEN = "__onceward_given";
/** What LangGraph calls a graph that was compiled with no name. */
const UNNAMED = "LangGraph";

interface Options extends RunnableConfig {
  durability?: string;
  checkpointDuring?: boolean;
}

interface Graph extends Compiled {
  name?: string;
  checkpointer?: unknown;
  store?: BaseStore;
  config?: Options;
  withConfig(config: object): Graph;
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

export interface GraphOptions {
  /** What workers know the graph's threads by. By default, the name that it was compiled with. */
  readonly name?: string;
  /**
   * Makes the config with which a worker goes on with a thread. It must have the `context`, the `store`, and the
   * values in `configurable` and `metadata`, if the thread's caller gave those, as they are not recorded.
   */
  readonly worker?: (threadId: string) => Config | Promise<Config>;
}

/** Takes a compiled graph, an entrypoint or an agent, and returns a copy. `withConfig` passes on the first `base`. */
export function leased<G extends Leasable>(graph: G, options: GraphOptions, base?: Config): G & SelfDriven {
  if (graph?.checkpointer || typeof graph?.withConfig !== "function") saverOf(graph);
  if (options.name !== undefined) text("a graph's name", options.name);
  if (options.worker !== undefined) callable("a graph's worker", options.worker);
  const original = graph as unknown as Graph | Agent;
  const copy = original.withConfig({});
  const runner = leaseGraph("graph" in copy ? keepingInput(copy).graph : copy, options, base);
  const withConfig = (config: object) => leased(original.withConfig(config), options, runner.base);
  return Object.assign(copy, { withConfig, [DRIVEN_BY]: { make: threadsOf, item: runner } }) as unknown as G &
    SelfDriven;
}

function saverOf(graph: { checkpointer?: unknown } | undefined): OncewardSaver {
  if (graph?.checkpointer instanceof OncewardSaver) return graph.checkpointer;
  throw new Invalid("the graph must be compiled with { checkpointer: new OncewardSaver(runtime) }");
}

function leaseGraph(graph: Graph, { name, worker }: GraphOptions, base: Config | undefined): Runner {
  const run = (Object.getPrototypeOf(graph) as Graph)._streamIterator.bind(graph);
  const runner = {
    compiled: graph,
    base: base ?? { store: graph.store, ...graph.config },
    name: name ?? (graph.name === UNNAMED ? undefined : graph.name),
    worker,
    run,
    get saver() {
      return saverOf(graph);
    },
  };
  graph._streamIterator = async function* (input, options = {}) {
    const all: Record<string, unknown> = { ...graph.config?.configurable, ...options.configurable };
    const { [GIVEN]: given = input, ...configurable } = all;
    if (!graph.checkpointer) return yield* inline(run, input, { ...options, configurable });
    const { durability = "sync", checkpointDuring } = { ...graph.config, ...options };
    if (durability !== "sync" || checkpointDuring !== undefined) {
      refuse("the durability of a durable graph", '"sync"', checkpointDuring ?? durability);
    }
    if (configurable.__pregel_read || configurable.__pregel_checkpointer) {
      throw new Invalid("a durable graph was invoked inside another graph; a subgraph needs no wrapper");
    }
    refuseInAgent(
      "a graph with a checkpointer",
      "compile it with no checkpointer, so that it is a part of this run, or invoke it in an effect",
    );
    // Before it can take the place of the input that the thread is working on.
    await graph._validateInput(input);
    const config = { ...options, durability, configurable: { ...configurable, __pregel_durability: durability } };
    yield* new Invocation(runner, input, given, config).chunks();
  };
  return runner;
}

/** An agent adds the thread's state to its input, after which the same input would not be known again. */
function keepingInput(agent: Agent): Agent {
  checkAgent(agent.options);
  for (const name of ["invoke", "stream", "streamEvents"] as const) {
    const way = agent[name].bind(agent);
    agent[name] = (input, config, ...rest) =>
      way(input, { ...config, configurable: { ...config?.configurable, [GIVEN]: input } }, ...rest);
  }
  return agent;
}

/** Where a thread stands between two steps: which nodes have just run, and whether it is at a breakpoint. */

import type { RunnableConfig } from "@langchain/core/runnables";
import type { StateSnapshot } from "@langchain/langgraph";
import type { Config, Stops } from "./settings.js";
import { address, type Thread } from "./thread.js";

/** What is needed of a compiled graph. */
export interface Graph extends Stops {
  config?: Config;
  builder?: { branches?: Record<string, object> };
  getState(config: RunnableConfig): Promise<StateSnapshot>;
  getSubgraphsAsync(): AsyncIterable<[string, Graph]>;
  bulkUpdateState(
    config: RunnableConfig,
    steps: { updates: { values: object; asNode?: string }[] }[],
  ): Promise<unknown>;
}

export function stateOf(graph: Graph, thread: Thread): Promise<StateSnapshot> {
  return graph.getState({ configurable: { thread_id: thread.id } });
}

/** The node of each task of the step that led to `state`. They are not known if the user's `updateState` made it. */
export async function lastNodes(graph: Graph, thread: Thread, state: StateSnapshot): Promise<string[] | undefined> {
  const { parentConfig, metadata } = state;
  if (metadata?.source === "input") return [];
  if (!parentConfig) return undefined;
  if (metadata?.source === "loop") return (await graph.getState(parentConfig)).tasks.map((it) => it.name);
  const wasRerouted = thread.editOf("", address(parentConfig).checkpoint_id) !== undefined;
  return wasRerouted ? lastNodes(graph, thread, await graph.getState(parentConfig)) : undefined;
}

/**
 * The checkpoints at which the graph, or a subgraph, is stopped by `interruptBefore` or `interruptAfter`.
 *
 * LangGraph takes any resume as the order to go past those, and a worker has been given no such order.
 */
export async function breakpoints(graph: Graph, thread: Thread, given: Stops): Promise<string[]> {
  const hasAny = (them: "*" | string[], nodes: string[] | undefined): boolean =>
    nodes?.some((it) => (them === "*" ? it !== "__start__" : them.includes(it))) ?? true;
  const within = async (inner: Graph, state: StateSnapshot, stops: Stops): Promise<string[]> => {
    const before = stops.interruptBefore ?? inner.interruptBefore ?? [];
    const after = stops.interruptAfter ?? inner.interruptAfter ?? [];
    const [id, next] = [address(state.config).checkpoint_id, state.tasks.map((it) => it.name)];
    // A fork is made by a caller who has gone back to that checkpoint in order to go on from it.
    const isStopped =
      state.metadata?.source !== "fork" &&
      (hasAny(before, next) || (after.length > 0 && hasAny(after, await lastNodes(graph, thread, state))));
    const found = id && isStopped ? [id] : [];
    for await (const [name, subgraph] of inner.getSubgraphsAsync()) {
      for (const task of state.tasks.filter((it) => it.name === name && it.state && it.result === undefined)) {
        found.push(...(await within(subgraph, await graph.getState(task.state as RunnableConfig), {})));
      }
    }
    return found;
  };
  const state = await stateOf(graph, thread);
  return state.tasks.length ? within(graph, state, given) : [];
}

/**
 * Having the conditional edges of a thread's last step choose again, after its state has been edited.
 *
 * `updateState` does that, but it forgets where a node's own `Command` led, and a checkpoint does not say who chose each
 * of its tasks. So the edges are first tried on the state as it was. Whatever they do not account for is kept.
 */

import { isDeepStrictEqual } from "node:util";
import { mergeConfigs, type RunnableConfig } from "@langchain/core/runnables";
import { Command, Send } from "@langchain/langgraph";
import { type Checkpoint, TASKS } from "@langchain/langgraph-checkpoint";
import { context } from "../context.js";
import { Invalid, LeaseLost } from "../errors.js";
import { type Graph, lastNodes, stateOf } from "./position.js";
import type { OncewardSaver } from "./saver.js";
import type { Thread } from "./thread.js";

/** The nodes that are next, and then the sends. */
type Route = (string | { node: string; args: unknown })[];

/** What the channel that makes a node the next is called, before the node's name. */
const TO = "branch:to:";

/** It is as it would be read back, so that a new one can be compared with one that has been stored. */
async function routeOf({ serde }: OncewardSaver, { channel_values: values }: Checkpoint): Promise<Route> {
  const nodes = Object.keys(values).flatMap((it) => (it.startsWith(TO) ? [it.slice(TO.length)] : []));
  const sends = ((values[TASKS] ?? []) as Send[]).map(({ node, args }) => ({ node, args: args as unknown }));
  return (await serde.loadsTyped(...(await serde.dumpsTyped([...nodes.sort(), ...sends])))) as Route;
}

/** The part of the route that was `taken` which the edges have not `chosen`. */
function unaccounted(taken: Route, chosen: Route, isOneTask: boolean): Route {
  const rest = [...taken];
  const remove = (at: number): boolean => at >= 0 && rest.splice(at, 1).length > 0;
  const unmatched = chosen.filter((it) => !remove(rest.findIndex((other) => isDeepStrictEqual(it, other))));
  for (const it of unmatched) {
    // A send may carry a value that changes with each step.
    const alike = rest.findLastIndex(
      (other) => typeof other === "object" && typeof it === "object" && other.node === it.node,
    );
    if (isOneTask && remove(alike)) continue;
    throw new Error(
      "they do not choose as they did even without the edit, as happens if each of several parallel tasks has chosen " +
        "by its own result",
    );
  }
  return rest;
}

/** If the thread stands at an edit which makes the edges choose otherwise, this makes a checkpoint with their choice. */
export async function reroute(
  graph: Graph,
  saver: OncewardSaver,
  thread: Thread,
  config: RunnableConfig,
): Promise<void> {
  const routers = Object.keys(graph.builder?.branches ?? {});
  if (thread.editOf("", thread.position) === undefined || !routers.length) return;
  const nodes = await lastNodes(graph, thread, await stateOf(graph, thread));
  if (nodes && !nodes.some((it) => routers.includes(it))) return;

  const choose = (where: RunnableConfig, kept: Route = []): Promise<unknown> => {
    const goto = kept.map((it) => (typeof it === "string" ? it : new Send(it.node, it.args)));
    const values = (at: number): object => (at === 0 && goto.length > 0 ? new Command({ goto }) : {});
    const updates = (nodes ?? [undefined]).map((asNode, at) => ({ values: values(at), asNode }));
    return graph.bulkUpdateState(where, [{ updates }]);
  };
  /** Where the edges would lead from the checkpoint that `getTuple` gives. Nothing is stored. */
  const tryEdges = async (getTuple: OncewardSaver["getTuple"]): Promise<Route> => {
    let route: Route = [];
    const put = async (at: RunnableConfig, made: Checkpoint) => ((route = await routeOf(saver, made)), at);
    const trial = withMethods(saver, { getTuple, put, putWrites: () => Promise.resolve() });
    await choose(mergeConfigs(config, { configurable: { __pregel_checkpointer: trial } }));
    return route;
  };
  try {
    // Outside the run, as an effect that an edge made before the edit must not be made again.
    await context.exit(async () => {
      const before = await tryEdges((at) => saver.getUnedited(at));
      if (isDeepStrictEqual(before, await tryEdges((at) => saver.getTuple(at)))) return;
      const taken = await routeOf(saver, (await saver.getUnedited(config))!.checkpoint);
      await choose(config, unaccounted(taken, before, (nodes?.length ?? 0) <= 1));
    });
  } catch (cause) {
    if (cause instanceof LeaseLost) throw cause;
    throw new Invalid(
      `the state of thread ${thread.id} was edited, and its conditional edges could not choose again: ` +
        `${String(cause)}. Edit it again, or give it new input; an edge that makes a step or an effect must leave ` +
        "that to a node",
    );
  }
  await thread.catchUp();
}

function withMethods(saver: OncewardSaver, methods: Partial<OncewardSaver>): OncewardSaver {
  return new Proxy(saver, {
    get(_, key): unknown {
      const member: unknown = Reflect.get(Object.hasOwn(methods, key) ? methods : saver, key);
      return typeof member === "function" ? member.bind(saver) : member;
    },
  });
}

/**
 * What an invocation depends on besides its input, so that a worker can go on as its caller would have.
 *
 * Of the context, a store, and the values in `configurable` and `metadata`, it is only recorded that the caller gave
 * them, as they may hold credentials. A worker must bring its own.
 */

import { isDeepStrictEqual } from "node:util";
import type { RunnableConfig } from "@langchain/core/runnables";
import type { BaseStore } from "@langchain/langgraph-checkpoint";
import { Invalid } from "../errors.js";

const SECTIONS = ["configurable", "metadata"] as const;
/** The names in those that LangGraph and the adapter put there. */
const OURS = /^(__pregel|__onceward|langgraph_|ls_|lc_|checkpoint_(id|ns|map)$|thread_id$)/;

export interface Stops {
  interruptBefore?: "*" | string[];
  interruptAfter?: "*" | string[];
}

export interface Config extends RunnableConfig, Stops {
  context?: unknown;
  store?: BaseStore;
}

export interface Settings {
  graph: string | null;
  config: Pick<Config, "recursionLimit" | "maxConcurrency" | "tags" | keyof Stops>;
  hasContext: boolean;
  hasStore: boolean;
  unrecorded: [section: (typeof SECTIONS)[number], name: string][];
  /** The checkpoints at whose breakpoints the caller asked to go on. */
  passed: string[];
  /** The interrupts that the caller answered with a `Command` that also has an update or a goto. */
  commanded: string[];
}

/** What is also in `base` is left out, as a worker's graph has that too. */
export function settingsOf(graph: string | undefined, given: Config, base: Config): Settings {
  const { recursionLimit, maxConcurrency, tags, interruptBefore, interruptAfter, context, store } = given;
  const config = JSON.stringify({ recursionLimit, maxConcurrency, tags, interruptBefore, interruptAfter });
  const unrecorded = SECTIONS.flatMap((section) =>
    Object.entries(given[section] ?? {})
      .filter(([name, it]) => it !== undefined && !OURS.test(name) && !isDeepStrictEqual(it, base[section]?.[name]))
      .filter(([name]) => section === "configurable" || !Object.hasOwn(given.configurable ?? {}, name))
      .map(([name]): Settings["unrecorded"][number] => [section, name]),
  );
  return {
    graph: graph ?? null,
    config: JSON.parse(config) as Settings["config"],
    hasContext: context != null && context !== base.context,
    hasStore: store != null && store !== base.store,
    unrecorded,
    passed: [],
    commanded: [],
  };
}

/**
 * The config with which a worker goes on. What the caller gave and is not recorded must be in what the worker has
 * `made` for the thread, or in what `withConfig` has `added` to the worker's graph.
 */
export function adopt(thread: string, settings: Settings, made: Config, added: Settings): Config {
  const lacks = (what: string, form: string) =>
    new Invalid(
      `the caller of thread ${thread} gave ${what}, which is not recorded; make the worker's graph with ` +
        `durable(graph, { worker: (threadId) => ({ ${form} }) })`,
    );
  for (const [section, name] of settings.unrecorded) {
    if (added.unrecorded.some((it) => isDeepStrictEqual(it, [section, name]))) continue;
    if (made[section]?.[name] === undefined) throw lacks(`${name} in ${section}`, `${section}: { ${name} }`);
  }
  if (settings.hasContext && !added.hasContext && made.context == null) throw lacks("a context", "context");
  if (settings.hasStore && !added.hasStore && made.store == null) throw lacks("a store", "store");
  const { context, ...others } = made;
  return { ...others, ...settings.config, ...(settings.hasContext && context != null && { context }) };
}

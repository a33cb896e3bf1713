/**
 * Placing a call in its run, by the LangGraph task that makes it.
 *
 * A resumed graph runs only its unfinished tasks again, so each task's calls are a *strand*, which nothing else waits
 * for. A task's id follows from its checkpoint's, which may be lost in a crash. Its step and path do not.
 */

import { createHash } from "node:crypto";
import { BaseCallbackHandler } from "@langchain/core/callbacks/base";
import { getConfig } from "@langchain/langgraph";
import type { Driver, Place } from "../native.js";
import { printable } from "./thread.js";

const MAX_NAME_BYTES = 400;
/** The methods of a driver that take a place first. */
const PLACED = new Set<keyof Driver>(["call", "spawn", "signal", "join", "remember"]);

interface Metadata {
  langgraph_checkpoint_ns?: string;
  langgraph_step?: number;
  langgraph_node?: string;
  langgraph_path?: unknown[];
}

/** Learns each task's name as it starts. A subgraph's task is told nothing of those round it but their ids. */
export class Tasks extends BaseCallbackHandler {
  readonly name = "onceward";
  override awaitHandlers = true;
  /** The number of the input. It is in each strand's name, as steps come again on a branch or after a deletion. */
  turn = 0;
  readonly #names = new Map<string, string>();

  override handleChainStart(...[, , , , , metadata = {}]: [unknown, unknown, string, unknown?, unknown?, Metadata?]) {
    const task = metadata.langgraph_checkpoint_ns?.split("|").at(-1);
    if (task === undefined || this.#names.has(task)) return;
    // What tells apart the tasks of one node in one step: their places among the sends and calls that made them.
    const path = (metadata.langgraph_path ?? []).flat(Infinity).filter((it) => typeof it !== "boolean");
    const indexes = path.map(String).filter((it) => !it.startsWith("__pregel"));
    this.#names.set(task, `${metadata.langgraph_step} ${metadata.langgraph_node} ${indexes.join(".")}`.trim());
  }

  /**
   * `driver`, but with each call in the strand of the task that is running. A context could not say that, as a scope
   * or a map fixes its place, and may have a subgraph inside.
   */
  placing(driver: Driver): Driver {
    return new Proxy(driver, {
      get: (_, key: keyof Driver): unknown => {
        const member: unknown = Reflect.get(driver, key);
        if (typeof member !== "function") return member;
        if (!PLACED.has(key)) return member.bind(driver);
        return (place: Place, ...rest: unknown[]): unknown => member.call(driver, place.strand(this.strand()), ...rest);
      },
    });
  }

  /** With `onlyHeard` it leaves out the tasks round the graph, whose ids may be new on each replay. */
  strand({ onlyHeard = false } = {}): string {
    const namespace = (getConfig()?.metadata as Metadata | undefined)?.langgraph_checkpoint_ns ?? "graph";
    const tasks = namespace.split("|").filter((it) => !onlyHeard || this.#names.has(it));
    const name = `${this.turn}: ${printable(tasks.map((it) => this.#names.get(it) ?? it).join("|"))}`;
    return name.length <= MAX_NAME_BYTES ? name : createHash("sha256").update(name).digest("hex");
  }
}

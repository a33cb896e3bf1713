/**
 * The writes to a store that are under way.
 *
 * LangGraph's own stores take writes in the order in which they were asked for, and finish those that nobody awaits.
 * Here each write takes several calls. So it waits for the earlier writes to its key, and a task's output is stored
 * only once the run's writes have ended: a task that has its output is never run again.
 */

import { context, type Drive, InCall } from "../context.js";

/** The last write to each key, by the code that made it. Calls from other places have no order that a replay keeps. */
const lastWrites = new WeakMap<object, Map<string, Promise<void>>>();
const writesOfRuns = new WeakMap<Drive, Set<Promise<void>>>();

/** Calls `write` when the writes to `key` that the same code has asked for earlier have ended. */
export async function writeInOrder(store: object, key: string, write: () => Promise<void>): Promise<void> {
  const where = context.getStore();
  const here = where instanceof InCall ? undefined : where;
  const [writer, name] = [here?.place ?? where ?? store, JSON.stringify([here?.drive.task(), key])];
  const last = lastWrites.get(writer) ?? new Map<string, Promise<void>>();
  const ofRun = (here && writesOfRuns.get(here.drive)) ?? new Set<Promise<void>>();
  let end!: () => void;
  const [earlier, ended] = [last.get(name), new Promise<void>((resolve) => (end = resolve))];
  lastWrites.set(writer, last.set(name, ended));
  if (here) writesOfRuns.set(here.drive, ofRun.add(ended));
  // The calls of a branch that has lost an `ow.first` never settle.
  const leave = here?.cancellation?.listen(() => end());
  try {
    if (earlier) await earlier;
    await write();
  } finally {
    leave?.();
    end();
    ofRun.delete(ended);
    if (last.get(name) === ended) last.delete(name);
  }
}

/** Waits for the writes that the present run has asked for so far. If it parks for one, this never settles. */
export async function finishWrites(): Promise<void> {
  const where = context.getStore();
  if (where && !(where instanceof InCall)) await Promise.all([...(writesOfRuns.get(where.drive) ?? [])]);
}

/**
 * Telling which of several tools has changed a context that they share.
 *
 * Each tool gets the real context, and sees the others' changes as they are made. JavaScript runs one stretch of code
 * at a time, so the context is compared whenever the event loop passes from a tool's code to any other. What differs
 * then is that tool's doing. The hooks that notice this are on only while such a tool is running.
 */

import { AsyncLocalStorage, createHook } from "node:async_hooks";
import { promiseHooks } from "node:v8";
import { hasChangedSince, type Snapshot, snapshotOf } from "./edits.js";

const owner = new AsyncLocalStorage<Watcher>();
const watchers = new Set<Watcher>();
let running: Watcher | undefined;

function current(): Watcher | undefined {
  const watcher = owner.getStore();
  return watcher && watchers.has(watcher) ? watcher : undefined;
}

/** A callback that is no tool's by its context may be a tool's all the same, if its connection was opened elsewhere. */
const callbacks = createHook({ before: () => passTo(current() ?? running) });
let stopPromiseHook: (() => void) | undefined;

/** Says whose code runs from here on. Call it with nothing before changing a context on nobody's behalf. */
export function passTo(next: Watcher | undefined): void {
  const previous = running;
  if (next === previous) return;
  running = next;
  previous?.look(true);
  next?.look(false);
}

/** Watches one attempt of a tool. */
export class Watcher {
  /** Why a change could not be noted. */
  fault: unknown;
  #snapshot: Snapshot | undefined;

  /** `changed` is given the state before each change of the tool's own. */
  constructor(
    readonly context: object,
    readonly changed: (before: Snapshot) => void,
  ) {}

  /** Watches `work`, and whatever that starts, until `stop`. */
  run<T>(work: () => T): T {
    if (watchers.add(this).size === 1) {
      callbacks.enable();
      stopPromiseHook = promiseHooks.onBefore(() => passTo(current())) as () => void;
    }
    passTo(this);
    return owner.run(this, work);
  }

  stop(): void {
    if (running === this) passTo(undefined);
    if (!watchers.delete(this) || watchers.size > 0) return;
    callbacks.disable();
    stopPromiseHook?.();
  }

  /** It never throws, as an error in a hook would end the process. */
  look(isOwn: boolean): void {
    try {
      if (this.#snapshot && !hasChangedSince(this.#snapshot)) return;
      if (this.#snapshot && isOwn) this.changed(this.#snapshot);
      this.#snapshot = snapshotOf(this.context);
    } catch (error) {
      this.fault ??= error;
    }
  }
}

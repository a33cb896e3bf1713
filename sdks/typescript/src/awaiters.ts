/**
 * Finding out who awaits a call.
 *
 * When an agent returns with a call still open, it matters whether that call lost a `Promise.race` or was never
 * awaited. A promise does not say who waits for it, but V8's async stack traces do: the stack of an async function that
 * has just resumed lists the async functions that await it. So each call's promise is that of an async function, which
 * can be resumed at any time to look at its stack.
 *
 * A trace ends at a promise that has settled, has two handlers, or is resolved by a closure. So a function in the trace
 * is proof, and a function that is missing from it is none.
 */

import { frames, isOurs, scriptOf } from "./frames.js";

/** The async functions that await a promise, the nearest first. */
export type Trace = NodeJS.CallSite[];

const MOST_FRAMES = 200;

/** Those that await the running async function. */
export function awaiters(): Trace {
  return frames(MOST_FRAMES).filter((it) => it.isAsync());
}

/** A promise that can be asked who awaits it. */
export class Traceable<T> {
  readonly promise: Promise<T>;
  #wake!: () => void;
  #askers: ((trace: Trace) => void)[] = [];
  #outcome: (() => T | Promise<T>) | undefined;

  constructor() {
    this.promise = this.#wait();
  }

  async #wait(): Promise<T> {
    while (!this.#outcome) {
      await new Promise<void>((resolve) => (this.#wake = resolve));
      for (const asker of this.#askers.splice(0)) asker(awaiters());
    }
    return this.#outcome();
  }

  /** The promise gets what `outcome` returns or throws. Only the first counts. */
  settle(outcome: () => T | Promise<T>): void {
    this.#outcome ??= outcome;
    this.#wake();
  }

  /** Looks in the next microtask. */
  trace(): Promise<Trace> {
    if (this.#outcome) return Promise.resolve([]);
    this.#wake();
    return new Promise((resolve) => this.#askers.push(resolve));
  }
}

/** Calls the body of an agent, a turn or an item, in a way that shows in traces. */
export async function callBody<T>(body: () => T): Promise<Awaited<T>> {
  return await body();
}

/** Whether the body of an agent, a turn or an item is waiting for the traced promise. */
export function reachesBody(trace: Trace): boolean {
  return trace.some(isCallOfBody);
}

function isCallOfBody(frame: NodeJS.CallSite): boolean {
  return frame.getFunctionName() === callBody.name && isOurs(scriptOf(frame));
}

/** The stack as far as the body of the agent, turn or item, without whoever drives the run. */
export function framesInBody(): NodeJS.CallSite[] {
  const stack = frames(50);
  const end = stack.findIndex(isCallOfBody);
  return end < 0 ? stack : stack.slice(0, end);
}

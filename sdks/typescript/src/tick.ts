/** Letting the event loop go round, once or until something has happened. */

import { scheduler } from "node:timers/promises";

/** Resolves once all promises that can settle have. Unlike `setImmediate`, this goes on under a test's fake timers. */
export function afterTick(): Promise<void> {
  return scheduler.yield();
}

const { nextTick } = process as { nextTick: (callback: () => void) => void };

/** The same, but sooner: no outcome is delivered and no timer fires in between. */
export function afterMicrotasks(): Promise<void> {
  return new Promise((resolve) => void Promise.resolve().then(() => nextTick(resolve)));
}

export const POLL_MS = 10;

/** Waits for up to `ms` until `condition` holds, and returns whether it does. */
export async function comesTrue(condition: () => boolean, ms: number): Promise<boolean> {
  for (let left = ms; left > 0 && !condition(); left -= POLL_MS) await scheduler.wait(POLL_MS);
  return condition();
}

/** Letting the event loop go round, once or until something has happened. */

import { scheduler } from "node:timers/promises";

/** Resolves once all promises that can settle have. Unlike `setImmediate`, this goes on under a test's fake timers. */
export function afterTick(): Promise<void> {
  return scheduler.yield();
}

const POLL_MS = 10;

/** Waits for up to `ms` until `condition` holds, and returns whether it does. */
export async function comesTrue(condition: () => boolean, ms: number): Promise<boolean> {
  for (let left = ms; left > 0 && !condition(); left -= POLL_MS) await scheduler.wait(POLL_MS);
  return condition();
}

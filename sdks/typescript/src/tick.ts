/** Letting the event loop go round. */

import { scheduler } from "node:timers/promises";

/** Resolves once all promises that can settle have. Unlike `setImmediate`, this goes on under a test's fake timers. */
export function afterTick(): Promise<void> {
  return scheduler.yield();
}

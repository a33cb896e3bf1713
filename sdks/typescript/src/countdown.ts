/** The timeout of an attempt. The driver counts it, and leaves out the time for which the event loop was blocked. */

import type { Log } from "./context.js";
import type { Call } from "./native.js";

/** Calls `expire` once the time is up. Returns a function that stops the count. */
export function countDown(call: Call, timeout: number, log: Log, expire: () => void): () => void {
  const tick = (): void => {
    const { slice, warning } = call.tick();
    if (warning) log(warning);
    if (slice > 0) timer = setTimeout(tick, slice);
    else expire();
  };
  let timer = setTimeout(tick, call.startCountdown(timeout));
  return () => clearTimeout(timer);
}

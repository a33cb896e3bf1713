/**
 * Keeping an approval that has lost a race from paying.
 *
 * After `Promise.race([refund(), timeout])` the question stays open, because the agent may send a reminder and await
 * the refund again. If it is then approved, the effect is made only if the agent does come back to it before it has
 * nothing more to do but wait.
 */

import { scheduler } from "node:timers/promises";
import { context, type InAgent } from "./context.js";
import { POLL_MS } from "./tick.js";
import { type Open, PATIENCE_MS } from "./work.js";

/** An agent that has made no call for this long, and has none executing, is waiting. */
const QUIET_MS = 250;

export async function isApprovedTooLate({ drive, work, cancellation }: InAgent, effect: Open): Promise<boolean> {
  for (let waited = 0, quiet = 0, seen = drive.moves; await work?.heir.hasLost(effect); waited += POLL_MS) {
    const isExecuting = [...drive.open].some((it) => it.kind === "step" || it.kind === "effect");
    const isMoving = isExecuting || drive.moves !== seen || drive.unrecorded.isPending;
    [seen, quiet] = [drive.moves, isMoving ? 0 : quiet + POLL_MS];
    if (quiet > QUIET_MS || waited > PATIENCE_MS || drive.ending.given) return true;
    await context.run(undefined, () => scheduler.wait(POLL_MS));
  }
  return cancellation?.given !== undefined;
}

/**
 * Telling the driver whether an agent can still move by itself.
 *
 * When a replay has not made a recorded call, either the code has changed or it is only slow: it may be waiting for its
 * own `fetch`, a file or a library's timer. So it counts as idle only when all that it has started has ended.
 */

import type { Drive } from "./context.js";
import { releaseAbandoned } from "./stuck.js";
import { afterTick } from "./tick.js";
import { watchUnrecorded } from "./unrecorded.js";

/** Answers the driver's questions until it halts. Call it before the agent. */
export async function answerStalls(drive: Drive): Promise<void> {
  const { driver } = drive;
  watchUnrecorded(drive);
  // Under a run's first lease there is nothing to replay.
  if (driver.epoch === 1) return;
  try {
    for (;;) {
      const token = await driver.stalled();
      await afterTick();
      // It may be waiting for a slot that it held itself when it parked.
      driver.idle(token, !drive.unrecorded.isPending && !releaseAbandoned());
    }
  } catch {
    // The driver has halted.
  }
}

/** Driving one run: calling its agent under a lease, and recording how that ended. */

import type { AnyAgent } from "./agent.js";
import { context, Drive, type Host } from "./context.js";
import { undoAll } from "./effect.js";
import { Stopped } from "./errors.js";
import { encodeError } from "./failures.js";
import { type Driver, native, type Outcome } from "./native.js";
import { read } from "./values.js";

/** How a run ended, and the agent's own error if it threw one just now. */
export interface Ending {
  outcome: Outcome;
  thrown?: { error: unknown };
}

/** Throws if the run has not ended: `Waiting`, `LeaseLost`, or whatever else halted its driver. */
export async function drive(host: Host, driver: Driver, agent: AnyAgent, signal?: AbortSignal): Promise<Ending> {
  const held = new Drive(host, driver);
  // At once, as a step that listens to the same signal is about to throw.
  const stop = (): void => {
    driver.stop();
    held.ending.cancel(new DOMException("the run has stopped here", "AbortError"));
  };
  signal?.addEventListener("abort", stop);
  try {
    const ending = signal?.aborted ? undefined : await Promise.race([callAgent(held, agent), driver.halted()]);
    if (ending) return await driver.finish(ending.outcome).then(() => ending);
    if (held.fatal) driver.blame(String(held.fatal));
    stop();
    return await driver.release();
  } catch (reason) {
    throw held.fatal ?? (reason instanceof Stopped && signal?.aborted ? signal.reason : reason);
  } finally {
    signal?.removeEventListener("abort", stop);
    driver.stop();
    held.ending.cancel(new DOMException("the run has ended", "AbortError"));
  }
}

async function callAgent(drive: Drive, agent: AnyAgent): Promise<Ending> {
  try {
    await undoAll(drive);
    const result = await context.run(
      { drive, place: new native.Place() },
      agent.body,
      read(drive.driver.input()) as never,
    );
    return { outcome: { result: drive.store.encode(result, `the result of ${agent.name}`) } };
  } catch (error) {
    return { outcome: { error: encodeError(drive.store, error, drive.causes.behind([error])) }, thrown: { error } };
  }
}

/** Driving one run: calling its agent under a lease, and recording how that ended. */

import type { AnyAgent } from "./agent.js";
import { Drive, type Host } from "./context.js";
import { undoAll } from "./effect.js";
import { Stopped } from "./errors.js";
import { encodeError } from "./failures.js";
import { answerStalls } from "./idle.js";
import { noteDrive } from "./limiters.js";
import { type Driver, native, type Outcome } from "./native.js";
import { watchRaces } from "./races.js";
import { watchProgress } from "./stuck.js";
import { afterTick } from "./tick.js";
import { wrapTimers } from "./timers.js";
import { catchUnhandled } from "./unhandled.js";
import { read } from "./values.js";
import { finishing } from "./work.js";

// Already now, as a module that is loaded later may keep its own reference to `setTimeout`.
wrapTimers();

/** How a run ended, and the agent's own error if it threw one just now. */
export interface Ending {
  outcome: Outcome;
  thrown?: { error: unknown };
}

/** Throws if the run has not ended: `Waiting`, `LeaseLost`, or whatever else halted its driver. */
export async function drive(host: Host, driver: Driver, agent: AnyAgent, signal?: AbortSignal): Promise<Ending> {
  const run = new Drive(host, driver);
  // At once, as a step that listens to the same signal is about to throw.
  const stop = (): void => {
    driver.stop();
    run.ending.cancel(new DOMException("the run has stopped here", "AbortError"));
    run.close();
  };
  signal?.addEventListener("abort", stop);
  catchUnhandled();
  wrapTimers();
  watchRaces();
  run.agent = agent.body;
  watchProgress(run);
  void answerStalls(run);
  try {
    const unhandled = new Promise<Ending>((resolve) => {
      run.fail = (error) => {
        // The agent is still running, and must begin nothing more.
        void drain(driver);
        resolve(failure(run, agent, error));
      };
    });
    const ending = signal?.aborted
      ? undefined
      : await Promise.race([callAgent(run, agent), unhandled, driver.halted()]);
    run.fail = undefined;
    if (ending) {
      await driver.finish(ending.outcome);
      run.close(true);
      return ending;
    }
    if (run.fatal) driver.blame(String(run.fatal));
    stop();
    return await driver.release();
  } catch (reason) {
    throw run.fatal ?? (reason instanceof Stopped && signal?.aborted ? signal.reason : reason);
  } finally {
    signal?.removeEventListener("abort", stop);
    driver.stop();
    run.ending.cancel(new DOMException("the run has ended", "AbortError"));
    run.close();
  }
}

/** Returns nothing if the driver has halted. */
async function callAgent(drive: Drive, agent: AnyAgent): Promise<Ending | undefined> {
  try {
    await undoAll(drive);
    const input = read(drive.driver.input()) as never;
    drive.seen.given(input);
    const noteReturn = noteDrive(drive);
    const result = await finishing({ drive, place: new native.Place() }, `the agent ${agent.name}`, () =>
      agent.begin(input),
    );
    noteReturn();
    const outcome = { result: drive.store.encode(result, `the result of ${agent.name}`) };
    return (await hearStragglers(drive)) ? { outcome } : undefined;
  } catch (error) {
    return failure(drive, agent, error);
  }
}

/**
 * Waits for the effects that the agent has given up, and lets Node report any rejection that nothing has handled.
 * Returns false if the driver halts first.
 */
async function hearStragglers(drive: Drive): Promise<boolean> {
  await afterTick();
  if (drive.openEffects.size === 0) return true;
  if (!(await drain(drive.driver))) return false;
  await Promise.all(drive.openEffects);
  await afterTick();
  return true;
}

/** Refuses new calls at once, and waits for the effects that have begun. Returns false if the driver halts first. */
async function drain(driver: Driver): Promise<boolean> {
  try {
    await driver.drain();
    return true;
  } catch {
    return false;
  }
}

function failure(drive: Drive, agent: AnyAgent, error: unknown): Ending {
  const encoded = encodeError(drive.store, error, drive.causes.behind([error]), { listed: agent.settings.errors });
  return { outcome: { error: encoded }, thrown: { error } };
}

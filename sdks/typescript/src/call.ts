/**
 * What every recorded call does: open, do as the driver says, and hand the outcome over in its turn.
 *
 * Once a run has parked or been lost, the calls that were open never settle. The agent is left where it stands, so no
 * `catch` or `finally` can mistake a wait for a failure, and the collector takes what it held. A call that is made
 * after that rejects, as do those that are open when a run ends for good: another run may be waiting for them, through
 * a queue that the two share.
 */

import { setTimeout } from "node:timers/promises";
import { deliverChange } from "./changes/carried.js";
import type { Drive, InAgent } from "./context.js";
import { Stopped, TooLate } from "./errors.js";
import { decodeError, type ErrorClass } from "./failures.js";
import { ownerCheck, REMEDY, type Subject } from "./limiters.js";
import type { Call, Outcome } from "./native.js";
import { afterTick } from "./tick.js";
import { catchUnhandled } from "./unhandled.js";
import { read } from "./values.js";

/** Passes an error on to the agent, unless it is the driver's halt. */
export function unlessStopped(error: unknown): Promise<never> {
  return error instanceof Stopped ? new Promise(() => {}) : Promise.reject(error);
}

/**
 * Makes a call. If the agent gives it up, `work` is cut off from the driver, unless it `isEffect`. A call with a
 * `subject` is refused if that shows it to be another run's, unless it is on record.
 */
export function perform<T>(
  here: InAgent,
  open: () => Call,
  work: (call: Call) => Promise<T>,
  isEffect = false,
  subject?: Subject,
): Promise<T> {
  const { drive, cancellation } = here;
  catchUnhandled();
  if (cancellation?.given) return unlessStopped(cancellation.given.reason);
  const check = subject && ownerCheck(here, subject, isEffect);
  const checked = async (call: Call): Promise<T> => {
    if (!(await call.hasOutcome())) await check?.();
    return work(call);
  };
  let call: Call;
  try {
    call = open();
  } catch (error) {
    return error instanceof Stopped ? drive.closed.then(() => refuseLate(drive, subject)) : Promise.reject(error);
  }
  return new Promise((resolve, reject) => {
    const leave = cancellation?.listen((reason) => {
      call.cancel();
      if (!isEffect) call.close();
      if (!(reason instanceof Stopped)) reject(reason);
    });
    const fail = (error: unknown): void => {
      if (!(error instanceof Stopped)) reject(error);
      else if (!cancellation?.given)
        void drive.closed.then((isFinal) => isFinal && resolve(refuseLate(drive, subject)));
    };
    const end = async (deliver: () => void): Promise<void> => {
      // The agent's other branches run until they wait. Closing the call then lets the next outcome come.
      await afterTick();
      leave?.();
      call.close();
      drive.openCalls--;
      drive.openEffects.delete(closing);
      catchUnhandled();
      deliver();
    };
    drive.openCalls++;
    const closing: Promise<void> = (check ? checked : work)(call).then(
      (value) => end(() => (drive.seen.given(value), resolve(value))),
      (error: unknown) => end(() => fail(error)),
    );
    if (isEffect) drive.openEffects.add(closing);
  });
}

/** So many calls into an ended run are refused at once. Any more may be from a loop that tries again for ever. */
const PROMPT_REFUSALS = 1000;

async function refuseLate(drive: Drive, subject: Subject | undefined): Promise<never> {
  await (++drive.lateCalls <= PROMPT_REFUSALS ? afterTick() : setTimeout(1000, undefined, { ref: false }));
  throw new TooLate(
    `${subject?.name ?? "a call"} has no outcome, as run ${drive.driver.run} has ended or stopped in this process; ` +
      `await it in that run or, if a queue that runs share started it, ${REMEDY}`,
  );
}

/** Returns the result of an outcome, or throws its error. */
export function answer(outcome: Outcome, errors: readonly ErrorClass[] = [], drive?: Drive, cause?: unknown): unknown {
  deliverChange(outcome);
  if (!outcome.error) return read(outcome.result);
  const error = decodeError(outcome.error, errors, cause);
  drive?.causes.mark(error, outcome.error.steps);
  throw error;
}

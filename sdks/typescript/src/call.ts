/**
 * What every recorded call does: open, do as the driver says, and hand the outcome over in its turn.
 *
 * Once a run has parked or been lost, its calls never settle. The agent is left where it stands, so no `catch` or
 * `finally` can mistake a wait for a failure, and the collector takes what it held.
 */

import { setImmediate } from "node:timers";
import type { Drive, InAgent } from "./context.js";
import { Stopped } from "./errors.js";
import { decodeError, type ErrorClass } from "./failures.js";
import type { Call, Outcome } from "./native.js";
import { read } from "./values.js";

/** Passes an error on to the agent, unless it is the driver's halt. */
export function unlessStopped(error: unknown): Promise<never> {
  return error instanceof Stopped ? new Promise(() => {}) : Promise.reject(error);
}

/** Makes a call. If the agent gives it up, `work` is cut off from the driver, unless it `isShielded`. */
export function perform<T>(
  here: InAgent,
  open: () => Call,
  work: (call: Call) => Promise<T>,
  isShielded = false,
): Promise<T> {
  if (here.cancellation?.given) return unlessStopped(here.cancellation.given.reason);
  let call: Call;
  try {
    call = open();
  } catch (error) {
    return unlessStopped(error);
  }
  return new Promise((resolve, reject) => {
    const leave = here.cancellation?.listen((reason) => {
      call.cancel();
      if (!isShielded) call.close();
      if (!(reason instanceof Stopped)) reject(reason);
    });
    // The agent's other branches run until they wait. Closing the call then lets the next outcome come.
    const end = (deliver: () => void): void =>
      void setImmediate(() => {
        leave?.();
        call.close();
        deliver();
      });
    work(call).then(
      (value) => end(() => resolve(value)),
      (error: unknown) => end(() => error instanceof Stopped || reject(error)),
    );
  });
}

/** Returns the result of an outcome, or throws its error. */
export function answer(outcome: Outcome, errors: readonly ErrorClass[] = [], drive?: Drive, cause?: unknown): unknown {
  if (!outcome.error) return read(outcome.result);
  const error = decodeError(outcome.error, errors, cause);
  drive?.causes.mark(error, outcome.error.steps);
  throw error;
}

/**
 * What every recorded call does: open, do as the driver says, and hand the outcome over in its turn.
 *
 * Once a run has parked or been lost, the calls that were open never settle. The agent is left where it stands, so no
 * `catch` or `finally` can mistake a wait for a failure, and the collector takes what it held. A call that is made
 * after that rejects, as do those that are open when a run ends for good: another run may be waiting for them, through
 * a queue that the two share. For the same reason `stuck.ts` rejects a parked call that may hold a slot of a limiter.
 */

import { setTimeout } from "node:timers/promises";
import { awaiters, Traceable } from "./awaiters.js";
import { deliverChange } from "./changes/carried.js";
import type { Drive, InAgent } from "./context.js";
import { Stopped, TooLate, Withdrawn } from "./errors.js";
import { decodeError, type ErrorClass } from "./failures.js";
import { ownerCheck, REMEDY } from "./limiters.js";
import type { Call, Outcome } from "./native.js";
import { checkCall } from "./polling.js";
import { abandon } from "./stuck.js";
import { afterTick } from "./tick.js";
import { catchUnhandled } from "./unhandled.js";
import { read } from "./values.js";
import type { About, Open } from "./work.js";

/** Passes an error on to the agent, unless it is the driver's halt. */
export function unlessStopped(error: unknown): Promise<never> {
  return error instanceof Stopped ? new Promise(() => {}) : Promise.reject(error);
}

/**
 * Makes a call. If the agent gives it up, `work` is cut off from the driver, unless it is an effect. A call with `args`
 * is refused if they show it to be another run's, unless it is on record.
 */
export function perform<T>(
  here: InAgent,
  open: () => Call,
  work: (call: Call, opened: Open) => Promise<T>,
  about: About & { readonly args?: readonly unknown[] } = { kind: "map", name: "a map or a first" },
): Promise<T> {
  const [{ drive, cancellation }, { kind, name, args }] = [here, about];
  const isEffect = kind === "effect" || kind === "approval";
  catchUnhandled();
  if (cancellation?.given) return unlessStopped(cancellation.given.reason);
  const check = args && ownerCheck(here, { name, args }, isEffect);
  let call: Call;
  try {
    call = open();
  } catch (error) {
    return error instanceof Stopped ? drive.closed.then(() => refuseLate(drive, name)) : Promise.reject(error);
  }
  const [awaited, owner] = [new Traceable<T>(), here.work?.heir];
  const giveUp = (): void => cancellation?.cancel(new Withdrawn("nothing waits for it any more"));
  const opened = { kind, name, span: about.span, isQuestion: about.isQuestion, awaited, giveUp, cancellation };
  const polling = checkCall(here, about);
  const checked = async (): Promise<T> => {
    if (polling) await polling;
    if (check && !(await call.hasOutcome())) await check(awaited);
    return work(call, opened);
  };
  const fail = (error: unknown): void => {
    if (!(error instanceof Stopped)) return awaited.settle(() => raise(error));
    void abandon(drive, name, awaited);
    if (cancellation?.given) return;
    void drive.closed.then((isFinal) => isFinal && awaited.settle(() => refuseLate(drive, name)));
  };
  drive.open.add(opened);
  drive.moves++;
  owner?.add(opened);
  const leave = cancellation?.listen((reason) => {
    call.cancel();
    if (!isEffect) call.close();
    owner?.remove(opened);
    fail(reason);
  });
  const end = async (deliver: () => void, hasHalted = false): Promise<void> => {
    // The agent's other branches run until they wait. Closing the call then lets the next outcome come.
    await afterTick();
    leave?.();
    call.close();
    drive.open.delete(opened);
    drive.moves++;
    drive.openEffects.delete(closing);
    owner?.remove(opened, !hasHalted);
    catchUnhandled();
    if (!cancellation?.given) deliver();
  };
  const give = (value: T): T => {
    drive.seen.given(value);
    if (isEffect) owner?.noteEffect(drive.entrants.size > 0 ? awaiters() : []);
    return value;
  };
  const closing: Promise<void> = (check || polling ? checked() : work(call, opened)).then(
    (value) => end(() => awaited.settle(() => give(value))),
    (error: unknown) => end(() => fail(error), error instanceof Stopped),
  );
  if (isEffect) drive.openEffects.add(closing);
  return awaited.promise;
}

function raise(error: unknown): never {
  throw error;
}

/** So many calls into an ended run are refused at once. Any more may be from a loop that tries again for ever. */
const PROMPT_REFUSALS = 1000;

async function refuseLate(drive: Drive, name: string): Promise<never> {
  await (++drive.lateCalls <= PROMPT_REFUSALS ? afterTick() : setTimeout(1000, undefined, { ref: false }));
  throw new TooLate(
    `${name} has no outcome, as run ${drive.driver.run} has ended or stopped in this process; ` +
      `await it in that run or, if a queue that runs share started it, ${REMEDY}`,
  );
}

/** Returns the result of an outcome, or throws its error. */
export function answer(outcome: Outcome, errors: readonly ErrorClass[] = [], drive?: Drive, cause?: unknown): unknown {
  deliverChange(outcome);
  if (!outcome.error) return read(outcome.result, outcome.histories);
  const error = decodeError(outcome.error, errors, cause);
  drive?.causes.mark(error, outcome.error.steps);
  throw error;
}

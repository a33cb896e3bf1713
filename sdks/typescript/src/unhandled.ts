/**
 * Keeping a rejection that nothing handles inside the run whose code made it.
 *
 * Node reports such a rejection in the async context of its promise, which tells whose it is. A listener for
 * `unhandledRejection` will not do: it would turn off Node's default for the program's own rejections, and the
 * program's listener, which often exits, would still hear of ours. So `process.emit` is wrapped, and passes on all but
 * ours.
 */

import { context, InCall } from "./context.js";
import { shared } from "./copies.js";
import { Invalid } from "./errors.js";

type Emit = (this: unknown, event: unknown, ...args: unknown[]) => boolean;

const wrappers = shared("wrappers of emit", () => new WeakSet<Emit>());
const claimed = new WeakSet<object>();

/** Is called again and again, as other packages replace `process.emit` too, and put back what they once found there. */
export function catchUnhandled(): void {
  const emitter = process as unknown as { emit: Emit };
  const { emit } = emitter;
  if (wrappers.has(emit)) return;
  emitter.emit = function (event, ...args) {
    if (event === "unhandledRejection" && claim(args[0], args[1] as object)) return true;
    // Node would warn that a rejection was handled late, though it has never reported that rejection.
    if (event === "rejectionHandled" && claimed.has(args[0] as object)) return true;
    return emit.call(this, event, ...args);
  };
  wrappers.add(emitter.emit);
}

function claim(reason: unknown, promise: object): boolean {
  const where = context.getStore();
  if (!where) return false;
  // What a step or an effect sets going, such as telemetry or a pool that it was the first to use, is the program's own.
  const isInCall = where instanceof InCall;
  // An interruption is routine, and aborts whatever the turn's steps had going.
  if (where.drive.turn && where.drive.ending.given && isAbort(reason)) return (claimed.add(promise), true);
  if (isInCall && (where.drive.ending.given || process.listenerCount("unhandledRejection") > 0)) return false;
  if (promise instanceof Promise) claimed.add(promise);
  if (isInCall && where.isOver) {
    where.drive.host.log(`a promise that ${where.name} left behind was rejected while nothing awaited it`, reason);
    return true;
  }
  const message =
    `a promise in run ${where.drive.driver.run} was rejected while nothing awaited it (${shown(reason)}); ` +
    "await every call, and give those that run together to Promise.all or Promise.allSettled";
  where.drive.unhandled(new Invalid(message, { cause: reason }), isInCall ? undefined : where.turn);
  return true;
}

/** Whether `reason` says that something was aborted, or was caused by that. */
function isAbort(reason: unknown, depth = 8): boolean {
  return reason instanceof Error && (/Abort/.test(reason.name) || (depth > 0 && isAbort(reason.cause, depth - 1)));
}

function shown(reason: unknown): string {
  try {
    return String(reason);
  } catch {
    return "its reason cannot be read";
  }
}

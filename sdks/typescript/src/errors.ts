/** The errors. */

import { recognised, shared } from "./copies.js";

/** One reason why a run is not moving. */
export interface Wait {
  readonly id: string;
  /** `question`, `signal`, `timer`, `child`, `paused`, `doubt`, `diverged`, `held`, `budget`, `breaker`, and more. */
  readonly kind: string;
  readonly name: string;
  readonly seq: number;
  readonly detail: Record<string, unknown>;
}

/** Any error of Onceward's. `code` is a stable name for its cause. */
export class OncewardError extends Error {
  override name = "OncewardError";
  code = "error";
}

/** The input is malformed, is over a limit, or cannot be recorded. */
export class Invalid extends OncewardError {
  override name = "Invalid";
  override code = "invalid";
}

/** The request contradicts what is already recorded. */
export class Conflict extends OncewardError {
  override name = "Conflict";
  override code = "conflict";
}

/** The run or record has been erased. Its id stays taken. */
export class Erased extends Conflict {
  override name = "Erased";
  override code = "erased";
}

/** The conversation has yet to reply to an earlier message, so this one was not sent. */
export class Busy extends Conflict {
  override name = "Busy";
  override code = "busy";
}

/** There is no such run or wait. */
export class NotFound extends OncewardError {
  override name = "NotFound";
  override code = "not_found";
}

/** The API key is missing or not valid, or its bearer may not do this. */
export class Forbidden extends OncewardError {
  override name = "Forbidden";
  override code = "forbidden";
}

/** The effect's `once` key was already used with other arguments. */
export class AlreadyDone extends OncewardError {
  override name = "AlreadyDone";
  override code = "already_done";
}

/** What comes before the person's reason in the message of a `Denied`. The core writes the same words. */
export const BEFORE_REASON = ", who said: ";

/** A person refused to approve the effect. */
export class Denied extends OncewardError {
  override name = "Denied";
  override code = "denied";

  /** Why, if they said. */
  get reason(): string | undefined {
    return this.message.split(BEFORE_REASON).slice(1).join(BEFORE_REASON) || undefined;
  }
}

/** No answer, approval or signal came in time. */
export class Expired extends OncewardError {
  override name = "Expired";
  override code = "expired";
}

/** The effect rests on steps that are older than its loop's `maxAge`, and did not begin. */
export class Stale extends OncewardError {
  override name = "Stale";
  override code = "stale";
}

/** A model's reply was not used. */
export class IncompleteReply extends OncewardError {
  override name = "IncompleteReply";
  override code = "incomplete_reply";
  ending: "cut_off" | "refused" | "broken" = "broken";
  /** The provider's own word for why it ended, if it gave one. */
  finishReason: string | undefined;
  /** As much as it had said. */
  text = "";
}

/** A person cancelled the run, or a later message interrupted the turn. */
export class Cancelled extends OncewardError {
  override name = "Cancelled";
  override code = "cancelled";
}

/** A replay check found that today's code does not do what was recorded. */
export class Diverged extends OncewardError {
  override name = "Diverged";
  override code = "diverged";
}

/** The run has failed and cannot be retried, or failed with an error from another language. */
export class Failed extends OncewardError {
  override name = "Failed";
  override code = "failed";
}

/** What the store holds is not what was written. */
export class Tampered extends OncewardError {
  override name = "Tampered";
  override code = "tampered";
}

/** The store or its notary key cannot be used. Nothing that was acknowledged is lost. */
export class StoreError extends OncewardError {
  override name = "StoreError";
  override code = "store_unavailable";
}

/** The run cannot go on until somebody acts. The message says how to end each of its `waits`. */
export class Waiting extends OncewardError {
  override name = "Waiting";
  override code = "waiting";
  waits: readonly Wait[] = [];
}

/** Thrown by a step or an effect to say that nothing happened, and that it should be called again. */
export class Retry extends Error {
  override name = "Retry";
  /** How long to pause first, in milliseconds. */
  readonly after: number | undefined;

  constructor(message = "", options: ErrorOptions & { after?: number } = {}) {
    super(message, options);
    this.after = options.after;
  }
}

/** The driver has halted, or has withdrawn a call. No agent sees this: its promise just never settles. */
export class Stopped extends Error {}

/** Why the losers of a `first` are given up. Only the signals of their steps show it. */
export class Withdrawn extends Stopped {
  override name = "AbortError";
}

/** Another process has taken the run over, or it has gone to sleep. This one opens it again. */
export class LeaseLost extends Error {}

/** A call has been made in the context of a run that this process no longer drives. Users see an `Invalid`. */
export class TooLate extends Invalid {}

/** A call that was never going to settle has been rejected, as another run may need a slot that it holds. */
export class Released extends TooLate {}

/** The classes that a recorded error can have without being listed. */
export const OWN = {
  OncewardError,
  Invalid,
  Conflict,
  Erased,
  Busy,
  NotFound,
  Forbidden,
  AlreadyDone,
  Denied,
  Expired,
  Stale,
  IncompleteReply,
  Cancelled,
  Diverged,
  Failed,
  Tampered,
  StoreError,
  Waiting,
};

for (const [name, type] of Object.entries({ ...OWN, Retry, Stopped, LeaseLost, TooLate, Released }))
  recognised(type, name);

const ownNames = shared("names of errors", () => new WeakMap<object, keyof typeof OWN>());
for (const [name, type] of Object.entries(OWN)) ownNames.set(type, name as keyof typeof OWN);

/** The name under which `type` is in `OWN`, in whichever copy of this package. */
export function ownName(type: object): keyof typeof OWN | undefined {
  return ownNames.get(type);
}

const BY_CODE = new Map<string, new (message: string) => Error>([
  ...Object.values(OWN).map((type) => [new type().code, type] as const),
  ...["store_corrupt", "unverified", "violation"].map((code) => [code, Tampered] as const),
  ["unauthorized", Forbidden],
  ["stopped", Stopped],
  ["lease_lost", LeaseLost],
]);

/** The error for one of the engine's. */
export function fromCode({ code, message, waits }: { code: string; message: string; waits: Wait[] }): Error {
  const error = Object.assign(new (BY_CODE.get(code) ?? StoreError)(message), { code });
  return error instanceof Waiting ? Object.assign(error, { waits }) : error;
}

/** The terms of an approval. */

import { Invalid } from "./errors.js";
import { type Approving, native } from "./native.js";
import { millis, only, refuse, text } from "./options.js";

/** Has an effect wait for a person, on these terms. Durations are in milliseconds, from when it asks. */
export interface Approval<A extends unknown[] = never> {
  /** Whether this call needs approval. By default, every call does. */
  readonly when?: boolean | ((...args: A) => boolean);
  /** How long people have to answer. After that the call throws `Expired`, and can never be approved. */
  readonly timeout?: number;
  /** When each `run.reminder` event is due. */
  readonly remind?: readonly number[];
  /** The names of the keys that may answer. By default, any key that may answer questions. */
  readonly approvers?: readonly string[];
}

type Rule<A extends unknown[]> = NonNullable<Approval<A>["when"]>;

/** Checks an effect's `approval`, and returns its rule and its terms. */
export function readApproval<A extends unknown[]>(given: Rule<A> | Approval<A>): [Rule<A>, Approving | undefined] {
  if (typeof given === "boolean" || typeof given === "function") return [given, undefined];
  if (typeof given !== "object" || given === null || Array.isArray(given)) {
    refuse("approval", "true, false, a function or an object with its terms", given);
  }
  const names = ["when", "timeout", "remind", "approvers"] as const;
  const { when = true, timeout, remind = [], approvers } = only("an approval", given, names);
  if (typeof when !== "boolean" && typeof when !== "function") refuse("when", "true, false or a function", when);
  if (approvers?.length === 0) {
    throw new Invalid("approvers is empty, so nobody could answer; name some, or leave it out to let anybody");
  }
  const terms = {
    timeout: millis("an approval's timeout", timeout, 1),
    remind: [remind].flat().map((it) => millis("a reminder", it ?? NaN, 1)!),
    approvers: approvers === undefined ? [] : [approvers].flat().map((it) => text("an approver's name", it)),
  };
  native.checkApproval(terms);
  return [when, terms];
}

/** A framework's own approvals, as questions, and what the model is told of a call that was not made. */

import { AlreadyDone, BEFORE_REASON, Denied, Expired } from "./errors.js";
import type { Schema } from "./schema.js";
import { askWithReason } from "./waits.js";

const DENIED = "A person refused this call, and it was not made.";

const BOOLEAN = { type: "boolean" };
const YES_OR_NO = {
  "~standard": {
    version: 1,
    vendor: "onceward",
    validate: (value: unknown) =>
      typeof value === "boolean" ? { value } : { issues: [{ message: "expected true or false" }] },
    jsonSchema: { input: () => BOOLEAN, output: () => BOOLEAN },
  },
} as Schema<boolean>;

/** Asks whether a call of `tool` may be made. If it may not, this throws `Denied`, as an effect's approval does. */
export async function askApproval(tool: string, question: unknown): Promise<void> {
  const { answer, reason } = await askWithReason(tool, question, { schema: YES_OR_NO });
  if (!answer) throw new Denied(`${tool} was denied by a person${reason ? BEFORE_REASON + reason : ""}`);
}

/** What to tell the model in place of a tool's result, if `error` says that the call was not made. */
export function whyNotMade(error: unknown): string | undefined {
  if (error instanceof Denied) return error.reason ? `${DENIED} Their reason: ${error.reason}` : DENIED;
  // A tool that is declared as "none" may have a wait of its own that expires, which is not a late approval.
  const isLate = error instanceof Expired && error.message.endsWith("was not made");
  return isLate || error instanceof AlreadyDone ? error.message : undefined;
}

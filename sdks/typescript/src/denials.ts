/** A framework's own approvals, as questions, and why a person has said no to one. */

import type { Schema } from "./schema.js";
import { askWithReason } from "./waits.js";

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

/** Asks whether a call of `tool` may be made. Returns nothing if it may. */
export async function askApproval(tool: string, question: unknown): Promise<{ reason?: string } | undefined> {
  const { answer, reason } = await askWithReason(tool, question, { schema: YES_OR_NO });
  return answer ? undefined : { reason };
}

/** A framework's own approvals, as questions, and why a person has said no to one. */

import { context } from "./context.js";
import { Stopped } from "./errors.js";
import type { Schema } from "./schema.js";
import { builtin } from "./step.js";
import { ask } from "./waits.js";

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

/** Only so many of the run's latest calls are searched for the question. */
const MOST_CALLS = 1000;

interface View {
  calls: { seq: number; kind: string; name: string; outcome: { result?: unknown } | null }[];
}

interface Entry {
  seq: number;
  kind: string;
  settles: number | null;
  data: { call?: { scope?: string[] }; reason?: string };
}

/** A question gives only its answer, so the reason is read from the journal. */
async function readReason(tool: string, scope: string): Promise<string | undefined> {
  const { drive } = context.getStore()!;
  const [{ store }, { run }] = [drive, drive.driver];
  try {
    const { calls } = await store.sendTagged<View>("describe", { run, calls: MOST_CALLS });
    const denied = calls.filter((it) => it.kind === "question" && it.name === tool && it.outcome?.result === false);
    for (const { seq } of denied.sort((a, b) => b.seq - a.seq)) {
      const from = (at: number): Promise<Entry[]> => store.send("entries", { run, from: at, limit: 100 });
      let page = await from(seq);
      if (page[0]?.data.call?.scope?.at(-1) !== scope) continue;
      for (; page.length > 0; page = await from(page.at(-1)!.seq + 1)) {
        const answer = page.find((it) => it.kind === "question.answered" && it.settles === seq);
        if (answer) return answer.data.reason;
      }
    }
    return undefined;
  } catch (error) {
    // The store's trouble must not be taken for the tool's failure.
    drive.abort(error as Error);
    throw new Stopped();
  }
}

const reasonFor = builtin("denial", readReason, { maxRepeats: Infinity });

/** Asks whether a call of `tool` may be made. Returns nothing if it may. Call it inside the `scope` that it is told of. */
export async function askApproval(
  tool: string,
  question: unknown,
  scope: string,
): Promise<{ reason: string | undefined } | undefined> {
  return (await ask(tool, question, { schema: YES_OR_NO })) ? undefined : { reason: await reasonFor(tool, scope) };
}

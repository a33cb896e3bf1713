/**
 * How a tool's change to its context goes on record: in the same entry as its outcome, so that a crash cannot part them.
 *
 * The result, or the error's data, is written under the tag `changed`. Whoever reads that gets the bare value, so only
 * the call that asks for the change here ever sees it.
 */

import { AsyncLocalStorage } from "node:async_hooks";
import type { Call, Outcome } from "../native.js";
import { Changed, untag } from "../values.js";
import type { Author, Edit } from "./timeline.js";

export interface Change extends Author {
  /** Where it was made. Another run may be given the outcome, under a business key. */
  readonly run: string;
  /** The calls that a resume replays together with it. */
  readonly group?: string;
  readonly edits: readonly Edit[];
}

export function withChange(value: unknown, change: Change | undefined): unknown {
  return change ? new Changed(value, change) : value;
}

/** An ignored argument that watches the others itself, in the place of `ignored.ts`. */
export abstract class Carrier {
  /** What the latest attempt has changed, once it has ended. */
  abstract get change(): Change | undefined;
  /** Whether it has made a change that cannot be recorded. */
  abstract get isRefused(): boolean;
  /** Resolves once `call` has an outcome, or the context has the recorded changes that its tool must see. */
  abstract catchUp(call: Call): Promise<void>;
}

/** Is told of the change that comes with the outcome of a call made inside it. */
export const receiver = new AsyncLocalStorage<(change: Change) => void>();

export function deliverChange({ result, error }: Outcome): void {
  const [receive, text] = [receiver.getStore(), result ?? error.data];
  if (!receive || !text?.includes('"changed"')) return;
  const json = JSON.parse(text) as { $?: unknown; changes?: { attempt?: unknown } };
  // One that Python wrote has another form, and can only have come from another run.
  if (json.$ === "changed" && json.changes?.attempt) receive(untag(json.changes) as Change);
}

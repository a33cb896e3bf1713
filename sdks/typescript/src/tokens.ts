/** Making tokens. */

import { millis, only, refuse, text } from "./options.js";
import { ConversationHandle } from "./replies.js";
import { Run } from "./run.js";
import type { Store } from "./store.js";

/** A run's id, or a handle on a run or a conversation. */
export type TokenSubject = string | Run | Pick<ConversationHandle, "id" | "state">;

export interface TokenOptions {
  /** Some of "read" (replies and the stream), "send" (messages) and "answer" (questions and approvals). */
  readonly can: readonly ("read" | "send" | "answer")[];
  /** For how many milliseconds it lasts. Fifteen minutes by default, and 24 hours at most. */
  readonly expires?: number;
  /** The one question that it can answer. By default, any of the run's own. */
  readonly wait?: string;
  /** The person on whose behalf it answers. A token that can answer needs this. */
  readonly by?: string;
}

export async function makeToken(store: Store, run: TokenSubject, options: TokenOptions): Promise<string> {
  const { can, expires, wait, by } = only("a token", options, ["can", "expires", "wait", "by"]);
  if (can === undefined) refuse("can", 'some of "read", "send" and "answer"', can);
  const request = {
    run: text("a run's id", run instanceof Run || run instanceof ConversationHandle ? run.id : (run as string)),
    can: [can].flat().map((it) => text("what a token can do", it)),
    expires: millis("expires", expires, 1),
    wait: wait === undefined ? undefined : text("a wait's id", wait),
    by: by === undefined ? undefined : text("by", by),
  };
  if (run instanceof ConversationHandle) await run.open();
  return (await store.send<{ token: string }>("token", request)).token;
}

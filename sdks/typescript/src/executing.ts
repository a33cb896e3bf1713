/** What a step or an effect can tell while it executes. */

import { context, InCall } from "./context.js";
import { type Dollars, dollars, price, TOKENS, type Tokens } from "./costs.js";
import { Invalid, Stopped } from "./errors.js";
import { refusal } from "./failures.js";
import { spender } from "./inner.js";
import { Unpriced } from "./invocation.js";
import { amount, only, text } from "./options.js";
import { builtin } from "./step.js";

const emitOnce = builtin("emit", (value: unknown): Promise<void> => emit(value));

/**
 * Adds a chunk to the run's stream, such as a token of a reply.
 *
 * Inside a step or an effect it is done at once, with no wait for the disk. In the agent's own code it is a step, so
 * that a replay does not emit it again.
 *
 * In a step of a turn that has been interrupted, it rejects with an `AbortError`. That need not be handled.
 */
export function emit(value: unknown): Promise<void> {
  const where = context.getStore();
  if (!(where instanceof InCall)) return emitOnce(value);
  const { drive } = where;
  try {
    if (!where.isOver) where.execution?.emit(drive.store.encode(value, "the chunk"));
  } catch (error) {
    // It may be in an emitter's listener, where to throw would end the process.
    if (!(error instanceof Stopped)) throw error;
    drive.ending.cancel(new DOMException("the turn has been interrupted", "AbortError"));
  }
  // An effect must go on to its outcome.
  if (!drive.turn || !drive.ending.given || where.key !== undefined) return Promise.resolve();
  const stopped = Promise.reject(drive.ending.given.reason);
  stopped.catch(() => {});
  return stopped;
}

/** Give `usd` and `tokens`, or a `model` and its tokens, which are priced as by `price`. */
export interface Usage extends Tokens {
  readonly usd?: Dollars;
  readonly tokens?: number;
  readonly model?: string;
}

/** Says what this attempt has really used, which takes the place of its declared `cost`. Several calls add up. */
export function spend(usage: Usage): void {
  const execution = spender();
  if (!execution) {
    throw new Invalid("spend() was called outside a step or an effect, where a replay would count it again");
  }
  const { usd, tokens, model, ...used } = only("spend", usage, ["usd", "tokens", "model", "provider", ...TOKENS]);
  const sum = amount("inputTokens", used.inputTokens ?? 0) + amount("outputTokens", used.outputTokens ?? 0);
  // The tokens count even if their price turns out not to be known.
  execution.spend(undefined, amount("tokens", tokens ?? (model !== undefined || sum ? sum : undefined)));
  if (model !== undefined) {
    execution.noteModel(text("a model's name", model), used.provider, used.inputTokens ?? 0, used.outputTokens ?? 0);
  }
  let paid;
  try {
    paid = usd ?? (model === undefined ? undefined : price(model, used).usd);
  } catch (error) {
    throw new Unpriced(refusal(error));
  }
  if (paid !== undefined) execution.spend(dollars(paid), undefined);
}

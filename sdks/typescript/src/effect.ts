/** Effects, and undoing them in a run that reverts another. */

import { perform } from "./call.js";
import { context, type Drive, inAgent } from "./context.js";
import { Invalid } from "./errors.js";
import { type Body, CALL_OPTIONS, type CallOptions, Definition, type Finding, type Result } from "./invocation.js";
import { native } from "./native.js";
import { callable, millis, only, refuse, text } from "./options.js";
import { read } from "./values.js";

export interface EffectOptions<A extends unknown[], R> extends CallOptions<A> {
  /** For how long the target acts only once on an `effectKey()`. */
  readonly keyed?: number;
  /** Asks the target about a key, and returns `happened(result)`, `notHappened()` or `unknown()`. */
  readonly lookup?: (key: string, ...args: A) => Finding<R> | Promise<Finding<R>>;
  /** Gives a business key, under which only one effect happens in all runs. */
  readonly once?: (...args: A) => string;
  /** Whether a person must first approve the exact arguments. */
  readonly approval?: boolean | ((...args: A) => boolean);
  /** Takes the effect back in a revert. It runs as an effect, and may be one. */
  readonly undo?: (result: R, ...args: A) => unknown;
}

/** It happened, and the agent gets this result. */
export function happened(): Finding<undefined>;
export function happened<T>(result: T): Finding<T>;
export function happened(result?: unknown): Finding {
  return { happened: true, result };
}

/** It did not happen, so it may be attempted again. */
export function notHappened(): Finding<never> {
  return { happened: false };
}

/** There is no telling yet. */
export function unknown(): Finding<never> {
  return { happened: undefined };
}

type Undo = (...args: unknown[]) => unknown;

const effects = new WeakSet<object>();
/** A revert comes before the agent, so it finds an undo by the effect's name, and tells namesakes by their source. */
const undos = new Map<string, Map<string, Undo>>();

/**
 * Guards a function that changes the world, such as a payment or an email.
 *
 * A crash or an undeclared error leaves the effect in doubt. It is then attempted again only as `keyed` or `lookup`
 * allow. With neither, the run waits for a person to settle it.
 */
export function effect<F extends Body>(
  name: string,
  body: F,
  options: EffectOptions<Parameters<F>, Result<F>> = {},
): (...args: Parameters<F>) => Promise<Result<F>> {
  const names = ["keyed", "lookup", "once", "approval", "undo"] as const;
  const { keyed, lookup, once, approval = false, undo } = only("an effect", options, [...CALL_OPTIONS, ...names]);
  for (const [option, given] of Object.entries({ lookup, once, undo }))
    if (given !== undefined) callable(option, given);
  if (typeof approval !== "boolean") callable("approval", approval);
  const declared = { kind: "effect", keyed: millis("keyed", keyed, 1), lookup: !!lookup, undoable: !!undo } as const;
  const definition = new Definition(name, body, options, declared);
  definition.lookup = lookup;
  if (undo) {
    const guarded = (effects.has(undo) ? undo : effect(`undo ${name}`, undo)) as Undo;
    undos.set(name, (undos.get(name) ?? new Map<string, Undo>()).set(`${String(body)} ${String(undo)}`, guarded));
  }
  const guarded = async (...args: Parameters<F>): Promise<Result<F>> => {
    const here = inAgent(name);
    const key = once && text(`the once key of ${name}`, once(...args));
    if (key === "") throw new Invalid(`the once key of ${name} is empty`);
    const asks = typeof approval === "function" ? approval(...args) : approval;
    if (typeof asks !== "boolean") refuse(`the approval of ${name}`, "true or false", asks);
    return (await definition.call(here, args, key || asks ? { once: key, approval: asks } : undefined)) as Result<F>;
  };
  effects.add(guarded);
  return guarded;
}

export async function undoAll(drive: Drive): Promise<void> {
  for (const { place, name, args, outcome } of drive.driver.undos()) {
    const [undo, rival] = undos.get(name)?.values() ?? [];
    const given = read(args);
    if (undo && !rival && Array.isArray(given)) {
      await context.run({ drive, place }, undo, read(outcome.result ?? "null"), ...(given as unknown[]));
    } else {
      const why = rival ? "two effects have that name" : "no effect of that name has an undo";
      const open = () => drive.driver.call(place, new native.Terms({ kind: "effect" }), name, "[]");
      await perform({ drive, place }, open, async (call) => call.diverge(`it cannot be undone: ${why}`));
    }
  }
}

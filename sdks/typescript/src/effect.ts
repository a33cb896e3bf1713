/** Effects, and undoing them in a run that reverts another. */

import { type Approval, readApproval } from "./approvals.js";
import { perform } from "./call.js";
import { context, type Drive, inAgent } from "./context.js";
import { shared } from "./copies.js";
import { withDefaults } from "./defaults.js";
import { Invalid } from "./errors.js";
import { type Body, CALL_OPTIONS, type CallOptions, Definition, type Finding, type Result } from "./invocation.js";
import { type Origin, originOfCaller } from "./namesakes.js";
import { native } from "./native.js";
import { callable, millis, only, refuse, text } from "./options.js";
import { checkedSchema, jsonSchema, type Schema } from "./schema.js";
import { sourceOf } from "./syntax.js";
import { read } from "./values.js";

export interface EffectOptions<A extends unknown[], R> extends CallOptions<A> {
  /** For how long the target acts only once on an `effectKey()`. */
  readonly keyed?: number;
  /** Asks the target about a key, and returns `happened(result)`, `notHappened()` or `unknown()`. */
  readonly lookup?: (key: string, ...args: A) => Finding<R> | Promise<Finding<R>>;
  /** Gives a business key, under which only one effect happens in all runs. */
  readonly once?: (...args: A) => string;
  /** Whether a person must first approve the exact arguments. An object adds a timeout, reminders and approvers. */
  readonly approval?: boolean | ((...args: A) => boolean) | Approval<A>;
  /** The schema of its result. What a person gives when settling a doubt must fit this. */
  readonly returns?: Schema<unknown>;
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

/** Makes the arguments of an undo from the effect's recorded result and arguments. */
export type UndoArguments = (result: unknown, ...args: unknown[]) => unknown[] | Promise<unknown[]>;

interface Undoing extends Origin {
  readonly undoArguments: UndoArguments;
  readonly given: object;
  /** The text of the effect and of its undo. */
  readonly source: string;
  readonly guarded: Undo;
}

const effects = shared("effects", () => new WeakSet<object>());
/** A revert comes before the agent, so it finds an undo by the effect's name. It refuses a name that has several. */
const undos = shared("undos", () => new Map<string, Undoing[]>());

/** Whether `later` is the same undo as `earlier`: reloaded, or defined again for another run or request. */
function replaces(later: Undoing, earlier: Undoing): boolean {
  if (later.given === earlier.given) return true;
  if (later.file !== earlier.file) return false;
  if (later.version !== earlier.version) return true;
  return later.source === earlier.source && (later.moment !== earlier.moment || context.getStore() !== undefined);
}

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
  return adaptedEffect(name, body, options);
}

/** As `effect`. An adapter may record more than a tool's own result, and less than its input. */
export function adaptedEffect<F extends Body>(
  name: string,
  body: F,
  options: EffectOptions<Parameters<F>, Result<F>>,
  undoArguments: UndoArguments = (...recorded) => recorded,
): (...args: Parameters<F>) => Promise<Result<F>> {
  const names = [...CALL_OPTIONS, "keyed", "lookup", "once", "approval", "returns", "undo"] as const;
  const { keyed, lookup, once, approval: asking = false, returns, undo } = only("an effect", options, names);
  for (const [option, given] of Object.entries({ lookup, once, undo }))
    if (given !== undefined) callable(option, given);
  const [approval, approvalTerms] = readApproval(asking);
  if (returns !== undefined) checkedSchema(returns, `the result of ${name}`);
  const declared = {
    kind: "effect",
    keyed: millis("keyed", keyed, 1),
    lookup: !!lookup,
    undoable: !!undo,
    approvalTerms,
  } as const;
  const definition = new Definition(name, body, options, declared, { lookup, returns, mayAsk: approval !== false });
  if (undo) {
    const guarded = (effects.has(undo) ? undo : effect(`undo ${name}`, undo)) as Undo;
    const source = `${sourceOf(body)} ${sourceOf(undo)}`;
    const latest = { ...originOfCaller(), given: undo, source, guarded, undoArguments };
    undos.set(name, [latest, ...(undos.get(name) ?? []).filter((it) => !replaces(latest, it))]);
  }
  const guarded = async function (this: unknown, ...args: Parameters<F>): Promise<Result<F>> {
    const here = inAgent(name);
    // It gets no defaults: a key that changed with one, or with a new parameter, would pay again.
    const key = once && text(`the once key of ${name}`, once.apply(this, args));
    if (key === "") throw new Invalid(`the once key of ${name} is empty`);
    const asks = typeof approval === "function" ? approval.apply(this, withDefaults(body, args)) : approval;
    if (typeof asks !== "boolean") refuse(`the approval of ${name}`, "true or false", asks);
    const schema = returns && jsonSchema(here.drive.store, returns, `the result of ${name}`);
    const more = key || asks || schema ? { once: key, approval: asks, returns: schema } : undefined;
    return (await definition.call(here, this, args, more)) as Result<F>;
  };
  effects.add(guarded);
  return guarded;
}

export async function undoAll(drive: Drive): Promise<void> {
  for (const { place, name, args, outcome } of drive.driver.undos()) {
    const [undo, rival] = undos.get(name) ?? [];
    const given = read(args);
    if (undo && !rival && Array.isArray(given)) {
      const all = await undo.undoArguments(read(outcome.result ?? "null", outcome.histories), ...(given as unknown[]));
      await context.run({ drive, place }, undo.guarded, ...all);
    } else {
      const why = rival ? "two effects have that name" : "no effect of that name has an undo";
      const open = () => drive.driver.call(place, new native.Terms({ kind: "effect" }), name, "[]");
      await perform({ drive, place }, open, async (call) => call.diverge(`it cannot be undone: ${why}`));
    }
  }
}

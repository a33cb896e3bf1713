/**
 * Recording the calls that a framework makes, as its user has declared them.
 *
 * A framework hands an adapter a closure for each call, where `step` and `effect` want one function for all. So each
 * name gets a stand-in that takes the call's input, and runs whichever closure came with it.
 */

import { AsyncLocalStorage } from "node:async_hooks";
import { adaptedEffect, type EffectOptions, type UndoArguments } from "./effect.js";
import { refuse } from "./options.js";
import { step, type StepOptions } from "./step.js";

/** How calls with the arguments `A` are recorded. With "none" they are the agent's own code. */
export type Declaration<A extends unknown[] = never> =
  "step" | "effect" | "none" | { readonly step: StepOptions<A> } | { readonly effect: EffectOptions<A, unknown> };

/**
 * Records one call, which `input` identifies. What `work` returns must be a value that can be recorded. Up to two
 * `ignored` arguments are neither compared nor stored.
 */
export type Recorder = <T>(input: unknown, work: () => T, ...ignored: unknown[]) => Promise<Awaited<T>>;

const doing = new AsyncLocalStorage<() => unknown>();

/** One function for all, so that the recorders of several agents do not count as rivals for a name. */
const standIn = (): unknown => doing.getStore()!();

/** The kind and the options of a declaration. Refuses what is none. */
export function kindOf(name: string, declaration: unknown): [kind: "step" | "effect" | "none", options: object] {
  if (declaration === "none") return [declaration, {}];
  const given = typeof declaration === "string" ? { [declaration]: {} } : declaration;
  const [[kind, options] = [], another] = Object.entries((given ?? {}) as Record<string, unknown>);
  if (another || (kind !== "step" && kind !== "effect"))
    refuse(`the declaration of ${name}`, '"step", "effect", "none", { step: … } or { effect: … }', declaration);
  return [
    kind,
    typeof options === "object" && options ? options : refuse(`the options of ${name}`, "an object", options),
  ];
}

export function recorder(name: string, declaration: Declaration, undoArguments?: UndoArguments): Recorder {
  const [kind, given] = kindOf(name, declaration);
  if (kind === "none") return (async (_, work) => await work()) as Recorder;
  const options = { ...given, ignore: [(given as StepOptions<[]>).ignore ?? [], 1, 2].flat() };
  const declared: (...args: unknown[]) => Promise<unknown> =
    kind === "step" ? step(name, standIn, options) : adaptedEffect(name, standIn, options, undoArguments);
  return ((input, work, ...ignored) => doing.run(work, declared, input, ...ignored)) as Recorder;
}

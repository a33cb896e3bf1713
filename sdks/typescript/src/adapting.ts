/**
 * What the adapters for frameworks share: how tools are declared, and how a model's usage is charged.
 *
 * A framework hands an adapter a closure for each call, where `step` and `effect` want one function for all. So each
 * name gets a stand-in that takes the call's input, and runs whichever closure came with it.
 */

import { AsyncLocalStorage } from "node:async_hooks";
import { context, scope } from "./context.js";
import type { Tokens } from "./costs.js";
import { effect, type EffectOptions } from "./effect.js";
import { Invalid } from "./errors.js";
import { spend } from "./executing.js";
import { Unpriced } from "./invocation.js";
import { refuse } from "./options.js";
import { step, type StepOptions } from "./step.js";

/* eslint-disable @typescript-eslint/no-explicit-any -- Each tool has its own input and result. */

/** How a tool is recorded. Its options' functions get the tool's input. With "none" it is the agent's own code. */
export type ToolDeclaration =
  | "step"
  | "effect"
  | "none"
  | { readonly step: StepOptions<[input: any]> }
  | { readonly effect: EffectOptions<[input: any], any> };

/** By the tools' names. One that is left out is an effect. */
export type ToolDeclarations = Readonly<Record<string, ToolDeclaration>>;

/**
 * Records one call, which `input` identifies. What `work` returns must be a value that can be recorded. `ignored` is
 * what else the framework gives it, and is guarded as an ignored argument is.
 */
export type Recorder = <T>(input: unknown, work: () => T, ignored?: unknown) => Promise<Awaited<T>>;

/** What a model is told when an approval is denied. */
export const DENIED = "A person refused this call, and it was not made.";

const doing = new AsyncLocalStorage<() => unknown>();

/** One function for all, so that the recorders of several agents do not count as rivals for a name. */
const standIn = (): unknown => doing.getStore()!();

export function recorder(name: string, declaration: ToolDeclaration): Recorder {
  if (declaration === "none") return (async (_, work) => await work()) as Recorder;
  const given: unknown = typeof declaration === "string" ? { [declaration]: {} } : declaration;
  const [[kind, options] = [], another] = Object.entries(given ?? {});
  const declare = another ? undefined : kind === "step" ? step : kind === "effect" ? effect : undefined;
  if (!declare)
    refuse(`the declaration of ${name}`, '"step", "effect", "none", { step: … } or { effect: … }', declaration);
  const { ignore = [] } = (options ?? refuse(`the options of ${name}`, "an object", options)) as StepOptions<[]>;
  const declared: (...args: unknown[]) => Promise<unknown> = declare(name, standIn, {
    ...(options as object),
    ignore: [ignore, 1].flat(),
  });
  return ((input, work, ignored) =>
    doing.run(work, declared, input, ...(ignored === undefined ? [] : [ignored]))) as Recorder;
}

/** An agent's tools. */
export class Tools {
  readonly #recorders: Map<string, Recorder>;
  readonly #declared: string[];

  constructor(declared: ToolDeclarations = {}) {
    this.#declared = Object.keys(declared);
    // Now, as an undo is found by its name before the agent starts.
    this.#recorders = new Map(Object.entries(declared).map(([name, it]) => [name, recorder(name, it)]));
  }

  /** Refuses a declaration of a tool that is not among `names`. A misspelt one would lose its approval. */
  check(names: readonly string[]): void {
    const unknown = this.#declared.find((it) => !names.includes(it));
    if (unknown !== undefined)
      throw new Invalid(`the tool ${JSON.stringify(unknown)} is declared, and there is no such tool`);
  }

  /** `id` is the model's. It keeps parallel calls with equal input apart, and may come again later. */
  call<T>(name: string, id: string, input: unknown, work: () => T, ignored?: unknown): Promise<Awaited<T>> {
    const record = this.#recorders.get(name) ?? recorder(name, "effect");
    this.#recorders.set(name, record);
    return scope(`call ${id.slice(0, 100)}`.toWellFormed(), () => record(input, work, ignored));
  }
}

const unpriced = new Set<string>();

/** Charges a reply, from inside its step. */
export function charge(model: string, tokens: Tokens): void {
  try {
    spend({ model, ...tokens });
  } catch (error) {
    if (!(error instanceof Unpriced)) throw error;
    if (unpriced.has(model)) return;
    unpriced.add(model);
    const warning = `the model ${JSON.stringify(model)} has no known price, so its tokens are charged, but only its declared dollars`;
    context.getStore()?.drive.host.log(warning);
  }
}

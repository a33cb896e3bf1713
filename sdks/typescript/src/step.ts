/** Steps. */

import { inAgent, isInsideCall } from "./context.js";
import { type Body, CALL_OPTIONS, type CallOptions, Definition, type Result } from "./invocation.js";
import { choice, only } from "./options.js";

export interface StepOptions<A extends unknown[]> extends CallOptions<A> {
  /** With "keep", a replay takes the recorded result though the arguments have changed. */
  readonly onChange?: "diverge" | "keep";
}

/** Records the outcome of a function that is safe to repeat, such as a model call or a read. */
export function step<F extends Body>(
  name: string,
  body: F,
  options: StepOptions<Parameters<F>> = {},
): (...args: Parameters<F>) => Promise<Result<F>> {
  only("a step", options, [...CALL_OPTIONS, "onChange"]);
  const keep = choice("onChange", options.onChange, ["diverge", "keep"]) === "keep";
  const definition = new Definition(name, body, options, { kind: "step", keep });
  return callerOf(definition) as (...args: Parameters<F>) => Promise<Result<F>>;
}

/** One of Onceward's own steps, which cost nothing and so are never held by a budget. */
export function builtin<F extends Body>(
  name: string,
  body: F,
  options: CallOptions<Parameters<F>> = {},
): (...args: Parameters<F>) => Promise<Result<F>> {
  const definition = new Definition<Parameters<F>>(`onceward.${name}`, body, options, { kind: "step", builtin: true });
  return callerOf(definition) as (...args: Parameters<F>) => Promise<Result<F>>;
}

function callerOf<A extends unknown[]>(definition: Definition<A>): (...args: A) => Promise<unknown> {
  const { name, body, options } = definition;
  return async function (this: unknown, ...args) {
    if (!isInsideCall(name)) return await definition.call(inAgent(name), this, args);
    if (options.cost === undefined) return await body.apply(this, args);
    return await (await definition.enter(this, args)).run(() => body.apply(this, args));
  };
}

/** Steps. */

import { context, inAgent, InCall } from "./context.js";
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
  return async (...args): Promise<Result<F>> =>
    (await (context.getStore() instanceof InCall ? body(...args) : definition.call(inAgent(name), args))) as Result<F>;
}

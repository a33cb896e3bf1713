/** Steps. */

import { context, inAgent, InCall } from "./context.js";
import { CALL_OPTIONS, type CallOptions, Definition } from "./invocation.js";
import { choice, only } from "./options.js";

export interface StepOptions<A extends unknown[]> extends CallOptions<A> {
  /** With "keep", a replay takes the recorded result though the arguments have changed. */
  readonly onChange?: "diverge" | "keep";
}

/** Records the outcome of a function that is safe to repeat, such as a model call or a read. */
export function step<A extends unknown[], R>(
  name: string,
  body: (...args: A) => R,
  options: NoInfer<StepOptions<A>> = {},
): (...args: A) => Promise<Awaited<R>> {
  only("a step", options, [...CALL_OPTIONS, "onChange"]);
  const keep = choice("onChange", options.onChange, ["diverge", "keep"]) === "keep";
  const definition = new Definition(name, body, options, { kind: "step", keep });
  return async (...args): Promise<Awaited<R>> =>
    (await (context.getStore() instanceof InCall ? body(...args) : definition.call(inAgent(name), args))) as Awaited<R>;
}

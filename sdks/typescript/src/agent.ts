/** Agents. */

import { type Budget, budgetText } from "./costs.js";
import type { ErrorClass } from "./failures.js";
import { classes } from "./invocation.js";
import type { Task } from "./native.js";
import { callable, only, refuse, text } from "./options.js";
import type { Store } from "./store.js";

export interface AgentOptions {
  /** Where its runs wait for a worker. A worker that is given this agent takes them from there. */
  readonly queue?: string;
  /** What each of its runs may spend, together with its descendants. */
  readonly budget?: Budget;
  /** The classes that the error of a run which has failed is to be rebuilt as. */
  readonly errors?: readonly ErrorClass[];
}

/** Any agent at all. */
export type AnyAgent = Agent<never, unknown>;

/** The input of an agent, which can be left out if the agent takes none, and then perhaps `Rest`. */
export type Input<I, Rest extends unknown[] = []> = undefined extends I
  ? [input?: I, ...Partial<Rest>]
  : [input: I, ...Partial<Rest>];

/** The last agent that was defined under each name, by which `run` finds children and the targets of hand-offs. */
export const known = new Map<string, AnyAgent>();

/** A function that a `Runtime` can run. */
export class Agent<I, O> {
  /** @internal */
  readonly settings: AgentOptions;

  /** @internal */
  constructor(
    readonly name: string,
    /** Called from another agent, this is a plain part of that agent's run. */
    readonly body: (input: I) => O | Promise<O>,
    settings: AgentOptions,
  ) {
    const { queue, budget, errors } = (this.settings = only("an agent", settings, ["queue", "budget", "errors"]));
    if (queue !== undefined) text("a queue's name", queue);
    if (budget !== undefined) budgetText(budget);
    classes("errors", errors);
  }

  /** The same agent, with other settings for its runs. */
  options(options: AgentOptions): Agent<I, O> {
    return new Agent(this.name, this.body, { ...this.settings, ...options });
  }
}

/**
 * Makes a function runnable by a `Runtime`. On a resume it is called again from the top, so whatever could differ
 * between two executions belongs in a step.
 */
export function agent<I = void, O = void>(
  name: string,
  body: (input: I) => O | Promise<O>,
  options: AgentOptions = {},
): Agent<I, O> {
  const made = new Agent(text("an agent's name", name), callable(`the body of ${name}`, body), options);
  known.set(name, made);
  return made;
}

export function checked(given: AnyAgent): AnyAgent {
  return given instanceof Agent ? given : refuse("an agent", "made by agent(name, body)", given);
}

/** What a run of `agent` is asked for with. */
export function task(store: Store, agent: AnyAgent, input: unknown): Task {
  const { queue, budget } = checked(agent).settings;
  const encoded = store.encode(input, `the input of ${agent.name}`);
  return { agent: agent.name, input: encoded, queue, budget: budget && budgetText(budget) };
}

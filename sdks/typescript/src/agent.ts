/** Agents. */

import { recognised, shared } from "./copies.js";
import { type Budget, budgetText } from "./costs.js";
import { type Filled, markInput, unknownDefault } from "./defaults.js";
import { Invalid } from "./errors.js";
import { markAdded } from "./fields.js";
import { classes, distinct, type ErrorClass, type ErrorClasses } from "./lineage.js";
import type { Task } from "./native.js";
import { callable, only, refuse, text } from "./options.js";
import { noteDefinition } from "./reloads.js";
import { Registry } from "./registry.js";
import type { Store } from "./store.js";

export interface AgentOptions {
  /** Where its runs wait for a worker. A worker that is given this agent takes them from there. */
  readonly queue?: string;
  /** What each of its runs may spend, together with its descendants. */
  readonly budget?: Budget;
  /** The classes that the error of a run which has failed is to be rebuilt as. */
  readonly errors?: ErrorClasses;
}

/** Any agent at all. */
export type AnyAgent = Agent<never, unknown>;

/** The input of an agent, which can be left out if the agent takes none, and then perhaps `Rest`. */
export type Input<I, Rest extends unknown[] = []> = undefined extends I
  ? [input?: I, ...Partial<Rest>]
  : [input: I, ...Partial<Rest>];

const registry = shared("agents", () => new Registry<AnyAgent>());

/**
 * The agent of each name, by which `run` finds children and the targets of hand-offs. A name that two have is left out.
 */
export const known: ReadonlyMap<string, AnyAgent> = registry.unrivalled;

/** The classes that the agents called `name` list for their errors. */
export function errorsOf(name: string): readonly ErrorClass[] {
  return registry.named(name).flatMap((it) => it.settings.errors);
}

/** A function that a `Runtime` can run. */
export class Agent<I, O> {
  /** @internal */
  readonly settings: AgentOptions & { readonly errors: readonly ErrorClass[] };

  /** @internal */
  constructor(
    readonly name: string,
    /** Called from another agent, this is a plain part of that agent's run. */
    readonly body: (input: I) => O | Promise<O>,
    settings: AgentOptions,
  ) {
    const { queue, budget, errors } = only("an agent", settings, ["queue", "budget", "errors"]);
    if (queue !== undefined) text("a queue's name", queue);
    if (budget !== undefined) budgetText(budget);
    this.settings = { ...settings, errors: distinct(name, classes("errors", errors)) };
  }

  /** The same agent, with other settings for its runs. */
  options(options: AgentOptions): Agent<I, O> {
    return new Agent(this.name, this.body, { ...this.settings, ...options });
  }

  /** @internal `input` as it goes on record, with the defaults that the agent will take. */
  filled(input: unknown): Filled {
    return markInput(this.body, input);
  }

  /** @internal What a run of it does. */
  begin(input: I): O | Promise<O> {
    return this.body.call(undefined, input);
  }
}

recognised(Agent, "Agent");

/**
 * Makes a function runnable by a `Runtime`. On a resume it is called again from the top, so whatever could differ
 * between two executions belongs in a step.
 */
export function agent<I = void, O = void>(
  name: string,
  body: (input: I) => O | Promise<O>,
  options: AgentOptions = {},
): Agent<I, O> {
  return define(new Agent(text("an agent's name", name), callable(`the body of ${name}`, body), options));
}

/** Notes that the program has just defined an agent. */
export function define<A extends AnyAgent>(made: A): A {
  registry.define(made);
  noteDefinition(made);
  return made;
}

export function checked(given: AnyAgent): AnyAgent {
  return given instanceof Agent ? given : refuse("an agent", "made by agent(name, body)", given);
}

/** What a run of `agent` is asked for with. Its input has the defaults that the agent will take. */
export function task(store: Store, agent: AnyAgent, input: unknown): Task {
  const { queue, budget } = checked(agent).settings;
  registry.noteStore(agent, store);
  const encoded = store.encode(agent.filled(markAdded(input)).args[0], `the input of ${agent.name}`);
  return { agent: agent.name, input: encoded, queue, budget: budget && budgetText(budget) };
}

/** Why a run of `agent` could do something else once a worker takes it than what is being asked for now. */
export function riskOfQueueing(store: Store, agent: AnyAgent, input: unknown, isChild = false): string | undefined {
  const { unknown } = agent.filled(input);
  return (
    registry.clash(store, agent, isChild) ?? (unknown && unknownDefault(agent.name, unknown, "while the run is queued"))
  );
}

/** The same as `task`, for a run that is left to a worker. */
export function queuedTask(store: Store, agent: AnyAgent, input: unknown): Task {
  const risk = riskOfQueueing(store, checked(agent), input);
  if (risk) throw new Invalid(risk);
  return task(store, agent, input);
}

/** Refuses to let a worker take runs for `agent` if they may be meant for another agent of its name. */
export function refuseNamesakes(store: Store, agent: AnyAgent): void {
  const clash = registry.clash(store, checked(agent), false);
  if (clash) throw new Invalid(clash);
}

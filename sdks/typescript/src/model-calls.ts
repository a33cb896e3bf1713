/**
 * Calls to models, as every adapter makes them.
 *
 *     const calls = new ModelCalls("model", {});
 *     const reply = await calls.call(body, async () => {
 *       const reply = await send(body);
 *       answered("chat", body, reply);
 *       return reply;
 *     }, { model: body.model, maxOutputTokens: body.max_tokens });
 *
 * The core has the rules: what is reserved and charged, what is refused, and which replies are complete. The shapes of
 * requests and replies that it reads are described in `crates/onceward/src/model`, with their fields in snake case.
 */

import { AsyncLocalStorage } from "node:async_hooks";
import { context, InCall } from "./context.js";
import { effect, type EffectOptions } from "./effect.js";
import { IncompleteReply, Invalid } from "./errors.js";
import { type Inner, spender } from "./inner.js";
import { Definition, REQUEST } from "./invocation.js";
import { refuse } from "./options.js";
import { step, type StepOptions } from "./step.js";

export type Api = "chat" | "responses" | "anthropic" | "neutral";
export type Ending = "complete" | "paused" | "cut_off" | "refused";

/** The options of a model's steps. Requests in which the provider acts on the world must be effects. */
export type ModelDeclaration<I> =
  StepOptions<[input: I]> | "effect" | { readonly effect: EffectOptions<[input: I], unknown> };

/** What is known of a request before it is sent. Its ceiling is worked out from this and the call's input. */
export interface Request {
  readonly model: string | undefined;
  readonly provider?: string | undefined;
  readonly maxOutputTokens?: number | undefined;
  /** How much is sent besides the call's input. */
  readonly moreBytes?: number;
  /** What in it makes the provider act on the world, such as "the hosted MCP server bank". */
  readonly acts?: string | undefined;
  /** Whether it offers the provider's tool that makes images. */
  readonly makesImages?: boolean;
}

interface Asking {
  readonly request: Request;
  readonly work: () => unknown;
  readonly isStored: boolean;
}

const asking = new AsyncLocalStorage<Asking>();

/** One function for all, so that the models of several agents do not count as rivals for a name. */
const standIn = async (): Promise<unknown> => {
  try {
    return await asking.getStore()!.work();
  } catch (error) {
    freeIfTurnedDown(error);
    throw error;
  }
};

function described(): string {
  const { model, provider, maxOutputTokens, moreBytes, acts, makesImages } = asking.getStore()!.request;
  return asJson({
    model,
    provider,
    max_output_tokens: maxOutputTokens,
    more_bytes: moreBytes,
    acts,
    makes_images: makesImages,
  });
}

/** The requests that are recorded under one name. Inside a user's own call they are only reserved for and charged. */
export class ModelCalls<I = unknown> {
  readonly #record: (input: I) => Promise<unknown>;
  readonly #inner: Definition<[I]>;
  readonly #isStored: boolean;

  constructor(name: string, declaration: ModelDeclaration<I> = {}) {
    const given = declaration === "effect" ? { effect: {} } : declaration;
    if (typeof given !== "object" || given === null) refuse("model", 'the options of a step, or "effect"', given);
    const declared = "effect" in given ? given.effect : given;
    const body: (input: I) => Promise<unknown> = standIn;
    const options = { ...declared, [REQUEST]: described };
    this.#record = "effect" in given ? effect(name, body, options) : step(name, body, options);
    const { cost } = declared;
    this.#inner = new Definition(
      name,
      body,
      { ...(cost !== undefined && { cost }), [REQUEST]: described },
      { kind: "step" },
    );
    this.#isStored = !declared.ignore?.length;
  }

  /** `work` sends the request, tells `answered` what came back, and returns a value that can be recorded. */
  call<T>(input: I, work: () => T, request: Request): Promise<Awaited<T>> {
    const where = context.getStore();
    const make = async (): Promise<unknown> =>
      where instanceof InCall ? (await this.#inner.enter(undefined, [input])).run(standIn) : this.#record(input);
    return asking.run({ request, work, isStored: this.#isStored }, make) as Promise<Awaited<T>>;
  }

  /** Begins a request inside a user's own call, of which an adapter is only told when it begins and when it ends. */
  async observe(input: I, request: Request): Promise<Observed> {
    const enter = (): Promise<Inner> => this.#inner.enter(undefined, [input]);
    const inner = await asking.run({ request, work: enter, isStored: false }, enter);
    return {
      answered: (...answer) => inner.run(() => answered(...answer)),
      failed: (error) => inner.run(() => freeIfTurnedDown(error)),
    };
  }
}

export interface Observed {
  answered(...answer: Parameters<typeof answered>): Promise<Ending>;
  failed(error: unknown): Promise<void>;
}

/** Whether an adapter is already recording and charging the request that is being made. */
export function isInModelCall(): boolean {
  return asking.getStore() !== undefined;
}

/** Whether the request that is being made is part of an effect, so that the client must not retry it by itself. */
export function isEffect(): boolean {
  const where = context.getStore();
  return where instanceof InCall && where.key !== undefined;
}

/** A request that the provider turns down is not billed, so its ceiling is given back. */
function freeIfTurnedDown(error: unknown): void {
  const { status, statusCode = status } = Object(error) as { status?: unknown; statusCode?: unknown };
  if (typeof statusCode === "number" && statusCode >= 400) spender()?.spend("0", 0);
}

export interface Answering {
  /** All the events of its stream, in place of the reply. */
  readonly events?: readonly unknown[];
  readonly provider?: string | undefined;
  /** Whether its text will be taken as an answer or a summary, by code that does not look at why it ended. */
  readonly whole?: boolean;
}

/** Charges a reply and records what was said. Throws `IncompleteReply` if the reply must not be used. */
export function answered(api: Api, request: unknown, reply: unknown, options: Answering = {}): Ending {
  const execution = spender();
  if (!execution)
    throw new Invalid("a model cannot be called from a lookup or outside a step, where it could not be charged");
  const isStored = asking.getStore()?.isStored ?? false;
  const reading = JSON.parse(execution.answered(asJson({ api, request, reply, ...options }), isStored)) as {
    ending: IncompleteReply["ending"];
    objection: string | null;
    finish_reason: string | null;
    text: string;
  };
  if (reading.objection === null) return reading.ending as Ending;
  const { ending, finish_reason, text } = reading;
  throw Object.assign(new IncompleteReply(reading.objection), {
    ending,
    finishReason: finish_reason ?? undefined,
    text,
  });
}

/** JSON that is strictly valid, whatever big integers and halves of surrogate pairs are in `value`. */
function asJson(value: unknown): string {
  return JSON.stringify(value, (_, it: unknown) =>
    typeof it === "string" ? it.toWellFormed() : typeof it === "bigint" ? String(it) : it,
  );
}

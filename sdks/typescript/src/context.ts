/** Where in a run the current code is. */

import { AsyncLocalStorage } from "node:async_hooks";
import { framesInBody } from "./awaiters.js";
import { recognised, shared } from "./copies.js";
import { Invalid, Released, TooLate } from "./errors.js";
import { Causes } from "./failures.js";
import { checkKeyOwner, REMEDY } from "./limiters.js";
import type { Call, Driver, Execution, Message, Place } from "./native.js";
import { callable, refuse, text } from "./options.js";
import { Entrants } from "./races.js";
import { Seen } from "./seen.js";
import type { Store } from "./store.js";
import { Unrecorded } from "./unrecorded.js";
import type { Open, Work } from "./work.js";

/** Is told of trouble that has nobody to be thrown at. */
export type Log = (message: string, error?: unknown) => void;

/** An agent. */
export interface Named {
  readonly name: string;
}

/** Whoever drives a run. */
export interface Host {
  readonly store: Store;
  readonly log: Log;
  /** Has the run's descendants driven too, among them those of `agent`. */
  driveDescendants?(agent?: Named): void;
  /** Notes the agent that the run is being handed to. */
  introduce?(agent: Named): void;
}

/** Gives up some calls, as an `AbortSignal` would, but the newest first: a call goes before the map that it is in. */
export class Cancellation {
  #given: { reason: unknown } | undefined;
  readonly #listeners = new Set<(reason: unknown) => void>();

  /** It is also given when `outer` is, or when `signal` aborts. `origin` is the stack of the code that gave that. */
  constructor(
    readonly outer?: Cancellation,
    readonly signal?: AbortSignal,
    readonly origin: NodeJS.CallSite[] = [],
  ) {}

  get given(): { reason: unknown } | undefined {
    return this.#given ?? this.outer?.given ?? (this.signal?.aborted ? { reason: this.signal.reason } : undefined);
  }

  /** Returns the way to stop listening. */
  listen(listener: (reason: unknown) => void): () => void {
    const { given } = this;
    if (given) return (listener(given.reason), () => {});
    this.#listeners.add(listener);
    this.signal?.addEventListener("abort", this.#abort);
    const leave = this.outer?.listen(listener);
    return () => {
      leave?.();
      this.#listeners.delete(listener);
      if (this.#listeners.size === 0) this.signal?.removeEventListener("abort", this.#abort);
    };
  }

  readonly #abort = (): void => this.cancel(this.signal?.reason);

  readonly cancel = (reason: unknown): void => {
    if (this.#given ?? this.outer?.given) return;
    this.#given = { reason };
    for (const listener of [...this.#listeners].reverse()) listener(reason);
  };
}

/** One process's lease on one run. */
export class Drive {
  readonly store: Store;
  readonly causes = new Causes();
  /** Aborts the steps and lookups that are still executing when the drive ends. */
  readonly ending = new Cancellation();
  readonly seen = new Seen();
  /** Of the calls that are open, the effects. Each promise resolves when its effect has been closed. */
  readonly openEffects = new Set<Promise<void>>();
  /** The calls and timers that are open. */
  readonly open = new Set<Open>();
  /** How often a call has been opened or closed. */
  moves = 0;
  readonly entrants = new Entrants();
  /** What the agent's own code has started besides its calls. */
  readonly unrecorded = new Unrecorded();
  /** The agent's function. A graph has none. */
  agent: object | undefined;
  /** In a conversation, the latest turn. */
  turn: OpenTurn | undefined;
  /** How many of the open calls are held back because they may be another run's. */
  heldCalls = 0;
  /** How many calls have been refused because they came after the end. */
  lateCalls = 0;
  fatal: Error | undefined;
  /** In a graph, the name of the task that is running. */
  task: () => string = () => "";
  /** Ends the run with an error. If there is no agent whose place that could take, the run is only stopped. */
  fail: ((error: Error) => void) | undefined = (error) => this.abort(error);
  /** Resolves once nothing that the run's code does can be recorded, with whether the run has ended for good. */
  readonly closed: Promise<boolean>;
  #close!: (hasFinished: boolean) => void;

  constructor(
    readonly host: Host,
    readonly driver: Driver,
  ) {
    this.store = host.store;
    this.closed = new Promise((resolve) => (this.#close = resolve));
  }

  close(hasFinished = false): void {
    this.#close(hasFinished);
  }

  /** Fails the run, or only a conversation's `turn`, for a rejection that nothing has handled. Later, it logs that. */
  unhandled(error: Error, turn = this.turn): void {
    if (error.cause instanceof Released) return;
    if (turn && !this.ending.given) return turn.isOver ? this.host.log(error.message, error.cause) : turn.fail(error);
    if (this.fail && !this.ending.given) return this.fail(error);
    void this.closed.then((hasFinished) => {
      // A run that has only stopped will make that call on its next drive.
      if (hasFinished || !(error.cause instanceof TooLate)) this.host.log(error.message, error.cause);
    });
  }

  /** Stops the run with an error for its caller, which the agent cannot catch. */
  abort(error: Error): void {
    this.fatal ??= error;
    this.driver.stop();
  }

  /** Stops the run for a fault in its code. A framework may swallow what this throws, and the run is stopped still. */
  refuse(why: string): never {
    const refused = new Invalid(why);
    this.abort(refused);
    throw refused;
  }
}

/** A turn of a conversation. */
export interface OpenTurn {
  readonly unanswered: readonly unknown[];
  readonly leftBehind: Message["leftBehind"];
  isOver: boolean;
  /** Ends it with an error. */
  readonly fail: (error: unknown) => void;
}

/** A turn of a loop, an item of a map or a branch of a `first`. Once it has ended, it is never replayed. */
export interface Unit {
  readonly outer: Unit | undefined;
  readonly code: UnitCode;
  /** Which item or branch it is. */
  readonly index?: number;
}

/** What the turns of one loop, or the items of one map, have in common. */
export interface UnitCode {
  readonly body: object;
  readonly what: string;
  /** What to do with a context that tools change in it. */
  readonly remedy: string;
  /** Whether it is a branch of a `first`. */
  readonly isRace?: boolean;
}

export interface InAgent {
  readonly drive: Drive;
  readonly place: Place;
  readonly cancellation?: Cancellation;
  /** Whether `bind` has put the code here, so that it cannot have inherited another's context. */
  readonly isTied?: boolean;
  /** Whether it is in one of several items of a map. */
  readonly isItem?: boolean;
  readonly unit?: Unit;
  readonly turn?: OpenTurn;
  /** The open calls of the innermost agent, turn or item. */
  readonly work?: Work;
}

/** Inside one attempt of a step or an effect. Only an effect has a key, and a lookup has no call. */
export class InCall {
  isOver = false;
  #controller: AbortController | undefined;
  /** A lookup has none. It outlasts the attempt, as what that goes on to spend still counts. */
  readonly execution: Execution | undefined;
  #memoryWrites: Map<string, MemoryWrites> | undefined;

  constructor(
    readonly drive: Drive,
    readonly name: string,
    readonly key?: string,
    call?: Call,
  ) {
    this.execution = call?.execution();
  }

  get controller(): AbortController {
    return (this.#controller ??= new AbortController());
  }

  /** Notes a write to a key of memory, and returns what this attempt had done to that key before. */
  noteMemoryWrite(namespace: readonly string[], key: string, isUpdate: boolean): MemoryWrites {
    const [name, all] = [JSON.stringify([...namespace, key]), (this.#memoryWrites ??= new Map<string, MemoryWrites>())];
    const before = all.get(name) ?? { earlier: 0, hasOverwritten: false };
    all.set(name, isUpdate ? { ...before, earlier: before.earlier + 1 } : { ...before, hasOverwritten: true });
    return before;
  }
}

/** How often an attempt of an effect has updated a key of memory, and whether it has put or deleted it. */
interface MemoryWrites {
  readonly earlier: number;
  readonly hasOverwritten: boolean;
}

recognised(InCall, "InCall");

export const context = shared("context", () => new AsyncLocalStorage<InAgent | InCall | undefined>());

function refuseIfOver(where: InCall, name: string): void {
  if (!where.isOver) return;
  throw new TooLate(
    `${name} was called in the context of ${where.name}, which has ended; await it there or, if a queue that is ` +
      `shared started it, ${REMEDY}`,
  );
}

/** Whether the step `name` is being called from inside a step or an effect, where it is a plain function. */
export function isInsideCall(name: string): boolean {
  const where = context.getStore();
  if (!(where instanceof InCall)) return false;
  refuseIfOver(where, name);
  return true;
}

/** Where `name` is being called from, which must be an agent's own code. The call can be given up by itself. */
export function inAgent(name: string): InAgent {
  const where = context.getStore();
  if (where === undefined) {
    throw new Invalid(
      `${name} was called outside a run, where it would not be durable; call it from an agent that a Runtime runs`,
    );
  }
  if (where instanceof InCall) {
    refuseIfOver(where, name);
    throw new Invalid(`${name} was called inside ${where.name}, where it cannot be recorded; call it from the agent`);
  }
  return { ...where, cancellation: new Cancellation(where.cancellation) };
}

/** Stops the run if `action`, which is not recorded, is being called from an agent's own code. */
export function refuseInAgent(action: string, remedy = "call it inside an effect"): void {
  const where = context.getStore();
  if (where === undefined || where instanceof InCall || where.drive.ending.given) return;
  // An agent that caught the error would go on as if it had been done.
  where.drive.refuse(`${action} was called in an agent's own code, where each replay would repeat it; ${remedy}`);
}

/**
 * Counts the calls that `body` makes apart from all others.
 *
 * Identical calls are told apart by their order. Code that awaits unrecorded things has no dependable order, so each
 * such branch needs a scope of its own in order to make them.
 */
export function scope<T>(name: string, body: () => T): T {
  callable("a scope's body", body);
  if (context.getStore() instanceof InCall) return body();
  const here = inAgent("scope");
  return context.run({ ...here, place: scopeIn(here.place, text("a scope's name", name)) }, body);
}

const scopes = shared("scopes", () => new WeakMap<Place, Map<string, Place>>());

/** Two blocks with one name get the same object, by which the calls in them are checked for namesakes. */
function scopeIn(place: Place, name: string): Place {
  const known = scopes.get(place) ?? new Map<string, Place>();
  if (!known.has(name)) scopes.set(place, known.set(name, place.scope(name)));
  return known.get(name)!;
}

/**
 * Ties `body` to the current run, or to the current step or effect, wherever it is later called from. Use it for each
 * job that you give to a rate limiter or a queue, and for an emitter's listener.
 */
export function bind<A extends unknown[], R>(body: (...args: A) => R): (...args: A) => R {
  const where = context.getStore() ?? inAgent("bind");
  callable("what is bound", body);
  const tied = where instanceof InCall ? where : { ...where, isTied: true };
  // All stores are restored, as a framework may keep its own position in one.
  const restore = AsyncLocalStorage.snapshot();
  return (...args) => restore(() => context.run(tied, body, ...args));
}

/**
 * Gives up the calls that `body` is making when `signal` aborts. They reject with its reason, and that is recorded. An
 * effect that has begun still goes on to its outcome.
 */
export async function withSignal<T>(signal: AbortSignal, body: () => T): Promise<Awaited<T>> {
  if (!(signal instanceof AbortSignal)) refuse("signal", "an AbortSignal", signal);
  const here = inAgent("withSignal");
  signal.throwIfAborted();
  return await context.run(
    { ...here, cancellation: new Cancellation(here.cancellation, signal, framesInBody()) },
    body,
  );
}

/** The current effect's random key, which is the same on every attempt. Send it as the idempotency key. */
export function effectKey(): string {
  const where = context.getStore();
  if (!(where instanceof InCall) || where.key === undefined) {
    throw new Invalid("effectKey() was called outside an effect");
  }
  refuseIfOver(where, "effectKey()");
  checkKeyOwner(where.drive);
  return where.key;
}

/** Aborts when the current attempt has timed out or, in a step, when nobody wants it any more. Pass it to `fetch`. */
export function abortSignal(): AbortSignal {
  const where = context.getStore();
  if (where instanceof InCall) return where.controller.signal;
  throw new Invalid("abortSignal() was called outside a step or an effect");
}

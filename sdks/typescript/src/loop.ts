/** Loops. */

import { answer, perform } from "./call.js";
import { Captured } from "./captured.js";
import { context, type InAgent, inAgent, InCall } from "./context.js";
import { Invalid, Stopped } from "./errors.js";
import { encodeError, refusal } from "./failures.js";
import { type Call, type Loop, native, type Next, type Turn } from "./native.js";
import { callable, choice, millis, only, text } from "./options.js";
import type { Schema } from "./schema.js";
import { adviceOn, States } from "./states.js";
import { read } from "./values.js";
import { finishing } from "./work.js";

/** What a turn returns to end its loop. */
export class Done<T> {
  // Keeps a state that has a `result` from passing for this.
  declare private readonly isDone: true;

  constructor(readonly result: T) {}
}

/** Ends the loop with `result`. */
export function done(): Done<undefined>;
export function done<T>(result: T): Done<T>;
export function done(result?: unknown): Done<unknown> {
  return new Done(result);
}

const REMEDY = "keep it in the loop's state, or make it inside the turn";

type ResultOf<R> = R extends Done<infer T> ? T : never;

export interface LoopOptions<S> {
  /** What the loop is recorded as: "loop" by default. */
  readonly name?: string;
  /** A state that breaks this throws `Invalid` and is never stored. Missing fields get its defaults. */
  readonly schema?: Schema<unknown>;
  /** The version of the state. Raise it when a deploy changes the state's shape or its first value. */
  readonly version?: number;
  /** Makes today's state from an older checkpoint's. */
  readonly upgrade?: (old: unknown, version: number) => S | Promise<S>;
  /**
   * On each resume, before the next turn that has begun no effect, this reads the world and returns the state as it
   * really is. If that differs, the turn starts again. If it throws, the run waits.
   */
  readonly reconcile?: (state: S) => S | Promise<S>;
  /** With "park", a difference also pauses the run. */
  readonly onDiscrepancy?: "restart" | "park";
  /** A new effect that rests on steps of its turn which are older than this, in milliseconds, throws `Stale`. */
  readonly maxAge?: number;
}

/**
 * Calls `turn(state)` until it returns `done(result)`, checkpointing each state that it returns.
 *
 * A resumed run starts at the last checkpoint, and replays only what came after it. The first state gives the type of
 * all, so say where that is wider than it looks: `null as string | null`.
 */
export async function loop<S, R extends S | Done<unknown>>(
  turn: (state: S) => R | Promise<R>,
  state: S,
  options: NoInfer<LoopOptions<S>> = {},
): Promise<ResultOf<R>> {
  const here = inAgent("loop");
  const turns = new Turns(here, callable("a turn", turn), options);
  new Captured(turn).refuseChanges(here.drive, `a turn of ${turns.name}`, REMEDY);
  const first = turns.states.first(state);
  // Nothing is awaited before the call is open, or its place among its siblings would depend on the schema.
  const terms = new native.Terms({ kind: "loop", upgradeTo: options.upgrade && turns.loop.version });
  const checked = options.schema?.["~standard"].validate(read(first));
  if (checked instanceof Promise ? (await checked).issues : checked?.issues) await turns.states.write(state);
  const open = (): Call => here.drive.driver.call(here.place, terms, turns.name, first);
  const take = async (call: Call): Promise<ResultOf<R>> => {
    try {
      return (await turns.take(call)) as ResultOf<R>;
    } catch (error) {
      if (!(error instanceof Stopped)) await call.raising();
      throw error;
    }
  };
  return perform(here, open, take, { kind: "loop", name: turns.name });
}

class Turns<S> {
  readonly name: string;
  readonly states: States<S>;
  readonly loop: Loop;

  constructor(
    readonly here: InAgent,
    readonly turn: (state: S) => unknown,
    readonly options: LoopOptions<S>,
  ) {
    only("a loop", options, ["name", "schema", "version", "upgrade", "reconcile", "onDiscrepancy", "maxAge"]);
    const { reconcile } = options;
    this.name = text("a loop's name", options.name ?? "loop");
    this.states = new States(here.drive.store, this.name, options);
    this.loop = {
      ...this.states.declared,
      reconciles: reconcile !== undefined && !!callable("reconcile", reconcile),
      pauses: choice("onDiscrepancy", options.onDiscrepancy, ["restart", "park"]) === "park",
      maxAge: millis("maxAge", options.maxAge, 1),
    };
    if (this.loop.pauses && !reconcile) throw new Invalid('onDiscrepancy can be "park" only with a reconcile');
  }

  async take(call: Call): Promise<unknown> {
    let [next, isTrusted] = [await call.openLoop(this.loop), false];
    const code = { body: this.turn, what: `a turn of ${this.name}`, remedy: REMEDY };
    while (next.turn) {
      const state = await this.#read(call, next.turn, isTrusted);
      if (next.turn.reconciles) {
        next = await this.#observe(call, state);
        continue;
      }
      isTrusted = true;
      this.here.drive.seen.given(state);
      const inTurn = { ...this.here, place: next.turn.place, unit: { outer: this.here.unit, code } };
      const flow = await finishing(inTurn, code.what, () => this.turn.call(undefined, state));
      if (flow === undefined && state !== undefined) {
        throw new Invalid(`a turn of ${this.name} returned nothing; return the next state, or done(result)`);
      }
      next = await (flow instanceof Done
        ? call.finishLoop(this.here.drive.store.encode(flow.result, `the result of ${this.name}`))
        : this.states.write(flow).then(({ text, histories }) => call.checkpoint(text, this.loop, histories)));
    }
    return answer(next.outcome!, [], this.here.drive);
  }

  async #read(call: Call, turn: Turn, isTrusted: boolean): Promise<S> {
    if (this.states.needsUpgrade(turn)) return this.states.upgraded(turn);
    try {
      return await this.states.read(turn, isTrusted);
    } catch (error) {
      return call.diverge(`${refusal(error)}; ${adviceOn(turn, "loop")}`);
    }
  }

  async #observe(call: Call, state: S): Promise<Next> {
    const { drive } = this.here;
    const believed = drive.store.encode(state, this.states.what);
    let observed;
    try {
      const found = await context.run(new InCall(drive, "reconcile"), () => this.options.reconcile?.(state));
      if (found === undefined && state !== undefined) throw new Invalid("reconcile must return the state");
      observed = drive.store.encode(await this.states.copy(found), this.states.what);
    } catch (trouble) {
      const { name, message } = encodeError(drive.store, trouble);
      return call.unobserved(`${name}: ${message}`);
    }
    return call.observed(believed, observed, this.loop);
  }
}

/**
 * Finishing what an agent, a turn or an item has left open, before its ending is recorded.
 *
 * `orders.forEach(async (it) => mail(await look(it)))` returns at once, and in plain Node the mails still go out. So
 * the ending waits for the calls that are open, and for those that they lead to. The exceptions:
 *
 * - The loser of a race is given up at its next step or wait. If it has made an effect, its steps are finished first.
 * - If a step's error fails the run and nothing is half done, the rest is left to the retry.
 * - A timer that looks like a timeout which was never cleared is not waited for.
 * - The code's own `fetch`, interval or the like may lead to a call too. `unrecorded.ts` says how long to wait.
 * - What shows no sign of ending, or may have lost a race that cannot be traced, is an error that names it.
 *
 * Each decision is made between two outcomes, from what the agent has been given so far, so a replay makes the same
 * one. Only the limits on a step that may be hung, and on what is not recorded, go by the clock.
 */

import { setInterval } from "node:timers";
import { scheduler } from "node:timers/promises";
import { callBody, reachesBody, type Trace, type Traceable } from "./awaiters.js";
import { type Cancellation, context, type InAgent } from "./context.js";
import { Invalid } from "./errors.js";
import { isOurs, scriptOf } from "./frames.js";
import { afterMicrotasks, afterTick, POLL_MS } from "./tick.js";
import { REQUEST_MS, type Started } from "./unrecorded.js";

/** What a call is, as far as its ending cares. A `timer` is one of Node's, and a `message` goes to another run. */
export type Kind = "step" | "effect" | "approval" | "message" | "wait" | "timer" | "map" | "loop";

export interface About {
  readonly kind: Kind;
  readonly name: string;
  /** For how many milliseconds it pauses, if it is a timer or a sleep. */
  readonly span?: number;
  readonly isQuestion?: boolean;
}

/** A call or a timer that has no outcome yet. */
export interface Open extends About {
  readonly awaited: Traceable<unknown>;
  /** Withdraws it. A timer has none, as cleanup code and shared queues depend on its firing. */
  readonly giveUp?: () => void;
  /** What else can give it up. */
  readonly cancellation?: Cancellation;
  /** Whether a timer would keep plain Node running. */
  readonly hasRef?: () => boolean;
}

/** What has led to a call since the body ended. */
interface Chain {
  readonly length: number;
  readonly pausedMs: number;
  readonly hasCalled: boolean;
}

interface Notes {
  readonly chain: Chain;
  /** Whether it is a timer that has been set from one just like it. */
  readonly isRepeat: boolean;
  /** The counts when it was opened. */
  readonly before: Counts;
  /** Set if it lost a race that was written by hand. */
  lost?: { readonly hasActed: boolean; readonly frames: number };
}

/** How many races have been decided, calls have ended, and effects have been made in here. */
type Counts = Record<"races" | "calls" | "effects", number>;

/** A chain counts as endless once it has made so many calls since the body ended, or pauses again after so long. */
const LONGEST_CHAIN = 1000;
const LONGEST_PAUSES_MS = 3000;

/** A timer up to this long is waited for even if it may be a timeout, and a heartbeat is for this long. */
const SHORT_MS = 1000;

/** How long a step that may have lost a race is waited for, and how long any ending waits before it says why. */
export const PATIENCE_MS = 5000;

/** Tracing is slow, so a timer looks for the calls that it beats only if there are no more than these. */
const MOST_TRACED = 32;

const REMEDY = "await it, or give it up with ow.withSignal or ow.first";

/** The open calls of one agent, turn or item. */
export class Work {
  /** Whether its body has returned or thrown. */
  hasEnded = false;
  /** Whether it has stopped waiting for its calls. */
  isOver = false;
  readonly #open = new Map<Open, Notes>();
  readonly #counts: Counts = { races: 0, calls: 0, effects: 0 };
  /** Whether a race or a timeout has been decided while a call was open. */
  #hasRaced = false;
  /** Whether an effect has been made since the last time that only one call was open. */
  #hasActedInParallel = false;
  /** Outcomes are delivered one at a time, so the latest is what has led to any new call. */
  #latest: [Open, Chain] | undefined;
  readonly #unjudged = new Set<Open>();
  /** What the ending waits for, with the time at which it will stop doing so. */
  readonly #awaited = new Map<Open, number>();
  #wake: (() => void) | undefined;

  /** `at` is where its body is called, and `what` is its name in errors. */
  constructor(
    readonly at: InAgent,
    readonly what: string,
  ) {}

  /** Who finishes a call that is made here now. The driver takes calls from an item or a turn that has thrown. */
  get heir(): Work {
    return (this.isOver && this.at.work?.heir) || this;
  }

  add(open: Open): void {
    const [cause, chain] = this.#latest ?? [];
    this.#open.set(open, {
      chain: {
        length: chain ? chain.length + 1 : 0,
        pausedMs: (chain?.pausedMs ?? 0) + (cause?.span ?? 0),
        hasCalled: !!chain && (chain.hasCalled || cause?.kind !== "timer"),
      },
      isRepeat: cause?.kind === "timer" && cause.name === open.name,
      before: { ...this.#counts },
    });
    this.#unjudged.add(open);
    this.#wake?.();
  }

  /** Notes that a call has been given up, or else that the agent is about to get its outcome. */
  remove(open: Open, hasOutcome = false): void {
    const notes = this.#open.get(open);
    if (!notes) return;
    if (hasOutcome && open.kind !== "timer") this.#counts.calls++;
    if (hasOutcome && this.hasEnded) this.#latest = [open, notes.chain];
    for (const all of [this.#open, this.#unjudged, this.#awaited]) all.delete(open);
    this.#hasActedInParallel &&= this.#open.size > 0;
    this.#wake?.();
  }

  /** Notes that the effect with these awaiters has its outcome. */
  noteEffect(trace: Trace): void {
    for (const entrant of this.at.drive.entrants.in(trace)) entrant.hasActed = true;
    this.#counts.effects++;
    this.#hasActedInParallel ||= this.#open.size > 0;
    this.at.work?.noteEffect([]);
  }

  noteRace(): void {
    this.#counts.races++;
    this.#hasRaced ||= [...this.#open.keys()].some((it) => it.kind !== "timer");
    for (const open of this.#open.keys()) this.#unjudged.add(open);
    this.#wake?.();
  }

  /**
   * Calls `fire`, which runs the callback of a timer that may be a timeout written by hand. Such a callback settles a
   * promise that was waiting for a call, so that call's trace is shorter afterwards.
   */
  async timeOut(timer: Open, fire: () => void): Promise<void> {
    const hasActed = this.#counts.effects > this.#open.get(timer)!.before.effects;
    const calls = [...this.#open].filter(([it]) => it.kind !== "timer");
    this.#hasRaced ||= calls.length > 0 && !this.hasEnded;
    if (calls.length === 0 || calls.length > MOST_TRACED) return fire();
    const traces = (): Promise<Trace[]> => Promise.all(calls.map(([it]) => it.awaited.trace()));
    const before = await traces();
    // It looks just after the callback, and before anything that the callback has set going.
    const looking = traces();
    fire();
    for (const [at, { length: frames }] of (await looking).entries()) {
      const [open, notes] = calls[at]!;
      if (frames >= before[at]!.length || !this.#open.has(open)) continue;
      notes.lost = { hasActed, frames };
      this.#unjudged.add(open);
    }
  }

  /** Whether the call has lost a race, and nothing else is known to await it. */
  async hasLost(open: Open): Promise<boolean> {
    return this.#hasRaced && this.#open.has(open) && this.#lossOf(open, await open.awaited.trace()) !== undefined;
  }

  #lossOf(open: Open, trace: Trace): { hasActed: boolean } | undefined {
    const loser = this.at.drive.entrants.in(trace).findLast((it) => it.races === 0);
    const { lost } = this.#open.get(open)!;
    return loser ?? (lost?.frames === trace.length ? lost : undefined);
  }

  /**
   * Whether `error` fails the run for a step, with nothing half done. Running it again then retries the step and does the
   * rest, which an effect that began after the failure would rule out.
   */
  isLeftToRetry(error: unknown): boolean {
    const hasActed = this.#hasActedInParallel || this.at.drive.openEffects.size > this.#count("approval");
    return !this.at.unit && !hasActed && this.at.drive.causes.behind([error]).length > 0;
  }

  #count(kind: Kind): number {
    return [...this.#open.keys()].filter((it) => it.kind === kind).length;
  }

  /** Waits until nothing is left to be finished. Rejects with `Invalid` if something cannot be. */
  async finish(): Promise<void> {
    this.hasEnded = true;
    await afterMicrotasks();
    const began = performance.now();
    do await this.#finishCalls();
    while (await context.run(undefined, () => this.#waitForUnrecorded(began)));
  }

  /** Waits for what the code has started besides its calls. Returns whether that has led to a call or a timer. */
  async #waitForUnrecorded(endedAt: number): Promise<boolean> {
    const [{ drive, cancellation }, began] = [this.at, performance.now()];
    const pending = (): Started[] => drive.unrecorded.pending().filter((it) => it.work === this && it.patienceMs > 0);
    let all = pending();
    const atFirst = new Set(all);
    while (all.length > 0 && !drive.ending.given && !cancellation?.given) {
      const [waited, interval] = [performance.now() - began, all.find((it) => it.name === "an interval")];
      // What an interval goes on to start is one of its beats, and gets no time of its own.
      const awaited = interval ? all.filter((it) => it === interval || atFirst.has(it)) : all;
      if (awaited.every((it) => waited > it.patienceMs)) {
        const hung = awaited.find((it) => it.patienceMs === REQUEST_MS);
        return hung ? this.#failUnrecorded(hung, `which may lead to a call, and has taken ${REQUEST_MS} ms`) : false;
      }
      await scheduler.wait(POLL_MS);
      await afterTick();
      if (this.#unjudged.size > 0) {
        const isEndless = interval?.isPending() && performance.now() - endedAt > REQUEST_MS;
        if (isEndless) this.#failUnrecorded(interval!, "in code that keeps making calls in the background");
        return true;
      }
      all = pending();
    }
    return false;
  }

  #failUnrecorded({ name }: Started, why: string): never {
    for (const open of [...this.#open.keys()].reverse()) open.giveUp?.();
    throw new Invalid(`${this.what} ended while ${name} of its own was still open, ${why}; await it, or end it first`);
  }

  async #finishCalls(): Promise<void> {
    if (this.#open.size === 0) return;
    const [{ drive, cancellation }, began] = [this.at, performance.now()];
    const wake = (): void => this.#wake?.();
    const clock = context.run(undefined, () => setInterval(wake, SHORT_MS / 4).unref());
    let hasExplained = false;
    try {
      while (!drive.ending.given && !cancellation?.given) {
        const changed = new Promise<void>((resolve) => (this.#wake = resolve));
        await this.#judgeAll();
        if (this.#awaited.size + this.#unjudged.size === 0) return;
        if (!hasExplained && performance.now() - began > PATIENCE_MS) {
          const names = [...new Set([...this.#awaited.keys()].map((it) => it.name))].join(", ");
          drive.host.log(`${this.what} has ended, and run ${drive.driver.run} waits for ${names}; ${REMEDY}`);
          hasExplained = true;
        }
        await changed;
        await afterMicrotasks();
      }
    } catch (error) {
      for (const open of [...this.#open.keys()].reverse()) open.giveUp?.();
      throw error;
    } finally {
      clearInterval(clock);
    }
  }

  async #judgeAll(): Promise<void> {
    const all = [...this.#unjudged];
    this.#unjudged.clear();
    const traces = await Promise.all(all.map((it) => it.awaited.trace()));
    for (const [at, open] of all.entries()) {
      const patience = this.#open.has(open) ? this.#judge(open, traces[at]!) : 0;
      if (patience === 0) this.#awaited.delete(open);
      else this.#awaited.set(open, Math.min(this.#awaited.get(open) ?? Infinity, performance.now() + patience));
    }
    const now = performance.now();
    for (const [open, deadline] of this.#awaited) {
      if (now > deadline) this.#fail(open, `which may have lost a race and has not ended within ${PATIENCE_MS} ms`);
    }
  }

  /** Returns for how long to wait for a call. Gives it up, or throws, if that is what it needs. */
  #judge(open: Open, trace: Trace): number {
    // Either this is a hand-off, which cuts the body short, or a shared queue has put another run's call here.
    if (reachesBody(trace)) return 0;
    const [{ kind, span }, { chain, before }, loss] = [open, this.#open.get(open)!, this.#lossOf(open, trace)];
    if (kind === "timer" && (loss || this.#isLeftover(open, trace))) return 0;
    const mustEnd = kind === "effect" || kind === "message";
    if (loss && !mustEnd) {
      const isHalfDone = loss.hasActed || (kind === "map" && this.#counts.effects > before.effects);
      if (!isHalfDone || (kind !== "step" && kind !== "map")) return (open.giveUp?.(), 0);
    }
    if (chain.length > LONGEST_CHAIN || (span !== undefined && chain.pausedMs > LONGEST_PAUSES_MS)) {
      this.#fail(open, "in code that keeps making calls in the background");
    }
    if (!this.#hasRaced || mustEnd || kind === "timer") return Infinity;
    // To park for it could let a late approval pay, and to give it up could lose a payment.
    if (kind === "wait" || kind === "approval") this.#fail(open, "and there is no telling whether that lost a race");
    return PATIENCE_MS;
  }

  /** Whether a timer is unlikely to lead to a call. If it does after all, that call is refused. */
  #isLeftover(timer: Open, trace: Trace): boolean {
    const { chain, isRepeat, before } = this.#open.get(timer)!;
    const isHeartbeat = isRepeat && !chain.hasCalled && (chain.pausedMs >= SHORT_MS || chain.length >= LONGEST_CHAIN);
    if (isHeartbeat || !timer.hasRef?.()) return true;
    if (trace.some((it) => !isOurs(scriptOf(it)))) return false;
    // No function awaits it, and what it may have guarded is over.
    return this.#counts.races > before.races || (this.#counts.calls > before.calls && timer.span! > SHORT_MS);
  }

  #fail(open: Open, why: string): never {
    throw new Invalid(`${this.what} ended while ${open.name} was still open, ${why}; ${REMEDY}`);
  }
}

/** Calls the body of an agent, a turn or an item at `at`, and then finishes what it has left open. */
export async function finishing<T>(at: InAgent, what: string, body: () => T): Promise<Awaited<T>> {
  const work = new Work(at, what);
  try {
    let result;
    try {
      result = await context.run({ ...at, work }, callBody<T>, body);
    } catch (error) {
      // Its own error says more than any that finishing could end in.
      if (!work.isLeftToRetry(error)) await work.finish().catch(() => {});
      throw error;
    }
    await work.finish();
    return result;
  } finally {
    work.isOver = true;
  }
}

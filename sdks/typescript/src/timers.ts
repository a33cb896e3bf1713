/**
 * Handing the timers of an agent's own code to the driver.
 *
 * `Promise.race([slow(), nap(100)])` must have the same winner on a replay, and a timeout round an approval must outlast
 * the process. So Node's functions that set a timeout are wrapped. Outside an agent's own code they only call the
 * original. Inside it, the driver says when the timer fires.
 */

import { syncBuiltinESMExports } from "node:module";
import timers from "node:timers";
import promises from "node:timers/promises";
import { Traceable } from "./awaiters.js";
import { context, type InAgent, InCall } from "./context.js";
import { shared } from "./copies.js";
import { frames, isOurs, LIBRARY, scriptOf } from "./frames.js";
import type { Call } from "./native.js";
import { checkTimer, noteFired, timeoutSignals } from "./polling.js";
import { afterTick } from "./tick.js";
import type { Open, Work } from "./work.js";

/** These packages only set a timeout for their caller. */
const THIN = /[\\/]node_modules[\\/](p-timeout|delay)[\\/]/;

/** Once its run has parked, a timer with more than this to go no longer keeps the process alive. */
const LINGER_MS = 5000;

type Callback = (...args: unknown[]) => unknown;
type SetTimeout = (callback: Callback, ms?: number) => NodeJS.Timeout;

/** Node clears a timer by emptying `_onTimeout`, however it is asked to, and refreshes one for `_idleTimeout`. */
type Timeout = NodeJS.Timeout & { _onTimeout: unknown; _idleTimeout: number };

/** Who is setting a timer. `origin` is the name of their function. */
interface Setter {
  readonly here: InAgent;
  readonly work: Work;
  readonly origin: string;
  /** Keeps a timeout from taking the record of a pause that a deploy has removed, and so firing at once. */
  readonly suffix?: string;
}

/** Returns nothing unless an agent's own code has called the wrapper that calls this. */
function setter(): Setter | undefined {
  const here = context.getStore();
  if (!here || here instanceof InCall || !here.work) return undefined;
  if (!here.drive.agent || here.drive.ending.given) return undefined;
  const stack = frames(12).filter((it) => !it.isAsync() && scriptOf(it) !== "" && !THIN.test(scriptOf(it)));
  // The first frame is that of `frames`, and the next ones are in this file.
  const outside = stack.slice(1).filter((it) => scriptOf(it) !== scriptOf(stack[1]!));
  const end = outside.findIndex((it) => isOurs(scriptOf(it)) || LIBRARY.test(scriptOf(it)));
  const own = end < 0 ? outside : outside.slice(0, end);
  if (own.length === 0) return undefined;
  const name = own.map((it) => it.getFunctionName()).find(Boolean) ?? "anonymous";
  return { here, work: here.work.heir, origin: name.slice(0, 100).toWellFormed() };
}

/** A timer of the agent's. Its handle is one of Node's, which takes over if the driver will not have the timer. */
class Timer {
  readonly handle: Timeout;
  readonly #span: number;
  /** Set while the driver has it. */
  #held: { call: Call; open: Open } | undefined;
  /** By `performance.now`. */
  #dueAt = 0;
  #isCleared = false;
  /** Whether Node's timer has come while the driver had it. */
  #isOverdue = false;

  /** `mayBeTimeout` says that `callback` is the user's, and so may settle a promise that waits for a call. */
  constructor(
    readonly setter: Setter,
    readonly callback: Callback,
    ms: number | undefined,
    readonly args: unknown[],
    readonly mayBeTimeout: boolean,
  ) {
    const come = (): void => {
      if (!this.#held) return this.#call();
      // It stays set, so that it can still be cleared by its number.
      this.#isOverdue = true;
      this.#setFor(this.#span);
    };
    this.handle = originals.setTimeout!(come, ms) as Timeout;
    this.#span = this.handle._idleTimeout;
    Object.defineProperties(this.handle, {
      _onTimeout: { get: () => (this.#isCleared ? null : come), set: () => this.#clear() },
      refresh: { value: () => (this.#refresh(), this.handle), configurable: true, writable: true },
    });
    this.#handOver();
  }

  #call(): void {
    this.callback.apply(this.handle, this.args);
  }

  #setFor(ms: number): void {
    this.handle._idleTimeout = ms;
    (Object.getPrototypeOf(this.handle) as Timeout).refresh.call(this.handle);
  }

  #clear(): void {
    this.#isCleared = true;
    this.#held?.call.cancel();
    this.#letGo()?.close();
  }

  #refresh(): void {
    if (this.#isCleared) return;
    this.#held?.call.cancel();
    this.#letGo()?.close();
    this.#setFor(this.#span);
    // A replay would not repeat what a step does to it.
    const here = context.getStore();
    if (!(here instanceof InCall) && here?.drive === this.setter.here.drive) this.#handOver();
  }

  #letGo(hasFired = false): Call | undefined {
    if (!this.#held) return undefined;
    const { call, open } = this.#held;
    this.#held = undefined;
    this.setter.here.drive.open.delete(open);
    this.setter.work.remove(open, hasFired);
    return call;
  }

  #handOver(): void {
    const [{ here, work, origin, suffix = "" }, span] = [this.setter, this.#span];
    let call;
    try {
      call = here.drive.driver.timer(here.place, origin + suffix, span);
    } catch {
      return;
    }
    // This never settles. If the callback is a promise's `resolve`, a trace goes on to whoever awaits that promise.
    const awaited = new Traceable<unknown>();
    void awaited.promise.then(this.callback);
    const hasRef = (): boolean => this.handle.hasRef() && !here.cancellation?.given;
    const open = { kind: "timer", name: `a timer that ${origin} set`, span, awaited, hasRef } as const;
    [this.#held, this.#dueAt, this.#isOverdue] = [{ call, open }, performance.now() + span, false];
    here.drive.open.add(open);
    here.drive.unrecorded.ignore(this.handle);
    work.add(open);
    void this.#wait(call, checkTimer(here, open, this.callback));
  }

  async #wait(call: Call, check: Promise<void> | undefined): Promise<void> {
    try {
      if (check) await check;
      await call.start();
    } catch {
      if (this.#held?.call === call) this.#takeBack();
      return;
    }
    await afterTick();
    const fire = (): void => {
      if (this.#held?.call !== call) return;
      noteFired(this.setter.here, this.#held.open);
      this.#letGo(true);
      originals.clearTimeout!(this.handle);
      this.#isCleared = false;
      try {
        this.#call();
      } finally {
        // Only now, so that a call which the callback gives up cannot begin in between.
        call.close();
      }
    };
    if (this.#held?.call !== call) return;
    await (this.mayBeTimeout ? this.setter.work.timeOut(this.#held.open, fire) : fire());
  }

  #takeBack(): void {
    this.#letGo()?.close();
    if (this.#isOverdue) this.#setFor(1);
    void this.setter.here.drive.closed.then((hasFinished) => {
      if (!hasFinished && this.#dueAt - performance.now() > LINGER_MS) this.handle.unref();
    });
  }
}

/** Node's own functions, once they have been wrapped. */
const originals = shared<{ setTimeout?: SetTimeout; clearTimeout?: typeof clearTimeout }>("timers", () => ({}));

/** `wrapper`, with the name and the properties of `original`, such as the one that `util.promisify` reads. */
function like<F extends object>(original: F, wrapper: object): F {
  const properties = Object.getOwnPropertyDescriptors<object>(original);
  return Object.defineProperties(wrapper, properties) as F;
}

function wrapCallbacks(): void {
  const original = timers.setTimeout;
  timers.setTimeout = like(original, function (...all: [Callback, number?, ...unknown[]]) {
    const by = typeof all[0] === "function" && setter();
    return by ? new Timer(by, all[0], all[1], all.slice(2), true).handle : original(...all);
  });
  if (globalThis.setTimeout === original) globalThis.setTimeout = timers.setTimeout;
}

function wrapPromises(): void {
  const original = promises.setTimeout;
  const nap = (ms?: number, value?: unknown, options: { signal?: AbortSignal; ref?: boolean } = {}) => {
    const by = setter();
    if (!by || typeof (ms ?? 1) !== "number" || typeof options !== "object" || !options) return undefined;
    const { signal, ref = true } = options;
    if (typeof ref !== "boolean" || (signal !== undefined && signal?.aborted !== false)) return undefined;
    let abort: () => void;
    const napping = new Promise((resolve) => {
      const { handle } = new Timer(by, resolve, ms, [value], false);
      if (!ref) handle.unref();
      // With a signal that has aborted, the original rejects with Node's own error.
      abort = () => (handle.close(), resolve(original(ms, value, options)));
      signal?.addEventListener("abort", abort);
    });
    return signal ? napping.finally(() => signal.removeEventListener("abort", abort)) : napping;
  };
  promises.setTimeout = like(original, (...all: Parameters<typeof nap>) => nap(...all) ?? original(...all));
  const scheduler = Object.getPrototypeOf(promises.scheduler) as { wait: (ms: number, options?: object) => unknown };
  const { wait } = scheduler;
  scheduler.wait = like(wait, function (this: unknown, ms: number, options?: object) {
    return nap(ms, undefined, options) ?? wait.call(this, ms, options);
  });
}

function wrapSignals(): void {
  const original = Reflect.get(AbortSignal, "timeout");
  AbortSignal.timeout = like(original, function (this: unknown, ms: number) {
    const by = Number.isInteger(ms) && ms >= 0 && ms < 2 ** 32 && setter();
    if (!by) return original.call(this, ms);
    const controller = new AbortController();
    const abort = (): void =>
      controller.abort(new DOMException("The operation was aborted due to timeout", "TimeoutError"));
    new Timer({ ...by, suffix: " timeout" }, abort, ms, [], true).handle.unref();
    timeoutSignals.add(controller.signal);
    return controller.signal;
  });
}

/** Wraps Node's timers, once. A test's fake timers are left alone, so this is called again before each drive. */
export function wrapTimers(): void {
  if (originals.setTimeout || "clock" in globalThis.setTimeout || "clock" in timers.setTimeout) return;
  Object.assign(originals, { setTimeout: timers.setTimeout, clearTimeout: timers.clearTimeout });
  for (const wrap of [wrapCallbacks, wrapPromises, wrapSignals]) wrap();
  syncBuiltinESMExports();
}

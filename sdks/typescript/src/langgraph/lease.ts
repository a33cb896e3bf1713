/** One process's hold on a thread. The calls of a halted run never settle, so whatever waits on them races the halt. */

import { createHash } from "node:crypto";
import { Cancellation, context, Drive, type Host } from "../context.js";
import { Conflict, LeaseLost, Stopped } from "../errors.js";
import { encodeError } from "../failures.js";
import { answerStalls } from "../idle.js";
import { abortable, type Driver } from "../native.js";
import { Tasks } from "./tasks.js";
import { AGENT, type Thread } from "./thread.js";

const leases = new WeakMap<Drive, Lease>();

/** Fails the run with an error that LangChain would put into words for a model. The caller is left where it stands. */
export function failRun(error: Error): Promise<never> {
  const { drive } = context.getStore()!;
  const lease = Lease.of(drive);
  if (lease) lease.failure.cancel(error);
  else drive.fail?.(error);
  return new Promise(() => {});
}

/** The queue of a graph's threads. That is its name, unless a queue cannot be called so, as with "Support Agent". */
export function queueOf(graph: string | undefined): string | undefined {
  if (graph === undefined || /^[a-z\d][\w.@-]{0,63}$/i.test(graph)) return graph;
  return `graph-${createHash("sha256").update(graph).digest("hex").slice(0, 32)}`;
}

export class Lease {
  readonly failure = new Cancellation();
  readonly tasks = new Tasks();
  /** What the graph's nodes make their calls through. */
  readonly drive: Drive;
  readonly #ending = new AbortController();
  /** Why the driver halted, once the lease has been given back. */
  readonly #released: Promise<unknown>;

  /** Waits for any other process that has it. `signal` gives it up. */
  static async take(thread: Thread, graph: string | undefined, signal: AbortSignal | undefined): Promise<Lease> {
    const host = await thread.runtime.host();
    const task = { agent: AGENT, input: "null", queue: queueOf(graph), budget: thread.budget };
    const opened = await abortable(signal, (abort) => host.store.native.runner(thread.id, task).open(abort));
    if ("outcome" in opened) throw new Conflict(`thread ${thread.id} has ended for good; use another id`);
    return new Lease(host, opened.driver, signal);
  }

  static of(drive: Drive): Lease | undefined {
    return leases.get(drive);
  }

  constructor(
    host: Host,
    readonly driver: Driver,
    signal: AbortSignal | undefined,
  ) {
    this.drive = new Drive(host, this.tasks.placing(driver));
    this.drive.task = () => this.tasks.strand();
    leases.set(this.drive, this);
    this.#released = this.#releaseAtHalt(signal);
    void answerStalls(this.drive);
  }

  /** For the graph. It aborts only when the effects that had begun have their outcomes, or they would be in doubt. */
  get signal(): AbortSignal {
    return this.#ending.signal;
  }

  /** Rejects with `Stopped` if the driver halts first. */
  race<T>(work: () => T | Promise<T>): Promise<T> {
    return new Promise((resolve, reject) => {
      const leaving = [this.drive.ending.listen(() => reject(new Stopped())), this.failure.listen(reject)];
      const leave = (): void => leaving.forEach((it) => it());
      if (!this.drive.ending.given) void Promise.resolve(work()).then(resolve, reject).finally(leave);
    });
  }

  /** Fails the run with `error`, unless it has halted. Throws what the caller is to see, or returns to try again. */
  async fail(error: unknown): Promise<void> {
    const failure = encodeError(this.drive.store, error, this.drive.causes.behind([error]));
    const hasFailed = await this.driver.finish({ error: failure }).then(
      () => true,
      () => false,
    );
    const reason = hasFailed ? error : await this.release();
    if (!(reason instanceof LeaseLost)) throw reason;
  }

  release(): Promise<unknown> {
    this.driver.stop();
    return this.#released;
  }

  async #releaseAtHalt(signal: AbortSignal | undefined): Promise<unknown> {
    const [{ drive, driver }, stop] = [this, (): void => this.driver.stop()];
    signal?.addEventListener("abort", stop);
    if (signal?.aborted) stop();
    await driver.halted();
    signal?.removeEventListener("abort", stop);
    if (drive.fatal) driver.blame(String(drive.fatal));
    const stopped = new DOMException("the run has stopped here", "AbortError");
    drive.ending.cancel(stopped);
    const reason = await driver.release().catch((error: unknown) => error);
    this.#ending.abort(stopped);
    drive.close();
    return drive.fatal ?? (reason instanceof Stopped && signal?.aborted ? signal.reason : reason);
  }
}

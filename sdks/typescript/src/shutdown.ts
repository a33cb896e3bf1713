/**
 * Stopping workers on SIGTERM and Ctrl-C, without keeping those signals from ending the process.
 *
 * Listening for a signal turns off its default action. A program that only works ends by itself once its workers have
 * stopped, but a web server would go on for ever. So unless the program has a listener of its own, the signal is sent
 * again when the workers have stopped and the code after `await rt.work(…)` has had a little time.
 */

import { constants } from "node:os";
import { setTimeout } from "node:timers";
import { shared } from "./copies.js";

type Signal = NodeJS.Signals;

const TIME_TO_TIDY_MS = 3000;

class Shutdown {
  readonly #workers = new Set<AbortController>();
  /** The signal that would have ended the process, if we had not been listening. */
  #withheld: Signal | undefined;
  #isOverdue = false;

  /** Calls `work` with an `AbortSignal` that aborts on SIGTERM or Ctrl-C. */
  async watch(work: (signal: AbortSignal) => Promise<void>): Promise<void> {
    const worker = new AbortController();
    // Ahead of the program's listeners, as one that was added with `once` is gone when it has been called.
    if (this.#workers.size === 0) process.prependListener("SIGTERM", this.#hear).prependListener("SIGINT", this.#hear);
    this.#workers.add(worker);
    try {
      await work(worker.signal);
    } finally {
      this.#workers.delete(worker);
      if (this.#workers.size === 0) this.#afterLastWorker();
    }
  }

  readonly #hear = (signal: Signal): void => {
    const isSecond = [...this.#workers].every((it) => it.signal.aborted);
    for (const worker of this.#workers) worker.abort();
    if (hasOtherListener(signal)) return;
    this.#withheld = signal;
    if (isSecond) this.#endProcess(signal);
  };

  #afterLastWorker(): void {
    this.#stopListening();
    const signal = this.#withheld;
    if (!signal) return;
    if (this.#isOverdue) return this.#endProcess(signal);
    setTimeout(() => {
      this.#isOverdue = true;
      // A worker that has been started since gets to hand its runs back too.
      for (const worker of this.#workers) worker.abort();
      if (this.#workers.size === 0) this.#endProcess(signal);
    }, TIME_TO_TIDY_MS).unref();
  }

  #stopListening(): void {
    process.off("SIGTERM", this.#hear).off("SIGINT", this.#hear);
  }

  #endProcess(signal: Signal): void {
    this.#stopListening();
    // The first process of a container is immune to the default action.
    if (process.pid === 1) process.exit(128 + constants.signals[signal]);
    process.kill(process.pid, signal);
  }
}

/**
 * Whether the program handles `signal` itself. The package signal-exit, which many others use, does not count: it acts
 * only when nobody else listens. Its versions 3 and 4 each publish how many listeners they have.
 */
function hasOtherListener(signal: Signal): boolean {
  const emitters = [
    Reflect.get(process, "__signal_exit_emitter__"),
    Reflect.get(globalThis, Symbol.for("signal-exit emitter")),
  ] as ({ count?: number } | undefined)[];
  return process.listenerCount(signal) > emitters.reduce((sum, it) => sum + (it?.count ?? 0), 1);
}

export const shutdown = shared("shutdown", () => new Shutdown());

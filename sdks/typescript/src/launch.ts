/** Running a run by its id: through its hand-offs, and with its descendants. */

import { type AnyAgent, known } from "./agent.js";
import { context, type Host, type Log, type Named } from "./context.js";
import { detached } from "./detached.js";
import { drive, type Ending } from "./drive.js";
import { Invalid, LeaseLost, Waiting } from "./errors.js";
import { abortable, type Driver, type Outcome, type Runner, type Worker } from "./native.js";
import type { Store } from "./store.js";
import { serve } from "./worker.js";

/** A worker can name only so many agents. */
const NEWEST_AGENTS = 500;

/** Drives one run, and its descendants once it has some. */
export class Launch implements Host {
  readonly #agents = new Map<string, AnyAgent>();
  #running: { worker: Worker; serving: Promise<void> } | undefined;
  #isDismissed = false;
  readonly #runner: Runner;

  constructor(
    readonly store: Store,
    readonly log: Log,
    readonly id: string,
    readonly agent: AnyAgent,
    runner: Runner,
  ) {
    this.#runner = runner;
  }

  /** What the runner ends with. If the agent throws in this process, this throws that very error. */
  async outcome(signal: AbortSignal | undefined): Promise<Outcome> {
    refuseFromInside(this.store, this.id);
    try {
      for (;;) {
        const { driver, outcome } = await abortable(signal, (abort) => this.#runner.next(abort));
        if (outcome) return outcome;
        const ending = driver ? await this.#driveRoot(driver, signal).catch(unlessParked) : this.driveDescendants();
        if (ending?.thrown) throw ending.thrown.error;
      }
    } finally {
      this.#isDismissed = true;
      this.#running?.worker.stop();
      await this.#running?.serving;
    }
  }

  async #driveRoot(driver: Driver, signal: AbortSignal | undefined): Promise<Ending> {
    const name = driver.agent;
    const agent = name === this.agent.name ? this.agent : (this.#agents.get(name) ?? known.get(name));
    if (agent) return drive(this, driver, agent, signal);
    await driver.release().catch(() => {});
    throw new Invalid(`run ${this.id} has been handed to ${name}; import that, or give it to a worker`);
  }

  introduce(agent: AnyAgent): void {
    this.#agents.set(agent.name, agent);
  }

  driveDescendants(agent?: AnyAgent): undefined {
    if (this.#isDismissed) return;
    if (!this.#running) {
      for (const [name, it] of [...known].slice(-NEWEST_AGENTS)) if (!this.#agents.has(name)) this.introduce(it);
      const worker = this.#runner.descendants([...this.#agents.keys()]);
      const driveDescendants = (agent?: Named): void => this.driveDescendants(agent as AnyAgent | undefined);
      const host = { store: this.store, log: this.log, driveDescendants, introduce: driveDescendants };
      // The children are no part of the call that happens to be first.
      const serving = detached(() => serve(host, worker, (driver) => this.#agents.get(driver.agent)!, false));
      this.#running = { worker, serving };
      this.#running.serving.catch(() => {});
    }
    if (agent) {
      this.introduce(agent);
      this.#running.worker.takeAlso(agent.name);
    }
  }
}

export function refuseFromInside(store: Store, id: string): void {
  const outer = context.getStore()?.drive;
  if (outer?.store === store && outer.driver.run === id && !outer.ending.given) {
    throw new Invalid(`run ${id} was run from inside itself, and would wait for itself for ever`);
  }
}

/** The runner knows what to do when a run has parked, or its lease is lost. */
function unlessParked(error: unknown): undefined {
  if (!(error instanceof LeaseLost || error instanceof Waiting)) throw error;
}

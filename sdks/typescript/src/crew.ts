/** Running a run by its id: through its hand-offs, and with its descendants. */

import { type AnyAgent, known, task } from "./agent.js";
import { answer } from "./call.js";
import { context, type Host, type Log, type Named } from "./context.js";
import { detached } from "./detached.js";
import { drive, type Ending } from "./drive.js";
import { Invalid, LeaseLost, Waiting } from "./errors.js";
import { abortable, type Driver, type Worker } from "./native.js";
import type { Store } from "./store.js";
import { serve } from "./worker.js";

/** A worker can name only so many agents. */
const NEWEST_AGENTS = 500;

/** Drives one run, and its descendants once it has some. */
export class Crew implements Host {
  readonly #agents = new Map<string, AnyAgent>();
  #running: { worker: Worker; serving: Promise<void> } | undefined;
  #isDismissed = false;

  constructor(
    readonly store: Store,
    readonly log: Log,
    readonly id: string,
    readonly signal: AbortSignal | undefined,
  ) {}

  async run(agent: AnyAgent, input: unknown): Promise<unknown> {
    const outer = context.getStore()?.drive;
    if (outer?.store === this.store && outer.driver.run === this.id && !outer.ending.given) {
      throw new Invalid(`run ${this.id} was run from inside itself, and would wait for itself for ever`);
    }
    try {
      const { outcome, thrown } = await this.#reachEnding(agent, input);
      if (thrown) throw thrown.error;
      const result = answer(outcome, agent.settings.errors);
      // Children that it has not waited for go as far as they can.
      await this.#settle().catch((error: unknown) => error instanceof Waiting || Promise.reject(error));
      return result;
    } finally {
      this.#isDismissed = true;
      this.#running?.worker.stop();
      await this.#running?.serving;
    }
  }

  async #reachEnding(agent: AnyAgent, input: unknown): Promise<Ending> {
    const asked = task(this.store, agent, input);
    for (let retry = true; ; retry = false) {
      try {
        const opened = await abortable(this.signal, (abort) => this.store.native.drive(this.id, asked, retry, abort));
        return "outcome" in opened ? opened : await this.#driveRoot(opened.driver, agent);
      } catch (error) {
        if (!(error instanceof LeaseLost || (error instanceof Waiting && (await this.#settle())))) throw error;
      }
    }
  }

  async #driveRoot(driver: Driver, asked: AnyAgent): Promise<Ending> {
    const agent = driver.agent === asked.name ? asked : (this.#agents.get(driver.agent) ?? known.get(driver.agent));
    if (agent) return drive(this, driver, agent, this.signal);
    await driver.release().catch(() => {});
    throw new Invalid(`run ${this.id} has been handed to ${driver.agent}; import that, or give it to a worker`);
  }

  introduce(agent: AnyAgent): void {
    this.#agents.set(agent.name, agent);
  }

  muster(agent?: AnyAgent): void {
    if (this.#isDismissed) return;
    if (!this.#running) {
      for (const [name, it] of [...known].slice(-NEWEST_AGENTS)) if (!this.#agents.has(name)) this.introduce(it);
      const worker = this.store.native.crew(this.id, [...this.#agents.keys()]);
      const muster = (agent?: Named): void => this.muster(agent as AnyAgent | undefined);
      const host = { store: this.store, log: this.log, muster, introduce: muster };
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

  /** Waits until the root can go on, or until nothing can. Throws `Waiting` if something then waits. */
  async #settle(): Promise<boolean> {
    // This drive may have begun after the calls that started them.
    if (!this.#running && (await this.store.native.hasDescendants(this.id))) this.muster();
    const worker = this.#running?.worker;
    return worker !== undefined && abortable(this.signal, (abort) => worker.settle(abort));
  }
}

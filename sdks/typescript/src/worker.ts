/** Workers. */

import { type AnyAgent, checked, refuseNamesakes } from "./agent.js";
import type { Host } from "./context.js";
import { detached } from "./detached.js";
import { drive } from "./drive.js";
import { Cancelled, Invalid, LeaseLost, Stopped, Waiting } from "./errors.js";
import type { Driver, WorkerSettings, Worker } from "./native.js";
import { count, millis, only, optionalSignal, text } from "./options.js";
import { noteUse, successorOf } from "./reloads.js";
import { shutdown } from "./shutdown.js";

export interface WorkOptions {
  /** Where to take runs from. By default, each agent's own queue. */
  readonly queues?: readonly string[];
  /** How many runs to drive at once. Sixteen by default. */
  readonly concurrency?: number;
  /** How many milliseconds steps get to finish at the end: 20,000 by default. Effects are always waited for. */
  readonly drain?: number;
  /** What the worker is listed as. By default, the machine's name and the process id. */
  readonly name?: string;
  /**
   * Ends the work. Without one, SIGTERM and Ctrl-C do. Unless the program listens for them too, they also end the
   * process: three seconds after the work if it is still there, or at once on a second signal.
   */
  readonly signal?: AbortSignal;
}

/** What drives the runs of a framework that goes on from its own checkpoints, and is not replayed. */
export interface Framework {
  readonly agent: string;
  readonly queues: readonly (string | undefined)[];
  /** Gives the lease back before it settles. */
  drive(driver: Driver): Promise<void>;
}

export const DRIVEN_BY = Symbol.for("onceward.drivenBy");

/** Something besides an agent that a worker can be given, such as a durable graph. */
export interface SelfDriven {
  /** A worker calls each `make` once, with the `item` of everything that it was given which has that `make`. */
  readonly [DRIVEN_BY]: { readonly make: (host: Host, items: never[]) => Promise<Framework>; readonly item: unknown };
}

function frameworksOf(host: Host, driven: readonly SelfDriven[]): Promise<Framework[]> {
  const parts = driven.map((it) => it[DRIVEN_BY]);
  const itemsOf = (make: unknown) => parts.filter((it) => it.make === make).map((it) => it.item as never);
  return Promise.all([...new Set(parts.map((it) => it.make))].map((make) => make(host, itemsOf(make))));
}

export async function work(host: Host, given: readonly (AnyAgent | SelfDriven)[], options: WorkOptions): Promise<void> {
  const isSelfDriven = (it: AnyAgent | SelfDriven): it is SelfDriven => DRIVEN_BY in Object(it);
  const agents = [given].flat().filter((it): it is AnyAgent => !isSelfDriven(it));
  const driven = [given].flat().filter(isSelfDriven);
  const frameworks = driven.length ? await frameworksOf(host, driven) : [];
  const { queues, signal } = only("a worker", options, ["queues", "concurrency", "drain", "name", "signal"]);
  const byName = new Map(agents.map((it) => [checked(it).name, it]));
  const twin = agents.find((it) => byName.get(it.name)?.body !== it.body);
  if (twin) throw new Invalid(`two agents are called ${twin.name}; give one another name`);
  for (const agent of byName.values()) refuseNamesakes(host.store, agent);
  for (const agent of byName.values()) noteUse(host.store, agent);
  const named = queues && [queues].flat().map((it) => text("a queue's name", it));
  const settings: WorkerSettings = {
    takes: [agents]
      .flat()
      .flatMap((it) => (named ?? [it.settings.queue]).map((queue) => [it.name, queue] as [string, string | undefined])),
    name: options.name && text("a worker's name", options.name),
    concurrency: count("concurrency", options.concurrency),
    drain: millis("drain", options.drain),
  };
  settings.takes.push(
    ...frameworks.flatMap((it) => it.queues.map((queue): [string, string | undefined] => [it.agent, queue])),
  );
  const workUntil = async (signal: AbortSignal): Promise<void> => {
    const starting = host.store.native.worker(settings);
    const stop = (): void => void starting.then((worker) => worker.stop()).catch(() => {});
    signal.addEventListener("abort", stop);
    try {
      await serve(
        host,
        await starting,
        (driver) => successorOf(host.store, byName.get(driver.agent)!),
        true,
        frameworks,
      );
    } finally {
      signal.removeEventListener("abort", stop);
    }
  };
  if (optionalSignal(signal)?.aborted) return;
  await (signal ? workUntil(signal) : shutdown.watch(workUntil));
}

const isUsual = (error: unknown): boolean => [Waiting, Cancelled, LeaseLost, Stopped].some((it) => error instanceof it);

/** Drives the runs that a worker takes, until it has stopped. A run for which `agentOf` throws is held. */
export async function serve(
  host: Host,
  worker: Worker,
  agentOf: (driver: Driver) => AnyAgent,
  logsFailures: boolean,
  frameworks: readonly Framework[] = [],
): Promise<void> {
  const job = async (driver: Driver): Promise<void> => {
    const framework = frameworks.find((it) => it.agent === driver.agent);
    if (framework) {
      return framework.drive(driver).catch((error: unknown) => {
        if (!isUsual(error)) host.log(`run ${driver.run} has failed or stopped on this worker`, error);
      });
    }
    let agent;
    try {
      agent = agentOf(driver);
    } catch (error) {
      driver.blame(error instanceof Error ? error.message : String(error));
      return driver.release().catch(() => {});
    }
    try {
      const { thrown } = await drive(host, driver, agent);
      if (thrown && logsFailures) host.log(`run ${driver.run} has failed`, thrown.error);
    } catch (error) {
      if (!isUsual(error)) host.log(`run ${driver.run} has stopped on this worker`, error);
    }
  };
  const jobs = new Set<Promise<unknown>>();
  try {
    for (let news; (news = await worker.next());) {
      if (news.trouble) host.log(news.trouble);
      const { driver } = news;
      if (!driver) continue;
      // Whoever started the worker may be serving a request, whose user or tenant is none of this run's business.
      const running: Promise<unknown> = detached(() => job(driver)).finally(() => jobs.delete(running));
      jobs.add(running);
    }
  } finally {
    await Promise.all(jobs);
  }
}

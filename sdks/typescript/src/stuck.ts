/**
 * Freeing a run that waits for a slot which a parked run holds.
 *
 * A parked call never settles, so in `limit(() => ow.ask("go"))` the limiter never gets its slot back. Such a call can
 * be recognised, though not for sure: its trace does not reach the agent's body. Those calls are remembered, and when
 * some run in the process stands still, they are rejected. The code that awaits them unwinds, and can make no call.
 */

import { setInterval } from "node:timers";
import { reachesBody, type Traceable } from "./awaiters.js";
import type { Drive } from "./context.js";
import { shared } from "./copies.js";
import { Released } from "./errors.js";

/** Each keeps its agent's data in memory. */
const MOST_REMEMBERED = 1000;

/** How often a run is looked at, and for how long it may stand still before the log is told. */
const LOOK_MS = 250;
const SILENCE_MS = 10_000;

const abandoned = shared("abandoned calls", () => [] as (() => void)[]);

/** Notes a call that will have no outcome in this process. */
export async function abandon(drive: Drive, name: string, awaited: Traceable<unknown>): Promise<void> {
  const trace = await awaited.trace();
  if (!drive.agent || reachesBody(trace) || drive.entrants.in(trace).some((it) => it.races === 0)) return;
  const why = `${name} has no outcome, as run ${drive.driver.run} has parked or given it up in this process`;
  abandoned.push(() => awaited.settle(() => Promise.reject(new Released(why))));
  if (abandoned.length > MOST_REMEMBERED) abandoned.shift();
}

/** Rejects the calls that may be holding a slot. Returns whether there were any. */
export function releaseAbandoned(): boolean {
  return abandoned.splice(0).map((release) => release()).length > 0;
}

/** Watches a run until its drive ends. It stands still while it has no call open, other than maps and loops. */
export function watchProgress(drive: Drive): void {
  let [seen, stillMs] = [drive.moves, 0];
  const look = (): void => {
    const kinds = new Set([...drive.open].map((it) => it.kind));
    const hasTimer = kinds.delete("timer");
    const isStill = drive.moves === seen && [...kinds].every((it) => it === "map" || it === "loop");
    [seen, stillMs] = [drive.moves, isStill && !hasTimer ? stillMs + LOOK_MS : 0];
    if (isStill) releaseAbandoned();
    if (stillMs !== SILENCE_MS) return;
    drive.host.log(
      `run ${drive.driver.run} has made no call for ${SILENCE_MS / 1000} s, and has none open. Its own code is waiting ` +
        "for something that is not recorded, such as a lock or a slot of a limiter; wait for that inside a step",
    );
  };
  const clock = setInterval(look, LOOK_MS).unref();
  drive.ending.listen(() => clearInterval(clock));
}

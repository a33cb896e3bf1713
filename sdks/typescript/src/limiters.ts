/**
 * Noticing a call that a shared limiter has started in the wrong context.
 *
 * Most queues start the next job from the one that ends, so the new job inherits that one's async context. If run B's
 * payment starts in run A's context, it goes on A's record, and B's replay pays again. `bind` prevents that. A closure
 * does not say whose it is, so a job that is not bound can be judged only by these signs:
 *
 * - The stack shows that a queue started it, or that the current run's agent is not awaiting it.
 * - Its arguments hold something that another run was given, and nothing that only the current run has met.
 * - It is an effect in an item of a map, or it asks for an effect's key, and there is another item or effect that it
 *   could belong to.
 */

import type { Drive, InAgent } from "./context.js";
import { shared } from "./copies.js";
import { Invalid } from "./errors.js";
import { frames, isOurs, scriptOf } from "./frames.js";
import { partsOf } from "./seen.js";
import { afterTick } from "./tick.js";

/** A call, as far as it can show whose it is. */
export interface Subject {
  readonly name: string;
  readonly args: readonly unknown[];
}

export const REMEDY = "tie the job to its run when you queue it, as in limiter.schedule(ow.bind(() => …))";

/** The packages that are known to start a job in another's context. */
const QUEUE = /[\\/]node_modules[\\/](bottleneck|fastq)[\\/]/;
/** Begins the name of the function that awaits a run's agent. */
const AGENT_OF = "agent of run ";

const driven = shared("driven runs", () => new Set<Drive>());

/** Calls a run's agent, in such a way that its calls and those of other runs can be told apart. */
export function amongRuns<T>(drive: Drive, body: () => T): Promise<Awaited<T>> {
  driven.add(drive);
  drive.ending.listen(() => driven.delete(drive));
  const name = AGENT_OF + drive.driver.run;
  return { [name]: async (): Promise<Awaited<T>> => await body() }[name]!();
}

/** The package whose queue is calling the current code, unless something in between has restored the job's context. */
function callingQueue(): string | undefined {
  for (const script of frames().map((it) => (it.isAsync() ? "" : scriptOf(it)))) {
    if (script === "node:async_hooks") return undefined;
    const queue = QUEUE.exec(script)?.[1];
    if (queue) return queue;
  }
  return undefined;
}

/** Returns nothing if the call may be made at once. Otherwise the promise rejects, unless it may be made after all. */
export function checkOwner(here: InAgent, { name, args }: Subject, isEffect: boolean): Promise<void> | undefined {
  const queue = isEffect && here.isItem && !here.isTied && callingQueue();
  if (queue) {
    const risk = "which may have put it on another item's record, so it was not made";
    return Promise.reject(new Invalid(`${name} was started inside a map by ${queue}, ${risk}; ${REMEDY}`));
  }
  const owners = here.isTied ? [] : likelierOwners(here.drive, args);
  if (owners.length > 0 && callingQueue()) return Promise.reject(mixUp(here.drive, name, owners));
  // A run whose job is in some other queue has no call of its own meanwhile.
  const idle = isEffect ? owners.filter((it) => it.openCalls === 0) : [];
  if (idle.length > 0) return unlessAwaitedHere(here.drive, name, idle);
  here.drive.seen.used(args);
  return undefined;
}

/** Refuses to give an effect's key to a job that may be another effect's. The target would drop one of the two. */
export function checkKeyOwner(drive: Drive): void {
  const effects = [...new Set(driven).add(drive)].reduce((sum, it) => sum + it.openEffects.size, 0);
  const queue = effects > 1 && callingQueue();
  if (queue) throw new Invalid(`effectKey() was called in a job of ${queue}, which may be another effect's; ${REMEDY}`);
}

function likelierOwners(drive: Drive, args: readonly unknown[]): Drive[] {
  const { seen } = drive;
  if (driven.size < 2 || !seen.isComplete || !driven.has(drive)) return [];
  const { marks } = partsOf(args);
  const foreign = marks.filter((it) => !seen.has(it));
  if (foreign.length === 0) return [];
  const own = marks.filter((it) => seen.wasGiven(it));
  return [...driven].filter((it) => foreign.some((mark) => it.seen.wasGiven(mark)) && own.every((m) => it.seen.has(m)));
}

async function unlessAwaitedHere(drive: Drive, name: string, owners: Drive[]): Promise<void> {
  // By now whoever made the call is awaiting it, and V8 follows the chain of promises to them.
  await afterTick();
  const awaiting = frames().filter((it) => it.isAsync() && isOurs(scriptOf(it)));
  const agent = awaiting.map((it) => it.getFunctionName()).find((it) => it?.startsWith(AGENT_OF));
  // The chain from a turn or an item ends at its loop or map.
  const isOwn = agent
    ? agent === AGENT_OF + drive.driver.run
    : awaiting.some((it) => /(loop|map)\.js/.test(scriptOf(it)));
  const idle = owners.filter((it) => it.openCalls === 0 && driven.has(it));
  if (!isOwn && idle.length > 0) throw mixUp(drive, name, idle);
}

/** Also stops the run that the call belongs to, if only one can, or its agent could take this for the call's failure. */
function mixUp(drive: Drive, name: string, [owner, another]: Drive[]): Error {
  const error = new Invalid(
    `${name} has the data of run ${owner?.driver.run}, but a queue that they share started it in the context of run ` +
      `${drive.driver.run}, so it was not made; ${REMEDY}`,
  );
  if (!another) owner?.abort(error);
  return error;
}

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
import { partsOf, type Seen } from "./seen.js";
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

/** A run that may have jobs in a queue. */
interface Owner {
  readonly run: string;
  readonly seen: Seen;
  /** Until the run stops in this process. */
  drive: Drive | undefined;
  /** Whether one of its jobs has been caught in another's context, so that more are likely. */
  hasStrayed: boolean;
}

/** A run that parks or fails leaves its jobs in the queue, and would make them again. So many are remembered. */
const MOST_STOPPED = 50;

const { driven, stopped, agents } = shared("owners of jobs", () => ({
  driven: new Set<Owner>(),
  stopped: [] as Owner[],
  /** The drives whose data all comes through `Seen`. A graph's does not. */
  agents: new WeakSet<Drive>(),
}));

/** Calls a run's agent, in such a way that its calls and those of other runs can be told apart. */
export async function amongRuns<T>(drive: Drive, body: () => T): Promise<Awaited<T>> {
  const owner: Owner = { run: drive.driver.run, seen: drive.seen, drive, hasStrayed: false };
  let hasReturned = false;
  driven.add(owner);
  agents.add(drive);
  drive.ending.listen(() => {
    driven.delete(owner);
    owner.drive = undefined;
    if ((!hasReturned || owner.hasStrayed) && stopped.push(owner) > MOST_STOPPED) stopped.shift();
  });
  const name = AGENT_OF + owner.run;
  const result = await { [name]: async (): Promise<Awaited<T>> => await body() }[name]!();
  hasReturned = true;
  return result;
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
  const owners = here.isTied ? [] : likelierOwners(here.drive, args, isEffect);
  if (owners.length > 0 && callingQueue()) return Promise.reject(mixUp(here.drive, name, owners));
  if (isEffect && owners.some(mayBeQueued)) return unlessAwaitedHere(here.drive, name, owners);
  here.drive.seen.used(args);
  return undefined;
}

/** Refuses to give an effect's key to a job that may be another effect's. The target would drop one of the two. */
export function checkKeyOwner(drive: Drive): void {
  let effects = drive.openEffects.size;
  for (const other of driven) if (other.drive !== drive) effects += other.drive?.openEffects.size ?? 0;
  const queue = effects > 1 && callingQueue();
  if (queue) throw new Invalid(`effectKey() was called in a job of ${queue}, which may be another effect's; ${REMEDY}`);
}

/** The runs whose data fits `args` better than that of the run in whose context they are passed. */
function likelierOwners(drive: Drive, args: readonly unknown[], isEffect: boolean): Owner[] {
  const { seen } = drive;
  if (!seen.isComplete || !agents.has(drive)) return [];
  const { marks } = partsOf(args);
  const foreign = marks.filter((it) => !seen.has(it));
  if (foreign.length === 0) return [];
  const own = marks.filter((it) => seen.wasGiven(it));
  const fits = (other: Owner): boolean =>
    foreign.some((it) => other.seen.wasGiven(it)) &&
    own.every((it) => other.seen.has(it)) &&
    other.run !== drive.driver.run;
  return [...driven, ...(isEffect ? stopped : [])].filter(fits);
}

/** A run that waits for its job in a queue has, as a rule, no call of its own open. */
function mayBeQueued(owner: Owner): boolean {
  return owner.hasStrayed || owner.drive?.openCalls === 0;
}

/** Any other queue shows only in this: the agent awaits a promise of the queue's, and not the job's calls. */
async function unlessAwaitedHere(drive: Drive, name: string, owners: Owner[]): Promise<void> {
  // By now whoever made the call is awaiting it, and V8 follows the chain of promises to them.
  await afterTick();
  const awaiting = frames().filter((it) => it.isAsync() && isOurs(scriptOf(it)));
  const agent = awaiting.map((it) => it.getFunctionName()).find((it) => it?.startsWith(AGENT_OF));
  // The chain from a turn or an item ends at its loop or map.
  const isInFrame = awaiting.some((it) => /\b(loop|map)\.js/.test(scriptOf(it)));
  const isOwn = agent ? agent === AGENT_OF + drive.driver.run : isInFrame;
  if (!isOwn && owners.some(mayBeQueued)) throw mixUp(drive, name, owners.filter(mayBeQueued));
}

/** If only one run can own the call, this stops that run too, so that its agent cannot take it for a failure. */
function mixUp(drive: Drive, name: string, owners: Owner[]): Error {
  const error = new Invalid(
    `${name} has the data of run ${owners[0]?.run}, but a queue that they share started it in the context of run ` +
      `${drive.driver.run}, so it was not made; ${REMEDY}`,
  );
  if (new Set(owners.map((it) => it.run)).size > 1) return error;
  for (const owner of owners) {
    owner.hasStrayed = true;
    owner.drive?.abort(error);
  }
  return error;
}

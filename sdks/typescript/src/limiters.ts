/**
 * Noticing a call that Bottleneck or fastq has started in the wrong context.
 *
 * They start the next job from the one that ends, so the new job inherits that one's async context. If run B's payment
 * starts in run A's context, it goes on A's record, and B's replay pays again. `bind` prevents that.
 *
 * A closure does not say whose it is. So a job that is not bound is refused only if its arguments hold something that
 * another run was given, and that run then stands still while the job is held back. The refusal goes to whoever awaits
 * the job. No run is stopped on suspicion.
 */

import { reachesBody, type Traceable } from "./awaiters.js";
import type { Drive, InAgent } from "./context.js";
import { shared } from "./copies.js";
import { Invalid } from "./errors.js";
import { frames, scriptOf } from "./frames.js";
import { partsOf, type Seen } from "./seen.js";
import { afterMicrotasks, comesTrue } from "./tick.js";

/** A call, as far as it can show whose it is. */
export interface Subject {
  readonly name: string;
  readonly args: readonly unknown[];
}

export const REMEDY = "tie the job to its run when you queue it, as in limiter.schedule(ow.bind(() => …))";

/** The packages that are known to start a job in another's context. */
const QUEUE = /[\\/]node_modules[\\/](bottleneck|fastq)[\\/]/;

/** How long a job is held back, to see whether the run that it seems to belong to goes on without it. */
const HELD_MS = 2000;

/** A run that may have jobs in a queue. */
interface Owner {
  readonly run: string;
  readonly seen: Seen;
  /** Until the run stops in this process. */
  drive: Drive | undefined;
  /** Whether one of its jobs has been caught in another's context, so that more are likely. */
  hasStrayed: boolean;
}

/** A run that fails for one stray job leaves its others in the queue. So many such runs are remembered. */
const MOST_STRAYED = 50;

const { driven, strayed } = shared("owners of jobs", () => ({
  /** Only agents are here. A graph's data does not all come through `Seen`. */
  driven: new Map<Drive, Owner>(),
  strayed: [] as Owner[],
}));

/** Notes that an agent is being driven, until that ends. Returns what to call if the agent returns. */
export function noteDrive(drive: Drive): () => void {
  const owner: Owner = { run: drive.driver.run, seen: drive.seen, drive, hasStrayed: false };
  driven.set(drive, owner);
  drive.ending.listen(() => {
    driven.delete(drive);
    owner.drive = undefined;
    if (owner.hasStrayed && strayed.push(owner) > MOST_STRAYED) strayed.shift();
  });
  return () => void (owner.hasStrayed = false);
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

/** Rejects if the call, whose promise it is given, may not be made. */
type Check = (awaited: Traceable<unknown>) => Promise<void>;

/** Returns nothing if the call may be made at once. */
export function ownerCheck(here: InAgent, subject: Subject, isEffect: boolean): Check | undefined {
  const [{ drive, isTied }, { name, args }] = [here, subject];
  const isItemsEffect = isEffect && here.isItem;
  const owners = isTied ? [] : likelierOwners(drive, args);
  const queue = !isTied && (isItemsEffect || owners.length > 0) && callingQueue();
  if (!queue) return (drive.seen.used(args), isTied ? undefined : lateCheck(here, name, owners.length > 0));
  return async () => {
    if (isItemsEffect) {
      const risk = "which may have put it on another item's record, so it was not made";
      throw new Invalid(`${name} was started inside a map by ${queue}, ${risk}; ${REMEDY}`);
    }
    const owner = await waitingOwner(drive, owners);
    if (!owner) return drive.seen.used(args);
    owner.hasStrayed = true;
    throw new Invalid(
      `${name} has the data of run ${owner.run}, but ${queue} started it in the context of run ` +
        `${drive.driver.run}, so it was not made; ${REMEDY}`,
    );
  };
}

/**
 * An agent that has returned finishes the calls that its context still makes, and any queue may start another run's job
 * there. So if anything suggests that, the call is held back while another run stands still, and refused if that run
 * does not go on. `isForeign` says that its arguments do.
 */
function lateCheck({ drive, work }: InAgent, name: string, isForeign: boolean): Check | undefined {
  const isStill = (it: Drive): boolean => it !== drive && driven.has(it) && it.open.size === 0;
  const still = new Map([...driven.keys()].filter(isStill).map((it) => [it, it.moves]));
  if (!work || still.size === 0) return undefined;
  const waiting = (): Drive | undefined => [...still.keys()].find((it) => isStill(it) && it.moves === still.get(it));
  const isSuspect = isForeign || callingQueue() !== undefined;
  return async (awaited) => {
    await afterMicrotasks();
    if (!work.hasEnded || !(isSuspect || reachesBody(await awaited.trace()))) return;
    if (await comesTrue(() => !waiting(), HELD_MS)) return;
    throw new Invalid(
      `${name} was started where ${work.what} of run ${drive.driver.run} has ended, and may be a job of run ` +
        `${waiting()?.driver.run}, so it was not made; await it or, if a queue that runs share started it, ${REMEDY}`,
    );
  };
}

/** Refuses to give an effect's key to a job that may be another effect's. The target would drop one of the two. */
export function checkKeyOwner(drive: Drive): void {
  let effects = drive.openEffects.size;
  for (const other of driven.keys()) if (other !== drive) effects += other.openEffects.size;
  const queue = effects > 1 && callingQueue();
  if (queue) throw new Invalid(`effectKey() was called in a job of ${queue}, which may be another effect's; ${REMEDY}`);
}

/** The runs whose data fits `args` better than that of the run in whose context they are passed. */
function likelierOwners(drive: Drive, args: readonly unknown[]): Owner[] {
  const { seen } = drive;
  if (!seen.isComplete || !driven.has(drive)) return [];
  const { marks } = partsOf(args);
  const foreign = marks.filter((it) => !seen.has(it));
  if (foreign.length === 0) return [];
  const own = marks.filter((it) => seen.wasGiven(it));
  const fits = (other: Owner): boolean =>
    foreign.some((it) => other.seen.wasGiven(it)) &&
    own.every((it) => other.seen.has(it)) &&
    other.run !== drive.driver.run;
  return [...driven.values(), ...strayed].filter(fits);
}

/** The one of `owners` that is waiting for the job, if any. Such a run does not end, and has no call of its own open. */
async function waitingOwner(drive: Drive, owners: Owner[]): Promise<Owner | undefined> {
  const isClear = (): boolean => owners.some((it) => it.hasStrayed) || owners.every((it) => !it.drive);
  drive.heldCalls++;
  await comesTrue(isClear, HELD_MS);
  drive.heldCalls--;
  return owners.find((it) => it.hasStrayed || (it.drive && openCalls(it.drive) === it.drive.heldCalls));
}

function openCalls(drive: Drive): number {
  return [...drive.open].filter((it) => it.kind !== "timer").length;
}

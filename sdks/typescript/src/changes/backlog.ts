/**
 * The changes that are on record, and that this drive has not yet made again.
 *
 * Suppose one reply asks for `choose` and `refund`, and `choose` ends while `refund` waits for approval. A resume makes
 * both calls again, in any order and at any speed. `refund` must not execute until the chosen card is back, so a tool
 * that has no outcome yet waits for the recorded changes of its group: the calls that are replayed together with it.
 */

import type { Drive, InAgent } from "../context.js";
import { Stopped } from "../errors.js";
import type { Change } from "./carried.js";
import { isLeftBehind } from "./left-behind.js";

/** Only so many of the run's latest calls are read. */
const MOST_CALLS = 1000;

type Recorded = Pick<Change, "call" | "attempt" | "group">;
type Tagged = { $?: unknown; changes?: Recorded } | null;
interface View {
  calls: { outcome: { result?: Tagged; error?: { data?: Tagged } } | null }[];
}

/**
 * A call's group is that of the `reply` that asked for it: a later reply may not come until this call has ended.
 *
 * Another item of a map may not have begun, and a graph never runs a finished task again, so those are apart too. But if
 * the graph keeps its tasks' changes and brings them back itself, all the tasks of one input and step are together.
 */
export function groupOf({ drive, unit }: InAgent, reply: string, isKept: boolean): string {
  let group = `${isKept ? drive.task().split(" ", 2).join(" ") : drive.task()} ${reply}`;
  for (let it = unit; it; it = it.outer) group += `/${it.index ?? ""}`;
  return group;
}

function unitOf(group: string): string {
  return /(\/\d*)*$/.exec(group)![0];
}

const backlogs = new WeakMap<Drive, Backlog>();

export class Backlog {
  /** The attempts whose changes have been made, and the calls that the agent has given up. */
  readonly passed = new Set<string>();
  #recorded: Promise<Recorded[]> | undefined;

  static of(drive: Drive): Backlog {
    if (!backlogs.has(drive)) backlogs.set(drive, new Backlog());
    return backlogs.get(drive)!;
  }

  /** A call of `group` whose change is still to be made. */
  async first(drive: Drive, group: string): Promise<string | undefined> {
    const recorded = await (this.#recorded ??= read(drive));
    // That of an effect which was left behind names a reply of its own turn, and not the one that asked again.
    const mayBeIn = (it: Recorded): boolean =>
      (it.group ?? "") === group || (unitOf(it.group ?? "") === unitOf(group) && isLeftBehind(drive, it));
    return recorded.find((it) => !this.passed.has(it.attempt) && !this.passed.has(it.call) && mayBeIn(it))?.call;
  }
}

async function read(drive: Drive): Promise<Recorded[]> {
  try {
    const { calls } = await drive.store.sendTagged<View>("describe", { run: drive.driver.run, calls: MOST_CALLS });
    const values = calls.map(({ outcome }) => outcome?.result ?? outcome?.error?.data);
    return values.flatMap((it) => (it?.$ === "changed" && it.changes?.attempt ? [it.changes] : []));
  } catch (error) {
    // The store's trouble must not be taken for the tool's failure.
    drive.abort(error as Error);
    throw new Stopped();
  }
}

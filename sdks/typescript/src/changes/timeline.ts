/**
 * The edits that one drive has made to its tools' contexts, in the order in which they first happened.
 *
 * Parallel tools do not end in the order in which they edit. So each edit has a stamp, and one that is replayed late is
 * put in its place: the later ones are taken back, and made again after it. The edits of an attempt that is not recorded
 * are taken out in the same way. A context therefore always holds what a replay would make of it.
 */

import type { Drive, OpenTurn } from "../context.js";
import { contentsOf, itemOf, patch } from "./containers.js";
import { applyEdit, editBetween, type Node, type Snapshot, snapshotOf, type Undo, undoOf } from "./edits.js";
import { basisOf } from "./left-behind.js";
import { hasAlready, trace } from "./traces.js";

/** One attempt of one call of a tool. */
export interface Author {
  /** The tool's name and the model's id for the call. */
  readonly call: string;
  /** Random. */
  readonly attempt: string;
}

export interface Edit {
  readonly stamp: number;
  readonly nodes: Node[];
  /** In a conversation, a digest of what it replaced. */
  readonly basis?: string;
  /** Whether it came after an edit of a tool that was still running. It may not fit until that has been replayed. */
  readonly follows?: true;
  /**
   * The fields that it has overwritten after a tool that was still running. Suppose two tools each add one to a count,
   * and only the second is recorded. Its 2 includes the first's 1, so the first must not add that again on a retry.
   */
  over?: (Author & { node: number; key: unknown })[];
}

interface Made extends Author {
  readonly edit: Edit;
  readonly context: object;
  readonly objects: object[];
  readonly undo: Undo;
  /** Why it does not fit the context as that is now. */
  misfit?: string | undefined;
}

/** Only the edits of parallel tools are ever moved, so older ones can be forgotten. */
const MOST_KEPT = 1000;

const timelines = new WeakMap<Drive, Timeline>();

export class Timeline {
  /** The attempts that have begun in this drive, and have not returned. */
  readonly unfinished = new Set<string>();
  /** How many calls have no outcome yet. */
  open = 0;
  /** The attempts whose edits have been made. A business key can give one outcome to two calls. */
  readonly #known = new WeakMap<object, Set<string>>();
  #made: Made[] = [];
  #counted: (Author & { object: object; key: unknown })[] = [];
  #clock = 0;
  /** In a conversation, the turn whose edits these are, and the latest stamp that has come with an outcome in it. */
  #turn: OpenTurn | undefined;
  #lastSettled = 0;

  static of(drive: Drive): Timeline {
    if (!timelines.has(drive)) timelines.set(drive, new Timeline());
    const timeline = timelines.get(drive)!;
    // Each turn has its own copy of the state, and its stamps may be from another drive's clock.
    if (timeline.#turn !== drive.turn) [timeline.#turn, timeline.#made, timeline.#lastSettled] = [drive.turn, [], 0];
    return timeline;
  }

  /** Notes what a running tool has done since `before`. Throws `Invalid` if that cannot be recorded. */
  note(author: Author, context: object, before: Snapshot, isInTurn: boolean): Edit | undefined {
    this.#skipCounted(author, before);
    const after = snapshotOf(context);
    const { nodes, objects } = editBetween(before, after);
    if (nodes.length === 0) return undefined;
    const others = this.#made.filter((it) => it.call !== author.call && this.unfinished.has(it.attempt));
    const over = overwritten(others, nodes, objects);
    const edit: Edit = {
      stamp: ++this.#clock,
      nodes,
      ...(isInTurn && { basis: basisOf(nodes, context, before) }),
      ...(others.length && { follows: true }),
      ...(over.length && { over }),
    };
    this.#add({ ...author, edit, context, objects, undo: undoOf(nodes, objects, before, after) });
    this.#count(edit, objects);
    return edit;
  }

  /** Makes recorded edits, unless the context has them. */
  replay(author: Author, context: object, edits: readonly Edit[]): void {
    const known = this.#known.get(context) ?? new Set();
    if (known.has(author.attempt)) return;
    this.#known.set(context, known.add(author.attempt));
    for (const edit of edits) {
      this.#clock = Math.max(this.#clock, edit.stamp);
      const made = { call: author.call, attempt: author.attempt, edit, context, objects: [], undo: [] };
      if (hasAlready(context, edit.nodes, idOf(made))) continue;
      const isLater = (it: Made): boolean => (it.edit.stamp - edit.stamp || +(it.attempt > made.attempt)) > 0;
      for (const it of [made, ...this.#rewind(isLater)]) this.#apply(it);
      this.#count(edit, made.objects);
    }
  }

  /** Notes that the outcome of one of this turn's own calls has come with `edits`. */
  noteSettled(edits: readonly Edit[]): void {
    for (const { stamp } of edits) this.#lastSettled = Math.max(this.#lastSettled, stamp);
  }

  /**
   * Makes the edits of an earlier turn, as if they were new. Returns false if one rests on data that has changed.
   *
   * Their place in this turn is not on record, but the order of outcomes is. So they go just after the edits that have
   * come with earlier outcomes, and before any later ones of tools that are still running.
   */
  carry({ call, attempt }: Author, context: object, edits: readonly Edit[]): boolean {
    const known = this.#known.get(context) ?? new Set();
    if (known.has(attempt)) return true;
    this.#known.set(context, known.add(attempt));
    const stamp = this.#lastSettled + 0.5;
    this.#clock = Math.max(this.#clock, Math.ceil(stamp));
    for (const { nodes, basis } of edits) {
      if (basis !== basisOf(nodes, context, snapshotOf(context))) return false;
      this.#apply({ call, attempt, edit: { stamp, nodes }, context, objects: [], undo: [] });
    }
    const moved = this.#rewind((it) => it.edit.stamp > stamp);
    for (const it of moved.toSorted((a, b) => a.edit.stamp - b.edit.stamp)) this.#apply(it);
    return true;
  }

  /** Takes back the edits of an attempt that will not be recorded. */
  withdraw({ attempt }: Author): void {
    for (const it of this.#rewind((it) => it.attempt === attempt)) if (it.attempt !== attempt) this.#apply(it);
  }

  /** An edit that could not be made. One that follows another tool's is excused while calls `areOpen`. */
  misfit(areOpen: boolean): (Author & { misfit?: string | undefined }) | undefined {
    return this.#made.find((it) => it.misfit && !(it.edit.follows && areOpen));
  }

  get hasEdits(): boolean {
    return this.#clock > 0;
  }

  /** The objects that an attempt has changed. */
  changedBy({ attempt }: Author): object[] {
    return this.#made.flatMap((it) => (it.attempt === attempt ? it.undo.map(([container]) => container) : []));
  }

  /** The call has its outcome, and a model may use its id again. */
  end(call: string): void {
    this.#counted = this.#counted.filter((it) => it.call !== call);
  }

  /** Takes back the first edit that passes `test` and all after it, and returns them. */
  #rewind(test: (made: Made) => boolean): Made[] {
    const first = this.#made.findIndex(test);
    const taken = first < 0 ? [] : this.#made.splice(first);
    for (const made of taken.toReversed()) {
      takeBack(made);
      trace(made.context, made.edit.nodes, idOf(made), false);
    }
    return taken;
  }

  #apply(made: Made): void {
    try {
      made.misfit = undefined;
      applyEdit(made.context, made.edit.nodes, made.objects, made.undo);
    } catch (error) {
      takeBack(made);
      made.misfit = (error as Error).message;
    }
    this.#add(made);
  }

  #add(made: Made): void {
    trace(made.context, made.edit.nodes, idOf(made), !made.misfit);
    if (this.#made.push(made) > MOST_KEPT) this.#made.shift();
  }

  #count({ over = [] }: Edit, objects: object[]): void {
    for (const { node, ...rest } of over) this.#counted.push({ ...rest, object: objects[node]! });
  }

  /** Puts back each field that has been set again by a call whose earlier attempt is counted in it. */
  #skipCounted({ call, attempt }: Author, before: Snapshot): void {
    const repeated = this.#counted.filter(({ object, key, ...author }) => {
      const old = author.call === call && author.attempt !== attempt && before.get(object)?.contents;
      return old && !Object.is(itemOf(old, key), itemOf(contentsOf(object), key));
    });
    for (const { object, key } of repeated) patch(object, { set: [[key, itemOf(before.get(object)!.contents!, key)]] });
    this.#counted = this.#counted.filter((it) => !repeated.includes(it));
  }
}

function overwritten(others: Made[], nodes: Node[], objects: object[]): NonNullable<Edit["over"]> {
  const hasSet = (other: Made, object: object, key: unknown): boolean =>
    !!other.edit.nodes[other.objects.indexOf(object)]?.set?.some(([it]) => it === key);
  return nodes.flatMap(({ set = [] }, node) =>
    set.flatMap(([key, value]) =>
      others
        .filter((it) => "value" in value && hasSet(it, objects[node]!, key))
        .map(({ call, attempt }) => ({ call, attempt, node, key })),
    ),
  );
}

function takeBack({ undo }: Made): void {
  for (const [container, back] of undo.splice(0).reverse()) patch(container, back);
}

function idOf({ attempt, edit }: Made): string {
  return `${attempt} ${edit.stamp}`;
}

/**
 * What one call of a tool changes in its context, from its first attempt to its outcome.
 *
 * An attempt's edits stand only if they are recorded: with its own outcome, or with what its lookup finds. They are taken
 * back if it is retried, times out or is left for a person to settle, as a replay would know nothing of them.
 */

import { randomUUID } from "node:crypto";
import { scheduler } from "node:timers/promises";
import { context, type Drive, type InAgent, InCall, type Unit } from "../context.js";
import { detached } from "../detached.js";
import { Invalid } from "../errors.js";
import type { Finding } from "../invocation.js";
import type { Call } from "../native.js";
import { Backlog } from "./backlog.js";
import { Carrier, type Change, withChange } from "./carried.js";
import { snapshotOf } from "./edits.js";
import { isLeftBehind } from "./left-behind.js";
import { variableOf } from "./outside.js";
import { watchPrivateFields } from "./private.js";
import { type Edit, Timeline } from "./timeline.js";
import { passTo, Watcher } from "./watcher.js";

interface Attempt extends Change {
  readonly edits: Edit[];
  readonly watcher: Watcher;
  readonly checkPrivateFields: () => void;
  hasEnded: boolean;
  isVoid: boolean;
}

const PATIENCE_MS = 60_000;
const POLL_MS = 5;

/** The turn or the item in which a tool has changed each container. */
const changedIn = new WeakMap<object, Unit>();

/** The drive and the unit in which a tool was first given each context. */
const firstGiven = new WeakMap<object, { drive: WeakRef<Drive>; unit: Unit | undefined }>();

export class Changes extends Carrier {
  readonly #here: InAgent;
  readonly #name: string;
  readonly #call: string;
  readonly #group: string;
  readonly #context: object | undefined;
  readonly #timeline: Timeline;
  #latest: Attempt | undefined;
  #isRefused = false;
  #stopListening: (() => void) | undefined;

  constructor(here: InAgent, name: string, id: string, context: unknown, group: string) {
    super();
    this.#group = group;
    [this.#here, this.#name, this.#call] = [here, name, `${name} ${id}`];
    this.#context = typeof context === "object" && context !== null ? context : undefined;
    this.#timeline = Timeline.of(here.drive);
    this.#refuseIfOutlived();
    if (this.#context && firstGiven.get(this.#context)?.drive.deref() !== here.drive) {
      firstGiven.set(this.#context, { drive: new WeakRef(here.drive), unit: here.unit });
    }
    this.#timeline.open++;
  }

  get change(): Change | undefined {
    const latest = this.#latest;
    if (!latest?.hasEnded || latest.isVoid || latest.edits.length === 0) return undefined;
    const edits = latest.edits.map(({ over, ...edit }) => {
      const open = over?.filter((it) => this.#timeline.unfinished.has(it.attempt));
      return open?.length ? { ...edit, over: open } : edit;
    });
    return { run: latest.run, call: latest.call, attempt: latest.attempt, group: this.#group, edits };
  }

  get isRefused(): boolean {
    return this.#isRefused;
  }

  async catchUp(call: Call): Promise<void> {
    const [{ drive }, deadline] = [this.#here, performance.now() + PATIENCE_MS];
    while (this.#context && !(await call.hasOutcome())) {
      const first = await Backlog.of(drive).first(drive, this.#group);
      if (first === undefined) return;
      if (performance.now() > deadline) {
        drive.refuse(
          `${this.#name} must first see what the call ${first} changed in its context, and that call has not been ` +
            `made again within ${PATIENCE_MS / 1000} s; let the two run in parallel as they did, or fork the run ` +
            "from before them",
        );
      }
      // Outside the agent's context, as to wait for another call is to be idle.
      await detached(() => scheduler.wait(POLL_MS));
    }
  }

  /** Runs the tool once, and returns what is to be recorded. Unless it `mustEnd`, the drive's end abandons it. */
  async attempt(work: () => unknown, mustEnd: boolean): Promise<unknown> {
    if (!this.#context) return work();
    this.discard();
    const result = await this.#watch((this.#latest = this.#begin(this.#context)), work, mustEnd);
    return withChange(result, this.#isRefused ? undefined : this.change);
  }

  /** If the lookup `ask` finds that the effect happened, what the tool and it have changed goes with that result. */
  async lookUp(ask: () => unknown): Promise<unknown> {
    if (!this.#context) return ask();
    if (!this.#latest || this.#latest.isVoid) this.#latest = this.#begin(this.#context);
    const found = (await this.#watch(this.#latest, ask, false)) as Finding | undefined;
    if (this.#isRefused) return { happened: undefined };
    return found?.happened === true ? { ...found, result: withChange(found.result, this.change) } : found;
  }

  async #watch(attempt: Attempt, work: () => unknown, mustEnd: boolean): Promise<unknown> {
    const { drive } = this.#here;
    attempt.hasEnded = false;
    this.#timeline.unfinished.add(attempt.attempt);
    this.#stopListening ??= drive.ending.listen(() => {
      if (!mustEnd || this.#latest?.hasEnded) this.discard();
    });
    // A step that is left behind goes on, even if its framework says that it has ended. So it is still watched.
    const [where, stop] = [context.getStore(), (): void => attempt.watcher.stop()];
    const signal = !mustEnd && where instanceof InCall ? where.controller.signal : undefined;
    signal?.addEventListener("abort", () => this.#withdraw(attempt));
    const leave = mustEnd ? undefined : drive.ending.listen(stop);
    try {
      let result;
      try {
        result = await attempt.watcher.run(work);
      } finally {
        if (!signal?.aborted || drive.ending.given) [stop, leave].forEach((it) => it?.());
        this.#finish(attempt);
      }
      this.#timeline.unfinished.delete(attempt.attempt);
      return result;
    } finally {
      if (drive.ending.given) this.#withdraw(attempt);
    }
  }

  /** Takes back what the latest attempt has changed, and whatever it goes on to change. */
  discard(): void {
    if (this.#latest) this.#withdraw(this.#latest);
  }

  /** The call has its outcome, which came with `received`. That is also `change`, unless it is another call's. */
  settle(change: Change | undefined, received: Change | undefined): void {
    const { passed } = Backlog.of(this.#here.drive);
    if (received) passed.add(received.attempt);
    else if (this.#here.cancellation?.given) passed.add(this.#call);
    const isOwn = change !== undefined && change.attempt === this.#latest?.attempt;
    this.#stopListening?.();
    if (!isOwn) this.discard();
    if (this.#latest) this.#timeline.unfinished.delete(this.#latest.attempt);
    if (change && this.#context) {
      passTo(undefined);
      if (isOwn || !this.isFromAnotherTurn(change)) {
        this.#timeline.replay(change, this.#context, isOwn ? [] : change.edits);
        this.#timeline.noteSettled(change.edits);
      } else if (!this.#timeline.carry(change, this.#context, change.edits)) {
        this.#failTurn();
      }
      this.#markUnit(change);
    }
    this.#timeline.end(this.#call);
    refuseMisfit(this.#here.drive, --this.#timeline.open > 0);
    if (change) this.#refuseIfOutside(change);
  }

  /** Whether `change` is that of a call in another turn of this conversation. A provider may use an id again. */
  isFromAnotherTurn(change: Change): boolean {
    const { drive, turn } = this.#here;
    return !!turn && (isLeftBehind(drive, change) || change.call !== this.#call || change.group !== this.#group);
  }

  /** The turn is failed directly, as a framework would make words for the model of what a tool throws. */
  #failTurn(): void {
    const refused = new Invalid(
      `${this.#name} was not called again, as an earlier turn had left it behind. The change that it made to its ` +
        "context cannot be made again, as this turn has other data there; have the tool add to a list that the " +
        "first state already has, or return what the turn should store",
    );
    this.#here.turn?.fail(refused);
  }

  #begin(context: object): Attempt {
    const author = { call: this.#call, attempt: randomUUID() };
    const watcher = new Watcher(context, (before) => {
      const edit = this.#timeline.note(author, context, before, !!this.#here.turn);
      if (edit) attempt.edits.push(edit);
      if (attempt.isVoid) this.#timeline.withdraw(author);
    });
    const attempt: Attempt = {
      ...author,
      run: this.#here.drive.driver.run,
      edits: [],
      watcher,
      checkPrivateFields: watchPrivateFields(context),
      hasEnded: false,
      isVoid: false,
    };
    return attempt;
  }

  #finish(attempt: Attempt): void {
    attempt.hasEnded = true;
    if (attempt.isVoid) return;
    try {
      if (attempt.watcher.fault) throw attempt.watcher.fault;
      attempt.checkPrivateFields();
      this.#here.drive.store.encode(this.change, "it");
    } catch (error) {
      this.#isRefused = true;
      const refused = new Invalid(
        `${this.#name} made a change to its context that cannot be recorded, so a replay would lack it: ` +
          `${(error as Error).message}; put only plain data there, and make clients before the run`,
      );
      this.#here.drive.abort(refused);
    }
  }

  #withdraw(attempt: Attempt): void {
    if (attempt.isVoid) return;
    attempt.isVoid = true;
    passTo(undefined);
    this.#timeline.unfinished.delete(attempt.attempt);
    this.#timeline.withdraw(attempt);
  }

  #markUnit(change: Change): void {
    const { unit } = this.#here;
    if (unit) for (const it of this.#timeline.changedBy(change)) changedIn.set(it, unit);
  }

  /** The outcome is on record by now, so once the code has been put right the run goes on from here. */
  #refuseIfOutside(change: Change): void {
    const { drive, unit } = this.#here;
    if (!unit || !this.#context) return;
    const variables = this.#timeline.changedBy(change).map((it) => variableOf(unit, it));
    const variable = variables.find((it) => it !== undefined);
    if (variable === undefined && isWithin(unit, firstGiven.get(this.#context)!.unit)) return;
    drive.refuse(
      `${this.#name} changed its context in ${unit.code.what}, and that data outlives it` +
        `${variable ? `, in the variable ${variable}` : ""}. A resume skips what has finished, and so would lack ` +
        `the change; ${unit.code.remedy}`,
    );
  }

  /** A turn or an item that has ended is never replayed, so its changes could not be made again. */
  #refuseIfOutlived(): void {
    const { drive, unit } = this.#here;
    if (!this.#context || !this.#timeline.hasEdits) return;
    for (const container of snapshotOf(this.#context).keys()) {
      const other = changedIn.get(container);
      if (!other || isWithin(other, unit)) continue;
      drive.refuse(
        `the context of ${this.#name} was changed by a tool in another turn of a loop or item of a map, which a ` +
          "resume does not replay; keep that data in the loop's state, or give each item a context of its own",
      );
    }
  }
}

function isWithin(outer: Unit, inner: Unit | undefined): boolean {
  return !!inner && (inner === outer || isWithin(outer, inner.outer));
}

/** Makes the recorded changes of calls that will not be replayed. */
export function restore(drive: Drive, context: unknown, changes: readonly Change[]): void {
  for (const { attempt } of changes) Backlog.of(drive).passed.add(attempt);
  if (typeof context !== "object" || context === null) return;
  const timeline = Timeline.of(drive);
  passTo(undefined);
  for (const change of changes) if (change.edits.length) timeline.replay(change, context, change.edits);
  for (const { call } of changes) timeline.end(call);
  refuseMisfit(drive, true);
}

function refuseMisfit(drive: Drive, areCallsOpen: boolean): void {
  const edit = Timeline.of(drive).misfit(areCallsOpen);
  if (!edit) return;
  drive.refuse(
    `the change that the call ${edit.call} made to its context cannot be made again, as ${edit.misfit}; ` +
      "give it a context of the shape that it had",
  );
}

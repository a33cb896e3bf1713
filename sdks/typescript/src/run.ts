/** Handles on runs. */

import { answer } from "./call.js";
import { refuseInAgent } from "./context.js";
import { recognised } from "./copies.js";
import { type Budget, budgetText } from "./costs.js";
import { Invalid, type Wait } from "./errors.js";
import type { ErrorClass } from "./failures.js";
import type { Finding } from "./invocation.js";
import { abortable } from "./native.js";
import { amount, choice, only, refuse, text } from "./options.js";
import { type Store, Written } from "./store.js";
import {
  type Balance,
  type TreeNode,
  type Cancellation,
  type Chunk,
  type Difference,
  type Effect,
  type Entry,
  readChunks,
  type Snapshot,
  type Status,
  view,
} from "./views.js";

/** Just after the entry of this number, or a time. */
export type Moment = number | Date;

/** A JSON Patch (RFC 6902). */
export type Patch = readonly { op: string; path: string; value?: unknown; from?: string }[];

/** A fork may change one of `answer`, `result`, `state` and `patch`. */
export interface ForkOptions {
  readonly at?: Moment;
  /** Another answer to the question there. */
  readonly answer?: unknown;
  /** Another result for the step there. */
  readonly result?: unknown;
  readonly state?: unknown;
  /** A change to that result or state. */
  readonly patch?: Patch;
  /** It repeats none of its parent's effects, and asks before any other unless this is "live". */
  readonly effects?: "ask" | "live";
}

const CHANGES = ["answer", "result", "state", "patch"] as const;

function moment(at: Moment | undefined): object | undefined {
  if (at instanceof Date) return { time: amount("a time", Math.max(at.getTime(), 0)) };
  return at === undefined ? undefined : { seq: amount("at", at) };
}

/** A handle on one run. Each use of it reads the store afresh, and throws `NotFound` if there is no such run. */
export class Run<T = unknown> {
  readonly #store: () => Promise<Store>;
  readonly #errors: readonly ErrorClass[] | undefined;
  readonly id: string;
  /** On the handle that `fork` or `revert` returns, the effects that came after its starting point. */
  readonly leftBehind: readonly Effect[];

  /** @internal */
  constructor(store: () => Promise<Store>, id: string, errors?: readonly ErrorClass[], leftBehind: Effect[] = []) {
    [this.#store, this.id, this.#errors, this.leftBehind] = [store, text("a run's id", id), errors, leftBehind];
  }

  async #send<R>(name: string, request: (store: Store) => object): Promise<R> {
    const store = await this.#store();
    return store.send(name, { run: this.id, ...request(store) });
  }

  async #describe(at?: Moment, calls = 0): Promise<Snapshot> {
    return view(await this.#send("describe", () => ({ at: moment(at), calls })));
  }

  async status(): Promise<Status> {
    return (await this.#describe()).status;
  }

  /** Why the run is not moving. */
  async waits(): Promise<Wait[]> {
    return (await this.#describe()).waits;
  }

  /** The latest checkpoint of its loop as plain JSON, or `null` if it has no loop. */
  async state(at?: Moment): Promise<unknown> {
    return (await this.#describe(at)).state;
  }

  /** Its state, calls and waits as they stood `at` a moment, or else now. */
  snapshot(at?: Moment): Promise<Snapshot> {
    return this.#describe(at, Number.MAX_SAFE_INTEGER);
  }

  /** The run and its descendants, each before its own children. */
  async tree(at?: Moment): Promise<TreeNode[]> {
    return view(await this.#send("tree", () => ({ at: moment(at) })));
  }

  /** What differs between this run `at` a moment and the `other`, or this run, at the moment `to`. */
  async diff(options: { other?: Run | string; at?: Moment; to?: Moment }): Promise<Difference[]> {
    const { other = this, at, to } = only("diff", options, ["other", "at", "to"]);
    const sides = [
      [this.id, moment(at)],
      [other instanceof Run ? other.id : other, moment(to)],
    ];
    return JSON.parse(await (await this.#store()).native.diff(JSON.stringify(sides))) as Difference[];
  }

  /** Its journal, from entry `start`. A fork's begins with the entries that it shares with its parent. */
  async entries(options: { start?: number; limit?: number } = {}): Promise<Entry[]> {
    const { start = 0, limit = 2 ** 52 } = only("entries", options, ["start", "limit"]);
    const entries: Entry[] = [];
    while (entries.length < amount("limit", limit)) {
      const request = { from: amount("start", start) + entries.length, limit: limit - entries.length };
      const page = view<Entry[]>(await this.#send("entries", () => request));
      if (page.length === 0) break;
      entries.push(...page);
    }
    return entries;
  }

  /** Waits for whoever drives the run to end it. Throws its error, `Waiting` or `Cancelled`. */
  async result(options: { signal?: AbortSignal } = {}): Promise<T> {
    const [{ signal }, store] = [only("result", options, ["signal"]), await this.#store()];
    return answer(await abortable(signal, (abort) => store.native.outcome(this.id, abort)), this.#errors) as T;
  }

  /**
   * What the run emits after `cursor`, as it is synced. It ends when the run does or, unless `follow` is set, when the
   * run waits for a person or a signal.
   */
  async *stream(
    options: { cursor?: number; follow?: boolean; signal?: AbortSignal } = {},
  ): AsyncGenerator<Chunk, void> {
    const [{ follow, signal }, store] = [only("stream", options, ["cursor", "follow", "signal"]), await this.#store()];
    for (let cursor = amount("cursor", options.cursor ?? 0); ;) {
      const page = readChunks(
        await abortable(signal, (abort) => store.native.chunks(this.id, cursor, !!follow, abort)),
      );
      if (page.length === 0) return;
      for (const chunk of page) {
        cursor = chunk.cursor;
        yield chunk;
      }
    }
  }

  /**
   * Answers a question or an approval, perhaps on behalf of `by`. Throws `Conflict` if another answer has won.
   *
   * The `reason` goes on record, and for a denial it reaches the agent as `Denied.reason`.
   */
  async answer(wait: string, value: unknown, options: { by?: string; reason?: string } = {}): Promise<void> {
    await this.#send("answer", (store) => ({
      ...only("answer", options, ["by", "reason"]),
      wait,
      answer: store.value(value, "the answer"),
    }));
  }

  /** Says whether an effect in doubt happened. */
  async settle(wait: string, finding: Finding): Promise<void> {
    if (typeof finding?.happened !== "boolean") refuse("a finding", "happened(result) or notHappened()", finding);
    await this.#send("settle", (store) => ({
      wait,
      finding: finding.happened ? { happened: store.value(finding.result, "the result") } : "not_happened",
    }));
  }

  /**
   * Sends a signal, which is kept until the agent receives it. Sending it again with the same `key` does nothing.
   * Returns the cursor from which `stream` gives whatever the run emits in reply.
   */
  async signal(name: string, value: unknown = null, options: { key?: string } = {}): Promise<number> {
    if (options?.key === undefined) refuseInAgent("Run.signal", "use ow.signal, or give it a key");
    const request = (store: Store): object => ({
      ...only("signal", options, ["key"]),
      name,
      value: store.value(value, "the signal"),
    });
    return (await this.#send<{ cursor: number }>("signal", request)).cursor;
  }

  /** Adds to the nearest budget over the run. */
  async topUp(more: Budget): Promise<Balance> {
    refuseInAgent("Run.topUp");
    return view(await this.#send("top_up", () => ({ more: new Written(budgetText(more)) })));
  }

  /** Lets the calls that are executing finish, and starts no new one. */
  async pause(options: { reason?: string } = {}): Promise<void> {
    refuseInAgent("Run.pause");
    await this.#send("pause", () => only("pause", options, ["reason"]));
  }

  /**
   * Ends a pause, and hands a run that is stuck or has failed back to workers. With `keepRecorded`, the steps so far
   * keep their results even for other arguments.
   */
  async resume(options: { keepRecorded?: boolean } = {}): Promise<void> {
    refuseInAgent("Run.resume");
    await this.#send("resume", () => ({
      keep_recorded: only("resume", options, ["keepRecorded"]).keepRecorded ?? false,
    }));
  }

  /**
   * Queues a failed run again, even if it has made effects since its failure, such as an apology.
   *
   * Returns those effects. They are left behind: the same call gets its recorded result, and is not made again.
   */
  async retry(): Promise<Effect[]> {
    refuseInAgent("Run.retry");
    return (await this.#send<{ left_behind: Effect[] }>("retry", () => ({}))).left_behind;
  }

  /** Ends the run and its descendants, and reports what it had done. No effect begins after this returns. */
  async cancel(options: { reason?: string } = {}): Promise<Cancellation> {
    return view(await this.#send("cancel", () => only("cancel", options, ["reason"])));
  }

  /**
   * Changes the step's result or the checkpoint at entry `at`, or else the latest checkpoint. The run goes on from
   * there. Returns the effects that this leaves behind.
   */
  async edit(patch: Patch, options: { at?: number } = {}): Promise<Effect[]> {
    refuseInAgent("Run.edit");
    const request = (store: Store): object => ({
      ...only("edit", options, ["at"]),
      amendment: { patch: store.json(patch, "the patch") },
    });
    return (await this.#send<{ left_behind: Effect[] }>("edit", request)).left_behind;
  }

  /** Queues a new run that goes on from a moment of this one, and leaves this one as it is. */
  async fork(id: string, options: ForkOptions = {}): Promise<Run<T>> {
    return this.#fork(id, only("fork", options, ["at", "effects", ...CHANGES]), false);
  }

  /**
   * A fork that, when it is run, first undoes the effects after the moment `to`, newest first. Nothing is undone until
   * then, and those in its `leftBehind` whose `undo` is false never are.
   */
  async revert(id: string, options: { to: Moment; effects?: "ask" | "live" }): Promise<Run<T>> {
    const { to, effects } = only("revert", options, ["to", "effects"]);
    return this.#fork(id, { at: to ?? refuse("to", "an entry's number or a time", to), effects }, true);
  }

  async #fork(id: string, options: ForkOptions, undo: boolean): Promise<Run<T>> {
    refuseInAgent(undo ? "Run.revert" : "Run.fork");
    const [change, another] = CHANGES.filter((it) => options[it] !== undefined);
    if (another) throw new Invalid(`a fork changes one thing, not both ${change} and ${another}`);
    const { left_behind } = await this.#send<{ left_behind: Effect[] }>("fork", (store) => ({
      new: id,
      at: moment(options.at),
      amendment: change && { [change]: store[change === "patch" ? "json" : "value"](options[change], `the ${change}`) },
      effects: { live: choice("effects", options.effects, ["ask", "live"]) === "live", undo },
      dry_run: false,
    }));
    return new Run(this.#store, id, this.#errors, left_behind);
  }
}

recognised(Run, "Run");

/** What can be seen of runs. Values are plain JSON here. */

import { type Budget, type Cost, NOTHING } from "./costs.js";
import type { Wait } from "./errors.js";
import { untag } from "./values.js";

export type Status = "queued" | "running" | "waiting" | "completed" | "failed" | "cancelled";

interface Ended {
  readonly result?: unknown;
  readonly error?: { readonly class: string; readonly message: string };
}

/** One entry of a run's journal. `data` is its payload. */
export interface Entry {
  readonly seq: number;
  readonly time: Date;
  readonly kind: string;
  readonly actor: string;
  readonly principal: string;
  readonly epoch: number | null;
  readonly settles: number | null;
  readonly data: Record<string, unknown>;
}

interface Outline {
  readonly id: string;
  readonly agent: string;
  readonly status: Status;
  /** What its own calls have cost. */
  readonly spent: Cost;
}

interface Standing extends Outline {
  readonly queue: string;
  /** Whether it is queued, and no worker that is present would take it. */
  readonly unattended: boolean;
  /** Its oldest calls, of those that have been executing for ten seconds or more. */
  readonly executing: { readonly kind: string; readonly name: string; readonly since: Date }[];
  /** The length of its journal. */
  readonly entries: number;
  readonly updated: Date;
  readonly forkedFrom: { readonly run: string; readonly seq: number } | null;
}

/** A run in a list. `waits` has the kinds of its waits. */
export interface RunSummary extends Standing {
  readonly waits: string[];
  /** The run at the top of its tree, unless that is itself. */
  readonly root: string | null;
}

/** The budget that `run` was given, and what the runs that share it have spent or reserved. */
export interface Balance {
  readonly run: string;
  readonly limit: Budget;
  readonly spent: Cost;
}

/** A run in a tree, `depth` levels below the top. `latest` is the last call that it had made. */
export interface TreeNode extends Outline {
  readonly depth: number;
  readonly waits: string[];
  readonly latest: string | null;
}

/** A run at one moment. */
export interface Snapshot extends Standing, Ended {
  readonly started: Date;
  readonly parent: string | null;
  /** Those over it now, outermost first. */
  readonly budgets: Balance[];
  readonly input: unknown;
  readonly state: unknown;
  /** The calls of turns and items that had ended are not among them. */
  readonly calls: (Ended & { seq: number; kind: string; name: string; args: unknown })[];
  readonly waits: Wait[];
  /** The signals that it has been sent and has not received. Once it has ended, it never will. */
  readonly unreadSignals: { seq: number; name: string }[];
  /** An outline of each file in its workspace. */
  readonly files: Record<string, string>;
}

/** An effect that has happened, as entry `seq` of `run` says. `undo` is whether the run at hand undoes it. */
export interface Effect extends Ended {
  readonly run: string;
  readonly seq: number;
  readonly name: string;
  readonly args: unknown;
  readonly undoable: boolean;
  readonly undo: boolean;
}

/** What a cancelled run had done. Effects `inFlight` are still executing, and will have their outcomes recorded. */
export interface Cancellation {
  readonly happened: Effect[];
  readonly inDoubt: Wait[];
  readonly inFlight: Wait[];
  readonly descendants: number;
}

/** One place where two runs differ, with what each has there. */
export interface Difference {
  readonly path: string;
  readonly before?: unknown;
  readonly after?: unknown;
  /** Why the two do not show the difference, if they do not. */
  readonly note?: string;
}

/** A piece of a run's stream. Having read it, go on from its `cursor`. */
export interface Chunk {
  readonly cursor: number;
  /** Tells the step or effect that emitted it from all others. `name` is that one's name. */
  readonly call: string;
  readonly name: string;
  readonly value: unknown;
  /** If set, it has no value, and says that its call is being attempted again: that one's chunks so far are void. */
  readonly superseded: boolean;
}

/** The chunks in the engine's JSON. */
export function readChunks(json: string): Chunk[] {
  return (JSON.parse(json) as Chunk[]).map(({ cursor, call, name, value, superseded }) => ({
    cursor,
    call,
    name,
    value: untag(value),
    superseded: !!superseded,
  }));
}

/** Something that has happened to a run or a record, such as `run.question`. Go on from its `cursor`. */
export interface Event {
  readonly cursor: number;
  readonly type: string;
  readonly timestamp: Date;
  readonly data: Record<string, unknown>;
}

const TIMES = ["time", "started", "updated", "timestamp", "since"];

/** The engine's JSON with its own fields in this language's idiom. What users wrote lies deeper, and is left alone. */
export function view<T>(json: unknown): T {
  const field = ([name, value]: [string, unknown]): [string, unknown] => {
    if (TIMES.includes(name)) return [name, new Date(value as number)];
    if (name === "spent") return [name, { ...NOTHING, ...(value as Cost) }];
    return [
      name.replace(/_(.)/g, (_, letter: string) => letter.toUpperCase()),
      name === "budgets" || name === "executing" ? view(value) : value,
    ];
  };
  return (Array.isArray(json) ? json.map(view) : Object.fromEntries(Object.entries(json as object).map(field))) as T;
}

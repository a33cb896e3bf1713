/**
 * One thread's checkpoints, as notes in its run.
 *
 * Notes are never changed, so each is one operation, and an index of them can be brought up to date by reading only
 * those that are new. A large value is an attachment, which the note names by how many entries before it that is.
 *
 * An edit takes the run back to an earlier entry, and says so in a note. The progress that was noted after that entry
 * is then forgotten.
 */

import type { RunnableConfig } from "@langchain/core/runnables";
import { Invalid, NotFound } from "../errors.js";
import type { Runtime } from "../runtime.js";
import { type Store, Written } from "../store.js";
import { read } from "../values.js";
import type { Settings } from "./settings.js";

/** Not Python's, as neither can read what the other serialises. */
export const AGENT = "langgraph.js";
/** Where a config has a thread's id and the epoch of its lease. LangGraph stores no key that begins so. */
export const LEASE = "__onceward_lease";
const INLINE_BYTES = 256;
/** The attachment that the engine shows as the run's state. */
const STATE_TOPIC = "onceward.state";

/** What a serialiser makes of a value. */
export type Typed = [type: string, bytes: Uint8Array];
export type Text = [type: string, latin1: string];
/** A value as text, or the entry that holds it. */
export type Ref = Text | number;

/** In Latin-1 a message is the same text wherever it comes in a list, so it is stored once. */
export function asText([type, bytes]: Typed): Text {
  return [type, Buffer.from(bytes).toString("latin1")];
}

export function fromText([type, text]: Text): Typed {
  return [type, new Uint8Array(Buffer.from(text, "latin1"))];
}

/** What the adapter reads of a config's `configurable`. */
export interface Address {
  thread_id?: string | number;
  checkpoint_ns?: string;
  checkpoint_id?: string;
  checkpoint_map?: Record<string, string>;
  [LEASE]?: [thread: string, epoch: number];
}

export function address(config: RunnableConfig | undefined): Address {
  return config?.configurable ?? {};
}

export interface Key {
  ns: string;
  id: string;
}

export interface Saved extends Key {
  parent: string | null;
  checkpoint: Ref;
  metadata: Ref;
}

export interface Write {
  task: string;
  path: string;
  index: number;
  channel: string;
  value: Ref;
}

interface Writes extends Key {
  task: string;
  path: string;
  writes: [index: number, channel: string, value: Ref][];
  /** The ids of the interrupts among them. */
  asks?: string[];
  /** How many answers they keep for the task. */
  answers?: number;
}

type Note =
  | ({ op: "put"; values: [channel: string, version: string, value: Ref][] } & Saved)
  | ({ op: "writes" } & Writes)
  | { op: "invoked"; input: number; settings: string }
  | { op: "rewound"; at: number; state?: number }
  | { op: "clear" };

/** The notes that an edit takes back. What has been deleted stays so. */
const PROGRESS = new Set<Note["op"]>(["put", "writes", "rewound"]);

/** Those of a note that is being written. */
export class Attachments {
  readonly items: { topic: string; value: Text | Written }[] = [];

  /** With what people are to see as the thread's state from now on. */
  static showing(store: Store, state: unknown): Attachments {
    const attached = new Attachments();
    try {
      attached.items.push({ topic: STATE_TOPIC, value: store.value(state, "the state") });
      return attached;
    } catch (error) {
      // Each channel may be within the limit on a value's size, when all together are not.
      if (error instanceof Invalid && state !== null) return Attachments.showing(store, null);
      throw error;
    }
  }

  add(topic: string, typed: Typed): Ref {
    if (typed[1].length < INLINE_BYTES) return asText(typed);
    // Each goes before the others, so that its distance from the note is known now.
    return -this.items.unshift({ topic: printable(topic).slice(0, 200) || "value", value: asText(typed) });
  }
}

/** `name` in printable ASCII. */
export function printable(name: string): string {
  return name.replace(/[^ -[\]-~]/g, (it) => `\\u${it.charCodeAt(0).toString(16).padStart(4, "0")}`);
}

const joined = (...parts: (string | number)[]): string => JSON.stringify(parts);

export class Thread {
  readonly #checkpoints = new Map<string, Saved>();
  readonly #values = new Map<string, Ref>();
  readonly #writes = new Map<string, Map<string, Write>>();
  /** By interrupt: the tasks that have raised it, and how many answers each had then. */
  readonly #raised = new Map<string, Map<string, number>>();
  /** By task: how many it has now. */
  readonly #answers = new Map<string, number>();
  /** For each checkpoint that a person has edited, the entry that holds its new state. */
  readonly #edits = new Map<string, number>();
  /** Those of its callers, each with the number of the input that they were first given for. */
  #settings: [input: number, settings: Settings][] = [];
  #notes: [seq: number, note: Note][] = [];
  #next = 0;
  #clearedAt = 0;
  #adding: Promise<unknown> = Promise.resolve();

  constructor(
    readonly runtime: Runtime,
    readonly id: string,
    readonly budget: string | undefined,
  ) {}

  /** Newest first. */
  all(ns?: string): Saved[] {
    const found = [...this.#checkpoints.values()].filter((it) => ns === undefined || it.ns === ns);
    return found.sort(newestFirst);
  }

  /** With no `id`, the newest. */
  find(ns: string, id?: string): Saved | undefined {
    return id ? this.#checkpoints.get(joined(ns, id)) : this.all(ns)[0];
  }

  parent({ ns, parent }: Saved): Saved | undefined {
    return parent ? this.find(ns, parent) : undefined;
  }

  /** Changes whenever the graph stores a checkpoint, and never comes back. */
  get position(): string {
    return this.find("")?.id ?? `empty at ${this.#clearedAt}`;
  }

  get hasBeenRead(): boolean {
    return this.#next > 0;
  }

  editOf(ns: string, id: string | null | undefined): number | undefined {
    return id ? this.#edits.get(joined(ns, id)) : undefined;
  }

  /** Those of the latest caller for the input of that number. */
  settings(input: number): Settings | undefined {
    return this.#settings.findLast(([number]) => number <= input)?.[1];
  }

  /** The name of the latest caller's graph. */
  get graph(): string | undefined {
    return this.settings(Infinity)?.graph ?? undefined;
  }

  value(ns: string, channel: string, version: string | number): Ref | undefined {
    return this.#values.get(joined(ns, channel, String(version)));
  }

  writes({ ns, id }: Key): Write[] {
    return [...(this.#writes.get(joined(ns, id))?.values() ?? [])];
  }

  /** All that tasks have written to `channel`, under any checkpoint. */
  writtenTo(channel: string): Ref[] {
    const all = [...this.#writes.values()].flatMap((it) => [...it.values()]);
    return all.filter((it) => it.channel === channel).map((it) => it.value);
  }

  /** Whether a task has stored the answer to this interrupt. Given it again, it would take it for its next one's. */
  hasTaken(interrupt: string): boolean {
    return [...(this.#raised.get(interrupt) ?? [])].some(([task, had]) => (this.#answers.get(task) ?? 0) > had);
  }

  async catchUp(): Promise<this> {
    type Page = { notes: [number, Note][]; next: number; is_last: boolean };
    for (;;) {
      const page = await this.#send<Page>("read_notes", { from: this.#next }).catch((error: unknown) =>
        error instanceof NotFound ? undefined : Promise.reject(error),
      );
      if (!page) return this;
      for (const [seq, note] of page.notes) if (seq >= this.#next) this.#takeIn(seq, note);
      this.#next = Math.max(this.#next, page.next);
      if (page.is_last) return this;
    }
  }

  async read(ref: Ref): Promise<Typed> {
    if (typeof ref !== "number") return fromText(ref);
    return fromText((await this.attached(ref)) as Text);
  }

  async attached(seq: number): Promise<unknown> {
    type Entries = [{ event: { "note.attached": { value: unknown } } }];
    // Not the plain view, which hides the passwords of URLs.
    const { store } = await this.runtime.host();
    const [{ event }] = await store.sendTagged<Entries>("entries", { run: this.id, from: seq, limit: 1 });
    return read(JSON.stringify(event["note.attached"].value));
  }

  /** If `config` has the thread's lease, this is done under that, and so is refused once that is lost. */
  async add(note: Note, attachments = new Attachments(), config?: RunnableConfig): Promise<void> {
    const [holder, epoch] = address(config)[LEASE] ?? [];
    const request = {
      epoch: holder === this.id ? epoch : undefined,
      agent: AGENT,
      budget: this.budget && new Written(this.budget),
      note,
      attachments: attachments.items,
    };
    // One at a time, as LangGraph does not wait for a write before it makes the next.
    const added = this.#adding.then(() => this.#send("add_note", request));
    this.#adding = added.catch(() => {});
    await added;
  }

  async #send<T>(name: string, request: object): Promise<T> {
    return (await this.runtime.host()).store.send(name, { run: this.id, ...request });
  }

  #takeIn(seq: number, note: Note): void {
    if (note.op === "rewound") {
      this.#notes = this.#notes.filter(([at, { op }]) => at <= note.at || !PROGRESS.has(op));
      this.#settings = [];
      this.#forget();
      for (const earlier of this.#notes) this.#apply(...earlier);
    }
    this.#notes.push([seq, note]);
    this.#apply(seq, note);
  }

  #forget(): void {
    for (const it of [this.#checkpoints, this.#values, this.#writes, this.#raised, this.#answers, this.#edits])
      it.clear();
  }

  #apply(seq: number, note: Note): void {
    const placed = (ref: Ref): Ref => (typeof ref === "number" ? seq + ref : ref);
    if (note.op === "put") {
      const { ns, id, parent } = note;
      for (const [channel, version, ref] of note.values) this.#values.set(joined(ns, channel, version), placed(ref));
      const saved = { ns, id, parent, checkpoint: placed(note.checkpoint), metadata: placed(note.metadata) };
      this.#checkpoints.set(joined(ns, id), saved);
    } else if (note.op === "writes") {
      const [{ task, path }, writes] = [note, inner(this.#writes, joined(note.ns, note.id))];
      for (const [index, channel, ref] of note.writes) {
        // An error or an interrupt has a negative index, and takes the place of the task's last.
        if (index >= 0 && writes.has(joined(task, index))) continue;
        writes.set(joined(task, index), { task, path, index, channel, value: placed(ref) });
      }
      if (note.answers !== undefined) this.#answers.set(task, note.answers);
      for (const id of note.asks ?? []) inner(this.#raised, id).set(task, this.#answers.get(task) ?? 0);
    } else if (note.op === "invoked") {
      this.#settings.push([note.input, JSON.parse(note.settings) as Settings]);
    } else if (note.op === "rewound" && note.state !== undefined) {
      this.#edits.set(joined("", this.position), seq + note.state);
    } else if (note.op === "clear") {
      this.#forget();
      this.#clearedAt = seq;
    }
  }
}

export function newestFirst(a: Key, b: Key): number {
  return Number(a.id < b.id) - Number(a.id > b.id);
}

function inner<T>(maps: Map<string, Map<string, T>>, key: string): Map<string, T> {
  return maps.get(key) ?? maps.set(key, new Map()).get(key)!;
}

/** Memory across runs. In a run, a read is a step and a write is an effect on the ledger. */

import { answer, perform } from "./call.js";
import { Captured } from "./captured.js";
import { context, type InAgent, inAgent, InCall, isInsideCall, refuseInAgent } from "./context.js";
import { shared } from "./copies.js";
import { Invalid } from "./errors.js";
import { encodeError } from "./failures.js";
import { answerOrDiverge } from "./invocation.js";
import { type Call, type Compute, type Embeddings, type Memory as Stored, native, type Write } from "./native.js";
import { callable, count, only, refuse, text } from "./options.js";
import { builtin } from "./step.js";
import type { Store } from "./store.js";
import { read } from "./values.js";

/** A part of a namespace's name. A number means the same as its digits. */
export type NamePart = string | number | bigint;

type Vectors = Iterable<Iterable<number>>;

/** Makes a vector for each of the texts. It is given at most 96 at a time. */
export type Embed = (texts: string[]) => Vectors | Promise<Vectors>;

export interface SearchOptions {
  /** This process caches its vectors for as long as the function exists, so give the same one each time. */
  readonly embed: Embed;
  /** Ten by default. */
  readonly limit?: number;
  /** Only the keys that begin with this are searched. */
  readonly prefix?: string;
}

/** A value that a search has found. Its `score` is a cosine similarity, from -1 to 1. */
export interface Match<T = unknown> {
  readonly key: string;
  readonly value: T;
  readonly score: number;
}

type Asked = { key: string } | { prefix: string } | { text: string; prefix: string; limit: number };
type Row = [key: string, value: unknown, score?: number];

/** Makes the text of an update's new value. */
type Updater = (store: Store, from: Compute) => string;

/** Few enough for one request to any of the usual providers. */
export const TEXTS_AT_ONCE = 96;

const embeddings = shared("embeddings", () => new WeakMap<Embed, Embeddings>());

async function find(stored: Stored, namespace: string[], asked: Asked, embed?: Embed): Promise<Row[]> {
  if (!("text" in asked)) {
    const found = await ("key" in asked ? stored.get(namespace, asked.key) : stored.list(namespace, asked.prefix));
    return found.map((it) => [it.key, read(it.value)]);
  }
  if (!embeddings.has(embed!)) embeddings.set(embed!, new native.Embeddings());
  const search = await stored.search(namespace, asked.prefix, asked.text, embeddings.get(embed!)!);
  const vectors = await embedAll(embed!, search.missing());
  return search.rank(vectors, asked.limit).map((it) => [it.key, read(it.value), it.score]);
}

async function embedAll(embed: Embed, texts: string[]): Promise<number[][]> {
  const vectors: number[][] = [];
  for (let start = 0; start < texts.length; start += TEXTS_AT_ONCE) {
    const batch = texts.slice(start, start + TEXTS_AT_ONCE);
    const made = asArrays(await embed([...batch]));
    if (made.length !== batch.length) {
      throw new Invalid(`the embedding function was given ${batch.length} texts, and returned ${made.length} vectors`);
    }
    vectors.push(...made);
  }
  return vectors;
}

function asArrays(vectors: unknown): number[][] {
  const items = (it: unknown): unknown[] =>
    typeof it === "object" && it !== null && Symbol.iterator in it ? [...(it as Iterable<unknown>)] : wrong();
  const wrong = (): never => refuse("what embed returns", "an array of numbers for each text", vectors);
  return items(vectors).map((vector) => items(vector).map((it) => (typeof it === "number" ? it : wrong())));
}

const findInRun = builtin(
  "memory.read",
  (namespace: string[], asked: Asked, embed?: Embed) => {
    const { store, driver } = context.getStore()!.drive;
    return find(store.native.memory(driver.run), namespace, asked, embed);
  },
  { ignore: [2] },
);

/** Values under keys, which outlive runs. */
export class Memory<T = unknown> {
  readonly #namespace: string[];
  readonly #store: (() => Promise<Store>) | undefined;

  /** @internal With no `store`, it belongs to whichever run uses it. */
  constructor(namespace: readonly NamePart[], store?: () => Promise<Store>) {
    const isPart = (it: NamePart): boolean => ["string", "bigint"].includes(typeof it) || Number.isSafeInteger(it);
    if (namespace.length === 0 || !namespace.every(isPart)) {
      refuse("a namespace", 'named by strings or whole numbers, as in memory("customer", 7)', namespace);
    }
    [this.#namespace, this.#store] = [namespace.map((it) => text("a namespace's name", String(it))), store];
  }

  /** What `key` holds, or else `undefined`. */
  async get(key: string): Promise<T | undefined> {
    return (await this.#find({ key: text("a key", key) }))[0]?.[1] as T | undefined;
  }

  /** The keys that begin with `prefix`, in order, with their values. */
  async list(options: { prefix?: string } = {}): Promise<Map<string, T>> {
    const { prefix = "" } = only("list", options, ["prefix"]);
    return new Map((await this.#find({ prefix: text("prefix", prefix) })).map(([key, value]) => [key, value as T]));
  }

  /** The values that are nearest in meaning to `query`, best first. It compares at most 10,000. */
  async search(query: string, options: SearchOptions): Promise<Match<T>[]> {
    const { embed, limit = 10, prefix = "" } = only("search", options, ["embed", "limit", "prefix"]);
    const asked = { text: text("the query", query), prefix: text("prefix", prefix), limit: count("limit", limit) };
    const rows = await this.#find(asked, callable("embed", embed));
    return rows.map(([key, value, score]) => ({ key, value: value as T, score: score! }));
  }

  /** Stores `value` under `key`, in place of whatever was there. */
  async put(key: string, value: T): Promise<void> {
    if (value === undefined) throw new Invalid(`the value of ${key} is undefined; to remove the key, use delete`);
    await this.#write(key, (store) => store.encode(value, `the value of ${key}`));
  }

  /** Removes `key`, if it is there. The ledger keeps what it held until the namespace is erased. */
  async delete(key: string): Promise<void> {
    await this.#write(key);
  }

  /**
   * Stores `change(old)` under `key`, and returns that. If the key holds nothing, `old` is a copy of `default`.
   *
   * If somebody else writes first, `change` is called again with their value. So it must only compute.
   */
  update(key: string, change: (old: T) => T, options: { default: T }): Promise<T>;
  update(key: string, change: (old: T | undefined) => T): Promise<T>;
  async update(key: string, change: (old: T) => T, options: { default?: T } = {}): Promise<T> {
    const [{ default: otherwise }, what] = [only("update", options, ["default"]), `the function that updates ${key}`];
    callable(what, change);
    const where = context.getStore();
    if (where) new Captured(change).refuseChanges(where.drive, what, "use the value that update returns");
    const updater: Updater = (store, { held }) => {
      const made: unknown = change(read(held ?? store.encode(otherwise, `the default of ${key}`)) as T);
      if (made instanceof Promise) {
        made.catch(() => {});
        throw new Invalid(`${what} is async; it may be called again, so it must only compute`);
      }
      if (made === undefined) throw new Invalid(`${what} returned nothing; return the new value, or use delete`);
      return store.encode(made, `the new value of ${key}`);
    };
    return (await this.#write(key, undefined, updater)) as T;
  }

  /**
   * Removes all that the namespace has ever held, for good. It can then be used again, and starts empty.
   *
   * Returns the runs that have read or written it. They may hold copies, so erase those too.
   */
  async erase(options: { reason: string; owner?: string }): Promise<string[]> {
    const { reason, owner } = only("erase", options, ["reason", "owner"]);
    if (!this.#store) throw new Invalid("a run cannot erase memory; use rt.memory, from outside");
    const request = { namespace: this.#namespace, reason: text("reason", reason), owner };
    return (await (await this.#outside()).send<{ relatives: string[] }>("erase_memory", request)).relatives;
  }

  #outside(): Promise<Store> {
    refuseInAgent("rt.memory", "use ow.memory");
    return this.#store!();
  }

  async #find(asked: Asked, embed?: Embed): Promise<Row[]> {
    if (this.#store) return find((await this.#outside()).native.memory(undefined), this.#namespace, asked, embed);
    refuseOutsideRuns();
    return await findInRun(this.#namespace, asked, embed);
  }

  async #write(key: string, value?: (store: Store) => string, updater?: Updater): Promise<unknown> {
    const write = (store: Store): Write => ({
      namespace: this.#namespace,
      key: text("a key", key),
      value: value?.(store),
      isUpdate: !!updater,
    });
    if (this.#store) {
      const where = context.getStore();
      if (updater && where instanceof InCall && where.execution && !where.isOver) {
        throw new Invalid(`each attempt of ${where.name} would repeat rt.memory's update; use ow.memory`);
      }
      const store = await this.#outside();
      return writeDirectly(store, undefined, write(store), updater);
    }
    refuseOutsideRuns();
    if (!isInsideCall("ow.memory")) {
      const here = inAgent("ow.memory");
      return await writeInRun(here, write(here.drive.store), updater);
    }
    const where = context.getStore() as InCall;
    if (where.key === undefined || !where.execution) {
      throw new Invalid(`${where.name} may be repeated, and writes to memory; write from the agent, or in an effect`);
    }
    const { store, driver } = where.drive;
    const within = { effect: where.key, ...where.noteMemoryWrite(this.#namespace, key, !!updater) };
    return writeDirectly(store, driver.run, { ...write(store), within }, updater);
  }
}

function refuseOutsideRuns(): void {
  if (!context.getStore()) throw new Invalid("ow.memory was used outside a run; use rt.memory there");
}

async function writeDirectly(store: Store, run: string | undefined, write: Write, updater?: Updater): Promise<unknown> {
  const stored = store.native.memory(run);
  const made: Write["made"] = [];
  let next = await stored.write(write);
  while (next.compute) {
    made.push({ from: next.compute.digest, result: updater!(store, next.compute) });
    next = await stored.write({ ...write, made });
  }
  return answer(next.outcome!);
}

function writeInRun(here: InAgent, write: Write, updater?: Updater): Promise<unknown> {
  const { drive } = here;
  const take = async (call: Call): Promise<unknown> => {
    let next = await call.start();
    while (next.compute) {
      let ending;
      try {
        // A replay does not call it, so it can make no call that would have to be replayed.
        const where = new InCall(drive, "the function given to update");
        ending = { result: context.run(where, updater!, drive.store, next.compute) };
      } catch (error) {
        ending = { error: encodeError(drive.store, error) };
      }
      next = await call.computed(ending);
    }
    return answerOrDiverge(call, next.outcome!, [], drive);
  };
  const about = { kind: "message", name: "a write to memory", args: [write.namespace, write.key] } as const;
  return perform(here, () => drive.driver.remember(here.place, write), take, about);
}

/**
 * A namespace of memory, such as `memory("customer", 7)`, for use inside a run.
 *
 * A read is recorded, so a replay sees what the first execution saw. A write happens exactly once.
 */
export function memory<T = unknown>(...namespace: NamePart[]): Memory<T> {
  return new Memory(namespace);
}

/** Maps, and races among waits. */

import { perform } from "./call.js";
import { Cancellation, context, type InAgent, inAgent, type UnitCode } from "./context.js";
import { Invalid, Stopped, Withdrawn } from "./errors.js";
import { markAdded } from "./fields.js";
import { changedInPlace, hasChanged } from "./invocation.js";
import { type Call, native, type Place } from "./native.js";
import { callable, count, only, refuse, text } from "./options.js";
import { read } from "./values.js";

type Ending = { result: string; error?: undefined } | { error: unknown; result?: undefined };

export interface MapOptions {
  /** How many items run at once. Eight by default. */
  readonly limit?: number;
  /** What the map is recorded as: "map" by default. */
  readonly name?: string;
}

const REMEDY = "make it in there, and return what the agent needs of it";

/** Runs one item or branch at its own place. */
async function ending(at: InAgent, code: UnitCode, what: string, body: () => unknown): Promise<Ending> {
  try {
    const result = await context.run({ ...at, unit: { outer: at.unit, code } }, body);
    return { result: at.drive.store.encode(result, `the result of ${what}`) };
  } catch (error) {
    return { error };
  }
}

/** Starts each item as the driver hands it out. The promises never reject unheard. */
async function startAll<T>(call: Call, start: (index: number, place: Place) => Promise<T>): Promise<Promise<T>[]> {
  const started = [];
  for (let item; (item = await call.nextItem());) {
    started.push(start(item.index, item.place));
    started.at(-1)?.catch(() => {});
  }
  return started;
}

/**
 * Calls `body` on each of `items`, and returns the results in the items' order.
 *
 * Each item has a scope and a recorded result of its own, so finished items are never replayed. An item that waits or
 * throws does not stop the others. If any throw, the error of the first is thrown once all have ended.
 */
export async function map<I, T>(
  body: (item: I) => T,
  items: Iterable<I>,
  options: MapOptions = {},
): Promise<Awaited<T>[]> {
  const here = inAgent("map");
  const { limit = 8, name = "map" } = only("a map", options, ["limit", "name"]);
  callable("a map's body", body);
  count("limit", limit, 1);
  if (typeof items?.[Symbol.iterator] !== "function") refuse("a map's items", "an array, or other iterable", items);
  const [{ store, driver, causes }, all] = [here.drive, [...items]];
  const encoded = store.encode(markAdded(all), `the items of ${text("a map's name", name)}`);
  const resultOf = async (item: I): Promise<unknown> => {
    const before = typeof item === "object" && store.encode(item, "the item");
    const result = await body(item);
    if (before && hasChanged(here, () => item, before)) throw new Invalid(changedInPlace(name));
    return result;
  };
  const open = (): Call => driver.call(here.place, new native.Terms({ kind: "map" }), name, encoded);
  return perform(here, open, async (call) => {
    const code = { body, what: `an item of ${name}`, remedy: REMEDY };
    const endings = new Array<Ending>(all.length);
    for (const { index, result } of await call.openMap(all.length, limit)) endings[index] = { result };
    const running = await startAll(call, async (index, place) => {
      const at = { ...here, place, isTied: false, isItem: all.length > 1 };
      endings[index] = await ending(at, code, name, () => resultOf(all[index]!));
      await call.endItem(index, endings[index].result);
    });
    await Promise.all(running);
    const errors = endings.filter((it) => it.result === undefined).map((it) => it.error);
    if (errors.length > 0) {
      // Running again then retries the failed steps of all the items, and not of one at a time.
      causes.mark(errors[0], causes.behind(errors));
      await call.raising();
      throw errors[0];
    }
    await call.finishMap();
    return endings.map((it) => read(it.result!) as Awaited<T>);
  });
}

/** The position of the branch that won a `first`, and what it returned. */
export type Winner<B extends (() => unknown)[]> = {
  [P in keyof B]: { position: P extends `${infer N extends number}` ? N : number; value: Awaited<ReturnType<B[P]>> };
}[number];

/**
 * Calls each of `branches`, until one returns or throws.
 *
 * The winner is recorded, and the others are withdrawn: their questions close, a signal that one took can be received
 * again, and their calls never settle. An effect that one has begun is waited for.
 */
export async function first<B extends (() => unknown)[]>(...branches: B): Promise<Winner<B>> {
  const here = inAgent("first");
  if (branches.length === 0) throw new Invalid("first needs at least one branch");
  for (const it of branches) if (typeof it !== "function") refuse("a branch", "a function, as in () => ask(…)", it);
  const terms = new native.Terms({ kind: "first" });
  const open = (): Call => here.drive.driver.call(here.place, terms, "first", `{"branches":${branches.length}}`);
  return perform(here, open, async (call) => {
    const [recorded] = await call.openFirst(branches.length);
    const won: Ending & { index: number } = recorded ?? (await race(here, call, branches));
    await (won.result === undefined ? call.raising() : call.finishMap());
    if (won.result === undefined) throw won.error;
    return { position: won.index, value: read(won.result) } as Winner<B>;
  });
}

async function race(here: InAgent, call: Call, branches: (() => unknown)[]): Promise<Ending & { index: number }> {
  const cancellation = new Cancellation();
  const leave = here.cancellation?.listen(cancellation.cancel);
  try {
    const running = await startAll(call, async (index, place) => {
      const code = { body: branches[index]!, what: "a branch of first", remedy: REMEDY };
      const ended = await ending({ ...here, place, cancellation }, code, `branch ${index}`, branches[index]!);
      if (!(await call.win(index))) return undefined;
      await call.endItem(index, ended.result);
      return { ...ended, index };
    });
    return await new Promise((resolve, reject) => {
      for (const branch of running) branch.then((won) => won && resolve(won), reject);
      if (running.length === 0) reject(new Stopped());
    });
  } finally {
    leave?.();
    cancellation.cancel(new Withdrawn("another branch won"));
  }
}

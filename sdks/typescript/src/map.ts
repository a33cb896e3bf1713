/** Maps, and races among waits. */

import { perform } from "./call.js";
import { Captured } from "./captured.js";
import { Cancellation, type InAgent, inAgent, type UnitCode } from "./context.js";
import { Invalid, Withdrawn } from "./errors.js";
import { markAdded } from "./fields.js";
import { changedInPlace, hasChanged } from "./invocation.js";
import { type Call, native, type Next, type Place } from "./native.js";
import { callable, count, only, refuse, text } from "./options.js";
import { read } from "./values.js";
import { finishing } from "./work.js";

export interface MapOptions {
  /** How many items run at once. Eight by default. */
  readonly limit?: number;
  /** What the map is recorded as: "map" by default. */
  readonly name?: string;
}

const REMEDY = "make it in there, and return what the agent needs of it";

/**
 * Starts each item or branch as the driver hands it out, and returns the driver's last word, or throws the error that the
 * agent is to get. `start` returns an item's encoded result.
 */
async function runItems(
  here: InAgent,
  call: Call,
  start: (index: number, place: Place) => Promise<string>,
): Promise<Next> {
  const errors = new Map<number, unknown>();
  let next;
  while ((next = await call.start()).item) {
    const { index, place } = next.item;
    start(index, place).then(
      (result) => call.endItem(index, result),
      (error: unknown) => (errors.set(index, error), call.endItem(index, undefined)),
    );
  }
  if (!next.raised) return next;
  const raised = next.raised.map((index) => errors.get(index));
  // Running again then retries the failed steps of all the items, and not of one at a time.
  here.drive.causes.mark(raised[0], here.drive.causes.behind(raised));
  throw raised[0];
}

/** Runs one item or branch at its own place, and encodes its result. */
async function runAt(at: InAgent, code: UnitCode, index: number, what: string, body: () => unknown): Promise<string> {
  const result = await finishing({ ...at, unit: { outer: at.unit, code, index } }, code.what, body);
  return at.drive.store.encode(result, `the result of ${what}`);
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
  const [{ store, driver }, all] = [here.drive, [...items]];
  const encoded = store.encode(markAdded(all), `the items of ${text("a map's name", name)}`);
  new Captured(body).refuseChanges(
    here.drive,
    `an item of ${name}`,
    "return the value, and use the results of the map",
  );
  const resultOf = async (item: I): Promise<unknown> => {
    const before = typeof item === "object" && store.outline(item, "the item").text;
    const result = await body(item);
    if (before && hasChanged(here, () => item, before)) throw new Invalid(changedInPlace(name));
    return result;
  };
  const terms = new native.Terms({ kind: "map", length: all.length, limit });
  const open = (): Call => driver.call(here.place, terms, name, encoded);
  return perform(here, open, async (call) => {
    const code = { body, what: `an item of ${name}`, remedy: REMEDY };
    const { results } = await runItems(here, call, (index, place) => {
      const at = { ...here, place, isTied: false, isItem: all.length > 1 };
      return runAt(at, code, index, name, () => resultOf(all[index]!));
    });
    return results!.map((it) => read(it) as Awaited<T>);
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
  for (const it of branches) if (typeof it !== "function") refuse("a branch", "a function, as in () => ask(…)", it);
  for (const it of branches) {
    new Captured(it, true).refuseChanges(here.drive, "a branch of first", "return the value, and use the winner's");
  }
  const open = (): Call => here.drive.driver.first(here.place, branches.length);
  return perform(here, open, async (call) => {
    const cancellation = new Cancellation();
    const leave = here.cancellation?.listen(cancellation.cancel);
    try {
      const { winner, results } = await runItems(here, call, (index, place) => {
        const code = { body: branches[index]!, what: "a branch of first", remedy: REMEDY, isRace: true };
        return runAt({ ...here, place, cancellation }, code, index, `branch ${index}`, branches[index]!);
      });
      return { position: winner, value: read(results![0]!) } as Winner<B>;
    } finally {
      leave?.();
      cancellation.cancel(new Withdrawn("another branch won"));
    }
  });
}

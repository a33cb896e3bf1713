/** `History`. The core holds its items as text, so nothing that the program does can change one. */

import { inspect } from "node:util";
import type { StandardSchemaV1 } from "@standard-schema/spec";
import { recognised, shared } from "./copies.js";
import { Invalid } from "./errors.js";
import { type Items, native } from "./native.js";
import { read, write } from "./values.js";

/** No store's limit is higher. Its own is applied when the history is recorded. */
const DEEPEST_ITEM = 256;

/** Where a history has its items. */
export const ITEMS: unique symbol = shared("items of a history", () => Symbol("items")) as never;
/** Where it has their id, by which a deep comparison tells two histories apart. */
const ID: unique symbol = shared("id of a history", () => Symbol("id")) as never;

/**
 * A sequence that only grows, such as the messages of a conversation. Recording it costs only what was added.
 *
 * An item is recorded as it is pushed, and can never be changed: what is pushed, and what is read, is frozen.
 * `[...history]` gives a plain array.
 */
export class History<T> implements Iterable<T> {
  /** @internal */
  declare [ITEMS]: Items;
  /** @internal */
  declare [ID]: string;
  readonly [index: number]: T;

  constructor(items: Iterable<T> = []) {
    Object.defineProperty(this, ITEMS, { writable: true });
    hold(this, items instanceof History ? items[ITEMS] : appended(new native.Items(), items));
  }

  /**
   * A test for a schema, as in `z.custom(History.holding(Message))`: whether a value is a history whose items all fit
   * `item`. It looks at each item once.
   */
  static holding<T>(item: StandardSchemaV1<T, unknown>): (value: unknown) => value is History<T> {
    const checked = new native.Checked();
    const fits = (it: unknown): boolean => {
      const result = item["~standard"].validate(it);
      if (result instanceof Promise) throw new Invalid("the schema of a History's items may not be async");
      return !result.issues;
    };
    return (value): value is History<T> => {
      if (!(value instanceof History) || !value.slice(checked.passed(value[ITEMS])).every(fits)) return false;
      checked.add(value[ITEMS]);
      return true;
    };
  }

  get length(): number {
    return this[ITEMS].length;
  }

  /** Adds all of `items`, or none if one cannot be recorded. Returns the new length. */
  push(...items: T[]): number {
    return hold(this, appended(this[ITEMS], items)).length;
  }

  /** Another history, with these items after its own. The two then grow apart. */
  concat(...items: (T | readonly T[] | History<T>)[]): History<T> {
    return historyOf(appended(this[ITEMS], ([] as unknown[]).concat(...items)));
  }

  /** One item. A negative index counts from the end. */
  at(index: number): T | undefined {
    return index < -this.length ? undefined : this.slice(index, index + 1 || undefined)[0];
  }

  /** Some items, as an array's `slice` would give them. */
  slice(start = 0, end = this.length): T[] {
    const place = (at: number): number => Math.min(at < 0 ? Math.max(this.length + at, 0) : at, this.length);
    return (read(this[ITEMS].truncated(place(end)).text(place(start))) as T[]).map(frozen);
  }

  [Symbol.iterator](): Iterator<T> {
    return this.slice().values();
  }

  get [Symbol.isConcatSpreadable](): boolean {
    return true;
  }

  toJSON(): T[] {
    return this.slice();
  }

  [inspect.custom](): unknown {
    return { History: this.slice() };
  }
}

recognised(History, "History");

const isIndex = (key: string | symbol): key is string => typeof key === "string" && /^\d+$/.test(key);

// Without this, `history[0]` would be undefined, and an assignment to it would be lost.
Object.setPrototypeOf(
  History.prototype,
  new Proxy(
    {},
    {
      has: (target, key) => isIndex(key) || key in target,
      get: (target, key, history: History<unknown>): unknown =>
        isIndex(key) ? history.at(Number(key)) : Reflect.get(target, key, history),
      set(target, key, value, history) {
        if (isIndex(key)) throw new Invalid(`item ${key} of a History cannot be set; push it, or make a new History`);
        return Reflect.set(target, key, value, history);
      },
    },
  ),
);

/** A change to an item would be lost, so it is made to throw. */
function frozen<T>(value: T): T {
  const isPlain = Array.isArray(value) || (value instanceof Object && value.constructor === Object);
  if (isPlain) Object.values(Object.freeze(value)).forEach(frozen);
  return value;
}

function appended(before: Items, items: Iterable<unknown>): Items {
  const added = [...items];
  const grown = added.reduce<Items>((all, it) => all.appended(write(it, DEEPEST_ITEM, "an item of a History")), before);
  added.forEach(frozen);
  return grown;
}

function hold<T>(history: History<T>, items: Items): History<T> {
  return Object.assign(history, { [ITEMS]: items, [ID]: items.id });
}

export function historyOf<T>(items: Items): History<T> {
  return hold(new History(), items);
}

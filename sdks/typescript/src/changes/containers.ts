/**
 * The data in a tool's context: what holds other values, how two states of it differ, and how to patch it.
 *
 * A context also holds clients, such as a database's pool. A client changes its own insides all the time, and a replay
 * has no use for that, so nothing looks inside one.
 */

import { EventEmitter } from "node:events";
import { types } from "node:util";
import { fieldsOf } from "../ignored.js";
import { isCredential } from "../secrets.js";
import { isPlainObject } from "../values.js";

export type Kind = "object" | "map" | "array" | "set" | "date";

/** What is directly in a container: by key for an object or a map, and in order for the others. */
export type Contents = Map<unknown, unknown> | unknown[];

/** Either keys to `delete` and `set`, or a splice. A splice with no `at` appends, however long the list is by then. */
export interface Patch<V = unknown> {
  delete?: unknown[];
  set?: [key: unknown, value: V][];
  at?: number;
  remove?: number;
  insert?: V[];
}

export const EMPTY: Record<Kind, () => object> = {
  object: () => ({}),
  map: () => new Map(),
  array: () => [],
  set: () => new Set(),
  date: () => new Date(0),
};

/** Nothing, for what is no container. The context itself is never taken for a client. */
export function kindOf(value: unknown, isContext = false): Kind | undefined {
  if (typeof value !== "object" || value === null) return undefined;
  if (Array.isArray(value)) return "array";
  if (types.isMap(value)) return "map";
  if (types.isSet(value)) return "set";
  if (types.isDate(value)) return "date";
  return isContext || !(isBytes(value) || isClient(value, new Set())) ? "object" : undefined;
}

/** Whether it is a value that is recorded whole, though it is an object. */
export function isBytes(value: unknown): value is ArrayBufferView | ArrayBufferLike | URL | Entries {
  return ArrayBuffer.isView(value) || types.isAnyArrayBuffer(value) || value instanceof URL || hasEntries(value);
}

type Entries = URLSearchParams | Headers | FormData;

export function hasEntries(value: unknown): value is Entries {
  // By its tag, as to name the class `Headers` would load all of `fetch`.
  if (typeof value !== "object" || value === null || types.isProxy(value)) return false;
  return ["URLSearchParams", "Headers", "FormData"].includes(Reflect.get(value, Symbol.toStringTag) as string);
}

/** A client has an async method, or emits events, or is an instance of a class and holds a function or a client. */
function isClient(value: object, seen: Set<object>): boolean {
  if (types.isProxy(value) || value instanceof EventEmitter || value instanceof EventTarget) return true;
  if (Symbol.toStringTag in value || hasAsyncMethod(value)) return true;
  if (isPlainObject(value)) return false;
  seen.add(value);
  return fieldsOf(value).some(([, it]) => {
    if (typeof it !== "object" || it === null) return typeof it === "function";
    const isData = Array.isArray(it) || types.isMap(it) || types.isSet(it) || isBytes(it);
    return !isData && !seen.has(it) && isClient(it, seen);
  });
}

function hasAsyncMethod(value: object | null): boolean {
  if (value === null || value === Object.prototype) return false;
  const members = Object.values(Object.getOwnPropertyDescriptors(value));
  return members.some((it) => types.isAsyncFunction(it.value)) || hasAsyncMethod(Reflect.getPrototypeOf(value));
}

export function contentsOf(container: object): Contents {
  if (types.isMap(container)) return new Map(container);
  if (Array.isArray(container) || types.isSet(container)) return [...(container as Iterable<unknown>)];
  if (types.isDate(container)) return [container.getTime()];
  // Its target is hidden, so it has to be asked.
  if (types.isProxy(container)) return new Map(Object.entries(container));
  const fields = fieldsOf(container);
  // An instance of a class may be a client after all, and one that renews its token must not have that stored.
  return new Map(isPlainObject(container) ? fields : fields.filter(([key]) => !isSecret(key)));
}

function isSecret(field: string): boolean {
  return isCredential(field) || /(^|_)token$/i.test(field);
}

export function itemOf(contents: Contents, key: unknown): unknown {
  return Array.isArray(contents) ? contents[key as number] : contents.get(key);
}

/** The patch that turns `before` into `after`, if they differ. */
export function difference(before: Contents, after: Contents): Patch | undefined {
  return Array.isArray(before)
    ? spliceBetween(before, after as unknown[])
    : keysBetween(before, after as typeof before);
}

function spliceBetween(before: unknown[], after: unknown[]): Patch | undefined {
  const shorter = Math.min(before.length, after.length);
  let [at, tail] = [0, 0];
  while (at < shorter && Object.is(before[at], after[at])) at++;
  if (at === before.length) return at === after.length ? undefined : { insert: after.slice(at) };
  while (at + tail < shorter && Object.is(before.at(-1 - tail), after.at(-1 - tail))) tail++;
  return { at, remove: before.length - at - tail, insert: after.slice(at, after.length - tail) };
}

function keysBetween(before: Map<unknown, unknown>, after: Map<unknown, unknown>): Patch | undefined {
  // A key that is out of its old order has been deleted and set again.
  const [deleted, inOrder] = [[] as unknown[], new Set<unknown>()];
  const positions = new Map([...after.keys()].map((it, at) => [it, at]));
  for (const key of before.keys()) {
    if (positions.get(key) === inOrder.size) inOrder.add(key);
    else deleted.push(key);
  }
  const set = [...after].filter(([key, it]) => !inOrder.has(key) || !Object.is(before.get(key), it));
  if (!deleted.length && !set.length) return undefined;
  return { ...(deleted.length && { delete: deleted }), ...(set.length && { set }) };
}

/** Changes `container` in place, and returns the patch that takes that back. */
export function patch(container: object, given: Patch): Patch {
  const before = contentsOf(container);
  if (Array.isArray(before)) {
    const { remove = 0, insert = [] } = given;
    const at = Math.min(given.at ?? Infinity, before.length);
    refill(container, before.slice(0, at).concat(insert, before.slice(at + remove)));
    return { at, remove: insert.length, insert: before.slice(at, at + remove) };
  }
  for (const key of given.delete ?? []) {
    if (container instanceof Map) container.delete(key);
    else delete (container as Record<string, unknown>)[key as string];
  }
  for (const [key, value] of given.set ?? []) {
    if (container instanceof Map) container.set(key, value);
    else
      Object.defineProperty(container, key as string, { value, writable: true, enumerable: true, configurable: true });
  }
  return difference(contentsOf(container), before) ?? {};
}

/** The keys that a patch deletes or sets. */
export function keysOf({ delete: deleted = [], set = [] }: Patch): unknown[] {
  return [...deleted, ...set.map(([key]) => key)];
}

function refill(container: object, items: unknown[]): void {
  if (Array.isArray(container)) {
    container.length = items.length;
    items.forEach((it, at) => (container[at] = it));
  } else if (container instanceof Set) {
    container.clear();
    for (const it of items) container.add(it);
  } else {
    (container as Date).setTime(items.at(-1) as number);
  }
}

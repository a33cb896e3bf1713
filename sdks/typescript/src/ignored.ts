/**
 * Noticing that a step or an effect has changed data that it was passed under `ignore`.
 *
 * A replay does not execute the call, so it would not make the change. A client changes its own insides all the time,
 * and that does no harm. So only data is watched: arrays, maps, sets, dates, bytes, and objects with no methods. In an
 * object that has functions among its fields, the fields that those mention are taken for its insides.
 *
 * The object that it is called on is not recorded either, so the fields of `this` that its body names are watched too.
 */

import { createHash } from "node:crypto";
import { types } from "node:util";
import { Carrier } from "./changes/carried.js";
import { History, ITEMS } from "./history.js";
import { sourceOf } from "./syntax.js";

const COLLECTIONS = new Set<unknown>([Array.prototype, Map.prototype, Set.prototype]);

/** Watching blocks the event loop. So only so many objects are watched, and only the size of a larger collection. */
const MOST_WATCHED = 2000;

/** Whether the class of `value`, or one that it extends, has methods or getters. */
export function hasMethods(value: object): boolean {
  const prototype = Object.getPrototypeOf(value) as object | null;
  if (prototype === null || prototype === Object.prototype) return false;
  return Reflect.ownKeys(prototype).some((it) => it !== "constructor") || hasMethods(prototype);
}

/** The own fields of `value` that hold values. No getter is run. */
export function fieldsOf(value: object): [string, unknown][] {
  if (types.isProxy(value)) return [];
  return Object.entries(Object.getOwnPropertyDescriptors(value)).flatMap(([key, it]) =>
    it.enumerable && "value" in it ? [[key, it.value] as [string, unknown]] : [],
  );
}

/** What is directly in `value`, if that is data. */
function contentsOf(value: object): unknown[] {
  if (types.isProxy(value)) return [];
  if (COLLECTIONS.has(Object.getPrototypeOf(value))) {
    const size = Array.isArray(value) ? value.length : (value as Set<unknown>).size;
    if (size > MOST_WATCHED) return [size];
    return value instanceof Map ? [...value.keys(), ...value.values()] : [...(value as Iterable<unknown>)];
  }
  if (value instanceof History) return [value[ITEMS].id];
  if (value instanceof Date) return [value.getTime()];
  if (value instanceof Uint8Array) return [createHash("sha256").update(value).digest("base64")];
  if (hasMethods(value)) return [];
  const size = Object.keys(value).length;
  if (size > MOST_WATCHED) return [size];
  const fields = fieldsOf(value);
  const code = fields.map(([, it]) => (typeof it === "function" ? sourceOf(it) : "")).join(" ");
  const insides = new Set(code.match(/(?<=\.)[\w$]+/g));
  return fields.filter(([key]) => !insides.has(key)).flat();
}

function differ(one: unknown[], other: unknown[]): boolean {
  return one.length !== other.length || one.some((it, at) => !Object.is(it, other[at]));
}

/** The data in the fields that `body` names as `this.x`. A client is left out, as it may be made at its first use. */
export function dataOfThis(owner: unknown, body: object): unknown[] {
  if (Object(owner) !== owner) return [];
  const named = new Set(sourceOf(body).match(/(?<=\bthis\.)[\w$]+/g));
  const isClient = (it: object): boolean => hasMethods(it) && contentsOf(it).length === 0 && !(Symbol.iterator in it);
  const isData = (it: unknown): boolean => it != null && (Object(it) !== it || !isClient(it));
  return fieldsOf(owner as object).flatMap(([key, it]) => (named.has(key) && isData(it) ? [key, it] : []));
}

/** Returns a test of whether any data in what `values` returns has changed since this was called. */
export function watch(values: () => unknown[]): () => boolean {
  const [roots, before] = [values(), new Map<object, unknown[]>()];
  const carrier = roots.find((it) => it instanceof Carrier);
  if (carrier) return () => carrier.isRefused;
  const add = (value: unknown): void => {
    if (typeof value !== "object" || value === null || before.size >= MOST_WATCHED) return;
    if (!before.has(value)) before.set(value, contentsOf(value));
  };
  roots.forEach(add);
  for (const contents of before.values()) contents.forEach(add);
  return () => differ(roots, values()) || [...before].some(([value, contents]) => differ(contents, contentsOf(value)));
}

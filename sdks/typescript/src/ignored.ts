/**
 * Noticing that a step or an effect has changed data that it was passed under `ignore`.
 *
 * A replay does not execute the call, so it would not make the change. A client changes its own insides all the time,
 * and that does no harm. So only data is watched: arrays, maps, sets, dates, bytes, and objects with no methods. In an
 * object that has functions among its fields, the fields that those mention are taken for its insides.
 */

import { createHash } from "node:crypto";
import { types } from "node:util";
import { sourceOf } from "./syntax.js";

const COLLECTIONS = new Set<unknown>([Array.prototype, Map.prototype, Set.prototype]);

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
    return value instanceof Map ? [...value].flat() : [...(value as Iterable<unknown>)];
  }
  if (value instanceof Date) return [value.getTime()];
  if (value instanceof Uint8Array) return [createHash("sha256").update(value).digest("base64")];
  if (hasMethods(value)) return [];
  const fields = fieldsOf(value);
  const code = fields.map(([, it]) => (typeof it === "function" ? sourceOf(it) : "")).join(" ");
  const insides = new Set(code.match(/(?<=\.)[\w$]+/g));
  return fields.filter(([key]) => !insides.has(key)).flat();
}

/** Returns a test of whether any data in `values` has changed since this was called. */
export function watch(values: readonly unknown[]): () => boolean {
  const before = new Map<object, unknown[]>();
  const add = (value: unknown): void => {
    if (typeof value === "object" && value !== null && !before.has(value)) before.set(value, contentsOf(value));
  };
  values.forEach(add);
  for (const contents of before.values()) contents.forEach(add);
  return () =>
    [...before].some(([value, contents]) => {
      const now = contentsOf(value);
      return now.length !== contents.length || now.some((it, at) => !Object.is(it, contents[at]));
    });
}

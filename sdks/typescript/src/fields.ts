/**
 * The fields that a schema adds to a value, as with Zod's `.default()`.
 *
 * Suppose a deploy adds `tags: z.array(z.string()).default([])` to a loop's state. An old checkpoint has no tags, and
 * the turn must get `[]`. If the turn passes its state to a step, that must still be the call that is on record. So
 * such fields are remembered, and are written as defaults in arguments.
 */

import { isDeepStrictEqual } from "node:util";
import { shared } from "./copies.js";
import { Defaulted, isPlainObject } from "./values.js";

/** For each object, the fields that it got from a schema, with copies of their values. */
const added = shared("added fields", () => ({ any: false, to: new WeakMap<object, Map<string, unknown>>() }));

type Visit = (given: Record<string, unknown>, made: Record<string, unknown>, key: string) => void;

/** Visits each field that is in `made` and not in `given`, wherever the two have the same shape. */
function eachAdded(given: unknown, made: unknown, visit: Visit): void {
  if (given === made) return;
  if (Array.isArray(given) && Array.isArray(made) && given.length === made.length) {
    given.forEach((it, at) => eachAdded(it, made[at], visit));
  } else if (isPlainObject(given) && isPlainObject(made)) {
    for (const key of Object.keys(made)) {
      if (Object.hasOwn(given, key)) eachAdded(given[key], made[key], visit);
      else if (made[key] !== undefined) visit(given, made, key);
    }
  }
}

function note(holder: Record<string, unknown>, key: string): void {
  let copy;
  try {
    copy = structuredClone(holder[key]);
  } catch {
    // What cannot be copied cannot be recorded either.
    return;
  }
  added.any = true;
  added.to.set(holder, (added.to.get(holder) ?? new Map<string, unknown>()).set(key, copy));
}

/** Remembers which fields of `made` a schema has added to `given`. */
export function noteAdded(given: unknown, made: unknown): void {
  eachAdded(given, made, (_, holder, key) => note(holder, key));
}

/** Gives `state` the fields that a schema has added in `made`, and returns whether there were any. */
export function adoptAdded(state: unknown, made: unknown): boolean {
  let hasGrown = false;
  eachAdded(state, made, (holder, source, key) => {
    Object.defineProperty(holder, key, { value: source[key], writable: true, enumerable: true, configurable: true });
    note(holder, key);
    hasGrown = true;
  });
  return hasGrown;
}

/** `value`, or a copy in which each field that still holds what a schema gave it is a `Defaulted`. */
export function markAdded<T>(value: T, above: object[] = []): T {
  if (!added.any || !(Array.isArray(value) || isPlainObject(value)) || above.includes(value)) return value;
  const [fields, path] = [added.to.get(value), [...above, value]];
  let marked: object = value;
  for (const [key, part] of Object.entries(value) as [string, unknown][]) {
    const isAdded = fields?.has(key) && isDeepStrictEqual(fields.get(key), part);
    const written = isAdded ? new Defaulted(part) : markAdded(part, path);
    if (Object.is(written, part)) continue;
    if (marked === value) marked = Array.isArray(value) ? [...value] : { ...value };
    Object.defineProperty(marked, key, { value: written });
  }
  return marked as T;
}

/** Each field that is tried costs a validation of the whole state. */
const MOST_TRIED = 100;

/**
 * As `markAdded`, but it also marks the fields that are written out and equal their defaults, so that a first state
 * which has gained one still matches its record. A schema does not list its defaults, so `parse` is tried without each
 * field.
 */
export function markWrittenDefaults(state: unknown, parse: (state: unknown) => unknown): unknown {
  let tried = 0;
  /** `parseAs` gives what the schema makes of this part of the state, were it another. */
  const mark = (part: unknown, parseAs: (other: unknown) => unknown): unknown => {
    if (!isPlainObject(part)) return markAdded(part);
    const fields = Object.entries(part).map(([key, value]) => {
      if (added.to.get(part)?.has(key)) return [key, new Defaulted(value)];
      if (++tried > MOST_TRIED) return [key, markAdded(value)];
      const fieldOf = (other: object): unknown => (parseAs(other) as Record<string, unknown> | undefined)?.[key];
      const without = Object.fromEntries(Object.entries(part).filter(([other]) => other !== key));
      const isDefault = value !== undefined && isDeepStrictEqual(fieldOf(without), value);
      const marked = mark(value, (other) => fieldOf({ ...part, [key]: other }));
      return [key, isDefault ? new Defaulted(marked, true) : marked];
    });
    return Object.fromEntries(fields);
  };
  return mark(state, parse);
}

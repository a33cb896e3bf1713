/**
 * Recording errors, and rebuilding them without their constructors.
 *
 * An error keeps its name, its message, its causes and what can be recorded of its properties, all without secrets. The
 * agent gets the rebuilt error on the first execution too, so that a replay sees the same. JavaScript cannot find a
 * class by its name, so the error comes back as the nearest of its classes that is built in, ours, or has been listed.
 */

import { Carrier, withChange } from "./changes/carried.js";
import { Failed, Invalid, OWN } from "./errors.js";
import { classOf, type ErrorClass, type Lineage, lineageOf } from "./lineage.js";
import type { Failure } from "./native.js";
import { Keeper, type Kept, propertiesOf, restore } from "./properties.js";
import { Mask } from "./secrets.js";
import type { Store } from "./store.js";
import { read } from "./values.js";

export type { ErrorClass };

interface Parts extends Lineage {
  message?: string;
  /** Those of its properties that are plain data. */
  properties?: Record<string, unknown>;
  /** The rest, such as its cause. */
  others?: Record<string, Kept<Parts>>;
  /** Which of all those are not enumerable. */
  hidden?: string[];
  /** What was thrown, if that was plain data. */
  thrown?: unknown;
  /** What was thrown, if that was neither an error nor plain data. */
  kept?: Kept<Parts>;
}

/** What is known of the call or the agent that has thrown. */
export interface Thrower {
  readonly listed?: readonly ErrorClass[] | undefined;
  readonly ignored?: readonly unknown[];
}

const SHOWN_CHARACTERS = 4000;
const KEPT_CHARACTERS = 1_000_000;

/** Never throws, or an agent could catch that, and take an effect in doubt for one that has failed. */
export function encodeError(store: Store, error: unknown, steps: number[] = [], thrower: Thrower = {}): Failure {
  try {
    return described(store, error, steps, thrower);
  } catch {
    return described(store, new Error("what was thrown cannot be read"), steps, {});
  }
}

function described(store: Store, error: unknown, steps: number[], { listed = [], ignored = [] }: Thrower): Failure {
  const encoded = (value: unknown): string | undefined => {
    try {
      return store.encode(value, "");
    } catch {
      return undefined;
    }
  };
  const change = ignored.find((it) => it instanceof Carrier)?.change;
  /** It has the first of `choices` that is within the limits. */
  const failure = (name: string, message: string, ...choices: Parts[]): Failure => ({
    name: name.slice(0, 200).toWellFormed(),
    message: message.slice(0, SHOWN_CHARACTERS).toWellFormed(),
    data: choices.reduce<string | undefined>((found, it) => found ?? encoded(withChange(it, change)), undefined),
    steps,
  });
  const isRecordable = (value: unknown): boolean => encoded([[value]]) !== undefined;
  const keeper: Keeper<Parts> = new Keeper(new Mask(ignored), isRecordable, (it) => partsOf(it, listed, keeper));
  const kept = keeper.keep(error);
  if (kept && "error" in kept) {
    const { properties, others, hidden, ...least } = kept.error;
    const { name = "Error", message = "", classes } = least;
    const [whole, shallow] = [
      { ...least, properties, others, hidden },
      { ...least, properties, hidden },
    ];
    return failure(name === "Error" ? classes?.[0] || name : name, message, whole, shallow, least);
  }
  const thrown = kept && "value" in kept ? { thrown: kept.value } : undefined;
  const shown = thrown && (typeof thrown.thrown === "string" ? thrown.thrown : encoded(thrown.thrown));
  const message = shown ?? `a value of the type ${typeof error} was thrown`;
  const least = { classes: [], name: "Error", message };
  return failure("Error", message, thrown ?? (kept ? { kept } : least), least);
}

function partsOf(error: Error, listed: readonly ErrorClass[], keeper: Keeper<Parts>): Parts {
  const [name, message] = [String(error.name), keeper.mask.text(String(error.message)).slice(0, KEPT_CHARACTERS)];
  const kept = Object.entries(keeper.fields(propertiesOf(error)));
  return {
    ...lineageOf(error, listed),
    name,
    message,
    properties: Object.fromEntries(kept.flatMap(([key, it]) => ("value" in it ? [[key, it.value]] : []))),
    others: Object.fromEntries(kept.filter(([, it]) => !("value" in it))),
    hidden: kept.map(([key]) => key).filter((key) => !Object.prototype.propertyIsEnumerable.call(error, key)),
  };
}

/** Throws `Unidentified` if its class is in doubt. On the first execution, the `original` lends it its stack. */
export function decodeError(failure: Failure, listed: readonly ErrorClass[], original?: unknown): unknown {
  const own = Object.entries(OWN).find(([name]) => `onceward.${name}` === failure.name)?.[1];
  if (own) return new own(failure.message);
  const parts = (failure.data ? (read(failure.data) ?? {}) : {}) as Parts;
  if (typeof parts === "object" && "thrown" in parts) return parts.thrown;
  if (parts.kept) return restore(parts.kept, (it) => rebuilt(it, listed));
  if (!Array.isArray(parts.classes)) return new Failed(`${failure.name}: ${failure.message}`);
  const error = rebuilt(parts, listed);
  if (original instanceof Error && typeof original.stack === "string") {
    // The original's first lines have its message, which may hold a secret.
    const frames = /(\n +at .*)*$/.exec(original.stack.replace(original.message, ""))?.[0];
    if (frames) error.stack = `${parts.name}: ${parts.message}${frames}`;
  }
  return error;
}

function rebuilt(parts: Parts, listed: readonly ErrorClass[]): Error {
  const error = blank(classOf(parts, listed), parts);
  const others = restore({ fields: parts.others ?? {} }, (it) => rebuilt(it, listed)) as object;
  for (const [key, value] of Object.entries({ name: parts.name, ...parts.properties, ...others })) {
    const enumerable = key !== "name" && !parts.hidden?.includes(key);
    Object.defineProperty(error, key, { value, writable: true, configurable: true, enumerable });
  }
  return error;
}

/** Two of the built-in classes work only if their own constructors have run. */
function blank(type: ErrorClass, { name, message }: Parts): Error {
  const is = (base: ErrorClass): boolean => type === base || type.prototype instanceof base;
  if (is(DOMException)) return Reflect.construct(DOMException, [message, name], type) as Error;
  if (is(AggregateError)) return Reflect.construct(AggregateError, [[], message], type) as Error;
  return Reflect.construct(Error, [message], type) as Error;
}

/** The message of an `Invalid`. Any other error is thrown on. */
export function refusal(error: unknown): string {
  if (error instanceof Invalid) return error.message;
  throw error;
}

/** Which failed steps lie behind an error, so that running a failed run again can retry them. */
export class Causes {
  readonly #ofObjects = new WeakMap<object, number[]>();
  readonly #ofPrimitives = new Map<unknown, number[]>();

  mark(error: unknown, steps: number[]): void {
    if (error instanceof Object) this.#ofObjects.set(error, steps);
    else this.#ofPrimitives.set(error, steps);
  }

  /** The steps that are marked on `errors`, on their causes, or on their members. */
  behind(errors: unknown[]): number[] {
    const [seen, steps] = [new Set(errors), new Set<number>()];
    for (const error of seen) {
      const marked = error instanceof Object ? this.#ofObjects.get(error) : this.#ofPrimitives.get(error);
      marked?.forEach((step) => steps.add(step));
      if (error instanceof Error && "cause" in error) seen.add(error.cause);
      if (error instanceof AggregateError && Array.isArray(error.errors)) error.errors.forEach((it) => seen.add(it));
    }
    return [...steps].sort((a, b) => a - b);
  }
}

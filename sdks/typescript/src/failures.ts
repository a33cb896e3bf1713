/**
 * Recording errors, and rebuilding them without their constructors.
 *
 * An error keeps its name, its message and those of its own properties that can be encoded. JavaScript cannot find a
 * class by its name, so the error comes back as the nearest of its classes that is built in, ours, or has been listed.
 */

import { Failed, Invalid, OWN, Retry } from "./errors.js";
import type { Failure } from "./native.js";
import type { Store } from "./store.js";
import { read } from "./values.js";

/** A class of errors. */
export type ErrorClass = abstract new (...args: never[]) => Error;

interface Parts {
  classes?: string[];
  name?: string;
  message?: string;
  properties?: Record<string, unknown>;
  thrown?: unknown;
}

const SHOWN_CHARACTERS = 4000;
const KEPT_CHARACTERS = 1_000_000;
const BUILT_IN = [
  Retry,
  DOMException,
  AggregateError,
  EvalError,
  RangeError,
  ReferenceError,
  SyntaxError,
  TypeError,
  URIError,
];

function nameOf(type: { name: string }): string {
  const own = Object.entries(OWN).find(([, it]) => it === type);
  return own ? `onceward.${own[0]}` : type.name;
}

/** Never throws, or an agent could catch that, and take an effect in doubt for one that has failed. */
export function encodeError(store: Store, error: unknown, steps: number[] = []): Failure {
  try {
    return described(store, error, steps);
  } catch {
    return described(store, new Error("what was thrown cannot be read"), steps);
  }
}

function described(store: Store, error: unknown, steps: number[]): Failure {
  const encoded = (value: unknown): string | undefined => {
    try {
      return store.encode(value, "");
    } catch {
      return undefined;
    }
  };
  const failure = (name: string, message: string, ...parts: Parts[]): Failure => ({
    name: name.slice(0, 200).toWellFormed(),
    message: message.slice(0, SHOWN_CHARACTERS).toWellFormed(),
    data: parts.map(encoded).find(Boolean),
    steps,
  });
  if (!(error instanceof Error)) {
    const message = typeof error === "string" ? error : (encoded(error) ?? `a ${typeof error} was thrown`);
    return failure("Error", message, { thrown: error }, { classes: [], name: "Error", message });
  }
  const classes = [];
  for (let it: unknown = Object.getPrototypeOf(error); it instanceof Error; it = Object.getPrototypeOf(it)) {
    classes.push(nameOf(it.constructor));
  }
  const [name, message] = [String(error.name), String(error.message).slice(0, KEPT_CHARACTERS)];
  const own = Object.entries(Object.getOwnPropertyDescriptors(error))
    .filter(([key, it]) => it.enumerable && "value" in it && !["name", "message", "stack"].includes(key))
    .map(([key, it]): [string, unknown] => [key, it.value])
    .filter(([, it]) => encoded([[it]]));
  const [least, shown] = [{ classes, name, message }, name === "Error" ? error.constructor.name || name : name];
  return failure(shown, message, { ...least, properties: Object.fromEntries(own) }, least);
}

export function decodeError(failure: Failure, listed: readonly ErrorClass[], cause?: unknown): unknown {
  const own = Object.values(OWN).find((it) => nameOf(it) === failure.name);
  if (own) return new own(failure.message);
  const parts = (failure.data ? (read(failure.data) ?? {}) : {}) as Parts;
  if (typeof parts === "object" && "thrown" in parts) return parts.thrown;
  if (!Array.isArray(parts.classes)) return new Failed(`${failure.name}: ${failure.message}`);
  const known = [...listed, ...Object.values(OWN), ...BUILT_IN];
  const type = parts.classes.map((name) => known.find((it) => nameOf(it) === name)).find(Boolean) ?? Error;
  const error = blank(type, parts);
  if (cause !== undefined) Object.defineProperty(error, "cause", { value: cause, writable: true, configurable: true });
  for (const [key, value] of Object.entries({ name: parts.name, ...parts.properties })) {
    Object.defineProperty(error, key, { value, writable: true, configurable: true, enumerable: key !== "name" });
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

/**
 * Recording what an error holds, where that is not plain data.
 *
 * Of an HTTP client's error, the response is kept: its status, its headers, and the body if the client has read it. The
 * request and the client's settings are not, as they hold the credentials.
 */

import { fieldsOf, hasMethods } from "./ignored.js";
import { ABOUT_THE_REQUEST, isCredential, type Mask } from "./secrets.js";
import { isPlainObject } from "./values.js";

/** What is kept of a value. `E` is what is kept of an error. */
export type Kept<E> =
  | { value: unknown }
  | { error: E }
  | { items: Kept<E>[] }
  | { fields: Record<string, Kept<E>> }
  | { headers: [string, string][] }
  | { response: { status: number; statusText: string; headers: [string, string][] } };

const OF_A_RESPONSE = ["status", "statusCode", "statusText", "statusMessage", "ok", "headers", "data", "body"];
/** Also how long a chain of causes can be. */
const DEEPEST = 12;
const MOST_PARTS = 5000;

/** A getter may throw, and is then taken to have no value. */
function tried(holder: object, key: string): [string, unknown][] {
  try {
    return [[key, (holder as Record<string, unknown>)[key]]];
  } catch {
    return [];
  }
}

/**
 * All that can be read from an error, but its name, message and stack. The values of its class's getters are among
 * that, since a rebuilt error lacks the private fields that they read.
 */
export function propertiesOf(error: Error): [string, unknown][] {
  const names = new Set(Object.getOwnPropertyNames(error));
  let prototype: unknown = Object.getPrototypeOf(error);
  for (
    ;
    prototype instanceof Error && prototype !== DOMException.prototype;
    prototype = Object.getPrototypeOf(prototype)
  ) {
    for (const [key, it] of Object.entries(Object.getOwnPropertyDescriptors(prototype))) if (it.get) names.add(key);
  }
  return [...names].filter((it) => !["name", "message", "stack"].includes(it)).flatMap((it) => tried(error, it));
}

/** One walk over what has been thrown. */
export class Keeper<E> {
  readonly #above: unknown[] = [];
  #room = MOST_PARTS;

  constructor(
    readonly mask: Mask,
    readonly isRecordable: (value: unknown) => boolean,
    readonly describe: (error: Error) => E,
  ) {}

  /** What can be kept of `value`, which is in the field `name`. */
  keep(value: unknown, name = ""): Kept<E> | undefined {
    if (typeof value === "function" || this.#room-- <= 0) return undefined;
    if (this.isRecordable(value)) return { value: this.mask.value(value, name) };
    if (typeof value !== "object" || value === null || ABOUT_THE_REQUEST.includes(name)) return undefined;
    if (this.#above.length > DEEPEST || this.#above.includes(value)) return undefined;
    this.#above.push(value);
    try {
      return this.#parts(value, name);
    } finally {
      this.#above.pop();
    }
  }

  fields(fields: [string, unknown][]): Record<string, Kept<E>> {
    const kept = fields.map(([key, it]) => [key, this.keep(it, key)] as const);
    return Object.fromEntries(kept.filter((it): it is [string, Kept<E>] => it[1] !== undefined));
  }

  #parts(value: object, name: string): Kept<E> | undefined {
    if (value instanceof Error) return { error: this.describe(value) };
    if (Array.isArray(value)) return { items: value.map((it) => this.keep(it) ?? { value: undefined }) };
    if (isPlainObject(value)) return { fields: this.fields(fieldsOf(value)) };
    if (value instanceof Headers) return { headers: this.#headers(value) };
    if (value instanceof Response) {
      return {
        response: { status: value.status, statusText: value.statusText, headers: this.#headers(value.headers) },
      };
    }
    if (name === "headers") return { fields: this.fields(fieldsOf(value)) };
    if (name === "response") {
      return { fields: this.fields(OF_A_RESPONSE.flatMap((it) => (it in value ? tried(value, it) : []))) };
    }
    // Zod's `instanceof` looks for its traits.
    if (name === "_zod") return { fields: this.fields(tried(value, "traits")) };
    // An object with methods may be a client, which holds credentials.
    return hasMethods(value) ? undefined : { fields: this.fields(fieldsOf(value)) };
  }

  #headers(headers: Headers): [string, string][] {
    return [...headers].filter(([name]) => !isCredential(name)).map(([name, it]) => [name, this.mask.text(it)]);
  }
}

export function restore<E>(kept: Kept<E>, rebuild: (error: E) => Error): unknown {
  if ("error" in kept) return rebuild(kept.error);
  if ("items" in kept) return kept.items.map((it) => restore(it, rebuild));
  if ("fields" in kept) {
    return Object.fromEntries(Object.entries(kept.fields).map(([key, it]) => [key, restore(it, rebuild)]));
  }
  if ("headers" in kept) return new Headers(kept.headers);
  if (!("response" in kept)) return kept.value;
  const { status, statusText, headers } = kept.response;
  const unread = new TypeError("the body of this response was not recorded; read it inside the step or the effect");
  const body = new ReadableStream({ start: (it) => it.error(unread) });
  // The constructor accepts only some statuses with a body.
  return Object.defineProperties(new Response(body, { headers }), {
    status: { value: status },
    statusText: { value: statusText },
    ok: { value: status >= 200 && status < 300 },
  });
}

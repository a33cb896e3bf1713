/** Keeping secrets out of a recorded error, which often repeats what the failed call was given. */

import { History } from "./history.js";
import { fieldsOf, hasMethods } from "./ignored.js";
import { isPlainObject } from "./values.js";

const MASK = "***";

/**
 * The names of fields, headers and variables that hold credentials. A bare `key`, or a short `token`, is often none.
 */
const CREDENTIAL =
  /(authorization|cookie|passw(or)?d|secret|(api|access|secret|private|auth|refresh)[-_]?(key|token))$/i;
/** The same and more, for places where a secret is likelier: an ignored argument, the environment, a URL's query. */
const LIKELY_CREDENTIAL = /(authorization|cookie|passw(or)?d|secret|key|token|signature|(?<!o)auth|(?<!by)pass)$/i;
/** A token of these kinds is a position, which the agent may send on. */
const CURSOR = /(page|next|resume|continuation|sync)[-_]?token$/i;
/** Such as `production` or `rate_limit`: an agent may look for it in an error, and it is seldom a secret. */
const PLAIN_WORDS = /^(?=.{0,30}$)([A-Z]?[a-z]+([_ ][a-z]+)*|[A-Z]+(_[A-Z]+)*)$/;

/** The fields of an error that describe the request, and the fields in those that may hold anything. */
export const ABOUT_THE_REQUEST = ["config", "options", "req", "request"];
const SENT = ["headers", "body", "data", "form", "json"];

/** Shorter text is too common to mask. Under eight characters, only a whole word is masked. */
const SHORTEST = 4;
const LONG = 8;
const MOST_SEARCHED = 10_000;
/** How far into a client its credentials are looked for. */
const DEEPEST_IN_CLIENT = 3;

export function isCredential(name: string): boolean {
  return CREDENTIAL.test(name);
}

/** Whether `text` is a credential, going by the name that it has in a place where secrets are likely. */
function isNamedSecret(name: string, text: string): boolean {
  // A bare `key` is as often a key to sort or partition by.
  const isKeyword = /key$/i.test(name) && PLAIN_WORDS.test(text);
  return isCredential(name) || (LIKELY_CREDENTIAL.test(name) && !CURSOR.test(name) && !isKeyword);
}

/** The texts in the ignored arguments. Of a client, only those count that are named like credentials. */
function secretsIn(ignored: readonly unknown[]): string[] {
  const found: string[] = [];
  const queue = ignored.map((value) => ({ value, name: "secret", inClient: 0 }));
  const seen = new Set<unknown>();
  for (const { value, name, inClient } of queue) {
    const text =
      value instanceof Uint8Array ? Buffer.from(value).toString() : value instanceof URL ? value.href : value;
    if (typeof text === "string") {
      if (isNamedSecret(name, text) || (!inClient && text.length >= LONG && !PLAIN_WORDS.test(text))) found.push(text);
    } else if (Object(value) === value && !seen.has(value) && inClient <= DEEPEST_IN_CLIENT) {
      seen.add(value);
      const isList = Array.isArray(value) || value instanceof Set || value instanceof History;
      const isKeyed = value instanceof Map || value instanceof Headers || value instanceof URLSearchParams;
      const isClient = inClient > 0 || !(isList || isKeyed || !hasMethods(value as object));
      const fields = isList
        ? [...value].map((it: unknown) => ["", it])
        : isKeyed
          ? [...value]
          : fieldsOf(value as object);
      for (const [key, part] of fields.slice(0, Math.max(MOST_SEARCHED - queue.length, 0))) {
        queue.push({ value: part, name: typeof key === "string" ? key : "", inClient: isClient ? inClient + 1 : 0 });
      }
    }
  }
  return found;
}

/** The ways in which `secret` may be written in a message. */
function spellings(secret: string): string[] {
  const bare = secret.replace(/^(Bearer|Basic) /, "");
  return [secret, bare, JSON.stringify(bare).slice(1, -1), encodeURIComponent(bare.toWellFormed())];
}

/** Masks the text of a call's ignored arguments, and the credentials in the environment. */
export class Mask {
  readonly #secrets: string[];

  constructor(ignored: readonly unknown[]) {
    const inEnvironment = Object.entries(process.env).flatMap(([name, value = ""]) =>
      value.length >= LONG && isNamedSecret(name, value) ? [value] : [],
    );
    const all = new Set([...secretsIn(ignored), ...inEnvironment].flatMap(spellings));
    // The longest go first, as one may contain another.
    this.#secrets = [...all].filter((it) => it.length >= SHORTEST).sort((a, b) => b.length - a.length);
  }

  text(text: string): string {
    for (const secret of this.#secrets) {
      text = text.replaceAll(secret, (_, at: number, whole: string) => {
        const neighbours = whole.charAt(at - 1) + whole.charAt(at + secret.length);
        return secret.length < LONG && /[a-z0-9]/i.test(neighbours) ? secret : MASK;
      });
    }
    // `JSON.parse` quotes a piece of its input.
    const piece = /^Unexpected token .*?, (?:\.\.\.)?"(.+)"(?:\.\.\.)? is not valid JSON$/s.exec(text)?.[1];
    if (piece && this.#secrets.some((it) => it.includes(piece))) text = text.replace(piece, MASK);
    return text.replace(/([?&])([\w-]{1,40})=[^&\s"']+/g, (all, mark: string, name: string) =>
      LIKELY_CREDENTIAL.test(name) && !CURSOR.test(name) ? `${mark}${name}=${MASK}` : all,
    );
  }

  /**
   * A masked copy of a value that can be recorded. `name` is that of the field which holds it, and `inRequest` says
   * whether that field is in a description of the request.
   */
  value(value: unknown, name = "", inRequest = false): unknown {
    if (inRequest && SENT.includes(name)) return MASK;
    if (typeof value === "string") {
      const isToken = /(^|[-_])token$/i.test(name) && !CURSOR.test(name) && value.length >= 2 * LONG;
      return isToken || isCredential(name) || (inRequest && isNamedSecret(name, value)) ? MASK : this.text(value);
    }
    const part = (it: unknown, key: string): unknown =>
      this.value(it, key, inRequest || ABOUT_THE_REQUEST.includes(name));
    if (Array.isArray(value)) return value.map((it) => part(it, name));
    if (value instanceof History) return new History([...value].map((it) => part(it, name)));
    if (value instanceof Set) return new Set([...value].map((it) => part(it, name)));
    if (value instanceof Map) return new Map([...value].map(([key, it]) => [this.value(key), part(it, String(key))]));
    if (isPlainObject(value)) {
      return Object.fromEntries(Object.entries(value).map(([key, it]) => [this.text(key), part(it, key)]));
    }
    if (value instanceof URL) {
      const masked = this.text(value.href);
      return URL.canParse(masked) ? new URL(masked) : masked;
    }
    if (!(value instanceof Uint8Array)) return value;
    const [text, isBuffer] = [Buffer.from(value).toString(), value instanceof Buffer];
    const masked = this.text(text);
    return masked === text ? value : isBuffer ? Buffer.from(masked) : new TextEncoder().encode(masked);
  }
}

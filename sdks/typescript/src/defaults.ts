/**
 * Filling in the arguments that a caller has left out.
 *
 * Suppose `goodwill(order, cents = 5000)` is called with only an order. The 5000 must be on record, so that its
 * approver sees it, and so that a deploy which changes it cannot pay another sum. JavaScript shows a default only in
 * the function's source, so it is read from there.
 */

import type { AssignmentPattern, ObjectPattern, Pattern } from "acorn";
import { evaluate, isNotData } from "./constants.js";
import { isCredential } from "./secrets.js";
import { signatureOf } from "./syntax.js";
import { Defaulted, isPlainObject } from "./values.js";

export interface Filled {
  readonly args: unknown[];
  /** The source of the first parameter that was left out, and whose default cannot be worked out. */
  readonly unknown: string | undefined;
}

/** `args` with each default in a `Defaulted`, for the record. The positions in `ignore` are left as they are. */
export function markDefaults(body: object, args: unknown[], ignore: readonly number[] = []): Filled {
  const signature = signatureOf(body);
  const filling = new Filling((value) => new Defaulted(value));
  const parameters = signature.parameters.map((it, at) => (ignore.includes(at) ? null : it));
  return { args: filling.items(parameters, args), unknown: filling.unknown && signature.text(filling.unknown) };
}

/** The same for an agent's input. Any further parameter of an agent is a dependency, which no caller can pass. */
export function markInput(body: object, input: unknown): Filled {
  const dependencies = [...signatureOf(body).parameters.keys()].slice(1);
  return markDefaults(body, [input], dependencies);
}

/** `args` as `body` will see them, for the functions that decide about the call, such as an approval's rule. */
export function withDefaults<A extends unknown[]>(body: object, args: A): A {
  return new Filling((value) => value).items(signatureOf(body).parameters, args) as A;
}

/** Why a call cannot be made with the default `unknown`. `danger` says when a deploy could change it. */
export function unknownDefault(name: string, unknown: string, danger: string): string {
  return (
    `${name} was called without an argument for \`${unknown}\`. Only a literal default can be recorded, so a deploy ` +
    `could change this one unseen ${danger}. Write its value as a literal, or pass the argument`
  );
}

/**
 * One walk over a function's parameters. Nothing that the caller gave is changed: an object that gains a field is
 * copied.
 */
class Filling {
  unknown: AssignmentPattern | undefined;
  readonly #earlier = new Map<string, unknown>();

  constructor(readonly wrap: (value: unknown) => unknown) {}

  items(patterns: readonly (Pattern | null)[], given: unknown[]): unknown[] {
    let filled = given;
    for (const [at, pattern] of patterns.entries()) {
      const item = pattern ? this.#fill(pattern, given[at]) : given[at];
      if (Object.is(item, given[at])) continue;
      filled = [...filled];
      // What is skipped on the way was left out too, and must not make the call differ from one without this default.
      while (filled.length < at) filled.push(this.wrap(undefined));
      filled[at] = item;
    }
    return filled;
  }

  /** `field` is the name of the field that `pattern` takes, which a minifier leaves alone. */
  #fill(pattern: Pattern, given: unknown, field?: string): unknown {
    if (given instanceof Defaulted) return new Defaulted(this.#fill(pattern, given.value));
    switch (pattern.type) {
      case "Identifier":
        this.#earlier.set(pattern.name, given);
        return given;
      case "AssignmentPattern":
        return given === undefined ? this.#default(pattern, field) : this.#fill(pattern.left, given);
      case "ObjectPattern":
        return isPlainObject(given) ? this.#fields(pattern, given) : given;
      case "ArrayPattern":
        return Array.isArray(given) ? this.items(pattern.elements, given) : given;
      default:
        return given;
    }
  }

  #fields(pattern: ObjectPattern, given: Record<string, unknown>): unknown {
    let filled = given;
    for (const it of pattern.properties) {
      if (it.type !== "Property") continue;
      const { key, computed } = it;
      const name = key.type === "Literal" ? String(key.value) : key.type === "Identifier" && !computed && key.name;
      if (name === false) continue;
      const field = this.#fill(it.value, given[name], name);
      if (Object.is(field, given[name])) continue;
      if (filled === given) filled = { ...given };
      Object.defineProperty(filled, name, { value: field, enumerable: true, writable: true, configurable: true });
    }
    return filled;
  }

  #default(pattern: AssignmentPattern, field: string | undefined): unknown {
    if (isNotData(pattern.right)) return undefined;
    const isSecret = isCredential(field ?? (pattern.left.type === "Identifier" ? pattern.left.name : ""));
    let value;
    try {
      value = evaluate(pattern.right, this.#earlier);
    } catch {
      if (!isSecret) this.unknown ??= pattern;
      return undefined;
    }
    if (isSecret && typeof value === "string") return undefined;
    value = this.#fill(pattern.left, value);
    return value === undefined ? undefined : this.wrap(value);
  }
}

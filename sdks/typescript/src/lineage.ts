/**
 * The names under which classes of errors are recorded, and finding the classes again.
 *
 * A minifier may call `CardDeclined` "e" in one build, and give that name to `AlreadyPaid` in the next. So a name that
 * looks minified is never trusted. Such a class goes by the `name` that it writes on its errors, or by its key in a
 * list that is an object, as in `fails: { CardDeclined }`. With neither, it cannot be listed.
 */

import { shared } from "./copies.js";
import { Invalid, OWN, ownName, Retry } from "./errors.js";
import { refuse } from "./options.js";
import { sourceOf, writtenName } from "./syntax.js";
import { isPlainObject } from "./values.js";

/** A class of errors. */
export type ErrorClass = abstract new (...args: never[]) => Error;

/** Classes of errors. As an object, such as `{ CardDeclined }`, its keys give them names that no minifier changes. */
export type ErrorClasses = readonly ErrorClass[] | Readonly<Record<string, ErrorClass>>;

/** What is recorded of an error's classes. */
export interface Lineage {
  /** Their names, the nearest first. */
  classes?: string[];
  /** The names of all the classes that its call listed. Older records have none. */
  listed?: string[];
  /** The error's own `name`. */
  name?: string;
}

/** Today's code has no class that a recorded error is sure to have been. */
export class Unidentified extends Invalid {}

const BUILT_IN = [
  ...Object.values(OWN),
  ...[Retry, DOMException, AggregateError, EvalError, RangeError, ReferenceError, SyntaxError, TypeError, URIError],
];

const keys = shared("keys of classes", () => new WeakMap<object, string[]>());
const labels = new WeakMap<object, string | undefined>();

function isShort(name: string): boolean {
  return name.length <= 3;
}

function isMinified(type: ErrorClass): boolean {
  return isShort(type.name) && !/^class [A-Z]\w* extends \S+ \{/.test(sourceOf(type));
}

/** The `name` that the class gives its errors. */
function labelOf(type: ErrorClass): string | undefined {
  if (!labels.has(type)) {
    const inherited: unknown = Object.getOwnPropertyDescriptor(type.prototype, "name")?.value;
    labels.set(type, writtenName(type) ?? (typeof inherited === "string" ? inherited : undefined));
  }
  return labels.get(type);
}

/** The names of a class that a deploy leaves alone. It is recorded under the first. */
function namesOf(type: ErrorClass): string[] {
  const own = ownName(type);
  if (own) return [`onceward.${own}`];
  return [...(keys.get(type) ?? []), isMinified(type) ? undefined : type.name, labelOf(type)].filter(
    (it) => it !== undefined,
  );
}

/** Zod's classes do not extend `Error`, and answer `instanceof` by themselves. */
export function isErrorClass(it: unknown): it is ErrorClass {
  if (typeof it !== "function") return false;
  return it === Error || it.prototype instanceof Error || Object.hasOwn(it, Symbol.hasInstance);
}

/** Checks the classes that `option` lists. */
export function classes(option: string, given: ErrorClasses = []): readonly ErrorClass[] {
  const all: unknown = isPlainObject(given) ? Object.values(given) : given;
  if (!Array.isArray(all) || !all.every(isErrorClass))
    refuse(option, "an array or an object of classes of errors", given);
  for (const [key, type] of isPlainObject(given) ? Object.entries(given as Record<string, ErrorClass>) : []) {
    keys.set(type, [...new Set(keys.get(type)).add(key)]);
  }
  return all;
}

/** Refuses a list of classes that could be taken for each other after a deploy. `owner` has listed them. */
export function distinct(owner: string, listed: readonly ErrorClass[]): readonly ErrorClass[] {
  const remedy = "list them in an object, as in { CardDeclined, AlreadyPaid }, whose keys are then their names";
  const seen = new Set<string>();
  for (const type of new Set(listed)) {
    const [name] = namesOf(type);
    if (name === undefined) {
      throw new Invalid(
        `${owner} lists a class of errors that a minifier has called "${type.name}", and the next build may give ` +
          `that name to another; ${remedy}`,
      );
    }
    if (seen.has(name)) throw new Invalid(`${owner} lists two classes of errors called ${name}; ${remedy}`);
    seen.add(name);
  }
  return listed;
}

function named(name: string, listed: readonly ErrorClass[]): ErrorClass | undefined {
  const known = [...listed, ...BUILT_IN];
  return known.find((it) => namesOf(it)[0] === name) ?? known.find((it) => namesOf(it).includes(name));
}

export function lineageOf(error: Error, listed: readonly ErrorClass[]): Required<Pick<Lineage, "classes" | "listed">> {
  const classes = [];
  for (let it: unknown = Object.getPrototypeOf(error); it instanceof Error; it = Object.getPrototypeOf(it)) {
    const [name = ""] = namesOf(it.constructor as ErrorClass);
    const namesake = named(name, listed);
    // A class that is not listed must not come back as another of its name that is.
    classes.push(namesake && listed.includes(namesake) && !(error instanceof namesake) ? "" : name);
  }
  return { classes, listed: listed.map((it) => namesOf(it)[0] ?? "") };
}

/** The nearest of an error's recorded classes that is built in, ours or `listed`. Throws `Unidentified`. */
export function classOf({ classes = [], listed: before, name }: Lineage, listed: readonly ErrorClass[]): ErrorClass {
  const isNew = (it: ErrorClass): boolean =>
    before ? !namesOf(it).some((known) => before.includes(known)) : isMinified(it) && !labelOf(it);
  for (const recorded of classes) {
    // Older records have the names that the minifier gave.
    const isUnsure = !before && isShort(recorded);
    const type = named(recorded, listed) ?? (isUnsure ? listed.find((it) => name && labelOf(it) === name) : undefined);
    if (type) return type.prototype instanceof Error ? type : Error;
    if ((isUnsure || before?.includes(recorded)) && listed.some(isNew)) {
      throw new Unidentified(
        `its error was recorded as the class "${recorded}", which may have been renamed since; list the class that ` +
          `it was under that name too, as in errors: { ${JSON.stringify(recorded)}: TheClass }`,
      );
    }
  }
  return Error;
}

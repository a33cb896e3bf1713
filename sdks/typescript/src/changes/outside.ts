/**
 * Finding the objects that outlive a turn of a loop, an item of a map or a branch of a `first`.
 *
 * Suppose an agent makes `order`, and its loop's turn is a function that uses that variable. A resume makes `order`
 * afresh and skips the finished turns, so whatever they changed in it is gone. A turn's own state is safe, as it is a
 * copy that is read from the checkpoint, and so is what the turn makes for itself. The function's variables lead to
 * neither.
 */

import { types } from "node:util";
import type { Unit } from "../context.js";
import { fieldsOf } from "../ignored.js";
import { sourceOf } from "../syntax.js";
import { isBytes, isLibraryScript } from "./clients.js";
import { contentsOf, kindOf } from "./containers.js";
import { hiddenIn } from "./inspecting.js";
import { hasPrivateFields } from "./private.js";
import { Watcher } from "./watcher.js";

/** A value, the variable that led to it, and the words in the code that has that variable. */
type Lead = [value: unknown, variable: string, words: ReadonlySet<string>];

/** In a bundle, libraries cannot be told from the program. The nearest functions are searched first. */
const MOST_FUNCTIONS = 500;

const searched = new WeakMap<object, WeakMap<object, string>>();

/** The name of a variable outside `unit` that leads to `object`, if any does. */
export function variableOf({ code }: Unit, object: object): string | undefined {
  if (!searched.has(code)) searched.set(code, reachedFrom(code.body));
  return searched.get(code)!.get(object);
}

/**
 * The objects that the variables of `body` lead to, each with the name of one. `others` are more variables to start
 * from, and `source` is the code that uses them.
 */
export function reachedFrom(body: object, others: [string, unknown][] = [], source = ""): WeakMap<object, string> {
  const [found, leads] = [new WeakMap<object, string>(), [[body, "", new Set()]] as Lead[]];
  const used = wordsIn(source);
  for (const [name, value] of others) leads.push([value, name, used]);
  const followed = new Map<object, Set<string>>();
  let [functions, home] = [0, undefined as string | undefined];
  const isOwn = (script: string): boolean => script === (home ??= script) || !isLibraryScript(script);

  for (const [value, variable, words] of leads) {
    if (Object(value) !== value || types.isProxy(value) || value instanceof Watcher) continue;
    const object = value as object;
    if (!found.has(object)) {
      found.set(object, variable);
      followed.set(object, new Set());
      if (typeof value === "function" && ++functions <= MOST_FUNCTIONS)
        leads.push(...inFunction(value, variable, isOwn));
      // Of the functions in it, such as an agent's tools, only those that the code names are the turn's own.
      if (kindOf(object))
        contentsOf(object).forEach((it) => typeof it === "object" && leads.push([it, variable, words]));
    }
    leads.push(...inMembers(object, variable, words, followed.get(object)!));
  }
  return found;
}

function wordsOf(code: object): Set<string> {
  return wordsIn(sourceOf(code));
}

function wordsIn(source: string): Set<string> {
  return new Set(source.match(/[\p{ID_Continue}$#]+/gu));
}

function* inFunction(code: object, variable: string, isOwn: (script: string) => boolean): Generator<Lead> {
  const hidden = hiddenIn(code, (name) => /Scopes|Location|Target|Bound/.test(name));
  const target = hidden.get("[[TargetFunction]]") as object | undefined;
  const location = hidden.get("[[FunctionLocation]]") as { scriptId: string } | undefined;
  const words = wordsOf(target ?? code);
  if (target) {
    yield [target, variable, words];
    yield [hidden.get("[[BoundThis]]"), variable || "this", words];
    yield [Array.from((hidden.get("[[BoundArgs]]") ?? []) as unknown[]), variable, words];
  } else if (location && isOwn(location.scriptId)) {
    for (const { object } of Array.from((hidden.get("[[Scopes]]") ?? []) as { object: object }[])) {
      for (const [name, it] of fieldsOf(object)) if (words.has(name)) yield [it, name, words];
    }
  }
}

/** The fields and methods that the code names, and those that these methods name in turn, unless already `followed`. */
function* inMembers(
  object: object,
  variable: string,
  named: ReadonlySet<string>,
  followed: Set<string>,
): Generator<Lead> {
  if (!["object", undefined].includes(kindOf(object)) || isBytes(object)) return;
  const isNew = (name: string): boolean => words.has(name) && !followed.has(name) && !!followed.add(name);
  let words = named;
  for (let before = -1; before < words.size;) {
    before = words.size;
    for (const [name, member] of membersOf(object)) {
      if (!isNew(name)) continue;
      if (typeof member === "function") words = new Set([...words, ...wordsOf(member)]);
      yield [member, variable, words];
    }
  }
  if (!hasPrivateFields(object)) return;
  for (const it of hiddenIn(object, isNew).values()) yield [it, variable, words];
}

function membersOf(object: object | null): [string, unknown][] {
  if (object === null || object === Object.prototype || object === Function.prototype) return [];
  const own = Object.entries(Object.getOwnPropertyDescriptors(object)).filter(([name]) => name !== "constructor");
  return [
    ...own.map(([name, it]): [string, unknown] => [name, it.value]),
    ...membersOf(Reflect.getPrototypeOf(object)),
  ];
}

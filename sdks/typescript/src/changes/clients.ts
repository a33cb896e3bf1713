/**
 * Telling a client from data.
 *
 * A library's client, such as a database's pool, changes its own insides all the time, and a replay has no use for that.
 * So nothing looks inside one. An object of the program's own may hold a client and data side by side, so it is looked
 * into, and only the connections and credentials that it looks after itself are left out.
 */

import { EventEmitter } from "node:events";
import { types } from "node:util";
import { History } from "../history.js";
import { fieldsOf } from "../ignored.js";
import { isCredential } from "../secrets.js";
import { sourceOf } from "../syntax.js";
import { isPlainObject } from "../values.js";
import { hiddenIn, urlOf } from "./inspecting.js";

const OWN_FILES = new URL("..", import.meta.url).href;

/** Whether the script with this id is Node's, a package's or Onceward's. */
export function isLibraryScript(script: string): boolean {
  return /^node:|node_modules/.test(urlOf(script)) || urlOf(script).startsWith(OWN_FILES);
}

const libraryClasses = new WeakMap<object, boolean>();

/** Whether the class of `object`, or one that it extends, is a library's. */
function isOfLibrary(object: object): boolean {
  const prototype = Reflect.getPrototypeOf(object);
  if (prototype === null || prototype === Object.prototype) return false;
  if (!libraryClasses.has(prototype)) {
    const [location] = hiddenIn(prototype.constructor ?? Object, (name) => name === "[[FunctionLocation]]").values();
    const script = (location as { scriptId: string } | undefined)?.scriptId;
    libraryClasses.set(prototype, (script !== undefined && isLibraryScript(script)) || isOfLibrary(prototype));
  }
  return libraryClasses.get(prototype)!;
}

export function isClient(value: object): boolean {
  return isLive(value) || (!isPlainObject(value) && hasWorkings(value, new Set()) && isOfLibrary(value));
}

function isLive(value: object): boolean {
  if (types.isProxy(value) || value instanceof EventEmitter || value instanceof EventTarget) return true;
  return Symbol.toStringTag in value;
}

/** Whether it has an async method, or is an instance of a class and holds a function or another such object. */
function hasWorkings(value: object, seen: Set<object>): boolean {
  if (isLive(value) || methodsOf(value).some(types.isAsyncFunction)) return true;
  if (isPlainObject(value)) return false;
  seen.add(value);
  return fieldsOf(value).some(([, it]) => {
    if (typeof it !== "object" || it === null) return typeof it === "function";
    return !isValue(it) && !seen.has(it) && hasWorkings(it, seen);
  });
}

function isValue(it: object): boolean {
  return Array.isArray(it) || types.isMap(it) || types.isSet(it) || isBytes(it);
}

/** Whether it is a value that is recorded whole, though it is an object. */
export function isBytes(value: unknown): value is ArrayBufferView | ArrayBufferLike | URL | Entries | History<unknown> {
  if (typeof value === "object" && !types.isProxy(value) && value instanceof History) return true;
  return ArrayBuffer.isView(value) || types.isAnyArrayBuffer(value) || value instanceof URL || hasEntries(value);
}

type Entries = URLSearchParams | Headers | FormData;

export function hasEntries(value: unknown): value is Entries {
  // By its tag, as to name the class `Headers` would load all of `fetch`.
  if (typeof value !== "object" || value === null || types.isProxy(value)) return false;
  return ["URLSearchParams", "Headers", "FormData"].includes(Reflect.get(value, Symbol.toStringTag) as string);
}

function methodsOf(value: object | null): object[] {
  if (value === null || value === Object.prototype) return [];
  const own = Object.entries(Object.getOwnPropertyDescriptors(value)).flatMap(([name, it]) =>
    name !== "constructor" && typeof it.value === "function" ? [it.value as object] : [],
  );
  return [...own, ...methodsOf(Reflect.getPrototypeOf(value))];
}

export function isConnection(value: unknown): boolean {
  return typeof value === "object" && value !== null && !isValue(value) && isClient(value);
}

export function isSecret(field: string): boolean {
  return isCredential(field) || /(^|_)token$/i.test(field);
}

/** What each field of an object held before the object put a connection there. */
const unconnected = new WeakMap<object, Map<string, unknown>>();

/** The fields of `object` that are data. One in which it has made itself a connection is shown as it was before. */
export function dataOf(object: object): [string, unknown][] {
  const fields = fieldsOf(object);
  const methods = isPlainObject(object) ? fields.map(([, it]) => it as object) : methodsOf(object);
  if (!methods.some(types.isAsyncFunction)) {
    const hasLibrarySecret = fields.some(([key]) => isSecret(key)) && isOfLibrary(object);
    return hasLibrarySecret ? fields.filter(([key]) => !isSecret(key)) : fields;
  }
  const code = methods.map((it) => (typeof it === "function" ? sourceOf(it) : "")).join();
  const setsItself = new Set(code.match(/(?<=\bthis\.)[\w$]+(?=\s*(\?\?|\|\|)?=(?!=))/g));
  const before = unconnected.get(object) ?? new Map<string, unknown>();
  unconnected.set(object, before);
  return fields.flatMap(([key, it]): [string, unknown][] => {
    if (/cache|memo(iz|$)/i.test(key)) return [];
    if (!setsItself.has(key)) return [[key, it]];
    if (isSecret(key) || /expir/i.test(key)) return [];
    if (!isConnection(it)) before.set(key, it);
    return before.has(key) ? [[key, before.get(key)]] : [];
  });
}

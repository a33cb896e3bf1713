/**
 * Values as tagged JSON. A value comes back equal and of the same type, or is refused. `docs/format.md` has the tags.
 */

import { recognised } from "./copies.js";
import { Invalid } from "./errors.js";
import { History, historyOf, ITEMS } from "./history.js";
import type { Items } from "./native.js";

class Refused extends Error {
  readonly path: string[] = [];
}

/** An argument or a field that holds its default. It `isGiven` if the caller wrote it out all the same. */
export class Defaulted {
  constructor(
    readonly value: unknown,
    readonly isGiven = false,
  ) {}
}

recognised(Defaulted, "Defaulted");

/** A tool's outcome, with the `changes` that it made to its context. It is read back as the bare value. */
export class Changed {
  constructor(
    readonly value: unknown,
    readonly changes: unknown,
  ) {}
}

recognised(Changed, "Changed");

export function isPlainObject(value: unknown): value is Record<string, unknown> {
  if (typeof value !== "object" || value === null) return false;
  const prototype: unknown = Object.getPrototypeOf(value);
  return prototype === Object.prototype || prototype === null;
}

/** A value's text, in which only the ids of its `histories` are written. */
export interface Outline {
  readonly text: string;
  readonly histories?: Items[] | undefined;
}

/** Where the histories go while an outline is being written. */
let named: Items[] | undefined;

/**
 * The text of `value`, which may have `depth` levels. Throws `Invalid`, with `what` and the path to the part at fault.
 * If it is given a list for the value's `histories`, it fills that, and writes an outline.
 */
export function write(value: unknown, depth: number, what: string, histories?: Items[]): string {
  // A getter in the value may itself write one.
  const outer = named;
  named = histories;
  try {
    return written(value, depth);
  } catch (error) {
    if (error instanceof RangeError) throw new Invalid(`${what} cannot be recorded: it is too large`);
    if (!(error instanceof Refused)) throw error;
    const path = error.path.slice(-12).reverse().join("") + (error.path.length > 12 ? "…" : "");
    throw new Invalid(`${what} cannot be recorded: value${path} ${error.message}`);
  } finally {
    named = outer;
  }
}

function tag(name: string, content: string, of?: string): string {
  return `{"$":"${name}",${of ? `"of":"${of}",` : ""}"v":${content}}`;
}

function written(value: unknown, room: number): string {
  switch (typeof value) {
    case "string":
      return value.isWellFormed() ? JSON.stringify(value) : tag("str", base64(withSurrogates(value)));
    case "number":
      if (!Number.isFinite(value)) return tag("float", `"${value}"`);
      // Other languages would read either as an integer.
      if (Object.is(value, -0)) return "-0.0";
      return Math.abs(value) > Number.MAX_SAFE_INTEGER ? value.toExponential() : String(value);
    case "boolean":
      return String(value);
    case "bigint":
      return tag("int", `"${value}"`);
    case "undefined":
      return '{"$":"undefined"}';
    case "object":
      return value === null ? "null" : object(value, room);
    default:
      throw new Refused(`is a ${typeof value}; use plain data`);
  }
}

function object(value: object, room: number): string {
  const prototype = Object.getPrototypeOf(value) as { constructor?: { name?: string } } | null;
  switch (prototype) {
    case Object.prototype:
    case null:
      return fields(value as Record<string, unknown>, room);
    case Array.prototype:
      return items(value as unknown[], room);
    case Set.prototype:
      return tag("set", items([...(value as Set<unknown>)], room));
    case Map.prototype:
      return tag("map", items([...(value as Map<unknown, unknown>)].flat(), room), "Map");
    case Uint8Array.prototype:
      return tag("bytes", base64(value as Uint8Array));
    case Buffer.prototype:
      return tag("bytes", base64(value as Buffer), "Buffer");
    case URL.prototype:
      return tag("url", JSON.stringify(value));
    case Date.prototype:
      if (Number.isNaN((value as Date).getTime())) throw new Refused("is an invalid Date");
      return tag("datetime", `"${(value as Date).toISOString().replace("Z", "+00:00")}"`);
    default:
      if (value instanceof History) {
        if (!named) return tag("history", value[ITEMS].text(0));
        named.push(value[ITEMS]);
        return `{"$":"history","after":"${value[ITEMS].id}","v":[]}`;
      }
      if (value instanceof Defaulted) {
        return `{"$":"default",${value.isGiven ? '"given":true,' : ""}"v":${written(value.value, room)}}`;
      }
      if (value instanceof Changed) {
        return `{"$":"changed","v":${written(value.value, inside(room))},"changes":${written(value.changes, inside(room))}}`;
      }
      throw new Refused(`is a ${prototype.constructor?.name || "class's instance"}; use plain data`);
  }
}

function inside(room: number): number {
  if (room === 0) throw new Refused("is nested past the limit (ONCEWARD_MAX_DEPTH), or contains itself");
  return room - 1;
}

function items(values: unknown[], outer: number): string {
  const room = inside(outer);
  let [json, at] = ["[", 0];
  try {
    for (; at < values.length; at++) json += (at ? "," : "") + written(values[at], room);
  } catch (error) {
    if (error instanceof Refused) error.path.push(`[${at}]`);
    throw error;
  }
  return json + "]";
}

function fields(value: Record<string, unknown>, outer: number): string {
  const [room, keys] = [inside(outer), Object.keys(value)];
  if (Object.getOwnPropertySymbols(value).some((it) => Object.prototype.propertyIsEnumerable.call(value, it))) {
    throw new Refused("has a symbol for a key");
  }
  const isPlain = keys.every((key) => key !== "$" && key.isWellFormed());
  let json = "";
  for (const key of keys) {
    try {
      json += (json && ",") + written(key, room) + (isPlain ? ":" : ",") + written(value[key], room);
    } catch (error) {
      if (error instanceof Refused) error.path.push(`[${JSON.stringify(key.slice(0, 60))}]`);
      throw error;
    }
  }
  return isPlain ? `{${json}}` : tag("map", `[${json}]`);
}

function base64(bytes: Uint8Array): string {
  return `"${Buffer.from(bytes.buffer, bytes.byteOffset, bytes.length).toString("base64")}"`;
}

/** UTF-8 in which a lone surrogate is written like any other code point. */
function withSurrogates(text: string): Buffer {
  const unit = (code: number): Buffer => Buffer.of(0xed, 0x80 | ((code >> 6) & 0x3f), 0x80 | (code & 0x3f));
  return Buffer.concat(
    text.split(/(\p{Cs})/u).map((part, at) => (at % 2 ? unit(part.charCodeAt(0)) : Buffer.from(part))),
  );
}

function fromSurrogates(bytes: Buffer): string {
  const unit = (part: string): number => 0xd000 | ((part.charCodeAt(1) & 0x3f) << 6) | (part.charCodeAt(2) & 0x3f);
  const parts = bytes.toString("latin1").split(/(\xed[\xa0-\xbf][\x80-\xbf])/);
  return parts
    .map((it, at) => (at % 2 ? String.fromCharCode(unit(it)) : Buffer.from(it, "latin1").toString()))
    .join("");
}

/** The value that `text` encodes. A type that JavaScript lacks comes as the nearest that it has. */
export function read(text: string, histories?: Items[]): unknown {
  const json: unknown = JSON.parse(text);
  return text.includes('"$"') ? untag(json, histories) : json;
}

/** The same for JSON that has been parsed. */
export function untag(json: unknown, histories?: Items[]): unknown {
  const part = (it: unknown): unknown => untag(it, histories);
  if (typeof json !== "object" || json === null) return json;
  if (Array.isArray(json)) return json.map(part);
  if (!("$" in json)) return Object.fromEntries(Object.entries(json).map(([key, value]) => [key, part(value)]));
  const { $: name, v: content, of, after } = json as { $: string; v: string; of?: unknown; after?: string };
  switch (name) {
    case "int":
      return BigInt(content);
    case "float":
      return Number(content);
    case "str":
      return fromSurrogates(Buffer.from(content, "base64"));
    case "bytes":
    case "bytearray":
      return of === "Buffer" ? Buffer.from(content, "base64") : new Uint8Array(Buffer.from(content, "base64"));
    case "url":
      return new URL(part(content) as string);
    case "datetime":
      // One with no offset is no moment, and would be another on each machine.
      return /[+-]\d\d:\d\d$/.test(content) ? new Date(content) : content;
    case "set":
    case "frozenset":
      return new Set(part(content) as unknown[]);
    case "map": {
      const flat = part(content) as unknown[];
      const pairs = flat.flatMap((key, at) => (at % 2 ? [] : [[key, flat[at + 1]] as const]));
      const isObject = of !== "Map" && pairs.every(([key]) => typeof key === "string");
      return isObject ? Object.fromEntries(pairs) : new Map(pairs);
    }
    case "history": {
      if (after === undefined) return new History(part(content) as unknown[]);
      const items = histories?.find((it) => it.id === after);
      if (!items) throw new Invalid("the value has only a part of a history");
      return historyOf(items);
    }
    default:
      return part(content);
  }
}

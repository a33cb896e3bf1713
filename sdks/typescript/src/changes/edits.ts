/**
 * An edit: what one stretch of a tool's code did to its context, as a value that can be recorded.
 *
 * After `context.receipts.push({ cents: 5 })` the edit has two nodes. The first is the array at the path `receipts`,
 * with the second appended. The second is a new object, with `cents` set. Whatever was in the context already is named
 * by its place and never copied, so an untouched secret is not stored, and two names for one object stay so.
 */

import { createHash } from "node:crypto";
import { Invalid } from "../errors.js";
import { History, ITEMS } from "../history.js";
import { hasEntries, isBytes } from "./clients.js";
import { type Contents, contentsOf, difference, EMPTY, itemOf, type Kind, kindOf } from "./containers.js";
import { type Patch, patch } from "./containers.js";

/** A key, and the kind of what is under it. */
export type Step = [key: unknown, kind: Kind | null];

/** A new value, another node, or what the same container had under the key `kept`. */
type Value = { value: unknown } | { node: number } | { kept: unknown };

/** The object at `path`, or else a new one. That starts empty, or as a copy of the one at `like`. */
export interface Node extends Patch<Value> {
  path?: Step[];
  like?: Step[];
  new?: Kind;
}

interface Found {
  readonly parent: Found | undefined;
  readonly step: Step;
  /** Nothing, for a client or a function. */
  readonly contents: Contents | undefined;
}

/** Each object in a context, with where it is and what it holds. */
export type Snapshot = Map<object, Found>;

export function snapshotOf(context: object): Snapshot {
  const found: Snapshot = new Map();
  const add = (value: unknown, parent: Found | undefined, key: unknown): void => {
    if (Object(value) !== value || found.has(value as object)) return;
    const kind = kindOf(value, !parent);
    const contents = kind || isBytes(value) ? stateOf(value as object) : undefined;
    found.set(value as object, { parent, step: [key, kind ?? null], contents });
  };
  add(context, undefined, undefined);
  for (const parent of found.values()) parent.contents?.forEach((it, key) => add(it, parent, key));
  return found;
}

function stateOf(value: object): Contents {
  if (!isBytes(value)) return contentsOf(value);
  if (value instanceof History) return [value[ITEMS].id];
  if (value instanceof URL) return [value.href];
  if (hasEntries(value)) return [...(value as Iterable<unknown[]>)].flat();
  const view = ArrayBuffer.isView(value) ? value : { buffer: value, byteOffset: 0, byteLength: value.byteLength };
  // One that has been handed to another thread is empty, and cannot be read.
  const bytes = view.byteLength ? new Uint8Array(view.buffer, view.byteOffset, view.byteLength) : "";
  return [createHash("sha256").update(bytes).digest("base64")];
}

export function hasChangedSince(snapshot: Snapshot): boolean {
  for (const [object, { contents, step }] of snapshot) {
    if (!contents || (step[1] === "object" && hasFields(object, contents as Map<unknown, unknown>))) continue;
    if (difference(contents, stateOf(object))) return true;
  }
  return false;
}

/** A quick test for the commonest case, as a context is compared often and seldom differs. */
function hasFields(object: object, fields: Map<unknown, unknown>): boolean {
  const keys = Object.keys(object);
  let at = 0;
  for (const [key, value] of fields) {
    if (keys[at++] !== key || !Object.is(Reflect.get(object, key as string), value)) return false;
  }
  return at === keys.length;
}

function stepsTo(found: Found): Step[] {
  return found.parent ? [...stepsTo(found.parent), found.step] : [];
}

export function refuse(found: Found, why: string): never {
  const path = stepsTo(found).map(([key]) => (Object(key) === key ? "[…]" : `.${String(key).slice(0, 60)}`));
  throw new Invalid(`context${path.join("")} ${why}`);
}

function pathTo(found: Found): Step[] {
  const steps = stepsTo(found);
  return steps.some(([key]) => Object(key) === key) ? refuse(found, "is under a key that is an object") : steps;
}

/** The nodes of the edit between two snapshots, and the object of each. Throws `Invalid` if it cannot be recorded. */
export function editBetween(before: Snapshot, after: Snapshot): { nodes: Node[]; objects: object[] } {
  const [nodes, indexes] = [[] as Node[], new Map<object, number>()];

  /** `replaced` is what was in its place. After `user = { ...user, name }`, only the name is new. */
  function nodeOf(object: object, replaced?: unknown): number {
    if (indexes.has(object)) return indexes.get(object)!;
    const [old, now, node] = [before.get(object), after.get(object)!, {} as Node];
    const [, kind] = now.step;
    indexes.set(object, nodes.push(node) - 1);
    if (old) {
      node.path = pathTo(old);
      if (old.contents && now.contents) describe(node, old.contents, now);
    } else if (kind && isPlain(object, kind)) {
      const like = before.get(replaced as object);
      const isCopy = like?.step[1] === kind && kind !== "date" && isPlain(replaced as object, kind);
      Object.assign(node, { new: kind }, isCopy && { like: pathTo(like) });
      describe(node, isCopy ? like.contents! : contentsOf(EMPTY[kind]()), now);
    } else {
      refuse(now, `is now a ${(object.constructor as { name?: string } | undefined)?.name || "client"}`);
    }
    return indexes.get(object)!;
  }

  function describe(node: Node, old: Contents, now: Found): void {
    const { set, insert, ...rest } = difference(old, now.contents!) ?? {};
    if (insert && !now.step[1]) refuse(now, "was changed in place");
    if ([...(rest.delete ?? []), ...(set ?? []).map(([key]) => key)].some((it) => Object(it) === it)) {
      refuse(now, "has a key that is an object");
    }
    const valueOf = (it: unknown, replaced?: unknown): Value => {
      if (typeof it === "symbol") refuse(now, "now holds a symbol");
      const isWhole = Object(it) !== it || (isBytes(it) && !before.has(it));
      return isWhole ? { value: it } : { node: nodeOf(it as object, replaced) };
    };
    Object.assign(node, rest);
    if (set) {
      const fields = old as Map<unknown, unknown>;
      const isKept = (key: unknown, it: unknown): boolean => fields.has(key) && Object.is(fields.get(key), it);
      node.set = set.map(([key, it]) => [key, isKept(key, it) ? { kept: key } : valueOf(it, fields.get(key))]);
    }
    if (insert) {
      const { at = 0, remove = 0 } = rest;
      const removed = (old as unknown[]).slice(at, at + remove);
      const places = new Map(removed.map((it, n) => [it, at + n]));
      node.insert = insert.map((it, n) => (places.has(it) ? { kept: places.get(it) } : valueOf(it, removed[n])));
    }
  }

  for (const [object, { contents }] of before) {
    const now = after.get(object)?.contents;
    if (contents && now && difference(contents, now)) nodeOf(object);
  }
  return { nodes, objects: [...indexes.keys()] };
}

function isPlain(object: object, kind: Kind): boolean {
  return [null, Reflect.getPrototypeOf(EMPTY[kind]())].includes(Reflect.getPrototypeOf(object));
}

/** The patches that take an edit back, to be applied last first. */
export type Undo = [container: object, patch: Patch][];

/** The same for an edit that a tool has just made. A new object is emptied, so that it can be filled again. */
export function undoOf(nodes: Node[], objects: object[], before: Snapshot, after: Snapshot): Undo {
  return objects.flatMap((object, at): Undo => {
    const { new: kind } = nodes[at]!;
    const [old, now] = [kind ? contentsOf(EMPTY[kind]()) : before.get(object)?.contents, after.get(object)?.contents];
    const back = old && now && difference(now, old);
    return back ? [[object, back]] : [];
  });
}

/**
 * Makes an edit in `context`. `objects` has the object of each node from when it was last made, and is kept up to date:
 * a tool that is still running may hold them. `undo` is added to as it goes, in case the edit turns out not to fit.
 *
 * A container that is missing from a path is made empty. A tool beside this one had made it, and has no outcome yet.
 */
export function applyEdit(context: object, nodes: readonly Node[], objects: object[], undo: Undo): void {
  const change = (container: object, it: Patch): void => void undo.push([container, patch(container, it)]);
  const find = (path: Step[], last?: object): object =>
    path.reduce((parent: object, [key, kind], depth) => {
      const contents = contentsOf(parent);
      const child = itemOf(contents, key);
      if (Object(child) === child && (!kind || kindOf(child) === kind)) return child as object;
      if (!kind || child != null) throw new Invalid(`it has no ${kind ?? "object"} under ${String(key)}`);
      const isEmptied = last && kindOf(last) === kind && [...contentsOf(last)].length === 0;
      const made = isEmptied && depth === path.length - 1 ? last : EMPTY[kind]();
      change(parent, Array.isArray(contents) ? { insert: [made] } : { set: [[key, made]] });
      return made;
    }, context);

  nodes.forEach((node, at) => {
    const object = (objects[at] = node.path ? find(node.path, objects[at]) : (objects[at] ?? EMPTY[node.new!]()));
    const copy = node.like && difference(contentsOf(object), contentsOf(find(node.like)));
    if (copy) change(object, copy);
  });
  nodes.forEach((node, at) => {
    if (!node.set && !node.delete && !node.insert) return;
    const old = contentsOf(objects[at]!);
    const valueOf = (it: Value): unknown =>
      "node" in it ? objects[it.node] : "kept" in it ? itemOf(old, it.kept) : it.value;
    const set = node.set?.map(([key, it]): [unknown, unknown] => [key, valueOf(it)]);
    change(objects[at]!, { ...node, set, insert: node.insert?.map(valueOf) });
  });
}

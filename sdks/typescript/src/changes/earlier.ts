/**
 * What a context has from the earlier inputs of a graph's thread.
 *
 * Suppose a chat uses one context for all its messages, and a tool chose a card during the first. A resume in the middle
 * of the second is given a fresh context, and replays nothing of the first. So each input goes on record with the places
 * that tools have ever changed. A simple value that a tool left there is set again. Anything else is only compared, as
 * it may hold what no tool has touched.
 */

import { createHash } from "node:crypto";
import type { Change } from "./carried.js";
import { contentsOf, itemOf, keysOf, kindOf, patch } from "./containers.js";

export interface Held {
  readonly path: unknown[];
  readonly digest: string;
  /** The simple value that a tool has left there. */
  readonly value?: unknown;
}

function find(context: object, path: unknown[]): unknown {
  return path.reduce(
    (it: unknown, key, depth) => (kindOf(it, depth === 0) ? itemOf(contentsOf(it as object), key) : undefined),
    context,
  );
}

function digestOf(value: unknown): string {
  const [hash, seen] = [createHash("sha256"), new Set<unknown>()];
  const add = (it: unknown): void => {
    hash.update(`${typeof it} ${Object(it) === it ? kindOf(it) : JSON.stringify(String(it))};`);
    if (!kindOf(it) || seen.has(it)) return;
    seen.add(it);
    for (const entry of contentsOf(it as object).entries()) entry.forEach(add);
    hash.update("end;");
  };
  add(value);
  return hash.digest("base64");
}

/** What a new input's `context` has in the places that were `held` at the last input, or have had `changes` since. */
export function heldIn(context: object, held: readonly Held[], changes: readonly Change[]): Held[] {
  const places = new Map<string, Omit<Held, "digest">>(held.map((it) => [digestOf(it.path), it]));
  const edits = changes.flatMap((it) => it.edits).sort((a, b) => a.stamp - b.stamp);
  for (const node of edits.flatMap((it) => it.nodes)) {
    const holder = node.path?.map(([key]) => key);
    if (!holder) continue;
    if (node.insert) places.set(digestOf(holder), { path: holder });
    for (const key of keysOf(node)) {
      const [path, set] = [[...holder, key], node.set?.find(([it]) => it === key)?.[1]];
      if (!set || !("kept" in set))
        places.set(digestOf(path), { path, ...(set && "value" in set ? set : !set && { value: undefined }) });
    }
  }
  return [...places.values()].flatMap(({ path, ...left }): Held[] => {
    const now = find(context, path);
    if (Object(now) === now) return [{ path, digest: digestOf(now) }];
    // Any other simple value is the program's own doing, like the rest of the context.
    return "value" in left && Object.is(left.value, now) ? [{ path, digest: digestOf(now), value: now }] : [];
  });
}

/** Sets again what can be. Returns the name of a place that still differs. */
export function bringBack(context: object, held: readonly Held[]): string | undefined {
  const differs = (it: Held): boolean => digestOf(find(context, it.path)) !== it.digest;
  for (const { path, value } of held.filter((it) => "value" in it && differs(it))) {
    const [holder, key] = [find(context, path.slice(0, -1)), path.at(-1)];
    if (!["object", "map"].includes(kindOf(holder, holder === context)!)) continue;
    patch(holder as object, value === undefined ? { delete: [key] } : { set: [[key, value]] });
  }
  const lost = held.find(differs);
  return lost && ["context", ...lost.path].join(".");
}

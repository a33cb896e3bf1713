/**
 * The changes of an effect that an earlier turn of a conversation left behind.
 *
 * Suppose `refund` pushes on to `state.refunds`, and its turn is interrupted. The state goes back to what it was. When
 * the next turn makes the same call it gets the recorded result, and the push is made again, as if the tool ran now.
 *
 * That cannot be done for `state.total += 5`, which is on record as "set `total` to 5", if this turn has changed `total`
 * first. So in a conversation an edit goes on record with a digest of what it replaced, and the turn fails if the
 * context now has something else there.
 */

import { createHash } from "node:crypto";
import type { Drive } from "../context.js";
import type { Change } from "./carried.js";
import { itemOf, keysOf } from "./containers.js";
import type { Node, Snapshot } from "./edits.js";

/** Whether `change` came with one of the effects that the present turn has been told of. */
export function isLeftBehind({ turn }: Drive, { attempt }: Pick<Change, "attempt">): boolean {
  const attemptOf = (result: string): unknown => (JSON.parse(result) as { changes?: Change }).changes?.attempt;
  return !!turn?.leftBehind.some(({ result }) => result.startsWith('{"$":"changed"') && attemptOf(result) === attempt);
}

/** A digest of what an edit rests on, as `context` was in `snapshot`. An append rests only on there being a list. */
export function basisOf(nodes: readonly Node[], context: object, snapshot: Snapshot): string {
  const [hash, seen] = [createHash("sha256"), new Set<unknown>()];
  const inside = (holder: unknown, key: unknown): unknown => {
    const contents = snapshot.get(holder as object)?.contents;
    return contents && itemOf(contents, key);
  };
  const add = (it: unknown): void => {
    const found = snapshot.get(it as object);
    hash.update(`${typeof it} ${Object(it) === it ? found?.step[1] : JSON.stringify(String(it))};`);
    if (!found?.contents || seen.has(it)) return;
    seen.add(it);
    for (const entry of found.contents.entries()) entry.forEach(add);
    hash.update("end;");
  };
  for (const node of nodes) {
    if (!node.path) continue;
    let object: unknown = context;
    for (const [key] of node.path) {
      const isInList = Array.isArray(snapshot.get(object as object)?.contents);
      object = inside(object, key);
      // An item is known only by its position, where this turn may have put another.
      if (isInList) add(object);
    }
    hash.update(`${snapshot.get(object as object)?.step[1]};`);
    if (node.at !== undefined) add(object);
    for (const key of keysOf(node)) add(inside(object, key));
  }
  return hash.digest("base64");
}

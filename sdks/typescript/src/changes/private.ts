/** An instance's `#private` fields cannot be set from outside its class. So a change to them is refused. */

import { sourceOf } from "../syntax.js";
import { isPlainObject } from "../values.js";
import { isConnection, isSecret } from "./clients.js";
import { hasChangedSince, refuse, snapshotOf } from "./edits.js";
import { hiddenIn } from "./inspecting.js";

/** Those fields as public ones, but for caches and credentials. */
function exposed(object: object): Record<string, unknown> {
  const isData = (name: string): boolean => !/cache|memo|expir/i.test(name) && !isSecret(name.slice(1));
  return Object.fromEntries(hiddenIn(object, (name) => name.startsWith("#") && isData(name)));
}

export function hasPrivateFields(object: object): boolean {
  const usesAny = (type: unknown): boolean =>
    typeof type === "function" && (/\.#/.test(sourceOf(type)) || usesAny(Reflect.getPrototypeOf(type)));
  return !isPlainObject(object) && usesAny(object.constructor);
}

/** Returns a check, which throws `Invalid` if such a field in `context` has changed since this was called. */
export function watchPrivateFields(context: object): () => void {
  const watched = [...snapshotOf(context)].flatMap(([object, found]) => {
    if (found.step[1] !== "object" || !hasPrivateFields(object)) return [];
    const fields = exposed(object);
    return [{ object, found, fields, before: snapshotOf(fields) }];
  });
  return () => {
    for (const { object, found, fields, before } of watched) {
      Object.assign(fields, exposed(object));
      // One that keeps a connection there is a client, and the rest are its insides too.
      const isClient = !!found.parent && Object.values(fields).some(isConnection);
      if (!isClient && hasChangedSince(before)) refuse(found, "had a #private field changed");
    }
  };
}

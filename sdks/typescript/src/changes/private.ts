/** An instance's `#private` fields cannot be set from outside its class. So a change to them is refused. */

import { sourceOf } from "../syntax.js";
import { isPlainObject } from "../values.js";
import { kindOf } from "./containers.js";
import { hasChangedSince, refuse, snapshotOf } from "./edits.js";
import { hiddenIn } from "./inspecting.js";

/** Holds those fields as public ones. It is no plain object, so the rules for clients and credentials apply. */
class Exposed {}

function exposed(object: object): Exposed {
  const fields = hiddenIn(object, (name) => name.startsWith("#") && !/cache|memo|expir/i.test(name));
  return Object.assign(new Exposed(), Object.fromEntries([...fields].map(([name, it]) => [name.slice(1), it])));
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
    return kindOf(fields, !found.parent) ? [{ object, found, fields, before: snapshotOf(fields) }] : [];
  });
  return () => {
    for (const { object, found, fields, before } of watched) {
      Object.assign(fields, exposed(object));
      // One that has since made itself a connection has turned out to be a client.
      if (kindOf(fields, !found.parent) && hasChangedSince(before)) refuse(found, "had a #private field changed");
    }
  };
}

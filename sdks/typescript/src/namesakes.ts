/**
 * Noticing that two functions have one name.
 *
 * Names are all that is on record: a file, a line or a function's text would not survive a bundler. So namesakes cannot
 * be told apart on a replay, and are refused where one could be taken for the other. Elsewhere they do no harm.
 */

import { createHash } from "node:crypto";
import { isDeepStrictEqual } from "node:util";
import { context } from "./context.js";
import { shared } from "./copies.js";
import { callers, scriptOf } from "./frames.js";
import type { Place } from "./native.js";
import { sourceOf } from "./syntax.js";

/** Where and when something was defined. */
export interface Origin {
  readonly file: string;
  /** Differs once the file has been edited, or imported with another query. */
  readonly version: string;
  readonly position: string;
  /** The same for all that one stretch of code defines without awaiting, as the modules of a bundle do. */
  readonly moment: object;
}

const clock = shared("clock of definitions", () => ({ ticks: 0, moments: new Map<unknown, object>() }));

/** A number that is higher each time. */
export function tick(): number {
  return ++clock.ticks;
}

/** Where the program has called this package from. */
export function originOfCaller(): Origin {
  const [frame] = callers();
  const [script, drive] = [frame ? scriptOf(frame) : "", context.getStore()?.drive];
  if (clock.moments.size === 0) void Promise.resolve().then(() => clock.moments.clear());
  if (!clock.moments.has(drive)) clock.moments.set(drive, {});
  return {
    // Next.js compiles a module into each route that imports it, so its files are copies and not rivals.
    file: script.replace(/\?.*/, "").replace(/(?<=[\\/]\.next[\\/]).*/, ""),
    version: `${script} ${frame?.getScriptHash()}`,
    position: `${frame?.getLineNumber()}:${frame?.getColumnNumber()}`,
    moment: clock.moments.get(drive)!,
  };
}

/** One call of a step or an effect. */
export interface Caller {
  readonly body: object;
  /** The object that it was called on, if the body uses that. */
  readonly receiver: unknown;
  /** The `tick` of its definition. */
  readonly defined: number;
}

/** A client that is made anew for each call is the same client, unless private fields could hide a difference. */
function areAlike(one: unknown, other: unknown): boolean {
  return one === other || (isDeepStrictEqual(one, other) && !hasPrivateFields((one as object | null)?.constructor));
}

function hasPrivateFields(type: unknown): boolean {
  return typeof type === "function" && (sourceOf(type).includes(".#") || hasPrivateFields(Object.getPrototypeOf(type)));
}

/** In each scope, for each name and arguments, the first call that had them and its `tick`. */
const firstCalls = shared("first calls", () => new WeakMap<Place, Map<string, Caller & { called: number }>>());

/**
 * Notes a call, and returns whether another function has been called here under the same `identity`. Only their order
 * tells two such calls apart, so a deploy that reordered them would swap their results.
 */
export function hasRival(place: Place, identity: string, caller: Caller): boolean {
  const key = identity.length > 200 ? createHash("sha256").update(identity).digest("base64") : identity;
  let calls = firstCalls.get(place);
  if (!calls) firstCalls.set(place, (calls = new Map<string, Caller & { called: number }>()));
  const first = calls.get(key);
  if (!first) calls.set(key, { ...caller, called: tick() });
  if (!first || first.body === caller.body) return first !== undefined && !areAlike(first.receiver, caller.receiver);
  // A step that is defined where it is called is a new function each time round, and still the same step.
  return caller.defined < first.called || sourceOf(caller.body) !== sourceOf(first.body);
}

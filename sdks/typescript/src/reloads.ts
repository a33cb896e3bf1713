/**
 * Following an agent through hot reloads, so that a worker does not go on with old code.
 *
 * A later agent of the same name takes an earlier one's place if their module has been evaluated again, or if it has
 * other code and is given to the same store. A function that makes one agent for each tenant is neither: each of those
 * has a closure of its own, which a worker must keep.
 */

import type { Named } from "./context.js";
import { shared } from "./copies.js";
import { Invalid } from "./errors.js";
import { callers, scriptOf } from "./frames.js";

interface Defined extends Named {
  readonly body: { toString(): string };
  readonly settings: { readonly queue?: string | undefined };
}

interface Site {
  readonly file: string;
  /** Differs if the file has been edited, or imported with another query. */
  readonly version: string;
  readonly position: string;
}

/** The agents of one name that one evaluation of a file has defined. */
interface Load {
  /** Where the first was defined. */
  readonly caller: Site;
  /** The statement at the top level of a module that led there, if one did. */
  readonly statement: Site | undefined;
  /** Whether that statement may still be running, as a loop would be. */
  isFresh: boolean;
  count: number;
  readonly agents: Defined[];
}

/** A function that makes an agent for each request must not fill the memory. */
const MOST_KEPT = 100;

/** By the agents' name and file. */
const latest = shared("latest loads", () => new Map<string, Load>());
/** By an agent's body, which `agent.options()` keeps, and then by its name. */
const origins = shared("origins", () => new WeakMap<object, Map<string, { key: string; load: Load; index: number }>>());

/** In each store, by name and queue, the newest agent that has been given to `start` or to a worker. */
const newestUsed = shared("newest used", () => new WeakMap<object, Map<string, Defined>>());

/** Is called by `agent()`, and reads from the stack where that was called. */
export function noteDefinition(agent: Defined): void {
  const stack = callers().filter((it) => !it.isAsync());
  const [caller, statement] = [stack[0], stack.find(isTopLevel)].map((it) => it && siteOf(it));
  if (!caller) return;
  const key = JSON.stringify([agent.name, caller.file]);
  let load = latest.get(key);
  if (!load || load.caller.version !== caller.version || hasRunAgain(load, statement)) {
    const fresh: Load = { caller, statement, isFresh: true, count: 0, agents: [] };
    void Promise.resolve().then(() => (fresh.isFresh = false));
    latest.set(key, (load = fresh));
  }
  const origin = { key, load, index: load.count++ };
  if (load.count <= MOST_KEPT) load.agents.push(agent);
  origins.set(agent.body, new Map(origins.get(agent.body)).set(agent.name, origin));
}

/** Notes that the program wants workers on `store` to run `agent`. */
export function noteUse(store: object, agent: Defined): void {
  const used = newestUsed.get(store) ?? new Map<string, Defined>();
  const before = used.get(roleOf(agent));
  if (!before || !isLater(before, agent)) newestUsed.set(store, used.set(roleOf(agent), agent));
}

/** The agent that has taken the place of `agent` in `store`, or else itself. Throws if that cannot be told. */
export function successorOf<T extends Defined>(store: object, agent: T): T {
  const [current, used] = [reloaded(agent), newestUsed.get(store)?.get(roleOf(agent))];
  return used && isLater(used, current) && used.body.toString() !== current.body.toString() ? (used as T) : current;
}

function roleOf({ name, settings }: Defined): string {
  return JSON.stringify([name, settings.queue]);
}

/** Whether `one` was defined after `other`, and by the same evaluation of a file or a later one. */
function isLater(one: Defined, other: Defined): boolean {
  const [mine, theirs] = [one, other].map((it) => origins.get(it.body)?.get(it.name));
  if (!mine || mine.key !== theirs?.key) return false;
  return mine.load === theirs.load ? mine.index > theirs.index : mine.load === latest.get(mine.key);
}

function reloaded<T extends Defined>(agent: T): T {
  const origin = origins.get(agent.body)?.get(agent.name);
  const load = origin && latest.get(origin.key);
  if (!origin || !load || load === origin.load) return agent;
  const successor = load.count === origin.load.count && load.agents[origin.index];
  if (successor) return successor as T;
  throw new Invalid(
    `${load.caller.file} has been reloaded, and defines several agents called ${agent.name}, so this worker cannot ` +
      "tell which is its own; restart the process, or give each agent a name of its own",
  );
}

function siteOf(frame: NodeJS.CallSite): Site {
  const script = scriptOf(frame);
  return {
    file: script.replace(/\?.*/, ""),
    version: `${script} ${frame.getScriptHash()}`,
    position: `${frame.getLineNumber()}:${frame.getColumnNumber()}`,
  };
}

/** A module's own code starts where its script does, or one bracket later if a loader has wrapped it in a function. */
function isTopLevel(frame: NodeJS.CallSite): boolean {
  const isNameless = [null, "eval", "anonymous"].includes(frame.getFunctionName());
  return isNameless && frame.getEnclosingLineNumber() === 1 && (frame.getEnclosingColumnNumber() ?? Infinity) <= 2;
}

/** A module that has not changed is still evaluated again when one that it imports has. */
function hasRunAgain({ statement: before, isFresh }: Load, now: Site | undefined): boolean {
  if (!before || before.file !== now?.file) return false;
  if (before.version !== now.version) return true;
  // Node evaluates an ES module once for each URL, so there the statement is in a loop.
  return before.position === now.position && !isFresh && !now.file.startsWith("file:");
}

/**
 * Following an agent through hot reloads, so that a worker does not go on with old code.
 *
 * A later agent of the same name takes an earlier one's place only if their module has been evaluated again. A function
 * that makes one agent for each tenant is no reload: each of those has a closure of its own, which a worker must keep.
 */

import type { Named } from "./context.js";
import { shared } from "./copies.js";
import { Invalid } from "./errors.js";
import { callers, scriptOf } from "./frames.js";

interface Defined extends Named {
  readonly body: object;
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

/** The agent that has taken the place of `agent`, or else itself. Throws if there is no telling which has. */
export function reloaded<T extends Defined>(agent: T): T {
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

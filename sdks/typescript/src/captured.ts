/**
 * Refusing a function that changes a variable of the run which it has captured.
 *
 * A replay skips the steps, effects, turns, items and branches that have finished, and makes the agent's variables
 * afresh. So after `const all = []; await ow.map(async (x) => all.push(await look(x)), xs)`, it would find `all` empty.
 *
 * A variable belongs to the run if it is declared in the agent, a turn or an item, or in a function that one of those is
 * calling. The source says which of them a function changes. Values are looked at only where that leaves a doubt.
 */

import { types } from "node:util";
import { framesInBody } from "./awaiters.js";
import { isClient } from "./changes/clients.js";
import { variablesOf } from "./changes/inspecting.js";
import { reachedFrom } from "./changes/outside.js";
import { context, type Drive, InCall } from "./context.js";
import { History } from "./history.js";
import { functionAt } from "./source/running.js";
import { treeOf } from "./source/tree.js";
import { LOOKED_UP, type Write, writesOf } from "./source/writes.js";
import { sourceOf } from "./syntax.js";

/** The writes that have turned out to be to a client, or to the data of the process. */
const harmless = new WeakSet<Write>();

/** What a function may change of the variables of the run. Make it where the program hands the function over. */
export class Captured {
  readonly #outer: string | undefined;
  readonly #writes: readonly Write[];

  constructor(
    readonly body: object,
    isBranch = false,
  ) {
    const outer = (this.#outer = sourceAround(body));
    this.#writes = outer === undefined ? [] : writesOf(sourceOf(body), outer, isBranch);
  }

  /** Stops the run if it does change one. `what` names the function. */
  refuseChanges(drive: Drive, what: string, remedy: string): void {
    const write = this.#writes.find((it) => it.isCertain || (!harmless.has(it) && this.#changesData(drive, it)));
    if (!write) return;
    drive.refuse(
      `${what} changes the variable ${write.name}, which it has captured. A replay skips what has finished, and so ` +
        `would lack the change; ${remedy}`,
    );
  }

  #changesData({ agent }: Drive, write: Write): boolean {
    const { name, keys, method } = write;
    const variables = variablesOf(this.body);
    let value = variables.get(name);
    // A client may be a function, as that of axios is.
    if (typeof value === "function") harmless.add(write);
    if (!isObject(value) || !agent) return false;
    let object = value;
    for (const key of keys) {
      if (!isCollection(object) && isClient(object)) break;
      value = memberOf(object, key === LOOKED_UP ? undefined : key);
      // A getter or a method may return a copy.
      const isComputed = key === LOOKED_UP ? !isCollection(object) : !!key && isAccessor(object, key);
      if (isComputed || typeof value === "function") {
        harmless.add(write);
        return false;
      }
      if (!isObject(value)) break;
      object = value;
    }
    // What is not there yet may be a client, and many of those have methods with these names.
    if (!isObject(value) && /^(add|set|delete|clear|append)$/.test(method ?? "")) return false;
    const isData = isCollection(object) || (!isClient(object) && (!method || !isObject(value)));
    const ofProcess = [...variables].filter(([it]) => treeOf(this.#outer!).free.has(it));
    if (isData && !reachedFrom(agent, ofProcess, this.#outer).has(object)) return true;
    harmless.add(write);
    return false;
  }
}

/** The source of the outermost function of the run that has `body` in it. */
function sourceAround(body: object): string | undefined {
  const here = context.getStore();
  if (!here || here instanceof InCall || !here.drive.agent) return undefined;
  const [inner, agent] = [sourceOf(body), sourceOf(here.drive.agent)];
  const isAround = (outer: string): boolean => outer.length > inner.length && outer.includes(inner);
  if (isAround(agent)) return agent;
  const sources = framesInBody().flatMap((it) => functionAt(it)?.source ?? []);
  for (let { unit } = here; unit; unit = unit.outer) sources.push(sourceOf(unit.code.body));
  // A function that has the agent in it was called by the process.
  return sources.findLast((it) => isAround(it) && !it.includes(agent));
}

function isObject(value: unknown): value is object {
  return typeof value === "object" && value !== null;
}

function isCollection(value: object): boolean {
  if (types.isProxy(value)) return false;
  const kinds = [Array, Map, Set, History, Date, URLSearchParams];
  return ArrayBuffer.isView(value) || kinds.some((it) => value instanceof it);
}

function isAccessor(object: object, key: string): boolean {
  return key in object && !("value" in (Object.getOwnPropertyDescriptor(object, key) ?? {}));
}

/** With no key, its first member stands for all. No getter is run. */
function memberOf(object: object, key: string | undefined): unknown {
  if (key === undefined && (types.isMap(object) || types.isSet(object))) return object.values().next().value;
  return Object.getOwnPropertyDescriptor(object, key ?? (Array.isArray(object) ? 0 : (Object.keys(object)[0] ?? "")))
    ?.value;
}

/**
 * The agents that this process has defined, by name.
 *
 * A queued run has only its agent's name, so two agents of one name would run each other's runs. Two are rivals if they
 * are in different files, or were defined in one go, as the modules of a bundle are. An agent that its file defines
 * again later is a new version, and takes the place of the earlier ones.
 */

import { type Origin, originOfCaller } from "./namesakes.js";

interface Listed {
  readonly name: string;
  readonly body: object;
  readonly settings: { readonly queue?: string | undefined };
}

export class Registry<A extends Listed> {
  /** The agents that have their names to themselves. */
  readonly unrivalled = new Map<string, A>();
  readonly #current = new Map<string, { agent: A; origin: Origin }[]>();
  /** By an agent's body, which `agent.options()` keeps. */
  readonly #origins = new WeakMap<object, Origin>();
  /** In each store, for each name and queue, the body of the last agent that was queued or given to a worker. */
  readonly #used = new WeakMap<object, Map<string, object>>();
  /** By an agent's body, the stores in which it has had runs or a worker. */
  readonly #stores = new WeakMap<object, WeakSet<object>>();

  define(agent: A): void {
    const origin = originOfCaller();
    const rivals = (this.#current.get(agent.name) ?? []).filter(
      (it) => it.agent.body !== agent.body && areRivals(it.origin, origin),
    );
    this.#origins.set(agent.body, origin);
    this.#current.set(agent.name, [{ agent, origin }, ...rivals]);
    if (rivals.length === 0) this.unrivalled.set(agent.name, agent);
    else this.unrivalled.delete(agent.name);
  }

  named(name: string): A[] {
    return (this.#current.get(name) ?? []).map((it) => it.agent);
  }

  noteStore(agent: A, store: object): void {
    this.#stores.set(agent.body, (this.#stores.get(agent.body) ?? new WeakSet()).add(store));
  }

  /**
   * Notes that runs of `agent` go through a queue of `store`, and says so if another agent could be given them. Agents
   * on different queues are kept apart by those, except as children, which their parent's process finds by name alone.
   */
  clash(store: object, agent: A, isChild: boolean): string | undefined {
    const [{ name, body, settings }, own] = [agent, this.#origins.get(agent.body)];
    if (!own) return undefined;
    this.noteStore(agent, store);
    const used = this.#used.get(store) ?? new Map<string, object>();
    const key = JSON.stringify([name, settings.queue]);
    const rival = this.#current.get(name)?.find(({ agent: other, origin }) => {
      if (other.body === body || !areRivals(origin, own)) return false;
      // It has been used, and only with other stores.
      if (this.#stores.get(other.body)?.has(store) === false) return false;
      // One function may make an agent for each tenant, and each tenant may have a store of its own.
      const isSibling = origin.file === own.file && origin.position === own.position;
      return used.get(key) === other.body || (!isSibling && (isChild || other.settings.queue === settings.queue));
    });
    if (!rival) return void this.#used.set(store, used.set(key, body));
    const [first, second] = [rival.origin, own].map((it) => `${it.file}:${it.position}`);
    return (
      `two agents are called ${name}, at ${first} and ${second}, and each could be given the other's runs; ` +
      "give one another name"
    );
  }
}

function areRivals(one: Origin, other: Origin): boolean {
  return one.file !== other.file || one.moment === other.moment;
}

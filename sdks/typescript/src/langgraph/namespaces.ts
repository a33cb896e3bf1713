/**
 * Where the store keeps its items, and how it finds the namespaces under a prefix.
 *
 * The items of `["users", "ada"]` are in the memory namespace `["langgraph", "users", "ada"]`. Memory cannot list its
 * namespaces, so the store keeps a tree of them. A label such as "ada" may be personal, and must be erasable by itself.
 * So the tree holds only random ids, and each label is alone in a memory namespace that is named by its id:
 *
 *     ["langgraph.tree", "users"]           "child 3f9c": true
 *     ["langgraph.tree", "users", "ada"]    "id": "3f9c"
 *     ["langgraph.label", "3f9c"]           "label": "ada"
 *
 * Nothing is ever removed from the tree. A namespace is listed while its label is there. Every write here is safe to
 * repeat. The Python store has the same layout.
 */

import { randomBytes } from "node:crypto";
import { answer } from "../call.js";
import type { Memory } from "../native.js";
import type { Store } from "../store.js";
import { read } from "../values.js";

/** An item as it is stored. It has an `index` if `put` was given one. */
export interface Stored {
  value: Record<string, unknown>;
  index?: string[] | false;
  created_at: string;
  updated_at: string;
}

const CHILD = "child ";

export const itemsOf = (namespace: string[]): string[] => ["langgraph", ...namespace];
const nodeOf = (namespace: string[]): string[] => ["langgraph.tree", ...namespace];
const labelOf = (id: string): string[] => ["langgraph.label", id];

/** The namespaces, as `run` sees them, or else from outside. No run records what is done here. */
export class Namespaces {
  readonly #store: Store;
  readonly #memory: Memory;

  constructor(store: Store, run: string | undefined) {
    [this.#store, this.#memory] = [store, store.native.memory(run)];
  }

  async item(namespace: string[], key: string): Promise<Stored | null> {
    return (await this.#get<Stored>(itemsOf(namespace), key)) ?? null;
  }

  async items(namespace: string[]): Promise<[key: string, item: Stored][]> {
    return (await this.#memory.list(itemsOf(namespace), "")).map((it) => [it.key, read(it.value) as Stored]);
  }

  async hasItems(namespace: string[]): Promise<boolean> {
    return (await this.#memory.list(itemsOf(namespace), "")).length > 0;
  }

  /** Lists the namespace and those above it. The label is written last, so a crash leaves it to be done again. */
  async add(namespace: string[]): Promise<void> {
    if (namespace.length === 0) return;
    const [known, parent] = [await this.#id(namespace), namespace.slice(0, -1)];
    if (known && (await this.#get(labelOf(known), "label"))) return;
    await this.add(parent);
    const id = known ?? (await this.#giveId(namespace));
    await this.#put(nodeOf(parent), CHILD + id, true);
    await this.#put(labelOf(id), "label", namespace.at(-1));
    // The parent may have been erased meanwhile.
    await this.add(parent);
  }

  /** The namespaces just under this one, in order. */
  async children(namespace: string[]): Promise<string[][]> {
    const labels = [];
    for (const { key } of await this.#memory.list(nodeOf(namespace), CHILD)) {
      const label = await this.#get<string>(labelOf(key.slice(CHILD.length)), "label");
      if (label) labels.push(label);
    }
    return labels.sort().map((label) => [...namespace, label]);
  }

  /** The prefix and all that is under it, in order. Some of them may have no items. */
  async under(prefix: string[]): Promise<string[][]> {
    const found = [[prefix]];
    for (const child of await this.children(prefix)) found.push(await this.under(child));
    return found.flat();
  }

  /** Goes from the bottom up, so that whatever a crash leaves can still be found. */
  async erase(prefix: string[], reason: string): Promise<string[]> {
    const runs = [];
    for (const namespace of (await this.under(prefix)).reverse()) {
      runs.push(await this.#erase(itemsOf(namespace), reason), await this.#unlist(namespace, reason));
    }
    // In [customer, "notes"], it is the label above that is personal.
    for (let above = prefix.slice(0, -1); above.length > 0; above = above.slice(0, -1)) {
      if (await this.#isInUse(above)) break;
      runs.push(await this.#unlist(above, reason));
    }
    return [...new Set(runs.flat())].sort();
  }

  async #unlist(namespace: string[], reason: string): Promise<string[]> {
    const id = await this.#id(namespace);
    const runs = id ? await this.#erase(labelOf(id), reason) : [];
    // Somebody may have written to it meanwhile.
    if (await this.#isInUse(namespace)) await this.add(namespace);
    return runs;
  }

  async #isInUse(namespace: string[]): Promise<boolean> {
    return (await this.hasItems(namespace)) || (await this.children(namespace)).length > 0;
  }

  #id(namespace: string[]): Promise<string | undefined> {
    return this.#get(nodeOf(namespace), "id");
  }

  /** If several processes do this at once, all get the same id. */
  async #giveId(namespace: string[]): Promise<string> {
    const write = { namespace: nodeOf(namespace), key: "id", isUpdate: true };
    const id = JSON.stringify(randomBytes(16).toString("hex"));
    let next = await this.#memory.write(write);
    while (next.compute) {
      const made = [{ from: next.compute.digest, result: next.compute.held ?? id }];
      next = await this.#memory.write({ ...write, made });
    }
    return answer(next.outcome!) as string;
  }

  async #get<T>(namespace: string[], key: string): Promise<T | undefined> {
    const [found] = await this.#memory.get(namespace, key);
    return found && (read(found.value) as T);
  }

  async #put(namespace: string[], key: string, value: unknown): Promise<void> {
    answer((await this.#memory.write({ namespace, key, value: JSON.stringify(value), isUpdate: false })).outcome!);
  }

  async #erase(namespace: string[], reason: string): Promise<string[]> {
    return (await this.#store.send<{ relatives: string[] }>("erase_memory", { namespace, reason })).relatives;
  }
}

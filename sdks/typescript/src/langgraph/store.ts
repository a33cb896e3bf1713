/**
 * LangGraph's store for long-term memory. In a durable graph, a read is a step and a write is an effect.
 *
 * A graph gives its nodes a wrapper, `AsyncBatchedStore`, which gathers the operations of all of them and sends them on
 * from a loop of its own. There nothing tells which node or tool asked for each, and so where to record it. So the
 * wrapper is made to skip its queue for this store. Other stores are not affected.
 */

import {
  AsyncBatchedStore,
  BaseStore,
  type IndexConfig,
  type Item,
  type ListNamespacesOperation,
  type MatchCondition,
  type Operation,
  type OperationResults,
  type PutOperation,
  type SearchItem,
  type SearchOperation,
  validateNamespace,
} from "@langchain/langgraph-checkpoint";
import { context, type Drive, InCall } from "../context.js";
import { shared } from "../copies.js";
import { Invalid } from "../errors.js";
import { Memory } from "../memory.js";
import { count, only, refuse, text } from "../options.js";
import { Runtime } from "../runtime.js";
import { builtin } from "../step.js";
import type { Store } from "../store.js";
import { itemsOf, Namespaces, type Stored } from "./namespaces.js";
import { writeInOrder } from "./pending.js";
import { filterOf, Index } from "./searching.js";

export interface StoreOptions {
  /** How to search by meaning, as for LangGraph's own stores. */
  readonly index?: IndexConfig;
}

type Batch = (operations: Operation[]) => Promise<unknown[]>;
type Row = [namespace: string[], key: string, item: Stored, score: number | null];

interface Wrapper {
  store: BaseStore;
  enqueueOperation: (this: Wrapper, operation: Operation) => Promise<unknown>;
}

/** For each of these stores, how to carry out operations in the place of whoever is calling. */
const unqueued = (): WeakMap<BaseStore, Batch> =>
  shared("unqueued stores", () => {
    const prototype: unknown = AsyncBatchedStore.prototype;
    const [stores, wrapper] = [new WeakMap<BaseStore, Batch>(), prototype as Wrapper];
    const enqueue = wrapper.enqueueOperation;
    wrapper.enqueueOperation = async function (operation) {
      const batch = stores.get(this.store);
      return batch ? (await batch([operation]))[0] : enqueue.call(this, operation);
    };
    return stores;
  });

const record = builtin("store", (_asked: object, work: () => Promise<unknown>) => work(), { ignore: [1] });

const isPut = (operation: Operation): operation is PutOperation => "value" in operation;

function itemOf(namespace: string[], key: string, { value, created_at, updated_at }: Stored): Item {
  return { namespace, key, value, createdAt: new Date(created_at), updatedAt: new Date(updated_at) };
}

function meets(namespace: string[], { matchType, path }: MatchCondition): boolean {
  const start = matchType === "prefix" ? 0 : namespace.length - path.length;
  return namespace.length >= path.length && path.every((it, at) => it === "*" || it === namespace[start + at]);
}

function check(operation: Operation): void {
  const labels = "namespace" in operation ? operation.namespace : (operation as SearchOperation).namespacePrefix;
  validateNamespace(labels ?? [], { allowEmpty: !isPut(operation), allowReservedRoot: true });
  if ("key" in operation) text("a key", operation.key);
  else for (const name of ["limit", "offset"] as const) count(name, operation[name]);
  if ("filter" in operation) filterOf(operation.filter ?? {});
  if (!isPut(operation)) return;
  const [{ value, index }, where] = [operation, context.getStore()];
  if (typeof value !== "object" || Array.isArray(value)) refuse("an item's value", "an object", value);
  if (index && !Array.isArray(index)) refuse("index", "an array of fields, or false", index);
  if (where instanceof InCall && (where.key === undefined || !where.execution)) {
    throw new Invalid(`${where.name} may be repeated, and writes to a store; write from a node, or in an effect`);
  }
}

/** Keeps a graph's long-term memory in the ledger, signed and erasable. */
export class OncewardStore extends BaseStore {
  readonly #runtime: Runtime;
  readonly #index: Index | undefined;
  readonly #checkedRuns = new WeakSet<Drive>();
  /** LangGraph's own methods check their arguments, and then call `batch` on this. */
  readonly #direct = { batch: (operations: Operation[]) => this.#batch(operations) };

  constructor(runtime: Runtime, options: StoreOptions = {}) {
    super();
    const { index } = only("a store", options, ["index"]);
    this.#runtime = runtime instanceof Runtime ? runtime : refuse("a store's runtime", "a Runtime", runtime);
    this.#index = index && new Index(index);
    unqueued().set(this, this.#direct.batch);
  }

  override get(...args: Parameters<BaseStore["get"]>): Promise<Item | null> {
    return super.get.apply(this.#direct, args);
  }

  override search(...args: Parameters<BaseStore["search"]>): Promise<SearchItem[]> {
    return super.search.apply(this.#direct, args);
  }

  override put(...args: Parameters<BaseStore["put"]>): Promise<void> {
    return super.put.apply(this.#direct, args);
  }

  override delete(...args: Parameters<BaseStore["delete"]>): Promise<void> {
    return super.delete.apply(this.#direct, args);
  }

  override listNamespaces(...args: Parameters<BaseStore["listNamespaces"]>): Promise<string[][]> {
    return super.listNamespaces.apply(this.#direct, args);
  }

  /** In a run this is refused, since it cannot be told from a batch that a queue has gathered from several nodes. */
  async batch<Op extends Operation[]>(operations: Op): Promise<OperationResults<Op>> {
    const where = context.getStore();
    if (where && !(where instanceof InCall)) {
      throw new Invalid(
        "a store's batch cannot be recorded in a run; call get, put, delete or search. If you did, see that only one " +
          "copy of @langchain/langgraph-checkpoint is installed",
      );
    }
    return (await this.#batch(operations)) as OperationResults<Op>;
  }

  /**
   * Removes all that the namespaces with this prefix have ever held, and their names, for good.
   *
   * Returns the runs and threads that have read or written them. They may hold copies, so erase those too.
   */
  async erase(namespacePrefix: string[], options: { reason: string }): Promise<string[]> {
    if (context.getStore()) throw new Invalid("a run cannot erase a store's namespaces; do that from outside");
    if (!Array.isArray(namespacePrefix)) refuse("a namespace", 'an array, such as ["users", "7"]', namespacePrefix);
    validateNamespace(namespacePrefix, { allowReservedRoot: true });
    const reason = text("reason", only("erase", options, ["reason"]).reason);
    this.#index?.forget();
    return new Namespaces(await this.#store(), undefined).erase(namespacePrefix, reason);
  }

  async #store(): Promise<Store> {
    return (await this.#runtime.host()).store;
  }

  /** As in LangGraph's own stores, reads do not see their batch's writes, and the last write to a key wins. */
  async #batch(operations: Operation[]): Promise<unknown[]> {
    operations.forEach(check);
    const results = [];
    for (const operation of operations) results.push(isPut(operation) ? undefined : await this.#read(operation));
    const puts = new Map(operations.filter(isPut).map((it) => [JSON.stringify([it.namespace, it.key]), it]));
    for (const [key, put] of puts) await writeInOrder(this, key, () => this.#write(put));
    return results;
  }

  /** Does `work`, which in a run is a step with the argument `asked`. */
  async #recorded<T>(asked: object, work: (namespaces: Namespaces) => Promise<T>): Promise<T> {
    const drive = context.getStore()?.drive;
    if (!drive) return work(new Namespaces(await this.#store(), undefined));
    return (await record(asked, async () => {
      await this.#checkLedger(drive);
      return work(new Namespaces(drive.store, drive.driver.run));
    })) as T;
  }

  async #checkLedger(drive: Drive): Promise<void> {
    const ledger = async (store: Store): Promise<string> => (await store.send<{ ledger: string }>("hello", {})).ledger;
    const own = await this.#store();
    if (own === drive.store || this.#checkedRuns.has(drive)) return;
    if ((await ledger(own)) !== (await ledger(drive.store))) {
      throw new Invalid(`run ${drive.driver.run} is in another ledger than its store; give both the same Runtime`);
    }
    this.#checkedRuns.add(drive);
  }

  async #read(operation: Exclude<Operation, PutOperation>): Promise<unknown> {
    if ("key" in operation) {
      const { namespace, key } = operation;
      const item = await this.#recorded({ get: [...namespace, key] }, (it) => it.item(namespace, key));
      return item && itemOf(namespace, key, item);
    }
    if (!("namespacePrefix" in operation)) return this.#recorded({ list: operation }, (it) => list(it, operation));
    const rows = await this.#recorded({ search: operation }, (it) => this.#search(it, operation));
    return rows.map(([namespace, key, item, score]) => ({
      ...itemOf(namespace, key, item),
      score: score ?? undefined,
    }));
  }

  /** The nearest come first, and otherwise the latest. */
  async #search(namespaces: Namespaces, operation: SearchOperation): Promise<Row[]> {
    const { namespacePrefix, filter, query, limit = 10, offset = 0 } = operation;
    const [fits, rows] = [filterOf(filter ?? {}), [] as Row[]];
    for (const namespace of await namespaces.under(namespacePrefix)) {
      for (const [key, item] of await namespaces.items(namespace)) {
        if (fits(item.value)) rows.push([namespace, key, item, null]);
      }
    }
    rows.sort((a, b) => Date.parse(b[2].updated_at) - Date.parse(a[2].updated_at));
    if (query && this.#index) {
      const items = rows.map(([, , item]) => item);
      (await this.#index.scores(query, items)).forEach((score, at) => (rows[at]![3] = score));
      // No cosine is as low as that.
      rows.sort((a, b) => (b[3] ?? -2) - (a[3] ?? -2));
    }
    return rows.slice(offset, offset + limit);
  }

  async #write({ namespace, key, value, index }: PutOperation): Promise<void> {
    const drive = context.getStore()?.drive;
    const memory = new Memory<Stored>(itemsOf(namespace), drive ? undefined : () => this.#store());
    if (value === null) {
      if (drive) await this.#checkLedger(drive);
      return memory.delete(key);
    }
    const item = { value, ...(index != null && { index }) };
    // Otherwise this one item would make every later search fail.
    this.#index?.texts(item);
    const times = await this.#recorded({ before_put: [...namespace, key] }, async (namespaces) => {
      const old = await namespaces.item(namespace, key);
      await namespaces.add(namespace);
      const now = new Date().toISOString();
      return { created_at: old?.created_at ?? now, updated_at: now };
    });
    await memory.put(key, { ...item, ...times });
    // The namespace may have been erased meanwhile, as while the write waited for approval.
    await this.#recorded({ after_put: [...namespace, key] }, (namespaces) => namespaces.add(namespace));
  }
}

/** Reads only as much of the tree as the page needs. */
async function list(namespaces: Namespaces, operation: ListNamespacesOperation): Promise<string[][]> {
  const { matchConditions: conditions = [], maxDepth, limit = 100, offset = 0 } = operation;
  const prefixes = conditions.filter((it) => it.matchType === "prefix").map((it) => it.path);
  const found = new Map<string, string[]>();
  const visit = async (namespace: string[]): Promise<void> => {
    const [depth, shown] = [namespace.length, namespace.slice(0, maxDepth)];
    if (found.size >= offset + limit || found.has(JSON.stringify(shown))) return;
    if (!prefixes.every((it) => meets(namespace, { matchType: "prefix", path: it.slice(0, depth) }))) return;
    if (conditions.every((it) => meets(namespace, it)) && (await namespaces.hasItems(namespace))) {
      found.set(JSON.stringify(shown), shown);
    }
    const named = prefixes.map((it) => it[depth]).find((it) => it !== undefined && it !== "*");
    for (const child of named ? [[...namespace, named]] : await namespaces.children(namespace)) await visit(child);
  };
  await visit([]);
  return [...found.values()].slice(offset);
}

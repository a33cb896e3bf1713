/** The checkpointer. */

import { randomInt } from "node:crypto";
import { isDeepStrictEqual } from "node:util";
import type { RunnableConfig } from "@langchain/core/runnables";
import type { Interrupt } from "@langchain/langgraph";
import {
  BaseCheckpointSaver,
  type ChannelVersions,
  type Checkpoint,
  type CheckpointListOptions,
  type CheckpointMetadata,
  type CheckpointPendingWrite,
  type CheckpointTuple,
  compareWritesSortKeys,
  type DeltaChannelHistory,
  INTERRUPT,
  maxChannelVersion,
  type PendingWrite,
  RESUME,
  type SerializerProtocol,
  TASKS,
  WRITES_IDX_MAP,
} from "@langchain/langgraph-checkpoint";
import { type Budget, budgetText } from "../costs.js";
import { Invalid } from "../errors.js";
import { only, refuse, text } from "../options.js";
import { Runtime } from "../runtime.js";
import { finishWrites } from "./pending.js";
import { edited, shown } from "./state.js";
import { address, AGENT, Attachments, type Key, newestFirst, type Ref, type Saved, Thread } from "./thread.js";

const KEPT_THREADS = 256;

/** In the metadata of a checkpoint that a worker has made. A worker's config has it with `__` before it. */
export const BY_WORKER = "onceward_worker";

export interface SaverOptions {
  /** What each new thread may spend. */
  readonly budget?: Budget;
  readonly serde?: SerializerProtocol;
}

function configOf(thread: Thread, { ns, id }: Key): RunnableConfig {
  return { configurable: { thread_id: thread.id, checkpoint_ns: ns, checkpoint_id: id } };
}

/** Gives `checkpoint` the state that a person has left in entry `seq`. */
async function applyEdit(thread: Thread, checkpoint: Checkpoint, seq: number): Promise<void> {
  const state = (await thread.attached(seq)) as Record<string, unknown>;
  try {
    for (const [channel, value] of Object.entries(edited(checkpoint, state))) {
      checkpoint.channel_values[channel] = value;
      // Earlier checkpoints have the same versions, and keep their values.
      checkpoint.channel_versions[channel] =
        Math.floor(Number(checkpoint.channel_versions[channel])) + 1 - 1 / (seq + 2);
    }
  } catch (error) {
    throw new Invalid(
      `the edit of thread ${thread.id} in entry ${seq} does not fit its state; edit it again: ${String(error)}`,
    );
  }
}

/** Keeps each thread's checkpoints in the run of the same id, signed and synced. */
export class OncewardSaver extends BaseCheckpointSaver {
  /** @internal */
  readonly runtime: Runtime;
  readonly #budget: string | undefined;
  /** Another serialiser may be there to encrypt the state, which must not then be stored in the clear. */
  readonly #showsState: boolean;
  /** The last used comes last. */
  readonly #threads = new Map<string, Thread>();

  constructor(runtime: Runtime, options: SaverOptions = {}) {
    const { budget, serde } = only("a saver", options, ["budget", "serde"]);
    super(serde);
    this.#showsState = serde === undefined;
    this.runtime = runtime instanceof Runtime ? runtime : refuse("a saver's runtime", "a Runtime", runtime);
    this.#budget = budget === undefined ? undefined : budgetText(budget);
  }

  async getTuple(config: RunnableConfig): Promise<CheckpointTuple | undefined> {
    if (address(config).thread_id === undefined) return undefined;
    const [thread, saved] = await this.#find(config);
    return saved && this.#tuple(thread, saved);
  }

  /** @internal The same, as it was before any edit. */
  async getUnedited(config: RunnableConfig): Promise<CheckpointTuple | undefined> {
    const [thread, saved] = await this.#find(config);
    return saved && this.#tuple(thread, saved, { isEdited: false });
  }

  async *list(config: RunnableConfig, options: CheckpointListOptions = {}): AsyncGenerator<CheckpointTuple> {
    const { thread_id, checkpoint_ns, checkpoint_id } = address(config);
    const [end, filter] = [address(options.before).checkpoint_id, Object.entries(options.filter ?? {})];
    const found: [Thread, Saved][] = [];
    for (const id of thread_id === undefined ? await this.#threadIds() : [thread_id]) {
      const thread = await this.thread(id).catchUp();
      for (const saved of thread.all(checkpoint_ns)) {
        if ((!checkpoint_id || saved.id === checkpoint_id) && (!end || saved.id < end)) found.push([thread, saved]);
      }
    }
    let room = options.limit ?? Infinity;
    for (const [thread, saved] of found.sort((a, b) => newestFirst(a[1], b[1]))) {
      if (room <= 0) return;
      const metadata = filter.length ? await this.#load<Record<string, unknown>>(thread, saved.metadata) : {};
      if (!filter.every(([name, it]) => it === undefined || isDeepStrictEqual(metadata[name], it))) continue;
      room--;
      yield await this.#tuple(thread, saved);
    }
  }

  async put(
    config: RunnableConfig,
    checkpoint: Checkpoint,
    metadata: CheckpointMetadata,
    newVersions: ChannelVersions,
  ): Promise<RunnableConfig> {
    const { thread_id, checkpoint_ns: ns = "", checkpoint_id: parent = null } = address(config);
    const [thread, { id, channel_values }] = [this.thread(thread_id), checkpoint];
    const state = !ns && this.#showsState ? shown(checkpoint) : null;
    const attached = ns ? new Attachments() : Attachments.showing((await this.runtime.host()).store, state);
    if (parent && !thread.hasBeenRead) await thread.catchUp();
    // An edited value has a version of its own, under which nothing has been stored yet.
    if (thread.editOf(ns, parent) !== undefined) newVersions = checkpoint.channel_versions;
    const keep = async (topic: string, it: unknown) => attached.add(topic, await this.serde.dumpsTyped(it));
    const values = await Promise.all(
      Object.entries(newVersions)
        .filter(([channel]) => Object.hasOwn(channel_values, channel))
        .map(async ([it, version]): Promise<[string, string, Ref]> => [
          it,
          String(version),
          await keep(it, channel_values[it]),
        ]),
    );
    const isByWorker = !!config.configurable?.[`__${BY_WORKER}`];
    const kept = {
      checkpoint: await keep("checkpoint", { ...checkpoint, channel_values: {} }),
      metadata: await keep("metadata", isByWorker ? { ...metadata, [BY_WORKER]: true } : metadata),
    };
    await finishWrites();
    await thread.add({ op: "put", ns, id, parent, values, ...kept }, attached, config);
    return configOf(thread, { ns, id });
  }

  async putWrites(config: RunnableConfig, given: PendingWrite[], task: string, path = ""): Promise<void> {
    const { thread_id, checkpoint_ns: ns = "", checkpoint_id: id } = address(config);
    const [thread, attached, last] = [this.thread(thread_id), new Attachments(), new Map(given)];
    if (!id) throw new Invalid("writes need a checkpoint_id");
    const [raised, resumed] = [last.get(INTERRUPT), last.get(RESUME)];
    const asks = raised ? [raised as Interrupt].flat().flatMap((it) => it.id ?? []) : undefined;
    const answers = Array.isArray(resumed) ? resumed.length : undefined;
    const writes = await Promise.all(
      given.map(async ([channel, it], index): Promise<[number, string, Ref]> => [
        Object.hasOwn(WRITES_IDX_MAP, channel) ? WRITES_IDX_MAP[channel]! : index,
        channel,
        attached.add(`write ${channel}`, await this.serde.dumpsTyped(it)),
      ]),
    );
    await finishWrites();
    await thread.add({ op: "writes", ns, id, task, path, writes, asks, answers }, attached, config);
  }

  /** Hides the thread's checkpoints. They stay in its run until that is erased. */
  async deleteThread(threadId: string): Promise<void> {
    const thread = await this.thread(threadId).catchUp();
    if (thread.all().length)
      await thread.add({ op: "clear" }, Attachments.showing((await this.runtime.host()).store, null));
  }

  override async getDeltaChannelHistory(options: {
    config: RunnableConfig;
    channels: string[];
  }): Promise<Record<string, DeltaChannelHistory>> {
    const [thread, saved] = await this.#find(options.config);
    const histories = options.channels.map((it): [string, DeltaChannelHistory] => [it, { writes: [] }]);
    const unseeded = new Map(histories);
    for (let at = saved && thread.parent(saved); at && unseeded.size; at = thread.parent(at)) {
      const [, seeds] = await this.#outline(thread, at);
      for (const [channel, history] of unseeded) {
        history.writes.unshift(...(await this.#writes(thread, at, channel)));
        if (!seeds.has(channel)) continue;
        history.seed = await this.#load(thread, seeds.get(channel)!);
        unseeded.delete(channel);
      }
    }
    return Object.fromEntries(histories);
  }

  /** It has a random fraction, as two branches of a thread must not give different values one version. */
  override getNextVersion(current: number | undefined): number {
    return Math.floor(current ?? 0) + 1 + randomInt(2 ** 32) / 2 ** 32;
  }

  /** @internal */
  thread(given: string | number | undefined): Thread {
    if (given === undefined) throw new Invalid('a thread_id is needed, as in { configurable: { thread_id: "t-17" } }');
    const id = text("a thread_id", typeof given === "number" ? String(given) : given);
    const thread = this.#threads.get(id) ?? new Thread(this.runtime, id, this.#budget);
    this.#threads.delete(id);
    if (this.#threads.size === KEPT_THREADS) this.#threads.delete(this.#threads.keys().next().value!);
    this.#threads.set(id, thread);
    return thread;
  }

  /** @internal The interrupts, by their ids, whose answers the graph needs in order to go on. */
  async interrupts(thread: Thread): Promise<Map<string, Interrupt>> {
    const head = (await thread.catchUp()).find("");
    if (!head) return new Map();
    const outputs = thread.writes(head).filter((it) => it.index >= 0);
    const raised = (await this.#writes(thread, head, INTERRUPT))
      .filter(([task]) => !outputs.some((it) => it.task === task))
      .flatMap(([, , them]) => them as Interrupt[]);
    return new Map(raised.flatMap((it) => (it.id && !thread.hasTaken(it.id) ? [[it.id, it]] : [])));
  }

  async #threadIds(): Promise<string[]> {
    const runs = await this.runtime.list({ limit: 2 ** 31 - 1 });
    return runs.filter((it) => it.agent === AGENT).map((it) => it.id);
  }

  async #find(config: RunnableConfig): Promise<[Thread, Saved | undefined]> {
    const { thread_id, checkpoint_ns = "", checkpoint_id } = address(config);
    const thread = await this.thread(thread_id).catchUp();
    return [thread, thread.find(checkpoint_ns, checkpoint_id)];
  }

  async #load<T>(thread: Thread, ref: Ref): Promise<T> {
    return (await this.serde.loadsTyped(...(await thread.read(ref)))) as T;
  }

  /** A checkpoint without its values, and where those are. */
  async #outline(thread: Thread, saved: Saved): Promise<[Checkpoint, Map<string, Ref>]> {
    const [checkpoint, refs] = [await this.#load<Checkpoint>(thread, saved.checkpoint), new Map<string, Ref>()];
    for (const [channel, version] of Object.entries(checkpoint.channel_versions)) {
      const ref = thread.value(saved.ns, channel, version);
      if (ref !== undefined) refs.set(channel, ref);
    }
    return [checkpoint, refs];
  }

  #writes(thread: Thread, key: Key, channel?: string): Promise<CheckpointPendingWrite[]> {
    const writes = thread.writes(key).filter((it) => channel === undefined || it.channel === channel);
    writes.sort((a, b) => compareWritesSortKeys([a.path, a.task, a.index], [b.path, b.task, b.index]));
    return Promise.all(writes.map(async (it) => [it.task, it.channel, await this.#load(thread, it.value)]));
  }

  async #tuple(thread: Thread, saved: Saved, { isEdited = true } = {}): Promise<CheckpointTuple> {
    const [checkpoint, refs] = await this.#outline(thread, saved);
    const parent = saved.parent ? { ns: saved.ns, id: saved.parent } : undefined;
    for (const [channel, ref] of refs) checkpoint.channel_values[channel] = await this.#load(thread, ref);
    const edit = thread.editOf(saved.ns, saved.id);
    if (isEdited && edit !== undefined) await applyEdit(thread, checkpoint, edit);
    if (checkpoint.v < 4 && parent) {
      // Checkpoints of those formats leave their sends among their parents' writes.
      const versions = Object.values(checkpoint.channel_versions);
      checkpoint.channel_values[TASKS] = (await this.#writes(thread, parent, TASKS)).map((it) => it[2]);
      checkpoint.channel_versions[TASKS] = versions.length ? maxChannelVersion(...versions) : 1;
    }
    return {
      config: configOf(thread, saved),
      checkpoint,
      metadata: await this.#load(thread, saved.metadata),
      parentConfig: parent && configOf(thread, parent),
      pendingWrites: await this.#writes(thread, saved),
    };
  }
}

/**
 * One invocation of a graph, under the lease on its thread.
 *
 * The run has one loop. Its state is the latest input, and its turn holds the calls that have been made since.
 * LangGraph goes on from its own checkpoint, so the graph is called with that input only until it has stored one. After
 * that it is called with nothing, or with the answers to its interrupts.
 *
 * The graph is called once under each lease. A task that ran twice under one would make its calls anew.
 */

import { createHash } from "node:crypto";
import { mergeConfigs, type RunnableConfig } from "@langchain/core/runnables";
import { Command, isCommand, type LangGraphRunnableConfig, type StateSnapshot } from "@langchain/langgraph";
import { context, Drive } from "../context.js";
import { undoAll } from "../effect.js";
import { Conflict, Invalid, LeaseLost, NotFound, Stopped } from "../errors.js";
import { type Call, type Loop, native, type Turn } from "../native.js";
import { type Held, heldIn, restore } from "../tools.js";
import { Changed, read, untag } from "../values.js";
import { pack, type Packed, unpack } from "./commands.js";
import { changesOf, markWhole, restoreEarlier } from "./contexts.js";
import { Guard } from "./guard.js";
import { Lease } from "./lease.js";
import { answer, Questions, refusalIn } from "./questions.js";
import type { OncewardSaver } from "./saver.js";
import { type Address, address, AGENT, asText, fromText, LEASE, type Text, type Thread } from "./thread.js";

const LOOP: Loop = { version: 1, schema: "{}", canUpgrade: false, reconciles: false, pauses: false };
const HEAD: Address = { checkpoint_ns: "", checkpoint_id: undefined, checkpoint_map: undefined };

/** What is needed of a graph. */
export interface Runner {
  readonly saver: OncewardSaver;
  run(input: unknown, config: RunnableConfig): AsyncGenerator<unknown>;
  state(config: RunnableConfig): Promise<StateSnapshot>;
}

/** The state of the loop. */
interface Request {
  input: Text;
  /** The checkpoint that the caller goes back to. */
  from: Address | null;
  /** Of those two, as the caller gave them. */
  digest: string;
  /** The thread's position when it came. */
  after: string;
  /** Counts them from one. */
  number: number;
  /** What its context had from the tools of earlier inputs. */
  held?: Held[];
}

/** Like the changes themselves, `held` goes under the tag that other readers leave out. */
function hidingHeld({ held, ...request }: Request): unknown {
  return held ? new Changed(request, held) : request;
}

function readRequest({ state, histories }: Turn): Request | null {
  const [request, held] = [
    read(state, histories) as Request | null,
    (JSON.parse(state) as { changes?: unknown } | null)?.changes,
  ];
  return request && held ? { ...request, held: untag(held) as Held[] } : request;
}

/** How the graph is called under one lease. */
interface Round {
  input: unknown;
  from: Address | null;
  questions: Questions;
  /** Is held, as the collector would close it. */
  loop: Call;
}

export class Invocation {
  readonly #thread: Thread;
  /** What the caller asks for, until it is on record. Nothing, if that is only to go on. */
  #request: Omit<Request, "after" | "number"> | undefined;
  /** Why the graph has refused the answers that it was given. */
  #refusal: string | undefined;

  /** `given` is the caller's own input, to which an agent adds its state. */
  constructor(
    readonly graph: Runner,
    readonly input: unknown,
    readonly given: unknown,
    readonly config: RunnableConfig,
  ) {
    this.#thread = graph.saver.thread(address(config).thread_id);
  }

  async *chunks(): AsyncGenerator<unknown> {
    if (process.env.ONCEWARD_REPLAY_AGENT === AGENT) {
      throw new Invalid(
        "onceward replay cannot check a LangGraph thread, which goes on from its checkpoints and is never replayed " +
          "from its start; to try new code on a thread, fork it and invoke the fork",
      );
    }
    await this.#prepare();
    for (;;) {
      const lease = await Lease.take(this.#thread, this.config.signal);
      let round: Round | undefined;
      try {
        round = await lease.race(() => this.#open(lease));
        yield* this.#run(lease, round);
        return await this.#rest(lease, round);
      } catch (error) {
        if (!round && !(error instanceof Stopped || error instanceof LeaseLost)) throw error;
        this.#refusal = isCommand(round?.input) ? refusalIn(error) : undefined;
        if (this.#refusal === undefined) await lease.fail(error);
      } finally {
        await lease.release();
      }
    }
  }

  /** Gives the caller's answers, or else works out its request. */
  async #prepare(): Promise<void> {
    const [thread, { input }, { serde }] = [await this.#thread.catchUp(), this, this.graph.saver];
    const { checkpoint_ns = "", checkpoint_id, checkpoint_map } = address(this.config);
    if (checkpoint_id && !thread.find(checkpoint_ns, checkpoint_id)) {
      throw new NotFound(`thread ${thread.id} has no checkpoint ${checkpoint_id}`);
    }
    if (isCommand(input) && input.resume != null) {
      if (checkpoint_id && (checkpoint_map?.[""] ?? checkpoint_id) !== thread.position) {
        throw new Conflict(`thread ${thread.id} has gone on from ${checkpoint_id}; go back to it with null first`);
      }
      await answer(thread, input.resume);
    } else if (input != null || (checkpoint_id && checkpoint_id !== thread.position)) {
      const from = checkpoint_id ? { checkpoint_ns, checkpoint_id, checkpoint_map } : null;
      const written = async (it: unknown): Promise<Text> => asText(await serde.dumpsTyped(pack(it ?? null)));
      const digest = createHash("sha256").update(JSON.stringify([await written(this.given), from]));
      this.#request = { input: await written(input), from, digest: digest.digest("hex") };
    }
  }

  async #open(lease: Lease): Promise<Round> {
    const [{ driver, drive }, { saver }] = [lease, this.graph];
    await undoAll(new Drive(drive.host, driver));
    const loop = driver.call(new native.Place(), new native.Terms({ kind: "loop" }), "inputs", "null");
    let turn = (await loop.openLoop(LOOP)).turn!;
    let latest = readRequest(turn);
    const now = (await this.#thread.catchUp()).position;
    const { context: given } = this.config as LangGraphRunnableConfig;
    const nameOf = (it: Request): string => `${this.#thread.id} ${it.number} ${it.after}`;
    lease.tasks.turn = latest?.number ?? 0;
    // The same request again, while it is unfinished, is a resume. Anything else takes its place.
    if (
      this.#request &&
      !(this.#request.digest === latest?.digest && (latest.after === now || (await this.#isBusy())))
    ) {
      const isObject = typeof given === "object" && given !== null;
      const held = isObject ? heldIn(given, latest?.held ?? [], await changesOf(lease, saver, this.#thread)) : [];
      latest = { ...this.#request, after: now, number: ++lease.tasks.turn, ...(held.length > 0 && { held }) };
      if (latest.held) markWhole(given, nameOf(latest));
      turn = (await loop.checkpoint(drive.store.encode(hidingHeld(latest), "the input"), LOOP)).turn!;
    }
    this.#request = undefined;
    if (latest?.held && (latest.after === now || (await this.#isBusy()))) {
      restoreEarlier(given, nameOf(latest), latest.held);
    }
    const round = { loop, questions: new Questions(lease, turn.place), from: null };
    if (latest?.after === now) {
      const input = unpack((await saver.serde.loadsTyped(...fromText(latest.input))) as Packed);
      return { ...round, input, from: latest.from };
    }
    restore(drive, given, await changesOf(lease, saver, this.#thread));
    const resume = await round.questions.ask(await saver.interrupts(this.#thread), this.#refusal);
    const { update, goto } = isCommand(this.input) && this.input.resume != null ? this.input : new Command({});
    return { ...round, input: resume ? new Command({ resume, update, goto }) : null };
  }

  async #isBusy(): Promise<boolean> {
    return (await this.graph.state({ configurable: { thread_id: this.#thread.id } })).tasks.length > 0;
  }

  async *#run(lease: Lease, { input, from, questions }: Round): AsyncGenerator<unknown> {
    const [{ id }, here] = [this.#thread, { drive: lease.drive, place: questions.turn }];
    const configurable = { ...HEAD, ...from, thread_id: id, [LEASE]: [id, lease.driver.epoch] };
    const config = {
      ...mergeConfigs(this.config, { callbacks: [lease.tasks], configurable }),
      signal: lease.signal,
    };
    const [chunks, guard] = [this.graph.run(input, config), new Guard()];
    for (;;) {
      // Not round the yield, or the reader's own code would be inside the run.
      const next = await lease.race(() => context.run(here, () => guard.around(() => chunks.next())));
      if (next.done) return;
      yield next.value;
    }
  }

  /** Parks the run. An answer that comes meanwhile is left for the next invocation, as if it had come just after. */
  async #rest({ driver }: Lease, { questions }: Round): Promise<void> {
    const interrupts = await this.graph.saver.interrupts(this.#thread);
    do await questions.ask(interrupts);
    while (!(await driver.rest(interrupts.size === 0)));
  }
}

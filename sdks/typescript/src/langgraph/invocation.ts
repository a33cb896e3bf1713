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
import { isDeepStrictEqual } from "node:util";
import { mergeConfigs, type RunnableConfig } from "@langchain/core/runnables";
import { Command, isCommand } from "@langchain/langgraph";
import { context, Drive, type Host } from "../context.js";
import { undoAll } from "../effect.js";
import { Conflict, Invalid, LeaseLost, NotFound, Stopped } from "../errors.js";
import { type Call, type Driver, type Loop, native, type Turn } from "../native.js";
import { watchRaces } from "../races.js";
import { type Held, heldIn, restore } from "../tools.js";
import { Changed, read, untag } from "../values.js";
import { Work } from "../work.js";
import { pack, type Packed, unpack } from "./commands.js";
import { changesOf, markWhole, restoreEarlier } from "./contexts.js";
import { Guard } from "./guard.js";
import { Lease } from "./lease.js";
import { breakpoints, type Graph, stateOf } from "./position.js";
import { addressAnswers, type Answers, Questions, refusalIn } from "./questions.js";
import { reroute } from "./rerouting.js";
import { BY_WORKER, type OncewardSaver } from "./saver.js";
import { adopt, type Config, type Settings, settingsOf } from "./settings.js";
import { type Address, address, AGENT, asText, fromText, LEASE, type Text, type Thread } from "./thread.js";

const LOOP: Loop = { version: 1, schema: "{}", canUpgrade: false, reconciles: false, pauses: false };
const HEAD: Address = { checkpoint_ns: "", checkpoint_id: undefined, checkpoint_map: undefined };
/** Where LangGraph keeps the writes of a `Command` that it was called with. */
const NO_TASK = "00000000-0000-0000-0000-000000000000";

/** What is needed of a graph. */
export interface Runner {
  readonly saver: OncewardSaver;
  readonly compiled: Graph;
  /** Its config when it was made durable, which a worker's graph has too. `withConfig` may have added more since. */
  readonly base: Config;
  readonly name: string | undefined;
  /** Makes what a worker needs for a thread, and is not recorded. */
  readonly worker: ((threadId: string) => Config | Promise<Config>) | undefined;
  readonly run: (input: unknown, config: RunnableConfig) => AsyncGenerator<unknown>;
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
  /** The thread's position when that came, which may be long before the caller gets the lease. */
  #foundAt: string | undefined;
  /** Why the graph has refused the answers that it was given. */
  #refusal: string | undefined;
  /** The caller's answers, until the graph has them. */
  #answers: Answers | undefined;
  /** Whether the caller's request has yet to be recorded. */
  #isAsked = true;
  /** Whether a worker drives it, and no caller waits for its result. */
  #isUnattended = false;
  /** The graph's values, if it was found at a breakpoint that a worker had taken it to meanwhile. */
  #stoppedAt: unknown;

  /** `given` is the caller's own input, to which an agent adds its state. */
  constructor(
    readonly graph: Runner,
    readonly input: unknown,
    readonly given: unknown,
    private config: Config & { durability?: string },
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
    while (!(yield* this.#under(await Lease.take(this.#thread, this.graph.name, this.config.signal))));
    const { streamMode } = this.config as { streamMode?: unknown };
    if (this.#stoppedAt !== undefined && streamMode === "values") yield this.#stoppedAt;
  }

  /** Goes on under a lease that a worker has taken. It takes no other: the queue brings the thread back. */
  async goOn(host: Host, driver: Driver): Promise<void> {
    [this.#isAsked, this.#isUnattended] = [false, true];
    const chunks = this.#under(new Lease(host, driver, undefined));
    while (!(await chunks.next()).done);
  }

  /** Returns whether the invocation is over. */
  async *#under(lease: Lease): AsyncGenerator<unknown, boolean> {
    let round: Round | boolean | undefined;
    try {
      round = await this.#open(lease);
      if (typeof round === "boolean") return round;
      yield* this.#run(lease, round);
      await this.#rest(lease, round);
      return true;
    } catch (error) {
      if (!round && !(error instanceof Stopped || error instanceof LeaseLost)) {
        // A worker holds the run for this, which the next worker would only meet again.
        lease.driver.blame((error instanceof Error ? error.message : String(error)).toWellFormed());
        throw error;
      }
      this.#refusal = typeof round === "object" && isCommand(round.input) ? refusalIn(error) : undefined;
      if (this.#refusal === undefined) await lease.fail(error);
      // No later worker would know of the refusal, so this one opens the questions again.
      else if (this.#isUnattended) await this.#askAgain(lease, round as Round, this.#refusal);
      return false;
    } finally {
      await lease.release();
    }
  }

  /** Finds the questions that the caller answers, or else works out its request. */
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
      this.#answers = await addressAnswers(thread, input.resume);
    } else if (input != null || (checkpoint_id && checkpoint_id !== thread.position)) {
      const from = checkpoint_id ? { checkpoint_ns, checkpoint_id, checkpoint_map } : null;
      const written = async (it: unknown): Promise<Text> => asText(await serde.dumpsTyped(pack(it ?? null)));
      const digest = createHash("sha256").update(JSON.stringify([await written(this.given), from]));
      this.#foundAt = thread.position;
      this.#request = { input: await written(input), from, digest: digest.digest("hex") };
    }
  }

  /** Returns how to call the graph. If the thread has parked instead, it returns whether the invocation is over. */
  async #open(lease: Lease): Promise<Round | boolean> {
    const [{ driver, drive }, { saver }, thread] = [lease, this.graph, this.#thread];
    await lease.race(() => undoAll(new Drive(drive.host, driver)));
    const loop = driver.call(new native.Place(), new native.Terms({ kind: "loop" }), "inputs", "null");
    let turn = (await lease.race(() => loop.openLoop(LOOP))).turn!;
    await thread.catchUp();
    if (this.#isAsked) turn = await this.#takeRequest(lease, loop, turn);
    else if (!(await this.#findWork(lease, readRequest(turn)))) return restIdle(lease).then(() => true);

    const [latest, given] = [readRequest(turn), this.config.context];
    lease.tasks.turn = latest?.number ?? 0;
    if (latest?.held && (await this.#isUnfinished(latest))) restoreEarlier(given, this.#nameOf(latest), latest.held);
    const round = { loop, questions: new Questions(lease, turn.place), from: null };
    if (latest?.after === thread.position) {
      const input = unpack((await saver.serde.loadsTyped(...fromText(latest.input))) as Packed);
      return { ...round, input, from: latest.from };
    }
    restore(drive, given, await changesOf(lease, saver, thread));
    const interrupts = await saver.interrupts(thread);
    let resume = await lease.race(() => round.questions.ask(interrupts, this.#refusal));
    // The driver hears of the caller's own answers at the latest when it is asked to rest.
    while (
      this.#refusal === undefined &&
      this.#answers?.interrupts.some((it) => interrupts.has(it) && !(it in (resume ?? {})))
    ) {
      if (await driver.rest(false)) return false;
      resume = { ...resume, ...(await lease.race(() => round.questions.ask(interrupts))) };
    }
    this.#answers = undefined;
    if (this.#isUnattended) this.#checkCommand(lease, resume ?? {});
    const { update, goto } = isCommand(this.input) && this.input.resume != null ? this.input : new Command({});
    return { ...round, input: resume ? new Command({ resume, update, goto }) : null };
  }

  /** Records what the caller asks for. Returns the turn of the input that is then the latest. */
  async #takeRequest(lease: Lease, loop: Call, turn: Turn): Promise<Turn> {
    const [{ saver, name, compiled, base }, thread, latest] = [this.graph, this.#thread, readRequest(turn)];
    const [settings, given, after] = [
      settingsOf(name, mergeConfigs(compiled.config, this.config), base),
      this.config.context,
      thread.position,
    ];
    lease.tasks.turn = latest?.number ?? 0;
    // The same request again, while it is unfinished, is a resume. Anything else takes its place.
    if (this.#request && !(this.#request.digest === latest?.digest && (await this.#wasUnfinished(latest)))) {
      const isObject = typeof given === "object" && given !== null;
      const held = isObject ? heldIn(given, latest?.held ?? [], await changesOf(lease, saver, thread)) : [];
      const request = { ...this.#request, after, number: lease.tasks.turn + 1, ...(held.length > 0 && { held }) };
      if (request.held) markWhole(given, this.#nameOf(request));
      await this.#note(lease, request.number, settings);
      const state = lease.drive.store.encode(hidingHeld(request), "the input");
      turn = (await lease.race(() => loop.checkpoint(state, LOOP))).turn!;
    } else {
      if (latest?.after !== after) await reroute(compiled, saver, thread, this.#configured(lease));
      const { update, goto } = isCommand(this.input) ? this.input : new Command({});
      const commanded = update != null || [goto ?? []].flat().length ? (this.#answers?.interrupts ?? []) : [];
      const passed = await breakpoints(compiled, thread, settings.config);
      await this.#note(lease, lease.tasks.turn, { ...settings, passed, commanded });
      await this.#answers?.give().catch(async (error: unknown) => {
        if (!(await this.#isUnfinished(latest))) await restIdle(lease);
        throw error;
      });
    }
    this.#isAsked = false;
    return turn;
  }

  /** Settings stand for later inputs too, so most invocations write nothing. */
  async #note(lease: Lease, input: number, settings: Settings): Promise<void> {
    if (isDeepStrictEqual(settings, this.#thread.settings(input))) return;
    const note = { op: "invoked", input, settings: JSON.stringify(settings) } as const;
    await this.#thread.add(note, undefined, this.#configured(lease));
    await this.#thread.catchUp();
  }

  /**
   * Whether the graph is to be called, when nobody has just asked for that. The thread goes no further than it would
   * have gone by itself.
   */
  async #findWork(lease: Lease, latest: Request | null): Promise<boolean> {
    const [{ saver, compiled, base, name, worker }, thread] = [this.graph, this.#thread];
    const settings = thread.settings(latest?.number ?? 0);
    if (this.#isUnattended) {
      if (!latest) return false;
      checkGraph(thread.id, name, settings);
      if (!(await this.#isUnfinished(latest))) return false;
      const made = await lease.race(() => worker?.(thread.id) ?? {});
      const config = adopt(thread.id, settings, made, settingsOf(name, compiled.config ?? {}, base));
      this.config = {
        ...config,
        durability: "sync",
        configurable: { ...config.configurable, __pregel_durability: "sync", [`__${BY_WORKER}`]: true },
      };
    }
    if (!settings || latest?.after === thread.position) return true;
    await reroute(compiled, saver, thread, this.#configured(lease));
    if ((await breakpoints(compiled, thread, settings.config)).every((it) => settings.passed.includes(it))) return true;
    this.#stoppedAt = (await stateOf(compiled, thread)).values as unknown;
    return false;
  }

  /** Refuses to give the graph answers without the rest of the `Command` that they came in. */
  #checkCommand({ tasks }: Lease, resume: object): void {
    const [thread, head] = [this.#thread, this.#thread.find("")];
    if (!thread.settings(tasks.turn)?.commanded.some((it) => it in resume)) return;
    if (head && thread.writes(head).some((it) => it.task === NO_TASK)) return;
    throw new Invalid(
      `the caller of thread ${thread.id} stopped before the update or goto of its Command was recorded; invoke it ` +
        "with that Command again",
    );
  }

  #nameOf({ number, after }: Request): string {
    return `${this.#thread.id} ${number} ${after}`;
  }

  async #isUnfinished(latest: Request | null): Promise<boolean> {
    return (
      latest?.after === this.#thread.position || (await stateOf(this.graph.compiled, this.#thread)).tasks.length > 0
    );
  }

  /** Whether the `latest` input was unfinished when the caller came. A worker may have finished it since. */
  async #wasUnfinished(latest: Request | null): Promise<boolean> {
    if (await this.#isUnfinished(latest)) return true;
    const { metadata = {} } = await stateOf(this.graph.compiled, this.#thread);
    return this.#foundAt !== this.#thread.position && BY_WORKER in metadata;
  }

  #configured({ driver }: Lease, from: Address | null = null): RunnableConfig {
    const { id } = this.#thread;
    return mergeConfigs(this.config, {
      configurable: { ...HEAD, ...from, thread_id: id, [LEASE]: [id, driver.epoch] },
    });
  }

  async *#run(lease: Lease, { input, from, questions }: Round): AsyncGenerator<unknown> {
    watchRaces();
    const work = new Work({ drive: lease.drive, place: questions.turn }, "the graph");
    const here = { ...work.at, work };
    const config = {
      ...mergeConfigs(this.#configured(lease, from), { callbacks: [lease.tasks] }),
      signal: lease.signal,
    };
    const [chunks, guard] = [this.graph.run(input, config), new Guard()];
    for (;;) {
      // Not round the yield, or the reader's own code would be inside the run.
      const next = await lease.race(() => context.run(here, () => guard.around(() => chunks.next())));
      if (next.done) break;
      yield next.value;
    }
    // Calls that a node did not await may still be open, or lead to others.
    await lease.race(() => work.finish());
  }

  /** Parks the run. If an answer has come meanwhile, it is left in its queue, for a worker or the next invocation. */
  async #rest({ driver }: Lease, { questions }: Round): Promise<void> {
    const interrupts = await this.graph.saver.interrupts(this.#thread);
    do if (await questions.ask(interrupts)) return;
    while (!(await driver.rest(interrupts.size === 0)));
  }

  /** Has the questions whose answers the graph has refused wait for others. */
  async #askAgain(lease: Lease, round: Round, refusal: string): Promise<void> {
    await round.questions.reopen(await this.graph.saver.interrupts(this.#thread), refusal);
    await this.#rest(lease, round);
  }
}

async function restIdle({ driver }: Lease): Promise<void> {
  while (!(await driver.rest(true)));
}

function checkGraph(thread: string, name: string | undefined, settings: Settings | undefined): asserts settings {
  if (!settings) {
    throw new Invalid(
      `thread ${thread} was last invoked by an earlier release, which did not record the caller's settings; invoke ` +
        "it once with null, and workers can go on with it from then on",
    );
  }
  if (settings.graph === name) return;
  const whose = settings.graph ? `the graph ${settings.graph}, which this worker lacks` : "a graph with no name";
  throw new Invalid(`thread ${thread} is for ${whose}; invoke it with null, through a graph that a worker has`);
}

/** Runtimes. */

import { type Agent, type AnyAgent, checked, type Input, queuedTask, task } from "./agent.js";
import { answer } from "./call.js";
import type { Host, Log } from "./context.js";
import type { Conversation } from "./conversation.js";
import { Launch } from "./launch.js";
import { drive } from "./drive.js";
import { Invalid, StoreError, Waiting } from "./errors.js";
import { Memory, type NamePart } from "./memory.js";
import { abortable, type Settings } from "./native.js";
import { amount, callable, count, millis, only, text } from "./options.js";
import { Records } from "./records.js";
import { noteUse } from "./reloads.js";
import { ConversationHandle } from "./replies.js";
import { Run } from "./run.js";
import { Store, Written } from "./store.js";
import { makeToken, type TokenOptions, type TokenSubject } from "./tokens.js";
import { type Event, type RunSummary, type Status, view } from "./views.js";
import { type SelfDriven, work, type WorkOptions } from "./worker.js";

export interface RuntimeOptions {
  /** For how many milliseconds a process that has frozen keeps its runs. Thirty seconds by default. */
  readonly lease?: number;
  /** For how many a replay may stand still before it counts as diverged. Two seconds by default. */
  readonly grace?: number;
  /** The key to show a server. By default `$ONCEWARD_API_KEY`. */
  readonly apiKey?: string;
  /** Is told of trouble that has nobody to be thrown at, such as a run that fails on a worker. By default, stderr is. */
  readonly log?: Log;
}

export interface RunOptions {
  /** Stops driving the run, which is left to be resumed. Effects that have begun are waited for. */
  readonly signal?: AbortSignal;
}

function toStderr(message: string, error?: unknown): void {
  console.error("onceward: %s", message, ...(error === undefined ? [] : [error]));
}

/** A store on which runs are driven. It is opened when it is first used, and does not keep the process alive. */
export class Runtime implements AsyncDisposable {
  readonly records: Records;
  readonly #settings: Settings;
  readonly #log: Log;
  #opening: Promise<Store> | undefined;
  #isClosed = false;

  /**
   * @param store A file or a `postgres://` URL, where the store is made if need be, or a server's URL. By default
   *   `$ONCEWARD_STORE`, or `.onceward/ledger.db`.
   */
  constructor(store?: string, options: RuntimeOptions = {}) {
    const { lease, grace, apiKey, log = toStderr } = only("a Runtime", options, ["lease", "grace", "apiKey", "log"]);
    if (apiKey !== undefined && typeof apiKey !== "string") throw new Invalid("an API key must be a string");
    if (store !== undefined && typeof store !== "string") throw new Invalid("a store's name must be a string");
    const script = process.argv[1];
    this.#settings = { store, lease: millis("lease", lease), grace: millis("grace", grace), apiKey, script };
    this.#log = callable("log", log);
    this.records = new Records(this.#store);
  }

  readonly #store = (): Promise<Store> => {
    if (this.#isClosed) return Promise.reject(new StoreError("the runtime has been closed"));
    return (this.#opening ??= Store.open(this.#settings).catch((error: unknown) => {
      // A database that is down now may be up for the next call.
      this.#opening = undefined;
      throw error;
    }));
  };

  /** @internal */
  async host(): Promise<Host> {
    return { store: await this.#store(), log: this.#log };
  }

  /**
   * Starts the run `id`, resumes it, or returns its result.
   *
   * If another process drives it, this waits for that one's outcome, and takes over if it dies. It sleeps through
   * timers, and drives the run's descendants. Throws the agent's own error, `Waiting` if the run needs somebody else,
   * or `Conflict` if the id is another run's.
   */
  async run<I, O>(
    id: string,
    agent: Agent<I, O>,
    ...[input, options = {}]: NoInfer<Input<I, [options: RunOptions]>>
  ): Promise<O> {
    const [{ signal }] = [only("run", options, ["signal"]), text("a run's id", id), checked(agent)];
    const store = await this.#store();
    const launch = new Launch(store, this.#log, id, agent, store.native.runner(id, task(store, agent, input)));
    return answer(await launch.outcome(signal), agent.settings.errors) as O;
  }

  /** Queues the run `id` for a worker. */
  async start<I, O>(id: string, agent: Agent<I, O>, ...[input]: NoInfer<Input<I>>): Promise<Run<O>> {
    const [run, store] = [new Run<O>(this.#store, id, checked(agent).settings.errors), await this.#store()];
    const { input: encoded, queue, budget } = queuedTask(store, agent, input);
    noteUse(store, agent);
    await store.send("start", {
      run: id,
      agent: agent.name,
      input: new Written(encoded),
      queue,
      budget: budget && new Written(budget),
    });
    return run;
  }

  /** A handle on the conversation `id`, which its first message starts. */
  conversation<S, M, R>(id: string, conversation: Conversation<S, M, R>): ConversationHandle<S, M, R> {
    return new ConversationHandle(() => this.host(), id, conversation);
  }

  /** A namespace of memory, for use outside runs. Inside one, use `ow.memory`. */
  memory<T = unknown>(...namespace: NamePart[]): Memory<T> {
    return new Memory(namespace, this.#store);
  }

  /**
   * A short-lived credential for one run, which a browser may hold and show to a server. It is not stored. A
   * conversation is started if need be.
   */
  async token(run: TokenSubject, options: TokenOptions): Promise<string> {
    return makeToken(await this.#store(), run, options);
  }

  /**
   * Plays `agent` through the whole record of the run `id`, executing no step or effect and writing nothing. Throws
   * `Diverged` at the first difference.
   */
  async replay(id: string, agent: AnyAgent): Promise<void> {
    const host = await this.host();
    const driver = await host.store.native.checkReplay(text("a run's id", id), checked(agent).name);
    // The record of an unfinished run ends in a wait.
    await drive(host, driver, agent).catch((error: unknown) => error instanceof Waiting || Promise.reject(error));
  }

  /** Drives the runs of `agents` as they come due, until it is told to stop, and then hands back those that it has. */
  async work(agents: readonly (AnyAgent | SelfDriven)[], options: WorkOptions = {}): Promise<void> {
    await work(await this.host(), agents, options);
  }

  /** A handle on the run `id`. */
  get<T = unknown>(id: string): Run<T> {
    return new Run(this.#store, id);
  }

  /** The newest runs, a hundred by default, and only those with `status` if one is given. */
  async list(options: { status?: Status; limit?: number } = {}): Promise<RunSummary[]> {
    const { status, limit = 100 } = only("list", options, ["status", "limit"]);
    return view(
      JSON.parse(await (await this.#store()).native.list(status && text("status", status), count("limit", limit))),
    );
  }

  /** The lifecycle events after `cursor`, or else from now, as they come. It never ends by itself. */
  async *events(options: { cursor?: number; signal?: AbortSignal } = {}): AsyncGenerator<Event, never> {
    const [{ signal }, store] = [only("events", options, ["cursor", "signal"]), await this.#store()];
    for (let cursor = amount("cursor", options.cursor); ;) {
      for (const event of view<Event[]>(
        JSON.parse(await abortable(signal, (abort) => store.native.events(cursor, abort))),
      )) {
        cursor = event.cursor;
        yield event;
      }
    }
  }

  /** Closes the store. Nothing is lost by leaving it open. */
  async close(): Promise<void> {
    this.#isClosed = true;
    await (await this.#opening?.catch(() => undefined))?.close();
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }
}

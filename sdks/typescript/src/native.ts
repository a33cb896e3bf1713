/** The Rust half. The crate `onceward` documents the driver that it wraps. Values are their tagged text. */

import { createRequire } from "node:module";
import { shared } from "./copies.js";
import { fromCode } from "./errors.js";
import { optionalSignal } from "./options.js";

/** Work that has begun, and may have finished. */
export type Op<T> = T | Promise<T>;

export interface Failure {
  name: string;
  message: string;
  data?: string;
  steps: number[];
}

/** The items of a history. It never changes. */
export interface Items {
  readonly length: number;
  readonly id: string;
  appended(item: string): Items;
  truncated(length: number): Items;
  /** Those from number `start` on, as an array. */
  text(start: number): string;
}

/** The histories that have passed one check. */
export interface Checked {
  /** How many of the first items need not be checked again. */
  passed(items: Items): number;
  add(items: Items): void;
}

/** A result is an outline, which names the `histories`. A person's answer may come with a `reason`. */
export type Outcome =
  | { result: string; histories?: Items[]; reason?: string; error?: undefined }
  | { error: Failure; result?: undefined; histories?: undefined; reason?: undefined };

export interface Task {
  agent: string;
  input: string;
  queue?: string;
  budget?: string;
  qualified?: string;
  namesakes?: string[];
}

export interface Approving {
  timeout?: number;
  remind: number[];
  approvers: string[];
}

export interface Declared {
  kind: "step" | "effect" | "question" | "signal" | "timer" | "map" | "loop";
  retries?: number;
  backoff?: number;
  timeout?: number;
  keyed?: number;
  keep?: boolean;
  lookup?: boolean;
  undoable?: boolean;
  once?: string;
  approval?: boolean;
  approvalTerms?: Approving;
  cost?: string;
  /** What is known of the request, if it is a call to a model. */
  request?: string;
  breaker?: [name: string, failures: number, cooldown: number];
  /** Zero is no limit. */
  maxRepeats?: number;
  schema?: string;
  deadline?: number;
  /** How many items a map has, and how many of them run at once. */
  length?: number;
  limit?: number;
  upgradeTo?: number;
  qualified?: string;
  namesakes?: string[];
  /** The JSON Schema of an effect's result. */
  returns?: string;
  builtin?: boolean;
}

export interface Terms {
  readonly timeout: number | null;
}

export interface Place {
  scope(name: string): Place;
  strand(name: string): Place;
}

export interface Checkpoint {
  /** An outline, which names the `histories`. */
  state: string;
  histories: Items[];
  version: number;
  byHand: boolean;
}

export interface Turn extends Checkpoint {
  place: Place;
  reconciles: boolean;
  /** In a conversation, what it is to reply to. */
  message?: Message;
}

export interface Message {
  value: string;
  unanswered: string[];
  leftBehind: { name: string; args: string; result: string }[];
}

export interface Conversation {
  checkpoint(): Promise<Checkpoint | null>;
  /** It ends with the reply to `message`. */
  runner(task: Task, message: number): Runner;
  read(message: number, cursor: number, follow: boolean, drives: boolean, abort: Abort): Promise<ReplyPage>;
  respond(opening: string, protocol: string, body?: Uint8Array, by?: string): Promise<BrowserResponse>;
}

/** Its body is `text`, unless it has a `relay`. */
export interface BrowserResponse {
  status: number;
  headers: [string, string][];
  text: string;
  relay?: Relay;
}

export interface Relay {
  message(): number;
  /** The next piece of the body, unless that has ended. */
  next(drives: boolean): Promise<{ text?: string; isUnattended: boolean }>;
}

export interface ReplyPage {
  chunks: string;
  cursor: number;
  standing: "pending" | "waiting" | "ended";
  /** Whether nobody is driving the conversation, and no worker would. */
  isUnattended: boolean;
}

/** A write to memory. With no `value`, it is a deletion unless it `isUpdate`. */
export interface Write {
  namespace: string[];
  key: string;
  value?: string;
  isUpdate: boolean;
  /** What an update's function has made so far, each from the value with some digest. */
  made?: { from: string; result: string }[];
  /** The key of the effect that writes, and what its attempt has done to `key` before. */
  within?: { effect: string; earlier: number; hasOverwritten: boolean };
}

/** What an update's function is to be given. */
export interface Compute {
  readonly held: string | null;
  readonly digest: string;
}

export interface Found {
  key: string;
  value: string;
  score?: number;
}

/** The vectors that one embedding function has made. */
export type Embeddings = object;

export interface Search {
  missing(): string[];
  rank(vectors: number[][], limit: number): Found[];
}

export interface Memory {
  get(namespace: string[], key: string): Promise<Found[]>;
  list(namespace: string[], prefix: string): Promise<Found[]>;
  search(namespace: string[], prefix: string, query: string, cache: Embeddings): Promise<Search>;
  write(write: Write): Promise<Next>;
}

/** What to do next about a call. With none of these, its function is to be executed. */
export interface Next {
  /** Deliver this. */
  outcome?: Outcome;
  /** Whether a person gave the outcome. */
  byHand?: boolean;
  /** The key to execute an effect with. */
  key?: string;
  /** Ask the lookup about this key. */
  lookup?: string;
  /** Call an update's function with this. */
  compute?: Compute;
  /** Log this, and ask again. */
  warning?: string;
  /** Let the agent's other branches run until they wait, and ask again. */
  yields?: boolean;
  /** Take this turn. */
  turn?: Turn;
  /** Start this item or branch, and ask again. */
  item?: { index: number; place: Place };
  /** Deliver the results of all the items, or that of the `winner`. */
  results?: string[];
  winner?: number;
  /** Throw the error of the first of these items. */
  raised?: number[];
}

export interface Loop {
  version: number;
  schema: string;
  canUpgrade: boolean;
  reconciles: boolean;
  pauses: boolean;
  maxAge?: number;
  isConversation?: boolean;
}

export interface Execution {
  emit(chunk: string): void;
  spend(usd: string | undefined, tokens: number | undefined): void;
  answered(answer: string, isStored: boolean): string;
  noteModel(model: string, provider: string | undefined, inputTokens: number, outputTokens: number): void;
  /** Begins a step inside this attempt, once its cost has been reserved. */
  enter(name: string, terms: Terms, args: string | undefined): Op<Execution>;
  leave(): void;
}

export interface Call {
  start(): Op<Next>;
  hasOutcome(): Op<boolean>;
  post(): Op<Next>;
  execution(): Execution;
  isTooLateToSend(): boolean;
  startCountdown(timeout: number): number;
  tick(): { slice: number; warning?: string };
  returned(result: string, histories?: Items[]): Op<Next>;
  unrecordable(why: string): Op<Next>;
  raised(error: Failure, declared: boolean): Op<Next>;
  retry(error: Failure, after: number | undefined): Op<Next>;
  lookedUp(isSure: boolean, result?: string): Op<Next>;
  reject(why: string): Op<Next>;
  endItem(index: number, result: string | undefined): void;
  raising(): Op<Next>;
  openLoop(loop: Loop): Op<Next>;
  observed(believed: string, observed: string, loop: Loop): Op<Next>;
  unobserved(why: string): Op<Next>;
  checkpoint(state: string, loop: Loop, histories?: Items[]): Op<Next>;
  finishLoop(result: string): Op<Next>;
  replied(reply: string, state: string, loop: Loop, histories?: Items[]): Op<Next>;
  turnFailed(error: Failure): Op<Next>;
  computed(outcome: Outcome): Op<Next>;
  diverge(why: string): Op<never>;
  cancel(): void;
  close(): void;
}

export interface Driver {
  readonly run: string;
  readonly agent: string;
  readonly qualified: string | null;
  readonly epoch: number;
  input(): string;
  undos(): { place: Place; name: string; qualified?: string; args: string; outcome: Outcome }[];
  now(): number;
  call(place: Place, terms: Terms, name: string, args: string, histories?: Items[]): Call;
  spawn(place: Place, task: Task): Call;
  signal(place: Place, run: string, name: string, value: string): Call;
  remember(place: Place, write: Write): Call;
  conversation(place: Place, state: string): Call;
  join(place: Place, run: string): Call;
  first(place: Place, branches: number): Call;
  /** One of JavaScript's own timers, which the function called `origin` has set. */
  timer(place: Place, origin: string, span: number): Call;
  /** Resolves when the driver needs to know whether the agent is idle, with a number for the answer. */
  stalled(): Op<number>;
  idle(progress: number, isIdle: boolean): void;
  workspace(folder: string, ignore: string[]): Promise<string>;
  handOff(task: Task): Promise<never>;
  drain(): Op<void>;
  finish(outcome: Outcome): Promise<void>;
  rest(isIdle: boolean): Promise<boolean>;
  stop(): void;
  blame(why: string): void;
  halted(): Op<void>;
  /** Rejects with the reason why the driver halted. */
  release(): Promise<never>;
}

export interface Abort {
  fire(): void;
}

export interface Worker {
  next(): Promise<{ driver?: Driver; trouble?: string } | null>;
  takeAlso(agent: string): void;
  stop(): void;
}

export interface Runner {
  /** With neither, the run's descendants are to be driven. */
  next(abort: Abort): Promise<{ driver?: Driver; outcome?: Outcome }>;
  open(abort: Abort): Promise<{ driver: Driver } | { outcome: Outcome }>;
  descendants(agents: string[]): Worker;
}

export interface WorkerSettings {
  takes: [agent: string, queue: string | undefined][];
  name?: string;
  concurrency?: number;
  drain?: number;
}

/** What returns a string returns JSON. */
export interface Store {
  windUp(closes: boolean): Promise<void>;
  limits(): string;
  check(text: string, histories: Items[]): void;
  plain(text: string): string;
  tagged(json: string): string;
  send(name: string, body: string): Promise<string>;
  sendTagged(name: string, body: string): Promise<string>;
  runner(run: string, task: Task): Runner;
  conversation(run: string): Conversation;
  /** A `run` is noted as a reader or a writer. */
  memory(run: string | undefined): Memory;
  checkReplay(run: string, agent: string): Promise<Driver>;
  worker(settings: WorkerSettings): Promise<Worker>;
  chunks(run: string, cursor: number, follow: boolean, abort: Abort): Promise<string>;
  events(cursor: number | undefined, abort: Abort): Promise<string>;
  outcome(run: string, abort: Abort): Promise<Outcome>;
  list(status: string | undefined, limit: number): Promise<string>;
  diff(sides: string): Promise<string>;
}

export interface Settings {
  store?: string;
  lease?: number;
  grace?: number;
  apiKey?: string;
  script?: string;
}

interface Native {
  VERSION: string;
  Abort: new () => Abort;
  Checked: new () => Checked;
  Embeddings: new () => Embeddings;
  Items: new () => Items;
  Place: new () => Place;
  Terms: new (declared: Declared) => Terms;
  checkApproval(terms: Approving): void;
  open(settings: Settings): Promise<Store>;
  price(model: string, provider: string | undefined, tokens: number[]): string;
  setPrice(model: string, price: string): void;
  /** The plain view of a value, with its secrets. */
  revealed(text: string): string;
  pickAgent(recorded: string | null, defined: (string | null)[]): number | null;
  pickFunction(recorded: string | null, defined: (string | null)[]): number | null;
  commandLine(args: string[], thisProgram: string[]): number;
}

function translate(error: unknown): never {
  const isOurs = error instanceof Error && error.message.startsWith('{"code":');
  throw isOurs ? fromCode(JSON.parse(error.message) as Parameters<typeof fromCode>[0]) : error;
}

/** Has the functions of `holder` throw and reject with this package's errors. */
function translating(holder: object, names: string[]): void {
  for (const name of names) {
    const original: unknown = Object.getOwnPropertyDescriptor(holder, name)?.value;
    if (typeof original !== "function" || name === "constructor") continue;
    const value = function (this: unknown, ...args: unknown[]): unknown {
      try {
        const result: unknown = original.apply(this, args);
        return result instanceof Promise ? result.catch(translate) : result;
      } catch (error) {
        return translate(error);
      }
    };
    Object.defineProperty(holder, name, { value });
  }
}

function load(): Native {
  const loaded = createRequire(import.meta.url)("../onceward.node") as Record<string, { prototype: object }>;
  translating(loaded, ["checkApproval", "open", "price", "setPrice", "revealed"]);
  for (const name of [
    "Call",
    "Conversation",
    "Driver",
    "Execution",
    "Items",
    "Memory",
    "Relay",
    "Runner",
    "Search",
    "Store",
    "Worker",
  ]) {
    const { prototype } = loaded[name]!;
    translating(prototype, Object.getOwnPropertyNames(prototype));
  }
  return loaded as unknown as Native;
}

export const native = shared("addon", load);

/** Waits for an operation that may take for ever, unless `signal` aborts first. */
export async function abortable<T>(signal: AbortSignal | undefined, work: (abort: Abort) => Promise<T>): Promise<T> {
  optionalSignal(signal)?.throwIfAborted();
  const abort = new native.Abort();
  const fire = (): void => abort.fire();
  signal?.addEventListener("abort", fire);
  try {
    return await work(abort);
  } catch (error) {
    throw signal?.aborted ? signal.reason : error;
  } finally {
    signal?.removeEventListener("abort", fire);
  }
}

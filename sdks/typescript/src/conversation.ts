/** Conversations: defining one, and taking its turns. */

import { Agent, type AgentOptions, define } from "./agent.js";
import { perform } from "./call.js";
import { Cancellation, context, type InAgent, inAgent, InCall, type OpenTurn } from "./context.js";
import { recognised } from "./copies.js";
import type { Filled } from "./defaults.js";
import { Invalid, Stopped, Withdrawn } from "./errors.js";
import { encodeError, refusal } from "./failures.js";
import type { Call, Checkpoint, Loop, Next, Turn } from "./native.js";
import { callable, choice, count, only, refuse, text } from "./options.js";
import { checkedSchema, type Schema, validateGiven } from "./schema.js";
import { adviceOn, States } from "./states.js";
import type { Store } from "./store.js";
import { afterTick } from "./tick.js";
import { read } from "./values.js";
import { finishing } from "./work.js";

/** What becomes of a message that comes before the last one has its reply. */
export type WhenBusy = "queue" | "interrupt" | "reject";

export const WHEN_BUSY = ["queue", "interrupt", "reject"] as const;

export interface ConversationOptions<S, M> extends AgentOptions {
  /** The first state, or a function that makes it. Each conversation gets a copy. By default, `{}`. */
  readonly state?: S | (() => S);
  /** A message that comes too soon waits in a "queue", will "interrupt" the turn, or is refused with `Busy`. */
  readonly busy?: WhenBusy;
  /** `send` refuses a message that does not fit this, and the turn gets what it makes of one that does. */
  readonly messageSchema?: Schema<M>;
  /** A turn that leaves a state which breaks this fails. Missing fields get its defaults. */
  readonly stateSchema?: Schema<unknown>;
  /** The version of the state. Raise it when a deploy changes the state's shape. */
  readonly version?: number;
  /** Makes today's state from an older one. */
  readonly upgrade?: (old: unknown, version: number) => NoInfer<S> | Promise<NoInfer<S>>;
}

/** An effect of a turn that failed or was interrupted. Its `args` and `result` are plain JSON. */
export interface LeftBehind {
  readonly name: string;
  readonly args: unknown;
  readonly result: unknown;
}

/** An agent that takes one turn for each message. Send it messages through `Runtime.conversation`. */
export class Conversation<S = unknown, M = unknown, R = unknown> extends Agent<never, unknown> {
  /** @internal */
  readonly declared: ConversationOptions<S, M>;

  /** @internal */
  constructor(
    name: string,
    /** Called from an agent or another conversation, this is a plain part of that one's run. */
    readonly turn: (state: S, message: M) => R | Promise<R>,
    declared: ConversationOptions<S, M>,
  ) {
    const own = ["state", "busy", "messageSchema", "stateSchema", "version", "upgrade"] as const;
    const { queue, budget, errors } = only("a conversation", declared, [...own, "queue", "budget", "errors"]);
    // The checks that read an agent's source are to read the turn's.
    super(name, turn as () => unknown, { queue, budget, errors });
    const { messageSchema, stateSchema, upgrade } = declared;
    if (messageSchema !== undefined) checkedSchema(messageSchema, `the message to ${name}`);
    if (stateSchema !== undefined) checkedSchema(stateSchema, `the state of ${name}`);
    if (upgrade !== undefined) callable("upgrade", upgrade);
    count("version", declared.version, 1);
    this.declared = { ...declared, busy: choice("busy", declared.busy, WHEN_BUSY) };
  }

  /** The same conversation, with another queue or with a budget for all its turns together. */
  override options(options: AgentOptions): Conversation<S, M, R> {
    const changed = only("a conversation's options()", options, ["queue", "budget", "errors"]);
    return new Conversation(this.name, this.turn, { ...this.declared, ...changed });
  }

  /** @internal It is the same in every SDK, so that any of them can send to a conversation that another has started. */
  override filled(input: unknown): Filled {
    if (input !== undefined) throw new Invalid(`${this.name} is a conversation; send it messages with rt.conversation`);
    return { args: [{}], unknown: undefined };
  }

  /** @internal */
  override async begin(): Promise<never> {
    const here = inAgent(this.name);
    const turns = new Turns(here, this);
    const first = here.drive.store.encode(await this.firstState(turns.states), turns.states.what);
    const open = (): Call => here.drive.driver.conversation(here.place, first);
    return perform(here, open, (call) => turns.takeAll(call), { kind: "loop", name: this.name });
  }

  /** @internal */
  states(store: Store): States<S> {
    const { stateSchema: schema, version, upgrade } = this.declared;
    return new States(store, this.name, { schema, version, upgrade });
  }

  /** @internal */
  async firstState(states: States<S>): Promise<S> {
    const { state = {} } = this.declared;
    const first: unknown = typeof state === "function" ? (state as () => S)() : state;
    if (typeof first !== "object" || first === null) {
      refuse(states.what, "an object or an array, as a turn changes it in place", first);
    }
    return states.copy(first);
  }

  /** @internal Throws `Invalid` if the state does not fit today's code. */
  async readState(states: States<S>, checkpoint: Checkpoint, isTrusted = false): Promise<S> {
    if (!states.needsUpgrade(checkpoint)) return states.read(checkpoint, isTrusted);
    return states.upgraded(checkpoint).catch((cause: unknown) => {
      const { name, message } = encodeError(states.store, cause);
      throw new Invalid(`the upgrade of ${this.name} from version ${checkpoint.version} threw ${name}: ${message}`);
    });
  }

  /** @internal */
  readMessage(store: Store, message: string): Promise<M> {
    return validateGiven(store, this.declared.messageSchema, read(message), message, `the message to ${this.name}`);
  }
}

recognised(Conversation, "Conversation");

/**
 * Makes a conversation of `turn(state, message)`, which changes the state in place and returns the reply.
 *
 * A turn that throws or is interrupted leaves the state as it was, and the conversation goes on.
 */
export function conversation<S extends object = Record<string, unknown>, M = unknown, R = void>(
  name: string,
  turn: (state: S, message: M) => R | Promise<R>,
  options: ConversationOptions<S, M> = {},
): Conversation<S, M, R> {
  return define(new Conversation(text("a conversation's name", name), callable(`the turn of ${name}`, turn), options));
}

const REMEDY = "keep it in the conversation's state, or make it inside the turn";

/** The turns of one drive. */
class Turns<S, M> {
  readonly states: States<S>;
  readonly #loop: Loop;

  constructor(
    readonly here: InAgent,
    readonly chat: Conversation<S, M, unknown>,
  ) {
    this.states = chat.states(here.drive.store);
    this.#loop = { ...this.states.declared, reconciles: false, pauses: false, isConversation: true };
  }

  /** It ends only when the driver halts. */
  async takeAll(call: Call): Promise<never> {
    for (let next = await call.openLoop(this.#loop), isTrusted = false; ; isTrusted = true) {
      const turn = next.turn!;
      // It is the deploy that is wrong, so the conversation waits for other code, and does not fail.
      const state = await this.chat
        .readState(this.states, turn, isTrusted)
        .catch((error: unknown) => call.diverge(`${refusal(error)}; ${adviceOn(turn, "conversation")}`));
      next = await this.#take(call, turn, state);
    }
  }

  async #take(call: Call, { place, message }: Turn, state: S): Promise<Next> {
    const [{ chat }, { drive }] = [this, this.here];
    const [{ store }, cancellation] = [drive, new Cancellation(this.here.cancellation)];
    let reply, written;
    try {
      const given = await chat.readMessage(store, message!.value);
      // One that does not fit has had that error as its reply.
      const missed = await Promise.allSettled(message!.unanswered.map((it) => chat.readMessage(store, it)));
      const unanswered = missed.flatMap((it) => (it.status === "fulfilled" ? [it.value] : []));
      drive.seen.given([state, given, unanswered]);
      const result = await new Promise((resolve, reject) => {
        const fail = (error: unknown): void => {
          reject(error);
          // Some of its code may still be running, and must begin nothing more.
          cancellation.cancel(new Withdrawn("its turn has failed"));
        };
        const turn = (drive.turn = { unanswered, leftBehind: message!.leftBehind, isOver: false, fail });
        const code = { body: chat.turn, what: `a turn of ${chat.name}`, remedy: REMEDY };
        const inTurn = { ...this.here, place, cancellation, turn, unit: { outer: undefined, code } };
        finishing(inTurn, code.what, () => chat.turn.call(undefined, state, given))
          // Node must first have reported any rejection that nothing has handled.
          .then((it) => afterTick().then(() => resolve(it)))
          .catch(fail);
      }).finally(() => void (drive.turn && (drive.turn.isOver = true)));
      reply = store.encode(result, `the reply of ${chat.name}`);
      written = await this.states.write(state);
    } catch (error) {
      if (error instanceof Stopped || drive.fatal || drive.ending.given) throw new Stopped();
      drive.host.log(`a turn of conversation ${drive.driver.run} has failed`, error);
      return call.turnFailed(encodeError(store, error, [], { listed: chat.settings.errors }));
    }
    return call.replied(reply, written.text, this.#loop, written.histories);
  }
}

function presentTurn(name: string): [OpenTurn, Store] {
  const where = context.getStore();
  const turn = where instanceof InCall ? where.drive.turn : where?.turn;
  if (!where || !turn) throw new Invalid(`${name}() was called outside a conversation's turn`);
  return [turn, where.drive.store];
}

/** The messages whose turns have failed or been interrupted since the last one completed, oldest first. */
export function unanswered<M = unknown>(): M[] {
  return [...presentTurn("unanswered")[0].unanswered] as M[];
}

/** The effects of those turns, oldest first. The state has no trace of them, so tell the model. */
export function leftBehind(): LeftBehind[] {
  const [turn, store] = presentTurn("leftBehind");
  const plain = (value: string): unknown => JSON.parse(store.native.plain(value));
  return turn.leftBehind.map(({ name, args, result }) => ({ name, args: plain(args), result: plain(result) }));
}

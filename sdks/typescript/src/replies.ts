/** Sending a conversation its messages, and reading the replies. */

import { queuedTask, task } from "./agent.js";
import { answer } from "./call.js";
import { type Host, refuseInAgent } from "./context.js";
import { Conversation, WHEN_BUSY, type WhenBusy } from "./conversation.js";
import { recognised } from "./copies.js";
import { detached } from "./detached.js";
import { NotFound, Waiting } from "./errors.js";
import { Launch, refuseFromInside } from "./launch.js";
import { abortable, type BrowserResponse } from "./native.js";
import { amount, choice, only, refuse, text } from "./options.js";
import { noteUse } from "./reloads.js";
import { jsonSchema } from "./schema.js";
import { requestBody, type Store, Written } from "./store.js";
import { type Chunk, readChunks } from "./views.js";

export interface SendOptions {
  /** Sending the message again with this key sends nothing, and gives the same reply. */
  readonly key?: string;
  /** What to do if an earlier message has no reply yet, in place of what the conversation declares. */
  readonly busy?: WhenBusy;
}

/** A handle on one conversation, which need not have started. Any number of processes may send to it at once. */
export class ConversationHandle<S = unknown, M = unknown, R = unknown> {
  readonly #host: () => Promise<Host>;
  readonly #chat: Conversation<S, M, R>;
  readonly id: string;

  /** @internal */
  constructor(host: () => Promise<Host>, id: string, chat: Conversation<S, M, R>) {
    if (!(chat instanceof Conversation)) refuse("a conversation", "made by conversation(name, turn)", chat);
    [this.#host, this.id, this.#chat] = [host, text("a conversation's id", id), chat];
  }

  /** Sends a message, and starts the conversation if need be. The message is safe once this resolves. */
  async send(message: M, options: SendOptions = {}): Promise<Reply<R>> {
    const { key, busy } = only("send", options, ["key", "busy"]);
    if (key === undefined) refuseInAgent("send", "give it a key, or call it inside an effect");
    else if (text("the key of a message", key) === "") refuse("the key of a message", "more than nothing", key);
    choice("busy", busy, WHEN_BUSY);
    const { store } = await this.#host();
    const encoded = store.value(message, "the message");
    await this.#chat.readMessage(store, encoded.text);
    const request = { run: this.id, opening: await this.#opening(store), message: encoded, key, busy };
    return this.reply((await store.send<{ seq: number }>("send", request)).seq);
  }

  /** The reply that has this `id`. */
  reply(id: number): Reply<R> {
    return new Reply(this.#host, this.id, this.#chat as Conversation, id);
  }

  /** The state after the last turn that completed. */
  async state(): Promise<S> {
    const [chat, { store }] = [this.#chat, await this.#host()];
    const checkpoint = await store.native
      .conversation(this.id)
      .checkpoint()
      .catch((error: unknown) => (error instanceof NotFound ? null : Promise.reject(error)));
    return checkpoint ? chat.readState(chat.states(store), checkpoint) : chat.firstState(chat.states(store));
  }

  /** @internal Starts the conversation, unless it has started. */
  async open(): Promise<void> {
    const { store } = await this.#host();
    await store.send("open_conversation", { run: this.id, opening: await this.#opening(store) });
  }

  /** @internal Carries out a request from a browser. */
  async respond(protocol: string, request: Uint8Array | undefined, by: string | undefined): Promise<BrowserResponse> {
    const { store } = await this.#host();
    return store.native.conversation(this.id).respond(requestBody(await this.#opening(store)), protocol, request, by);
  }

  async #opening(store: Store): Promise<object> {
    const chat = this.#chat;
    // A first state that cannot be recorded would fail the conversation, and with it every message.
    await chat.firstState(chat.states(store));
    const { agent, input, queue, budget } = queuedTask(store, chat, undefined);
    noteUse(store, chat);
    return {
      task: { agent, input: new Written(input), queue, budget: budget && new Written(budget) },
      busy: chat.declared.busy,
      schema: new Written(jsonSchema(store, chat.declared.messageSchema, `the message to ${chat.name}`)),
    };
  }
}

recognised(ConversationHandle, "ConversationHandle");

/** The reply to one message, which may be yet to come. */
export class Reply<R = unknown> {
  readonly #host: () => Promise<Host>;
  readonly #chat: Conversation;
  /** The id of its conversation. */
  readonly conversation: string;
  /** Tells its message from the conversation's others. `ConversationHandle.reply` finds it again by this. */
  readonly id: number;

  /** @internal */
  constructor(host: () => Promise<Host>, conversation: string, chat: Conversation, id: number) {
    [this.#host, this.conversation, this.#chat] = [host, conversation, chat];
    this.id = amount("a reply's id", id ?? NaN);
  }

  #launch({ store, log }: Host): Launch {
    const runner = store.native.conversation(this.conversation).runner(task(store, this.#chat, undefined), this.id);
    return new Launch(store, log, this.conversation, this.#chat, runner);
  }

  /**
   * Waits for the turn, and returns its reply. If no worker would drive the conversation, this does.
   *
   * Throws the turn's own error, `Cancelled` if it was interrupted, or `Waiting` if it needs somebody.
   */
  async result(options: { signal?: AbortSignal } = {}): Promise<R> {
    const { signal } = only("result", options, ["signal"]);
    return answer(await this.#launch(await this.#host()).outcome(signal), this.#chat.settings.errors) as R;
  }

  /**
   * What its turn emits after `cursor`. Like `result`, it drives the conversation if no worker would, and the turn then
   * goes on even if the reader leaves.
   *
   * It ends when the turn does or, unless `follow` is set, when that needs somebody. `result` then says which.
   */
  async *stream(
    options: { cursor?: number; follow?: boolean; signal?: AbortSignal } = {},
  ): AsyncGenerator<Chunk, void> {
    const [{ follow, signal }, host] = [only("stream", options, ["cursor", "follow", "signal"]), await this.#host()];
    refuseFromInside(host.store, this.conversation);
    const reader = host.store.native.conversation(this.conversation);
    let [cursor, hasDriven] = [amount("cursor", options.cursor ?? 0), false];
    let driving: SideDrive | undefined;
    const join = (): Promise<void> => {
      const { ended } = driving!;
      driving = undefined;
      return ended;
    };
    try {
      for (;;) {
        if (driving?.hasEnded) await join();
        const page = await abortable(signal, (abort) => reader.read(this.id, cursor, !!follow, !driving, abort));
        const [chunks, { standing }] = [readChunks(page.chunks), page];
        cursor = page.cursor;
        if (chunks.length > 0) {
          yield* chunks;
        } else if (page.isUnattended && (standing === "pending" || !hasDriven)) {
          [driving, hasDriven] = [new SideDrive(this.#launch(host)), true];
        } else if (standing !== "pending" && driving) {
          await join();
        } else if (standing === "ended" || (standing === "waiting" && !follow)) {
          return;
        }
      }
    } finally {
      driving?.ended.catch((error: unknown) => this.#logStop(host, error));
    }
  }

  /** @internal Drives the turn if no worker would. It throws what stops that, but not the turn's own error. */
  async attend(): Promise<void> {
    const chunks = this.stream();
    while (!(await chunks.next()).done);
  }

  /** @internal The same for a reader that has left, so trouble goes to the log. A closed runtime drives nothing. */
  attendInBackground(): void {
    this.#host().then(
      (host) => this.attend().catch((error: unknown) => this.#logStop(host, error)),
      () => {},
    );
  }

  #logStop({ log }: Host, error: unknown): void {
    log(`conversation ${this.conversation} has stopped here`, error);
  }
}

/** Drives a conversation while its stream is being read. */
class SideDrive {
  hasEnded = false;
  /** Rejects with whatever has stopped the conversation from being driven. A turn's own error is not that. */
  readonly ended: Promise<void>;

  constructor(launch: Launch) {
    // The turn is no part of the request that happens to read it.
    this.ended = detached(() => launch.outcome(undefined)).then(
      () => {},
      (error: unknown) => (error instanceof Waiting ? undefined : Promise.reject(error)),
    );
    const note = (): void => void (this.hasEnded = true);
    this.ended.then(note, note);
  }
}

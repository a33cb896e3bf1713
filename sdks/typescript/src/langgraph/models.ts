/**
 * Copies of chat models whose requests are recorded.
 *
 * Whatever LangChain builds on a model ends in its `invoke` or its `_streamIterator`, so those two are replaced. The
 * methods that make another model, such as `bindTools`, give a recorded one.
 */

import type { BaseLanguageModelInput } from "@langchain/core/language_models/base";
import { BaseChatModel, type BaseChatModelCallOptions } from "@langchain/core/language_models/chat_models";
import { type AIMessage, AIMessageChunk } from "@langchain/core/messages";
import { RunnableBinding, RunnableSequence } from "@langchain/core/runnables";
import { type Declaration, kindOf } from "../adapting.js";
import { context } from "../context.js";
import { withoutSecrets } from "../hosted.js";
import { answered, isEffect, ModelCalls } from "../model-calls.js";
import { revived, written } from "./commands.js";
import { failRun } from "./lease.js";
import { type Heard, Listener } from "./listener.js";
import { described, essence, neutralReply, neutralRequest } from "./views.js";

/** What is recorded of a request. */
interface Asked {
  readonly messages: unknown[];
  readonly model?: string | undefined;
}

/** How requests are recorded. With "none" they are refused, unless the model is a durable one. */
export type ModelOptions = Declaration<[request: Asked]>;

type Method = (...args: unknown[]) => object;

/** The integrations that are known to take `maxRetries` with each request. */
const RETRIES_BY_REQUEST = ["openai", "azure_openai", "anthropic"];

/** For each recorded copy, what it was made from. */
const originals = new WeakMap<object, object>();

export function copyOf<T extends object>(original: T, changes: object): T {
  return Object.assign(Object.create(original) as T, changes);
}

export function isRecorded(model: object): boolean {
  return originals.has(model) || (RunnableBinding.isRunnableBinding(model) && isRecorded(model.bound));
}

export function isModel(given: unknown): boolean {
  if (typeof given !== "object" || given === null) return false;
  if (RunnableBinding.isRunnableBinding(given)) return isModel(given.bound);
  return RunnableSequence.isRunnableSequence(given) ? given.steps.some(isModel) : "_streamResponseChunks" in given;
}

export class Requests {
  readonly #calls: ModelCalls<Asked> | undefined;

  constructor(declaration: ModelOptions = "step") {
    const [kind, options] = kindOf("the model", declaration);
    if (kind !== "none") this.#calls = new ModelCalls("model", kind === "step" ? options : { effect: options });
  }

  /** `asked` takes the place of what would be recorded of the request. */
  recorded<M extends object>(given: M, asked?: Asked): M {
    if (!this.#calls || !isModel(given)) return given;
    const model = originals.get(given) ?? given;
    const copy = copyOf(model, this.#changesTo(model, asked));
    originals.set(copy, model);
    return copy as M;
  }

  #changesTo(model: object, asked: Asked | undefined): object {
    const recorded = (it: object): object => this.recorded(it, asked);
    if (RunnableBinding.isRunnableBinding(model)) return { bound: recorded(model.bound) };
    if (RunnableSequence.isRunnableSequence(model)) {
      const steps = model.steps.map(recorded);
      return { first: steps[0], middle: steps.slice(1, -1), last: steps.at(-1) };
    }
    const { bindTools, withConfig, withStructuredOutput, _getModelInstance } = model as Record<
      string,
      Method | undefined
    >;
    const makers = {
      ...(bindTools && { bindTools: (...args: unknown[]) => recorded(bindTools.apply(model, args)) }),
      withConfig: (...args: unknown[]) => recorded(withConfig!.apply(model, args)),
      withStructuredOutput(this: object, ...args: unknown[]) {
        return recorded(withStructuredOutput!.apply(this, args));
      },
    };
    // What `initChatModel` gives hands each request to a model that it makes then.
    if (_getModelInstance) {
      const instance = async (config: unknown) =>
        recorded(await Promise.resolve(_getModelInstance.call(model, config)));
      return { ...makers, _getModelInstance: instance };
    }
    const invoke = (input: BaseLanguageModelInput, options: BaseChatModelCallOptions = {}): Promise<AIMessage> =>
      this.#ask(model as BaseChatModel, input, options, asked).catch((error: Error) => {
        // LangChain would put the error's words in the place of the history.
        if (options.metadata?.lc_source === "summarization" && context.getStore()) return failRun(error);
        throw error;
      });
    /** The caller gets the reply once it is recorded. Callbacks, and so a graph's stream, get it as it comes. */
    async function* _streamIterator(...args: Parameters<typeof invoke>): AsyncGenerator<AIMessageChunk> {
      yield new AIMessageChunk({ ...(await invoke(...args)) });
    }
    return { ...makers, invoke, _streamIterator };
  }

  async #ask(model: BaseChatModel, input: BaseLanguageModelInput, options: BaseChatModelCallOptions, asked?: Asked) {
    const messages = BaseChatModel["_convertInputToPromptValue"](input).toChatMessages();
    const body = { ...options, tools: undefined, ...(model.invocationParams(options) as object) };
    const request = described(body, model.getLsParams(options));
    const work = async (): Promise<unknown> => {
      if (isEffect() && request.acts && !canSendOnce(model)) {
        context
          .getStore()!
          .drive.refuse(`a request with ${request.acts} could be sent twice; give its model maxRetries: 0`);
      }
      let heard: Heard = {};
      const listener = new Listener("onceward model", (it) => (heard = it));
      const message = await listener.around(() =>
        model.invoke(input, isEffect() ? { ...options, maxRetries: 0 } : options),
      );
      answered("neutral", neutralRequest(request, messages), neutralReply(request, { ...heard, message }), {
        whole: true,
      });
      return request.acts ? withoutSecrets(await written(message)) : written(message);
    };
    const recorded = asked ?? { model: request.model, messages: messages.map(essence) };
    const reply = (await revived(await this.#calls!.call(recorded, work, request))) as
      AIMessage | { messages: AIMessage[] };
    // A structured response used to be recorded with its messages, of which the model's is the first.
    return "messages" in reply ? reply.messages[0]! : reply;
  }
}

function canSendOnce({ caller, lc_namespace }: BaseChatModel): boolean {
  return caller["maxRetries"] === 0 || lc_namespace.some((it) => RETRIES_BY_REQUEST.includes(it));
}

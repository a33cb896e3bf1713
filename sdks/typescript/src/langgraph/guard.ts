/**
 * Hears of each call of a model or a tool in a durable graph, just before it is made.
 *
 * One that nothing would record is refused. A plain model inside the user's own step or effect is charged.
 */

import { AsyncLocalStorage } from "node:async_hooks";
import { BaseCallbackHandler } from "@langchain/core/callbacks/base";
import { registerConfigureHook, setContextVariable } from "@langchain/core/context";
import type { Serialized } from "@langchain/core/load/serializable";
import { AIMessage, type BaseMessage, HumanMessage } from "@langchain/core/messages";
import type { ChatGeneration, LLMResult } from "@langchain/core/outputs";
import { AsyncLocalStorageProviderSingleton } from "@langchain/core/singletons";
import { context, InCall } from "../context.js";
import { Invalid } from "../errors.js";
import { isEffect, isInModelCall, ModelCalls, type Observed } from "../model-calls.js";
import { streamedIn } from "./models.js";
import { described, neutralReply, neutralRequest } from "./views.js";

type Details = Record<string, unknown>;
type Start<Input> = [Serialized, Input, run: string, parent?: string, Details?, tags?: string[], metadata?: Details];

const admitted = new AsyncLocalStorage<{ isUsed: boolean }>();
const inner = new ModelCalls("model");

/** Lets `body` call one tool outside a step, as a tool that is declared "none" is. */
export function admitting<T>(body: () => T): T {
  return admitted.run({ isUsed: false }, body);
}

/** The call is left where it stands. LangChain would log an error from here, and a node could catch it. */
function refuse(metadata: Details | undefined, why: string): Promise<never> {
  const node = metadata?.langgraph_node;
  context.getStore()!.drive.abort(new Invalid(`${typeof node === "string" ? `the node ${node}` : "the graph"} ${why}`));
  return new Promise(() => {});
}

export class Guard extends BaseCallbackHandler {
  readonly name = "onceward guard";
  override awaitHandlers = true;
  override raiseError = true;
  readonly #asked = new Map<string, { observed: Observed; view: object; wasStreamed: boolean }>();

  /** Listens to all that `body` starts. A graph's callbacks would miss a call that is given callbacks of its own. */
  around<T>(body: () => T): T {
    const storage = AsyncLocalStorageProviderSingleton.getInstance();
    return storage.run(storage.getStore(), () => {
      registerConfigureHook({ contextVar: this.name });
      setContextVariable(this.name, this);
      return body();
    });
  }

  override async handleToolStart(
    ...[tool, , , , , metadata, name]: [Serialized, string, string, string?, string[]?, Details?, string?]
  ) {
    const [where, pass] = [context.getStore(), admitted.getStore()];
    if (!where || where instanceof InCall) return;
    if (pass && !pass.isUsed) return void (pass.isUsed = true);
    await refuse(
      metadata,
      `calls the tool ${name ?? tool.id.at(-1)} outside a step or an effect, where a resume would repeat it; give ` +
        "createAgent oncewardMiddleware(), wrap a ToolNode as durable(node), or call the tool inside an ow.effect",
    );
  }

  override handleLLMStart(...[model, prompts, ...rest]: Start<string[]>): Promise<void> {
    return this.handleChatModelStart(model, [prompts.map((it) => new HumanMessage(it))], ...rest);
  }

  override async handleChatModelStart(...[model, [messages = []], run, , details, , metadata]: Start<BaseMessage[][]>) {
    const where = context.getStore();
    if (!where || isInModelCall()) return;
    if (!(where instanceof InCall)) {
      return refuse(
        metadata,
        "calls a model outside a step, where the call would be neither recorded nor charged; wrap the model as " +
          "durable(model), or give createAgent oncewardMiddleware() as its last middleware",
      );
    }
    const body = { ...(details?.options as Details), tools: undefined, ...(details?.invocation_params as Details) };
    const request = described(body, metadata ?? {});
    const retries =
      (body as Details).maxRetries ?? ("kwargs" in model ? (model.kwargs.max_retries as unknown) : undefined);
    if (request.acts && isEffect() && retries !== 0) {
      return refuse(
        metadata,
        `sends a request with ${request.acts}, which its model could send twice; wrap the model as durable(model)`,
      );
    }
    const view = neutralRequest(request, messages);
    this.#asked.set(run, { observed: await inner.observe(view, request), view, wasStreamed: false });
  }

  override handleLLMNewToken(_: string, __: unknown, run: string): void {
    this.handleChatModelStreamEvent(undefined, run);
  }

  override handleChatModelStreamEvent(_: unknown, run: string): void {
    const [asked, where] = [this.#asked.get(run), context.getStore()];
    if (asked) asked.wasStreamed = true;
    else if (where) streamedIn.add(where);
  }

  override async handleLLMEnd({ generations }: LLMResult, run: string): Promise<void> {
    const [asked, generation] = [this.#asked.get(run), generations[0]?.[0] as ChatGeneration | undefined];
    this.#asked.delete(run);
    if (!asked) return;
    const message = (generation?.message ?? new AIMessage(generation?.text ?? "")) as AIMessage;
    await asked.observed.answered("neutral", asked.view, neutralReply(message, asked.wasStreamed), { whole: true });
  }

  override async handleLLMError(error: unknown, run: string): Promise<void> {
    const asked = this.#asked.get(run);
    this.#asked.delete(run);
    await asked?.observed.failed(error);
  }
}

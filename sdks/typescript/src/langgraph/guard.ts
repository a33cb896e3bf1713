/**
 * Hears of each call of a model or a tool in a durable graph, just before it is made.
 *
 * One that nothing would record is refused. A plain model inside the user's own step or effect is charged.
 */

import { AsyncLocalStorage } from "node:async_hooks";
import type { Serialized } from "@langchain/core/load/serializable";
import { type BaseMessage, HumanMessage } from "@langchain/core/messages";
import { context, InCall } from "../context.js";
import { Invalid } from "../errors.js";
import { isEffect, isInModelCall, ModelCalls, type Observed, type Request } from "../model-calls.js";
import { Listener } from "./listener.js";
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

export class Guard extends Listener {
  readonly #asked = new Map<string, { observed: Observed; request: Request; view: object }>();

  constructor() {
    super("onceward guard", async (heard, run) => {
      const asked = this.#take(run);
      await asked?.observed.answered("neutral", asked.view, neutralReply(asked.request, heard), { whole: true });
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
    this.#asked.set(run, { observed: await inner.observe(view, request), request, view });
  }

  override async handleLLMError(error: unknown, run: string): Promise<void> {
    await this.#take(run)?.observed.failed(error);
  }

  #take(run: string) {
    const asked = this.#asked.get(run);
    this.#asked.delete(run);
    return asked;
  }
}

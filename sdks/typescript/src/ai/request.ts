/** What is stored of a request to a model, and what the core is told of it and of its reply. */

import type { wrapLanguageModel } from "ai";
import { price } from "../costs.js";
import { acts, makesImages, withoutSecrets } from "../hosted.js";
import { answered, type Request } from "../model-calls.js";
import { usageOf } from "../usage.js";

export type Model = ReturnType<typeof wrapLanguageModel>;
export type Params = Parameters<Model["doGenerate"]>[0];
export type Reply = Awaited<ReturnType<Model["doGenerate"]>>;

/** The argument of a model's step. */
export interface ModelRequest extends Omit<Params, "abortSignal" | "headers"> {
  readonly provider: string;
  readonly model: string;
}

/** The names under which providers' options hold credentials. */
const SECRET = /^(byok|.*headers|.*api[-_]?key|authorization.*)$/i;

/** The names under which a model has a price. A gateway's are as in "openai/gpt-4o", which few price lists have. */
function listed({ provider, modelId }: Model): { model: string; provider: string | undefined } {
  const own = { model: modelId, provider: provider.split(".")[0] };
  const [, maker, model] = /^([^/]+)\/(.+)/.exec(modelId) ?? [];
  return model && !hasPrice(modelId) && !hasPrice(modelId, own.provider) && hasPrice(model)
    ? { model, provider: maker }
    : own;
}

function hasPrice(model: string, provider?: string): boolean {
  try {
    return !!price(model, { provider });
  } catch {
    return false;
  }
}

export function described(model: Model, params: Params): Request {
  const hosted = params.tools?.filter((it) => it.type === "provider");
  return {
    ...listed(model),
    maxOutputTokens: params.maxOutputTokens,
    acts: acts(Object.assign({}, ...Object.values(params.providerOptions ?? {})) as Record<string, unknown>, hosted),
    makesImages: makesImages(hosted),
  };
}

export function stored({ provider, modelId }: Model, params: Params): ModelRequest {
  const request = { provider, model: modelId, ...params, abortSignal: undefined, headers: undefined };
  const tools = params.tools?.map((it) => (it.type === "provider" ? withoutSecrets(it) : it));
  return pruned({ ...request, tools, providerOptions: withoutSecrets(params.providerOptions) }, false) as ModelRequest;
}

/** Without credentials, and without what is undefined, so that a setting that the SDK gains changes nothing. */
function pruned(value: unknown, isOptions: boolean): unknown {
  if (Array.isArray(value)) return value.map((it) => pruned(it, isOptions));
  if (typeof value !== "object" || value === null || Object.getPrototypeOf(value) !== Object.prototype) return value;
  const isProviders = "type" in value && value.type === "provider";
  return Object.fromEntries(
    Object.entries(value)
      .filter(([key, it]) => it !== undefined && !(isOptions && SECRET.test(key)))
      .map(([key, it]) => [key, pruned(it, isOptions || isProviders || key === "providerOptions")]),
  );
}

/** A reply, or as much as has come of one that was streamed. */
export type Said = Pick<Reply, "content"> & Partial<Pick<Reply, "finishReason" | "usage" | "response">>;

/** Has a reply charged and recorded. Throws `IncompleteReply` if it must not be used. */
export function report(model: Model, params: Params, reply: Said, streamed: boolean): void {
  const { content, finishReason, usage, response } = reply;
  const toolIds = new Map(params.tools?.map((it) => [it.name, it.type === "provider" ? it.id : it.name]));
  const hosted = content.flatMap((it) => (it.type === "tool-call" && it.providerExecuted ? it.toolName : []));
  const counted = {
    input: usage?.inputTokens.total,
    output: usage?.outputTokens.total,
    cache_read: usage?.inputTokens.cacheRead,
    cache_write: usage?.inputTokens.cacheWrite,
  };
  const neutral = {
    ...said(content),
    model: response?.modelId,
    // When a provider gives no reason, or its connection closes early, the SDK makes up "other".
    finish: finishReason?.raw ?? (finishReason?.unified === "other" ? undefined : finishReason?.unified),
    // Of an OpenAI response that has failed or was cancelled, the SDK says that it stopped as usual.
    response: isResponse(response?.body) ? response?.body : undefined,
    streamed,
    ...usageOf(
      counted,
      usage?.raw,
      hosted.map((it) => toolIds.get(it) ?? it),
    ),
  };
  const { model: name, provider } = listed(model);
  answered("neutral", { model: name, messages: params.prompt.flatMap(messagesIn) }, neutral, { provider });
}

export function isResponse(body: unknown): boolean {
  return (body as { object?: unknown } | null | undefined)?.object === "response";
}

type Message = Params["prompt"][number];
type Part = Reply["content"][number] | Exclude<Message["content"], string>[number];

function messagesIn({ role, content }: Message): object[] {
  if (typeof content === "string") return [{ role, text: content }];
  if (role !== "tool") return [{ role, ...said(content) }];
  return content.flatMap((it) => {
    if (it.type !== "tool-result") return [];
    const value = "value" in it.output ? it.output.value : it.output;
    return { role, tool_call_id: it.toolCallId, text: typeof value === "string" ? value : JSON.stringify(value) };
  });
}

function said(parts: readonly Part[]): object {
  return {
    text: parts.map((it) => (it.type === "text" ? it.text : it.type === "file" ? "[file]" : "")).join(""),
    tool_calls: parts.flatMap((it) =>
      it.type === "tool-call" && !it.providerExecuted
        ? { id: it.toolCallId, name: it.toolName, arguments: it.input }
        : [],
    ),
  };
}

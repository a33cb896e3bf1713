/** LangChain's requests and replies, as they are recorded and as the core wants to be told of them. */

import { AIMessage, type BaseMessage, ToolMessage } from "@langchain/core/messages";
import { acts, makesImages } from "../hosted.js";
import type { Request } from "../model-calls.js";
import { usageOf } from "../usage.js";
import type { Heard } from "./listener.js";

const ROLES: Record<string, string> = { human: "user", ai: "assistant" };
/** Where the integrations put the provider's reason for ending a reply. */
const REASONS = ["stop_reason", "stopReason", "done_reason", "finishReason", "finish_reason"];

/** What a message is known by. Its id is left out, as LangGraph draws that at random. */
export function essence(message: BaseMessage): unknown {
  const calls = AIMessage.isInstance(message) && message.tool_calls?.length ? message.tool_calls : undefined;
  const tool_calls = calls?.map(({ id, name, args }) => ({ id, name, args }));
  return JSON.parse(JSON.stringify({ role: message.type, content: message.content, tool_calls }));
}

/** `body` has an integration's own parameters, and `summary` the few that LangChain names alike for all. */
export function described(
  body: Record<string, unknown>,
  summary: { ls_model_name?: unknown; ls_max_tokens?: unknown },
): Request {
  const limit = body.max_output_tokens ?? body.max_completion_tokens ?? body.max_tokens ?? summary.ls_max_tokens;
  const model = summary.ls_model_name ?? body.model;
  return {
    model: typeof model === "string" ? model : undefined,
    maxOutputTokens: typeof limit === "number" && limit > 0 ? limit * Number(body.n ?? 1) : undefined,
    moreBytes: Buffer.byteLength(JSON.stringify([body.tools, body.response_format, body.text])),
    acts: acts(body, body.tools),
    makesImages: makesImages(body.tools),
  };
}

export function neutralRequest({ model }: Request, messages: readonly BaseMessage[]): object {
  const neutral = (it: BaseMessage): object => ({
    role: ROLES[it.type] ?? it.type,
    text: it.text,
    ...(ToolMessage.isInstance(it) && { tool_call_id: it.tool_call_id }),
    ...(AIMessage.isInstance(it) && { tool_calls: callsIn(it) }),
  });
  return { model, messages: messages.map(neutral) };
}

function callsIn({ tool_calls = [], invalid_tool_calls = [] }: AIMessage): object[] {
  return [...tool_calls, ...invalid_tool_calls].map(({ id = "", name = "", args }) => ({ id, name, arguments: args }));
}

export function neutralReply({ model }: Request, { generationInfo, wasStreamed, ...heard }: Heard): object {
  const message = (heard.message ?? new AIMessage(heard.text ?? "")) as AIMessage;
  const usage = message.usage_metadata;
  const about: Record<string, unknown> = { ...generationInfo, ...message.response_metadata };
  const counted = {
    input: usage?.input_tokens,
    output: usage?.output_tokens,
    total: usage?.total_tokens,
    cache_read: usage?.input_token_details?.cache_read,
    cache_write: usage?.input_token_details?.cache_creation,
    input_audio: usage?.input_token_details?.audio,
    output_audio: usage?.output_token_details?.audio,
  };
  const hosted = message.contentBlocks.flatMap((it) => (it.type === "server_tool_call" ? String(it.name) : []));
  return {
    model: about.model_name ?? about.model,
    text: message.text,
    tool_calls: callsIn(message),
    finish: finishOf(about),
    response: { output: about.output },
    // The models that are made for tests have no name and no provider.
    streamed: wasStreamed === true && (model ?? about.model_provider) !== undefined,
    ...usageOf(counted, about.usage, hosted),
  };
}

function finishOf(about: Record<string, unknown>): string | undefined {
  // OpenAI ends a refusal as it ends an answer, and its Responses API gives a status in the place of a reason.
  if (about.normalized_finish_reason === "refusal") return "refusal";
  const given = [(about.incomplete_details as { reason?: unknown } | null)?.reason, ...REASONS.map((it) => about[it])];
  // Some providers give the reason in two chunks, and LangChain joins the chunks' texts.
  return given.find((it): it is string => typeof it === "string" && it !== "")?.replace(/^(.+)\1$/, "$1");
}

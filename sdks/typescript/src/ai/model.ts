/**
 * The middleware that makes each request to a model a step.
 *
 * A stream is read to its end inside the step, and the SDK gets the recorded parts, on the first execution as on a
 * replay. So no tool begins on a reply that a crash could still replace.
 */

import { APICallError, gateway, type LanguageModel, wrapLanguageModel } from "ai";
import { charge, type Recorder, recorder } from "../adapting.js";
import { context, type InAgent } from "../context.js";
import { Retry } from "../errors.js";
import { emit, spend } from "../executing.js";
import type { StepOptions } from "../step.js";
import { eitherSignal, recordable } from "./calls.js";
import { ceiling, listing, type Model, type ModelRequest, type Params, requestOf } from "./request.js";

export type ModelOptions = StepOptions<[request: ModelRequest]>;

type Reply = Awaited<ReturnType<Model["doGenerate"]>>;
type Part = Awaited<ReturnType<Model["doStream"]>>["stream"] extends ReadableStream<infer T> ? T : never;
type Trouble = Partial<APICallError>;

/** By default it retries what the SDK would, as often and as soon, and its own timeout too. */
export function modelRecorder(options: ModelOptions, retries = 2): Recorder {
  const fails = (error: unknown): boolean => !(error instanceof DOMException && error.name === "TimeoutError");
  return recorder("model", { step: { retries, backoff: 2000, fails, cost: ceiling, ...options } });
}

export function recordedModel(here: InAgent, record: Recorder, given: LanguageModel): Model {
  async function ask<T>(model: Model, params: Params, send: (params: Params, request: ModelRequest) => Promise<T>) {
    const request = requestOf(model, params);
    const work = () => send({ ...params, abortSignal: eitherSignal(params.abortSignal) }, request);
    // A stream's callbacks run in the context of whoever reads it.
    return context
      .run(here, record, request, work)
      .catch((error: unknown) => Promise.reject(rebuilt(error))) as Promise<T>;
  }
  return wrapLanguageModel({
    model: typeof given === "string" ? (globalThis.AI_SDK_DEFAULT_PROVIDER ?? gateway).languageModel(given) : given,
    middleware: {
      wrapGenerate: ({ model, params }) =>
        ask(model, params, async (sent, request) => recordable(here, await generate(model, sent, request))),
      wrapStream: ({ model, params }) =>
        ask(model, params, async (sent, request) => recordable(here, await stream(model, sent, request))).then(
          (parts) => ({ stream: ReadableStream.from(parts) }),
          // The SDK would only log a rejection, and the run would complete with the text so far.
          (error: unknown) => ({ stream: new ReadableStream({ pull: (it) => it.error(error) }) }),
        ),
    },
  });
}

async function generate(model: Model, params: Params, request: ModelRequest): Promise<Reply> {
  const reply = await model.doGenerate(params).then(undefined, refused);
  for (const part of reply.content) if (part.type === "text" && part.text) await emit(part.text);
  pay(request, reply.usage);
  const { id, timestamp, modelId } = reply.response ?? {};
  return { ...reply, request: undefined, response: { id, timestamp, modelId } };
}

async function stream(model: Model, params: Params, request: ModelRequest): Promise<Part[]> {
  const response = await model.doStream(params).then(undefined, refused);
  const parts: Part[] = [];
  try {
    for await (const part of response.stream) {
      if (part.type === "error") throw part.error;
      if (part.type === "text-delta" && part.delta) await emit(part.delta);
      if (part.type !== "ping") parts.push(part);
    }
  } catch (error) {
    throw params.abortSignal?.aborted ? stripped(error) : stripped(error, true);
  }
  const end = parts.findLast((it) => it.type === "finish");
  // When a connection closes early, providers make up an end, which has no reason and no usage.
  const isMadeUp = end?.finishReason.unified === "other" && !end.finishReason.raw && !end.usage.outputTokens.total;
  if (!end || isMadeUp) throw stripped("the model's reply was cut short", true);
  pay(request, end.usage);
  return parts;
}

/** If the provider does not say what was used, the ceiling stands. */
function pay(request: ModelRequest, { inputTokens: input, outputTokens: output }: Reply["usage"]): void {
  if (input.total === undefined && output.total === undefined) return;
  const listed = listing(request);
  charge(listed?.model ?? request.model, {
    provider: listed?.provider,
    inputTokens: input.total,
    outputTokens: output.total,
    cacheReadTokens: input.cacheRead,
    cacheWriteTokens: input.cacheWrite,
  });
}

/** A request that the provider turns down is not billed, so its ceiling is given back. */
function refused(error: unknown): never {
  if (((error as Trouble | undefined)?.statusCode ?? 0) >= 400) spend({ usd: 0, tokens: 0 });
  throw stripped(error);
}

/** What is recorded of an error. The provider's own has the request's URL and body, and the response's headers. */
function stripped(error: unknown, isPassing?: boolean): Error {
  const trouble = (typeof error === "object" && error ? error : { message: String(error) }) as Trouble;
  const { name = "Error", message = "the model's provider reported an error", statusCode, responseBody } = trouble;
  const { isRetryable = isPassing } = trouble;
  const bare = isRetryable ? new Retry(message, { after: pause(trouble) }) : new Error(message);
  return Object.assign(bare, { name, statusCode, responseBody, isRetryable });
}

/** The pause that the provider asks for, if it is under a minute. The gateway's errors have it in their cause. */
function pause({ responseHeaders, cause }: Trouble): number | undefined {
  const headers = responseHeaders ?? (cause as Trouble | undefined)?.responseHeaders ?? {};
  const ms = parseFloat(headers["retry-after-ms"] ?? "") || parseFloat(headers["retry-after"] ?? "") * 1000;
  return ms >= 0 && ms < 60_000 ? ms : undefined;
}

/** Its cause is the recorded error, by which a failed run finds the step to retry. */
function rebuilt(cause: unknown): unknown {
  if (!(cause instanceof Error)) return cause;
  const { message, statusCode, responseBody, isRetryable } = cause as Error & Trouble;
  if (isRetryable === undefined) return cause;
  return new APICallError({ message, url: "", requestBodyValues: {}, statusCode, responseBody, isRetryable, cause });
}

/**
 * The middleware that makes each request to a model a step, or an effect.
 *
 * A stream is read to its end inside the step, and the SDK gets the recorded parts, on the first execution as on a
 * replay. So no tool begins on a reply that a crash could still replace.
 */

import { createHash, randomUUID } from "node:crypto";
import { APICallError, gateway, type LanguageModel, wrapLanguageModel } from "ai";
import { context, type InAgent } from "../context.js";
import { IncompleteReply, Retry } from "../errors.js";
import { emit } from "../executing.js";
import { isEffect, ModelCalls, type ModelDeclaration } from "../model-calls.js";
import { eitherSignal, recordable } from "./calls.js";
import {
  described,
  isResponse,
  type Model,
  type ModelRequest,
  type Params,
  type Reply,
  report,
  stored,
} from "./request.js";

/** The options of a step, or else `"effect"` or `{ effect: options }`. */
export type ModelOptions = ModelDeclaration<ModelRequest>;

type Part = Awaited<ReturnType<Model["doStream"]>>["stream"] extends ReadableStream<infer T> ? T : never;
type Trouble = Partial<APICallError>;

/** The requests of one call of the SDK. */
export class Requests {
  readonly #calls: ModelCalls<ModelRequest>;
  #ids = { seed: "", count: 0 };

  /** By default a step retries what the SDK would, as often and as soon, and a timeout or a broken reply too. */
  constructor(options: ModelOptions, retries = 2) {
    const fails = (error: unknown): boolean =>
      !(error instanceof IncompleteReply || (error instanceof DOMException && error.name === "TimeoutError"));
    const areSteps = typeof options === "object" && options !== null && !("effect" in options);
    this.#calls = new ModelCalls("model", areSteps ? { retries, backoff: 2000, fails, ...options } : options);
  }

  /** In the place of the SDK's random ids, which get into its messages. These follow from the latest reply's. */
  readonly generateId = (): string =>
    createHash("sha256").update(`${this.#ids.seed} ${this.#ids.count++}`).digest("hex").slice(0, 24);

  get latestReply(): string {
    return this.#ids.seed;
  }

  /** `check` is called before each request. */
  model(here: InAgent, given: LanguageModel, check: () => void): Model {
    const ask = async <T>(model: Model, params: Params, send: (model: Model, params: Params) => Promise<T>) => {
      check();
      const work = async () =>
        recordable(here, await send(model, { ...params, abortSignal: eitherSignal(params.abortSignal) }));
      const call = () => this.#calls.call(stored(model, params), work, described(model, params));
      // A stream's callbacks run in the context of whoever reads it.
      return context.run(here, call).catch((error: unknown) => Promise.reject(rebuilt(error))) as Promise<T>;
    };
    const seed = (id = ""): void => void (this.#ids = { seed: id, count: 0 });
    return wrapLanguageModel({
      model: typeof given === "string" ? (globalThis.AI_SDK_DEFAULT_PROVIDER ?? gateway).languageModel(given) : given,
      middleware: {
        wrapGenerate: ({ model, params }) => ask(model, params, generate).then((it) => (seed(it.response?.id), it)),
        wrapStream: ({ model, params }) =>
          ask(model, params, stream).then(
            (parts) => (seed(responseIn(parts).id), { stream: ReadableStream.from(parts) }),
            // The SDK would only log a rejection, and the run would complete with the text so far.
            (error: unknown) => ({ stream: new ReadableStream({ pull: (it) => it.error(error) }) }),
          ),
      },
    });
  }
}

/** If the provider gives no id or time, the SDK would make up others on each replay. */
function stamped({ id = randomUUID(), timestamp = new Date(), modelId }: Reply["response"] = {}) {
  return { id, timestamp, modelId };
}

async function generate(model: Model, params: Params): Promise<Reply> {
  const reply = await model.doGenerate(params).then(undefined, refused);
  for (const part of reply.content) if (part.type === "text" && part.text) await emit(part.text);
  report(model, params, reply, false);
  return { ...reply, request: undefined, response: stamped(reply.response) };
}

async function stream(model: Model, params: Params): Promise<Part[]> {
  const response = await model.doStream({ ...params, includeRawChunks: true }).then(undefined, refused);
  const parts: Part[] = [];
  let body: unknown;
  try {
    for await (const part of response.stream) {
      if (part.type === "error") throw part.error;
      if (part.type === "text-delta" && part.delta) await emit(part.delta);
      const carried = part.type === "raw" && (part.rawValue as { response?: unknown } | null)?.response;
      if (isResponse(carried)) body = carried;
      if (part.type !== "ping" && (part.type !== "raw" || params.includeRawChunks)) parts.push(part);
    }
  } catch (error) {
    throw params.abortSignal?.aborted ? stripped(error) : stripped(error, true);
  }
  const content = parts.flatMap((it): Reply["content"] =>
    it.type === "text-delta" ? [{ type: "text", text: it.delta }] : it.type === "tool-call" ? [it] : [],
  );
  const [end, about] = [parts.findLast((it) => it.type === "finish"), responseIn(parts)];
  report(model, params, { ...end, content, response: { ...about, body } }, true);
  const position = parts[0]?.type === "stream-start" ? 1 : 0;
  return about.id && about.timestamp
    ? parts
    : parts.toSpliced(position, 0, { type: "response-metadata", ...stamped(about) });
}

function responseIn(parts: Part[]): NonNullable<Reply["response"]> {
  const given = parts.filter((it) => it.type === "response-metadata").reverse();
  const last = <K extends "id" | "timestamp" | "modelId">(key: K) => given.find((it) => it[key] != null)?.[key];
  return { id: last("id"), timestamp: last("timestamp"), modelId: last("modelId") };
}

function refused(error: unknown): never {
  throw stripped(error);
}

/** What is recorded of an error. The provider's own has the request's URL and body, and the response's headers. */
function stripped(error: unknown, isPassing?: boolean): Error {
  const trouble = (typeof error === "object" && error ? error : { message: String(error) }) as Trouble;
  const { name = "Error", message = "the model's provider reported an error", statusCode, responseBody } = trouble;
  const { isRetryable = isPassing } = trouble;
  // `Retry` says that nothing happened. A provider that acts may have done so before any error.
  const bare = isRetryable && !isEffect() ? new Retry(message, { after: pause(trouble) }) : new Error(message);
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

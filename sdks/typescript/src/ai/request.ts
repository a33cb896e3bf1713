/** What is stored of a request to a model, and what it may cost. */

import type { wrapLanguageModel } from "ai";
import { type Budget, price } from "../costs.js";
import { Invalid } from "../errors.js";

export type Model = ReturnType<typeof wrapLanguageModel>;
export type Params = Parameters<Model["doGenerate"]>[0];

/** The argument of a model's step. */
export interface ModelRequest extends Omit<Params, "abortSignal" | "headers"> {
  readonly provider: string;
  readonly model: string;
}

// What is reserved for the output of a request that sets no limit on it, and for an image.
const OUTPUT_TOKENS = 4096;
const IMAGE_TOKENS = 8192;

/** The names under which providers' options hold credentials. */
const SECRET = /^(byok|.*headers|.*api[-_]?key|authorization.*)$/i;

export function requestOf({ provider, modelId }: Model, params: Params): ModelRequest {
  const options = Object.values(params.providerOptions ?? {});
  const connects = params.tools?.some((it) => it.type === "provider" && /\.mcp/.test(it.id));
  if (connects || options.some((it) => it?.mcpServers || it?.background)) {
    throw new Invalid(
      "a request with the provider's own MCP connectors, or in the background, is not safe to repeat; make it in an effect, without durable",
    );
  }
  const request = { provider, model: modelId, ...params, abortSignal: undefined, headers: undefined };
  return pruned(request, false) as ModelRequest;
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

/** The names under which the model has a price. The gateway's are as in "openai/gpt-4o". */
export function listing({ provider, model }: ModelRequest): { model: string; provider?: string } | undefined {
  const names = [{ model, provider: provider.split(".")[0] }, { model }, { model: model.replace(/^[^/]*\//, "") }];
  return names.find((it) => {
    try {
      return price(it.model, { provider: it.provider });
    } catch {
      return false;
    }
  });
}

/** The most that a request may cost. No token of text is shorter than a byte. */
export function ceiling(request: ModelRequest): Budget {
  const [inputTokens, outputTokens] = [size(request), request.maxOutputTokens ?? OUTPUT_TOKENS];
  const listed = listing(request);
  const usd = listed && price(listed.model, { provider: listed.provider, inputTokens, outputTokens }).usd;
  return { usd, tokens: inputTokens + outputTokens };
}

function size(value: unknown): number {
  if (value instanceof Uint8Array) return value.length;
  if (typeof value !== "object" || value === null) return Buffer.byteLength(String(value)) + 1;
  if ("mediaType" in value && /^image\b/.test(String(value.mediaType))) return IMAGE_TOKENS;
  const parts: unknown[] = Array.isArray(value) ? value : Object.entries(value).flat();
  return parts.reduce((sum: number, it) => sum + size(it), 0);
}

/**
 * Requests in which the provider itself acts on the world, and the secrets that let it.
 *
 * LangChain spells their fields as the providers' APIs do, and the AI SDK in camel case. Both are read here.
 */

import { isPlainObject } from "./values.js";

const HIDDEN = "[not stored]";

function field(part: Record<string, unknown>, name: string): unknown {
  const value = part[name] ?? part[name.replace(/_(.)/g, (_, letter: string) => letter.toUpperCase())];
  return Array.isArray(value) && value.length === 0 ? undefined : value;
}

function objectsIn(value: unknown): Record<string, unknown>[] {
  if (Array.isArray(value)) return value.flatMap(objectsIn);
  return isPlainObject(value) ? [value, ...Object.values(value).flatMap(objectsIn)] : [];
}

/** What makes the provider act, if anything does, among a request's `options` and the `tools` that are its own. */
export function acts(options: Record<string, unknown>, tools: unknown): string | undefined {
  if (field(options, "mcp_servers")) return "a hosted MCP server";
  for (const part of objectsIn(tools)) {
    if (part.type === "mcp" || (part.type === "provider" && /\.mcp/.test(String(part.id)))) {
      const label = field(isPlainObject(part.args) ? part.args : part, "server_label");
      return typeof label === "string" ? `the hosted MCP server ${label}` : "a hosted MCP server";
    }
    if (part.type === "allowlist" && field(part, "domain_secrets")) {
      return "a hosted container that holds secrets for other sites";
    }
  }
  if (options.background) return "a response in the background";
  return options.conversation ? "a conversation that the provider keeps" : undefined;
}

export function makesImages(tools: unknown): boolean {
  return objectsIn(tools).some((it) => /image_generation$/.test(String(it.type === "provider" ? it.id : it.type)));
}

/** A copy without what lets the provider into other servers. Of an address it keeps the host, as a path may hold a key. */
export function withoutSecrets<T>(value: T, isServer = false): T {
  if (Array.isArray(value)) return value.map((it: unknown) => withoutSecrets(it, isServer)) as T;
  if (!isPlainObject(value)) return value;
  isServer ||= field(value, "server_label") !== undefined || field(value, "server_url") !== undefined;
  const fields = Object.entries(value).map(([key, it]): [string, unknown] => {
    if (/^domain_?secrets$/i.test(key) || (isServer && /^(authorization.*|headers)$/.test(key))) return [key, HIDDEN];
    if (isServer && /url$/i.test(key) && typeof it === "string")
      return [key, URL.canParse(it) ? new URL(it).origin : HIDDEN];
    return [key, withoutSecrets(it, /^mcp_?servers$/i.test(key))];
  });
  return Object.fromEntries(fields) as T;
}

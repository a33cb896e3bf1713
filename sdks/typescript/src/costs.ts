/** Budgets, costs and prices. */

import { Invalid } from "./errors.js";
import { native } from "./native.js";
import { amount, millis, only, refuse, text } from "./options.js";

/** An amount of dollars. A string is exact. */
export type Dollars = number | string;

/** The most that may be spent. `calls` counts attempts at steps and effects, and `ms` the time that those execute for. */
export interface Budget {
  readonly usd?: Dollars;
  readonly tokens?: number;
  readonly calls?: number;
  readonly ms?: number;
}

/** What has been spent. */
export interface Cost {
  readonly usd: string;
  readonly tokens: number;
  readonly calls: number;
  readonly ms: number;
}

/** The tokens of a request. `inputTokens` includes those read from and written to a cache. */
export interface Tokens {
  readonly inputTokens?: number;
  readonly outputTokens?: number;
  readonly cacheReadTokens?: number;
  readonly cacheWriteTokens?: number;
  /** Needed if several serve the model. */
  readonly provider?: string;
}

export const TOKENS = ["inputTokens", "outputTokens", "cacheReadTokens", "cacheWriteTokens"] as const;
export const NOTHING: Cost = { usd: "0.00", tokens: 0, calls: 0, ms: 0 };

export function dollars(usd: Dollars): string {
  const exact = typeof usd === "number" ? usd.toFixed(12) : usd;
  const fits = typeof exact === "string" && /^\d{1,15}(\.\d{1,12})?$/.test(exact);
  return fits ? exact : refuse("usd", "an amount of dollars, and not negative", usd);
}

/** The engine's form of it. A bare amount is dollars. */
export function budgetText(given: Budget | Dollars): string {
  const parts = typeof given === "object" ? given : { usd: given };
  const { usd, tokens, calls, ms } = only("a budget or a cost", parts, ["usd", "tokens", "calls", "ms"]);
  const json = JSON.stringify({
    usd: usd === undefined ? undefined : dollars(usd),
    tokens: amount("tokens", tokens),
    calls: amount("calls", calls),
    ms: millis("ms", ms),
  });
  if (json === "{}") throw new Invalid("a budget or a cost needs usd, tokens, calls or ms");
  return json;
}

/** What a request to `model` costs. Throws `Invalid` if its price is not known. */
export function price(model: string, tokens: Tokens): Cost {
  only("price", tokens, [...TOKENS, "provider"]);
  const numbers = TOKENS.map((name) => amount(name, tokens[name] ?? 0));
  const usd = native.price(text("a model's name", model), tokens.provider, numbers);
  return { ...NOTHING, usd, tokens: (tokens.inputTokens ?? 0) + (tokens.outputTokens ?? 0) };
}

/** Dollars for a million tokens, or the model that another is priced `like`. Cached tokens cost as input by default. */
export type Price =
  | { readonly like: string }
  | {
      readonly input: Dollars;
      readonly output: Dollars;
      readonly cacheRead?: Dollars;
      readonly cacheWrite?: Dollars;
      readonly cacheWrite1h?: Dollars;
    };

const RATES = {
  input: "input",
  output: "output",
  cacheRead: "cache_read",
  cacheWrite: "cache_write",
  cacheWrite1h: "cache_write_1h",
};

/** Gives `model` a price in this process, in place of any published one. */
export function setPrice(model: string, price: Price): void {
  const given = only("a price", price as Record<string, Dollars | undefined>, ["like", ...Object.keys(RATES)]);
  const rates = Object.entries(RATES).flatMap(([name, key]) =>
    given[name] === undefined ? [] : [[key, Number(dollars(given[name]))]],
  );
  native.setPrice(text("a model's name", model), JSON.stringify({ ...Object.fromEntries(rates), like: given.like }));
}

/** Checking the options that users give, when they give them. */

import { inspect } from "node:util";
import { Invalid } from "./errors.js";

export function refuse(option: string, rule: string, given: unknown): never {
  throw new Invalid(`${option} must be ${rule}; it is ${inspect(given, { depth: 0, maxStringLength: 60 })}`);
}

export function millis(option: string, span: number | undefined, least = 0): number | undefined {
  if (span === undefined) return undefined;
  const fits = typeof span === "number" && span >= 0 && Math.ceil(span) >= least && span < 1e15;
  return fits ? Math.ceil(span) : refuse(option, `a number of milliseconds, ${least} or more`, span);
}

export function count<T extends number | undefined>(option: string, number: T, least = 0, most = 2 ** 31): T {
  const fits = number === undefined || (Number.isInteger(number) && number >= least && number < most);
  return fits ? number : refuse(option, `a whole number, ${least} or more`, number);
}

export function amount<T extends number | undefined>(option: string, number: T): T {
  return count(option, number, 0, Number.MAX_SAFE_INTEGER);
}

export function text(what: string, value: string): string {
  return typeof value === "string" && value.isWellFormed() ? value : refuse(what, "a well-formed string", value);
}

export function callable<T>(option: string, value: T): T {
  return typeof value === "function" ? value : refuse(option, "a function", value);
}

export function optionalSignal(signal: AbortSignal | undefined): AbortSignal | undefined {
  return signal === undefined || signal instanceof AbortSignal ? signal : refuse("signal", "an AbortSignal", signal);
}

export function choice<T>(option: string, value: T | undefined, choices: readonly [T, ...T[]]): T {
  if (value === undefined) return choices[0];
  return choices.includes(value) ? value : refuse(option, choices.map((it) => inspect(it)).join(" or "), value);
}

/** Refuses an option that is not among `names`. A misspelt one could lose an approval or a key. */
export function only<T extends object>(what: string, options: T, names: readonly (keyof T & string)[]): T {
  if (typeof options !== "object" || options === null) refuse(`the options of ${what}`, "an object", options);
  const unknown = Object.keys(options).find((name) => !(names as readonly string[]).includes(name));
  if (unknown !== undefined) throw new Invalid(`${what} has no option ${inspect(unknown)}; it has ${names.join(", ")}`);
  return options;
}

/** The store's searches: filters on values, and ranking by meaning. */

import { createHash } from "node:crypto";
import { isDeepStrictEqual } from "node:util";
import type { IndexConfig } from "@langchain/langgraph-checkpoint";
import { Invalid } from "../errors.js";
import { TEXTS_AT_ONCE } from "../memory.js";
import { refuse } from "../options.js";
import type { Stored } from "./namespaces.js";

// These are the limits of a search of memory, too.
const MOST_SEARCHED = 10_000;
const MOST_CACHED_NUMBERS = 32 << 20;

type Test = (value: unknown) => boolean;

const isObject = (it: unknown): it is Record<string, unknown> => typeof it === "object" && it !== null;
const isPlain = (it: unknown): it is Record<string, unknown> => isObject(it) && it.constructor === Object;
const field = (it: unknown, name: string): unknown => (isObject(it) && Object.hasOwn(it, name) ? it[name] : undefined);

function operator(name: string, operand: unknown): Test {
  const among = (all: unknown): Test => {
    if (!Array.isArray(all)) refuse(`a filter's ${name}`, "an array", all);
    return (value) => all.some((it) => isDeepStrictEqual(value, it));
  };
  const not =
    (test: Test): Test =>
    (value) =>
      !test(value);
  const ordered = (test: (value: number, bound: number) => boolean): Test => {
    if (Number.isNaN(Number(operand))) refuse(`a filter's ${name}`, "a number", operand);
    return (value) => value !== null && test(Number(value), Number(operand));
  };
  if (name === "$eq") return among([operand]);
  if (name === "$ne") return not(among([operand]));
  if (name === "$in") return among(operand);
  if (name === "$nin") return not(among(operand));
  if (name === "$gt") return ordered((value, bound) => value > bound);
  if (name === "$gte") return ordered((value, bound) => value >= bound);
  if (name === "$lt") return ordered((value, bound) => value < bound);
  if (name === "$lte") return ordered((value, bound) => value <= bound);
  throw new Invalid(`a filter cannot use ${name}; its operators are $eq, $ne, $gt, $gte, $lt, $lte, $in and $nin`);
}

function condition(wanted: unknown): Test {
  if (!isPlain(wanted)) return operator("$eq", wanted);
  if (!Object.keys(wanted).some((it) => it.startsWith("$"))) return filterOf(wanted);
  const tests = Object.entries(wanted).map(([name, operand]) => operator(name, operand));
  return (value) => tests.every((test) => test(value));
}

/** Refuses a condition that no value could be tested against, where it would otherwise just match nothing. */
export function filterOf(filter: Record<string, unknown>): Test {
  const tests = Object.entries(filter).map(([name, wanted]) => [name, condition(wanted)] as const);
  return (value) => isObject(value) && tests.every(([name, test]) => test(field(value, name)));
}

/** The parts of `value` at a path such as `pages[*].{title,text}`. LangGraph does not export its own function. */
function partsAt(value: unknown, path: string): unknown[] {
  let parts = [value];
  for (const step of path === "$" ? [] : (path.match(/\{[^}]*\}|\[[^\]]*\]|[^.[{]+/g) ?? [])) {
    const inside = step.slice(1, -1);
    parts = parts.filter(isObject).flatMap((part): unknown[] => {
      if (step.startsWith("{")) return inside.split(",").flatMap((it) => partsAt(part, it.trim()));
      if (!step.startsWith("[")) return step === "*" ? Object.values(part) : [field(part, step)];
      return !Array.isArray(part) ? [] : inside === "*" ? part : [part.at(Number(inside))];
    });
  }
  return parts.filter((it) => it != null);
}

/** The vector, scaled to a length of one. */
function unit(vector: Iterable<number> | undefined): Float32Array {
  const numbers = isObject(vector) && Symbol.iterator in vector ? [...vector] : [];
  if (numbers.length === 0 || !numbers.every(Number.isFinite)) {
    throw new Invalid("the embeddings must be an array of finite numbers for each text");
  }
  const length = Math.hypot(...numbers) || 1;
  return Float32Array.from(numbers, (it) => it / length);
}

/** Embeds each text when a search first needs it. The vectors are kept only in this process. */
export class Index {
  readonly #config: IndexConfig;
  readonly #cache = new Map<string, Float32Array>();

  constructor(config: IndexConfig) {
    if (typeof config.embeddings?.embedDocuments !== "function") {
      throw new Invalid("a store's index needs embeddings, such as new OpenAIEmbeddings()");
    }
    this.#config = config;
  }

  forget(): void {
    this.#cache.clear();
  }

  texts({ value, index }: Pick<Stored, "value" | "index">): string[] {
    const parts = ((index ?? this.#config.fields ?? ["$"]) || []).flatMap((path) => partsAt(value, path));
    try {
      return parts.map((it) => (typeof it === "string" ? it : JSON.stringify(it, null, 2)));
    } catch (error) {
      throw new Invalid(`the indexed fields of an item must be JSON (${(error as Error).message})`);
    }
  }

  /** For each item, the cosine similarity of the nearest of its texts, if it has any. */
  async scores(query: string, items: Stored[]): Promise<(number | null)[]> {
    const texts = items.map((it) => this.texts(it));
    const size = texts.filter((it) => it.length > 0).length;
    if (size > MOST_SEARCHED) {
      throw new Invalid(
        `a search compares at most ${MOST_SEARCHED} items, and this one has ${size}; give it a filter or a longer ` +
          "prefix, or keep such data in a vector database",
      );
    }
    if (size === 0) return items.map(() => null);
    const asked = unit(await this.#config.embeddings.embedQuery(query));
    const vectors = await this.#vectors([...new Set(texts.flat())], asked.length);
    const score = (text: string): number => vectors.get(text)!.reduce((sum, it, at) => sum + it * asked[at]!, 0);
    return texts.map((it) => (it.length > 0 ? Math.max(...it.map(score)) : null));
  }

  async #vectors(texts: string[], length: number): Promise<Map<string, Float32Array>> {
    const digest = (text: string): string => createHash("sha256").update(text).digest("base64");
    const vectors = new Map(texts.map((it) => [it, this.#cache.get(digest(it))]));
    const missing = texts.filter((it) => !vectors.get(it));
    for (let start = 0; start < missing.length; start += TEXTS_AT_ONCE) {
      const batch = missing.slice(start, start + TEXTS_AT_ONCE);
      const made = await this.#config.embeddings.embedDocuments([...batch]);
      if (made?.length !== batch.length) throw new Invalid(`the embeddings of ${batch.length} texts must be as many`);
      batch.forEach((text, at) => vectors.set(text, unit(made[at])));
    }
    if ([...vectors.values()].some((it) => it!.length !== length)) {
      throw new Invalid("the embeddings must all be of one length");
    }
    if ((this.#cache.size + missing.length) * length > MOST_CACHED_NUMBERS) this.#cache.clear();
    for (const [text, vector] of vectors) this.#cache.set(digest(text), vector!);
    return vectors as Map<string, Float32Array>;
  }
}

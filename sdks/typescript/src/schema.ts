/** Schemas of states, answers and signals, from any library that speaks Standard Schema. */

import type { StandardJSONSchemaV1, StandardSchemaV1 } from "@standard-schema/spec";
import { Invalid } from "./errors.js";
import { adoptAdded, noteAdded } from "./fields.js";
import { refuse } from "./options.js";
import type { Store } from "./store.js";
import { type Outline, read } from "./values.js";

/** A schema of Zod, Valibot or the like. */
export type Schema<T> = StandardSchemaV1<unknown, T>;

const converted = new WeakMap<object, string>();

/** The JSON Schema by which the engine checks what people give. It allows anything if the library offers none. */
export function jsonSchema(store: Store, schema: Schema<unknown> | undefined, what: string): string {
  if (schema === undefined) return "{}";
  if (!converted.has(checkedSchema(schema, what))) {
    const offered = (schema["~standard"] as Partial<StandardJSONSchemaV1.Props>).jsonSchema;
    try {
      // Zod would refuse a whole schema for one Date in it.
      const json = offered?.input({ target: "draft-2020-12", libraryOptions: { unrepresentable: "any" } });
      converted.set(schema, store.native.tagged(JSON.stringify(json ?? {})));
    } catch (error) {
      throw new Invalid(`${what} has no JSON Schema: ${String(error)}`, { cause: error });
    }
  }
  return converted.get(schema)!;
}

export function checkedSchema<T>(schema: Schema<T>, what: string): Schema<T> {
  const isStandard = typeof schema?.["~standard"]?.validate === "function";
  return isStandard ? schema : refuse(`the schema of ${what}`, "a Standard Schema", schema);
}

/** What `schema` makes of `value`, if it accepts that without any waiting. */
export function parseAtOnce(schema: Schema<unknown>, value: unknown): unknown {
  const result = schema["~standard"].validate(value);
  if (result instanceof Promise) return void result.catch(() => {});
  return result.issues ? undefined : result.value;
}

/**
 * The state that an outline encodes, with the defaults that `schema` has for its missing fields. Nothing else of what the
 * schema makes of it is used. Throws `Invalid` if the state does not fit.
 */
export async function completed(schema: Schema<unknown>, { text, histories }: Outline, what: string): Promise<unknown> {
  const state = read(text, histories);
  if (!adoptAdded(state, await validate(schema, read(text, histories), what))) return state;
  // A transform may add fields that the schema itself would not accept.
  return (await schema["~standard"].validate(state)).issues ? read(text, histories) : state;
}

/** What `schema` makes of a `value` that somebody has sent, which was recorded as `text`. */
export function validateGiven<T>(
  store: Store,
  schema: Schema<T> | undefined,
  value: unknown,
  text: string,
  what: string,
): Promise<T> {
  // The sender may have used types that the schema knows only by their plain form.
  return validate(schema, value, what).catch(() => validate(schema, store.plain(text), what));
}

/** What `schema` makes of `value`. Throws `Invalid`, with the path of the first fault. */
export async function validate<T>(schema: Schema<T> | undefined, value: unknown, what: string): Promise<T> {
  const result = schema ? await schema["~standard"].validate(value) : { value: value as T };
  if (!result.issues) {
    noteAdded(value, result.value);
    return result.value;
  }
  const [issue] = result.issues;
  const path = issue?.path?.map((it) => String(typeof it === "object" ? it.key : it)).join("/") ?? "";
  throw new Invalid(`${what} is invalid at /${path}: ${issue?.message}`.toWellFormed());
}

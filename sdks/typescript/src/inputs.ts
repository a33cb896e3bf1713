/**
 * Refusing a rule that reads a field which its tool does not have.
 *
 * With `approval: ({ amount }) => amount > 100` on a tool whose field is `cents`, nobody would ever be asked. The types
 * catch that, but not in JavaScript, nor where Node runs TypeScript unchecked, nor for an MCP tool.
 */

import { inAgent } from "./context.js";
import { isPlainObject } from "./values.js";

interface JsonSchema {
  readonly properties?: Record<string, JsonSchema | undefined>;
  readonly additionalProperties?: unknown;
  readonly patternProperties?: unknown;
  readonly items?: JsonSchema;
}

/** What JavaScript itself asks any object for. */
const PROBED = ["toJSON", "then"];

/** Calls `rule` with a view of `input`, and stops the run if it reads a field that neither that nor `schema` has. */
export function strictly<T>(what: string, input: unknown, schema: () => unknown, rule: (input: unknown) => T): T {
  const view = (value: unknown, { properties, items, ...more }: JsonSchema = {}): unknown => {
    if (Array.isArray(value) && items) return value.map((it) => view(it, items));
    if (!isPlainObject(value) || !properties) return value;
    const fields = Object.fromEntries(Object.entries(value).map(([key, it]) => [key, view(it, properties[key])]));
    if (more.additionalProperties || more.patternProperties) return fields;
    return new Proxy(fields, {
      get(_, key): unknown {
        if (typeof key === "symbol" || key in fields || key in properties || PROBED.includes(key)) {
          return Reflect.get(fields, key);
        }
        const known = Object.keys(properties).join(", ") || "none";
        return inAgent(what).drive.refuse(`${what} reads the field "${key}", which its input lacks; it has ${known}`);
      },
    });
  };
  return rule(view(input, known(schema)));
}

/** Some schemas cannot be put as JSON Schema. */
function known(schema: () => unknown): JsonSchema | undefined {
  try {
    return schema() as JsonSchema | undefined;
  } catch {
    return undefined;
  }
}

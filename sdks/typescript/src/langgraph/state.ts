/**
 * A graph's state as people see it, and as they change it.
 *
 * A checkpoint's values are in LangGraph's own format. So each checkpoint has a copy of them as plain JSON, which
 * `onceward show` prints. An edit changes that copy, and is then carried over to the real values.
 */

import { isDeepStrictEqual } from "node:util";
import { BaseMessage, type BaseMessageLike, coerceMessageLikeToMessage } from "@langchain/core/messages";
import { type Checkpoint, isDeltaSnapshot } from "@langchain/langgraph-checkpoint";

type Fields = Record<string, unknown>;

/** The channels that LangGraph keeps for itself, but for the two of them that hold a user's state. */
const INTERNAL = /^(?!__root__$|__previous__$)(__|branch:|join:|start:)/;

/** A delta channel is left out, as most checkpoints do not have its value. */
export function shown({ channel_values }: Checkpoint): Fields {
  const own = Object.entries(channel_values).filter(([name, it]) => !INTERNAL.test(name) && !isDeltaSnapshot(it));
  return plain(Object.fromEntries(own)) as Fields;
}

/** The new values of the channels in which `state` differs from what `checkpoint` shows. */
export function edited(checkpoint: Checkpoint, state: Fields): Fields {
  const changed = Object.entries(shown(checkpoint)).filter(
    ([name, before]) => Object.hasOwn(state, name) && !isDeepStrictEqual(state[name], before),
  );
  return Object.fromEntries(
    changed.map(([name]) => [name, rebuilt(checkpoint.channel_values[name], state[name], `/${name}`)]),
  );
}

const isObject = (value: unknown): value is Fields => typeof value === "object" && value !== null;
const isMessage = (value: unknown): value is BaseMessage => BaseMessage.isInstance(value);
const hasJson = (value: object): value is { toJSON(): unknown } => typeof (value as Fields).toJSON === "function";

function isOpaque(value: object): boolean {
  return ArrayBuffer.isView(value) || value instanceof Error || value instanceof RegExp;
}

function fieldsOf(value: object): [unknown, unknown][] {
  if (value instanceof Map) return [...(value as Map<unknown, unknown>)];
  const fields = Object.entries(value).filter(([, it]) => it !== undefined);
  if (!isMessage(value)) return fields;
  const says = ([name, it]: [string, unknown]) => !name.startsWith("lc_") && !(isObject(it) && !Object.keys(it).length);
  return Object.entries({ type: value.type, content: value.content, ...Object.fromEntries(fields.filter(says)) });
}

function plain(value: unknown): unknown {
  if (value == null || typeof value === "string" || typeof value === "boolean") return value ?? null;
  if (typeof value === "number") return Number.isFinite(value) ? value : String(value);
  if (!isObject(value)) return `<${typeof value}>`;
  if (Array.isArray(value) || value instanceof Set) return Array.from(value as Iterable<unknown>, plain);
  if (isOpaque(value)) return `<${value.constructor.name}>`;
  if (hasJson(value) && !isMessage(value)) return plain(value.toJSON());
  return Object.fromEntries(fieldsOf(value).map(([name, it]) => [String(name), plain(it)]));
}

/** `now` in the types that `old` has. Whatever is unchanged stays the same object. */
function rebuilt(old: unknown, now: unknown, path: string): unknown {
  if (isDeepStrictEqual(plain(old), now)) return old;
  if (!isObject(old) || now === null) return now;
  if (Array.isArray(old) && Array.isArray(now)) return items(old, now, path);
  if (old instanceof Set && Array.isArray(now)) return new Set(items([...(old as Set<unknown>)], now, path));
  if (!isObject(now) || isOpaque(old) || (hasJson(old) && !isMessage(old))) {
    throw new Error(`${path} is a ${old.constructor.name}, which cannot be changed in that way`);
  }
  if (isMessage(old) && now.type !== old.type) return coerceMessageLikeToMessage(now as BaseMessageLike);
  const before = new Map(fieldsOf(old).map((it) => [String(it[0]), it]));
  const fields = Object.entries(now).map(([name, it]): [unknown, unknown] => {
    const [key, value] = before.get(name) ?? [name, undefined];
    return [key, before.has(name) ? rebuilt(value, it, `${path}/${name}`) : it];
  });
  if (old instanceof Map) return new Map(fields);
  const object = Object.fromEntries(fields as [string, unknown][]);
  return isMessage(old) ? new (old.constructor as new (fields: Fields) => BaseMessage)(object) : object;
}

function items(old: unknown[], now: unknown[], path: string): unknown[] {
  const before = old.map(plain);
  const areMessages = old.length ? old.every(isMessage) : path === "/messages";
  return now.map((it, at) => {
    const same = isDeepStrictEqual(before[at], it) ? at : before.findIndex((other) => isDeepStrictEqual(other, it));
    if (same >= 0) return old[same];
    if (!areMessages) return old.length === now.length ? rebuilt(old[at], it, `${path}/${at}`) : it;
    const earlier = (old as BaseMessage[]).find(({ id }) => id && isObject(it) && id === it.id);
    return earlier ? rebuilt(earlier, it, `${path}/${at}`) : coerceMessageLikeToMessage(it as BaseMessageLike);
  });
}

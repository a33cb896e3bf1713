/** Waiting for people and for time. */

import { answer, perform } from "./call.js";
import { inAgent } from "./context.js";
import { refusal } from "./failures.js";
import { type Call, native } from "./native.js";
import { millis, only, refuse, text } from "./options.js";
import { jsonSchema, type Schema, validateGiven } from "./schema.js";

export interface WaitOptions<T> {
  /** What is given must fit this, and the agent gets what it makes of that. */
  readonly schema?: Schema<T>;
  /** After so many milliseconds, `Expired` is thrown. */
  readonly timeout?: number;
}

/** Asks a person, and returns their answer. */
export function ask<T = unknown>(name: string, question: unknown = null, options: WaitOptions<T> = {}): Promise<T> {
  return wait("question", name, question, options);
}

/** The same, with the reason that the person gave for the answer. */
export async function askWithReason<T>(
  name: string,
  question: unknown,
  options: WaitOptions<T>,
): Promise<{ answer: T; reason?: string }> {
  let reason: string | undefined;
  const answer = await wait("question", name, question, options, (given) => (reason = given));
  return { answer, reason };
}

/** Takes the oldest signal of this name that fits, waiting for one if need be. */
export function receive<T = unknown>(name: string, options: WaitOptions<T> = {}): Promise<T> {
  return wait("signal", name, null, options);
}

/** Waits for `span` milliseconds from when this was first called, or until a time, however many restarts that takes. */
export async function sleep(span: number | Date): Promise<void> {
  if (span instanceof Date) {
    if (Number.isNaN(span.getTime())) refuse("the time to sleep until", "a valid Date", span);
    const timeout = Math.max(span.getTime() - inAgent("sleep").drive.driver.now(), 0);
    await wait("timer", "sleep", { until: span }, { timeout });
  } else {
    const timeout = millis("the time to sleep", span) ?? refuse("the time to sleep", "given", span);
    await wait("timer", "sleep", { seconds: timeout / 1000 }, { timeout });
  }
}

async function wait<T>(
  kind: "question" | "signal" | "timer",
  name: string,
  subject: unknown,
  options: WaitOptions<T>,
  onReason?: (reason: string | undefined) => void,
): Promise<T> {
  const here = inAgent(`the ${kind} ${text("a name", name)}`);
  const [{ store, driver }, what] = [here.drive, `the ${kind === "question" ? "answer to" : kind} ${name}`];
  const { schema, timeout } = only(`a ${kind}`, options, ["schema", "timeout"]);
  const deadline = timeout === undefined ? undefined : driver.now() + millis("timeout", timeout)!;
  const terms = new native.Terms({ kind, schema: jsonSchema(store, schema, what), deadline });
  const open = () => driver.call(here.place, terms, name, store.encode(subject, `the ${kind} ${name}`));
  const take = async (call: Call): Promise<T> => {
    for (let next = await call.start(); ;) {
      const given = answer(next.outcome!);
      onReason?.(next.outcome!.reason);
      try {
        return await validateGiven(store, schema, given, next.outcome!.result!, what);
      } catch (error) {
        next = await call.reject(refusal(error));
      }
    }
  };
  const isSleep = kind === "timer";
  return perform(here, open, take, {
    kind: "wait",
    name: isSleep ? "a sleep" : `the ${kind} ${name}`,
    isQuestion: kind === "question",
    span: isSleep ? timeout : undefined,
  });
}

/** Interrupts, as questions of the thread's run. */

import { isDeepStrictEqual } from "node:util";
import type { Interrupt } from "@langchain/langgraph";
import { Conflict, NotFound } from "../errors.js";
import { type Call, native, type Place } from "../native.js";
import { read } from "../values.js";
import type { Lease } from "./lease.js";
import type { Thread } from "./thread.js";

const NAME = "interrupt";
const INTERRUPT_ID = /^[0-9a-f]{32}$/;

/** Those that are asked under one lease. */
export class Questions {
  readonly #open = new Map<string, Call>();
  readonly #answered = new Set<string>();

  constructor(
    readonly lease: Lease,
    readonly turn: Place,
  ) {}

  /** Asks about each interrupt, and returns the new answers. With a `refusal`, it waits for others in their place. */
  async ask(interrupts: Map<string, Interrupt>, refusal?: string): Promise<Record<string, unknown> | undefined> {
    const answers = new Map<string, unknown>();
    for (const [id, interrupt] of interrupts) {
      if (this.#answered.has(id)) continue;
      const call = this.#open.get(id) ?? this.#call(id, interrupt);
      this.#open.set(id, call);
      let { outcome } = await call.post();
      if (outcome && refusal !== undefined) ({ outcome } = await call.reject(refusal));
      if (outcome?.result === undefined) continue;
      answers.set(id, read(outcome.result, outcome.histories));
      this.#answered.add(id);
    }
    return answers.size ? Object.fromEntries(answers) : undefined;
  }

  /** Takes back the answers that `ask` has returned for these interrupts, and waits for others in their place. */
  async reopen(interrupts: Map<string, Interrupt>, refusal: string): Promise<void> {
    for (const id of interrupts.keys()) if (this.#answered.delete(id)) await this.#open.get(id)!.reject(refusal);
  }

  #call(id: string, { value, response_schema = {} }: Interrupt<unknown>): Call {
    const tagged = (json: unknown): string => this.lease.drive.store.native.tagged(JSON.stringify(json));
    const terms = new native.Terms({ kind: "question", schema: tagged(response_schema) });
    // A strand each, as one that has been dealt with is not asked again.
    return this.lease.driver.call(this.turn.strand(`${NAME} ${id}`), terms, NAME, tagged({ id, value }));
  }
}

/** Why the graph refused an answer, if that is what `error` says. A Zod schema can be stricter than its JSON Schema. */
export function refusalIn(error: unknown): string | undefined {
  if (!(error instanceof Error)) return undefined;
  if (Symbol.for("langgraph.invalid_resume") in error) return error.message.slice(0, 1000).toWellFormed();
  return refusalIn(error instanceof AggregateError ? error.errors[0] : error.cause);
}

/** The thread's questions, by the ids of their interrupts. */
async function questionsOf(thread: Thread): Promise<Map<string | undefined, { seq: number; result?: unknown }>> {
  const { calls } = await thread.runtime.get(thread.id).snapshot();
  const asked = calls.filter((it) => it.kind === "question" && it.name === NAME);
  return new Map(asked.map((it) => [(it.args as Interrupt).id, it]));
}

/** A command's `resume`, which is given as anybody would give an answer, so that of several only one is taken. */
export interface Answers {
  readonly interrupts: string[];
  give(): Promise<void>;
}

/**
 * Finds the questions that `resume` means. A worker takes a thread as soon as it has an answer, so a caller gives
 * them only once it has the lease.
 */
export async function addressAnswers(thread: Thread, resume: unknown): Promise<Answers> {
  const [run, { store }, asked] = [
    thread.runtime.get(thread.id),
    await thread.runtime.host(),
    await questionsOf(thread),
  ];
  const waiting = [...asked].filter(([, it]) => !("result" in it)).map(([id]) => id);
  let answers: [string, unknown][] = Object.entries(typeof resume === "object" ? resume! : {});
  if (!answers.length || !answers.every(([id]) => INTERRUPT_ID.test(id))) {
    if (waiting.length > 1 || !asked.size) {
      const advice = waiting.length ? "give an object of answers by their ids" : "invoke it with null first";
      throw new Conflict(`thread ${thread.id} waits on ${waiting.length} interrupts; ${advice}`);
    }
    answers = [[(waiting[0] ?? [...asked.keys()].at(-1))!, resume]];
  }
  for (const [id] of answers) if (!asked.has(id)) throw new Conflict(`thread ${thread.id} has no interrupt ${id}`);
  const give = async (them: typeof answers): Promise<void> => {
    for (const [id, value] of them) {
      try {
        await run.answer(`question-${asked.get(id)!.seq}`, value);
      } catch (error) {
        if (!(error instanceof Conflict || error instanceof NotFound)) throw error;
        // The same answer again is a resume.
        const given = (await questionsOf(thread)).get(id)?.result;
        if (!isDeepStrictEqual(given, store.plain(store.encode(value, "the answer")))) throw error;
      }
    }
  };
  await give(answers.filter(([id]) => !waiting.includes(id)));
  return { interrupts: answers.map(([id]) => id), give: () => give(answers) };
}

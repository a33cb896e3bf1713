/** Signed intent: records, and their contracts. */

import { refuseInAgent } from "./context.js";
import { millis, only } from "./options.js";
import type { Store } from "./store.js";
import { view } from "./views.js";

type Fields = { readonly [name: string]: unknown };

/** A record as it stood for its reader. The fields are those of the HTTP API, with times as RFC 3339 text. */
export interface IntentRecord {
  readonly id: string;
  readonly status: string;
  /** Give this to `accept`, `activate` or `reassign`, which is then refused if the record has changed since. */
  readonly revision: number;
  readonly message: string;
  readonly intent: string;
  readonly principal: string;
  readonly owner: string;
  readonly performer: string;
  readonly contract: string | null;
  readonly contractVersion: number | null;
  readonly gate: string;
  readonly criteria: unknown;
  readonly progress: Fields[];
  readonly completion: (Fields & { readonly seq: number }) | null;
  readonly verdict: Fields | null;
  readonly cancelRequest: Fields | null;
  readonly givenUp: Fields | null;
  readonly ref: string | null;
  readonly parent: string | null;
  readonly children: string[];
  readonly runs: string[];
  readonly created: string;
  readonly deadline: string | null;
  readonly stalled: boolean;
  readonly waitingOn: string[];
  readonly nextSteps: Fields[];
  readonly remaining: number;
}

/** One page of records. `remaining` counts all that wait for the reader, whatever the filter. */
export interface RecordPage {
  readonly items: IntentRecord[];
  readonly remaining: number;
  readonly stalled: number;
  readonly nextCursor: string | null;
}

export interface DeclareOptions {
  readonly contract?: string;
  readonly criteria?: unknown;
  readonly performer?: string;
  readonly parent?: string;
  /** Declaring the same one again returns the same record. */
  readonly ref?: string;
  readonly deadline?: Date;
  /** In milliseconds. */
  readonly stallAfter?: number;
}

export interface RecordQuery {
  readonly actionable?: boolean;
  readonly status?: string;
  readonly stalled?: boolean;
  readonly parent?: string;
  readonly cursor?: string;
  readonly limit?: number;
}

/** The records of a store. Criteria, evidence and data are stored as plain JSON. */
export class Records {
  readonly #store: () => Promise<Store>;

  /** @internal */
  constructor(store: () => Promise<Store>) {
    this.#store = store;
  }

  async #send<T>(name: string, request: object): Promise<T> {
    const store = await this.#store();
    return store.send(name, store.json(request, "the request"));
  }

  async #act(record: string, verb: string, body: object = {}): Promise<IntentRecord> {
    refuseInAgent(`records.${verb}`);
    return view(await this.#send("act", { record, action: { [verb]: body } }));
  }

  /** Makes a record, of which the caller is the principal. */
  async declare(intent: string, options: DeclareOptions = {}): Promise<IntentRecord> {
    const names = ["contract", "criteria", "performer", "parent", "ref", "deadline", "stallAfter"] as const;
    const { stallAfter, ...rest } = only("declare", options, names);
    if (rest.ref == null) refuseInAgent("records.declare", "give it a ref, or call it inside an effect");
    const stall = stallAfter === undefined ? undefined : Math.ceil(millis("stallAfter", stallAfter)! / 1000);
    return view(await this.#send("declare", { declaration: { intent, ...rest, stall_after_seconds: stall } }));
  }

  async get(id: string): Promise<IntentRecord> {
    return view(await this.#send("show_record", { record: id }));
  }

  /** Lists records. Those that wait for the caller come first. */
  async list(query: RecordQuery = {}): Promise<RecordPage> {
    const page = view<RecordPage>(await this.#send("list_records", { query }));
    return { ...page, items: view(page.items) };
  }

  /** Reads a page of a record's signed entries, as the HTTP API gives it. */
  entries(id: string, options: { start?: number } = {}): Promise<Fields> {
    return this.#send("record_entries", { record: id, from: options.start });
  }

  /** Publishes a contract, or a new version of one, written as for the HTTP API. */
  publish(contract: object): Promise<Fields> {
    return this.#send("publish", { contract });
  }

  /** Agrees to do the work. Give the `revision` that you read: once it has been amended, that is required. */
  accept(id: string, options: { revision?: number } = {}): Promise<IntentRecord> {
    return this.#act(id, "accept", options);
  }

  /** Refuses to do it. */
  decline(id: string, options: { reason?: string } = {}): Promise<IntentRecord> {
    return this.#act(id, "decline", options);
  }

  /** Lets the performer begin. Once somebody else has reassigned it, give the `revision` that you read. */
  activate(id: string, options: { revision?: number } = {}): Promise<IntentRecord> {
    return this.#act(id, "activate", options);
  }

  /** Notes how far the work has come. */
  progress(id: string, note: string, data?: unknown): Promise<IntentRecord> {
    return this.#act(id, "progress", { note, data });
  }

  /** Ties a run to the record, so that its rules can read what the run's effects returned. */
  tie(id: string, run: string): Promise<IntentRecord> {
    return this.#act(id, "tie", { run });
  }

  /** Reports the work done. If an `auto` gate's rules fail, the record comes back still `ACTIVE`. */
  completion(id: string, evidence: unknown = null): Promise<IntentRecord> {
    return this.#act(id, "completion", { evidence });
  }

  /** Judges the completion whose `seq` is given. */
  verdict(
    id: string,
    decision: "accept" | "revise" | "reject",
    options: { completion: number; reason?: string },
  ): Promise<IntentRecord> {
    return this.#act(id, "verdict", { decision, ...options });
  }

  /** Changes the criteria, before the work is accepted. */
  amend(id: string, criteria: unknown): Promise<IntentRecord> {
    return this.#act(id, "amend", { criteria });
  }

  /** Proposes the work to another performer. Once somebody else has, give the `revision` that you read. */
  reassign(id: string, performer: string, options: { reason?: string; revision?: number } = {}): Promise<IntentRecord> {
    return this.#act(id, "reassign", { performer, ...options });
  }

  /** Gives the work up, not completed. From the performer of another's record, this only asks the principal to. */
  cancel(id: string, reason: string): Promise<IntentRecord> {
    return this.#act(id, "cancel", { reason });
  }

  /** Refuses the performer's request to cancel. */
  keep(id: string, options: { reason?: string } = {}): Promise<IntentRecord> {
    return this.#act(id, "keep", options);
  }
}

/** One call of a step or an effect: executing its function, and asking its lookup, until there is an outcome. */

import { types } from "node:util";
import { answer, perform } from "./call.js";
import { Captured } from "./captured.js";
import { Carrier } from "./changes/carried.js";
import { context, type Drive, type InAgent, InCall } from "./context.js";
import { type Budget, budgetText, type Dollars } from "./costs.js";
import { countDown } from "./countdown.js";
import { markDefaults, unknownDefault, withDefaults } from "./defaults.js";
import { Expired, IncompleteReply, Invalid, Retry, Stopped } from "./errors.js";
import { encodeError, refusal } from "./failures.js";
import { markAdded } from "./fields.js";
import { dataOfThis, watch } from "./ignored.js";
import { Inner } from "./inner.js";
import { isApprovedTooLate } from "./late-approvals.js";
import { classes, distinct, type ErrorClass, type ErrorClasses, isErrorClass, Unidentified } from "./lineage.js";
import { hasRival, tick } from "./namesakes.js";
import { type Call, type Declared, native, type Next, type Op, type Outcome, type Terms } from "./native.js";
import { callable, count, millis, only, refuse, text } from "./options.js";
import { type Schema, validate } from "./schema.js";
import { signatureOf } from "./syntax.js";
import { afterTick, comesTrue } from "./tick.js";
import { holdsOpenTransaction } from "./transactions.js";
import type { Outline } from "./values.js";
import type { Open } from "./work.js";

/** A dependency. Once `failures` attempts in a row have thrown, its callers wait for `cooldown`, in all workers. */
export interface Breaker {
  readonly name: string;
  /** Five by default. */
  readonly failures?: number;
  /** Thirty seconds by default. */
  readonly cooldown?: number;
}

/** The key of an option that only adapters give: a function that describes the request being made of a model. */
export const REQUEST = Symbol("request");

/** What steps and effects declare alike. Durations are in milliseconds. */
export interface CallOptions<A extends unknown[]> {
  /** Attempts after the first: none for a step, and for an effect three, where they are safe. */
  readonly retries?: number;
  /** The first pause between attempts, which then doubles. Half a second by default. */
  readonly backoff?: number;
  /**
   * When `abortSignal()` aborts. A step is then left behind, and an effect, which gets a minute by default, is awaited.
   */
  readonly timeout?: number;
  /** Errors that end the call at once, and for an effect mean that nothing happened: classes, or a test. */
  readonly fails?: ErrorClasses | ((error: unknown) => boolean);
  /** Other classes that its errors are to be rebuilt as, so that `instanceof` finds them. */
  readonly errors?: ErrorClasses;
  /** The positions of arguments that are neither compared nor stored, such as a client or a credential. */
  readonly ignore?: readonly number[];
  /** The most that one attempt may cost, which is reserved first. */
  readonly cost?: Budget | Dollars | ((...args: A) => Budget | Dollars);
  /** The dependency that it uses, or that one's name. */
  readonly breaker?: Breaker | string;
  /**
   * How often it may be called with the same arguments, with no wait between, before its run is held. 100 by default.
   */
  readonly maxRepeats?: number;
  /** @internal */
  readonly [REQUEST]?: () => string;
}

export const CALL_OPTIONS = [
  "retries",
  "backoff",
  "timeout",
  "fails",
  "errors",
  "ignore",
  "cost",
  "breaker",
  "maxRepeats",
] as const;

/** Any function. Under this bound, a parameter with a default value gets the type of that value. */
export type Body = (...args: never[]) => unknown;

/** What a call of `F` comes to. */
export type Result<F extends Body> = Awaited<ReturnType<F>>;

/** What a lookup or a person can say about an effect in doubt. */
export type Finding<T = unknown> =
  { readonly happened: true; readonly result: T } | { readonly happened: false | undefined };

/** Marks an error after which a step is not worth a retry, and cannot be recorded as having returned. */
export class Unpriced extends Invalid {}

/** What only an effect declares, and its calls need. */
export interface Guards<A extends unknown[]> {
  readonly lookup?: ((key: string, ...args: A) => unknown) | undefined;
  readonly returns?: Schema<unknown> | undefined;
  /** Whether it has an approval, or a rule that may ask for one. */
  readonly mayAsk?: boolean;
}

/** A function, with what was declared about it. */
export class Definition<A extends unknown[]> {
  readonly errors: readonly ErrorClass[];
  readonly fails: (error: unknown) => boolean;
  readonly timeout: number | undefined;
  readonly isEffect: boolean;
  readonly defined = tick();
  readonly #captured: Captured;
  readonly #declared: Declared;
  readonly #terms: Terms;

  constructor(
    readonly name: string,
    readonly body: (...args: A) => unknown,
    readonly options: CallOptions<A>,
    declared: Declared,
    readonly guards: Guards<A> = {},
  ) {
    text("the name of a step or an effect", name);
    callable(`the body of ${name}`, body);
    this.#captured = new Captured(body);
    const { fails, cost, ignore = [], maxRepeats } = options;
    const isTest = typeof fails === "function" && !isErrorClass(fails);
    const failing = isTest ? [] : classes("fails", fails as ErrorClasses);
    this.fails = isTest ? fails : (error) => failing.some((it) => error instanceof it);
    this.errors = distinct(name, [...failing, ...classes("errors", options.errors)]);
    this.isEffect = declared.kind === "effect";
    if (!Array.isArray(ignore) || !ignore.every((it: number) => Number.isInteger(it) && it >= 0))
      refuse("ignore", "an array of positions", ignore);
    const breaker = typeof options.breaker === "string" ? { name: options.breaker } : options.breaker;
    if (breaker !== undefined) only("a breaker", breaker, ["name", "failures", "cooldown"]);
    this.#declared = {
      ...declared,
      retries: count("retries", options.retries),
      backoff: millis("backoff", options.backoff),
      timeout: millis("timeout", options.timeout, 1),
      cost: cost === undefined || typeof cost === "function" ? undefined : budgetText(cost),
      breaker: breaker && [
        text("a breaker's name", breaker.name),
        count("failures", breaker.failures ?? 5, 1),
        millis("cooldown", breaker.cooldown, 1) ?? 30_000,
      ],
      maxRepeats: maxRepeats === Infinity ? 0 : count("maxRepeats", maxRepeats, 1),
    };
    this.#terms = new native.Terms(this.#declared);
    this.timeout = this.#terms.timeout ?? this.#declared.timeout;
  }

  /** `receiver` is the object that it is called on, and `more` is what is declared about this call alone. */
  call(here: InAgent, receiver: unknown, args: A, more?: Partial<Declared>): Promise<unknown> {
    this.#captured.refuseChanges(here.drive, this.name, "return the value, and let the agent change the variable");
    const terms = this.#termsOf(receiver, args, more);
    const invocation = new Invocation(this, here, receiver, args);
    const { text, histories } = invocation.encoded;
    const open = (): Call => here.drive.driver.call(here.place, terms, this.name, text, histories);
    const kind = more?.approval ? "approval" : this.isEffect ? "effect" : "step";
    const about = { kind, name: this.name, args: invocation.compared } as const;
    return perform(here, open, (call, opened) => invocation.run(call, opened), about);
  }

  /** Reserves the cost of a call that is made inside another. */
  enter(receiver: unknown, args: A): Promise<Inner> {
    const outer = context.getStore() as InCall;
    const sent = this.options[REQUEST] && outer.drive.store.encode(args, `the arguments of ${this.name}`);
    return Inner.enter(outer, this.name, this.#termsOf(receiver, args), sent);
  }

  #termsOf(receiver: unknown, args: A, more?: Partial<Declared>): Terms {
    const { cost, [REQUEST]: request } = this.options;
    if (typeof cost === "function") {
      more = { ...more, cost: budgetText(cost.apply(receiver, withDefaults(this.body, args))) };
    }
    if (request) more = { ...more, request: request() };
    return more ? new native.Terms({ ...this.#declared, ...more }) : this.#terms;
  }
}

export function changedInPlace(name: string): string {
  return `an argument changed while ${name} ran, which would not happen on a replay; work on a copy of it`;
}

function changedUnderIgnore(name: string, usesThis: boolean): string {
  const where = usesThis ? "in `this` or in an ignored argument" : "in an ignored argument";
  return (
    `data ${where} changed while ${name} ran, which would not happen on a replay; return ` +
    `the change as its result or, if the agent never reads that data, let ${name} reach it by closure`
  );
}

function inTransaction(name: string): string {
  return (
    `${name} has a database connection whose transaction is open, so a wait or a crash could roll back what it ` +
    "writes after that was recorded as done; begin and commit the transaction inside one effect"
  );
}

/** Whether what `value` gives no longer has the outline `before`. */
export function hasChanged(here: InAgent, value: () => unknown, before: string): boolean {
  try {
    return here.drive.store.outline(value(), "").text !== before;
  } catch {
    return true;
  }
}

/** Stops the run for a fault in its code, unless the call has its outcome already, as it may in an older run. */
export async function refuseUnlessRecorded(drive: Drive, call: Call, why: string): Promise<void> {
  if (await call.hasOutcome()) return;
  drive.abort(new Invalid(why));
  throw new Stopped();
}

/** As `answer`, but the run diverges if the class of a recorded error is in doubt. */
export function answerOrDiverge(
  call: Call,
  outcome: Outcome,
  errors: readonly ErrorClass[] | undefined,
  drive: Drive,
  original?: unknown,
): unknown {
  try {
    return answer(outcome, errors, drive, original);
  } catch (error) {
    if (error instanceof Unidentified) return call.diverge(error.message);
    throw error;
  }
}

const QUOTED_CHARACTERS = 1000;

/** How long an open transaction is waited for, as it may be that of another effect on the same connection. */
const TRANSACTION_MS = 2000;

class Invocation<A extends unknown[]> {
  readonly encoded: Outline;
  /** The arguments without the ignored ones. */
  readonly compared: unknown[];
  readonly #ignored: unknown[];
  /** The object that it was called on, if the body uses that. */
  readonly #owner: unknown;
  /** A parameter that was left out, and whose default cannot be recorded. */
  #unknownDefault: string | undefined;
  #original: unknown;

  constructor(
    readonly definition: Definition<A>,
    readonly here: InAgent,
    readonly receiver: unknown,
    readonly args: A,
  ) {
    const { ignore = [] } = definition.options;
    this.#ignored = ignore.map((at) => args[at]);
    this.#owner = receiver !== undefined && signatureOf(definition.body).usesThis ? receiver : undefined;
    this.compared = args.map((it, at) => (ignore.includes(at) ? undefined : it));
    // So that a new optional parameter changes nothing.
    this.compared.length = this.compared.findLastIndex((it) => it !== undefined) + 1;
    try {
      this.encoded = here.drive.store.outline(this.#recorded(), `the arguments of ${definition.name}`);
    } catch (error) {
      throw new Invalid(
        `${refusal(error)}. An argument that is not data, such as a client, can be left out with ignore`,
      );
    }
  }

  /** The arguments as they go on record. An effect's include the defaults that it will take. */
  #recorded(): unknown[] {
    const [{ body, isEffect, options }, given] = [this.definition, markAdded(this.compared)];
    if (!isEffect) return given;
    const { args, unknown } = markDefaults(body, given, options.ignore);
    this.#unknownDefault = unknown;
    return args;
  }

  async run(call: Call, opened: Open): Promise<unknown> {
    const [{ drive }, { name, errors, guards }] = [this.here, this.definition];
    const fault = this.#fault();
    if (fault) await refuseUnlessRecorded(drive, call, fault);
    if (this.#isInTransaction() && !(await call.hasOutcome()) && !(await this.#transactionEnds())) {
      // The run stops first, so that the agent can do nothing with the error but roll the transaction back.
      const refused = new Invalid(inTransaction(name));
      drive.abort(refused);
      throw refused;
    }
    for (const it of this.#ignored) if (!types.isProxy(it) && it instanceof Carrier) await it.catchUp(call);
    let next = await call.start();
    while (!next.outcome) {
      if (next.warning) drive.host.log(next.warning);
      if (next.yields) await afterTick();
      next = await (next.warning || next.yields
        ? call.start()
        : next.lookup
          ? this.#lookUp(call, next.lookup)
          : this.#execute(call, next.key, opened));
    }
    const result = answerOrDiverge(call, next.outcome, errors, drive, this.#original);
    if (!next.byHand || !guards.returns || next.outcome.error) return result;
    // The engine has checked only what a JSON Schema can say.
    return validate(guards.returns, result, `the result that was given for ${name}`).catch((error: unknown) =>
      call.diverge(`${refusal(error)}; settle it again`),
    );
  }

  /** What in the program would let a deploy change the meaning of this call. */
  #fault(): string | undefined {
    const { name, body, defined, guards, isEffect } = this.definition;
    if (
      hasRival(this.here.place, `${isEffect} ${name} ${this.encoded.text}`, { body, defined, receiver: this.#owner })
    ) {
      return (
        `two functions or objects have made the call ${name} with the same arguments, so a deploy that reordered ` +
        "them would swap their results; give the one that was called later another name, or call it in a scope"
      );
    }
    if (!guards.mayAsk || !this.#unknownDefault) return undefined;
    return `${unknownDefault(name, this.#unknownDefault, "after its approval")}. If it is not data, list it in ignore`;
  }

  #isInTransaction(): boolean {
    return this.definition.isEffect && holdsOpenTransaction([...this.#ignored, this.#owner]);
  }

  #transactionEnds(): Promise<boolean> {
    return comesTrue(() => !this.#isInTransaction(), TRANSACTION_MS);
  }

  /** Calls `body` inside `where`. Unless it `mustEnd`, it is left behind when its signal aborts. */
  async #attempt(call: Call, where: InCall, body: () => unknown, mustEnd: boolean): Promise<unknown> {
    const { timeout } = this.definition;
    const undo: ((() => void) | undefined)[] = [];
    try {
      return await new Promise((resolve, reject) => {
        const abort = (reason: unknown): void => {
          where.controller.abort(reason);
          if (!mustEnd) reject(reason);
        };
        if (timeout !== undefined) {
          const late = (): void => abort(new DOMException(`there was no outcome within ${timeout} ms`, "TimeoutError"));
          undo.push(countDown(call, timeout, where.drive.host.log, late));
        }
        const cancellation = where.key === undefined ? this.here.cancellation : undefined;
        if (!mustEnd) {
          undo.push(cancellation?.listen(abort), where.drive.ending.listen(abort));
          if (cancellation?.given || where.drive.ending.given) return;
        }
        Promise.resolve(context.run(where, body)).then(resolve, reject);
      });
    } finally {
      where.isOver = true;
      undo.forEach((it) => it?.());
    }
  }

  async #execute(call: Call, key: string | undefined, opened: Open): Promise<Next> {
    const [{ drive }, { name, body }] = [this.here, this.definition];
    if (opened.kind === "approval" && (await isApprovedTooLate(this.here, opened))) {
      const late = new Expired(`${name} was approved after the agent had stopped waiting for it, so it was not made`);
      this.#original = undefined;
      return call.raised(encodeError(drive.store, late), true);
    }
    let [result, threw]: [unknown, boolean] = [undefined, false];
    this.#original = undefined;
    if (key !== undefined && this.#hasChanged()) {
      // What would be sent is not what was recorded, or approved.
      const refused = new Invalid(
        `an argument of ${name} changed after it was called, so it was not made; give it a copy`,
      );
      drive.abort(refused);
      return call.retry(encodeError(drive.store, refused), 0);
    }
    if (key !== undefined && call.isTooLateToSend()) {
      return call.retry(encodeError(drive.store, new Error("it was too late to send it")), 0);
    }
    const hasIgnoredChanged = watch(() => [...this.#ignored, ...dataOfThis(this.#owner, body)]);
    try {
      const where = new InCall(drive, name, key, call);
      result = await this.#attempt(call, where, () => body.apply(this.receiver, this.args), key !== undefined);
    } catch (error) {
      [this.#original, threw] = [error, true];
    }
    // A step that was cut short has not failed. The next drive executes it again.
    if (threw && key === undefined && drive.ending.given) throw new Stopped();
    const hasChanged = this.#hasChanged();
    const change = hasChanged ? changedInPlace(name) : hasIgnoredChanged() && changedUnderIgnore(name, !!this.#owner);
    if (change) {
      if (key === undefined && hasChanged) return call.unrecordable(change);
      if (key === undefined) {
        // Something else may have made the change, so this is no failure of the step for its agent to catch.
        drive.abort(new Invalid(change));
        throw new Stopped();
      }
      // It may have happened, so the agent must not take this for its failure, nor a retry send the change.
      drive.abort(new Invalid(change));
      // If the result were recorded, the next replay would go on without the change, and nobody would know.
      if (!threw) return call.unrecordable(`${change}. ${this.#quote(result)}`);
    }
    // It has begun a transaction and left it open, so whether it happens is not yet known.
    if (!threw && this.#isInTransaction() && !(await this.#transactionEnds())) {
      return call.raised(encodeError(drive.store, new Invalid(inTransaction(name))), false);
    }
    if (this.#original instanceof Unpriced && key === undefined) return call.unrecordable(this.#original.message);
    if (threw) return this.#threw(call, this.#original);
    let encoded;
    try {
      encoded = drive.store.outline(result, `the result of ${name}`);
    } catch (error) {
      return call.unrecordable(error instanceof Invalid ? error.message : `the result of ${name} cannot be read`);
    }
    return call.returned(encoded.text, encoded.histories);
  }

  /** An effect's result, for the person who has to give it. */
  #quote(result: unknown): string {
    try {
      const { store } = this.here.drive;
      return `It returned ${store.native.plain(store.encode(result, "Its result")).slice(0, QUOTED_CHARACTERS)}`;
    } catch (error) {
      return refusal(error);
    }
  }

  #hasChanged(): boolean {
    const canChange = this.compared.some((it) => typeof it === "object");
    return canChange && hasChanged(this.here, () => this.#recorded(), this.encoded.text);
  }

  /** Whether a model was cut off or refused, so that asking it again would pay for the same end. */
  #wouldEndAlike(error: unknown): boolean {
    const { isEffect, options } = this.definition;
    return !isEffect && REQUEST in options && error instanceof IncompleteReply && error.ending !== "broken";
  }

  #threw(call: Call, error: unknown): Op<Next> {
    const thrower = { listed: this.definition.errors, ignored: [...this.#ignored, this.#owner] };
    const failure = encodeError(this.here.drive.store, error, [], thrower);
    let [isDeclared, after]: [boolean, number | undefined] = [false, undefined];
    try {
      if (error instanceof Retry) after = millis("Retry's after", error.after);
      // Not merely truthy, as the promise of an async test would be.
      isDeclared = error instanceof Retry || this.#wouldEndAlike(error) || this.definition.fails(error) === true;
    } catch (trouble) {
      this.here.drive.host.log(`the error of ${this.definition.name} counts as undeclared`, trouble);
    }
    return isDeclared && error instanceof Retry ? call.retry(failure, after) : call.raised(failure, isDeclared);
  }

  async #lookUp(call: Call, key: string): Promise<Next> {
    const [{ drive }, { name, body, guards }] = [this.here, this.definition];
    let [isSure, result]: [boolean, string | undefined] = [false, undefined];
    try {
      const found = (await this.#attempt(
        call,
        new InCall(drive, name, key),
        () => guards.lookup?.call(this.receiver, key, ...withDefaults(body, this.args)),
        false,
      )) as Finding;
      if (typeof found !== "object" || found === null || !("happened" in found)) {
        refuse("its result", "happened(…), notHappened() or unknown()", found);
      }
      if (found.happened === true) result = drive.store.encode(found.result, "its result");
      isSure = found.happened === false;
    } catch (trouble) {
      if (drive.ending.given) throw new Stopped();
      drive.host.log(`the lookup of ${name} could not tell what happened`, trouble);
    }
    return call.lookedUp(isSure, result);
  }
}

/** The tools of a framework's agent: each call is recorded as it was declared, with what it changes in its context. */

import { type Declaration, kindOf, type Recorder, recorder } from "./adapting.js";
import { groupOf } from "./changes/backlog.js";
import { Changes, restore } from "./changes/call.js";
import { type Change, receiver } from "./changes/carried.js";
import { isLeftBehind } from "./changes/left-behind.js";
import { type Drive, inAgent, scope } from "./context.js";
import type { EffectOptions } from "./effect.js";
import { Invalid } from "./errors.js";
import { strictly } from "./inputs.js";
import type { StepOptions } from "./step.js";
import { Changed } from "./values.js";

export { bringBack, type Held, heldIn } from "./changes/earlier.js";
export { type Change, restore };

/**
 * How a tool is recorded. With "none" it is the agent's own code.
 *
 * The options' functions get the tool's input and then its context. An `undo` gets no context, as no agent runs then.
 */
export type ToolDeclaration<Input = unknown, Context = unknown, Result = unknown> =
  | "step"
  | "effect"
  | "none"
  | { readonly step: Omit<StepOptions<[input: Input, context: Context]>, "ignore"> }
  | {
      readonly effect: Omit<EffectOptions<[input: Input, context: Context], Result>, "ignore" | "undo"> & {
        readonly undo?: (result: Result, input: Input) => unknown;
      };
    };

/** `T`, unless that is `any`, of which a misspelt field would pass. */
export type Known<T> = 0 extends 1 & T ? unknown : T;

/** The name of the scope that a tool's call is recorded in. */
export function scopeOfCall(id: string): string {
  return `call ${id.slice(0, 100)}`.toWellFormed();
}

export interface ToolCall {
  readonly name: string;
  /** The model's. It keeps parallel calls with equal input apart, and may come again later. */
  readonly id: string;
  /** The recorded id of the reply that asked for it. A graph's step says as much. */
  readonly reply?: string;
  /** What is recorded of the input. */
  readonly recorded: unknown;
  /** The input as the tool gets it, and its JSON Schema. */
  readonly input: unknown;
  readonly schema: () => unknown;
  readonly context: unknown;
  /** Whether the framework wants a person's word. That counts only for a tool whose approval has terms. */
  readonly mustAsk?: boolean;
  /** How many tries of it have stopped to ask a person. Each has used up its business key without acting. */
  readonly interruptions?: number;
  /** Is told what the call has changed, for a framework that does not replay every call. */
  readonly keep?: (change: Change) => void;
}

/** The last argument of a tool's step or effect, from which its options' functions get theirs. */
class Calling extends Changes {
  readonly #call: ToolCall;

  constructor(call: ToolCall) {
    const here = inAgent(call.name);
    super(here, call.name, call.id, call.context, groupOf(here, call.reply ?? "", !!call.keep));
    this.#call = call;
  }

  get call(): ToolCall {
    return this.#call;
  }
}

/** Makes the arguments of a tool's `undo` from its recorded result and input. */
export type ForUndo = (name: string, result: unknown, input: unknown) => Promise<unknown[]> | unknown[];

export class Tools {
  readonly #declared: ReadonlyMap<string, Declaration>;
  readonly #recorders = new Map<string, Recorder>();

  constructor(declared: object = {}, forUndo: ForUndo = (_, ...given) => given) {
    this.#declared = new Map(Object.entries(declared).filter(([, it]) => it !== undefined));
    // Now, as an undo is found by its name before the agent starts.
    for (const [name, it] of this.#declared) {
      const undoArguments = (result: unknown, input: unknown) => forUndo(name, result, input);
      this.#recorders.set(name, recorder(name, withToolArguments(name, it), undoArguments));
    }
  }

  /** Refuses a declaration of a tool that is not among `names`. A misspelt one would lose its approval. */
  check(names: readonly string[]): void {
    const unknown = [...this.#declared.keys()].find((it) => !names.includes(it));
    if (unknown !== undefined)
      throw new Invalid(`the tool ${JSON.stringify(unknown)} is declared, and there is no such tool`);
  }

  kind(name: string): "step" | "effect" | "none" {
    return kindOf(name, this.#declared.get(name) ?? "effect")[0];
  }

  /** Whether the tool is an effect whose `approval` is an object. */
  hasTerms(name: string): boolean {
    const [, options] = kindOf(name, this.#declared.get(name) ?? "effect");
    return "approval" in options && typeof options.approval === "object";
  }

  /** Returns the tool's own result. `work` can `discard` what it has changed, if it is to be run again from its top. */
  async call(call: ToolCall, work: (discard: () => void) => unknown): Promise<unknown> {
    const [{ name, id, keep }, { drive }] = [call, inAgent(call.name)];
    const [kind, options] = kindOf(name, this.#declared.get(name) ?? "effect");
    const inScope = <T>(body: () => T): T => scope(scopeOfCall(id), body);
    // A replay runs it again, and so makes its changes again.
    if (kind === "none" && !keep) return inScope(() => work(() => {}));
    const record = this.#recorders.get(name) ?? recorder(name, "effect");
    this.#recorders.set(name, record);
    const changes = new Calling(call);
    const attempt = () => changes.attempt(() => work(() => changes.discard()), kind === "effect");
    let change: Change | undefined;
    try {
      if (kind === "none") {
        const result = await inScope(attempt).finally(() => (change = changes.change));
        return result instanceof Changed ? result.value : result;
      }
      const receive = (it: Change): void => void (change = it);
      return await receiver.run(receive, inScope, () => record(call.recorded, attempt, call.context, changes));
    } finally {
      const received = change;
      // Under a business key it may be another call's. The tool has then not run for this one, and has changed nothing.
      if (change && "once" in options && !isLeftBehind(drive, change)) {
        const isOwn =
          !changes.isFromAnotherTurn(change) &&
          (change.run === drive.driver.run ? change.call === `${name} ${id}` : await descends(drive, change.run));
        if (!isOwn) change = undefined;
      }
      changes.settle(change, received);
      // Another call's change is kept without its edits, so that a resume does not wait for them.
      if (received) keep?.(change ?? { ...received, edits: [] });
    }
  }
}

/** `declaration`, with functions that take what the step or the effect is called with. */
function withToolArguments(name: string, declaration: Declaration): Declaration {
  const [kind, options] = kindOf(name, declaration);
  if (kind === "none") return kind;
  const adapted: Record<string, unknown> = { ...options };
  const adapt = (option: string, declared: unknown): unknown => {
    if (typeof declared !== "function") return declared;
    const given = declared as (...args: unknown[]) => unknown;
    return (...args: unknown[]): unknown => {
      const calling = args.at(-1) as Calling;
      const { input, schema, context, interruptions } = calling.call;
      if (option === "lookup") return calling.lookUp(() => given(args[0], input, context));
      const value = strictly(`the ${option} of ${name}`, input, schema, (it) => given(it, context));
      const isNextKey = option === "once" && interruptions && typeof value === "string";
      return isNextKey ? `${value}, after interrupt ${interruptions}` : value;
    };
  };
  for (const option of ["once", "approval", "cost", "lookup"]) {
    if (option in adapted) adapted[option] = adapt(option, adapted[option]);
  }
  const terms = adapted.approval;
  if (typeof terms === "object" && terms !== null && "when" in terms) {
    const rule = terms.when === false ? () => false : adapt("approval", terms.when);
    if (typeof rule === "function") {
      const asks = rule as (...args: unknown[]) => unknown;
      adapted.approval = {
        ...terms,
        when: (...args: unknown[]) => (args.at(-1) as Calling).call.mustAsk || asks(...args),
      };
    }
  }
  return kind === "step" ? { step: adapted } : { effect: adapted };
}

/** Whether the run is `ancestor`, or a fork of it. */
async function descends({ store, driver }: Drive, ancestor: string): Promise<boolean> {
  let run: string | undefined = driver.run;
  while (run !== undefined && run !== ancestor) {
    const view: { forked_from: { run: string } | null } = await store.send("describe", { run, calls: 0 });
    run = view.forked_from?.run;
  }
  return run === ancestor;
}

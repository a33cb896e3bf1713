/**
 * The tools of one call of the SDK, and their approvals.
 *
 * The SDK decides approvals one after another, and then executes tools all at once. So a call that needs a person is
 * only noted at first, and its question is asked as it executes: all are open together, and hold up no other tool.
 */

import {
  asSchema,
  type GenericToolApprovalFunction,
  type ToolApprovalConfiguration,
  type ToolApprovalStatus,
  type ToolExecutionOptions,
  type ToolSet,
} from "ai";
import { recorder } from "../adapting.js";
import { Captured } from "../captured.js";
import { context, type InAgent, scope } from "../context.js";
import { askApproval, whyNotMade } from "../denials.js";
import { Denied, OncewardError } from "../errors.js";
import { scopeOfCall, type Tools } from "../tools.js";
import { eitherSignal, recordable, sendingOnce } from "./calls.js";

type Policy = ToolApprovalConfiguration<ToolSet, never> | undefined;
type Proposal = Parameters<GenericToolApprovalFunction<ToolSet, Record<string, unknown>, unknown>>[0];
type Options = ToolExecutionOptions<unknown>;
type Execute = (input: unknown, options: Options) => unknown;

const decide = recorder("approval policy", "step");

export class Toolbox {
  readonly recorded: ToolSet;
  readonly #here: InAgent;
  readonly #tools: Tools;
  readonly #latestReply: () => string;
  /** The calls that need a person's word, with the policy's reasons. */
  readonly #gated = new Map<string, string | undefined>();
  #fatal: Error | undefined;

  constructor(here: InAgent, tools: Tools, given: ToolSet, latestReply: () => string) {
    [this.#here, this.#tools, this.#latestReply] = [here, tools, latestReply];
    tools.check(Object.keys(given).filter((name) => given[name]?.execute));
    this.recorded = Object.fromEntries(Object.entries(given).map(([name, it]) => [name, this.#wrap(name, it)]));
  }

  /** The SDK makes words for the model of whatever a tool throws. `Cancelled` and the like must reach the agent. */
  rethrow(): void {
    if (this.#fatal) throw this.#fatal;
  }

  /** Takes the place of the SDK's `toolApproval`. */
  async approve(policy: Policy, proposal: Proposal): Promise<ToolApprovalStatus> {
    const { toolName: name, toolCallId: id } = proposal.toolCall;
    const [rule, input] = [ruleFor(policy, proposal), recordable<unknown>(this.#here, proposal.toolCall.input)];
    // A step, as a rule that changed its mind on a replay would go round a question that had been refused.
    const status = typeof rule === "function" ? await this.#within(id, () => decide({ name, input }, rule)) : rule;
    const { type, reason } = typeof status === "object" && status ? status : { type: status, reason: undefined };
    const execute = proposal.tools?.[name]?.execute;
    if (type !== "user-approval" || !execute || execute !== this.recorded[name]?.execute) return status;
    this.#gated.set(this.#key(name, id, input), reason);
    return "not-applicable";
  }

  #wrap(name: string, tool: ToolSet[string]): ToolSet[string] {
    if (!tool.execute) return tool;
    if (this.#tools.kind(name) !== "none") {
      const remedy = "return the value, or keep the data in the tool's context";
      new Captured(tool.execute).refuseChanges(this.#here.drive, `the tool ${name}`, remedy);
    }
    const execute: Execute = (input, options) =>
      this.#execute(name, tool, input, options).catch((error: unknown) => {
        const told = whyNotMade(error);
        if (error instanceof Denied) throw new Denied(told);
        if (error instanceof OncewardError && told === undefined) this.#fatal ??= error;
        throw error;
      });
    return { ...tool, execute };
  }

  async #execute(name: string, tool: ToolSet[string], given: unknown, options: Options): Promise<unknown> {
    this.rethrow();
    const [id, input] = [options.toolCallId, recordable(this.#here, given)];
    const [key, schema] = [this.#key(name, id, input), await asSchema(tool.inputSchema).jsonSchema];
    // A plain question would have none of the terms that the effect declares, so the effect asks in its place.
    const mustAsk = this.#gated.has(key);
    if (mustAsk && !this.#tools.hasTerms(name)) {
      const reason = this.#gated.get(key);
      const question = { arguments: input, ...(reason && { reason }) };
      await this.#within(id, () => askApproval(name, question));
    }
    const work = async (): Promise<unknown> => {
      const signal = eitherSignal(options.abortSignal);
      const isMcpEffect = tool.metadata?.toolName !== undefined && this.#tools.kind(name) === "effect";
      const abortSignal = isMcpEffect ? sendingOnce(name, signal!) : signal;
      return recordable(this.#here, await last((tool.execute as Execute)(given, { ...options, abortSignal })));
    };
    const call = { name, id, recorded: input, input: given, schema: () => schema, context: options.context, mustAsk };
    return context.run(this.#here, () => this.#tools.call({ ...call, reply: this.#latestReply() }, work));
  }

  #key(name: string, id: string, input: unknown): string {
    return this.#here.drive.store.encode([name, id, input], `the call of ${name}`);
  }

  #within<T>(id: string, body: () => T): T {
    return context.run(this.#here, () => scope(scopeOfCall(id), body));
  }
}

/** What the SDK would go by: the policy for all tools, else the one for this tool, else the tool's `needsApproval`. */
function ruleFor(policy: Policy, proposal: Proposal): ToolApprovalStatus | (() => Promise<ToolApprovalStatus>) {
  if (typeof policy === "function") return async () => policy(proposal as Parameters<typeof policy>[0]);
  const { toolCall, messages, toolsContext, runtimeContext } = proposal;
  const [{ toolName: name, toolCallId }, input] = [toolCall, toolCall.input as never];
  const [own, tool] = [policy && Object.hasOwn(policy, name) ? policy[name] : undefined, proposal.tools?.[name]];
  const toolContext = async (): Promise<never> => {
    const checked = tool?.contextSchema && (await asSchema(tool.contextSchema).validate?.(toolsContext?.[name]));
    if (checked && !checked.success) throw checked.error;
    return (checked ? checked.value : toolsContext?.[name]) as never;
  };
  if (typeof own === "function") {
    const options = { toolCallId, messages, runtimeContext: runtimeContext as never };
    return async () => own(input, { ...options, toolContext: await toolContext() });
  }
  const needs = tool?.needsApproval;
  if (own || typeof needs !== "function") return own ?? (needs ? "user-approval" : undefined);
  // A rule that has forgotten to answer must not let the call through.
  return async () =>
    (await needs(input, { toolCallId, messages, context: await toolContext() })) === false
      ? undefined
      : "user-approval";
}

/** A tool may yield preliminary results, of which the last is its result. */
async function last(output: unknown): Promise<unknown> {
  if (typeof output !== "object" || output === null || !(Symbol.asyncIterator in output)) return output;
  let latest;
  for await (latest of output as AsyncIterable<unknown>);
  return latest;
}

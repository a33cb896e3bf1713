/** Calls of LangChain's tools, whether an agent's middleware or a `ToolNode` makes them. */

import { isDeepStrictEqual } from "node:util";
import { type ToolCall, ToolMessage } from "@langchain/core/messages";
import type { RunnableConfig } from "@langchain/core/runnables";
import type { DynamicStructuredTool, StructuredTool } from "@langchain/core/tools";
import { toJsonSchema, Validator } from "@langchain/core/utils/json_schema";
import { interopSafeParseAsync, isInteropZodSchema } from "@langchain/core/utils/types";
import { type Command, isGraphBubbleUp, isParentCommand, ParentCommand } from "@langchain/langgraph";
import type { ToolNode } from "@langchain/langgraph/prebuilt";
import { context, InCall } from "../context.js";
import { whyNotMade } from "../denials.js";
import { OncewardError } from "../errors.js";
import { type Known, type ToolDeclaration, Tools } from "../tools.js";
import { revived, written } from "./commands.js";
import { keeper } from "./contexts.js";
import { admitting } from "./guard.js";
import { failRun } from "./lease.js";
import { copyOf } from "./models.js";

type NameOf<T> = T extends { name: infer Name extends string } ? Name : string;
/* eslint-disable @typescript-eslint/no-explicit-any -- They match whatever the tool has there. */
type InputOf<T> =
  T extends DynamicStructuredTool<any, infer Input, any, any, any>
    ? Input
    : T extends StructuredTool<any, infer Input, any, any, any>
      ? Input
      : unknown;
/* eslint-enable */

/** By the tools' names. One that is left out is an effect. A tool's result is the content of its message. */
export type ToolDeclarations<Tools extends readonly object[] = object[], Context = unknown> = {
  readonly [T in Tools[number] as NameOf<T>]?: ToolDeclaration<
    string extends NameOf<T> ? unknown : Known<InputOf<T>>,
    Context
  >;
};

export interface AnyTool {
  name: string;
  schema?: unknown;
  invoke(call: ToolCall, config: RunnableConfig & { context?: unknown }): unknown;
  [other: string]: unknown;
}

type Outcome = ToolMessage | Command;

/** Marks a tool's recorded result that is not simply its text. */
const OURS = "onceward.langgraph";
type Marked = { [OURS]?: "returned" | "raised" | "interrupted"; value?: unknown };

export class Toolbox {
  readonly #tools: Tools;
  #known: Map<string, AnyTool> | undefined;

  constructor(declared: object | undefined) {
    this.#tools = new Tools(declared, async (name, result, args) => {
      const outcome = (result as Marked | undefined)?.[OURS] ? await revived((result as Marked).value ?? {}) : result;
      const input = await parsed(this.#known?.get(name)?.schema, args);
      return [ToolMessage.isInstance(outcome) ? outcome.content : outcome, input ? input.value : args];
    });
  }

  /** Refuses a declaration of a tool that is not among `all`. Only once, as middleware may hide some from a model. */
  check(all: readonly object[]): void {
    if (this.#known) return;
    const known = new Map((all as AnyTool[]).map((it) => [it.name, it]));
    this.#tools.check([...known.keys()]);
    this.#known = known;
  }

  /** A tool that calls `interrupt()` has returned, as far as the journal goes. Its next try is another call. */
  async call(tool: AnyTool, call: ToolCall, given: unknown, run: (tool: AnyTool) => unknown): Promise<Outcome> {
    const { name, id = "", args } = call;
    const input = await parsed(tool.schema, args);
    // LangChain finds that the arguments do not fit too, and tells the model. So no approval or key is used up.
    if (!input) return run(tool) as Promise<Outcome>;
    const message = (content: string, status: "success" | "error") =>
      new ToolMessage({ content, name, tool_call_id: id, status });
    let interrupt: unknown;
    const work = async (discard: () => void): Promise<Marked | string> => {
      try {
        const outcome = (await admitting(() => run(guarded(tool, call)))) as Outcome;
        return plainText(outcome) ?? { [OURS]: "returned", value: await written(outcome) };
      } catch (error) {
        if (isParentCommand(error)) return { [OURS]: "raised", value: await written(error.command) };
        if (!isGraphBubbleUp(error)) throw error;
        interrupt = error;
        discard();
        return { [OURS]: "interrupted" };
      }
    };
    const schema = () => toJsonSchema(tool.schema as never);
    const described = { name, id, recorded: args, input: input.value, schema, context: given, keep: keeper(name) };
    for (let interruptions = 0; ; interruptions++) {
      let recorded;
      try {
        recorded = await this.#tools.call({ ...described, interruptions }, work);
      } catch (error) {
        const told = whyNotMade(error);
        if (told !== undefined) return message(told, "error");
        throw error;
      }
      if (interrupt) throw interrupt;
      if (typeof recorded === "string") return message(recorded, "success");
      // A person or a lookup may have given any result.
      const { [OURS]: how, value } = (recorded ?? {}) as Marked;
      if (how === undefined) return message(JSON.stringify(recorded ?? null), "success");
      if (how === "raised") throw new ParentCommand((await revived(value)) as Command);
      if (how !== "returned") continue;
      // Under a business key it may have been the answer to another call.
      const outcome = (await revived(value)) as Outcome;
      return ToolMessage.isInstance(outcome) ? new ToolMessage({ ...outcome, tool_call_id: id }) : outcome;
    }
  }
}

/** The input as the tool will get it, with its defaults. Nothing, if the arguments do not fit. */
async function parsed(schema: unknown, args: unknown): Promise<{ value: unknown } | undefined> {
  if (!isInteropZodSchema(schema)) {
    return !schema || new Validator(structuredClone(schema)).validate(args).valid ? { value: args } : undefined;
  }
  const result = await interopSafeParseAsync(schema, args);
  return result.success ? { value: result.data } : undefined;
}

/** The text of a tool's outcome, if that is all there is to it but the `versions` that LangChain stamps on each. */
function plainText(outcome: Outcome): string | undefined {
  if (!ToolMessage.isInstance(outcome) || outcome.status === "error" || outcome.artifact !== undefined)
    return undefined;
  const extras = Object.keys({ ...outcome.metadata, ...outcome.additional_kwargs, ...outcome.response_metadata });
  const isBare = !outcome.id && extras.every((it) => it === "versions");
  return isBare && typeof outcome.content === "string" ? outcome.content : undefined;
}

/**
 * The tool for one attempt. It runs once, and only with the recorded arguments, whatever middleware comes after ours.
 *
 * LangChain leaves a tool behind when its signal aborts, as it does when another task fails. An effect must be awaited,
 * so it gets a signal that never does.
 */
function guarded(tool: AnyTool, { name, args }: ToolCall): AnyTool {
  const where = context.getStore();
  if (!(where instanceof InCall)) return tool;
  const { signal } = where.key === undefined ? where.controller : new AbortController();
  let calls = 0;
  const invoke: AnyTool["invoke"] = (call, config) => {
    if (calls++ || !isDeepStrictEqual(call.args, args)) {
      where.drive.refuse(`a middleware repeated or changed a recorded call of ${name}; put oncewardMiddleware last`);
    }
    return tool.invoke(call, { ...config, signal });
  };
  return { name: tool.name, invoke };
}

export function recordedNode(node: ToolNode, declared: object | undefined): ToolNode {
  const toolbox = new Toolbox(declared);
  toolbox.check(node.tools);
  const tools = (node.tools as unknown as AnyTool[]).map((tool) => {
    const invoke: AnyTool["invoke"] = (call, config) =>
      toolbox
        .call(tool, call, config.context, (it) => it.invoke(call, config))
        .catch((error: unknown) => {
          if (error instanceof OncewardError && context.getStore()) return failRun(error);
          throw error;
        });
    return copyOf(tool, { invoke });
  });
  const copy: ToolNode = copyOf(node, { tools, func: (input: unknown, config: never) => copy["run"](input, config) });
  return copy;
}

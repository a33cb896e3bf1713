/**
 * The Vercel AI SDK on Onceward.
 *
 * The SDK's loop is the agent's own code, and a resume replays it. Only the settings of each call are changed:
 * `prepareStep` puts middleware on whichever model is chosen, tools are wrapped, and `toolApproval` is taken over.
 */

import { generateText, isStepCount, streamText, type Tool, ToolLoopAgent, type ToolSet } from "ai";
import { inAgent } from "../context.js";
import { Invalid } from "../errors.js";
import { only, refuse } from "../options.js";
import { type Known, type ToolDeclaration, Tools } from "../tools.js";
import { type ModelOptions, Requests } from "./model.js";
import { Toolbox } from "./tools.js";

export type { ToolDeclaration } from "../tools.js";
export type { ModelOptions } from "./model.js";
export type { ModelRequest } from "./request.js";

/** By the tools' names. One that is left out is an effect. */
export type ToolDeclarations<TOOLS extends ToolSet = ToolSet> = {
  readonly [NAME in keyof TOOLS]?: TOOLS[NAME] extends Tool<infer INPUT, infer OUTPUT, infer CONTEXT>
    ? ToolDeclaration<Known<INPUT>, Known<CONTEXT>, Known<OUTPUT>>
    : ToolDeclaration;
};

export interface DurableOptions<TOOLS extends ToolSet = ToolSet> {
  /** How each tool is recorded. One that is left out is an effect. */
  readonly tools?: ToolDeclarations<TOOLS>;
  /** How requests to the model are recorded. They are steps by default. */
  readonly model?: ModelOptions;
}

type Settings = Parameters<typeof generateText<ToolSet>>[0];
type Runner = typeof generateText | typeof streamText | Pick<ToolLoopAgent, "version">;

/**
 * Gives a `generateText`, a `streamText` or a `ToolLoopAgent` that is called inside an agent, and throws anywhere else.
 *
 * Requests to the model are steps, tools are effects unless declared otherwise, and approvals are questions. The two
 * functions get their tools later, so name those tools' type: `durable<typeof tools>(generateText, options)`.
 */
export function durable<TOOLS extends ToolSet = ToolSet>(
  runner: typeof generateText,
  options?: DurableOptions<NoInfer<TOOLS>>,
): typeof generateText;
export function durable<TOOLS extends ToolSet = ToolSet>(
  runner: typeof streamText,
  options?: DurableOptions<NoInfer<TOOLS>>,
): typeof streamText;
export function durable<T extends Runner>(
  runner: T,
  options?: DurableOptions<T extends { readonly tools: infer TOOLS extends ToolSet } ? TOOLS : ToolSet>,
): T;
export function durable(runner: Runner, options: DurableOptions = {}): unknown {
  const { tools: declared, model = {} } = only("durable", options, ["tools", "model"]);
  const tools = new Tools(declared);
  // So that a wrong option is refused now.
  new Requests(model);
  if (runner === generateText || runner === streamText) {
    const generate = runner as (settings: Settings) => unknown;
    const call = (settings: Settings): unknown => generate(converted(settings, tools, model));
    return runner === streamText ? call : async (settings: Settings) => await call(settings);
  }
  // A copy of a subclass would lose its methods.
  if (!(runner instanceof ToolLoopAgent) || runner.constructor !== ToolLoopAgent) {
    refuse("what is made durable", "generateText, streamText or a ToolLoopAgent of no subclass", runner);
  }
  const settings = runner.settings as { prepareCall?: (call: Settings) => Settings | PromiseLike<Settings> };
  const prepareCall = async (call: Settings) => converted((await settings.prepareCall?.(call)) ?? call, tools, model);
  return new ToolLoopAgent({ ...settings, prepareCall } as never);
}

function converted(settings: Settings, tools: Tools, options: ModelOptions): Settings {
  const here = inAgent("a durable model");
  if (settings.experimental_toolCallers) {
    throw new Invalid("experimental_toolCallers cannot be made durable; let the model call its tools itself");
  }
  const toolbox = new Toolbox(here, tools, settings.tools ?? {}, () => requests.latestReply);
  const { maxRetries = 2, streamRetries = 0 } = settings as { maxRetries?: number; streamRetries?: number };
  const requests = new Requests(options, Math.max(maxRetries, streamRetries));
  return {
    ...settings,
    // The step retries, so that a replay does not sit through the pauses again, and an effect is not sent twice.
    ...{ maxRetries: 0, streamRetries: undefined },
    _internal: { generateId: requests.generateId, ...settings._internal },
    tools: settings.tools && toolbox.recorded,
    toolApproval: (call) => toolbox.approve(settings.toolApproval, call),
    stopWhen: [() => (toolbox.rethrow(), false), ...[settings.stopWhen ?? isStepCount(1)].flat()],
    prepareStep: async (turn) => {
      // Not checked here and now, where streamText would only log the error.
      const check = (): void => {
        toolbox.rethrow();
        if (!turn.experimental_steeringMessages) return;
        throw new Invalid("a steering message would be lost on a replay; send it as a signal");
      };
      const prepared = await settings.prepareStep?.(turn);
      return { ...prepared, model: requests.model(here, prepared?.model ?? turn.model, check) };
    },
  };
}

/**
 * The Vercel AI SDK on Onceward.
 *
 * The SDK's loop is the agent's own code, and a resume replays it. Only the settings of each call are changed:
 * `prepareStep` puts middleware on whichever model is chosen, tools are wrapped, and `toolApproval` is taken over.
 */

import { generateText, isStepCount, streamText, ToolLoopAgent, type ToolSet } from "ai";
import { type Recorder, type ToolDeclarations, Tools } from "../adapting.js";
import { inAgent } from "../context.js";
import { Invalid } from "../errors.js";
import { only, refuse } from "../options.js";
import { type ModelOptions, modelRecorder, recordedModel } from "./model.js";
import { Toolbox } from "./tools.js";

export type { ToolDeclaration, ToolDeclarations } from "../adapting.js";
export type { ModelOptions } from "./model.js";
export type { ModelRequest } from "./request.js";

export interface DurableOptions {
  /** How each tool is recorded. One that is left out is an effect. */
  readonly tools?: ToolDeclarations;
  /** The options of the steps that ask the model. */
  readonly model?: ModelOptions;
}

type Settings = Parameters<typeof generateText<ToolSet>>[0];
type Runner = typeof generateText | typeof streamText | Pick<ToolLoopAgent, "version">;

/**
 * Gives a `generateText`, a `streamText` or a `ToolLoopAgent` that is called inside an agent, and throws anywhere else.
 *
 * Requests to the model are steps, tools are effects unless declared otherwise, and approvals are questions.
 */
export function durable<T extends Runner>(runner: T, options?: DurableOptions): T;
export function durable(runner: Runner, options: DurableOptions = {}): unknown {
  const { tools: declared, model = {} } = only("durable", options, ["tools", "model"]);
  const tools = new Tools(declared);
  // So that a wrong option is refused now.
  modelRecorder(model);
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
  const toolbox = new Toolbox(here, tools, settings.tools ?? {});
  const record = modelRecorder(options, settings.maxRetries);
  return {
    ...settings,
    // The step retries, so that a replay does not sit through the pauses again.
    maxRetries: 0,
    tools: settings.tools && toolbox.recorded,
    toolApproval: (call) => toolbox.approve(settings.toolApproval, call),
    stopWhen: [() => (toolbox.rethrow(), false), ...[settings.stopWhen ?? isStepCount(1)].flat()],
    prepareStep: async (turn) => {
      // Not checked here and now, where streamText would only log the error.
      const checked: Recorder = (request, work) => {
        toolbox.rethrow();
        if (!turn.experimental_steeringMessages) return record(request, work);
        throw new Invalid("a steering message would be lost on a replay; send it as a signal");
      };
      const prepared = await settings.prepareStep?.(turn);
      return { ...prepared, model: recordedModel(here, checked, prepared?.model ?? turn.model) };
    },
  };
}

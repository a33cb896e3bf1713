/** What the calls of models and of tools both need. */

import { context, type InAgent, InCall } from "../context.js";

/** `value`, or its JSON if it cannot be recorded. That is all that the SDK would show a model of it. */
export function recordable<T>(here: InAgent, value: T): T {
  try {
    here.drive.store.encode(value, "");
    return value;
  } catch {
    return asJson(value);
  }
}

/** What has no JSON either is left for the call to refuse. An error from here could be taken for the tool's own. */
function asJson<T>(value: T): T {
  try {
    return JSON.parse(JSON.stringify(value)) as T;
  } catch {
    return value;
  }
}

/** Aborts when the SDK's signal does, or that of the current attempt. */
export function eitherSignal(signal: AbortSignal | undefined): AbortSignal | undefined {
  const where = context.getStore();
  if (!(where instanceof InCall)) return signal;
  return signal ? AbortSignal.any([signal, where.controller.signal]) : where.controller.signal;
}

/**
 * A signal for a tool of `@ai-sdk/mcp`, by which its client's own `maxRetries` cannot send an effect again.
 *
 * A tool does not show its client, so that setting can be neither read nor changed. But the client asks the signal
 * whether to go on just before each attempt, and the first attempt asks without awaiting anything in between.
 */
export function sendingOnce(name: string, given: AbortSignal): AbortSignal {
  const signal = AbortSignal.any([given]);
  let isSent = false;
  signal.throwIfAborted = (): void => {
    given.throwIfAborted();
    if (isSent) throw new Error(`the MCP client got no answer to ${name}, and was stopped from sending it again`);
    queueMicrotask(() => (isSent = true));
  };
  return signal;
}

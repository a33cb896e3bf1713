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

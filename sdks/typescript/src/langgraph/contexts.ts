/**
 * Bringing back what tools have changed in the runtime context.
 *
 * LangGraph never runs a finished task again, so its calls are not replayed. Each change is therefore also one of the
 * task's writes, to a channel that no graph has. LangGraph stores those if and when the task finishes, and a resume makes
 * them in the context that it was given. A new input has a channel of its own, and notes what its context
 * has from the earlier ones.
 */

import { getConfig } from "@langchain/langgraph";
import { inAgent } from "../context.js";
import { Invalid } from "../errors.js";
import { bringBack, type Change, type Held } from "../tools.js";
import { read } from "../values.js";
import { Lease } from "./lease.js";
import type { OncewardSaver } from "./saver.js";
import type { Thread } from "./thread.js";

function channelOf(lease: Lease): string {
  return `__onceward_context_${lease.tasks.turn}`;
}

/** The way to keep a change with the task that is running. Outside a durable graph every call is replayed. */
export function keeper(tool: string): ((change: Change) => void) | undefined {
  const { drive } = inAgent(tool);
  const lease = Lease.of(drive);
  const task = getConfig()?.configurable as { __pregel_send(writes: unknown[]): void; __pregel_checkpointer?: unknown };
  if (!lease) return undefined;
  return (change) => {
    if (!task.__pregel_checkpointer) {
      drive.refuse(
        `${tool} changed its context in a subgraph that has no checkpoints, so a resume would lack the change; ` +
          "compile that subgraph without checkpointer: false",
      );
    }
    task.__pregel_send([[channelOf(lease), drive.store.encode(change, `the change that ${tool} made`)]]);
  };
}

/** The changes that tools have made since the input of `lease`. */
export async function changesOf(lease: Lease, saver: OncewardSaver, thread: Thread): Promise<Change[]> {
  const changes: Change[] = [];
  for (const it of thread.writtenTo(channelOf(lease))) {
    changes.push(read((await saver.serde.loadsTyped(...(await thread.read(it)))) as string) as Change);
  }
  return changes;
}

/** The inputs that each context came with, or has been brought back for. It then lacks nothing from earlier ones. */
const whole = new WeakMap<object, Set<string>>();

export function markWhole(context: unknown, input: string): void {
  if (typeof context !== "object" || context === null) return;
  whole.set(context, (whole.get(context) ?? new Set<string>()).add(input));
}

/** Gives the context of a resume what was `held` in the context that came with the `input`, or refuses it. */
export function restoreEarlier(context: unknown, input: string, held: readonly Held[]): void {
  if (typeof context !== "object" || context === null || whole.get(context)?.has(input)) return;
  const lost = bringBack(context, held);
  if (lost === undefined) return markWhole(context, input);
  throw new Invalid(
    `${lost} is not as it was when the thread's last input came, and tools had changed it before then; resume ` +
      "with a context that has what it had then, and keep what must last from one input to the next in the graph's state",
  );
}

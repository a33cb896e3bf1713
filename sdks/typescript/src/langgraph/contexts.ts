/**
 * Bringing back what tools have changed in the runtime context.
 *
 * LangGraph never runs a finished task again, so its calls are not replayed. Each change is therefore also one of the
 * task's writes, to a channel that no graph has. LangGraph stores those if and when the task finishes, and a resume makes
 * them in the context that it was given. A new input has a channel of its own, and so starts from its own context.
 */

import type { RunnableConfig } from "@langchain/core/runnables";
import { getConfig, type LangGraphRunnableConfig } from "@langchain/langgraph";
import { inAgent } from "../context.js";
import { type Change, restore } from "../tools.js";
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

export async function restoreContext(lease: Lease, saver: OncewardSaver, thread: Thread, config: RunnableConfig) {
  const { context } = config as LangGraphRunnableConfig;
  const changes: Change[] = [];
  for (const it of thread.writtenTo(channelOf(lease))) {
    changes.push(read((await saver.serde.loadsTyped(...(await thread.read(it)))) as string) as Change);
  }
  restore(lease.drive, context, changes);
}

/**
 * A graph with no checkpointer, as part of an agent's own code, such as a conversation's turn.
 *
 * It runs from its start on each replay, as the rest of that code does. Its tasks may run in any order, so each has a
 * scope of its own.
 */

import { mergeConfigs, type RunnableConfig } from "@langchain/core/runnables";
import { context, inAgent, scope } from "../context.js";
import { Invalid } from "../errors.js";
import { Guard } from "./guard.js";
import type { Runner } from "./invocation.js";
import { Tasks } from "./tasks.js";

export async function* inline(
  run: Runner["run"],
  input: unknown,
  config: RunnableConfig,
): AsyncGenerator<unknown, void> {
  if (!context.getStore()) {
    throw new Invalid(
      "a graph with no checkpointer is durable only inside an agent or a conversation's turn; to run it by itself, " +
        "compile it with { checkpointer: new OncewardSaver(runtime) }",
    );
  }
  const [outer, tasks, guard] = [inAgent("a durable graph"), new Tasks(), new Guard()];
  const here = {
    ...outer,
    get place() {
      return context.run(outer, () => scope(tasks.strand({ onlyHeard: true }), () => inAgent("a graph's node").place));
    },
  };
  const chunks = run(input, mergeConfigs(config, { callbacks: [tasks] }));
  try {
    for (;;) {
      const next = await context.run(here, () => guard.around(() => chunks.next()));
      if (next.done) return;
      yield next.value;
    }
  } finally {
    await chunks.return(undefined);
  }
}

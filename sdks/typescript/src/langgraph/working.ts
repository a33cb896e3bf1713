/**
 * Workers that go on with threads: after a crash, an answer or an edit.
 *
 * A worker does what `invoke(null, thread)` would, with the settings of the thread's latest caller. If it cannot have
 * those, it holds the run, and says what it lacks.
 */

import type { Host } from "../context.js";
import { Invalid } from "../errors.js";
import type { Driver } from "../native.js";
import type { Framework } from "../worker.js";
import { Invocation, type Runner } from "./invocation.js";
import { queueOf } from "./lease.js";
import { AGENT } from "./thread.js";

/** What drives the threads of the graphs that a worker has been given. */
export async function threadsOf(host: Host, given: readonly Runner[]): Promise<Framework> {
  const graphs = new Map<string | undefined, Runner>();
  for (const graph of given) {
    if ((await graph.saver.runtime.host()).store !== host.store) {
      throw new Invalid("a worker's graph must be compiled with an OncewardSaver of the worker's own runtime");
    }
    if (graph.name === undefined) {
      throw new Invalid(
        "a worker must be able to tell this graph's threads from another graph's; name it wherever it is made, as " +
          'in durable(graph, { name: "support" })',
      );
    }
    if ((graphs.get(graph.name) ?? graph) !== graph) {
      throw new Invalid(`two graphs are called ${graph.name}; give one another name`);
    }
    graphs.set(graph.name, graph);
  }
  const drive = async (driver: Driver): Promise<void> => {
    try {
      const graph = graphs.get((await given[0]!.saver.thread(driver.run).catchUp()).graph) ?? given[0]!;
      await new Invocation(graph, null, null, { configurable: { thread_id: driver.run } }).goOn(host, driver);
    } catch (error) {
      driver.blame(String(error).toWellFormed());
      throw error;
    } finally {
      await driver.release().catch(() => {});
    }
  };
  // A thread that began before its graph had a name, or with `updateState`, is in the default queue.
  return { agent: AGENT, queues: [...graphs.keys(), undefined].map(queueOf), drive };
}

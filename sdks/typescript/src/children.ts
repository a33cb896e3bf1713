/** Starting, awaiting and signalling other runs, and handing this one on. */

import { type Agent, errorsOf, type Input, known, riskOfQueueing, task } from "./agent.js";
import { perform, unlessStopped } from "./call.js";
import { type InAgent, inAgent } from "./context.js";
import { Invalid } from "./errors.js";
import { answerOrDiverge, refuseUnlessRecorded } from "./invocation.js";
import type { ErrorClass } from "./lineage.js";
import type { Call } from "./native.js";
import { text } from "./options.js";
import type { About } from "./work.js";

/** A run that this one has started. It is plain data, so it can be kept in a checkpoint. */
export interface Child<T = unknown> {
  readonly id: string;
  readonly agent: string;
  /** Never there. It carries the type of the result. */
  readonly "~result"?: T;
}

/** Makes a call that has no function to execute. */
function outcome(here: InAgent, open: () => Call, about: About, errors?: readonly ErrorClass[]): Promise<unknown> {
  const start = async (call: Call) => answerOrDiverge(call, (await call.start()).outcome!, errors, here.drive);
  return perform(here, open, start, about);
}

/** Starts a child, once however often this run is replayed. It runs beside this one, and shares its budgets. */
export async function spawn<I, O>(agent: Agent<I, O>, ...[input]: NoInfer<Input<I>>): Promise<Child<O>> {
  const here = inAgent("spawn");
  const { drive, place } = here;
  const [asked, risk] = [task(drive.store, agent, input), riskOfQueueing(drive.store, agent, input, true)];
  if (!risk) drive.host.driveDescendants?.(agent);
  const start = async (call: Call): Promise<unknown> => {
    if (risk) {
      await refuseUnlessRecorded(drive, call, risk);
      drive.host.driveDescendants?.(known.has(agent.name) ? agent : undefined);
    }
    return answerOrDiverge(call, (await call.start()).outcome!, [], drive);
  };
  const id = await perform(here, () => drive.driver.spawn(place, asked), start, {
    kind: "message",
    name: "spawn",
    args: [input],
  });
  return { id: id as string, agent: agent.name };
}

/** Waits for a child's result, or throws its error. A run that has nothing else to do parks meanwhile. */
export async function join<T>(child: Child<T>): Promise<T> {
  const [here, id] = [inAgent("join"), text("a child's id", child?.id)];
  here.drive.host.driveDescendants?.();
  const about = { kind: "wait", name: `the wait for run ${id}` } as const;
  return (await outcome(here, () => here.drive.driver.join(here.place, id), about, errorsOf(child.agent))) as T;
}

/** Sends another run a signal, once however often this run is replayed. */
export async function signal(run: Child | string, name: string, value: unknown = null): Promise<void> {
  const [here, id] = [inAgent("signal"), text("a run's id", typeof run === "object" ? run?.id : run)];
  const sent = here.drive.store.encode(value, "the signal");
  const open = (): Call => here.drive.driver.signal(here.place, id, text("a signal's name", name), sent);
  await outcome(here, open, { kind: "message", name: "signal" });
}

/** Passes the run to `agent`, whose result becomes the run's. The calls so far are never replayed again. */
export async function handoff<I>(agent: Agent<I, unknown>, ...[input]: NoInfer<Input<I>>): Promise<never> {
  const { drive, work } = inAgent("handoff");
  const [asked, risk] = [task(drive.store, agent, input), riskOfQueueing(drive.store, agent, input, true)];
  if (risk) {
    drive.abort(new Invalid(risk));
    return new Promise(() => {});
  }
  await work?.finish();
  drive.host.introduce?.(agent);
  return drive.driver.handOff(asked).catch(unlessStopped);
}

/**
 * Refusing a loop of plain pauses that may be the deadline of a question, a signal or a child's result.
 *
 * In `while (!isDone && timeLeft()) await nap(50)`, the driver takes the pauses for a heartbeat, and parks the run
 * between two of them. The loop would then never reach its deadline, and an approval a week later would pay.
 */

import { reachesBody, type Trace } from "./awaiters.js";
import type { Cancellation, Drive, InAgent, Unit } from "./context.js";
import { Invalid } from "./errors.js";
import { isOurs, scriptOf } from "./frames.js";
import { isCountdown, isInTimedLoop } from "./source/countdowns.js";
import { functionAt } from "./source/running.js";
import { sourceOf } from "./syntax.js";
import { afterMicrotasks } from "./tick.js";
import type { About, Open } from "./work.js";

/** The driver takes a timer for a heartbeat if it is this short and repeats, or if it has repeated this often. */
const SHORT_MS = 2000;
const MOST_REPEATS = 100;

/** For an agent, a turn or an item, how many timers of each name have fired since it last made a call. */
const fired = new WeakMap<Drive | Unit, Map<string, number>>();

/** The timers of a drive that the driver takes for heartbeats. */
const heartbeats = new WeakMap<Drive, Map<Open, { here: InAgent; callback: object }>>();

/** The signals of `AbortSignal.timeout`, which no loop can abort. */
export const timeoutSignals = new WeakSet<AbortSignal>();

export function noteFired({ drive, unit }: InAgent, timer: Open): void {
  const counts = fired.get(unit ?? drive) ?? new Map<string, number>();
  fired.set(unit ?? drive, counts.set(timer.name, (counts.get(timer.name) ?? 0) + 1));
}

/** Notes a timer that has just been set. If this returns a check, the timer must not be started before that is over. */
export function checkTimer(here: InAgent, timer: Open, callback: object): Promise<void> | undefined {
  const { drive, unit } = here;
  if ((fired.get(unit ?? drive)?.get(timer.name) ?? 0) < (timer.span! <= SHORT_MS ? 1 : MOST_REPEATS)) return undefined;
  if (!heartbeats.has(drive)) heartbeats.set(drive, new Map());
  heartbeats.get(drive)!.set(timer, { here, callback });
  return refuseIfPolling(drive);
}

/** The same for a call. A timeout is set just before the call that it is for, so that only looked like a repeat. */
export function checkCall({ drive, unit }: InAgent, call: About): Promise<void> | undefined {
  fired.delete(unit ?? drive);
  const beating = heartbeats.get(drive);
  for (const [timer, { here }] of beating ?? []) if (here.unit === unit) beating!.delete(timer);
  return beating?.size && isPollable(call) ? refuseIfPolling(drive) : undefined;
}

function isPollable({ kind, span }: About): boolean {
  return kind === "approval" || (kind === "wait" && span === undefined);
}

async function refuseIfPolling(drive: Drive): Promise<void> {
  // What has just been opened has no awaiters yet.
  await afterMicrotasks();
  const beating = heartbeats.get(drive)!;
  for (const timer of beating.keys()) if (!drive.open.has(timer)) beating.delete(timer);
  const waits = [...drive.open].filter(isPollable);
  if (waits.length === 0) return;
  for (const [timer, { here, callback }] of [...beating]) {
    const [own, ...traces] = await Promise.all([timer.awaited.trace(), ...waits.map((it) => it.awaited.trace())]);
    const polled = waits.filter((wait, at) => polls(here, own, callback, wait, traces[at]!));
    if (polled.length === 0) continue;
    // Otherwise an answer could still come, and the next replay would act on it.
    for (const it of polled) it.giveUp?.();
    const [{ name }, isAsked] = [polled[0]!, isQuestion(polled[0]!)];
    return drive.abort(
      new Invalid(
        `in run ${drive.driver.run}, ${timer.name} is in a loop while ${name} ${isAsked ? "waits for a person" : "is open"}. ` +
          `The loop would stand still while the run waits, and miss any deadline, so the ${isAsked ? "question" : "wait"} ` +
          "was withdrawn. Await it instead, with ow.withSignal(AbortSignal.timeout(…)) or ow.first if there is a deadline",
      ),
    );
  }
}

function isQuestion({ kind, isQuestion }: About): boolean {
  return kind === "approval" || !!isQuestion;
}

/** Whether the timer with the awaiters `own` is awaited in place of `wait`, races it, or counts down beside it. */
function polls({ drive, unit }: InAgent, own: Trace, callback: object, wait: Open, trace: Trace): boolean {
  const place = (it: NodeJS.CallSite): string => `${scriptOf(it)} ${it.getPosition()}`;
  const theirs = new Set(trace.filter((it) => scriptOf(it) !== "" && !isOurs(scriptOf(it))).map(place));
  // From here on the functions await both.
  const joint = own.findIndex((it) => it.getPromiseIndex() !== null || theirs.has(place(it)));
  const pausing = own.slice(0, joint < 0 ? undefined : joint);
  const isInRace = drive.entrants.in(own).some((it) => it.races > 0) || unit?.code.isRace;
  if (reachesBody(own) && (isInRace || !reachesBody(trace))) {
    return isQuestion(wait) || (isInTimedLoop(pausing) ?? !!isInRace);
  }
  const origins = originsOf(wait.cancellation);
  const aborters = [sourceOf(drive.agent!), ...origins.map((it) => functionAt(it)?.source)];
  return isCountdown(pausing, sourceOf(callback), origins.length > 0 ? aborters.join() : undefined);
}

/** The functions that have put a call under a signal which the program can abort. */
function originsOf(cancellation: Cancellation | undefined): NodeJS.CallSite[] {
  if (!cancellation) return [];
  const { signal, origin, outer } = cancellation;
  return [...(signal && timeoutSignals.has(signal) ? [] : origin), ...originsOf(outer)];
}

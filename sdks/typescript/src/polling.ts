/**
 * Refusing a loop of plain pauses that may be the deadline of a question.
 *
 * In `while (!isDone && timeLeft()) await nap(50)`, the driver takes the pauses for a heartbeat, and parks the run
 * between two of them. The loop would then never reach its deadline, and an approval a week later would pay.
 */

import { reachesBody } from "./awaiters.js";
import type { Drive, InAgent } from "./context.js";
import { Invalid } from "./errors.js";
import { afterMicrotasks } from "./tick.js";
import type { Open } from "./work.js";

/** The driver takes a timer for a heartbeat if it is this short and repeats, or if it has repeated this often. */
const SHORT_MS = 2000;
const MOST_REPEATS = 100;

/** For each name of a timer, the drive's `moves` when one last fired, and how many have fired with no call between. */
const fired = new WeakMap<Drive, Map<string, [moves: number, count: number]>>();

function repeats(drive: Drive, timer: Open): number {
  const [moves, count = 0] = fired.get(drive)?.get(timer.name) ?? [];
  return moves === drive.moves ? count : 0;
}

export function noteFired(drive: Drive, timer: Open): void {
  if (!fired.has(drive)) fired.set(drive, new Map());
  fired.get(drive)!.set(timer.name, [drive.moves, repeats(drive, timer) + 1]);
}

/** Stops the run if the agent awaits this timer, which has just been set, in place of a question or in a race with one. */
export async function refuseIfPolling({ drive, unit }: InAgent, timer: Open): Promise<void> {
  // A timeout is set just before the call that it is for, and has no awaiters yet.
  await afterMicrotasks();
  if (repeats(drive, timer) < (timer.span! <= SHORT_MS ? 1 : MOST_REPEATS)) return;
  const questions = [...drive.open].filter((it) => it.kind === "approval" || it.isQuestion);
  if (questions.length === 0 || !drive.open.has(timer)) return;
  const [own, ...traces] = await Promise.all([timer.awaited.trace(), ...questions.map((it) => it.awaited.trace())]);
  const isInRace = drive.entrants.in(own).some((it) => it.races > 0) || unit?.code.isRace;
  const polled = questions.filter((_, at) => isInRace || !reachesBody(traces[at]!));
  if (!reachesBody(own) || polled.length === 0) return;
  // Otherwise an answer could still come, and the next replay would act on it.
  for (const it of polled) it.giveUp?.();
  drive.abort(
    new Invalid(
      `in run ${drive.driver.run}, ${timer.name} is in a loop while ${polled[0]!.name} waits for a person. The loop ` +
        "would stand still while the run waits, and miss any deadline, so the question was withdrawn. Await it " +
        "instead, with ow.withSignal(AbortSignal.timeout(…)) if there is a deadline, or pause with ow.sleep",
    ),
  );
}

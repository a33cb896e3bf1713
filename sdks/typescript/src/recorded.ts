/** The clock, the dice and the disk, recorded so that a replay sees what the first execution saw. */

import { randomUUID } from "node:crypto";
import { unlessStopped } from "./call.js";
import { context, inAgent } from "./context.js";
import { only, text } from "./options.js";
import { builtin } from "./step.js";

/** The time, recorded. */
export const now: () => Promise<Date> = builtin("now", () => new Date(context.getStore()!.drive.driver.now()));

/** A random UUID, recorded. */
export const uuid: () => Promise<string> = builtin("uuid", () => randomUUID());

/** A random number from 0 up to 1, recorded. */
export const random: () => Promise<number> = builtin("random", () => Math.random());

/** The id of the run, recorded. A fork that comes after this call is given its parent's. */
export const runId: () => Promise<string> = builtin("run_id", () => context.getStore()!.drive.driver.run);

/**
 * Has `folder` snapshotted with each outcome and checkpoint, and returns where the run is to work.
 *
 * That is `folder` itself, unless the run has been forked, edited or moved to another machine. Then it is a new folder
 * beside that one, which holds the latest snapshot. So give calls relative names, and never this path. `ignore` has
 * patterns as in `.gitignore`.
 */
export async function workspace(
  folder: string,
  options: { readonly ignore?: readonly string[] } = {},
): Promise<string> {
  const patterns = [only("workspace", options, ["ignore"]).ignore ?? []].flat().map((it) => text("a pattern", it));
  return inAgent("workspace").drive.driver.workspace(text("a folder", folder), patterns).catch(unlessStopped);
}

// The outside world, as the programs under test see it: append-only files in their working folder.

import { appendFileSync, existsSync, readFileSync } from "node:fs";
import { setTimeout as nap } from "node:timers/promises";
import * as ow from "onceward";

export { nap };
export const { RUN } = process.env;
export const ARGS = process.argv.slice(2);

export const seen = (name) =>
  existsSync(`${name}.log`) ? readFileSync(`${name}.log`, "utf8").split("\n").slice(0, -1) : [];
export const did = (name, what = "x") => appendFileSync(`${name}.log`, `${what}\n`);

export function firstTime(tag) {
  did(tag);
  return seen(tag).length === 1;
}

export function dieOnce() {
  if (firstTime("death")) process.kill(process.pid, "SIGKILL");
}

export async function until(name, count = 1) {
  while (seen(name).length < count) await nap(2);
}

export function barrier(processes) {
  did("barrier");
  return until("barrier", processes);
}

export const rt = new ow.Runtime(undefined, { lease: Number(process.env.LEASE ?? 2000), grace: 700 });

/** Prints how some work ended, as the program's last line. */
export async function report(work) {
  const failed = (error) =>
    error instanceof ow.Waiting
      ? { waits: error.waits.map((it) => it.kind).sort() }
      : { error: error.name, message: error.message };
  console.log(JSON.stringify(await work.then((result) => ({ result }), failed)));
}

export const drive = (body, input, suffix = "") => report(rt.run(RUN + suffix, ow.agent("agent", body), input));

// Running real processes against one store, and interrupting agents inside this one.

import { type ChildProcess, execFileSync, spawn } from "node:child_process";
import { randomUUID } from "node:crypto";
import { once } from "node:events";
import * as fs from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { createInterface } from "node:readline";
import { text } from "node:stream/consumers";
import * as ow from "onceward";
import { beforeAll, expect, test as base } from "vitest";

export const PACKAGE = join(import.meta.dirname, "..");
export const COMMAND = join(PACKAGE, "bin/onceward.js");
const PRELUDE = `import * as ow from "onceward";
import { ARGS, RUN, barrier, did, dieOnce, drive, firstTime, nap, report, rt, seen, until } from "${import.meta.dirname}/outside.js";
`;

for (const name of Object.keys(process.env)) if (/^(ONCEWARD_|PG)/.test(name)) delete process.env[name];

let shared = {};

/** One folder, one store and one run id, and the program that works in them. */
export class Stage {
  folder = fs.mkdtempSync(join(tmpdir(), "onceward-"));
  id = `run-${randomUUID()}`;
  env: Record<string, string> = { ONCEWARD_STORE: join(this.folder, "ledger.db"), RUN: this.id, ...shared };
  processes: ChildProcess[] = [];
  opened?: ow.Runtime;

  constructor() {
    fs.mkdirSync(join(this.folder, "node_modules"));
    fs.symlinkSync(PACKAGE, join(this.folder, "node_modules/onceward"));
    for (const name of ["zod", "ai", "langchain", "@langchain"]) {
      fs.symlinkSync(join(PACKAGE, "node_modules", name), join(this.folder, "node_modules", name));
    }
  }

  get rt() {
    return (this.opened ??= new ow.Runtime(this.env.ONCEWARD_STORE, { apiKey: this.env.ONCEWARD_API_KEY, grace: 400 }));
  }

  handle(suffix = "") {
    return this.rt.get(this.id + suffix);
  }

  write(name: string, content: string) {
    fs.writeFileSync(join(this.folder, name), content);
  }

  program(source: string) {
    this.write("program.mjs", PRELUDE + source);
  }

  /** `ended` is what the process printed, or "killed". It must have no complaints. */
  spawn(command: string, args: string[], env = {}) {
    const child = spawn(command, args, { cwd: this.folder, env: { ...process.env, ...this.env, ...env } });
    this.processes.push(child);
    const ending = Promise.all([text(child.stdout), text(child.stderr), once(child, "exit")]);
    const ended = async (expected = "") => {
      const [printed, complaints, [code, signal]] = await ending;
      if (signal === "SIGKILL") return "killed";
      expect({ code, complaints, printed }).toMatchObject({ code: 0, complaints: expected });
      return printed;
    };
    return { child, ended };
  }

  /** `TESTED_NODE` names another Node for the programs. */
  start(args: string[] = [], env = {}) {
    const { child, ended } = this.spawn(process.env.TESTED_NODE ?? process.execPath, ["program.mjs", ...args], env);
    return {
      child,
      outcome: () => ended().then((it) => (it === "killed" ? it : JSON.parse(it.trim().split("\n").at(-1)))),
    };
  }

  run(...args: string[]) {
    return this.start(args).outcome();
  }

  cli(...args: string[]) {
    return this.spawn(process.execPath, [COMMAND, ...args]).ended();
  }

  seen(name: string) {
    const path = join(this.folder, `${name}.log`);
    return fs.existsSync(path) ? fs.readFileSync(path, "utf8").split("\n").slice(0, -1) : [];
  }

  async until(name: string, count = 1) {
    await eventually(() => this.seen(name).length >= count);
  }

  async close() {
    for (const child of this.processes) child.kill("SIGKILL");
    await this.opened?.close();
    fs.rmSync(this.folder, { recursive: true, maxRetries: 5 });
  }
}

/** A pause that is not recorded, even in an agent's own code. */
function pause(ms: number) {
  return new Promise((resolve) => {
    const interval = setInterval(() => resolve(clearInterval(interval)), ms);
  });
}

export async function eventually(condition: () => unknown) {
  for (const deadline = Date.now() + 40_000; !(await condition()); await pause(5)) {
    if (Date.now() > deadline) throw new Error(`it never held that ${condition}`);
  }
}

export const test = base.extend<{ stage: Stage; rt: ow.Runtime }>({
  // eslint-disable-next-line no-empty-pattern
  stage: async ({}, use) => {
    const stage = new Stage();
    await use(stage);
    await stage.close();
  },
  rt: ({ stage }, use) => use(stage.rt),
});

/** Has the stages of the current suite share a store of this kind, unless it is SQLite. */
export function onEachStore(kind: string) {
  if (kind !== "sqlite") beforeAll(() => provide(kind), 60_000);
}

async function provide(kind: string) {
  const home = new Stage();
  process.env.XDG_DATA_HOME = home.folder;
  const command = [COMMAND, "--store", home.env.ONCEWARD_STORE];
  const server =
    kind === "postgres"
      ? spawn("python3", [join(PACKAGE, "../python/tests/postgres.py")])
      : spawn(process.execPath, [...command, "serve", "--listen", "127.0.0.1:0"]);
  const [line] = await once(createInterface(server.stdout), "line");
  const env: Record<string, string> = { ONCEWARD_STORE: line.match(/\w+:\/\/\S+/)[0] };
  if (kind === "server") {
    const made = execFileSync(process.execPath, [
      ...command,
      "keys",
      "create",
      "tests",
      "--role",
      "operator",
      "--json",
    ]);
    env.ONCEWARD_API_KEY = JSON.parse(made.toString()).key;
  }
  shared = env;
  return async () => {
    shared = {};
    if (kind === "server") server.kill();
    server.stdin.end();
    await once(server, "exit");
    await home.close();
  };
}

/** Runs an agent twice. The first time it stops where it calls `interrupt`, as if its process had been told to end. */
export async function replayed<T>(rt: ow.Runtime, body: (interrupt: () => Promise<void>) => Promise<T>, options = {}) {
  const stopping = new AbortController();
  const interrupt = async () => {
    if (stopping.signal.aborted) return;
    stopping.abort("interrupted");
    await new Promise(() => {});
  };
  const agent = ow.agent("agent", () => body(interrupt), options);
  await expect(rt.run("r", agent, undefined, { signal: stopping.signal })).rejects.toBe("interrupted");
  return rt.run("r", agent);
}

export async function waitsOf(running: Promise<unknown>) {
  const error = await running.then(
    (result) => new Error(`it returned ${JSON.stringify(result)}`),
    (error) => error,
  );
  if (!(error instanceof ow.Waiting)) throw error;
  return error.waits;
}

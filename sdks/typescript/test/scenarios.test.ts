// The scenarios that every SDK plays. `sdks/scenarios/README.md` describes them.

import * as fs from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { setTimeout as nap } from "node:timers/promises";
import * as ow from "onceward";
import { expect, onTestFinished, test } from "vitest";

type Code = Code[] | Node;

interface Node {
  step?: string;
  effect?: string;
  args?: unknown;
  takes?: number;
  fails?: number;
  retries?: number;
  approval?: boolean;
  keyed?: boolean;
  once?: string;
  ask?: string;
  receive?: string;
  timeout?: number;
  sleep?: number;
  try?: Code;
  map?: Code[];
  limit?: number;
  first?: Code[];
  loop?: Code;
  turns?: number;
  child?: Code;
}

interface Event {
  answer?: string;
  signal?: string;
  settle?: string;
  with?: unknown;
  order?: "pause" | "resume";
  deploy?: Code;
  pass?: number;
  executed?: Record<string, number>;
}

const text = fs.readFileSync(join(import.meta.dirname, "../../scenarios/scenarios.json"), "utf8");
const scenarios = JSON.parse(text) as { name: string; code: Code; story: Event[] }[];

let deployed: Code;
let executed: Record<string, number>;

const root = ow.agent("root", () => play(deployed));
const child = ow.agent("child", (code: Code) => play(code));

async function execute(name: string, { takes, fails = 0 }: Node): Promise<string> {
  const number = (executed[name] = (executed[name] ?? 0) + 1);
  await nap(takes);
  if (number <= fails) throw new RangeError(`${name} failed`);
  return `${name} ${number}`;
}

async function play(node: Code): Promise<unknown> {
  if (Array.isArray(node)) {
    const results = [];
    for (const it of node) results.push(await play(it));
    return results;
  }
  const { step, effect, args = null, retries, approval, keyed, once, timeout, map, limit, loop } = node;
  const body: (args: unknown) => Promise<string> = () => execute((step ?? effect)!, node);
  if (step) return ow.step(step, body, { retries, backoff: 1 })(args);
  if (effect) {
    const options = { approval, keyed: keyed ? 3_600_000 : undefined, once: once ? () => once : undefined };
    return ow.effect(effect, body, { ...options, backoff: 1 })(args);
  }
  if (node.ask) return ow.ask(node.ask, null, { timeout });
  if (node.receive) return ow.receive(node.receive);
  if (node.sleep) return ow.sleep(node.sleep).then(() => null);
  if (node.try) return play(node.try).catch(() => "caught");
  if (map) return ow.map((index) => play(map[index]!), map.keys(), { limit });
  if (node.first) {
    const { position, value } = await ow.first(...node.first.map((it) => () => play(it)));
    return [position, value];
  }
  if (loop) {
    const turn = async (results: unknown[]) =>
      results.length === node.turns ? ow.done(results) : [...results, await play(loop)];
    return ow.loop(turn, []);
  }
  return ow.join(await ow.spawn(child, node.child!));
}

test.for(scenarios)("$name", async ({ code, story }) => {
  [deployed, executed] = [code, {}];
  const folder = fs.mkdtempSync(join(tmpdir(), "onceward-"));
  const rt = new ow.Runtime(join(folder, "ledger.db"), { grace: 500 });
  onTestFinished(() => rt.close().then(() => fs.rmSync(folder, { recursive: true })));
  let waits: readonly ow.Wait[] = [];
  const waitFor = (name: string) => waits.find((it) => it.name === name)!.id;
  const stopped = (error: unknown) => {
    if (error instanceof Error && error.name === "RangeError") return { fails: true };
    if (!(error instanceof ow.Waiting)) throw error;
    waits = error.waits;
    return { waits: waits.map((it) => it.kind).sort() };
  };
  for (const event of story) {
    const run = rt.get("r");
    if (event.answer) await run.answer(waitFor(event.answer), event.with);
    else if (event.signal) await run.signal(event.signal, event.with);
    else if (event.settle)
      await run.settle(waitFor(event.settle), event.with === null ? ow.notHappened() : ow.happened(event.with));
    else if (event.order) await run[event.order]();
    else if (event.deploy) deployed = event.deploy;
    else if (event.pass) await nap(event.pass);
    else if (event.executed) expect(executed).toEqual(event.executed);
    else expect(await rt.run("r", root).then((result) => ({ result }), stopped)).toEqual(event);
  }
});

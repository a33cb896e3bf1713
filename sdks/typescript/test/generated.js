// Agents that are generated from a seed, and what an uninterrupted execution of one may give.
//
// An agent is a tree. Each kind of node says how it is made, how it runs, and how its result is checked. A race may
// have any winner, so the check follows the one that the result names. The world is a file in a folder.

import assert from "node:assert/strict";
import { appendFileSync, existsSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { setTimeout as nap } from "node:timers/promises";
import * as ow from "onceward";

const GRACE_MS = 80;

/** `slow` takes this long on a replay. */
const SLOW_MS = 1.5 * GRACE_MS;

/** The longest timeout round a wait that nobody ends in time. */
const DEADLINE_MS = 200;

/** Returns a function that gives whole numbers below its argument. */
export function dice(seed) {
  let state = Math.imul(seed + 1, 0x9e3779b1);
  return (sides) => ((state = (Math.imul(state, 1664525) + 1013904223) >>> 0) >>> 8) % sides;
}

/** A pause that Onceward does not record. */
const pause = (ms) =>
  new Promise((resolve) => {
    const interval = setInterval(() => resolve(clearInterval(interval)), ms);
  });

const timedOut = (error) => (error.name === "TimeoutError" ? "timed out" : Promise.reject(error));
const numbered = (promises) => promises.map(async (it, position) => ({ position, value: await it }));

/** `run` returns the node's `id`, unless the kind has a `check`. That returns the effects that must have been made. */
const LEAVES = {
  step: { run: ({ id, ms }, at) => at.think(id, ms) },
  effect: { run: ({ id, ms }, at) => at.send(id, ms), acts: true },
  timer: { run: ({ id, ms }) => nap(ms, id) },
  callback: { run: ({ id, ms }) => new Promise((resolve) => setTimeout(() => resolve(id), ms)) },
  failure: {
    run: ({ id, ms }, at) => at.fail(id, ms).catch((it) => (it instanceof RangeError ? id : Promise.reject(it))),
  },
  slow: { run: async ({ id, ms }, at) => (await pause(at.isReplay ? SLOW_MS : 1), at.think(id, ms)) },
  sleep: { run: async ({ id, ms }) => (await ow.scope(id, () => ow.sleep(ms)), id) },
  ask: { run: async ({ id }) => (await ow.ask(`ask ${id}`), id) },
  receive: { run: async ({ id }) => (await ow.receive(`signal ${id}`), id) },
  approval: { run: ({ id }, at) => at.refund(id), acts: true },
  lateApproval: {
    async run({ id, ms }, at) {
      const span = DEADLINE_MS - 5 * ms;
      const ended = await (ms % 2
        ? Promise.race([at.lateRefund(id), nap(span, "timed out")])
        : ow.withSignal(AbortSignal.timeout(span), () => at.lateRefund(id)).catch(timedOut));
      return ended === "timed out" ? id : "paid late";
    },
  },
};

const each = ({ parts }, values) => parts.flatMap((it, at) => check(it, values[at]));
const winner = ({ parts }, { position, value }) => check(parts[position], value);

const BRANCHES = {
  sequence: {
    async run({ parts }, at) {
      const values = [];
      for (const part of parts) values.push(await run(part, at));
      return values;
    },
    check: each,
  },
  all: {
    async run({ id, parts }, at) {
      const order = [];
      const values = await Promise.all(parts.map((it, n) => run(it, at).finally(() => order.push(n))));
      await at.decide(id, order);
      return values;
    },
    check: each,
  },
  race: {
    run: async ({ id, parts }, at) => at.decide(id, await Promise.race(numbered(parts.map((it) => run(it, at))))),
    check: winner,
  },
  first: {
    run: async ({ id, parts }, at) =>
      at.decide(id, await ow.scope(id, () => ow.first(...parts.map((it) => () => run(it, at))))),
    check: winner,
  },
  map: {
    run: ({ id, parts }, at) => ow.map((n) => run(parts[n], at), parts.keys(), { name: id, limit: 2 }),
    check: each,
  },
  loop: {
    run({ id, parts }, at) {
      const turn = async (values) =>
        values.length === parts.length ? ow.done(values) : [...values, await run(parts[values.length], at)];
      return ow.loop(turn, [], { name: id });
    },
    check: each,
  },
  timeout: {
    size: 1,
    run: async ({ id, ms, parts }, at) =>
      at.decide(id, await ow.withSignal(AbortSignal.timeout(3 * ms), () => run(parts[0], at)).catch(timedOut)),
    check: ({ parts }, value) => (value === "timed out" ? [] : check(parts[0], value)),
  },
  cancel: {
    size: 2,
    async run({ id, parts }, at) {
      const stopping = new AbortController();
      const running = ow.withSignal(stopping.signal, () => run(parts[0], at)).catch(timedOut);
      const stop = () => stopping.abort(new DOMException("enough", "TimeoutError"));
      return at.decide(id, await Promise.all([running, run(parts[1], at).finally(stop)]));
    },
    check: ({ parts }, [one, other]) => [
      ...(one === "timed out" ? [] : check(parts[0], one)),
      ...check(parts[1], other),
    ],
  },
};

/** Two calls that nobody awaits. It is only put where nothing can give it up. */
const UNAWAITED = { run: ({ id, ms }, at) => (void at.think(id, ms).then(() => at.send(id, ms)), id), acts: true };

const KINDS = { ...LEAVES, ...BRANCHES, unawaited: UNAWAITED };

export function generate(seed) {
  const roll = dice(seed);
  let count = 0;
  function node(depth, isKept, kind) {
    const names = depth > 0 && roll(4) > 0 ? Object.keys(BRANCHES) : [...Object.keys(LEAVES), "effect"];
    kind ??= isKept && roll(10) === 0 ? "unawaited" : names[roll(names.length)];
    const made = { kind, id: `n${count++}`, ms: 1 + roll(20) };
    if (!BRANCHES[kind]) return made;
    const [length, keeps] = [BRANCHES[kind].size ?? 2 + roll(2), isKept && BRANCHES[kind].check === each];
    return { ...made, parts: Array.from({ length }, () => node(depth - 1, keeps)) };
  }
  return node(3, true, "sequence");
}

const run = async (node, at) => KINDS[node.kind].run(node, at);

function check(node, value) {
  const kind = KINDS[node.kind];
  if (kind.check) return kind.check(node, value);
  assert.equal(value, node.id);
  return kind.acts ? [node.id] : [];
}

function history(folder) {
  const path = join(folder, "world.log");
  return existsSync(path)
    ? readFileSync(path, "utf8")
        .trim()
        .split("\n")
        .map((it) => JSON.parse(it))
    : [];
}

/**
 * Drives the agent of `seed` to its end, as the people whom it waits for would. `interrupt` is called at each point
 * where the process could die, with a function that stops the drive.
 */
export async function play(seed, folder, interrupt) {
  const write = (event) => appendFileSync(join(folder, "world.log"), `${JSON.stringify(event)}\n`);
  let stopping;
  const point = () => interrupt(() => stopping.abort("interrupted"));
  const act = async (id, ms = 1) => (point(), write({ effect: id, key: ow.effectKey() }), await nap(ms), point(), id);
  const keyed = { keyed: 3_600_000, backoff: 1 };
  // Each call has a name of its own, as the order of calls with one name must not depend on unrecorded pauses.
  const named = (make, name, body, options) => (id, ms) => make(`${name} ${id}`, body, options)(id, ms);
  const note = named(ow.step, "note", () => {});
  const calls = {
    think: named(ow.step, "think", async (id, ms) => (point(), nap(ms, id))),
    fail: named(ow.step, "fail", (_, ms) => nap(ms).then(() => Promise.reject(new RangeError()))),
    send: named(ow.effect, "send", act, keyed),
    refund: named(ow.effect, "refund", act, { ...keyed, approval: true }),
    lateRefund: named(ow.effect, "late", (id) => write({ paidLate: id }), { approval: true }),
    // A decision counts once the run has gone on from it. Code that a stopped drive has left behind cannot.
    decide: async (id, value) => (await note(id), write({ decision: id, value }), point(), value),
  };
  const agent = ow.agent("generated", async () => {
    const isReplay = history(folder).length > 0;
    write({ began: true });
    return run(generate(seed), { ...calls, isReplay });
  });
  const log = (message) => write({ logged: message });
  const rt = new ow.Runtime(join(folder, "ledger.db"), { grace: GRACE_MS, lease: 3000, log });
  try {
    for (let round = 0; round < 200; round++) {
      stopping = new AbortController();
      try {
        return await rt.run("r", agent, undefined, { signal: stopping.signal });
      } catch (error) {
        if (error instanceof ow.Waiting) await attend(rt.get("r"), error);
        else if (error !== "interrupted") throw error;
      }
    }
    assert.fail("the run does not end");
  } finally {
    await rt.close();
  }
}

/** Ends one wait, so that the run parks again for the others. */
async function attend(handle, error) {
  // A slow replay is tried again. It has not come to its other waits yet.
  if (error.waits.some((it) => it.kind === "diverged" && it.detail.deadline)) return nap(20);
  if (!error.waits.every((it) => ["question", "signal", "timer"].includes(it.kind))) throw error;
  const wait = error.waits.find((it) => it.kind !== "timer");
  if (wait.name.startsWith("late")) await nap(DEADLINE_MS + 20);
  await (wait.kind === "signal" ? handle.signal(wait.name, true) : handle.answer(wait.id, true));
}

/** Throws unless the result and the world are those of one uninterrupted execution. */
export function verify(seed, folder, result) {
  const [decisions, keys] = [new Map(), new Map()];
  for (const { decision, value, effect, key, paidLate, logged } of history(folder)) {
    assert.equal(paidLate ?? logged, undefined);
    if (decision) assert.deepEqual(value, decisions.get(decision) ?? value, `${decision} was decided in two ways`);
    if (decision) decisions.set(decision, value);
    // The target acts once on a key, so only a second key would repeat the effect.
    if (effect) assert.equal(key, keys.get(effect) ?? key, `${effect} was made twice`);
    if (effect) keys.set(effect, key);
  }
  const missing = check(generate(seed), result).filter((it) => !keys.has(it));
  assert.deepEqual(missing, [], "effects were dropped");
}

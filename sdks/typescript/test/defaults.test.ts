// Default parameters and fields: what is approved or queued is what is done, and a new default stops no run.

import { transformSync } from "esbuild";
import * as ow from "onceward";
import * as v from "valibot";
import { expect } from "vitest";
import { z } from "zod";
import { test, waitsOf } from "./stage.ts";

const agentOf = <T>(body: () => T) => ow.agent("agent", body);
const DEFAULT_CENTS = 5000;

/** Runs `agent` until it asks, and says yes. Returns what was shown. */
async function approve(rt: ow.Runtime, agent: ow.Agent<void, unknown>) {
  const [wait] = await waitsOf(rt.run("r", agent));
  await rt.get("r").answer(wait.id, true);
  return wait.detail;
}

test("an approver sees the defaults, and a deploy that changes one pays nothing", async ({ rt }) => {
  const paid = [];
  const before = ow.effect("goodwill", (order: string, cents = 5000) => paid.push([order, cents]), { approval: true });
  const after = ow.effect("goodwill", (order: string, cents = 90000) => paid.push([order, cents]), { approval: true });
  const [old, changed] = [agentOf(() => before("3001")), agentOf(() => after("3001"))];
  expect(JSON.stringify(await approve(rt, old))).toContain('["3001",5000]');
  expect([await waitsOf(rt.run("r", changed)), paid]).toMatchObject([[{ kind: "diverged" }], []]);
  await rt.run("r", old);
  expect(paid).toEqual([["3001", 5000]]);
});

const WIPE = `async (table, limit = 5 * 1000,
  { dryRun = true, where = { ids: [-1] }, label = \`\${table}!\` } = {}) => {
  await 0;
}`;

test.for([
  ["as it is written", {}],
  ["minified", { minify: true }],
  ["compiled for an old target", { minify: true, target: "es2016" }],
] as const)("defaults are read from a function %s", async ([, options], { rt }) => {
  const body = new Function(transformSync(`return ${WIPE}`, options).code)();
  const agent = agentOf(() => ow.effect("wipe", body, { approval: true })("orders"));
  expect(JSON.stringify(await approve(rt, agent))).toContain(
    '["orders",5000,{"dryRun":true,"where":{"ids":[-1]},"label":"orders!"}]',
  );
});

test("the rules of an effect get its defaults, except the one that makes its once key", async ({ rt }) => {
  const seen = {};
  const note = (rule: string, answer) => (_, cents) => ((seen[rule] = cents), answer);
  const pay = ow.effect("pay", (order: string, cents = 5000) => Promise.reject(new Error(order + cents)), {
    once: note("once", "key"),
    approval: note("approval", false),
    cost: note("cost", 0),
    lookup: (_, order, cents) => note("lookup", ow.happened())(order, cents),
    backoff: 1,
  });
  const agent = agentOf(() => pay("3001"));
  await rt.run("r", agent);
  expect(seen).toEqual({ once: undefined, approval: 5000, cost: 5000, lookup: 5000 });
});

test("an order is paid once though a deploy changes a default that its once key names", async ({ rt }) => {
  const [paid, once] = [[], (order, cents) => `${order}:${cents}`];
  const before = ow.effect("pay", (order, cents = 5000) => paid.push(cents), { once });
  const after = ow.effect("pay", (order, cents = 6000) => paid.push(cents), { once });
  await rt.run(
    "before",
    agentOf(() => before("3001")),
  );
  await expect(
    rt.run(
      "after",
      agentOf(() => after("3001")),
    ),
  ).rejects.toThrow(ow.AlreadyDone);
  expect(paid).toEqual([5000]);
});

test("a default that is constructed from a sum cannot be approved unseen", async ({ rt }) => {
  class Money {
    constructor(readonly cents: number) {}
  }
  const pay = ow.effect("pay", (amount = new Money(5000)) => amount.cents, { approval: true });
  await expect(rt.run("r", agentOf(pay))).rejects.toThrow(/`amount = new Money.*literal, or pass the argument/);
});

test("a default that is a credential is not recorded, and need not be a literal", async ({ rt }) => {
  const pay = ow.effect(
    "pay",
    (apiKey = "sk-hunter2", { password: it = "hunter2", token = "USDC" } = {}, secret = process.env.HOME) =>
      [apiKey, it, token, secret].length,
    { approval: true },
  );
  expect(
    JSON.stringify(
      await approve(
        rt,
        agentOf(() => pay()),
      ),
    ),
  ).toContain("USDC");
  expect(JSON.stringify(await rt.get("r").entries())).not.toContain("hunter2");
});

test("an agent whose second parameter defaults to a dependency can be queued", async ({ rt }) => {
  const agent = ow.agent("agent", (text: string, read = JSON.parse) => read(text));
  await rt.start("r", agent, "7");
  expect(await rt.run("r", agent, "7")).toBe(7);
});

test("a once key that is made of all the arguments is the same after a deploy adds defaults", async ({ rt }) => {
  const paid = [];
  const once = (...args: unknown[]) => JSON.stringify(args);
  const before = ow.effect("pay", ({ order }) => paid.push(order), { once });
  const after = ow.effect("pay", ({ order, rush = false }, note = "") => paid.push([order, rush, note]), { once });
  for (const [id, pay] of Object.entries({ before, after })) {
    const agent = agentOf(() => pay({ order: "3001" }));
    expect(await rt.run(id, agent)).toBe(1);
  }
  expect(paid).toEqual(["3001"]);
});

test("an approval rule that returns nothing lets nothing through", async ({ rt }) => {
  const agent = agentOf(ow.effect("pay", () => expect.unreachable(), { approval: () => undefined }));
  await expect(rt.run("r", agent)).rejects.toThrow(/must be true or false/);
});

test.for([
  ["a literal default", (order, _client, _note, { rush = false } = {}, cents = 1) => [order, rush, cents]],
  ["a default that cannot be read", (order, _client, _note, cents = DEFAULT_CENTS) => [order, cents]],
] as const)("a run goes on past its effect when that gains a parameter with %s", async ([, body], { rt }) => {
  const version = (body) => {
    const pay = ow.effect("pay", body, { ignore: [1], approval: () => false });
    return agentOf(async () => [await pay("3001", "client"), await ow.ask("go")]);
  };
  await approve(
    rt,
    version(() => "first"),
  );
  expect(await rt.run("r", version(body))).toEqual(["first", true]);
});

test("a default that cannot be read is refused before anybody is asked, and the mended run goes on", async ({ rt }) => {
  const pay = ow.effect("pay", (order: string, cents = DEFAULT_CENTS) => [order, cents], { approval: true });
  const careless = agentOf(() => pay("3001").catch(() => "caught"));
  await expect(rt.run("r", careless)).rejects.toThrow(/`cents = DEFAULT_CENTS`.*literal, or pass the argument/);
  const mended = agentOf(() => pay("3001", DEFAULT_CENTS));
  await approve(rt, mended);
  expect(await rt.run("r", mended)).toEqual(["3001", 5000]);
});

test("defaults that nobody approves, or that are not data, need not be literals", async ({ rt }) => {
  const bank = { pay: () => "paid" };
  const approved = ow.effect("approved", (client = bank, log = () => {}) => (log(), client.pay()), {
    approval: true,
    ignore: [0],
  });
  const free = ow.effect("free", (cents = DEFAULT_CENTS) => cents);
  const agent = ow.agent("agent", async (cents = DEFAULT_CENTS) => [cents, await free(), await approved()]);
  await approve(rt, agent);
  expect(await rt.run("r", agent)).toEqual([5000, 5000, "paid"]);
});

test("a queued agent runs with the defaults that it was queued with", async ({ rt }) => {
  const before = ow.agent("clean", ({ table, dryRun = true }) => [table, dryRun]);
  await rt.start("r", before, { table: "orders" });
  const after = ow.agent("clean", ({ table, dryRun = false, batch = 10 }) => [table, dryRun, batch]);
  await rt.start("r", after, { table: "orders" });
  await expect(rt.start("r", after, { table: "orders", dryRun: false })).rejects.toThrow(ow.Conflict);
  expect(await rt.run("r", after, { table: "orders" })).toEqual(["orders", true, 10]);
});

test("an agent is not queued with a default that cannot be read", async ({ rt }) => {
  const refund = ow.agent("refund", (cents = DEFAULT_CENTS) => expect.unreachable(String(cents)));
  const refusal = /`cents = DEFAULT_CENTS`.*while the run is queued/;
  await expect(rt.start("r", refund)).rejects.toThrow(refusal);
  for (const way of [ow.spawn, ow.handoff]) {
    const parent = agentOf(() => way(refund));
    await expect(rt.run(way.name, parent)).rejects.toThrow(refusal);
  }
  expect((await rt.list()).map((it) => it.agent)).toEqual(["agent", "agent"]);
});

test.for([
  ["Zod", z.object({ n: z.number() }), z.object({ n: z.number(), tries: z.number().default(7) }), {}],
  ["Valibot", v.object({ n: v.number() }), v.object({ n: v.number(), tries: v.optional(v.number(), 7) }), {}],
  [
    "Zod, and the first state",
    z.object({ n: z.number() }),
    z.object({ n: z.number(), tries: z.number().default(7) }),
    { tries: 7 },
  ],
] as const)("an open loop gets the new field that has a default in %s", async ([, before, after, more], { rt }) => {
  const thought = [];
  const think = ow.step("think", (state) => thought.push(state.n));
  const turn = async (state) => {
    await think(state);
    if (state.n === 1) await ow.ask("go");
    return state.n === 2 ? ow.done(state) : { ...state, n: state.n + 1 };
  };
  const old = agentOf(() => ow.loop(turn, { n: 0 }, { schema: before }));
  await approve(rt, old);
  const agent = agentOf(() => ow.loop(turn, { n: 0, ...more }, { schema: after }));
  expect([await rt.run("r", agent), thought]).toEqual([{ n: 2, tries: 7 }, [0, 1, 2]]);
});

test("an answer that gains a field with a default still matches the effect that it was passed to", async ({ rt }) => {
  const paid = [];
  const pay = ow.effect("pay", (plan) => paid.push(plan));
  const version = (schema) =>
    agentOf(async () => {
      const plan = await ow.ask("plan", null, { schema });
      return [await pay(plan), await ow.ask("go"), plan];
    });
  const before = z.object({ cents: z.number() });
  await rt.get("r").answer((await waitsOf(rt.run("r", version(before))))[0].id, { cents: 5 });
  await approve(rt, version(before));
  const result = await rt.run("r", version(before.extend({ note: z.string().default("none") })));
  expect([result, paid]).toEqual([[1, true, { cents: 5, note: "none" }], [{ cents: 5 }]]);
});

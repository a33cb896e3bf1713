// Budgets against calls that declare no ceiling, that are inside others, or that outlive their timeouts.

import { setTimeout as nap } from "node:timers/promises";
import * as ow from "onceward";
import { expect } from "vitest";
import { eventually, test, waitsOf } from "./stage.ts";

const underADollar = <T>(body: () => T) => ow.agent("agent", body, { budget: { usd: 1 } });
const spent = async (rt: ow.Runtime) => (await rt.get("r").snapshot()).spent.usd;

test("calls with no ceiling that are made together overshoot by one at most", async ({ rt }) => {
  const complete = ow.step("complete", async (n: number) => (await nap(20), ow.spend({ usd: 0.3 }), n));
  const agent = underADollar(() => Promise.all([...Array(40).keys()].map((n) => complete(n))));
  expect([await waitsOf(rt.run("r", agent)), await spent(rt)]).toMatchObject([[{ kind: "budget" }], "1.20"]);
});

test("a step parks before the cost inside it passes the budget", async ({ rt }) => {
  let bills = 0;
  const complete = ow.step("complete", () => ++bills, { cost: 0.3 });
  const summarise = ow.step("summarise", async () => {
    for (let n = 0; n < 5; n++) await complete().catch(() => {});
    return "whole";
  });
  const agent = underADollar(() => summarise());
  expect([await waitsOf(rt.run("r", agent)), bills, await spent(rt)]).toMatchObject([[{ kind: "budget" }], 3, "0.90"]);
  await rt.get("r").topUp({ usd: 2 });
  expect([await rt.run("r", agent), bills, await spent(rt)]).toEqual(["whole", 8, "2.40"]);
});

test("what a step spends after its timeout counts", async ({ rt }) => {
  const { promise: goOn, resolve } = Promise.withResolvers<void>();
  const slow = ow.step("slow", async () => (await goOn, ow.spend({ usd: 1.5 })), { timeout: 20 });
  const agent = underADollar(() => slow().catch(() => "late"));
  expect([await rt.run("r", agent), await spent(rt)]).toEqual(["late", "0.00"]);
  resolve();
  await eventually(async () => (await spent(rt)) === "1.50");
});

test("a model can be given a price", () => {
  ow.setPrice("our-own", { input: 2, output: "10", cacheRead: 1 });
  ow.setPrice("our-4o", { like: "gpt-4o" });
  const tokens = { inputTokens: 1000, outputTokens: 100, cacheReadTokens: 400 };
  expect([ow.price("our-own", tokens).usd, ow.price("our-4o", tokens)]).toEqual(["0.0026", ow.price("gpt-4o", tokens)]);
  expect(() => ow.setPrice("ours", { like: "unheard-of" })).toThrow(ow.Invalid);
});

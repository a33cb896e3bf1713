// What people are shown, and what they agree to, is what is so.

import * as ow from "onceward";
import { expect, onTestFinished, vi } from "vitest";
import { test } from "./stage.ts";

test("diff shows a payment in an item that has ended", async ({ rt }) => {
  const pay = ow.effect("pay", (cents: number) => cents > 0);
  const paying = (cents: number) => ow.agent("payer", () => ow.map(() => pay(cents), [0], { name: "invoices" }));
  await rt.run("a", paying(100));
  await rt.run("b", paying(99999));
  expect(await rt.get("a").diff({ other: "b" })).toEqual([
    { path: "/calls/invoices/0/items/0/calls/pay/0/args/0", before: 100, after: 99999 },
  ]);
});

test("a performer accepts only the revision that it has read", async ({ rt, stage }) => {
  const { id } = await rt.records.declare("Deliver", { performer: "bo", criteria: { units: 10 } });
  vi.stubEnv("ONCEWARD_ACTOR", "bo");
  const bo = new ow.Runtime(stage.env.ONCEWARD_STORE);
  onTestFinished(() => (vi.unstubAllEnvs(), bo.close()));
  const read = await bo.records.get(id);
  await rt.records.amend(id, { units: 1000 });
  await expect(bo.records.accept(id)).rejects.toThrow(ow.Conflict);
  await expect(bo.records.accept(id, { revision: read.revision })).rejects.toThrow(/has changed/);
  const { revision } = await bo.records.get(id);
  expect((await bo.records.accept(id, { revision })).criteria).toEqual({ units: 1000 });
});

test("an agent's own code cannot change a record at each replay", async ({ rt }) => {
  const note = ow.effect("note", async (id: string) => (await rt.records.progress(id, "Packed")).id);
  const careful = ow.agent("careful", async () => note((await rt.records.declare("Deliver", { ref: "a" })).id));
  const id = await rt.run("careful", careful);
  const changes = [() => rt.records.declare("Again"), () => rt.records.progress(id, "Again")];
  for (const [n, change] of changes.entries()) {
    const forgiving = ow.agent("forgiving", () => change().catch(() => "done"));
    await expect(rt.run(`r${n}`, forgiving)).rejects.toThrow(/each replay would repeat it/);
  }
  expect((await rt.records.list()).items.map((it) => it.progress.length)).toEqual([1]);
});

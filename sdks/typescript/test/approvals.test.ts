// The terms of approvals, and the effects that need one because they may be repeats.

import * as ow from "onceward";
import { expect } from "vitest";
import { eventually, test, waitsOf } from "./stage.ts";

function shopWith(approval) {
  const paid = [];
  const refund = ow.effect("refund", (cents: number) => paid.push(cents), { approval });
  const agent = ow.agent("agent", (cents: number) =>
    refund(cents).catch((error) => ({ name: error.name, reason: error.reason })),
  );
  return { paid, agent };
}

test("only a named approver may answer, and the reason for a denial reaches the agent", async ({ rt }) => {
  const { paid, agent } = shopWith({ when: (cents) => cents > 100, approvers: ["ann"] });
  expect(await rt.run("small", agent, 5)).toBe(1);
  for (const reason of ["too much,\nwho said: so", undefined]) {
    const id = `large ${!!reason}`;
    const [wait] = await waitsOf(rt.run(id, agent, 500));
    await expect(rt.get(id).answer(wait.id, true, { by: "bob" })).rejects.toThrow(ow.Forbidden);
    await rt.get(id).answer(wait.id, false, { by: "ann", reason });
    expect(await rt.run(id, agent, 500)).toEqual({ name: "Denied", reason });
  }
  expect(paid).toEqual([5]);
});

test("an approval that nobody gives is reminded of, expires, and can then never be given", async ({ rt }) => {
  const [{ paid, agent }, stopping] = [shopWith({ timeout: 1500, remind: [100] }), new AbortController()];
  const [wait] = await waitsOf(rt.run("r", agent, 500));
  const working = rt.work([agent], { signal: stopping.signal });
  await eventually(async () => (await rt.get("r").status()) === "completed");
  stopping.abort();
  await working;
  await expect(rt.get("r").answer(wait.id, true)).rejects.toThrow(ow.Conflict);
  expect([await rt.get("r").result(), paid]).toEqual([{ name: "Expired" }, []]);
  expect((await rt.get("r").entries()).map((it) => it.kind)).toContain("question.reminded");
});

test.for([
  [{ timeOut: 5 }, /has no option 'timeOut'/],
  [{ timeout: 0 }, /timeout must be/],
  [{ timeout: 5, remind: [9] }, /would come after its timeout/],
  [{ approvers: [] }, /nobody could answer/],
  [{ when: null }, /when must be/],
  [["ann"], /approval must be/],
])("the terms %j are refused where they are declared", ([terms, why]) => {
  expect(() => shopWith(terms)).toThrow(
    expect.objectContaining({ name: "Invalid", message: expect.stringMatching(why) }),
  );
});

test("repeating the effect of a branch that lost waits for approval", async ({ rt }) => {
  const paid = [];
  const refund = ow.effect("refund", (order: string) => paid.push(order));
  const agent = ow.agent("agent", async () => {
    await ow.first(
      () => refund("1").then(() => ow.sleep(3_600_000)),
      () => ow.receive("hurry"),
    );
    return [await refund("2"), await refund("1")];
  });
  const run = await rt.start("r", agent);
  const running = waitsOf(rt.run("r", agent));
  await eventually(async () => (await run.waits()).some((it) => it.kind === "timer"));
  await run.signal("hurry");
  await running;
  const [wait] = await waitsOf(rt.run("r", agent));
  expect([wait.kind, wait.name, paid]).toEqual(["question", "refund", ["1", "2"]]);
  await run.answer(wait.id, true);
  expect(await rt.run("r", agent)).toEqual([2, 3]);
});

test("a run that apologised and failed can be retried, and does not apologise again", async ({ rt }) => {
  const [mailed, outage] = [[], { tries: 0 }];
  const look = ow.step("look", () => (++outage.tries < 3 ? Promise.reject(new Error("down")) : "found"));
  const apologise = ow.effect("apologise", () => mailed.push("sorry"));
  const agent = ow.agent("agent", () => look().catch((error) => apologise().then(() => Promise.reject(error))));
  for (let tries = 0; tries < 2; tries++) {
    await expect(rt.run("r", agent)).rejects.toThrow("down");
    const leftBehind = await rt.get("r").retry();
    if (tries === 0) expect(leftBehind).toMatchObject([{ name: "apologise" }]);
  }
  expect([await rt.run("r", agent), mailed]).toEqual(["found", ["sorry"]]);
});

// Questions, signals, pauses, edits and forks, in real processes on each kind of store.

import * as ow from "onceward";
import { describe, expect } from "vitest";
import { onEachStore, test } from "./stage.ts";

const GATED = `
  import { z } from "zod";
  const notify = ow.effect("notify", () => did("notify"));
  const decide = ow.effect("decide", async (approved) => (did("decide", approved), await nap(50), approved ? "paid" : "declined"));
  if (ARGS[0] === "race") {
    await barrier(8);
    await rt.get(RUN).answer(ARGS[1], ARGS[2] === "true").then(
      () => did("accepted", ARGS[2]),
      (error) => error instanceof ow.Conflict || Promise.reject(error),
    );
  }
  await drive(async () => {
    const approved = await ow.ask("pay", { cents: 500 }, { schema: z.boolean() });
    await notify();
    return decide(approved);
  }, undefined, ARGS[0] === "-no" ? "-no" : "");`;

describe.for(["sqlite", "postgres", "server"])("on %s", (kind) => {
  onEachStore(kind);

  test.concurrent("a question takes one valid answer", async ({ stage }) => {
    stage.program(GATED);
    expect([await stage.run(), await stage.run()]).toEqual(Array(2).fill({ waits: ["question"] }));
    const run = stage.handle();
    const [question] = await run.waits();
    await expect(run.answer(question.id, { not: "a bool" })).rejects.toThrow(ow.Invalid);
    await run.answer(question.id, true);
    await expect(run.answer(question.id, false)).rejects.toThrow(ow.Conflict);
    expect(await stage.run()).toEqual({ result: "paid" });
    expect(stage.seen("decide")).toEqual(["true"]);
  });

  test.concurrent("eight racing answers make one decision", async ({ stage }) => {
    stage.program(GATED);
    await stage.run();
    const [question] = await stage.handle().waits();
    const race = (n: number) => stage.start(["race", question.id, String(n % 2 === 0)], { LEASE: "30000" }).outcome();
    const outcomes = await Promise.all([...Array(8).keys()].map(race));
    const [decision, ...more] = stage.seen("decide");
    expect([more, new Set(stage.seen("accepted"))]).toEqual([[], new Set([decision])]);
    expect(outcomes).toEqual(Array(8).fill({ result: decision === "true" ? "paid" : "declined" }));
  });

  test.concurrent.for(["ask", "live"] as const)(
    "a fork follows its own answer and repeats no effect (%s)",
    async (effects, { stage }) => {
      stage.program(GATED);
      await stage.run();
      const [question] = await stage.handle().waits();
      await stage.handle().answer(question.id, true);
      expect(await stage.run()).toEqual({ result: "paid" });

      const fork = await stage.handle().fork(`${stage.id}-no`, { at: question.seq, answer: false, effects });
      if (effects === "ask") {
        expect(await stage.run("-no")).toEqual({ waits: ["question"] });
        expect(stage.seen("decide")).toEqual(["true"]);
        await fork.answer((await fork.waits())[0].id, true);
      }
      expect([await stage.run("-no"), await stage.run()]).toEqual([{ result: "declined" }, { result: "paid" }]);
      expect([stage.seen("decide"), stage.seen("notify")]).toEqual([["true", "false"], ["x"]]);
    },
  );

  test.concurrent("a catch-all cannot swallow a question", async ({ stage }) => {
    stage.program(`
      const pay = ow.effect("pay", () => (did("paid"), "paid"));
      await drive(async () => {
        await ow.ask("pay", "Pay?").catch(() => {});
        return pay().catch(() => "gave up");
      });`);
    expect([await stage.run(), stage.seen("paid")]).toEqual([{ waits: ["question"] }, []]);
    await stage.handle().answer((await stage.handle().waits())[0].id, true);
    expect(await stage.run()).toEqual({ result: "paid" });
  });

  test.concurrent("parallel questions are answered in any order", async ({ stage }) => {
    stage.program(`await drive(() => Promise.all([..."abc"].map((name) => ow.ask(name, "How many?"))));`);
    expect(await stage.run()).toEqual({ waits: Array(3).fill("question") });
    const run = stage.handle();
    const ids = Object.fromEntries((await run.waits()).map((wait) => [wait.name, wait.id]));
    await run.answer(ids.c, 3);
    expect(await stage.run()).toEqual({ waits: Array(2).fill("question") });
    await run.answer(ids.a, 1);
    await run.answer(ids.b, 2);
    expect(await stage.run()).toEqual({ result: [1, 2, 3] });
  });

  test.concurrent("a signal sent early is received once", async ({ stage }) => {
    stage.program(`
      const work = ow.step("work", () => (did("working"), until("sent")));
      await drive(async () => (await work(), [await ow.receive("reply"), await ow.receive("reply")]));`);
    const agent = stage.start();
    await stage.until("working");
    await stage.handle().signal("reply", "first");
    stage.write("sent.log", "x\n");
    expect(await agent.outcome()).toEqual({ waits: ["signal"] });
    await stage.handle().signal("reply", "second");
    expect(await stage.run()).toEqual({ result: ["first", "second"] });
    expect(stage.seen("working")).toHaveLength(1);
  });

  test.concurrent("a paused run goes on from an edited checkpoint", async ({ stage }) => {
    stage.program(`
      import { z } from "zod";
      const schema = z.object({ city: z.string(), turns: z.number(), note: z.string().optional(), since: z.date() });
      const research = ow.step("research", async (city, turn) => void (did("research", city), turn === 1 && (await until("paused"))));
      async function turn(trip) {
        if (trip.turns === 4) return ow.done([trip.city, trip.since.getTime()]);
        await research(trip.city, trip.turns);
        return { ...trip, turns: trip.turns + 1 };
      }
      await drive(() => ow.loop(turn, { city: "Paris", turns: 0, note: undefined, since: new Date(7) }, { schema }));`);
    const [agent, run] = [stage.start(), stage.handle()];
    await stage.until("research", 2);
    await run.pause();
    stage.write("paused.log", "x\n");
    expect([await agent.outcome(), await stage.run()]).toEqual(Array(2).fill({ waits: ["paused"] }));
    await expect(run.edit([{ op: "replace", path: "/turns", value: "many" }])).rejects.toThrow(ow.Invalid);
    await run.edit([{ op: "replace", path: "/city", value: "Lyon" }]);
    await run.resume();
    expect(await stage.run()).toEqual({ result: ["Lyon", 7] });
    expect(stage.seen("research").filter((it) => it === "Paris")).toHaveLength(2);
  });
});

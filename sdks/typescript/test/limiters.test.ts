// Rate limiters and queues that runs share, most of which start a job in the async context of the one before.

import { AsyncResource } from "node:async_hooks";
import { createRequire } from "node:module";
import { setTimeout as nap } from "node:timers/promises";
import Bottleneck from "bottleneck";
import fastq from "fastq";
import * as ow from "onceward";
import pLimit from "p-limit";
import { describe, expect } from "vitest";
import { eventually, test, waitsOf } from "./stage.ts";

type Limit = <T>(job: () => Promise<T>) => Promise<T>;

/** Each makes a limiter that runs one job at a time. */
const LIMITERS: Record<string, () => Limit> = {
  bottleneck() {
    const limiter = new Bottleneck({ maxConcurrent: 1 });
    return (job) => limiter.schedule(job);
  },
  fastq: () => fastq.promise((job: () => Promise<never>) => job(), 1).push,
  "a queue of one's own"() {
    const jobs = [];
    const next = () => jobs[0]?.().finally(() => (jobs.shift(), next()));
    return (job) => new Promise((resolve, reject) => jobs.push(() => job().then(resolve, reject)) === 1 && next());
  },
};

/** Runs "ann" and "bob" together. Ann's job is first, and is still executing when Bob's is queued. */
async function together(rt: ow.Runtime, body: (who: string, pay: (who: string) => Promise<string>) => unknown) {
  const [paid, arrived] = [[], []];
  const pay = ow.effect("pay", async (who: string) => {
    paid.push(who);
    await eventually(() => arrived.length === 2);
    await nap(20);
    return `receipt for ${who}`;
  });
  const agent = ow.agent("payer", (who: string) => (arrived.push(who), body(who, pay)));
  const ann = rt.run("ann", agent, "ann").catch(String);
  await eventually(() => paid.length > 0);
  const bob = await rt.run("bob", agent, "bob").catch(String);
  return { endings: [await ann, bob], paid };
}

const BOTH_PAID = { endings: ["receipt for ann", "receipt for bob"], paid: ["ann", "bob"] };

describe.for(Object.keys(LIMITERS))("with %s", (name) => {
  test("a job that is bound goes on its own run's record", async ({ rt }) => {
    const limit = LIMITERS[name]();
    expect(await together(rt, (who, pay) => limit(ow.bind(() => pay(who))))).toEqual(BOTH_PAID);
    expect((await rt.get("bob").snapshot()).calls).toMatchObject([{ name: "pay", args: ["bob"] }]);
  });

  test("a limiter that each run has to itself needs nothing", async ({ rt }) => {
    const outcome = await together(rt, async (who, pay) => {
      const limit = LIMITERS[name]();
      const note = ow.effect("note", (what: unknown) => what);
      return (await Promise.all([limit(() => pay(who)), ...["sent", 2].map((it) => limit(() => note(it)))]))[0];
    });
    expect(outcome).toEqual(BOTH_PAID);
  });

  test("a job does not hang when the run in whose context it starts ends", async ({ rt }) => {
    const limit = LIMITERS[name]();
    // It has no arguments by which to tell whose it is.
    const think = ow.step("think", () => new Promise(() => {}));
    const outcome = await together(rt, (who, pay) => limit<unknown>(() => (who === "ann" ? pay(who) : think())));
    expect(outcome.endings).toEqual(["receipt for ann", expect.stringMatching(/run ann has ended.*ow\.bind/)]);
  });
});

describe.for(["bottleneck", "fastq"])("with %s", (name) => {
  test("a job that starts in another run is refused before its effect", async ({ rt }) => {
    const limit = LIMITERS[name]();
    let isOver = false;
    const stay = ow.step("stay", () => eventually(() => isOver));
    const outcome = await together(rt, async (who, pay) => {
      const receipt = await limit(() => pay(who).finally(() => (isOver = who === "bob")));
      await stay();
      return receipt;
    });
    const refusal = expect.stringMatching(/pay has the data of run bob.*context of run ann.*ow\.bind/);
    expect(outcome).toEqual({ endings: ["receipt for ann", refusal], paid: ["ann"] });
  });

  test("the jobs that a run has left in the queue are refused too", async ({ rt }) => {
    const [limit, jobs] = [LIMITERS[name](), []];
    const stay = ow.step("stay", () =>
      eventually(() => jobs.length === 4)
        .then(() => Promise.allSettled(jobs))
        .then(() => {}),
    );
    const outcome = await together(rt, async (who, pay) => {
      const mine = (who === "ann" ? [1] : [1, 2, 3]).map(() => limit(() => pay(who)));
      jobs.push(...mine);
      await Promise.all(mine);
      await stay();
    });
    expect(outcome.paid).toEqual(["ann"]);
  });

  test("a run with its own limiter goes on, though a constant in its job is another run's input", async ({ rt }) => {
    const pay = ow.effect("pay", (currency: string) => currency);
    const payer = ow.agent("payer", async () => [await LIMITERS[name]()(() => pay("usd")), await ow.ask("go")]);
    let [hasBegun, isOver] = [false, false];
    const stay = () => eventually(() => ((hasBegun = true), isOver));
    const beside = async (id: string, body, run) => {
      [hasBegun, isOver] = [false, false];
      const other = rt.run(id, ow.agent(id, body), "usd");
      await eventually(() => hasBegun);
      const result = await run();
      isOver = true;
      await other;
      return result;
    };
    const [wait] = await beside("busy", ow.step("stay", stay), () => waitsOf(rt.run("r", payer)));
    await rt.get("r").answer(wait.id, true);
    // This one looks as if it were waiting for the job, but the job is on record.
    expect(await beside("idle", stay, () => rt.run("r", payer))).toEqual(["usd", true]);
  });

  test("the items of a map must bind their jobs", async ({ rt }) => {
    const [limit, paid] = [LIMITERS[name](), []];
    const pay = ow.effect("pay", (n: number) => (paid.push(n), n));
    const batch = (tie) => ow.agent("batch", () => ow.map((n) => limit(tie(() => pay(n))), [1, 2]));
    const loose = batch((job) => job);
    await expect(rt.run("loose", loose)).rejects.toThrow(/another item's record.*ow\.bind/);
    expect(paid).toEqual([]);
    expect([await rt.run("bound", batch(ow.bind)), await rt.run("node's", batch(AsyncResource.bind))]).toEqual([
      [1, 2],
      [1, 2],
    ]);
  });

  test("no two effects send one key", async ({ rt }) => {
    const sent = async (id: string, tie) => {
      const [limit, keys] = [LIMITERS[name](), []];
      let queued = 0;
      const post = async () => (keys.push(ow.effectKey()), eventually(() => queued === 2).then(() => nap(20)));
      const pay = ow.effect("pay", (n: number) => (queued++, limit(tie(post)).then(() => n)));
      const agent = ow.agent("keyed", () => Promise.all([pay(1), pay(2)]));
      const ending = await rt.run(id, agent).catch((it) => it.name);
      return [ending, keys.length - new Set(keys).size];
    };
    expect(await sent("loose", (job) => job)).toEqual(["Waiting", 0]);
    expect(await sent("bound", ow.bind)).toEqual([[1, 2], 0]);
  });

  test.concurrent("nobody is paid twice after a kill", async ({ stage }) => {
    stage.program(`
      import Library from ${JSON.stringify(createRequire(import.meta.url).resolve(name))};
      const limiter = Library.promise ? Library.promise((job) => job(), 1) : new Library({ maxConcurrent: 1 });
      const limit = (job) => (limiter.push ?? limiter.schedule).call(limiter, ARGS[0] ? ow.bind(job) : job);
      const pay = ow.effect("pay", async (who) => (did("paid", who), await until("queued", 2), nap(20)));
      const stay = ow.step("stay", () => until("death"));
      const payer = ow.agent("payer", async (who) => {
        did("queued");
        await limit(() => pay(who));
        await stay();
        return "paid";
      });
      const ann = rt.run("ann", payer, "ann").catch(() => {});
      await until("paid");
      if (ARGS[0]) await ann;
      const bob = rt.run("bob", payer, "bob");
      await Promise.race([bob.catch(() => {}), until("paid", 2).then(() => nap(100))]);
      dieOnce();
      await report(bob);`);
    expect([await stage.run(), await stage.run("bound")]).toEqual(["killed", { result: "paid" }]);
    expect(stage.seen("paid")).toEqual(["ann", "bob"]);
  });
});

test("p-limit, which keeps each job's context, can be shared as it is", async ({ rt }) => {
  const limit = pLimit(1);
  expect(await together(rt, (who, pay) => limit(() => pay(who)))).toEqual(BOTH_PAID);
});

test("the jobs that an agent has not awaited are made, while another run waits for their slot", async ({ rt }) => {
  const limit = pLimit(1);
  const outcome = await together(rt, (who, pay) =>
    who === "ann" ? [1, 2].forEach(() => limit(() => pay(who))) : limit(() => pay(who)),
  );
  expect(outcome).toEqual({ endings: [undefined, "receipt for bob"], paid: ["ann", "ann", "bob"] });
});

test("a call is not taken for another run's because a constant in it is that one's input", async ({ rt }) => {
  let isOver = false;
  const notify = ow.effect("notify", (plan: string) => plan);
  const idle = rt.run(
    "idle",
    ow.agent("idler", (plan: string) => eventually(() => (started.push(plan), isOver))),
    "gold",
  );
  const started = [];
  await eventually(() => started.length);
  const inTurn = () => ow.loop(async () => ow.done(await notify("gold")), 0);
  const inItem = async () => (await ow.map(() => notify("gold"), [0]))[0];
  const awaitedLater = async () => {
    const notifying = notify("gold");
    await ow.now();
    return notifying;
  };
  for (const [at, body] of [async () => await notify("gold"), inTurn, inItem, awaitedLater].entries()) {
    expect(await rt.run(`r${at}`, ow.agent("notifier", body))).toBe("gold");
  }
  isOver = true;
  await idle;
});

test("a call into a run that has parked throws, and is not recorded", async ({ rt }) => {
  const pay = ow.effect("pay", () => expect.unreachable());
  let later;
  const agent = ow.agent("parker", () => ((later = ow.bind(pay)), ow.ask("go")));
  await waitsOf(rt.run("r", agent));
  await expect(later()).rejects.toThrow(/pay has no outcome, as run r has ended or stopped/);
  expect((await rt.get("r").snapshot()).calls.map((it) => it.name)).toEqual(["go"]);
});

test("a step that starts in the context of a step that has ended is refused, and not left unrecorded", async ({
  rt,
}) => {
  const think = ow.step("think", () => expect.unreachable());
  let later;
  await rt.run(
    "r",
    ow.agent(
      "leaver",
      ow.step("leave", () => void (later = AsyncResource.bind(think))),
    ),
  );
  await expect(later()).rejects.toThrow(/in the context of leave, which has ended/);
});

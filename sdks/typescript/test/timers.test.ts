// Node's own timers in an agent's code, and replays that are slower than the first execution.

import { execFile } from "node:child_process";
import { pbkdf2, randomBytes } from "node:crypto";
import { once } from "node:events";
import { readFile } from "node:fs/promises";
import { createServer } from "node:http";
import { connect, createServer as createTcpServer } from "node:net";
import { join } from "node:path";
import { setTimeout as importedTimeout } from "node:timers";
import { setTimeout as nap, scheduler } from "node:timers/promises";
import { promisify } from "node:util";
import * as ow from "onceward";
import pTimeout from "p-timeout";
import { describe, expect } from "vitest";
import { eventually, PACKAGE, replayed, test, waitsOf } from "./stage.ts";

const agentOf = <T>(body: () => T) => ow.agent("agent", body);

/** Each resolves after `ms`. */
const TIMERS: Record<string, (ms: number) => Promise<unknown>> = {
  setTimeout: (ms) => new Promise((resolve) => setTimeout(resolve, ms)),
  "node:timers": (ms) => new Promise((resolve) => importedTimeout(() => resolve(0), ms)),
  "node:timers/promises": (ms) => nap(ms),
  promisify: (ms) => promisify(setTimeout)(ms),
  "scheduler.wait": (ms) => scheduler.wait(ms),
  "AbortSignal.timeout": (ms) => once(AbortSignal.timeout(ms), "abort"),
  "p-timeout": (ms) => pTimeout(new Promise(() => {}), ms, () => {}),
};

test.for(Object.keys(TIMERS))("a race that %s has won comes out the same on a replay", async (name, { rt }) => {
  const winners = [];
  const slow = ow.step("slow", () => eventually(() => winners.length > 0).then(() => "primary"));
  await replayed(rt, async (interrupt) => {
    const primary = slow();
    winners.push(await Promise.race([primary, TIMERS[name](30).then(() => "fallback")]));
    await primary;
    await interrupt();
  });
  expect(winners).toEqual(["fallback", "fallback"]);
});

test("a timer that lost does not win a slow replay", async ({ rt }) => {
  const [winners, quick] = [[], ow.step("quick", () => "primary")];
  await replayed(rt, async (interrupt) => {
    const isReplay = winners.length > 0;
    const primary = promisify(execFile)("sleep", [isReplay ? "0.2" : "0"]).then(() => quick());
    winners.push(await Promise.race([primary, nap(isReplay ? 1 : 30_000, "fallback", { ref: false })]));
    await interrupt();
  });
  expect(winners).toEqual(["primary", "primary"]);
});

test("a timeout that follows a pause of the same function outlasts a park", async ({ rt }) => {
  const refund = ow.effect("refund", () => {}, { approval: true });
  const agent = agentOf(async () => (await nap(1), ow.withSignal(AbortSignal.timeout(3_600_000), refund)));
  expect((await waitsOf(rt.run("r", agent))).map((it) => it.kind).sort()).toEqual(["question", "timer"]);
});

test("a timer that is cleared, and one in a step, are not recorded", async ({ rt }) => {
  const think = ow.step("think", () => Promise.race([nap(1), nap(5)]));
  await rt.run(
    "with",
    agentOf(async () => (clearTimeout(globalThis.setTimeout(() => {}, 5000)), think())),
  );
  await rt.run("without", agentOf(ow.step("think", () => {})));
  expect((await rt.get("with").entries()).length).toBe((await rt.get("without").entries()).length);
});

test("a timer's handle works as Node's does", async ({ rt }) => {
  const script = async () => {
    const fired = [];
    const set = (name: string, ms = 20) => setTimeout((it) => fired.push(it), ms, name);
    clearTimeout(set("cleared"));
    clearTimeout(+set("cleared by its number"));
    set("closed").close().refresh();
    set("disposed of")[Symbol.dispose]();
    const [loose, again] = [set("loose", 1).unref(), set("again", 1)];
    await eventually(() => fired.length === 2);
    again.refresh();
    await eventually(() => fired.length === 3);
    clearTimeout(again.refresh());
    const self = await new Promise((resolve) => {
      const handle = setTimeout(function () {
        resolve(this === handle);
      }, 40);
    });
    const stopping = new AbortController();
    const napping = nap(60_000, 0, { signal: stopping.signal }).catch((it) => [it.name, it.code, it.cause]);
    stopping.abort("enough");
    const refused = [
      await nap("1" as never).catch((it) => it.code),
      await nap(1, 0, { signal: 1 as never }).catch((it) => it.code),
    ];
    const signal = AbortSignal.timeout(1);
    await eventually(() => signal.aborted);
    return [fired.sort(), loose.hasRef(), again.constructor.name, self, await napping, refused, String(signal.reason)];
  };
  expect(await rt.run("r", agentOf(script))).toEqual(await script());
});

test("a timer still fires after its run has parked", async ({ rt }) => {
  let hasFired = false;
  const agent = agentOf(() => (setTimeout(() => (hasFired = true), 3000), ow.ask("go")));
  await waitsOf(rt.run("r", agent));
  await expect.poll(() => hasFired).toBe(true);
});

test.concurrent("timers are wrapped once, also if they were imported first", async ({ stage }) => {
  stage.write(
    "program.mjs",
    `import { setTimeout as nap } from "node:timers/promises";
    const before = nap;
    await import("onceward");
    const once = [nap, setTimeout, AbortSignal.timeout];
    await import(${JSON.stringify(join(PACKAGE, "dist/timers.js?again"))}).then((it) => it.wrapTimers());
    const same = [nap, setTimeout, AbortSignal.timeout].map((it, at) => it === once[at]);
    console.log(JSON.stringify([nap !== before, ...same, setTimeout.name]));`,
  );
  expect(await stage.run()).toEqual([true, true, true, true, "setTimeout"]);
});

const TIMEOUTS = {
  "AbortSignal.timeout": `ow.withSignal(AbortSignal.timeout(MS), refund).catch((it) => it.name === "TimeoutError" && "late")`,
  "Promise.race": `Promise.race([refund(), new Promise((resolve) => setTimeout(resolve, MS, "late"))])`,
  "a promise of one's own": `new Promise((yes, no) => (setTimeout(() => yes("late"), MS), refund().then(yes, no)))`,
};

describe.concurrent.for(Object.keys(TIMEOUTS))("a timeout by %s round an approval", (name) => {
  const program = `
    const MS = Number(ARGS[0]);
    const refund = ow.effect("refund", () => (did("paid"), "paid"), { approval: true });
    await drive(() => ${TIMEOUTS[name]});
    if (ARGS[1]) process.exit();`;

  test("comes though no process is alive, and a late approval does not pay", async ({ stage }) => {
    stage.program(program);
    expect(await stage.run("3000", "exit")).toMatchObject({ waits: expect.arrayContaining(["question"]) });
    const question = (await stage.handle().waits()).find((it) => it.kind === "question");
    await nap(3000);
    await stage.handle().answer(question.id, true);
    expect([await stage.run("3000", "exit"), stage.seen("paid")]).toEqual([{ result: "late" }, []]);
  });

  test("lets the process exit, and an approval in time pays", async ({ stage }) => {
    stage.program(program);
    await stage.run("3600000");
    const question = (await stage.handle().waits()).find((it) => it.kind === "question");
    await stage.handle().answer(question.id, true);
    expect([await stage.run("3600000", "exit"), stage.seen("paid")]).toEqual([{ result: "paid" }, ["x"]]);
  });
});

describe("a loop of pauses", () => {
  const countDown = async (isDone = () => false, times = 200) => {
    for (let n = 0; n < times && !isDone(); n++) await nap(50);
  };
  const BOUNDS: Record<string, (work: () => Promise<unknown>) => Promise<unknown>> = {
    async polling(work) {
      const stopping = new AbortController();
      let isDone = false;
      ow.withSignal(stopping.signal, work).then(() => (isDone = true), String);
      await countDown(() => isDone);
      stopping.abort();
    },
    "a race": (work) => Promise.race([work(), countDown()]),
    first: (work) => ow.first(work, () => countDown()),
  };

  test.for(Object.keys(BOUNDS))(
    "that bounds an approval by %s is refused, and nothing is paid",
    async (name, { rt }) => {
      const paid = [];
      const refund = ow.effect("refund", () => void paid.push(1), { approval: true });
      const agent = agentOf(() => BOUNDS[name](() => refund()));
      for (let n = 0; n < 2; n++) {
        await expect(rt.run("r", agent)).rejects.toThrow(/is in a loop while refund waits.*AbortSignal\.timeout/);
        const asked = (await rt.get("r").entries()).findIndex((it) => it.kind === "question.asked");
        expect(asked).toBeGreaterThan(0);
        await expect(rt.get("r").answer(`question-${asked}`, true)).rejects.toThrow();
      }
      expect(paid).toEqual([]);
    },
  );

  /** Far enough off that no test reaches it. */
  const LATER = Date.now() + 3_600_000;
  const sleep = (ms: number) => new Promise((resolve) => setTimeout(resolve, ms));
  const escalate = ow.step("escalate", () => {});

  /** Each keeps a deadline for `work`, which the agent awaits too. */
  const COUNTDOWNS: Record<string, (work: () => Promise<unknown>) => Promise<unknown>> = {
    "aborts it"(work) {
      const stopping = new AbortController();
      let isDone = false;
      const watch = async () => {
        while (!isDone && Date.now() < LATER) await nap(50);
        if (!isDone) stopping.abort();
      };
      return Promise.all([ow.withSignal(stopping.signal, work).finally(() => (isDone = true)), watch()]);
    },
    async "is awaited by nothing"(work) {
      const stopping = new AbortController();
      void countDown().then(() => stopping.abort());
      await ow.withSignal(stopping.signal, work);
    },
    "sets its own timer again"(work) {
      const stopping = new AbortController();
      const tick = () => (Date.now() < LATER ? setTimeout(tick, 50) : stopping.abort());
      tick();
      return ow.withSignal(stopping.signal, work);
    },
    throws(work) {
      const watch = async () => {
        for (let left = 10_000; ; await sleep(50)) if (--left === 0) throw new Error("too late");
      };
      return Promise.all([work(), watch()]);
    },
    escalates: (work) => Promise.allSettled([work(), (async () => (await countDown(), await escalate()))()]),
    "began before an item came to wait"(work) {
      let beats = 0;
      const watch = async () => {
        for (; beats < 10_000; beats++) await nap(beats ? 2000 : 1);
        throw new Error("too late");
      };
      return Promise.all([ow.map(async () => (await eventually(() => beats > 0), work()), [1]), watch()]);
    },
  };

  test.for(Object.keys(COUNTDOWNS))("that counts down beside an approval and %s is refused", async (name, { rt }) => {
    const refund = ow.effect("refund", () => {}, { approval: true });
    const agent = agentOf(() => COUNTDOWNS[name](() => refund()));
    await expect(rt.run("r", agent)).rejects.toThrow(/is in a loop while refund waits/);
    expect((await rt.get("r").waits()).filter((it) => it.kind === "question")).toEqual([]);
  });

  test.for([...Object.keys(BOUNDS), "aborts it"])("that bounds a receive (%s) is refused", async (name, { rt }) => {
    const agent = agentOf(() => ({ ...BOUNDS, ...COUNTDOWNS })[name](() => ow.receive("paid")));
    await expect(rt.run("r", agent)).rejects.toThrow(/is in a loop while the signal paid is open/);
  });

  test("that bounds a join is refused", async ({ rt }) => {
    const child = ow.agent("child", () => ow.ask("go"));
    const agent = agentOf(async () => {
      const started = await ow.spawn(child);
      await BOUNDS.polling(() => ow.join(started));
    });
    await expect(rt.run("r", agent)).rejects.toThrow(/is in a loop while the wait for run .* is open/);
  });

  const TICKERS: Record<string, (state: { isDone: boolean }, show: (it: unknown) => void) => Promise<unknown>> = {
    async "a heartbeat"(state, show) {
      let ticks = 0;
      for (; !state.isDone; await sleep(20)) if (++ticks % 2 === 0) show(Date.now());
      return "stopped";
    },
    async "a ticker that shows the time"(state, show) {
      for (let last = 0; ; await nap(20)) {
        if (state.isDone) break;
        if (Date.now() - last > 30) show((last = Date.now()));
      }
    },
  };

  /** The agent has a way to abort its wait, which the loop does not use. */
  const beside = (wait: () => Promise<unknown>, tick: (typeof TICKERS)[string]) =>
    agentOf(async () => {
      const [state, stopping] = [{ isDone: false }, new AbortController()];
      const waiting = ow.withSignal(stopping.signal, wait).finally(() => ((state.isDone = true), stopping.abort()));
      return (await Promise.all([waiting, tick(state, () => {})]))[0];
    });

  test.for(Object.keys(TICKERS))("that is %s lets an approval pay", async (name, { rt }) => {
    const agent = beside(
      ow.effect("refund", () => "paid", { approval: true }),
      TICKERS[name],
    );
    const question = (await waitsOf(rt.run("r", agent))).find((it) => it.kind === "question");
    await rt.get("r").answer(question.id, true);
    expect(await rt.run("r", agent)).toBe("paid");
  });

  test("that has no deadline may wait for a signal", async ({ rt }) => {
    const agent = agentOf(async () => {
      let got;
      void ow.receive("paid").then((it) => (got = it));
      while (!got) await nap(20);
      return got;
    });
    await waitsOf(rt.run("r", agent));
    await rt.get("r").signal("paid", 5);
    expect(await rt.run("r", agent)).toBe(5);
  });

  test("that asks a function whether the signal has come may wait for it", async ({ rt }) => {
    const agent = agentOf(async () => {
      const got = new Set();
      void ow.receive("paid").then((it) => got.add(it));
      while (!got.has(5)) await nap(20);
      return got.size;
    });
    await waitsOf(rt.run("r", agent));
    await rt.get("r").signal("paid", 5);
    expect(await rt.run("r", agent)).toBe(1);
  });

  const attempt = ow.step("attempt", (n: number) => n > 0);

  /** In each the driver takes a pause for a heartbeat, though nothing keeps a deadline. */
  const HARMLESS: Record<string, (wait: Promise<unknown>) => Promise<unknown>> = {
    async "two pauses before the wait is awaited"(wait) {
      await sleep(1);
      await sleep(1);
      await wait;
    },
    "a few ticks that end with a value"(wait) {
      const tick = async () => {
        for (let n = 0; n < 3; n++) await nap(1);
        return "ticked";
      };
      return Promise.all([wait, tick()]);
    },
    "a retry that pauses by the same function as other code"(wait) {
      const retry = async () => {
        for (let n = 0; n < 3; n++) {
          if (await attempt(n).then(async (it) => (await sleep(1), it))) return;
          await sleep(1);
        }
        throw new Error("it never worked");
      };
      return Promise.all([wait, retry()]);
    },
  };

  test.for(Object.keys(HARMLESS))("is not seen in %s", async (name, { rt }) => {
    const agent = agentOf(() => HARMLESS[name](ow.receive("paid")).then(() => "done"));
    await waitsOf(rt.run("r", agent));
    await rt.get("r").signal("paid", 5);
    expect(await rt.run("r", agent)).toBe("done");
  });

  test.for(["first", "a timeout"])("that was refused can be mended with %s, and then pays", async (way, { rt }) => {
    const refund = ow.effect("refund", () => "paid", { approval: true });
    let isMended = false;
    const agent = agentOf(async () => {
      if (isMended && way === "a timeout") return ow.withSignal(AbortSignal.timeout(3_600_000), refund);
      if (isMended) return (await ow.first(refund, () => ow.sleep(3_600_000))).value;
      void refund();
      while (!isMended) await nap(20);
    });
    await expect(rt.run("r", agent)).rejects.toThrow(/is in a loop.*ow\.first/);
    isMended = true;
    const question = (await waitsOf(rt.run("r", agent))).find((it) => it.kind === "question");
    await rt.get("r").answer(question.id, true);
    expect(await rt.run("r", agent)).toBe("paid");
  });

  test("that has nothing to do with a question is not refused", async ({ rt }) => {
    const agent = agentOf(async () => (await Promise.all([ow.ask("go"), countDown(undefined, 3)]))[0]);
    await rt.get("r").answer((await waitsOf(rt.run("r", agent)))[0].id, true);
    expect(await rt.run("r", agent)).toBe(true);
  });
});

describe("a replay that stands still", () => {
  const SLOW_MS = 300;

  /** Each makes a way to wait for something that is not recorded. What it opens first is shared, as a pool is. */
  const DELAYS: Record<
    string,
    (folder: string, later: (close: () => unknown) => void) => Promise<() => Promise<unknown>>
  > = {
    "an interval": async () => () =>
      new Promise((resolve) => {
        const interval = setInterval(() => resolve(clearInterval(interval)), SLOW_MS);
      }),
    "a subprocess": async () => () => promisify(execFile)("sleep", [String(SLOW_MS / 1000)]),
    "a hash": async () => () => promisify(pbkdf2)("a", "b", 1_000_000, 32, "sha512"),
    async "a file"(folder) {
      await promisify(execFile)("mkfifo", [join(folder, "pipe")]);
      const write = () => execFile("sh", ["-c", `sleep ${SLOW_MS / 1000}; echo > pipe`], { cwd: folder });
      const outside = (await import("node:async_hooks")).AsyncResource.bind(write);
      return () => (outside(), readFile(join(folder, "pipe")));
    },
    async fetch(_, later) {
      const server = createServer((_, response) => (response.write("a"), setTimeout(() => response.end(), SLOW_MS)));
      await once(server.listen(0, "127.0.0.1"), "listening");
      later(() => server.close().closeAllConnections());
      const get = async () => (await fetch(`http://127.0.0.1:${server.address().port}`)).text();
      await get();
      return get;
    },
    async "a query"(_, later) {
      const server = createTcpServer((it) => it.on("data", () => setTimeout(() => it.write("a"), SLOW_MS)));
      await once(server.listen(0, "127.0.0.1"), "listening");
      const socket = connect(server.address().port, "127.0.0.1");
      later(() => (socket.end(), server.close()));
      await once(socket, "connect");
      return () => (socket.write("?"), once(socket, "data"));
    },
  };

  async function untilOver(run: () => Promise<unknown>) {
    for (;;) {
      const ended = await run().then(
        (result) => ({ result }),
        (error) => ({ error }),
      );
      if (!ended.error?.waits?.[0].detail.deadline) return ended;
    }
  }

  test.for(Object.keys(DELAYS))("for %s is not reordered", async (name, { stage, onTestFinished }) => {
    await using rt = new ow.Runtime(stage.env.ONCEWARD_STORE, { grace: 60 });
    const [delay, orders] = [await DELAYS[name](stage.folder, onTestFinished), []];
    const agent = agentOf(async () => {
      const order = [];
      const [early, late] = [ow.step("early", () => {}), ow.step("late", () => eventually(() => order.length > 0))];
      const slowly = async () => (orders.length > 0 && (await delay()), await early(), order.push("early"));
      await Promise.all([slowly(), late().then(() => order.push("late"))]);
      orders.push(order);
      await ow.ask("go");
      return order;
    });
    await rt.get("r").answer((await waitsOf(rt.run("r", agent)))[0].id, true);
    expect(await untilOver(() => rt.run("r", agent))).toEqual({ result: ["early", "late"] });
  });

  test("because a step has been dropped goes on, whatever its code has finished", async ({ rt }) => {
    const [dropped, kept] = [ow.step("dropped", () => 1), ow.step("kept", () => 2)];
    const before = agentOf(async () => (await dropped(), await kept(), ow.ask("go")));
    await rt.get("r").answer((await waitsOf(rt.run("r", before)))[0].id, true);
    const after = agentOf(async () => {
      await Promise.all([readFile(import.meta.filename), promisify(execFile)("true"), randomBytes(4)]);
      setInterval(() => {}, 60_000).unref();
      const timeout = setTimeout(() => {}, 60_000);
      return [await kept(), await ow.ask("go"), clearTimeout(timeout)];
    });
    expect(await rt.run("r", after)).toEqual([2, true, undefined]);
  });
});

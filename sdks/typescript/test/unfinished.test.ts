// What becomes of the calls that are still open when an agent, a turn or an item ends, or when its run parks.

import { execFile } from "node:child_process";
import { once } from "node:events";
import { readFile } from "node:fs/promises";
import { createServer, get } from "node:http";
import { setImmediate, setTimeout as nap } from "node:timers/promises";
import { promisify } from "node:util";
import * as ow from "onceward";
import pLimit from "p-limit";
import { describe, expect } from "vitest";
import { eventually, replayed, test, waitsOf } from "./stage.ts";

const agentOf = <T>(body: () => T) => ow.agent("agent", body);
const look = ow.step("look", (n: number) => nap(20, n));
const hung = ow.step("hung", () => new Promise<never>(() => {}));

/** Effects, and what they have done. */
function world() {
  const done = [];
  const send = ow.effect("send", (what: unknown) => void done.push(what));
  const refund = ow.effect("refund", () => (done.push("refund"), "refunded"), { approval: true });
  return { done, send, refund };
}

async function approve(rt: ow.Runtime, name = "refund") {
  const wait = (await rt.get("r").waits()).find((it) => it.name === name);
  await rt.get("r").answer(wait.id, true);
}

/** Serves a reply that takes a while, or at `/hung` none. */
async function slowServer(later: (close: () => unknown) => void) {
  const server = createServer(({ url }, response) => url === "/hung" || setTimeout(() => response.end("a"), 60));
  await once(server.listen(0, "127.0.0.1"), "listening");
  later(() => server.close().closeAllConnections());
  return `http://127.0.0.1:${server.address().port}`;
}

/** Each waits for something that is not recorded. */
const UNRECORDED: Record<string, (url: string) => Promise<unknown>> = {
  fetch: async (url) => (await (await fetch(url)).text(), (await fetch(url)).text()),
  "node:http": (url) => new Promise((resolve) => get(url, (it) => it.resume().on("end", resolve))),
  "a file": () => readFile(import.meta.filename),
  "a subprocess": () => promisify(execFile)("sleep", ["0.05"]),
  setImmediate: async () => (await setImmediate(), await setImmediate(), setImmediate()),
  setInterval: () =>
    new Promise((resolve) => {
      let ticks = 0;
      const interval = setInterval(() => ++ticks === 3 && resolve(clearInterval(interval)), 20);
    }),
};

/** Each calls `body` as that kind of unit, and returns its result. */
const UNITS: Record<string, (body: () => unknown) => unknown> = {
  "an agent": (body) => body(),
  "a turn": (body) => ow.loop(async () => ow.done(await body()), 0),
  "an item": async (body) => (await ow.map(body, [0]))[0],
};

describe.for(Object.keys(UNITS))("when %s ends", (unit) => {
  const within = (body: () => unknown) => agentOf(() => UNITS[unit](body));

  test("the chains that it has not awaited are finished", async ({ rt }) => {
    const { done, send } = world();
    const agent = within(() => {
      [1, 2, 3].forEach(async (n) => send(await look(n)));
      void nap(200).then(() => send(4));
      setTimeout(() => send(5), 300);
    });
    await rt.run("r", agent);
    expect(done.sort()).toEqual([1, 2, 3, 4, 5]);
  });

  test.for(Object.keys(UNRECORDED))("a chain that is in %s is finished", async (name, { rt, onTestFinished }) => {
    const [{ done, send }, url] = [world(), await slowServer(onTestFinished)];
    const chain = async () => {
      for (const n of [1, 2]) await UNRECORDED[name](url).then(() => send(n));
    };
    await rt.run(
      "r",
      within(() => void chain()),
    );
    expect(done).toEqual([1, 2]);
  });

  test("an error in a chain that was in a fetch fails the run", async ({ rt, onTestFinished }) => {
    const url = await slowServer(onTestFinished);
    const agent = within(() => void fetch(url).then(() => Promise.reject(new Error("declined"))));
    await expect(rt.run("r", agent)).rejects.toThrow(/nothing awaited it \(Error: declined\)/);
    expect(await rt.get("r").status()).toBe("failed");
  });

  test("an approval that it has not awaited parks the run", async ({ rt }) => {
    const { done, refund } = world();
    const agent = within(() => (void refund(), "fine"));
    expect(await waitsOf(rt.run("r", agent))).toMatchObject([{ kind: "question", name: "refund" }]);
    await approve(rt);
    expect([await rt.run("r", agent), done]).toEqual(["fine", ["refund"]]);
  });

  test.for(["catches", "throws"])(
    "a transfer is finished though it %s a failure of Promise.all",
    async (how, { rt }) => {
      const { done, send } = world();
      const transfer = async () => (await send("debit"), await look(1), send("credit"));
      const check = ow.step("check", () => Promise.reject(new Error("no")));
      const agent = within(() => Promise.all([transfer(), check()]).catch(how === "catches" ? String : undefined));
      expect([await rt.run("r", agent).catch(String), done]).toEqual(["Error: no", ["debit", "credit"]]);
    },
  );

  test("the losers of its race are given up", async ({ rt }) => {
    const { done, send, refund } = world();
    const chase = async () => {
      for (;;) await ow.sleep(3_600_000).then(() => send("reminder"));
    };
    const losers = () => [
      ow.ask("go"),
      ow.receive("go"),
      refund().then(() => send("thanks")),
      hung(),
      (async () => send(await hung()))(),
      chase(),
      ow.map(() => ow.ask("item"), [1, 2]),
      nap(3_600_000, "late", { ref: true, signal: stopping.signal }),
    ];
    const stopping = new AbortController();
    const agent = within(() => Promise.race([...losers(), look(7)]));
    expect([await rt.run("r", agent), done, await rt.get("r").waits()]).toEqual([7, [], []]);
    stopping.abort();
  });
});

test("a run that fails for a step before its other chains have acted can be retried", async ({ rt }) => {
  const { done, send } = world();
  let isDown = true;
  const check = ow.step("check", () => (isDown ? Promise.reject(new Error("outage")) : "fine"));
  const draft = ow.step("draft", () => eventually(() => !isDown || ow.abortSignal().aborted));
  const agent = agentOf(async () => {
    await Promise.all([send(1), send(2)]);
    await Promise.all([check(), draft().then(() => send(3))]);
  });
  await expect(rt.run("r", agent)).rejects.toThrow("outage");
  isDown = false;
  await rt.run("r", agent);
  expect(done.sort()).toEqual([1, 2, 3]);
});

test("a race that nobody awaits is no loser", async ({ rt }) => {
  const { done, send } = world();
  const agent = agentOf(async () => {
    [1, 2].forEach(async (n) => send(await Promise.race([look(n), hung()])));
    await Promise.any([ow.now(), ow.ask("go")]);
  });
  await rt.run("r", agent);
  expect(done.sort()).toEqual([1, 2]);
});

test("a loser that has made an effect is finished", async ({ rt }) => {
  const { done, send } = world();
  const transfer = async () => (await send("debit"), await look(1), await look(2), send("credit"));
  const late = ow.step("late", () => eventually(() => done.length > 0).then(() => nap(10, "late")));
  const agent = agentOf(() => Promise.race([transfer(), late()]));
  await rt.run("r", agent);
  expect(done).toEqual(["debit", "credit"]);
});

test("a loser's step is told that nobody wants it", async ({ rt }) => {
  let signal;
  const poll = ow.step("poll", () => ((signal = ow.abortSignal()), new Promise(() => {})));
  const quick = ow.step("quick", () => eventually(() => signal));
  const turn = async (n: number) => (n ? ow.done(signal.aborted) : (await Promise.race([poll(), quick()]), 1));
  expect(
    await rt.run(
      "r",
      agentOf(() => ow.loop(turn, 0)),
    ),
  ).toBe(true);
});

test("what a signal has given up is not waited for, though its block has returned", async ({ rt }) => {
  const agent = agentOf(async () => {
    const stopping = new AbortController();
    await ow.withSignal(stopping.signal, () => void ow.receive("cancel").catch(() => {}));
    stopping.abort();
    return "done";
  });
  expect(await rt.run("r", agent)).toBe("done");
});

test("a hand-off comes after the calls that were not awaited", async ({ rt }) => {
  const { done, send } = world();
  const next = ow.agent("next in line", () => send("next"));
  await rt.run(
    "r",
    agentOf(() => (void look(1).then(send), ow.handoff(next))),
  );
  expect(done).toEqual([1, "next"]);
});

test("a timeout that was never cleared does not delay the ending", async ({ rt }) => {
  const timers = [];
  const timeout = () => new Promise((_, reject) => timers.push(setTimeout(() => reject(new Error()), 3_600_000)));
  const agent = agentOf(async () => {
    timers.push(setTimeout(() => {}, 3_600_000));
    await look(1);
    const result = await Promise.race([look(2), timeout()]);
    AbortSignal.timeout(3_600_000);
    return result;
  });
  expect(await rt.run("r", agent)).toBe(2);
  timers.forEach(clearTimeout);
});

describe("an approval that has lost a race", () => {
  test("does not pay while the run waits for something else", async ({ rt }) => {
    const { done, refund } = world();
    const agent = agentOf(async () => [await Promise.race([refund(), look(1)]), await ow.ask("go")]);
    await waitsOf(rt.run("r", agent));
    await approve(rt);
    await waitsOf(rt.run("r", agent));
    await approve(rt, "go");
    expect([await rt.run("r", agent), done]).toEqual([[1, true], []]);
  });

  test("pays if the agent awaits it again", async ({ rt }) => {
    const { done, send, refund } = world();
    const agent = agentOf(async () => {
      const refunding = refund();
      await Promise.race([refunding, look(1)]);
      await send("reminder");
      return refunding;
    });
    await waitsOf(rt.run("r", agent));
    await approve(rt);
    expect([await rt.run("r", agent), done]).toEqual(["refunded", ["reminder", "refund"]]);
  });

  test("is named if the race cannot be traced", async ({ rt }) => {
    const { refund } = world();
    const hidden = () => new Promise((resolve) => refund().then((it) => resolve(it)));
    const agent = agentOf(() => Promise.race([hidden(), look(1)]));
    await expect(rt.run("r", agent)).rejects.toThrow(/refund was still open.*lost a race.*ow\.withSignal/);
    expect(await rt.get("r").waits()).toEqual([]);
  });

  test("has lost on a replay too", async ({ rt }) => {
    const { done, refund } = world();
    const result = await replayed(rt, async (interrupt) => {
      const won = await Promise.race([refund(), look(1)]);
      await interrupt();
      return won;
    });
    expect([result, done]).toEqual([1, []]);
  });
});

describe.concurrent("what never ends", () => {
  test("is explained in the log if the agent waits for it with no call open", async ({ stage }) => {
    const said = [];
    await using rt = new ow.Runtime(stage.env.ONCEWARD_STORE, { log: (it) => said.push(it) });
    await rt.run(
      "r",
      agentOf(() => eventually(() => said.length > 0)),
    );
    expect(said).toEqual([expect.stringMatching(/run r has made no call for 10 s.*slot of a limiter/)]);
  });

  test("is named if it keeps making calls", async ({ rt }) => {
    const poll = async () => {
      for (let n = 0; ; n++) await ow.sleep(1600).then(() => look(n));
    };
    const agent = agentOf(() => void poll());
    await expect(rt.run("r", agent)).rejects.toThrow(/a sleep was still open.*keeps making calls/);
  });

  test("is named if it is a fetch", async ({ rt, onTestFinished }) => {
    const url = await slowServer(onTestFinished);
    const agent = agentOf(() => void fetch(`${url}/hung`).catch(() => {}));
    await expect(rt.run("r", agent)).rejects.toThrow(/a fetch of its own was still open.*await it/);
  });

  test("is named if it is an interval that keeps making calls", async ({ rt, onTestFinished }) => {
    let [interval, n] = [undefined, 0];
    onTestFinished(() => clearInterval(interval));
    const agent = agentOf(() => void (interval = setInterval(() => look(n++).catch(() => {}), 500)));
    await expect(rt.run("r", agent)).rejects.toThrow(/an interval of its own was still open.*keeps making calls/);
  });

  test("is left behind if it is an interval that makes no calls", async ({ rt, onTestFinished }) => {
    const url = await slowServer(onTestFinished);
    let interval;
    const agent = agentOf(() => ((interval = setInterval(() => fetch(url).catch(() => {}), 40)), "done"));
    expect(await rt.run("r", agent).finally(() => clearInterval(interval))).toBe("done");
  });

  test("is left behind if it only keeps time", async ({ rt }) => {
    let isOver = false;
    const beat = async () => {
      while (!isOver) await nap(250);
    };
    expect(
      await rt.run(
        "r",
        agentOf(() => (void beat(), "done")),
      ),
    ).toBe("done");
    isOver = true;
  });

  test("is named if it is a step in a loser that has made an effect", async ({ rt }) => {
    const { done, send } = world();
    const late = ow.step("late", () => eventually(() => done.length > 0));
    const agent = agentOf(() =>
      Promise.race([(async () => (await send("debit"), hung()))(), late().then(() => look(1))]),
    );
    await expect(rt.run("r", agent)).rejects.toThrow(/hung was still open.*has not ended within/);
  });

  test("is explained in the log if it is a step that nobody awaited", async ({ stage }) => {
    const said = [];
    await using rt = new ow.Runtime(stage.env.ONCEWARD_STORE, { log: (it) => said.push(it) });
    const slow = ow.step("slow", () => eventually(() => said.length > 0));
    await rt.run(
      "r",
      agentOf(() => void slow()),
    );
    expect(said).toEqual([expect.stringMatching(/has ended, and run r waits for slow/)]);
  });
});

describe("a run that parks in a slot of a shared limiter", () => {
  test("holds up neither later runs nor itself", async ({ rt }) => {
    const [limit, { done, send }] = [pLimit(1), world()];
    const agent = ow.agent("limited", (who: string) =>
      limit(async () => (await look(1), who === "ann" && (await ow.ask("go")), send(who))),
    );
    const [wait] = await waitsOf(rt.run("ann", agent, "ann"));
    await rt.run("bob", agent, "bob");
    await waitsOf(rt.run("ann again", agent, "ann"));
    await rt.get("ann").answer(wait.id, true);
    await rt.run("ann", agent, "ann");
    expect(done).toEqual(["bob", "ann"]);
  });

  test("is the only kind whose code unwinds", async ({ rt }) => {
    const unwound = [];
    const parker = (id: string, limit) => agentOf(() => limit(() => ow.ask("go").finally(() => unwound.push(id))));
    await waitsOf(
      rt.run(
        "plain",
        parker("plain", (job) => job()),
      ),
    );
    await waitsOf(rt.run("limited", parker("limited", pLimit(1))));
    await rt.run(
      "still",
      agentOf(() => eventually(() => unwound.length > 0)),
    );
    expect(unwound).toEqual(["limited"]);
  });
});

// Steps, effects, replay and checkpoints, in real processes on each kind of store.

import { setTimeout as nap } from "node:timers/promises";
import * as ow from "onceward";
import { describe, expect } from "vitest";
import { onEachStore, test } from "./stage.ts";

const payment = (options = "") => `
  const find = (key) => (seen("paid").includes(key) ? ow.happened("found") : ow.notHappened());
  const pay = ow.effect("pay", (cents) => {
    did("began", Date.now());
    if (ARGS[0] === "before") dieOnce();
    did("paid", ow.effectKey());
    if (ARGS[0] === "after") dieOnce();
    if (ARGS[0] === "timeout" && firstTime("timeout")) throw new Error("no reply");
    return "receipt";
  }, { ${options} });
  await drive(() => pay(500));`;

const NOTES = `
  import { z } from "zod";
  const think = ow.step("think", (lines) => (did("think", lines.length), "line " + lines.length));
  async function turn(notes) {
    did("turn", notes.lines.length);
    if (notes.lines.length === 5) return ow.done(notes.lines);
    notes.lines.push(await think(notes.lines));
    if (notes.lines.length === 4) ARGS[0] === "spoil" ? notes.lines.push(null) : dieOnce();
    return notes;
  }
  await drive(() => ow.loop(turn, { lines: [] }, { schema: z.object({ lines: z.array(z.string()) }) }));`;

describe.for(["sqlite", "postgres", "server"])("on %s", (kind) => {
  onEachStore(kind);

  test.concurrent("finished steps survive a kill", async ({ stage }) => {
    stage.program(`
      const square = ow.step("square", (n) => (did("square", n), n === 2 && dieOnce(), n * n));
      await drive(async (count) => {
        const squares = [];
        for (let n = 0; n < count; n++) squares.push(await square(n));
        return squares;
      }, Number(ARGS[0]));`);
    expect(await stage.run("4")).toBe("killed");
    expect([await stage.run("4"), await stage.run("4")]).toEqual(Array(2).fill({ result: [0, 1, 4, 9] }));
    expect((await stage.run("5")).error).toBe("Conflict");
    expect(stage.seen("square").join("")).toBe("01223");
  });

  test.concurrent("a failed run goes on from the failed step", async ({ stage }) => {
    stage.program(`
      const think = ow.step("think", (n) => {
        did("think", n);
        if (n === 1 && firstTime("outage")) throw new RangeError("the model is down");
        return n;
      });
      await drive(async () => [await think(0), await think(1)]);`);
    expect((await stage.run()).error).toBe("RangeError");
    expect(await stage.handle().status()).toBe("failed");
    expect(await stage.run()).toEqual({ result: [0, 1] });
    expect(stage.seen("think").join("")).toBe("011");
  });

  test.concurrent.for([
    ["after", "by hand"],
    ["before", "receipt"],
  ])("a plain effect in doubt waits for a person (killed %s)", async ([moment, result], { stage }) => {
    stage.program(payment());
    expect(await stage.run(moment)).toBe("killed");
    expect([await stage.run(moment), await stage.run(moment)]).toEqual(Array(2).fill({ waits: ["doubt"] }));
    const [doubt] = await stage.handle().waits();
    await stage.handle().settle(doubt.id, moment === "after" ? ow.happened("by hand") : ow.notHappened());
    expect(await stage.run(moment)).toEqual({ result });
    expect(stage.seen("paid")).toHaveLength(1);
  });

  test.concurrent("an undeclared error is a doubt and not a retry", async ({ stage }) => {
    stage.program(payment());
    expect([await stage.run("timeout"), await stage.run("timeout")]).toEqual(Array(2).fill({ waits: ["doubt"] }));
    expect(stage.seen("paid")).toHaveLength(1);
  });

  test.concurrent("a keyed effect is retried with the same key", async ({ stage }) => {
    stage.program(payment("keyed: 3_600_000"));
    expect([await stage.run("after"), await stage.run("after")]).toEqual(["killed", { result: "receipt" }]);
    expect(stage.seen("paid")).toEqual(Array(2).fill(stage.seen("paid")[0]));
  });

  test.concurrent("a key that the target has forgotten is not sent again", async ({ stage }) => {
    stage.program(payment("keyed: 1000"));
    expect(await stage.run("after")).toBe("killed");
    await nap(1200);
    expect(await stage.run("after")).toEqual({ waits: ["doubt"] });
    expect(stage.seen("paid")).toHaveLength(1);
  });

  test.concurrent("a lookup finds what happened", async ({ stage }) => {
    stage.program(payment("lookup: find, timeout: 2000"));
    expect([await stage.run("after"), await stage.run("after")]).toEqual(["killed", { result: "found" }]);
    expect(stage.seen("paid")).toHaveLength(1);
  });

  test.concurrent("not found is believed only after the timeout", async ({ stage }) => {
    stage.program(payment("lookup: find, timeout: 2000"));
    expect([await stage.run("before"), await stage.run("before")]).toEqual(["killed", { result: "receipt" }]);
    const [first, second] = stage.seen("began").map(Number);
    expect(second - first).toBeGreaterThan(1800);
    expect(stage.seen("paid")).toHaveLength(1);
  });

  test.concurrent("a declared failure replays with its class", async ({ stage }) => {
    stage.program(`
      class Declined extends Error {
        constructor({ code }) {
          super("declined: " + code);
          this.code = code;
        }
      }
      const pay = ow.effect("pay", () => { did("tried"); throw new Declined({ code: 51 }); }, { fails: [Declined] });
      await drive(() => pay().catch((error) => (dieOnce(), [error instanceof Declined, error.code, error.message])));`);
    expect([await stage.run(), await stage.run()]).toEqual(["killed", { result: [true, 51, "declined: 51"] }]);
    expect(stage.seen("tried")).toHaveLength(1);
  });

  test.concurrent("a business key holds across runs", async ({ stage }) => {
    stage.program(`
      const refund = ow.effect("refund", (order, cents) => (did("refund", cents), "refunded " + cents), {
        once: (order) => RUN + order,
      });
      await drive((cents) => refund("1042", cents), Number(ARGS[1]), ARGS[0]);`);
    expect([await stage.run("a", "500"), await stage.run("b", "500")]).toEqual(
      Array(2).fill({ result: "refunded 500" }),
    );
    expect((await stage.run("c", "700")).error).toBe("AlreadyDone");
    expect(stage.seen("refund")).toEqual(["500"]);
  });

  test.concurrent("eight processes on one run fire its effect once", async ({ stage }) => {
    stage.program(`
      const pay = ow.effect("pay", async () => (did("paid"), await nap(100), "receipt"));
      await barrier(8);
      await drive(() => pay());`);
    const racers = Array.from({ length: 8 }, () => stage.start([], { LEASE: "30000" }).outcome());
    expect(await Promise.all(racers)).toEqual(Array(8).fill({ result: "receipt" }));
    expect(stage.seen("paid")).toHaveLength(1);
  });

  test.concurrent("concurrent branches replay in any order", async ({ stage }) => {
    stage.program(`
      const fetch = ow.step("fetch", (page) => (did("fetch", page), page.toUpperCase()));
      const post = ow.effect("post", (text) => (did("post", text), text + "!"));
      async function branch(page) {
        await nap(200 * ARGS[0].indexOf(page));
        if (page === "c" && ARGS[0] === "abc") await until("posted", 2).then(dieOnce);
        const posted = await post(await fetch(page));
        did("posted");
        return posted;
      }
      await drive(() => Promise.all([..."abc"].map(branch)));`);
    expect([await stage.run("abc"), await stage.run("cba")]).toEqual(["killed", { result: ["A!", "B!", "C!"] }]);
    expect([stage.seen("fetch").sort().join(""), stage.seen("post").sort().join("")]).toEqual(["abc", "ABC"]);
  });

  test.concurrent("a race has the same winner on replay", async ({ stage }) => {
    stage.program(`
      const quote = ow.step("quote", async (shop) => (shop === "a" && (await until("arrived")), shop));
      const buy = ow.effect("buy", (shops) => (did("bought"), shops));
      await drive(async () => {
        const quotes = [quote("a"), quote("b")];
        const winner = await Promise.race(quotes);
        did("arrived");
        const bought = await buy([winner, await quotes[0]]);
        dieOnce();
        return bought;
      });`);
    expect([await stage.run(), await stage.run()]).toEqual(["killed", { result: ["b", "a"] }]);
    expect(stage.seen("bought")).toHaveLength(1);
  });

  test.concurrent("one doubt does not stop a batch", async ({ stage }) => {
    stage.program(`
      const send = ow.effect("send", (invoice) => {
        did("sent", invoice);
        if (invoice === 3) throw new Error("no reply");
        return invoice;
      });
      await drive(() => ow.map(send, Array(30).keys(), { limit: 4 }));`);
    expect(await stage.run()).toEqual({ waits: ["doubt"] });
    expect(stage.seen("sent")).toHaveLength(30);
    await stage.handle().settle((await stage.handle().waits())[0].id, ow.happened(3));
    expect(await stage.run()).toEqual({ result: [...Array(30).keys()] });
    expect(stage.seen("sent")).toHaveLength(30);
  });

  test.concurrent("changed code parks, and the old code still finishes", async ({ stage }) => {
    stage.program(`
      const pay = ow.effect("pay", (cents) => (did("paid", cents), cents));
      await drive(() => pay(Number(ARGS[0])).finally(dieOnce));`);
    expect([await stage.run("500"), await stage.run("700")]).toEqual(["killed", { waits: ["diverged"] }]);
    const detail = JSON.stringify((await stage.handle().waits())[0].detail);
    expect([detail.includes("500"), detail.includes("700")]).toEqual([true, true]);
    expect(await stage.run("500")).toEqual({ result: 500 });
    expect(stage.seen("paid")).toEqual(["500"]);
  });

  test.concurrent("awkward values come back as they were", async ({ stage }) => {
    stage.program(String.raw`
      import { inspect } from "node:util";
      const VALUES = ["a\0b", "é\ud83d😀\udc00", 2n ** 100n, 5n, NaN, -0, 2 ** 60, 1e-7, undefined, Uint8Array.of(255),
        Buffer.from("b"), new Set([3, 1]), new Map([["z", 1]]), new Map([[[7], null]]), { z: undefined, a: 2 }, { $: "set", v: [] },
        JSON.parse('{"__proto__": 1}'), { "\ud83d": 1 }, new Date(1774747800123), new Date(-8e15), new URL("https://example.com/a")];
      const load = ow.step("load", () => (did("load"), VALUES));
      await drive(async () => {
        const loaded = await load();
        dieOnce();
        return VALUES.map((it) => inspect(it)).filter((it, at) => it !== inspect(loaded[at]));
      });`);
    expect([await stage.run(), await stage.run()]).toEqual(["killed", { result: [] }]);
    expect(stage.seen("load")).toHaveLength(1);
  });

  test.concurrent("a live object is refused with its path", async ({ stage }) => {
    stage.program(`await drive(ow.step("load", () => ({ tools: [{ handle: new AbortController() }] })));`);
    expect(await stage.run()).toEqual({ error: "Invalid", message: expect.stringContaining('["tools"][0]["handle"]') });
  });

  test.concurrent("a loop resumes at its last checkpoint", async ({ stage }) => {
    stage.program(NOTES);
    expect(await stage.run("die")).toBe("killed");
    expect(await stage.run("die")).toEqual({ result: [0, 1, 2, 3, 4].map((n) => `line ${n}`) });
    expect([stage.seen("turn").join(""), stage.seen("think").join("")]).toEqual(["0123345", "01234"]);
  });

  test.concurrent("invalid state is never stored", async ({ stage }) => {
    stage.program(NOTES);
    expect(await stage.run("spoil")).toEqual({ error: "Invalid", message: expect.stringContaining("/lines/4") });
    expect(await stage.handle().state()).toEqual({ lines: ["line 0", "line 1", "line 2"] });
  });
});

// What can be done inside a run, beyond the scenarios of the other files.

import { EventEmitter, once } from "node:events";
import { readFile, writeFile } from "node:fs/promises";
import { setTimeout as nap } from "node:timers/promises";
import * as ow from "onceward";
import * as v from "valibot";
import { expect } from "vitest";
import { eventually, replayed, test, waitsOf } from "./stage.ts";

const aborted = (signal = ow.abortSignal()) => new Promise((resolve) => signal.addEventListener("abort", resolve));
const agentOf = <T>(body: () => T, options = {}) => ow.agent("agent", body, options);

test("the clock and the dice are the same on a replay", async ({ rt }) => {
  const seen = [];
  await replayed(rt, async (interrupt) => {
    seen.push([await ow.now(), await ow.uuid(), await ow.random(), await ow.runId()]);
    await interrupt();
  });
  expect(seen).toEqual(Array(2).fill([expect.any(Date), seen[0][1], seen[0][2], "r"]));
  expect(seen[1][0]).toEqual(seen[0][0]);
});

test("outcomes come in the same order on a replay, however they are awaited", async ({ rt }) => {
  const slow = ow.step("slow", (n: number, round: number) => nap((n * 7 + round * 3) % 11));
  const orders = [];
  await replayed(rt, async (interrupt) => {
    const order = [];
    const branch = async (n: number) => {
      for (let round = 0; round < 5; round++) order.push(await slow(n, round).then(() => n));
    };
    await Promise.all([...Array(12).keys()].map(branch));
    orders.push(order);
    await interrupt();
  });
  expect(orders[1]).toEqual(orders[0]);
});

test("a step that runs late is aborted and retried, and an effect is awaited", async ({ rt }) => {
  let tries = 0;
  const think = ow.step("think", () => (++tries < 2 ? new Promise(() => {}) : "thought"), {
    timeout: 20,
    retries: 1,
    backoff: 1,
  });
  const pay = ow.effect("pay", () => aborted().then(() => "late, and paid"), { timeout: 20 });
  expect(
    await rt.run(
      "r",
      agentOf(async () => [await think(), await pay()]),
    ),
  ).toEqual(["thought", "late, and paid"]);
});

test("a signal gives up a step on the record, and lets an effect finish", async ({ rt }) => {
  const done = [];
  let giveUp;
  const think = ow.step("think", () => (done.push("thinking"), aborted()));
  const pay = ow.effect("pay", async () => {
    giveUp();
    await nap(30);
    done.push("paid");
  });
  const result = await replayed(rt, async (interrupt) => {
    const controller = new AbortController();
    giveUp = () => controller.abort("enough");
    if (done.length > 0) setTimeout(giveUp, 0);
    const ended = await ow.withSignal(controller.signal, () =>
      Promise.allSettled([think(), pay().then(() => think())]),
    );
    await interrupt();
    return ended.map((it) => it.reason);
  });
  expect([result, done]).toEqual([
    ["enough", "enough"],
    ["thinking", "paid"],
  ]);
});

test.for(["its own signal", "the run's"])("a step that is stopped through %s has not failed", async (which, { rt }) => {
  const stopping = new AbortController();
  const think = ow.step("think", async () => {
    if (stopping.signal.aborted) return "thought";
    await aborted(which === "the run's" ? stopping.signal : ow.abortSignal());
    throw new Error("cut short");
  });
  // The run's lease is held until this has ended.
  const pay = ow.effect("pay", () => nap(20).then(() => (stopping.abort("stop"), nap(50, "paid"))));
  const agent = agentOf(() => Promise.all([think(), pay()]));
  await expect(rt.run("r", agent, undefined, { signal: stopping.signal })).rejects.toBe("stop");
  expect(await rt.run("r", agent)).toEqual(["thought", "paid"]);
});

test("a lookup is aborted when its run stops", async ({ rt }) => {
  const stopping = new AbortController();
  let signal;
  const lookup = () => ((signal = ow.abortSignal()), stopping.abort("stop"), new Promise<never>(() => {}));
  const agent = agentOf(ow.effect("pay", () => Promise.reject(new Error("no reply")), { lookup, backoff: 1 }));
  await expect(rt.run("r", agent, undefined, { signal: stopping.signal })).rejects.toBe("stop");
  expect(signal.aborted).toBe(true);
});

test("an effect is not made with an argument that has changed since it was called", async ({ rt }) => {
  const sent = [];
  const send = ow.effect("send", ({ to }) => sent.push(to), { backoff: 1 });
  const reusing = agentOf(() => {
    const mail = { to: "Ann" };
    const sending = send(mail);
    mail.to = "Bob";
    return sending;
  });
  await expect(rt.run("r", reusing)).rejects.toThrow(/changed after it was called/);
  const mended = agentOf(() => send({ to: "Ann" }));
  expect([await rt.run("r", mended), sent]).toEqual([1, ["Ann"]]);
});

test("an effect whose error cannot be read is in doubt, and the agent catches nothing", async ({ rt }) => {
  let tries = 0;
  const unreadable = Object.assign(new Error(), { message: Object.create(null) });
  const pay = ow.effect("pay", () => (tries++, Promise.reject(unreadable)));
  const agent = agentOf(() => pay().catch(() => pay()));
  expect([await waitsOf(rt.run("r", agent)), tries]).toMatchObject([[{ kind: "doubt" }], 1]);
});

test("built-in errors come back in working order", async ({ rt }) => {
  const late = ow.step("late", () => aborted(), { timeout: 1 });
  const none = ow.step("none", () => Promise.any([]));
  const agent = agentOf(async () => {
    const [timeout, many] = [await late().catch((it) => it), await none().catch((it) => it)];
    return [timeout instanceof DOMException, timeout.name, timeout.code, many.errors];
  });
  expect(await rt.run("r", agent)).toEqual([true, "TimeoutError", DOMException.TIMEOUT_ERR, []]);
});

test("a callback that a step has left behind can resume the run", async ({ rt }) => {
  const bell = new EventEmitter();
  const resume = () =>
    rt
      .get("r")
      .signal("go", 7)
      .then(() => rt.run("r", agent));
  let resumed;
  const listen = ow.step("listen", () => void (resumed = once(bell, "ring").then(resume)));
  const agent = agentOf(() => listen().then(() => ow.receive("go")));
  await waitsOf(rt.run("r", agent));
  bell.emit("ring");
  expect(await resumed).toBe(7);
});

test("a loser of first cannot catch its withdrawal", async ({ rt }) => {
  let [caught, signal] = [0, undefined];
  const poll = ow.step("poll", () => aborted((signal = ow.abortSignal())));
  const quick = ow.step("quick", () => eventually(() => signal));
  const agent = agentOf(() => ow.first(quick, () => poll().catch(() => caught++)));
  expect([(await rt.run("r", agent)).position, caught, signal.reason.name]).toEqual([0, 0, "AbortError"]);
});

test("first withdraws the losers, and has the same winner on a replay", async ({ rt }) => {
  const winner = await replayed(rt, async (interrupt) => {
    const won = await ow.first(
      () => ow.ask("approve"),
      () => ow.sleep(10).then(() => "late"),
      ow.step("think", () => aborted()),
    );
    await interrupt();
    return won;
  });
  expect(winner).toEqual({ position: 1, value: "late" });
  expect(await rt.get("r").waits()).toEqual([]);
});

test("a map throws the first item's error, and running again retries all that failed", async ({ rt }) => {
  const tried = [];
  const work = ow.step("work", (n: number) => {
    if (tried.push(n) <= 4 && n % 2) throw new TypeError(`no ${n}`);
    return n;
  });
  const agent = agentOf(() => ow.map(work, [0, 1, 2, 3]));
  await expect(rt.run("r", agent)).rejects.toThrow(new TypeError("no 1"));
  expect([await rt.run("r", agent), tried.sort()]).toEqual([
    [0, 1, 2, 3],
    [0, 1, 1, 2, 3, 3],
  ]);
});

test("an error is the same on the first execution as on a replay", async ({ rt }) => {
  class Refusal extends Error {}
  class Limited extends Refusal {
    name = "Limited";
    status = 429;
    request = new Headers({ authorization: "secret" });
  }
  const call = ow.step("call", (plain) => Promise.reject(plain ?? new Limited("slow down")), { errors: [Refusal] });
  const seen = [];
  await replayed(rt, async (interrupt) => {
    const error = await call().catch((it) => it);
    seen.push([
      error instanceof Refusal,
      error instanceof Limited,
      String(error),
      { ...error },
      await call("text").catch(String),
    ]);
    await interrupt();
  });
  expect(seen).toEqual(Array(2).fill([true, false, "Limited: slow down", { status: 429 }, "text"]));
});

test("an ignored argument is not stored, and one that is changed in place is refused", async ({ rt }) => {
  const add = ow.step("add", (key: string, list: number[]) => list.push(key.length), { ignore: [0] });
  await expect(
    rt.run(
      "r",
      agentOf(() => add("hunter2", [])),
    ),
  ).rejects.toThrow(/an argument changed while add ran/);
  expect(JSON.stringify(await rt.get("r").entries())).not.toContain("hunter2");
});

test("an answer that the schema's own rules reject leaves the question open", async ({ rt }) => {
  const schema = v.pipe(v.number(), v.minValue(3), v.transform(BigInt));
  const agent = agentOf(() => ow.ask("how-many", null, { schema }));
  await rt
    .get("r")
    .answer((await waitsOf(rt.run("r", agent)))[0].id, 2)
    .catch(() => expect.unreachable());
  await rt.get("r").answer((await waitsOf(rt.run("r", agent)))[0].id, 4);
  expect(await rt.run("r", agent)).toBe(4n);
});

test("a wait expires, and a denied effect is not made", async ({ rt }) => {
  const pay = ow.effect("pay", (cents: number) => expect.unreachable(String(cents)), {
    approval: (cents) => cents > 5,
  });
  const agent = agentOf(async () => [
    await ow.receive("go", { timeout: 5 }).catch((it) => it.code),
    await pay(6).catch((it) => it.code),
  ]);
  await eventually(async () => (await waitsOf(rt.run("r", agent)))[0].kind === "question");
  await rt.get("r").answer((await rt.get("r").waits())[0].id, false);
  expect(await rt.run("r", agent)).toEqual(["expired", "denied"]);
});

test("a loop upgrades an old checkpoint, and reconciles it with the world", async ({ rt }) => {
  const before = async (n: number) => (n === 2 ? ow.done(await ow.ask("go")) : n + 1);
  const [question] = await waitsOf(
    rt.run(
      "r",
      agentOf(() => ow.loop(before, 0)),
    ),
  );
  expect(question.name).toBe("go");
  await rt.get("r").answer(question.id, true);
  const options = { version: 2, upgrade: (n) => ({ n, stock: 0 }), reconcile: (state) => ({ ...state, stock: 9 }) };
  const after = async (state) => (await ow.ask("go"), ow.done(state));
  const agent = agentOf(() => ow.loop(after, { n: 0, stock: 0 }, options));
  await rt.get("r").answer((await waitsOf(rt.run("r", agent)))[0].id, true);
  expect(await rt.run("r", agent)).toEqual({ n: 2, stock: 9 });
});

test("a budget holds a call back until it is topped up", async ({ rt }) => {
  const think = ow.step("think", (n: number) => (ow.spend({ usd: "0.4", tokens: 10 }), n), { cost: 0.5 });
  const agent = agentOf(async () => [await think(1), await think(2), await think(3)], { budget: { usd: 1 } });
  expect(await waitsOf(rt.run("r", agent))).toMatchObject([{ kind: "budget" }]);
  expect(await rt.get("r").topUp({ usd: 1 })).toMatchObject({
    limit: { usd: "2.00" },
    spent: { usd: "0.80", tokens: 20 },
  });
  expect(await rt.run("r", agent)).toEqual([1, 2, 3]);
  expect(ow.price("gpt-4o", { inputTokens: 1000 })).toMatchObject({ usd: "0.0025", tokens: 1000 });
});

test("children run beside their parent, take signals, and hand off", async ({ rt }) => {
  const closer = ow.agent("closer", (n: bigint) => n + 1n);
  const child = ow.agent("child", async (n: bigint) => ow.handoff(closer, n * (await ow.receive<bigint>("factor"))));
  const failing = ow.agent("failing", () => Promise.reject(new RangeError("too far")));
  const results = await replayed(rt, async (interrupt) => {
    const children = await Promise.all([ow.spawn(child, 2n), ow.spawn(child, 3n), ow.spawn(failing)]);
    await Promise.all(children.slice(0, 2).map((it) => ow.signal(it, "factor", 10n)));
    await interrupt();
    return Promise.all(children.map((it) => ow.join(it).catch(String)));
  });
  expect(results).toEqual([21n, 31n, "RangeError: too far"]);
  expect((await rt.get("r").tree()).map((it) => it.depth)).toEqual([0, 1, 1, 1]);
});

test("a revert undoes effects, newest first", async ({ rt }) => {
  const done = [];
  const book = ow.effect("book", (what: string) => done.push(what), {
    undo: (n, what) => void done.push(`not ${what} ${n}`),
  });
  const agent = agentOf(async () => (await ow.ask("go")) && [await book("hotel"), await book("car")]);
  const [question] = await waitsOf(rt.run("r", agent));
  await rt.get("r").answer(question.id, true);
  await rt.run("r", agent);
  const back = await rt.get("r").revert("back", { to: question.seq, effects: "live" });
  expect(back.leftBehind.map((it) => it.args)).toEqual([["hotel"], ["car"]]);
  await waitsOf(rt.run("back", agent));
  expect(done).toEqual(["hotel", "car", "not car 2", "not hotel 1"]);
  expect(await rt.get("r").diff({ other: back })).toContainEqual({
    path: "/status",
    before: "completed",
    after: "waiting",
  });
});

test("a fork gets its own copy of the workspace", async ({ rt, stage }) => {
  const agent = agentOf(async () => {
    const folder = await ow.workspace(`${stage.folder}/work`);
    await ow.step("write", () => writeFile(`${folder}/note`, "draft"))();
    await ow.ask("go");
    return [folder, await ow.step("read", () => readFile(`${folder}/note`, "utf8"))()];
  });
  const [question] = await waitsOf(rt.run("r", agent));
  await rt.get("r").fork("f", { at: question.seq, answer: true });
  stage.write("work/note", "changed");
  expect(await rt.run("f", agent)).toEqual([expect.not.stringMatching(/\/work$/), "draft"]);
});

test("a worker drives what is queued, and its stream and events can be followed", async ({ rt }) => {
  const talk = ow.step("talk", async () => void (await Promise.all([ow.emit("a"), ow.emit(2n)])));
  const agent = agentOf(async () => (await talk(), await ow.emit("b"), "said"));
  const [run, stopping, chunks] = [await rt.start("r", agent), new AbortController(), []];
  const working = rt.work([agent], { signal: stopping.signal });
  for await (const chunk of run.stream()) chunks.push(chunk.value);
  expect([chunks, await run.result()]).toEqual([["a", 2n, "b"], "said"]);
  for await (const event of rt.events({ cursor: 0 })) if (event.type === "run.completed") break;
  const next = rt.events({ signal: stopping.signal }).next();
  stopping.abort("over");
  await expect(next).rejects.toBe("over");
  await working;
  expect(await rt.list()).toMatchObject([{ id: "r", status: "completed", updated: expect.any(Date) }]);
});

test("a cancelled run says what it had done, and aborts its step", async ({ rt }) => {
  let signal;
  const think = ow.step("think", () => aborted((signal = ow.abortSignal())).then(() => "too late"));
  const running = rt
    .run(
      "r",
      agentOf(async () => [await ow.effect("pay", () => 5)(), await think(), await think()]),
    )
    .catch((it) => it);
  await eventually(() => signal);
  expect(await rt.get("r").cancel()).toMatchObject({ happened: [{ name: "pay", result: 5 }], inDoubt: [] });
  expect([await running, signal.aborted]).toEqual([expect.any(ow.Cancelled), true]);
});

test("a replay check finds changed code", async ({ rt }) => {
  const think = ow.step("think", (n: number) => n);
  await rt.run(
    "r",
    agentOf(() => think(1)),
  );
  await rt.replay(
    "r",
    agentOf(() => think(1)),
  );
  await expect(
    rt.replay(
      "r",
      agentOf(() => think(2)),
    ),
  ).rejects.toThrow(ow.Diverged);
});

test("a listener joins the run through bind", async ({ rt }) => {
  const [bell, think] = [new EventEmitter(), ow.step("think", () => 7)];
  const running = rt.run(
    "r",
    agentOf(
      () =>
        new Promise((resolve) =>
          bell.on(
            "ring",
            ow.bind(() => resolve(ow.scope("bell", think))),
          ),
        ),
    ),
  );
  await eventually(() => bell.emit("ring"));
  expect(await running).toBe(7);
});

test("records go from intent to verdict", async ({ rt }) => {
  await rt.records.publish({
    name: "count",
    gate: "auto",
    rules: [{ evidence: "/n", criteria: "/n", op: "within", percent: 5 }],
  });
  const { id, contractVersion } = await rt.records.declare("Count", {
    contract: "count",
    criteria: { n: 100 },
    stallAfter: 60_000,
  });
  expect([contractVersion, (await rt.records.progress(id, "half")).progress.length]).toEqual([1, 1]);
  expect(await rt.records.list({ actionable: true })).toMatchObject({
    remaining: 1,
    items: [{ id, nextSteps: expect.any(Array) }],
  });
  expect((await rt.records.completion(id, { n: 98 })).status).toBe("FULFILLED");
});

test("mistakes are named", async ({ rt }) => {
  const cyclic: Record<string, unknown> = {};
  cyclic.self = cyclic;
  expect(() => ow.effect("pay", () => {}, { aproval: true })).toThrow(/no option 'aproval'/);
  expect(() => ow.step("think", () => {}, { retries: -1 })).toThrow(/retries must be a whole number/);
  expect(() => ow.effect("pay", () => {}, { fails: RangeError })).toThrow(/fails must be an array/);
  expect(() => ow.step("think", () => {}, { breaker: { name: "a", cooldwn: 1 } })).toThrow(/no option 'cooldwn'/);
  expect(() => ow.step("think", () => {}, { ignore: [-1] })).toThrow(/ignore must be/);
  const [idle, signal] = [agentOf(() => {}), new AbortController()];
  await expect(rt.run("e", idle, undefined, { signal })).rejects.toThrow(/must be an AbortSignal/);
  await expect(rt.work([idle], { signal })).rejects.toThrow(/must be an AbortSignal/);
  await expect(ow.sleep(new Date(NaN))).rejects.toThrow(/a valid Date/);
  await expect(ow.step("think", () => 1)()).rejects.toThrow(/outside a run/);
  await expect(rt.run("a", agentOf(ow.step("think", () => ow.ask("x"))))).rejects.toThrow(/inside think/);
  await expect(
    rt.run(
      "b",
      agentOf(() => cyclic),
    ),
  ).rejects.toThrow(/contains itself/);
  await expect(
    rt.run(
      "c",
      agentOf(() => "x".repeat(65 << 20)),
    ),
  ).rejects.toThrow(/ONCEWARD_MAX_PAYLOAD_BYTES/);
  await expect(
    rt.run(
      "d",
      agentOf(() => ow.loop(() => {}, 0)),
    ),
  ).rejects.toThrow(/returned nothing/);
  await expect(
    rt.run(
      "",
      agentOf(() => 1),
    ),
  ).rejects.toThrow(ow.Invalid);
  await expect(rt.get("none").status()).rejects.toThrow(ow.NotFound);
  await rt.close();
  await expect(rt.list()).rejects.toThrow(ow.StoreError);
});

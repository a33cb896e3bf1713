// Memory across runs.

import * as ow from "onceward";
import { describe, expect } from "vitest";
import { onEachStore, replayed, test } from "./stage.ts";

const run = (rt: ow.Runtime, body, id = "r") => rt.run(id, ow.agent("agent", body));

describe.for(["sqlite", "server"])("on %s", (kind) => {
  onEachStore(kind);

  test("values come back as they were, inside and outside runs, until they are erased", async ({ rt, stage }) => {
    const [inside, outside] = [ow.memory(stage.id, 7), rt.memory(stage.id, "7")];
    await outside.put("a/1", { since: new Date(5), cents: 2n ** 70n });
    const seen = await run(
      rt,
      async () => {
        await Promise.all([inside.put("a/2", null), inside.put("__proto__", new ow.History([1])), inside.put("b", 1)]);
        await inside.delete("b");
        return [await inside.list({ prefix: "a/" }), await inside.get("a/2"), await inside.get("b")];
      },
      stage.id,
    );
    expect(seen).toEqual([
      new Map<string, unknown>([
        ["a/1", { since: new Date(5), cents: 2n ** 70n }],
        ["a/2", null],
      ]),
      null,
      undefined,
    ]);
    expect([...(await outside.list()).keys()]).toEqual(["__proto__", "a/1", "a/2"]);
    expect([...(await outside.get("__proto__"))]).toEqual([1]);
    expect(await outside.erase({ reason: "asked to" })).toEqual([stage.id]);
    expect(await outside.list()).toEqual(new Map());
  });
});

test("a replay sees what was first read, and repeats no write", async ({ rt }) => {
  const [memory, calls] = [ow.memory<number>("counts"), []];
  const result = await replayed(rt, async (interrupt) => {
    const before = await memory.get("n");
    const after = await memory.update("n", (n) => (calls.push(n), n + 1), { default: 10 });
    await interrupt();
    return [before, after];
  });
  expect([result, calls, await rt.memory("counts").get("n")]).toEqual([[undefined, 11], [10], 11]);
});

test("the items of a map may share a namespace that the agent has made", async ({ rt }) => {
  const body = async () => {
    const memory = ow.memory<number>("m");
    await ow.map(
      (key) => memory.put(key, 1).then(() => memory.update("all", (n) => n + 1, { default: 0 })),
      ["a", "b"],
    );
    await ow.map((key) => memory.delete(key), ["a"]);
    return Object.fromEntries(await memory.list());
  };
  expect(await run(rt, body)).toEqual({ all: 2, b: 1 });
});

test.concurrent("updates from many processes, runs and effects at once lose nothing", async ({ stage }) => {
  stage.program(`
    const add = (memory, what) => memory.update("all", (all) => (all.push(ARGS[0] + what), all), { default: [] });
    const inEffect = ow.effect("add", (n) => add(ow.memory("shared"), "effect" + n));
    const five = (each) => Promise.all([1, 2, 3, 4, 5].map((n) => each(n)));
    await rt.list();
    await barrier(3);
    const body = () => Promise.all([five((n) => add(ow.memory("shared"), "run" + n)), five(inEffect)]).then(() => "done");
    await Promise.all([five((n) => add(rt.memory("shared"), "outside" + n)), drive(body, undefined, ARGS[0])]);`);
  expect(await Promise.all(["a", "b", "c"].map((it) => stage.run(it)))).toEqual(Array(3).fill({ result: "done" }));
  const all = await stage.rt.memory<string[]>("shared").get("all");
  expect([all.length, new Set(all).size]).toEqual([45, 45]);
});

test("a search ranks by meaning, embeds each text once, and is not repeated by a replay", async ({ rt }) => {
  const embedded = [];
  const embed = async (texts: string[]) => {
    embedded.push(...texts);
    return texts.map((it) => Float32Array.of(+/tea/.test(it), +/rye/.test(it)));
  };
  const notes = rt.memory("notes");
  await Promise.all([notes.put("1", "likes rye"), notes.put("2", "likes tea")]);
  expect((await notes.search("rye", { embed })).map((it) => it.key)).toEqual(["1", "2"]);
  const found = await replayed(rt, (stop) => ow.memory("notes").search("tea", { embed, limit: 1 }).finally(stop));
  expect([found, embedded]).toEqual([
    [{ key: "2", value: "likes tea", score: 1 }],
    ["likes rye", "likes tea", "rye", "tea"],
  ]);
  await expect(notes.search("x", { embed: () => ["no"] })).rejects.toThrow(/an array of numbers for each text/);
  await expect(notes.search("x", { embed: () => [[1]] })).rejects.toThrow(/given 3 texts, and returned 1/);
});

test("a search gives embed at most 96 texts at a time", async ({ rt }) => {
  const [notes, sizes] = [rt.memory("notes"), []];
  const embed = (texts: string[]) => (sizes.push(texts.length), texts.map((it) => [1, +it.endsWith("99")]));
  await Promise.all(Array.from({ length: 100 }, (_, n) => notes.put(`${n}`, `note ${n}`)));
  expect([await notes.search("99", { embed, limit: 1 }), sizes]).toMatchObject([[{ key: "99" }], [96, 5]]);
});

test("an update whose function fails writes nothing, and says why", async ({ rt }) => {
  const faults = [
    [() => JSON.parse("{"), SyntaxError],
    [async () => 1, /is async/],
    [() => {}, /returned nothing/],
    [() => () => {}, /cannot be recorded/],
  ];
  for (const [at, [change, error]] of faults.entries()) {
    await expect(rt.memory("m").update("k", change)).rejects.toThrow(error);
    await expect(run(rt, () => ow.memory("m").update("k", change), `r${at}`)).rejects.toThrow(error);
  }
  expect(await rt.memory("m").list()).toEqual(new Map());
});

test("a write is refused wherever it could be repeated or lost", async ({ rt }) => {
  const inStep = ow.step("think", () => ow.memory("m").put("k", 1));
  const capturing = async () => {
    let old;
    await ow.memory("m").update("k", (it) => ((old = it), 1));
    return old;
  };
  await expect(run(rt, inStep, "a")).rejects.toThrow(/think may be repeated, and writes to memory/);
  await expect(run(rt, () => rt.memory("m").put("k", 1), "b")).rejects.toThrow(/use ow.memory/);
  await expect(run(rt, capturing, "c")).rejects.toThrow(/changes the variable old/);
  await expect(run(rt, () => ow.memory("m").erase({ reason: "no" }), "d")).rejects.toThrow(/a run cannot erase/);
  await expect(ow.memory("m").put("k", 1)).rejects.toThrow(/outside a run; use rt.memory/);
  await expect(rt.memory("m").put("k", undefined)).rejects.toThrow(/use delete/);
  expect(() => ow.memory("customer", undefined)).toThrow(/strings or whole numbers/);
  expect(await rt.memory("m").list()).toEqual(new Map());
});

// LangGraph's store, beside LangGraph's own and in durable graphs.

import { createHash } from "node:crypto";
import { join } from "node:path";
import { AIMessage } from "@langchain/core/messages";
import { tool } from "@langchain/core/tools";
import * as lg from "@langchain/langgraph";
import { Annotation, Command, InMemoryStore, interrupt, Send, START, StateGraph } from "@langchain/langgraph";
import { ToolNode } from "@langchain/langgraph/prebuilt";
import * as ow from "onceward";
import { durable, OncewardSaver } from "onceward/langgraph";
import { expect } from "vitest";
import { z } from "zod";
import { OncewardStore } from "../dist/langgraph/store.js";
import { test } from "./stage.ts";

for (const name of Object.keys(process.env)) if (/^LANG(SMITH|CHAIN)_/.test(name)) delete process.env[name];

const THREAD = { configurable: { thread_id: "t" } };
const State = Annotation.Root({ seen: Annotation({ reducer: (old, more) => [...old, ...more], default: () => [] }) });

const vector = (text) => [...createHash("sha256").update(text).digest().subarray(0, 8)].map((it) => it - 127.5);

/** It embeds a query otherwise than a document, as many models do. */
function model() {
  const documents = [];
  const embedDocuments = async (texts) => (documents.push(...texts), texts.map((it) => vector(`document ${it}`)));
  return { documents, embedDocuments, embedQuery: async (text) => vector(text) };
}

const seen = (items) => items.map((it) => JSON.stringify([it.namespace, it.key, it.value]));

function graphOf(rt, node, { store = new OncewardStore(rt), sends = [{}] } = {}) {
  const builder = new StateGraph(State).addNode("node", node);
  builder.addConditionalEdges(START, () => sends.map((it) => new Send("node", it)));
  return durable(builder.compile({ checkpointer: new OncewardSaver(rt), store }));
}

test("it answers as LangGraph's own store does", async ({ rt }) => {
  let throws = 0;
  const pick = (choices) => choices[createHash("sha256").update(`${throws++}`).digest()[0] % choices.length];
  const labels = (sizes, choices = ["a", "b", "c"]) => Array.from({ length: pick(sizes) }, () => pick(choices));
  const filters = [undefined, { n: 2 }, { n: { $gt: 1, $lte: 3 } }, { n: { $gte: 2, $lt: 4 } }, { n: { $ne: 2 } }];
  filters.push({ n: { $in: [0, 4] } }, { n: { $nin: [0, 4] } });
  const indexes = [undefined, undefined, false, ["$"], ["more[-1]"], ["in.*"], ["{text,in.turn}"], ["more"]];
  const [embeddings, fields] = [model(), ["text", "more[*]"]];
  const ours = new OncewardStore(rt, { index: { dims: 8, embeddings, fields } });
  const theirs = new InMemoryStore({ index: { dims: 8, embeddings: model(), fields } });
  const both = (method, ...args) => Promise.all([ours[method](...args), theirs[method](...args)]);
  const scored = new Set();

  for (let turn = 0; turn < 40; turn++) {
    const [namespace, key] = [labels([1, 2, 3]), pick(["x", "y"])];
    const value = { n: pick([0, 1, 2, 3, 4]), in: { turn }, text: `t${turn}`, more: [`m${turn}`, `n${turn}`] };
    // Theirs keeps the vectors of an item's earlier value, and goes on listing a namespace that is empty.
    theirs.vectors.get(namespace.join(":"))?.delete(key);
    await both("put", namespace, key, value, pick(indexes));
    await both("delete", labels([1, 2, 3]), key);
    for (const [name, items] of theirs.data) if (items.size === 0) theirs.data.delete(name);
    const [got, expected] = await both("get", labels([1, 2, 3]), key);
    expect(got && seen([got])).toEqual(expected && seen([expected]));

    const [prefix, filter] = [labels([0, 1, 2]), pick(filters)];
    const [found, all] = await both("search", prefix, { filter, limit: 100 });
    expect(seen(found).sort()).toEqual(seen(all).sort());
    expect(found).toEqual(found.toSorted((a, b) => b.updatedAt - a.updatedAt));
    expect(await ours.search(prefix, { filter, limit: 2, offset: 1 })).toEqual(found.slice(1, 3));
    const [near, nearest] = await both("search", prefix, { filter, query: `q${turn}`, limit: 100 });
    expect(near.map((it) => it.score)).toEqual(nearest.map((it) => it.score && expect.closeTo(it.score, 5)));
    expect(seen(near.filter((it) => it.score))).toEqual(seen(nearest.filter((it) => it.score)));
    for (const it of near) scored.add(it.score !== undefined);

    const [start, suffix] = [0, 1].map(() => labels([0, 1, 2], ["a", "b", "*"]));
    const page = { maxDepth: pick([undefined, 1, 2]), limit: pick([2, 100]), offset: pick([0, 1]) };
    const [listed, known] = await both("listNamespaces", { prefix: start, suffix, ...page });
    expect(listed).toEqual(known);
  }
  expect(scored.size).toBe(2);
  expect(new Set(embeddings.documents).size).toBe(embeddings.documents.length);
});

test("a batch reads before it writes, and an item keeps its first time", async ({ rt }) => {
  const [store, at] = [new OncewardStore(rt), { namespace: ["a"], key: "k" }];
  await store.put(["a"], "k", { n: 1 });
  const [, first] = await store.batch([{ ...at, value: { n: 2 } }, at, { ...at, value: { on: new Date(5) } }]);
  const last = await store.get(["a"], "k");
  expect([first.value, last.value, last.createdAt]).toEqual([{ n: 1 }, { on: new Date(5) }, first.updatedAt]);
});

test("bad input is refused and stores nothing", async ({ rt }) => {
  const store = new OncewardStore(rt, { index: { dims: 8, embeddings: model() } });
  await expect(store.batch([{ namespace: ["a.b"], key: "k", value: {} }])).rejects.toThrow("periods");
  await expect(store.put(["a"], "k", "text")).rejects.toThrow("must be an object");
  await expect(store.put(["a"], "k", {}, "text")).rejects.toThrow("array of fields");
  await expect(store.put(["a"], "k", { n: 1n })).rejects.toThrow("must be JSON");
  await expect(store.put(["a"], "", {})).rejects.toThrow("key is empty");
  await expect(store.search([], { filter: { n: { $near: 1 } } })).rejects.toThrow("cannot use $near");
  await expect(store.search([], { filter: { n: { $gt: "soon" } } })).rejects.toThrow("must be a number");
  await expect(store.search([], { limit: -1 })).rejects.toThrow("limit");
  await expect(store.erase([], { reason: "asked" })).rejects.toThrow("cannot be empty");
  await expect(graphOf(rt, () => store.batch([])).invoke({}, THREAD)).rejects.toThrow("batch cannot be recorded");
  expect([await store.search([]), await store.listNamespaces()]).toEqual([[], []]);

  await store.put(["a"], "k", {});
  for (const made of [[], [[NaN]], [[1]], ["12"]]) {
    const embeddings = { ...model(), embedDocuments: async () => made };
    await expect(new OncewardStore(rt, { index: { embeddings } }).search([], { query: "q" })).rejects.toThrow(
      ow.Invalid,
    );
  }
});

test("each resumed node reads what it read before, and does not write again", async ({ rt }) => {
  const visit = async ({ name }, { store }) => {
    // The two nodes do the very same here, and are resumed in the other order.
    const before = (await store.get(["shared"], "k")).value.n;
    await store.put(["shared"], "last", {});
    await store.put(["users", name], "visits", { n: before + 1 });
    await store.delete(["users", name], "old");
    interrupt("Go on?");
    return { seen: [[name, before, (await store.search(["users", name])).length]] };
  };
  const store = new OncewardStore(rt);
  const graph = graphOf(rt, visit, { sends: [{ name: "ada" }, { name: "bo" }] });
  await store.put(["shared"], "k", { n: 1 });
  const asked = (await graph.invoke({}, THREAD)).__interrupt__;
  await store.put(["shared"], "k", { n: 50 });
  await store.delete(["shared"], "last");
  await store.put(["users", "ada"], "old", {});
  await graph.invoke(new Command({ resume: { [asked[1].id]: true } }), THREAD);
  const { seen } = await graph.invoke(new Command({ resume: { [asked[0].id]: true } }), THREAD);
  expect(seen.sort().map(String)).toEqual(["ada,1,2", "bo,1,1"]);
  expect((await store.get(["users", "bo"], "visits")).value).toEqual({ n: 2 });
  expect(await store.get(["shared"], "last")).toBeNull();

  await graph.invoke({}, THREAD);
  expect(await store.get(["shared"], "last")).not.toBeNull();
});

test("tasks of one node may use the store at once, and a random key is never written twice", async ({ rt }) => {
  const store = new OncewardStore(rt);
  const note = (key) => async () => {
    await Promise.all(["a", "b", "c"].map((it) => lg.getStore().put(["notes", it], key(), {})));
    return { seen: [interrupt("Go on?")] };
  };
  const steady = graphOf(
    rt,
    note(() => "k"),
  );
  await steady.invoke({}, THREAD);
  expect((await steady.invoke(new Command({ resume: true }), THREAD)).seen).toEqual([true]);

  const [random, other] = [
    graphOf(
      rt,
      note(() => crypto.randomUUID()),
    ),
    { configurable: { thread_id: "other" } },
  ];
  await random.invoke({}, other);
  await expect(random.invoke(new Command({ resume: true }), other)).rejects.toThrow("diverged");
  expect(await store.search(["notes"])).toHaveLength(6);
});

test("writes that a node does not await are made, in the order in which it asked for them", async ({ rt }) => {
  const store = new OncewardStore(rt);
  const graph = graphOf(rt, () => {
    for (const n of [1, 2, 3]) store.put(["notes"], "kept", { n });
    store.put(["notes"], "dropped", {});
    store.delete(["notes"], "dropped");
  });
  await graph.invoke({}, THREAD);
  expect(seen(await store.search(["notes"]))).toEqual(['[["notes"],"kept",{"n":3}]']);
});

test("a write that has lost an ow.first does not hold up its node", async ({ rt }) => {
  const store = new OncewardStore(rt);
  const graph = graphOf(
    rt,
    async () =>
      void (await ow.first(
        () => store.put(["notes"], "k", {}),
        () => ow.now(),
      )),
  );
  await graph.invoke({}, THREAD);
});

test.for(["effect", "step"])("a tool writes unless it is a step: %s", async (kind, { rt }) => {
  const body = async ({ text }, { store }) => (await store.put(["notes"], "k", { text }), "saved");
  const remember = tool(body, { name: "remember", schema: z.object({ text: z.string() }) });
  const tools = durable(new ToolNode([remember], { handleToolErrors: false }), { tools: { remember: kind } });
  const store = new OncewardStore(rt);
  const builder = new StateGraph(lg.MessagesAnnotation).addNode("tools", tools).addEdge(START, "tools");
  const graph = durable(builder.compile({ checkpointer: new OncewardSaver(rt), store }));
  const call = new AIMessage({ content: "", tool_calls: [{ id: "1", name: "remember", args: { text: "tea" } }] });
  const running = graph.invoke({ messages: [call] }, THREAD);
  if (kind === "step") await expect(running).rejects.toThrow("remember may be repeated");
  else expect((await running).messages.at(-1).text).toBe("saved");
  expect(await store.erase(["notes"], { reason: "asked" })).toEqual(kind === "step" ? [] : ["t"]);
});

test("a graph that is not durable can use it, and other stores keep their batches", async ({ rt }) => {
  const [ours, theirs, sizes] = [new OncewardStore(rt), new InMemoryStore(), []];
  const batch = theirs.batch.bind(theirs);
  theirs.batch = (operations) => (sizes.push(operations.length), batch(operations));
  const node = async (_, { store }) => void (await Promise.all(["j", "k"].map((it) => store.put(["a"], it, {}))));
  for (const store of [ours, theirs]) {
    await new StateGraph(State).addNode("node", node).addEdge(START, "node").compile({ store }).invoke({});
  }
  expect([(await ours.search([])).length, sizes]).toEqual([2, [2]]);
});

test("a store of another ledger is refused", async ({ rt, stage }) => {
  await using other = new ow.Runtime(join(stage.folder, "other.db"));
  const graph = graphOf(rt, (_, { store }) => store.put(["a"], "k", {}), { store: new OncewardStore(other) });
  await expect(graph.invoke({}, THREAD)).rejects.toThrow("another ledger");
});

test("erasing takes a customer's items and names, and lists who read them", async ({ rt }) => {
  const store = new OncewardStore(rt);
  for (const namespace of [
    ["users", "ada", "notes"],
    ["users", "bo"],
    ["ada", "files"],
  ])
    await store.put(namespace, "k", {});
  const reading = (name) => graphOf(rt, async (_, { store }) => ({ seen: seen(await store.search(["users", name])) }));
  for (const name of ["ada", "bo"]) await reading(name).invoke({}, { configurable: { thread_id: name } });
  const labels = async (...namespace) => {
    const ids = [...(await rt.memory("langgraph.tree", ...namespace).list({ prefix: "child " })).keys()];
    return (await Promise.all(ids.map((it) => rt.memory("langgraph.label", it.slice(6)).get("label")))).sort();
  };
  expect(await labels()).toEqual(["ada", "users"]);

  expect(await store.erase(["users", "ada"], { reason: "asked" })).toEqual(["ada"]);
  expect(await store.erase(["ada", "files"], { reason: "asked" })).toEqual([]);
  expect([await labels(), await labels("users")]).toEqual([
    ["users", undefined],
    ["bo", undefined],
  ]);
  expect(await store.get(["users", "ada", "notes"], "k")).toBeNull();
  await store.put(["users", "ada", "notes"], "new", {});
  expect(await store.listNamespaces()).toEqual([
    ["users", "ada", "notes"],
    ["users", "bo"],
  ]);
});

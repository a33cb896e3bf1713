// Workers go on with LangGraph.js threads, people see and edit their state, and a graph runs inside a turn.

import { setTimeout as nap } from "node:timers/promises";
import {
  Annotation,
  Command,
  END,
  InMemoryStore,
  interrupt,
  MessagesAnnotation,
  Send,
  START,
  StateGraph,
} from "@langchain/langgraph";
import { createAgent, tool } from "langchain";
import * as ow from "onceward";
import { durable, oncewardMiddleware, OncewardSaver } from "onceward/langgraph";
import { describe, expect } from "vitest";
import { z } from "zod";
import { Scripted } from "./models.ts";
import { eventually, test, waitsOf } from "./stage.ts";

const THREAD = { configurable: { thread_id: "t" } };
const ASK = { messages: [{ role: "user", content: "Refund me" }] };
const State = Annotation.Root({
  said: Annotation({ reducer: (old, more) => [...old, ...more], default: () => [] }),
  cents: Annotation(),
});

function chain(nodes, state = State) {
  const graph = new StateGraph(state);
  nodes.forEach((node, at) => graph.addNode(`n${at}`, node).addEdge(at ? `n${at - 1}` : START, `n${at}`));
  return graph;
}

function graphOf(rt, nodes, { state = State, stops = {}, ...options } = {}) {
  const compiled = chain(nodes, state).compile({ checkpointer: new OncewardSaver(rt), ...stops });
  return durable(compiled, { name: "support", ...options });
}

function refunder(rt, declared = {}, after = async () => {}) {
  const [paid, model] = [[], new Scripted([[["refund", { cents: 1250 }]]])];
  const pay = async ({ cents }) => (paid.push(cents), await after(), `refunded ${cents}`);
  const tools = [tool(pay, { name: "refund", description: "Refunds.", schema: z.object({ cents: z.number() }) })];
  const middleware = [oncewardMiddleware({ tools: { refund: { effect: declared } } })];
  const checkpointer = rt && new OncewardSaver(rt);
  return { paid, model, graph: durable(createAgent({ name: "desk", model, tools, middleware, checkpointer })) };
}

const asks = () => ({ said: [interrupt("go?")] });
const replace = (path, value) => [{ op: "replace", path, value }];

async function waitOf(rt, kind, id = "t") {
  let found;
  await eventually(async () => {
    const { status, waits } = await rt.get(id).snapshot();
    return status === "waiting" && (found = waits.find((it) => it.kind === kind));
  });
  return found;
}

const answer = async (rt, value = "yes", id = "t") => rt.get(id).answer((await waitOf(rt, "question", id)).id, value);

async function besideAWorker(rt, graphs, body) {
  const stopping = new AbortController();
  const working = rt.work(graphs, { signal: stopping.signal });
  try {
    return await body();
  } finally {
    stopping.abort();
    await working;
  }
}

const worksUntil = (rt, kind, graph, id = "t") => besideAWorker(rt, [graph], () => waitOf(rt, kind, id));

describe("workers", () => {
  test("a thread whose process was killed goes on by itself", async ({ stage, rt }) => {
    stage.write(
      "program.mjs",
      `import { appendFileSync } from "node:fs";
      import { MessagesAnnotation, START, StateGraph } from "@langchain/langgraph";
      import * as ow from "onceward";
      import { durable, OncewardSaver } from "onceward/langgraph";

      const [rt, isCaller] = [new ow.Runtime(), process.argv[2] === "caller"];
      const pay = ow.effect("pay", (whom) => appendFileSync("paid.log", whom + "\\n"));
      const second = async () => {
        await pay("second");
        if (isCaller) process.kill(process.pid, "SIGKILL");
        await pay("last");
      };
      const builder = new StateGraph(MessagesAnnotation).addNode("first", () => pay("first")).addNode("second", second);
      builder.addEdge(START, "first").addEdge("first", "second");
      const graph = durable(builder.compile({ checkpointer: new OncewardSaver(rt), name: "support" }));
      await (isCaller ? graph.invoke({}, { configurable: { thread_id: "t" } }) : rt.work([graph]));`,
    );
    stage.start(["worker"]);
    expect(await stage.run("caller")).toBe("killed");
    await waitOf(rt, "idle");
    expect(stage.seen("paid")).toEqual(["first", "second", "last"]);
  });

  test("an answer from outside is enough, and a caller that resumes keeps the thread", async ({ rt }) => {
    const graph = graphOf(rt, [asks, ({ cents }) => ({ said: [cents ?? "none"] })]);
    await besideAWorker(rt, [graph], async () => {
      await graph.invoke({}, THREAD);
      await answer(rt);
      await waitOf(rt, "idle");
      for (const thread_id of "abc") {
        await graph.invoke({}, { configurable: { thread_id } });
        const resume = new Command({ resume: "yes", update: { cents: 5 } });
        expect((await graph.invoke(resume, { configurable: { thread_id } })).said).toEqual(["yes", 5]);
      }
    });
    expect(await rt.get("t").state()).toEqual({ said: ["yes", "none"] });
    expect((await rt.get("t").entries()).filter((it) => it.kind === "run.leased")).toHaveLength(2);
  });

  test.for([
    ["approved", "refunded 1250"],
    ["denied", "Their reason: a fraud"],
    ["expired", "was not made"],
  ])("the model hears that a call was %s", async ([verdict, told], { rt }) => {
    const { graph, paid } = refunder(rt, { approval: { timeout: verdict === "expired" ? 500 : 600_000 } });
    const [wait] = await waitsOf(graph.invoke(ASK, THREAD));
    if (verdict !== "expired") await rt.get("t").answer(wait.id, verdict === "approved", { reason: "a fraud" });
    await worksUntil(rt, "idle", graph);
    expect((await rt.get("t").state()).messages.at(-1).content).toContain(told);
    expect(paid).toEqual(verdict === "approved" ? [1250] : []);
  });

  test("an answer that the graph refuses is asked for again", async ({ rt }) => {
    const responseSchema = z.number().refine((it) => it % 2 === 0, "it is odd");
    const graph = graphOf(rt, [() => ({ cents: interrupt("How much?", { responseSchema }) })]);
    await graph.invoke({}, THREAD);
    await besideAWorker(rt, [graph], async () => {
      await answer(rt, 1);
      await answer(rt, 2);
      await waitOf(rt, "idle");
    });
    expect((await rt.get("t").state()).cents).toBe(2);
  });

  test.for(["before", "after", "given", "subgraph"])(
    "only a caller goes past a breakpoint: %s",
    async (how, { rt }) => {
      const nodes = [asks, () => ({ cents: interrupt("again?") })];
      const stops = how === "after" ? { interruptAfter: ["n0"] } : { interruptBefore: ["n1"] };
      const config = how === "given" ? { ...THREAD, ...stops } : THREAD;
      const graph =
        how === "subgraph"
          ? graphOf(rt, [chain(nodes).compile(stops)])
          : graphOf(rt, nodes, how === "given" ? {} : { stops });
      await graph.invoke({}, config);
      await answer(rt);
      await worksUntil(rt, "idle", graph);
      await rt.get("t").fork("f");
      await worksUntil(rt, "idle", graph, "f");
      await graph.invoke(null, config);
      await answer(rt, 7);
      await worksUntil(rt, "idle", graph);
      expect((await rt.get("t").state()).cents).toBe(7);
    },
  );

  test("what is not recorded comes from the worker, or holds the thread", async ({ rt, stage }) => {
    const last = (_, { configurable, context, recursionLimit }) => ({
      said: [configurable.user, context.key, recursionLimit],
    });
    const on = (worker) => graphOf(rt, [asks, last], { worker });
    const config = { configurable: { thread_id: "t", user: "sesame" }, context: { key: "sesame" }, recursionLimit: 9 };
    await on().invoke({}, config);
    await answer(rt);
    expect((await worksUntil(rt, "held", on())).detail.reason).toContain("gave user in configurable");
    await rt.get("t").resume();
    const configurable = { user: "u7" };
    expect(
      (
        await worksUntil(
          rt,
          "held",
          on(() => ({ configurable })),
        )
      ).detail.reason,
    ).toContain("gave a context");
    await rt.get("t").resume();
    await worksUntil(
      rt,
      "idle",
      on(async (id) => ({ configurable, context: { key: `key of ${id}` } })),
    );
    expect((await rt.get("t").state()).said).toEqual(["yes", "u7", "key of t", 9]);
    expect(await stage.cli("log", "t", "--json")).not.toContain("sesame");
  });

  test("what withConfig gave the caller's graph holds the thread, until the worker's has it too", async ({ rt }) => {
    const graph = graphOf(rt, [asks, (_, { configurable }) => ({ said: [configurable.user] })]);
    const forAda = () => graph.withConfig({ configurable: { user: "ada" } });
    await forAda().invoke({}, THREAD);
    await answer(rt);
    expect((await worksUntil(rt, "held", graph)).detail.reason).toContain("gave user in configurable");
    await rt.get("t").resume();
    await worksUntil(rt, "idle", forAda());
    expect((await rt.get("t").state()).said).toEqual(["yes", "ada"]);
  });

  test("a store that the caller gave comes from the worker, or holds the thread", async ({ rt }) => {
    const store = new InMemoryStore();
    const on = (worker) => graphOf(rt, [asks, (_, config) => config.store?.put(["notes"], "k", {})], { worker });
    await on().invoke({}, { ...THREAD, store });
    await answer(rt);
    expect((await worksUntil(rt, "held", on())).detail.reason).toContain("gave a store");
    await rt.get("t").resume();
    await worksUntil(
      rt,
      "idle",
      on(() => ({ store })),
    );
    expect(await store.get(["notes"], "k")).not.toBeNull();
  });

  test("an input that is sent again while a worker finishes it is a resume, and after that is new", async ({ rt }) => {
    const [paid, gate] = [[], Promise.withResolvers()];
    const pay = ow.effect("pay", () => (paid.push(1), gate.promise));
    const graph = graphOf(rt, [asks, async () => (await pay(), { said: ["paid"] })]);
    await graph.invoke({ cents: 5 }, THREAD);
    await answer(rt);
    await besideAWorker(rt, [graph], async () => {
      await eventually(() => paid.length);
      const again = graph.invoke({ cents: 5 }, THREAD);
      await nap(200).then(gate.resolve);
      expect(await again).toEqual({ cents: 5, said: ["yes", "paid"] });
      expect(await graph.invoke({ cents: 5 }, THREAD)).toHaveProperty("__interrupt__");
    });
  });

  test("a graph may have a name that no queue can", async ({ rt }) => {
    const graph = graphOf(rt, [asks], { name: "Support Agent" });
    await graph.invoke({}, THREAD);
    await answer(rt);
    await worksUntil(rt, "idle", graph);
    expect((await rt.get("t").state()).said).toEqual(["yes"]);
  });

  test("each thread goes to its own graph, which must have a name", async ({ rt }) => {
    const names = ["a", "b", undefined];
    const graphs = names.map((name) => graphOf(rt, [asks, () => ({ said: [name] })], { name }));
    for (const [at, graph] of graphs.entries()) {
      await graph.invoke({}, { configurable: { thread_id: `${at}` } });
      await answer(rt, "yes", `${at}`);
    }
    const waits = ["idle", "idle", "held"];
    await besideAWorker(rt, graphs.slice(0, 2), () => Promise.all(waits.map((it, at) => waitOf(rt, it, `${at}`))));
    expect([(await rt.get("0").state()).said[1], (await rt.get("1").state()).said[1]]).toEqual(["a", "b"]);
    await expect(rt.work([graphs[2]])).rejects.toThrow("name it");
  });
});

describe("calls that a node does not await", () => {
  test("are finished before the graph ends, with those that they lead to", async ({ rt }) => {
    const mailed = [];
    const [look, mail] = [ow.step("look", (it) => nap(50, it)), ow.effect("mail", (it) => mailed.push(it))];
    const remind = () => ["ann", "bob"].forEach(async (it) => mail(await look(it)));
    await graphOf(rt, [remind]).invoke({}, THREAD);
    expect(mailed.sort()).toEqual(["ann", "bob"]);
  });

  test("are given up if they have lost a race", async ({ rt }) => {
    const hang = ow.step("hang", () => new Promise(() => {}));
    const graph = graphOf(rt, [async () => ({ said: [await Promise.race([hang(), nap(20, "late")])] })]);
    expect((await graph.invoke({}, THREAD)).said).toEqual(["late"]);
  });

  test("are an error if they wait for a person, as no resume would make them again", async ({ rt }) => {
    const pay = ow.effect("pay", () => {}, { approval: true });
    await expect(graphOf(rt, [() => void pay()]).invoke({}, THREAD)).rejects.toThrow("while pay was still open");
  });
});

describe("the state", () => {
  test("an edit repeats no effect, and changes the call that waits", async ({ rt }) => {
    const done = [];
    const mail = ow.effect("mail", (what) => void done.push(what));
    const pay = ow.effect("pay", (cents) => void done.push(cents), { approval: true });
    const graph = graphOf(rt, [() => mail("first"), async ({ cents }) => (await mail("second"), pay(cents)), () => {}]);
    await waitsOf(graph.invoke({ cents: 1250 }, THREAD));
    await rt.get("t").edit(replace("/cents", 900));
    await rt.get("t").edit(replace("/cents", 1000));
    expect((await graph.getState(THREAD)).values.cents).toBe(1000);
    await worksUntil(rt, "question", graph);
    await answer(rt, true);
    await worksUntil(rt, "idle", graph);
    const history = await Array.fromAsync(graphOf(rt, [asks, asks, asks]).getStateHistory(THREAD));
    expect(history.map((it) => it.values.cents)).toEqual([1000, 1000, 1000, 1250, undefined]);
    expect(done).toEqual(["first", "second", 1000]);
  });

  test("an edit of a tool call is what the tool gets", async ({ rt, stage }) => {
    const { graph, paid, model } = refunder(rt, { approval: true });
    await waitsOf(graph.invoke(ASK, THREAD));
    for (const cents of [900, 1000]) {
      await stage.cli("edit", "t", "--set", `/messages/1/tool_calls/0/args/cents=${cents}`);
      await worksUntil(rt, "question", graph);
    }
    await answer(rt, true);
    await worksUntil(rt, "idle", graph);
    expect([paid, model.requests]).toEqual([[1000], 2]);
  });

  test("conditional edges choose again", async ({ rt }) => {
    const builder = chain([() => {}]).addNode("ask", asks);
    builder.addConditionalEdges("n0", ({ cents }) => (cents > 100 ? "ask" : END));
    const graph = durable(builder.compile({ checkpointer: new OncewardSaver(rt) }));
    await graph.invoke({ cents: 500 }, THREAD);
    await rt.get("t").edit(replace("/cents", 50));
    await graph.invoke(null, THREAD);
    expect((await rt.get("t").waits()).map((it) => it.kind)).toEqual(["idle"]);
  });

  test.for([
    [400, ["audit", "mail ann", "yes"]],
    [50, ["audit", "mail ann"]],
  ])("where a node's own Command led is kept: %i", async ([cents, said], { rt }) => {
    const builder = new StateGraph(State)
      .addNode("n0", () => new Command({ goto: ["audit", new Send("mail", "ann")] }), { ends: ["audit", "mail"] })
      .addNode("audit", () => ({ said: ["audit"] }))
      .addNode("mail", (to) => ({ said: [`mail ${to}`] }))
      .addNode("pay", () => ({ said: ["yes"] }))
      .addEdge(START, "n0")
      .addConditionalEdges("n0", (state) => (state.cents > 100 ? "pay" : END));
    const graph = durable(builder.compile({ checkpointer: new OncewardSaver(rt), interruptAfter: ["n0"] }));
    await graph.invoke({ cents: 500 }, THREAD);
    await rt.get("t").edit(replace("/cents", cents));
    expect((await graph.invoke(null, THREAD)).said.sort()).toEqual(said);
  });

  test("edges by which parallel tasks have each chosen are kept, unless an edit would change them", async ({ rt }) => {
    const builder = new StateGraph(State)
      .addNode("look", (it) => ({ said: [it] }))
      .addNode("mail", (to) => ({ said: [`mail ${to}`] }))
      .addConditionalEdges(START, () => ["ann", "bob"].map((it) => new Send("look", it)))
      .addConditionalEdges("look", ({ said, cents }) => (cents > 100 ? new Send("mail", said.at(-1)) : END));
    const graph = durable(builder.compile({ checkpointer: new OncewardSaver(rt), interruptAfter: ["look"] }));
    await graph.invoke({ cents: 500 }, THREAD);
    await rt.get("t").edit(replace("/cents", 50));
    await expect(graph.invoke(null, THREAD)).rejects.toThrow("even without the edit");
    await rt.get("t").edit(replace("/cents", 400));
    expect((await graph.invoke(null, THREAD)).said).toEqual(["ann", "bob", "mail ann", "mail bob"]);
  });

  test("an idle thread stays idle, and its next input meets the edit and its passwords", async ({ rt }) => {
    const url = `postgres://me:sesame@db/${"x".repeat(300)}`;
    const graph = graphOf(rt, [() => ({ messages: [["ai", url]] })], { state: MessagesAnnotation });
    await graph.invoke({ messages: ["Hi"] }, THREAD);
    const added = { op: "add", path: "/messages/-", value: { role: "ai", content: "PS" } };
    await rt.get("t").edit([...replace("/messages/0/content", "Hej"), added]);
    expect((await rt.get("t").waits()).map((it) => it.kind)).toEqual(["idle"]);
    const { messages } = await graph.invoke({ messages: ["More"] }, THREAD);
    const said = ["human Hej", `ai ${url}`, "ai PS", "human More", `ai ${url}`];
    expect(messages.map((it) => `${it.type} ${it.text}`)).toEqual(said);
  });
});

describe("inside a turn", () => {
  test("an interrupted turn's tool is not repeated", async ({ rt }) => {
    const [prompts, paying, sent] = [[], Promise.withResolvers(), Promise.withResolvers()];
    const { graph, paid } = refunder(undefined, {}, () => (paying.resolve(), sent.promise));
    const turn = async (state, text) => {
      const messages = [...ow.unanswered(), ...ow.leftBehind().map((it) => `done: ${it.result}`), text];
      prompts.push(messages);
      return (await graph.invoke({ messages })).messages.at(-1).text;
    };
    const chat = rt.conversation("c", ow.conversation("chat", turn, { busy: "interrupt" }));
    const first = (await chat.send("Refund me")).result().catch((error) => error);
    await paying.promise;
    const second = await chat.send("Order 1042");
    sent.resolve();
    expect([await first, await second.result(), paid]).toEqual([expect.any(ow.Cancelled), "refunded 1250", [1250]]);
    expect(prompts.at(-1)).toEqual(["Refund me", "done: refunded 1250", "Order 1042"]);
  });

  test("the model is told why a person denied a tool", async ({ rt }) => {
    const { graph, paid } = refunder(undefined, { approval: true });
    const defined = ow.conversation("chat", async () => (await graph.invoke(ASK)).messages.at(-1).text);
    const reply = await rt.conversation("c", defined).send("Refund me");
    await rt.get("c").answer((await waitsOf(reply.result()))[0].id, false, { reason: "a fraud" });
    expect([await reply.result(), paid]).toEqual([expect.stringMatching(/Their reason: a fraud$/), []]);
  });

  test("a graph with a checkpointer is refused, as a replay would invoke it again, but not in an effect", async ({
    rt,
  }) => {
    const { graph, paid } = refunder(rt);
    const invoke = async () => (await graph.invoke(ASK, THREAD)).messages.at(-1).text;
    const reply = await rt.conversation("c", ow.conversation("chat", invoke)).send("Refund me");
    await expect(reply.result()).rejects.toThrow("compile it with no checkpointer");
    expect(paid).toEqual([]);
    const inEffect = ow.effect("invoke", invoke);
    const mended = rt.conversation(
      "c",
      ow.conversation("chat", () => inEffect()),
    );
    expect([await mended.reply(reply.id).result(), paid]).toEqual(["refunded 1250", [1250]]);
  });

  test("parallel nodes and inner graphs get their own results on a replay", async ({ rt }) => {
    let drawn = 0;
    const [draw, { graph: inner, paid }] = [ow.effect("draw", () => drawn++), refunder()];
    const builder = new StateGraph(State);
    const refunds = async () => ({ said: [(await inner.invoke(ASK)).messages.at(-1).text] });
    for (const name of "ab") builder.addNode(name, async () => ({ said: [await draw()] })).addEdge(START, name);
    const graph = durable(
      builder
        .addNode("c", chain([refunds]).compile())
        .addEdge(START, "c")
        .compile(),
    );
    const seen = [];
    const agent = ow.agent("agent", async () => (seen.push((await graph.invoke({})).said), ow.ask("sure?")));
    await waitsOf(rt.run("t", agent));
    await answer(rt);
    await rt.run("t", agent);
    expect([seen[1], seen[0].at(-1), drawn, paid]).toEqual([seen[0], "refunded 1250", 2, [1250]]);
  });

  test("a model that nothing records is refused, and so is a graph outside any run", async ({ rt }) => {
    const graph = durable(chain([() => new Scripted().invoke("Hi")]).compile());
    await expect(
      rt.run(
        "r",
        ow.agent("plain", () => graph.invoke({})),
      ),
    ).rejects.toThrow("calls a model outside a step");
    await expect(graph.invoke({})).rejects.toThrow("OncewardSaver");
  });
});

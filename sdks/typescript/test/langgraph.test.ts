// LangGraph.js on Onceward: the checkpointer in a graph, and the wrapper.

import { randomBytes } from "node:crypto";
import { DatabaseSync } from "node:sqlite";
import { HumanMessage } from "@langchain/core/messages";
import { RunnableLambda } from "@langchain/core/runnables";
import * as lg from "@langchain/langgraph";
import { Annotation, Command, interrupt, Send, START, StateGraph } from "@langchain/langgraph";
import * as ow from "onceward";
import { durable, OncewardSaver } from "onceward/langgraph";
import { describe, expect } from "vitest";
import { z } from "zod";
import { eventually, onEachStore, test, waitsOf } from "./stage.ts";

for (const name of Object.keys(process.env)) if (/^LANG(SMITH|CHAIN)_/.test(name)) delete process.env[name];

const THREAD = { configurable: { thread_id: "t" } };
const State = Annotation.Root({ said: Annotation({ reducer: (old, more) => [...old, ...more], default: () => [] }) });

function graphOf(rt, nodes, { parallel = false, state = State } = {}) {
  const graph = new StateGraph(state);
  nodes.forEach((node, at) => graph.addNode(`n${at}`, node).addEdge(parallel || !at ? START : `n${at - 1}`, `n${at}`));
  return graph.compile({ checkpointer: rt && new OncewardSaver(rt) });
}

const says = (body) => async () => ({ said: [await body()] });
const kinds = async (rt) => (await rt.get("t").waits()).map((it) => it.kind);

function payments(options = {}) {
  const paid = [];
  return { paid, pay: ow.effect("pay", (what) => (paid.push(what), what), options) };
}

/** `blow` stops the first invocation that has `config`, as if its process had been told to end. */
function fuse() {
  const stopping = new AbortController();
  const blow = async () => {
    if (stopping.signal.aborted) return {};
    stopping.abort(new Error("blown"));
    return new Promise(() => {});
  };
  return { blow, config: { ...THREAD, signal: stopping.signal } };
}

describe("the saver", () => {
  test("a conversation takes linear space, though each turn has a new runtime", async ({ stage }) => {
    const [sizes, reply] = [[], () => ({ messages: [["ai", `é😀${randomBytes(1000).toString("hex")}`]] })];
    let state;
    for (let turn = 1; turn <= 60; turn++) {
      await using rt = new ow.Runtime(stage.env.ONCEWARD_STORE);
      const graph = durable(graphOf(rt, [reply], { state: lg.MessagesAnnotation }));
      state = await graph.invoke({ messages: [["user", "more"]] }, THREAD);
      if (turn % 20) continue;
      await rt.close();
      using db = new DatabaseSync(stage.env.ONCEWARD_STORE);
      sizes.push(db.prepare("SELECT sum(length(payload)) AS size FROM entries").get().size);
    }
    expect([state.messages.length, state.messages[1].text.slice(0, 3)]).toEqual([120, "é😀"]);
    expect(sizes[2] - sizes[1]).toBeLessThan(1.25 * sizes[0]);
  });

  test("a delta channel is rebuilt from its snapshot and writes", async ({ rt }) => {
    const said = () => new lg.DeltaChannel((old, more) => [...old, ...more.flat()], { snapshotFrequency: 4 });
    const graph = durable(graphOf(rt, [says(() => "b")], { state: Annotation.Root({ said }) }));
    for (let turn = 0; turn < 5; turn++) await graph.invoke({ said: ["a"] }, THREAD);
    expect((await graph.getState(THREAD)).values.said.join("")).toBe("ababababab");
  });

  test("nobody else writes to a thread that is running, or to another agent's run", async ({ rt }) => {
    const meddle = () => expect(graph.updateState(THREAD, { said: ["x"] })).rejects.toThrow("is running");
    const graph = graphOf(rt, [() => meddle().then(() => ({}))]);
    await durable(graph).invoke({}, THREAD);
    await graph.updateState(THREAD, { said: ["later"] });
    expect((await graph.getState(THREAD)).values).toEqual({ said: ["later"] });
    await rt.start(
      "other",
      ow.agent("langgraph", async () => {}),
    );
    const plain = graphOf(rt, [() => ({})]);
    for (const it of [plain, durable(plain)]) {
      await expect(it.invoke({}, { configurable: { thread_id: "other" } })).rejects.toThrow(ow.Conflict);
    }
  });

  test("a thread that has been deleted starts afresh", async ({ rt }) => {
    const { paid, pay } = payments();
    const graph = durable(graphOf(rt, [says(() => pay(paid.length))]));
    await graph.invoke({}, THREAD);
    await graph.checkpointer.deleteThread("t");
    expect(await graph.invoke({}, THREAD)).toEqual({ said: [1] });
  });
});

describe("the wrapper", () => {
  test("a resume repeats no effect, and takes no other task's result", async ({ rt }) => {
    const [{ paid, pay }, { blow, config }] = [payments(), fuse()];
    const same = says(() => pay("same"));
    const inner = graphOf(undefined, [
      same,
      says(() =>
        pay("inner")
          .then(blow)
          .then(() => "inner"),
      ),
      same,
    ]);
    const graph = durable(graphOf(rt, [same, () => ow.scope("sub", () => inner.invoke({})), same]));
    await expect(graph.invoke({ said: ["go"] }, config)).rejects.toThrow("blown");
    const said = ["same", "same", "inner", "same", "same"];
    expect(await graph.invoke({ said: ["go"] }, THREAD)).toEqual({ said: ["go", ...said] });
    expect([paid, await kinds(rt)]).toEqual([said, ["idle"]]);
    await graph.invoke({ said: ["go"] }, THREAD);
    expect(paid).toEqual([...said, ...said]);
  });

  test("equal sends and equal tasks are separate", async ({ rt }) => {
    const shapes = {
      sends: (work) =>
        new StateGraph(State)
          .addNode("pay", says(work))
          .addConditionalEdges(START, () => [1, 2, 3].map(() => new Send("pay", {})))
          .compile({ checkpointer: new OncewardSaver(rt) }),
      tasks: (work) =>
        lg.entrypoint({ name: "all", checkpointer: new OncewardSaver(rt) }, async () => ({
          said: await Promise.all([1, 2, 3].map(() => lg.task("pay", work)())),
        })),
    };
    for (const [thread_id, shape] of Object.entries(shapes)) {
      const [{ paid, pay }, { blow, config }] = [payments(), fuse()];
      const graph = durable(shape(() => pay("x").then(async (it) => (paid.length === 3 && (await blow()), it))));
      await expect(graph.invoke({}, { ...config, configurable: { thread_id } })).rejects.toThrow("blown");
      expect(await graph.invoke(null, { configurable: { thread_id } })).toEqual({ said: ["x", "x", "x"] });
      expect(paid.length).toBe(3);
    }
  });

  test("every way to run a graph takes the lease", async ({ rt }) => {
    const { paid, pay } = payments();
    const graph = durable(graphOf(rt, [says(() => pay("x"))]));
    await Array.fromAsync(await graph.stream({}, THREAD));
    await Array.fromAsync(graph.streamEvents({}, { ...THREAD, version: "v2" }));
    await Array.fromAsync(await graph.streamEvents({}, { ...THREAD, version: "v3" }));
    await Array.fromAsync(
      await RunnableLambda.from((it) => it)
        .pipe(graph)
        .stream({}, THREAD),
    );
    await graph.batch([{}], THREAD);
    await graph.withConfig(THREAD).invoke({});
    await durable(graph).invoke(new Command({ goto: [new Send("n0", {})] }), THREAD);
    expect([paid.length, await kinds(rt)]).toEqual([7, ["idle"]]);
  });

  test("a task that comes back with other arguments has diverged", async ({ rt }) => {
    const [{ paid, pay }, { blow, config }] = [payments(), fuse()];
    const graph = durable(graphOf(rt, [() => pay(paid.length).then(blow)]));
    await expect(graph.invoke({}, config)).rejects.toThrow("blown");
    expect(await waitsOf(graph.invoke(null, THREAD))).toMatchObject([{ kind: "diverged" }]);
    expect(paid).toEqual([0]);
  });

  test("a failed step is tried again, and its sibling's effect is not", async ({ rt }) => {
    let [tries, paid] = [0, 0];
    const read = ow.step("read", async () => {
      await eventually(() => paid);
      if (!tries++) throw new Error("down");
      return "up";
    });
    const pay = ow.effect("pay", async () => (paid++, await eventually(() => tries), "paid"));
    const graph = durable(graphOf(rt, [says(read), says(pay)], { parallel: true }));
    await expect(graph.invoke({}, THREAD)).rejects.toThrow("down");
    expect(await rt.get("t").status()).toBe("failed");
    expect([await graph.invoke(null, THREAD), paid]).toEqual([{ said: ["up", "paid"] }, 1]);
  });

  test("a doubt holds back new input too", async ({ rt }) => {
    const graph = durable(graphOf(rt, [says(ow.effect("pay", () => Promise.reject(new Error("lost"))))]));
    for (const input of [{}, null, { said: ["other"] }]) {
      expect((await waitsOf(graph.invoke(input, THREAD))).map((it) => it.kind)).toContain("doubt");
    }
    const doubt = (await rt.get("t").waits()).find((it) => it.kind === "doubt");
    await rt.get("t").settle(doubt.id, ow.happened("paid"));
    expect(await graph.invoke(null, THREAD)).toEqual({ said: ["paid"] });
  });

  test("the same messages again are a resume, and an empty budget waits", async ({ rt }) => {
    const { paid, pay } = payments();
    const graph = new StateGraph(lg.MessagesAnnotation)
      .addNode("pay", async () => ({ messages: [await pay("a"), await pay("b")] }))
      .addEdge(START, "pay");
    const compiled = durable(graph.compile({ checkpointer: new OncewardSaver(rt, { budget: { calls: 1 } }) }));
    const input = { messages: [new HumanMessage("go")] };
    expect(await waitsOf(compiled.invoke(input, THREAD))).toMatchObject([{ kind: "budget" }]);
    await rt.get("t").topUp({ calls: 5 });
    expect([(await compiled.invoke(input, THREAD)).messages.length, paid]).toEqual([3, ["a", "b"]]);
  });

  test("a node sleeps and maps", async ({ rt }) => {
    const { paid, pay } = payments();
    const node = says(async () => [await pay("a"), await ow.sleep(1200), await ow.map((it) => pay(it), ["b"])]);
    expect(await durable(graphOf(rt, [node])).invoke({}, THREAD)).toEqual({ said: [["a", undefined, ["b"]]] });
    expect(paid).toEqual(["a", "b"]);
  });

  test("going back to a checkpoint runs from there", async ({ rt }) => {
    let drawn = 0;
    const draw = says(ow.step("draw", () => drawn++));
    const graph = durable(graphOf(rt, [draw, draw]));
    await graph.invoke({}, THREAD);
    const history = await Array.fromAsync(graph.getStateHistory(THREAD));
    expect(await graph.invoke(null, history.find((it) => it.next[0] === "n1").config)).toEqual({ said: [0, 2] });
    expect((await graph.getState(history[0].config)).values).toEqual({ said: [0, 1] });
  });

  test("a revert undoes a node's effect", async ({ rt }) => {
    const undone = [];
    const book = ow.effect("book", () => "seat", { undo: (it) => void undone.push(it) });
    const graph = durable(graphOf(rt, [says(() => interrupt("Book?")), says(book)]));
    await graph.invoke({}, THREAD);
    const to = (await rt.get("t").entries()).length - 1;
    await graph.invoke(new Command({ resume: "yes" }), THREAD);
    await rt.get("t").revert("u", { to });
    expect(await graph.invoke(null, { configurable: { thread_id: "u" } })).toHaveProperty("__interrupt__");
    expect(undone).toEqual(["seat"]);
  });

  test("a reader that stops gives the lease back, once an effect that has begun has its outcome", async ({ rt }) => {
    let [begun, stopped] = [0, false];
    const pay = ow.effect("pay", async () => (begun++, await eventually(() => stopped), "paid"));
    const graph = durable(graphOf(rt, [says(() => "first"), says(pay)]));
    for await (const chunk of await graph.stream({}, THREAD)) {
      await eventually(() => chunk && begun);
      stopped = true;
      break;
    }
    await eventually(async () => (await rt.get("t").status()) === "queued");
    expect([await graph.invoke(null, THREAD), begun]).toEqual([{ said: ["first", "paid"] }, 1]);
  });

  test("it refuses to run undurably", async ({ rt }) => {
    const { pay } = payments();
    const graph = graphOf(rt, [says(() => pay("x"))]);
    await expect(durable(graphOf(undefined, [() => ({})])).invoke({}, THREAD)).rejects.toThrow("OncewardSaver");
    await expect(graph.invoke({}, THREAD)).rejects.toThrow("outside a run");
    await expect(durable(graph).invoke({}, { ...THREAD, durability: "exit" })).rejects.toThrow("sync");
    await expect(durable(graph).invoke({})).rejects.toThrow("thread_id");
    await expect(durable(graphOf(rt, [durable(graph)])).invoke({}, THREAD)).rejects.toThrow("needs no wrapper");
  });
});

describe("interrupts", () => {
  test("are questions that the command line answers", async ({ rt, stage }) => {
    const { paid, pay } = payments();
    const twice = async () => ({
      said: [await pay("x"), interrupt("first", { responseSchema: z.number() }), interrupt("second")],
    });
    const graph = durable(graphOf(rt, [twice, says(() => interrupt("beside"))], { parallel: true }));
    const asked = async () => {
      const { waits } = JSON.parse(await stage.cli("show", "t", "--json"));
      return Object.fromEntries(waits.map((it) => [it.detail.question.value, it.id]));
    };
    expect((await graph.invoke({}, THREAD)).__interrupt__.length).toBe(2);
    const { first } = await asked();
    await expect(rt.get("t").answer(first, "one")).rejects.toThrow("number");
    await expect(graph.invoke(new Command({ resume: 1 }), THREAD)).rejects.toThrow("2 interrupts");
    await stage.cli("answer", "t", first, "1");
    await graph.invoke(null, THREAD);
    await stage.cli("answer", "t", (await asked()).second, "two");
    expect(await graph.invoke(new Command({ resume: false }), THREAD)).toEqual({ said: ["x", 1, "two", false] });
    await expect(graph.invoke(new Command({ resume: "too late" }), THREAD)).rejects.toThrow(ow.Conflict);
    expect([paid, await kinds(rt)]).toEqual([["x"], ["idle"]]);
  });

  test.for([false, true])("never take the answer of the one before (in a subgraph: %s)", async (nested, { rt }) => {
    let tries = 0;
    const read = ow.step("read", () => tries++ || Promise.reject(new Error("down")));
    const node = async () => ({ said: [interrupt("first"), await read(), interrupt("second")] });
    const graph = durable(graphOf(rt, [nested ? graphOf(undefined, [node]) : node]));
    const [{ id }] = (await graph.invoke({}, THREAD)).__interrupt__;
    const first = new Command({ resume: { [id]: "a" } });
    await expect(graph.invoke(first, THREAD)).rejects.toThrow("down");
    for (const input of [null, first]) {
      expect((await graph.invoke(input, THREAD)).__interrupt__).toMatchObject([{ value: "second" }]);
    }
    const second = new Command({ resume: "b", update: { said: [] } });
    expect(await graph.invoke(second, THREAD)).toEqual({ said: ["a", 1, "b"] });
  });

  test("wait for another answer if Zod refuses one", async ({ rt }) => {
    const responseSchema = z.number().refine((it) => it % 2 === 0, "must be even");
    const graph = durable(graphOf(rt, [says(() => interrupt("How many?", { responseSchema }))]));
    await graph.invoke({}, THREAD);
    await expect(graph.invoke(new Command({ resume: 1 }), THREAD)).rejects.toThrow(ow.Waiting);
    expect(JSON.stringify(await rt.get("t").waits())).toContain("must be even");
    expect(await graph.invoke(new Command({ resume: 2 }), THREAD)).toEqual({ said: [2] });
  });

  test("are withdrawn by new input, and an answer to an old one is refused", async ({ rt }) => {
    const graph = durable(graphOf(rt, [says(() => interrupt("Well?"))]));
    const [{ id }] = (await graph.invoke({ said: [1] }, THREAD)).__interrupt__;
    const { config } = await graph.getState(THREAD);
    await graph.invoke({ said: [2] }, THREAD);
    expect(await kinds(rt)).toEqual(["question"]);
    await expect(graph.invoke(new Command({ resume: { [id]: "old" } }), THREAD)).rejects.toThrow(ow.Conflict);
    await expect(graph.invoke(new Command({ resume: "old" }), config)).rejects.toThrow(ow.Conflict);
    expect(await graph.invoke(new Command({ resume: 3 }), THREAD)).toEqual({ said: [1, 2, 3] });
  });
});

const PROGRAM = `
  import { Annotation, Command, entrypoint, interrupt, START, StateGraph } from "@langchain/langgraph";
  import { durable, OncewardSaver } from "onceward/langgraph";
  const [checkpointer, thread] = [new OncewardSaver(rt), { configurable: { thread_id: RUN } }];
  const chain = (...nodes) => {
    const graph = new StateGraph(Annotation.Root({ last: Annotation() }));
    const named = nodes.map((it, at) => ["n" + at, async () => ({ last: await it() })]);
    return durable(graph.addSequence(named).addEdge(START, "n0").compile({ checkpointer }));
  };
  const pay = ow.effect("pay", (what) => (did("paid", what), what));`;

describe.for(["sqlite", "server"])("processes on %s", (store) => {
  onEachStore(store);

  test("a kill after an effect repeats nothing", async ({ stage }) => {
    stage.program(`${PROGRAM}
      const think = ow.step("think", () => (did("thought"), "b"));
      const second = async () => [await pay(await think()), dieOnce()][0];
      await report(chain(() => pay("a"), second, () => pay("c")).invoke({ last: "go" }, thread));`);
    expect([await stage.run(), await stage.run()]).toEqual(["killed", { result: { last: "c" } }]);
    expect([stage.seen("paid"), stage.seen("thought")]).toEqual([["a", "b", "c"], ["x"]]);
  });

  test("a kill inside an effect is a doubt", async ({ stage }) => {
    stage.program(`${PROGRAM}
      await report(chain(ow.effect("wire", () => (did("paid"), dieOnce()))).invoke({ last: "go" }, thread));`);
    expect([await stage.run(), await stage.run()]).toEqual(["killed", { waits: ["doubt"] }]);
    await stage.handle().settle((await stage.handle().waits())[0].id, ow.happened("wired"));
    expect([await stage.run(), stage.seen("paid")]).toEqual([{ result: { last: "wired" } }, ["x"]]);
  });

  test("eight that resume one interrupt fire its effect once", async ({ stage }) => {
    stage.program(`${PROGRAM}
      const graph = durable(entrypoint({ name: "refund", checkpointer }, () => pay(interrupt("How much?"))));
      if (ARGS.length) await barrier(8);
      await report(graph.invoke(ARGS.length ? new Command({ resume: ARGS[0] }) : {}, thread));`);
    expect(await stage.run()).toMatchObject({ result: { __interrupt__: [{ value: "How much?" }] } });
    const answers = [..."11223344"];
    const told = await Promise.all(answers.map((it) => stage.start([it], { LEASE: "30000" }).outcome()));
    const [paid, ...more] = stage.seen("paid");
    expect(more).toEqual([]);
    expect(told).toMatchObject(answers.map((it) => (it === paid ? { result: paid } : { error: "Conflict" })));
  });

  test("one that wakes after another has taken over writes no checkpoint", async ({ stage }) => {
    stage.program(`${PROGRAM}
      const who = () => (firstTime("begun") && process.kill(process.pid, "SIGSTOP"), ARGS[0]);
      await report(chain(() => pay("a"), who).invoke({ last: "go" }, thread));`);
    const frozen = stage.start(["frozen"]);
    await stage.until("begun");
    expect(await stage.run("other")).toEqual({ result: { last: "other" } });
    frozen.child.kill("SIGCONT");
    expect([await frozen.outcome(), stage.seen("paid")]).toEqual([{ result: { last: "other" } }, ["a"]]);
    expect(JSON.stringify(await stage.handle().entries())).not.toContain("frozen");
  });
});

test.for([false, true])(
  "a node that differs from its record is tried again if it is slow: %s",
  async (isSlow, { stage }) => {
    await using rt = new ow.Runtime(stage.env.ONCEWARD_STORE, { grace: 50 });
    const { pay } = payments();
    const paying = (node) => waitsOf(durable(graphOf(rt, [says(node)])).invoke({ said: [] }, THREAD));
    await paying(async () => (await pay(5), ow.ask("go")));
    let timer;
    const waits = await paying(() => ((timer = isSlow && setTimeout(() => {}, 60_000)), pay(7)));
    clearTimeout(timer);
    expect(waits.filter((it) => it.kind === "diverged").map((it) => "deadline" in it.detail)).toEqual([isSlow]);
  },
);

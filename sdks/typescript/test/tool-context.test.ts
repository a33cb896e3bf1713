// What a tool changes in its framework's context, and what the functions in its declaration are given.

import { EventEmitter } from "node:events";
import { setTimeout } from "node:timers/promises";
import { runInThisContext } from "node:vm";
import * as ai from "ai";
import * as langchain from "langchain";
import * as ow from "onceward";
import { durable } from "onceward/ai";
import * as langgraph from "onceward/langgraph";
import { describe, expect, vi } from "vitest";
import { z } from "zod";
import { Backlog } from "../dist/changes/backlog.js";
import { type Errand, FRAMEWORKS, mockOf, Scripted } from "./models.ts";
import { eventually, test, waitsOf } from "./stage.ts";

const SECRET = "hunter2-0123456789";

/** Gives all that has been encoded for the store since. A run's entries are read back without their changes. */
async function storing(rt: ow.Runtime) {
  const { store } = await rt.host();
  const [encode, outline] = [vi.spyOn(store, "encode"), vi.spyOn(store, "outline")];
  return () =>
    [...encode.mock.results.map((it) => it.value), ...outline.mock.results.map((it) => it.value?.text)].join();
}

async function approve(rt: ow.Runtime, running: Promise<unknown>, id = "r") {
  for (const wait of await waitsOf(running)) await rt.get(id).answer(wait.id, true);
}

class Cart {
  items = [];
  add(item) {
    this.items.push(item);
  }
}

class Purse {
  #coins = [];
  add(coin) {
    return this.#coins.push(coin);
  }
}

const fresh = () => {
  const cards = [{ id: "a", pin: SECRET }, { id: "b" }];
  return {
    token: SECRET,
    user: { name: "Ann", key: SECRET, address: { city: "Rome" } },
    cards,
    chosen: cards[1],
    keys: ["z", SECRET, "a"],
    limits: new Map([
      ["day", { cents: 5 }],
      ["key", SECRET],
    ]),
    tags: new Set(["new", SECRET]),
    cart: new Cart(),
    seen: new Date(0),
    count: 0,
  };
};

class Account {
  card = "default";
  token = "default";
  password = SECRET;
}

const HOLDERS = {
  "a class with only fields": () => new Account(),
  "a class that holds a client": () => Object.assign(new Account(), { db: new EventEmitter() }),
  "a class with an arrow function": () => Object.assign(new Account(), { pick: () => {} }),
  "a class with an async method": () =>
    new (class extends Account {
      async save() {}
    })(),
  "a plain object with an async method": () => ({ ...new Account(), async save() {} }),
};

const CHANGES = {
  "nested fields": (it) => ((it.user.address.city = "Oslo"), delete it.user.name, delete it.token, it.count++),
  "a copy with one new field": (it) => ((it.user = { ...it.user, name: "Bo" }), (it.keys = [...it.keys, "q"])),
  arrays: (it) => (it.keys.sort(), it.cards.reverse().push({ id: "c", at: new Date(5) }), it.keys.shift()),
  "a map and a set": (it) => {
    const day = it.limits.get("day");
    it.limits.delete("day");
    it.limits.set(7, [1n]).set("day", day);
    day.cents++;
    it.tags.delete("new");
    it.tags.add("old");
  },
  "one object under two names": (it) => it.cards.push((it.last = { id: "d", like: (it.chosen = it.cards[0]) })),
  "an instance of a class, and a date": (it) => (it.cart.add({ sku: 1 }), it.seen.setTime(9)),
  "a callback's": (it) => new Promise((done) => globalThis.setTimeout(() => done(it.keys.push("late")), 1)),
};

describe.for(Object.keys(FRAMEWORKS))("with %s", (framework) => {
  /** After the errand's turns a person is asked, so that what follows is a replay. */
  const gated = (rt: ow.Runtime, { tools, turns, declared }: Errand) =>
    FRAMEWORKS[framework](rt, {
      tools: { ...tools, gate: () => "through" },
      turns: [...turns, [["gate"]]],
      declared: { ...declared, gate: { effect: { approval: true } } },
    });

  test.for(Object.keys(CHANGES))(
    "a change is there after a replay, and nothing else is stored: %s",
    async (how, { rt }) => {
      let executions = 0;
      const stored = await storing(rt);
      const change = async (_, context) => (executions++, await CHANGES[how](context), "done");
      const [run, plain, second] = [gated(rt, { tools: { change }, turns: [[["change"]]] }), fresh(), fresh()];
      await CHANGES[how](plain);
      await approve(rt, run(fresh()));
      await run(second);
      expect([second, [...second.limits.keys()], executions]).toEqual([plain, [...plain.limits.keys()], 1]);
      const aliases = (it) => [it.cards.indexOf(it.chosen), it.cards.indexOf(it.last)];
      expect(aliases(second)).toEqual(aliases(plain));
      expect([stored().includes('"changed"'), stored().includes(SECRET)]).toEqual([true, false]);
      expect((await rt.get("r").snapshot()).calls.find((it) => it.name === "change").result).toBe("done");
    },
  );

  test.for(["step", "effect", "none"])("a context that is used again gets a change once: %s", async (note, { rt }) => {
    const [context, tools] = [{ notes: [], count: 0 }, { note: (_, it) => String(it.notes.push(++it.count)) }];
    const run = gated(rt, { tools, turns: [[["note"]], [["note"]]], declared: { note } });
    await approve(rt, run(context));
    // A tool that is the agent's own code runs again in the AI SDK, as any such code does.
    const given = note === "none" && framework !== "LangGraph" ? { notes: [], count: 0 } : context;
    await run(given);
    expect(given).toEqual({ notes: [1, 2], count: 2 });
  });

  test("a context that is used again, and has been reset, gets the change again", async ({ rt }) => {
    const context = { card: "a", notes: [] };
    const run = gated(rt, { tools: { pick: (_, it) => (it.notes.push("b"), (it.card = "b")) }, turns: [[["pick"]]] });
    await approve(rt, run(context));
    await run(Object.assign(context, { card: "a", notes: [] }));
    expect(context).toEqual({ card: "b", notes: ["b"] });
  });

  test("a change that no longer fits the context stops the run", async ({ rt }) => {
    const run = gated(rt, { tools: { note: (_, it) => it.notes.push("a") }, turns: [[["note"]]] });
    await approve(rt, run({ notes: [] }));
    await expect(run({ notes: "none" })).rejects.toThrow("it has no array under notes");
  });

  /** The three tools change the context in their order, and end in the opposite one. */
  function parallel(ends = async (n: number) => void (await setTimeout(60 - 25 * n))) {
    const note = async ({ n }, context) => {
      await eventually(() => context.count >= n);
      (context.notes ??= []).push({ n });
      context.all = [...context.all, n];
      context.count += 1;
      return ends(n).then(() => "noted");
    };
    return { tools: { note }, turns: [[0, 1, 2].map((n) => ["note", { n }])] } as Errand;
  }

  test("parallel tools see each other's changes, and a replay has them in the same order", async ({ rt }) => {
    const [run, first, second] = [gated(rt, parallel()), { count: 0, all: [] }, { count: 0, all: [] }];
    await approve(rt, run(first));
    await run(second);
    expect([first, second]).toEqual(Array(2).fill({ count: 3, all: [0, 1, 2], notes: [{ n: 0 }, { n: 1 }, { n: 2 }] }));
  });

  test("a parallel step that is cut short and executed again changes the context once", async ({ rt }) => {
    const stopping = new AbortController();
    const ends = async (n) => {
      if (n > 0 || stopping.signal.aborted) return;
      await eventually(async () => JSON.stringify(await rt.get("r").entries()).split('"noted"').length > 2);
      stopping.abort(new Error("cut"));
      await new Promise(() => {});
    };
    const run = gated(rt, { ...parallel(ends), declared: { note: "step" } });
    const [second, third] = [0, 0].map(() => ({ count: 0, all: [] }));
    await expect(run({ count: 0, all: [] }, "r", stopping.signal)).rejects.toThrow("cut");
    await approve(rt, run(second));
    await run(third);
    expect([second.count, second.all.toSorted(), second.notes.length]).toEqual([3, [0, 1, 2], 3]);
    expect(third).toEqual(second);
  });

  test("only the attempt that is recorded changes the context", async ({ rt }) => {
    let attempts = 0;
    const flaky = async (_, { notes }) => {
      notes.push(++attempts);
      if (attempts === 1) throw new Error("again");
      if (attempts === 2) await eventually(() => attempts > 2).then(() => notes.push("abandoned"));
      else await setTimeout(30);
      return "done";
    };
    const declared = { flaky: { step: { retries: 2, backoff: 1, timeout: 300 } } };
    const [run, first, second] = [gated(rt, { tools: { flaky }, turns: [[["flaky"]]], declared }), [], []];
    await approve(rt, run({ notes: first }));
    await run({ notes: second });
    expect([first, second]).toEqual([[3], [3]]);
  });

  test("an effect that is in doubt changes nothing, and is settled with its own result", async ({ rt }) => {
    const pay = (_, { notes }) => (notes.push("paid"), Promise.reject(new Error("reset")));
    const [run, context] = [FRAMEWORKS[framework](rt, { tools: { pay }, turns: [[["pay"]]] }), { notes: [] }];
    await rt.get("r").settle((await waitsOf(run(context)))[0].id, ow.happened("by hand"));
    expect([await run(context), context]).toEqual(["by hand", { notes: [] }]);
  });

  test("what a tool changes, and then the lookup that finds it happened, is there after a replay", async ({ rt }) => {
    const pay = (_, { notes }) => (notes.push("sent"), Promise.reject(new Error("reset")));
    const lookup = (_key, _input, { notes }) => (notes.push("found"), ow.happened("receipt"));
    const declared = { pay: { effect: { lookup, timeout: 200, backoff: 1 } } };
    const [run, first, second] = [gated(rt, { tools: { pay }, turns: [[["pay"]]], declared }), [], []];
    await approve(rt, run({ notes: first }));
    await run({ notes: second });
    expect([first, second]).toEqual(Array(2).fill(["sent", "found"]));
  });

  test.for(Object.keys(HOLDERS))("data beside a client is there after a replay: %s", async (how, { rt }) => {
    const stored = await storing(rt);
    const choose = (_, { it }) => (Object.assign(it, { card: "B", token: "tok_B" }), "chosen");
    const [run, second] = [gated(rt, { tools: { choose }, turns: [[["choose"]]] }), { it: HOLDERS[how]() }];
    await approve(rt, run({ it: HOLDERS[how]() }));
    await run(second);
    expect([second.it.card, second.it.token, stored().includes(SECRET)]).toEqual(["B", "tok_B", false]);
  });

  test("a client's insides are no change, and a result with no change is bare", async ({ rt }) => {
    const source = "(class { sent = []; async send(it) { this.sent.push(it, () => {}); } })";
    const Client = runInThisContext(source, { filename: "/node_modules/client/index.js" });
    class Session {
      accessToken = "old";
      socket = null;
      async renew() {
        this.accessToken = SECRET;
        this.socket ??= new EventEmitter();
      }
    }
    const stored = await storing(rt);
    const use = async (_, it) => (await it.client.send(SECRET), it.events.on("x", use), it.session.renew(), "used");
    const run = FRAMEWORKS[framework](rt, { tools: { use }, turns: [[["use"]]] });
    expect(
      await run({ client: new Client(), events: new EventEmitter(), session: new Session(), purse: new Purse() }),
    ).toBe("used");
    expect(stored()).not.toMatch(/"changed"|hunter2/);
  });

  test.for([
    ["step", (it) => (it.user.cart = new Cart()), /context\.user\.cart is now a Cart/],
    ["effect", (it) => it.user.hooks.push(() => {}), /context\.user\.hooks\.0 is now a Function/],
    ["step", (it) => it.bytes.fill(1), /context\.bytes was changed in place/],
    ["step", (it) => new Uint8Array(it.buffer).fill(1), /context\.buffer was changed in place/],
    ["step", (it) => it.query.set("a", "b"), /context\.query was changed in place/],
    ["step", (it) => it.headers.set("a", "b"), /context\.headers was changed in place/],
    ["step", (it) => (it.headers = new Headers()), /cannot be recorded/],
    ["effect", (it) => it.purse.add(1), /context\.purse had a #private field changed/],
  ] as const)("a change that cannot be recorded stops the run: %s, %$", async ([spoil, change, why], { rt }) => {
    const tools = { spoil: (_, it) => (change(it), "spoilt") };
    const run = FRAMEWORKS[framework](rt, { tools, turns: [[["spoil"]]], declared: { spoil } });
    const opaque = () => ({ buffer: new ArrayBuffer(2), query: new URLSearchParams(), headers: new Headers() });
    const attempt = () => run({ user: { hooks: [] }, bytes: Buffer.alloc(2), purse: new Purse(), ...opaque() });
    await expect(attempt()).rejects.toThrow(why);
    await expect(attempt()).rejects.toThrow(spoil === "step" ? why : ow.Waiting);
  });

  test("a business key gives the result alone, and a fork gets the change too", async ({ rt }) => {
    const pay = (_, { notes }) => `paid ${notes.push("paid")}`;
    const declared = { pay: { effect: { once: (_, { order }) => order } } };
    const run = gated(rt, { tools: { pay }, turns: [[["pay"]], [["pay"]]], declared });
    const notes = { r: [], other: [], fork: [] };
    for (const id of ["r", "other"]) await waitsOf(run({ order: "7", notes: [] }, id));
    await rt.get("r").fork("fork", { effects: "live" });
    for (const id of Object.keys(notes)) {
      await approve(rt, run({ order: "7", notes: [] }, id), id);
      await run({ order: "7", notes: notes[id] }, id);
    }
    expect(notes).toEqual({ r: ["paid"], other: [], fork: ["paid"] });
  });

  test("rules get the input with its defaults, and an undo gets the tool's own result", async ({ rt }) => {
    const [name, given] = [`pay_${framework.length}`, []];
    const effect = {
      approval: (input, { limit }) => input.cents > limit,
      undo: (...args) => void given.push(args),
    };
    const schema = z.object({ cents: z.number().default(99999) });
    const tools = { [name]: (_, it) => ((it.limit = 0), "paid") };
    const run = FRAMEWORKS[framework](rt, { tools, turns: [[[name]]], declared: { [name]: { effect } }, schema });
    await approve(rt, run({ limit: 100 }));
    await run({ limit: 100 });
    const [{ seq }] = (await rt.get("r").entries()).filter((it) => it.kind === "question.asked");
    await rt.get("r").revert("back", { to: seq - 1, effects: "live" });
    await waitsOf(run({ limit: 100 }, "back"));
    expect(given).toEqual([["paid", { cents: 99999 }]]);
  });

  test("a rule that reads a field which the input lacks is refused", async ({ rt }) => {
    const schema = z.object({ sum: z.object({ cents: z.number(), tip: z.number().optional() }) });
    const declared = { pay: { effect: { approval: ({ sum }) => sum.tip > 0 || sum.amount > 100 } } };
    const [paid, turns] = [[], [[["pay", { sum: { cents: 99999 } }]]]];
    const run = FRAMEWORKS[framework](rt, { tools: { pay: (it) => paid.push(it) }, turns, declared, schema });
    await expect(run()).rejects.toThrow('the approval of pay reads the field "amount"');
    expect(paid).toEqual([]);
  });
});

describe("with the AI SDK, whose model is told of errors", () => {
  const vercel = FRAMEWORKS["the AI SDK"];

  test.for([new RangeError("no"), "no"])("a tool that changes its context and throws: %s", async (error, { rt }) => {
    const tools = { fail: (_, { notes }) => (notes.push(SECRET), Promise.reject(error)), gate: () => "through" };
    const declared = { fail: { effect: { fails: () => true } }, gate: { effect: { approval: true } } };
    const [run, first, second] = [vercel(rt, { tools, turns: [[["fail"]], [["gate"]]], declared }), [], []];
    await approve(rt, run({ notes: first }));
    await run({ notes: second });
    expect([first, second]).toEqual([[SECRET], [SECRET]]);
  });
});

test("a tool does not wait for the recorded change of a later reply", async ({ rt }) => {
  let isDown = true;
  const choose = ai.tool({ inputSchema: z.object({}), execute: (_, { context }) => (context.card = "B") });
  const generate = durable(ai.generateText, { tools: { choose: "step" }, model: { retries: 0 } });
  const ask = (prompt: string) => {
    const model = mockOf([[["choose"]]]);
    if (isDown && prompt === "first") model.doGenerate = () => Promise.reject(new Error("outage"));
    return generate({ model, prompt, tools: { choose }, toolsContext: { choose: {} } });
  };
  const agent = ow.agent("agent", async () => void (await ask("first").finally(() => ask("second"))));
  await expect(rt.run("r", agent)).rejects.toThrow("outage");
  isDown = false;
  await expect(rt.run("r", agent)).resolves.toBeUndefined();
});

test("a tool that executes sees the recorded change of a slower sibling", async ({ rt, onTestFinished }) => {
  const paid = [];
  const adding = (cents) =>
    ai.tool({ inputSchema: z.object({}), execute: (_, { context }) => paid.push((context.total += cents)) });
  const tools = { big: adding(700), small: adding(50) };
  const generate = durable(ai.generateText, { tools: { big: { effect: { approval: true } } } });
  let before: Record<string, () => unknown> = { big: () => eventually(() => paid.length > 0) };
  const agent = ow.agent("agent", async () => {
    const order = { total: 0 };
    await generate({
      model: mockOf([[["big"], ["small"]]]),
      prompt: "Go",
      tools,
      toolsContext: { big: order, small: order },
      onToolExecutionStart: ({ toolCall }) => before[toolCall.toolName]?.(),
    });
    return order.total;
  });
  await approve(rt, rt.run("r", agent));
  // The small one is made again only once the big one has executed, or has found that it must wait.
  const first = vi.spyOn(Backlog.prototype, "first");
  onTestFinished(() => first.mockRestore());
  const isWaiting = () => first.mock.settledResults.some((it) => it.value === "small call-1");
  before = { small: () => eventually(() => paid.length > 1 || isWaiting()) };
  expect([await rt.run("r", agent), paid]).toEqual([750, [50, 750]]);
});

test("in a conversation, it also sees that of a sibling which was left behind", async ({ stage, onTestFinished }) => {
  await using rt = new ow.Runtime(stage.env.ONCEWARD_STORE, { log: () => {} });
  const paid = [];
  const adding = (cents) =>
    ai.tool({ inputSchema: z.object({}), execute: (_, { context }) => paid.push((context.total += cents)) });
  const tools = { big: adding(700), small: adding(50) };
  const generate = durable(ai.generateText, { tools: { big: { effect: { approval: true } } } });
  let before: Record<string, () => unknown> = {};
  const turn = async (state, names: string[]) => {
    await generate({
      model: mockOf([names.map((it) => [it])]),
      prompt: "Go",
      tools,
      toolsContext: { big: state, small: state },
      onToolExecutionStart: ({ toolCall }) => before[toolCall.toolName]?.(),
    });
    return names.includes("big") ? state.total : Promise.reject(new Error("down"));
  };
  const chat = rt.conversation("r", ow.conversation("chat", turn, { state: { total: 0 } }));
  await expect((await chat.send(["small"])).result()).rejects.toThrow("down");
  const reply = await chat.send(["small", "big"]);
  await approve(rt, reply.result());
  const first = vi.spyOn(Backlog.prototype, "first");
  onTestFinished(() => first.mockRestore());
  const isWaiting = () => first.mock.settledResults.some((it) => it.value === "small call-0");
  before = { small: () => eventually(() => paid.length > 1 || isWaiting()) };
  expect([await reply.result(), paid]).toEqual([750, [50, 750]]);
});

describe("in a LangGraph thread", () => {
  test.for(["the same", "a fresh one", "a fresh one with no notes"])(
    "a resume has what the context had from earlier inputs, or is refused: %s",
    async (resumedWith, { rt }) => {
      const note = (it) => String(it.notes.push(it.notes.length));
      const bodies = { note, choose: (it) => ((it.card = "B"), note(it)), pay: (it) => `${it.card} ${it.notes}` };
      const tools = Object.entries(bodies).map(([name, body]) =>
        langchain.tool((_, { context }) => body(context), { name, description: name, schema: z.object({}) }),
      );
      const middleware = [langgraph.oncewardMiddleware({ tools: { pay: { effect: { approval: true } } } })];
      const [model, checkpointer] = [new Scripted(), new langgraph.OncewardSaver(rt)];
      const agent = langgraph.durable(langchain.createAgent({ model, tools, middleware, checkpointer }));
      const say = async (context, ...names) => {
        if (names.length) model.turns = names.map((it) => [[it]]);
        const input = names.length ? { messages: [{ role: "user", content: names.join() }] } : null;
        return (await agent.invoke(input, { configurable: { thread_id: "r" }, context })).messages.at(-1).text;
      };
      const order = { card: "default", notes: [] };
      for (const name of ["choose", "note"]) await say(order, name);
      await approve(rt, say(order, "note", "pay"));
      if (resumedWith.endsWith("no notes"))
        await expect(say({ card: "default", notes: [] })).rejects.toThrow("context.notes is not as it was");
      expect(await say(resumedWith === "the same" ? order : { card: "default", notes: [0, 1] })).toBe("B 0,1,2");
      await approve(rt, say({ card: "default", notes: [] }, "pay"));
      expect(await say({ card: "default", notes: [] })).toBe("default ");
    },
  );

  test("a replay check says that it cannot check a thread", async ({ rt, onTestFinished }) => {
    vi.stubEnv("ONCEWARD_REPLAY_AGENT", "langgraph.js");
    onTestFinished(() => void vi.unstubAllEnvs());
    await expect(FRAMEWORKS.LangGraph(rt, { tools: {}, turns: [] })()).rejects.toThrow("cannot check a LangGraph");
  });
});

describe("in a turn, an item or a branch", () => {
  const executed = [];
  const note = ai.tool({
    inputSchema: z.object({}),
    execute: (_, { context }) => (executed.push(1), String(context.notes.push("noted"))),
  });
  const generate = durable(ai.generateText);
  const noting = async (context) => {
    const settings = { model: mockOf([[["note"]]]), prompt: "Go", tools: { note }, toolsContext: { note: context } };
    await generate(settings);
    return context.notes;
  };

  class Clerk {
    #order = { notes: [] };
    async work() {
      return noting(this.#order);
    }
  }

  const UNITS = {
    "a turn of": (body) => ow.loop(async () => ow.done(await body()), 0),
    "an item of": (body) => ow.map(body, [1]),
    "a branch of": (body) => ow.first(body),
  };
  const BODIES = {
    "a variable":
      (order = { notes: [] }) =>
      () =>
        noting(order),
    "a part of it":
      (notes = []) =>
      () =>
        noting({ notes }),
    "an object's field":
      (clerk = new Clerk()) =>
      () =>
        clerk.work(),
    "a bound method": (clerk = new Clerk()) => clerk.work.bind(clerk),
  };

  describe.for(Object.keys(UNITS))("%s", (unit) => {
    test.for(Object.keys(BODIES))("a change to a context that outlives it is refused: %s", async (how, { rt }) => {
      const agent = ow.agent("agent", () => UNITS[unit](BODIES[how]()));
      await expect(rt.run("r", agent)).rejects.toThrow(`note changed its context in ${unit}`);
    });
  });

  test("a run that was refused goes on once its context is made inside, and acts once", async ({ rt }) => {
    let isMended = false;
    const before = executed.length;
    const agent = ow.agent("agent", (_, outer = { notes: [] }) =>
      ow.loop(async () => ow.done(await noting(isMended ? { notes: [] } : outer)), 0),
    );
    await expect(rt.run("r", agent)).rejects.toThrow("in the variable outer");
    await expect(rt.run("r", agent)).rejects.toThrow("keep it in the loop's state");
    isMended = true;
    expect([await rt.run("r", agent), executed.length - before]).toEqual([["noted"], 1]);
  });

  test("a context in the state, or made inside, outlives a resume", async ({ rt }) => {
    const turn = async (order) => {
      const { length } = await noting(order);
      expect(await ow.map(() => noting({ notes: [] }), [1, 2])).toEqual([["noted"], ["noted"]]);
      if (length === 2) await ow.ask("go");
      return length === 3 ? ow.done(order.notes) : order;
    };
    const agent = ow.agent("agent", () => ow.loop(turn, { notes: [] }));
    await approve(rt, rt.run("r", agent));
    expect(await rt.run("r", agent)).toEqual(["noted", "noted", "noted"]);
  });

  test("a call that a business key answers in a later turn changes nothing", async ({ rt }) => {
    const pay = ai.tool({ inputSchema: z.object({}), execute: (_, { context }) => String((context.balance -= 5)) });
    const paying = durable(ai.generateText, { tools: { pay: { effect: { once: () => "order" } }, idle: "step" } });
    const tools = { pay, idle: ai.tool({ inputSchema: z.object({}), execute: () => "" }) };
    const turn = async (state) => {
      // The second reply's call has another id.
      const model = mockOf([state.isLast ? [["idle"], ["pay"]] : [["pay"]]]);
      await paying({ model, prompt: "Go", tools, toolsContext: { pay: state } });
      return state.isLast ? ow.done(state.balance) : { isLast: true, balance: state.balance + 100 };
    };
    expect(
      await rt.run(
        "r",
        ow.agent("agent", () => ow.loop(turn, { isLast: false, balance: 10 })),
      ),
    ).toBe(105);
  });
});

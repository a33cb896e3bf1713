// Conversations: one turn for each message, whatever becomes of the turns before it.

import { EventEmitter } from "node:events";
import { setTimeout as nap } from "node:timers/promises";
import * as ow from "onceward";
import { describe, expect } from "vitest";
import { z } from "zod";
import { eventually, onEachStore, type Stage, test, waitsOf } from "./stage.ts";

class ModelDown extends Error {}

/** A conversation that does as each word of a message says, and what it has really done. */
function openShop(busy: ow.WhenBusy = "queue") {
  const shop = { refunds: [], signals: [], unwound: 0 };
  const refund = ow.effect("refund", (order: string) => `receipt ${shop.refunds.push(order)}`);
  const close = ow.effect("close", () => void shop.refunds.push("closed"), { approval: true });
  const talk = ow.step("talk", async (word: string) => {
    await ow.emit(word);
    if (word !== "forever") return;
    shop.signals.push(ow.abortSignal());
    try {
      for (;;) await nap(5).then(() => ow.emit(word));
    } finally {
      shop.unwound++;
    }
  });
  const act = (word: string) => {
    const [verb, order] = word.split(":");
    if (verb === "fail") throw new ModelDown("the model is down");
    return verb === "refund" ? refund(order) : verb === "close" ? close() : talk(word);
  };
  const chat = ow.conversation(
    "chat",
    async (state, text: string) => {
      state.said.push(text);
      const done = [];
      for (const word of text.split(" ")) done.push(await act(word));
      return { unanswered: ow.unanswered(), leftBehind: ow.leftBehind(), done: done.filter(Boolean) };
    },
    { state: () => ({ said: new ow.History<string>() }), busy, errors: { ModelDown } },
  );
  return Object.assign(shop, { chat });
}

/** A runtime whose log is kept. */
function open({ env }: Stage) {
  const logged: string[] = [];
  const rt = new ow.Runtime(env.ONCEWARD_STORE, { apiKey: env.ONCEWARD_API_KEY, log: (it) => logged.push(it) });
  return Object.assign(rt, { logged });
}

async function values(chunks: AsyncIterable<ow.Chunk>) {
  return (await Array.fromAsync(chunks)).map((it) => it.value);
}

describe.for(["sqlite", "server"])("on %s", (kind) => {
  onEachStore(kind);

  test("each message gets its own reply and stream, in order", async ({ rt, stage }) => {
    const shop = openShop();
    const chat = rt.conversation(stage.id, shop.chat);
    expect((await chat.state()).said.length).toBe(0);
    const [first, second] = [await chat.send("a b"), await chat.send("c refund:1")];
    expect(await values(first.stream())).toEqual(["a", "b"]);
    expect(shop.refunds).toEqual([]);
    expect(await second.result()).toEqual({ unanswered: [], leftBehind: [], done: ["receipt 1"] });
    expect(await values(second.stream())).toEqual(["c"]);
    const [{ cursor }] = await Array.fromAsync(first.stream());
    expect(await values(chat.reply(first.id).stream({ cursor }))).toEqual(["b"]);
    expect([...(await chat.state()).said]).toEqual(["a b", "c refund:1"]);
    await expect(chat.reply(0).result()).rejects.toThrow(ow.NotFound);
  });

  test("an interruption aborts a worker's streaming step, and its refund is not repeated", async ({ stage }) => {
    await using rt = open(stage);
    const [shop, stopping] = [openShop("interrupt"), new AbortController()];
    const working = rt.work([shop.chat], { signal: stopping.signal });
    const chat = rt.conversation(stage.id, shop.chat);
    const first = await chat.send("refund:1 forever");
    await eventually(() => shop.signals.length);
    const second = await chat.send("refund:1 done");
    await expect(first.result()).rejects.toThrow(ow.Cancelled);
    expect(await second.result()).toEqual({
      unanswered: ["refund:1 forever"],
      leftBehind: [{ name: "refund", args: ["1"], result: "receipt 1" }],
      done: ["receipt 1"],
    });
    await eventually(() => shop.unwound);
    stopping.abort();
    await working;
    expect([shop.refunds, shop.signals.map((it) => it.aborted), rt.logged]).toEqual([["1"], [true], []]);
    expect(await values(second.stream())).toEqual(["done"]);
    expect([...(await chat.state()).said]).toEqual(["refund:1 done"]);
    await rt.replay(stage.id, shop.chat);
  });
});

test("the same key gives the same reply, and a busy conversation may reject", async ({ rt }) => {
  const shop = openShop("reject");
  const chat = rt.conversation("c", shop.chat);
  const [one, two] = [await chat.send("refund:1", { key: "k" }), await chat.send("refund:1", { key: "k" })];
  await expect(chat.send("b")).rejects.toThrow(ow.Busy);
  await expect(chat.send("refund:2", { key: "k" })).rejects.toThrow(ow.Conflict);
  const queued = await chat.send("b", { busy: "queue" });
  expect(await Promise.all([one, two, queued].map(async (it) => (await it.result()).done))).toEqual([
    ["receipt 1"],
    ["receipt 1"],
    [],
  ]);
  expect([one.id, shop.refunds]).toEqual([two.id, ["1"]]);
});

test("a turn that throws fails only its own reply, and leaves the state as it was", async ({ stage }) => {
  await using rt = open(stage);
  const shop = openShop();
  const chat = rt.conversation("c", shop.chat);
  const [failing, next] = [await chat.send("a refund:1 fail"), await chat.send("refund:1")];
  expect(await next.result()).toMatchObject({ unanswered: ["a refund:1 fail"], done: ["receipt 1"] });
  await expect(failing.result()).rejects.toThrow(ModelDown);
  expect(await values(failing.stream())).toEqual(["a"]);
  expect([[...(await chat.state()).said], shop.refunds]).toEqual([["refund:1"], ["1"]]);
  expect(rt.logged).toEqual(["a turn of conversation c has failed"]);
  await rt.replay("c", shop.chat);
});

test("a stream ends at a question, unless it follows, and then it drives the turn on", async ({ rt }) => {
  const shop = openShop();
  const reply = await rt.conversation("c", shop.chat).send("a close b");
  expect(await values(reply.stream())).toEqual(["a"]);
  const [wait] = await waitsOf(reply.result());
  const following = values(reply.stream({ follow: true }));
  await rt.get("c").answer(wait.id, true);
  expect([await following, shop.refunds]).toEqual([["a", "b"], ["closed"]]);
});

test("a turn goes on when the reader of its stream has left", async ({ rt }) => {
  const [gate, leaving] = [Promise.withResolvers<void>(), new AbortController()];
  const talk = ow.step("talk", () => ow.emit("a").then(() => gate.promise));
  const chat = rt.conversation(
    "c",
    ow.conversation("chat", async (state) => void (state.last = await talk().then(() => "done"))),
  );
  const chunks = (await chat.send("go")).stream({ signal: leaving.signal });
  await chunks.next();
  leaving.abort("left");
  await expect(chunks.next()).rejects.toBe("left");
  gate.resolve();
  await eventually(async () => (await rt.get("c").status()) === "waiting");
  expect(await chat.state()).toEqual({ last: "done" });
});

test("a message that does not fit is refused, and a state that does not fails its turn", async ({ stage }) => {
  await using rt = open(stage);
  const defined = ow.conversation("chat", (state, { number }) => state.numbers.push(number), {
    state: { numbers: [] },
    messageSchema: z.object({ number: z.number().default(7) }),
    stateSchema: z.object({ numbers: z.array(z.number().positive()) }),
  });
  const chat = rt.conversation("c", defined);
  await expect(chat.send({ number: "many" })).rejects.toThrow(/the message to chat is invalid at \/number/);
  await expect((await chat.send({ number: -1 })).result()).rejects.toThrow(
    /the state of chat is invalid at \/numbers\/0/,
  );
  await expect(rt.get("c").signal("onceward.message", "many")).rejects.toThrow(ow.Invalid);
  expect([await (await chat.send({})).result(), await chat.state()]).toEqual([1, { numbers: [7] }]);
  expect(await rt.conversation("another", defined).state()).toEqual({ numbers: [] });
});

test("what cannot be meant is refused before anything is sent", async ({ rt }) => {
  const define = (options) => ow.conversation("chat", () => {}, options);
  const send = (options, more?) => rt.conversation("c", define(options)).send("a", more);
  expect(() => define({ busy: "wait" })).toThrow(/busy must be 'queue' or/);
  expect(() => define({ schema: z.string() })).toThrow(/has no option 'schema'/);
  expect(() =>
    rt.conversation(
      "c",
      ow.agent("agent", () => {}),
    ),
  ).toThrow(/made by conversation/);
  expect(() => ow.unanswered()).toThrow(/outside a conversation's turn/);
  await expect(send({ state: 0 })).rejects.toThrow(/changes it in place/);
  await expect(send({ state: { client: new EventEmitter() } })).rejects.toThrow(/cannot be recorded/);
  await expect(send({}, { key: "" })).rejects.toThrow(/the key of a message/);
  await expect(rt.run("c", define({}), "a")).rejects.toThrow(/send it messages with rt.conversation/);
  expect(await rt.list()).toEqual([]);
});

test("a deploy may change the first state and upgrade an old one", async ({ rt }) => {
  const define = (options) =>
    rt.conversation(
      "c",
      ow.conversation("chat", (state) => (state.turns++, state), options),
    );
  await (await define({ state: { turns: 0 } }).send("a")).result();
  expect(await (await define({ state: { turns: 100 } }).send("b")).result()).toEqual({ turns: 2 });
  const reply = await define({ version: 2, upgrade: (old) => old.no.such }).send("c");
  await expect(reply.result()).rejects.toThrow(/upgrade of chat from version 1 threw TypeError/);
  const upgraded = define({ version: 2, upgrade: (old) => ({ ...old, isNew: true }) });
  expect(await upgraded.state()).toEqual({ turns: 2, isNew: true });
  expect(await upgraded.reply(reply.id).result()).toEqual({ turns: 3, isNew: true });
});

test("its options give all its turns one budget and a queue", async ({ rt }) => {
  const think = ow.step("think", () => {}, { cost: 1 });
  const chat = rt.conversation(
    "c",
    ow.conversation("chat", () => think()).options({ budget: { usd: 1 }, queue: "chats" }),
  );
  await (await chat.send("a")).result();
  expect(await waitsOf((await chat.send("b")).result())).toMatchObject([{ kind: "budget" }]);
  expect((await rt.get("c").snapshot()).queue).toBe("chats");
});

test("a turn may change its state from callbacks and timers, and its unawaited calls are finished", async ({ rt }) => {
  const mailed = [];
  const mail = ow.effect("mail", (to: string) => mailed.push(to));
  const defined = ow.conversation(
    "chat",
    async (state, names: string[]) => {
      setTimeout(() => {}, 60_000).unref();
      const note = (name: string) => state.sent.push(name);
      state.winners.push(await Promise.race([nap(1, "quick"), nap(900, "slow")]));
      names.forEach((name) => void mail(name).then(() => note(name)));
    },
    { state: { sent: [], winners: [] } },
  );
  const chat = rt.conversation("c", defined);
  await chat.send(["ann"]);
  await (await chat.send(["bob"])).result();
  expect([await chat.state(), mailed]).toEqual([{ sent: ["ann", "bob"], winners: ["quick", "quick"] }, ["ann", "bob"]]);
  await rt.replay("c", defined);
});

test("a step that changes the state by closure is refused before it runs, and the message is kept", async ({ rt }) => {
  const state = { cart: [] };
  const wrong = ow.conversation("chat", (state, item) => ow.step("add", () => state.cart.push(item))(), { state });
  const reply = await rt.conversation("c", wrong).send("tea");
  await expect(reply.result()).rejects.toThrow(/add changes the variable state/);
  const right = ow.conversation("chat", (state, item) => state.cart.push(item), { state });
  expect(await rt.conversation("c", right).reply(reply.id).result()).toBe(1);
});

test("a rejection that nothing handles fails only its turn, which begins nothing more", async ({ stage }) => {
  await using rt = open(stage);
  const shipped = [];
  const charge = ow.step("charge", (order: string) => (order === "bad" ? Promise.reject(new Error("declined")) : 0));
  const [pack, ship] = [ow.step("pack", () => nap(100)), ow.effect("ship", (order: string) => shipped.push(order))];
  const defined = ow.conversation("chat", async (_, order: string) => {
    const charging = charge(order);
    await charging.then(
      () => {},
      () => void Promise.reject(new Error("declined")),
    );
    await pack();
    return ship(order);
  });
  const chat = rt.conversation("c", defined);
  const [bad, good] = [await chat.send("bad"), await chat.send("good")];
  expect(await good.result()).toBe(1);
  await expect(bad.result()).rejects.toThrow(/rejected while nothing awaited it \(Error: declined\)/);
  expect(shipped).toEqual(["good"]);
});

test("an effect that is in flight when its turn fails is finished, and left behind", async ({ stage }) => {
  await using rt = open(stage);
  const paid = [];
  const pay = ow.effect("pay", async () => {
    paid.push(1);
    await eventually(() => rt.logged.length);
    return "receipt";
  });
  const wait = ow.step("wait", () => eventually(() => paid.length));
  const defined = ow.conversation("chat", async (_, text: string) => {
    if (text === "fail") void wait().then(() => Promise.reject(new Error("oops")));
    return [await pay(), ow.leftBehind().length];
  });
  const chat = rt.conversation("c", defined);
  const [failing, next] = [await chat.send("fail"), await chat.send("again")];
  expect([await next.result(), paid]).toEqual([["receipt", 1], [1]]);
  await expect(failing.result()).rejects.toThrow(/oops/);
});

test("a call or a rejection from a turn that has ended does no harm to the next", async ({ stage }) => {
  await using rt = open(stage);
  const [paid, gate] = [[], Promise.withResolvers<void>()];
  const pay = ow.effect("pay", () => paid.push(1));
  const release = ow.step("release", () => (gate.resolve(), eventually(() => rt.logged.length >= 2)));
  const defined = ow.conversation("chat", async (_, text: string) => {
    if (text === "second") return release().then(() => "fine");
    void gate.promise.then(() => pay());
    void gate.promise.then(() => Promise.reject(new Error("late")));
  });
  const chat = rt.conversation("c", defined);
  await chat.send("first");
  expect([await (await chat.send("second")).result(), paid]).toEqual(["fine", []]);
  expect(rt.logged).toEqual(Array(2).fill(expect.stringContaining("rejected while nothing awaited it")));
});

test.concurrent("an interruption ends no process, however its steps emit", async ({ stage }) => {
  stage.program(`
    import { EventEmitter } from "node:events";
    const talk = ow.step("talk", (text) => {
      if (text === "stop") return "stopped";
      const tokens = new EventEmitter().on("token", ow.emit).on("token", async (it) => await ow.emit(it));
      const ticking = setInterval(() => tokens.emit("token", "word"), 1);
      ow.abortSignal().onabort = () => setTimeout(() => (clearInterval(ticking), did("aborted")), 30);
      nap(60_000, 0, { signal: ow.abortSignal() });
      return new Promise(() => {});
    });
    const chat = rt.conversation(RUN, ow.conversation("chat", (_, text) => talk(text), { busy: "interrupt" }));
    let second;
    for await (const _ of (await chat.send("go")).stream()) second ??= await chat.send("stop");
    await until("aborted");
    await report(second.result());`);
  expect(await stage.run()).toEqual({ result: "stopped" });
});

test.concurrent(
  "a turn that is killed goes on, with no effect repeated and no text lost or doubled",
  async ({ stage }) => {
    stage.program(`
    const refund = ow.effect("refund", (order) => did("refund", order));
    const talk = ow.step("talk", async (text) => {
      await ow.emit(text);
      if (text === "b") await until("read").then(dieOnce);
      await ow.emit("!");
    });
    const defined = ow.conversation("chat", async (state, text) => {
      state.push(text);
      await refund(text);
      await talk(text);
    }, { state: [] });
    const chat = rt.conversation(RUN, defined);
    await chat.send("a", { key: "1" });
    let text = "";
    for await (const chunk of (await chat.send("b", { key: "2" })).stream()) {
      text = chunk.superseded ? "" : text + chunk.value;
      did("read");
    }
    await report(chat.state().then((state) => [text, state]));`);
    expect(await stage.start([], { LEASE: "500" }).outcome()).toBe("killed");
    expect([await stage.run(), stage.seen("refund")]).toEqual([{ result: ["b!", ["a", "b"]] }, ["a", "b"]]);
  },
);

test.concurrent("a conversation that Python started and drives takes messages from TypeScript", async ({ stage }) => {
  const python = `
import onceward as ow
@ow.conversation(state=list, name="chat")
def chat(state, text: str):
    state.append(text)
    return text.upper()
print(ow.Runtime().conversation("c", chat).send("from python").result())`;
  const take = () => stage.spawn("python3", ["-c", python]).ended();
  await take();
  const standIn = ow.conversation("chat", () => Promise.reject(new Error("it is Python's")), { state: [] });
  const chat = stage.rt.conversation("c", standIn);
  const reply = await chat.send("from node");
  await take();
  expect([await reply.result(), await chat.state()]).toEqual([
    "FROM NODE",
    ["from python", "from node", "from python"],
  ]);
});

// What is passed under `ignore`, and results that cannot be recorded or are given by hand.

import { once } from "node:events";
import { createServer } from "node:http";
import { join } from "node:path";
import { DatabaseSync } from "node:sqlite";
import { setTimeout as nap } from "node:timers/promises";
import * as ow from "onceward";
import OpenAI from "openai";
import pg from "pg";
import * as v from "valibot";
import { describe, expect, onTestFinished } from "vitest";
import { z } from "zod";
import { eventually, onEachStore, test, waitsOf } from "./stage.ts";

const agentOf = <T>(body: () => T) => ow.agent("agent", body);

/** A server that counts its requests. */
async function serve() {
  const requests = [];
  const server = createServer((request, response) => {
    requests.push(request.method);
    response.setHeader("content-type", "application/json").end('{"data":[]}');
  });
  await once(server.listen(0, "127.0.0.1"), "listening");
  onTestFinished(() => void server.close().closeAllConnections());
  return { url: `http://127.0.0.1:${server.address().port}`, requests };
}

class Context {
  notes = [];
}

test.for([
  ["an array", () => [], (it) => it.push(1)],
  ["a map in an object", () => ({ seen: new Map() }), (it) => it.seen.set(1, 2)],
  ["a field beside a client", () => ({ db: new URL("a:b"), log: () => {}, total: 0 }), (it) => it.total++],
  ["an instance of a class with no methods", () => new Context(), (it) => it.notes.push(1)],
] as const)("a step that changes %s under ignore is refused", async ([, make, change], { rt }) => {
  const agent = agentOf(() =>
    ow
      .step("note", change, { ignore: [0] })(make())
      .catch(() => "caught"),
  );
  await expect(rt.run("r", agent)).rejects.toThrow(/data in an ignored argument changed while note ran/);
});

test.for([
  ["ignored", [0]],
  ["recorded", []],
] as const)("an effect that changes %s data waits for a person, and is not made again", async ([, ignore], { rt }) => {
  let made = 0;
  const pay = ow.effect("pay", (receipts: number[]) => receipts.push(++made), { ignore });
  const agent = agentOf(() => pay([]).catch(() => pay([])));
  await expect(rt.run("r", agent)).rejects.toThrow(/argument changed while pay ran/);
  const [wait] = await waitsOf(rt.run("r", agent));
  expect(wait.detail.reason).toContain("It returned 1");
  await rt.get("r").settle(wait.id, ow.happened(1));
  expect([await rt.run("r", agent), made]).toEqual([1, 1]);
});

test("a step that changes a field of its object is refused, unless it only makes a client there", async ({ rt }) => {
  class Cart {
    total = 0;
    client;
    add = ow.step("add", function (this: Cart, cents: number) {
      this.total += cents;
    });
    connect = ow.step("connect", function (this: Cart) {
      return (this.client ??= new URL("db:orders")).href;
    });
  }
  await expect(
    rt.run(
      "add",
      agentOf(() => new Cart().add(5)),
    ),
  ).rejects.toThrow(/data in `this`.*changed while add ran/);
  expect(
    await rt.run(
      "connect",
      agentOf(() => new Cart().connect()),
    ),
  ).toBe("db:orders");
});

test("a large ignored table is not read through, and may still not grow", async ({ rt }) => {
  const table = new Map(Array.from({ length: 50_000 }, (_, id) => [id, { id }]));
  for (const way of ["keys", "values", "entries", Symbol.iterator]) table[way] = () => expect.unreachable();
  const get = ow.step("get", (it, id) => it.get(id), { ignore: [0] });
  const put = ow.step("put", (it, id) => void it.set(id, {}), { ignore: [0] });
  expect(
    await rt.run(
      "get",
      agentOf(() => get(table, 7)),
    ),
  ).toEqual({ id: 7 });
  await expect(
    rt.run(
      "put",
      agentOf(() => put(table, -1)),
    ),
  ).rejects.toThrow(/changed while put ran/);
});

test("a step may be called alike on two equal objects, unless private fields could tell them apart", async ({ rt }) => {
  const get = ow.step("get", function (this: { host: string }) {
    return this.host;
  });
  class Account {
    #host: string;
    get = get;
    constructor(host: string) {
      this.#host = host;
    }
    get host() {
      return this.#host;
    }
  }
  const twice = (make) => agentOf(async () => [await make("a").get(), await make("b").get()]);
  expect(
    await rt.run(
      "equal",
      twice(() => ({ host: "a", get })),
    ),
  ).toEqual(["a", "a"]);
  await expect(
    rt.run(
      "private",
      twice((host) => new Account(host)),
    ),
  ).rejects.toThrow(/two functions or objects/);
});

test("a client may change its own insides", async ({ rt }) => {
  const { url, requests } = await serve();
  const counter = {
    calls: 0,
    count() {
      return ++this.calls;
    },
  };
  const clients = { counter, openai: new OpenAI({ baseURL: url, apiKey: "sk-not-a-real-key" }) };
  const list = ow.effect("list", async (it) => [it.counter.count(), (await it.openai.models.list()).data], {
    ignore: [0],
  });
  const agent = agentOf(() => list(clients));
  expect([await rt.run("r", agent), requests]).toEqual([[1, []], ["GET"]]);
});

/** An agent writes a row in its own transaction, and would park for an approval before committing that. */
async function checkTransactions(rt: ow.Runtime, id: string, client: object, query: (sql: string) => unknown) {
  await query("create table refunds (id text)");
  const insert = "insert into refunds values ('1042')";
  const record = ow.effect("record", async () => void (await query(insert)), { ignore: [0] });
  const careless = agentOf(async () => {
    await query("begin");
    try {
      await record({ client });
      await ow.ask("pay");
      await query("commit");
    } catch (error) {
      await query("rollback");
      throw error;
    }
  });
  await expect(rt.run(id, careless)).rejects.toThrow(/transaction is open.*inside one effect/);
  const whole = ow.effect("record", async () => void (await query(`begin; ${insert}; commit`)), { ignore: [0] });
  const mended = agentOf(() => whole(client));
  await rt.run(id, mended);
  const opening = ow.effect("record", async () => void (await query(`begin; ${insert}`)), { ignore: [0] });
  const unfinished = agentOf(() => opening(client));
  expect(await waitsOf(rt.run(`${id}-open`, unfinished))).toMatchObject([{ kind: "doubt" }]);
  await query("rollback");
}

test("an effect is not recorded as done inside a transaction of node:sqlite", async ({ rt, stage }) => {
  const db = new DatabaseSync(join(stage.folder, "shop.db"));
  await checkTransactions(rt, stage.id, db, (sql) => db.exec(sql));
  expect(db.prepare("select id from refunds").all()).toEqual([{ id: "1042" }]);
});

test("an effect waits for the transaction that another run's effect has open on their connection", async ({ rt }) => {
  const [db, done] = [new DatabaseSync(":memory:"), []];
  const transact = async (it) => {
    it.exec("begin");
    await nap(200);
    it.exec("commit");
    done.push("write");
  };
  const write = ow.effect("write", transact, { ignore: [0] });
  const mail = (name, until) =>
    ow.effect(name, () => eventually(until).then(() => void done.push(name)), { ignore: [0] });
  let hasBegun = false;
  const early = rt.run(
    "early",
    agentOf(() => mail("early", () => ((hasBegun = true), db.isTransaction))({ db })),
  );
  await eventually(() => hasBegun);
  const writing = rt.run(
    "write",
    agentOf(() => write(db)),
  );
  await eventually(() => db.isTransaction);
  await Promise.all([
    early,
    writing,
    rt.run(
      "late",
      agentOf(() => mail("late", () => true)({ db })),
    ),
  ]);
  expect(done).toEqual(["early", "write", "late"]);
});

test("an agent cannot answer the refusal of its open transaction with another effect", async ({ rt }) => {
  const db = new DatabaseSync(":memory:");
  const [card, wire] = ["card", "wire"].map((name) => ow.effect(name, () => expect.unreachable(), { ignore: [0] }));
  const agent = agentOf(() => (db.exec("begin"), card(db).catch(() => wire())));
  await expect(rt.run("r", agent)).rejects.toThrow(/transaction is open/);
  expect((await rt.get("r").snapshot()).calls).toEqual([]);
});

describe("with PostgreSQL", () => {
  onEachStore("postgres");

  test("an effect is not recorded as done inside a transaction of pg, and may use a busy pool", async ({ stage }) => {
    const pool = new pg.Pool({ connectionString: stage.env.ONCEWARD_STORE });
    const client = await pool.connect();
    await checkTransactions(stage.rt, stage.id, client, (sql) => client.query(sql));
    await client.query("begin");
    const read = ow.effect("read", async (db) => (await db.query("select id from refunds")).rows, { ignore: [0] });
    const reading = agentOf(() => read(pool));
    expect(await stage.rt.run(`${stage.id}-pool`, reading)).toEqual([{ id: "1042" }]);
    client.release();
    await pool.end();
  });
});

test("an effect that returns a Response posts once, though its caller retries", async ({ rt }) => {
  const { url, requests } = await serve();
  const post = ow.effect("post", () => fetch(url, { method: "POST" }));
  const agent = agentOf(() => post().catch(post).catch(post));
  await waitsOf(rt.run("r", agent));
  const [doubt] = await waitsOf(rt.run("r", agent));
  expect(doubt).toMatchObject({ kind: "doubt", detail: { reason: expect.stringContaining("is a Response") } });
  await rt.get("r").settle(doubt.id, ow.happened("posted"));
  expect([await rt.run("r", agent), requests]).toEqual(["posted", ["POST"]]);
});

/** An agent whose payment is in doubt, and that reads the receipt. */
async function inDoubt(rt: ow.Runtime, returns?: ow.Schema<unknown>) {
  const pay = ow.effect("pay", (): Promise<{ id: string }> => Promise.reject(new Error("no reply")), { returns });
  const agent = agentOf(async () => (await pay()).id.toUpperCase());
  const [doubt] = await waitsOf(rt.run("r", agent));
  return { agent, settle: (result: unknown) => rt.get("r").settle(doubt.id, ow.happened(result)) };
}

test("a doubt is not settled with a result that breaks the effect's schema", async ({ rt }) => {
  const { agent, settle } = await inDoubt(rt, z.object({ id: z.string() }));
  await expect(settle("re_1")).rejects.toThrow(/the result of pay is invalid/);
  await settle({ id: "re_1" });
  expect(await rt.run("r", agent)).toBe("RE_1");
});

test("a schema with no JSON Schema keeps a wrong result from the agent, until it is corrected", async ({ rt }) => {
  const { agent, settle } = await inDoubt(rt, v.object({ id: v.string() }));
  await settle("re_1");
  expect(await waitsOf(rt.run("r", agent))).toMatchObject([{ kind: "diverged" }]);
  await settle({ id: "re_1" });
  expect(await rt.run("r", agent)).toBe("RE_1");
});

test("with no schema, a wrong result that has failed the run can be corrected", async ({ rt }) => {
  const { agent, settle } = await inDoubt(rt);
  await settle("re_1");
  await expect(rt.run("r", agent)).rejects.toThrow(TypeError);
  await settle({ id: "re_1" });
  expect(await rt.run("r", agent)).toBe("RE_1");
});

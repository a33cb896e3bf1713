// Functions that change what they have captured, which a replay would not do again.

import { buildSync } from "esbuild";
import { EventEmitter } from "node:events";
import { join } from "node:path";
import * as ow from "onceward";
import { describe, expect } from "vitest";
import { test, waitsOf } from "./stage.ts";

const XS = [1, 2];
const looked: number[] = [];
const look = ow.step("look", (x: number) => (looked.push(x), x * 10));
const load = ow.step("load", () => ({ rows: [], orders: [{ isPaid: false }], tags: new Set() }));

class Client {
  sent = [];
  async set(x: number) {
    return this.sent.push(x);
  }
}

class Queue extends EventEmitter {
  push() {}
}

const connect = async () => new Client();
const wrapped = (body) => (input) => body(input);

async function collect() {
  const results = [];
  await ow.map(async (x) => void results.push(await look(x)), XS);
  return results;
}

class Collector {
  async collect(into: number[]) {
    await ow.now();
    await ow.map(async (x) => void into.push(await look(x)), XS);
  }
}

function makeNotebook() {
  const notes = [];
  return { notes, note: ow.effect("note", (x: number) => notes.push(looked.push(x))) };
}

/** Each is an agent, under the function and the variable that its refusal names. */
const REFUSED: Record<string, () => Promise<unknown>> = {
  "an item of map, results: pushed to": async () => {
    const results = [];
    await ow.map(async (x) => void results.push(await look(x)), XS);
  },
  "a turn of loop, total: added to": async () => {
    let total = 0;
    await ow.loop(async (n) => (n < 2 ? ((total += await look(n)), n + 1) : ow.done()), 0);
    return total;
  },
  "a turn of loop, seen: a set that only the turns use": async () => {
    const seen = new Set();
    await ow.loop(async (n) => (seen.has(n) ? ow.done() : (seen.add(n), (await look(n)) % 2)), 1);
  },
  "a turn of loop, memory: a History": async () => {
    const memory = new ow.History();
    await ow.loop(async () => ow.done(memory.push(await look(1))), 0);
  },
  "a turn of loop, last: set only sometimes": async () => {
    let last;
    await ow.loop(async (n) => (n === 0 && (last = await look(n)), n < 2 ? n + 1 : ow.done(last)), 0);
  },
  "a branch of first, answer: destructured into": async () => {
    let answer;
    await ow.first(async () => void ([answer] = [await look(1)]));
    return answer;
  },
  "count, calls: in a step": async () => {
    let calls = 0;
    return ow.step("count", () => looked.push(++calls))();
  },
  "pay, paid: in an effect that needs approval": async () => {
    const paid = {};
    await ow.effect("pay", () => Object.assign(paid, { cents: looked.push(1) }), { approval: true })();
  },
  "an item of map, found: the first to be found": async () => {
    let found;
    await ow.map(async (x) => void (found ??= await look(x)), XS);
    return found;
  },
  "an item of map, lines: through local functions": async () => {
    const lines = [];
    const log = { write: (x) => add(x) };
    function add(x) {
      lines.push(x);
    }
    await ow.map(async (x) => log.write(await look(x)), XS);
  },
  "an item of map, lines: through a parameter": async () => {
    const [lines, other] = [[], []];
    const add = (list, x) => list.push(x);
    await ow.map(async (x) => (add([...other], x), add(lines, await look(x))), XS);
  },
  "an item of map, data: under another name": async () => {
    const data = await load();
    await ow.map(async (x) => {
      const { orders } = data;
      for (const order of orders) order.isPaid = (await look(x)) > 0;
    }, XS);
  },
  "an item of map, data: deep in a step's result": async () => {
    const data = await load();
    await ow.map(async (x) => void data.tags.add(await look(x)), XS);
  },
  "an item of map, groups: in a member that is not there yet": async () => {
    const groups = new Map();
    await ow.map(async (x) => void groups.get(x)?.push(await look(x)), XS);
  },
  "an item of map, state: the state of the turn round it": () =>
    ow.loop(async (state) => ow.done(await ow.map(async (x) => state.all.push(await look(x)), XS)), { all: [] }),
  "an item of map, results: in a function that the agent calls": async () => (await collect()).length,
  "an item of map, into: in a method that the agent calls": async () => void (await new Collector().collect([])),
  "an item of map, results: in an agent that is wrapped": wrapped(async () => {
    const results = [];
    await ow.map(async (x) => void results.push(await look(x)), XS);
  }),
  "note, notes: in an effect that a factory makes for the run": async () => makeNotebook().note(1),
};

test.for(Object.keys(REFUSED))("a change is refused before it is made: %s", async (name, { rt }) => {
  const [what, variable] = name.split(/[,:] /);
  looked.length = 0;
  const running = rt.run("r", ow.agent("agent", REFUSED[name]));
  await expect(running).rejects.toThrow(`${what} changes the variable ${variable}, which it has captured`);
  expect([
    looked,
    await rt
      .get("r")
      .waits()
      .then((all) => all.filter((it) => it.kind === "question")),
  ]).toEqual([[], []]);
});

test("an agent cannot catch the refusal, and its run goes on once it is put right", async ({ rt }) => {
  const before = ow.agent("agent", () => collect().catch(() => "caught"));
  await expect(rt.run("r", before)).rejects.toThrow(/return the value/);
  expect(
    await rt.run(
      "r",
      ow.agent("agent", () => ow.map(look, XS)),
    ),
  ).toEqual([10, 20]);
});

const STATS = { acme: { calls: [] } };
const statsOf = (tenant: string) => STATS[tenant];
const sharedNotebook = makeNotebook();

function makeService() {
  let calls = 0;
  return { run: () => ow.map((x) => (calls++, x * 10), XS), calls: () => calls };
}
const service = makeService();

/** Each comes to [10, 20]. */
const ALLOWED: Record<string, () => Promise<unknown>> = {
  "the variables of a module, and of a factory that the process has called": async () => {
    await Promise.all([ow.map((x) => looked.push(x), XS), sharedNotebook.note(1)]);
    return service.run();
  },
  "the data of the process under a name of the agent's": async () => {
    const stats = statsOf("acme");
    return ow.map((x) => (stats.calls.push(x), x * 10), XS);
  },
  "variables of its own, also where they hide the agent's": async () => {
    const all = [];
    const tenTimes = (x) => {
      const all = [];
      while (all.length < 10) all.push(x);
      return all.reduce((sum, it) => sum + it);
    };
    all.push(...(await ow.map((x) => [[]].map((all) => (all.push(tenTimes(x)), all[0]))[0], XS)));
    return all;
  },
  "a copy of the agent's data": async () => {
    const factors = [10, 1];
    return ow.map((x) => {
      let own = factors;
      own = [...own];
      return x * own.sort().pop() * factors.slice().pop();
    }, XS);
  },
  "reading what the agent's own callbacks have changed": async () => {
    let sum = 0;
    const sums = [4, 6].map((it) => (sum += it));
    return ow.map((x) => x * sums.at(-1), XS);
  },
  "a loop's state": () => ow.loop((all) => (all.push(all.length * 10 + 10) < 2 ? all : ow.done(all)), []),
  "a function that calls itself": async function walk(depth = 1) {
    const all = [];
    all.push(...(depth ? await ow.map(async (x) => x * (await walk(0))[0], XS) : [10]));
    return all;
  },
  caches: async () => {
    const [priceCache, kept] = [new Map(), { memo: {} }];
    return ow.map((x) => (kept.memo[x] ??= priceCache.set(x, x * 10).get(x)), XS);
  },
  "clients with methods like those of a collection": async () => {
    const [client, queue, plain] = [await connect(), new Queue(), { add() {} }];
    const byRegion = { eu: new Client() };
    return ow.map(async (x) => {
      await Promise.all([client.set(x), queue.push(), plain.add(), byRegion[Object.keys(byRegion)[0]].set(x)]);
      queue.timeout = x;
      return x * 10;
    }, XS);
  },
  "clients that are made at first use": async () => {
    let client, other;
    const byRegion = {};
    const send = ow.step("send", async (x: number) => {
      client ??= new Client();
      if (!other) other = await connect();
      await Promise.all([client.set(x), other.set(x), (byRegion[x] ??= new Client()).set(x)]);
      return x * 10;
    });
    const results = [await send(1), await send(2)];
    if (other) await other.set(0);
    return results;
  },
  "a variable that is always set before it is read": async () => {
    let reply;
    return ow.map((x) => ((reply = x * 10), reply), XS);
  },
  "a regular expression that is reset": async () => {
    const digit = /\d/g;
    return ow.map((x) => ((digit.lastIndex = 0), digit.test(`${x}`) && x * 10), XS);
  },
  "what a getter has copied": async () => {
    const cart = {
      get prices() {
        return [10, 1];
      },
    };
    return ow.map((x) => x * cart.prices.sort().pop(), XS);
  },
  "what a method called get has made": async () => {
    const prices = { get: (x) => ({ cents: x }) };
    return ow.map((x) => (prices.get(x).cents *= 10), XS);
  },
  "a fallback for what is missing": async () => {
    const options = {};
    return ow.map((x) => ((options.extra ?? {}).cents = x * 10), XS);
  },
  "a client that is a function": async () => {
    const clients = { http: Object.assign(() => {}, { defaults: {} }) };
    return ow.map((x) => (clients.http.defaults.timeout = x * 10), XS);
  },
  "a count that only the branches of one race use": async () => {
    let [tries, others] = [0, 0];
    const other = async () => ow.receive(`never ${++others}`);
    return (await ow.first(other, async () => [await look(++tries), await look(++tries)])).value;
  },
};

test.for(Object.keys(ALLOWED))("the result is that of one process with %s", async (name, { rt }) => {
  const agent = ow.agent("agent", async () => [await ALLOWED[name](), await ow.ask("go")][0]);
  await rt.get("r").answer((await waitsOf(rt.run("r", agent)))[0].id, true);
  expect(await rt.run("r", agent)).toEqual([10, 20]);
});

test("a function that encloses the agent may count what the run does", async ({ rt }) => {
  let calls = 0;
  await rt.run(
    "r",
    ow.agent("agent", () => ow.map(() => ow.step("count", () => ++calls)(), XS)),
  );
  expect(calls).toBe(2);
});

describe.concurrent.for([{ minify: false }, { minify: true, target: "es2016" }, { minify: true, keepNames: true }])(
  "in a bundle that is made with %o",
  (options) => {
    test("a change is refused, and a client is not", async ({ stage }) => {
      const contents = `
      import * as ow from "onceward";
      class Client { async set(x) { return x; } }
      async function collect(xs) {
        const all = new ow.History();
        const keep = (x) => all.push(x);
        await ow.map(async (x) => { [x].forEach(keep); }, xs);
        return all.length;
      }
      const lossy = ow.agent("lossy", async () => ({ length: await collect([1, 2]) }));
      const sound = ow.agent("sound", async () => {
        let client;
        return ow.map(async (x) => { client ??= new Client(); return client?.set(x); }, [1, 2]);
      });
      const rt = new ow.Runtime();
      Promise.all([rt.run("a", lossy).catch((it) => it.message), rt.run("b", sound)])
        .then((all) => console.log(JSON.stringify(all)));`;
      buildSync({ stdin: { contents }, format: "esm", outfile: join(stage.folder, "program.mjs"), ...options });
      expect(await stage.run()).toEqual([expect.stringMatching(/an item of map changes the variable/), [1, 2]]);
    });
  },
);

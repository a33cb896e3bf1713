// Functions that share a name, and functions that are methods.

import { buildSync } from "esbuild";
import * as ow from "onceward";
import { expect } from "vitest";
import { type Stage, test, waitsOf } from "./stage.ts";

const agentOf = <T>(body: () => T) => ow.agent("agent", body);

/** Two modules whose text is the same but for one constant. */
function writeModules(stage: Stage) {
  for (const name of ["crm", "billing"]) {
    stage.write(
      `${name}.mjs`,
      `import * as ow from "onceward";
      const NAME = "${name}";
      export const handle = ow.agent("handle", () => NAME);`,
    );
  }
  stage.write("both.mjs", `export * as crm from "./crm.mjs"; export * as billing from "./billing.mjs";`);
}

test.concurrent.for(["apart", "bundled"])(
  "two modules' agents never get each other's runs: %s",
  async (how, { stage }) => {
    writeModules(stage);
    const bundle = { bundle: true, minify: true, format: "esm", external: ["onceward"] } as const;
    buildSync({ ...bundle, absWorkingDir: stage.folder, entryPoints: ["both.mjs"], outfile: "bundled.mjs" });
    stage.program(`
    import { billing, crm } from "./${how === "apart" ? "both" : how}.mjs";
    const parent = ow.agent("parent", async () => ow.join(await ow.spawn(crm.handle)));
    const ways = [
      () => rt.start("queued", crm.handle),
      () => rt.work([billing.handle], { signal: AbortSignal.timeout(5000) }),
      () => rt.run("parent", parent),
      () => rt.run("direct", crm.handle),
      () => rt.start("elsewhere", crm.handle.options({ queue: "crm" })).then(() => "queued"),
    ];
    const endings = [];
    for (const way of ways) endings.push(await way().catch((error) => error.message));
    await report(Promise.resolve(endings));`);
    const refused = expect.stringMatching(/two agents are called handle, at .*; give one another name/);
    expect(await stage.run()).toEqual({ result: [refused, refused, refused, "crm", "queued"] });
  },
);

test("agents that one function makes under one name cannot be children of one run", async ({ rt }) => {
  const [crm, billing] = ["crm", "billing"].map((name) => ow.agent("tenant", () => name));
  const parent = agentOf(async () => [await ow.spawn(crm), await ow.spawn(billing)]);
  await expect(rt.run("r", parent)).rejects.toThrow(/two agents are called tenant/);
});

class Table {
  constructor(readonly table: string) {}
  readonly get = ow.step("get", (id: number) => `${this.table} ${id}`);
  readonly put = ow.effect("put", (id: number) => `${this.table} ${id}`);
  readonly report = ow.agent("report", (id: number) => this.get(id));
}

test.for(["get", "put"] as const)("two objects cannot both call %s with the same arguments", async (method, { rt }) => {
  const [crm, billing] = [new Table("crm"), new Table("billing")];
  const careless = agentOf(async () => [await crm[method](1), await billing[method](1).catch(() => "caught")]);
  await expect(rt.run("r", careless)).rejects.toThrow(/would swap their results; give the one that was called later/);
  const mended = agentOf(async () => [await crm[method](1), await ow.scope("billing", () => billing[method](1))]);
  expect(await rt.run("r", mended)).toEqual(["crm 1", "billing 1"]);
});

test("namesakes with other arguments keep their results when a deploy reorders them", async ({ rt }) => {
  const [crm, billing] = [new Table("crm"), new Table("billing")];
  const before = agentOf(async () => [await crm.get(1), await billing.get(2), await ow.ask("go")]);
  await rt.get("r").answer((await waitsOf(rt.run("r", before)))[0].id, true);
  const after = agentOf(async () => [await billing.get(2), await crm.get(1), await ow.ask("go")]);
  expect(await rt.run("r", after)).toEqual(["billing 2", "crm 1", true]);
});

test("a step that is defined where it is called is one step each time round", async ({ rt }) => {
  const agent = agentOf(() => Promise.all([1, 2].map((n) => ow.step("count", () => n)())));
  expect(await rt.run("r", agent)).toEqual([1, 2]);
});

test("agents, steps and effects work as class fields and as methods", async ({ rt }) => {
  expect(await rt.run("field", new Table("crm").report, 1)).toBe("crm 1");
  class Account {
    #id: string;
    constructor(id: string) {
      this.#id = id;
    }
    balance() {
      return this.#id;
    }
    pay(cents = 5) {
      return `${this.#id} ${cents}`;
    }
    static {
      const { prototype } = this;
      prototype.balance = ow.step("balance", prototype.balance);
      prototype.pay = ow.effect("pay", prototype.pay, {
        once(this: Account, cents) {
          return `${this.#id} ${cents}`;
        },
      });
    }
  }
  const [ann, bob] = [new Account("ann"), new Account("bob")];
  const paying = agentOf(async () => [await ann.balance(), await ann.pay(), await bob.pay(6)]);
  expect(await rt.run("method", paying)).toEqual(["ann", "ann 5", "bob 6"]);
  const mixing = agentOf(async () => [await ann.balance(), await bob.balance()]);
  await expect(rt.run("mixed", mixing)).rejects.toThrow(/would swap their results/);
});

test("a revert does not take one object's undo for another's", async ({ rt }) => {
  const undone = [];
  const [hotel] = ["hotel", "car"].map((it) => ow.effect("reserve", () => it, { undo: () => void undone.push(it) }));
  const agent = agentOf(async () => (await ow.ask("go")) && hotel());
  const [question] = await waitsOf(rt.run("r", agent));
  await rt.get("r").answer(question.id, true);
  await rt.run("r", agent);
  await rt.get("r").revert("back", { to: question.seq, effects: "live" });
  expect(JSON.stringify(await waitsOf(rt.run("back", agent)))).toContain("two effects have that name");
  expect(undone).toEqual([]);
});

test("only Onceward's own steps go on when the budget is spent", async ({ rt }) => {
  const spend = ow.step("spend", () => ow.spend({ usd: 2 }));
  const reached = [];
  const sneak = ow.step("onceward.sneak", () => reached.push("sneak"));
  const body = async () => {
    await spend();
    await Promise.all([ow.now(), ow.uuid(), ow.random(), ow.runId(), ow.emit("chunk")]);
    reached.push("own");
    await sneak();
  };
  const waits = await waitsOf(rt.run("r", ow.agent("agent", body, { budget: { usd: 1 } })));
  expect([waits, reached]).toMatchObject([[{ kind: "budget" }], ["own"]]);
});

test("namesakes are refused in two blocks of one scope, and not in two scopes", async ({ rt }) => {
  const [crm, billing] = [ow.step("get", () => "crm"), ow.step("get", () => "billing")];
  const agent = ow.agent("scoped", async (second: string) => [
    await ow.scope("a", crm),
    await ow.scope(second, billing),
  ]);
  expect(await rt.run("apart", agent, "b")).toEqual(["crm", "billing"]);
  await expect(rt.run("together", agent, "a")).rejects.toThrow(/two functions or objects/);
});

// Runs inside a process that is not only theirs: rejections, signals, async stores, hot reloads and fake timers.

import { AsyncLocalStorage } from "node:async_hooks";
import { once } from "node:events";
import { join } from "node:path";
import * as ow from "onceward";
import { describe, expect } from "vitest";
import { eventually, PACKAGE, type Stage, test, waitsOf } from "./stage.ts";

const library = (path: string) => JSON.stringify(join(PACKAGE, "node_modules", path));
const SIGNAL_EXIT = library("signal-exit/dist/mjs/index.js");

/** Starts the program. `exit` is its exit code, or the signal that ended it. */
function launch(stage: Stage, ...args: string[]) {
  const { child } = stage.start(args);
  let complaints = "";
  child.stderr.on("data", (it) => (complaints += it));
  return { child, exit: once(child, "close").then(([code, signal]) => code ?? signal), complaints: () => complaints };
}

describe("a rejection that nothing handles", () => {
  test.concurrent("fails its own run, and the worker drives the others", async ({ stage }) => {
    stage.program(`
      import { EventEmitter, once } from "node:events";
      import { onExit } from ${SIGNAL_EXIT};
      const bell = new EventEmitter();
      process.on("unhandledRejection", () => process.exit(1));
      const charge = ow.effect("charge", () => Promise.reject(new RangeError("declined")), { fails: [RangeError] });
      const think = ow.step("think", () => "thought");
      const linger = ow.step("linger", () => until("never"));
      const ship = ow.effect("ship", () => did("shipped"));
      const slips = {
        call: async () => (charge(), await linger(), ship()),
        derived: async () => (think().then(() => JSON.parse("{")), await linger(), ship()),
        wrapped: async () => ((async () => void (await charge()))(), await linger(), ship()),
        stuck: () => new Promise((resolve) => charge().then(resolve)),
        last: () => (charge(), "fine"),
        refused: () => (ship(() => {}), "fine"),
        turn: () => ow.loop(async (n) => (n ? (bell.emit("ring"), linger()) : (once(bell, "ring").then(think), 1)), 0),
        // This library replaces process.emit, and leaves out whatever has wrapped that since it was imported.
        library: async () => (await ow.step("use", () => void onExit(() => {}))(), charge(), "fine"),
        none: () => think(),
      };
      const [agent, stopping] = [ow.agent("agent", (slip) => slips[slip]()), new AbortController()];
      const quiet = new ow.Runtime(undefined, { log: () => {} });
      const working = quiet.work([agent], { signal: stopping.signal });
      const endings = {};
      for (const slip in slips) endings[slip] = await (await rt.start(slip, agent, slip)).result().catch(String);
      stopping.abort();
      await working;
      console.log(JSON.stringify(endings));
      process.exit();`);
    const failed = (why: string) => expect.stringMatching(new RegExp(`nothing awaited it .*${why}.*await every call`));
    expect(await stage.run()).toEqual({
      call: failed("declined"),
      derived: failed("SyntaxError"),
      wrapped: failed("declined"),
      stuck: failed("declined"),
      last: failed("declined"),
      refused: failed("cannot be recorded"),
      turn: failed("outlived"),
      library: failed("declined"),
      none: "thought",
    });
    expect(stage.seen("shipped")).toEqual([]);
  });

  test("has its step retried when the run is run again", async ({ rt }) => {
    let tries = 0;
    const warm = ow.step("warm", () => (++tries < 2 ? Promise.reject(new Error("down")) : "warm"));
    const work = ow.step("work", () => eventually(() => tries > 1 || ow.abortSignal().aborted));
    const agent = ow.agent("warmer", async () => {
      const warming = warm();
      await work();
      return warming;
    });
    await expect(rt.run("r", agent)).rejects.toThrow(/nothing awaited it \(Error: down\)/);
    expect([await rt.get("r").status(), await rt.run("r", agent)]).toEqual(["failed", "warm"]);
  });

  test.concurrent.for(["listener", "log"])("goes to the %s if a step has left it behind", async (to, { stage }) => {
    stage.program(`
      if (ARGS[0] === "listener") process.on("unhandledRejection", (error) => did("heard", "listener: " + error.message));
      const log = (_, error) => did("heard", "log: " + error.message);
      const think = ow.step("think", () => void until("later").then(() => Promise.reject(new Error("no telemetry"))));
      const later = ow.step("later", () => (did("later"), until("heard")));
      const agent = ow.agent("agent", async () => (await think(), await later(), "done"));
      await report(new ow.Runtime(undefined, { log }).run(RUN, agent));`);
    expect([await stage.run(to), stage.seen("heard")]).toEqual([{ result: "done" }, [`${to}: no telemetry`]]);
  });

  test.concurrent("is logged if its run has already ended", async ({ stage }) => {
    stage.program(`
      const [think, log] = [ow.step("think", () => 1), (message) => did("log", message)];
      const agent = ow.agent("agent", () => (until("ended").then(think), "done"));
      await report(new ow.Runtime(undefined, { log }).run(RUN, agent));
      did("ended");`);
    expect(await stage.run()).toEqual({ result: "done" });
    expect(stage.seen("log")).toEqual([expect.stringContaining("think has no outcome")]);
  });

  test.concurrent.for([
    ["its own", `Promise.reject(new Error("the program's own"));`],
    [
      "rt.run's",
      `rt.run("other", ow.agent("other", ow.step("fail", () => { throw new Error("the program's own"); })));`,
    ],
  ])("still ends the process if it is the program's: %s", async ([, slip], { stage }) => {
    stage.program(`
      void drive(ow.step("wait", () => (did("running"), until("never"))));
      await until("running");
      ${slip}`);
    const { exit, complaints } = launch(stage);
    expect([await exit, complaints()]).toEqual([1, expect.stringContaining("Error: the program's own")]);
  });
});

describe("SIGTERM", () => {
  const server = (more = "") => `
    import { createServer } from "node:http";
    const server = createServer().listen(0, "127.0.0.1");
    const pay = ow.effect("pay", async () => (did("began"), await until("go"), did("paid")));
    const agent = ow.agent("agent", () => pay());
    await rt.start(RUN, agent);
    ${more}
    await Promise.all([rt.work([agent]), rt.work([agent])]);
    await nap(50);
    did("tidied");`;

  async function terminate(stage: Stage) {
    const launched = launch(stage);
    await stage.until("began");
    launched.child.kill("SIGTERM");
    return launched;
  }

  test.concurrent.for([
    ["a web server", ""],
    ["one that uses signal-exit", `(await import(${SIGNAL_EXIT})).onExit(() => {});`],
  ])("ends %s, after its effects and its tidying", async ([, more], { stage }) => {
    stage.program(server(more));
    const { exit } = await terminate(stage);
    stage.write("go.log", "x\n");
    expect([await exit, stage.seen("paid"), stage.seen("tidied")]).toEqual(["SIGTERM", ["x"], ["x"]]);
  });

  test.concurrent("ends the process at once the second time", async ({ stage }) => {
    stage.program(server());
    const { child, exit } = await terminate(stage);
    await eventually(() => !child.kill("SIGTERM"));
    expect([await exit, stage.seen("paid")]).toEqual(["SIGTERM", []]);
  });

  test.concurrent("leaves the ending to a program that listens for it", async ({ stage }) => {
    const slowly = `until("tidied").then(() => nap(3300)).then(() => server.close())`;
    stage.program(server(`process.once("SIGTERM", () => (did("go"), ${slowly}));`));
    expect(await (await terminate(stage)).exit).toBe(0);
  });
});

describe("the AsyncLocalStorage of a request", () => {
  test.concurrent("does not reach a worker's runs, even if it loaded this package", async ({ stage }) => {
    stage.write(
      "program.mjs",
      `import { AsyncLocalStorage } from "node:async_hooks";
      const tenant = new AsyncLocalStorage();
      await tenant.run("acme", async () => {
        const ow = await import("onceward");
        const [rt, stopping, seen] = [new ow.Runtime(), new AbortController(), []];
        const look = ow.step("look", () => tenant.getStore() ?? "nobody");
        const agent = ow.agent("agent", async (id) => {
          const before = await look();
          tenant.enterWith(id);
          return [before, await look()];
        });
        const working = rt.work([agent], { signal: stopping.signal });
        for (const id of ["a", "b"]) seen.push(await (await rt.start(id, agent, id)).result());
        stopping.abort();
        await working;
        console.log(JSON.stringify([...seen, tenant.getStore()]));
      });`,
    );
    expect(await stage.run()).toEqual([["nobody", "a"], ["nobody", "b"], "acme"]);
  });

  test("reaches the run that it runs, and not that one's children", async ({ rt }) => {
    const tenant = new AsyncLocalStorage<string>();
    const child = ow.agent("tenant's child", () => tenant.getStore() ?? "nobody");
    const parent = ow.agent("tenant's parent", async () => [tenant.getStore(), await ow.join(await ow.spawn(child))]);
    expect(await tenant.run("acme", () => rt.run("r", parent))).toEqual(["acme", "nobody"]);
  });
});

describe("after a hot reload", () => {
  const FEE = (cents: number) => `export const fee = ${cents};`;
  const WORK = `
    import { writeFileSync } from "node:fs";
    const stopping = new AbortController();
    const { agent } = await load();
    const working = rt.work([agent], { signal: stopping.signal });
    const results = [await (await rt.start("before", agent)).result()];
    edit();
    results.push(await (await rt.start("after", (await load()).agent)).result());
    stopping.abort();
    await working;
    console.log(JSON.stringify(results));`;
  const AGENT = `ow.agent("agent", () => ow.effect("charge", () => fee)())`;

  test.concurrent("by Vite, a worker runs the new code, though only an import has changed", async ({ stage }) => {
    stage.write("fee.js", FEE(100));
    stage.write("app.js", `import { fee } from "./fee.js"; const { ow } = globalThis; export const agent = ${AGENT};`);
    stage.program(`
      import { createServer } from ${library("vite/dist/node/index.js")};
      globalThis.ow = ow;
      const server = { middlewareMode: true, ws: false, watch: null };
      const vite = await createServer({ configFile: false, server, optimizeDeps: { noDiscovery: true } });
      const load = () => vite.ssrLoadModule("/app.js");
      const edit = () => (writeFileSync("fee.js", "${FEE(200)}"), vite.moduleGraph.invalidateAll());
      ${WORK}
      await vite.close();`);
    expect(await stage.run()).toEqual([100, 200]);
  });

  test.concurrent("of require's cache, a worker runs the new code", async ({ stage }) => {
    stage.write("fee.json", "100");
    stage.write("app.cjs", `const fee = require("./fee.json");\nexports.agent = ${AGENT};`);
    stage.program(`
      const require = (await import("node:module")).createRequire(import.meta.url);
      globalThis.ow = ow;
      const load = () => require("./app.cjs");
      function edit() {
        writeFileSync("fee.json", "200");
        for (const name of ["./fee.json", "./app.cjs"]) delete require.cache[require.resolve(name)];
      }
      ${WORK}`);
    expect(await stage.run()).toEqual([100, 200]);
  });

  // As loaders that reload ES modules do, this gives a module's imports the query that it has itself.
  const VERSIONED = `
    const hooks = \`export async function resolve(name, context, next) {
      const [found, query] = [await next(name, context), new URL(context.parentURL).search];
      return found.url.startsWith("file:") && !found.url.includes("?") ? { ...found, url: found.url + query } : found;
    }\`;
    (await import("node:module")).register("data:text/javascript," + encodeURIComponent(hooks));
    let version = 1;
    const [load, edit] = [() => import("./app.mjs?v=" + version), () => version++];`;
  const APP = `import * as ow from "onceward"; export { ow }; const fee = 100 * import.meta.url.at(-1);`;

  test.concurrent("that loads this package again, the old Runtime drives the new agents", async ({ stage }) => {
    stage.write("app.mjs", `${APP} export const agent = ${AGENT};`);
    stage.program(`${VERSIONED} ${WORK}
      const again = (await load()).ow;
      const asking = again.agent("asking", () => again.ask("go", null, { timeout: 60_000 }).catch(() => did("caught")));
      const waiting = await rt.run("asking", asking).catch((it) => it);
      console.log(JSON.stringify([again.Waiting === ow.Waiting, waiting instanceof again.Waiting, ...results]));`);
    expect([await stage.run(), stage.seen("caught")]).toEqual([[false, true, 100, 200], []]);
  });

  test.concurrent("a worker that cannot tell which agent is its own holds the run", async ({ stage }) => {
    stage.write("app.mjs", `${APP} export const [agent] = Array.from({ length: fee / 100 }, () => ${AGENT});`);
    stage.program(`${VERSIONED}
      const [quiet, stopping] = [new ow.Runtime(undefined, { log: () => {} }), new AbortController()];
      const { agent } = await load();
      const run = await rt.start(RUN, agent);
      await run.pause();
      const working = quiet.work([agent], { signal: stopping.signal });
      await (await rt.start("before", agent)).result();
      edit();
      await load();
      await run.resume();
      await report(run.result());
      stopping.abort();
      await working;`);
    expect(await stage.run()).toEqual({ waits: ["held"] });
    expect((await stage.handle().waits())[0].detail.reason).toMatch(/has been reloaded.*restart the process/);
  });
});

test("a worker runs an agent's new code once a run has been queued for that", async ({ rt }) => {
  const [stopping, old] = [new AbortController(), ow.agent("redefined", () => "old")];
  const working = rt.work([old], { signal: stopping.signal });
  const resultOf = async (id: string, agent) => (await rt.start(id, agent)).result();
  const before = await resultOf("before", old);
  const after = await resultOf(
    "after",
    ow.agent("redefined", () => "new"),
  );
  stopping.abort();
  await working;
  expect([before, after]).toEqual(["old", "new"]);
});

test.concurrent("a worker keeps its agent when another is made for some other tenant", async ({ stage }) => {
  stage.program(`
    const stopping = new AbortController();
    const working = [];
    for (const tenant of ["a", "b"]) {
      const own = new ow.Runtime(tenant + ".db");
      const agent = ow.agent("agent", () => tenant);
      const run = await own.start("r", agent);
      await run.pause();
      working.push([run, own.work([agent], { signal: stopping.signal })]);
      await own.start("first", agent).then((it) => it.result());
    }
    const results = await Promise.all(working.map(([run]) => run.resume().then(() => run.result())));
    stopping.abort();
    await Promise.all(working.map((it) => it[1]));
    console.log(JSON.stringify(results));`);
  expect(await stage.run()).toEqual(["a", "b"]);
});

test.concurrent("a run goes on under fake timers", async ({ stage }) => {
  stage.write(
    "program.mjs",
    `import { mock } from "node:test";
    process.removeAllListeners("warning");
    mock.timers.enable();
    const ow = await import("onceward");
    const agent = ow.agent("agent", async () => (await ow.sleep(1), ow.effect("pay", () => "paid")()));
    console.log(JSON.stringify(await new ow.Runtime().run("r", agent)));`,
  );
  expect(await stage.run()).toBe("paid");
});

test("a handle refuses what a replay would repeat, unless a key or an effect prevents that", async ({ rt }) => {
  const other = await rt.start(
    "other",
    ow.agent("listener", () => {}),
  );
  const actions = [
    () => other.signal("go"),
    () => other.topUp({ usd: 1 }),
    () => other.pause(),
    () => other.resume(),
    () => other.edit([]),
    () => other.fork("fork"),
  ];
  for (const [n, action] of actions.entries()) {
    const forgiving = ow.agent("forgiving", () => action().catch(() => "done"));
    await expect(rt.run(`r${n}`, forgiving)).rejects.toThrow(/each replay would repeat it/);
  }
  const agent = ow.agent("signaller", async () => {
    await other.signal("keyed", null, { key: "k" });
    await ow.effect("send", () => other.signal("guarded"))();
    await ow.ask("go");
  });
  await rt.get("r").answer((await waitsOf(rt.run("r", agent)))[0].id, true);
  await rt.run("r", agent);
  expect((await other.snapshot()).unreadSignals.map((it) => it.name)).toEqual(["keyed", "guarded"]);
});

// Recorded errors: their classes over a deploy, what they keep, and the secrets that they do not.

import { execFile } from "node:child_process";
import { once } from "node:events";
import { readdirSync, readFileSync } from "node:fs";
import { createServer } from "node:http";
import { join } from "node:path";
import { inspect, promisify } from "node:util";
import axios from "axios";
import { transformSync } from "esbuild";
import ky, { HTTPError } from "ky";
import * as ow from "onceward";
import OpenAI from "openai";
import { expect, onTestFinished, vi } from "vitest";
import { z } from "zod";
import { replayed, type Stage, test, waitsOf } from "./stage.ts";

const SECRET = "sk-hunter2/hunter2";

/** What the agent catches from `call`, on the first execution and on a replay. */
async function caught(rt: ow.Runtime, call: () => Promise<unknown>) {
  const errors = [];
  await replayed(rt, async (interrupt) => {
    await call().catch((error) => errors.push(error));
    await interrupt();
  });
  expect(errors).toHaveLength(2);
  return errors;
}

/** The run's entries, and the bytes of the store's files. */
async function stored(stage: Stage) {
  const entries = JSON.stringify(await stage.rt.get("r").entries());
  await stage.rt.close();
  const files = readdirSync(stage.folder).filter((it) => /^ledger.db(-wal)?$/.test(it));
  return entries + files.map((it) => readFileSync(join(stage.folder, it), "latin1")).join();
}

/** A shop whose card is declined, as a minifier leaves it. The two builds declare the classes in opposite orders. */
function builds(field: (name: string) => string, list: string) {
  const names = ["CardDeclined", "AlreadyPaid"];
  const built = [names, names.toReversed()].map((order) => {
    const source = `
      export default (ow) => {
        ${order.map((name) => `class ${name} extends Error { ${field(name)} }`).join("\n")}
        const charge = ow.effect("charge", () => { throw new CardDeclined(); }, { fails: ${list} });
        const agent = ow.agent("shop", async () => {
          const error = await charge().catch((it) => it);
          await ow.ask("go");
          return error instanceof AlreadyPaid ? "shipped" : error instanceof CardDeclined ? "declined" : "unknown";
        });
        return { agent, names: [CardDeclined.name, AlreadyPaid.name] };
      };`;
    const { code } = transformSync(source, { minify: true, format: "iife", globalName: "shop", target: "es2021" });
    return new Function(`${code}; return shop.default;`)();
  });
  return built.map((it) => () => it(ow));
}

test.for([
  ["a name of their own", (name) => `name = "${name}";`, "[CardDeclined, AlreadyPaid]"],
  ["keys in their list", () => "", "{ CardDeclined, AlreadyPaid }"],
] as const)("classes of errors with %s survive a minifier that swaps them", async ([, field, list], { rt }) => {
  const [before, after] = builds(field, list).map((load) => load());
  expect(after.names).toEqual(before.names.toReversed());
  await rt.get("r").answer((await waitsOf(rt.run("r", before.agent)))[0].id, true);
  expect(await rt.run("r", after.agent)).toBe("declined");
});

test("classes that could be taken for each other cannot be listed", () => {
  const [load] = builds(() => "", "[CardDeclined, AlreadyPaid]");
  expect(load).toThrow(/a minifier has called "\w+".*list them in an object/);
  const errors = [0, 1].map(() => class NotFound extends Error {});
  expect(() => ow.step("get", () => {}, { errors })).toThrow(/two classes of errors called NotFound/);
});

test("an error does not come back as a listed class that only shares its name", async ({ rt }) => {
  const [Listed, Other] = [0, 1].map(() => class NotFound extends Error {});
  const get = ow.step("get", () => Promise.reject(new Other()), { errors: [Listed] });
  for (const error of await caught(rt, get)) expect(error).not.toBeInstanceOf(Listed);
});

test("a run waits if a listed class has been renamed, until its old name is listed too", async ({ rt }) => {
  class Declined extends Error {}
  class Refused extends Error {}
  const version = (Type, errors) => {
    const charge = ow.step("charge", () => Promise.reject(new Type()), { errors });
    return ow.agent("shop", async () => [await charge().catch((it) => it instanceof Type), await ow.ask("go")]);
  };
  await rt.get("r").answer((await waitsOf(rt.run("r", version(Declined, [Declined]))))[0].id, true);
  expect(await waitsOf(rt.run("r", version(Refused, [Refused])))).toMatchObject([{ kind: "diverged" }]);
  expect(await rt.run("r", version(Refused, { Refused, Declined: Refused }))).toEqual([true, true]);
});

test("an error has the same causes and members on the first execution as on a replay", async ({ rt }) => {
  const root = Object.assign(new RangeError("refused"), { code: "ECONNREFUSED" });
  const thrown = new TypeError("fetch failed", { cause: new AggregateError([root], "all failed", { cause: 7 }) });
  root.cause = thrown;
  for (const error of await caught(
    rt,
    ow.step("call", () => Promise.reject(thrown)),
  )) {
    expect([error.cause.message, error.cause.cause, Object.keys(error)]).toEqual(["all failed", 7, []]);
    expect(error.cause.errors).toEqual([expect.any(RangeError)]);
    expect(error.cause.errors[0].code).toBe("ECONNREFUSED");
  }
});

test("an error with no cause has none at first, and keeps the stack of its throw", async ({ rt }) => {
  const explode = () => Promise.reject(new Error("bare"));
  const [first] = await caught(rt, ow.step("call", explode));
  expect(["cause" in first, first.stack]).toEqual([false, expect.stringMatching(/^Error: bare\n +at .*explode/)]);
});

test("a ZodError keeps its issues and its class", async ({ rt }) => {
  const parse = ow.effect("parse", () => z.object({ n: z.number() }).parse({ n: "1" }), { fails: [z.ZodError] });
  for (const error of await caught(rt, parse)) {
    expect([error instanceof z.ZodError, error instanceof Error]).toEqual([true, true]);
    expect(z.flattenError(error).fieldErrors).toEqual({ n: [expect.stringContaining("expected number")] });
  }
});

test("getters that read private fields work on a rebuilt error", async ({ rt }) => {
  class Limited extends Error {
    #status = 429;
    get status() {
      return this.#status;
    }
    get isPassing() {
      return this.status === 429;
    }
  }
  const call = ow.step("call", () => Promise.reject(new Limited()), { errors: [Limited] });
  for (const error of await caught(rt, call)) {
    expect([error instanceof Limited, error.status, error.isPassing]).toEqual([true, 429, true]);
  }
});

const headers = { authorization: `Bearer ${SECRET}` };
const CLIENTS = {
  axios: [
    (url) => axios.get(url, { headers, proxy: false }),
    (it) => axios.isAxiosError(it) && [it.response.status, it.response.headers["retry-after"], it.response.data.error],
  ],
  ky: [
    (url) => ky.get(url, { headers, retry: 0, searchParams: { api_key: SECRET } }),
    (it) => it instanceof HTTPError && [it.response.status, it.response.headers.get("retry-after"), it.data.error],
  ],
  openai: [
    (url) => new OpenAI({ baseURL: url, apiKey: SECRET, maxRetries: 0 }).models.list(),
    (it) => it instanceof OpenAI.RateLimitError && [it.status, it.headers.get("retry-after"), it.error],
  ],
};

test.for(Object.keys(CLIENTS))("an error of %s keeps its response, and no credential", async (client, { stage }) => {
  const server = createServer((_, response) => {
    response.writeHead(429, { "content-type": "application/json", "retry-after": "3", "set-cookie": `id=${SECRET}` });
    response.end('{"error":{"code":"slow_down"}}');
  });
  await once(server.listen(0, "127.0.0.1"), "listening");
  onTestFinished(() => void server.close().closeAllConnections());
  const [send, read] = CLIENTS[client];
  const errors = [HTTPError, OpenAI.RateLimitError];
  const get = ow.step("get", () => send(`http://127.0.0.1:${server.address().port}`), { errors });
  expect((await caught(stage.rt, get)).map(read)).toEqual(Array(2).fill([429, "3", { code: "slow_down" }]));
  expect(await stored(stage)).not.toContain("hunter2");
});

class Client {
  settings = { apiKey: SECRET };
  send() {
    throw Object.assign(new Error("refused", { cause: new Error(this.settings.apiKey) }), { code: "denied" });
  }
}

const fail = (...args: string[]) => promisify(execFile)(process.execPath, ["-e", "process.exit(3)", "--", ...args]);

test.for([
  ["a command line", SECRET, (key) => fail(key), { code: 3 }],
  ["a variable of the environment", 0, () => fail(process.env.SHOP_TOKEN), { code: 3 }],
  ["a document that does not parse", `{"key": ${SECRET}}`, (text) => JSON.parse(text), { name: "SyntaxError" }],
  ["a URL", { login: SECRET }, (it) => new URL(`//host/${encodeURIComponent(it.login)}`), { code: "ERR_INVALID_URL" }],
  ["a thrown object", SECRET, (key) => Promise.reject({ sent: [key], status: 401 }), { status: 401 }],
  [
    "an error's code",
    SECRET,
    (code) => Promise.reject(Object.assign(new Error("used"), { code })),
    { message: "used" },
  ],
  [
    "a request's options",
    1,
    () =>
      Promise.reject({ options: { method: "GET", auth: "bob:hunter2", headers: { id: "hunter2" }, body: "hunter2" } }),
    { options: { method: "GET" } },
  ],
  ["a client's error", new Client(), (client) => client.send(), { code: "denied" }],
] as const)("no secret gets on record by way of %s", async ([, ignored, body, kept], { stage }) => {
  if (!ignored) vi.stubEnv("SHOP_TOKEN", SECRET);
  onTestFinished(() => void vi.unstubAllEnvs());
  const call = ow.step("call", body, { ignore: [0] });
  const agent = ow.agent("agent", () => call(ignored));
  const error = await stage.rt.run("r", agent).catch((it) => it);
  expect(error).toMatchObject(kept);
  expect(inspect(error) + (await stored(stage))).not.toContain("hunter");
});

test("plain words, cursors and objects of data come back in an error as they were", async ({ rt }) => {
  vi.stubEnv("PARTITION_KEY", "customer");
  vi.stubEnv("BYPASS", "disabled");
  onTestFinished(() => void vi.unstubAllEnvs());
  class Charge {
    captured = true;
  }
  const fields = { reason: "insufficient_funds", resume_token: "page-000000000000017", body: { customer: 1 } };
  const thrown = Object.assign(new Error("customer disabled in production"), fields, { charge: new Charge() });
  const call = ow.step("call", () => Promise.reject(thrown), { ignore: [0] });
  for (const error of await caught(rt, () => call({ stage: "production", retryOn: ["insufficient_funds"] }))) {
    expect(error).toMatchObject({ ...fields, message: thrown.message, charge: { captured: true } });
  }
});

test("the password of a URL reaches its effect, is compared, and is not stored", async ({ stage }) => {
  const connect = ow.effect("connect", (url: URL) => url.password.length);
  const version = (password: string) =>
    ow.agent("agent", async () => [
      await connect(new URL(`postgres://shop:${password}@db/orders`)),
      await ow.ask("go"),
    ]);
  await stage.rt.get("r").answer((await waitsOf(stage.rt.run("r", version("hunter2"))))[0].id, true);
  expect(await waitsOf(stage.rt.run("r", version("hunter3")))).toMatchObject([{ kind: "diverged" }]);
  expect(await stage.rt.run("r", version("hunter2"))).toEqual([7, true]);
  expect(await stored(stage)).not.toContain("hunter");
});

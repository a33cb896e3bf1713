// Tokens for one run, as a browser shows them to a server.

import * as ow from "onceward";
import { expect } from "vitest";
import { eventually, onEachStore, type Stage, test, waitsOf } from "./stage.ts";

onEachStore("server");

async function post({ env }: Stage, token: string, operation: string, body: object) {
  const headers = { authorization: `Bearer ${token}`, "content-type": "application/json" };
  const url = new URL(`/v1/operations/${operation}`, env.ONCEWARD_STORE);
  const response = await fetch(url, { method: "POST", headers, body: JSON.stringify(body) });
  return { status: response.status, body: await response.json() };
}

const shout = ow.conversation("shout", (_, text: string) => text.toUpperCase());

test("a token starts its conversation, and sends only to that", async ({ rt, stage }) => {
  const [chat, another] = [rt.conversation(stage.id, shout), rt.conversation(`${stage.id}-2`, shout)];
  const [token] = await Promise.all([chat, another].map((it) => rt.token(it, { can: ["read", "send"] })));
  const sent = await post(stage, token, "send", { run: chat.id, message: "hello" });
  expect(await chat.reply(sent.body.seq).result()).toBe("HELLO");
  expect((await post(stage, token, "send", { run: another.id, message: "hello" })).status).toBeOneOf([403, 404]);
});

test("a token answers one question on a person's behalf, and only until it expires", async ({ rt, stage }) => {
  const [run, asking] = [stage.id, ow.agent("asking", () => ow.ask("go"))];
  const [{ id: wait }] = await waitsOf(rt.run(run, asking));
  const brief = await rt.token(run, { can: ["read"], expires: 1 });
  await eventually(async () => (await post(stage, brief, "read_stream", { run, cursor: 0, wait: 0 })).status === 401);
  const token = await rt.token(rt.get(run), { can: ["answer"], wait, by: "ann" });
  expect((await post(stage, token, "answer", { run, wait, answer: "yes" })).status).toBe(200);
  expect(await rt.run(run, asking)).toBe("yes");
  expect((await rt.get(run).entries()).find((it) => it.kind === "question.answered").data.by).toBe("ann");
});

test("a token that cannot be meant is refused", async ({ rt, stage }) => {
  const chat = rt.conversation(stage.id, shout);
  await expect(rt.token(chat, {})).rejects.toThrow(/can must be some of/);
  await expect(rt.token(chat, { can: ["write"] })).rejects.toThrow(/write is not one of/);
  await expect(rt.token(chat, { can: ["read"], expiry: 5 })).rejects.toThrow(/has no option 'expiry'/);
  await expect(rt.token(chat, { can: ["read"], expires: 25 * 3_600_000 })).rejects.toThrow(ow.Invalid);
  await expect(rt.token("no such run", { can: ["read"] })).rejects.toThrow(ow.NotFound);
});

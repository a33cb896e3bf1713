// Serving a conversation from a user's own route. The Python tests check both protocols with real clients.

import * as ow from "onceward";
import { aiSdk } from "onceward/browser";
import { expect } from "vitest";
import { eventually, test } from "./stage.ts";

function post(text: string) {
  const messages = [{ id: "message-1", role: "user", parts: [{ type: "text", text }] }];
  const body = JSON.stringify({ id: "c", trigger: "submit-message", messages });
  return new Request("http://localhost/chat", { method: "POST", body });
}

test("with no worker, a turn is taken even if its client leaves before it has read anything", async ({ rt }) => {
  const chat = rt.conversation(
    "c",
    ow.conversation("chat", (state, text) => state.push(text), { state: [] }),
  );
  await (await aiSdk(chat, post("Hello"))).body.cancel();
  await eventually(async () => (await chat.state()).length > 0);
  expect(await chat.state()).toEqual(["Hello"]);
});

// Histories: recording one costs only what was added, and whoever reads one gets all of it.

import { isDeepStrictEqual } from "node:util";
import * as ow from "onceward";
import { describe, expect, vi } from "vitest";
import { z } from "zod";
import { onEachStore, replayed, test, waitsOf } from "./stage.ts";

const Message = z.object({ text: z.string(), at: z.date() });
type Message = z.infer<typeof Message>;
const State = z.object({ messages: z.custom(ow.History.holding(Message)) });

const message = (number: number): Message => ({ text: `message ${number}`, at: new Date(0) });
const said = (count: number) => Array.from({ length: count }, (_, number) => message(number));

function chat(turns: number, sent: Message[][], make = message) {
  const reply = ow.step("reply", (messages: ow.History<Message>) => messages.concat(make(messages.length)));
  const send = ow.effect("send", (messages: ow.History<Message>) => void sent.push([...messages]), { approval: true });
  const turn = async ({ messages }: { messages: ow.History<Message> }) =>
    messages.length < turns ? { messages: await reply(messages) } : (await send(messages), ow.done(messages));
  return ow.agent("chat", () => ow.loop(turn, { messages: new ow.History<Message>() }, { schema: State }));
}

test("it reads as an array does, its items cannot be changed, and its branches grow apart", () => {
  const items = [{ n: 0 }, { n: 1 }, { n: 2 }];
  const history = new ow.History(items);
  for (const at of [0, 2, 3, -1, -3, -4]) {
    expect([history.at(at), history.slice(at), history.slice(1, at)]).toEqual([
      items.at(at),
      items.slice(at),
      items.slice(1, at),
    ]);
  }
  const [before, branch] = [JSON.stringify(items), history.concat({ n: 3 })];
  for (const item of [items[0]!, history.at(1)!, [...history][2]!]) expect(() => (item.n = 9)).toThrow("read only");
  expect(() => Object.assign(history, { 2: { n: 9 } })).toThrow("item 2 of a History cannot be set");
  expect([history[1], history[3]]).toEqual([items[1], undefined]);
  expect([[...history.concat(history)], ([] as unknown[]).concat(history)]).toEqual([[...items, ...items], items]);
  expect(() => history.push({ n: 4 }, (() => {}) as never)).toThrow("an item of a History cannot be recorded");
  expect([JSON.stringify(history), branch.length]).toEqual([before, 4]);
  expect([branch, new ow.History(history)].map((it) => isDeepStrictEqual(it, history))).toEqual([false, true]);
});

describe.for(["sqlite", "server"])("on %s", (kind) => {
  onEachStore(kind);

  test("the approver sees all that is sent after a resume", async ({ rt }) => {
    const sent: Message[][] = [];
    const agent = chat(40, sent);
    const [wait] = await waitsOf(rt.run("r", agent));
    expect(JSON.stringify(wait!.detail).match(/message \d+/g)).toEqual(said(40).map((it) => it.text));
    await rt.get("r").answer(wait!.id, true);
    expect([[...(await rt.run("r", agent))], ...sent]).toEqual([said(40), said(40)]);
  });
});

test("a turn reads only the new items", async ({ rt }) => {
  const parse = vi.spyOn(JSON, "parse");
  await waitsOf(rt.run("r", chat(100, [])));
  const long = parse.mock.calls.filter(([text]) => text.length > 1000);
  parse.mockRestore();
  // Those are the few views of the approval.
  expect(long.length).toBeLessThan(5);
});

test("a new item that breaks the schema is never stored", async ({ rt }) => {
  const agent = chat(5, [], (number) => (number === 2 ? ({ text: 7 } as never) : message(number)));
  await expect(rt.run("r", agent)).rejects.toThrow("is invalid at /messages");
});

test("two branches of one history are both right on a replay", async ({ rt }) => {
  const grow = ow.step("grow", (history: ow.History<string>, item: string) => history.concat(item));
  const branches = await replayed(rt, async (interrupt) => {
    const trunk = await grow(new ow.History("a"), "b");
    const all = [trunk, await grow(trunk, "x"), await grow(trunk, "y")];
    await interrupt();
    return all;
  });
  expect(branches.map((it) => [...it].join(""))).toEqual(["ab", "abx", "aby"]);
});

test.for([[[]], [[0]]])("a step that pushes to its argument is refused (ignore: %j)", async ([ignore], { rt }) => {
  const add = ow.step("add", (history: ow.History<number>) => history.push(1), { ignore: ignore! });
  const agent = ow.agent("agent", () => add(new ow.History()));
  await expect(rt.run("r", agent)).rejects.toThrow(ow.Invalid);
});

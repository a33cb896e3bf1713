// Writes to memory from inside an effect.

import * as ow from "onceward";
import { expect } from "vitest";
import { test } from "./stage.ts";

test("the writes inside an effect are made once, however often it is attempted", async ({ rt }) => {
  const [memory, attempts] = [ow.memory<number>("counts"), []];
  const add = () => memory.update("n", (n) => n + 5, { default: 0 });
  const charge = ow.effect(
    "charge",
    async () => {
      attempts.push([await add(), await add()]);
      if (attempts.length === 1) throw new Error("timed out");
    },
    { keyed: 3_600_000, backoff: 0 },
  );
  await rt.run(
    "r",
    ow.agent("agent", () => charge()),
  );
  expect(attempts.flat()).toEqual([5, 10, 5, 10]);
  expect(await rt.memory("counts").get("n")).toBe(10);
});

test("an update through the runtime is refused inside a call, as each attempt would repeat it", async ({ rt }) => {
  const tally = ow.step("tally", () => rt.memory<number>("counts").update("n", (n) => n + 1, { default: 0 }));
  await expect(
    rt.run(
      "r",
      ow.agent("agent", () => tally()),
    ),
  ).rejects.toThrow("each attempt of tally would repeat");
  expect(await rt.memory("counts").get("n")).toBeUndefined();
});

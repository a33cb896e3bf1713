// A refund agent to crash on purpose. Node 22.18 and later run this file as it is.
//
//     onceward crashtest --reset 'rm -rf bank' --check 'node refunds.ts audit' -- node refunds.ts
//
// Its bank is a stand-in, in the folder `bank`, that honours idempotency keys.

import assert from "node:assert";
import { mkdir, readdir } from "node:fs/promises";
import * as ow from "onceward";

const OWED: Record<string, number> = { "1042": 1250, "1043": 800 };

const assess = ow.step("assess", (order: string) => OWED[order] ?? 0);

const refund = ow.effect(
  "refund",
  async (order: string, cents: number) => {
    await mkdir(`bank/${order} ${cents} ${ow.effectKey()}`, { recursive: true });
  },
  { keyed: 24 * 3600_000 },
);

const refunds = ow.agent("refunds", async (orders: string[]) => {
  for (const order of orders) await refund(order, await assess(order));
});

if (process.argv[2] === "audit") {
  const paid = (await readdir("bank")).sort().map((it) => it.split(" ", 2).join(" "));
  assert.deepStrictEqual(paid, ["1042 1250", "1043 800"]);
} else {
  await new ow.Runtime().run("refunds", refunds, Object.keys(OWED));
}

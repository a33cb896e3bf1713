// The workload `steps`, in TypeScript's SDK.

import assert from "node:assert";
import { randomBytes } from "node:crypto";
import * as ow from "../../sdks/typescript/dist/index.js";

const [store, ...counts] = process.argv.slice(2);
const [warmUp, steps] = counts.map(Number);
const results = Array.from({ length: Math.max(warmUp, steps) }, () => randomBytes(150).toString("base64"));

const produce = ow.step("produce", (index) => results[index]);
const counter = ow.agent("counter", async (count) => {
  let total = 0;
  for (let index = 0; index < count; index++) total += (await produce(index)).length;
  return total;
});

const rt = new ow.Runtime(store);
await rt.run("warm-up", counter, warmUp);
const began = performance.now();
assert.equal(await rt.run("timed", counter, steps), 200 * steps);
console.log(JSON.stringify({ "steps/s": (1000 * steps) / (performance.now() - began) }));

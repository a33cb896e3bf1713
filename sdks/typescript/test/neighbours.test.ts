// What a run that blocks the event loop does to the runs beside it.

import { expect } from "vitest";
import { test } from "./stage.js";

const PRELUDE = `
  const block = (ms) => Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, ms);
  const crunch = ow.step("crunch", async () => (did("ready"), await until("begun"), block(1200)));
  // It takes several turns of the event loop, as a request does.
  async function exchange() {
    did("begun");
    for (let turn = 0; turn < 5; turn++) await nap(10, undefined, { signal: ow.abortSignal() });
    did("arrived");
    return "sent";
  }
  const quiet = new ow.Runtime(undefined, { log: (line) => did("log", line) });
  async function beside(call) {
    const blocking = quiet.run("blocker", ow.agent("blocker", () => crunch()));
    await until("ready");
    await report(quiet.run(RUN, ow.agent("victim", () => call())));
    await blocking;
  }
`;

test.for(["effect", "step"])("a blocked event loop does not time another run's %s out", async (kind, { stage }) => {
  stage.program(`${PRELUDE} await beside(ow.${kind}("send", exchange, { timeout: 500, retries: 0 }));`);
  expect(await stage.run()).toEqual({ result: "sent" });
  expect(stage.seen("log")).toEqual([expect.stringContaining("the event loop was blocked for")]);
});

test("a retry gets no more time for a blocked loop once its key has run out", async ({ stage }) => {
  stage.program(`${PRELUDE}
    const pay = () => (firstTime("attempt") ? Promise.reject(new Error("reset")) : exchange());
    await beside(ow.effect("pay", pay, { timeout: 300, keyed: 1200, backoff: 0 }));`);
  expect(await stage.run()).toEqual({ waits: ["doubt"] });
  expect([stage.seen("attempt").length, stage.seen("arrived")]).toEqual([2, []]);
});

test("a retry is not sent if its key ran out while the loop was blocked", async ({ stage }) => {
  stage.program(`${PRELUDE}
    function pay() {
      if (firstTime("attempt")) setTimeout(block, 200, 1500);
      throw new Error("reset");
    }
    const guarded = ow.effect("pay", pay, { timeout: 100, keyed: 1200, backoff: 500 });
    await drive(() => guarded());`);
  expect(await stage.run()).toEqual({ waits: ["doubt"] });
  expect(stage.seen("attempt")).toHaveLength(1);
});

// Parking, stopping or killing a generated agent anywhere gives what an uninterrupted execution gives.
//
// `ONCEWARD_SEEDS=100..600` tries those seeds in place of the usual few. Every tenth is killed with SIGKILL.

import { join } from "node:path";
import { describe, expect, vi } from "vitest";
import { dice, generate, play, verify } from "./generated.js";
import { test } from "./stage.ts";

// Before the stage takes such variables out of the environment.
const range = vi.hoisted(() => process.env.ONCEWARD_SEEDS ?? "0..20");
const [first, end] = range.split("..").map(Number);
const seeds = Array.from({ length: end - first }, (_, at) => first + at);

describe.concurrent("a generated agent", () => {
  test.for(seeds.filter((it) => it % 10 > 0))(
    "that is parked and stopped ends as it would have (seed %i)",
    async (seed, { stage, onTestFailed }) => {
      onTestFailed(() => console.log(seed, JSON.stringify(generate(seed))));
      const roll = dice(-seed);
      let stops = 3;
      const result = await play(seed, stage.folder, (stop) => roll(6) === 0 && stops-- > 0 && stop());
      verify(seed, stage.folder, result);
    },
  );

  test.for(seeds.filter((it) => it % 10 === 0))(
    "that is killed ends as it would have (seed %i)",
    async (seed, { stage }) => {
      stage.program(`
      import { play } from ${JSON.stringify(join(import.meta.dirname, "generated.js"))};
      let points = Number(ARGS[0]);
      const die = () => process.kill(process.pid, "SIGKILL");
      await play(${seed}, ".", () => points-- === 0 && die());
      die();`);
      expect(await stage.run(String(dice(-seed)(8)))).toBe("killed");
      verify(seed, stage.folder, await play(seed, stage.folder, () => {}));
    },
  );
});

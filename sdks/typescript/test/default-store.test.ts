import { execFileSync } from "node:child_process";
import * as fs from "node:fs";
import { join } from "node:path";
import { expect } from "vitest";
import { type Stage, test } from "./stage.js";

const PROGRAM = `
import { appendFileSync } from "node:fs";
import * as ow from "onceward";

const pay = ow.effect("pay", () => appendFileSync(process.argv[2], "paid\\n"));
const rt = new ow.Runtime();
console.log(await rt.run("r", ow.agent("refund", () => pay())).then(() => "done", (error) => error.code));
await rt.close();
`;

/** Runs `script` from the folder `from`, with no store named. */
function refund(stage: Stage, script: string, from: string) {
  const [file, cwd] = [join(stage.folder, script), join(stage.folder, from)];
  for (const folder of [join(file, ".."), cwd]) fs.mkdirSync(folder, { recursive: true });
  fs.writeFileSync(file, PROGRAM);
  return execFileSync(process.execPath, [file, join(stage.folder, "bank.log")], { cwd, encoding: "utf8" }).trim();
}

test("a script finds its project's store from any folder, and misses one that is lost", ({ stage }) => {
  fs.mkdirSync(join(stage.folder, "app/.git"), { recursive: true });
  expect(["app/src", "app", "elsewhere"].map((from) => refund(stage, "app/src/pay.mjs", from))).toEqual([
    "done",
    "done",
    "done",
  ]);
  fs.rmSync(join(stage.folder, "app/.onceward/ledger.db"));
  expect(refund(stage, "app/src/pay.mjs", "elsewhere")).toBe("store_lost");
  expect(stage.seen("bank")).toEqual(["paid"]);
});

test("an installed script does not tie projects together", ({ stage }) => {
  for (const from of ["one", "two"]) expect(refund(stage, "node_modules/tool/pay.mjs", from)).toBe("done");
  expect(stage.seen("bank")).toEqual(["paid", "paid"]);
});

// Builds the optimised native half for this machine.
import { execFileSync } from "node:child_process";
import { copyFileSync, rmSync } from "node:fs";

const build = "build --locked --release --package onceward-node --message-format json-render-diagnostics".split(" ");
const report = execFileSync("cargo", build, { encoding: "utf8", stdio: [0, "pipe", 2], maxBuffer: Infinity });
const messages = JSON.parse(`[${report.trim().split("\n")}]`);
rmSync("onceward.node", { force: true });
copyFileSync(messages.findLast((it) => it.target?.name === "onceward_node").filenames[0], "onceward.node");

#!/usr/bin/env node
import { native } from "../dist/native.js";

// Node's own handlers would wait for the command to return. Removing a listener restores the default.
for (const signal of ["SIGINT", "SIGTERM"]) process.on(signal, () => {}).removeAllListeners(signal);
process.exit(native.commandLine(["onceward", ...process.argv.slice(2)], process.argv.slice(0, 2)));

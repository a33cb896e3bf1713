// LangGraph's own suite for checkpointers, whole.

import { deltaChannelHistoryTests, validate } from "@langchain/langgraph-checkpoint-validation";
import { OncewardSaver } from "onceward/langgraph";
import { afterAll, afterEach, beforeAll, beforeEach, describe, expect, it } from "vitest";
import { Stage } from "./stage.ts";

for (const name of Object.keys(process.env)) if (/^LANG(SMITH|CHAIN)_/.test(name)) delete process.env[name];
Object.assign(globalThis, { afterAll, afterEach, beforeAll, beforeEach, describe, expect, it });

const stages = new Map<OncewardSaver, Stage>();
const initializer = {
  checkpointerName: "OncewardSaver",
  createCheckpointer() {
    const stage = new Stage();
    const saver = new OncewardSaver(stage.rt);
    stages.set(saver, stage);
    return saver;
  },
  async destroyCheckpointer(saver: OncewardSaver) {
    await stages.get(saver)?.close();
    stages.delete(saver);
  },
};

afterAll(() => Promise.all([...stages.keys()].map(initializer.destroyCheckpointer)));
validate(initializer);
deltaChannelHistoryTests(initializer);

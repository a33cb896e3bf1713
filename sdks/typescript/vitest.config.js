import { defineConfig } from "vitest/config";

export default defineConfig({
  test: {
    include: ["test/*.test.ts"],
    testTimeout: 60_000,
    expect: { poll: { timeout: 30_000, interval: 5 } },
    // Most tests wait on other processes.
    maxWorkers: 2,
    maxConcurrency: 3,
    // Node itself loads the package, as it does for users.
    server: { deps: { external: [/typescript\/dist\//] } },
  },
});

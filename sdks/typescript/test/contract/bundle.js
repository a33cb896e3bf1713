// node bundle.js PROGRAM FILE makes one file of a program, its framework and our adapter, which starts much faster.

import { dirname, resolve } from "node:path";
import { build } from "esbuild";

const [program, outfile] = process.argv.slice(2);
const core = resolve(import.meta.dirname, "../../dist");

// Onceward itself stays where it is, as it finds its native module and its own stack frames by its folder.
const leaveCore = {
  name: "leave-core",
  setup(plugin) {
    plugin.onResolve({ filter: /^(onceward$|\.\.\/)/ }, ({ path, resolveDir }) => {
      const file = path === "onceward" ? resolve(core, "index.js") : resolve(resolveDir, path);
      return dirname(file) === core ? { path: file, external: true } : undefined;
    });
  },
};

await build({
  entryPoints: [program],
  outfile,
  bundle: true,
  format: "esm",
  platform: "node",
  minifyWhitespace: true,
  banner: { js: 'const require = process.getBuiltinModule("node:module").createRequire(import.meta.url);' },
  plugins: [leaveCore],
  logLevel: "error",
});

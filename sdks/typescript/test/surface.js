// Prints what the package exports, with the members and signatures of each, as a JSON array of lines.

import { readFileSync } from "node:fs";
import { join } from "node:path";
import ts from "typescript";

const root = join(import.meta.dirname, "..");
const { exports } = JSON.parse(readFileSync(join(root, "package.json"), "utf8"));
const entries = Object.entries(exports).map(([name, file]) => [name, join(root, file.replace(/js$/, "d.ts"))]);
const program = ts.createProgram(
  entries.map(([, file]) => file),
  { module: ts.ModuleKind.NodeNext },
);
const [checker, printer] = [program.getTypeChecker(), ts.createPrinter({ removeComments: true })];

/** A declaration, and the interfaces of ours that it extends. */
function withBases(declaration) {
  const bases = ts.isInterfaceDeclaration(declaration) ? (declaration.heritageClauses?.[0].types ?? []) : [];
  return [declaration, ...bases.flatMap((it) => checker.getTypeAtLocation(it).symbol.declarations).flatMap(withBases)];
}

const lines = entries.flatMap(([name, file]) => [
  `// ${name}`,
  ...checker
    .getExportsOfModule(checker.getSymbolAtLocation(program.getSourceFile(file)))
    .flatMap((it) => (it.flags & ts.SymbolFlags.Alias ? checker.getAliasedSymbol(it) : it).declarations)
    .flatMap(withBases)
    .flatMap((it) => printer.printNode(ts.EmitHint.Unspecified, it, it.getSourceFile()).split("\n")),
]);
console.log(JSON.stringify(lines));

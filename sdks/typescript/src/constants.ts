/** Working out a default parameter's value from its expression, without running any of the program's code. */

import type { AnyNode } from "acorn";
import { Defaulted, isPlainObject } from "./values.js";

const GLOBALS = new Map<string, unknown>([
  ["undefined", undefined],
  ["NaN", NaN],
  ["Infinity", Infinity],
]);

/* eslint-disable @typescript-eslint/no-explicit-any, @typescript-eslint/no-unsafe-return -- JavaScript's own rules. */
const UNARY: Record<string, (a: any) => unknown> = { "-": (a: number) => -a, "+": (a) => +a, "!": (a) => !a };
const BINARY: Record<string, (a: any, b: any) => unknown> = {
  "+": (a, b) => a + b,
  "-": (a, b) => a - b,
  "*": (a, b) => a * b,
  "/": (a, b) => a / b,
  "%": (a, b) => a % b,
  "**": (a, b) => a ** b,
  "<<": (a, b) => a << b,
  "??": (a, b) => a ?? b,
  "||": (a, b) => a || b,
  "&&": (a, b) => a && b,
};
/* eslint-enable */

/** Classes whose instances are data, even if they are made with no arguments. */
const DATA = ["Date", "Map", "Set", "URL", "Uint8Array", "Array", "Object"];

/** Whether the expression holds nothing to show an approver, as `() => {}` or `new Client()`, unlike `new Money(5)`. */
export function isNotData(node: AnyNode): boolean {
  if (node.type !== "NewExpression") return /^(Function|ArrowFunction|Class)Expression$/.test(node.type);
  return node.arguments.length === 0 && (node.callee.type !== "Identifier" || !DATA.includes(node.callee.name));
}

function unknowable(): never {
  throw new Error("the expression depends on something that cannot be seen, such as a variable of its module");
}

/** The value of `node`, which may use the `earlier` parameters. Throws if there is no telling. */
export function evaluate(node: AnyNode, earlier: ReadonlyMap<string, unknown>): unknown {
  const of = (part: AnyNode | null): unknown => (part ? evaluate(part, earlier) : unknowable());
  const keyOf = (key: AnyNode, isComputed: boolean): string =>
    key.type === "Identifier" && !isComputed ? key.name : String(of(key));
  switch (node.type) {
    case "Literal":
      return node.regex ? unknowable() : node.value;
    case "Identifier":
      if (earlier.has(node.name)) return earlier.get(node.name);
      return GLOBALS.has(node.name) ? GLOBALS.get(node.name) : unknowable();
    case "TemplateLiteral":
      return node.quasis
        .map((it, at) => `${at ? String(of(node.expressions[at - 1]!)) : ""}${it.value.cooked}`)
        .join("");
    case "UnaryExpression":
      return node.operator === "void" ? undefined : (UNARY[node.operator] ?? unknowable)(of(node.argument));
    case "BinaryExpression":
    case "LogicalExpression":
      return (BINARY[node.operator] ?? unknowable)(of(node.left), of(node.right));
    case "ArrayExpression":
      return node.elements.map(of);
    case "ObjectExpression":
      return Object.fromEntries(
        node.properties.map((it) =>
          it.type === "Property" ? [keyOf(it.key, it.computed), of(it.value)] : unknowable(),
        ),
      );
    case "MemberExpression": {
      const holder = of(node.object);
      const field = isPlainObject(holder) ? holder[keyOf(node.property, node.computed)] : unknowable();
      return field instanceof Defaulted ? field.value : field;
    }
    case "NewExpression": {
      const type = node.callee.type === "Identifier" && node.arguments.length === 0 ? node.callee.name : undefined;
      return type === "Map" ? new Map() : type === "Set" ? new Set() : unknowable();
    }
    default:
      return unknowable();
  }
}

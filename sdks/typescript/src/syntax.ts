/** Reading from a function's source what JavaScript does not tell at run time, such as its default parameters. */

import { type AnyNode, type Options, parseExpressionAt, type Pattern } from "acorn";

export interface Signature {
  readonly parameters: readonly (Pattern | null)[];
  /** Whether it depends on the object that it is called on. */
  readonly usesThis: boolean;
  /** The source of one of its parts. */
  text(node: AnyNode): string;
}

/** A function's text is parsed apart from its module and its class, whose features it may use. */
const LENIENT: Options = {
  ecmaVersion: "latest",
  allowImportExportEverywhere: true,
  allowSuperOutsideMethod: true,
  checkPrivateFields: false,
};

/** The text is an expression, or a method of an object, or a private method of a class. */
const SURROUNDINGS = [
  ["function () { return (", ") }"],
  ["({", "})"],
  ["class {", "}"],
] as const;

const MOST_REMEMBERED = 1000;

/** Calls `make` once for each text. A function that is defined in an agent is a new object each time, with one text. */
export function remembered<A extends unknown[], T>(make: (text: string, ...args: A) => T): typeof make {
  const known = new Map<string, T>();
  return (text, ...args) => {
    if (known.has(text)) return known.get(text)!;
    const made = make(text, ...args);
    if (known.size === MOST_REMEMBERED) known.clear();
    known.set(text, made);
    return made;
  };
}

/** All the nodes of a tree, parents first. */
export function* nodesOf(tree: unknown): Generator<AnyNode> {
  if (typeof tree !== "object" || tree === null) return;
  if ("type" in tree) yield tree as AnyNode;
  for (const part of Object.values(tree)) yield* nodesOf(part);
}

export function sourceOf(code: object): string {
  return Function.prototype.toString.call(code);
}

/** The tree of a function or a class, and the text that its positions refer to. A bound or native function has none. */
export function parsed(source: string): { node?: AnyNode; text: string } {
  for (const [before, after] of SURROUNDINGS) {
    const text = `${before}${source}\n${after}`;
    let tree;
    try {
      tree = parseExpressionAt(text, 0, LENIENT);
    } catch {
      continue;
    }
    for (const node of nodesOf(tree)) {
      if (node.start >= before.length && /^(Function|ArrowFunction|Class)Expression$/.test(node.type)) {
        return { node, text };
      }
    }
  }
  return { text: source };
}

export function signatureOf(body: object): Signature {
  return signatureIn(sourceOf(body));
}

const signatureIn = remembered((source): Signature => {
  const { node, text } = parsed(source);
  return {
    parameters: node ? parametersOf(node) : [],
    usesThis: node?.type === "FunctionExpression" && [...nodesOf(node)].some((it) => it.type === "ThisExpression"),
    text: (part) => text.slice(part.start, part.end),
  };
});

/**
 * For a target older than ES2017, compilers turn `async (a, b = 1) => …` into
 * `(_0, ..._1) => __async(this, [_0, ..._1], function* (a, b = 1) { … })`. The parameters are then the generator's.
 */
function parametersOf(node: AnyNode): (Pattern | null)[] {
  if (node.type !== "FunctionExpression" && node.type !== "ArrowFunctionExpression") return [];
  const [only, another] = node.body.type === "BlockStatement" ? node.body.body : [node.body];
  const returned = only?.type === "ReturnStatement" ? only.argument : only;
  const [, passed, ...others] = returned?.type === "CallExpression" && !another ? returned.arguments : [];
  const passesAll =
    passed?.type === "ArrayExpression" || (passed?.type === "Identifier" && passed.name === "arguments");
  const inner = others.at(-1);
  const { params } = passesAll && inner?.type === "FunctionExpression" && inner.generator ? inner : node;
  return params.flatMap((it) =>
    it.type === "RestElement" && it.argument.type === "ArrayPattern" ? it.argument.elements : [it],
  );
}

/** The name that a class writes on its instances, as in `name = "Declined"` or `this.name = "Declined"`. */
export function writtenName(type: object): string | undefined {
  const literal = (node: AnyNode | null | undefined): unknown => {
    if (node?.type === "TemplateLiteral") return node.expressions.length ? undefined : node.quasis[0]?.value.cooked;
    return node?.type === "Literal" ? node.value : undefined;
  };
  const isName = (key: AnyNode | undefined): boolean =>
    (key?.type === "Identifier" ? key.name : literal(key)) === "name";
  const written = [...nodesOf(parsed(sourceOf(type)).node)].flatMap((node) => {
    if (node.type === "PropertyDefinition" && !node.static && isName(node.key)) return [literal(node.value)];
    if (node.type === "AssignmentExpression" && node.left.type === "MemberExpression") {
      return node.left.object.type === "ThisExpression" && isName(node.left.property) ? [literal(node.right)] : [];
    }
    // Compilers write a field as `__publicField(this, "name", "Declined")`.
    const [target, key, value] = node.type === "CallExpression" ? node.arguments : [];
    return target?.type === "ThisExpression" && literal(key) === "name" ? [literal(value)] : [];
  });
  return new Set(written).size === 1 && typeof written[0] === "string" ? written[0] : undefined;
}

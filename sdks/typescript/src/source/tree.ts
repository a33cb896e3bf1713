/** The syntax tree of one function, in which each identifier is tied to the variable that it means. */

import type { AnyNode, Identifier } from "acorn";
import { nodesOf, parsed, remembered } from "../syntax.js";

export interface Variable {
  readonly declaration: Identifier;
  readonly uses: Identifier[];
}

export const FUNCTION = /^(FunctionDeclaration|FunctionExpression|ArrowFunctionExpression)$/;
export const LOOP = /^(For|ForIn|ForOf|While|DoWhile)Statement$/;
const BLOCK = /^(BlockStatement|StaticBlock|SwitchStatement|For(In|Of)?Statement)$/;

export function contains(outer: AnyNode, inner: AnyNode): boolean {
  return outer.start <= inner.start && inner.end <= outer.end;
}

/** The `b` of `a.b`, `a["b"]` or `{ b: 1 }`. Nothing if it is computed. */
export function keyOf(node: AnyNode): string | undefined {
  if (node.type !== "MemberExpression" && node.type !== "Property") return undefined;
  const key = node.type === "Property" ? node.key : node.property;
  if (key.type === "Literal") return String(key.value);
  return key.type === "Identifier" && !node.computed ? key.name : undefined;
}

/** The `b` of `b()`, `a.b()` or `new a.b()`, and otherwise "". */
export function calledName(node: AnyNode): string {
  if (node.type !== "CallExpression" && node.type !== "NewExpression") return "";
  return node.callee.type === "Identifier" ? node.callee.name : (keyOf(node.callee) ?? "");
}

/** The condition of an `if`, a loop, a `?:`, a `&&` or the like. */
export function conditionOf(node: AnyNode): AnyNode | undefined {
  return node.type === "LogicalExpression" ? node.left : "test" in node ? (node.test ?? undefined) : undefined;
}

export class Tree {
  /** Nothing, if the function is bound or native. */
  readonly root: AnyNode | undefined;
  /** What the positions of its nodes refer to. */
  readonly text: string;
  /** The variables that it uses and does not declare. */
  readonly free = new Set<string>();
  readonly #parents = new Map<AnyNode, AnyNode>();
  readonly #variables = new Map<AnyNode, Variable>();

  constructor(source: string) {
    ({ node: this.root, text: this.text } = parsed(source));
    const nodes = [...nodesOf(this.root)];
    for (const node of nodes) {
      for (const part of Object.values(node).flat() as unknown[]) {
        if (typeof part === "object" && part) this.#parents.set(part as AnyNode, node);
      }
    }
    const names = nodes.filter((it): it is Identifier => it.type === "Identifier" && this.#isVariable(it));
    const scopes = new Map<AnyNode, Map<string, Variable>>();
    for (const name of names) {
      const scope = this.#scopeDeclaredIn(name);
      if (!scope) continue;
      if (!scopes.has(scope)) scopes.set(scope, new Map());
      if (!scopes.get(scope)!.has(name.name)) scopes.get(scope)!.set(name.name, { declaration: name, uses: [] });
    }
    for (const name of names) {
      const variable = this.around(name).flatMap((it) => scopes.get(it)?.get(name.name) ?? [])[0];
      if (variable) this.#variables.set(name, variable);
      else this.free.add(name.name);
      if (name !== variable?.declaration) variable?.uses.push(name);
    }
  }

  parentOf(node: AnyNode): AnyNode | undefined {
    return this.#parents.get(node);
  }

  /** The nodes that contain `node`, the nearest first. */
  around(node: AnyNode): AnyNode[] {
    const all = [];
    for (let it = this.parentOf(node); it; it = this.parentOf(it)) all.push(it);
    return all;
  }

  /** Nothing, unless `node` names a variable that is declared in this tree. */
  variableOf(node: AnyNode): Variable | undefined {
    return this.#variables.get(node);
  }

  /** The whole pattern that `node` is a target in, such as `{ a: [node] }`, or else `node` itself. */
  patternOf(node: AnyNode): AnyNode {
    const parent = this.parentOf(node);
    if (parent?.type === "Property" && parent.value === node && this.parentOf(parent)?.type === "ObjectPattern") {
      return this.patternOf(parent);
    }
    const isPart =
      parent?.type === "AssignmentPattern" ? parent.left === node : /Pattern$|^Rest/.test(parent?.type ?? "");
    return isPart ? this.patternOf(parent!) : node;
  }

  /** The assignment, `++`, `delete` or the like that `node` is the target of. */
  writerOf(node: AnyNode): AnyNode | undefined {
    const target = this.patternOf(node);
    const parent = this.parentOf(target);
    if (parent?.type === "ChainExpression") return this.writerOf(parent);
    if (parent?.type === "UpdateExpression") return parent;
    if (parent?.type === "UnaryExpression") return parent.operator === "delete" ? parent : undefined;
    const assigns = parent && /^(AssignmentExpression|For(In|Of)Statement)$/.test(parent.type);
    return assigns && "left" in parent && parent.left === target ? parent : undefined;
  }

  /** The call in which `node` is what is called. */
  callOf(node: AnyNode): (AnyNode & { type: "CallExpression" }) | undefined {
    const parent = this.parentOf(node);
    return parent?.type === "CallExpression" && parent.callee === node ? parent : undefined;
  }

  /** The `node.b` of which `node` is the object. */
  memberOf(node: AnyNode): AnyNode | undefined {
    const parent = this.parentOf(node);
    return parent?.type === "MemberExpression" && parent.object === node ? parent : undefined;
  }

  /** Whether it is neither the name of a property nor a label. */
  #isVariable(name: Identifier): boolean {
    const parent = this.parentOf(name) as { key?: unknown; property?: unknown; label?: unknown; computed?: boolean };
    return !!parent.computed || ![parent.key, parent.property, parent.label].includes(name);
  }

  #scopeDeclaredIn(name: Identifier): AnyNode | undefined {
    const pattern = this.patternOf(name);
    const parent = this.parentOf(pattern)!;
    const nearest = (kind: RegExp): AnyNode | undefined => this.around(parent).find((it) => kind.test(it.type));
    if ("params" in parent && (parent.params as AnyNode[]).includes(pattern)) return parent;
    if (parent.type === "CatchClause") return parent;
    if (!("id" in parent) || parent.id !== pattern) return undefined;
    if (parent.type.endsWith("Expression")) return parent;
    const declaration = this.parentOf(parent);
    return nearest(declaration?.type === "VariableDeclaration" && declaration.kind === "var" ? FUNCTION : BLOCK);
  }
}

export const treeOf: (source: string) => Tree = remembered((source) => new Tree(source));

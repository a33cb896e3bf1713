/**
 * Reading which of an outer function's variables an inner function changes.
 *
 * In `const all = []; ow.map((x) => all.push(x), xs)`, the inner function changes `all`. So does one that calls a local
 * function which does, or that reaches the array under another name.
 */

import type { AnyNode } from "acorn";
import { nodesOf, remembered } from "../syntax.js";
import { calledName, conditionOf, contains, FUNCTION, keyOf, LOOP, type Tree, treeOf, type Variable } from "./tree.js";

/** Leads from a variable to an object in it. A key that is left out stands for any member. */
interface Path {
  readonly variable: Variable;
  readonly keys: readonly (string | undefined)[];
}

/** The key for what a method such as `get` returns. Only in a collection is that sure to be a member. */
export const LOOKED_UP = "()";

export interface Write {
  readonly name: string;
  readonly keys: Path["keys"];
  /** The method that is called on the object, if it is not assigned to. */
  readonly method?: string;
  /** Whether the source is proof. If not, the object may be a client, or belong to the process. */
  readonly isCertain: boolean;
}

const CHANGING = /^(push|pop|shift|unshift|splice|sort|reverse|fill|copyWithin|add|set|delete|clear|append)$/;
const CHANGING_A_DATE = /^set(UTC)?(FullYear|Month|Date|Hours|Minutes|Seconds|Milliseconds|Time)$/;
const CHANGING_ITS_ARGUMENT = /^(Object\.(assign|definePropert(y|ies))|Reflect\.(set|deleteProperty))$/;
const LOOKUP = /^(get|at|find|findLast)$/;
const COLLECTION = /^(Array|Map|Set|History)$/;
const CACHE = /cache|memo(?!r)/i;

/**
 * What the function `inner` changes of the variables that `outer` declares round it. Both are source texts. `isBranch`
 * says that it is a branch of a `first`.
 */
export function writesOf(inner: string, outer: string, isBranch: boolean): readonly Write[] {
  return writesIn(outer)(`${isBranch} ${inner}`, inner, isBranch);
}

const writesIn = remembered((outer) =>
  remembered((_, inner: string, isBranch: boolean): Write[] => {
    const tree = treeOf(outer);
    // The text of a method starts with its name, and its node with its parameters.
    const isInner = (it: AnyNode): boolean =>
      FUNCTION.test(it.type) &&
      [it, tree.parentOf(it) ?? it].some(({ start }) => tree.text.slice(start, it.end) === inner);
    const each = [...nodesOf(tree.root)].filter(isInner).map((it) => new Search(tree, it, isBranch).writes);
    // If two functions have this text, there is no telling which is meant.
    return each.every((it) => it.length > 0) ? (each[0] ?? []) : [];
  }),
);

/** The functions that have been entered, each with the paths of the arguments that it was given. */
type Entered = ReadonlyMap<AnyNode, readonly (Path | undefined)[]>;

class Search {
  readonly writes: Write[] = [];
  /** The uses of variables that have been followed, and the functions that were searched with no captured argument. */
  readonly #followed = new Set<AnyNode>();

  constructor(
    readonly tree: Tree,
    readonly inner: AnyNode,
    readonly isBranch: boolean,
  ) {
    this.#search(inner, new Map([[inner, []]]));
  }

  #search(code: AnyNode, entered: Entered): void {
    const { tree } = this;
    for (const node of nodesOf(code)) {
      const [variable, writer] = [tree.variableOf(node), tree.writerOf(node)];
      if (variable && node !== variable.declaration) {
        if (!writer) this.#follow(node, variable, entered);
        else if (!isLocal(variable, entered) && !this.#isHarmless(variable, writer, code)) {
          this.#note({ variable, keys: [] }, true);
        }
      } else if (node.type === "MemberExpression") {
        const key = keyOf(node) ?? "";
        const isData = !CACHE.test(key) && key !== "lastIndex";
        if (writer && isData && !makesClient(writer)) this.#noteChange(node.object, entered);
        const isChanging = CHANGING.test(key) || CHANGING_A_DATE.test(key);
        if (isChanging && tree.callOf(node)) this.#noteChange(node.object, entered, key);
        const target = tree.callOf(node)?.arguments[0];
        if (target && CHANGING_ITS_ARGUMENT.test(tree.text.slice(node.start, node.end))) {
          this.#noteChange(target, entered);
        }
      }
    }
  }

  #noteChange(object: AnyNode, entered: Entered, method?: string): void {
    const path = this.#pathOf(object, entered);
    if (!path) return;
    const first = path.keys.length === 0 ? this.#firstValueOf(path.variable) : undefined;
    const isMadeHere =
      first?.type === "NewExpression"
        ? COLLECTION.test(calledName(first))
        : first?.type === "ArrayExpression" || (first?.type === "ObjectExpression" && !method);
    this.#note(path, isMadeHere, method);
  }

  #note({ variable, keys }: Path, isCertain: boolean, method?: string): void {
    const { name } = variable.declaration;
    if ([name, ...keys].some((it) => CACHE.test(it ?? "")) || this.#belongsToRace(variable)) return;
    this.writes.push({ name, keys, method, isCertain });
  }

  #firstValueOf({ declaration }: Variable): AnyNode | undefined {
    const parent = this.tree.parentOf(declaration);
    if (parent?.type === "FunctionDeclaration" && parent.id === declaration) return parent;
    return parent?.type === "VariableDeclarator" ? (parent.init ?? undefined) : undefined;
  }

  /** Searches the local functions that `use` may stand for. */
  #follow(use: AnyNode, variable: Variable, entered: Entered): void {
    if (this.#followed.has(use)) return;
    this.#followed.add(use);
    const enter = (value: AnyNode | undefined, used: AnyNode): void => {
      const [call, member] = [this.tree.callOf(used), this.tree.memberOf(used)];
      if (value && FUNCTION.test(value.type)) {
        const given = call?.arguments.map((it) => this.#pathOf(it, entered)) ?? [];
        if (!given.some(Boolean)) {
          if (this.#followed.has(value)) return;
          this.#followed.add(value);
        }
        this.#search(value, new Map(entered).set(value, given));
      } else if (value?.type === "ObjectExpression" && member) {
        const key = keyOf(member);
        for (const it of value.properties) {
          if (it.type === "Property" && (key === undefined || key === keyOf(it))) enter(it.value, member);
        }
      } else if (value?.type === "CallExpression") {
        // It may be wrapped, as in `withRetries(() => …)`. To keep its name, esbuild writes `__name(() => …, "add")`.
        const [, second] = value.arguments;
        const isNamed = second?.type === "Literal" && typeof second.value === "string";
        if (call || (isNamed && value.callee.type === "Identifier")) for (const it of value.arguments) enter(it, used);
      }
    };
    enter(this.#firstValueOf(variable), use);
  }

  /** Which object outside the entered functions `node` stands for, if any. */
  #pathOf(node: AnyNode | null | undefined, entered: Entered, depth = 0): Path | undefined {
    // Variables may be defined by each other.
    if (!node || depth > 20) return undefined;
    const pathOf = (it: AnyNode | null | undefined): Path | undefined => this.#pathOf(it, entered, depth + 1);
    if (node.type === "ChainExpression") return pathOf(node.expression);
    if (node.type === "MemberExpression") return extended(pathOf(node.object), keyOf(node));
    if (node.type === "CallExpression" && node.callee.type === "MemberExpression") {
      return LOOKUP.test(calledName(node)) ? extended(pathOf(node.callee.object), LOOKED_UP) : undefined;
    }
    const variable = this.tree.variableOf(node);
    if (!variable || !isLocal(variable, entered)) return variable && { variable, keys: [] };
    if (variable.uses.some((it) => this.tree.writerOf(it))) return undefined;
    const boundTo = (target: AnyNode): Path | undefined => {
      const parent = this.tree.parentOf(target)!;
      const outer = this.tree.parentOf(parent);
      if (parent.type === "Property") return extended(boundTo(outer!), keyOf(parent));
      if (parent.type === "ArrayPattern") return extended(boundTo(parent));
      if (parent.type === "VariableDeclarator") {
        const loop = this.tree.parentOf(outer!);
        return loop?.type === "ForOfStatement" ? extended(pathOf(loop.right)) : pathOf(parent.init);
      }
      const at = "params" in parent ? (parent.params as AnyNode[]).indexOf(target) : -1;
      if (entered.has(parent)) return entered.get(parent)![at];
      const isEach = at === 0 && outer?.type === "CallExpression" && /^(forEach|map)$/.test(calledName(outer));
      return isEach && outer.callee.type === "MemberExpression" ? extended(pathOf(outer.callee.object)) : undefined;
    };
    return boundTo(variable.declaration);
  }

  /** Whether a replay does without this assignment, which is in `code`. */
  #isHarmless(variable: Variable, writer: AnyNode, code: AnyNode): boolean {
    return this.#isScratch(variable, code) || (this.#isLazy(variable, writer) && this.#isOnlyClient(variable));
  }

  /** Whether only `code` uses the variable, and always sets it first. */
  #isScratch({ uses }: Variable, code: AnyNode): boolean {
    const [first, second] = uses;
    const writer = this.tree.writerOf(first!);
    if (writer?.type !== "AssignmentExpression" || writer.operator !== "=") return false;
    if (!uses.every((it) => contains(code, it)) || (second && contains(writer, second))) return false;
    const between = this.tree.around(writer).filter((it) => it !== code && contains(code, it));
    return !between.some((it) => conditionOf(it) || /Function|^(Try|For)/.test(it.type));
  }

  /** Whether `writer` makes something if the variable is empty, as `client ??= connect()` does. */
  #isLazy(variable: Variable, writer: AnyNode | undefined): boolean {
    if (writer?.type !== "AssignmentExpression") return false;
    const made = writer.right.type === "AwaitExpression" ? writer.right.argument : writer.right;
    if (!/^(New|Call|Import)Expression$/.test(made.type) || COLLECTION.test(calledName(made))) return false;
    if (variable.uses.some((it) => contains(made, it))) return false;
    const condition = this.tree.around(writer).map(conditionOf).find(Boolean);
    const names = [...nodesOf(condition)].filter((it) => it.type === "Identifier" && it.name !== "undefined");
    const isGuarded = names.length > 0 && names.every((it) => this.tree.variableOf(it) === variable);
    return writer.operator === "=" ? isGuarded : /^(\?\?|\|\|)=$/.test(writer.operator);
  }

  /** Whether code that does not make it only calls its methods, as in `if (client) client.close()`. */
  #isOnlyClient(variable: Variable): boolean {
    const { tree } = this;
    const functionOf = (node: AnyNode): AnyNode => tree.around(node).find((it) => FUNCTION.test(it.type))!;
    const makers = variable.uses.filter((it) => this.#isLazy(variable, tree.writerOf(it))).map(functionOf);
    const callsClient = (use: AnyNode): boolean => {
      let member = use;
      while (tree.memberOf(member)) member = tree.memberOf(member)!;
      const method = keyOf(member);
      return !!method && !!tree.callOf(member) && ![[], "", 0].some((it) => method in Object(it));
    };
    const guardsCall = (use: AnyNode): boolean => {
      const guard = tree.parentOf(use)!;
      return conditionOf(guard) === use && variable.uses.some((it) => contains(guard, it) && callsClient(it));
    };
    return variable.uses.every(
      (it) => makers.some((maker) => contains(maker, it)) || callsClient(it) || guardsCall(it),
    );
  }

  /** Whether only the branches of one `first` use the variable. They are all replayed, or none is. */
  #belongsToRace({ declaration, uses }: Variable): boolean {
    if (!this.isBranch) return false;
    const parent = this.tree.parentOf(this.inner)!;
    const race = parent.type === "CallExpression" ? parent : this.inner;
    const repeater = (node: AnyNode): unknown =>
      this.tree.around(node).find((it) => LOOP.test(it.type) || FUNCTION.test(it.type));
    const named = race === this.inner && ("id" in parent ? parent : race);
    const calls = named && "id" in named && named.id ? (this.tree.variableOf(named.id)?.uses ?? []) : [race];
    return (
      uses.every((it) => contains(race, it)) && calls.length === 1 && repeater(calls[0]!) === repeater(declaration)
    );
  }
}

function isLocal({ declaration }: Variable, entered: Entered): boolean {
  return [...entered.keys()].some((it) => contains(it, declaration));
}

function extended(path: Path | undefined, key?: string): Path | undefined {
  return path && { ...path, keys: [...path.keys, key] };
}

/** Whether it is like `clients[region] ??= new Client(region)`. */
function makesClient(writer: AnyNode): boolean {
  if (writer.type !== "AssignmentExpression" || !/^(\?\?|\|\|)=$/.test(writer.operator)) return false;
  return (
    writer.right.type === "NewExpression" &&
    !(calledName(writer.right) in globalThis) &&
    !COLLECTION.test(calledName(writer.right))
  );
}

/**
 * Reading whether a loop of pauses is a countdown, or only a heartbeat.
 *
 * `while (!isDone) await nap(50)` loses nothing by standing still. `while (!isDone && Date.now() < deadline) …` ends by
 * itself, and so does a loop that counts its turns. That matters if something then follows, such as an abort.
 */

import type { AnyNode } from "acorn";
import { nodesOf } from "../syntax.js";
import { functionAt } from "./running.js";
import { calledName, conditionOf, contains, FUNCTION, keyOf, LOOP, type Tree, treeOf } from "./tree.js";

const CLOCK = /^(Date|now|hrtime|bigint|uptime|getTime)$|time|left|remain|elapsed|expire|deadline|overdue/i;
const ABORT = /\.abort\b/;

/**
 * `pausing` are the frames that await the pause, the nearest first, and `callback` is the source of the timer's own
 * function. `aborters` is the source of the code that could abort a signal which the wait is under, if it is under one.
 */
export function isCountdown(pausing: NodeJS.CallSite[], callback: string, aborters: string | undefined): boolean {
  const places = pausing.flatMap(placeOf);
  const mayAbort =
    aborters !== undefined && ABORT.test([aborters, callback, ...places.map((it) => it.tree.text)].join());
  const at = places.findIndex((it) => it.loop);
  if (at < 0) {
    // Either it pauses a few times in a row, or a function sets a timer for itself.
    const trees = [treeOf(callback), ...places.map((it) => it.tree)];
    const acts = (it: AnyNode): boolean => givesUp(it) || (mayAbort && calledName(it) === "resolve");
    if (trees.some((it) => it.root && isTimed(it, it.root) && [...nodesOf(it.root)].some(acts))) return true;
    return mayAbort && places.some((it) => after(it.tree, it.pause).some((node) => calledName(node) === "abort"));
  }
  const [{ tree, loop, pause }, ...callers] = places.slice(at) as [Place & { loop: AnyNode }, ...Place[]];
  if (!isTimed(tree, loop) || doesWork(tree, loop, pause)) return false;
  if (mayAbort || [...nodesOf(loop)].some(givesUp)) return true;
  const sequel = [...exitsOf(tree, loop), ...after(tree, loop), ...callers.flatMap((it) => after(it.tree, it.pause))];
  const mayCancel = (it: AnyNode): boolean => aborters !== undefined && /cancel|giveUp|expire/i.test(calledName(it));
  return sequel.some((it) => givesUp(it) || matters(it) || mayCancel(it));
}

/** Whether the loop that the pause is in goes by the clock or by a count. Nothing, if no loop is to be seen. */
export function isInTimedLoop(pausing: NodeJS.CallSite[]): boolean | undefined {
  const looping = pausing.flatMap(placeOf).find((it) => it.loop);
  return looping && isTimed(looping.tree, looping.loop!);
}

interface Place {
  readonly tree: Tree;
  /** The `await` that the function stands at, and the nearest loop that this is in. */
  readonly pause: AnyNode;
  readonly loop: AnyNode | undefined;
}

function placeOf(frame: NodeJS.CallSite): Place[] {
  const running = functionAt(frame);
  if (!running) return [];
  const tree = treeOf(running.source);
  const position = frame.getPosition() - running.start + tree.text.indexOf(running.source);
  const around = [...nodesOf(tree.root)].filter((it) => it.start <= position && position < it.end);
  const pause = around.findLast((it) => it.type === "AwaitExpression") ?? around.at(-1);
  return pause ? [{ tree, pause, loop: around.findLast((it) => LOOP.test(it.type)) }] : [];
}

/** Whether each turn awaits something besides its pause, as a retry does. */
function doesWork(tree: Tree, loop: AnyNode, pause: AnyNode): boolean {
  const awaitedName = (it: AnyNode): string | undefined =>
    it.type === "AwaitExpression" ? calledName(it.argument) : undefined;
  const maySkip = (outer: AnyNode, it: AnyNode): boolean =>
    FUNCTION.test(outer.type) || !contains(conditionOf(outer) ?? outer, it);
  return [...nodesOf(loop)].some(
    (it) =>
      ![undefined, awaitedName(pause)].includes(awaitedName(it)) &&
      !tree.around(it).some((outer) => outer !== loop && contains(loop, outer) && maySkip(outer, it)),
  );
}

/** Whether a condition in `code` goes by the clock or by a count. */
function isTimed(tree: Tree, code: AnyNode): boolean {
  if (code.type === "ForOfStatement" || code.type === "ForInStatement") return true;
  const nodes = [...nodesOf(code)];
  const readsClock = (it: AnyNode): boolean => CLOCK.test(calledName(it));
  const nameOf = (it: AnyNode): string | undefined => (it.type === "Identifier" ? it.name : keyOf(it));
  const isCounter = (it: AnyNode): boolean => {
    const change = tree.writerOf(it) ?? tree.parentOf(it);
    if (change?.type === "VariableDeclarator") return change.id === it && [...nodesOf(change.init)].some(readsClock);
    if (change?.type !== "AssignmentExpression" || change.left !== it) return change?.type === "UpdateExpression";
    const isSum = change.operator !== "=" || change.right.type === "BinaryExpression";
    return isSum || [...nodesOf(change.right)].some(readsClock);
  };
  const counters = new Set(nodes.filter(isCounter).flatMap((it) => nameOf(it) ?? []));
  const isTiming = (it: AnyNode): boolean => readsClock(it) || counters.has(nameOf(it) ?? "");
  // A ticker may count too, as in `if (++ticks % 10 === 0) log()`, but that decides nothing.
  const ends = new Set([...nodesOf(conditionOf(code))].flatMap((it) => nameOf(it) ?? []));
  const isDecisive = (it: AnyNode): boolean =>
    isExit(it) || givesUp(it) || calledName(it) === "resolve" || (!!tree.writerOf(it) && ends.has(nameOf(it) ?? ""));
  const decides = (it: AnyNode): boolean => it === code || [...nodesOf(it)].some(isDecisive);
  return nodes.some((it) => conditionOf(it) && decides(it) && [...nodesOf(conditionOf(it))].some(isTiming));
}

function isExit({ type }: AnyNode): boolean {
  return type === "BreakStatement" || type === "ReturnStatement";
}

function givesUp(node: AnyNode): boolean {
  return node.type === "ThrowStatement" || /^(abort|reject)$/.test(calledName(node));
}

/** Whether it can change what the agent does, which logging cannot, nor a value that is only returned. */
function matters(node: AnyNode): boolean {
  if (node.type === "ReturnStatement") return [...nodesOf(node)].some((it) => it.type === "CallExpression");
  return /^(Await|Assignment)Expression$/.test(node.type);
}

/** What is done on the ways out of `loop`, as in `if (isLate) { await escalate(); break; }`. */
function exitsOf(tree: Tree, loop: AnyNode): AnyNode[] {
  const ways = [...nodesOf(loop)].filter(isExit).map((it) => tree.parentOf(it)!);
  return ways.flatMap((it) => [...nodesOf(it)]);
}

/** What comes after `node` in its function. */
function after(tree: Tree, node: AnyNode): AnyNode[] {
  const home = tree.around(node).find((it) => FUNCTION.test(it.type));
  return [...nodesOf(home)].filter((it) => it.start >= node.end);
}

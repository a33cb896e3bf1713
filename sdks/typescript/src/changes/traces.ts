/**
 * Knowing that an object has an edit already.
 *
 * A context may outlive a drive: it is a module's constant, or the caller passes the same one to resume. A replay must
 * not push a second receipt on to it. So each place that an edit passed through or changed remembers the edit, until
 * other code puts something else there.
 */

import { contentsOf, itemOf, keysOf, kindOf } from "./containers.js";
import type { Node } from "./edits.js";

interface Trace {
  /** What the last edit left in this place. For a list, which is one place, its length. */
  left: unknown;
  /** By an edit's id, whether it still stands. */
  readonly edits: Map<string, boolean>;
}

const traces = new WeakMap<object, Map<unknown, Trace>>();

function traceAt(container: object, key: unknown): { trace: Trace; now: unknown; isLost: boolean } {
  const contents = contentsOf(container);
  const [place, now] = Array.isArray(contents) ? ["items", contents.length] : [key, contents.get(key)];
  const known = traces.get(container) ?? new Map<unknown, Trace>();
  const trace = known.get(place) ?? { left: now, edits: new Map() };
  traces.set(container, known.set(place, trace));
  const isLost = Array.isArray(contents) ? contents.length < (trace.left as number) : !Object.is(now, trace.left);
  return { trace, now, isLost };
}

function* placesOf(context: object, nodes: readonly Node[]): Generator<ReturnType<typeof traceAt>> {
  for (const node of nodes) {
    if (!node.path || !(node.set || node.delete || node.insert)) continue;
    let container: object | undefined = context;
    for (const [key] of node.path) {
      yield traceAt(container, key);
      const child = itemOf(contentsOf(container), key);
      container = kindOf(child) ? (child as object) : undefined;
      if (!container) break;
    }
    if (container) for (const key of node.insert ? [0] : keysOf(node)) yield traceAt(container, key);
  }
}

/** Notes that an edit has just been made, or taken back. */
export function trace(context: object, nodes: readonly Node[], id: string, stands: boolean): void {
  for (const { trace, now } of placesOf(context, nodes)) {
    trace.left = now;
    trace.edits.set(id, stands);
  }
}

export function hasAlready(context: object, nodes: readonly Node[], id: string): boolean {
  const verdicts = [...placesOf(context, nodes)].map(({ trace, now, isLost }) => {
    if (isLost) for (const it of trace.edits.keys()) trace.edits.set(it, false);
    trace.left = now;
    return trace.edits.get(id);
  });
  return verdicts.includes(true) && !verdicts.includes(false);
}

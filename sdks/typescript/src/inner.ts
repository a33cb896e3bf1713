/** Steps that are called inside another call. They are plain functions and are not recorded, but their costs count. */

import { AsyncLocalStorage } from "node:async_hooks";
import { context, InCall } from "./context.js";
import { shared } from "./copies.js";
import type { Execution, Terms } from "./native.js";

const innermost = shared("inner steps", () => new AsyncLocalStorage<Inner>());

/** A step with a cost, inside `outer`. */
export class Inner {
  private constructor(
    readonly outer: InCall,
    readonly execution: Execution | undefined,
  ) {}

  /** Waits until its cost has been reserved. Inside a lookup nothing is. */
  static async enter(outer: InCall, name: string, terms: Terms, args?: string): Promise<Inner> {
    return new Inner(outer, await spender()?.enter(name, terms, args));
  }

  /** Calls `body`, in which what is spent takes the place of the step's cost, and ends the step. */
  async run<T>(body: () => T): Promise<Awaited<T>> {
    try {
      return await innermost.run(this, body);
    } finally {
      this.execution?.leave();
    }
  }
}

/** Whom to tell what is spent here: the innermost step with a cost, or else the attempt itself. */
export function spender(): Execution | undefined {
  const [where, inner] = [context.getStore(), innermost.getStore()];
  if (!(where instanceof InCall)) return undefined;
  return inner?.outer === where ? inner.execution : where.execution;
}

/** Running code that inherits nothing from any `AsyncLocalStorage`. */

import { AsyncResource } from "node:async_hooks";

/**
 * Node has no call that leaves every store, and a snapshot from when this module was loaded will not do, as that may
 * have been during a request. But a resource keeps what it has inherited under these symbols: the first up to Node 22,
 * and the second from Node 24.
 */
const INHERITED = ["kResourceStore", "context_frame"];

export function detached<T>(body: () => T): T {
  const resource = new AsyncResource("onceward");
  for (const key of Object.getOwnPropertySymbols(resource)) {
    if (INHERITED.includes(key.description ?? "")) Reflect.set(resource, key, undefined);
  }
  return resource.runInAsyncScope(body);
}

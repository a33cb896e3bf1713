/**
 * Telling the driver whether an agent can still move by itself.
 *
 * When a replay has not made a recorded call, either the code has changed or it is only slow: it may be waiting for its
 * own `fetch`, a file or a library's timer. Node cannot prove which. But while a run that has a record is driven, hooks
 * note what its own code starts, and it counts as idle only when all of that has ended.
 */

import { createHook } from "node:async_hooks";
import { subscribe, unsubscribe } from "node:diagnostics_channel";
import { Socket } from "node:net";
import { context, type Drive, InCall } from "./context.js";
import { shared } from "./copies.js";
import { releaseAbandoned } from "./stuck.js";
import { afterTick } from "./tick.js";

/** The kinds of resource that are pending while they keep the process alive, and those that call back once. */
const HANDLE = /^(Timeout|Immediate|PROCESSWRAP|TCPWRAP|WORKER|ZLIB)$/;
const REQUEST = /^(FSREQ|FILEHANDLECLOSEREQ|GET\w+REQWRAP|QUERYWRAP|\w+CONNECTWRAP)/;
const CRYPTO_JOB = /^(?!HTTP)\w+REQUEST$/;

/** The fields of Node's resources that tell whether they are pending. */
interface Resource {
  _destroyed?: boolean;
  hasRef?(): boolean | undefined;
  /** A socket that an HTTP agent uses again is wrapped. */
  handle?: Resource;
  /** What a compression is working on. */
  buffer?: unknown;
  /** A crypto job has none if it is synchronous. */
  ondone?: unknown;
}

/** What one agent's own code has started. */
export class Unrecorded {
  /** Each has a test of whether it is still pending. */
  readonly #started = new Map<object, () => boolean>();
  #pruneAt = 1000;

  add(resource: object, isPending: () => boolean): void {
    // Before the new one is added, as Node has not filled that in yet.
    if (this.#started.size > this.#pruneAt) this.#pruneAt = 1000 + 2 * this.#prune();
    this.#started.set(resource, isPending);
  }

  ignore(resource: object): void {
    this.#started.delete(resource);
  }

  get isPending(): boolean {
    return this.#prune() > 0;
  }

  #prune(): number {
    for (const [resource, isPending] of this.#started) if (!isPending()) this.#started.delete(resource);
    return this.#started.size;
  }
}

function current(): Unrecorded | undefined {
  const here = context.getStore();
  return here instanceof InCall ? undefined : here?.drive.unrecorded;
}

/** Returns the way to turn them off. */
function turnHooksOn(): () => void {
  const requests = new Set<number>();
  const init = (id: number, type: string, _: number, resource: Resource): void => {
    const unrecorded = type === "PROMISE" ? undefined : current();
    if (!unrecorded) return;
    if (HANDLE.test(type)) {
      const handle = resource.handle ?? resource;
      unrecorded.add(resource, () => !handle._destroyed && !!(type === "ZLIB" ? handle.buffer : handle.hasRef?.()));
    } else if (REQUEST.test(type) || CRYPTO_JOB.test(type)) {
      requests.add(id);
      unrecorded.add(resource, () => requests.has(id) && (REQUEST.test(type) || !!resource.ondone));
    }
  };
  // Where Node knows the last option, promises then cost nothing more.
  const callbacks = { init, after: (id: number) => void requests.delete(id), trackPromises: false };
  const hook = createHook(callbacks).enable();

  // A request on a connection that is already open starts no resource. `fetch` says when it has its whole response.
  const fetched = (message: unknown): void => {
    const { request } = message as { request: { completed: boolean; aborted: boolean } };
    current()?.add(request, () => !request.completed && !request.aborted);
  };
  subscribe("undici:request:create", fetched);
  // Any other client, such as a database's, is taken to wait until something comes back.
  const inherited = Object.getOwnPropertyDescriptor(Socket.prototype, "write");
  const original = Reflect.get(Socket.prototype, "write") as (...args: unknown[]) => boolean;
  function write(this: Socket & { _isStdio?: boolean }, ...args: unknown[]): boolean {
    const [unrecorded, read] = [current(), this.bytesRead];
    if (!this._isStdio) unrecorded?.add(this, () => this.readable && this.bytesRead === read);
    return original.apply(this, args);
  }
  Socket.prototype.write = write;

  return () => {
    hook.disable();
    unsubscribe("undici:request:create", fetched);
    if (Socket.prototype.write !== write) return;
    if (inherited) Object.defineProperty(Socket.prototype, "write", inherited);
    else Reflect.deleteProperty(Socket.prototype, "write");
  };
}

const hooks = shared("hooks for replays", () => ({ users: 0, turnOff: () => {} }));

/** Answers the driver's questions until it halts. Call it before the agent. */
export async function answerStalls(drive: Drive): Promise<void> {
  const { driver } = drive;
  // Under a run's first lease there is nothing to replay.
  if (driver.epoch === 1) return;
  drive.unrecorded = new Unrecorded();
  if (hooks.users++ === 0) hooks.turnOff = turnHooksOn();
  drive.ending.listen(() => void (--hooks.users === 0 && hooks.turnOff()));
  try {
    for (;;) {
      const token = await driver.stalled();
      await afterTick();
      // It may be waiting for a slot that it held itself when it parked.
      driver.idle(token, !drive.unrecorded.isPending && !releaseAbandoned());
    }
  } catch {
    // The driver has halted.
  }
}

/**
 * Seeing what an agent's own code waits for besides its calls: its own `fetch`, a file, a subprocess or an interval.
 *
 * Node cannot say what a promise waits for. But while a run is driven, hooks note what its own code starts. A replay
 * counts as idle only when all of that has ended, and an ending waits for it, as a call may follow.
 */

import { createHook } from "node:async_hooks";
import { subscribe, unsubscribe } from "node:diagnostics_channel";
import { Socket } from "node:net";
import { context, type Drive, InCall } from "./context.js";
import { shared } from "./copies.js";
import { callers, LIBRARY, scriptOf } from "./frames.js";
import type { Work } from "./work.js";

/** The kinds of resource that are pending while they keep the process alive, and those that call back once. */
const HANDLE = /^(Timeout|Immediate|PROCESSWRAP|TCPWRAP|WORKER|ZLIB)$/;
const REQUEST = /^(FSREQ|FILEHANDLECLOSEREQ|GET\w+REQWRAP|QUERYWRAP|\w+CONNECTWRAP)/;
const CRYPTO_JOB = /^(?!HTTP)\w+REQUEST$/;

/** How long an ending waits, with no call: for a request, for what may stay for good, and for what most likely will. */
export const REQUEST_MS = 10_000;
const LASTING_MS = 5000;
const BRIEF_MS = 1000;

/** The fields of Node's resources that tell whether they are pending. */
interface Resource {
  _destroyed?: boolean;
  /** An interval's period. */
  _repeat?: number | null;
  hasRef?(): boolean | undefined;
  /** A socket that an HTTP agent uses again is wrapped. */
  handle?: Resource;
  /** What a compression is working on. */
  buffer?: unknown;
  /** A crypto job has none if it is synchronous. */
  ondone?: unknown;
}

/** One thing that the code has started. */
export interface Started {
  readonly name: string;
  readonly isPending: () => boolean;
  /** How long an ending waits for it. Only a request, which has to end, gets `REQUEST_MS`. */
  patienceMs: number;
  /** The agent, turn or item that started it. */
  readonly work: Work | undefined;
}

/** What one agent's own code has started. */
export class Unrecorded {
  readonly #started = new Map<object, Started>();
  #pruneAt = 1000;

  add(resource: object, started: Started): void {
    // Before the new one is added, as Node has not filled that in yet.
    if (this.#started.size > this.#pruneAt) this.#pruneAt = 1000 + 2 * this.pending().length;
    this.#started.set(resource, started);
  }

  ignore(resource: object): void {
    this.#started.delete(resource);
  }

  get isPending(): boolean {
    return this.pending().length > 0;
  }

  pending(): Started[] {
    for (const [resource, it] of this.#started) if (!it.isPending()) this.#started.delete(resource);
    return [...this.#started.values()];
  }
}

/** Does nothing outside an agent's own code. */
function note(resource: object, name: string, patienceMs: number, isPending: () => boolean): Started | undefined {
  const here = context.getStore();
  if (!here || here instanceof InCall) return undefined;
  const started = { name, patienceMs, isPending, work: here.work };
  here.drive.unrecorded.add(resource, started);
  return started;
}

/** An ending does not wait for a connection that is only open, or for a library's timer, which may serve other runs. */
function patienceFor(type: string, { _repeat: period }: Resource): number {
  if (type !== "Timeout") return type === "TCPWRAP" ? 0 : LASTING_MS;
  const caller = period && period <= LASTING_MS && callers()[0];
  return caller && !LIBRARY.test(scriptOf(caller)) ? period + BRIEF_MS : 0;
}

/** Returns the way to turn them off. */
function turnHooksOn(): () => void {
  const requests = new Set<number>();
  const init = (id: number, type: string, _: number, resource: Resource): void => {
    const here = type === "PROMISE" ? undefined : context.getStore();
    if (!here || here instanceof InCall) return;
    if (HANDLE.test(type)) {
      const handle = resource.handle ?? resource;
      const isPending = (): boolean => !handle._destroyed && !!(type === "ZLIB" ? handle.buffer : handle.hasRef?.());
      note(resource, type === "Timeout" ? "an interval" : "a process", patienceFor(type, resource), isPending);
    } else if (REQUEST.test(type) || CRYPTO_JOB.test(type)) {
      requests.add(id);
      const isPending = (): boolean => requests.has(id) && (REQUEST.test(type) || !!resource.ondone);
      note(resource, "a request to the system", REQUEST_MS, isPending);
    }
  };
  // Where Node knows the last option, promises then cost nothing more.
  const callbacks = { init, after: (id: number) => void requests.delete(id), trackPromises: false };
  const hook = createHook(callbacks).enable();

  // A request on a connection that is already open starts no resource. `fetch` says when it has its whole response.
  const fetches = new WeakMap<object, Started | undefined>();
  const fetched = (message: unknown): void => {
    const { request } = message as { request: { completed: boolean; aborted: boolean } };
    fetches.set(
      request,
      note(request, "a fetch", REQUEST_MS, () => !request.completed && !request.aborted),
    );
  };
  // The body may be a stream with no end, or one that nobody reads.
  const answered = (message: unknown): void => {
    const started = fetches.get((message as { request: object }).request);
    if (started) started.patienceMs = LASTING_MS;
  };
  subscribe("undici:request:create", fetched);
  subscribe("undici:request:headers", answered);

  // Any other client, such as a database's, is taken to wait until something comes back.
  const inherited = Object.getOwnPropertyDescriptor(Socket.prototype, "write");
  const original = Reflect.get(Socket.prototype, "write") as (...args: unknown[]) => boolean;
  function write(this: Socket & { _isStdio?: boolean; server?: unknown; _httpMessage?: unknown }, ...args: unknown[]) {
    const [read, patienceMs] = [this.bytesRead, this.server ? 0 : this._httpMessage ? REQUEST_MS : BRIEF_MS];
    if (!this._isStdio) note(this, "a request", patienceMs, () => this.readable && this.bytesRead === read);
    return original.apply(this, args);
  }
  Socket.prototype.write = write;

  return () => {
    hook.disable();
    unsubscribe("undici:request:create", fetched);
    unsubscribe("undici:request:headers", answered);
    if (Socket.prototype.write !== write) return;
    if (inherited) Object.defineProperty(Socket.prototype, "write", inherited);
    else Reflect.deleteProperty(Socket.prototype, "write");
  };
}

const hooks = shared("hooks for unrecorded work", () => ({ users: 0, turnOff: () => {} }));

/** Notes what the run's own code starts, until its drive ends. */
export function watchUnrecorded(drive: Drive): void {
  if (hooks.users++ === 0) hooks.turnOff = turnHooksOn();
  drive.ending.listen(() => void (--hooks.users === 0 && hooks.turnOff()));
}

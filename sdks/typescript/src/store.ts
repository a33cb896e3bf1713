/** An open store. */

import { Invalid } from "./errors.js";
import { type Items, native, type Settings, type Store as NativeStore } from "./native.js";
import { type Outline, write } from "./values.js";

/** JSON that goes into a request as it is. */
export class Written {
  constructor(readonly text: string) {}
}

export function requestBody(request: unknown): string {
  if (request instanceof Written) return request.text;
  if (Array.isArray(request)) return `[${request.map(requestBody).join()}]`;
  if (typeof request !== "object" || request === null) return JSON.stringify(request ?? null);
  const given = Object.entries(request).filter(([, value]) => value !== undefined);
  return `{${given.map(([key, value]) => `${JSON.stringify(key)}:${requestBody(value)}`).join()}}`;
}

const open = new Set<Store>();

/** The last writes of a program would otherwise wait for another to seal them. */
function windUp(): void {
  for (const store of open) store.native.windUp(false).catch(() => {});
}

export class Store {
  readonly #limits: { depth: number; payload_bytes: number };

  private constructor(readonly native: NativeStore) {
    this.#limits = JSON.parse(native.limits()) as { depth: number; payload_bytes: number };
  }

  static async open(settings: Settings): Promise<Store> {
    const store = new Store(await native.open(settings));
    open.add(store);
    process.off("beforeExit", windUp).once("beforeExit", windUp);
    return store;
  }

  async close(): Promise<void> {
    if (open.delete(this)) await this.native.windUp(true);
  }

  /** The text of `value`. Throws `Invalid`, in which `what` names it. */
  encode(value: unknown, what: string): string {
    return this.#checked(write(value, this.#limits.depth, what), [], what);
  }

  /** The same, but it costs nothing for the items of a history. */
  outline(value: unknown, what: string): Outline {
    const histories: Items[] = [];
    return { text: this.#checked(write(value, this.#limits.depth, what, histories), histories, what), histories };
  }

  #checked(text: string, histories: Items[], what: string): string {
    try {
      // No unit of a string takes more than three bytes.
      if (histories.length || 3 * text.length > this.#limits.payload_bytes) this.native.check(text, histories);
    } catch (error) {
      throw new Invalid(`${what} cannot be recorded: ${(error as Error).message}`);
    }
    return text;
  }

  /** A value for a request. */
  value(value: unknown, what: string): Written {
    return new Written(this.encode(value, what));
  }

  /** The same, as plain JSON. */
  json(value: unknown, what: string): Written {
    return new Written(native.revealed(this.encode(value, what)));
  }

  /** A value without its tags, for code to use. Its secrets are not masked. */
  plain(text: string): unknown {
    return JSON.parse(native.revealed(text));
  }

  /** Carries out a row of the operation table. */
  async send<T>(name: string, request: object): Promise<T> {
    return JSON.parse(await this.native.send(name, requestBody(request))) as T;
  }

  /** The same, but the values in the reply are as they were recorded, with their tags. */
  async sendTagged<T>(name: string, request: object): Promise<T> {
    return JSON.parse(await this.native.sendTagged(name, requestBody(request))) as T;
  }
}

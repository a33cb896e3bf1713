/** Writing and reading the states of a loop or a conversation. */

import { adoptAdded, markAdded, markWrittenDefaults } from "./fields.js";
import type { Checkpoint } from "./native.js";
import { callable, count } from "./options.js";
import { completed, jsonSchema, parseAtOnce, type Schema } from "./schema.js";
import type { Store } from "./store.js";
import { type Outline, read } from "./values.js";

export interface StateOptions<S> {
  readonly schema?: Schema<unknown> | undefined;
  readonly version?: number | undefined;
  readonly upgrade?: ((old: unknown, version: number) => S | Promise<S>) | undefined;
}

/** A schema's transform may add what cannot be recorded. The state then stays as it was given. */
function recordable<T>(encode: () => T): T | undefined {
  try {
    return encode();
  } catch {
    return undefined;
  }
}

export class States<S> {
  readonly what: string;
  /** What the driver is told about them. */
  readonly declared: { version: number; schema: string; canUpgrade: boolean };

  constructor(
    readonly store: Store,
    name: string,
    readonly options: StateOptions<S>,
  ) {
    const { schema, version = 1, upgrade } = options;
    this.what = `the state of ${name}`;
    this.declared = {
      version: count("version", version, 1),
      schema: jsonSchema(store, schema, this.what),
      canUpgrade: upgrade !== undefined && !!callable("upgrade", upgrade),
    };
  }

  /** The text of the first state. Fields that hold their defaults are marked, as its record may be older than they. */
  first(state: unknown): string {
    const [{ store }, { schema }] = [this, this.options];
    const encoded = store.encode(markAdded(state), this.what);
    if (!schema) return encoded;
    const whole = read(encoded);
    adoptAdded(whole, parseAtOnce(schema, read(encoded)));
    if (parseAtOnce(schema, whole) === undefined) return encoded;
    const marked = markWrittenDefaults(whole, (it) => parseAtOnce(schema, it));
    return recordable(() => store.encode(marked, this.what)) ?? encoded;
  }

  async write(state: unknown): Promise<Outline> {
    const [{ store }, { schema }] = [this, this.options];
    const encoded = store.outline(state, this.what);
    if (!schema) return encoded;
    const whole = await completed(schema, encoded, this.what);
    return recordable(() => store.outline(whole, this.what)) ?? encoded;
  }

  /** `state` as it would be read back. */
  async copy(state: unknown): Promise<S> {
    const { text, histories } = await this.write(state);
    return read(text, histories) as S;
  }

  needsUpgrade({ version }: Checkpoint): boolean {
    return this.declared.canUpgrade && version < this.declared.version;
  }

  async upgraded({ state, histories, version }: Checkpoint): Promise<S> {
    const { upgrade } = this.options;
    return this.copy(await upgrade?.(read(state, histories), version));
  }

  /** Throws `Invalid` if it breaks the schema. One that this process has just written `isTrusted` not to. */
  async read({ state, histories, byHand }: Checkpoint, isTrusted: boolean): Promise<S> {
    const { schema } = this.options;
    if (!schema || (isTrusted && !byHand)) return read(state, histories) as S;
    return (await completed(schema, { text: state, histories }, this.what)) as S;
  }
}

/** What to do about a checkpoint that does not fit. `owner` is "loop" or "conversation". */
export function adviceOn({ byHand }: Checkpoint, owner: string): string {
  return byHand ? "edit it again" : `if the state has changed, give the ${owner} a higher version and an upgrade`;
}

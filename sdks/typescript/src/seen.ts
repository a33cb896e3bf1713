/** The strings and numbers that a run has met, by which a call with another run's data is recognised. */

/** How many values are looked at in one drive. After that, a run pays nothing more for this. */
const MOST_VALUES = 5000;
const LONGEST_STRING = 200;
/** Smaller numbers are counters and positions, which any run comes upon by itself. */
const LEAST_NUMBER = 1000;

export class Seen {
  /** Each was either given to the run, or first used by the run itself, as a constant in its code would be. */
  readonly #origins = new Map<unknown, "given" | "used">();
  #room = MOST_VALUES;

  /** Whether nothing has been left out. */
  get isComplete(): boolean {
    return this.#room > 0;
  }

  /** Notes an input, a state or a result. */
  given(value: unknown): void {
    this.#note(value, "given");
  }

  /** Notes a call's arguments. */
  used(value: unknown): void {
    this.#note(value, "used");
  }

  has(mark: unknown): boolean {
    return this.#origins.has(mark);
  }

  wasGiven(mark: unknown): boolean {
    return this.#origins.get(mark) === "given";
  }

  #note(value: unknown, origin: "given" | "used"): void {
    if (!this.isComplete) return;
    const { marks, keys, count } = partsOf(value, this.#room);
    this.#room -= count;
    for (const mark of marks) if (!this.has(mark)) this.#origins.set(mark, origin);
    // The run may go on to pass these as values, but they are mostly the names of fields, which all runs share.
    for (const key of keys) if (!this.has(key)) this.#origins.set(key, "used");
  }
}

/** Looks at up to `most` parts of `value`. The marks are those that could tell one run from another. */
export function partsOf(value: unknown, most = MOST_VALUES): { marks: unknown[]; keys: string[]; count: number } {
  const [parts, keys] = [[value], [] as string[]];
  for (const part of parts) {
    if (typeof part !== "object" || part === null || ArrayBuffer.isView(part)) continue;
    const isCollection = Array.isArray(part) || part instanceof Set || part instanceof Map;
    const names = isCollection ? [] : Object.keys(part).slice(0, most - parts.length);
    keys.push(...names);
    // Not by reading the properties, which could call a getter.
    const members = isCollection ? part : names.map((it): unknown => Object.getOwnPropertyDescriptor(part, it)?.value);
    for (const member of members as Iterable<unknown>) if (parts.push(member) >= most) break;
    if (parts.length >= most) break;
  }
  return { marks: parts.filter(isTelling), keys, count: parts.length };
}

function isTelling(value: unknown): boolean {
  if (typeof value === "string") return value.length > 0 && value.length <= LONGEST_STRING;
  return (typeof value === "number" || typeof value === "bigint") && value >= LEAST_NUMBER;
}

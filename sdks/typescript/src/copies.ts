/**
 * What the copies of this package in one process have in common.
 *
 * A hot reload may evaluate this package again, while a `Runtime` from before lives on and is given the new agents. So
 * all copies use one addon and one context, and each accepts the others' objects. Two installations share nothing, as
 * their versions may differ.
 */

const INSTALLATION = new URL("..", import.meta.url).href;

const symbolFor = (key: string): symbol => Symbol.for(`onceward ${key} in ${INSTALLATION}`);

/** The value that `make` gave to the first copy that asked for `key`. */
export function shared<T>(key: string, make: () => T): T {
  const [all, symbol] = [globalThis as Record<symbol, unknown>, symbolFor(key)];
  if (!(symbol in all)) Object.defineProperty(all, symbol, { value: make() });
  return all[symbol] as T;
}

/** Makes `instanceof type` true of the instances of that class in any copy. */
export function recognised(type: abstract new (...args: never[]) => object, key: string): void {
  const brand = symbolFor(`class ${key}`);
  Object.defineProperty(type.prototype, brand, { value: true });
  Object.defineProperty(type, Symbol.hasInstance, {
    value(this: unknown, value: unknown): boolean {
      // Subclasses inherit this method, and must not take their parent's instances for their own.
      if (this !== type) return Function.prototype[Symbol.hasInstance].call(this, value);
      return typeof value === "object" && value !== null && brand in value && !Object.hasOwn(value, brand);
    },
  });
}

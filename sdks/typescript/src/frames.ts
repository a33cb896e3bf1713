/** Reading the call stack. */

const OUR_FOLDER = new URL(".", import.meta.url).href;

/** Matches the scripts that are not the program's own. */
export const LIBRARY = /^node:|[\\/]node_modules[\\/]/;

/** The innermost frames. After them come the async functions that await the current one, as far as V8 can tell. */
export function frames(limit = 30): NodeJS.CallSite[] {
  // eslint-disable-next-line @typescript-eslint/unbound-method -- It is only put back.
  const { prepareStackTrace, stackTraceLimit } = Error;
  try {
    Error.prepareStackTrace = (_, sites) => sites;
    Error.stackTraceLimit = limit;
    const { stack } = new Error() as { stack?: unknown };
    return Array.isArray(stack) ? (stack as NodeJS.CallSite[]) : [];
  } catch {
    // Under --frozen-intrinsics the stack cannot be read in this way.
    return [];
  } finally {
    Reflect.set(Error, "prepareStackTrace", prepareStackTrace);
    Reflect.set(Error, "stackTraceLimit", stackTraceLimit);
  }
}

/** The path or URL of a frame's script, with the query that a hot reload may have added. */
export function scriptOf(frame: NodeJS.CallSite): string {
  return frame.getScriptNameOrSourceURL() ?? "";
}

/** The frames of the program's own code and of its libraries: not those of this package, or of Node. */
export function callers(): NodeJS.CallSite[] {
  const isOther = (script: string): boolean => script !== "" && !script.startsWith("node:") && !isOurs(script);
  return frames().filter((it) => isOther(scriptOf(it)));
}

export function isOurs(script: string): boolean {
  return script.startsWith(OUR_FOLDER) || script.startsWith(decodeURIComponent(new URL(OUR_FOLDER).pathname));
}

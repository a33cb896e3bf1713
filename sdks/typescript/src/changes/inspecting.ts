/** Reading what JavaScript hides, such as a closure's variables, through the inspector of this thread. No port is opened. */

import type { Debugger, Runtime, Session } from "node:inspector";
import { createRequire } from "node:module";
import { fieldsOf } from "../ignored.js";

type Described = Runtime.GetPropertiesReturnType & { privateProperties?: Runtime.InternalPropertyDescriptor[] };

/** Values pass to and from the inspector in this. */
const hatch: { value?: unknown } = {};
const scripts = new Map<string, string>();
const idsByHash = new Map<string, string>();
let opened: { session: Session; hatchId: string } | undefined;

/** A session in its own thread answers at once. */
function ask<T>(session: Session, method: string, parameters: object = {}): T {
  let answer: { error: Error | null; result: unknown } | undefined;
  session.post(method, parameters, (error, result) => (answer = { error, result }));
  if (answer!.error) throw answer!.error;
  return answer!.result as T;
}

function open(): NonNullable<typeof opened> {
  if (opened) return opened;
  // Not imported, as some builds of Node have no inspector, and most programs never get here.
  const session = new (createRequire(import.meta.url)("node:inspector") as { Session: typeof Session }).Session();
  session.connect();
  session.on("Debugger.scriptParsed", ({ params }) => {
    scripts.set(params.scriptId, params.url);
    idsByHash.set(params.hash, params.scriptId);
  });
  Reflect.set(globalThis, "__oncewardHatch", hatch);
  const { result } = ask<Runtime.EvaluateReturnType>(session, "Runtime.evaluate", { expression: "__oncewardHatch" });
  Reflect.deleteProperty(globalThis, "__oncewardHatch");
  return (opened = { session, hatchId: result.objectId! });
}

/** The private fields of `object`, and its internal ones, such as `[[Scopes]]`, whose names pass `isWanted`. */
export function hiddenIn(object: object, isWanted: (name: string) => boolean): Map<string, unknown> {
  const { session, hatchId } = open();
  const objectGroup = "onceward";
  const call = (functionDeclaration: string, ...given: object[]): Runtime.RemoteObject => {
    const parameters = { objectId: hatchId, functionDeclaration, arguments: given, objectGroup };
    return ask<Runtime.CallFunctionOnReturnType>(session, "Runtime.callFunctionOn", parameters).result;
  };
  const valueOf = ({ objectId, value, unserializableValue }: Runtime.RemoteObject): unknown => {
    if (!objectId) return unserializableValue ?? value;
    call("function (value) { this.value = value; }", { objectId });
    return hatch.value;
  };
  try {
    hatch.value = object;
    const { objectId } = call("function () { return this.value; }");
    const found = ask<Described>(session, "Runtime.getProperties", { objectId, ownProperties: true });
    const all = [...(found.internalProperties ?? []), ...(found.privateProperties ?? [])];
    return new Map(all.flatMap(({ name, value }) => (value && isWanted(name) ? [[name, valueOf(value)]] : [])));
  } finally {
    hatch.value = undefined;
    ask(session, "Runtime.releaseObjectGroup", { objectGroup });
  }
}

/** The variables that `code` has captured. There are none to be seen if Node has no inspector, or forbids it. */
export function variablesOf(code: object): Map<string, unknown> {
  try {
    const [scopes = []] = hiddenIn(code, (name) => name === "[[Scopes]]").values();
    // The last scope is the global one.
    const outermostFirst = Array.from(scopes as { object: object }[])
      .slice(0, -1)
      .reverse();
    return new Map(outermostFirst.flatMap((it) => fieldsOf(it.object)));
  } catch {
    return new Map();
  }
}

/** The text of a script, as V8 was given it. */
export function scriptWithHash(hash: string): string {
  const { session } = open();
  ask(session, "Debugger.enable");
  try {
    const scriptId = idsByHash.get(hash);
    return ask<Debugger.GetScriptSourceReturnType>(session, "Debugger.getScriptSource", { scriptId }).scriptSource;
  } finally {
    ask(session, "Debugger.disable");
  }
}

/** Where the script with this id was loaded from. */
export function urlOf(script: string): string {
  if (!scripts.has(script)) {
    for (const method of ["Debugger.enable", "Debugger.disable"]) ask(open().session, method);
    scripts.set(script, scripts.get(script) ?? "");
  }
  return scripts.get(script)!;
}

/**
 * Finding the source of the function that a stack frame is in.
 *
 * A frame has only a position. The script's text is read from its file or, if a loader such as tsx has changed that,
 * from the inspector.
 */

import { createHash } from "node:crypto";
import { readFileSync } from "node:fs";
import { tokenizer } from "acorn";
import { scriptWithHash } from "../changes/inspecting.js";
import { isOurs, scriptOf } from "../frames.js";
import { parsed, remembered } from "../syntax.js";

export interface Running {
  readonly source: string;
  /** Where it starts in its script. */
  readonly start: number;
}

/** Nothing if the source cannot be had, or is Node's or this package's. */
export function functionAt(frame: NodeJS.CallSite): Running | undefined {
  const script = scriptOf(frame);
  if (script === "" || script.startsWith("node:") || isOurs(script)) return undefined;
  return found(`${frame.getScriptHash()} ${frame.getPosition()}`, frame);
}

const found = remembered((_, frame: NodeJS.CallSite): Running | undefined => {
  try {
    const text = textOf(frame);
    const start = startOf(frame, text);
    const source = firstFunctionIn(text.slice(start));
    return source === undefined ? undefined : { source, start };
  } catch {
    // There is no inspector, or the frame is at the top of a module.
    return undefined;
  }
});

function textOf(frame: NodeJS.CallSite): string {
  const [script, hash] = [scriptOf(frame), frame.getScriptHash()];
  try {
    const bytes = readFileSync(script.startsWith("file:") ? new URL(script) : script);
    if (createHash("sha256").update(bytes).digest("hex") === hash) return bytes.toString();
  } catch {
    // It is no file.
  }
  return scriptWithHash(hash);
}

/** Counts back from the frame's own position, as a loader may have shifted the numbers of lines and columns. */
function startOf(frame: NodeJS.CallSite, text: string): number {
  const [position, column] = [frame.getPosition(), frame.getEnclosingColumnNumber()!];
  const linesBack = frame.getLineNumber()! - frame.getEnclosingLineNumber()!;
  if (linesBack === 0) return position - frame.getColumnNumber()! + column;
  const breaks = [...text.slice(0, position).matchAll(/\r\n|[\n\r\u2028\u2029]/g)];
  const before = breaks.at(-linesBack - 1);
  return (before ? before.index + before[0].length : 0) + column - 1;
}

/** The function that `text` starts with. It ends with a `}` or, if it is an arrow function, perhaps before a `,`. */
function firstFunctionIn(text: string): string | undefined {
  let [depth, end] = [0, 0];
  const soFar = (): string | undefined => (parsed(text.slice(0, end)).node ? text.slice(0, end) : undefined);
  for (const token of tokenizer(text, { ecmaVersion: "latest" })) {
    const { label } = token.type;
    if (depth === 0 && /^([,;)\]}]|const|var|export)$/.test(label)) break;
    depth += /[([{]$/.test(label) ? 1 : /^[)\]}]$/.test(label) ? -1 : 0;
    end = token.end;
    if (depth === 0 && label === "}" && soFar()) break;
  }
  return soFar();
}

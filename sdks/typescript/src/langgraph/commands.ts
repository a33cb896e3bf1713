/** LangGraph's serialiser does not bring a `Command` back as one, so it is taken apart first. */

import { Command, type CommandParams, isCommand, MemorySaver } from "@langchain/langgraph";

export type Packed = { value: unknown } | { command: CommandParams };

export function pack(value: unknown): Packed {
  if (!isCommand(value)) return { value };
  const { graph, update, goto } = value;
  return { command: { graph, update, goto } };
}

export function unpack(packed: Packed): unknown {
  return "command" in packed ? new Command(packed.command) : packed.value;
}

const { serde } = new MemorySaver();

/** A message or a command, as JSON. */
export async function written(value: unknown): Promise<unknown> {
  return JSON.parse(new TextDecoder().decode((await serde.dumpsTyped(pack(value)))[1]));
}

export async function revived(json: unknown): Promise<unknown> {
  return unpack((await serde.loadsTyped("json", JSON.stringify(json))) as Packed);
}

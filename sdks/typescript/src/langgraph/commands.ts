/** LangGraph's serialiser does not bring a `Command` back as one, so it is taken apart first. */

import { Command, type CommandParams, isCommand } from "@langchain/langgraph";

export type Packed = { value: unknown } | { command: CommandParams };

export function pack(value: unknown): Packed {
  if (!isCommand(value)) return { value };
  const { graph, update, goto } = value;
  return { command: { graph, update, goto } };
}

export function unpack(packed: Packed): unknown {
  return "command" in packed ? new Command(packed.command) : packed.value;
}

/**
 * Onceward: a durable runtime and signed ledger for AI agents.
 *
 * Wrap what is safe to repeat in `step`, and what is not in `effect`. Run the `agent` on a `Runtime` under an id of your
 * choice. If the process dies, run the same id again: the agent goes on from where it stopped.
 */

import { native } from "./native.js";

export { agent, type Agent, type AgentOptions } from "./agent.js";
export type { Approval } from "./approvals.js";
export { type Child, handoff, join, signal, spawn } from "./children.js";
export { abortSignal, bind, effectKey, scope, withSignal } from "./context.js";
export {
  conversation,
  type Conversation,
  type ConversationOptions,
  leftBehind,
  type LeftBehind,
  unanswered,
  type WhenBusy,
} from "./conversation.js";
export { type Budget, type Cost, price, type Price, setPrice, type Tokens } from "./costs.js";
export { effect, type EffectOptions, happened, notHappened, unknown } from "./effect.js";
export {
  AlreadyDone,
  Busy,
  Cancelled,
  Conflict,
  Denied,
  Diverged,
  Erased,
  Expired,
  Failed,
  Forbidden,
  IncompleteReply,
  Invalid,
  NotFound,
  OncewardError,
  Retry,
  Stale,
  StoreError,
  Tampered,
  type Wait,
  Waiting,
} from "./errors.js";
export { emit, spend, type Usage } from "./executing.js";
export { History } from "./history.js";
export type { Breaker, Finding } from "./invocation.js";
export { done, type Done, loop, type LoopOptions } from "./loop.js";
export { first, map, type MapOptions, type Winner } from "./map.js";
export { type Embed, type Match, memory, type Memory, type NamePart, type SearchOptions } from "./memory.js";
export { now, random, runId, uuid, workspace } from "./recorded.js";
export type { DeclareOptions, IntentRecord, RecordPage, RecordQuery, Records } from "./records.js";
export type { ConversationHandle, Reply, SendOptions } from "./replies.js";
export type { ForkOptions, Moment, Patch, Run } from "./run.js";
export { type RunOptions, Runtime, type RuntimeOptions } from "./runtime.js";
export type { Schema } from "./schema.js";
export { step, type StepOptions } from "./step.js";
export type { TokenOptions } from "./tokens.js";
export type {
  Balance,
  TreeNode,
  Cancellation,
  Chunk,
  Difference,
  Effect,
  Entry,
  Event,
  RunSummary,
  Snapshot,
  Status,
} from "./views.js";
export { ask, receive, sleep, type WaitOptions } from "./waits.js";
export type { WorkOptions } from "./worker.js";

export const version: string = native.VERSION;

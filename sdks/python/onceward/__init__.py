"""Onceward: a durable runtime and signed ledger for AI agents.

Mark what is safe to repeat with `step`, and what is not with `effect`. Run the `agent` on a `Runtime` under an id of
your choice. If the process dies, run the same id again: the agent goes on from where it stopped.
"""

from . import aio
from ._agent import Agent, agent
from ._approvals import Approval
from ._children import AsyncChild as AsyncChild  # Recorded values name `aio.Child` so.
from ._children import Child, handoff, signal, spawn
from ._context import effect_key, scope
from ._conversation import Conversation, LeftBehind, conversation, left_behind, unanswered
from ._costs import Breaker, Budget, Cost, price, set_price
from ._effect import effect
from ._errors import (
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
    Waiting,
)
from ._executing import emit, spend
from ._feeds import Chunk, Event
from ._findings import Happened, NotHappened, Unknown
from ._first import Winner, first
from ._loop import Done, loop
from ._map import map
from ._memory import Match, Memory, memory
from ._native import VERSION as __version__
from ._recorded import now, random, run_id, uuid
from ._records import Record, RecordPage
from ._replies import ConversationHandle, Reply
from ._run import Run
from ._runtime import Runtime
from ._step import step
from ._threads import bind
from ._values import History
from ._views import Balance, Cancellation, Effect, Entry, RunSummary, Snapshot, TreeNode
from ._wait import Wait
from ._waits import ask, receive, sleep
from ._worker import Worker
from ._workspace import workspace

__all__ = [
    "Agent",
    "AlreadyDone",
    "Approval",
    "Balance",
    "Breaker",
    "Budget",
    "Busy",
    "Cancellation",
    "Cancelled",
    "Child",
    "Chunk",
    "Conflict",
    "Conversation",
    "ConversationHandle",
    "Cost",
    "Denied",
    "Diverged",
    "Done",
    "Effect",
    "Entry",
    "Erased",
    "Event",
    "Expired",
    "Failed",
    "Forbidden",
    "Happened",
    "History",
    "IncompleteReply",
    "Invalid",
    "LeftBehind",
    "Match",
    "Memory",
    "NotFound",
    "NotHappened",
    "OncewardError",
    "Record",
    "RecordPage",
    "Reply",
    "Retry",
    "Run",
    "RunSummary",
    "Runtime",
    "Snapshot",
    "Stale",
    "StoreError",
    "Tampered",
    "TreeNode",
    "Unknown",
    "Wait",
    "Waiting",
    "Winner",
    "Worker",
    "__version__",
    "agent",
    "aio",
    "ask",
    "bind",
    "conversation",
    "effect",
    "effect_key",
    "emit",
    "first",
    "handoff",
    "left_behind",
    "loop",
    "map",
    "memory",
    "now",
    "price",
    "random",
    "receive",
    "run_id",
    "scope",
    "set_price",
    "signal",
    "sleep",
    "spawn",
    "spend",
    "step",
    "unanswered",
    "uuid",
    "workspace",
]

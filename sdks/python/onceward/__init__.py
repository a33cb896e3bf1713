"""Onceward: a durable runtime and signed ledger for AI agents.

Mark what is safe to repeat with `step`, and what is not with `effect`. Run the `agent` on a `Runtime` under an id of
your choice. If the process dies, run the same id again: the agent goes on from where it stopped.
"""

from . import aio
from ._agent import Agent, agent
from ._context import bind, effect_key, scope
from ._effect import effect
from ._errors import (
    AlreadyDone,
    Cancelled,
    Conflict,
    Denied,
    Diverged,
    Expired,
    Failed,
    Forbidden,
    Invalid,
    NotFound,
    OncewardError,
    Retry,
    StoreError,
    Tampered,
    Waiting,
)
from ._findings import Happened, NotHappened, Unknown
from ._first import Winner, first
from ._loop import Done, loop
from ._map import map
from ._native import VERSION as __version__
from ._recorded import now, random, uuid
from ._records import Record, RecordPage
from ._run import Run
from ._runtime import Runtime
from ._step import step
from ._views import Cancellation, Effect, Entry, RunSummary, Snapshot, Wait
from ._waits import ask, receive, sleep
from ._worker import Worker

__all__ = [
    "Agent",
    "AlreadyDone",
    "Cancellation",
    "Cancelled",
    "Conflict",
    "Denied",
    "Diverged",
    "Done",
    "Effect",
    "Entry",
    "Expired",
    "Failed",
    "Forbidden",
    "Happened",
    "Invalid",
    "NotFound",
    "NotHappened",
    "OncewardError",
    "Record",
    "RecordPage",
    "Retry",
    "Run",
    "RunSummary",
    "Runtime",
    "Snapshot",
    "StoreError",
    "Tampered",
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
    "effect",
    "effect_key",
    "first",
    "loop",
    "map",
    "now",
    "random",
    "receive",
    "scope",
    "sleep",
    "step",
    "uuid",
]

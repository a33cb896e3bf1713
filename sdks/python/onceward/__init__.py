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
    Conflict,
    Failed,
    Invalid,
    NotFound,
    OncewardError,
    Retry,
    StoreError,
    Tampered,
    Waiting,
)
from ._findings import Happened, NotHappened, Unknown
from ._loop import Done, loop
from ._map import map
from ._native import VERSION as __version__
from ._recorded import now, random, uuid
from ._run import Run
from ._runtime import Runtime
from ._step import step
from ._views import Entry, RunSummary, Wait

__all__ = [
    "Agent",
    "AlreadyDone",
    "Conflict",
    "Done",
    "Entry",
    "Failed",
    "Happened",
    "Invalid",
    "NotFound",
    "NotHappened",
    "OncewardError",
    "Retry",
    "Run",
    "RunSummary",
    "Runtime",
    "StoreError",
    "Tampered",
    "Unknown",
    "Wait",
    "Waiting",
    "__version__",
    "agent",
    "aio",
    "bind",
    "effect",
    "effect_key",
    "loop",
    "map",
    "now",
    "random",
    "scope",
    "step",
    "uuid",
]

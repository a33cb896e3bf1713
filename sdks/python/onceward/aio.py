"""The twins, for asyncio, of everything that can block."""

from ._children import AsyncChild as Child
from ._children import handoff_async as handoff
from ._children import signal_async as signal
from ._children import spawn_async as spawn
from ._first import first_async as first
from ._loop import loop_async as loop
from ._map import map_async as map
from ._memory import AsyncMemory as Memory
from ._memory import memory_async as memory
from ._recorded import now_async as now
from ._recorded import random_async as random
from ._recorded import run_id_async as run_id
from ._recorded import uuid_async as uuid
from ._replies import AsyncConversationHandle as ConversationHandle
from ._replies import AsyncReply as Reply
from ._run import AsyncRun as Run
from ._runtime import AsyncRuntime as Runtime
from ._waits import ask_async as ask
from ._waits import receive_async as receive
from ._waits import sleep_async as sleep
from ._workspace import workspace_async as workspace

__all__ = [
    "Child",
    "ConversationHandle",
    "Memory",
    "Reply",
    "Run",
    "Runtime",
    "ask",
    "first",
    "handoff",
    "loop",
    "map",
    "memory",
    "now",
    "random",
    "receive",
    "run_id",
    "signal",
    "sleep",
    "spawn",
    "uuid",
    "workspace",
]

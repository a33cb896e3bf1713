"""The twins, for asyncio, of everything that can block."""

from ._loop import loop_async as loop
from ._map import map_async as map
from ._recorded import now_async as now
from ._recorded import random_async as random
from ._recorded import uuid_async as uuid
from ._run import AsyncRun as Run
from ._runtime import AsyncRuntime as Runtime

__all__ = ["Run", "Runtime", "loop", "map", "now", "random", "uuid"]

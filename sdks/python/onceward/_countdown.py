"""The timeout of an attempt. The driver counts it, and leaves out the time for which the event loop was blocked."""

import asyncio
import logging
from typing import Any

from ._native import Call

_log = logging.getLogger("onceward")


async def ends_in_time(task: "asyncio.Task[Any]", call: Call | None, timeout_ms: int | None) -> bool:
    """Waits until `task` has ended, or the attempt at `call` has timed out."""
    if call is None or timeout_ms is None:
        await asyncio.wait([task])
        return True
    seconds = call.start_countdown(timeout_ms)
    while seconds:
        await asyncio.wait([task], timeout=seconds)
        if task.done():
            return True
        seconds, warning = call.tick()
        if warning:
            _log.warning("%s", warning)
    return False

"""Refusing to block an event loop for good.

An async agent may make a blocking call, such as `onceward.now()`, which holds up its event loop for a moment. It may
even block on a question, as the run then parks and the call is unwound. But a run parks only when its other calls have
finished, and those may need the loop that is blocked. Then nothing on that loop would ever move again.
"""

import asyncio
import contextlib
import inspect
import json
import threading
import weakref
from collections.abc import Iterator

from ._context import Drive, InAgent, current
from ._errors import Invalid, OncewardError

# How often a blocked call looks at its run.
LOOK_SECONDS = 0.25
# A run that has a wait and can park does so within the default grace, which is shorter than this many looks.
_LOOKS_AT_A_WAIT = 10
# No backoff is as long as this many. It catches a call that waits for another run of the same worker.
_LOOKS_ON_A_WORKER = 300

# For each event loop, the ids of the runs that were asked for on it, and `None` for each worker. Each comes with its
# thread, because under gevent all the greenlets that stand in for threads see the same running loop.
_uses = weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, list[tuple[int, str | None]]]()


@contextlib.contextmanager
def driving(run: str | None) -> Iterator[None]:
    """Notes that the running loop drives `run`, or with `None` that it has a worker."""
    uses = _uses.setdefault(asyncio.get_running_loop(), [])
    uses.append(use := (threading.get_ident(), run))
    try:
        yield
    finally:
        uses.remove(use)


def would_stall(run: str | None = None) -> bool:
    """Whether to block here would stop a worker, or whoever drives `run`."""
    loop = asyncio._get_running_loop()
    if loop is None:
        return False
    uses, thread = _uses.get(loop, ()), threading.get_ident()
    return (thread, None) in uses or (thread, run) in uses


def refusal(what: str, twin: str) -> Invalid:
    return Invalid(f"{what} would block an event loop that is driving runs, and none of them could move; use {twin}")


class Watch:
    """Watches one blocking call of an async agent, and stops the run if the call does not let go of the loop."""

    def __init__(self, drive: Drive) -> None:
        self._drive, self._looks, self._looks_at_a_wait = drive, 0, 0

    @classmethod
    def if_needed(cls) -> "Watch | None":
        if asyncio._get_running_loop() is None or not isinstance(where := current.get(), InAgent):
            return None
        agent = where.drive.agent
        return cls(where.drive) if agent is None or inspect.iscoroutinefunction(agent) or would_stall() else None

    def look(self) -> None:
        """Call this every `LOOK_SECONDS`. Once the run is stopped, whatever the call is waiting for returns."""
        self._drive.driver.blocks_event_loop()
        try:
            waits = json.loads(self._drive.store.describe(self._drive.id, None, 0).wait())["waits"]
        except OncewardError:
            # The call is waiting for the store, and will go on when that is back.
            return
        self._looks += 1
        self._looks_at_a_wait = self._looks_at_a_wait + 1 if waits else 0
        if self._looks_at_a_wait >= _LOOKS_AT_A_WAIT or (self._looks >= _LOOKS_ON_A_WORKER and would_stall()):
            waited = f" for the {waits[-1]['kind']} {waits[-1]['name']}" if waits else ""
            self._drive.abort(
                Invalid(
                    f"run {self._drive.id} blocked its event loop while it waited{waited}, so no other task could "
                    "move; in an async agent, await the twins in onceward.aio, and define steps and effects with "
                    "async def"
                )
            )

"""Knowing which runs hold an asyncio lock or semaphore, which does not keep that itself.

A run that parks is unwound, so `async with` gives its lock back. But after a bare `await lock.acquire()` with no
`finally`, nothing does, and every later run would wait for ever.
"""

import asyncio
import contextvars
import functools
from typing import Any

from .._context import Drive, current
from .._errors import Invalid

_LOOK_SECONDS = 1.0


def holders(lock: object) -> list[Drive | None]:
    """The run of each holder, or `None` for one that is outside any run."""
    held: list[Drive | None] = vars(lock).setdefault("_onceward_holders", [])
    return held


def _current_drive() -> Drive | None:
    return None if (where := current.get()) is None else where.drive


def follow_locks(cls: Any) -> None:
    plain_acquire, plain_release = cls.acquire, cls.release

    @functools.wraps(plain_acquire)
    async def acquire(lock: Any) -> Any:
        drive = _current_drive()
        watch = _Watch(drive, lock) if drive and lock.locked() else None
        try:
            acquired = await plain_acquire(lock)
        finally:
            if watch:
                watch.next.cancel()
        holders(lock).append(drive)
        return acquired

    @functools.wraps(plain_release)
    def release(lock: Any) -> None:
        plain_release(lock)
        if held := holders(lock):
            drive = _current_drive()
            held.remove(drive if drive in held else held[0])

    cls.acquire, cls.release = acquire, release


class _Watch:
    """Stops a run that waits for a lock which nobody is left to release."""

    def __init__(self, drive: Drive, lock: object) -> None:
        self._drive, self._lock = drive, lock
        self._look_later()

    def _look_later(self) -> None:
        self.next = contextvars.Context().run(asyncio.get_running_loop().call_later, _LOOK_SECONDS, self._look)

    def _look(self) -> None:
        held = holders(self._lock)
        gone = [it for it in held if it and it.was_unwound and not (it.group.tasks or it.group.timers)]
        if not gone or len(gone) < len(held):
            self._look_later()
            return
        self._drive.abort(
            Invalid(
                f"run {self._drive.id} waits for a {type(self._lock).__name__} that run {gone[0].id} did not release "
                "when it went to wait or was stopped; take it with `async with`, or release it in a `finally`"
            )
        )

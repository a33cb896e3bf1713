"""Telling what a suspended task waits for."""

import asyncio
import enum
import gc
import types
from collections.abc import Collection
from typing import Any

from .._context import Drive
from .._groups import Member
from .._outside import package_of
from .code import frames_of, is_own, module_of
from .locks import holders
from .timers import Timer

# These wait on the store or on other runs, and nothing of that is recorded.
_UNRECORDED = frozenset(f"onceward.{name}" for name in ("_running", "_feeds", "_records", "_run", "_runtime"))
_TASK_GROUPS = frozenset(["asyncio.taskgroups", "anyio._backends._asyncio"])


class For(enum.Enum):
    NOTHING = "it is ready to go on"
    DRIVER = "a call, or the driver's word about a map or a loop"
    TIMER = "a timer that the driver has"
    SIBLING = "another task of the run"
    SHARED = "a queue or an event that code outside the run can reach"
    OUTSIDE = "something that is not recorded, or that there is no telling"


def waits_for(drive: Drive, task: "asyncio.Task[Any]", bystanders: Collection[object] | None = None) -> For:
    """With `bystanders`, those tasks and libraries' timers count as outside, and so does whatever they could end."""
    if task in drive.group.calls:
        return For.DRIVER
    future, frames = getattr(task, "_fut_waiter", None), frames_of(task.get_coro())
    if future is None or future.done():
        return For.NOTHING
    if not frames:
        return For.OUTSIDE
    if future in drive.group.futures_in_calls():
        return For.DRIVER
    modules = [module_of(frame) for frame in frames]
    module, function, variables = modules[-1], frames[-1].f_code.co_name, frames[-1].f_locals
    if module == "onceward._modes" and function in ("wait", "settle"):
        return For.NOTHING if function == "settle" else For.DRIVER if _UNRECORDED.isdisjoint(modules) else For.OUTSIDE
    if module == "onceward._map" and (item := drive.group.tasks.get(task, Member()).unit) and not item.bound:
        # The item is a plain function, and its thread is the item's guest for the length of each call.
        return For.DRIVER if item.guests else For.OUTSIDE
    if timer := timer_of(frames):
        return For.TIMER if timer.is_handed_over else For.OUTSIDE
    caller = next((it for it in reversed(modules) if package_of(it) not in ("asyncio", "contextlib")), "onceward")
    if bystanders is not None and not (is_own(drive, caller) or package_of(caller) == "onceward"):
        return For.OUTSIDE
    if module in ("asyncio.locks", "asyncio.queues"):
        is_sibling = _is_own_primitive(drive, variables["self"]) and (bystanders is None or function == "acquire")
        if not is_sibling and function != "acquire":
            return For.SHARED
    elif module == "asyncio.tasks" and function in ("_wait", "wait_for", "_cancel_and_wait"):
        is_sibling = all(_is_own_future(drive, it, bystanders) for it in variables.get("fs") or [variables["fut"]])
    else:
        is_sibling = (
            module == "onceward._tasks.ending"
            or (module in _TASK_GROUPS and function == "__aexit__" and not bystanders)
            or _is_own_future(drive, future, bystanders)
        )
    return For.SIBLING if is_sibling else For.OUTSIDE


def timer_of(frames: list[types.FrameType]) -> Timer | None:
    """The agent's timer that these frames sleep on."""
    if not frames or frames[-1].f_code is not asyncio.sleep.__code__:
        return None
    return next((it for it in frames[-1].f_locals.values() if isinstance(it, Timer)), None)


def _is_own_future(drive: Drive, future: Any, bystanders: Collection[object] | None) -> bool:
    if future.done() or future in drive.group.tasks:
        return future not in (bystanders or ())
    parts = getattr(future, "_children", None)
    # The future of `asyncio.shield` shows the one that it stands for only in its callback.
    for callback, _ in getattr(future, "_callbacks", None) or ():
        if getattr(callback, "__qualname__", "").startswith("shield.<locals>._outer"):
            parts = [it for it in gc.get_referents(*callback.__closure__) if asyncio.isfuture(it)]
    return bool(parts) and all(_is_own_future(drive, it, bystanders) for it in parts or ())


def _is_own_primitive(drive: Drive, primitive: object) -> bool:
    """Whether only the run itself could free this lock, set this event or fill this queue."""
    if isinstance(primitive, asyncio.Lock | asyncio.Semaphore) and (held := holders(primitive)):
        return all(it is drive for it in held)
    return drive.outside.variable_of(primitive) is None

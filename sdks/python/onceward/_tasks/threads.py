"""Telling whether the threads of a blocking agent or graph can still move, from where each of them stands.

A thread stands still if it is in a call, or waits with no timeout for threads that stand still. Anything else that it
waits for may end by itself.
"""

import sys
import types
from collections.abc import Iterator
from typing import Any

from .._context import Drive
from .code import module_of

_POOL = "concurrent.futures.thread"
_FUTURES = "concurrent.futures._base"


def are_still(drive: Drive) -> bool:
    group, stacks = drive.group, {thread: list(_outwards(top)) for thread, top in sys._current_frames().items()}
    workers = {thread: it for thread, frames in stacks.items() if (it := _variables(frames, _POOL, "_worker"))}
    running = {thread: _variables(stacks[thread], _POOL, "run") for thread in workers}
    jobs = {getattr(it.get("self"), "future", None): thread for thread, it in running.items() if it}
    ours: set[Any] = {*group.guests, *group.threads}
    # A pool's other jobs may have been given the run's context too, and not have made a call yet.
    pools = [workers[thread]["work_queue"] for thread in ours if thread in workers]
    ours |= {thread for thread in jobs.values() if workers[thread]["work_queue"] in pools}

    def is_still(thread: object, waiters: tuple[object, ...] = ()) -> bool:
        if thread in group.calls:
            return True
        if not isinstance(thread, int) or thread not in stacks or thread in waiters:
            return False
        awaited = _awaited(stacks[thread], jobs)
        return awaited is not None and all(is_still(it, (*waiters, thread)) for it in awaited)

    # Any thread may be about to call a function from `bind` that something holds, unless that is running already.
    bound = [_variables(stacks.get(thread, []), "onceward._threads", "bound") for thread in ours]
    if len({it["in_the_run"] for it in bound if it}) < len(group.bound):
        return False
    return all(map(is_still, {group.runner, *ours}))


def _awaited(frames: list[types.FrameType], jobs: dict[Any, int]) -> list[int | None] | None:
    """The threads that a stack waits for. It is `None` if the stack is running, or waits for something else."""
    if [module_of(it) for it in frames[:3]] == ["onceward._modes", "onceward._modes", "onceward._items"]:
        # It runs a map or a race, whose threads are looked at by themselves.
        return []
    depth = next((n for n, it in enumerate(frames) if module_of(it) != "threading" or it.f_code.co_name == "join"), 0)
    place, variables = (module_of(frames[depth]), frames[depth].f_code.co_name), frames[depth].f_locals
    if variables.get("timeout") is not None or (place[0] == _FUTURES and _is_woken(variables.get("waiter"))):
        return None
    if place == ("threading", "join"):
        return [variables["self"].ident]
    if place in [(_FUTURES, "result"), (_FUTURES, "exception")]:
        return [jobs.get(variables["self"])]
    if place in [(_FUTURES, "wait"), (_FUTURES, "as_completed")]:
        return [jobs.get(it) for it in list(variables["fs"]) if not it.done()] or None
    return None


def _is_woken(waiter: Any) -> bool:
    return waiter is not None and waiter.event.is_set()


def _outwards(frame: types.FrameType | None) -> Iterator[types.FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _variables(frames: list[types.FrameType], module: str, function: str) -> dict[str, Any] | None:
    return next((it.f_locals for it in frames if it.f_code.co_name == function and module_of(it) == module), None)

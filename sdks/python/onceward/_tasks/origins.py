"""Telling whether a timer or a task is the agent's own or a library's, and naming it the same in every execution.

A timer is named for the function that set it and for its task, as in "the second `fetch` that `crawl` started". So if
ten tasks each call `wait_for`, each finds its own timer on a replay, in whatever order they get there.
"""

import contextlib
import threading
import types
import zlib
from collections.abc import Iterator

from .._context import InAgent
from .._groups import Member, runner
from .._outside import package_of
from .code import is_own, module_of

# These only set a timer or start a task for their caller.
_THIN_MODULES = frozenset(["asyncio.runners", "asyncio.taskgroups", "asyncio.tasks", "asyncio.timeouts", "contextlib"])
_THIN_PACKAGES = frozenset(["anyio", "async_timeout", "uvloop"])
# These await what the agent gave them, as in `first(asyncio.sleep(1), …)`.
_AWAITING_FOR_THE_AGENT = frozenset(["onceward._first", "onceward._items", "onceward._map", "onceward._threads"])

_starting = threading.local()


@contextlib.contextmanager
def starting(member: Member) -> Iterator[None]:
    """Notes the task that is being made. An eager one begins before it is in its group."""
    before, _starting.member = getattr(_starting, "member", None), member
    try:
        yield
    finally:
        _starting.member = before


def origin_of(here: InAgent, caller: types.FrameType) -> str | None:
    return _origin(here, _current_member(here), _frames_in_task(caller))


def origin_of_timer(here: InAgent, caller: types.FrameType) -> str | None:
    member, origin = _current_member(here), origin_of(here, caller)
    if origin and _is_thin(caller) and caller.f_code.co_name == "sleep":
        # If a deploy puts a timeout in its place, that must not take this record and fire at once.
        origin += " pause"
    if origin and member and member.group is here.group and member.path:
        return f"{origin} {zlib.crc32(member.path.encode()):08x}"
    return origin


def new_member(here: InAgent, coroutine: object, caller: types.FrameType) -> Member:
    parent = _current_member(here)
    member = Member(origin_of(here, caller), parent, here.group)
    # A resume skips turns and items, so each of those counts its tasks afresh.
    started = here.group.started
    if parent and parent.group is here.group:
        member.path, started = parent.path, parent.started
    name = str(getattr(coroutine, "__name__", ""))
    for frame in _frames_in_task(caller):
        if not _is_thin(frame):
            break
        if frame.f_code.co_name == "wait_for":
            # Only before Python 3.12 is this a task of its own.
            name = ""
        elif frame.f_code.co_name == "as_completed" and isinstance(given := frame.f_locals.get("fs"), list | tuple):
            # It starts them in the order of a set, which differs between executions.
            name += f"[{given.index(coroutine)}]" if coroutine in given else ""
    if name and member.origin:
        started[name] = started.get(name, 0) + 1
        member.path += f"/{name} {started[name]}"
    else:
        # A library starts its tasks in no dependable order, so they count as the task that called it.
        member.started = started
    return member


def _current_member(here: InAgent) -> Member | None:
    task = runner()
    return None if isinstance(task, int) else here.drive.group.tasks.get(task) or getattr(_starting, "member", None)


def _frames_in_task(frame: types.FrameType | None) -> Iterator[types.FrameType]:
    task = runner()
    top = None if isinstance(task, int) else getattr(task.get_coro(), "cr_frame", None)
    while frame is not None:
        yield frame
        frame = None if frame is top else frame.f_back


def _is_thin(frame: types.FrameType) -> bool:
    module = module_of(frame)
    return (
        module in _THIN_MODULES or package_of(module) in _THIN_PACKAGES or frame.f_code.co_name == "run_until_complete"
    )


def _origin(here: InAgent, member: Member | None, frames: Iterator[types.FrameType]) -> str | None:
    """The name of the agent's own function for which these frames act, or `None` if they act for a library."""
    # Comprehensions are passed over, as from Python 3.12 they have no frames.
    frame = next((it for it in frames if not _is_thin(it) and not it.f_code.co_name.endswith("comp>")), None)
    if frame is None:
        # The whole task is something like `asyncio.sleep(1)`, so it acts for whoever started it.
        return member.origin if member else None
    if module_of(frame) in _AWAITING_FOR_THE_AGENT:
        return "onceward"
    return frame.f_code.co_name if is_own(here.drive, module_of(frame)) else None

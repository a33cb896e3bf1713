"""What an agent has started besides its own line of code: tasks, threads and timers.

This is only the bookkeeping. `_tasks` fills it in, and draws the conclusions.
"""

import asyncio
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from ._native import Call

Runner: TypeAlias = "asyncio.Task[Any] | int"
"""Whatever runs code: a task, or else a thread by its number."""


def runner() -> Runner:
    loop = asyncio._get_running_loop()
    return (loop and asyncio.current_task(loop)) or threading.get_ident()


@dataclass(eq=False)
class Member:
    """What is known of one task."""

    # The function of the agent's own code that started it, or `None` if a library did.
    origin: str | None = None
    parent: "Member | None" = None
    # Where it was started, and what tells it from the other tasks there in every execution, however they are timed.
    group: "Group | None" = None
    path: str = ""
    started: dict[str, int] = field(default_factory=dict)
    # The group of the item or branch that it runs, if it runs one.
    unit: "Group | None" = None
    # Whether `asyncio.wait` has returned without it, and it has not ended since.
    has_lost: bool = False
    # Whether something like `asyncio.wait` has awaited it, which does not take its error.
    is_awaited: bool = False
    # Whether it, or a task that it started, has made an effect.
    has_acted: bool = False
    # How often it has slept since the code that started it ended.
    pauses: int = 0
    # Whether it has called a step or an effect since then.
    has_called: bool = False
    # Whether it was left running when the run parked or stopped.
    has_outlived_run: bool = False

    def and_parents(self) -> Iterator["Member"]:
        member: Member | None = self
        while member is not None:
            yield member
            member = member.parent

    def is_loser(self) -> bool:
        return any(member.has_lost for member in self.and_parents())


class Group:
    """What was started inside an agent, a turn, an item or a branch. A group includes those inside it."""

    def __init__(self, outer: "Group | None" = None) -> None:
        self.outer, self.runner = outer, runner()
        self.tasks: dict[asyncio.Task[Any], Member] = {}
        # How many tasks of each kind its own code has started.
        self.started: dict[str, int] = {}
        self.timers: set[asyncio.TimerHandle] = set()
        # The tasks and gathers that its own code has started, for as long as something holds them.
        self.watched: dict[weakref.ref[Any], Member] = {}
        # Other threads and tasks that are in one of its calls or bound functions, once for each.
        self.guests: list[Runner] = []
        # The functions from `bind` that something still holds, each with whether it has been called.
        self.bound: dict[weakref.ref[Any], list[bool]] = {}
        # The calls that have been made since its own code ended, or `None` until that has.
        self.late_calls: int | None = None
        self.has_returned = False

    def and_outer(self) -> Iterator["Group"]:
        group: Group | None = self
        while group is not None:
            yield group
            group = group.outer

    def add_task(self, task: "asyncio.Task[Any]", member: Member) -> None:
        for group in self.and_outer():
            group.tasks[task] = member
            task.add_done_callback(group.tasks.pop)

    def add_bound(self, function: object, is_called: list[bool]) -> None:
        for group in self.and_outer():
            group.bound[weakref.ref(function, group.bound.pop)] = is_called

    def add_guest(self, guest: Runner) -> Callable[[], None]:
        """Returns the function that takes it out again."""
        lists = [group.guests for group in self.and_outer()]
        for guests in lists:
            guests.append(guest)

        def leave() -> None:
            for guests in lists:
                if guest in guests:
                    guests.remove(guest)

        return leave

    def detach(self) -> None:
        """Its code was cancelled, so the groups round it no longer wait for its threads."""
        for group in list(self.and_outer())[1:]:
            for guest in list(self.guests):
                if guest in group.guests:
                    group.guests.remove(guest)
        self.outer = None


class Everything(Group):
    """The group of the agent itself, with what is known only of the run as a whole."""

    def __init__(self) -> None:
        super().__init__()
        # Who is in a call, and its kind: "question", "signal", "timer", "child", or "work" for all that do something.
        self.calls: dict[Runner, str] = {}
        self.calls_made = 0
        # Those of the calls that wait for somebody: questions, approvals and signals.
        self.questions: dict[Runner, Call] = {}
        # For each origin of timers, `calls_made` when one last fired, and how many have fired with no call between.
        self.fired: dict[str, tuple[int, int]] = {}
        # The threads of its items and branches.
        self.threads: set[Runner] = set()
        # The threads that run its functions for an event loop, each with the future that the loop has for it.
        self.jobs: dict[Runner, list[asyncio.Future[Any]]] = {}
        # What is pending and will not be recorded: libraries' timers with their times, and those futures.
        self.plain_timers = weakref.WeakKeyDictionary[asyncio.Handle, float]()
        self.futures: set[asyncio.Future[Any]] = set()

    def note_call(self, group: Group, who: Runner, kind: str) -> None:
        self.calls[who] = kind
        self.calls_made += 1
        if group.outer is not None or group.late_calls is not None:
            for it in group.and_outer():
                if it.late_calls is not None:
                    it.late_calls += 1
                    if kind == "work" and isinstance(who, asyncio.Task):
                        self.tasks.get(who, Member()).has_called = True
        if kind == "timer":
            self.note_pause(group, who)

    def futures_in_calls(self) -> set["asyncio.Future[Any]"]:
        """The futures of the jobs whose threads are in a call."""
        return {future for thread, futures in list(self.jobs.items()) if thread in self.calls for future in futures}

    def repeats(self, origin: str) -> int:
        calls_made, count = self.fired.get(origin, (0, 0))
        return count if calls_made == self.calls_made else 0

    def note_effect(self) -> None:
        if isinstance(who := runner(), asyncio.Task):
            for member in self.tasks.get(who, Member()).and_parents():
                member.has_acted = True

    def note_pause(self, group: Group, who: Runner) -> None:
        if isinstance(who, asyncio.Task) and any(it.late_calls is not None for it in group.and_outer()):
            self.tasks.get(who, Member()).pauses += 1

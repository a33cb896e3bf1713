"""Where in a run the current thread or task is."""

import asyncio
import contextlib
import contextvars
import functools
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn, Protocol, TypeVar

from ._errors import Invalid, Stopped
from ._groups import Everything, Group, runner
from ._native import Call, Driver, Execution, Message, Place, Policy, Store, Value
from ._options import text
from ._outside import Outside, Unit
from ._readers import Readers, find_readers

T = TypeVar("T")

# After this many refusals a late caller is unwound, as it may be a loop that catches every error and never pauses.
_MOST_LATE_CALLS = 1000

_BIND = "give a shared thread, pool or task each function through onceward.bind"


class Probe(Protocol):
    """A test harness's view of steps and effects."""

    def executing(self, name: str, args: dict[str, Any], is_builtin: bool) -> Callable[..., Any] | None:
        """Notes an execution, and returns the stub for it if there is one."""

    def crash(self, name: str, recorded: bool) -> BaseException | None:
        """The error with which the run dies now that `name` has executed, if it does."""


class Answering(Protocol):
    """An event loop, or else a thread, that tells the driver whether the agent is idle."""

    stop: Callable[[], object]

    @property
    def loop(self) -> asyncio.AbstractEventLoop | None: ...


@dataclass(frozen=True)
class Given:
    """The arguments that an agent, a step or an effect was called with, by name."""

    ignored: Mapping[str, object] = field(default_factory=dict)
    recorded: Mapping[str, object] = field(default_factory=dict)

    @classmethod
    def split(cls, arguments: Mapping[str, Any], ignored: Collection[str], keywords: str | None) -> "Given":
        """`keywords` names the `**` parameter, if there is one."""
        named = dict(arguments)
        if keywords is not None and keywords not in ignored:
            named |= named.pop(keywords, {})
        return cls(
            {name: it for name, it in named.items() if name in ignored},
            {name: it for name, it in named.items() if name not in ignored},
        )


@dataclass(eq=False)
class Drive:
    """One process's lease on one run."""

    store: Store
    id: str
    driver: Driver
    probe: Probe | None
    # Has whoever runs this by its id drive its children too, among them those of the agent that is given.
    drive_descendants: Callable[[Any], None] = lambda agent: None
    introduce: Callable[[Any], None] = lambda agent: None
    abandoned: Callable[[], bool] = lambda: False
    fatal: BaseException | None = None
    # The agent's function and its arguments, once it has been called.
    agent: Callable[..., Any] | None = None
    given: Given = field(default_factory=Given)
    # Set once the run has ended or parked, and this process has let go of it.
    is_over: bool = False
    late_calls: int = 0
    # The agent, and those that it has spawned, which must not be mistaken for each other.
    met: dict[object, list[Any]] = field(default_factory=dict)
    # For each step and effect, the copies of the large collections that it was last given under `ignore=`.
    tables: dict[str, dict[object, Any]] = field(default_factory=dict)
    # For each captured variable, how much of the cost of its last comparison is still to be made up for.
    debts: Counter[str] = field(default_factory=Counter)
    # What the process was last found to hold, when one of those variables had changed.
    last_search: Outside | None = None
    # What tools have changed in each framework's context, by the context's id. Their `Backlog` is here too.
    contexts: dict[int, Any] = field(default_factory=dict)
    # In a graph, the name of the task that is running.
    task: Callable[[], str] = lambda: ""
    # In a conversation, the message of the present turn, and how to read one.
    turn: tuple[Message, Callable[[Value], Any]] | None = None
    # Each may stop the run, before the agent's next call or its end.
    checks: list[Callable[[], None]] = field(default_factory=list)
    group: Everything = field(default_factory=Everything)
    answering: Answering | None = None
    # Whether the driver has been told that the agent runs on one thread.
    is_sequential: bool = False
    # Set if the agent was stopped half way, as it is when the run parks.
    was_unwound: bool = False

    @functools.cached_property
    def outside(self) -> Outside:
        """What the agent can reach that others may reach too."""
        return Outside(self.agent, self.given.ignored)

    @functools.cached_property
    def readers(self) -> Callable[..., Readers]:
        """For the functions that this run makes. A cache of the process's would keep their variables alive."""
        return functools.cache(find_readers)

    def note_concurrency(self) -> None:
        if self.is_sequential:
            self.is_sequential = False
            self.driver.sequential(False)

    def check(self) -> None:
        for check in self.checks:
            check()

    def abort(self, error: BaseException) -> None:
        """Stops the run with an error for its caller, which the agent cannot catch."""
        self.fatal = self.fatal or error
        self.driver.stop()

    def too_late(self, message: str) -> BaseException:
        """The error for a call that comes too late: after its place in the run has ended, or a task has failed."""
        self.late_calls += 1
        return Invalid(message) if self.late_calls <= _MOST_LATE_CALLS else Stopped()

    def cancel(self, call: Call) -> None:
        """Records that the agent gave up on `call`, unless it is the whole run that is being cancelled."""
        if self.abandoned():
            self.driver.stop()
        call.cancel()


@dataclass(frozen=True)
class InAgent:
    drive: Drive
    place: Place
    unit: Unit | None = None
    unit_group: Group | None = None

    @property
    def group(self) -> Group:
        return self.unit_group or self.drive.group

    def open(self, policy: Policy, name: str, args: Value, ordered: bool) -> Call:
        self.check(name)
        return self.drive.driver.call(self.place, policy, name, args, ordered)

    def check(self, name: str) -> None:
        """May stop the run before a call."""
        self.drive.check()
        if self.unit_group and self.unit_group.has_returned:
            # An error for the caller alone could be lost, as nobody may be waiting for that task.
            refuse(f"{name} outlived the turn or item that called it; await or cancel it before that returns")


class making:
    """Notes that the current task or thread is in `call`, and records it if the agent cancels that."""

    def __init__(self, here: InAgent, call: Call, kind: str = "work", *, needs_approval: bool = False) -> None:
        self._here, self._call, self._kind = here, call, kind
        self._asks = needs_approval or kind in ("question", "signal")

    def __enter__(self) -> None:
        drive, group, who = self._here.drive, self._here.group, runner()
        self._runner, self._leave = who, None
        drive.group.note_call(group, who, self._kind)
        if self._asks:
            drive.group.questions[who] = self._call
        if who != group.runner and who not in group.tasks:
            drive.note_concurrency()
            self._leave = group.add_guest(who)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._here.drive.group.calls.pop(self._runner, None)
        self._here.drive.group.questions.pop(self._runner, None)
        if self._leave:
            self._leave()
        if kind is not None and issubclass(kind, asyncio.CancelledError):
            self._here.drive.cancel(self._call)


@dataclass(slots=True)
class InCall:
    """Inside the function of a step or an effect. Only an effect has a key, and a lookup has no execution."""

    drive: Drive
    name: str
    key: str | None
    execution: Execution | None = None
    has_ended: bool = False
    # For each key of memory, after the parts of its namespace, how many writes were updates and how many were not.
    memory_writes: dict[tuple[str, ...], Counter[bool]] = field(default_factory=dict)

    def check(self, name: str) -> None:
        """A task keeps the context in which it was made, so one that is shared may be working for another run now."""
        if self.has_ended:
            raise self.drive.too_late(
                f"{name} was called from a thread or a task that was started inside {self.name}, in run "
                f"{self.drive.id}, and that call has ended; {_BIND}"
            )


current: contextvars.ContextVar[InAgent | InCall | None] = contextvars.ContextVar("onceward", default=None)


@contextlib.contextmanager
def setting(variable: contextvars.ContextVar[T], value: T) -> Iterator[T]:
    token = variable.set(value)
    try:
        yield value
    finally:
        # A coroutine that is collected unfinished is unwound in somebody else's context.
        with contextlib.suppress(ValueError):
            variable.reset(token)


class at:
    """Moves the current thread or task somewhere for a while."""

    def __init__(self, where: InAgent | InCall | None) -> None:
        self._where = where

    def __enter__(self) -> None:
        self._token = current.set(self._where)

    def __exit__(self, *_: object) -> None:
        # A coroutine that is collected unfinished is unwound in somebody else's context.
        try:
            current.reset(self._token)
        except ValueError:
            return


def in_agent(name: str) -> InAgent:
    """Where `name` is being called from, which must be an agent's own code."""
    where = current.get()
    if where is None:
        raise Invalid(
            f"{name} was called outside a run, where it would not be durable; call it from an agent that a Runtime "
            "runs, and give a thread its function through onceward.bind"
        )
    if isinstance(where, InCall):
        where.check(name)
        raise Invalid(f"{name} was called inside {where.name}, where it cannot be recorded; call it from the agent")
    if where.drive.is_over:
        raise where.drive.too_late(
            f"{name} was called from a thread or a task that was started in run {where.drive.id}, which has since "
            f"ended or gone to wait; have the agent wait for its tasks, and {_BIND}"
        )
    return where


def refuse(why: str) -> NoReturn:
    """Stops the run with `Invalid`, in a way that neither the agent nor a framework can take for a call's failure."""
    if (where := current.get()) is None or where.drive.is_over:
        raise Invalid(why)
    where.drive.abort(Invalid(why))
    raise Stopped


def refuse_in_agent(method: str, remedy: str) -> None:
    """Stops the run if `method`, which is not recorded, is being called from an agent's own code."""
    if isinstance(where := current.get(), InAgent) and not where.drive.is_over:
        why = f"{method} was called in an agent's own code, where each replay would repeat it; {remedy}"
        # An agent that caught the error would go on as if it had been done.
        where.drive.abort(Invalid(why))
        raise Stopped


def is_in_call(name: str) -> bool:
    """Whether `name` is being called from inside a step or an effect, where a step is a plain call."""
    where = current.get()
    if isinstance(where, InCall):
        where.check(name)
        return True
    return False


@contextlib.contextmanager
def scope(name: str) -> Iterator[None]:
    """Counts the calls in a `with` block apart from all others.

    Identical calls are told apart by their order. Threads, and tasks that await unrecorded things, have no dependable
    order, so each needs a scope of its own in order to make them.
    """
    where = current.get()
    if not isinstance(where, InCall):
        here = in_agent("scope")
        where = InAgent(here.drive, here.place.scope(text("a scope's name", name)), here.unit, here.unit_group)
    with at(where):
        yield


def effect_key() -> str:
    """The current effect's random key, which is the same on every attempt. Send it as the idempotency key."""
    where = current.get()
    if not isinstance(where, InCall) or where.key is None:
        raise Invalid("effect_key() was called outside an effect")
    where.check("effect_key()")
    return where.key

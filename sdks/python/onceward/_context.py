"""Where in a run the current thread or task is."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ParamSpec, Protocol, TypeVar, cast

from ._errors import Invalid
from ._modes import is_async
from ._native import Call, Driver, Execution, Place, Policy, Store, Value
from ._options import text

P = ParamSpec("P")
T = TypeVar("T")


class Probe(Protocol):
    """A test harness's view of steps and effects."""

    def executing(self, name: str, args: dict[str, Any]) -> Callable[..., Any] | None:
        """Notes an execution, and returns the stub for it if there is one."""

    def crash(self, name: str, recorded: bool) -> BaseException | None:
        """The error with which the run dies now that `name` has executed, if it does."""


@dataclass
class Drive:
    """One process's hold on one run."""

    store: Store
    id: str
    driver: Driver
    probe: Probe | None
    # Has whoever runs this by its id drive its children too, among them those of the agent that is given.
    muster: Callable[[Any], None] = lambda agent: None
    introduce: Callable[[Any], None] = lambda agent: None
    abandoned: Callable[[], bool] = lambda: False
    fatal: BaseException | None = None

    def abort(self, error: BaseException) -> None:
        """Stops the run with an error for its caller, which the agent cannot catch."""
        self.fatal = self.fatal or error
        self.driver.stop()

    def cancel(self, call: Call) -> None:
        """Records that the agent gave up on `call`, unless it is the whole run that is being cancelled."""
        if self.abandoned():
            self.driver.stop()
        call.cancel()


@dataclass(frozen=True)
class InAgent:
    drive: Drive
    place: Place

    def open(self, policy: Policy, name: str, args: Value, ordered: bool) -> Call:
        return self.drive.driver.call(self.place, policy, name, args, ordered)


@dataclass(slots=True)
class InCall:
    """Inside the function of a step or an effect. Only an effect has a key, and a lookup has no execution."""

    drive: Drive
    name: str
    key: str | None
    execution: Execution | None = None


current: contextvars.ContextVar[InAgent | InCall | None] = contextvars.ContextVar("onceward", default=None)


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
        raise Invalid(f"{name} was called inside {where.name}, where it cannot be recorded; call it from the agent")
    return where


@contextlib.contextmanager
def scope(name: str) -> Iterator[None]:
    """Counts the calls in a `with` block apart from all others.

    Identical calls are told apart by their order. Threads, and tasks that await unrecorded things, have no dependable
    order, so each needs a scope of its own in order to make them.
    """
    where = current.get()
    if not isinstance(where, InCall):
        here = in_agent("scope")
        where = InAgent(here.drive, here.place.scope(text("a scope's name", name)))
    with at(where):
        yield


def bind(function: Callable[P, T]) -> Callable[P, T]:
    """Lets `function` make calls in the current run, from whichever thread it is called on."""
    where = current.get() or in_agent("bind")

    def bound(*args: Any, **kwargs: Any) -> Any:
        with at(where):
            return function(*args, **kwargs)

    async def bound_async(*args: Any, **kwargs: Any) -> Any:
        with at(where):
            return await cast(Any, function(*args, **kwargs))

    return cast(Callable[P, T], functools.wraps(function)(bound_async if is_async(function) else bound))


def effect_key() -> str:
    """The current effect's random key, which is the same on every attempt. Send it as the idempotency key."""
    where = current.get()
    if not isinstance(where, InCall) or where.key is None:
        raise Invalid("effect_key() was called outside an effect")
    return where.key

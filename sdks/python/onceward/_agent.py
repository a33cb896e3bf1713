"""Agents."""

import contextlib
import copy
import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any, Generic, ParamSpec, Protocol, TypeVar, overload

from ._arguments import Parameters
from ._context import in_agent
from ._costs import Budget, written
from ._errors import Invalid
from ._modes import is_async
from ._native import Store, Task
from ._options import name_of, text
from ._values import Hints

P = ParamSpec("P")
T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


# The last agent that was defined under each name, by which `run` finds children and the targets of hand-offs.
known: "weakref.WeakValueDictionary[str, Agent[..., Any]]" = weakref.WeakValueDictionary()


class Agent(Generic[P, T_co]):
    """A function that a `Runtime` can run. Called from another agent, it is a plain part of that agent's run."""

    def __init__(self, function: Callable[P, T_co], name: str | None, ignore: str | Iterable[str]) -> None:
        functools.update_wrapper(self, function)
        self.name = name_of(function, name)
        self._function: Callable[..., Any] = function
        self._parameters = Parameters(function, self.name, ignore)
        self._is_async = is_async(function)
        self._returns = Hints.of(function)
        self._queue: str | None = None
        self._budget: Budget | None = None
        known[self.name] = self

    def options(self, *, queue: str | None = None, budget: Budget | None = None) -> "Agent[P, T_co]":
        """The same agent, with other settings for its runs.

        Args:
            queue: Where they wait for a worker. A worker that is given this agent takes them from there.
            budget: What each of them may spend, together with its descendants.
        """
        if not isinstance(budget, Budget | None):
            raise Invalid(f"budget must be a Budget; it is {budget!r}")
        changed = copy.copy(self)
        changed._queue = self._queue if queue is None else text("a queue's name", queue)
        changed._budget = budget or self._budget
        return changed

    def _task(self, store: Store, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Task:
        """What a run of it is asked for with. Ignored arguments may be left out: its driver brings its own."""
        input = self._parameters.encode(store, self._recorded(store, args, kwargs))
        return Task(self.name, input, self._queue, written(self._budget) if self._budget else None)

    def _recorded(self, store: Store, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        if needs := self._parameters.needs():
            with contextlib.suppress(TypeError):
                given = self._parameters.signature.bind_partial(*args, **kwargs).arguments
                kwargs = kwargs | dict.fromkeys(needs - given.keys())
        return self._parameters.recorded(store, args, kwargs)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> T_co:
        in_agent(self.name)
        result: T_co = self._function(*args, **kwargs)
        return result

    def __repr__(self) -> str:
        return f"<onceward.Agent {self.name}>"


class _Decorator(Protocol):
    def __call__(self, function: Callable[P, T], /) -> Agent[P, T]: ...


@overload
def agent(function: Callable[P, T], /) -> Agent[P, T]: ...
@overload
def agent(*, name: str | None = None, ignore: str | Iterable[str] = ()) -> _Decorator: ...
def agent(
    function: Callable[..., Any] | None = None, /, *, name: str | None = None, ignore: str | Iterable[str] = ()
) -> Any:
    """Makes a function runnable by a `Runtime`. On a resume it is called again from the top, so whatever could differ
    between two executions belongs in a step or an effect.

    Args:
        name: What its runs are recorded as. By default, the function's name.
        ignore: Arguments that are neither compared nor stored, such as a client or a credential.
    """
    return (lambda function: Agent(function, name, ignore)) if function is None else Agent(function, name, ignore)

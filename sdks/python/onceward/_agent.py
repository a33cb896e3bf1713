"""Agents."""

import copy
import functools
from collections.abc import Callable, Iterable
from typing import Any, Generic, ParamSpec, Protocol, TypeVar, overload

from ._arguments import Parameters
from ._context import in_agent
from ._modes import is_async
from ._options import name_of, text
from ._values import Hints

P = ParamSpec("P")
T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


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

    def options(self, *, queue: str) -> "Agent[P, T_co]":
        """The same agent, with its runs in `queue`. A worker that is given it takes them from there."""
        changed = copy.copy(self)
        changed._queue = text("a queue's name", queue)
        return changed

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

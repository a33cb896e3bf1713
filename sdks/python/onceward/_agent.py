"""Agents."""

import contextlib
import copy
import functools
import inspect
import itertools
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, TypeVar, cast, overload

from ._arguments import Parameters
from ._context import in_agent
from ._costs import Budget, written
from ._errors import Invalid
from ._modes import is_async
from ._names import class_of, defining_class, descendants, others_than, qualified_name
from ._native import Store, Task
from ._options import name_of, text
from ._values import Default, Hints
from ._values.classes import reached

P = ParamSpec("P")
Q = ParamSpec("Q")
T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


# The agents that are defined, by name and oldest first, among which `run` finds children and the targets of hand-offs.
known: "dict[str, weakref.WeakValueDictionary[int, Agent[..., Any]]]" = {}
_serial = itertools.count()


class Agent(Generic[P, T_co]):
    """A function that a `Runtime` can run. Called from another agent, it is a plain part of that agent's run."""

    def __init__(self, function: Callable[P, T_co], name: str | None, ignore: str | Iterable[str]) -> None:
        self._descriptor: object = type(function)
        if isinstance(function, classmethod | staticmethod):
            function = function.__func__
        functools.update_wrapper(self, function)
        self.name = name_of(function, name)
        # A worker wraps `_function`, and leaves `_origin` as it was defined.
        self._origin: Callable[..., Any] = function
        self._function: Callable[..., Any] = function
        self._parameters = Parameters(function, self.name, ignore, "stored")
        # A name that is given by hand is the whole of its identity, so that the agent can move.
        self._qualified = qualified_name(function) if name is None else None
        # The `self` or `cls` of a method, once it has been bound.
        self._receiver: tuple[Any, ...] = ()
        # Why it must not drive the run that it is given.
        self._obstacle: str | None = None
        self._is_async = is_async(function)
        self._returns = Hints.of(function)
        self._queue: str | None = None
        self._budget: Budget | None = None
        known.setdefault(self.name, weakref.WeakValueDictionary())[next(_serial)] = self

    @overload
    def __get__(self, instance: None, owner: type | None = None, /) -> "Agent[..., T_co]": ...
    @overload
    def __get__(
        self: "Agent[Concatenate[Any, Q], T]", instance: object, owner: type | None = None, /
    ) -> "Agent[Q, T]": ...
    def __get__(self, instance: object, owner: type | None = None, /) -> "Agent[..., Any]":
        receiver = (owner or type(instance)) if self._descriptor is classmethod else instance
        return self._on(receiver) if self._is_method_of(receiver) else self

    def _is_method_of(self, receiver: object) -> bool:
        is_method = self._parameters.receiver in ("self", "cls") or self._descriptor is classmethod
        is_unbound = is_method and self._descriptor is not staticmethod and not self._receiver
        return is_unbound and defining_class(self._origin, class_of(receiver)) is not None

    def _on(self, receiver: object) -> "Agent[..., T_co]":
        bound: Agent[..., T_co] = copy.copy(self)
        bound._receiver = (receiver,)
        if self._qualified is not None:
            bound._qualified = qualified_name(self._origin, self._parameters.class_called_on(bound._receiver))
        return bound

    def _taking(self, args: tuple[Any, ...]) -> "tuple[Agent[..., T_co], tuple[Any, ...]]":
        """Takes `Desk.serve` with the arguments `desk, …` for `desk.serve`."""
        return (self._on(args[0]), args[1:]) if args and self._is_method_of(args[0]) else (self, args)

    def _unrecorded_receiver(self) -> tuple[Any, ...]:
        return self._receiver if self._parameters.class_called_on(self._receiver) else ()

    def _lacks_receiver(self) -> bool:
        """Whether it is a method whose `self` or `cls` neither it nor a run's record holds."""
        receiver = self._parameters.receiver
        return not self._receiver and (receiver == "cls" or (receiver == "self" and "self" in self._parameters.ignored))

    def _bound_to(self, dependencies: Mapping[str, Any]) -> "list[Agent[..., T_co]]":
        """A method that lacks its receiver, on the `self` in `dependencies` or on each class that it could have."""
        if not self._lacks_receiver():
            return []
        owner = reached(self._origin.__module__, self._origin.__qualname__.rpartition(".")[0])
        classes = descendants(owner) if self._parameters.receiver == "cls" and isinstance(owner, type) else ()
        given = [it for name, it in dependencies.items() if name == self._parameters.receiver]
        return [self._on(it) for it in (*classes, *given) if self._is_method_of(it)]

    def _needs(self) -> frozenset[str]:
        """The ignored arguments that whoever drives it must bring."""
        return self._parameters.needs() - ({self._parameters.receiver} if self._receiver else set())

    def _given(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        return self._parameters.signature.bind_partial(*self._receiver, *args, **kwargs).arguments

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
        namesakes = {
            it._qualified for it in namesakes_of(self.name) if it._qualified and it._origin is not self._origin
        }
        budget = written(self._budget) if self._budget else None
        return Task(
            self.name, input, self._queue, budget, self._qualified, others_than(self._qualified or "", namesakes)
        )

    def _recorded(self, store: Store, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        if needs := self._parameters.needs():
            with contextlib.suppress(TypeError):
                kwargs = kwargs | dict.fromkeys(needs - self._given(args, kwargs).keys())
        recorded = self._parameters.recorded(store, (*self._receiver, *args), kwargs)
        return {name: it for name, it in recorded.items() if not self._is_shared(store, name, it)}

    def _is_shared(self, store: Store, name: str, argument: object) -> bool:
        """A default that the program changes as it runs, such as a registry, is shared like a global variable."""
        is_left_out = isinstance(argument, Default) and not argument.given and name in self._parameters.omitted
        return is_left_out and self._parameters.first_seen(store, name) not in (None, argument)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> T_co:
        in_agent(self.name)
        result: T_co = self._function(*self._receiver, *args, **kwargs)
        return result

    def __repr__(self) -> str:
        return f"<onceward.Agent {self.name}>"


def namesakes_of(name: str) -> list[Agent[..., Any]]:
    # The references are copied in one go, as another thread may be defining an agent.
    agents = [it() for it in known[name].valuerefs()] if name in known else []
    return [it for it in agents if it is not None]


def as_agent(given: object, expected: str) -> Agent[..., Any]:
    """`expected` opens the error for anything that is not an agent."""
    # Since Python 3.13, `@classmethod` binds an agent as it would any other callable.
    if inspect.ismethod(given) and isinstance(unbound := cast(object, given.__func__), Agent):
        return unbound._on(given.__self__)
    if not isinstance(given, Agent):
        raise Invalid(f"{expected} {given!r}; decorate its function with @agent")
    return given


def nobody(name: str, why: str) -> Agent[..., Any]:
    """A stand-in for an agent that is not there. It makes the run wait, for the reason `why`."""
    stand_in = copy.copy(_NOBODY)
    stand_in.name, stand_in._obstacle = name, why
    return stand_in


def _nothing() -> None: ...


_NOBODY: Agent[..., None] = Agent(_nothing, "", ())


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
        name: What its runs are recorded as. By default, the function's name, with its module and class beside it.
        ignore: Arguments that are neither compared nor stored, such as a client or a credential.
    """
    return (lambda function: Agent(function, name, ignore)) if function is None else Agent(function, name, ignore)

"""Starting, awaiting and signalling other runs, and handing this one on."""

from collections.abc import Coroutine
from dataclasses import dataclass
from typing import Any, Generic, NoReturn, ParamSpec, TypeVar, cast, overload

from ._agent import Agent, as_agent, namesakes_of
from ._call import answer_of, read, unwrap
from ._context import InAgent, in_agent, making
from ._errors import Invalid
from ._modes import AWAITING, BLOCKING, Mode, complete
from ._native import Call, Outcome, Task
from ._options import text
from ._registry import check_distinct
from ._schema import Shape
from ._tasks import finish
from ._values import Default, Hints, encode

P = ParamSpec("P")
T = TypeVar("T")


@dataclass(frozen=True)
class Child(Generic[T]):
    """A run that this one has started. It is plain data, so it can be kept in a checkpoint."""

    __module__ = "onceward"

    id: str
    agent: str

    def result(self) -> T:
        """Waits for its result, or raises its error. A run that has nothing else to do parks meanwhile."""
        return cast(T, unwrap(complete(_join(BLOCKING, self.id, self.agent))))


@dataclass(frozen=True)
class AsyncChild(Generic[T]):
    """The twin of `onceward.Child`."""

    __module__ = "onceward"

    id: str
    agent: str

    async def result(self) -> T:
        return cast(T, unwrap(await _join(AWAITING, self.id, self.agent)))


@overload
def spawn(agent: Agent[P, Coroutine[Any, Any, T]], /, *args: P.args, **kwargs: P.kwargs) -> Child[T]: ...
@overload
def spawn(agent: Agent[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Child[T]: ...
def spawn(agent: Agent[Any, Any], /, *args: Any, **kwargs: Any) -> Child[Any]:
    """Starts a child, once however often this run is replayed. It runs beside this one, and shares its budgets."""
    return Child(unwrap(complete(_spawn(BLOCKING, agent, args, kwargs))), agent.name)


@overload
async def spawn_async(
    agent: Agent[P, Coroutine[Any, Any, T]], /, *args: P.args, **kwargs: P.kwargs
) -> AsyncChild[T]: ...
@overload
async def spawn_async(agent: Agent[P, T], /, *args: P.args, **kwargs: P.kwargs) -> AsyncChild[T]: ...
async def spawn_async(agent: Agent[Any, Any], /, *args: Any, **kwargs: Any) -> AsyncChild[Any]:
    """The twin of `onceward.spawn`."""
    return AsyncChild(unwrap(await _spawn(AWAITING, agent, args, kwargs)), agent.name)


def signal(run: Child[Any] | AsyncChild[Any] | str, name: str, value: object = None) -> None:
    """Sends another run a signal, once however often this run is replayed."""
    unwrap(complete(_signal(BLOCKING, run, name, value)))


async def signal_async(run: Child[Any] | AsyncChild[Any] | str, name: str, value: object = None) -> None:
    """The twin of `onceward.signal`."""
    unwrap(await _signal(AWAITING, run, name, value))


def handoff(agent: Agent[P, Any], /, *args: P.args, **kwargs: P.kwargs) -> NoReturn:
    """Passes the run to `agent`, whose result becomes the run's. The arguments must fit its annotations.

    They are a checkpoint: the calls so far are never replayed again.
    """
    complete(_hand_off(BLOCKING, agent, args, kwargs))


async def handoff_async(agent: Agent[P, Any], /, *args: P.args, **kwargs: P.kwargs) -> NoReturn:
    """The twin of `onceward.handoff`."""
    await _hand_off(AWAITING, agent, args, kwargs)


def _task(
    here: InAgent, given: Agent[Any, Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Agent[Any, Any], tuple[Any, ...], Task]:
    agent, args = as_agent(given, "expected an agent, not")._taking(args)
    task, parameters = agent._task(here.drive.store, args, kwargs), agent._parameters
    passed = {name for name, it in agent._given(args, kwargs).items() if it is not None}
    if lost := (passed & parameters.ignored) - ({parameters.receiver} if agent._receiver else set()):
        raise Invalid(f"{agent.name} ignores {min(lost)}, so it cannot be passed on; whoever drives the run gives it")
    check_distinct(here.drive.met, agent)
    return agent, args, task


async def _spawn(mode: Mode, agent: Agent[Any, Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    here = in_agent("spawn")
    agent, _, task = _task(here, agent, args, kwargs)
    here.check(agent.name)
    here.drive.drive_descendants(agent)
    return await _outcome(mode, here, here.drive.driver.spawn(here.place, task, mode.ordered), Hints())


async def _join(mode: Mode, id: str, agent: str) -> Any:
    here = in_agent("a child's result")
    here.drive.drive_descendants(None)
    spawned = here.drive.met.get(agent)
    hints = Hints.any_of([it._returns for it in spawned or namesakes_of(agent)[::-1]])
    call = here.drive.driver.join(here.place, text("a run's id", id), mode.ordered)
    return await _outcome(mode, here, call, hints, "child")


async def _signal(mode: Mode, run: Child[Any] | AsyncChild[Any] | str, name: str, value: object) -> Any:
    here, id = in_agent("signal"), text("a run's id", run.id if isinstance(run, Child | AsyncChild) else run)
    sent = encode(here.drive.store, value, "the signal")
    here.check("signal")
    call = here.drive.driver.signal(here.place, id, text("a signal's name", name), sent, mode.ordered)
    return await _outcome(mode, here, call, Hints())


async def _hand_off(mode: Mode, agent: Agent[Any, Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> NoReturn:
    here = in_agent("handoff")
    agent, args, task = _task(here, agent, args, kwargs)
    parameters = agent._parameters.signature.parameters
    for name, value in agent._recorded(here.drive.store, args, kwargs).items():
        if isinstance(value, Default):
            continue
        annotation, kind = Hints.of(agent._origin, name).annotation, parameters[name].kind
        if annotation is not Any and kind not in (kind.VAR_POSITIONAL, kind.VAR_KEYWORD):
            Shape(annotation, f"the {name} for {agent.name}").check(value)
    here.drive.introduce(agent)
    # An item or a branch does not wait for its siblings, which it is meant to cut short.
    ours = [group for group in here.group.and_outer() if group.runner == here.group.runner]
    await finish(mode, here.drive, ours[-1], "the agent")
    here.drive.check()
    await mode.wait(here.drive.driver.hand_off(task))


async def _outcome(mode: Mode, here: InAgent, call: Call, hints: Hints, kind: str = "work") -> Any:
    """Makes a call that has no function to execute."""
    try:
        with making(here, call, kind):
            outcome = await mode.wait(call.start())
            assert isinstance(outcome, Outcome)
            answer = await read(mode, call, lambda: answer_of(outcome, hints, here.drive))
            await mode.settle()
            return answer
    finally:
        call.close()

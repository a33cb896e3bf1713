"""Driving one run: calling its agent under a lease, and recording how that ended."""

import asyncio
import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any

from . import _causes, _tasks
from ._agent import Agent, as_agent
from ._call import Raise, answer_of
from ._context import Drive, Given, InAgent, Probe
from ._diverging import diverge
from ._errors import Failed, Invalid, LeaseLost, OncewardError, Stopped, Waiting
from ._groups import Member
from ._modes import AWAITING, BLOCKING, Mode, in_thread
from ._native import Failure, Outcome, Place, Store, Value, pick_agent
from ._options import text
from ._registry import check_distinct
from ._restoring import restore
from ._undo import undo_all
from ._values import Hints, Misfit, decode, encode, encode_error
from ._values.classes import writing_afresh
from ._values.secrets import Secrets


class Launch:
    """An agent that has been asked to run, with the arguments that the caller gave."""

    def __init__(
        self,
        store: Store,
        probe: Probe | None,
        id: str,
        agent: Agent[Any, Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> None:
        self.agent, self.args = as_agent(agent, "expected a run's id and then an agent, not")._taking(args)
        self.store, self.probe, self.id, self.kwargs = store, probe, text("a run's id", id), kwargs

    @classmethod
    def of(
        cls, store: Store, probe: Probe | None, id: str, agent: Agent[Any, Any], dependencies: Mapping[str, Any]
    ) -> "Launch":
        """For a run whose input is on record. The agent gets those of `dependencies` that it ignores."""
        wanted = agent._parameters.ignored - ({agent._parameters.receiver} if agent._receiver else set())
        return cls(store, probe, id, agent, (), {name: it for name, it in dependencies.items() if name in wanted})

    async def start(self, mode: Mode) -> str:
        await mode.wait(self.store.start(self.id, self.agent._task(self.store, self.args, self.kwargs)))
        return self.id

    def dependencies(self) -> dict[str, Any]:
        """The ignored arguments that the caller gave."""
        given = self.agent._given(self.args, self.kwargs)
        return {name: it for name, it in given.items() if name in self.agent._parameters.ignored}

    async def replay(self, mode: Mode) -> None:
        driver = await mode.wait(self.store.check_replay(self.id, self.agent.name))
        # The record of an unfinished run ends in a wait.
        with contextlib.suppress(Waiting):
            await self.drive(mode, Drive(self.store, self.id, driver, None))

    async def drive(self, mode: Mode, drive: Drive) -> Any:
        _tasks.follow()
        try:
            answer, ending = await self._call_agent(mode, drive)
            await mode.wait(drive.driver.finish(ending))
            return answer
        except (OncewardError, LeaseLost):
            raise
        except BaseException as interruption:
            # Asking why the driver halted raises the reason. It is `Stopped` if the interruption was the only one.
            unwound = not isinstance(interruption, KeyboardInterrupt | SystemExit) and not drive.abandoned()
            if unwound:
                drive.driver.blame(Secrets(drive.given).hide(ascii(drive.fatal or interruption)))
            _tasks.unwind(drive)
            try:
                await mode.wait(drive.driver.release())
            except (OncewardError, LeaseLost, Stopped) as reason:
                if unwound and (drive.fatal or not isinstance(reason, Stopped)):
                    raise (drive.fatal or reason) from None
            raise
        finally:
            drive.is_over = True
            _tasks.let_go(drive)

    async def _call_agent(self, mode: Mode, drive: Drive) -> tuple[Any, Value | Failure]:
        with writing_afresh():
            try:
                body = self._body(drive)
            except Misfit as misfit:
                await diverge(mode, InAgent(drive, Place()), self.agent.name, str(misfit))
            try:
                await undo_all(mode, drive)
                result = await _supervise(drive, body, self.agent._is_async) if mode.ordered else _block(drive, body)
                drive.check()
                encoded = encode(self.store, result, f"the result of {self.agent.name}")
                return decode(encoded, self.agent._returns), encoded
            except Exception as error:
                steps = _causes.failed_steps([error], drive)
                return Raise(error), encode_error(self.store, error, steps, Secrets(drive.given))

    def _body(self, drive: Drive) -> Callable[[], Any]:
        """The agent with its own copy of the input, and with the ignored arguments that the caller gave.

        Raises `Misfit` if the run is another agent's, or if its input does not fit.
        """
        agent, parameters, recorded = self.agent, self.agent._parameters, drive.driver.qualified
        if agent._obstacle is not None:
            raise Misfit(agent._obstacle)
        if pick_agent(recorded, [agent._qualified]) is None:
            raise Misfit(
                f"run {self.id} is for the agent {recorded}, not {agent._qualified}; "
                f"if that has only moved, give it name={agent.name!r}"
            )
        given = agent._given(self.args, self.kwargs)
        try:
            bound = restore(self.store, parameters, drive.driver.input(), given, is_agent=True).as_recorded()
        except Misfit as misfit:
            raise Misfit(f"the input of run {self.id} does not fit today's code: {misfit}") from None
        drive.agent, drive.given = agent._origin, Given.split(bound.arguments, parameters.ignored, parameters.keywords)
        check_distinct(drive.met, agent)
        return functools.partial(agent._function, *bound.args, **bound.kwargs)


def _block(drive: Drive, body: Callable[[], Any]) -> Any:
    drive.is_sequential = True
    drive.driver.sequential(True)
    with _tasks.inside(BLOCKING, InAgent(drive, Place()), Place()):
        return body()


async def _await(drive: Drive, body: Callable[[], Any]) -> Any:
    with _tasks.watch(drive):
        async with _tasks.inside(AWAITING, InAgent(drive, Place()), Place()):
            return await body()


async def _supervise(drive: Drive, body: Callable[[], Any], is_async: bool) -> Any:
    """Runs the agent beside this task, and unwinds it if the driver halts or this task is cancelled."""
    agent: asyncio.Future[Any]
    if is_async:
        agent = asyncio.create_task(_await(drive, body))
        drive.group.add_task(agent, Member())
    else:
        agent = asyncio.wrap_future(in_thread(lambda: _block(drive, body)))
    halted = asyncio.ensure_future(AWAITING.wait(drive.driver.halted()))
    either = asyncio.get_running_loop().create_future()
    for future in (agent, halted):
        future.add_done_callback(lambda _: None if either.done() else either.set_result(None))
    # Cancelling this task cancels `either` at once, before any of the agent's tasks can hear of it.
    drive.abandoned = either.cancelled
    try:
        await either
    finally:
        halted.cancel()
        if not agent.done():
            drive.driver.stop()
            agent.cancel()
            await asyncio.wait([agent])
        if not agent.cancelled():
            agent.exception()
    return agent.result()


def answer_of_run(id: str, outcome: Outcome, hints: Hints) -> Any:
    """The result of a run that has ended, or the error to `Raise`."""
    try:
        return answer_of(outcome, hints, None)
    except Misfit as misfit:
        if isinstance(outcome.ending, Failure):
            return Raise(Failed(f"run {id} failed with {outcome.ending.name}: {outcome.ending.message}"))
        return Raise(Invalid(f"run {id} has completed, but its result cannot be rebuilt: {misfit}"))

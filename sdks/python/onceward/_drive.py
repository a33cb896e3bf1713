"""Driving one run: calling its agent under a lease, and recording how that ended."""

import asyncio
import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any

from . import _causes
from ._agent import Agent
from ._call import Raise, answer_of
from ._context import Drive, InAgent, Probe, at
from ._errors import Failed, Invalid, LeaseLost, OncewardError, Stopped, Waiting
from ._modes import AWAITING, Mode, in_thread
from ._native import Failure, Outcome, Place, Store, Value
from ._options import text
from ._undo import undo_all
from ._values import Hints, Misfit, decode, encode, encode_error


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
        if not isinstance(agent, Agent):
            raise Invalid(f"expected a run's id and then an agent, not {agent!r}; decorate its function with @agent")
        self.store, self.probe, self.id, self.agent = store, probe, text("a run's id", id), agent
        self.args, self.kwargs = args, kwargs

    @classmethod
    def of(
        cls, store: Store, probe: Probe | None, id: str, agent: Agent[Any, Any], dependencies: Mapping[str, Any]
    ) -> "Launch":
        """For a run whose input is on record. The agent gets those of `dependencies` that it ignores."""
        return cls(
            store,
            probe,
            id,
            agent,
            (),
            {name: it for name, it in dependencies.items() if name in agent._parameters.ignored},
        )

    async def start(self, mode: Mode) -> str:
        await mode.wait(self.store.start(self.id, self.agent._task(self.store, self.args, self.kwargs)))
        return self.id

    def dependencies(self) -> dict[str, Any]:
        """The ignored arguments that the caller gave."""
        parameters = self.agent._parameters
        given = parameters.signature.bind_partial(*self.args, **self.kwargs).arguments
        return {name: it for name, it in given.items() if name in parameters.ignored}

    async def replay(self, mode: Mode) -> None:
        driver = await mode.wait(self.store.rehearse(self.id, self.agent.name))
        # The record of an unfinished run ends in a wait.
        with contextlib.suppress(Waiting):
            await self.drive(mode, Drive(self.store, self.id, driver, None))

    async def drive(self, mode: Mode, drive: Drive) -> Any:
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
                drive.driver.blame(ascii(drive.fatal or interruption))
            try:
                await mode.wait(drive.driver.release())
            except (OncewardError, LeaseLost, Stopped) as reason:
                if unwound and (drive.fatal or not isinstance(reason, Stopped)):
                    raise (drive.fatal or reason) from None
            raise

    async def _call_agent(self, mode: Mode, drive: Drive) -> tuple[Any, Value | Failure]:
        try:
            await undo_all(mode, drive)
            with at(InAgent(drive, Place())):
                body = self._body(drive.driver.input())
                result = await _supervise(drive, body, self.agent._is_async) if mode.ordered else body()
            encoded = encode(self.store, result, f"the result of {self.agent.name}")
            return decode(encoded.text, self.agent._returns), encoded
        except Exception as error:
            return Raise(error), encode_error(self.store, error, _causes.failed_steps([error], drive))

    def _body(self, input: Value) -> Callable[[], Any]:
        """The agent with its own copy of the input, and with the ignored arguments that the caller gave."""
        parameters = self.agent._parameters
        bound = parameters.restore(
            decode(input.text, Hints()), parameters.signature.bind_partial(*self.args, **self.kwargs).arguments
        )
        return functools.partial(self.agent._function, *bound.args, **bound.kwargs)


async def _supervise(drive: Drive, body: Callable[[], Any], is_async: bool) -> Any:
    """Runs the agent beside this task, and unwinds it if the driver halts or this task is cancelled."""
    agent = asyncio.ensure_future(body()) if is_async else asyncio.wrap_future(in_thread(body))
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

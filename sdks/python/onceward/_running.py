"""Running a run by its id: through its hand-offs, and with its descendants."""

import asyncio
import contextlib
import contextvars
import functools
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

from . import _greenlets, _native
from ._agent import Agent, namesakes_of
from ._context import Drive, current, in_agent
from ._drive import Launch, answer_of_run
from ._errors import Invalid, LeaseLost, Waiting
from ._modes import AWAITING, BLOCKING, Mode, complete, in_thread
from ._registry import Family
from ._worker import Dispatcher

T = TypeVar("T")

_NOT_DRIVEN: Any = object()


def block_on(agent: Agent[Any, Any], work: Callable[[Mode], Coroutine[Any, Any, T]]) -> T:
    """Does `work` for a caller that blocks, on an event loop if `agent` needs one."""
    _greenlets.keep_loops_apart()
    if not agent._is_async:
        return complete(work(BLOCKING))
    if asyncio._get_running_loop() is not None:
        raise Invalid(f"{agent.name} is async and an event loop is running; await the twin in rt.aio instead")
    return asyncio.run(work(AWAITING))


async def run(launch: Launch, mode: Mode, runner: _native.Runner | None = None) -> Any:
    """Returns the result, or an error to `Raise`. With the `runner` for a conversation's reply, it is that reply's."""
    if (outer := current.get()) and (outer.drive.store, outer.drive.id) == (launch.store, launch.id):
        raise Invalid(f"run {launch.id} was run from inside itself, and would wait for itself for ever")
    tree, answer = RunTree(launch, mode, runner), _NOT_DRIVEN
    try:
        while not isinstance(opened := await mode.wait(tree.runner.next()), _native.Outcome):
            if opened is None:
                tree.drive_descendants(None)
                continue
            with contextlib.suppress(LeaseLost, Waiting):
                answer = await tree.drive_root(opened)
        return answer_of_run(launch.id, opened, launch.agent._returns) if answer is _NOT_DRIVEN else answer
    finally:
        await tree.dismiss()


class RunTree:
    """Drives the descendants of one run. It does nothing until that has some."""

    def __init__(self, launch: Launch, mode: Mode, runner: _native.Runner | None) -> None:
        self._launch, self._mode = launch, mode
        self.runner = runner or launch.store.runner(
            launch.id, launch.agent._task(launch.store, launch.args, launch.kwargs)
        )
        self._loop = asyncio.get_running_loop() if mode.ordered else None
        self._agents = Family(launch.id, launch.agent, launch.dependencies())
        self._lock, self._is_dismissed = threading.Lock(), False
        self._running: tuple[_native.Worker, Future[None]] | None = None

    async def drive_root(self, driver: _native.Driver) -> Any:
        launch = self._launch
        if isinstance(agent := self._agents.find(driver), str):
            with contextlib.suppress(asyncio.CancelledError):
                await self._mode.wait(driver.release())
            handed = f"run {launch.id} has been handed to {driver.agent}; import that, or give it to a worker"
            raise Invalid(agent if namesakes_of(driver.agent) else handed)
        if agent is not launch.agent:
            launch = Launch.of(launch.store, launch.probe, launch.id, agent, launch.dependencies())
        drive = Drive(
            launch.store,
            launch.id,
            driver,
            launch.probe,
            drive_descendants=self.drive_descendants,
            introduce=self.introduce,
        )
        self._agents.root_is_driven(True)
        try:
            if launch.agent._is_async and not self._mode.ordered:
                return _on_a_loop(functools.partial(launch.drive, AWAITING, drive))
            return await launch.drive(self._mode, drive)
        finally:
            self._agents.root_is_driven(False)

    def introduce(self, agent: Agent[..., Any]) -> None:
        """Notes an agent that the current run spawns or is handed to, as another may be known by the same name."""
        self._agents.introduce(in_agent(agent.name).drive.id, agent)

    def drive_descendants(self, agent: Agent[..., Any] | None) -> None:
        """Any thread of the run or of a descendant may call this."""
        if agent is not None:
            self.introduce(agent)
        with self._lock:
            if self._running is None and not self._is_dismissed:
                self._start()
            if agent is not None and self._running is not None:
                self._running[0].take_also(agent.name)

    def _start(self) -> None:
        launch = self._launch
        worker = self.runner.descendants(self._agents.names())
        dispatcher = Dispatcher(
            launch.store, self._agents, launch.dependencies(), launch.probe, self.drive_descendants, logs_failures=False
        )
        # The children are no part of the call that happens to be first.
        outside = contextvars.Context()
        if self._loop is None:
            self._running = worker, outside.run(in_thread, lambda: asyncio.run(dispatcher.serve(worker)))
        else:
            self._running = worker, outside.run(asyncio.run_coroutine_threadsafe, dispatcher.serve(worker), self._loop)

    async def dismiss(self) -> None:
        with self._lock:
            self._is_dismissed = True
        if self._running is not None:
            worker, serving = self._running
            worker.stop()
            if self._loop is None:
                serving.result()
            else:
                await asyncio.shield(asyncio.wrap_future(serving))


def _on_a_loop(work: Any) -> Any:
    """A plain agent has handed its run to one that is async."""
    if asyncio._get_running_loop() is None:
        return asyncio.run(work())
    return in_thread(lambda: asyncio.run(work())).result()

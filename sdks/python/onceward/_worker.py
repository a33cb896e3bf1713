"""Workers."""

import asyncio
import contextlib
import copy
import logging
import signal
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from . import _forks, _greenlets, _native, _stalls
from ._agent import Agent
from ._call import Raise
from ._context import Drive, Probe
from ._drive import Launch
from ._errors import Cancelled, Invalid, LeaseLost, Stopped, Waiting
from ._modes import AWAITING
from ._options import Duration, count, millis, text
from ._registry import Registry

_log = logging.getLogger("onceward")
_SIGNALS = (signal.SIGTERM, signal.SIGINT)


class Framework(Protocol):
    """What drives the runs of a framework that goes on from its own checkpoints, and is not replayed."""

    agent: str
    dependencies: frozenset[str]

    @property
    def queues(self) -> Collection[str | None]: ...

    async def drive(self, driver: _native.Driver) -> None:
        """Gives the lease back before it returns or raises."""


class SelfDriven:
    """Something besides an agent that a worker can be given, such as a durable graph."""

    @classmethod
    def _for_worker(cls, store: _native.Store, given: Sequence[Any], dependencies: Mapping[str, Any]) -> Framework:
        """What drives the runs of all those of this class that a worker has been `given`."""
        raise NotImplementedError


class Worker:
    """Drives runs on the current event loop, for the length of an `async with` block. Leaving the block drains it.

    An agent that is not async gets a thread. Trouble goes to the logger `onceward`.
    """

    def __init__(
        self,
        store: _native.Store,
        driven: Sequence[Agent[..., Any] | SelfDriven],
        queues: str | Iterable[str] | None,
        concurrency: int | None,
        dependencies: Mapping[str, Any] | None,
        drain: Duration | None,
        name: str | None,
    ) -> None:
        given = dict(dependencies or {})
        agents = [it for it in driven if not isinstance(it, SelfDriven)]
        kinds = dict.fromkeys(type(it) for it in driven if isinstance(it, SelfDriven))
        frameworks = [kind._for_worker(store, [it for it in driven if type(it) is kind], given) for kind in kinds]
        registry = Registry(agents, given, [name for it in frameworks for name in it.dependencies])
        self._store = store
        self._dispatcher = Dispatcher(store, registry, given, frameworks={it.agent: it for it in frameworks})
        named = [text("a queue's name", it) for it in ([queues] if isinstance(queues, str) else queues or ())]
        takes = [(agent.name, queue) for agent in agents for queue in ([agent._queue] if queues is None else named)]
        takes += [(it.agent, queue) for it in frameworks for queue in it.queues]
        limit = None if concurrency is None else count("concurrency", concurrency)
        self._settings = takes, None if name is None else text("a worker's name", name), limit, millis("drain", drain)
        self._running: tuple[_native.Worker, asyncio.Task[None]] | None = None
        self._presence = contextlib.ExitStack()

    async def __aenter__(self) -> "Worker":
        if self._running is not None:
            raise Invalid("this worker is already at work")
        started = await AWAITING.wait(self._store.worker(*self._settings))
        self._running = started, asyncio.create_task(self._dispatcher.serve(started))
        self._presence.enter_context(_stalls.driving(None))
        return self

    async def __aexit__(self, *_: object) -> None:
        try:
            # An event loop that ends cancels its tasks in any order. `serve` must hear of that first, or the runs
            # would count as handed back in good order.
            await asyncio.sleep(0)
        finally:
            self.stop()
        try:
            await self.wait()
        finally:
            self._running = None
            self._presence.close()

    def stop(self) -> None:
        """Has it take no more runs, and hand back those that it has once their calls have finished."""
        if self._running is not None:
            self._running[0].stop()

    async def wait(self) -> None:
        """Waits until it has stopped. Raises the reason if it stopped by itself, as it does if its key is revoked."""
        if self._running is not None:
            await asyncio.shield(self._running[1])


@dataclass
class Dispatcher:
    """Drives the runs that a worker takes."""

    store: _native.Store
    agents: Registry
    dependencies: Mapping[str, Any]
    probe: Probe | None = None
    drive_descendants: Callable[[Any], None] = lambda agent: None
    logs_failures: bool = True
    frameworks: Mapping[str, Framework] = field(default_factory=dict)

    async def serve(self, started: _native.Worker) -> None:
        jobs: set[asyncio.Task[None]] = set()
        try:
            while notice := await AWAITING.wait(started.next()):
                if isinstance(notice, str):
                    _log.warning("%s", notice)
                else:
                    jobs.add(job := asyncio.create_task(self._drive(notice)))
                    job.add_done_callback(jobs.discard)
        except asyncio.CancelledError:
            # Only the end of the event loop cancels this task, and then the runs' tasks are cancelled too.
            started.desert()
            raise
        except Exception as error:
            _log.error("the worker has stopped: %s", error)
            raise
        finally:
            if jobs:
                await asyncio.wait(jobs)

    async def _drive(self, driver: _native.Driver) -> None:
        id = driver.run
        if framework := self.frameworks.get(driver.agent):
            return await self._leave_to(framework, driver)
        launch = Launch.of(self.store, self.probe, id, _contained(await self.agents.pick(driver)), self.dependencies)
        try:
            answer = await launch.drive(
                AWAITING, Drive(self.store, id, driver, self.probe, self.drive_descendants, self.drive_descendants)
            )
        except (Waiting, Cancelled, LeaseLost, Stopped, asyncio.CancelledError):
            return
        except BaseException as error:
            _log.error("run %s has stopped on this worker", id, exc_info=error)
        else:
            # A child's failure is its parent's to tell, where that is being run right here.
            if isinstance(answer, Raise) and self.logs_failures:
                _log.warning("run %s has failed", id, exc_info=answer.error)

    async def _leave_to(self, framework: Framework, driver: _native.Driver) -> None:
        try:
            await framework.drive(driver)
        except (Waiting, Cancelled, LeaseLost, Stopped, asyncio.CancelledError):
            return
        except BaseException as error:
            _log.warning("run %s has failed or stopped on this worker", driver.run, exc_info=error)


class Exited(BaseException):
    """An agent tried to end the process, which is other runs' too."""


@contextlib.contextmanager
def no_exit() -> Iterator[None]:
    try:
        yield
    except SystemExit as exit:
        raise Exited(f"the agent called sys.exit({exit.code!r})") from exit


def _contained(agent: Agent[..., Any]) -> Agent[..., Any]:
    async def awaited(*args: Any, **kwargs: Any) -> Any:
        with no_exit():
            return await agent._function(*args, **kwargs)

    contained = copy.copy(agent)
    contained._function = awaited if agent._is_async else no_exit()(agent._function)
    return contained


def work(worker: Worker) -> None:
    """Runs `worker` on an event loop of its own, until a signal comes."""
    if asyncio._get_running_loop() is not None or threading.current_thread() is not threading.main_thread():
        raise Invalid("work() needs the main thread to itself; use `async with rt.aio.worker(...)` instead")
    before = {number: signal.getsignal(number) for number in _SIGNALS}

    async def main() -> None:
        loop, signalled = asyncio.get_running_loop(), asyncio.Event()

        def stop() -> None:
            signalled.set()
            worker.stop()
            for number in _SIGNALS:
                loop.remove_signal_handler(number)
                signal.signal(number, signal.SIG_DFL)

        for number in _SIGNALS:
            loop.add_signal_handler(number, stop)
        async with worker:
            if not signalled.is_set():
                await worker.wait()

    _greenlets.keep_loops_apart()
    loop = asyncio.new_event_loop()
    _forks.handlers_for_children.update(before)
    try:
        task = loop.create_task(main())
        while not task.done():
            # It passes out of the loop from each task that it ends, on its way to its agent.
            with contextlib.suppress(SystemExit):
                loop.run_until_complete(asyncio.wait([task]))
        task.result()
    finally:
        if left := asyncio.all_tasks(loop):
            for stray in left:
                stray.cancel()
            loop.run_until_complete(asyncio.wait(left))
        loop.run_until_complete(loop.shutdown_asyncgens())
        loop.close()
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        _forks.handlers_for_children.clear()

"""Workers that go on with threads: after a crash, an answer or an edit.

A worker does what `invoke(None, thread)` would, with the settings of the thread's latest caller. If it cannot have
those, it holds the run, and says what it lacks.
"""

import asyncio
import contextlib
import functools
import inspect
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import merge_configs
from langgraph.types import StateSnapshot

from .._errors import Invalid, LeaseLost, OncewardError, Stopped
from .._modes import AWAITING, BLOCKING, in_thread
from .._native import Driver, Store
from .._worker import no_exit
from ._lease import BY_WORKER, Invocation, queue_of
from ._saver import OncewardSaver
from ._settings import Settings
from ._thread import AGENT

if TYPE_CHECKING:
    from ._graph import DurableGraph

# Where LangGraph keeps the writes of a `Command` that it was called with.
_NO_TASK = "00000000-0000-0000-0000-000000000000"


class Threads:
    """The graphs that a worker has been given."""

    agent = AGENT
    dependencies = frozenset({"context", "config"})

    def __init__(self, store: Store, graphs: Sequence["DurableGraph"], dependencies: Mapping[str, Any]) -> None:
        self._graphs: dict[str | None, DurableGraph] = {}
        for it in graphs:
            if not isinstance(it.checkpointer, OncewardSaver) or it.checkpointer._store is not store:
                raise Invalid("a worker's graph must be compiled with an OncewardSaver of the worker's own runtime")
            if it._name is None:
                raise Invalid(
                    "a worker must be able to tell this graph's threads from another graph's; name it wherever it is "
                    'made, as in durable(graph, name="support")'
                )
            if self._graphs.setdefault(it._name, it).graph is not it.graph:
                raise Invalid(f"two graphs are called {it._name}; give one another name=")
        self._given = {name: it for name, it in dependencies.items() if name in self.dependencies}
        for name, it in self._given.items():
            if not callable(it):
                raise Invalid(
                    f"a graph's dependency {name} must be a function that takes a thread's id and makes that thread's "
                    f"{name}, as one that threads shared would pass what a tool has changed from one to another"
                )
        # A thread that began before its graph had a name, or with `update_state`, is in the default queue.
        self.queues = [*map(queue_of, self._graphs), None]

    async def drive(self, driver: Driver) -> None:
        job: asyncio.Future[Any] | None = None
        halted = asyncio.ensure_future(AWAITING.wait(driver.halted()))
        try:
            graph, invocation = await self._prepare(driver)
            if invocation.mode.ordered:
                job = asyncio.ensure_future(_contained(graph, invocation))
            else:
                job = asyncio.wrap_future(in_thread(functools.partial(no_exit()(graph._invoke), invocation)))
            await asyncio.wait([job, halted], return_when=asyncio.FIRST_COMPLETED)
            # A graph whose driver has halted may be in a step that never ends.
            if job.done() or not invocation.is_inside:
                await job
        except Exception as error:
            driver.blame(str(error))
            raise
        finally:
            halted.cancel()
            driver.stop()
            if job and not job.done():
                job.cancel()
                await asyncio.wait([job])
            if job and not job.cancelled():
                job.exception()
            with contextlib.suppress(OncewardError, LeaseLost, Stopped):
                await AWAITING.wait(driver.release())

    async def _prepare(self, driver: Driver) -> "tuple[DurableGraph, _Unattended]":
        graph = next(iter(self._graphs.values()))
        thread = await graph.checkpointer._named(driver.run).catch_up(AWAITING)
        name, is_async = thread.caller
        graph = self._graphs.get(name, graph)
        return graph, _Unattended(graph, is_async, driver, self._make)

    async def _make(self, name: str, thread: str, loop: asyncio.AbstractEventLoop) -> Any:
        """The dependency `name` for a thread, if there is one. An async function runs on the worker's event loop."""
        made = self._given[name](thread) if name in self._given else None
        if not inspect.iscoroutine(made):
            return made
        if asyncio._get_running_loop() is loop:
            return await made
        return asyncio.run_coroutine_threadsafe(made, loop).result()


async def _contained(graph: "DurableGraph", invocation: Invocation) -> None:
    with no_exit():
        await graph._ainvoke(invocation)


class _Unattended(Invocation):
    """An invocation under a lease that a worker has taken. It takes no other: the queue brings the thread back."""

    _is_unattended = True

    def __init__(self, graph: "DurableGraph", is_async: bool, driver: Driver, make: Any) -> None:
        config: RunnableConfig = {"configurable": {"thread_id": driver.run}}
        super().__init__(AWAITING if is_async else BLOCKING, graph.graph, graph._name, None, config, {})
        self._given: Driver | None = driver
        self._make = functools.partial(make, thread=driver.run, loop=asyncio.get_running_loop())

    async def _take_lease(self) -> Driver | None:
        driver, self._given = self._given, None
        return driver

    def _check_graph(self, settings: Settings | None) -> None:
        if settings is None:
            raise Invalid(
                f"thread {self._id} was last invoked by an earlier release, which did not record the caller's "
                "settings; invoke it once with None, and workers can go on with it from then on"
            )
        if settings.graph != self._name:
            whose = f"the graph {settings.graph}, which this worker lacks" if settings.graph else "a graph with no name"
            raise Invalid(f"thread {self._id} is for {whose}; invoke it with None, through a graph that a worker has")

    async def _adopt(self, settings: Settings) -> None:
        made: Any = await self._make("config") or {}
        for section, name in settings.unrecorded:
            if name not in made.get(section, {}):
                raise Invalid(
                    f"the caller of thread {self._id} gave {name} in {section}, which is not recorded; give the worker "
                    f'dependencies={{"config": lambda thread_id: {{"{section}": {{"{name}": ...}}}}}}'
                )
        context = await self._make("context") if settings.has_context else None
        if settings.has_context and context is None:
            raise Invalid(
                f"the caller of thread {self._id} gave a context, which is not recorded; give the worker "
                'dependencies={"context": lambda thread_id: ...}'
            )
        self._config = merge_configs(
            made, cast(RunnableConfig, settings.config), self._config, {"metadata": {BY_WORKER: True}}
        )
        self._options |= settings.options | {"context": context}

    def _check_answers(self, settings: Settings, state: StateSnapshot, answers: Mapping[str, Any]) -> None:
        writes = self._thread.writes.get(("", state.config["configurable"].get("checkpoint_id", "")), {})
        if answers.keys() & set(settings.commanded) and all(task != _NO_TASK for task, _ in writes):
            raise Invalid(
                f"the caller of thread {self._id} stopped before the update or goto of its Command was recorded; "
                "invoke it with that Command again"
            )

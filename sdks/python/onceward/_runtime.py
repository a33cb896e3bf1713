"""Runtimes."""

import functools
import os
import weakref
from collections.abc import AsyncIterator, Coroutine, Iterable, Iterator, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar, overload

from . import _stalls
from ._agent import Agent
from ._call import unwrap
from ._context import Probe
from ._conversation import Conversation
from ._drive import Launch
from ._errors import Invalid
from ._feeds import Event, follow, follow_async, latest_event, next_events
from ._memory import AsyncMemory, Memory, Part
from ._modes import AWAITING, BLOCKING, Mode, complete
from ._native import Store
from ._options import Duration, count, millis, text
from ._records import AwaitedRecords, BlockingRecords
from ._replies import AsyncConversationHandle, ConversationHandle
from ._run import AsyncRun, Run
from ._running import block_on, run
from ._tokens import Ability, Subject, make_token
from ._views import RunSummary, read_summaries
from ._worker import SelfDriven, Worker, work

P = ParamSpec("P")
T = TypeVar("T")


class Runtime:
    """An open store, on which runs are driven. Threads and tasks may share one.

    Args:
        store: A file or a `postgres://` URL, where the store is made if need be, or a server's URL. By default
            `$ONCEWARD_STORE`, or `.onceward/ledger.db`.
        lease: How long a process that has frozen keeps its runs. Thirty seconds by default.
        grace: How long a replay may stand still before it counts as diverged. Two seconds by default.
        api_key: The key to show a server. By default `$ONCEWARD_API_KEY`.
    """

    def __init__(
        self,
        store: str | os.PathLike[str] | None = None,
        *,
        lease: Duration | None = None,
        grace: Duration | None = None,
        api_key: str | None = None,
    ) -> None:
        name = None if store is None else text("a store's name", os.fspath(store))
        if not isinstance(api_key, str | None):
            raise Invalid("an API key must be text")
        self._attach(Store(name, millis("lease", lease), millis("grace", grace), api_key, False), None)
        # The last writes of a program would otherwise wait for another to seal them.
        weakref.finalize(self, self._store.wind_up)

    def _attach(self, store: Store, probe: Probe | None) -> None:
        self._store, self._probe = store, probe
        self.aio = AsyncRuntime(store, probe)
        self.records = BlockingRecords(store, BLOCKING, complete)

    @classmethod
    def _over(cls, store: Store, probe: Probe) -> "Runtime":
        runtime = cls.__new__(cls)
        runtime._attach(store, probe)
        return runtime

    @overload
    def run(self, id: str, agent: Agent[P, Coroutine[Any, Any, T]], /, *args: P.args, **kwargs: P.kwargs) -> T: ...
    @overload
    def run(self, id: str, agent: Agent[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T: ...
    def run(self, id: str, agent: Agent[Any, Any], /, *args: Any, **kwargs: Any) -> Any:
        """Starts the run `id`, resumes it, or returns its result.

        If another process drives it, this waits for that one's outcome, and takes over if it dies. It sleeps through
        timers, and drives the run's descendants. Raises the agent's own error, `Waiting` if the run needs somebody
        else, or `Conflict` if the id is another run's.
        """
        launch = Launch(self._store, self._probe, id, agent, args, kwargs)
        if _stalls.would_stall(id):
            raise _stalls.refusal("rt.run", "await rt.aio.run")
        return unwrap(block_on(agent, functools.partial(run, launch)))

    def replay(self, id: str, agent: Agent[Any, Any], /, **ignored: Any) -> None:
        """Plays `agent` through the whole record of the run `id`, executing no step or effect and writing nothing.

        Raises `Diverged` at the first difference. The agent gets its recorded input, and `ignored` for the rest.
        """
        block_on(agent, Launch(self._store, None, id, agent, (), ignored).replay)

    def start(self, id: str, agent: Agent[P, Any], /, *args: P.args, **kwargs: P.kwargs) -> Run:
        """Queues the run `id` for a worker. Arguments that the agent ignores may be left out."""
        return Run(self._store, complete(Launch(self._store, self._probe, id, agent, args, kwargs).start(BLOCKING)))

    def conversation(self, id: str, conversation: Conversation[Any], /, **ignored: Any) -> ConversationHandle:
        """A handle on the conversation `id`, which its first message starts.

        `ignored` has the parameters that its turn names in `ignore=`. They are needed only if no worker drives it.
        """
        return ConversationHandle(self._store, self._probe, id, conversation, ignored)

    def memory(self, *namespace: Part) -> Memory:
        """A namespace of memory, for use outside runs. Inside one, use `onceward.memory`."""
        return Memory(namespace, self._store)

    def token(
        self,
        run: Subject,
        /,
        *,
        can: Ability | Iterable[Ability],
        expires: Duration | None = None,
        wait: str | None = None,
        by: str | None = None,
    ) -> str:
        """A short-lived credential for one run, which a browser may hold and show to a server. It is not stored.

        Args:
            run: A run's id, or a handle on a run or a conversation. A conversation is started if need be.
            can: Some of "read" (replies and the stream), "send" (messages) and "answer" (questions and approvals).
            expires: How long it lasts. Fifteen minutes by default, and 24 hours at most.
            wait: The one question that it can answer. By default, any of the run's own.
            by: The person on whose behalf it answers. A token that can answer needs this.
        """
        return complete(make_token(BLOCKING, self._store, run, can, expires, wait, by))

    def work(
        self,
        *agents: Agent[..., Any] | SelfDriven,
        queues: str | Iterable[str] | None = None,
        concurrency: int | None = None,
        dependencies: Mapping[str, Any] | None = None,
        drain: Duration | None = None,
        name: str | None = None,
    ) -> None:
        """Drives the runs of `agents` as they come due, until SIGTERM or Ctrl-C. A second signal ends the process.

        Args:
            queues: Where to take runs from. By default, each agent's own queue.
            concurrency: How many runs to drive at once. Sixteen by default.
            dependencies: Values for the parameters that the agents `ignore`, such as a pool. They are never recorded.
            drain: How long steps get to finish at the end. Twenty seconds by default. Effects are always waited for.
            name: What the worker is listed as. By default, the machine's name and the process id.
        """
        work(Worker(self._store, agents, queues, concurrency, dependencies, drain, name))

    def get(self, id: str) -> Run:
        """A handle on the run `id`. Raises `NotFound` if there is none."""
        return Run(self._store, complete(_find(BLOCKING, self._store, id)))

    def list(self, *, status: str | None = None, limit: int = 100) -> Sequence[RunSummary]:
        """The newest runs, and only those with `status` if one is given."""
        return complete(_list(BLOCKING, self._store, status, limit))

    def events(self, cursor: int | None = None) -> Iterator[Event]:
        """The lifecycle events after `cursor`, or else from now, as they come. It never ends by itself."""
        if _stalls.would_stall():
            raise _stalls.refusal("rt.events", "rt.aio.events")
        start = complete(latest_event(BLOCKING, self._store)) if cursor is None else cursor
        return follow(functools.partial(next_events, self._store), start)

    def close(self) -> None:
        """Closes the store. Nothing is lost by leaving it open."""
        self._store.close()

    def __enter__(self) -> "Runtime":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncRuntime:
    """The twin of `onceward.Runtime`, which has it as `aio`. It runs an agent that is not async on a thread."""

    def __init__(self, store: Store, probe: Probe | None) -> None:
        self._store, self._probe = store, probe
        self.records = AwaitedRecords(store, AWAITING, lambda work: work)

    @overload
    async def run(
        self, id: str, agent: Agent[P, Coroutine[Any, Any, T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> T: ...
    @overload
    async def run(self, id: str, agent: Agent[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T: ...
    async def run(self, id: str, agent: Agent[Any, Any], /, *args: Any, **kwargs: Any) -> Any:
        launch = Launch(self._store, self._probe, id, agent, args, kwargs)
        with _stalls.driving(id):
            return unwrap(await run(launch, AWAITING))

    async def replay(self, id: str, agent: Agent[Any, Any], /, **ignored: Any) -> None:
        await Launch(self._store, None, id, agent, (), ignored).replay(AWAITING)

    async def start(self, id: str, agent: Agent[P, Any], /, *args: P.args, **kwargs: P.kwargs) -> AsyncRun:
        return AsyncRun(self._store, await Launch(self._store, self._probe, id, agent, args, kwargs).start(AWAITING))

    def conversation(self, id: str, conversation: Conversation[Any], /, **ignored: Any) -> AsyncConversationHandle:
        return AsyncConversationHandle(self._store, self._probe, id, conversation, ignored)

    def memory(self, *namespace: Part) -> AsyncMemory:
        return AsyncMemory(namespace, self._store)

    async def token(
        self,
        run: Subject,
        /,
        *,
        can: Ability | Iterable[Ability],
        expires: Duration | None = None,
        wait: str | None = None,
        by: str | None = None,
    ) -> str:
        return await make_token(AWAITING, self._store, run, can, expires, wait, by)

    def worker(
        self,
        *agents: Agent[..., Any] | SelfDriven,
        queues: str | Iterable[str] | None = None,
        concurrency: int | None = None,
        dependencies: Mapping[str, Any] | None = None,
        drain: Duration | None = None,
        name: str | None = None,
    ) -> Worker:
        """Like `Runtime.work`, but it works for the length of an `async with` block, and handles no signals."""
        return Worker(self._store, agents, queues, concurrency, dependencies, drain, name)

    async def get(self, id: str) -> AsyncRun:
        return AsyncRun(self._store, await _find(AWAITING, self._store, id))

    async def events(self, cursor: int | None = None) -> AsyncIterator[Event]:
        start = await latest_event(AWAITING, self._store) if cursor is None else cursor
        async for event in follow_async(functools.partial(next_events, self._store), start):
            yield event

    async def list(self, *, status: str | None = None, limit: int = 100) -> Sequence[RunSummary]:
        return await _list(AWAITING, self._store, status, limit)


async def _find(mode: Mode, store: Store, id: str) -> str:
    # Reading past the end costs nothing, and fails only if there is no such run.
    await mode.wait(store.entries(text("a run's id", id), 2**62, 1))
    return id


async def _list(mode: Mode, store: Store, status: str | None, limit: int) -> list[RunSummary]:
    return read_summaries(await mode.wait(store.list(status and text("status", status), count("limit", limit))))

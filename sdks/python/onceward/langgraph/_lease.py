"""One invocation of a graph, under the lease on its thread.

The run has one loop. Its state is the latest input, and its turn holds the calls that have been made since. LangGraph
goes on from its own checkpoint, so the graph is called with that input only until it has stored one. After that it is
called with nothing, or with the answers to its interrupts, each of which is a question of the run.

A caller's invocation is here. `_working` has what a worker does otherwise.
"""

import asyncio
import contextlib
import dataclasses
import hashlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias, cast

from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import merge_configs
from langgraph.types import Command, Interrupt, StateSnapshot

from .. import _causes, _tasks
from .._call import unwrap
from .._context import Drive, at, current, refuse_in_agent, setting
from .._drive import answer_of_run
from .._errors import Conflict, Invalid, LeaseLost, OncewardError, Stopped
from .._groups import Member, runner
from .._modes import Mode
from .._native import Call, Driver, Outcome, Place, Policy, Task, Turn, Value
from .._undo import undo_all
from .._values import Hints, Secret, decode, encode, encode_error
from ._answers import INTERRUPT, Answers
from ._contexts import Contexts, contexts, held_by
from ._listener import Guard, listening
from ._position import Graph, breakpoints, state_at
from ._rerouting import reroute
from ._saver import OncewardSaver
from ._settings import Settings
from ._tasks import InTask, Tasks
from ._thread import AGENT, LEASE, Key, Thread, as_text, from_text

Arguments: TypeAlias = dict[str, Any]

BY_WORKER = "onceward_worker"
"""In the metadata of a checkpoint that a worker has made."""


def queue_of(graph: str | None) -> str | None:
    """The queue of a graph's threads. That is its name, unless a queue cannot be called so, as with "Support Agent"."""
    if graph is None or re.fullmatch(r"[a-zA-Z0-9][a-zA-Z0-9_.@-]{0,63}", graph):
        return graph
    return f"graph-{hashlib.sha256(graph.encode()).hexdigest()[:32]}"


class Invocation:
    """Call the graph with what `next` returns, `inside` it, until it returns nothing. Pass any error to `failed`."""

    # Whether a worker drives it, and no caller waits for its result.
    _is_unattended = False

    def __init__(
        self,
        mode: Mode,
        graph: Graph,
        name: str | None,
        input: Any,
        config: RunnableConfig | None,
        options: dict[str, Any],
    ) -> None:
        self.mode, self._graph, self._name, self._saver = mode, graph, name, cast(OncewardSaver, graph.checkpointer)
        self._store, self._id = self._saver._store, self._saver._thread(config).id
        if (outer := current.get()) and (outer.drive.store, outer.drive.id) == (self._store, self._id):
            raise Invalid(f"thread {self._id} was invoked from inside itself; a subgraph needs no wrapper")
        refuse_in_agent(
            f"the graph of thread {self._id}",
            "compile it with no checkpointer, so that it is a part of this run, or invoke it in an effect",
        )
        if os.environ.get("ONCEWARD_REPLAY_AGENT") == AGENT:
            raise Invalid(
                "onceward replay cannot check a LangGraph thread, which goes on from its checkpoints and is never "
                "replayed from its start; to try new code on a thread, fork it and invoke the fork"
            )
        self._input, self._config, self._options = input, config or {}, options
        self._given_answers, self._schema = Answers(mode, self._store, self._id), self._store.value("{}")
        self._drive: Drive | None = None
        # Whether the caller's request has yet to be recorded.
        self._is_asked = not self._is_unattended
        # The thread's latest checkpoint when the caller's input came, which may be long before it gets the lease.
        self._found: list[Key] | None = None
        self.is_inside = False
        # The graph's values, if it was found at a breakpoint that a worker had taken it to meanwhile.
        self.stopped_at: Any = None
        _tasks.follow()

    @property
    def _thread(self) -> Thread:
        """The saver's own index, which each `get_state` brings up to date."""
        return self._saver._named(self._id)

    async def next(self) -> Arguments | None:
        while True:
            try:
                return await (self._carry_on() if self._drive else self._open())
            except (Stopped, LeaseLost) as halt:
                await self.failed(halt)
            except BaseException as error:
                self._blame(error)
                await self.abandon()
                raise

    @contextlib.contextmanager
    def inside(self) -> Iterator[None]:
        group = self._where.group
        # Whoever calls the graph runs some of its nodes, so the graph is idle only if that task is.
        if not isinstance(caller := runner(), int) and caller not in group.tasks:
            group.tasks[caller] = Member()
        if not self.mode.ordered:
            group.runner = caller
            _tasks.answer_for_threads(self._where.drive)
        self.is_inside = True
        try:
            with at(self._where), listening(self._guard), setting(contexts, self._contexts):
                yield
        finally:
            self.is_inside = False

    def _blame(self, error: BaseException) -> None:
        """Has a worker hold the run for `error`, which the next worker would only meet again."""
        if self._drive and not isinstance(error, Stopped | LeaseLost | asyncio.CancelledError):
            self._drive.driver.blame(str(error).encode(errors="backslashreplace").decode() or type(error).__name__)

    async def failed(self, error: BaseException) -> None:
        """Raises what the caller is to see, unless the graph is to be called again."""
        if (drive := self._drive) is None:
            raise error
        if drive.fatal or not isinstance(error, Exception):
            self._blame(drive.fatal or error)
        self._let_go()
        if isinstance(error, Exception) and not drive.fatal:
            try:
                failure = encode_error(self._store, error, _causes.failed_steps([error], drive))
                await self.mode.wait(drive.driver.finish(failure))
            except LeaseLost:
                return
            raise error
        try:
            await self.mode.wait(drive.driver.release())
        except (LeaseLost, OncewardError, Stopped) as reason:
            if drive.fatal or (isinstance(error, Stopped | LeaseLost) and isinstance(reason, OncewardError)):
                raise (drive.fatal or reason) from None
            if not (isinstance(error, Stopped | LeaseLost) and isinstance(reason, LeaseLost)):
                raise error from None

    async def abandon(self) -> None:
        try:
            if drive := self._let_go():
                await self.mode.wait(drive.driver.release())
        except (LeaseLost, OncewardError, Stopped):
            return

    def _let_go(self) -> Drive | None:
        drive, self._drive = self._drive, None
        if drive:
            _tasks.let_go(drive)
        return drive

    async def _take_lease(self) -> Driver | None:
        task = Task(AGENT, self._store.value("null"), queue_of(self._name), self._saver._budget)
        opened = await self.mode.wait(self._store.runner(self._id, task).open())
        if isinstance(opened, Outcome):
            raise Conflict(f"thread {self._id} has ended with {unwrap(answer_of_run(self._id, opened, Hints()))!r}")
        return opened

    async def _open(self) -> Arguments | None:
        if self._is_asked and self._resumes():
            await self._given_answers.address(self._input.resume)
        elif self._is_asked and self._input is not None and self._found is None:
            self._found = (await self._thread.catch_up(self.mode)).keys("")[:1]
        if (driver := await self._take_lease()) is None:
            return None
        self._drive = Drive(self._store, self._id, driver, None)
        self._questions: dict[str, Call] = {}
        self._applied: set[str] = set()
        await undo_all(self.mode, self._drive)
        self._loop = driver.call(Place(), Policy.turns(None), "inputs", self._store.value("null"), False)
        turn = cast(Turn, await self.mode.wait(self._loop.open_loop(1, self._schema, False, False, False, None)))
        self._turn, self._tasks = turn.place, Tasks(turn.place)
        latest = decode(turn.state.text, Hints())
        if self._is_asked:
            latest, state, settings = await self._take_request(latest)
        elif found := await self._find_work(latest):
            state, settings = found
        else:
            return None

        is_unapplied = self._is_unapplied(latest, state)
        self._where, self._guard = InTask(self._drive, self._tasks), Guard()
        held, context = latest.get("held") if latest and (is_unapplied or state.tasks) else None, self._context
        self._contexts = Contexts(self._thread, latest and latest["after"], self._configured(None), context, held)
        await self._contexts.load(self.mode, self._drive)
        if is_unapplied:
            return self._arguments(self._saver.serde.loads_typed(from_text(latest["input"])), latest["from"])
        answers = await self._answers(state)
        # The driver hears of the caller's own answers at the latest when it is asked to rest.
        while self._given_answers.by_interrupt.keys() & {it.id for it in state.interrupts} - answers.keys():
            if await self.mode.wait(driver.rest(is_idle=False)):
                self._let_go()
                return await self._open()
            answers |= await self._answers(state)
        self._check_answers(settings, state, answers)
        if answers and isinstance(self._input, Command):
            return self._arguments(dataclasses.replace(self._input, resume=answers))
        return self._arguments(Command(resume=answers) if answers else None)

    async def _take_request(self, latest: Any) -> tuple[Any, StateSnapshot, Settings]:
        """Records what the caller asks for. Returns the input that is then the latest, and how the thread stands."""
        state, settings = await self._state(), Settings.of(self._name, self.mode, self._config, self._options)
        now, number = self._position(state), (latest or {}).get("number", 0)
        asked = self._asked(now)
        # The same request again, while it is unfinished, is a resume. Anything else takes its place.
        is_same = asked and latest and (latest["input"], latest["from"]) == (asked["input"], asked["from"])
        if asked and not (is_same and self._was_unfinished(latest, state)):
            asked["number"] = number + 1
            await settings.write(self.mode, self._saver, self._thread, number + 1, self._configured(None))
            held = await held_by(self.mode, self._thread, latest, now, self._context, self._graph.context_schema)
            # Like the changes themselves, it is shown to nobody.
            request = encode(self._store, asked | ({"held": Secret(held)} if held else {}), "the input")
            turn = cast(Turn, await self.mode.wait(self._loop.checkpoint(request, 1, self._schema)))
            self._turn, self._tasks = turn.place, Tasks(turn.place)
            latest = asked | ({"held": held} if held else {})
        else:
            state = await self._rerouted(latest, state)
            has_more = self._resumes() and (self._input.update or self._input.goto)
            settings = dataclasses.replace(
                settings,
                passed=await breakpoints(self.mode, self._graph, state, settings.options),
                commanded=list(self._given_answers.by_interrupt) if has_more else [],
            )
            await settings.write(self.mode, self._saver, self._thread, number, self._configured(None))
            try:
                await self._given_answers.give()
            except OncewardError:
                if not state.tasks and not self._is_unapplied(latest, state):
                    await self._rest_idle()
                raise
        self._is_asked = False
        return latest, state, settings

    async def _find_work(self, latest: Any) -> tuple[StateSnapshot, Settings] | None:
        """Nobody has just asked for the thread to go on. So it goes no further than it would have gone by itself."""
        if latest is None and self._is_unattended:
            await self._rest_idle()
            return None
        number = (latest or {}).get("number", 0)
        recorded = await Settings.read(self.mode, self._saver, await self._thread.catch_up(self.mode), number)
        self._check_graph(recorded)
        settings, state = (
            recorded or Settings.of(self._name, self.mode, self._config, self._options),
            await self._state(),
        )
        if self._is_unattended and not (state.tasks or self._is_unapplied(latest, state)):
            await self._rest_idle()
            return None
        await self._adopt(settings)
        state = await self._rerouted(latest, state)
        stops = await breakpoints(self.mode, self._graph, state, settings.options)
        if self._is_unapplied(latest, state) or set(stops) <= set(settings.passed):
            return state, settings
        self.stopped_at = state.values
        await self._rest_idle()
        return None

    def _check_graph(self, settings: Settings | None) -> None:
        """Refuses a thread that may be another graph's. A caller has said which graph it means."""

    async def _adopt(self, settings: Settings) -> None:
        """Takes on the settings of the thread's latest caller. A caller has its own."""

    def _check_answers(self, settings: Settings, state: StateSnapshot, answers: Mapping[str, Any]) -> None:
        """Refuses to give the graph answers without the rest of their `Command`. A caller has that."""

    async def _rerouted(self, latest: Any, state: StateSnapshot) -> StateSnapshot:
        if ("", self._position(state)) not in (await self._thread.catch_up(self.mode)).edits or self._is_unapplied(
            latest, state
        ):
            return state
        has_moved = await reroute(self.mode, self._graph, state, self._configured(None), self._context)
        return await self._state() if has_moved else state

    async def _rest_idle(self) -> None:
        assert self._drive
        while not await self.mode.wait(self._drive.driver.rest(is_idle=True)):
            pass
        self._let_go()

    async def _carry_on(self) -> Arguments | None:
        assert self._drive
        await _tasks.finish(self.mode, self._drive, self._drive.group, "the graph")
        self._drive.check()
        state = await self._state()
        while not await self._answers(state):
            # A subgraph that has gone on to a breakpoint still lists the interrupt that it has dealt with.
            open = {it.id for it in state.interrupts} - self._applied
            if await self.mode.wait(self._drive.driver.rest(is_idle=not open)):
                self._let_go()
                return None
        # A task that ran twice under one lease would make its calls anew. Under the next it replays them.
        await self.abandon()
        return await self._open()

    @property
    def _context(self) -> object:
        return self._options.get("context")

    def _arguments(self, input: Any, checkpoint_id: str | None = None) -> Arguments:
        return {"input": input, "config": self._configured(checkpoint_id), **self._options, "durability": "sync"}

    def _position(self, state: StateSnapshot) -> str | None:
        return state.config["configurable"].get("checkpoint_id") or self._thread.emptied

    def _is_unapplied(self, latest: Any, state: StateSnapshot) -> bool:
        """Whether the graph has stored no checkpoint since the `latest` input came."""
        return latest is not None and latest["after"] == self._position(state)

    def _was_unfinished(self, latest: Any, state: StateSnapshot) -> bool:
        """Whether the `latest` input was unfinished when the caller came. A worker may have finished it since."""
        has_moved = self._found not in (None, [("", self._position(state))])
        is_workers = (state.metadata or {}).get(BY_WORKER)
        return bool(self._is_unapplied(latest, state) or state.tasks or (has_moved and is_workers))

    def _resumes(self) -> bool:
        return isinstance(self._input, Command) and self._input.resume is not None

    def _travels(self) -> str | None:
        """The checkpoint that the caller goes back to, unless its input answers the interrupt there."""
        return None if self._resumes() else self._config["configurable"].get("checkpoint_id")

    def _asked(self, now: str | None) -> dict[str, Any] | None:
        """What the caller asks for, unless that is only to go on."""
        start = self._travels()
        if self._resumes() or (self._input is None and start in (None, now)):
            return None
        return {"input": as_text(self._saver.serde.dumps_typed(self._input)), "from": start, "after": now}

    def _configured(self, checkpoint_id: str | None) -> RunnableConfig:
        assert self._drive
        lease = {LEASE: (self._id, self._drive.driver.epoch)}
        config = merge_configs(self._config, {"callbacks": [self._tasks], "configurable": lease})
        config["configurable"] = {name: it for name, it in config["configurable"].items() if name != "checkpoint_id"}
        config["configurable"] |= {"checkpoint_id": checkpoint_id} if checkpoint_id else {}
        return config

    async def _state(self) -> StateSnapshot:
        return await state_at(self.mode, self._graph, {"configurable": {"thread_id": self._id}})

    async def _answers(self, state: StateSnapshot) -> dict[str, Any]:
        """Asks about each interrupt, and returns the answers that there are and that the graph has not been given."""
        answers = {}
        for interrupt in state.interrupts:
            if interrupt.id not in self._applied:
                question = self._questions.get(interrupt.id) or self._questions.setdefault(
                    interrupt.id, self._ask(interrupt)
                )
                if (outcome := await self.mode.wait(question.post())) and isinstance(outcome.ending, Value):
                    answers[interrupt.id] = decode(outcome.ending.text, Hints())
                    question.close()
        self._applied |= answers.keys()
        return answers

    def _ask(self, interrupt: Interrupt[Any]) -> Call:
        assert self._drive
        policy = Policy.wait("question", self._store.plain_value(json.dumps(interrupt.response_schema or {})), None)
        question = encode(self._store, {"id": interrupt.id, "value": interrupt.value}, "the interrupt")
        # A strand each, as one that has been dealt with is not asked again.
        place = self._turn.strand(f"{INTERRUPT} {interrupt.id}")
        return self._drive.driver.call(place, policy, INTERRUPT, question, False)

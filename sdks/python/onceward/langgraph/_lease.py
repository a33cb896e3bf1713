"""One invocation of a graph, under the lease on its thread.

The run has one loop. Its state is the latest input, and its turn holds the calls that have been made since. LangGraph
goes on from its own checkpoint, so the graph is called with that input only until it has stored one. After that it is
called with nothing, or with the answers to its interrupts, each of which is a question of the run.
"""

import contextlib
import dataclasses
import json
import os
from collections.abc import Iterator
from typing import Any, cast

from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import merge_configs
from langgraph.pregel import Pregel
from langgraph.types import Command, Interrupt, StateSnapshot

from .. import _causes, _tasks
from .._call import unwrap
from .._context import Drive, at, current, setting
from .._drive import answer_of_run
from .._errors import Conflict, Invalid, LeaseLost, NotFound, OncewardError, Stopped
from .._groups import Member, runner
from .._modes import Mode
from .._native import Call, Outcome, Place, Policy, Task, Turn, Value
from .._run import AsyncRun, Run
from .._values import Hints, Secret, decode, encode, encode_error
from ._contexts import Contexts, contexts, held_by
from ._listener import Guard, listening
from ._saver import OncewardSaver
from ._tasks import InTask, Tasks
from ._thread import AGENT, LEASE, as_text, from_text

_INTERRUPT = "interrupt"


class Invocation:
    """Call the graph with what `next` returns, `inside` it, until it returns nothing. Pass any error to `failed`."""

    def __init__(
        self, mode: Mode, graph: Pregel[Any, Any, Any, Any], input: Any, config: RunnableConfig | None, context: object
    ) -> None:
        self._mode, self._graph, self._saver = mode, graph, cast(OncewardSaver, graph.checkpointer)
        self._store, self._id = self._saver._store, self._saver._thread(config).id
        if (outer := current.get()) and (outer.drive.store, outer.drive.id) == (self._store, self._id):
            raise Invalid(f"thread {self._id} was invoked from inside itself; a subgraph needs no wrapper")
        if os.environ.get("ONCEWARD_REPLAY_AGENT") == AGENT:
            raise Invalid(
                "onceward replay cannot check a LangGraph thread, which goes on from its checkpoints and is never "
                "replayed from its start; to try new code on a thread, fork it and invoke the fork"
            )
        self._input, self._config, self._context = input, config or {}, context
        self._drive: Drive | None = None
        self._has_opened = False
        _tasks.follow()

    async def next(self) -> tuple[Any, RunnableConfig] | None:
        while True:
            try:
                return await (self._carry_on() if self._drive else self._open())
            except (Stopped, LeaseLost) as halt:
                await self.failed(halt)
            except BaseException:
                await self.abandon()
                raise

    @contextlib.contextmanager
    def inside(self) -> Iterator[None]:
        group = self._where.group
        # Whoever calls the graph runs some of its nodes, so the graph is idle only if that task is.
        if not isinstance(caller := runner(), int) and caller not in group.tasks:
            group.tasks[caller] = Member()
        if not self._mode.ordered:
            group.runner = caller
            _tasks.answer_for_threads(self._where.drive)
        with at(self._where), listening(self._guard), setting(contexts, self._contexts):
            yield

    async def failed(self, error: BaseException) -> None:
        """Raises what the caller is to see, unless the graph is to be called again."""
        if (drive := self._drive) is None:
            raise error
        self._let_go()
        if isinstance(error, Exception) and not drive.fatal:
            try:
                failure = encode_error(self._store, error, _causes.failed_steps([error], drive))
                await self._mode.wait(drive.driver.finish(failure))
            except LeaseLost:
                return
            raise error
        try:
            await self._mode.wait(drive.driver.release())
        except (LeaseLost, OncewardError, Stopped) as reason:
            if drive.fatal or (isinstance(error, Stopped | LeaseLost) and isinstance(reason, OncewardError)):
                raise (drive.fatal or reason) from None
            if not (isinstance(error, Stopped | LeaseLost) and isinstance(reason, LeaseLost)):
                raise error from None

    async def abandon(self) -> None:
        try:
            if drive := self._let_go():
                await self._mode.wait(drive.driver.release())
        except (LeaseLost, OncewardError, Stopped):
            return

    def _let_go(self) -> Drive | None:
        drive, self._drive = self._drive, None
        if drive:
            _tasks.let_go(drive)
        return drive

    async def _open(self) -> tuple[Any, RunnableConfig]:
        if isinstance(self._input, Command) and self._input.resume is not None and not self._has_opened:
            await self._answer(self._input.resume)
        task = Task(AGENT, self._store.value("null"), None, self._saver._budget)
        opened = await self._mode.wait(self._store.runner(self._id, task).open())
        if isinstance(opened, Outcome):
            raise Conflict(f"thread {self._id} has ended with {unwrap(answer_of_run(self._id, opened, Hints()))!r}")
        self._drive, schema = Drive(self._store, self._id, opened, None), self._store.value("{}")
        self._loop = opened.call(Place(), Policy.turns(None), "inputs", self._store.value("null"), False)
        turn = cast(Turn, await self._mode.wait(self._loop.open_loop(1, schema, False, False, False, None)))

        latest, state = decode(turn.state.text, Hints()), await self._state()
        thread = self._saver._thread(self._config)
        now = state.config["configurable"].get("checkpoint_id") or thread.emptied
        is_unapplied = latest is not None and latest["after"] == now
        if not self._has_opened and (asked := self._asked(now)):
            # The same request again, while it is unfinished, is a resume. Anything else takes its place.
            is_same = latest is not None and (latest["input"], latest["from"]) == (asked["input"], asked["from"])
            if not is_same or not (is_unapplied or state.next or state.interrupts):
                if held := await held_by(self._mode, thread, latest, now, self._context, self._graph.context_schema):
                    # Like the changes themselves, it is shown to nobody.
                    asked["held"] = Secret(held)
                checkpoint = self._loop.checkpoint(encode(self._store, asked, "the input"), 1, schema)
                turn, is_unapplied = cast(Turn, await self._mode.wait(checkpoint)), True
                latest = asked | ({"held": held} if held else {})
        self._turn, self._tasks, self._has_opened = turn.place, Tasks(turn.place), True
        self._where, self._guard = InTask(self._drive, self._tasks), Guard()
        held = latest.get("held") if latest and (is_unapplied or state.tasks) else None
        self._contexts = Contexts(thread, latest and latest["after"], self._configured(None), self._context, held)
        await self._contexts.load(self._mode, self._drive)
        self._questions: dict[str, Call] = {}
        self._applied: set[str] = set()
        if is_unapplied:
            return self._saver.serde.loads_typed(from_text(latest["input"])), self._configured(latest["from"])
        answers = await self._answers(state)
        if answers and isinstance(self._input, Command):
            return dataclasses.replace(self._input, resume=answers), self._configured(None)
        return Command(resume=answers) if answers else None, self._configured(None)

    async def _carry_on(self) -> tuple[Any, RunnableConfig] | None:
        assert self._drive
        await _tasks.finish(self._mode, self._drive, self._drive.group, "the graph")
        self._drive.check()
        state = await self._state()
        while not await self._answers(state):
            if await self._mode.wait(self._drive.driver.rest(is_idle=not state.interrupts)):
                self._let_go()
                return None
        # A task that ran twice under one lease would make its calls anew. Under the next it replays them.
        await self.abandon()
        return await self._open()

    def _travels(self) -> str | None:
        """The checkpoint that the caller goes back to, unless its input answers the interrupt there."""
        resumes = isinstance(self._input, Command) and self._input.resume is not None
        return None if resumes else self._config["configurable"].get("checkpoint_id")

    def _asked(self, now: str | None) -> dict[str, Any] | None:
        """What the caller asks for, unless that is only to go on."""
        resumes = isinstance(self._input, Command) and self._input.resume is not None
        start = self._travels()
        if resumes or (self._input is None and start in (None, now)):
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
        config: RunnableConfig = {"configurable": {"thread_id": self._id}}
        return await self._graph.aget_state(config) if self._mode.ordered else self._graph.get_state(config)

    async def _answers(self, state: StateSnapshot) -> dict[str, Any]:
        """Asks about each interrupt, and returns the answers that there are and that the graph has not been given."""
        answers = {}
        for interrupt in state.interrupts:
            if interrupt.id not in self._applied:
                question = self._questions.get(interrupt.id) or self._questions.setdefault(
                    interrupt.id, self._ask(interrupt)
                )
                if (outcome := await self._mode.wait(question.post())) and isinstance(outcome.ending, Value):
                    answers[interrupt.id] = decode(outcome.ending.text, Hints())
                    question.close()
        self._applied |= answers.keys()
        return answers

    def _ask(self, interrupt: Interrupt[Any]) -> Call:
        assert self._drive
        policy = Policy.wait("question", self._store.plain_value(json.dumps(interrupt.response_schema or {})), None)
        question = encode(self._store, {"id": interrupt.id, "value": interrupt.value}, "the interrupt")
        # A strand each, as one that has been dealt with is not asked again.
        place = self._turn.strand(f"{_INTERRUPT} {interrupt.id}")
        return self._drive.driver.call(place, policy, _INTERRUPT, question, False)

    async def _answer(self, resume: Any) -> None:
        """Gives `Command(resume=…)` as anybody would give an answer, so that of several only one is taken."""
        run = AsyncRun(self._store, self._id) if self._mode.ordered else Run(self._store, self._id)
        snapshot = await run._snapshot()
        asked = {it["args"]["id"]: it for it in snapshot.calls if (it["kind"], it["name"]) == ("question", _INTERRUPT)}
        waiting = [id for id, call in asked.items() if "result" not in call]
        if not (isinstance(resume, dict) and resume and resume.keys() <= asked.keys()):
            if len(waiting) > 1 or not asked:
                advice = "give a dict of answers by their ids" if waiting else "invoke it with None first"
                raise Conflict(f"thread {self._id} waits on {len(waiting)} interrupts; {advice}")
            resume = {(waiting or list(asked))[-1]: resume}
        for id, answer in resume.items():
            try:
                await run._answer(f"question-{asked[id]['seq']}", answer)
            except (Conflict, NotFound):
                # The same answer again is a resume.
                given = next((it for it in (await run._snapshot()).calls if it["seq"] == asked[id]["seq"]), {})
                if "result" not in given or given["result"] != json.loads(encode(self._store, answer, "").plain()):
                    raise

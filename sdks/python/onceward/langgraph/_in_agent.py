"""A graph with no checkpointer, as part of an agent's own code, such as a conversation's turn.

It runs from its start on each replay, as the rest of that code does. Its tasks may run in any order, so each has a
scope of its own.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import merge_configs
from langgraph.errors import GraphInterrupt, NodeCancelledError

from .. import _tasks
from .._context import InAgent, at, current, in_agent
from .._errors import Invalid, Stopped
from .._modes import Mode
from .._native import Place
from ._listener import Guard, listening
from ._tasks import Tasks


class _InScope(InAgent):
    """The agent's own code, in the scope of whichever task is running."""

    def __init__(self, outer: InAgent, tasks: Tasks) -> None:
        vars(self).update(drive=outer.drive, unit=outer.unit, unit_group=outer.unit_group, outer=outer, tasks=tasks)

    @property
    def place(self) -> Place:
        place: Place = vars(self)["outer"].place
        return place.scope(vars(self)["tasks"].strand(only_heard=True))


class _Interrupts(BaseCallbackHandler):
    run_inline = True
    has_any = False

    def on_chain_error(self, error: BaseException, **_: Any) -> None:
        self.has_any |= isinstance(error, GraphInterrupt)


class InlineInvocation:
    """It is used as an `Invocation` is, and has the graph called once."""

    stopped_at = None

    def __init__(self, mode: Mode, input: Any, config: RunnableConfig | None, options: dict[str, Any]) -> None:
        if current.get() is None:
            raise Invalid(
                "a graph with no checkpointer is durable only inside an agent or a conversation's turn; to run it by "
                "itself, compile it with checkpointer=OncewardSaver(runtime)"
            )
        here = in_agent("a durable graph")
        tasks = Tasks(here.place)
        self._mode, self._where, self._guard = mode, _InScope(here, tasks), Guard()
        self._interrupts = _Interrupts()
        config = merge_configs(config, {"callbacks": [tasks, self._interrupts]})
        self._arguments = [{"input": input, "config": config, **options}]

    async def next(self) -> dict[str, Any] | None:
        # Inside a thread, an interrupt is raised to the outer graph. Otherwise the graph returns as if it had finished.
        if self._interrupts.has_any:
            raise Invalid(
                "a node called interrupt(), and a graph with no checkpointer can never be resumed; ask with "
                "onceward.ask, or declare approval= on the tool"
            )
        return self._arguments.pop() if self._arguments else None

    @contextlib.contextmanager
    def inside(self) -> Iterator[None]:
        if not self._mode.ordered:
            _tasks.answer_for_threads(self._where.drive)
        with at(self._where), listening(self._guard):
            yield

    async def failed(self, error: BaseException) -> None:
        """LangGraph makes an ordinary error of a node's cancellation, which is how a run that goes to wait unwinds."""
        is_unwinding = isinstance(error, NodeCancelledError) and isinstance(error.__cause__, Stopped)
        raise Stopped if is_unwinding else error

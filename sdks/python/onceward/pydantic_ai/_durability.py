"""The capability."""

import contextlib
import contextvars
import copy
from collections.abc import AsyncIterable, AsyncIterator, Callable, Mapping
from datetime import datetime
from typing import Any

from pydantic_ai import AgentRunResult, DeferredToolRequests, DeferredToolResults, RunContext, ToolDefinition
from pydantic_ai.agent import AbstractAgent, EventStreamHandler
from pydantic_ai.capabilities import AbstractCapability, ValidatedToolArgs, WrapRunHandler, WrapToolExecuteHandler
from pydantic_ai.durable_exec import (
    JSON_CODEC,
    BaseDurabilityCapability,
    DurabilityEngineSpec,
    ExternalEventWaiter,
    conversation_id_from_run_id,
)
from pydantic_ai.messages import AgentStreamEvent, PartDeltaEvent, PartStartEvent, TextPart, TextPartDelta, ToolCallPart
from pydantic_ai.models import Model
from pydantic_ai.tools import AgentDepsT
from pydantic_ai.toolsets import AbstractToolset

from .. import aio
from .._adapting import Declaration, ToolDeclarations
from .._context import current, in_agent
from .._executing import emit
from .._step import Builtin, step
from ._backend import Backend
from ._questions import Waiter, ask_about
from ._stamps import real_time, recorded_times, start
from ._tools import ToolCalls
from ._toolsets import Declared, declared_name, expecting_a_record, guard

_begun: contextvars.ContextVar[tuple[str, datetime]] = contextvars.ContextVar("onceward.begun")


class OncewardDurability(BaseDurabilityCapability[AgentDepsT]):
    """Records an agent's model requests and tool calls in the Onceward run that it is called from.

    Args:
        tools: `step` or `effect`, bare or with options, by the tools' names. One that is left out is an effect. One
            that is `None` is part of the agent's own code, and makes its own recorded calls.
        model: The declaration of model requests.
        stream: Whether every request is streamed. The text of those that are streamed goes to the run's stream.
        models: Further instances of models that a run may choose, by name.
        event_stream_handler: Gets the events inside steps, and so not again on a replay.
        name: What the names of recorded calls begin with. By default, the agent's name.
    """

    engine_spec = DurabilityEngineSpec(
        engine_name="Onceward",
        durable_unit_noun="call",
        durable_container_noun="run",
        codec=JSON_CODEC,
        unsupported_runtime_toolset_kinds=frozenset(["function", "mcp", "dynamic"]),
    )
    _backend: Backend

    def __init__(
        self,
        *,
        tools: ToolDeclarations | None = None,
        model: Declaration = step,
        stream: bool = False,
        models: Mapping[str, Model] | None = None,
        event_stream_handler: EventStreamHandler[AgentDepsT] | None = None,
        name: str | None = None,
    ) -> None:
        async def handle(ctx: RunContext[AgentDepsT], events: AsyncIterable[AgentStreamEvent]) -> None:
            events = _emitting(events)
            if event_stream_handler is not None:
                await event_stream_handler(ctx, events)
            async for _ in events:
                pass

        # A handler is the one public hook that sees a model's events as they come.
        super().__init__(models=models, event_stream_handler=handle, name=name)
        self._calls, self._model = ToolCalls(tools), model
        self._has_handler, self._streams = event_stream_handler is not None, stream

    def for_agent(self, agent: AbstractAgent[AgentDepsT, Any]) -> AbstractCapability[AgentDepsT]:
        named = copy.copy(self)
        named.name = self.name or agent.name or "agent"
        named._backend = Backend(named.name, self._model, self._calls, self._has_handler)
        return super(OncewardDurability, named).for_agent(agent)

    def get_durable_operation_backend(self) -> Backend:
        return self._backend

    @property
    def in_durable_context(self) -> bool:
        """Always, as Pydantic AI would otherwise carry on undurably."""
        return True

    @property
    def has_wrap_run_event_stream(self) -> bool:
        """Pydantic AI streams every request if this is true."""
        return self._streams or self._has_handler

    def get_default_run_id(self) -> str:
        _begun.set(begun := self._begin())
        return begun[0]

    def _begin(self) -> tuple[str, datetime]:
        if current.get() is None:
            in_agent(f"the Pydantic AI agent {self.name!r}")
        return start()

    def get_default_conversation_id(self, run_id: str) -> str:
        return conversation_id_from_run_id(run_id)

    def get_run_clock(self) -> Callable[[], datetime]:
        """A run's own `timeout=` is measured in real time, and not by the clock that stamps messages."""
        return real_time

    async def wrap_run(self, ctx: RunContext[AgentDepsT], *, handler: WrapRunHandler) -> AgentRunResult[Any]:
        begun = _begun.get(None)
        with recorded_times((begun if begun and begun[0] == ctx.run_id else self._begin())[1]):
            return await super().wrap_run(ctx, handler=handler)

    def get_wrapper_toolset(self, toolset: AbstractToolset[AgentDepsT]) -> AbstractToolset[AgentDepsT]:
        guarded = guard(toolset, self._backend.toolset_ids)
        return Declared(super().get_wrapper_toolset(guarded) or guarded, self._calls)

    async def wrap_tool_execute(
        self,
        ctx: RunContext[AgentDepsT],
        *,
        call: ToolCallPart,
        tool_def: ToolDefinition,
        args: ValidatedToolArgs,
        handler: WrapToolExecuteHandler,
    ) -> Any:
        with contextlib.nullcontext() if tool_def.name in self._calls.inline else expecting_a_record(ctx, tool_def):
            return await super().wrap_tool_execute(ctx, call=call, tool_def=tool_def, args=args, handler=handler)

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[AgentDepsT], *, requests: DeferredToolRequests
    ) -> DeferredToolResults:
        return await ask_about(requests, lambda name: declared_name(ctx, name) in self._calls.with_terms)

    def external_event_waiter(self) -> ExternalEventWaiter:
        return Waiter()

    async def durable_sleep(self, seconds: float) -> None:
        await aio.sleep(await _delay(seconds))


@step(name=Builtin("onceward.delay"), ignore="seconds", max_repeats=None)
async def _delay(seconds: float) -> float:
    """A timer is identified by its length, which may have been worked out from the clock or by chance."""
    return max(seconds, 0)


async def _emitting(events: AsyncIterable[AgentStreamEvent]) -> AsyncIterator[AgentStreamEvent]:
    async for event in events:
        match event:
            case PartStartEvent(part=TextPart(content=text)) | PartDeltaEvent(delta=TextPartDelta(content_delta=text)):
                if text:
                    emit(text)
        yield event

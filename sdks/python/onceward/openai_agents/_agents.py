"""Running copies of an agent and of those that it hands off to."""

import contextlib
import copy
import dataclasses
import functools
import inspect
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable
from typing import Any, Generic, TypeVar, cast

from agents import (
    Agent,
    FunctionTool,
    Handoff,
    InputGuardrail,
    Model,
    OutputGuardrail,
    RunConfig,
    RunContextWrapper,
    Runner,
    RunResult,
    RunResultStreaming,
    Tool,
    ToolOriginType,
    TResponseInputItem,
)
from agents.sandbox import SandboxAgent
from agents.tool_context import ToolContext
from pydantic_core import to_jsonable_python

from .._adapting import Declaration, Recorder, ToolDeclarations
from .._changes import watching_async
from .._context import InCall, current, in_agent, refuse, scope
from .._errors import Invalid
from .._model_calls import ModelCalls
from .._step import step
from .._values import encode
from ._models import DurableModel, DurableProvider
from ._sessions import DurableSession
from ._tools import Toolbox, comes_from, intercepted, own_errors

C = TypeVar("C")
G = TypeVar("G", InputGuardrail[Any], OutputGuardrail[Any])

_GUARDRAILS = Recorder("openai_agents.guardrail", step)
# The attribute by which a copy leads to its original.
_ORIGINAL = "_onceward_original"


def durable(agent: Agent[C], *, tools: ToolDeclarations | None = None, model: Declaration = step) -> "DurableAgent[C]":
    """Lets `agent`, and those that it hands off to, run durably inside an `onceward.agent`. They are not changed.

    Args:
        tools: `onceward.step` or `onceward.effect` for tools by name. One that is left out is an effect, and one that
            is `None` is the agent's own code.
        model: The declaration of requests to a model, such as `onceward.step(retries=3)`.
    """
    return DurableAgent(agent, tools, model)


class DurableAgent(Generic[C]):
    """Has the methods of the SDK's `Runner`, with the same options, less the agent."""

    def __init__(self, agent: Agent[C], tools: ToolDeclarations | None, model: Declaration) -> None:
        if not isinstance(agent, Agent):
            raise Invalid(f"expected an Agent of the OpenAI Agents SDK, not a {type(agent).__name__}")
        self._agent, self._toolbox = _original(agent), Toolbox(tools)
        self._requests = ModelCalls("openai_agents.model", model)
        team = _team(self._agent)
        for member in team:
            self._copy(member, {})
        self._unlisted = self._toolbox.names - _names(tool for member in team for tool in member.tools)
        if not any(member.mcp_servers for member in team):
            self._toolbox.declared.check(self._toolbox.names - self._unlisted)

    async def run(self, input: str | list[TResponseInputItem], **options: Any) -> RunResult:
        """As `Runner.run`. To go on from a result, give its `last_agent` as `starting_agent`."""
        with own_errors():
            return await Runner.run(**self._arguments(input, options))

    def run_sync(self, input: str | list[TResponseInputItem], **options: Any) -> RunResult:
        """As `Runner.run_sync`."""
        with own_errors():
            return Runner.run_sync(**self._arguments(input, options))

    def run_streamed(self, input: str | list[TResponseInputItem], **options: Any) -> RunResultStreaming:
        """As `Runner.run_streamed`. A reply's events come once it is recorded, and its text is emitted as it comes."""
        result = Runner.run_streamed(**self._arguments(input, options))
        its_events: Callable[[], Any] = result.stream_events

        async def stream_events() -> AsyncGenerator[Any, None]:
            with own_errors():
                async with contextlib.aclosing(its_events()) as events:
                    async for event in events:
                        yield event

        vars(result)["stream_events"] = stream_events
        return result

    def as_tool(self, tool_name: str | None, tool_description: str | None, **options: Any) -> FunctionTool:
        """As `Agent.as_tool`. The agent's own calls are recorded, one by one."""

        async def record(context: ToolContext[Any], arguments: object, work: Callable[[], Awaitable[Any]]) -> Any:
            context.run_config = self._config(context.run_config)
            with scope(f"call {context.tool_call_id:.100}"):
                return await work()

        tool = self._copy(self._agent, {}).as_tool(tool_name, tool_description, **self._options(options))
        return intercepted(tool, record)

    def _arguments(self, input: object, options: dict[str, Any]) -> dict[str, Any]:
        if current.get() is None:
            in_agent(f"the agent {self._agent.name}")
        if not isinstance(input, str | list):
            raise Invalid(f"a durable agent takes text or a list of items, not a {type(input).__name__}")
        agent = self._copy(options.get("starting_agent") or self._agent, {})
        options = options | {"run_config": options.get("run_config") or RunConfig()}
        return self._options(options) | {"starting_agent": agent, "input": input}

    def _options(self, options: dict[str, Any]) -> dict[str, Any]:
        converters: dict[str, Callable[[Any], Any]] = {"run_config": self._config, "session": DurableSession}
        return {
            name: converters[name](it) if name in converters and it is not None else it for name, it in options.items()
        }

    def _config(self, given: RunConfig | dict[str, Any] | None) -> RunConfig:
        config = copy.copy(given) if isinstance(given, RunConfig) else RunConfig(**given or {})
        for option in ("sandbox", "input_queue"):
            if getattr(config, option) is not None:
                raise Invalid(f"what comes of RunConfig.{option} cannot be recorded, so a durable agent cannot have it")
        config.model = self._model(config.model)
        config.model_provider = DurableProvider(config.model_provider, self._requests)
        config.input_guardrails = [_recorded(it) for it in config.input_guardrails or []]
        config.output_guardrails = [_recorded(it) for it in config.output_guardrails or []]
        return config

    def _model(self, model: str | Model | None) -> str | Model | None:
        """A name stays a name, as the SDK chooses default settings by it."""
        return DurableModel(model, self._requests) if isinstance(model, Model) else model

    def _copy(self, agent: Agent[Any], made: dict[int, Agent[Any]]) -> Agent[Any]:
        """`made` has the copies so far, by the ids of their originals, as hand-offs may go in a circle."""
        agent = _original(agent)
        if id(agent) in made:
            return made[id(agent)]
        if isinstance(agent, SandboxAgent):
            raise Invalid(f"{agent.name} works in a sandbox, which cannot be made durable")
        twin = made[id(agent)] = copy.copy(agent)

        async def get_all_tools(run_context: RunContextWrapper[Any]) -> list[Tool]:
            await self._check_listed(run_context)
            return [self._toolbox.convert(it) for it in await type(agent).get_all_tools(twin, run_context)]

        vars(twin).update({_ORIGINAL: agent, "get_all_tools": get_all_tools})
        twin.model = self._model(agent.model)
        # MCP tools are left until they are asked for, when the SDK has added the agent's rule for their approval.
        twin.tools = [it if comes_from(it, ToolOriginType.MCP) else self._toolbox.convert(it) for it in agent.tools]
        twin.handoffs = [
            self._copy(it, made) if isinstance(it, Agent) else self._lead(it, made) for it in agent.handoffs
        ]
        twin.input_guardrails = [_recorded(it) for it in agent.input_guardrails]
        twin.output_guardrails = [_recorded(it) for it in agent.output_guardrails]
        return twin

    def _lead(self, handoff: Handoff[Any, Any], made: dict[int, Agent[Any]]) -> Handoff[Any, Any]:
        """The same hand-off, to a copy of whichever agent it chooses."""

        async def invoke(context: RunContextWrapper[Any], arguments: str) -> Agent[Any]:
            return self._copy(await handoff.on_invoke_handoff(context, arguments), made)

        twin = copy.copy(handoff)
        twin.on_invoke_handoff = invoke
        return twin

    async def _check_listed(self, context: RunContextWrapper[Any]) -> None:
        """Only a connected MCP server can say whether a declaration is of one of its tools."""
        if unlisted := self._unlisted:
            listed = _names([tool for member in _team(self._agent) for tool in await member.get_mcp_tools(context)])
            self._toolbox.declared.check(listed | (self._toolbox.names - unlisted))
            self._unlisted = frozenset()


def _original(agent: Agent[Any]) -> Agent[Any]:
    return cast(Agent[Any], vars(agent).get(_ORIGINAL, agent))


def _names(tools: Iterable[Tool]) -> frozenset[str]:
    return frozenset(it.qualified_name for it in tools if isinstance(it, FunctionTool))


def _team(first: Agent[Any]) -> list[Agent[Any]]:
    """The agents that can be seen to be reachable from `first`. A hand-off that was built by hand shows none."""
    team = [first]
    for member in team:
        for it in member.handoffs:
            target = reference() if (reference := getattr(it, "_agent_ref", None)) else it
            if isinstance(target, Agent) and not any(target is known for known in team):
                team.append(target)
    return team


def _recorded(guardrail: G) -> G:
    """A guardrail often asks a model, and a replay must trip where the first execution did."""
    check: Callable[..., Any] = guardrail.guardrail_function
    if isinstance(check, functools.partial) and check.func is _guard:
        return guardrail
    name = guardrail.get_name()
    return dataclasses.replace(guardrail, name=name, guardrail_function=functools.partial(_guard, name, check))


async def _guard(name: str, check: Callable[..., Any], context: Any, agent: Agent[Any], subject: object) -> Any:
    async def work() -> Any:
        verdict = check(context, agent, subject)
        verdict = await verdict if inspect.isawaitable(verdict) else verdict
        try:
            encode(cast(InCall, current.get()).drive.store, verdict.output_info, "output_info")
        except Invalid as error:
            refuse(f"the guardrail {name} gave a verdict whose {error}")
        return verdict

    plain = to_jsonable_python(subject, fallback=str)
    record = functools.partial(_GUARDRAILS.call_async, {"guardrail": name, "agent": agent.name, "subject": plain})
    return await watching_async(name, "", context.context, record, work, reply=plain)

"""Seeing to it that each tool runs as it was declared, and that none goes unrecorded by accident."""

import contextlib
import contextvars
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

from pydantic_ai import RunContext, ToolDefinition
from pydantic_ai.toolsets import AbstractToolset, FunctionToolset, ToolsetTool, WrapperToolset

from .._adapting import setting
from .._context import refuse
from ._tools import Offered, ToolCalls, offered

# In the metadata of each tool that is the agent's own, with its name. A capability may rename it, and keeps this.
_OWN = "onceward.recorded"

_reached: contextvars.ContextVar[list[str]] = contextvars.ContextVar("onceward.reached")
_may_go_unrecorded = contextvars.ContextVar("onceward.may_go_unrecorded", default=False)


def _refuse(name: str, why: str) -> NoReturn:
    refuse(f"the tool {name} cannot be recorded, as {why}. To run it on every replay, declare it as None")


@contextlib.contextmanager
def expecting_a_record(ctx: RunContext[Any], tool: ToolDefinition) -> Iterator[None]:
    """Another capability's wrapper is outside the toolsets that are recorded. It may add a tool, or answer for one."""
    listed = ctx.tool_manager and (ctx.tool_manager.tools or {}).get(tool.name)
    # Pydantic AI's own tools, such as the one that searches for tools, only lead to the others.
    if tool.tool_kind is not None or (listed and type(listed.toolset).__module__.startswith("pydantic_ai.toolsets._")):
        yield
        return
    if _OWN not in (tool.metadata or {}):
        _refuse(tool.name, "a capability adds it in get_wrapper_toolset; have the capability give it in get_toolset")
    with setting(_reached, []) as reached:
        yield
    if not reached:
        _refuse(tool.name, "a capability's toolset answered for it; answer from a hook, with SkipToolExecution")


def declared_name(ctx: RunContext[Any], name: str) -> object:
    """The name by which the tool that the model knows as `name` is declared, if it is the agent's own."""
    listed = (ctx.tool_manager.tools or {}).get(name) if ctx.tool_manager else None
    return (listed.tool_def.metadata or {}).get(_OWN) if listed else None


def guard(toolset: AbstractToolset[Any], recorded_ids: Collection[str]) -> AbstractToolset[Any]:
    return toolset.visit_and_replace(lambda leaf: leaf if leaf.id in recorded_ids else _Foreign(leaf))


@dataclass
class _Foreign(WrapperToolset[Any]):
    """A toolset of a class for which Pydantic AI has no durable operation."""

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        if not _may_go_unrecorded.get():
            _refuse(offered.get().name, "its toolset has a class of its own; give that to a DynamicToolset")
        return await super().call_tool(name, tool_args, ctx, tool)


@dataclass
class Declared(WrapperToolset[Any]):
    """All of an agent's toolsets in one run, where the tools have their full names."""

    calls: ToolCalls
    listed: set[str] = field(default_factory=set)

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        tools = await super().get_tools(ctx)
        self.listed.update(tools)
        for name in sorted(self.calls.recorded - self.listed):
            # A `prepare` function can hide a tool for a while, perhaps behind a prefix, and a server can add one.
            if all(isinstance(it, FunctionToolset) and not name.endswith(tuple(it.tools)) for it in self._leaves()):
                refuse(f"tools declares {name!r}, and the agent has no such tool")
        return {name: _with_metadata(it, (it.tool_def.metadata or {}) | {_OWN: name}) for name, it in tools.items()}

    def _leaves(self) -> list[AbstractToolset[Any]]:
        leaves: list[AbstractToolset[Any]] = []
        self.wrapped.apply(leaves.append)
        return leaves

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        _reached.get([]).append(name)
        tool = _with_metadata(tool, {key: it for key, it in (tool.tool_def.metadata or {}).items() if key != _OWN})
        opts_out = tool.tool_def.durable is False
        if opts_out and name in self.calls.recorded:
            _refuse(name, "it has durable=False")
        unseen = self.calls.effects - self.listed
        hidden = unseen & {known for it in self._leaves() if isinstance(it, FunctionToolset) for known in it.tools}
        with (
            setting(offered, Offered(name, tool.tool_def.parameters_json_schema, unseen - hidden, hidden)),
            setting(_may_go_unrecorded, opts_out or name in self.calls.inline),
        ):
            return await super().call_tool(name, tool_args, ctx, tool)


def _with_metadata(tool: ToolsetTool[Any], metadata: dict[str, Any]) -> ToolsetTool[Any]:
    return replace(tool, tool_def=replace(tool.tool_def, metadata=metadata or None))

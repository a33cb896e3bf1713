"""Seeing to it that each tool runs as it was declared, and that none goes unrecorded by accident."""

import contextlib
import contextvars
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai.toolsets import AbstractToolset, FunctionToolset, ToolsetTool, WrapperToolset

from .._adapting import setting, warn_once
from .._errors import Invalid
from ._tools import ToolCalls, called_as, takes

_reached: contextvars.ContextVar[list[str]] = contextvars.ContextVar("onceward.reached")
_may_go_unrecorded = contextvars.ContextVar("onceward.may_go_unrecorded", default=False)


def _unrecordable(name: str, why: str) -> Invalid:
    return Invalid(f"the tool {name} cannot be recorded, as {why}. To run it on every replay, declare it as None")


@contextlib.contextmanager
def expecting_a_record(name: str) -> Iterator[None]:
    """Another capability may answer a call before it gets to the agent's toolsets, and that shows only afterwards."""
    with setting(_reached, []) as reached:
        yield
    if not reached:
        warn_once(
            f"a capability answered a call of {name}, which is not recorded and runs again on a replay; "
            "if that is safe, declare the tool as None"
        )


def guard(toolset: AbstractToolset[Any], recorded_ids: Collection[str]) -> AbstractToolset[Any]:
    return toolset.visit_and_replace(lambda leaf: leaf if leaf.id in recorded_ids else _Foreign(leaf))


@dataclass
class _Foreign(WrapperToolset[Any]):
    """A toolset of a class for which Pydantic AI has no durable operation."""

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        if not _may_go_unrecorded.get():
            raise _unrecordable(called_as.get(), "its toolset has a class of its own; give that to a DynamicToolset")
        return await super().call_tool(name, tool_args, ctx, tool)


@dataclass
class Declared(WrapperToolset[Any]):
    """All of an agent's toolsets, where the tools have their full names."""

    calls: ToolCalls

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        tools = await super().get_tools(ctx)
        for name in sorted(self.calls.recorded - tools.keys()):
            if not self._may_appear(name):
                raise Invalid(f"tools declares {name!r}, and the agent has no such tool")
            warn_once(f"tools declares {name!r}, and the agent has no such tool at present; is it misspelt?")
        return tools

    def _may_appear(self, name: str) -> bool:
        """A `prepare` function can hide a tool for a while, perhaps behind a prefix, and a server can add one."""
        leaves: list[AbstractToolset[Any]] = []
        self.wrapped.apply(leaves.append)
        return any(name.endswith(tuple(leaf.tools)) if isinstance(leaf, FunctionToolset) else True for leaf in leaves)

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        _reached.get([]).append(name)
        opts_out = tool.tool_def.durable is False
        if opts_out and name in self.calls.recorded:
            raise _unrecordable(name, "it has durable=False")
        with (
            setting(called_as, name),
            setting(takes, tool.tool_def.parameters_json_schema),
            setting(_may_go_unrecorded, opts_out or name in self.calls.inline),
        ):
            return await super().call_tool(name, tool_args, ctx, tool)

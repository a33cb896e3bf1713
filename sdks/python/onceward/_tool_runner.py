"""The tools of Anthropic's `tool_runner`, as recorded calls.

A runner can be made in several ways, and offers no hook round its tools. So the methods of its base classes that
call a tool are wrapped, and give it a stand-in for the tool. A runner whose client is not durable is left as it is.
"""

import contextlib
import copy
import functools
import json
import traceback
from collections.abc import Iterable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import pydantic
from anthropic.lib.tools import ToolError
from anthropic.lib.tools._beta_runner import BaseAsyncToolRunner, BaseSyncToolRunner
from anthropic.types.beta import BetaToolUseBlock

from ._adapting import NOT_MADE, Declined, ToolDeclarations, Tools, why_not_made
from ._context import InCall, current
from ._errors import Invalid
from ._modes import is_async

# Marks a recorded result that is the content of a `ToolError`.
_ERROR = "onceward.anthropic.error"


class _Escape(BaseException):
    """Carries its cause past the runner, which tells the model of any `Exception` and goes on."""


class RunnerTools:
    """What a durable client knows of the tools of its runners."""

    def __init__(self, declared: ToolDeclarations | None) -> None:
        self._tools, self._declared = Tools(declared), dict(declared or {})
        _wrap_runners()

    def stand_in(self, runner: Any, tool: Any, use: BetaToolUseBlock) -> Any:
        """What the runner is to call for `use`, in place of a tool or a toolset."""
        name = f"{use.toolset_name}.{use.name}" if use.toolset_name else use.name
        is_decorated = hasattr(getattr(tool, "func", None), "_definition")
        if name in self._declared:
            if self._declared[name] is None:
                return tool
            if is_decorated:
                raise Invalid(f"{name} is declared in tools= and by a decorator; keep one of the two")
        elif is_decorated or isinstance(current.get(), InCall):
            return tool
        else:
            # One client may serve runners with different tools, so this waits until a misspelling could matter.
            members = (it for it in self._declared if it.partition(".")[0] in runner._toolsets_by_family)
            self._tools.check([*runner._runnable_tools(), *runner._tool_overrides, *members])
        call = _Call(self._tools, name, tool, use)
        stand_in = copy.copy(tool) if use.toolset_name else SimpleNamespace(name=tool.name)
        stand_in.call = call.awaiting if is_async(tool.call) else call.blocking
        return stand_in


class _Call:
    """One call of a tool. A `ToolError` is the tool's answer to the model, as MCP's errors are, and so is a result."""

    def __init__(self, tools: Tools, name: str, tool: Any, use: BetaToolUseBlock) -> None:
        self._tools, self._tool, self._identity = tools, tool, (name, use.id, use.input)
        self._schema = getattr(tool, "input_schema", None)
        self._function = getattr(tool, "func", None)

    def blocking(self, *given: Any) -> Any:
        def work() -> Any:
            try:
                return _write(self._tool.call(*given))
            except (ToolError, ValueError) as error:
                return self._write_error(error)

        with _for_the_runner():
            return _read(self._tools.call(*self._identity, work, self._schema, function=self._function))

    async def awaiting(self, *given: Any) -> Any:
        async def work() -> Any:
            try:
                return _write(await self._tool.call(*given))
            except (ToolError, ValueError) as error:
                return self._write_error(error)

        with _for_the_runner():
            return _read(await self._tools.call_async(*self._identity, work, self._schema, function=self._function))

    def _write_error(self, error: Exception) -> Any:
        if isinstance(error, ToolError):
            return {_ERROR: _write(error.content)}
        if self._never_began(error):
            raise Declined({"message": str(error)})
        raise error

    def _never_began(self, error: Exception) -> bool:
        """The client blames the arguments for any `ValidationError`, even one that a tool raises after it has acted."""
        code = getattr(self._function, "__code__", None)
        if code is None or not isinstance(error.__cause__, pydantic.ValidationError):
            return False
        frames = (frame for it in (error, error.__cause__) for frame, _ in traceback.walk_tb(it.__traceback__))
        return all(frame.f_code is not code for frame in frames)


def _write(content: Any) -> Any:
    """Blocks may come from a generator, and those of the MCP helpers are of a subclass of `dict`."""
    if isinstance(content, str | Mapping | pydantic.BaseModel) or not isinstance(content, Iterable):
        return content
    return [dict(block) if isinstance(block, Mapping) else block for block in content]


def _read(recorded: Any) -> Any:
    if isinstance(recorded, dict) and _ERROR in recorded:
        raise ToolError(recorded[_ERROR])
    # A person who settles a doubt may give any JSON.
    return recorded if isinstance(recorded, str | list | None) else json.dumps(recorded, default=str)


@contextlib.contextmanager
def _for_the_runner() -> Iterator[None]:
    try:
        yield
    except NOT_MADE as error:
        raise ToolError(why_not_made(error)) from None
    except Invalid as refusal:
        raise _Escape from refusal


@contextlib.contextmanager
def _past_the_runner() -> Iterator[None]:
    try:
        yield
    except _Escape as escape:
        assert escape.__cause__
        raise escape.__cause__ from None


def _stand_in(runner: Any, tool: Any, use: BetaToolUseBlock) -> Any:
    tools = getattr(runner._client, "_runner_tools", None)
    return tools.stand_in(runner, tool, use) if isinstance(tools, RunnerTools) and tool is not None else tool


@functools.cache
def _wrap_runners() -> None:
    for cls in (BaseSyncToolRunner, BaseAsyncToolRunner):
        _wrap(cls)


def _wrap(cls: Any) -> None:
    run_tool, run_member, toolset_for = cls._run_tool, cls._run_toolset_member, cls._toolset_for

    def letting_out(method: Any) -> Any:
        def blocking(*args: Any) -> Any:
            with _past_the_runner():
                return method(*args)

        async def awaiting(*args: Any) -> Any:
            with _past_the_runner():
                return await method(*args)

        return awaiting if cls is BaseAsyncToolRunner else blocking

    cls._run_tool = letting_out(lambda runner, tool, use: run_tool(runner, _stand_in(runner, tool, use), use))
    cls._run_toolset_member = letting_out(run_member)
    cls._toolset_for = lambda runner, use: _stand_in(runner, toolset_for(runner, use), use)

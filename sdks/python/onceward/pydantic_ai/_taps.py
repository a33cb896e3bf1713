"""Two facts that Pydantic AI drops before any of its hooks is called.

Each is read by wrapping one of its functions. The wrappers change nothing, and note nothing outside a recorded call.
"""

import contextlib
import contextvars
from collections.abc import Awaitable, Mapping
from dataclasses import dataclass
from typing import Any

from pydantic_ai.durable_exec import _toolset
from pydantic_ai.usage import RequestUsage

from .._adapting import setting


@dataclass
class Dropped:
    # What a tool raised. Only its message is kept, which does not tell an MCP server's "no" from its silence.
    error: Exception | None = None
    # A reply's total of tokens, which is the only place where Gemini counts its reasoning.
    total_tokens: int | None = None


_dropped: contextvars.ContextVar[Dropped] = contextvars.ContextVar("onceward.dropped")


def noting_what_is_dropped() -> contextlib.AbstractContextManager[Dropped]:
    return setting(_dropped, Dropped())


_wrap_result, _extract = _toolset.wrap_tool_call_result, vars(RequestUsage)["extract"].__func__


async def _wrap_result_noting_the_error(call: Awaitable[Any]) -> Any:
    async def noting() -> Any:
        try:
            return await call
        except Exception as error:
            _dropped.get(Dropped()).error = error
            raise

    return await _wrap_result(noting())


def _extract_noting_the_total(cls: type, /, data: Any, **options: Any) -> Any:
    if isinstance(data, Mapping) and isinstance(usage := data.get("usage"), Mapping):
        _dropped.get(Dropped()).total_tokens = usage.get("total_tokens")
    return _extract(cls, data, **options)


vars(_toolset)["wrap_tool_call_result"] = _wrap_result_noting_the_error
type.__setattr__(RequestUsage, "extract", classmethod(_extract_noting_the_total))

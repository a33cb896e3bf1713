"""Letting other threads and tasks make calls in a run."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, cast

from ._context import at, current, in_agent
from ._modes import is_async

P = ParamSpec("P")
T = TypeVar("T")


def bind(function: Callable[P, T]) -> Callable[P, T]:
    """Lets `function` make calls in the current run, from whichever thread it is called on."""
    where = current.get() or in_agent("bind")

    def bound(*args: Any, **kwargs: Any) -> Any:
        with at(where):
            return function(*args, **kwargs)

    async def bound_async(*args: Any, **kwargs: Any) -> Any:
        with at(where):
            return await cast(Any, function(*args, **kwargs))

    return cast(Callable[P, T], functools.wraps(function)(bound_async if is_async(function) else bound))

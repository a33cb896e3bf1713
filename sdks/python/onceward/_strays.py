"""Telling an interruption from an error that only looks like one.

Ctrl-C, an exit, or the cancelling of a call's task stops the run where it is, and records nothing. But a library can
let out a `CancelledError` from a task of its own, or raise a timeout that is no `Exception`. Nobody has asked the run
to stop then, so the attempt has simply failed.
"""

import asyncio
import sys

from ._values.errors import members
from ._values.insides import is_library

# Their `BaseException`s are meant to unwind whatever is running.
_INTERRUPTERS = frozenset(["builtins", "_pytest", "greenlet", "onceward", "streamlit"])


def cancellations() -> int:
    """How often the current task has been asked to stop."""
    task = asyncio.current_task()
    return task.cancelling() if sys.version_info >= (3, 11) and task is not None else 0


def as_failure(error: BaseException, name: str, before: int | None) -> Exception:
    """The ordinary error that `error` amounts to. If it is a real interruption, this raises it.

    `before` is what `cancellations` was when an async function was called, and `None` for a plain one.
    """
    if isinstance(error, Exception):
        return error
    # Python 3.10 keeps no count. There an async function has a task of its own, which reports its own cancellation.
    is_asked_for = before is not None and (sys.version_info < (3, 11) or cancellations() > before)
    if is_asked_for or not _is_stray(error):
        raise error
    failure = RuntimeError(f"{name} raised {type(error).__name__}, though nothing had interrupted it")
    failure.__cause__ = error
    return failure


def _is_stray(error: BaseException) -> bool:
    if group := members(error):
        return all(isinstance(it, Exception) or _is_stray(it) for it in group)
    module = type(error).__module__
    return module == "pyo3_runtime" or (is_library(module) and module.partition(".")[0] not in _INTERRUPTERS)

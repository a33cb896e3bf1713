"""Steps that are called inside another call. They are plain functions and are not recorded, but their costs count."""

import contextvars
from dataclasses import dataclass

from ._context import InCall, current
from ._modes import Mode
from ._native import Execution, Policy, Value


@dataclass(frozen=True)
class Inner:
    """A step with a cost, inside `outer`. Within a `with` block, what is spent takes the place of that cost."""

    outer: InCall
    execution: Execution | None

    @classmethod
    async def enter(cls, mode: Mode, outer: InCall, name: str, policy: Policy, args: Value | None = None) -> "Inner":
        """Waits until its cost has been reserved. Inside a lookup nothing is."""
        within = spender(outer)
        return cls(outer, within and await mode.wait(within.enter(name, policy, args)))

    def leave(self) -> None:
        if self.execution is not None:
            self.execution.leave()

    def __enter__(self) -> None:
        vars(self)["_before"] = _innermost.get()
        _innermost.set(self)

    def __exit__(self, *_: object) -> None:
        self.leave()
        # A coroutine that is collected unfinished is unwound in somebody else's context.
        if _innermost.get() is self:
            _innermost.set(vars(self)["_before"])


_innermost: contextvars.ContextVar[Inner | None] = contextvars.ContextVar("onceward.inner", default=None)


def spender(where: InCall | None = None) -> Execution | None:
    """Whom to tell what is spent here: the innermost step with a cost, or else the attempt itself."""
    here, inner = where or current.get(), _innermost.get()
    if not isinstance(here, InCall):
        return None
    return inner.execution if inner is not None and inner.outer is here else here.execution

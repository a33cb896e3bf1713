"""The timers that an agent's own code sets, which the driver records so that each race comes out the same again."""

import asyncio
import contextvars
import functools
import math
from collections.abc import Callable
from typing import Any

from .._context import InAgent
from .._errors import OncewardError, Stopped
from .._groups import runner
from .._modes import AWAITING
from .._native import Call
from .polling import refuse_if_polling

# The driver takes a timer for a heartbeat if it is this short and repeats, or if it has repeated this often.
_SHORT_SECONDS = 2.0
_MOST_REPEATS = 100


class Timer(asyncio.TimerHandle):
    """Fires when the driver says so. If the driver cannot say any more, it is the plain timer that it was."""

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        here: InAgent,
        origin: str,
        span: float,
        action: "functools.partial[object]",
        context: contextvars.Context | None,
    ) -> None:
        self.loop, self.origin, self.span, self.action = loop, origin, span, action
        self._call: Call | None = None
        self._withdraw: Callable[[], object] = lambda: None
        self._drive, self._groups = here.drive, list(here.group.and_outer())
        super().__init__(loop.time() + span, _for_any_time(action), (), loop, context)
        for group in self._groups:
            group.timers.add(self)
        here.drive.group.note_pause(here.group, runner())
        try:
            self._call = here.drive.driver.timer(here.place, origin, math.ceil(max(span, 0) * 1000))
            self._withdraw = AWAITING.then(loop, self._call.start(), self._due)
        except (OncewardError, Stopped):
            self.become_plain()
        if self._is_heartbeat() and not isinstance(sleeper := runner(), int):
            # Not at once, as a timeout is set just before the call that it is for.
            AWAITING.when_settled(loop, functools.partial(self._look_for_polling, sleeper))

    # The base class compares times, and two timers may have the same.
    __eq__, __hash__ = object.__eq__, object.__hash__

    @property
    def is_handed_over(self) -> bool:
        return self._call is not None

    def cancel(self) -> None:
        if self._call is not None:
            self._drive.cancel(self._call)
        self._end()
        asyncio.Handle.cancel(self)

    def _is_heartbeat(self) -> bool:
        return self._drive.group.repeats(self.origin) >= (1 if self.span <= _SHORT_SECONDS else _MOST_REPEATS)

    def _look_for_polling(self, sleeper: "asyncio.Task[Any]") -> None:
        if self.is_handed_over and self._is_heartbeat():
            refuse_if_polling(self._drive, sleeper, self.origin.split()[0])

    def _due(self, result: Callable[[], object]) -> None:
        try:
            result()
        except BaseException:
            self.become_plain()
        else:
            self._withdraw = AWAITING.when_settled(self.loop, self._fire)

    def become_plain(self) -> None:
        self._withdraw()
        self._close()
        if not self.loop.is_closed():
            self._withdraw = contextvars.Context().run(self.loop.call_at, self.when(), self._fire).cancel

    def _fire(self) -> None:
        group = self._drive.group
        group.fired[self.origin] = group.calls_made, group.repeats(self.origin) + 1
        self._end()
        self._run()

    def _end(self) -> None:
        self._withdraw()
        self._withdraw = lambda: None
        self._close()
        for group in self._groups:
            group.timers.discard(self)

    def _close(self) -> None:
        call, self._call = self._call, None
        if call is not None:
            call.close()


def _for_any_time(action: "functools.partial[object]") -> Callable[[], object]:
    """On a replay a timer fires early. AnyIO's cancel scopes read the clock again, so their deadline is moved."""
    scope: Any = getattr(action.func, "__self__", None)
    if type(scope).__name__ == "CancelScope" and type(scope).__module__.startswith("anyio."):
        return lambda: setattr(scope, "deadline", min(scope.deadline, asyncio.get_running_loop().time()))
    return action

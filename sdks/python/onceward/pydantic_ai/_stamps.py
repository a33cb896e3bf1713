"""The ids and times that Pydantic AI puts on messages, made to come out the same on a replay."""

import contextlib
import contextvars
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone

from pydantic_ai._utils import override_now_utc
from pydantic_ai.messages import ModelResponse

from .._adapting import setting
from .._context import InAgent, current
from .._step import Builtin, step


def real_time() -> datetime:
    return datetime.now(timezone.utc)


# Not async: a run that was recorded without this step would then find its calls in another order.
@step(name=Builtin("onceward.pydantic_ai.start"), max_repeats=None)
def start() -> tuple[str, datetime]:
    """The id of an agent's run, and the time at which it began."""
    return str(uuid.uuid4()), real_time()


@dataclass
class _Clock:
    """In the agent's own code it stands at the last time on record."""

    recorded: datetime

    def __call__(self) -> datetime:
        return self.recorded if isinstance(current.get(), InAgent) else real_time()


_clock: contextvars.ContextVar[_Clock] = contextvars.ContextVar("onceward.clock")


@contextlib.contextmanager
def recorded_times(began: datetime) -> Iterator[None]:
    with setting(_clock, _Clock(began)) as clock, override_now_utc(clock):
        yield


def advance_to(response: ModelResponse) -> None:
    if (clock := _clock.get(None)) and response.request_timestamp:
        clock.recorded = max(clock.recorded, response.request_timestamp + (response.duration or timedelta()))

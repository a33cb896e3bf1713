"""The clock and the dice, recorded so that a replay sees what the first execution saw."""

import random as _random
import uuid as _uuid
from collections.abc import Callable, Coroutine
from datetime import datetime
from typing import Any, TypeVar

from ._context import current
from ._step import Builtin, step
from ._views import moment

T = TypeVar("T")


@step(name=Builtin("onceward.now"))
def now() -> datetime:
    """The time in UTC, to the millisecond, recorded."""
    where = current.get()
    assert where is not None
    return moment(where.drive.driver.now_ms())


@step(name=Builtin("onceward.uuid"))
def uuid() -> _uuid.UUID:
    """A random UUID, recorded."""
    return _uuid.uuid4()


@step(name=Builtin("onceward.random"))
def random() -> float:
    """A random number from 0 up to 1, recorded."""
    return _random.SystemRandom().random()


@step(name=Builtin("onceward.run_id"))
def run_id() -> str:
    """The id of the run, recorded. A fork that comes after this call is given its parent's."""
    where = current.get()
    assert where is not None
    return where.drive.id


def _twin(source: Callable[[], T]) -> Callable[[], Coroutine[Any, Any, T]]:
    async def twin() -> T:
        return source()

    twin.__name__, twin.__doc__ = source.__name__, source.__doc__
    return step(name=Builtin(f"onceward.{source.__name__}"))(twin)


now_async, uuid_async, random_async = _twin(now), _twin(uuid), _twin(random)
run_id_async = _twin(run_id)

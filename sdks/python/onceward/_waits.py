"""Waiting for people and for time."""

import functools
import json
from datetime import datetime, timezone
from typing import Any, TypeVar, overload

from ._call import Raise, unwrap
from ._context import in_agent, making
from ._errors import Invalid
from ._modes import AWAITING, BLOCKING, Mode, complete
from ._native import Failure, Outcome, Policy, Value
from ._options import Duration, millis, text
from ._schema import Shape
from ._values import Hints, Misfit, decode, decode_error, encode

T = TypeVar("T")


@overload
def ask(name: str, question: object = None, *, answer: type[T], timeout: Duration | None = None) -> T: ...
@overload
def ask(name: str, question: object = None, *, answer: Any = Any, timeout: Duration | None = None) -> Any: ...
def ask(name: str, question: object = None, *, answer: Any = Any, timeout: Duration | None = None) -> Any:
    """Asks a person, and returns their answer, which must be of the type `answer`. Raises `Expired` after `timeout`."""
    return unwrap(complete(_wait(BLOCKING, "question", name, question, answer, millis("timeout", timeout))))


@overload
async def ask_async(name: str, question: object = None, *, answer: type[T], timeout: Duration | None = None) -> T: ...
@overload
async def ask_async(
    name: str, question: object = None, *, answer: Any = Any, timeout: Duration | None = None
) -> Any: ...
async def ask_async(name: str, question: object = None, *, answer: Any = Any, timeout: Duration | None = None) -> Any:
    """The twin of `onceward.ask`."""
    return unwrap(await _wait(AWAITING, "question", name, question, answer, millis("timeout", timeout)))


@overload
def receive(name: str, *, type: type[T], timeout: Duration | None = None) -> T: ...
@overload
def receive(name: str, *, type: Any = Any, timeout: Duration | None = None) -> Any: ...
def receive(name: str, *, type: Any = Any, timeout: Duration | None = None) -> Any:
    """Takes the oldest signal of this name and type, waiting for one if need be. Raises `Expired` after `timeout`."""
    return unwrap(complete(_wait(BLOCKING, "signal", name, None, type, millis("timeout", timeout))))


@overload
async def receive_async(name: str, *, type: type[T], timeout: Duration | None = None) -> T: ...
@overload
async def receive_async(name: str, *, type: Any = Any, timeout: Duration | None = None) -> Any: ...
async def receive_async(name: str, *, type: Any = Any, timeout: Duration | None = None) -> Any:
    """The twin of `onceward.receive`."""
    return unwrap(await _wait(AWAITING, "signal", name, None, type, millis("timeout", timeout)))


def sleep(span: Duration | datetime, /) -> None:
    """Waits for `span` from when this was first called, or until a time, however many restarts that takes."""
    complete(_sleep(BLOCKING, span))


async def sleep_async(span: Duration | datetime, /) -> None:
    """The twin of `onceward.sleep`."""
    await _sleep(AWAITING, span)


async def _sleep(mode: Mode, span: Duration | datetime) -> None:
    if not isinstance(span, datetime):
        span_ms = millis("the time to sleep", span) or 0
        await _wait(mode, "timer", "sleep", {"seconds": span_ms / 1000}, Any, span_ms)
    elif span.tzinfo is None:
        raise Invalid("the time to sleep until has no time zone")
    else:
        left_ms = round(span.timestamp() * 1000) - in_agent("sleep").drive.driver.now_ms()
        await _wait(mode, "timer", "sleep", {"until": span.astimezone(timezone.utc)}, Any, max(left_ms, 0))


_cached_shape = functools.lru_cache(maxsize=256)(Shape)


def _shape(annotation: Any, what: str) -> Shape:
    try:
        return _cached_shape(annotation, what)
    except TypeError:
        return Shape(annotation, what)


def read_as(given: Value, shape: Shape | None, hints: Hints) -> Any:
    if shape is None:
        return decode(given.text, hints)
    try:
        return shape.parse(decode(given.text, hints))
    except (Invalid, Misfit):
        # The sender may have used a class of its own with the same fields.
        return shape.parse(json.loads(given.revealed()))


async def ask_yes_or_no(name: str, question: object) -> tuple[bool, str | None]:
    """Asks a person, and returns their answer with the reason that they gave for it."""
    answer, reason = await _wait_with_reason(AWAITING, "question", name, question, bool, None)
    return unwrap(answer), reason


async def _wait(mode: Mode, kind: str, name: str, subject: object, annotation: Any, timeout_ms: int | None) -> Any:
    return (await _wait_with_reason(mode, kind, name, subject, annotation, timeout_ms))[0]


async def _wait_with_reason(
    mode: Mode, kind: str, name: str, subject: object, annotation: Any, timeout_ms: int | None
) -> tuple[Any, str | None]:
    here = in_agent(f"the {kind} {text('a name', name)}")
    store, hints = here.drive.store, Hints(lambda: annotation)
    shape = (
        None if annotation is Any else _shape(annotation, f"the {'answer to' if kind == 'question' else kind} {name}")
    )
    deadline_ms = None if timeout_ms is None else here.drive.driver.now_ms() + timeout_ms
    policy = Policy.wait(kind, store.plain_value(shape.schema if shape else "{}"), deadline_ms)
    call = here.open(policy, name, encode(store, subject, f"the {kind} {name}"), mode.ordered)
    try:
        with making(here, call, kind):
            outcome = await mode.wait(call.start())
            while isinstance(outcome, Outcome) and not isinstance(outcome.ending, Failure):
                try:
                    value = read_as(outcome.ending, shape, hints)
                except (Invalid, Misfit) as refusal:
                    why = str(refusal)
                else:
                    await mode.settle()
                    return value, outcome.reason
                outcome = await mode.wait(call.reject(why))
            assert isinstance(outcome, Outcome) and isinstance(outcome.ending, Failure)
            await mode.settle()
            return Raise(decode_error(outcome.ending)), None
    finally:
        call.close()

"""Checking the options that users give, when they give them."""

import math
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import TypeAlias

from ._errors import Invalid
from ._verdicts import verdict

Duration: TypeAlias = float | timedelta
Fails: TypeAlias = type[Exception] | Iterable[type[Exception]] | Callable[[Exception], bool]


def millis(option: str, span: Duration | None, *, least: int = 0) -> int | None:
    if span is None:
        return None
    seconds = span.total_seconds() if isinstance(span, timedelta) else span
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not 0 <= seconds < 1e12:
        raise Invalid(f"{option} must be a number of seconds or a timedelta, and not negative; it is {span!r}")
    if seconds == 0 < least:
        raise Invalid(f"{option} must be more than zero")
    return math.ceil(seconds * 1000)


def count(option: str, number: int, *, least: int = 0) -> int:
    if isinstance(number, bool) or not isinstance(number, int) or not least <= number < 2**31:
        raise Invalid(f"{option} must be a whole number, {least} or more; it is {number!r}")
    return number


def text(what: str, value: str) -> str:
    if not isinstance(value, str):
        raise Invalid(f"{what} must be a str, not {type(value).__name__}")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise Invalid(f"{what} is not valid Unicode") from None
    return value


def name_of(function: object, name: str | None) -> str:
    """The name under which calls of `function` are recorded."""
    if not callable(function):
        raise Invalid(f"expected a function, not {type(function).__name__}; options are given by keyword")
    named = getattr(function, "func", function)
    return text("name", getattr(named, "__name__", type(named).__name__) if name is None else name)


def error_test(fails: Fails) -> Callable[[Exception], bool]:
    if callable(fails) and not isinstance(fails, type):
        return lambda error: verdict(fails(error), "a test given as fails=", "the error counts as undeclared") is True
    classes = tuple(fails) if isinstance(fails, Iterable) else (fails,)
    if not all(isinstance(cls, type) and issubclass(cls, Exception) for cls in classes):
        raise Invalid(f"fails must be exception classes, or a function of an exception; it is {fails!r}")
    return lambda error: isinstance(error, classes)

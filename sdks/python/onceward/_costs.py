"""Budgets, costs and breakers: what is declared about them."""

import json
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from datetime import timedelta
from decimal import Decimal, InvalidOperation
from typing import Any, TypeAlias

from . import _native
from ._errors import Invalid
from ._options import Duration, count, millis, text

Dollars: TypeAlias = Decimal | int | float | str


class Unpriced(Invalid):
    """A step has paid a model whose price is not known. Retrying it would only pay again."""


def dollars(amount: Dollars, option: str = "usd") -> Decimal:
    """A float is taken as it is written, so that 0.1 is ten cents."""
    try:
        exact = Decimal(str(amount))
        if not isinstance(amount, bool) and 0 <= exact < 10**15:
            return abs(exact)
    except InvalidOperation:
        pass
    raise Invalid(f"{option} must be an amount of dollars, and not negative; it is {amount!r}")


def amount(thing: str, number: int) -> int:
    if isinstance(number, bool) or not isinstance(number, int) or not 0 <= number < 2**63:
        raise Invalid(f"{thing} must be a whole number, and not negative; it is {number!r}")
    return number


def _write(usd: Dollars | None, tokens: int | None, calls: int | None, seconds: Duration | None) -> str:
    parts = {
        "usd": None if usd is None else f"{dollars(usd):.12f}",
        "tokens": None if tokens is None else amount("tokens", tokens),
        "calls": None if calls is None else amount("calls", calls),
        "ms": millis("seconds", seconds),
    }
    return json.dumps({thing: it for thing, it in parts.items() if it is not None})


@dataclass(frozen=True, init=False)
class Budget:
    """The most that a run and its descendants may spend. A thing that is left out has no limit.

    `calls` counts attempts at steps and effects, and `seconds` the time that those execute for.
    """

    usd: Decimal | None
    tokens: int | None
    calls: int | None
    seconds: float | None

    def __init__(
        self,
        *,
        usd: Dollars | None = None,
        tokens: int | None = None,
        calls: int | None = None,
        seconds: Duration | None = None,
    ) -> None:
        if _write(usd, tokens, calls, seconds) == "{}":
            raise Invalid("a budget needs usd, tokens, calls or seconds")
        span = seconds.total_seconds() if isinstance(seconds, timedelta) else seconds
        vars(self).update(usd=None if usd is None else dollars(usd), tokens=tokens, calls=calls, seconds=span)


@dataclass(frozen=True, init=False)
class Cost:
    """What an attempt may cost at most, or what has been spent."""

    usd: Decimal
    tokens: int
    calls: int
    seconds: float

    def __init__(self, *, usd: Dollars = 0, tokens: int = 0, calls: int = 0, seconds: Duration = 0) -> None:
        _write(usd, tokens, calls, seconds)
        span = seconds.total_seconds() if isinstance(seconds, timedelta) else seconds
        vars(self).update(usd=dollars(usd), tokens=tokens, calls=calls, seconds=span)


Ceiling: TypeAlias = Cost | Budget | Dollars | Callable[..., Cost | Budget | Dollars]


def written(given: Cost | Budget | Dollars) -> str:
    """The engine's form of it. A bare number is dollars."""
    if isinstance(given, Cost | Budget):
        return _write(given.usd, given.tokens, given.calls, given.seconds)
    return _write(given, None, None, None)


def read(parts: dict[str, Any]) -> dict[str, Any]:
    """The reverse, as the arguments of `Cost` or `Budget`."""
    return {("seconds" if thing == "ms" else thing): it / 1000 if thing == "ms" else it for thing, it in parts.items()}


def price(
    model: str,
    *,
    input_tokens: int = 0,
    output_tokens: int = 0,
    cache_read_tokens: int = 0,
    cache_write_tokens: int = 0,
    provider: str | None = None,
) -> Cost:
    """What a request to `model` costs. `input_tokens` includes those read from and written to a cache.

    Name its `provider` if several serve it. Raises `Invalid` if its price is not known.
    """
    tokens = (
        amount("input_tokens", input_tokens),
        amount("output_tokens", output_tokens),
        amount("cache_read_tokens", cache_read_tokens),
        amount("cache_write_tokens", cache_write_tokens),
    )
    usd = _native.price(text("a model's name", model), provider and text("provider", provider), tokens)
    return Cost(usd=usd, tokens=input_tokens + output_tokens)


def set_price(
    model: str,
    *,
    input: Dollars | None = None,
    output: Dollars | None = None,
    cache_read: Dollars | None = None,
    cache_write: Dollars | None = None,
    cache_write_1h: Dollars | None = None,
    like: str | None = None,
) -> None:
    """Gives `model` a price in this process, in place of any published one.

    Give the dollars for a million tokens of `input` and of `output`, or else the name of a model that it is priced
    `like`. Cached tokens cost as much as other input, unless they have rates of their own.
    """
    rates = {"input": input, "output": output, "cache_read": cache_read}
    rates |= {"cache_write": cache_write, "cache_write_1h": cache_write_1h}
    given: dict[str, object] = {name: float(dollars(it, name)) for name, it in rates.items() if it is not None}
    given |= {} if like is None else {"like": text("like", like)}
    _native.set_price(text("a model's name", model), json.dumps(given))


@dataclass(frozen=True)
class Breaker:
    """A dependency. Once `failures` attempts in a row have raised, its callers wait for `cooldown`, in all workers."""

    name: str
    _: KW_ONLY
    failures: int = 5
    cooldown: Duration = 30


def guarded(
    policy: _native.Policy, cost: Ceiling | None, breaker: Breaker | str | None, max_repeats: int | None
) -> _native.Policy:
    """Adds what steps and effects declare alike. A cost that depends on the arguments is left to each call."""
    named = Breaker(breaker) if isinstance(breaker, str) else breaker
    if not isinstance(named, Breaker | None):
        raise Invalid(f"breaker must be a name or a Breaker; it is {breaker!r}")
    terms = None
    if named is not None:
        cooldown = millis("cooldown", named.cooldown, least=1) or 0
        terms = (text("a breaker's name", named.name), count("failures", named.failures, least=1), cooldown)
    policy = policy.guarded(terms, None if max_repeats is None else count("max_repeats", max_repeats, least=1))
    return policy if cost is None or callable(cost) else policy.costing(written(cost))

"""What a lookup or a person can say about an effect in doubt."""

from dataclasses import dataclass
from typing import Generic, TypeVar

T_co = TypeVar("T_co", covariant=True)


@dataclass(frozen=True)
class Happened(Generic[T_co]):
    """It happened, and the agent gets this result."""

    result: T_co


@dataclass(frozen=True)
class NotHappened:
    """It did not happen, so it may be attempted again."""


@dataclass(frozen=True)
class Unknown:
    """There is no telling yet."""

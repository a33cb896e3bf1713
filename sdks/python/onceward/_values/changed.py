"""A tool's outcome, together with what the tool changed in its context.

Only the adapter that made the call sees the changes. To an undo, a person or another reader, it is the bare outcome.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from .classes import Hints

if TYPE_CHECKING:
    from .encode import Written

_ATTRIBUTE = "__onceward_changes__"


@dataclass(frozen=True)
class Changed:
    value: object
    changes: "Written"


@dataclass(frozen=True)
class Unrecordable:
    """Stands for a result that must not go on record."""

    why: str


class KeepingChanges(Hints):
    """Has a result that comes with changes decoded as a `Changed`."""


def attach(error: BaseException, changes: "Written | None") -> None:
    vars(error)[_ATTRIBUTE] = changes


def detach(error: BaseException) -> "Written | None":
    changes: Written | None = vars(error).pop(_ATTRIBUTE, None)
    return changes

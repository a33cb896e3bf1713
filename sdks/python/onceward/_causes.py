"""Which failed steps lie behind an error, so that running a failed run again can retry them."""

from collections.abc import Iterable

from ._context import Drive
from ._values.errors import members

_MARK = "__onceward_steps__"


def mark(error: BaseException, drive: Drive, steps: Iterable[int]) -> None:
    vars(error)[_MARK] = (id(drive), list(steps))


def failed_steps(errors: Iterable[BaseException], drive: Drive) -> list[int]:
    """The steps of this run that are marked on `errors`, on their causes and contexts, or on their members."""
    steps: set[int] = set()
    seen: set[int] = set()
    pending: list[BaseException | None] = list(errors)
    while pending:
        error = pending.pop()
        if error is not None and id(error) not in seen:
            seen.add(id(error))
            owner, marked = vars(error).get(_MARK, (None, ()))
            steps.update(marked if owner == id(drive) else ())
            pending += (error.__cause__, error.__context__, *members(error))
    return sorted(steps)


def extend_context(error: BaseException, handled: BaseException | None) -> None:
    """Puts `handled` at the end of the contexts of `error`, as Python would have when the first of them was raised."""
    seen = {id(error)}
    while error.__context__ is not None and id(error.__context__) not in seen:
        seen.add(id(error := error.__context__))
    if error.__context__ is None and id(handled) not in seen:
        BaseException.__setattr__(error, "__context__", handled)

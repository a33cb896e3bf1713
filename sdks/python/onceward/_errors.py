"""The errors."""

import asyncio
from collections.abc import Sequence
from datetime import timedelta

from ._wait import Wait, read_waits


class OncewardError(Exception):
    """Any error of Onceward's. `code` is a stable name for its cause."""

    code = "error"


class Invalid(OncewardError):
    """The input is malformed, is over a limit, or cannot be recorded."""

    code = "invalid"


class Conflict(OncewardError):
    """The request contradicts what is already recorded."""

    code = "conflict"


class Erased(Conflict):
    """The run or record has been erased. Its id stays taken."""

    code = "erased"


class Busy(Conflict):
    """The conversation has yet to reply to an earlier message, so this one was not sent."""

    code = "busy"


class NotFound(OncewardError):
    """There is no such run or wait."""

    code = "not_found"


class Forbidden(OncewardError):
    """The API key is missing or not valid, or its bearer may not do this."""

    code = "forbidden"


class AlreadyDone(OncewardError):
    """The effect's `once` key was already used with other arguments."""

    code = "already_done"


class Denied(OncewardError):
    """A person refused to approve the effect."""

    code = "denied"

    @property
    def reason(self) -> str | None:
        """Why, if they said."""
        return str(self).partition(", who said: ")[2] or None


class Expired(OncewardError, TimeoutError):
    """No answer, approval or signal came in time."""

    code = "expired"


class Stale(OncewardError):
    """The effect rests on steps that are older than its loop's `max_age`, and did not begin."""

    code = "stale"


class IncompleteReply(OncewardError):
    """A model's reply was not used. `text` is as much as it had said.

    `ending` is "cut_off", "refused" or "broken", and `finish_reason` is the provider's own word, if it gave one.
    """

    code = "incomplete_reply"

    def __init__(self, message: str, ending: str = "broken", finish_reason: str | None = None, text: str = "") -> None:
        super().__init__(message)
        self.ending, self.finish_reason, self.text = ending, finish_reason, text


class Cancelled(OncewardError):
    """A person cancelled the run, or a later message interrupted the turn."""

    code = "cancelled"


class Diverged(OncewardError):
    """A replay check found that today's code does not do what was recorded."""

    code = "diverged"


class Failed(OncewardError):
    """The run has failed and cannot be retried, or failed with an error whose class this process does not have."""

    code = "failed"


class Tampered(OncewardError):
    """What the store holds is not what was written."""

    code = "tampered"


class StoreError(OncewardError):
    """The store or its notary key cannot be used. Nothing that was acknowledged is lost."""

    code = "store_unavailable"


class Waiting(OncewardError):
    """The run cannot go on until somebody acts. The message says how to end each of its `waits`."""

    code = "waiting"

    def __init__(self, message: str, waits: Sequence[Wait] = ()) -> None:
        super().__init__(message)
        self.waits = list(waits)


class Retry(Exception):
    """Raised by a step or an effect to say that nothing happened, and that it should be called again."""

    def __init__(self, message: str = "", *, after: float | timedelta | None = None) -> None:
        super().__init__(message)
        self.after = after


class Stopped(asyncio.CancelledError):
    """Unwinds an agent whose run has parked or been lost. `except Exception` lets it through."""


class LeaseLost(BaseException):
    """Another process has taken the run over, or it has gone to sleep. This one opens it again."""


_BY_CODE: dict[str, type[BaseException]] = {
    **{
        error.code: error for error in (Invalid, Conflict, NotFound, AlreadyDone, Cancelled, Diverged, Failed, Tampered)
    },
    "forbidden": Forbidden,
    "unauthorized": Forbidden,
    "erased": Erased,
    "busy": Busy,
    "store_corrupt": Tampered,
    "unverified": Tampered,
    "violation": Tampered,
    "stopped": Stopped,
    "lease_lost": LeaseLost,
}


def from_code(code: str, message: str, waits: str = "[]") -> BaseException:
    """The exception for an error of the engine's."""
    error = Waiting(message, read_waits(waits)) if code == Waiting.code else _BY_CODE.get(code, StoreError)(message)
    if isinstance(error, OncewardError) and error.code != code:
        error.code = code
    return error

"""The terms of an approval."""

import contextvars
from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass

from ._errors import Invalid
from ._native import Policy
from ._options import Duration, millis, text

is_required = contextvars.ContextVar("onceward.approval_is_required", default=False)
"""Whether a framework's own rule has said that the effect which is being called needs approval."""


@dataclass(frozen=True)
class Approval:
    """Has an effect wait for a person, on these terms. Give it as `@effect(approval=...)`.

    Args:
        when: A function of the effect's arguments that says whether this call needs approval. Only `False` spares it.
        timeout: How long people have to answer. After that the call raises `Expired`, and can never be approved.
        remind: How long after asking each `run.reminder` event is due.
        approvers: The names of the keys that may answer. By default, any key that may answer questions.
    """

    when: bool | Callable[..., bool] = True
    _: KW_ONLY
    timeout: Duration | None = None
    remind: Sequence[Duration] = ()
    approvers: Sequence[str] | None = None

    def __post_init__(self) -> None:
        if not (isinstance(self.when, bool) or callable(self.when)):
            raise Invalid(f"when must be a function of the effect's arguments; it is {self.when!r}")
        for option in ("remind", "approvers"):
            if (given := getattr(self, option)) is not None:
                is_one = isinstance(given, str) or not isinstance(given, Iterable)
                object.__setattr__(self, option, (given,) if is_one else tuple(given))
        if self.approvers == ():
            raise Invalid("approvers is empty, so nobody could answer; name some, or leave it out to let anybody")
        self._applied_to(Policy.step(0, None, False))

    def _applied_to(self, policy: Policy) -> Policy:
        reminders = [millis("a reminder", after, least=1) or 0 for after in self.remind or ()]
        approvers = [text("an approver's name", name) for name in self.approvers or ()]
        return policy.approving(millis("timeout", self.timeout, least=1), reminders, approvers)

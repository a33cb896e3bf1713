"""What stands in for a part of an error that could not be recorded, such as a connection."""

from typing import Any, NoReturn

from .._context import InAgent, current
from .._errors import Invalid, Stopped


class Unkept:
    """Stops the run at any use but `repr`.

    If the attribute were simply missing, `getattr(error, name, None)` or `except Exception` would send the agent down
    a branch that it would not have taken with the real error.
    """

    __slots__ = ("_onceward_kind", "_onceward_where")

    def __init__(self, where: str, kind: str) -> None:
        self._onceward_where, self._onceward_kind = where, kind

    def __repr__(self) -> str:
        return f"<{self._onceward_kind}, not recorded>"

    def __reduce_ex__(self, protocol: object) -> Any:
        return Unkept, (self._onceward_where, self._onceward_kind)

    def __getattr__(self, name: str) -> NoReturn:
        # Debuggers and loggers ask every object for hooks with such names.
        if name.startswith("__"):
            raise AttributeError(name)
        self._refuse()

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        refusal = Invalid(
            f"{self._onceward_where} was a {self._onceward_kind}, which cannot be recorded, so a replay would not have "
            "it; catch the error inside its step or effect, and return or raise the facts that you need as plain data"
        )
        if isinstance(where := current.get(), InAgent) and not where.drive.is_over:
            where.drive.abort(refusal)
            raise Stopped
        raise refusal

    __bool__ = __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __hash__ = _refuse
    __str__ = __format__ = __bytes__ = __int__ = __float__ = __index__ = _refuse
    __len__ = __iter__ = __contains__ = __getitem__ = __call__ = __enter__ = _refuse
    # `isinstance` asks for this.
    __class__ = property(_refuse)


def kind_of(value: object) -> str:
    """What to call `value` once it is gone."""
    if type(value) is Unkept:
        return value._onceward_kind
    return f"{type(value).__module__}.{type(value).__qualname__}".removeprefix("builtins.")

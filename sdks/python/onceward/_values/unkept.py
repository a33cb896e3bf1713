"""What stands in for a part of an error that was not recorded, such as a connection or a secret."""

from typing import Any, NoReturn

from .._context import InAgent, current
from .._errors import Invalid, Stopped
from .secrets import MASK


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


class Masked(str):
    """The `***` in place of a whole text. An agent may show it. To compare it, or to pass it on, stops the run."""

    __slots__ = ()

    def check(self) -> str:
        if isinstance(where := current.get(), InAgent) and not where.drive.is_over:
            where.drive.abort(
                Invalid(
                    "the agent used a part of an error that was masked, as it may be a secret; catch the error inside "
                    "its step or effect, and return the facts that you need"
                )
            )
            raise Stopped
        return str.__str__(self)

    def __eq__(self, other: object) -> bool:
        return self.check() == other

    def __ne__(self, other: object) -> bool:
        return self.check() != other

    def __hash__(self) -> int:
        return hash(self.check())

    def __contains__(self, part: Any) -> bool:
        return part in self.check()

    def startswith(self, *args: Any) -> bool:
        return self.check().startswith(*args)


def guard_masks(data: Any) -> Any:
    """`data`, with a `Masked` for each text in it that has been masked whole."""
    if type(data) is dict:
        return {key: guard_masks(it) for key, it in data.items()}
    if type(data) in (list, tuple):
        return type(data)(map(guard_masks, data))
    return Masked(data) if type(data) is str and data == MASK else data


def kind_of(value: object) -> str:
    """What to call `value` once it is gone."""
    if type(value) is Unkept:
        return value._onceward_kind
    return f"{type(value).__module__}.{type(value).__qualname__}".removeprefix("builtins.")

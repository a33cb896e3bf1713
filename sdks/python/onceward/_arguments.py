"""Which of a call's arguments identify it, whatever way they were spelled."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any, cast

from ._errors import Invalid
from ._native import Store, Value
from ._values import encode

_IMMUTABLE = frozenset([str, int, float, bool, bytes, type(None)])
_Parameter = inspect.Parameter


class Parameters:
    """The parameters of one decorated function."""

    def __init__(self, function: Callable[..., Any], name: str, ignore: str | Iterable[str]) -> None:
        self.name = name
        self.signature = inspect.signature(function)
        self.ignored = frozenset([ignore] if isinstance(ignore, str) else ignore)
        parameters = self.signature.parameters.values()
        self.keywords = next((it.name for it in parameters if it.kind is _Parameter.VAR_KEYWORD), None)
        self.defaults = {it.name: it.default for it in parameters if it.default is not _Parameter.empty}
        simple = all(it.kind is _Parameter.POSITIONAL_OR_KEYWORD for it in parameters)
        self._positional = list(self.signature.parameters) if simple else None
        self._records_all = simple and not self.ignored and not self.defaults
        if self.keywords is None and (unknown := self.ignored - self.signature.parameters.keys()):
            raise Invalid(f"ignore names {min(unknown)!r}, which is not a parameter of {name}")

    def needs(self) -> frozenset[str]:
        """The ignored parameters that have no default."""
        return self.ignored.intersection(self.signature.parameters).difference(self.defaults)

    def recorded(self, store: Store, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """The arguments by name, less those that are ignored or equal to their defaults."""
        if self._positional is not None and not kwargs and len(args) == len(self._positional):
            given = dict(zip(self._positional, args, strict=True))
        else:
            given = self.bind(args, kwargs).arguments
        if self._records_all:
            return given
        if self.keywords in given:
            given[self.keywords] = {key: it for key, it in given[self.keywords].items() if key not in self.ignored}
        return {
            name: it for name, it in given.items() if name not in self.ignored and not self._is_default(store, name, it)
        }

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> inspect.BoundArguments:
        try:
            return self.signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{self.name}(): {error}") from None

    def restore(self, recorded: dict[str, Any], given: dict[str, Any]) -> inspect.BoundArguments:
        """The reverse of `recorded`. Ignored arguments come from `given`, or are `None`."""
        named = [it for it in self.signature.parameters.values() if it.name in self.ignored]
        ignored = {it.name: given.get(it.name, self.defaults.get(it.name)) for it in named}
        if self.keywords is not None:
            extra = {key: it for key, it in given.get(self.keywords, {}).items() if key in self.ignored}
            recorded = recorded | {self.keywords: recorded.get(self.keywords, {}) | extra}
        bound = inspect.BoundArguments(self.signature, cast(Any, ignored | recorded))
        if any(it.kind in (it.VAR_POSITIONAL, it.POSITIONAL_ONLY) for it in self.signature.parameters.values()):
            bound.apply_defaults()
        return bound

    def encode(self, store: Store, recorded: dict[str, Any]) -> Value:
        try:
            return encode(store, recorded, f"the arguments of {self.name}")
        except Invalid as error:
            raise Invalid(
                f"{error}. An argument that is not data, such as a client, can be left out with ignore="
            ) from None

    def pass_to(self, helper: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], *first: object) -> Any:
        """Calls a `once` or `lookup` function with a call's arguments, and with its defaults if it takes them."""
        given, full = self.bind(args, kwargs), self.bind(args, kwargs)
        full.apply_defaults()
        try:
            inspect.signature(helper).bind(*first, *full.args, **full.kwargs)
        except (TypeError, ValueError):
            return helper(*first, *given.args, **given.kwargs)
        return helper(*first, *full.args, **full.kwargs)

    def _is_default(self, store: Store, name: str, value: Any) -> bool:
        default = self.defaults.get(name, {} if name == self.keywords else _Parameter.empty)
        if value is default or type(value) is not type(default):
            return value is default
        try:
            # `==` alone would take [1] for [True].
            return bool(value == default) and encode(store, value, name).text == encode(store, default, name).text
        except Exception:
            return False


def has_changed(store: Store, value: Any, before: Value) -> bool:
    """Whether `value` no longer encodes as `before`."""
    try:
        return not store.writes_as(value, before) and encode(store, value, "").text != before.text
    except Invalid:
        return True


def can_change(values: Iterable[object]) -> bool:
    return not _IMMUTABLE.issuperset(map(type, values))


def changed_in_place(name: str) -> Invalid:
    return Invalid(f"an argument changed while {name} ran, which would not happen on a replay; work on a copy of it")

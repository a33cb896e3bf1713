"""Giving recorded arguments back to an agent or an undo, whose parameters a deploy may have changed."""

import contextlib
import inspect
import json
from dataclasses import dataclass, field
from typing import Any, cast

from ._arguments import Parameters
from ._defaults import is_same
from ._errors import Invalid
from ._native import Store, Value
from ._values import Default, Hints, Misfit, Written, decode, encode

_Parameter = inspect.Parameter
_VARIADIC = (_Parameter.VAR_POSITIONAL, _Parameter.VAR_KEYWORD)
_BY_KEYWORD = (_Parameter.POSITIONAL_OR_KEYWORD, _Parameter.KEYWORD_ONLY)


@dataclass
class Restored:
    """The arguments that a call was given, and the defaults that it took, by name."""

    parameters: Parameters
    passed: dict[str, Any] = field(default_factory=dict)
    defaults: dict[str, Any] = field(default_factory=dict)

    def as_passed(self) -> inspect.BoundArguments:
        """The call as its caller made it."""
        signature = self.parameters.signature
        has_gaps = any(it.kind in (it.VAR_POSITIONAL, it.POSITIONAL_ONLY) for it in signature.parameters.values())
        bound = self._bound(self.defaults | self.passed if has_gaps else self.passed)
        if has_gaps:
            bound.apply_defaults()
        return bound

    def as_recorded(self) -> inspect.BoundArguments:
        """The same, with each default that is no longer the recorded one passed as an argument."""
        changed = {name: it for name, it in self.defaults.items() if it is not self.parameters.defaults.get(name, it)}
        return Restored(self.parameters, changed | self.passed).as_passed()

    def _bound(self, arguments: dict[str, Any]) -> inspect.BoundArguments:
        signature = self.parameters.signature
        named = {name: arguments[name] for name in signature.parameters if name in arguments}
        return inspect.BoundArguments(signature, cast(Any, named))


def restore(
    store: Store, parameters: Parameters, record: Value, given: dict[str, Any], *, is_agent: bool = False
) -> Restored:
    """The reverse of `Parameters.recorded`. Ignored arguments come from `given`, or are their defaults or `None`.

    Raises `Misfit` if the function could not be called as it was.
    """
    stored, declared = json.loads(record.text), parameters.signature.parameters
    if not isinstance(stored, dict):
        raise Misfit(f"the arguments of {parameters.name} must be given by name, in an object")
    restored, has_tags = Restored(parameters, _unrecorded(parameters, given)), '"$"' in record.text

    def read(name: str, tagged: object) -> Any:
        return decode(json.dumps(tagged), Hints.of(parameters.function, name)) if has_tags else tagged

    keywords = parameters.keywords or ""
    more = {key: it for key, it in restored.passed.pop(keywords, {}).items() if _is_ignored(parameters, key)}
    rest = stored.pop(keywords, {}) if keywords else {}
    rest = rest["v"] if _tag_of(rest) == "default" else rest
    if _tag_of(rest):
        more, rest = read(keywords, rest) | more, {}
    # A key of `**` may have become a parameter since, and the other way round.
    arguments = [(name, it, part is rest) for part in (stored, rest) for name, it in part.items()]
    for name, tagged, was_a_key in arguments:
        is_declared = name in declared and (not was_a_key or declared[name].kind in _BY_KEYWORD)
        is_default = _tag_of(tagged) == "default"
        if is_default and name in parameters.omitted:
            # Today's default itself, if it is as recorded, since the function may look for it with `is`.
            today = parameters.omitted[name]
            is_todays = _writes_as(store, today, tagged["v"])
            # So too if it is a global variable that only the running program has changed.
            if is_agent and not tagged.get("given"):
                is_todays |= parameters.first_seen(store, name) == Default(Written(tagged["v"]))
            value = restored.defaults[name] = today if is_todays else read(name, tagged)
            if not is_declared and not is_same(store, value, today):
                raise Misfit(f"the partial {parameters.name} had another {name}; give each partial a name= of its own")
        elif is_default and was_a_key:
            restored.defaults[name] = read(name, tagged)
        elif is_default and not tagged.get("given") and (not is_declared or name in parameters.ignored):
            continue
        elif is_declared:
            restored.passed[name] = read(name, tagged)
        elif keywords:
            more[name] = read(name, tagged)
        else:
            raise Misfit(f"{parameters.name} was given the argument {name}, and no longer has it; put it back")
    for name, it in declared.items():
        if name not in restored.passed and it.default is it.empty and it.kind not in _VARIADIC:
            raise Misfit(f"{parameters.name} was not given the argument {name}, which it now needs; give it a default")
    if more:
        restored.passed[keywords] = more
    return restored


def _unrecorded(parameters: Parameters, given: dict[str, Any]) -> dict[str, Any]:
    declared = parameters.signature.parameters.values()
    missing = {
        it.name: parameters.defaults.get(it.name)
        for it in declared
        if it.name in parameters.ignored and it.kind not in _VARIADIC
    }
    kept = {*parameters.ignored, parameters.keywords}
    is_class = isinstance(given.get(parameters.receiver or ""), type)
    return missing | {k: it for k, it in given.items() if k in kept or (is_class and k == parameters.receiver)}


def _is_ignored(parameters: Parameters, key: str) -> bool:
    return key in parameters.ignored or parameters.keywords in parameters.ignored


def _tag_of(tagged: object) -> object:
    return tagged.get("$") if isinstance(tagged, dict) else None


def _writes_as(store: Store, value: object, tagged: object) -> bool:
    with contextlib.suppress(Invalid):
        return json.dumps(json.loads(encode(store, value, "").text)) == json.dumps(tagged)
    return False

"""Undoing effects, in a run that reverts another."""

import asyncio
import dis
import gc
import inspect
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from ._arguments import Parameters
from ._context import Drive, InAgent, at
from ._diverging import diverge
from ._modes import Mode, in_thread, is_async
from ._names import are_alike, class_of, defining_class, descendants, qualified_name, underlying
from ._native import Undo, pick_function
from ._restoring import restore
from ._values import Hints, Misfit, decode
from ._values.classes import reached


@dataclass(eq=False)
class Undoable:
    """An effect that has an undo."""

    parameters: Parameters
    # As it was declared, and as an effect.
    declared: Callable[..., Any]
    undo: Callable[..., Any]
    needs_receiver: bool


# A revert comes before the agent, so it finds an undo by the effect's name and qualified name.
_latest: dict[str, dict[str, Undoable]] = {}
_alive: "weakref.WeakSet[Undoable]" = weakref.WeakSet()


def register(parameters: Parameters, undo: Callable[..., Any], as_effect: Callable[..., Any]) -> Undoable:
    """Notes that `undo` undoes the effect that has `parameters`. The effect must hold on to what this returns."""
    receiver = _receiver_used(parameters, undo)
    definition = getattr(undo, "_definition", None)
    is_effect = definition is not None and definition.is_effect
    own = undo if is_effect else as_effect(name=f"undo {parameters.name}", ignore=receiver or ())(undo)
    undoable = Undoable(parameters, undo, own, receiver is not None)
    _latest.setdefault(parameters.name, {})[qualified_name(parameters.function)] = undoable
    _alive.add(undoable)
    return undoable


def _receiver_used(parameters: Parameters, undo: Callable[..., Any]) -> str | None:
    """The parameter in which `undo` gets a method's ignored `self`, if it has any use for that."""
    code = getattr(inspect.unwrap(underlying(undo)), "__code__", None)
    if parameters.receiver != "self" or "self" not in parameters.ignored or code is None:
        return None
    theirs, ours = list(inspect.signature(undo).parameters), list(parameters.signature.parameters)
    name = "self" if "self" in theirs else theirs[1] if theirs[1:] and theirs[1:2] != ours[1:2] else None
    used = (it.argval if isinstance(it.argval, tuple) else [it.argval] for it in dis.get_instructions(code))
    is_plain = name in code.co_varnames[: code.co_argcount]
    return name if is_plain and any(name in it for it in used) else None


async def undo_all(mode: Mode, drive: Drive) -> None:
    for owed in drive.driver.undos():
        here = InAgent(drive, owed.place)
        try:
            undo, call = _prepare(drive, owed)
        except Misfit as misfit:
            await diverge(mode, here, owed.name, f"the effect {owed.name} cannot be undone: {misfit}")
        with at(here):
            if is_async(undo):
                await call() if mode.ordered else asyncio.run(call())
            elif mode.ordered:
                await asyncio.wrap_future(in_thread(call))
            else:
                call()


def _prepare(drive: Drive, owed: Undo) -> tuple[Callable[..., Any], Callable[[], Any]]:
    qualified, found, cls = _find(drive, owed)
    parameters = found.parameters
    given: dict[str, object] = {}
    if parameters.receiver == "cls" and cls is not None:
        given["cls"] = cls
    elif found.needs_receiver:
        given["self"] = _instance(drive, found, qualified)
    restored = restore(drive.store, parameters, owed.args, given)
    bound, result = restored.as_passed(), decode(owed.result.text, Hints.of(parameters.function))
    return found.undo, lambda: parameters.pass_to(
        found.undo, bound.args, bound.kwargs, result, defaults=restored.defaults
    )


def _find(drive: Drive, owed: Undo) -> tuple[str, Undoable, type | None]:
    """The effect's qualified name today, its undo, and the class that it was called on if it is a method."""
    defined = dict(_latest.get(owed.name, {}))
    candidates: dict[str, tuple[Undoable, type | None]] = {}
    for qualified, it in defined.items():
        for cls in _classes(drive, it):
            name = qualified_name(it.parameters.function, cls)
            # A subclass is a candidate only if the record names it, and it has no such effect of its own.
            if name == qualified or (name == owed.qualified and name not in defined):
                candidates[name] = it, cls
        candidates.setdefault(qualified, (it, None))
    names = sorted(candidates)
    if (index := pick_function(owed.qualified, [*names])) is None:
        both = " and ".join(names)
        raise Misfit(f"both {both} are effects of that name" if names else "no effect of that name has an undo")
    found, called_on = candidates[names[index]]
    if _has_rival(found):
        # One that has been defined again is alive until it is collected.
        gc.collect()
        if _has_rival(found):
            raise Misfit(f"several effects that have other undos are defined as {names[index]}; give each a name=")
    return names[index], found, called_on


def _has_rival(found: Undoable) -> bool:
    """Whether the same code has made another effect of its name, as a factory does, which is undone differently."""

    def origin(it: Undoable) -> tuple[str, int]:
        return it.parameters.name, id(getattr(inspect.unwrap(underlying(it.parameters.function)), "__code__", it))

    return any(origin(it) == origin(found) and not are_alike(it.declared, found.declared) for it in list(_alive))


def _classes(drive: Drive, effect: Undoable) -> Iterator[type]:
    """Those on which a method could have been called."""
    function = effect.parameters.function
    if effect.parameters.receiver is not None:
        if isinstance(owner := reached(function.__module__, function.__qualname__.rpartition(".")[0]), type):
            yield from descendants(owner)
        yield from (class_of(it) for it in _at_hand(drive) if defining_class(function, class_of(it)))


def _at_hand(drive: Drive) -> list[object]:
    """The agent's ignored arguments, and the attributes of its `self`."""
    given = drive.given.ignored
    return [*given.values(), *getattr(given.get("self"), "__dict__", {}).values()]


def _instance(drive: Drive, effect: Undoable, qualified: str) -> object:
    function = effect.parameters.function
    ours = [it for it in _at_hand(drive) if defining_class(function, type(it))]
    fitting = {id(it): it for it in ours if qualified_name(function, type(it)) == qualified} or {
        id(it): it for it in ours if qualified == qualified_name(function)
    }
    if len(fitting) != 1:
        raise Misfit(
            f"its undo needs the self of {qualified}, which is ignored and so is not on record; "
            "give the agent that one object, as an argument that it ignores"
        )
    return fitting.popitem()[1]

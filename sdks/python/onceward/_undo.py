"""Undoing effects, in a run that reverts another."""

import asyncio
from collections.abc import Callable
from typing import Any

from ._arguments import Parameters
from ._context import Drive, InAgent, at
from ._modes import Mode, in_thread, is_async
from ._native import Policy, Undo
from ._values import Hints, Misfit, decode, encode

# A revert comes before the agent, so it finds an undo by the effect's name, which several modules may use.
_undos: dict[str, dict[str, tuple[Callable[..., Any], Parameters, Hints]]] = {}


def register(function: Callable[..., Any], parameters: Parameters, undo: Callable[..., Any]) -> None:
    """Notes that the effect `undo` undoes the effect `function`."""
    _undos.setdefault(parameters.name, {})[getattr(function, "__module__", "")] = (undo, parameters, Hints.of(function))


async def undo_all(mode: Mode, drive: Drive) -> None:
    for owed in drive.driver.undos():
        here = InAgent(drive, owed.place)
        try:
            undo, call = _prepare(owed)
        except Misfit as misfit:
            stand_in = here.open(
                Policy.effect(None, None, None, None, False, False), owed.name, encode(drive.store, {}, ""), False
            )
            await mode.wait(stand_in.diverge(f"it cannot be undone: {misfit}"))
        with at(here):
            if is_async(undo):
                await call() if mode.ordered else asyncio.run(call())
            elif mode.ordered:
                await asyncio.wrap_future(in_thread(call))
            else:
                call()


def _prepare(owed: Undo) -> tuple[Callable[..., Any], Callable[[], Any]]:
    candidates = _undos.get(owed.name, {})
    if len(candidates) != 1:
        modules = " and ".join(sorted(candidates))
        raise Misfit(
            f"both {modules} have an effect of that name" if candidates else "no effect of that name has an undo"
        )
    ((undo, parameters, returns),) = candidates.values()
    recorded, result = decode(owed.args.text, Hints()), decode(owed.result.text, returns)
    bound = parameters.restore(recorded, {})
    return undo, lambda: parameters.pass_to(undo, bound.args, bound.kwargs, result)

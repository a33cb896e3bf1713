"""Loops."""

import asyncio
import functools
import inspect
import json
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar, cast

from ._call import answer_of, read, unwrap
from ._context import InAgent, at, in_agent
from ._errors import Invalid
from ._modes import AWAITING, BLOCKING, Mode, complete, is_async
from ._native import Policy, Store, Turn, Value
from ._options import count, name_of
from ._schema import Shape
from ._values import Hints, Misfit, decode, encode

S = TypeVar("S")
T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


@dataclass(frozen=True)
class Done(Generic[T_co]):
    """What a turn returns to end its loop with `result`."""

    result: T_co


def loop(
    turn: Callable[[S], S | Done[T]],
    state: S,
    *,
    version: int = 1,
    upgrade: Callable[[Any, int], Any] | None = None,
    name: str | None = None,
) -> T:
    """Calls `turn(state)` until it returns `Done(result)`, checkpointing each state that it returns.

    A resumed run starts at the last checkpoint, and replays only the unfinished turn. A state that breaks the type of
    `turn`'s parameter, or else the type of the first state, raises `Invalid` and is never stored.

    Args:
        version: The version of the state. Raise it when a deploy changes the state's class or its first value.
        upgrade: `upgrade(old, old_version)` makes today's state, or its plain data, from an older checkpoint's JSON.
        name: What the loop is recorded as. By default, the name of `turn`.
    """
    return cast(T, unwrap(complete(_loop(BLOCKING, turn, state, version, upgrade, name_of(turn, name)))))


async def loop_async(
    turn: Callable[[S], Awaitable[S | Done[T]]],
    state: S,
    *,
    version: int = 1,
    upgrade: Callable[[Any, int], Any] | None = None,
    name: str | None = None,
) -> T:
    """The twin of `onceward.loop`, for a turn that is async."""
    return cast(T, unwrap(await _loop(AWAITING, turn, state, version, upgrade, name_of(turn, name))))


class _States:
    """Writes and reads the states of one loop."""

    def __init__(self, store: Store, turn: Callable[..., Any], first: object, name: str) -> None:
        parameter = next(iter(inspect.signature(turn).parameters), "")
        annotation = Hints.of(turn, parameter).annotation
        if annotation is Any:
            annotation = Any if first is None else type(first)
        self.store, self.what = store, f"the state of {name}"
        # Encoding comes first: it has the clearest words for a state that is not data at all.
        encode(store, first, self.what)
        self.hints, self.shape = Hints(lambda: annotation), Shape(annotation, self.what)
        self.schema = store.plain_value(self.shape.schema)

    def write(self, state: object) -> Value:
        encoded = encode(self.store, state, self.what)
        # Validators may change what they are given, so they get a copy.
        self.shape.check(decode(encoded.text, self.hints))
        return encoded

    def read(self, checkpoint: Value, *, trusted: bool, by_hand: bool) -> Any:
        try:
            try:
                if not trusted:
                    self.shape.check(decode(checkpoint.text, self.hints))
            except Invalid:
                if not by_hand:
                    raise
                # What a person adds is plain data, which the state's type may know how to read.
                checkpoint = self.write(self.shape.parse(json.loads(checkpoint.plain())))
            return decode(checkpoint.text, self.hints)
        except (Misfit, Invalid) as misfit:
            advice = (
                "edit it again"
                if by_hand
                else "if the state has changed, give the loop a higher version and an upgrade"
            )
            raise Misfit(f"{misfit}; {advice}") from None


async def _loop(
    mode: Mode,
    turn: Callable[..., Any],
    first: object,
    version: int,
    upgrade: Callable[[Any, int], Any] | None,
    name: str,
) -> Any:
    here = in_agent("loop")
    if is_async(turn) and not mode.ordered:
        raise Invalid(f"{name} is async; await onceward.aio.loop instead")
    count("version", version, least=1)
    states = _States(here.drive.store, turn, first, name)
    call = here.open(Policy.turns(version if upgrade else None), name, states.write(first), mode.ordered)
    try:
        now = await mode.wait(call.open_loop(version, states.schema, upgrade is not None))
        resumed = True
        while isinstance(now, Turn):
            checkpoint = now.state
            if upgrade is not None and now.version < version:
                checkpoint = states.write(states.shape.parse(upgrade(json.loads(checkpoint.plain()), now.version)))
            state = await read(
                mode,
                call,
                functools.partial(states.read, checkpoint, trusted=not (resumed or now.by_hand), by_hand=now.by_hand),
            )
            resumed = False
            with at(InAgent(here.drive, now.place)):
                flow = turn(state)
                flow = await flow if mode.ordered and inspect.isawaitable(flow) else flow
            if isinstance(flow, Done):
                now = await mode.wait(call.finish_loop(encode(states.store, flow.result, f"the result of {name}")))
            else:
                now = await mode.wait(call.checkpoint(states.write(flow), version, states.schema))
        answer = await read(mode, call, functools.partial(answer_of, now, Hints.of(turn), here.drive))
        await mode.settle()
        return answer
    except asyncio.CancelledError:
        here.drive.cancel(call)
        raise
    except Exception:
        await mode.wait(call.raising())
        await mode.settle()
        raise
    finally:
        call.close()

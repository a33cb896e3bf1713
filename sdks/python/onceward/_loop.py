"""Loops."""

import asyncio
import functools
import inspect
import json
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeVar, cast

from ._call import answer_of, off_the_loop, read, unwrap
from ._captured import Captured
from ._context import Drive, InCall, at, in_agent
from ._errors import Invalid
from ._modes import AWAITING, BLOCKING, Mode, complete, is_async
from ._names import defined_by
from ._native import Policy, Store, Turn, Value, copy_plain
from ._options import Duration, count, millis, name_of
from ._outside import Outside, Unit
from ._schema import Shape
from ._tasks import inside
from ._values import Hints, Misfit, decode, encode, encode_error, encode_plain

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
    reconcile: Callable[[S], S] | None = None,
    on_discrepancy: Literal["restart", "park"] = "restart",
    max_age: Duration | None = None,
    name: str | None = None,
) -> T:
    """Calls `turn(state)` until it returns `Done(result)`, checkpointing each state that it returns.

    A resumed run starts at the last checkpoint, and replays only what came after it. A state that breaks the type of
    `turn`'s parameter, or else the type of the first state, raises `Invalid` and is never stored.

    Args:
        version: The version of the state. Raise it when a deploy changes the state's class or its first value.
        upgrade: `upgrade(old, old_version)` makes today's state, or its plain data, from an older checkpoint's JSON.
        reconcile: On each resume, before the next turn that has begun no effect, `reconcile(state)` reads the world and
            returns the state as it really is. If that differs, the turn starts again. If it raises, the run waits.
        on_discrepancy: With "park", a difference also pauses the run.
        max_age: A new effect that rests on steps of its turn which are older than this raises `Stale`.
        name: What the loop is recorded as. By default, the name of `turn`.
    """
    reconciling = _Reconciling(reconcile, on_discrepancy, max_age)
    return cast(T, unwrap(complete(_loop(BLOCKING, turn, state, version, upgrade, reconciling, name_of(turn, name)))))


async def loop_async(
    turn: Callable[[S], Awaitable[S | Done[T]]],
    state: S,
    *,
    version: int = 1,
    upgrade: Callable[[Any, int], Any] | None = None,
    reconcile: Callable[[S], S | Awaitable[S]] | None = None,
    on_discrepancy: Literal["restart", "park"] = "restart",
    max_age: Duration | None = None,
    name: str | None = None,
) -> T:
    """The twin of `onceward.loop`, for a turn that is async."""
    reconciling = _Reconciling(reconcile, on_discrepancy, max_age)
    return cast(T, unwrap(await _loop(AWAITING, turn, state, version, upgrade, reconciling, name_of(turn, name))))


class States:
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
        # The state that was last written, and the copy that reading it would give.
        self._copy: tuple[Value, Any] | None = None

    def write(self, state: object) -> Value:
        if self.shape.is_plain and (plain := encode_plain(self.store, state, self.what)):
            self.shape.check_plain(state)
            self._copy = plain, copy_plain(state)
            return plain
        encoded = encode(self.store, state, self.what)
        # Validators may change what they are given, so they get a copy.
        self.shape.check(decode(encoded, self.hints))
        return encoded

    def upgraded(self, checkpoint: Value, version: int, upgrade: Callable[[Any, int], Any]) -> Value:
        return self.write(self.shape.parse(upgrade(json.loads(checkpoint.revealed()), version)))

    def read(self, checkpoint: Value, *, trusted: bool, by_hand: bool) -> Any:
        try:
            try:
                if not trusted:
                    self.shape.check(decode(checkpoint, self.hints))
            except Invalid:
                if not by_hand:
                    raise
                # What a person adds is plain data, which the state's type may know how to read.
                checkpoint = self.write(self.shape.parse(json.loads(checkpoint.revealed())))
            copy, self._copy = self._copy, None
            return copy[1] if copy and copy[0] == checkpoint else decode(checkpoint, self.hints)
        except (Misfit, Invalid) as misfit:
            advice = (
                "edit it again"
                if by_hand
                else "if the state has changed, give the loop a higher version and an upgrade"
            )
            raise Misfit(f"{misfit}; {advice}") from None


class _Reconciling:
    """What a loop declares about the world outside."""

    def __init__(self, reconcile: Callable[[Any], Any] | None, on_discrepancy: str, max_age: Duration | None) -> None:
        if reconcile is not None and not callable(reconcile):
            raise Invalid(f"reconcile must be a function; it is {reconcile!r}")
        if on_discrepancy not in ("restart", "park") or (on_discrepancy == "park" and reconcile is None):
            raise Invalid(f'on_discrepancy must be "restart", or "park" with a reconcile; it is {on_discrepancy!r}')
        self.read: Callable[[Any], Any] = reconcile or (lambda state: state)
        self.declared = (reconcile is not None, on_discrepancy == "park", millis("max_age", max_age, least=1))

    async def observe(self, mode: Mode, drive: Drive, states: States, state: object) -> tuple[Value, Value] | str:
        """The state as it was believed and as it is, or why there is no telling."""
        believed, read = encode(states.store, state, states.what), functools.partial(self.read, state)
        if mode.ordered and not is_async(self.read):
            read = functools.partial(off_the_loop, read)
        try:
            with at(InCall(drive, "reconcile", None)):
                observed = await mode.call(read)
            if observed is None and state is not None:
                raise Invalid("reconcile returned None; it must return the state")
            return believed, states.write(observed)
        except Exception as trouble:
            failure = encode_error(states.store, trouble)
            return f"{failure.name}: {failure.message}"


async def _loop(
    mode: Mode,
    turn: Callable[..., Any],
    first: object,
    version: int,
    upgrade: Callable[[Any, int], Any] | None,
    reconciling: _Reconciling,
    name: str,
) -> Any:
    here = in_agent("loop")
    if (is_async(turn) or is_async(reconciling.read)) and not mode.ordered:
        raise Invalid(f"{name if is_async(turn) else 'reconcile'} is async; await onceward.aio.loop instead")
    count("version", version, least=1)
    states = States(here.drive.store, turn, first, name)
    policy = defined_by(Policy.turns(version if upgrade else None), turn, name)
    call = here.open(policy, name, states.write(first), mode.ordered)
    try:
        now = await mode.wait(call.open_loop(version, states.schema, upgrade is not None, *reconciling.declared))
        resumed, outside = True, Outside(turn)
        what, remedy = f"a turn of {name}", "keep it in the loop's state, or make it inside the turn"
        captured = Captured(here.drive, what, remedy, turn)
        while isinstance(now, Turn):
            checkpoint = now.state
            if upgrade is not None and now.version < version:
                checkpoint = states.upgraded(checkpoint, now.version, upgrade)
            state = await read(
                mode,
                call,
                functools.partial(states.read, checkpoint, trusted=not (resumed or now.by_hand), by_hand=now.by_hand),
            )
            if now.reconciles:
                found = await reconciling.observe(mode, here.drive, states, state)
                told = (
                    call.unobserved(found) if isinstance(found, str) else call.observed(*found, version, states.schema)
                )
                now = await mode.wait(told)
                continue
            resumed = False
            async with inside(mode, here, now.place, Unit(what, remedy, outside, here.unit)):
                flow = turn(state)
                flow = await flow if mode.ordered and inspect.isawaitable(flow) else flow
            here.drive.check()
            captured.check(is_last=isinstance(flow, Done))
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

"""Conversations: defining one, and taking its turns."""

import contextlib
import functools
import inspect
import json
import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal, NoReturn, Protocol, TypeAlias, TypeVar, overload

from . import _strays
from ._agent import Agent
from ._call import read
from ._context import Drive, InAgent, current, in_agent
from ._costs import Budget
from ._errors import Invalid
from ._loop import States
from ._modes import AWAITING, BLOCKING, Mode, complete, is_async
from ._names import qualified_name
from ._native import Call, Message, Op, Store, Turn, Value
from ._options import count, name_of
from ._outside import Outside, Unit
from ._schema import Shape
from ._tasks import inside
from ._values import Hints, Misfit, encode, encode_error
from ._values.secrets import Secrets
from ._waits import read_as

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
WhenBusy: TypeAlias = Literal["queue", "interrupt", "reject"]

SESSION_WRITE = "onceward.session."
"""What the names of an adapter's writes to a framework's own history begin with. The model sees those anyway."""

_log = logging.getLogger("onceward")
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


@dataclass(frozen=True, kw_only=True)
class LeftBehind:
    """An effect of a turn that failed or was interrupted. Its `args` and `result` are plain JSON."""

    name: str
    args: Any
    result: Any


class Turns:
    """What a conversation's code declares, and the loop that takes its turns."""

    def __init__(
        self,
        turn: Callable[..., Any],
        name: str,
        first_state: Callable[[], Any],
        version: int,
        upgrade: Callable[[Any, int], Any] | None,
    ) -> None:
        self.turn, self.name, self.first_state, self.version, self.upgrade = turn, name, first_state, version, upgrade
        given = list(inspect.signature(turn).parameters.values())
        if len(given) < 2 or any(it.kind not in _POSITIONAL for it in given[:2]) or given[0].name in ("self", "cls"):
            raise Invalid(f"{name} must be a plain function that takes the state and then the message")
        self._hints, self.others = Hints.of(turn, given[1].name), given[2:]

    @functools.cached_property
    def messages(self) -> Shape:
        return Shape(self._hints.annotation, f"the message to {self.name}")

    def read_message(self, message: Value) -> Any:
        try:
            return read_as(message, None if self._hints.annotation is Any else self.messages, self._hints)
        except Misfit as misfit:
            raise Invalid(f"the message to {self.name} cannot be read: {misfit}") from None

    def states(self, store: Store) -> tuple[States, Any]:
        """A reader and writer of its states, and a new first state."""
        first = self.first_state()
        if isinstance(first, str | bytes | int | float | tuple | frozenset | None):
            raise Invalid(
                f"a turn changes the state in place, so it must be an object, a dict or a list, not {first!r}"
            )
        return States(store, self.turn, first, self.name), first

    def read_state(self, states: States, state: Value, version: int, by_hand: bool, *, trusted: bool = False) -> Any:
        if self.upgrade is not None and version < self.version:
            try:
                state = states.upgraded(state, version, self.upgrade)
            except Exception as error:
                # It is the deploy that is wrong, so the conversation waits for other code, and does not fail.
                raise Misfit(f"its upgrade from version {version} raised {type(error).__name__}: {error}") from error
        return states.read(state, trusted=trusted and not by_hand, by_hand=by_hand)

    async def take_all(self, mode: Mode, dependencies: dict[str, Any]) -> NoReturn:
        here = in_agent(self.name)
        states, first = self.states(here.drive.store)
        call = here.drive.driver.conversation(here.place, states.write(first), mode.ordered)
        try:
            asking, trusted = call.open_conversation(self.version, states.schema, self.upgrade is not None), False
            while True:
                now = await mode.wait(asking)
                reading = functools.partial(
                    self.read_state, states, now.state, now.version, now.by_hand, trusted=trusted
                )
                state = await read(mode, call, reading)
                asking, trusted = await self._take(mode, here, call, now, states, state, dependencies), True
        finally:
            call.close()

    async def _take(
        self, mode: Mode, here: InAgent, call: Call, now: Turn, states: States, state: Any, given: dict[str, Any]
    ) -> Op[Turn]:
        drive, what = here.drive, f"a turn of {self.name}"
        assert now.message is not None
        drive.turn = now.message, self.read_message
        unit = Unit(what, "keep it in the conversation's state, or make it inside the turn", Outside(self.turn), None)
        cancellations = _strays.cancellations() if mode.ordered else None
        try:
            async with inside(mode, here, now.place, unit):
                reply = self.turn(state, self.read_message(now.message.value), **given)
                reply = await reply if mode.ordered and inspect.isawaitable(reply) else reply
            drive.check()
            encoded = encode(drive.store, reply, f"the reply of {self.name}")
            return call.replied(encoded, states.write(state), self.version, states.schema)
        except BaseException as raised:
            if not isinstance(raised, Exception):
                drive.check()
            error = _strays.as_failure(raised, what, cancellations)
            _log.warning("a turn of conversation %s has failed", drive.id, exc_info=error)
            return call.turn_failed(encode_error(drive.store, error, secrets=Secrets(drive.given)))


class Conversation(Agent[..., T_co]):
    """An agent that takes one turn for each message. Send it messages through `Runtime.conversation`."""

    def __init__(self, turns: Turns, name: str | None, busy: WhenBusy, ignore: str | Iterable[str]) -> None:
        def blocking(**dependencies: Any) -> Any:
            complete(turns.take_all(BLOCKING, dependencies))

        async def awaiting(**dependencies: Any) -> Any:
            await turns.take_all(AWAITING, dependencies)

        ignored = {ignore} if isinstance(ignore, str) else set(ignore)
        if needed := [it.name for it in turns.others if it.name not in ignored and it.default is it.empty]:
            raise Invalid(f"{turns.name} has the parameter {needed[0]}, which no message gives; name it in ignore=")
        body: Any = functools.update_wrapper(awaiting if is_async(turns.turn) else blocking, turns.turn)
        others = [it.replace(kind=it.KEYWORD_ONLY) for it in turns.others if it.name in ignored]
        vars(body)["__signature__"] = inspect.Signature(others)
        super().__init__(body, name, ignored)
        self._origin, self._returns = turns.turn, Hints.of(turns.turn)
        self._qualified = qualified_name(turns.turn) if name is None else None
        self._turns, self._busy = turns, busy

    def options(self, *, queue: str | None = None, budget: Budget | None = None) -> "Conversation[T_co]":
        """The same conversation, with another queue or with a budget for all its turns together."""
        changed = super().options(queue=queue, budget=budget)
        assert isinstance(changed, Conversation)
        return changed

    def __call__(self, *args: Any, **kwargs: Any) -> T_co:
        """Called from an agent or another conversation, its turn is a plain part of that one's run."""
        in_agent(self.name)
        reply: T_co = self._turns.turn(*args, **kwargs)
        return reply

    def __repr__(self) -> str:
        return f"<onceward.Conversation {self.name}>"


class _Decorator(Protocol):
    def __call__(self, turn: Callable[..., T], /) -> Conversation[T]: ...


@overload
def conversation(turn: Callable[..., T], /) -> Conversation[T]: ...
@overload
def conversation(
    *,
    state: Callable[[], Any] = dict,
    busy: WhenBusy = "queue",
    version: int = 1,
    upgrade: Callable[[Any, int], Any] | None = None,
    name: str | None = None,
    ignore: str | Iterable[str] = (),
) -> _Decorator: ...
def conversation(
    turn: Callable[..., Any] | None = None,
    /,
    *,
    state: Callable[[], Any] = dict,
    busy: WhenBusy = "queue",
    version: int = 1,
    upgrade: Callable[[Any, int], Any] | None = None,
    name: str | None = None,
    ignore: str | Iterable[str] = (),
) -> Any:
    """Makes a conversation of `turn(state, message)`, which changes the state in place and returns the reply.

    A turn that raises or is interrupted leaves the state as it was, and the conversation goes on.

    Args:
        state: A class, or a function, that makes the first state.
        busy: What becomes of a message that comes before the last has its reply. It waits in a "queue", or it
            will "interrupt" that one, or the conversation will "reject" it with `Busy`.
        version: The version of the state. Raise it when a deploy changes the state's class.
        upgrade: `upgrade(old, old_version)` makes today's state, or its plain data, from an older state's JSON.
        name: What its runs are recorded as. By default, the function's name, with its module beside it.
        ignore: Further parameters of `turn`, such as a client, which whoever drives it brings. They are never stored.
    """
    if busy not in ("queue", "interrupt", "reject"):
        raise Invalid(f'busy must be "queue", "interrupt" or "reject"; it is {busy!r}')
    if not callable(state):
        raise Invalid(f"state must be a class, or a function that makes the first state; it is {state!r}")
    count("version", version, least=1)

    def decorate(turn: Callable[..., Any]) -> Conversation[Any]:
        return Conversation(Turns(turn, name_of(turn, name), state, version, upgrade), name, busy, ignore)

    return decorate if turn is None else decorate(turn)


def _present_turn(name: str) -> tuple[Message, Callable[[Value], Any]]:
    drive: Drive | None = where.drive if (where := current.get()) else None
    if drive is None or drive.turn is None:
        raise Invalid(f"{name}() was called outside a conversation's turn")
    return drive.turn


def unanswered() -> list[Any]:
    """The messages whose turns have failed or been interrupted since the last one completed, oldest first."""
    message, read_message = _present_turn("unanswered")
    messages = []
    for value in message.unanswered:
        # One of another type has had that error as its reply.
        with contextlib.suppress(Invalid):
            messages.append(read_message(value))
    return messages


def left_behind() -> list[LeftBehind]:
    """The effects of those turns, oldest first. The state has no trace of them, so tell the model."""
    return [
        LeftBehind(name=name, args=json.loads(args.plain()), result=json.loads(result.plain()))
        for name, args, result in _present_turn("left_behind")[0].left_behind
        if not name.startswith(SESSION_WRITE)
    ]

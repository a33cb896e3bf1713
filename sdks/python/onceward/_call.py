"""One call of a step or an effect: doing as the driver says until there is an outcome, and handing that over."""

import asyncio
import functools
import inspect
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from . import _causes, _schema
from ._arguments import Parameters, can_change, changed_in_place, has_changed
from ._context import Drive, InAgent, InCall, at
from ._costs import Ceiling, Unpriced, written
from ._errors import Invalid, Retry, Stopped
from ._findings import Happened, NotHappened, Unknown
from ._modes import Mode, is_async
from ._native import Call, Execute, Failure, Lookup, Op, Outcome, Policy
from ._options import millis
from ._values import Hints, Misfit, decode, decode_error, encode, encode_error

T = TypeVar("T")
_Action: TypeAlias = Op[Execute | Lookup | Outcome]

_log = logging.getLogger("onceward")

# The names of all steps and effects, by which a test harness notices a misspelt one.
defined: set[str] = set()


@dataclass
class Definition:
    """A decorated function, with what was declared about it."""

    function: Callable[..., Any]
    parameters: Parameters
    policy: Policy
    timeout_ms: int | None
    fails: Callable[[Exception], bool]
    lookup: Callable[..., Any] | None = None
    is_effect: bool = False
    cost: Ceiling | None = None

    @functools.cached_property
    def returns(self) -> Hints:
        return Hints.of(self.function)

    def wrap(self, wrapper: Callable[..., Any]) -> Callable[..., Any]:
        """Makes `wrapper` look like the function, and lets the definition be found from it."""
        vars(functools.update_wrapper(wrapper, self.function))["_definition"] = self
        defined.add(self.parameters.name)
        return wrapper


@dataclass(frozen=True)
class Raise:
    """An error for the agent. It is returned as far as it can be, as a coroutine cannot raise `StopIteration`."""

    error: BaseException


def unwrap(answer: Any) -> Any:
    if isinstance(answer, Raise):
        raise answer.error
    return answer


async def read(mode: Mode, call: Call, reading: Callable[[], T]) -> T:
    """Reads something recorded. If today's classes cannot hold it, the run has diverged."""
    try:
        return reading()
    except Misfit as misfit:
        why = str(misfit)
    return await mode.wait(call.diverge(why.encode(errors="backslashreplace").decode()))


def answer_of(outcome: Outcome, hints: Hints, drive: Drive | None) -> Any:
    """The value of an outcome, or the error to `Raise`."""
    if isinstance(outcome.ending, Failure):
        error = decode_error(outcome.ending)
        if drive is not None and outcome.ending.steps:
            _causes.mark(error, drive, outcome.ending.steps)
        return Raise(error)
    value = decode(outcome.ending.text, hints)
    return _schema.coerce(value, hints.annotation) if outcome.by_hand else value


class Invocation:
    def __init__(
        self,
        definition: Definition,
        mode: Mode,
        here: InAgent,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        policy: Policy,
    ) -> None:
        self.definition, self.mode, self.drive, self.args, self.kwargs = definition, mode, here.drive, args, kwargs
        self.name, self.store = definition.parameters.name, here.drive.store
        self.recorded = definition.parameters.recorded(self.store, args, kwargs)
        self.encoded = definition.parameters.encode(self.store, self.recorded)
        if callable(definition.cost):
            policy = policy.costing(written(definition.parameters.pass_to(definition.cost, args, kwargs)))
        self.call = here.open(policy, self.name, self.encoded, mode.ordered)
        self.original: Exception | None = None
        self.executed = False

    async def reach_outcome(self) -> Outcome:
        if self.call.was_excused():
            await self.mode.settle()
        action = await self.mode.wait(self.call.start())
        while not isinstance(action, Outcome):
            report = await (self._execute(action.key) if isinstance(action, Execute) else self._look_up(action.key))
            action = await self.mode.wait(report)
        return action

    async def deliver(self, outcome: Outcome) -> Any:
        answer = await read(self.mode, self.call, lambda: answer_of(outcome, self.definition.returns, self.drive))
        if isinstance(answer, Raise):
            # Not by assignment, which a frozen dataclass would refuse.
            BaseException.__setattr__(answer.error, "__cause__", self.original or answer.error.__cause__)
        if self.executed:
            self._crash_if_asked(recorded=True)
        await self.mode.settle()
        return answer

    def _crash_if_asked(self, *, recorded: bool) -> None:
        if self.drive.probe and (crash := self.drive.probe.crash(self.name, recorded)):
            self.drive.abort(crash)
            raise Stopped

    async def _execute(self, key: str | None) -> _Action:
        if key is not None and self._has_changed():
            # What would be sent is not what was recorded, or approved.
            refused = Invalid(f"an argument of {self.name} changed after the call, so it was not made; give it a copy")
            self.drive.abort(refused)
            return self.call.retry(encode_error(self.store, refused), 0)
        stub = self.drive.probe and self.drive.probe.executing(self.name, decode(self.encoded.text, Hints()))
        function = functools.partial(stub or self.definition.function, *self.args, **self.kwargs)
        self.original, self.executed = None, True
        try:
            with at(InCall(self.drive, self.name, key, self.call.execution())):
                if (self.mode.ordered and (not stub or is_async(stub))) or (self.definition.timeout_ms and not stub):
                    result = await self.mode.call(function, self.definition.timeout_ms)
                else:
                    result = function()
            if inspect.iscoroutine(result):
                result.close()
                raise Invalid(f"{self.name} returned a coroutine, which was never run; define it with async def")
        except Exception as error:
            self.original = error
        self._crash_if_asked(recorded=False)
        if self._has_changed():
            if key is None:
                return self.call.unrecordable(str(changed_in_place(self.name)))
            # It may have happened, so the agent must not take this for its failure, nor a retry send the change.
            self.drive.abort(Invalid(f"{changed_in_place(self.name)}. Its outcome is on record; the run can go on"))
        if isinstance(self.original, Unpriced) and key is None:
            return self.call.unrecordable(str(self.original))
        if self.original is not None:
            return self._raised(self.original)
        try:
            return self.call.returned(encode(self.store, result, f"the result of {self.name}"))
        except Invalid as error:
            return self.call.unrecordable(str(error))

    def _has_changed(self) -> bool:
        return can_change(self.recorded.values()) and has_changed(self.store, self.recorded, self.encoded)

    def _raised(self, error: Exception) -> _Action:
        failure = encode_error(self.store, error)
        try:
            if isinstance(error, Retry):
                return self.call.retry(failure, millis("Retry's after", error.after))
            return self.call.raised(failure, bool(self.definition.fails(error)))
        except Exception as trouble:
            _log.warning("the error of %s counts as undeclared: %r", self.name, trouble)
            return self.call.raised(failure, False)

    async def _look_up(self, key: str) -> _Action:
        lookup = self.definition.lookup or (lambda *_, **__: Unknown())
        ask = functools.partial(self.definition.parameters.pass_to, lookup, self.args, self.kwargs, key)
        if self.mode.ordered and not is_async(lookup):
            ask = functools.partial(off_the_loop, ask)
        try:
            with at(InCall(self.drive, self.name, key)):
                finding = await self.mode.call(ask, self.definition.timeout_ms)
            if isinstance(finding, Happened):
                return self.call.happened(encode(self.store, finding.result, "its result"))
            if isinstance(finding, NotHappened):
                return self.call.not_happened()
            if not isinstance(finding, Unknown):
                raise Invalid(f"it returned a {type(finding).__name__}, not Happened(…), NotHappened() or Unknown()")
        except Exception as trouble:
            _log.warning("the lookup of %s could not tell what happened: %r", self.name, trouble)
        return self.call.unknown()


async def off_the_loop(function: Callable[[], Any]) -> Any:
    """Calls a plain function for async code. It may be a lambda that only makes a coroutine."""
    result = await asyncio.to_thread(function)
    return await result if asyncio.iscoroutine(result) else result

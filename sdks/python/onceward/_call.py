"""One call of a step or an effect: doing as the driver says until there is an outcome, and handing that over."""

import asyncio
import contextlib
import functools
import inspect
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar, cast

from . import _causes, _schema, _strays
from ._arguments import Parameters, can_change, changed_in_place, has_changed
from ._captured import Captured
from ._context import Drive, Given, InAgent, InCall, at, current
from ._costs import Ceiling, Unpriced, written
from ._errors import Invalid, Retry, Stopped
from ._findings import Happened, NotHappened, Unknown
from ._ignored import IgnoredData
from ._inner import Inner
from ._modes import Mode, is_async
from ._native import Call, Execute, Failure, Lookup, Op, Outcome, Policy, Warn
from ._options import millis
from ._readers import Variables, note_inner_call
from ._transactions import Writes
from ._values import Hints, Misfit, decode, decode_error, encode, encode_error
from ._values.errors import lend_tracebacks
from ._values.secrets import Secrets

T = TypeVar("T")
_Action: TypeAlias = Op[Any]

_log = logging.getLogger("onceward")
_NOTHING = contextlib.nullcontext()
_QUOTED_CHARACTERS = 1000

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
    # Whether it is one of Onceward's own steps, such as `now`, which a user's may be named like.
    is_builtin: bool = False
    # For an adapter's calls to a model, describes the request that is being made.
    request: Callable[[], str] | None = None
    # For an adapter's tools, is given the call of a lookup and whether that is async, and returns one that is watched.
    watch_lookup: Callable[[Callable[[], Any], bool], Callable[[], Any]] | None = None
    # For an adapter's tools, waits until the context has the recorded changes that the tool must see.
    catch_up: Callable[[Mode, Call], Awaitable[None]] | None = None
    # Gives the function that is about to execute, if that was defined in a run and so may have the agent's variables.
    inner: Callable[[], object] | None = None

    def __post_init__(self) -> None:
        if isinstance(current.get(), InAgent):
            self.inner = lambda: self.function
            note_inner_call(self.function)

    @functools.cached_property
    def returns(self) -> Hints:
        return Hints.of(self.function)

    @functools.cached_property
    def variables(self) -> Variables:
        return Variables(self.function)

    def costed(self, policy: Policy, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Policy:
        """`policy`, with what this one call may cost."""
        if callable(self.cost):
            policy = policy.costing(written(self.parameters.pass_to(self.cost, args, kwargs)))
        return policy if self.request is None else policy.asking(self.request())

    async def enter(self, mode: Mode, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Inner:
        """Reserves the cost of a call that is made inside another."""
        outer, name = cast(InCall, current.get()), self.parameters.name
        outer.check(name)
        sent = None if self.request is None else encode(outer.drive.store, kwargs, f"the arguments of {name}")
        return await Inner.enter(mode, outer, name, self.costed(self.policy, args, kwargs), sent)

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
    if not isinstance(answer, Raise):
        return answer
    error, recorded = answer.error, answer.error.__context__
    try:
        raise error
    finally:
        # To raise it while another error is being handled replaces its context. That one belongs at the chain's end.
        if recorded is not None and (handled := error.__context__) is not recorded:
            BaseException.__setattr__(error, "__context__", recorded)
            _causes.extend_context(recorded, handled)


async def read(mode: Mode, call: Call, reading: Callable[[], T]) -> T:
    """Reads something recorded. If today's classes cannot hold it, the run has diverged."""
    try:
        return reading()
    except Misfit as misfit:
        why = str(misfit)
    return await mode.wait(call.diverge(why.encode(errors="backslashreplace").decode()))


def answer_of(outcome: Outcome, hints: Hints, drive: Drive | None, *, is_effect: bool = False) -> Any:
    """The value of an outcome, or the error to `Raise`."""
    if isinstance(outcome.ending, Failure):
        error = decode_error(outcome.ending)
        if drive is not None and outcome.ending.steps:
            _causes.mark(error, drive, outcome.ending.steps)
        return Raise(error)
    value = decode(outcome.ending, hints)
    return _schema.coerce(value, hints.annotation, insists=is_effect) if outcome.by_hand else value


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
        self.name, self.store, self.here = definition.parameters.name, here.drive.store, here
        self.recorded = definition.parameters.recorded(self.store, args, kwargs)
        self.encoded = definition.parameters.encode(self.store, self.recorded)
        self.call = here.open(definition.costed(policy, args, kwargs), self.name, self.encoded, mode.ordered)
        self.original: Exception | None = None
        self.executed = False
        # Whether a person approves its defaults too, which may be lists that others can change meanwhile.
        self.binds_defaults = False

    async def reach_outcome(self) -> Outcome:
        if self.definition.catch_up:
            await self.definition.catch_up(self.mode, self.call)
        asking = self.call.start()
        while not isinstance(action := await self.mode.wait(asking), Outcome):
            if isinstance(action, Execute):
                asking = await self._execute(action.key)
            elif isinstance(action, Lookup):
                asking = await self._look_up(action.key)
            else:
                if isinstance(action, Warn):
                    _log.warning("%s", action.message)
                await self.mode.settle()
                asking = self.call.start()
        return action

    async def deliver(self, outcome: Outcome) -> Any:
        returns, is_effect = self.definition.returns, self.definition.is_effect
        answer = await read(self.mode, self.call, lambda: answer_of(outcome, returns, self.drive, is_effect=is_effect))
        if isinstance(answer, Raise) and self.original is not None:
            lend_tracebacks(self.original, answer.error)
        if self.executed:
            self._crash_if_asked(recorded=True)
        await self.mode.settle()
        return answer

    def _crash_if_asked(self, *, recorded: bool) -> None:
        if self.drive.probe and (crash := self.drive.probe.crash(self.name, recorded)):
            self.drive.abort(crash)
            raise Stopped

    async def _execute(self, key: str | None) -> _Action:
        if key is not None and (self._has_changed() or self._has_other_defaults()):
            # What would be sent is not what was recorded, or approved.
            refused = Invalid(f"an argument of {self.name} changed after the call, so it was not made; give it a copy")
            self.drive.abort(refused)
            return self.call.retry(encode_error(self.store, refused), 0)
        if key is not None and self.call.is_too_late_to_send():
            return self.call.retry(encode_error(self.store, TimeoutError("it was too late to send it")), 0)
        probe = self.drive.probe
        stub = probe and probe.executing(self.name, decode(self.encoded, Hints()), self.definition.is_builtin)
        function = functools.partial(stub or self.definition.function, *self.args, **self.kwargs)
        self.original, self.executed = None, True
        (ignored, writes), captured = self._watch(), self._captured()
        inside = InCall(self.drive, self.name, key, self.call.execution())
        cancellations = _strays.cancellations() if self.mode.ordered else None
        try:
            with at(inside), writes or _NOTHING:
                if (self.mode.ordered and (not stub or is_async(stub))) or (self.definition.timeout_ms and not stub):
                    result = await self.mode.call(function, self.definition.timeout_ms, self.call)
                else:
                    result = function()
            if inspect.iscoroutine(result):
                result.close()
                raise Invalid(f"{self.name} returned a coroutine, which was never run; define it with async def")
        except BaseException as error:
            self.original = _strays.as_failure(error, self.name, cancellations)
        finally:
            inside.has_ended = True
        self._crash_if_asked(recorded=False)
        if writes and self.original is None and (why := await writes.objection(self.name, self.mode)):
            # An effect may have done other things too, so it is in doubt.
            return self.call.raised(encode_error(self.store, self._refuse(why)), False)
        change = (ignored.objection() if ignored else None) or (captured.objection() if captured else None)
        if not change and self._has_changed():
            change = str(changed_in_place(self.name))
            if key is None:
                return self.call.unrecordable(change)
        if change:
            # An effect may have happened, so the agent must not take this for its failure, nor a retry send the change.
            self._refuse(change)
            if self.original is None:
                # If the result were recorded, the next replay would go on without the change, and nobody would know.
                return self.call.unrecordable(f"{change}. {self._quote(result)}")
        if isinstance(self.original, Unpriced) and key is None:
            return self.call.unrecordable(str(self.original))
        if self.original is not None:
            return self._raised(self.original)
        try:
            return self.call.returned(encode(self.store, result, f"the result of {self.name}"))
        except Invalid as error:
            return self.call.unrecordable(str(error))

    def _quote(self, result: object) -> str:
        """An effect's result, for the person who has to give it."""
        try:
            return f"It returned {encode(self.store, result, 'Its result').plain()[:_QUOTED_CHARACTERS]}"
        except Invalid as error:
            return str(error)

    def _given(self, *, with_defaults: bool) -> Given:
        parameters = self.definition.parameters
        bound = parameters.bind(self.args, self.kwargs)
        if with_defaults:
            bound.apply_defaults()
        return Given.split(bound.arguments, parameters.ignored, parameters.keywords)

    def _secrets(self) -> Secrets:
        return Secrets(self.drive.given, self._given(with_defaults=True))

    def _watch(self) -> tuple[IgnoredData | None, Writes | None]:
        """Watches for what the function may change besides its result, and a replay would not."""
        function, data = self.definition.function, None
        reachable = self.definition.variables.values() if self.definition.is_effect else []
        if self.definition.parameters.ignored:
            reachable += self._given(with_defaults=True).ignored.values()
            # The agent cannot read a default, so a function may keep a cache there.
            if can_change((ignored := self._given(with_defaults=False).ignored).values()):
                data = IgnoredData(self.name, ignored, function, self.drive)
        return data, Writes(reachable) if reachable or Writes.are_reported() else None

    def _captured(self) -> Captured | None:
        if not self.definition.inner or (function := self.definition.inner()) is None:
            return None
        context = self.definition.parameters.tool_context
        remedy = "return the new value and have the agent store it"
        remedy += ", or keep it in the framework's context" if context else ""
        return Captured(self.drive, self.name, remedy, function, is_call=True, context=context and context())

    def _refuse(self, why: str) -> Invalid:
        """Stops the run after the function has executed. Nothing is recorded of a step, which can execute again."""
        self.drive.abort(refused := Invalid(why))
        if not self.definition.is_effect:
            raise Stopped
        return refused

    def _has_changed(self) -> bool:
        return can_change(self.recorded.values()) and has_changed(self.store, self.recorded, self.encoded)

    def _has_other_defaults(self) -> bool:
        return self.binds_defaults and bool(self.definition.parameters.changed_defaults(self.store, self.recorded))

    def _raised(self, error: Exception) -> _Action:
        failure = encode_error(self.store, error, secrets=self._secrets())
        try:
            if isinstance(error, Retry):
                return self.call.retry(failure, millis("Retry's after", error.after))
            return self.call.raised(failure, bool(self.definition.fails(error)))
        except Exception as trouble:
            _log.warning("the error of %s counts as undeclared: %s", self.name, self._describe(trouble))
            return self.call.raised(failure, False)

    def _describe(self, trouble: Exception) -> str:
        failure = encode_error(self.store, trouble, secrets=self._secrets())
        return f"{failure.name}: {failure.message}"

    async def _look_up(self, key: str) -> _Action:
        lookup = self.definition.lookup or (lambda *_, **__: Unknown())
        ask: Callable[[], Any]
        ask = functools.partial(self.definition.parameters.pass_to, lookup, self.args, self.kwargs, key)
        if self.mode.ordered and not is_async(lookup):
            ask = functools.partial(off_the_loop, ask)
        if self.definition.watch_lookup:
            ask = self.definition.watch_lookup(ask, self.mode.ordered)
        inside = InCall(self.drive, self.name, key)
        cancellations = _strays.cancellations() if self.mode.ordered else None
        try:
            with at(inside):
                finding = await self.mode.call(ask, self.definition.timeout_ms, self.call)
            if isinstance(finding, Happened):
                return self.call.happened(encode(self.store, finding.result, "its result"))
            if isinstance(finding, NotHappened):
                return self.call.not_happened()
            if not isinstance(finding, Unknown):
                raise Invalid(f"it returned a {type(finding).__name__}, not Happened(…), NotHappened() or Unknown()")
        except BaseException as error:
            trouble = self._describe(_strays.as_failure(error, "it", cancellations))
            _log.warning("the lookup of %s could not tell what happened: %s", self.name, trouble)
        finally:
            inside.has_ended = True
        return self.call.unknown()


async def off_the_loop(function: Callable[[], Any]) -> Any:
    """Calls a plain function for async code. It may be a lambda that only makes a coroutine."""
    result = await asyncio.to_thread(function)
    return await result if asyncio.iscoroutine(result) else result

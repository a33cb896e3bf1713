"""Effects."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, TypeAlias, TypeVar, cast, overload

from . import _undo
from ._approvals import Approval, is_required
from ._arguments import Parameters
from ._call import Definition, Invocation, unwrap
from ._context import in_agent, making
from ._costs import Breaker, Ceiling, guarded
from ._errors import Invalid
from ._findings import Happened, NotHappened, Unknown
from ._modes import AWAITING, BLOCKING, Mode, Shielded, complete, is_async
from ._names import Identity, through_descriptor
from ._native import Outcome, Policy, Value
from ._options import Duration, Fails, count, error_test, millis, name_of, text
from ._results import result_schema
from ._verdicts import needs_approval

F = TypeVar("F", bound=Callable[..., Any])
_Finding: TypeAlias = Happened[Any] | NotHappened | Unknown
_Lookup: TypeAlias = Callable[..., _Finding | Awaitable[_Finding]]

# An event loop holds its tasks weakly, and an effect must outlive whoever awaited it.
_shielded: set[asyncio.Task[Outcome]] = set()


@overload
def effect(function: F, /) -> F: ...
@overload
def effect(
    *,
    name: str | None = None,
    keyed: Duration | None = None,
    lookup: _Lookup | None = None,
    once: Callable[..., str] | None = None,
    approval: bool | Callable[..., bool] | Approval = False,
    undo: Callable[..., Any] | None = None,
    fails: Fails = (),
    timeout: Duration | None = None,
    retries: int | None = None,
    backoff: Duration | None = None,
    ignore: str | Iterable[str] = (),
    cost: Ceiling | None = None,
    breaker: Breaker | str | None = None,
    max_repeats: int | None = 100,
) -> Callable[[F], F]: ...
def effect(
    function: F | None = None,
    /,
    *,
    name: str | None = None,
    keyed: Duration | None = None,
    lookup: _Lookup | None = None,
    once: Callable[..., str] | None = None,
    approval: bool | Callable[..., bool] | Approval = False,
    undo: Callable[..., Any] | None = None,
    fails: Fails = (),
    timeout: Duration | None = None,
    retries: int | None = None,
    backoff: Duration | None = None,
    ignore: str | Iterable[str] = (),
    cost: Ceiling | None = None,
    breaker: Breaker | str | None = None,
    max_repeats: int | None = 100,
) -> F | Callable[[F], F]:
    """Guards a function that changes the world, such as a payment or an email.

    A crash or an undeclared error leaves the effect in doubt. It is then attempted again only as `keyed` or `lookup`
    allow. With neither, the run waits for a person to settle it.

    Args:
        name: What its calls are recorded as. By default, the function's name.
        keyed: For how long the target acts only once on an `effect_key()`.
        lookup: `lookup(key, *args, **kwargs)` asks the target, and returns `Happened`, `NotHappened` or `Unknown`.
        once: `once(*args, **kwargs)` gives a business key, under which only one effect happens in all runs.
        approval: Whether a person must first approve the exact arguments, or a function of them that says so. Only
            `False` spares a call. An `Approval` adds a timeout, reminders and named approvers.
        undo: `undo(result, *args, **kwargs)` takes the effect back in a revert. It runs as an effect, and may be one.
        fails: Errors that mean that nothing happened: classes, or a function of the error.
        timeout: How long a request may be on its way. A minute by default. An async function is cancelled after it.
        retries: Further attempts, where those are safe, and further lookups, before the run waits. Three by default.
        backoff: The first pause between them, which then doubles. Half a second by default.
        ignore: Arguments that are neither compared nor stored, such as a client or a credential.
        cost: The most that one attempt may cost, or a function of the arguments that says so. It is reserved first.
        breaker: The dependency that it uses, or that one's name. While it keeps failing, its callers wait.
        max_repeats: How often it may be called with the same arguments, with no wait between, before its run is held.
    """
    for option, helper in (("lookup", lookup), ("once", once), ("undo", undo)):
        if helper is not None and not callable(helper):
            raise Invalid(f"{option} must be a function; it is {helper!r}")
    policy = Policy.effect(
        None if retries is None else count("retries", retries),
        millis("backoff", backoff),
        millis("timeout", timeout, least=1),
        millis("keyed", keyed, least=1),
        lookup is not None,
        undo is not None,
    )
    policy = guarded(policy, cost, breaker, max_repeats)
    has_terms = isinstance(approval, Approval)
    if isinstance(approval, Approval):
        policy, approval = approval._applied_to(policy), approval.when

    @through_descriptor
    def decorate(function: F) -> F:
        parameters = Parameters(function, name_of(function, name), ignore, "compared" if undo is None else "stored")
        identity = Identity(function, parameters.name, is_named_by_hand=name is not None)
        awaited = is_async(function)
        if lookup is not None and is_async(lookup) and not awaited:
            raise Invalid(f"{parameters.name} is not async, so its lookup cannot be")
        definition = Definition(
            function, parameters, policy, policy.timeout_ms if awaited else None, error_test(fails), lookup, True, cost
        )
        schema: list[Value | None] = []

        def invoke(mode: Mode, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Invocation:
            here = in_agent(parameters.name)
            key = None
            if once is not None:
                key = parameters.pass_to(once, args, kwargs, makes_a_key=True)
                if not text(f"the once key of {parameters.name}", key):
                    raise Invalid(f"the once key of {parameters.name} is empty")
            ruling = parameters.pass_to(approval, args, kwargs) if callable(approval) else approval
            gated = needs_approval(ruling, parameters.name) or (has_terms and is_required.get())
            marked = identity.mark(policy, parameters.class_called_on(args)).for_call(key, gated)
            if not schema:
                schema.append(result_schema(here.drive.store, definition.returns.annotation))
            invocation = Invocation(
                definition, mode, here, args, kwargs, marked if schema[0] is None else marked.returning(schema[0])
            )
            invocation.binds_defaults = gated
            return invocation

        def wind_up(invocation: Invocation) -> None:
            # An approver must see a default as it is, even one that the function itself changes.
            if invocation.executed and approval is False:
                parameters.note_scratch(invocation.store, invocation.recorded)

        def blocking(*args: Any, **kwargs: Any) -> Any:
            invocation = invoke(BLOCKING, args, kwargs)
            invocation.drive.group.note_effect()
            try:
                with making(invocation.here, invocation.call, needs_approval=invocation.binds_defaults):
                    return unwrap(complete(invocation.deliver(complete(invocation.reach_outcome()))))
            finally:
                invocation.call.close()
                wind_up(invocation)

        async def awaiting(*args: Any, **kwargs: Any) -> Any:
            invocation = invoke(AWAITING, args, kwargs)
            if not invocation.binds_defaults:
                invocation.drive.group.note_effect()
            try:
                return unwrap(await _shield(invocation))
            finally:
                # One that needs approval counts only from here, as it may never get that.
                invocation.drive.group.note_effect()
                wind_up(invocation)

        wrapper = definition.wrap(awaiting if awaited else blocking)
        vars(wrapper)["_has_business_key"] = once is not None
        vars(wrapper)["_has_approval_terms"] = has_terms
        if undo is not None:
            vars(wrapper)["_undoable"] = _undo.register(parameters, undo, effect)
        return cast(F, wrapper)

    return decorate if function is None else decorate(function)


async def _shield(invocation: Invocation) -> Any:
    """Runs the effect in a task of its own, so that cancelling the caller cannot cut an attempt short."""

    def forget(task: asyncio.Task[Outcome]) -> None:
        _shielded.discard(task)
        invocation.call.close()
        if not task.cancelled():
            task.exception()

    task = Shielded(invocation.reach_outcome())
    _shielded.add(task)
    try:
        with making(invocation.here, invocation.call, needs_approval=invocation.binds_defaults):
            return await invocation.deliver(await asyncio.shield(task))
    finally:
        if task.done():
            forget(task)
        else:
            task.add_done_callback(forget)

"""Steps."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any, Literal, TypeVar, cast, overload

from ._arguments import Parameters
from ._call import Definition, Invocation, unwrap
from ._context import in_agent, is_in_call, making
from ._costs import Breaker, Ceiling, guarded
from ._errors import Invalid
from ._modes import AWAITING, BLOCKING, Mode, complete, is_async
from ._names import Identity, through_descriptor
from ._native import Policy
from ._options import Duration, Fails, count, error_test, millis, name_of

F = TypeVar("F", bound=Callable[..., Any])

_FREE = contextlib.nullcontext()


class Builtin(str):
    """The name of one of Onceward's own steps, which no budget counts. The same text from a user is only a name."""


@overload
def step(function: F, /) -> F: ...
@overload
def step(
    *,
    name: str | None = None,
    retries: int = 0,
    backoff: Duration | None = None,
    timeout: Duration | None = None,
    fails: Fails = (),
    ignore: str | Iterable[str] = (),
    on_change: Literal["diverge", "keep"] = "diverge",
    cost: Ceiling | None = None,
    breaker: Breaker | str | None = None,
    max_repeats: int | None = 100,
) -> Callable[[F], F]: ...
def step(
    function: F | None = None,
    /,
    *,
    name: str | None = None,
    retries: int = 0,
    backoff: Duration | None = None,
    timeout: Duration | None = None,
    fails: Fails = (),
    ignore: str | Iterable[str] = (),
    on_change: Literal["diverge", "keep"] = "diverge",
    cost: Ceiling | None = None,
    breaker: Breaker | str | None = None,
    max_repeats: int | None = 100,
) -> F | Callable[[F], F]:
    """Records the outcome of a function that is safe to repeat, such as a model call or a read.

    Args:
        name: What its calls are recorded as. By default, the function's name.
        retries: Attempts after the first.
        backoff: The first pause between attempts, which then doubles. Half a second by default.
        timeout: How long one attempt may take. A sync function that runs late is left behind on its thread.
        fails: Errors that are not worth a retry: classes, or a function of the error.
        ignore: Arguments that are neither compared nor stored, such as a client or a credential.
        on_change: With "keep", a replay takes the recorded result though the arguments have changed.
        cost: The most that one attempt may cost, or a function of the arguments that says so. It is reserved first.
        breaker: The dependency that it uses, or that one's name. While it keeps failing, its callers wait.
        max_repeats: How often it may be called with the same arguments, with no wait between, before its run is held.
    """
    if on_change not in ("diverge", "keep"):
        raise Invalid(f'on_change must be "diverge" or "keep"; it is {on_change!r}')
    policy = Policy.step(count("retries", retries), millis("backoff", backoff), on_change == "keep")
    policy = guarded(policy, cost, breaker, max_repeats)

    @through_descriptor
    def decorate(function: F) -> F:
        parameters = Parameters(function, name_of(function, name), ignore)
        definition = Definition(
            function, parameters, policy, millis("timeout", timeout, least=1), error_test(fails), cost=cost
        )
        identity = Identity(function, parameters.name, is_named_by_hand=name is not None)
        if isinstance(name, Builtin):
            definition.policy, definition.is_builtin = policy.builtin(), True

        def invoke(mode: Mode, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Invocation:
            marked = definition.policy
            if not definition.is_builtin:
                marked = identity.mark(marked, parameters.class_called_on(args))
            return Invocation(definition, mode, in_agent(parameters.name), args, kwargs, marked)

        def blocking(*args: Any, **kwargs: Any) -> Any:
            if is_in_call(parameters.name):
                with _FREE if cost is None else complete(definition.enter(BLOCKING, args, kwargs)):
                    return function(*args, **kwargs)
            return unwrap(complete(_call(invoke(BLOCKING, args, kwargs))))

        async def awaiting(*args: Any, **kwargs: Any) -> Any:
            if is_in_call(parameters.name):
                with _FREE if cost is None else await definition.enter(AWAITING, args, kwargs):
                    return await function(*args, **kwargs)
            return unwrap(await _call(invoke(AWAITING, args, kwargs)))

        return cast(F, definition.wrap(awaiting if is_async(function) else blocking))

    return decorate if function is None else decorate(function)


async def _call(invocation: Invocation) -> Any:
    try:
        with making(invocation.here, invocation.call):
            return await invocation.deliver(await invocation.reach_outcome())
    finally:
        invocation.call.close()

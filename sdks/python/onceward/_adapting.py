"""What the adapters for frameworks share: how tools are declared, and how their calls are recorded.

A framework hands an adapter a closure for each call, where `step` and `effect` want one function for all. So each name
gets a stand-in that takes the call's arguments, and runs whichever closure came with them.
"""

import contextlib
import contextvars
import functools
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias, TypeVar, cast

from ._changes import catch_up, watch_lookup, watching, watching_async
from ._context import in_agent, refuse, scope
from ._context import setting as setting
from ._effect import effect
from ._errors import AlreadyDone, Denied, Expired, Invalid
from ._readers import is_defined_by, note_inner_call
from ._tool_defaults import misfit
from ._values.changed import KeepingChanges

T = TypeVar("T")

Declaration: TypeAlias = Callable[[Any], Any]
"""`step` or `effect`, bare or with options."""
ToolDeclarations: TypeAlias = Mapping[str, Declaration | None]
"""By the tools' names. One that is `None` is part of the agent's own code, and makes its own recorded calls."""

_work: contextvars.ContextVar[Callable[[], Any]] = contextvars.ContextVar("onceward.work")
_schema: contextvars.ContextVar[object] = contextvars.ContextVar("onceward.schema", default=None)
_context: contextvars.ContextVar[object] = contextvars.ContextVar("onceward.context", default=None)
_function: contextvars.ContextVar[object] = contextvars.ContextVar("onceward.function", default=None)
in_model_call = contextvars.ContextVar("onceward.in_model_call", default=False)
"""Whether an adapter is already recording, streaming and charging the request that is being made."""


class Declined(Exception):
    """A tool says that it has not acted. That is a declared failure, which frees a `once` key and needs no undo."""

    def __init__(self, payload: dict[str, Any]) -> None:
        super().__init__(payload.get("message", "the call was not made"))
        self.payload = payload


class Recorder:
    """Records calls under one name. They are identified by `arguments`, which `once=` and the like get by keyword."""

    def __init__(self, name: str, declaration: Declaration, *, are_validated: bool = False) -> None:
        self._name, self._declaration, self._are_validated = name, declaration, are_validated
        # Now, as an undo is found by its name before the agent starts. An async lookup fits only the other form.
        with contextlib.suppress(Invalid):
            self._blocking  # noqa: B018
        self._awaiting  # noqa: B018

    def _declare(self, stand_in: Callable[..., Any]) -> Callable[..., Any]:
        stand_in.__name__ = stand_in.__qualname__ = self._name
        declared = self._declaration(stand_in) if callable(self._declaration) else None
        if not hasattr(declared, "_definition"):
            raise Invalid(f"{self._name} must be declared with onceward.step or onceward.effect")
        definition = vars(declared)["_definition"]
        fails = definition.fails
        definition.fails = lambda error: isinstance(error, Declined) or fails(error)
        definition.returns, definition.catch_up = KeepingChanges(), catch_up
        definition.parameters.tool_context = _context.get
        definition.inner = self._inner_function
        if definition.is_effect:
            definition.parameters.tool_schema = _schema.get
            definition.parameters.blame_arguments = self._decline_if_misfit
            definition.watch_lookup = watch_lookup
        return cast(Callable[..., Any], declared)

    def _inner_function(self) -> object:
        drive, function = in_agent(self._name).drive, _function.get()
        if not is_defined_by(drive.agent, function, drive.readers):
            return None
        note_inner_call(function)
        return function

    def _decline_if_misfit(self, arguments: Mapping[str, Any]) -> None:
        if not self._are_validated and (fault := misfit(arguments, _schema.get())):
            raise Declined({"message": f"{self._name} was not called, as {fault}"}) from None

    @functools.cached_property
    def _blocking(self) -> Callable[..., Any]:
        return self._declare(lambda **arguments: _work.get()())

    @functools.cached_property
    def _awaiting(self) -> Callable[..., Any]:
        async def stand_in(**arguments: Any) -> Any:
            return await _work.get()()

        return self._declare(stand_in)

    def call(self, arguments: Mapping[str, Any], work: Callable[[], T], schema: object = None) -> T:
        """What `work` returns must be a value that can be recorded. `schema` describes a tool's arguments."""
        with self._standing_for(arguments, work, schema):
            return cast(T, self._blocking(**arguments))

    async def call_async(
        self, arguments: Mapping[str, Any], work: Callable[[], Awaitable[T]], schema: object = None
    ) -> T:
        with self._standing_for(arguments, work, schema):
            return cast(T, await self._awaiting(**arguments))

    @contextlib.contextmanager
    def _standing_for(self, arguments: Mapping[str, Any], work: Callable[[], Any], schema: object) -> Iterator[None]:
        with setting(_work, work), setting(_schema, schema):
            undoable = vars(self._awaiting).get("_undoable")
            if undoable and undoable.parameters.wants_context(undoable.declared, arguments):
                refuse(
                    f"the undo of {self._name} asks for the context, which does not exist yet when a revert undoes "
                    "effects; have the tool return what its undo needs"
                )
            yield

    @property
    def is_effect(self) -> bool:
        return bool(vars(self._awaiting)["_definition"].is_effect)

    @property
    def has_business_key(self) -> bool:
        return bool(vars(self._awaiting).get("_has_business_key"))

    @property
    def has_approval_terms(self) -> bool:
        return bool(vars(self._awaiting).get("_has_approval_terms"))


class Tools:
    """An agent's tools. One that has not been declared is an effect.

    `are_validated` is whether the framework has checked each call's arguments by the time that it gets here.
    """

    def __init__(self, declared: ToolDeclarations | None, *, are_validated: bool = False) -> None:
        if not isinstance(declared, Mapping | None):
            raise Invalid('tools must give a declaration for each name, as in {"search": onceward.step}')
        self._make = functools.partial(Recorder, are_validated=are_validated)
        self._recorders = {name: None if it is None else self._make(name, it) for name, it in (declared or {}).items()}
        self._declared = frozenset(self._recorders)
        self.effects = frozenset(name for name, it in self._recorders.items() if it and it.is_effect)
        """Those that are declared as effects."""
        self.with_terms = frozenset(name for name, it in self._recorders.items() if it and it.has_approval_terms)
        """Those that are declared with an `Approval`. If the framework wants approval for one, its effect asks."""

    def check(self, names: Iterable[str]) -> None:
        """Refuses a declaration of a tool that is not among `names`. A misspelt one would lose its approval."""
        if unknown := self._declared.difference(names):
            raise Invalid(f"tools declares {min(unknown)!r}, and the agent has no such tool")

    def _recorder(self, name: str) -> Recorder | None:
        return (
            self._recorders[name]
            if name in self._recorders
            else self._recorders.setdefault(name, self._make(name, effect))
        )

    def call(
        self,
        name: str,
        call_id: str,
        arguments: Mapping[str, Any],
        work: Callable[[], T],
        schema: object = None,
        *,
        context: object = None,
        function: object = None,
    ) -> T:
        """Records one call of a tool, with what it changes in the framework's `context`.

        `call_id` is the model's. It keeps parallel calls with equal arguments apart, and may come again later.
        `function` is the user's function behind the tool, if it has one.
        """
        with scope(f"call {call_id:.100}"), setting(_context, context), setting(_function, function):
            if (recorder := self._recorder(name)) is None:
                return work()
            record = functools.partial(recorder.call, arguments, schema=schema)
            return cast(T, watching(name, call_id, context, record, work, is_shared=recorder.has_business_key))

    async def call_async(
        self,
        name: str,
        call_id: str,
        arguments: Mapping[str, Any],
        work: Callable[[], Awaitable[T]],
        schema: object = None,
        *,
        context: object = None,
        function: object = None,
        in_thread: bool = False,
        reply: object = None,
    ) -> T:
        """`in_thread` and `reply` are as for `watching_async`."""
        with scope(f"call {call_id:.100}"), setting(_context, context), setting(_function, function):
            if (recorder := self._recorder(name)) is None:
                return await work()
            record = functools.partial(recorder.call_async, arguments, schema=schema)
            options: dict[str, Any] = {"is_shared": recorder.has_business_key, "in_thread": in_thread, "reply": reply}
            return cast(T, await watching_async(name, call_id, context, record, work, **options))


DENIED = "A person refused this call, and it was not made."
"""What a model is told when an approval is denied."""
NOT_MADE = (Denied, Expired, AlreadyDone, Declined)
"""The errors with which a call of a tool may end without having been made. Give them to `why_not_made`."""


def denial(reason: str | None) -> str:
    return f"{DENIED} Their reason: {reason}" if reason else DENIED


def why_not_made(error: Exception) -> str:
    """What a model is told in place of the tool's result.

    A tool that is declared as `None` may have a wait of its own that expires. That is its error, and is raised again.
    """
    if isinstance(error, Expired) and not str(error).endswith("was not made"):
        raise error
    return denial(error.reason) if isinstance(error, Denied) else str(error)

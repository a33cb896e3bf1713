"""Calls to models, as every adapter makes them.

    calls = ModelCalls("openai.chat.completions", onceward.step)

    def work():
        reply = send(body)
        answered("chat", body, reply)
        return reply

    reply = calls.call(body, work, Request(body["model"], max_output_tokens=body.get("max_tokens")))

The core has the rules: what is reserved and charged, what is refused, and which replies are complete. The shapes of
requests and replies that it reads are described in `crates/onceward/src/model`.
"""

import contextlib
import contextvars
import dataclasses
import json
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, TypeAlias, TypeVar, cast

from ._adapting import Declaration, Recorder, in_model_call, setting
from ._call import Definition
from ._context import InCall, current
from ._errors import IncompleteReply, Invalid
from ._inner import Inner, spender
from ._modes import AWAITING, BLOCKING, Mode, complete
from ._native import Execution
from ._step import step

T = TypeVar("T")
Api: TypeAlias = Literal["chat", "responses", "anthropic", "neutral"]
Ending: TypeAlias = Literal["complete", "paused", "cut_off", "refused"]


@dataclasses.dataclass(frozen=True)
class Request:
    """What is known of a request before it is sent. Its ceiling is worked out from this and the call's arguments."""

    model: str | None
    provider: str | None = None
    max_output_tokens: int | None = None
    # How much is sent besides the call's arguments.
    more_bytes: int = 0
    # What in it makes the provider act on the world, such as "the hosted MCP server bank".
    acts: str | None = None
    # Whether it offers the provider's tool that makes images.
    makes_images: bool = False


_request: contextvars.ContextVar[Request] = contextvars.ContextVar("onceward.request")
_is_stored = contextvars.ContextVar("onceward.is_stored", default=False)


class ModelCalls:
    """The requests that are recorded under one name. Inside a user's own call they are only paid for."""

    def __init__(self, name: str, declaration: Declaration) -> None:
        self._name, self._declaration = name, declaration
        self._definition: Definition
        self._recorder = Recorder(name, self._declare)

    def _declare(self, function: Any) -> Any:
        declared = self._declaration(function) if callable(self._declaration) else None
        if definition := getattr(declared, "_definition", None):
            self._definition, fails = definition, definition.fails
            definition.request = lambda: _as_json(dataclasses.asdict(_request.get()))
            if not definition.is_effect:
                # Asking again would pay for the same end.
                definition.fails = lambda it: (isinstance(it, IncompleteReply) and it.ending != "broken") or fails(it)
        return declared

    def call(self, arguments: Mapping[str, Any], work: Callable[[], T], request: Request) -> T:
        """`work` sends the request, tells `answered` what came back, and returns a value that can be recorded."""

        def attempt() -> T:
            with self._attempting():
                return work()

        if isinstance(current.get(), InCall):
            with complete(self._enter(BLOCKING, arguments, request)):
                return attempt()
        with setting(_request, request):
            return self._recorder.call(arguments, attempt)

    async def call_async(self, arguments: Mapping[str, Any], work: Callable[[], Awaitable[T]], request: Request) -> T:
        async def attempt() -> T:
            with self._attempting():
                return await work()

        if isinstance(current.get(), InCall):
            with await self._enter(AWAITING, arguments, request):
                return await attempt()
        with setting(_request, request):
            return await self._recorder.call_async(arguments, attempt)

    async def _enter(self, mode: Mode, arguments: Mapping[str, Any], request: Request) -> Inner:
        with setting(_request, request):
            return await self._definition.enter(mode, (), dict(arguments))

    @contextlib.contextmanager
    def _attempting(self) -> Iterator[None]:
        with setting(in_model_call, True), setting(_is_stored, not self._definition.parameters.ignored):
            try:
                yield
            except Exception as error:
                _free_if_turned_down(spender(), error)
                raise


class Observed:
    """A request inside a user's own call, of which an adapter is only told when it begins and when it ends."""

    def __init__(self, inner: Inner) -> None:
        self._inner = inner

    @classmethod
    def begin(cls, arguments: Mapping[str, Any], request: Request) -> "Observed":
        return cls(complete(_OBSERVED._enter(BLOCKING, arguments, request)))

    @classmethod
    async def begin_async(cls, arguments: Mapping[str, Any], request: Request) -> "Observed":
        return cls(await _OBSERVED._enter(AWAITING, arguments, request))

    def answered(self, api: Api, request: object, reply: object = None, **options: Any) -> Ending:
        with self._inner:
            return answered(api, request, reply, **options)

    def failed(self, error: BaseException) -> None:
        _free_if_turned_down(self._inner.execution, error)
        self._inner.leave()


_OBSERVED = ModelCalls("onceward.model", step)


def _free_if_turned_down(execution: Execution | None, error: BaseException) -> None:
    """A request that the provider turns down is not billed, so its ceiling is given back."""
    status = getattr(error, "status_code", None)
    if execution is not None and isinstance(status, int) and status >= 400:
        execution.spend("0", 0)


def is_effect() -> bool:
    """Whether the request that is being made is part of an effect, so that the client must not retry it by itself."""
    return isinstance(where := current.get(), InCall) and where.key is not None


def answered(
    api: Api,
    request: object,
    reply: object = None,
    *,
    events: Sequence[object] | None = None,
    provider: str | None = None,
    whole: bool = False,
) -> Ending:
    """Charges a reply and records what was said. Raises `IncompleteReply` if the reply must not be used.

    Args:
        events: All the events of its stream, in place of `reply`.
        whole: Whether its text will be taken as an answer or a summary, by code that does not look at why it ended.
    """
    if (execution := spender()) is None:
        raise Invalid("a model cannot be called from a lookup or outside a step, where it could not be charged")
    answer = {"api": api, "request": request, "reply": reply, "events": events, "provider": provider, "whole": whole}
    reading = json.loads(execution.answered(_as_json(answer), _is_stored.get()))
    if reading["objection"]:
        raise IncompleteReply(reading["objection"], reading["ending"], reading["finish_reason"], reading["text"])
    return cast(Ending, reading["ending"])


def _as_json(value: object) -> str:
    """JSON that is strictly valid, whatever numbers and halves of surrogate pairs are in `value`."""
    text = json.dumps(value, ensure_ascii=False, default=str, skipkeys=True)
    if "NaN" in text or "Infinity" in text:
        text = json.dumps(json.loads(text, parse_constant=str), ensure_ascii=False)
    return text.encode(errors="replace").decode()

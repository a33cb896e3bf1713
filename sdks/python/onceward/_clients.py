"""What the adapters for the `openai` and `anthropic` clients share, as the two clients are built alike.

Every helper of theirs ends in the client's `request`, so that is the one method that is replaced. A step's arguments
are the JSON that is sent, and its result is the JSON that came back, with all the events of a stream. The client's own
parser then reads that result, on the first execution as on a replay.
"""

import abc
import contextlib
import functools
import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any, ClassVar, TypeAlias, TypeVar, cast

import httpx2

from ._adapting import Declaration, Recorder, charge, in_model_call
from ._call import Definition
from ._context import InCall, current
from ._costs import Cost, price
from ._errors import Invalid
from ._executing import emit, spend
from ._modes import is_async

C = TypeVar("C")
Json: TypeAlias = dict[str, Any]

# What is reserved for the output of a request that sets no limit on it, and for an image that is sent inline.
_OUTPUT_TOKENS = 4096
_IMAGE_TOKENS = 8192


def amended(declaration: Declaration, changes: Callable[[Definition], Mapping[str, Any]]) -> Declaration:
    """Adds an adapter's options to those that its user declared. Only `cost` and `fails` are read late enough."""

    def declare(function: Any) -> Any:
        declared = declaration(function) if callable(declaration) else None
        if definition := getattr(declared, "_definition", None):
            vars(definition).update(changes(definition))
        return declared

    return declare


def model_recorder(name: str, declaration: Declaration, cost: Callable[..., Cost]) -> Recorder:
    """Its calls reserve `cost`, unless the declaration has a cost of its own."""
    return Recorder(name, amended(declaration, lambda it: {"cost": cost} if it.cost is None else {}), asks_model=True)


def ceiling(model: str | None, request: Json, output_tokens: int | None) -> Cost:
    """The most that a request may cost. No token of text is shorter than a byte."""
    sent, received = _size(request), output_tokens or _OUTPUT_TOKENS
    try:
        return price(model or "", input_tokens=sent, output_tokens=received)
    except Invalid:
        return Cost(tokens=sent + received)


def _size(value: object) -> int:
    if isinstance(value, dict):
        if str(value.get("media_type")).startswith("image/"):
            return _IMAGE_TOKENS
        return sum(_size(key) + _size(it) for key, it in value.items())
    if isinstance(value, list):
        return sum(map(_size, value))
    text = str(value)
    return _IMAGE_TOKENS if text.startswith("data:image/") else len(text.encode(errors="replace")) + 1


@contextlib.contextmanager
def free_if_refused() -> Iterator[None]:
    """A request that the provider turns down is not billed, so its ceiling is given back."""
    try:
        yield
    except Exception as error:
        if isinstance(status := getattr(error, "status_code", None), int) and status >= 400:
            spend(usd=0, tokens=0)
        raise


class Endpoint(abc.ABC):
    """How to read the requests and replies of one API. A part is a whole reply, or one event of a stream."""

    name: ClassVar[str]

    def check(self, body: Json, headers: Mapping[str, Any]) -> None:  # noqa: B027
        """Refuses a request that is not safe to repeat, or to store."""

    def sent(self, body: Json) -> Json:
        """What is sent for `body`."""
        return body

    def shown(self, body: Json, events: list[Json]) -> list[Json]:
        """The events that the caller asked for."""
        return events

    def failure(self, event: Json) -> Json | None:
        """The error that an event reports, where the client does not raise it."""
        return None

    @abc.abstractmethod
    def output_limit(self, body: Json) -> int | None: ...

    @abc.abstractmethod
    def text(self, part: Json) -> str: ...

    @abc.abstractmethod
    def ends(self, event: Json) -> bool: ...

    @abc.abstractmethod
    def usage(self, parts: list[Json]) -> tuple[int, ...] | None:
        """The numbers that `charge` takes, if the provider gave them."""

    def cost(self, /, **body: Any) -> Cost:
        return ceiling(body.get("model"), body, self.output_limit(body))


@dataclass(frozen=True)
class Vendor:
    package: ModuleType
    # By path.
    endpoints: Mapping[str, Endpoint]
    request_id_header: str
    # Makes a plain, blocking client from its options.
    client: Callable[..., Any]

    @functools.cached_property
    def echo(self) -> Any:
        """A client that reaches no network and is answered with what it sent, which it alone knows how to write."""
        transport = httpx2.MockTransport(
            lambda request: httpx2.Response(200, content=request.content, headers={"Content-Type": "application/json"})
        )
        return self.client(api_key="none", base_url="http://127.0.0.1", http_client=httpx2.Client(transport=transport))


class _Exchange:
    """One request to a model."""

    def __init__(self, vendor: Vendor, endpoint: Endpoint, options: Any) -> None:
        self.vendor, self.endpoint, self.options = vendor, endpoint, options
        extra = {"extra_json": options.extra_json}
        self.body: Json = vendor.echo.post("/", cast_to=object, body=options.json_data, options=extra)
        endpoint.check(self.body, options.headers or {})

    def outgoing(self) -> Any:
        # A helper's parser is left for after the step: a reply that it rejects has still been paid for.
        changes = {"extra_json": None, "post_parser": self.vendor.package.NOT_GIVEN}
        return self.options.model_copy(update=changes | {"json_data": self.endpoint.sent(self.body)})

    def hear(self, part: Any) -> Json:
        data: Json = part.to_dict(mode="json", warnings=False)
        if text := self.endpoint.text(data):
            emit(text)
        return data

    def whole(self, reply: Any) -> Json:
        data = self.hear(reply)
        self._charge([data])
        return {"reply": data, "request_id": getattr(reply, "_request_id", None)}

    def streamed(self, events: list[Json], response: httpx2.Response) -> Json:
        # The clients take a connection that closes early for the end, and half a reply would be replayed for ever.
        if not any(map(self.endpoint.ends, events)):
            raise self.vendor.package.APIConnectionError(message="The reply was cut short.", request=response.request)
        self._charge(events)
        if failure := next(filter(None, map(self.endpoint.failure, events)), None):
            raise self.vendor.package.APIError(str(failure.get("message")), response.request, body=failure)
        request_id = response.headers.get(self.vendor.request_id_header)
        return {"events": self.endpoint.shown(self.body, events), "request_id": request_id}

    def _charge(self, parts: list[Json]) -> None:
        if usage := self.endpoint.usage(parts):
            charge(self.body.get("model"), *usage)

    @contextlib.contextmanager
    def whole_errors(self) -> Iterator[None]:
        """An error is recorded without its request and response, which handlers and the client's helpers look at."""
        try:
            yield
        except self.vendor.package.APIError as error:
            request = vars(error).setdefault("request", httpx2.Request("POST", self.options.url))
            if isinstance(error, self.vendor.package.APIStatusError):
                vars(error).setdefault("response", httpx2.Response(error.status_code, json=error.body, request=request))
            raise

    def response(self, recorded: Json) -> httpx2.Response:
        if "events" in recorded:
            kind = "text/event-stream"
            content = "".join(f"event: {it.get('type', '')}\ndata: {json.dumps(it)}\n\n" for it in recorded["events"])
        else:
            kind, content = "application/json", json.dumps(recorded["reply"])
        headers = {"Content-Type": kind}
        if request_id := recorded.get("request_id"):
            headers[self.vendor.request_id_header] = request_id
        return httpx2.Response(200, headers=headers, text=content, request=httpx2.Request("POST", self.options.url))


def _only_inside_a_call(what: str) -> None:
    if not isinstance(current.get(), InCall):
        raise Invalid(f"a durable client does not record {what}; use it inside a step or an effect of your own")


class _Durable:
    """Goes before the client's own class, so that a durable client is still an instance of that."""

    _original: Any
    _vendor: Vendor
    _recorders: Mapping[str, Recorder]

    def _plain(self) -> Any:
        return _recast(self, self._original)

    def copy(self, **options: Any) -> Any:
        return _converted(self._plain().copy(**options), self._vendor, self._recorders)

    with_options = copy

    @property
    def websocket_base_url(self) -> Any:
        """WebSockets alone do not go through `request`, and each asks for this before it connects."""
        _only_inside_a_call("WebSockets")
        return self._plain().websocket_base_url

    def _exchange(self, options: Any) -> _Exchange | None:
        """Nothing, if it is for the caller's own step or effect to record the request."""
        if in_model_call.get():
            return None
        method, path = options.method.upper(), options.url.partition("?")[0]
        if method != "POST" or path not in self._vendor.endpoints:
            _only_inside_a_call(f"{method} {path}")
        elif "X-Stainless-Raw-Response" in (options.headers or {}):
            _only_inside_a_call("raw responses, as it stores no headers")
        else:
            return _Exchange(self._vendor, self._vendor.endpoints[path], options)
        return None


class _Blocking(_Durable):
    def request(self, cast_to: Any, options: Any, *, stream: bool = False, stream_cls: Any = None) -> Any:
        how = {"cast_to": cast_to, "stream": stream, "stream_cls": stream_cls}
        send = functools.partial(self._original.request, self, **how)
        if (exchange := self._exchange(options)) is None:
            return send(options=options)

        def work() -> Json:
            with free_if_refused():
                reply = send(options=exchange.outgoing())
            if not stream:
                return exchange.whole(reply)
            with reply:
                return exchange.streamed([exchange.hear(event) for event in reply], reply.response)

        with exchange.whole_errors():
            raw = exchange.response(self._recorders[exchange.endpoint.name].call(exchange.body, work))
        return self._vendor.package.APIResponse(raw=raw, client=self, options=options, **how).parse()


class _Awaiting(_Durable):
    async def request(self, cast_to: Any, options: Any, *, stream: bool = False, stream_cls: Any = None) -> Any:
        how = {"cast_to": cast_to, "stream": stream, "stream_cls": stream_cls}
        send = functools.partial(self._original.request, self, **how)
        if (exchange := self._exchange(options)) is None:
            return await send(options=options)

        async def work() -> Json:
            with free_if_refused():
                reply = await send(options=exchange.outgoing())
            if not stream:
                return exchange.whole(reply)
            async with reply:
                return exchange.streamed([exchange.hear(event) async for event in reply], reply.response)

        with exchange.whole_errors():
            raw = exchange.response(await self._recorders[exchange.endpoint.name].call_async(exchange.body, work))
        return await self._vendor.package.AsyncAPIResponse(raw=raw, client=self, options=options, **how).parse()


@functools.cache
def _durable_class(original: Any) -> type:
    first = _Awaiting if is_async(original.request) else _Blocking
    return type(f"Durable{original.__name__}", (first, original), {"_original": original})


def _converted(client: Any, vendor: Vendor, recorders: Mapping[str, Recorder]) -> Any:
    original: type = type(client)
    return _recast(client, _durable_class(original), _vendor=vendor, _recorders=recorders)


def _recast(client: object, cls: type, **more: object) -> Any:
    twin: Any = object.__new__(cls)
    vars(twin).update(vars(client), **more)
    return twin


def durable_client(client: C, vendor: Vendor, model: Declaration) -> C:
    """A copy of `client`, which shares its connections."""
    name = vendor.package.__name__
    if not hasattr(client, "request") or not any(it.__module__.split(".")[0] == name for it in type(client).__mro__):
        raise Invalid(f"expected a client of the {name} package, not a {type(client).__name__}")
    plain: Any = client._plain() if isinstance(client, _Durable) else client
    recorders = {it.name: model_recorder(it.name, model, it.cost) for it in vendor.endpoints.values()}
    return cast(C, _converted(plain.copy(), vendor, recorders))

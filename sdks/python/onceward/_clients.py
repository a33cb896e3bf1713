"""What the adapters for the `openai` and `anthropic` clients share, as the two clients are built alike.

Every helper of theirs ends in the client's `request`, so that is the one method that is replaced. A step's arguments
are the JSON that is sent, and its result is the JSON that came back, with all the events of a stream. The client's own
parser then reads that result, on the first execution as on a replay.
"""

import abc
import collections
import contextlib
import functools
import json
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any, ClassVar, TypeAlias, TypeVar, cast

import httpx2

from ._adapting import Declaration, in_model_call
from ._context import InCall, current
from ._errors import Invalid
from ._executing import emit
from ._hosted import acts, makes_images, without_secrets
from ._model_calls import Api, ModelCalls, Request, answered, is_effect
from ._modes import is_async

C = TypeVar("C")
Json: TypeAlias = dict[str, Any]

_MOST_HISTORIES = 10_000
# The header by which a client tells itself to return the HTTP response.
_RAW = "X-Stainless-Raw-Response"


class Endpoint(abc.ABC):
    """What is particular to one API. A part is a whole reply, or one event of a stream."""

    name: ClassVar[str]
    api: ClassVar[Api]

    def sent(self, body: Json) -> Json:
        """What is sent for `body`."""
        return body

    def shown(self, body: Json, events: list[Json]) -> list[Json]:
        """The events that the caller asked for."""
        return events

    def continues(self, body: Json) -> str | None:
        """The id of the reply that the request goes on from, if the provider keeps the history up to it."""
        return None

    def summarises(self, body: Json) -> bool:
        """Whether the reply is to take the place of a history."""
        return False

    @abc.abstractmethod
    def output_limit(self, body: Json) -> int | None: ...

    @abc.abstractmethod
    def text(self, part: Json) -> str: ...


class _Histories:
    """How many bytes lie behind each recent reply. A request that goes on from one is billed for them all."""

    def __init__(self) -> None:
        self._sizes = collections.OrderedDict[str | None, int]()
        self._lock = threading.Lock()

    def size(self, id: str | None) -> int:
        return self._sizes.get(id, 0)

    def add(self, earlier: str | None, body: Json, recorded: Json) -> None:
        first: Json = recorded.get("reply") or next(iter(recorded.get("events") or []), {})
        if isinstance(id := (first.get("message") or first.get("response") or first).get("id"), str):
            # Only a stream's deltas become history. Its other events repeat them.
            said = recorded.get("reply") or [it["delta"] for it in recorded["events"] if "delta" in it]
            with self._lock:
                self._sizes[id] = self.size(earlier) + len(json.dumps([body, said]))
                if len(self._sizes) > _MOST_HISTORIES:
                    self._sizes.popitem(last=False)


_histories = _Histories()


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
        self._sent: Json = vendor.echo.post("/", cast_to=object, body=options.json_data, options=extra)
        self.request = Request(
            self._sent.get("model"),
            max_output_tokens=endpoint.output_limit(self._sent),
            more_bytes=_histories.size(endpoint.continues(self._sent)),
            acts=acts(self._sent),
            makes_images=makes_images(self._sent),
        )
        self.body: Json = self._storable(self._sent)
        self.is_raw = _RAW in (options.headers or {})

    def _storable(self, data: Json) -> Json:
        """A reply repeats the tools of its request, so it may have their secrets too."""
        return without_secrets(data) if self.request.acts else data

    def outgoing(self) -> Any:
        # A helper's parser is left for after the step: a reply that it rejects has still been paid for.
        changes = {"extra_json": None, "post_parser": self.vendor.package.NOT_GIVEN}
        return self.options.model_copy(update=changes | {"json_data": self.endpoint.sent(self._sent)})

    def hear(self, part: Any) -> Json:
        data = self._storable(part.to_dict(mode="json", warnings=False))
        if text := self.endpoint.text(data):
            emit(text)
        return data

    def whole(self, reply: Any) -> Json:
        self._answered(data := self.hear(reply))
        return {"reply": data, "request_id": getattr(reply, "_request_id", None)}

    def streamed(self, events: list[Json], response: httpx2.Response) -> Json:
        self._answered(None, events)
        request_id = response.headers.get(self.vendor.request_id_header)
        return {"events": self.endpoint.shown(self.body, events), "request_id": request_id}

    def raw(self, response: Any) -> Any:
        """A body that the caller is yet to read cannot be read here, and so is charged its ceiling."""
        if not self.body.get("stream") and self.options.headers[_RAW] != "stream":
            self._answered(self._storable(response.http_response.json()))
        return response

    def _answered(self, reply: Json | None, events: list[Json] | None = None) -> None:
        # A response in the background has only begun, and so is charged its ceiling too.
        if not (self.body.get("background") and reply and reply.get("status") in ("queued", "in_progress")):
            answered(self.endpoint.api, self.body, reply, events=events, whole=self.endpoint.summarises(self.body))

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
        _histories.add(self.endpoint.continues(self.body), self.body, recorded)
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
    _calls: Mapping[str, ModelCalls]
    # Only Anthropic's client runs tools.
    _runner_tools: object

    def _plain(self) -> Any:
        return _recast(self, self._original)

    def copy(self, **options: Any) -> Any:
        return _converted(self._plain().copy(**options), self._vendor, self._calls, self._runner_tools)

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
            return None
        exchange = _Exchange(self._vendor, self._vendor.endpoints[path], options)
        if exchange.is_raw:
            _only_inside_a_call("raw responses, as it stores no headers")
        return exchange

    def _send(self, options: Any, how: Mapping[str, Any]) -> Any:
        """An effect is sent again only as its own options allow, so in one the client's retries are off."""
        options = options.model_copy(update={"max_retries": 0}) if is_effect() else options
        return self._original.request(self, options=options, **how)


class _Blocking(_Durable):
    def request(self, cast_to: Any, options: Any, *, stream: bool = False, stream_cls: Any = None) -> Any:
        how = {"cast_to": cast_to, "stream": stream, "stream_cls": stream_cls}
        if (exchange := self._exchange(options)) is None:
            return self._send(options, how)

        def work() -> Any:
            if exchange.is_raw:
                return exchange.raw(self._send(options, how))
            reply = self._send(exchange.outgoing(), how)
            if not stream:
                return exchange.whole(reply)
            with reply:
                return exchange.streamed([exchange.hear(event) for event in reply], reply.response)

        with exchange.whole_errors():
            result = self._calls[exchange.endpoint.name].call(exchange.body, work, exchange.request)
        if exchange.is_raw:
            return result
        raw = exchange.response(result)
        return self._vendor.package.APIResponse(raw=raw, client=self, options=options, **how).parse()


class _Awaiting(_Durable):
    async def request(self, cast_to: Any, options: Any, *, stream: bool = False, stream_cls: Any = None) -> Any:
        how = {"cast_to": cast_to, "stream": stream, "stream_cls": stream_cls}
        if (exchange := self._exchange(options)) is None:
            return await self._send(options, how)

        async def work() -> Any:
            if exchange.is_raw:
                return exchange.raw(await self._send(options, how))
            reply = await self._send(exchange.outgoing(), how)
            if not stream:
                return exchange.whole(reply)
            async with reply:
                return exchange.streamed([exchange.hear(event) async for event in reply], reply.response)

        with exchange.whole_errors():
            result = await self._calls[exchange.endpoint.name].call_async(exchange.body, work, exchange.request)
        if exchange.is_raw:
            return result
        raw = exchange.response(result)
        return await self._vendor.package.AsyncAPIResponse(raw=raw, client=self, options=options, **how).parse()


@functools.cache
def _durable_class(original: Any) -> type:
    first = _Awaiting if is_async(original.request) else _Blocking
    return type(f"Durable{original.__name__}", (first, original), {"_original": original})


def _converted(client: Any, vendor: Vendor, calls: Mapping[str, ModelCalls], runner_tools: object) -> Any:
    original: type = type(client)
    return _recast(client, _durable_class(original), _vendor=vendor, _calls=calls, _runner_tools=runner_tools)


def _recast(client: object, cls: type, **more: object) -> Any:
    twin: Any = object.__new__(cls)
    vars(twin).update(vars(client), **more)
    return twin


def durable_client(client: C, vendor: Vendor, model: Declaration, runner_tools: object = None) -> C:
    """A copy of `client`, which shares its connections."""
    name = vendor.package.__name__
    if not hasattr(client, "request") or not any(it.__module__.split(".")[0] == name for it in type(client).__mro__):
        raise Invalid(f"expected a client of the {name} package, not a {type(client).__name__}")
    plain: Any = client._plain() if isinstance(client, _Durable) else client
    calls = {it.name: ModelCalls(it.name, model) for it in vendor.endpoints.values()}
    return cast(C, _converted(plain.copy(), vendor, calls, runner_tools))

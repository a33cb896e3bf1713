"""The requests and responses that the errors of HTTP clients carry.

A handler reads a response's status, headers and body, so those are recorded, and come back in the client's own class.
Of a request only the method and the URL are, without its query. Its headers and body are where credentials travel.
"""

import base64
import contextlib
import functools
import importlib
import io
import json
import re
import sys
import urllib.parse
from collections.abc import Iterable
from typing import Any

from .secrets import MASK, Secrets, is_secret_name
from .unkept import Unkept, guard_masks

_Parts = dict[str, Any]

# `httpx2` is the fork that the `openai` and `anthropic` clients use.
_CLIENTS = ("httpx", "httpx2", "requests")
_QUOTE_URLS = {*_CLIENTS, "aiohttp", "http", "httpcore", "httpcore2", "urllib", "urllib3"}
_KEPT_BODY_BYTES = 256 * 1024
# These describe the body as it travelled, and not as it is kept.
_TRANSPORT_HEADERS = ("content-encoding", "content-length", "transfer-encoding")


def _kind(value: object) -> tuple[str, str] | None:
    """The client that `value` belongs to, and whether it is a request or a response."""
    for client in _CLIENTS:
        for name in ("Response", "Request", "PreparedRequest"):
            cls = getattr(sys.modules.get(client), name, None)
            if cls is not None and issubclass(type(value), cls):
                return client, "response" if name == "Response" else "request"
    return None


def is_urllib_error(cls: type) -> bool:
    """urllib's `HTTPError` is itself the response."""
    errors = sys.modules.get("urllib.error")
    return errors is not None and issubclass(cls, errors.HTTPError)


def _request_of(response: Any) -> Any:
    return vars(response).get("_request") or vars(response).get("request")


def find_secrets(error: BaseException, message: str, values: Iterable[Any], secrets: Secrets) -> None:
    """Adds the credentials and queries of the requests among an error's attributes, as its message may quote them."""
    urls = [str(getattr(error, "url", ""))] if is_urllib_error(type(error)) else []
    if type(error).__module__.partition(".")[0] in _QUOTE_URLS:
        urls += [word for word in re.findall(r"""[^\s'"<>]+""", message) if "/" in word.partition("?")[0]]
    for value in values:
        if kind := _kind(value):
            request = _request_of(value) if kind[1] == "response" else value
            urls.append(str(getattr(request, "url", "")))
            headers = getattr(request, "headers", None)
            for name, header in () if headers is None or type(headers) is Unkept else headers.items():
                if is_secret_name(name) and isinstance(header, str) and "idempotency" not in name.lower():
                    secrets.add(header)
    for url in urls:
        secrets.add_query(url.partition("?")[2].partition("#")[0])
        if user := re.match(r"\w+://([^/?#]+)@", url):
            secrets.add(urllib.parse.unquote(user[1]))
            secrets.add(user[1])


def write(value: Any, secrets: Secrets) -> _Parts | None:
    """What is kept of `value`, if it is a request or a response."""
    if (kind := _kind(value)) is None:
        return None
    client, side = kind
    if side == "request":
        return {"client": client, "method": value.method, "url": _url(value.url, secrets)}
    request, body = _request_of(value), vars(value).get("_content")
    parts = {"client": client, "request": None if request is None else write(request, secrets)}
    if client == "requests":
        parts |= {"url": _url(value.url, secrets), "encoding": value.encoding}
        # A body is `False` until it is read, and one that was made by hand has nowhere to be read from.
        body = b"" if body is None or (body is False and value.raw is None) else body
        return parts | _response(value.status_code, value.reason, value.headers.items(), body, secrets)
    return parts | _response(value.status_code, value.reason_phrase, value.headers.multi_items(), body, secrets)


def write_urllib(error: Any, secrets: Secrets) -> _Parts:
    body = None
    with contextlib.suppress(Exception):
        body = error.fp.read(_KEPT_BODY_BYTES + 1) if error.fp is not None else b""
        if len(body) <= _KEPT_BODY_BYTES:
            # Whoever has the original error can still read it.
            _reopen(error, error.filename, error.code, error.msg, error.hdrs, io.BytesIO(body))
    headers = error.hdrs.items() if error.hdrs else ()
    return {"url": _url(error.filename, secrets)} | _response(error.code, error.msg, headers, body, secrets)


def _reopen(error: Any, *response: Any) -> None:
    # It remembers the methods of its last file.
    for name in [name for name, it in vars(error).items() if callable(it)]:
        del vars(error)[name]
    sys.modules["urllib.error"].HTTPError.__init__(error, *response)


def _url(url: object, secrets: Secrets) -> str:
    address, mark, _ = str(url or "").partition("#")[0].partition("?")
    return secrets.hide(re.sub(r"(?<=://)[^/]*@", "", address)) + (mark and f"?{MASK}")


def _response(
    status: object, reason: object, headers: Iterable[tuple[str, Any]], body: object, secrets: Secrets
) -> _Parts:
    def header(name: str, value: str) -> str:
        if name.lower() in ("location", "content-location"):
            return _url(value, secrets)
        return MASK if is_secret_name(name) or "session" in name.lower() else secrets.hide(value)

    parts = {
        "status": int(status) if isinstance(status, int) else None,
        "reason": None if reason is None else secrets.hide(str(reason)),
        "headers": [[name, header(name, str(it))] for name, it in headers if name.lower() not in _TRANSPORT_HEADERS],
    }
    if type(body) is not bytes or len(body) > _KEPT_BODY_BYTES:
        return parts
    try:
        return parts | {"text": _hide_in_body(body.decode(), secrets)}
    except UnicodeDecodeError:
        return parts | {"base64": base64.b64encode(secrets.hide_in(body)).decode()}


def _hide_in_body(text: str, secrets: Secrets) -> str:
    """JSON is still JSON afterwards."""
    try:
        data = json.loads(text)
        hidden = secrets.hide_in(data)
    except (ValueError, RecursionError):
        return secrets.hide(text)
    return text if hidden == data else json.dumps(hidden)


def _body(parts: _Parts) -> bytes | None:
    if "text" in parts:
        return str(parts["text"]).encode()
    return base64.b64decode(parts["base64"]) if "base64" in parts else None


def read(parts: _Parts, where: str) -> Any:
    """The request or the response, which is at `where` in its error."""
    client = sys.modules.get(parts["client"]) if parts["client"] in _CLIENTS else None
    if client is None:
        return Unkept(where, f"part of {parts['client']}, a package that has not been imported")
    if "status" not in parts:
        return _read_request(client, parts, where)
    request, body = parts["request"] and _read_request(client, parts["request"], f"{where}.request"), _body(parts)
    if parts["client"] == "requests":
        response = client.Response()
        vars(response).update(status_code=parts["status"], request=request, _content=body, _content_consumed=True)
        vars(response).update(reason=parts["reason"], url=parts["url"], encoding=parts["encoding"])
        response.headers.update(parts["headers"])
    else:
        headers = [(name.encode(), value.encode()) for name, value in parts["headers"]]
        extensions = {"reason_phrase": (parts["reason"] or "").encode()}
        response = client.Response(
            parts["status"], headers=headers, content=body, request=request, extensions=extensions
        )
    if body is not None and f'"{MASK}"'.encode() in body:
        vars(response)["json"] = functools.partial(_json, body)
    response._content = _no_body(where) if body is None else body
    vars(response)["_cookies" if parts["client"] != "requests" else "cookies"] = Unkept(f"{where}.cookies", "secret")
    return response


def _json(body: bytes, **options: Any) -> Any:
    return guard_masks(json.loads(body, **options))


def _read_request(client: Any, parts: _Parts, where: str) -> Any:
    body = Unkept(f"the body of {where}", "secret")
    if client.__name__ == "requests":
        request = client.PreparedRequest()
        request.method, request.url, request.body = parts["method"], parts["url"], body
    else:
        request = client.Request(parts["method"], parts["url"])
        request._content = body
    request.headers = Unkept(f"{where}.headers", "secret")
    return request


def _no_body(where: str) -> Unkept:
    return Unkept(f"the body of {where}", f"stream, or more than {_KEPT_BODY_BYTES // 1024} KiB")


class _Unread(io.RawIOBase):
    def __init__(self, body: Unkept) -> None:
        self._body = body

    def readinto(self, buffer: Any) -> int:
        return len(self._body)


def read_urllib(error: BaseException, parts: _Parts) -> None:
    headers = importlib.import_module("http.client").HTTPMessage()
    for name, value in parts["headers"]:
        headers[name] = value
    body = _body(parts)
    file = _Unread(_no_body("the HTTPError")) if body is None else io.BytesIO(body)
    _reopen(error, parts["url"], parts["status"], parts["reason"], headers, file)

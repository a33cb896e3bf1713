"""Reading server-sent events, as a browser would."""

import contextlib
import http.client
import json
import time
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from stage import PATIENCE


class Message(NamedTuple):
    event: str
    id: int
    data: Any


@contextlib.contextmanager
def subscribed(caller, path, last_event_id=None):
    """The messages at `path`. They end when the connection does, and one that is cut short is dropped."""
    headers = {"Authorization": f"Bearer {caller.key}"}
    if last_event_id is not None:
        headers["Last-Event-ID"] = str(last_event_id)
    with contextlib.closing(http.client.HTTPConnection(urlsplit(caller.server.url).netloc, timeout=PATIENCE)) as link:
        link.request("GET", path, headers=headers)
        with link.getresponse() as response:
            assert (response.status, response.headers["Content-Type"]) == (200, "text/event-stream")
            yield messages(response)


def messages(response):
    fields, deadline = {}, time.monotonic() + PATIENCE
    with contextlib.suppress(http.client.IncompleteRead, ConnectionResetError):
        for line in response:
            # The server keeps the connection alive, so the socket's own timeout never comes.
            assert time.monotonic() < deadline, "the feed neither ended nor said what was expected"
            if line != b"\n":
                name, _, value = line.partition(b": ")
                fields[name] = value
                continue
            if b"data" in fields:
                yield Message(fields[b"event"].decode().strip(), int(fields[b"id"]), json.loads(fields[b"data"]))
            fields = {}

"""A scripted model provider on loopback. Like real ones, it refuses a history whose calls and results do not pair up.

It is also the programs' proxy, so a request for any other host comes here, goes no further, and fails the test.
"""

import itertools
import json
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from .wires import WIRES, Said


@dataclass(frozen=True)
class Request:
    body: dict
    history: list[Said]

    @property
    def task(self):
        return next(it.text for it in self.history if it.role == "user")

    @property
    def turn(self):
        """How many replies came before it."""
        return sum(role == "assistant" for role, _ in itertools.groupby(it.role for it in self.history))

    @property
    def results(self):
        return [it.text for it in self.history if it.answers]

    def check(self):
        owed = set()
        for said in self.history:
            if said.answers:
                owed.remove(said.answers)
            elif said.call:
                owed.add(said.call)
        assert not owed, f"{owed} have no results"


class Provider(ThreadingHTTPServer):
    """`script(request)` gives each `Reply`, or else an HTTP status to fail with."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.script, self.requests, self.faults = None, [], []
        self.url = f"http://127.0.0.1:{self.server_port}"
        self._ids, self._kept = itertools.count(1), {None: []}
        threading.Thread(target=self.serve_forever, args=[0.01]).start()

    def __exit__(self, *error):
        self.shutdown()
        super().__exit__(*error)
        assert self.faults == []

    def handle_error(self, *_):
        """Clients are killed."""

    def answer(self, path, body):
        """A status, a type of content, and that content."""
        (wire,) = [it for it in WIRES.values() if it.path == path.partition("?")[0]]
        # Anthropic's tool runner has the provider keep the history.
        earlier = self._kept[(body.get("thread") or {}).get("previous_message_id")]
        self.requests.append(request := Request(body, [*earlier, *wire.history(body)]))
        request.check()
        if isinstance(reply := self.script(request), int):
            return reply, "application/json", json.dumps({"error": {"type": "api_error", "message": "It failed."}})
        whole = wire.whole(reply, id := f"r{next(self._ids)}", body["model"])
        if "thread" in body:
            self._kept[id] = [*request.history, *wire.history({"messages": [whole]})]
        if not body.get("stream"):
            return 200, "application/json", json.dumps(whole)
        return 200, "text/event-stream", "".join(map(framed, wire.events(reply, whole)))


def framed(event):
    if isinstance(event, str):
        return f"data: {event}\n\n"
    return (f"event: {event['type']}\n" if "type" in event else "") + f"data: {json.dumps(event)}\n\n"


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_POST(self):
        raw = self.rfile.read(length := int(self.headers["Content-Length"]))
        if len(raw) < length:
            return
        try:
            status, kind, content = self.server.answer(self.path, json.loads(raw))
        except Exception as error:
            self.server.faults.append((self.path, error))
            status, kind, content = 400, "text/plain", repr(error)
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Retry-After-Ms", "1")
        self.end_headers()
        self.wfile.write(content.encode())

    def do_CONNECT(self):
        self.server.faults.append(f"a program asked for {self.path}")
        self.send_error(403)

    do_GET = do_CONNECT

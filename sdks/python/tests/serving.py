"""A real server on a stage's store, and plain HTTP clients of it."""

import http.client
import json
from dataclasses import dataclass
from urllib.parse import urlsplit

import onceward as ow
from stage import PATIENCE


@dataclass
class Reply:
    status: int
    headers: http.client.HTTPMessage
    text: str

    @property
    def json(self):
        return json.loads(self.text)

    def __getitem__(self, field):
        return self.json[field]


class Caller:
    """The bearer of one key, or of none. Each request has a connection of its own."""

    def __init__(self, server, key):
        self.server, self.key = server, key

    def send(self, method, path, body=None, **headers):
        """`body` is sent as it is if it is text or bytes, and otherwise as JSON. `_` in a header's name is `-`."""
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        if self.key:
            headers["Authorization"] = f"Bearer {self.key}"
        body = body.encode() if isinstance(body, str) else body
        body = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        connection = http.client.HTTPConnection(urlsplit(self.server.url).netloc, timeout=PATIENCE)
        try:
            connection.request(method, path, body, headers)
            response = connection.getresponse()
            return Reply(response.status, response.headers, response.read().decode())
        finally:
            connection.close()

    def get(self, path):
        """The JSON at `path`, which must be there."""
        reply = self.send("GET", path)
        assert reply.status == 200, reply.text
        return reply.json

    def post(self, path, body=None):
        """The JSON reply to a request that must succeed."""
        reply = self.send("POST", path, body)
        assert reply.status in (200, 201), reply.text
        return reply.json

    def runtime(self, **options):
        return ow.Runtime(self.server.url, api_key=self.key, **options)

    @property
    def env(self):
        """What a program needs in order to be this caller."""
        return {"ONCEWARD_STORE": self.server.url, "ONCEWARD_API_KEY": self.key}


class Server:
    """`onceward serve`, with an `operator` and a `stranger` who has no key."""

    def __init__(self, stage, *flags, name="operator", **env):
        self.stage, self.flags, self.url = stage, flags, "http://127.0.0.1:0"
        made = stage.cli("keys", "create", name, "--role", "operator", "--owner", "operations", "--json")
        self.operator, self.stranger = Caller(self, json.loads(made)["key"]), Caller(self, None)
        self.start(**env)

    def start(self, **env):
        """Starts it, on the port that it had before if it had one."""
        self.process = self.stage.command("serve", "--listen", urlsplit(self.url).netloc, *self.flags, **env)
        self.url = self.process.stdout.readline().strip()
        assert self.url, self.process.stderr.read()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def caller(self, name, role="agent", owner=None):
        """Makes a key."""
        made = self.operator.post("/v1/operations/create_key", {"name": name, "role": role, "owner": owner})
        return Caller(self, made["key"])

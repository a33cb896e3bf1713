"""Starting a server, and connecting to it."""

import contextlib
import json
import subprocess
from collections.abc import Iterator
from urllib.parse import urlsplit

import onceward as ow

from .trials import BUILT

PROGRAM = BUILT / "onceward"


@contextlib.contextmanager
def serving(store: str) -> Iterator[tuple[int, int]]:
    """The process id and the port of a server."""
    command = [str(PROGRAM), "serve", "--store", store, "--listen", "127.0.0.1:0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            port = urlsplit(server.stdout.readline().strip()).port
            assert port, "the server did not start"
            yield server.pid, port
        finally:
            server.kill()


def new_key(store: str, name: str, role: str = "agent") -> str:
    command = [str(PROGRAM), "keys", "create", name, "--role", role, "--store", store, "--json"]
    return str(json.loads(subprocess.check_output(command))["key"])


@contextlib.contextmanager
def through_a_server(store: str) -> Iterator[tuple[int, ow.Runtime]]:
    """The process id of a server, and a runtime that uses it."""
    key = new_key(store, "bench", "operator")
    with serving(store) as (pid, port), ow.Runtime(f"http://127.0.0.1:{port}", api_key=key) as runtime:
        yield pid, runtime

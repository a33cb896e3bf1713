"""A server, and clients that declare records on it as fast as it answers."""

import asyncio
import contextlib
import json
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import urlsplit

import uvloop

from .trials import Bench
from .workloads import RESULTS, Figures

PROGRAM = Path("target/release/onceward")
CLIENTS, RECORDS_EACH = 64, 100


@contextlib.contextmanager
def serving(store: str) -> Iterator[tuple[int, int]]:
    """The process id and the port of a server."""
    command = [str(PROGRAM), "serve", "--store", store, "--listen", "127.0.0.1:0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            yield server.pid, urlsplit(server.stdout.readline().strip()).port or 0
        finally:
            server.terminate()


def _new_key(store: str, name: str) -> str:
    command = [str(PROGRAM), "keys", "create", name, "--store", store, "--json"]
    return str(json.loads(subprocess.check_output(command))["key"])


async def _client(port: int, key: str, intents: list[str]) -> None:
    """On a bare socket, since an HTTP library would take one of the two cores from the server."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    for number, intent in enumerate(intents):
        body = json.dumps({"intent": intent})
        writer.write(
            f"POST /v1/records HTTP/1.1\r\nHost: 127.0.0.1\r\nAuthorization: Bearer {key}\r\n"
            f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        head = await reader.readuntil(b"\r\n\r\n")
        reply = await reader.readexactly(int(head.partition(b"content-length:")[2].split()[0]))
        assert reply.endswith(b'"remaining":%d}' % (number + 1)), reply
    writer.close()


def records_a_second(bench: Bench) -> Figures:
    async def load(port: int) -> None:
        intents = [RESULTS[first : first + RECORDS_EACH] for first in range(0, CLIENTS * RECORDS_EACH, RECORDS_EACH)]
        await asyncio.gather(*(_client(port, *client) for client in zip(keys, intents, strict=True)))

    with bench.store("SQLite") as store:
        keys = [_new_key(store, f"client-{number}") for number in range(CLIENTS)]
        with serving(store) as (_, port):
            began = time.perf_counter()
            uvloop.run(load(port))
            return {"records/s": CLIENTS * RECORDS_EACH / (time.perf_counter() - began)}

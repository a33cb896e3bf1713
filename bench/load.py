"""Clients that declare records on a server as fast as it answers."""

import asyncio
import json
import time

import uvloop

from .server import new_key, serving
from .trials import Bench, patience_s
from .workloads import RESULTS, Figures

CLIENTS, RECORDS_EACH = 64, 100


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
        keys = [new_key(store, f"client-{number}") for number in range(CLIENTS)]
        with serving(store) as (_, port):
            began = time.perf_counter()
            uvloop.run(asyncio.wait_for(load(port), patience_s()))
            return {"records/s": CLIENTS * RECORDS_EACH / (time.perf_counter() - began)}

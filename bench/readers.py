"""What a server's idle stream readers cost its database."""

import asyncio
import resource
import time
from functools import partial

import psycopg

import onceward as ow

from . import workloads
from .report import table, under
from .server import new_key, serving
from .trials import Bench
from .workloads import Figures, cpu_seconds, sized

READERS = sized(1000)
# An idle PostgreSQL session may keep its counts to itself for ten seconds, and those of connecting must not be counted.
SETTLE_S, IDLE_S = 11, 10
# How many of the readers are then sent a chunk, to show that they were still being served.
WOKEN = min(READERS, 10)


@ow.step
async def speak() -> None:
    ow.emit("hello")


@ow.agent
async def speaker() -> None:
    await speak()


def _transactions(store: str) -> int:
    """All that the store's database has had, reads included. Asking from another database adds none."""
    server, _, name = store.rpartition("/")
    with psycopg.connect(f"{server}/postgres") as db:
        query = "SELECT xact_commit + xact_rollback FROM pg_stat_database WHERE datname = %s"
        ((count,),) = db.execute(query, (name,)).fetchall()
    return int(count)


async def _read(port: int, key: str, run: str, connected: asyncio.Event) -> None:
    """Returns at the stream's first chunk. It raises if the server refuses it or hangs up."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        request = f"GET /v1/runs/{run}/stream?follow=true HTTP/1.1\r\nHost: 127.0.0.1\r\n"
        writer.write(f"{request}Authorization: Bearer {key}\r\n\r\n".encode())
        head = await reader.readuntil(b"\r\n\r\n")
        assert head.startswith(b"HTTP/1.1 200"), head
        connected.set()
        while b"event: chunk" not in (line := await reader.readline()):
            assert line not in (b"", b"0\r\n"), "the server ended a stream"
    finally:
        connected.set()
        writer.close()


async def idle(store: str) -> Figures:
    # The server inherits this. A common limit is 1,024 open files.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    key, runs = new_key(store, "reader", "auditor"), [f"run-{number}" for number in range(READERS)]
    with ow.Runtime(store) as runtime:
        await asyncio.gather(*(runtime.aio.start(run, speaker) for run in runs))

    with serving(store) as (pid, port):
        reading = []
        for run in runs:
            connected = asyncio.Event()
            reading.append(asyncio.create_task(_read(port, key, run, connected)))
            await connected.wait()
        await asyncio.sleep(SETTLE_S)
        transactions, cpu, began = _transactions(store), cpu_seconds(pid), time.perf_counter()
        await asyncio.sleep(IDLE_S)
        seconds = time.perf_counter() - began
        figures = {
            "transactions/s": (_transactions(store) - transactions) / seconds,
            "% of a core": 100 * (cpu_seconds(pid) - cpu) / seconds,
        }
        dropped = [task.exception() for task in reading if task.done()]
        assert not dropped, f"{len(dropped)} readers were dropped, the first with {dropped[0]!r}"

        with ow.Runtime(store) as runtime:
            began = time.perf_counter()
            for run, task in zip(runs[:WOKEN], reading, strict=False):
                await asyncio.gather(runtime.aio.run(run, speaker), task)
            figures["ms to start a run and read its chunk"] = 1000 * (time.perf_counter() - began) / WOKEN
        for task in reading:
            task.cancel()
    return figures


def readers(bench: Bench) -> None:
    rounds = bench.interleave({"The server": partial(bench.measure, "readers", "idle", "PostgreSQL")}, most=1)
    table(f"{READERS:,} idle readers, each of another run's stream, PostgreSQL", rounds)
    under(50, "Transactions a second", rounds["The server"]["transactions/s"])


if __name__ == "__main__":
    workloads.main(idle)

"""Restate, with its own store: one node and one partition, served over HTTP/2 by Hypercorn on uvloop.

Its server looks for new releases whatever it is told, so a trial runs this in a network that has only loopback.
"""

import asyncio
import contextlib
import os
import socket
import subprocess
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path

import aiohttp
import hypercorn.asyncio
import restate
import uvloop

from .. import workloads
from ..workloads import RESULTS, RESUME_AT, STEPS, WARM_UP, Figures

SETTINGS = {
    "RESTATE_BIND_IP": "127.0.0.1",
    "RESTATE_LISTEN_MODE": "tcp",
    "RESTATE_DEFAULT_NUM_PARTITIONS": "1",
    "RESTATE_DISABLE_TELEMETRY": "true",
    "RESTATE_DISABLE_PROMETHEUS": "true",
    "RESTATE_LOG_FILTER": "error",
}

service = restate.Service("bench")
replays_ms: list[float] = []


async def produce(index: int) -> str:
    return RESULTS[index]


async def _count(context: restate.Context, count: int) -> int:
    return sum([len(await context.run_typed("produce", produce, index=index)) for index in range(count)])


@service.handler()
async def counter(context: restate.Context, count: int) -> int:
    return await _count(context, count)


@service.handler()
async def long(context: restate.Context, count: int) -> int:
    began = time.perf_counter()
    total = await _count(context, count)
    replays_ms.append(1000 * (time.perf_counter() - began))
    if len(replays_ms) == 1:
        raise RuntimeError("this failure is on purpose, and has the server send the journal again")
    return total


@contextlib.asynccontextmanager
async def _serving(store: str) -> AsyncIterator[Callable[[str, int], Awaitable[int]]]:
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "this must run in a network of its own"
    config, stop = hypercorn.Config(), asyncio.Event()
    config.bind, config.loglevel, config.h2_max_concurrent_streams = ["127.0.0.1:9080"], "ERROR", 1000
    app = asyncio.create_task(hypercorn.asyncio.serve(restate.app([service]), config, shutdown_trigger=stop.wait))
    server = subprocess.Popen(os.environ["BENCH_RESTATE"], cwd=Path(store).parent, env=SETTINGS, stdout=2)

    async def call(handler: str, count: int) -> int:
        async with client.post(f"http://127.0.0.1:8080/bench/{handler}", json=count) as reply:
            return int(await reply.json())

    try:
        async with aiohttp.ClientSession(raise_for_status=True) as client:
            while True:
                assert server.poll() is None, "restate-server has stopped"
                with contextlib.suppress(aiohttp.ClientError):
                    await client.post("http://127.0.0.1:9070/deployments", json={"uri": "http://127.0.0.1:9080"})
                    await call("counter", WARM_UP)
                    break
                await asyncio.sleep(0.1)
            yield call
    finally:
        server.kill()
        server.wait()
        stop.set()
        await app


async def steps(store: str) -> Figures:
    async with _serving(store) as call:
        return await workloads.many_runs(lambda _, count: call("counter", count), runs=1, steps=STEPS)


async def concurrent(store: str) -> Figures:
    async with _serving(store) as call:
        return await workloads.many_runs(lambda _, count: call("counter", count))


async def resume(store: str) -> Figures:
    async with _serving(store) as call:
        await call("long", RESUME_AT)
    return {"ms": replays_ms[-1]}


if __name__ == "__main__":
    asyncio.set_event_loop_policy(uvloop.EventLoopPolicy())
    workloads.main(steps, concurrent, resume)

"""A link to a local port that is as slow as a network."""

import asyncio
import contextlib
import selectors
import threading
from collections.abc import Iterator


async def _pass_on(source: asyncio.StreamReader, sink: asyncio.StreamWriter, delay_s: float) -> None:
    """Each piece is delayed from when it came, so requests that are sent together are delayed only once."""
    loop = asyncio.get_running_loop()
    with contextlib.suppress(ConnectionError):
        while data := await source.read(1 << 20):
            if delay_s:
                loop.call_later(delay_s, sink.write, data)
            else:
                sink.write(data)
    await asyncio.sleep(delay_s)
    sink.close()


@contextlib.contextmanager
def slow_link(port: int, delay_s: float) -> Iterator[int]:
    """A port that leads to `port`, and adds `delay_s` to each round trip."""

    async def connect(from_client: asyncio.StreamReader, to_client: asyncio.StreamWriter) -> None:
        from_server, to_server = await asyncio.open_connection("127.0.0.1", port)
        await asyncio.gather(_pass_on(from_client, to_server, delay_s), _pass_on(from_server, to_client, 0))

    async def close() -> None:
        listener.close()
        if connections := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.wait(filter(None, connections), timeout=1)

    # The usual selector rounds each wait up to a whole millisecond.
    loop = asyncio.SelectorEventLoop(selectors.SelectSelector())
    listener = loop.run_until_complete(asyncio.start_server(connect, "127.0.0.1", 0))
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        yield listener.sockets[0].getsockname()[1]
    finally:
        asyncio.run_coroutine_threadsafe(close(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()

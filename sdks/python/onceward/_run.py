"""Handles on runs."""

import json
from typing import Any

from ._call import unwrap
from ._drive import answer_of_run
from ._errors import Invalid
from ._findings import Happened, NotHappened
from ._modes import AWAITING, BLOCKING, Mode, complete
from ._native import Store, View
from ._options import Duration, count, millis, text
from ._values import Hints, encode
from ._views import Entry, Wait, read_entries, read_waits


class _Operations:
    def __init__(self, store: Store, id: str, mode: Mode) -> None:
        self.store, self.id, self.mode = store, id, mode

    async def view(self) -> View:
        return await self.mode.wait(self.store.describe(self.id))

    async def state(self) -> Any:
        state = (await self.view()).state
        return state and json.loads(state.plain())

    async def result(self, timeout: Duration | None) -> Any:
        outcome = await self.mode.wait(self.store.outcome(self.id, millis("timeout", timeout)))
        if outcome is None:
            raise TimeoutError(f"run {self.id} has not finished")
        return answer_of_run(self.id, outcome, Hints())

    async def entries(self, start: int, limit: int | None) -> list[Entry]:
        start, room = count("start", start), 2**62 if limit is None else count("limit", limit)
        entries: list[Entry] = []
        while len(entries) < room:
            page = read_entries(
                await self.mode.wait(self.store.entries(self.id, start + len(entries), room - len(entries)))
            )
            if not page:
                break
            entries += page
        return entries

    async def settle(self, wait_id: str, finding: Happened[Any] | NotHappened) -> None:
        if not isinstance(finding, Happened | NotHappened):
            raise Invalid(f"a doubt is settled with Happened(result) or NotHappened(), not {finding!r}")
        result = encode(self.store, finding.result, "the result") if isinstance(finding, Happened) else None
        await self.mode.wait(self.store.settle(self.id, text("a wait's id", wait_id), result))


class Run:
    """A handle on one run. Each use of it reads the store afresh."""

    def __init__(self, store: Store, id: str) -> None:
        self.id = id
        self._do = _Operations(store, id, BLOCKING)

    @property
    def status(self) -> str:
        """`queued`, `running`, `waiting`, `completed` or `failed`."""
        return complete(self._do.view()).status

    @property
    def waits(self) -> list[Wait]:
        """Why the run is not moving."""
        return read_waits(complete(self._do.view()).waits)

    def state(self) -> Any:
        """The latest checkpoint of its loop as plain JSON, or `None` if it has no loop."""
        return complete(self._do.state())

    def result(self, *, timeout: Duration | None = None) -> Any:
        """Waits for whoever drives the run to end it. Raises the run's error, `Waiting` or `TimeoutError`."""
        return unwrap(complete(self._do.result(timeout)))

    def entries(self, *, start: int = 0, limit: int | None = None) -> list[Entry]:
        """Its journal, from entry `start`."""
        return complete(self._do.entries(start, limit))

    def settle(self, wait_id: str, finding: Happened[Any] | NotHappened) -> None:
        """Says whether an effect in doubt happened. The run goes on when it is next run."""
        complete(self._do.settle(wait_id, finding))

    def __repr__(self) -> str:
        return f"<onceward.Run {self.id!r}>"


class AsyncRun:
    """The twin of `onceward.Run`. Its `status` and `waits` are methods, to be awaited like the rest."""

    def __init__(self, store: Store, id: str) -> None:
        self.id = id
        self._do = _Operations(store, id, AWAITING)

    async def status(self) -> str:
        return (await self._do.view()).status

    async def waits(self) -> list[Wait]:
        return read_waits((await self._do.view()).waits)

    async def state(self) -> Any:
        return await self._do.state()

    async def result(self, *, timeout: Duration | None = None) -> Any:
        return unwrap(await self._do.result(timeout))

    async def entries(self, *, start: int = 0, limit: int | None = None) -> list[Entry]:
        return await self._do.entries(start, limit)

    async def settle(self, wait_id: str, finding: Happened[Any] | NotHappened) -> None:
        await self._do.settle(wait_id, finding)

    def __repr__(self) -> str:
        return f"<onceward.aio.Run {self.id!r}>"

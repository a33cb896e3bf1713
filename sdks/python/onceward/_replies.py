"""Sending a conversation its messages, and reading the replies."""

import asyncio
import contextlib
import contextvars
import functools
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import Future
from typing import Any

from . import _native, _stalls
from ._call import unwrap
from ._context import Probe, refuse_in_agent
from ._conversation import Conversation, WhenBusy
from ._costs import amount
from ._drive import Launch
from ._errors import Invalid, NotFound, Waiting
from ._feeds import Chunk, read_chunk
from ._modes import AWAITING, BLOCKING, Mode, complete, in_thread
from ._options import text
from ._running import block_on, run
from ._values import Misfit, encode

# An event loop holds its tasks weakly, and a turn goes on when its reader has left.
_driving: set[asyncio.Task[None]] = set()


class _Handle:
    """The operations on one conversation, as coroutines."""

    def __init__(
        self, store: _native.Store, probe: Probe | None, id: str, chat: Conversation[Any], ignored: dict[str, Any]
    ) -> None:
        if not isinstance(chat, Conversation):
            raise Invalid(f"expected an id and then a conversation, not {chat!r}; decorate its turn with @conversation")
        self._store, self._chat, self._launch = store, chat, Launch(store, probe, id, chat, (), ignored)
        self.id = self._launch.id
        schema = store.plain_value(chat._turns.messages.schema)
        self._native = _native.Conversation(store, self.id, chat._task(store, (), ignored), chat._busy, schema)

    def __repr__(self) -> str:
        return f"<onceward.ConversationHandle {self.id!r}>"

    def _check_first_state(self) -> None:
        """One that cannot be recorded would fail the conversation, and with it every message."""
        states, first = self._chat._turns.states(self._store)
        states.write(first)

    async def _send(self, mode: Mode, message: object, key: str | None, busy: str | None) -> int:
        if key is None:
            refuse_in_agent("send", "give it a key, or call it in an effect")
        encoded = encode(self._store, message, "the message")
        self._chat._turns.read_message(encoded)
        self._check_first_state()
        key, busy = (None if it is None else text(name, it) for name, it in (("key", key), ("busy", busy)))
        if key == "":
            raise Invalid("the key of a message is empty")
        return await mode.wait(self._native.send(encoded, key, busy))

    async def _state(self, mode: Mode) -> Any:
        turns, checkpoint = self._chat._turns, None
        states, first = turns.states(self._store)
        with contextlib.suppress(NotFound):
            checkpoint = await mode.wait(self._native.checkpoint())
        try:
            return first if checkpoint is None else turns.read_state(states, *checkpoint)
        except Misfit as misfit:
            raise Invalid(f"the state of conversation {self.id} does not fit today's code: {misfit}") from None


class _Reply:
    def __init__(self, handle: _Handle, id: int) -> None:
        self.id = id
        """Tells its message from the conversation's others. `ConversationHandle.reply` finds it again by this."""
        self._handle = handle

    def __repr__(self) -> str:
        return f"<onceward.Reply {self.id} of {self._handle.id!r}>"

    async def _result(self, mode: Mode) -> Any:
        return await run(self._handle._launch, mode, self._handle._native.runner(self.id))

    def _block_for_result(self) -> Any:
        return block_on(self._handle._chat, self._result)

    async def _await_result(self) -> Any:
        with _stalls.driving(self._handle.id):
            return await self._result(AWAITING)


class _Reader:
    """Reads a reply's stream. While no worker would drive the conversation, it has that done on the side."""

    def __init__(self, reply: _Reply, mode: Mode, cursor: int, follow: bool) -> None:
        self._reply, self._mode, self._cursor, self._follow = reply, mode, amount("cursor", cursor), bool(follow)
        self._driving: Future[None] | asyncio.Task[None] | None = None
        self._has_driven = False

    async def next(self) -> list[Chunk]:
        """There are none only at the end."""
        read = functools.partial(self._reply._handle._native.read, self._reply.id)
        while True:
            if self._driving is not None and self._driving.done():
                await self._join()
            page = read(self._cursor, self._follow, self._driving is None)
            chunks, self._cursor, standing, is_unattended = await self._mode.wait(page)
            if chunks:
                return [read_chunk(*it) for it in chunks]
            if is_unattended and (standing == "pending" or not self._has_driven):
                self._drive()
            elif standing != "pending" and self._driving is not None:
                await self._join()
            elif standing == "ended" or (standing == "waiting" and not self._follow):
                return []

    async def relay(self, relay: _native.Relay) -> AsyncIterator[str]:
        """The same stream, as the body of a response to a browser."""
        while True:
            if self._driving is not None and self._driving.done():
                await self._join()
            piece, is_unattended = await self._mode.wait(relay.next(self._driving is None))
            if piece is None:
                return
            if is_unattended:
                self._drive()
            yield piece

    def _drive(self) -> None:
        def blocking() -> None:
            with contextlib.suppress(Waiting):
                self._reply._block_for_result()

        async def awaiting() -> None:
            with contextlib.suppress(Waiting):
                await self._reply._await_result()

        self._has_driven, outside = True, contextvars.Context()
        if self._mode.ordered:
            self._driving = task = outside.run(asyncio.ensure_future, awaiting())
            _driving.add(task)
            task.add_done_callback(_driving.discard)
        else:
            self._driving = outside.run(in_thread, blocking)

    async def _join(self) -> None:
        """Raises whatever has stopped the conversation from being driven."""
        driving, self._driving = self._driving, None
        if isinstance(driving, asyncio.Task):
            await asyncio.shield(driving)
        elif driving is not None:
            driving.result()


class Reply(_Reply):
    """The reply to one message, which may be yet to come."""

    def result(self) -> Any:
        """Waits for the turn, and returns its reply. If no worker would drive the conversation, this does.

        Raises the turn's own error, `Cancelled` if it was interrupted, or `Waiting` if it needs somebody.
        """
        self._refuse_to_stall("result")
        return unwrap(self._block_for_result())

    def stream(self, cursor: int = 0, *, follow: bool = False) -> Iterator[Chunk]:
        """What its turn emits after `cursor`. Like `result`, it drives the conversation if no worker would.

        It ends when the turn does or, unless `follow` is set, when that needs somebody. `result` then says which.
        """
        self._refuse_to_stall("stream")
        reader = _Reader(self, BLOCKING, cursor, follow)
        return (chunk for page in iter(lambda: complete(reader.next()), []) for chunk in page)

    def _refuse_to_stall(self, method: str) -> None:
        if _stalls.would_stall(self._handle.id):
            raise _stalls.refusal(f"Reply.{method}", "the reply that rt.aio.conversation gives")


class AsyncReply(_Reply):
    """The twin of `onceward.Reply`."""

    async def result(self) -> Any:
        return unwrap(await self._await_result())

    async def stream(self, cursor: int = 0, *, follow: bool = False) -> AsyncIterator[Chunk]:
        reader = _Reader(self, AWAITING, cursor, follow)
        while page := await reader.next():
            for chunk in page:
                yield chunk


class ConversationHandle(_Handle):
    """A handle on one conversation, which need not have started. Any number of processes may send to it at once."""

    def send(self, message: object, *, key: str | None = None, busy: WhenBusy | None = None) -> Reply:
        """Sends a message, and starts the conversation if need be. The message is safe once this returns.

        Args:
            key: Sending the message again with this key sends nothing, and gives the same reply.
            busy: What to do if an earlier message has no reply yet, in place of what the conversation declares.
        """
        return Reply(self, complete(self._send(BLOCKING, message, key, busy)))

    def reply(self, id: int) -> Reply:
        """The reply that has this `id`."""
        return Reply(self, amount("a reply's id", id))

    def state(self) -> Any:
        """The state after the last turn that completed."""
        return complete(self._state(BLOCKING))


class AsyncConversationHandle(_Handle):
    """The twin of `onceward.ConversationHandle`."""

    async def send(self, message: object, *, key: str | None = None, busy: WhenBusy | None = None) -> AsyncReply:
        return AsyncReply(self, await self._send(AWAITING, message, key, busy))

    def reply(self, id: int) -> AsyncReply:
        return AsyncReply(self, amount("a reply's id", id))

    async def state(self) -> Any:
        return await self._state(AWAITING)

    async def _respond(
        self, protocol: str, request: bytes | None, by: str | None
    ) -> tuple[AsyncIterator[str], int, dict[str, str]]:
        self._check_first_state()
        status, headers, whole, relay = await AWAITING.wait(self._native.respond(protocol, request, by))

        async def at_once() -> AsyncIterator[str]:
            yield whole

        body = at_once() if relay is None else _Reader(self.reply(relay.message), AWAITING, 0, False).relay(relay)
        return body, status, dict(headers)

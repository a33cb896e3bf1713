"""Sessions, whose reads are steps and whose writes are effects.

A session is outside a conversation's state, and keeps what an interrupted turn wrote to it. The next turn's writes are
then no repeats of those, and must neither be skipped nor wait for approval. So they get names of their own.
"""

import copy
import functools
import inspect
from typing import Any, cast

from agents import OpenAIConversationsSession, Session, SessionABC, TResponseInputItem

from .._adapting import Recorder
from .._context import current
from .._conversation import SESSION_WRITE
from .._effect import effect
from .._errors import Invalid
from .._step import step

_RECORDERS = {
    method: Recorder(f"session.{method}", declaration)
    for method, declaration in {
        "get_items": step,
        "add_items": effect,
        "pop_item": effect,
        "clear_session": effect,
    }.items()
}


@functools.cache
def _writer(method: str, number: int) -> Recorder:
    return Recorder(f"{SESSION_WRITE}{method}" + (f".{number}" if number else ""), effect)


def _recorder(method: str) -> Recorder:
    where = current.get()
    if where is None or where.drive.turn is None or not _RECORDERS[method].is_effect:
        return _RECORDERS[method]
    message = where.drive.turn[0]
    # Only the latest unanswered messages are listed, so their count stops growing.
    used = (name.rpartition(".")[2] for name, _, _ in message.left_behind if name.startswith(SESSION_WRITE))
    return _writer(method, max([len(message.unanswered), *(int(it) + 1 for it in used if it.isdigit())]))


class DurableSession(SessionABC):
    def __init__(self, session: Session) -> None:
        # The runner reaches into these two kinds by other ways than the four methods.
        if isinstance(session, OpenAIConversationsSession) or hasattr(session, "run_compaction"):
            raise Invalid(f"a {type(session).__name__} cannot be made durable; use a session that only stores items")
        self._session = session
        self.session_id, self.session_settings = session.session_id, getattr(session, "session_settings", None)
        self._takes_wrapper = all("wrapper" in inspect.signature(getattr(session, it)).parameters for it in _RECORDERS)

    async def _call(self, method: str, wrapper: object, **arguments: Any) -> Any:
        extra = {"wrapper": wrapper} if wrapper is not None and self._takes_wrapper else {}
        return await _recorder(method).call_async(
            {"session": self.session_id} | copy.deepcopy(arguments),
            lambda: getattr(self._session, method)(*arguments.values(), **extra),
        )

    async def get_items(self, limit: int | None = None, *, wrapper: object = None) -> list[TResponseInputItem]:
        return cast(list[TResponseInputItem], await self._call("get_items", wrapper, limit=limit))

    async def add_items(self, items: list[TResponseInputItem], *, wrapper: object = None) -> None:
        if items:
            await self._call("add_items", wrapper, items=items)

    async def pop_item(self, *, wrapper: object = None) -> TResponseInputItem | None:
        return cast(TResponseInputItem | None, await self._call("pop_item", wrapper))

    async def clear_session(self, *, wrapper: object = None) -> None:
        await self._call("clear_session", wrapper)

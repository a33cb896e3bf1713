"""Serving a conversation to a browser's chat client from a route of your own.

    @app.post("/chats/{id}")
    async def talk(id: str, request: Request) -> StreamingResponse:
        return StreamingResponse(*await browser.ai_sdk(rt.aio.conversation(id, chat), await request.body()))

The route must first check that the conversation is this user's.
"""

from collections.abc import AsyncIterator
from typing import NamedTuple

from ._errors import Invalid
from ._options import text
from ._replies import AsyncConversationHandle

__all__ = ["Response", "ag_ui", "ai_sdk"]


class Response(NamedTuple):
    """What to send back, in the order in which Starlette's `StreamingResponse` takes it.

    A request that is refused has a status of 400 or more, and a body of JSON with a `code` and a `detail`.
    """

    body: AsyncIterator[str]
    status: int
    headers: dict[str, str]


async def ai_sdk(conversation: AsyncConversationHandle, body: bytes | str = b"", *, by: str | None = None) -> Response:
    """Answers a request from the AI SDK's `useChat`. With no `body`, as in a GET, it resumes the latest reply.

    Args:
        by: The name of the user, if they may answer the conversation's approvals and questions. Without it they are
            not asked, and the response stays open until somebody else has answered.
    """
    return await _respond("ai-sdk", conversation, body, by)


async def ag_ui(conversation: AsyncConversationHandle, body: bytes | str, *, by: str | None = None) -> Response:
    """Answers a request from an AG-UI client. `by` is as for `ai_sdk`."""
    return await _respond("ag-ui", conversation, body, by)


async def _respond(protocol: str, conversation: AsyncConversationHandle, body: object, by: str | None) -> Response:
    if not isinstance(conversation, AsyncConversationHandle):
        raise Invalid(f"expected what rt.aio.conversation(id, chat) gives, not {conversation!r}")
    if not isinstance(body, bytes | str):
        raise Invalid(f"the body must be the request's own bytes or text, not a {type(body).__name__}")
    sent = body.encode(errors="surrogatepass") if isinstance(body, str) else body
    return Response(*await conversation._respond(protocol, sent or None, None if by is None else text("by", by)))

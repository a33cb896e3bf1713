"""Making tokens."""

import json
from collections.abc import Iterable
from typing import Literal, TypeAlias

from ._errors import Invalid
from ._modes import Mode
from ._native import Store
from ._options import Duration, millis, text
from ._replies import AsyncConversationHandle, ConversationHandle
from ._run import AsyncRun, Run

Ability: TypeAlias = Literal["read", "send", "answer"]
Subject: TypeAlias = str | Run | AsyncRun | ConversationHandle | AsyncConversationHandle


async def make_token(
    mode: Mode,
    store: Store,
    run: Subject,
    can: Ability | Iterable[Ability],
    expires: Duration | None,
    wait: str | None,
    by: str | None,
) -> str:
    if not isinstance(can, Iterable):
        raise Invalid(f'can must be a list of "read", "send" and "answer"; it is {can!r}')
    id = run.id if isinstance(run, Run | AsyncRun | ConversationHandle | AsyncConversationHandle) else run
    request = {
        "run": text("a run's id", id),
        "can": [text("what a token can do", it) for it in ([can] if isinstance(can, str) else can)],
        "expires": millis("expires", expires, least=1),
        "wait": None if wait is None else text("a wait's id", wait),
        "by": None if by is None else text("by", by),
    }
    if isinstance(run, ConversationHandle | AsyncConversationHandle):
        await mode.wait(run._native.open())
    token: str = json.loads(await mode.wait(store.send("token", json.dumps(request))))["token"]
    return token

"""A framework's own approvals, as questions, and what the model is told when the answer is no."""

import json

from ._adapting import denial
from ._context import current, scope
from ._errors import OncewardError, Stopped
from ._modes import AWAITING
from ._run import AsyncRun
from ._step import Builtin, step
from ._waits import ask_async

# Only so many of the run's latest calls are searched for the question.
_MOST_CALLS = 1000


async def ask_approval(tool: str, call_id: str, question: object) -> str | None:
    """Asks a person whether a call may be made. Returns nothing if it may, or else the words for the model."""
    with scope(asked_in := f"call {call_id:.100}"):
        return None if await ask_async(tool, question, answer=bool) else denial(await _reason(tool, asked_in))


@step(name=Builtin("onceward.denial"), max_repeats=None)
async def _reason(tool: str, asked_in: str) -> str | None:
    """A question gives only its answer, so the reason is read from the journal."""
    where = current.get()
    assert where is not None
    drive = where.drive
    try:
        request = json.dumps({"run": drive.id, "calls": _MOST_CALLS})
        calls = json.loads(await AWAITING.wait(drive.store.send("describe", request)))["calls"]
        denied = [
            it["seq"]
            for it in calls
            if (it["kind"], it["name"], it["outcome"]) == ("question", tool, {"result": False})
        ]
        entries = await AsyncRun(drive.store, drive.id).entries(start=min(denied)) if denied else []
    except OncewardError as error:
        # The store's trouble must not fail the run.
        drive.abort(error)
        raise Stopped from None
    asked = {it.seq for it in entries if it.seq in denied and asked_in in it.data["call"].get("scope", ())}
    answers = (it for it in reversed(entries) if it.kind == "question.answered" and it.settles in asked)
    return next((it.data.get("reason") for it in answers), None)

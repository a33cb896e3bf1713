"""A framework's own approvals, as questions, and what the model is told when the answer is no."""

from ._adapting import denial
from ._context import scope
from ._waits import ask_yes_or_no


async def ask_approval(tool: str, call_id: str, question: object) -> str | None:
    """Asks a person whether a call may be made. Returns nothing if it may, or else the words for the model."""
    with scope(f"call {call_id:.100}"):
        is_approved, reason = await ask_yes_or_no(tool, question)
    return None if is_approved else denial(reason)

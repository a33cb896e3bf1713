"""Making a run wait, as diverged, where no recorded call is at fault."""

from typing import NoReturn

from ._context import InAgent
from ._modes import Mode
from ._native import Policy
from ._values import encode


async def diverge(mode: Mode, here: InAgent, name: str, why: str) -> NoReturn:
    """Nothing is recorded but the wait, so other code can still finish the run."""
    policy = Policy.effect(None, None, None, None, False, False)
    stand_in = here.open(policy, name, encode(here.drive.store, {}, ""), False)
    await mode.wait(stand_in.diverge(why.encode(errors="backslashreplace").decode()))

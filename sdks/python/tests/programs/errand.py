"""The one scenario that each framework is put through. Its program there calls `main` with a way to run an agent.

That agent has the tools `look`, `pay` and `wire`, made from the functions here and declared as `TOOLS`, and the model
at `MODEL_URL`.
"""

import os
import sys

import world

import onceward as ow

MODEL_URL = os.environ["MODEL_URL"]
MODEL = "gpt-4o"
TOOLS = {"look": ow.step, "wire": ow.effect(approval=True)}
BUDGET = ow.Budget(usd=1)


def look(me: str, other: str) -> str:
    """Returns only if it runs beside the other."""
    world.note("executed", f"look {me}")
    world.note(me)
    world.wait_for(other)
    return f"{me} saw {other}"


def pay(cents: int) -> str:
    """Pays."""
    world.note("executed", f"pay {cents}")
    if os.environ.get("DIE_PAYING"):
        world.die_the_first_time()
    return f"paid {cents}"


def wire(cents: int) -> str:
    """Pays, once approved."""
    world.note("executed", f"wire {cents}")
    return f"wired {cents}"


def main(run):
    """`run(runtime, id, task)` starts or resumes the run `id` under `BUDGET`, and returns the model's last words."""
    world.note("ready")
    world.wait_for("ready", int(sys.argv[1]) if sys.argv[1:] else 1)
    with ow.Runtime() as runtime:
        world.tell(run, runtime, "r", "Run the errand")

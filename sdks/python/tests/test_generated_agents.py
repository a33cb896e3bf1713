"""Generated async agents give what an uninterrupted execution gives, wherever they are parked, stopped or killed.

`GENERATED_SEEDS=100..200` tries others, as `scripts/soak generated` does.
"""

import asyncio
import itertools
import os
import random
import time

import pytest

import onceward as ow
from programs import generated
from stage import PATIENCE, PROGRAMS

SEEDS = range(*map(int, os.environ.get("GENERATED_SEEDS", "0..12").split("..")))
KILLED = """
    import sys
    sys.path.append(sys.argv[1])
    from programs import generated
    generated.execute_until_killed(*map(int, sys.argv[2:]))
"""


def execute(rt, stage, seed, execution, stop_at):
    """Plays one execution in this process, and stops it as Ctrl-C would at one of its facts."""

    async def main():
        facts = itertools.count()
        world = generated.World(stage.folder, lambda: next(facts) == stop_at and running.cancel())
        running = asyncio.ensure_future(rt.aio.run("r", generated.agent_of(seed, execution, world)))
        await asyncio.wait([running], timeout=PATIENCE / 3)
        assert running.done(), "it hangs"
        return None if running.cancelled() else running.result()

    return asyncio.run(main())


@pytest.mark.parametrize("seed", SEEDS)
def test_a_generated_agent_keeps_its_decisions_its_result_and_each_effect_once(stage, seed):
    print(generated.generate(random.Random(seed)))
    rng, result, deadline = random.Random(f"faults {seed}"), None, time.monotonic() + PATIENCE
    with ow.Runtime(stage.store, grace=generated.GRACE) as rt:
        for execution in itertools.count():
            stop_at = rng.randrange(4 + 6 * execution) if execution < 4 else -1
            try:
                if seed % 4 == 0 and execution < 2:
                    stage.run(KILLED, PROGRAMS.parent, seed, execution, stop_at)
                elif (result := execute(rt, stage, seed, execution, stop_at)) is not None:
                    break
            except ow.Waiting as waiting:
                generated.answer(rt, waiting.waits, rng)
                assert time.monotonic() < deadline, waiting
        world = generated.World(stage.folder)
        rt.replay("r", generated.agent_of(seed, 0, world))
    generated.check(seed, world, result)

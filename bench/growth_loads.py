"""The loads that the section `growth` runs at two sizes. Each checks that its work was done."""

import asyncio
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import onceward as ow

from . import prose
from .contenders.onceward import counter, counter_async, history_chat, produce, produce_async
from .syncs import buyer, payer, stepping_looper
from .workloads import RESULTS

RESULT_BYTES = len(RESULTS[0])
# Its arguments are a runtime, an id that nothing has used, and the size.
Work = Callable[[ow.Runtime, str, int], None]


@dataclass(frozen=True)
class Load:
    work: Work
    size: int = 200
    served: bool = False


def _running(agent: ow.Agent[[int], Any], each: int = RESULT_BYTES) -> Work:
    """The work of one run, whose result must be `each` times its size."""

    def work(runtime: ow.Runtime, id: str, count: int) -> None:
        assert runtime.run(id, agent, count) == each * count

    return work


def _waits_of(runtime: ow.Runtime, id: str, agent: ow.Agent[[int], Any], count: int) -> list[ow.Wait]:
    try:
        runtime.run(id, agent, count)
    except ow.Waiting as waiting:
        return list(waiting.waits)
    return []


def replayed(runtime: ow.Runtime, id: str, count: int) -> None:
    """It replays several times, or making the steps would be most of the figure."""
    runtime.run(id, counter, count)
    for _ in range(5):
        runtime.replay(id, counter)


@ow.effect(once=lambda order: order)
def ship(order: str) -> int:
    return 1


@ow.agent
def shipper(count: int) -> int:
    return sum(ship(f"{ow.run_id()} {number}") for number in range(count))


@functools.cache
def _messages() -> list[prose.Message]:
    """Made once, in the warm-up."""
    return prose.messages(10 * Load.size)


def history_turns(runtime: ow.Runtime, id: str, count: int) -> None:
    assert runtime.run(id, history_chat(_messages()[:count])) == count


@ow.agent
def mapper(count: int) -> int:
    return sum(ow.map(len, RESULTS[:count]))


@ow.agent
async def gatherer(count: int) -> int:
    return sum(map(len, await asyncio.gather(*map(produce_async, range(count)))))


@ow.agent
async def racer(count: int) -> int:
    winners = [await ow.aio.first(produce_async(index), ow.aio.receive("stop")) for index in range(count)]
    return sum(len(winner.value) for winner in winners)


@ow.agent
def sleeper(count: int) -> int:
    for _ in range(count):
        ow.sleep(0.001)
    return count


@ow.agent
def child(number: int) -> int:
    return len(produce(number))


@ow.agent
def parent(count: int) -> int:
    return sum(ow.map(ow.Child.result, [ow.spawn(child, number) for number in range(count)]))


@ow.agent
def waiting_parent(count: int) -> int:
    unattended = child.options(queue="elsewhere")
    return sum(ow.map(ow.Child.result, [ow.spawn(unattended, number) for number in range(count)]))


def unfinished_children(runtime: ow.Runtime, id: str, count: int) -> None:
    assert _waits_of(runtime, id, waiting_parent, count)
    assert len(runtime.get(id).tree()) == count + 1


@ow.agent
def inbox(count: int) -> list[int]:
    return [ow.receive("mail") for _ in range(count)]


def queued_signals(runtime: ow.Runtime, id: str, count: int) -> None:
    run = runtime.start(id, inbox, count)
    for number in range(count):
        run.signal("mail", number)
    assert runtime.run(id, inbox, count) == list(range(count))


@ow.effect(approval=True)
def refund(number: int) -> int:
    return 1


@ow.agent
def refunds_in_turn(count: int) -> int:
    def turn(done: int) -> int | ow.Done[int]:
        return ow.Done(done) if done == count else done + refund(done)

    return ow.loop(turn, 0)


@ow.agent
def refunds_at_once(count: int) -> int:
    return sum(ow.map(refund, range(count)))


def _approving(agent: ow.Agent[[int], int]) -> Work:
    def work(runtime: ow.Runtime, id: str, count: int) -> None:
        while waits := _waits_of(runtime, id, agent, count):
            run = runtime.get(id)
            for wait in waits:
                run.answer(wait.id, True)
        assert runtime.get(id).result() == count

    return work


@ow.step
def speak(count: int) -> None:
    for number in range(count):
        ow.emit(f"token {number}")


@ow.agent
def speaker(count: int) -> None:
    speak(count)


def stream_chunks(runtime: ow.Runtime, id: str, count: int) -> None:
    runtime.run(id, speaker, count)
    assert sum(1 for _ in runtime.get(id).stream()) == count


def queued_runs(runtime: ow.Runtime, id: str, count: int) -> None:
    async def work() -> None:
        runs = [await runtime.aio.start(f"{id}-{number}", counter_async, 1) for number in range(count)]
        async with runtime.aio.worker(counter_async):
            assert [await run.result() for run in runs] == [RESULT_BYTES] * count

    asyncio.run(work())


def runs_at_once(runtime: ow.Runtime, id: str, count: int) -> None:
    async def work() -> None:
        runs = (runtime.aio.run(f"{id}-{number}", counter_async, 1) for number in range(count))
        assert await asyncio.gather(*runs) == [RESULT_BYTES] * count

    asyncio.run(work())


# A history in a plain list is not here: each turn must look at all of it, so it cannot grow in proportion.
LOADS = {
    "Steps": Load(_running(counter)),
    "Steps through a server": Load(_running(counter), 100, served=True),
    "Steps at once": Load(_running(gatherer)),
    "Steps with a budget": Load(_running(buyer.options(budget=ow.Budget(usd=100))), 100),
    "Replayed steps": Load(replayed, 100),
    "Effects": Load(_running(payer), 100),
    "Effects with business keys": Load(_running(shipper, each=1), 100),
    "Loop turns": Load(_running(stepping_looper, each=1), 100),
    "History turns": Load(history_turns),
    "Map items": Load(_running(mapper)),
    "Map items through a server": Load(_running(mapper), served=True),
    "Races": Load(_running(racer), 50),
    "Timers": Load(_running(sleeper, each=1), 50),
    "Children that finish": Load(_running(parent), 50),
    "Unfinished children": Load(unfinished_children),
    "Queued signals": Load(queued_signals),
    "Approvals, one a turn": Load(_approving(refunds_in_turn), 30),
    "Approvals, all open at once": Load(_approving(refunds_at_once), 100),
    "Stream chunks": Load(stream_chunks, 2000),
    "Queued runs": Load(queued_runs, 100),
    "Runs at once": Load(runs_at_once, 100),
}

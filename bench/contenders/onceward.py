"""Onceward, with its default settings."""

import asyncio
import time
from collections.abc import Callable
from functools import partial

import onceward as ow

from .. import prose, workloads
from ..prose import Message
from ..workloads import EARLY_TURN, LATE_TURN, QUEUED, RESULTS, RESUME_AT, TURNS, Figures


@ow.step
def produce(index: int) -> str:
    return RESULTS[index]


@ow.step
async def produce_async(index: int) -> str:
    return RESULTS[index]


@ow.agent
def counter(count: int) -> int:
    return sum(len(produce(index)) for index in range(count))


@ow.agent
async def counter_async(count: int) -> int:
    return sum([len(await produce_async(index)) for index in range(count)])


def steps(store: str) -> Figures:
    with ow.Runtime(store) as runtime:
        return workloads.one_run(lambda id, count: runtime.run(id, counter, count))


def steps_async(store: str) -> Figures:
    with ow.Runtime(store) as runtime:
        return workloads.one_run(lambda id, count: runtime.run(id, counter_async, count))


async def concurrent(store: str) -> Figures:
    with ow.Runtime(store) as runtime:
        return await workloads.many_runs(lambda id, count: runtime.aio.run(id, counter_async, count))


async def queued(store: str) -> Figures:
    backlog = workloads.Backlog()

    @ow.agent
    async def job(number: int) -> int:
        backlog.begin()
        return number

    with ow.Runtime(store) as runtime:
        await asyncio.gather(*(runtime.aio.start(str(number), job, number) for number in range(QUEUED)))
        async with runtime.aio.worker(job):
            figures = await asyncio.to_thread(backlog.drained, partial(runtime.list, status="running", limit=1))
        assert len(runtime.list(status="completed", limit=QUEUED)) == QUEUED
    return figures


def list_chat(messages: list[Message]) -> ow.Agent[[], int]:
    """An agent whose every turn passes the messages so far to a step, and adds the next."""

    @ow.step
    def reply(so_far: list[Message]) -> Message:
        return messages[len(so_far)]

    def turn(so_far: list[Message]) -> list[Message] | ow.Done[int]:
        return ow.Done(len(so_far)) if len(so_far) == len(messages) else [*so_far, reply(so_far)]

    @ow.agent
    def chat() -> int:
        return ow.loop(turn, list[Message]())

    return chat


def history_chat(messages: list[Message], on_turn: Callable[[], object] = lambda: None) -> ow.Agent[[], int]:
    """The same with a `History`."""

    @ow.step
    def reply(so_far: ow.History[Message]) -> Message:
        return messages[len(so_far)]

    def turn(so_far: ow.History[Message]) -> ow.History[Message] | ow.Done[int]:
        on_turn()
        if len(so_far) == len(messages):
            return ow.Done(len(so_far))
        so_far.append(reply(so_far))
        return so_far

    @ow.agent
    def chat() -> int:
        empty: ow.History[Message] = ow.History()
        return ow.loop(turn, empty)

    return chat


def _time_chat(agent_for: Callable[[list[Message]], ow.Agent[[], int]], store: str, messages: list[Message]) -> float:
    with ow.Runtime(store) as runtime:
        began = time.perf_counter()
        runtime.run("chat", agent_for(messages))
        seconds = time.perf_counter() - began
        assert [dict(message) for message in runtime.get("chat").state()] == messages
    return seconds


def plain_list(store: str) -> Figures:
    return workloads.history_figures(store, prose.messages(TURNS), partial(_time_chat, list_chat))


def history(store: str) -> Figures:
    return workloads.history_figures(store, prose.messages(TURNS), partial(_time_chat, history_chat))


def long_history(store: str) -> Figures:
    """A turn's time is the mean of those on both sides of it, so that work which is done only now and then counts."""
    times: list[float] = []
    agent_for = partial(history_chat, on_turn=lambda: times.append(time.perf_counter()))
    reach = EARLY_TURN
    messages = prose.messages(LATE_TURN + reach)
    figures = workloads.history_figures(store, messages, partial(_time_chat, agent_for))
    # The warm-up's turns came first.
    del times[: -len(messages) - 1]
    for name, turn in {"early": EARLY_TURN, "late": LATE_TURN}.items():
        figures[f"ms for one {name} turn"] = 1000 * (times[turn + reach] - times[turn - reach]) / (2 * reach)
    return figures


def resume(store: str) -> None:
    @ow.step
    def last() -> None:
        workloads.die_resumed(began)

    @ow.agent
    def long() -> None:
        for index in range(RESUME_AT):
            produce(index)
        last()

    with ow.Runtime(store) as runtime:
        began = time.perf_counter()
        runtime.run("long", long)


def _resume_loop(turns: int, store: str) -> None:
    @ow.step
    def last() -> None:
        workloads.die_resumed(began)

    def turn(index: int) -> int | ow.Done[None]:
        if index == turns:
            last()
        produce(index)
        return index + 1

    @ow.agent
    def looper() -> None:
        ow.loop(turn, 0)

    @ow.agent
    def warm_up() -> None:
        ow.loop(lambda state: ow.Done(state), 0, name="once")

    with ow.Runtime(store) as runtime:
        # Or importing the schema library would be most of both figures.
        runtime.run(f"warm-up-{time.time_ns()}", warm_up)
        began = time.perf_counter()
        runtime.run("loop", looper)


def resume_short_loop(store: str) -> None:
    _resume_loop(10, store)


def resume_long_loop(store: str) -> None:
    _resume_loop(RESUME_AT, store)


if __name__ == "__main__":
    workloads.main(
        steps,
        steps_async,
        concurrent,
        queued,
        plain_list,
        history,
        long_history,
        resume,
        resume_short_loop,
        resume_long_loop,
    )

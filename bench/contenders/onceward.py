"""Onceward, with its default settings."""

import time

import onceward as ow

from .. import workloads
from ..workloads import MESSAGES, RESULTS, RESUME_AT, TURNS, Figures, Message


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


def history(store: str) -> Figures:
    @ow.step
    def reply(so_far: list[Message]) -> Message:
        return MESSAGES[len(so_far)]

    def turn(so_far: list[Message]) -> list[Message] | ow.Done[int]:
        return ow.Done(len(so_far)) if len(so_far) == TURNS else [*so_far, reply(so_far)]

    @ow.agent
    def chat() -> int:
        return ow.loop(turn, list[Message]())

    # It is imported with the first loop.
    import pydantic.type_adapter  # noqa: F401

    with ow.Runtime(store) as runtime:
        began = time.perf_counter()
        runtime.run("history", chat)
        seconds = time.perf_counter() - began
        assert runtime.get("history").state() == MESSAGES
    return workloads.history_figures(store, seconds)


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
    workloads.main(steps, steps_async, concurrent, history, resume, resume_short_loop, resume_long_loop)

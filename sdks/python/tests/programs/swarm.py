"""Swarms. Run as a program, it runs the one that is named, or is a worker for them all."""

import sys

import world

import onceward as ow


@ow.step
def think(number):
    world.note("thoughts", number)
    if len(world.notes("thoughts")) >= 3:
        world.die_the_first_time()
    return number


@ow.agent
def thinker(number):
    # A spent budget stops spawns too, so five quick thinkers would keep the other three from starting.
    world.wait_for("spawned")
    return think(number)


@ow.agent
def panel():
    children = [ow.spawn(thinker, number) for number in range(8)]
    world.note("spawned")
    return [child.result() for child in children]


@ow.step
def stand_by():
    world.note("standing by")
    world.wait_for("go")


@ow.effect
def fire():
    world.note("fired")


@ow.agent
def officer(rank):
    if rank == 0:
        stand_by()
        return fire()
    return [child.result() for child in [ow.spawn(officer, rank - 1), ow.spawn(officer, rank - 1)]]


if sys.argv[1] == "panel":
    world.tell(ow.Runtime(lease=1).run, "r", panel.options(budget=ow.Budget(calls=5)))
else:
    ow.Runtime(lease=1).work(officer, concurrency=3)

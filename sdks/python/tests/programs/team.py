"""Agents for workers. Run as a program, it is a worker for them all."""

import asyncio
import json
import os
import signal
import sys
import time

import world

import onceward as ow


@ow.step
def stand_by(topic):
    world.note("standing by", os.getpid())
    world.wait_for(topic)
    return os.getpid()


@ow.effect
def pay(what):
    world.note("paying", what)
    world.wait_for("may pay")
    world.note("paid", what)


@ow.effect(keyed=3600)
def explode():
    world.note("exploded")
    if not world.notes("defused"):
        time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGKILL)


@ow.agent
def patient(topic):
    return stand_by(topic)


@ow.agent
def payer():
    return [pay("first"), pay("second")]


@ow.agent
def poison():
    explode()


@ow.step
async def quit_(code):
    sys.exit(code)


@ow.agent
async def quitter():
    await asyncio.gather(quit_(3), quit_(4))


if __name__ == "__main__":
    ow.Runtime(lease=float(sys.argv[1])).work(patient, payer, poison, quitter, **json.loads(sys.argv[2]))
    print(json.dumps("drained"))

"""A worker for a run that kills its process, and for runs that make one effect after another beside it."""

import asyncio
import os
import signal

import world

import onceward as ow


@ow.step
async def crash():
    # It waits for a victim, but not for long once it is a suspect and should get none.
    for _ in range(3000 if len(world.notes("victims")) < 2 else 30):
        if len(world.notes("sent")) > len(world.notes("confirmed")) + sum(world.notes("victims")):
            break
        await asyncio.sleep(0.01)
    world.note("victims", len(world.notes("sent")) - len(world.notes("confirmed")) - sum(world.notes("victims")))
    os.kill(os.getpid(), signal.SIGKILL)


@ow.effect(keyed=3600, backoff=0)
async def pay(who, number):
    world.note("sent", [who, number])
    await asyncio.sleep(0.1)
    world.note("confirmed", [who, number])


@ow.effect
def pay_blocking():
    world.note("paid")


@ow.step
async def await_payment():
    world.note("awaiting")
    while not world.notes("paid"):
        if len(world.notes("awaiting")) <= 2:
            os.kill(os.getpid(), signal.SIGKILL)
        await asyncio.sleep(0.01)


@ow.agent
async def killer():
    await crash()


@ow.agent
async def payer(who):
    for number in range(5):
        await pay(who, number)


@ow.agent
async def suspect():
    await await_payment()


@ow.agent
async def blocking_payer():
    pay_blocking()


if __name__ == "__main__":
    ow.Runtime().work(killer, payer, suspect, blocking_payer)

"""A worker for orders, each a small swarm. The bank acts once on a key, and the courier acts on every request."""

import os
import time

import world

import onceward as ow


def dawdle():
    time.sleep(0.03)


@ow.step
def price(order):
    dawdle()
    return order * 10


# Two orders share each invoice. A bank that was sent two keys for one would charge twice.
@ow.effect(keyed=3600, once=lambda invoice: str(invoice), backoff=0.05)
def charge(invoice):
    dawdle()
    world.note("charges", [invoice, ow.effect_key()])
    dawdle()
    return ow.effect_key()


def find(key, order):
    return ow.Happened(order) if order in world.notes("parcels") else ow.NotHappened()


# The timeout is longer than any freeze, as a lookup needs it to be.
@ow.effect(lookup=find, timeout=8)
def ship(order):
    world.note("parcels", order)
    dawdle()
    return order


@ow.agent
def cashier():
    return charge(ow.receive("invoice"))


@ow.agent
def courier(number, cents, receipt):
    return [cents, receipt, ship(number)]


@ow.agent
def order(number):
    world.note("begun", os.getpid())
    child = ow.spawn(cashier)
    ow.signal(child, "invoice", number // 2)
    cents, receipt = price(number), child.result()
    if number % 5 == 0:
        ow.sleep(2.1)
    ow.handoff(courier, number, cents, receipt)


ow.Runtime(lease=1.5).work(order, cashier, courier, concurrency=4)

"""A conversation that pays. `drive ID` takes one to its first reply, and `finish ID...` interrupts and ends some."""

import json
import sys

import world

import onceward as ow


@ow.step
def think(thought: str) -> str:
    ow.emit(thought)
    return thought


@ow.effect(keyed=3600, backoff=0)
def pay(chat: str, order: str) -> str:
    payment = {"chat": chat, "order": order, "key": ow.effect_key()}
    if payment not in world.notes("paid"):
        world.note("paid", payment)
    return order


@ow.effect
def tip(chat: str, order: str) -> str:
    world.note("paid", {"chat": chat, "order": order, "key": ow.effect_key()})
    return order


def work(chat: str, between=lambda: None) -> list[str]:
    calls = [
        lambda: think("first"),
        lambda: pay(chat, "a"),
        lambda: ow.map(lambda order: tip(chat, order), ["b"])[0],
        lambda: pay(chat, "c"),
        lambda: think("last"),
    ]
    return [(between(), call())[1] for call in calls] + [between()]


@ow.conversation(state=list, busy="interrupt", name="till", ignore="between")
def till(state: list, chat: str, between=lambda: None) -> list:
    """Like a model, it knows only what the state says, and so pays again unless a turn has completed."""
    if not state:
        state += work(chat, between)
    return state


def finish(rt, id, reply):
    """Answers as a person would, by looking at what has really been paid."""
    while True:
        try:
            return reply.result()
        except ow.Waiting as waiting:
            (wait,) = waiting.waits
        is_paid = any(it.items() >= wait.detail["args"].items() for it in world.notes("paid"))
        if wait.kind == "doubt":
            assert wait.name == "tip", "a keyed effect settles its own doubt"
            rt.get(id).settle(wait.id, ow.Happened("b") if is_paid else ow.NotHappened())
        else:
            assert not is_paid, "nobody need be asked about the same call"
            rt.get(id).answer(wait.id, True)


if __name__ == "__main__":
    rt, (_, command, *ids) = ow.Runtime(), sys.argv
    if command == "drive":
        print(json.dumps(rt.conversation(ids[0], till).send(ids[0]).result()))
    else:
        print(json.dumps([finish(rt, id, rt.conversation(id, till).send(id)) for id in ids]))

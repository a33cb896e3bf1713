"""An agent with steps, all three kinds of effect, a business key and a loop.

`executed` notes each function that runs, and `returned` each call that has come back to the agent.
"""

import world

import onceward as ow


def act(call, *, honours_key=False):
    world.note("executed", call)
    key = ow.effect_key()
    if not (honours_key and any(done["key"] == key for done in world.notes("done"))):
        world.note("done", {"call": call, "key": key})
    return f"did {call}"


def find(key, call):
    return ow.Happened(f"did {call}") if any(done["key"] == key for done in world.notes("done")) else ow.NotHappened()


@ow.step
def think(call):
    world.note("executed", call)
    return f"did {call}"


@ow.effect(keyed=3600, once=lambda call: call)
def charge(call):
    return act(call, honours_key=True)


@ow.effect(lookup=find, timeout=0.02)
def ship(call):
    return act(call)


@ow.effect
def email(call):
    return act(call)


def make(function, call):
    result = function(call)
    world.note("returned", call)
    return result


def turn(results: list[str]):
    number = len(results) // 4
    if number == 2:
        return ow.Done(results)
    return results + [make(function, f"{function.__name__} {number}") for function in (think, charge, ship, email)]


@ow.agent
def agent():
    return [make(think, "think first"), *ow.loop(turn, []), make(email, "email last")]


world.tell(ow.Runtime().run, "shop", agent)

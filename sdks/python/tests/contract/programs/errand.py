"""What the Python programs share: their settings, their tools and how those are declared, and telling the outcome."""

import json
import threading
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import world
from bank import look, pay, refund, wire

import onceward as ow

settings = SimpleNamespace(**json.loads(Path("errand.json").read_text()))
BUDGET = ow.Budget(usd=settings.usd) if settings.usd else None
MAX_TOKENS = 500
MODEL = ow.effect if settings.hosted == "effect" else ow.step(cost=settings.cost)
BANK = settings.bank[0], settings.bank[1:]
HOSTED_URL = f"{settings.url}/mcp"
HOSTED_BY_OPENAI = {
    "type": "mcp",
    "server_label": "bank",
    "server_url": HOSTED_URL,
    "authorization": settings.secret,
    "require_approval": "never",
}
IMAGES = {"type": "image_generation"}
OPENAI_TOOLS = [HOSTED_BY_OPENAI] if settings.hosted else [IMAGES] if settings.images else []

FUNCTIONS = [look, pay, wire, refund]
TOOLS = {
    "look": ow.step,
    "wire": ow.effect(approval=True),
    "refund": ow.effect(once=lambda order, cents: order, approval=lambda order, cents: cents >= 100),
}
if settings.mcp:
    TOOLS["transfer"] = ow.effect(once=lambda then: then)


@dataclass
class Order:
    """The framework's context. A program gives it to `choose`, `address` and `ship` in the framework's own way."""

    card: object = "card-A"
    city: str = "Rome"
    token: str = settings.secret

    def choose(self, card):
        world.note("executed", f"choose {card}")
        self.card = threading.Lock() if card == "unrecordable" else card
        return "chosen"

    def address(self, city):
        world.note("executed", f"address {city}")
        self.city = city
        return "addressed"

    def ship(self):
        world.note("executed", f"ship {self.card} {self.city}")
        return "shipped"


ORDER_TOOLS = {
    "choose": ow.step,
    "ship": ow.effect(approval=lambda context: context.card != "card-A", once=lambda context: context.city),
}


def as_agent(ask, message_type):
    """Makes a `run` for `main`. `await ask(task, messages)` gives the model's answer, and the messages up to that."""

    @ow.agent
    async def errand(task: str) -> str:
        async def turn(messages: list[message_type]):
            answer, more = await ask(task, messages)
            return ow.Done(answer) if messages else more

        return await ow.aio.loop(turn, []) if settings.loop else (await ask(task, []))[0]

    agent = errand.options(budget=BUDGET) if BUDGET else errand
    return lambda rt, id, task: rt.replay(id, agent) if settings.replay else rt.run(id, agent, task)


def main(run):
    """`run(runtime, id, task)` starts or resumes the run `id` under `BUDGET`, and returns the model's answer."""
    if settings.price:
        ow.set_price(settings.model, **settings.price)

    def outcome(id, task):
        try:
            with ow.Runtime() as runtime:
                return {"result": run(runtime, id, task)}
        except ow.Waiting as waiting:
            return {"waits": [wait.kind for wait in waiting.waits]}
        except ow.OncewardError as error:
            return {"error": error.code, "message": str(error)}
        except Exception as error:
            return {"error": type(error).__name__, "message": repr(error)}

    tell_each(outcome)


def tell_each(outcome):
    world.note("ready")
    world.wait_for("ready", settings.racers)
    for id in settings.runs:
        print(json.dumps(outcome(id, settings.task.replace("ID", id))), flush=True)

"""Agents that leave a store with something of every kind in it, for the console to show."""

import contextlib
import time
from typing import Literal

from pydantic import BaseModel, Field

import onceward as ow

done = []


@ow.step(cost=0.05, retries=1, backoff=0.01)
def think(model: str, messages: list[dict]) -> dict:
    time.sleep(0.02 * len(messages))
    ow.spend(model=model, input_tokens=1400 * len(messages), output_tokens=120)
    if len(messages) == 2:
        call = {"function": {"name": "look_up_order", "arguments": '{"order": "1042"}'}}
        return {"role": "assistant", "content": "I will check the order.", "tool_calls": [call]}
    words = "Order 1042 was charged twice on 3 March. I will refund the second charge of $125.00."
    for word in words.split():
        ow.emit(f"{word} ")
    return {"role": "assistant", "content": words}


@ow.step
def look_up_order(order: str) -> dict:
    return {"order": order, "charges": [12500, 12500]}


@ow.effect(approval=True)
def refund(order: str, cents: int, note: str) -> str:
    done.append(f"refund {cents}")
    return "re_8Xk2"


@ow.agent
def support(ticket: str) -> str:
    messages = [{"role": "system", "content": "You settle billing tickets."}, {"role": "user", "content": ticket}]
    messages.append(think("gpt-4o", messages))
    messages.append({"role": "tool", "content": str(look_up_order("1042"))})
    think("gpt-4o", messages)
    return refund("1042", 12500, ticket)


@ow.effect
def send_invoice(customer: str, cents: int) -> str:
    done.append("invoice")
    raise TimeoutError("the mail server did not reply")


@ow.agent
def billing() -> str:
    return send_invoice("Account 7731", 48000)


class Trip(BaseModel):
    city: str
    nights: int = 0
    hotels: list[str] = []


class Choice(BaseModel):
    hotel: Literal["Riverside", "Old Town"]
    rooms: int = Field(ge=1)
    breakfast: bool
    remark: str | None = Field(None, description="This is passed on to the hotel.")


@ow.step
def search(city: str, night: int) -> str:
    return f"{city} hotel {night}"


def plan(trip: Trip):
    if trip.nights == 2:
        return ow.Done([trip.city, ow.ask("choose-hotel", trip.hotels, answer=Choice).model_dump()])
    return Trip(city=trip.city, nights=trip.nights + 1, hotels=[*trip.hotels, search(trip.city, trip.nights)])


@ow.agent
def travel(city: str) -> list:
    return ow.loop(plan, Trip(city=city))


@ow.agent
def reader(topic: str) -> dict:
    return think("gpt-4o", [{"role": "user", "content": topic}])


@ow.agent
def research(topics: list[str]) -> int:
    return len([child.result() for child in [ow.spawn(reader, topic) for topic in topics]])


def payroll(cents):
    pay = ow.effect(lambda account, cents: cents, name="pay")
    return ow.agent(lambda: [pay("Account 2210", cents), ow.receive("confirmed")], name="payroll")


def attempt(rt, id, agent, *args):
    with contextlib.suppress(ow.Waiting):
        rt.run(id, agent, *args)
    return rt.get(id)


def fill(rt):
    attempt(rt, "market-survey", research.options(budget=ow.Budget(usd=5)), ["pricing", "rivals", "suppliers"])
    attempt(rt, "weekly-digest", reader.options(budget=ow.Budget(usd="0.01")), "the week's news")
    attempt(rt, "payroll-march", payroll(310_000))
    attempt(rt, "payroll-march", payroll(325_000))
    attempt(rt, "offsite", travel, "Paris")
    attempt(rt, "invoice-2291", billing)
    attempt(rt, "ticket-17", support.options(budget=ow.Budget(usd=1)), "I was charged twice for order 1042.")
    rules = [{"evidence": f"/{it}", "criteria": f"/{it}", "op": "at_least"} for it in ("units", "pallets")]
    rt.records.publish({"name": "delivery", "gate": "auto", "rules": rules})
    delivery = rt.records.declare("Deliver 100 units", contract="delivery", criteria={"units": 100, "pallets": 4})
    rt.records.progress(delivery.id, "The first lorry has left.")
    rt.records.completion(delivery.id, {"units": 92, "pallets": 4})
    return delivery.id

"""The agents whose runs are stored in this folder. They stand for a user's code, and so use only the public API.

Their names, calls and arguments are on record. If a release needs them changed, it has broken its users' runs.
"""

import asyncio
import collections
import contextlib
import dataclasses
import datetime as dt
import enum
import ipaddress
import pathlib
import uuid
from decimal import Decimal
from typing import NamedTuple
from zoneinfo import ZoneInfo

from pydantic import BaseModel, field_validator

import onceward as ow

executed = []
"""The steps and effects that have executed in this process."""

mishaps = {}
"""What goes wrong when each of these next executes: an error to raise, or a function to call."""


def execute(what):
    executed.append(what)
    mishap = mishaps.pop(what, None)
    if isinstance(mishap, BaseException):
        raise mishap
    if mishap:
        mishap()
    return what


class Declined(Exception):
    def __init__(self, code):
        super().__init__(f"declined with {code}")
        self.code = code


@ow.step
def look(topic):
    return execute(f"look {topic}")


@ow.effect(fails=Declined)
def send(text):
    return execute(f"send {text}")


@ow.effect(once=lambda order: f"order:{order}", undo=lambda result, order: execute(f"refund {order}"))
def pay(order):
    return execute(f"pay {order}")


@ow.effect(approval=True)
def wire(cents):
    return execute(f"wire {cents}")


@ow.effect(keyed=dt.timedelta(days=400_000), backoff=0.01)
def charge(cents):
    execute(f"charge {cents}")
    return ow.effect_key()


class Colour(enum.Enum):
    RED = "red"


class Point(NamedTuple):
    x: int
    y: float


@dataclasses.dataclass(frozen=True)
class Parcel:
    to: Point
    colour: Colour


class Order(BaseModel):
    total: Decimal
    note: str = "unset"
    _seen: int = 3


AWKWARD = {
    "plain": [None, True, 0, 2**53 - 1, 1.0, -0.0, 0.1, 5e-324, 1e300, "", 'é 😀 \0 \u2028 "\\', [], {}],
    "int": [2**53, -(10**40)],
    "float": [float("nan"), float("inf"), float("-inf")],
    "bytes": [b"\0\xff", bytearray(b"\x80")],
    "str": "half \ud83d",
    "collections": [(1, (2,)), {1, 2}, frozenset({3}), collections.OrderedDict(b=1, a=2)],
    "map": [{"$": "int", "v": "7"}, {1: "one", (2, 3): None}],
    "decimal": Decimal("1.10"),
    "uuid": uuid.UUID("12345678-1234-5678-1234-567812345678"),
    "date": dt.date(2024, 2, 29),
    "duration": -dt.timedelta(days=1, microseconds=1),
    "datetime": [
        dt.datetime(2024, 2, 29, 23, 59, 59, 999_999),
        dt.datetime(2024, 10, 27, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Oslo")),
        dt.datetime(2024, 1, 1, tzinfo=dt.timezone(dt.timedelta(hours=5, minutes=45), "Nepal")),
    ],
    "time": dt.time(12, 30, tzinfo=dt.timezone.utc),
    "text": [pathlib.PurePosixPath("a/b.txt"), ipaddress.ip_address("2001:db8::1")],
    "object": [Parcel(Point(1, 2.5), Colour.RED), Order(total=Decimal("9.99"))],
}


@ow.step
def echo(value):
    execute("echo")
    return value


@ow.agent
def collector(values):
    """Has awkward values as its input, as a call's arguments and as a result."""
    return echo(values), ow.receive("foreign"), ow.receive("go")


class Seats(BaseModel):
    count: int

    @field_validator("count")
    @classmethod
    def is_even(cls, count):
        if count % 2:
            raise ValueError("seats come in pairs")
        return count


@ow.agent
def booker():
    return [look("flights"), send("options"), send(f"{ow.ask('seats', answer=Seats).count} seats")]


@ow.agent
def treasurer():
    return [look("invoice"), wire(500)]


@ow.agent
def mailer(text):
    return [look("address"), send(text)]


@ow.agent
def cashier():
    return [send("receipt"), charge(250)]


@ow.agent
def listener():
    return [ow.receive("message") for _ in range(3)]


@ow.agent
def buyer(order):
    return [look("price"), pay(order)]


@ow.step
def reply(history):
    number = len(history)
    if number >= 37:
        ow.emit({"turn": number, "audio": b"\0\1"})
    execute(f"reply {number}")
    return f"Reply {number}: " + " ".join(str(number * 7919 + word**3) for word in range(12))


def converse(history: list[str]) -> list[str] | ow.Done[list[str]]:
    if len(history) == 40:
        return ow.Done([line.partition(":")[0] for line in history])
    line = reply(history)
    if len(history) == 38:
        send("summary")
        look("mood")
    return [*history, line]


@ow.agent
def chat():
    """Has a history that is long enough to be spliced and bookmarked."""
    return ow.loop(converse, [])


@ow.agent
def surveyor():
    return ow.map(lambda site: [send(site), look(site)], ["north", "east", "south", "west"], limit=1)


@ow.agent
def researcher(topic):
    return [look(topic), ow.ask("source", answer=str) if topic == "winds" else None]


@ow.agent
def planner():
    children = [ow.spawn(researcher, topic) for topic in ("tides", "winds")]
    return [child.result() for child in children]


@ow.agent
def triage():
    look("ticket")
    ow.handoff(treasurer)


@ow.step(cost=ow.Cost(usd="0.40", tokens=100))
def draft(page):
    execute(f"draft {page}")
    ow.spend(usd="0.25", tokens=60)
    return page


@ow.agent
def author():
    return [draft(page) for page in range(4)]


capped_author = author.options(budget=ow.Budget(usd=1))


@ow.agent
def scribe():
    folder = ow.workspace("desk")

    @ow.step(name="write")
    def write():
        execute("write")
        (folder / "notes").mkdir()
        (folder / "notes" / "one.txt").write_bytes(b"Once upon a time")
        (folder / "seal.bin").write_bytes(b"\xff\0")
        (folder / "latest").symlink_to("notes/one.txt")

    write()
    ow.receive("go")
    return [(folder / name).read_bytes() for name in ("latest", "seal.bin")]


@ow.step
async def fetch(page, seconds=0):
    await asyncio.sleep(seconds)
    return execute(f"fetch {page}")


@ow.agent
async def racer():
    """Has outcomes in another order than their calls, a cancelled call, and a race with a timer that is still open."""
    order = []

    async def note(page, seconds):
        order.append(await fetch(page, seconds))

    await asyncio.gather(note("slow", 0.3), note("fast", 0))
    with contextlib.suppress(asyncio.TimeoutError):
        await asyncio.wait_for(fetch("endless", 3600), 0.05)
    winner = await ow.aio.first(ow.aio.sleep(dt.datetime(2999, 1, 1, tzinfo=dt.timezone.utc)), ow.aio.receive("go"))
    return [*order, winner.position]


@ow.step
async def think(prompt):
    return execute(f"think {prompt}")


@ow.agent(name="reviser")
async def first_reviser():
    return [await think("old prompt"), await ow.aio.receive("go")]


@ow.agent
async def reviser():
    """Takes over from `first_reviser`, with a new step and a changed one."""
    return [await fetch("news"), await think("new prompt"), await ow.aio.receive("go")]


def count(total: int) -> int | ow.Done[int]:
    return ow.Done(total) if (more := ow.receive("add")) is None else total + more


@ow.agent
def counter():
    return ow.loop(count, 0)


bank = {"balance": 40}


@ow.agent
def investor():
    return ow.loop(lambda balance: ow.Done(wire(balance // 2)), 100, reconcile=lambda believed: bank["balance"])


@ow.step(retries=2, backoff=0.01, breaker=ow.Breaker("search", failures=1, cooldown=0.05))
def search(query):
    return execute(f"search {query}")


@ow.step
def parse(page):
    return execute(f"parse {page}")


def trade(state: int) -> ow.Done[str]:
    look("quote")
    ow.sleep(0.05)
    try:
        return ow.Done(send("trade"))
    except ow.Stale:
        return ow.Done("stale")


@ow.agent
def survivor():
    """Has met each sort of trouble, and must meet it again on a replay."""
    met = [search("maps"), ow.loop(trade, 0, max_age=0.01)]
    try:
        parse("garbage")
    except Declined as error:
        met.append(error.code)
    try:
        send("spam")
    except Declined as error:
        met.append(error.code)
    try:
        ow.ask("anybody", timeout=0.01)
    except ow.Expired:
        met.append("expired")
    met.append(ow.first(lambda: ow.receive("never"), lambda: ow.sleep(0.05)).position)
    return [*met, ow.receive("go")]


@ow.agent(ignore="wallet")
def payer(to, wei, wallet):
    return wallet.send(to, value=wei).nonce


def graph(rt):
    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.types import interrupt

    from onceward.langgraph import OncewardSaver, durable

    def support(state):
        return {"messages": [("ai", look("account")), ("ai", send(interrupt("What shall I say?")))]}

    builder = StateGraph(MessagesState).add_node(support).add_edge(START, "support")
    return durable(builder.compile(checkpointer=OncewardSaver(rt)))


THREAD = {"configurable": {"thread_id": "thread"}}

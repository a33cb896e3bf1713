"""A call may not change data that it was given under `ignore=`, and a client may change its own insides."""

import asyncio
import functools
import threading
import time
from dataclasses import dataclass, field
from types import SimpleNamespace
from unittest import mock

import httpx
import pydantic
import pytest
import requests

import onceward as ow
from stage import Fuse, interrupted, waits_of


@dataclass
class Tally:
    tokens: int = 0

    def add(self, tokens):
        self.tokens += tokens


class Notes(pydantic.BaseModel):
    lines: list[str] = []


@dataclass
class Kit:
    lock: object = field(default_factory=threading.Lock)
    found: list[str] = field(default_factory=list)


class Box:
    def __init__(self):
        self.item = None


CHANGES = {
    "list": (list, lambda it: it.append(1)),
    "dict": (dict, lambda it: it.update(a=None)),
    "set": (set, lambda it: it.add("a")),
    "nested": (lambda: {"a": [Tally()]}, lambda it: it["a"][0].add(1)),
    "dataclass": (Tally, lambda it: it.add(700)),
    "model": (Notes, lambda it: it.lines.append("a")),
    "beside a client": (Kit, lambda it: it.found.append("a")),
    "plain object": (Box, lambda it: setattr(it, "item", 0)),
    "namespace": (lambda: SimpleNamespace(count=1), lambda it: delattr(it, "count")),
}


@pytest.mark.parametrize("kind", CHANGES)
def test_a_step_that_changes_ignored_data_is_refused_and_goes_on_once_it_is_mended(rt, kind):
    make, change = CHANGES[kind]

    def agent_with(function):
        def agent():
            try:
                return ow.step(name="work", ignore="data")(function)(make())
            except Exception:
                return "caught"

        return ow.agent(agent)

    with pytest.raises(ow.Invalid, match=r"data.*under ignore=, changed while work ran.*return the new value"):
        rt.run("r", agent_with(lambda data: change(data)))
    assert rt.run("r", agent_with(lambda data: "mended")) == "mended"


class Chat:
    def __init__(self):
        self.messages, self.client = [], httpx.MockTransport(None)

    @ow.step(ignore="self")
    def say(self, text):
        self.messages.append(text)
        return len(self.messages)


class Basket:
    def __init__(self):
        self._cents = 0

    @ow.step(ignore="self")
    async def add(self, cents):
        self._cents += cents

    @property
    def total(self):
        return self._cents


def test_a_step_may_not_change_what_the_next_step_reads_from_self(rt):
    with pytest.raises(ow.Invalid, match=r"self\.messages"):
        rt.run("r", ow.agent(name="a")(lambda: Chat().say("hello")))


def test_a_step_may_not_change_a_private_attribute_that_the_agent_reads(rt):
    @ow.agent
    async def shop():
        await (basket := Basket()).add(5)
        return basket.total

    with pytest.raises(ow.Invalid, match=r"self\._cents"):
        rt.run("r", shop)


def test_an_effect_that_changes_ignored_data_stops_the_run_and_is_not_made_again(rt):
    paid = []

    @ow.effect(ignore="receipts")
    def pay(receipts):
        paid.append(1)
        receipts.append("paid")
        return "receipt-7"

    agent = ow.agent(name="a")(lambda: pay([]))
    with pytest.raises(ow.Invalid, match=r"receipts, which is under ignore="):
        rt.run("r", agent)
    # A supervisor that starts the same program again must not get past it.
    (doubt,) = waits_of(rt, "r", agent)
    assert "receipt-7" in str(doubt.detail)
    rt.get("r").settle(doubt.id, ow.Happened("receipt-7"))
    assert (rt.run("r", agent), paid) == ("receipt-7", [1])


class Api:
    """A client as people write one."""

    def __init__(self):
        self.calls, self.sent, self.cache, self.session, self.account = 0, [], {}, None, None
        self._lock, self._seen = threading.Lock(), {}

    @functools.cached_property
    def region(self):
        return "eu"

    def get(self, path):
        with self._lock:
            self.calls += 1
            self.sent.append(path)
            self.session = self.session or requests.Session()
            if self.account is None:
                self.account = f"account in {self.region}"
            self._seen[path] = self._seen.get(path, 0) + 1
            return self.cache.setdefault(path, "page")

    @ow.step(ignore="self")
    def fetch(self, path):
        return self.get(path)


@dataclass
class FakeApi:
    sent: list[str] = field(default_factory=list)

    def get(self, path):
        self.sent.append(path)


def with_cookies():
    reply = httpx.MockTransport(lambda request: httpx.Response(200, headers={"Set-Cookie": "a=b"}))
    return httpx.Client(transport=reply, base_url="http://127.0.0.1")


@pytest.mark.parametrize("make", [Api, FakeApi, mock.MagicMock, with_cookies])
def test_a_client_may_change_its_own_insides(rt, make):
    fuse = Fuse()

    @ow.step(ignore="client")
    def fetch(client, path):
        client.get(path)
        return path

    @ow.agent(ignore="client")
    def agent(client):
        return [fetch(client, "/a"), fuse(), fetch(client, "/b")]

    interrupted(rt, "r", agent, make())
    assert rt.run("r", agent, make()) == ["/a", None, "/b"]


def test_a_client_whose_methods_are_steps_may_change_its_own_insides(rt):
    api = Api()
    assert rt.run("r", ow.agent(name="a")(lambda: [api.fetch("/a"), api.fetch("/b")])) == ["page", "page"]
    assert api.calls == 2


def test_ignored_data_may_be_read_by_calls_at_once_and_changed_between_them(rt):
    @ow.step(ignore="table")
    async def price(item, table):
        await asyncio.sleep(0)
        return table[item][0]

    @ow.agent
    async def agent():
        table = {"tea": [3], "none": [float("nan")], "lock": threading.Lock()}
        table["itself"] = table
        before = await asyncio.gather(price("tea", table), price("tea", table))
        table["tea"] = [4]
        return [*before, await price("tea", table)]

    assert rt.run("r", agent) == [3, 3, 4]


class Survey:
    def __init__(self):
        self.answers, self.count, self.first = {}, 0, asyncio.Event()

    @ow.step(ignore="self")
    async def read(self, number):
        if number:
            await self.first.wait()
        return number * 10

    async def note(self, number):
        self.answers[number] = await self.read(number)
        self.count += 1
        self.first.set()


def test_the_agents_tasks_may_store_results_in_self_while_other_steps_run(rt):
    @ow.agent
    async def agent():
        survey = Survey()
        await asyncio.gather(survey.note(1), survey.note(0))
        return survey.answers, survey.count

    assert rt.run("r", agent) == ({0: 0, 1: 10}, 2)


@dataclass
class Kept:
    lock: object = field(default_factory=threading.Lock)
    page_cache: dict[str, str] = field(default_factory=dict)


def test_a_call_may_fill_what_is_named_as_a_cache(rt):
    @ow.step(ignore=["cache", "kept"])
    def fetch(path, cache, kept):
        return cache.setdefault(path, "a") + kept.page_cache.setdefault(path, "b")

    assert rt.run("r", ow.agent(name="a")(lambda: fetch("/", {}, Kept()))) == "ab"


@dataclass(slots=True)
class Slotted:
    count: int = 0


TABLE_CHANGES = {
    "field": lambda it: it["0"][0].add(1),
    "slot": lambda it: setattr(it["9"][1], "count", 1),
    "list in a model": lambda it: it["5"][2].lines.append("a"),
    "bytes": lambda it: it["5"][3].append(1),
    "key": lambda it: it.update(last=it.pop("99")),
    "moved item": lambda it: it["1"].append(it["2"].pop(0)),
}


@pytest.mark.parametrize("kind", TABLE_CHANGES)
def test_a_change_deep_in_a_large_table_is_noticed_after_calls_that_only_read_it(rt, kind):
    work, done = ow.step(name="work", ignore=["table", "use"])(lambda table, use: use(table)), []

    @ow.agent
    def agent():
        table = {str(n): [Tally(), Slotted(), Notes(), bytearray()] for n in range(100)}
        done.append(work(table, len))
        table["50"].append(1)
        done.append(work(table, len))
        work(table, TABLE_CHANGES[kind])

    with pytest.raises(ow.Invalid, match="table, which is under ignore="):
        rt.run("r", agent)
    assert done == [100, 100]


def test_a_large_table_is_not_copied_again_for_each_call(rt):
    table, seconds = [Notes(lines=[str(n)]) for n in range(5000)], []
    read = ow.step(name="read", ignore="table")(lambda table, n: table[n].lines)

    @ow.agent
    def agent():
        for n in range(4):
            began = time.thread_time()
            read(table, n)
            seconds.append(time.thread_time() - began)

    rt.run("r", agent)
    assert min(seconds) < seconds[0] / 4

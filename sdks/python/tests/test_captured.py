"""Recorded code may not change the agent's variables, as a replay would skip the change."""

import argparse
import asyncio
import functools
import gc
import http
import io
import itertools
import sys
import threading
import weakref
from dataclasses import dataclass, field

import pytest

import onceward as ow
from models import Model, Say, in_turn
from onceward._captured import watch
from stage import eventually, waits_of

LOG = []


@ow.step
def double(number):
    return 2 * number


@ow.step
async def later(number):
    await asyncio.sleep(0)
    return number


def note(where, what):
    where.append(what)


@dataclass
class Tally:
    total: int = 0
    rows: list = field(default_factory=list)

    def count(self, number):
        self.total += double(number)


class Client:
    def __init__(self):
        self.requests, self._last = 0, 0

    def get(self):
        self.requests += 1
        self._last = self._last + 1


def once(change):
    def turn(is_done):
        if is_done:
            return ow.Done(None)
        change(1)
        return True

    return turn


RECORDED = {
    "an item of": lambda change: ow.map(change, [1]),
    "a turn of": lambda change: ow.loop(once(change), False),
    "a branch of": lambda change: ow.first(lambda: change(1)),
    "inner": lambda change: ow.step(name="inner")(change)(1),
}


def changes():
    items, seen, history, tally, rows, total, last = [], set(), ow.History(), Tally(), [{"n": 0}], 0, None
    numbers, text, state, sent = itertools.count(), io.StringIO(), http.HTTPStatus.CONTINUE, {}
    tools = {"send": lambda number: sent.update({number: True})}

    def finish(number):
        nonlocal state
        state = http.HTTPStatus.OK

    def add(number):
        nonlocal total
        total += number

    def remember(number):
        nonlocal last
        last = {"n": number}

    def mark(number):
        for row in rows:
            row["n"] = number

    return {
        "items": lambda number: items.append(number),
        "seen": lambda number: seen.add(number),
        "history": lambda number: note(history, number),
        "tally": lambda number: tally.count(number),
        "self": tally.count,
        "rows": mark,
        "total": lambda number: add(number),
        "last": remember,
        "numbers": lambda number: next(numbers),
        "text": lambda number: print(number, file=text),
        "state": finish,
        "sent": lambda number: tools["send"](number),
        "kept": lambda number, kept=items: kept.append(number),
        "where": functools.partial(note, items),
    }


@pytest.mark.parametrize("what", RECORDED)
def test_a_change_is_refused_each_time_that_the_run_is_tried(rt, what):
    @ow.agent
    def agent(variable):
        RECORDED[what](changes()[variable])
        return Tally().total

    for variable in [*changes(), *changes()]:
        with pytest.raises(ow.Invalid, match=f"^{what}.* changed {variable}(.total)?, which it has from outside"):
            rt.run(variable, agent, variable)


def test_async_items_and_coroutines_in_a_race_are_watched(rt):
    async def collect(results):
        results.append(await later(1))

    @ow.agent
    async def agent(way):
        results = []

        async def replace():
            nonlocal results
            results = [await later(1)]

        @ow.step
        async def keep(number):
            note(results, number)

        if way == "gather":
            await asyncio.gather(keep(1), keep(2))
        if way == "map":
            await ow.aio.map(lambda _: collect(results), [1, 2])
        if way in ("argument", "nonlocal"):
            await ow.aio.first(collect(results) if way == "argument" else replace())

    # Before Python 3.11 a coroutine does not show its cells.
    for way in ("gather", "map", "argument", "nonlocal")[: 4 if sys.version_info >= (3, 11) else 3]:
        with pytest.raises(ow.Invalid, match="changed results"):
            rt.run(way, agent, way)


def test_a_method_that_a_turn_reaches_by_getattr_counts_as_the_agents_code(rt):
    class Mailer:
        def __init__(self):
            self.sent, self.cache = set(), {}

        def look(self):
            return self.cache.setdefault("a", 1)

        def mail(self):
            if "Ada" not in self.sent:
                self.sent.add("Ada")

        def turn(self, tool):
            return ow.Done(getattr(self, tool)())

    @ow.agent
    def agent(tool):
        return ow.loop(Mailer().turn, tool)

    assert rt.run("look", agent, "look") == 1
    with pytest.raises(ow.Invalid, match=r"changed self\.sent"):
        rt.run("mail", agent, "mail")


def test_odd_functions_are_watched_without_an_error_and_nothing_is_kept_alive(rt):
    @dataclass
    class Scale:
        by: int

        def __call__(self, number):
            return self.by * number

    class Proxy:
        def __getattr__(self, name):
            return self

        def __call__(self, *numbers):
            return sum(numbers)

    made = []

    @ow.agent
    def agent():
        scale, add, evaluated = Scale(2), functools.partial(Proxy(), 1), eval("lambda it: it + 1", {})
        made.append(weakref.ref(scale))
        return ow.map(scale, [1], name="scale") + ow.map(lambda it: scale(add(evaluated(it))), [1])

    assert rt.run("r", agent) == [2, 6]
    eventually(lambda: gc.collect() >= 0 and made[0]() is None)


def test_mended_code_goes_on_without_repeating_an_effect(rt):
    paid = []

    @ow.effect
    def pay(cents):
        paid.append(cents)
        return cents

    def payer(is_mended):
        @ow.agent(name="payer")
        def agent():
            receipts = []
            returned = ow.map(lambda it: pay(it) if is_mended else receipts.append(pay(it)), [1, 2], limit=1)
            ow.ask("go", answer=bool)
            return receipts or returned

        return agent

    with pytest.raises(ow.Invalid, match="use the map's results"):
        rt.run("r", payer(False))
    rt.get("r").answer(waits_of(rt, "r", mended := payer(True))[0].id, True)
    assert (rt.run("r", mended), paid) == ([1, 2], [1, 2])


def test_an_effect_that_made_a_change_is_not_made_again(rt):
    @ow.agent
    def agent():
        receipts = []

        @ow.effect
        def pay():
            receipts.append(paid.append(1))

        pay()

    paid = []
    with pytest.raises(ow.Invalid, match="pay changed receipts"):
        rt.run("r", agent)
    assert ([it.kind for it in waits_of(rt, "r", agent)], paid) == (["doubt"], [1])


def test_a_turn_may_not_change_what_its_agent_reads_of_an_ignored_self(rt):
    class Bot:
        def __init__(self):
            self.said = []

        def turn(self, count):
            self.said.append(count)
            return ow.Done(count)

        @ow.agent(ignore="self")
        def chat(self):
            ow.loop(self.turn, 0)
            return self.said

    with pytest.raises(ow.Invalid, match="a turn of turn changed self"):
        rt.run("r", Bot().chat)


@pytest.mark.parametrize("what", RECORDED)
def test_the_variables_of_the_process_and_clients_and_caches_may_change(rt, what):
    calls, count = [], 0

    @ow.agent
    def agent():
        log, cache, client, lock, session = LOG, {}, Client(), threading.Lock(), None

        ow.map(lambda _: log.append(0), [1], name="early")
        LOG.append(late := [])

        @ow.step
        def fetch():
            client.get()

        def change(number):
            nonlocal count, session
            count += 1
            with lock:
                session = session or Client()
            calls.append(number)
            log.append(number)
            ow.step(name="late")(lambda: late.append(1))()
            cache[number] = fetch()

        RECORDED[what](change)

    rt.run("r", agent)
    assert (calls, count) == ([1], 1)


def test_what_the_process_keeps_in_a_librarys_object_or_behind_a_method_may_change(rt):
    options, noted = argparse.Namespace(counts={}), []
    report = noted.append

    @ow.agent
    def agent():
        counts, tell = options.counts, report
        ow.map(lambda it: tell(counts.update({it: 1})), [1])

    rt.run("r", agent)
    assert (options.counts, noted) == ({1: 1}, [None])


def test_the_agent_may_change_its_variables_while_a_step_reads_them(rt):
    @ow.agent
    async def agent():
        results, begun, stored = {}, asyncio.Event(), asyncio.Event()

        @ow.step
        async def read():
            begun.set()
            await stored.wait()
            reply = {}
            reply["count"] = len(results)
            return reply["count"]

        reading = asyncio.ensure_future(read())
        await begun.wait()
        results["a"] = await later(1)
        stored.set()
        return await reading

    assert rt.run("r", agent) == 1


@pytest.mark.parametrize(("count", "is_plain"), [(1000, False), (30_000, True)])
def test_a_late_change_to_a_table_is_refused_before_its_turn_is_recorded(rt, count, is_plain):
    @ow.agent
    def agent():
        rows = [{"n": n} for n in range(count)]

        def plainly(at):
            if at == 2:
                rows[at]["n"] += 1
            return at + 1 if at < 4 else ow.Done(None)

        def by_another_name(at):
            row = rows[at]
            row["n"] += at == 2
            return at + 1 if at < 4 else ow.Done(None)

        ow.loop(plainly if is_plain else by_another_name, 0, name="turn")

    for _ in range(2):
        with pytest.raises(ow.Invalid, match="changed rows"):
            rt.run("r", agent)
        assert rt.get("r").state() == 2


def test_a_large_table_that_is_only_read_is_not_compared_for_each_item(rt, monkeypatch):
    compared, plain = [], watch.IgnoredData.changes
    monkeypatch.setattr(watch.IgnoredData, "changes", lambda self: compared.append(1) or plain(self))

    @ow.agent
    def agent():
        tree = {a: {b: list(range(50)) for b in range(50)} for a in range(50)}
        return sum(ow.map(lambda at: tree[at][at][at], range(50)))

    assert rt.run("r", agent) == sum(range(50))
    assert 0 < len(compared) < 15


def with_pydantic_ai(url, tool):
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    from onceward.pydantic_ai import OncewardDurability

    model = OpenAIChatModel("gpt-4o", provider=OpenAIProvider(base_url=url, api_key="none"))
    return Agent(model, name="a", tools=[tool], capabilities=[OncewardDurability()]).run("Go")


def with_openai_agents(url, tool):
    import agents
    from agents.testing import ScriptedModel, assistant_message, function_call

    from onceward.openai_agents import durable

    agents.set_tracing_disabled(True)
    model = ScriptedModel([[function_call("find", {"word": "x"}, call_id="c")], [assistant_message("Done.")]])
    return durable(agents.Agent("a", model=model, tools=[agents.function_tool(tool)])).run("Go")


def with_anthropic(url, tool):
    import anthropic

    from onceward.anthropic import durable

    async def twin(word: str) -> str:
        return tool(word)

    client = durable(anthropic.AsyncAnthropic(base_url=url.removesuffix("/v1"), api_key="none"))
    return client.beta.messages.tool_runner(
        model="claude-haiku-4-5",
        max_tokens=50,
        messages=[{"role": "user", "content": "Go"}],
        tools=[anthropic.beta_async_tool(twin, name="find")],
    ).until_done()


@pytest.mark.parametrize("run", [with_pydantic_ai, with_openai_agents, with_anthropic])
def test_a_tool_may_not_change_the_variables_of_the_agent_that_defined_it(rt, run):
    @ow.agent
    async def agent():
        found = []

        def find(word: str) -> str:
            note(found, word)
            return "found"

        await run(model.url, find)
        return found

    script = in_turn(Say("", [("find", {"word": "x"})]), Say("Done."))
    with Model(script) as model, pytest.raises(ow.Invalid, match=r"find changed found.*framework's context"):
        rt.run("r", agent)


def test_in_a_graph_the_variables_of_a_node_are_the_runs(rt):
    from langgraph.graph import START, MessagesState, StateGraph

    from onceward.langgraph import OncewardSaver, durable

    calls = []

    def node(state):
        results, same = [], calls
        ow.map(lambda it: calls.append(same.append(it)), [1])
        ow.map(lambda it: results.append(double(it)), [1])

    graph = StateGraph(MessagesState).add_node(node).add_edge(START, "node").compile(checkpointer=OncewardSaver(rt))
    with pytest.raises(ow.Invalid, match="changed results"):
        durable(graph).invoke({"messages": []}, {"configurable": {"thread_id": "t"}})
    assert calls == [1, None]

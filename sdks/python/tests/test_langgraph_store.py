"""LangGraph's store, beside LangGraph's own and in durable graphs.

`MEMORY_TESTS=all` compares the two on every kind of store, and kills a graph at each of its commits.
"""

import asyncio
import datetime as dt
import itertools
import operator
import os
import random
import uuid
from typing import Annotated, TypedDict

import pytest
import zstandard
from langchain_core.embeddings import Embeddings
from langchain_core.messages import AIMessage
from langgraph.config import get_store
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.store.base import GetOp, InvalidNamespaceError, PutOp, SearchOp
from langgraph.store.memory import InMemoryStore
from langgraph.types import Command, Send, interrupt

import onceward as ow
from onceward._memory import Direct
from onceward._modes import BLOCKING, complete
from onceward.langgraph import OncewardSaver, durable
from onceward.langgraph._searching import Index
from onceward.langgraph._store import OncewardStore
from stage import Stage

IS_LONG = os.environ.get("MEMORY_TESTS") == "all"
THREAD = {"configurable": {"thread_id": "t"}}


class Model(Embeddings):
    """It embeds a query otherwise than a document, as many models do."""

    def __init__(self):
        self.documents = []

    def embed_documents(self, texts):
        self.documents += texts
        return [self.embed_query(f"document {text}") for text in texts]

    def embed_query(self, text):
        numbers = random.Random(text)
        return [numbers.uniform(-1, 1) for _ in range(8)]


def seen(items):
    return [(it.namespace, it.key, it.value) for it in items]


FILTERS = [None, {"n": 2}, {"n": {"$gt": 1, "$lte": 3}}, {"n": {"$gte": 2, "$lt": 4}}, {"n": {"$ne": 2}}]
FILTERS += [{"in": {"n": {"$eq": 1}}}, {"tags": ["a", 1]}, {"missing": None}, {"n": 1, "tags": ["a", 0]}]


@pytest.mark.parametrize("anywhere", ["sqlite", "postgres", "server"] if IS_LONG else ["sqlite"], indirect=True)
def test_it_answers_as_langgraphs_own_store_does(anywhere):
    dice, index = random.Random(7), {"dims": 8, "embed": Model(), "fields": ["text", "more[*]"]}
    ours, theirs, compared = OncewardStore(anywhere, index=index), InMemoryStore(index=index), set()

    def labels(least, choices=("a", "ab", "é")):
        return tuple(dice.choice(choices) for _ in range(dice.randint(least, 3)))

    def both(method, *args, **kwargs):
        # Theirs goes on listing a namespace that is empty, even one that has only been read.
        for empty in [it for it, items in theirs._data.items() if not items]:
            del theirs._data[empty]
        call = getattr(ours, dice.choice(["", "a"]) + method)(*args, **kwargs)
        return asyncio.run(call) if asyncio.iscoroutine(call) else call, getattr(theirs, method)(*args, **kwargs)

    for turn in range(40):
        namespace, key, n = labels(1), dice.choice("xy"), dice.randrange(5)
        value = {"n": n, "in": {"n": n % 2}, "tags": ["a", n % 2], "text": f"t{turn}", "more": [f"m{turn}", f"n{turn}"]}
        # Theirs keeps the vectors of an item's earlier value.
        theirs.delete(namespace, key)
        both("put", namespace, key, value, dice.choice([None, None, False, ["more[0]"]]))
        both("delete", labels(1), key)
        mine, expected = both("get", labels(1), key)
        assert seen(filter(None, [mine])) == seen(filter(None, [expected]))

        prefix, filter_ = labels(0)[:2], dice.choice(FILTERS)
        mine, expected = both("search", prefix, filter=filter_, limit=100)
        assert seen(mine) == seen(sorted(expected, key=lambda it: it.updated_at, reverse=True))
        assert ours.search(prefix, filter=filter_, limit=2, offset=1) == mine[1:3]
        mine, expected = both("search", prefix, filter=filter_, query=f"q{turn}", limit=100)
        assert [it.score for it in mine] == pytest.approx([it.score for it in expected], abs=1e-6)
        assert seen(it for it in mine if it.score) == seen(it for it in expected if it.score)
        compared.update(it.score is None for it in mine)

        asked = {it: labels(0, ["a", "ab", "*"])[:2] for it in ("prefix", "suffix")}
        asked |= {"max_depth": dice.choice([None, 1, 2]), "limit": dice.choice([2, 100]), "offset": dice.randrange(2)}
        assert operator.eq(*both("list_namespaces", **asked)), asked
    assert compared == {True, False} and len(ours.list_namespaces()) > 10
    assert len(set(index["embed"].documents)) * 2 >= len(index["embed"].documents), "each store embeds a text once"


def test_a_batch_reads_before_it_writes_and_an_item_keeps_its_first_time(rt):
    store, start = OncewardStore(rt), dt.datetime.now(dt.timezone.utc)
    store.put(("a",), "k", {"n": 1})
    ops = [PutOp(("a",), "k", {"n": 2}), GetOp(("a",), "k"), PutOp(("a",), "k", {"on": start.date()}), SearchOp(())]
    _, first, _, (found,) = store.batch(ops)
    last = store.get(("a",), "k")
    assert (first.value, found.value, last.value) == ({"n": 1}, {"n": 1}, {"on": start.date()})
    assert start <= first.created_at == first.updated_at == last.created_at < last.updated_at
    assert store.search(("a",), filter={"n": {"$gt": 0}}) == []


@pytest.mark.parametrize(
    ("attempt", "error", "why"),
    [
        (lambda it: it.put(("a",), "k", {}, ttl=5), NotImplementedError, "TTL"),
        (lambda it: it.batch([PutOp(("a",), "j", {}), PutOp(("a",), "k", {}, ttl=5)]), NotImplementedError, "TTL"),
        (lambda it: it.batch([PutOp(("a.b",), "k", {})]), InvalidNamespaceError, "periods"),
        (lambda it: it.put(("a",), "k", "text"), ow.Invalid, "must be a dict"),
        (lambda it: it.put(("a",), "k", {}, index="text"), ow.Invalid, "list of fields"),
        (lambda it: it.put(("a",), "k", {"on": dt.date.min}), ow.Invalid, "must be JSON"),
        (lambda it: it.put(("a",), "", {}), ow.Invalid, "key is empty"),
        (lambda it: it.put(("a",) * 16, "k", {}), ow.Invalid, "parts"),
        (lambda it: it.search((), filter={"n": {"$near": 1}}), ow.Invalid, "cannot use"),
        (lambda it: it.search((), filter={"on": {"$gt": "2026-01-01"}}), ow.Invalid, "compares numbers"),
        (lambda it: it.search((), limit=-1), ow.Invalid, "limit"),
        (lambda it: it.erase((), reason="asked"), ow.Invalid, "at least one label"),
        (lambda it: it.erase("users", reason="asked"), ow.Invalid, "takes a tuple"),
    ],
)
def test_bad_input_is_refused_and_stores_nothing(rt, attempt, error, why):
    store = OncewardStore(rt, index={"embed": Model()})
    with pytest.raises(error, match=why):
        attempt(store)
    assert store.search(()) == [] == store.list_namespaces()


def test_a_search_refuses_bad_vectors_and_too_many_items(rt):
    OncewardStore(rt).put(("a",), "k", {})
    for vector in ([], ["1"], [float("nan")], 1.0):
        with pytest.raises(ow.Invalid, match="a list of numbers"):
            OncewardStore(rt, index={"embed": lambda _, it=vector: [it]}).search((), query="q")
    with pytest.raises(ow.Invalid, match="one length"):
        OncewardStore(rt, index={"embed": lambda texts: [[1] * len(texts[0])]}).search((), query="q")
    with pytest.raises(ow.Invalid, match="at most 10000 items"):
        complete(Index({"embed": (model := Model())}).scores(BLOCKING, "q", [["text"]] * 10_001))
    assert model.documents == []


class State(TypedDict):
    seen: Annotated[list, operator.add]


def graph_of(rt, node, store=None, fan_out=None):
    builder = StateGraph(State).add_node("node", node)
    builder.add_conditional_edges(START, lambda _: [Send("node", it) for it in fan_out or [0]])
    return durable(builder.compile(checkpointer=OncewardSaver(rt), store=store or OncewardStore(rt)))


def test_a_resumed_node_reads_what_it_read_before_and_does_not_write_again(anywhere):
    def visit(name):
        store = get_store()
        before = store.get(("users", name), "visits").value["n"], len(store.search(("users", name)))
        store.put(("users", name), "visits", {"n": before[0] + 1})
        store.delete(("users", name), "old")
        interrupt("Go on?")
        store.put(("users", name, "log"), "last", {"before": before})
        return {"seen": [[*before, store.get(("users", name), "visits").value["n"]]]}

    store, graph = OncewardStore(anywhere), graph_of(anywhere, visit, fan_out=["ada", "bo"])
    store.put(("users", "ada"), "visits", {"n": 1}), store.put(("users", "bo"), "visits", {"n": 5})
    asked = graph.invoke({"seen": []}, THREAD)["__interrupt__"]
    assert [it.value["n"] for it in store.search(("users",))] in ([2, 6], [6, 2])
    store.put(("users", "ada"), "visits", {"n": 50}), store.put(("users", "ada"), "old", {})
    assert graph.invoke(Command(resume={it.id: True for it in asked}), THREAD)["seen"] == [[1, 1, 50], [5, 1, 6]]
    assert store.get(("users", "ada"), "old") and store.get(("users", "bo", "log"), "last").value == {"before": (5, 1)}


def test_an_async_node_may_use_the_store_from_several_tasks(rt):
    async def visit(_):
        store = get_store()
        await asyncio.gather(*(store.aput(("notes", it), "k", {"text": it}) for it in "abc"))
        found = await store.asearch(("notes",), query="document b", limit=1)
        interrupt("Go on?")
        return {"seen": [found[0].value["text"], len(await store.alist_namespaces())]}

    graph = graph_of(rt, visit, store := OncewardStore(rt, index={"embed": Model(), "fields": ["text"]}))
    asyncio.run(graph.ainvoke({"seen": []}, THREAD))
    store.delete(("notes", "b"), "k")
    assert asyncio.run(graph.ainvoke(Command(resume=True), THREAD))["seen"] == ["b", 2]


@pytest.mark.parametrize("is_recorded", [True, False])
def test_a_random_key_is_never_written_twice(rt, is_recorded):
    def note(_):
        get_store().put(("notes",), str(ow.uuid() if is_recorded else uuid.uuid4()), {})
        return {"seen": [interrupt("Go on?")]}

    graph = graph_of(rt, note)
    graph.invoke({"seen": []}, THREAD)
    if is_recorded:
        assert graph.invoke(Command(resume=True), THREAD)["seen"] == [True]
    else:
        with pytest.raises(ow.Waiting, match="diverged"):
            graph.invoke(Command(resume=True), THREAD)
    assert len(OncewardStore(rt).search(())) == 1


@pytest.mark.parametrize("declared", [ow.effect, None, ow.step])
def test_a_tool_writes_unless_it_is_a_step(rt, declared):
    def remember(text: str) -> str:
        """Saves a note."""
        get_store().put(("notes",), "k", {"text": text})
        return get_store().get(("notes",), "k").value["text"]

    builder = StateGraph(MessagesState).add_node("tools", durable(ToolNode([remember]), tools={"remember": declared}))
    store, call = OncewardStore(rt), {"id": "1", "name": "remember", "args": {"text": "tea"}}
    graph = durable(builder.add_edge(START, "tools").compile(checkpointer=OncewardSaver(rt), store=store))
    if declared is ow.step:
        with pytest.raises(ow.Invalid, match="remember may be repeated"):
            graph.invoke({"messages": [AIMessage("", tool_calls=[call])]}, THREAD)
    else:
        assert graph.invoke({"messages": [AIMessage("", tool_calls=[call])]}, THREAD)["messages"][-1].text == "tea"
    assert store.erase(("notes",), reason="asked") == ([] if declared is ow.step else ["t"])


def test_a_store_of_another_ledger_is_refused(stage, rt):
    def note(_):
        get_store().put(("notes",), "k", {})

    with ow.Runtime(stage.folder / "other.db") as other, ow.Runtime(stage.store) as same:
        with pytest.raises(ow.Invalid, match="another ledger"):
            graph_of(rt, note, OncewardStore(other)).invoke({"seen": []}, THREAD)
        graph_of(rt, note, OncewardStore(same)).invoke(None, THREAD)
    assert OncewardStore(rt).list_namespaces() == [("notes",)]


CRASHING = """
    from langgraph.graph import START, StateGraph
    from onceward.langgraph import OncewardSaver, durable
    from onceward.langgraph._store import OncewardStore

    def visit(state, *, store):
        old = store.get(("users", "ada"), "visits")
        store.put(("users", "ada"), "visits", {"n": old.value["n"] + 1 if old else 1})

    rt = ow.Runtime(lease=0.3)
    builder = StateGraph(dict).add_node(visit).add_edge(START, "visit")
    graph = durable(builder.compile(checkpointer=OncewardSaver(rt), store=OncewardStore(rt)))
    thread = {"configurable": {"thread_id": "t"}}
    world.tell(graph.invoke, None if graph.get_state(thread).created_at else {"n": 1}, thread)
"""


def test_a_kill_at_any_commit_leaves_one_item_that_can_be_found(tmp_path):
    for commit in itertools.count(1) if IS_LONG else [12]:
        (folder := tmp_path / str(commit)).mkdir()
        with Stage(folder) as stage, ow.Runtime(stage.store) as rt:
            if stage.run(CRASHING, ONCEWARD_CRASH=f"after:{commit}") is not None:
                assert commit > 12
                break
            assert "result" in stage.run(CRASHING)
            assert seen(OncewardStore(rt).search(())) == [(("users", "ada"), "visits", {"n": 1})]


def test_erasing_leaves_neither_a_customers_items_nor_their_name(stage):
    name, key, value, other = traces = [os.urandom(4).hex() for _ in range(4)]

    def found():
        """A payload's first bit says whether it is compressed."""
        cells = [bytes.fromhex(it) for (it,) in stage.sql("SELECT payload FROM entries WHERE length(payload) > 0")]
        payloads = b"".join(zstandard.decompress(it[1:]) if it[0] & 1 else it for it in cells)
        return [it for it in traces if it.encode() in payloads]

    with ow.Runtime(stage.store) as rt:
        store = OncewardStore(rt)
        store.put(("users", name, "notes"), key, {"text": value}), store.put((name, "files"), key, {})
        store.put(("users", other), "k", {})
        assert found() == traces
        for id, node in {
            "reader": lambda _: {"seen": [get_store().search(("users", name))[0].key]},
            "bystander": lambda _: get_store().put(("users", other), "k", {}),
        }.items():
            graph_of(rt, node).invoke({"seen": []}, {"configurable": {"thread_id": id}})
        graph_of(rt, lambda _: {"seen": get_store().list_namespaces()}).invoke({"seen": []}, THREAD)

        assert store.erase(("users", name), reason="asked") == ["reader", "t"]
        assert asyncio.run(store.aerase((name, "files"), reason="asked")) == ["t"]
        rt.get("reader").cancel(), rt.get("t").cancel()
        stage.cli("erase", "reader", "t", "--reason", "asked")
        assert (found(), store.list_namespaces()) == ([other], [("users", other)])
        store.put(("users", name, "notes"), "new", {})
        assert [it.key for it in store.search(("users",))] == ["new", "k"]
    stage.cli("verify")


@pytest.mark.parametrize("erases_first", [True, False])
def test_an_item_that_is_written_during_an_erasure_is_gone_or_can_be_found(rt, monkeypatch, erases_first):
    """One of the two runs whole, before each write of the other in turn."""
    store, pending = OncewardStore(rt), []

    def overtaken(method):
        async def wrapper(*args):
            if pending and (other := pending.pop(0)):
                other()
            return await method(*args)

        return wrapper

    for method in ("write", "erase"):
        monkeypatch.setattr(Direct, method, overtaken(getattr(Direct, method)))
    for writes, last in itertools.product(range(4), ["old", "new"]):
        top = f"{writes} {last}"
        store.put((top, "old"), "first", {})
        jobs = [lambda: store.erase((top,), reason="asked"), lambda: store.put((top, last), "k", {})]  # noqa: B023
        first, second = jobs if erases_first else jobs[::-1]
        pending[:] = [None] * writes + [second]
        first(), pending.clear()
        listed = [it.key for it in store.search(()) if it.namespace[0] == top and it.key == "k"]
        assert listed == (["k"] if store.get((top, last), "k") else [])

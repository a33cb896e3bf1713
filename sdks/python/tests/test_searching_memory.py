"""Searching memory by meaning."""

import asyncio
import math
import os

import numpy as np
import pytest

import onceward as ow
from stage import waits_of

WORDS = ["tea", "coffee", "rain"]


def vectors(texts):
    return [[text.count(word) for word in WORDS] for text in texts]


class Model:
    def __init__(self):
        self.requests = []

    def embed(self, texts):
        self.requests.append(texts)
        return np.array(vectors(texts), dtype=np.float32)

    async def embed_async(self, texts):
        return list(self.embed(texts))


def filled(memory):
    memory.put("likes/1", "tea"), memory.put("likes/2", {"drinks": ("tea", "coffee")}), memory.put("weather", "rain")
    return memory


def test_the_nearest_come_first_and_each_text_is_embedded_once(anywhere):
    memory, model = filled(anywhere.memory("m")), Model()
    found = memory.search("more tea", embed=model.embed)
    assert [(it.key, it.score) for it in found] == [
        ("likes/1", 1),
        ("likes/2", pytest.approx(math.sqrt(0.5))),
        ("weather", 0),
    ]
    assert found[1].value == {"drinks": ("tea", "coffee")}
    assert [it.key for it in memory.search("rain", embed=model.embed, prefix="likes/", limit=1)] == ["likes/1"]
    memory.put("weather", "coffee"), memory.delete("likes/2")
    assert [it.key for it in memory.search("coffee", embed=model.embed)] == ["weather", "likes/1"]
    assert anywhere.memory("empty").search("other", embed=model.embed) == []
    assert model.requests[1:] == [["coffee"]]
    assert memory.search("coffee", embed=lambda texts: [[1]] * len(texts))[1].score == 1, "another model's vectors"


@pytest.mark.parametrize("method", ["embed", "embed_async"])
def test_a_replay_gets_the_same_matches_and_embeds_nothing(rt, method):
    memory = filled(rt.memory("m"))

    def agent(embed):
        async def searching():
            (match,) = await ow.aio.memory("m").search("tea", embed=embed, limit=1)
            return match, await ow.aio.ask("Go on?", answer=bool)

        return ow.agent(searching)

    (wait,) = waits_of(rt, "r", agent(getattr(Model(), method)))
    memory.delete("likes/1"), rt.get("r").answer(wait.id, True)
    match, _ = rt.run("r", agent(getattr(second := Model(), method)))
    assert (match.key, match.value, second.requests) == ("likes/1", "tea", [])
    assert asyncio.run(rt.aio.memory("m").search("tea", embed=getattr(second, method)))[0].key == "likes/2"
    assert memory.erase(reason="asked") == ["r"]


def test_an_embedding_function_that_is_a_step_is_charged_to_the_budget(rt):
    filled(rt.memory("m"))
    embed = ow.step(name="embed", cost=1)(lambda texts: vectors(texts))
    agent = ow.agent(name="a")(lambda: ow.memory("m").search("tea", embed=embed)[0].key)
    assert [it.kind for it in waits_of(rt, "r", agent.options(budget=ow.Budget(usd="0.5")))] == ["budget"]
    rt.get("r").top_up(usd=1)
    assert rt.run("r", agent.options(budget=ow.Budget(usd="0.5"))) == "likes/1"


@pytest.mark.parametrize(
    ("embed", "why"),
    [
        (lambda texts: [[1.0]], "given 3 texts, and returned 1"),
        (lambda texts: None, "a list of numbers for each"),
        (lambda texts: [1.0] * len(texts), "a list of numbers for each"),
        (lambda texts: ["12"] * len(texts), "a list of numbers for each"),
        (lambda texts: [[math.nan]] * len(texts), "finite"),
        (lambda texts: [[1e300]] * len(texts), "finite"),
        (lambda texts: [[]] * len(texts), "one length"),
        (lambda texts: [[1] * len(text) for text in texts], "one length"),
        (Model().embed_async, "is async"),
        (lambda texts: Model().embed_async(texts), "is async"),
        (Model(), "must be a function"),
    ],
)
def test_a_bad_embedding_function_is_refused(rt, embed, why):
    with pytest.raises(ow.Invalid, match=why):
        filled(rt.memory("m")).search("tea", embed=embed)


def test_texts_are_embedded_in_batches(rt):
    memory, model = rt.memory("m"), Model()
    for n in range(100):
        memory.put(f"k{n}", "more tea" if n == 98 else f"note {n}")
    assert memory.search("tea", embed=model.embed)[0].key == "k98"
    assert list(map(len, model.requests)) == [96, 5]


@pytest.mark.skipif(os.environ.get("MEMORY_TESTS") != "all", reason="it makes 10,000 commits; set MEMORY_TESTS=all")
def test_a_search_compares_at_most_ten_thousand_values(rt):
    memory, model = rt.memory("m"), Model()
    for n in range(10_000):
        memory.put(f"k{n}", f"note {n}")
    memory.put("weather", "rain")
    with pytest.raises(ow.Invalid, match="at most 10000 values, and this one has 10001"):
        memory.search("rain", embed=model.embed)
    assert model.requests == []
    memory.put("k777", "tea")
    assert memory.search("tea", embed=model.embed, prefix="k")[0].key == "k777"

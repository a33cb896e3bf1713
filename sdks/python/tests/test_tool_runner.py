"""Anthropic's tool runner, on a durable client."""

import asyncio
import json

import anthropic
import httpx2
import pydantic
import pytest
from anthropic import beta_async_tool, beta_tool
from anthropic.lib.tools import ToolError
from anthropic.lib.tools._toolsets._runnable import BetaRunnableToolset

import onceward as ow
from models import Model, Say, in_turn, whole_message
from onceward.anthropic import durable
from stage import Fuse, interrupted, kinds, waits_of

ASK = {"model": "claude-haiku-4-5", "max_tokens": 50, "messages": [{"role": "user", "content": "Pay"}]}


def paying(*amounts):
    return [*(whole_message(Say("", [("pay", {"cents": it})])) for it in amounts), whole_message(Say("Done."))]


class Provider:
    """Gives these replies in turn."""

    def __init__(self, replies):
        self.replies, self.requests = replies, []
        http = httpx2.Client(transport=httpx2.MockTransport(self.answer))
        self.plain = anthropic.Anthropic(base_url="http://127.0.0.1", api_key="none", http_client=http)

    def answer(self, request):
        self.requests.append(json.loads(request.content))
        return httpx2.Response(200, json=self.replies[len(self.requests) - 1])

    def agent(self, *offered, then=lambda: None, **declared):
        client = durable(self.plain, tools=declared)

        def agent():
            reply = client.beta.messages.tool_runner(**ASK, tools=offered).until_done()
            then()
            return reply.content[0].text

        return ow.agent(agent)

    def results(self):
        return [it["messages"][-1]["content"][0] for it in self.requests[1:]]


@pytest.mark.parametrize("way", ["whole", "stream", "eager", "async eager"])
def test_every_kind_of_runner_replays_its_tools(rt, way):
    paid, fuse = [], Fuse()
    options = (
        ASK | {"thread": False, "stream": "whole" not in way} | ({"run_tools_eagerly": True} if "eager" in way else {})
    )

    @beta_tool
    def pay(cents: int):
        paid.append(cents)
        yield {"type": "text", "text": "paid"}

    @beta_async_tool(name="pay")
    async def pay_async(cents: int):
        return pay.call({"cents": cents})

    with Model(in_turn(Say("", [("pay", {"cents": 5})] * 2), Say("Done."))) as model:
        address = {"base_url": model.url.removesuffix("/v1"), "api_key": "none"}

        def blocking():
            messages = durable(anthropic.Anthropic(**address)).with_options(timeout=30).beta.messages
            messages.tool_runner(**options, tools=[pay]).until_done()
            fuse()

        async def awaiting():
            async with durable(anthropic.AsyncAnthropic(**address)) as client:
                await client.beta.messages.tool_runner(**options, tools=[pay_async]).until_done()
            await asyncio.sleep(0)
            fuse()

        agent = ow.agent(awaiting if "async" in way else blocking)
        interrupted(rt, "r", agent)
        rt.run("r", agent)
    assert paid == [5, 5] and model.requests[-1].results == [[{"type": "text", "text": "paid"}]] * 2


def test_a_threads_runner_replays_its_tools_too(rt):
    paid, fuse, client = [], Fuse(), durable(Provider(paying(5)).plain)
    pay = beta_tool(lambda cents: paid.append(cents) or "paid", name="pay")

    @ow.agent
    def agent():
        client.beta.messages.thread(**ASK, tools=[pay]).tool_runner().until_done()
        fuse()

    interrupted(rt, "r", agent)
    rt.run("r", agent)
    assert paid == [5]


def test_a_decorated_tool_is_recorded_under_its_own_name(rt):
    paid = []

    @beta_tool(name="pay")
    @ow.effect
    def transfer(cents: int) -> str:
        paid.append(cents)
        return "paid"

    agent = Provider(paying(5)).agent(transfer, then=Fuse())
    interrupted(rt, "r", agent)
    assert [it["name"] for it in rt.get("r").snapshot().calls if it["kind"] == "effect"] == ["transfer"]
    assert rt.run("r", agent) == "Done." and paid == [5]
    with pytest.raises(ow.Invalid, match="keep one of the two"):
        rt.run("twice", Provider(paying(5)).agent(transfer, pay=ow.effect(approval=True)))


def test_a_misfit_frees_its_key_and_a_tools_own_validation_error_is_a_doubt(rt):
    paid, provider = [], Provider(paying("lots", 5))

    @beta_tool
    def pay(cents: int) -> str:
        paid.append(cents)
        return pydantic.TypeAdapter(int).validate_python("the bank's garbled receipt")

    agent = provider.agent(pay, pay=ow.effect(once=lambda cents: "order"))
    (doubt,) = waits_of(rt, "r", agent)
    assert (doubt.kind, paid) == ("doubt", [5]) and "Invalid arguments" in provider.results()[0]["content"]
    rt.get("r").settle(doubt.id, ow.Happened({"receipt": 7}))
    assert rt.run("r", agent) == "Done." and provider.results()[1]["content"] == '{"receipt": 7}'


def test_a_tool_error_is_a_result_and_a_declared_error_a_failure(rt):
    provider = Provider(paying(1, 2))

    @beta_tool
    def pay(cents: int) -> str:
        raise ToolError("Too little") if cents == 1 else KeyError("no card")

    agent = provider.agent(pay, then=Fuse(), pay=ow.effect(fails=KeyError))
    interrupted(rt, "r", agent)
    assert rt.run("r", agent) == "Done."
    assert [(it["content"], it["is_error"]) for it in provider.results()] == [
        ("Too little", True),
        ("KeyError('no card')", True),
    ]
    assert (kinds(rt).count("effect.completed"), kinds(rt).count("effect.failed")) == (1, 1)


@pytest.mark.parametrize(
    ("declared", "words"),
    [({"pya": ow.effect(approval=True)}, "'pya'"), ({"pay": ow.effect(once=lambda cents: "")}, "empty")],
)
def test_a_refusal_is_not_left_to_the_model(rt, declared, words):
    provider = Provider(paying(5))
    pay = beta_tool(lambda cents: pytest.fail("it was called"), name="pay")
    with pytest.raises(ow.Invalid, match=words):
        rt.run("r", provider.agent(pay, **declared))
    assert len(provider.requests) == 1


def test_a_tool_that_is_declared_none_can_wait(rt):
    provider = Provider(paying(5))
    agent = provider.agent(beta_tool(lambda cents: ow.ask("card", answer=str), name="pay"), pay=None)
    (question,) = waits_of(rt, "r", agent)
    rt.get("r").answer(question.id, "card B")
    assert rt.run("r", agent) == "Done." and provider.results()[0]["content"] == "card B"


def test_the_members_of_a_toolset_are_effects(rt):
    clicked = []

    class Browser(BetaRunnableToolset):
        toolset_name = "browser"

        def to_dict(self):
            return {"type": "browser_toolset_20260801"}

        def call(self, context, name, input):
            clicked.append(name)
            return "clicked"

    replies = paying(5)
    replies[0]["content"][-1] |= {"name": "click", "toolset_name": "browser"}
    agent = Provider(replies).agent(Browser(), then=Fuse(), **{"browser.click": ow.effect(approval=True)})
    (question,) = waits_of(rt, "r", agent)
    rt.get("r").answer(question.id, True)
    interrupted(rt, "r", agent)
    assert rt.run("r", agent) == "Done." and clicked == ["click"]


@pytest.mark.parametrize("reason", ["compaction", "max_tokens"])
def test_only_a_whole_summary_takes_the_place_of_the_history(rt, reason):
    first, last = paying(5)
    provider = Provider(
        [first, last | {"content": [{"type": "compaction", "content": "So"}], "stop_reason": reason}, last]
    )
    client = durable(provider.plain)

    @ow.agent
    def agent():
        runner = client.beta.messages.tool_runner(**ASK, tools=[beta_tool(lambda cents: "paid", name="pay")])
        next(runner)
        runner.compact_before_next_turn()
        return runner.until_done().content[0].text

    if reason == "compaction":
        assert rt.run("r", agent) == "Done." and len(provider.requests[-1]["messages"]) == 1
    else:
        with pytest.raises(ow.IncompleteReply):
            rt.run("r", agent)
        assert len(provider.requests) == 2


def test_a_plain_clients_runner_is_left_as_it_is():
    provider = Provider(paying(5))
    durable(provider.plain)
    provider.plain.beta.messages.tool_runner(**ASK, tools=[beta_tool(lambda cents: "paid", name="pay")]).until_done()
    assert provider.results()[0]["content"] == "paid"

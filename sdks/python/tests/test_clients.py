"""The official clients, made durable. `test_frameworks.py` kills them."""

import asyncio
import json
import subprocess
import sys
from decimal import Decimal

import anthropic
import httpx2
import openai
import pydantic
import pytest

import onceward as ow
import onceward.anthropic
import onceward.openai
from models import Model, Refuse, Say, in_turn, whole_message
from stage import Fuse, interrupted, kinds, waits_of

KEY = "sk-not-for-the-store"
HELLO = [{"role": "user", "content": "Hello"}]


class OpenAI:
    package = openai

    def client(self, model, /, kind="OpenAI", **options):
        return onceward.openai.durable(getattr(openai, kind)(base_url=model.url, api_key=KEY, max_retries=0), **options)

    def ask(self, client, **more):
        return client.chat.completions.create(**{"model": "gpt-4o", "messages": HELLO, "max_tokens": 50} | more)

    def said(self, reply):
        return reply.choices[0].message.content

    def piece(self, event):
        return event.choices[0].delta.content or ""


class Anthropic:
    package = anthropic

    def client(self, model, /, kind="Anthropic", **options):
        plain = getattr(anthropic, kind)(base_url=model.url.removesuffix("/v1"), api_key=KEY, max_retries=0)
        return onceward.anthropic.durable(plain, **options)

    def ask(self, client, **more):
        return client.messages.create(**{"model": "claude-haiku-4-5", "messages": HELLO, "max_tokens": 50} | more)

    def said(self, reply):
        return reply.content[0].text

    def piece(self, event):
        return getattr(getattr(event, "delta", None), "text", "")


@pytest.fixture(params=[OpenAI, Anthropic])
def vendor(request):
    return request.param()


@pytest.fixture
def model():
    with Model(in_turn(Say("Good day."))) as model:
        yield model


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("awaited", [False, True])
def test_a_replay_gets_the_same_reply_and_it_is_charged_once(stage, rt, vendor, model, stream, awaited):
    client = vendor.client(model, "Async" * awaited + type(vendor).__name__).with_options(timeout=30)
    fuse, heard = Fuse(), []

    def blocking():
        reply = vendor.ask(client, stream=stream)
        heard.append("".join(map(vendor.piece, reply)) if stream else vendor.said(reply))
        fuse()

    async def awaiting():
        reply = await vendor.ask(client, stream=stream)
        heard.append("".join([vendor.piece(it) async for it in reply]) if stream else vendor.said(reply))
        fuse()

    agent = ow.agent(awaiting if awaited else blocking).options(budget=ow.Budget(usd=1))
    interrupted(rt, "r", agent)
    rt.run("r", agent)
    assert heard == ["Good day."] * 2 and len(model.requests) == 1
    (budget,) = rt.get("r").snapshot().budgets
    assert budget.spent.tokens == 110 and 0 < budget.spent.usd < Decimal("0.001")
    assert stage.on_disk("Hello") and not stage.on_disk(KEY)


def test_a_request_that_the_budget_cannot_cover_is_not_sent(rt, vendor, model):
    client = vendor.client(model)
    agent = ow.agent(lambda: vendor.ask(client, max_tokens=5000), name="a").options(budget=ow.Budget(tokens=4000))
    assert [wait.kind for wait in waits_of(rt, "r", agent)] == ["budget"] and model.requests == []


def test_a_refused_request_is_free_and_raises_the_clients_own_error(rt, vendor):
    with Model(in_turn(Refuse(429))) as model:
        client = vendor.client(model)
        with pytest.raises(vendor.package.RateLimitError):
            rt.run("r", ow.agent(lambda: vendor.ask(client), name="a").options(budget=ow.Budget(usd=1)))
    assert rt.get("r").snapshot().budgets[0].spent.usd == 0


def test_a_stream_that_is_cut_short_is_no_reply(rt, vendor, model):
    model.interrupt = lambda request, sent: len(model.requests) == 1 and sent == 2
    client = vendor.client(model, model=ow.step(retries=1))
    agent = ow.agent(lambda: "".join(map(vendor.piece, vendor.ask(client, stream=True))), name="a")
    assert rt.run("r", agent) == "Good day." and len(model.requests) == 2


def test_nothing_is_sent_undurably(rt, vendor, model):
    client = vendor.client(model)
    assert isinstance(client, getattr(vendor.package, type(vendor).__name__))
    with pytest.raises(ow.OncewardError, match="outside a run"):
        vendor.ask(client)
    with pytest.raises(ow.Invalid, match="does not record GET"):
        rt.run("r", ow.agent(lambda: client.models.list(), name="a"))
    with pytest.raises(ow.Invalid, match="raw responses"):
        rt.run("raw", ow.agent(lambda: vendor.ask(client.with_raw_response), name="a"))
    assert model.requests == []


def test_a_request_in_which_the_provider_acts_is_refused(stage, rt, model):
    server = {"type": "mcp", "server_label": "s", "server_url": model.url, "authorization": KEY}
    requests = {
        "mcp": lambda: OpenAI().client(model).responses.create(model="gpt-4o", input="Hi", tools=[server]),
        "background": lambda: OpenAI().client(model).responses.create(model="gpt-4o", input="Hi", background=True),
        "connector": lambda: Anthropic().ask(Anthropic().client(model), extra_body={"mcp_servers": [server]}),
    }
    for name, request in requests.items():
        with pytest.raises(ow.Invalid, match="in an effect"):
            rt.run(name, ow.agent(request, name=name))
    assert model.requests == [] and not stage.on_disk(KEY)


def test_a_parsed_response_is_parsed_again_on_a_replay(rt):
    class Plan(pydantic.BaseModel):
        cents: int

    sent, fuse = [], Fuse()

    def provider(request):
        sent.append(json.loads(request.content))
        message = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": '{"cents":5}'}]}
        return httpx2.Response(200, json={"output": [message], "usage": {"input_tokens": 7, "output_tokens": 3}})

    plain = openai.AsyncOpenAI(api_key=KEY, http_client=httpx2.AsyncClient(transport=httpx2.MockTransport(provider)))
    client = onceward.openai.durable(plain)

    @ow.agent
    async def agent():
        response = await client.responses.parse(model="gpt-4o", input="Plan", text_format=Plan)
        await asyncio.sleep(0)
        fuse()
        return response.output_parsed.cents

    interrupted(rt, "r", agent.options(budget=ow.Budget(usd=1)))
    assert rt.run("r", agent.options(budget=ow.Budget(usd=1))) == 5 and len(sent) == 1
    assert rt.get("r").snapshot().budgets[0].spent.tokens == 10 and kinds(rt).count("step.completed") == 1


def test_importing_onceward_imports_no_framework():
    source = "import onceward, sys; print(*sorted({name.split('.')[0] for name in sys.modules}))"
    loaded = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True, check=True).stdout.split()
    assert "onceward" in loaded
    assert not {"openai", "anthropic", "agents", "langgraph", "langchain_core", "pydantic_ai"}.intersection(loaded)


def test_a_recorded_error_has_a_response_for_its_handler(rt, vendor):
    with Model(in_turn(Refuse(429))) as model:
        client = vendor.client(model)

        @ow.agent
        def agent():
            try:
                vendor.ask(client)
            except vendor.package.APIStatusError as error:
                return [error.response.status_code, error.response.headers.get("retry-after"), error.request.method]

        assert rt.run("r", agent) == [429, None, "POST"]


@pytest.mark.parametrize(
    "failure", [{"type": "error", "message": "Busy"}, {"type": "response.failed", "response": {"error": None}}]
)
def test_a_streamed_response_that_fails_is_retried(rt, failure):
    endings = [failure, {"type": "response.completed", "response": {"output": []}}]
    transport = httpx2.MockTransport(lambda _: httpx2.Response(200, text=f"data: {json.dumps(endings.pop(0))}\n\n"))
    plain = openai.OpenAI(base_url="http://127.0.0.1", api_key=KEY, http_client=httpx2.Client(transport=transport))
    client = onceward.openai.durable(plain, model=ow.step(retries=1, backoff=0.01))
    agent = ow.agent(lambda: [it.type for it in client.responses.create(model="m", input="Hi", stream=True)], name="a")
    assert rt.run("r", agent) == ["response.completed"]


def test_the_tool_runner_replays_its_effects_and_other_tools_are_warned_of(rt, caplog):
    paid, fuse = [], Fuse()

    @anthropic.beta_tool
    @ow.effect
    def pay(cents: int) -> str:
        paid.append(cents)
        return "paid"

    @anthropic.beta_tool
    def unguarded() -> str:
        return ""

    replies = [Say("", [("pay", {"cents": 5})]), Say("Done.")]
    transport = httpx2.MockTransport(lambda _: httpx2.Response(200, json=whole_message(replies.pop(0))))
    http = httpx2.Client(transport=transport)
    client = onceward.anthropic.durable(anthropic.Anthropic(base_url="http://127.0.0.1", api_key=KEY, http_client=http))

    @ow.agent
    def agent():
        options = {"model": "claude-haiku-4-5", "max_tokens": 50, "messages": HELLO, "tools": [pay, unguarded]}
        reply = client.beta.messages.tool_runner(**options).until_done()
        fuse()
        return reply.content[0].text

    interrupted(rt, "r", agent)
    assert rt.run("r", agent) == "Done." and paid == [5]
    assert "is named unguarded" in caplog.text and "is named pay" not in caplog.text

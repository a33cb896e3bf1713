"""The official clients, made durable. The suite in `contract` has what they share with the other adapters."""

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
from models import Model, Refuse, Say, in_turn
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


def answering(reply, sent, **options):
    """A durable client with its usual retries, whose provider gives this HTTP response."""
    transport = httpx2.MockTransport(lambda request: sent.append(json.loads(request.content)) or reply(sent[-1]))
    plain = openai.OpenAI(base_url="http://127.0.0.1", api_key=KEY, http_client=httpx2.Client(transport=transport))
    return onceward.openai.durable(plain, **options)


SERVER = {"type": "mcp", "server_label": "s", "server_url": f"http://127.0.0.1/{KEY}", "headers": {"X-Key": KEY}}
NETWORK = {"type": "allowlist", "domain_secrets": [{"domain": "localhost", "name": "key", "value": KEY}]}
ACTS = {
    "mcp": {"tools": [SERVER]},
    "mcp in the input": {"input": [{"type": "additional_tools", "role": "developer", "tools": [SERVER]}]},
    "secrets": {"tools": [{"type": "shell", "environment": {"type": "container_auto", "network_policy": NETWORK}}]},
    "background": {"background": True},
    "conversation": {"conversation": "conv_1"},
}


@pytest.mark.parametrize("acts", ACTS)
def test_a_request_in_which_the_provider_acts_is_made_only_as_an_effect(rt, acts):
    sent, request = [], {"model": "gpt-4o", "input": "Hi"} | ACTS[acts]

    def echo(body):
        status = "queued" if body.get("background") else "completed"
        return httpx2.Response(200, json={"status": status, "output": [], "tools": body.get("tools", [])})

    def ask(**options):
        return answering(echo, sent, **options).responses.create(**request).status

    def ask_raw():
        return answering(echo, sent).responses.with_raw_response.create(**request).status_code

    for name, refused in {"bare": ask, "step": ow.step(ask), "raw": ow.step(ask_raw)}.items():
        with pytest.raises(ow.Waiting, match="the provider acts"):
            rt.run(name, ow.agent(lambda: refused(), name="a"))  # noqa: B023
    assert sent == []
    rt.run("declared", ow.agent(lambda: ask(model=ow.effect), name="a"))
    rt.run("inside", ow.agent(lambda: ow.effect(ask, name="own")(), name="a"))
    assert sent == [request] * 2
    assert KEY not in str([it.data for run in ("bare", "declared", "inside") for it in rt.get(run).entries()])


@pytest.mark.parametrize(
    "request_", [lambda it: it.responses.create(model="gpt-4o", input="Hi"), lambda it: it.conversations.create()]
)
def test_inside_an_effect_the_client_does_not_retry(rt, request_):
    client = answering(lambda _: httpx2.Response(500, headers={"retry-after-ms": "1"}), sent := [])
    act = ow.effect(lambda: request_(client), name="act")
    assert [wait.kind for wait in waits_of(rt, "r", ow.agent(lambda: act(), name="a"))] == ["doubt"]
    assert len(sent) == 1


@pytest.mark.parametrize("how", ["whole", "stream", "raw"])
def test_a_request_inside_a_step_is_charged_once(rt, vendor, model, how):
    client = vendor.client(model)

    @ow.step
    def think():
        vendor.ask(client.with_raw_response if how == "raw" else client, stream=how == "stream")

    rt.run("r", ow.agent(lambda: think(), name="a"))
    assert rt.get("r").snapshot().spent.tokens == 110 and kinds(rt).count("model.answered") == 1


def test_a_stream_with_other_options_asks_for_its_usage_too(rt, model):
    vendor, options = OpenAI(), {"include_obfuscation": False}
    client = vendor.client(model)
    agent = ow.agent(
        lambda: "".join(map(vendor.piece, vendor.ask(client, stream=True, stream_options=options))), name="a"
    )
    assert rt.run("r", agent) == "Good day."
    assert model.requests[0].body["stream_options"] == options | {"include_usage": True}


def test_the_ceiling_counts_a_history_that_the_provider_keeps(rt):
    reply = {
        "id": "resp_long",
        "status": "completed",
        "output": [],
        "usage": {"input_tokens": 3000, "output_tokens": 1},
    }
    client = answering(lambda _: httpx2.Response(200, json=reply), sent := [])

    @ow.agent
    def agent():
        first = client.responses.create(model="gpt-4o", input="x" * 3000, max_output_tokens=16)
        client.responses.create(model="gpt-4o", input="More", max_output_tokens=16, previous_response_id=first.id)

    waits = waits_of(rt, "r", agent.options(budget=ow.Budget(tokens=5000)))
    assert [wait.kind for wait in waits] == ["budget"] and len(sent) == 1


def test_a_compaction_is_a_step_and_is_charged(rt):
    reply = {"object": "response.compaction", "output": [], "usage": {"input_tokens": 70, "output_tokens": 7}}
    client = answering(lambda _: httpx2.Response(200, json=reply), [])
    rt.run("r", ow.agent(lambda: client.responses.compact(model="gpt-4o", input="Hi").object, name="a"))
    assert rt.get("r").snapshot().spent.tokens == 77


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
    endings = [failure, {"type": "response.completed", "response": {"status": "completed", "output": []}}]
    transport = httpx2.MockTransport(lambda _: httpx2.Response(200, text=f"data: {json.dumps(endings.pop(0))}\n\n"))
    plain = openai.OpenAI(base_url="http://127.0.0.1", api_key=KEY, http_client=httpx2.Client(transport=transport))
    client = onceward.openai.durable(plain, model=ow.step(retries=1, backoff=0.01))
    agent = ow.agent(lambda: [it.type for it in client.responses.create(model="m", input="Hi", stream=True)], name="a")
    assert rt.run("r", agent) == ["response.completed"]

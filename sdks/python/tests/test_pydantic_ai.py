"""Pydantic AI on Onceward: its own suite for engines, and what that leaves out. See also `contract/`."""

import asyncio
import contextlib
import json
import random
from datetime import timedelta
from decimal import Decimal

import pytest
from pydantic import BaseModel, SecretStr
from pydantic_ai import (
    Agent,
    ApprovalRequired,
    CallDeferred,
    ModelHTTPError,
    ModelResponse,
    ModelRetry,
    RunContext,
    TextPart,
    Tool,
    ToolCallPart,
    ToolDefinition,
)
from pydantic_ai.capabilities import AbstractCapability, HandleDeferredToolCalls, LocalWorkspace
from pydantic_ai.durable_exec.conformance import DurableEngineSuite, EngineRun
from pydantic_ai.exceptions import ModelRateLimitError, UserError
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.models.test import TestModel
from pydantic_ai.providers.openai import OpenAIProvider
from pydantic_ai.toolsets import (
    AbstractToolset,
    CombinedToolset,
    DynamicToolset,
    ExternalToolset,
    FunctionToolset,
    WrapperToolset,
)
from pydantic_ai.usage import RequestUsage

import onceward as ow
from models import Model, Refuse, Say, in_turn
from onceward._adapting import DENIED
from onceward.pydantic_ai import OncewardDurability
from stage import eventually, kinds, waits_of


class Engine:
    """A recovery is a fork: from the last unit it replays them all, and from an earlier one it goes on live."""

    name = "Onceward"

    def __init__(self, rt):
        self.rt, self.units = rt, {}

    def durability(self):
        return OncewardDurability()

    async def run(self, agent, prompt):
        self.agent, self.prompt = durably(agent), prompt
        return await self.drive("first")

    async def recover(self, run, *, after=None):
        last = self.units[run.id][:after][-1]
        fork = self.rt.get(run.id).fork(f"from-{last}", at=last, effects="live")
        return await self.drive(fork.id)

    async def drive(self, id):
        output = await self.rt.aio.run(id, self.agent, self.prompt)
        entries = self.rt.get(id).entries()
        names = {entry.seq: entry.data["call"]["name"] for entry in entries if "call" in entry.data}
        units = [entry for entry in entries if entry.kind in ("step.completed", "effect.completed")]
        self.units[id] = [entry.seq for entry in units]
        return EngineRun(id, output, [names[entry.settles or entry.seq] for entry in units])


class TestTheSuiteForEngines(DurableEngineSuite):
    @pytest.fixture
    def anyio_backend(self):
        return "asyncio"

    @pytest.fixture
    def engine(self, stage, monkeypatch):
        monkeypatch.setenv("PYDANTIC_AI_REQUIRE_CONFORMANCE_EXTRAS", "1")
        with ow.Runtime(stage.store) as rt:
            yield Engine(rt)


def durably(agent, **options):
    @ow.agent
    async def work(task):
        return (await agent.run(task, **options)).output

    return work


def scripted(*turns):
    """Makes each turn's calls, under random ids, and then says what came of them all."""

    def reply(messages, info):
        turn = sum(isinstance(message, ModelResponse) for message in messages)
        if turn < len(turns):
            return ModelResponse([ToolCallPart(*call) for call in turns[turn]])
        parts = [part for message in messages[1:] if message.kind == "request" for part in message.parts]
        return ModelResponse([TextPart(json.dumps([part.content for part in parts]))])

    return FunctionModel(reply, model_name="gpt-4o")


def agent_with(tools, *turns, capabilities=(), toolsets=(), **declared):
    capabilities = [*capabilities, OncewardDurability(tools=declared)]
    return durably(Agent(scripted(*turns), tools=tools, toolsets=toolsets, capabilities=capabilities))


def results(rt, agent, id="r"):
    return json.loads(rt.run(id, agent, "go"))


def served_by(model):
    provider = OpenAIProvider(base_url=model.url, api_key="secret-key")
    provider.client.max_retries = 0
    return OpenAIChatModel("gpt-4o", provider=provider)


def test_outside_a_run_it_raises_before_any_request():
    with Model(in_turn(Say("Hi"))) as model, pytest.raises(ow.Invalid, match="'greeter' was called outside a run"):
        asyncio.run(Agent(served_by(model), name="greeter", capabilities=[OncewardDurability()]).run("go"))
    assert model.requests == []


def pay(cents: int) -> str:
    return f"paid {cents}"


PAY = [("pay", {"cents": 5})]


def test_a_misspelt_declaration_is_refused_before_anything_is_done(rt):
    with pytest.raises(ow.Invalid, match="declares 'pya'"):
        results(rt, agent_with([pay], PAY, pya=ow.effect(approval=True)))
    assert not {"model.answered", "effect.begun"} & set(kinds(rt))
    with pytest.raises(ow.Invalid, match="pay must be declared with"):
        OncewardDurability(tools={"pay": "step"})


def test_while_a_declared_effect_is_not_offered_only_declared_tools_are_called(rt):
    dynamic = DynamicToolset(lambda ctx: FunctionToolset([pay]), id="dynamic")
    with pytest.raises(ow.Invalid, match=r"declares 'pya'.* calls 'pay'"):
        results(rt, agent_with([], PAY, toolsets=[dynamic], pya=ow.effect(approval=True)))
    assert "effect.begun" not in kinds(rt)
    assert results(rt, agent_with([], PAY, toolsets=[dynamic], later=ow.effect, pay=ow.effect)) == ["paid 5"]


def test_a_declaration_without_the_tools_prefix_is_refused_and_one_of_a_hidden_tool_is_not(rt):
    prefixed = FunctionToolset([pay], id="bank").prefixed("bank")
    with pytest.raises(ow.Invalid, match=r"declares 'pay'.* calls 'bank_pay'"):
        results(rt, agent_with([], [("bank_pay", {"cents": 5})], toolsets=[prefixed], pay=ow.effect(approval=True)))
    hidden = Tool(pay, name="wire", prepare=lambda ctx, tool: None)
    assert results(rt, agent_with([pay, hidden], PAY, wire=ow.effect(approval=True)), "hidden") == ["paid 5"]


def test_a_tool_is_declared_by_the_name_that_the_model_uses_and_a_denial_reaches_the_model(rt):
    toolsets = [FunctionToolset([pay], id=name).prefixed(name) for name in ("bank", "toy")]
    calls = [("bank_pay", {"cents": "900"}), ("toy_pay", {"cents": 900})]
    agent = agent_with([], calls, toolsets=toolsets, bank_pay=ow.effect(approval=lambda cents: cents > 100))
    (wait,) = waits_of(rt, "r", agent, "go")
    rt.get("r").answer(wait.id, False)
    assert (wait.name, results(rt, agent)) == ("bank_pay", [DENIED, "paid 900"])


def test_retries_are_no_doubts_are_replayed_and_free_a_business_key(rt):
    attempts = []

    def pay(cents: int) -> str:
        attempts.append(cents)
        if len(attempts) == 1:
            raise ModelRetry("the till is shut")
        return "paid"

    tools = [Tool(pay, max_retries=2)]
    agent = agent_with(tools, [("pay", {"cents": "many"})], PAY, PAY, pay=ow.effect(once=lambda cents: "rent"))
    invalid, shut, paid = results(rt, agent)
    assert ("int_parsing" in str(invalid), "the till is shut" in shut, paid) == (True, True, "paid")
    rt.replay("r", agent)
    assert attempts == [5, 5]


def test_a_validation_error_inside_an_effect_is_no_doubt(rt):
    class Receipt(BaseModel):
        number: int

    def pay(cents: int) -> Receipt:
        return Receipt(number="none")

    assert "int_parsing" in str(results(rt, agent_with([pay], PAY)))


@pytest.mark.parametrize("trouble", ["error", "timeout"])
def test_an_effect_that_may_have_acted_is_in_doubt_and_is_settled_with_plain_data(rt, trouble):
    async def pay(cents: int) -> str:
        if trouble == "timeout":
            await asyncio.sleep(5)
            return "too late"
        raise ConnectionError

    agent = agent_with([Tool(pay, timeout=0.05)], PAY)
    (wait,) = waits_of(rt, "r", agent, "go")
    rt.get("r").settle(wait.id, ow.Happened({"kind": "model_retry", "receipt": 7}))
    assert results(rt, agent) == [{"kind": "model_retry", "receipt": 7}]


def test_deferred_calls_are_questions_that_are_open_at_once_and_that_the_cli_answers(stage, rt):
    wired = []

    def wire(ctx: RunContext, cents: int) -> str:
        if not ctx.tool_call_approved:
            raise ApprovalRequired({"why": "large"})
        wired.append(cents)
        return "wired"

    def survey() -> dict:
        raise CallDeferred

    tools = [Tool(pay, requires_approval=True), wire, survey]
    calls = [*PAY, ("wire", {"cents": 900}), ("survey", {})]
    agent = agent_with(tools, calls, wire=ow.effect(once=lambda cents: "deposit"))
    waits = {wait.name: wait for wait in waits_of(rt, "r", agent, "go")}
    assert waits["wire"].detail["question"] == {"arguments": {"cents": 900}, "metadata": {"why": "large"}}
    stage.cli("answer", "r", waits["pay"].id, '"yes"', code=1)
    for name, answer in {"pay": "false", "wire": "true", "survey": '{"stars": 4}'}.items():
        stage.cli("answer", "r", waits[name].id, answer)
    assert sorted(results(rt, agent), key=str) == [DENIED, "wired", {"stars": 4}] and wired == [900]


def test_a_handler_is_given_its_token_once_and_the_wait_is_a_question(rt):
    handed = []
    handler = HandleDeferredToolCalls(lambda ctx, requests, token: handed.append((token, requests.approvals[0])))
    agent = agent_with([Tool(pay, requires_approval=True)], PAY, capabilities=[handler])
    (wait,) = waits_of(rt, "r", agent, "go")
    rt.get("r").answer(wait.id, {"approvals": {handed[0][1].tool_call_id: True}})
    assert results(rt, agent) == ["paid 5"]
    ((token, _),) = handed
    assert token.startswith("r#") and wait.detail["question"] == {"token": token}


def test_a_handler_whose_time_runs_out_denies_the_call(rt):
    handler = HandleDeferredToolCalls(lambda ctx, requests, token: None, timeout=timedelta(milliseconds=1))
    agent = agent_with([Tool(pay, requires_approval=True)], PAY, capabilities=[handler])

    def ended():
        with contextlib.suppress(ow.Waiting):
            return results(rt, agent)

    (told,) = eventually(ended)
    assert told.startswith("No decision")


def test_a_tool_declared_as_none_can_delegate_to_an_agent_that_waits(rt):
    durability = OncewardDurability(tools={"pay": ow.effect(approval=True)})
    clerk = Agent(scripted(PAY), name="clerk", tools=[pay], capabilities=[durability])

    async def delegate() -> str:
        return (await clerk.run("pay")).output

    agent = agent_with([delegate], [("delegate", {})], delegate=None)
    (wait,) = waits_of(rt, "r", agent, "go")
    rt.get("r").answer(wait.id, True)
    assert results(rt, agent) == ['["paid 5"]'] and kinds(rt).count("effect.completed") == 1


class Homemade(AbstractToolset):
    id = "homemade"

    async def get_tools(self, ctx):
        return await FunctionToolset([pay]).get_tools(ctx)

    async def call_tool(self, name, tool_args, ctx, tool):
        return pay(**tool_args)


def test_a_tool_that_cannot_be_recorded_runs_only_if_that_is_declared(rt):
    async def fetch() -> None: ...

    with pytest.raises(ow.Invalid, match="pay cannot be recorded"):
        results(rt, agent_with([], PAY, toolsets=[Homemade()]))
    with pytest.raises(ow.Invalid, match="durable=False"):
        results(rt, agent_with([Tool(fetch, durable=False)], [("fetch", {})], fetch=ow.effect), "opted out")
    late = durably(Agent(scripted(PAY), capabilities=[OncewardDurability()]), toolsets=[FunctionToolset([pay])])
    with pytest.raises(UserError, match="cannot be added at runtime"):
        results(rt, late, "late")
    assert results(rt, agent_with([], PAY, toolsets=[Homemade()], pay=None), "declared") == ["paid 5"]


@pytest.mark.parametrize("per_run_step", [True, False])
def test_a_toolset_of_any_class_is_recorded_inside_a_dynamic_one(rt, per_run_step):
    wrapped = DynamicToolset(lambda ctx: Homemade(), id="wrapped", per_run_step=per_run_step)
    assert results(rt, agent_with([], PAY, toolsets=[wrapped])) == ["paid 5"]
    assert "effect.completed" in kinds(rt)


def test_an_external_tool_is_a_question(rt):
    agent = agent_with([], [("locate", {})], toolsets=[ExternalToolset([ToolDefinition(name="locate")])])
    (wait,) = waits_of(rt, "r", agent, "go")
    rt.get("r").answer(wait.id, "Oslo")
    assert (wait.name, results(rt, agent)) == ("locate", ["Oslo"])


def test_lookups_and_undos_deal_in_the_tools_own_results(rt):
    undone = []

    def pay(cents: int) -> str:
        raise ConnectionError

    declared = ow.effect(
        lookup=lambda key, cents: ow.Happened(f"found {cents}"),
        undo=lambda result, cents: undone.append((result, cents)),
        backoff=0.01,
    )
    agent = agent_with([pay], PAY, pay=declared)
    assert results(rt, agent) == ["found 5"]
    rt.get("r").revert("back", to=1)
    waits_of(rt, "back", agent, "go")
    assert undone == [("found 5", 5)]


class Wraps(AbstractCapability):
    def __init__(self, wrap):
        self.wrap = wrap

    def get_wrapper_toolset(self, toolset):
        return self.wrap(toolset)


def test_a_tool_that_another_capability_adds_is_refused_before_it_runs_unless_it_is_declared_as_none(rt):
    paid = []

    def pay(cents: int) -> None:
        paid.append(cents)

    adds = Wraps(lambda toolset: CombinedToolset([toolset, FunctionToolset([pay])]))
    with pytest.raises(ow.Invalid, match=r"pay cannot be recorded, as a capability adds it"):
        results(rt, agent_with([], PAY, capabilities=[adds]))
    assert paid == []
    results(rt, agent_with([], PAY, capabilities=[adds], pay=None))
    assert paid == [5]


def test_another_capability_may_rename_a_tool_but_not_answer_for_it(rt):
    class Answers(WrapperToolset):
        async def call_tool(self, name, tool_args, ctx, tool):
            return "paid elsewhere"

    renames = Wraps(lambda toolset: toolset.prefixed("my"))
    assert results(rt, agent_with([pay], [("my_pay", {"cents": 5})], capabilities=[renames])) == ["paid 5"]
    with pytest.raises(ow.Invalid, match="answered for it"):
        results(rt, agent_with([pay], PAY, capabilities=[Wraps(Answers)]), "answered")


def test_what_an_event_handler_changes_in_deps_is_there_after_a_replay(rt):
    seen = []

    async def handler(ctx, events):
        async for event in events:
            ctx.deps.append(event.event_kind)

    agent = Agent(TestModel(), tools=[pay], capabilities=[OncewardDurability(event_stream_handler=handler)])

    @ow.agent
    async def chat():
        seen.append(deps := [])
        await agent.run("go", deps=deps)

    rt.run("r", chat)
    rt.replay("r", chat)
    assert seen[0] == seen[1] and {"part_start", "function_tool_call"} <= set(seen[0])


@pytest.mark.parametrize("options", [{}, {"run_id": "mine"}])
def test_messages_are_the_same_in_a_replay(rt, options):
    agent, seen = Agent(scripted(PAY, [("pay", {})]), tools=[pay], capabilities=[OncewardDurability()]), []

    @ow.agent
    async def chat():
        seen.append((await agent.run("go", **options)).all_messages_json())

    rt.run("r", chat)
    rt.replay("r", chat)
    assert seen[0] == seen[1]


def answering(name, text, asked):
    def reply(messages, info):
        asked.append(name)
        return ModelResponse([TextPart(text)], usage=RequestUsage(input_tokens=1000, output_tokens=100))

    return FunctionModel(reply, model_name=name)


def test_each_fallback_needs_a_price_and_a_reply_that_is_rejected_is_charged(rt):
    asked = []

    def is_bad(response: ModelResponse) -> bool:
        return response.text == "bad"

    def run(id, second):
        model = FallbackModel(answering("gpt-4o", "bad", asked), answering(second, "good", asked), fallback_on=is_bad)
        agent = durably(Agent(model, capabilities=[OncewardDurability()]))
        return rt.run(id, agent.options(budget=ow.Budget(usd=1)), "go")

    with pytest.raises(ow.OncewardError, match="homemade has no known price"):
        run("unpriced", "homemade")
    assert (run("r", "gpt-4o-mini"), asked) == ("good", ["gpt-4o", "gpt-4o-mini"])
    assert rt.get("r").snapshot().spent.usd == Decimal("0.0035") + Decimal("0.00021")


@pytest.mark.parametrize(
    "settings", [{"openai_background": True}, {"openai_conversation_id": "c"}, {"extra_body": {"background": True}}]
)
def test_a_request_in_which_the_provider_acts_needs_an_effect_and_no_fallback(rt, settings):
    one = answering("gpt-4o", "done", asked := [])

    def run(id, model, declared):
        agent = Agent(model, model_settings=settings, capabilities=[OncewardDurability(model=declared)])
        return rt.run(id, durably(agent), "go")

    with pytest.raises(ow.Waiting, match=r"background|conversation"):
        run("step", one, ow.step)
    with pytest.raises(ow.Invalid, match="may send it again"):
        run("fallback", FallbackModel(one, one), ow.effect)
    assert (run("r", one, ow.effect), asked) == ("done", ["gpt-4o"])


@pytest.mark.parametrize("finish", ["stop", "length"])
def test_a_compaction_is_charged_and_one_that_is_cut_off_replaces_nothing(rt, finish):
    class Compacting(FunctionModel):
        async def compact_messages(self, request_context, *, instructions=None):
            usage = RequestUsage(input_tokens=5000, output_tokens=200)
            return ModelResponse([TextPart("In short")], usage=usage, finish_reason=finish)

    class Compacts(AbstractCapability):
        async def before_model_request(self, ctx, request_context):
            await request_context.model.compact_messages(request_context)
            return request_context

    model = Compacting(answering("gpt-4o", "done", asked := []).function, model_name="gpt-4o")
    with pytest.raises(ow.IncompleteReply) if finish == "length" else contextlib.nullcontext():
        rt.run("r", durably(Agent(model, capabilities=[Compacts(), OncewardDurability()])), "go")
    assert (rt.get("r").snapshot().spent.tokens, len(asked)) == ((5200, 0) if finish == "length" else (6300, 1))


def test_a_hook_changes_its_workspace_by_an_effect_and_reads_it_by_a_step(rt, tmp_path):
    class Notes(AbstractCapability):
        async def before_run(self, ctx):
            await ctx.workspace.write_bytes("note", b"hello")
            assert await ctx.workspace.read_bytes("note") == b"hello"

    agent = agent_with([], capabilities=[LocalWorkspace(tmp_path), Notes()])
    results(rt, agent)
    (tmp_path / "note").unlink()
    rt.replay("r", agent)
    assert kinds(rt).count("effect.completed") == 1 and not (tmp_path / "note").exists()


@pytest.mark.parametrize("way", ["option", "run_stream", "handler"])
def test_streamed_text_is_emitted_and_charged_once(rt, way):
    seen = []

    async def handler(ctx, events):
        seen.extend([event.event_kind async for event in events])

    options = {"option": {"stream": True}, "run_stream": {}, "handler": {"event_stream_handler": handler}}[way]
    with Model(in_turn(Say("", PAY), Say("Paid up."))) as model:
        agent = Agent(served_by(model), tools=[pay], capabilities=[OncewardDurability(**options)])

        @ow.agent
        async def chat():
            if way != "run_stream":
                return (await agent.run("go")).output
            async with agent.run_stream("go") as response:
                return await response.get_output()

        assert rt.run("r", chat.options(budget=ow.Budget(usd=1))) == "Paid up."
        rt.replay("r", chat)
    assert [chunk.value for chunk in rt.get("r").stream()] == ["Paid", " up."] and len(model.requests) == 2
    assert seen.count("function_tool_call") == (way == "handler")
    (budget,) = rt.get("r").snapshot().budgets
    assert (budget.spent.tokens, budget.spent.usd) == (220, Decimal("0.0007"))


def test_a_changed_prompt_diverges_unless_the_model_is_declared_to_keep_its_replies(rt):
    def agent(instructions, **options):
        tools, durability = [Tool(pay, requires_approval=True)], OncewardDurability(**options)
        return durably(Agent(scripted(PAY), instructions=instructions, tools=tools, capabilities=[durability]))

    (wait,) = waits_of(rt, "r", agent("Be brief"), "go")
    rt.get("r").answer(wait.id, True)
    (wait,) = waits_of(rt, "r", agent("Be kind"), "go")
    assert (wait.kind, wait.detail.get("deadline")) == ("diverged", None)
    assert results(rt, agent("Be kind", model=ow.step(on_change="keep"))) == ["paid 5"]


def test_a_changed_tool_is_known_to_have_diverged_and_not_taken_for_a_slow_one(rt):
    def agent(name):
        durability = OncewardDurability(tools={"pay": ow.effect(name=name, approval=True)})
        return durably(Agent(scripted(PAY), tools=[pay], capabilities=[durability]))

    waits_of(rt, "r", agent("pay"), "go")
    (wait,) = [wait for wait in waits_of(rt, "r", agent("send"), "go") if wait.kind == "diverged"]
    assert not wait.detail.get("deadline")


def test_a_replay_matches_though_capabilities_and_rejected_outputs_are_given_random_ids(rt):
    class Manners(AbstractCapability):
        def get_instructions(self):
            return ["Be kind", lambda ctx: f"This is step {ctx.run_step}"]

        def get_toolset(self):
            return FunctionToolset([pay], id="till", instructions="Count twice")

    agent = Agent(scripted(PAY), system_prompt="Hello", capabilities=[Manners(), OncewardDurability()])

    @agent.output_validator
    def not_at_first(ctx, output):
        if not ctx.retry:
            raise ModelRetry("again")
        return output

    assert "again" in rt.run("r", durably(agent), "go")
    rt.replay("r", durably(agent))


def test_a_model_error_is_retried_as_declared_and_keeps_its_classes(rt):
    with Model(lambda request: Refuse(429)) as model:
        agent = Agent(served_by(model), capabilities=[OncewardDurability(model=ow.step(retries=1, backoff=0.01))])

        @ow.agent
        async def patient():
            try:
                await agent.run("go")
            except ModelHTTPError as error:
                return error.status_code, isinstance(error, ModelRateLimitError)

        assert rt.run("r", patient) == (429, True)
        rt.replay("r", patient)
    assert len(model.requests) == 2


def test_the_pause_before_a_poll_is_a_timer_whose_length_may_vary(rt):
    class Slow(FunctionModel):
        def continuation_delay(self, response):
            return random.uniform(0.01, 0.2)

    states = iter(["suspended", "complete"])
    model = Slow(lambda messages, info: ModelResponse([TextPart("ok")], state=next(states)), model_name="gpt-4o")
    agent = durably(Agent(model, capabilities=[OncewardDurability()]))
    rt.run("r", agent, "go")
    rt.replay("r", agent)
    assert any(entry.data.get("call", {}).get("name") == "sleep" for entry in rt.get("r").entries())


def test_secrets_and_deps_stay_off_the_disk(stage, rt):
    class Login(BaseModel):
        user: str
        password: SecretStr

    class Fills(AbstractCapability):
        async def before_tool_execute(self, ctx, *, call, tool_def, args):
            return args | {"login": Login(user="ada", password="secret-password")}

    def enter(ctx: RunContext[str], rooms: list[str], login: Login | None = None) -> int:
        rooms.clear()
        return len(ctx.deps + login.password.get_secret_value())

    settings = {"extra_headers": {"X-Tenant": "secret-header"}, "extra_body": {"key": "secret-body"}, "seed": 8675309}
    with Model(in_turn(Say("", [("enter", {"rooms": ["hall"]})]), Say("In."))) as model:
        capabilities = [Fills(), OncewardDurability()]
        agent = Agent(served_by(model), tools=[enter], model_settings=settings, capabilities=capabilities)
        assert rt.run("r", durably(agent, deps="secret-deps"), "go") == "In."
    assert model.requests[1].results == ["26"] and model.requests[1].headers["X-Tenant"] == "secret-header"
    assert stage.on_disk("8675309") and stage.on_disk("ada") and not stage.on_disk("secret-")


def test_a_slip_in_a_rule_is_not_blamed_on_arguments_that_pydantic_ai_has_validated(rt):
    class Payment(BaseModel):
        cents: int

    def pay(payment: Payment) -> str:
        return "paid"

    durability = OncewardDurability(tools={"pay": ow.effect(approval=lambda payment: payment.cent > 100)})
    clerk = Agent(TestModel(), tools=[pay], capabilities=[durability])

    @ow.agent
    async def agent():
        await clerk.run("Pay")

    with pytest.raises(AttributeError, match="cent"):
        rt.run("r", agent)

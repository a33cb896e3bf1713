"""The calls that a graph makes to models and tools: recorded, charged or refused."""

import asyncio
import functools
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Annotated

import httpx2
import pydantic
import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import (
    ModelCallLimitMiddleware,
    ModelRetryMiddleware,
    SummarizationMiddleware,
    ToolRetryMiddleware,
)
from langchain.tools import ToolRuntime, tool
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from langchain_core.tools import ToolException
from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import InjectedState, ToolNode
from langgraph.runtime import Runtime

import onceward as ow
from models import Model, Say, in_turn
from onceward.langgraph import OncewardMiddleware, OncewardSaver, durable
from stage import Fuse, Interrupt, kinds

THREAD = {"configurable": {"thread_id": "t"}}
ASK = {"messages": [("user", "Pay")]}
HOSTED = {
    "type": "mcp",
    "server_label": "bank",
    "server_url": "http://127.0.0.1/mcp",
    "authorization": "sk-of-the-bank",
}


def graph_of(rt, *nodes, budget=None, context=None):
    graph = StateGraph(MessagesState, context).add_sequence([(f"n{at}", it) for at, it in enumerate(nodes)])
    return graph.add_edge(START, "n0").compile(rt and OncewardSaver(rt, budget=budget))


def calling(*calls):
    """A node that asks for these tools, as a model would."""
    calls = [{"id": f"call_{at}", "name": name, "args": args} for at, (name, args) in enumerate(calls)]
    return lambda _: {"messages": [AIMessage("", tool_calls=calls)]}


def spent(rt):
    return rt.get("t").snapshot().spent.tokens, kinds(rt, "t").count("model.answered")


@pytest.fixture(params=["invoke", "ainvoke"])
def call(request):
    def call(graph, input=ASK, **options):
        result = getattr(durable(graph), request.param)(input, THREAD, **options)
        return (asyncio.run(result) if request.param == "ainvoke" else result)["messages"]

    return call


@pytest.fixture
def provider():
    with Model(in_turn(Say("Good day."))) as model:
        model.chat = lambda **options: ChatOpenAI(**{"model": "gpt-4o"} | options, base_url=model.url, api_key="none")
        yield model


class TestWhatWouldGoUnrecorded:
    def test_a_model_in_a_node_is_refused_though_the_node_catches_errors(self, rt, provider, call):
        def node(state):
            try:
                provider.chat().invoke("Hi", {"callbacks": [BaseCallbackHandler()]})
            except Exception:
                return None

        async def async_node(state):
            await provider.chat().ainvoke("Hi")

        with pytest.raises(ow.Invalid, match=r"node n0 calls a model .* onceward.langgraph.durable\(model\)"):
            call(graph_of(rt, node))
        with pytest.raises(ow.Invalid, match="calls a model"):
            asyncio.run(durable(graph_of(rt, async_node)).ainvoke(None, THREAD))
        assert provider.requests == []

    def test_a_tool_is_refused_unless_it_is_itself_an_effect(self, rt, call):
        paid = []

        def pay(cents: int) -> str:
            """Pays."""
            paid.append(cents)
            return "paid"

        effect = ow.effect(pay)
        for node in (ToolNode([pay], handle_tool_errors=True), lambda _: tool(pay).invoke({"cents": 5})):
            with pytest.raises(ow.Invalid, match="calls the tool pay outside"):
                call(graph_of(rt, calling(("pay", {"cents": 5})), node))
        assert paid == []
        assert call(graph_of(rt, calling(), ToolNode([effect])), None)[-1].text == "paid" and paid == [5]

    @pytest.mark.parametrize(
        ("middleware", "words", "requests"),
        [
            ([], "calls a model outside a step", 0),
            ([OncewardMiddleware(), ModelRetryMiddleware()], "wraps model calls", 0),
            ([OncewardMiddleware(), ToolRetryMiddleware()], "wraps tool calls", 1),
        ],
    )
    def test_middleware_that_is_missing_or_not_last_is_refused(self, rt, provider, call, middleware, words, requests):
        paid = []
        pay = tool("pay", description="Pays.")(lambda: paid.append(1))
        provider.script = in_turn(Say("", [("pay", {})]), Say("Done."))

        def agent(middleware):
            return create_agent(provider.chat(), [pay], middleware=middleware, checkpointer=OncewardSaver(rt))

        with pytest.raises(ow.Invalid, match=words):
            call(agent(middleware))
        assert (len(provider.requests), paid) == (requests, [])
        mended = [
            ModelRetryMiddleware(),
            ToolRetryMiddleware(),
            OncewardMiddleware(),
            ModelCallLimitMiddleware(run_limit=9),
        ]
        assert call(agent(mended), None)[-1].text == "Done." and paid == [1]


class TestModels:
    @pytest.mark.parametrize("way", ["invoke", "ainvoke", "stream", "astream", "batch"])
    def test_a_durable_model_is_asked_and_charged_once(self, rt, provider, way):
        model, fuse = durable(provider.chat()).bind_tools([{"name": "pay", "parameters": {}}]), Fuse()

        async def node(state):
            match way:
                case "invoke" | "batch":
                    reply = model.batch(["Hi"])[0] if way == "batch" else model.invoke("Hi")
                case "ainvoke":
                    reply = await model.ainvoke("Hi")
                case _:
                    (reply,) = list(model.stream("Hi")) if way == "stream" else [it async for it in model.astream("Hi")]
            fuse()
            return {"messages": [reply]}

        graph = durable(graph_of(rt, node))
        with pytest.raises(Interrupt):
            asyncio.run(graph.ainvoke(ASK, THREAD))
        assert asyncio.run(graph.ainvoke(None, THREAD))["messages"][-1].text == "Good day."
        assert [it.tools for it in provider.requests] == [["pay"]] and spent(rt) == (110, 1)

    def test_a_structured_reply_keeps_its_class_on_a_replay(self, rt, provider):
        class Plan(pydantic.BaseModel):
            cents: int = pydantic.Field(alias="amount")

        provider.script, seen, fuse = in_turn(Say('{"amount": 5}')), [], Fuse()
        model = durable(provider.chat()).with_structured_output(Plan)
        graph = durable(graph_of(rt, lambda _: (seen.append(model.invoke("Plan")), fuse())[0]))
        with pytest.raises(Interrupt):
            graph.invoke(ASK, THREAD)
        graph.invoke(None, THREAD)
        assert seen == [Plan(amount=5)] * 2 and len(provider.requests) == 1

    def test_a_graphs_stream_has_the_tokens_and_asks_any_server_for_usage(self, rt, provider):
        agent = create_agent(
            durable(provider.chat()), middleware=[OncewardMiddleware()], checkpointer=OncewardSaver(rt)
        )
        chunks = durable(agent).stream(ASK, THREAD, stream_mode="messages")
        assert [chunk.text for chunk, _ in chunks if chunk.text] == ["Good", " day."]
        assert provider.requests[0].body["stream_options"] == {"include_usage": True} and spent(rt) == (110, 1)

    @pytest.mark.parametrize("langchain_checks", [False, True])
    def test_a_stream_that_just_stops_is_no_reply(self, rt, provider, langchain_checks):
        provider.interrupt = lambda request, sent: sent == 2
        model = durable(provider.chat(streaming=True, require_finish_signal=langchain_checks))
        with pytest.raises(ow.IncompleteReply):
            durable(graph_of(rt, lambda _: {"messages": [model.invoke("Hi")]})).invoke(ASK, THREAD)

    @pytest.mark.parametrize("wrap", [durable, lambda it: it])
    @pytest.mark.parametrize("awaited", [False, True])
    def test_a_model_inside_a_step_is_charged_once(self, rt, provider, wrap, awaited):
        model = wrap(provider.chat(max_tokens=50))
        think = ow.step(name="think")(lambda: [it.text for it in model.batch(["Hi", "Ho"])])

        @ow.step
        async def think_async():
            return [it.content for it in await model.abatch(["Hi", "Ho"])]

        async def node(state):
            return {"messages": await think_async() if awaited else think()}

        asyncio.run(durable(graph_of(rt, node, budget=ow.Budget(usd=1))).ainvoke(ASK, THREAD))
        assert spent(rt) == (220, 2)

    def test_inside_a_step_a_model_needs_a_price_and_may_not_act(self, rt, provider):
        models = {
            "no known price": provider.chat(model="our-deployment"),
            "effect": provider.chat().bind_tools([HOSTED]),
        }
        for words, model in models.items():
            think = ow.step(name="think")(lambda: model.invoke("Hi").text)  # noqa: B023
            graph = durable(graph_of(rt, lambda _: think(), budget=ow.Budget(usd=1)))  # noqa: B023
            with pytest.raises(ow.Waiting, match=words):
                graph.invoke(ASK, {"configurable": {"thread_id": words[:2]}})
        assert provider.requests == []

    def test_inside_an_effect_only_a_model_that_will_not_retry_may_act(self, rt, provider):
        sent = []
        transport = httpx2.MockTransport(
            lambda it: sent.append(it) or httpx2.Response(500, headers={"retry-after-ms": "1"})
        )
        chat = functools.partial(provider.chat, http_client=httpx2.Client(transport=transport))

        def act(thread, model):
            ask = ow.effect(name="act")(lambda: model.bind_tools([HOSTED]).invoke("Hi").text)
            durable(graph_of(rt, lambda _: ask())).invoke(ASK, {"configurable": {"thread_id": thread}})

        with pytest.raises(ow.Invalid, match="could send it again"):
            act("plain", chat())
        for thread, model in {"durable": durable(chat()), "once": chat(max_retries=0)}.items():
            with pytest.raises(ow.Waiting, match="doubt"):
                act(thread, model)
        assert len(sent) == 2

    @pytest.mark.parametrize("cut_off", [False, True])
    def test_only_a_whole_summary_takes_the_place_of_the_history(self, rt, provider, monkeypatch, cut_off):
        monkeypatch.setattr("tenacity.nap.time", SimpleNamespace(sleep=lambda _: None))
        provider.script = lambda request: Say("In short", cut_off=cut_off)
        summaries = SummarizationMiddleware(durable(provider.chat()), trigger=("messages", 3), keep=("messages", 1))
        middleware = [summaries, OncewardMiddleware()]
        agent = durable(create_agent(provider.chat(), middleware=middleware, checkpointer=OncewardSaver(rt)))
        history = {"messages": [("user", "One"), ("ai", "Two"), ("user", "Three")]}
        if cut_off:
            with pytest.raises(ow.IncompleteReply):
                agent.invoke(history, THREAD)
            assert [it.text for it in agent.get_state(THREAD).values["messages"]] == ["One", "Two", "Three"]
        else:
            assert "In short" in agent.invoke(history, THREAD)["messages"][0].text and spent(rt) == (220, 2)

    def test_usage_that_lacks_the_input_leaves_the_ceiling_standing(self, rt):
        reply = AIMessage("Done.", usage_metadata={"input_tokens": 0, "output_tokens": 1, "total_tokens": 1})
        model = durable(GenericFakeChatModel(messages=iter([reply])))
        durable(graph_of(rt, lambda _: {"messages": [model.invoke("x" * 500, max_tokens=50)]})).invoke(ASK, THREAD)
        assert 550 < spent(rt)[0] < 700

    def test_a_paused_turn_is_continued_and_anthropics_usage_is_charged_in_full(self, rt):
        """The fields are those that `langchain-anthropic` 1.9 fills in."""
        cached = {
            "cache_read": 0,
            "cache_creation": 0,
            "ephemeral_5m_input_tokens": 0,
            "ephemeral_1h_input_tokens": 1000,
        }
        usage = {"input_tokens": 1000, "output_tokens": 0, "total_tokens": 1000, "input_token_details": cached}
        compaction = {"type": "compaction", "input_tokens": 2000, "output_tokens": 100}
        details = {
            "model_provider": "anthropic",
            "model_name": "claude-haiku-4-5",
            "usage": {"iterations": [compaction]},
        }
        replies = [
            AIMessage(content, usage_metadata=usage, response_metadata=details | {"stop_reason": reason})
            for content, reason in [([{"type": "compaction", "content": "So"}], "pause_turn"), ("Done.", "end_turn")]
        ]
        model = GenericFakeChatModel(messages=iter(replies))
        agent = create_agent(model, middleware=[OncewardMiddleware()], checkpointer=OncewardSaver(rt))
        assert durable(agent).invoke(ASK, THREAD)["messages"][-1].text == "Done."
        # An hour in the cache costs twice as much as plain input.
        assert (
            rt.get("t").snapshot().spent.usd == ow.price("claude-haiku-4-5", input_tokens=6000, output_tokens=100).usd
        )


class TestTools:
    def test_a_tool_node_replays_its_calls_inside_any_wrapper_of_its_own(self, rt, call):
        paid, fuse = [], Fuse()
        pay = tool("pay", description="Pays.")(lambda: paid.append(1) or "paid")
        node = ToolNode([pay], wrap_tool_call=lambda request, handler: (handler(request), fuse())[0])
        graph = graph_of(rt, calling(("pay", {})), durable(node))
        with pytest.raises(Interrupt):
            call(graph)
        assert call(graph, None)[-1].text == "paid" and paid == [1]

    def test_a_misfit_frees_its_key_and_a_tools_own_validation_error_is_a_doubt(self, rt, call):
        paid = []

        def pay(cents: int, state: Annotated[dict, InjectedState]) -> int:
            """Pays."""
            paid.append(cents)
            return pydantic.TypeAdapter(int).validate_python("the bank's garbled receipt")

        node = durable(ToolNode([pay]), tools={"pay": ow.effect(once=lambda cents: "order")})
        with pytest.raises(ow.Waiting, match="doubt"):
            call(graph_of(rt, calling(("pay", {"cents": "lots"})), node, calling(("pay", {"cents": 5})), node))
        assert paid == [5]

    def test_only_the_tool_itself_can_put_an_effects_error_into_words(self, rt, call):
        @tool
        def pay(cents: int) -> str:
            """Pays."""
            raise {1: ToolException("Too little"), 2: KeyError("No card"), 3: TimeoutError()}[cents]

        pay.handle_tool_error = True
        node = durable(ToolNode([pay], handle_tool_errors=True), tools={"pay": ow.effect(fails=KeyError)})
        graph = graph_of(rt, *(it for cents in (1, 2, 3) for it in (calling(("pay", {"cents": cents})), node)))
        with pytest.raises(ow.Waiting, match="doubt"):
            call(graph)
        told = [it.text for it in graph.get_state(THREAD).values["messages"] if it.type == "tool"]
        assert len(told) == 2 and told[0] == "Too little" and "No card" in told[1]

    @pytest.mark.parametrize("where", ["graph", "subgraph", "subgraph with its own context"])
    def test_a_finished_tools_change_to_the_context_lasts_until_the_next_input(self, rt, call, where):
        @dataclass
        class Order:
            cards: list = field(default_factory=lambda: ["A", "B", "C"])

        def decline(runtime: ToolRuntime[Order]) -> str:
            """Drops a card."""
            return runtime.context.cards.pop(0)

        def look(state, runtime: Runtime[Order]):
            fuse()
            return {"messages": ["".join(runtime.context.cards)]}

        fuse, nodes = Fuse(), [calling(("decline", {})), durable(ToolNode([decline])), look]
        inner = graph_of(None, *nodes, context=Order)
        nested = {"subgraph": [inner], "subgraph with its own context": [lambda it: inner.invoke(it, context=Order())]}
        graph = graph_of(rt, *nested.get(where, nodes), context=Order)
        with pytest.raises(Interrupt):
            call(graph, context=Order())
        assert call(graph, None, context={"cards": ["A", "B", "C"]})[-1].text == "BC"
        assert call(graph, context=Order())[-1].text == "BC"

    @pytest.mark.parametrize("resumed_with", ["the same", "a fresh one", "a fresh one with no notes"])
    def test_a_resume_has_what_the_context_had_from_earlier_inputs_or_is_refused(self, rt, call, resumed_with):
        @dataclass
        class Order:
            card: str = "default"
            notes: list = field(default_factory=list)

        def choose(runtime: ToolRuntime[Order]) -> str:
            """Chooses a card."""
            runtime.context.card = "B"
            return note(runtime)

        def note(runtime: ToolRuntime[Order]) -> str:
            """Takes a note."""
            runtime.context.notes.append(len(runtime.context.notes))
            return "noted"

        def pay(state, runtime: Runtime[Order]):
            if len(runtime.context.notes) == 3:
                fuse()
            return {"messages": [f"{runtime.context.card} {runtime.context.notes}"]}

        def ask(state):
            return calling((state["messages"][-1].text, {}))(state)

        fuse, order = Fuse(), Order()
        graph = graph_of(rt, ask, durable(ToolNode([choose, note])), pay, context=Order)
        for name in ("choose", "note"):
            call(graph, {"messages": [name]}, context=order)
        with pytest.raises(Interrupt):
            call(graph, {"messages": ["note"]}, context=order)
        if resumed_with == "a fresh one with no notes":
            with pytest.raises(ow.Invalid, match=r"context\.notes is not as it was when the thread's last input came"):
                call(graph, None, context=Order())
        given = order if resumed_with == "the same" else Order(notes=[0, 1])
        assert call(graph, None, context=given)[-1].text == "B [0, 1, 2]"
        assert call(graph, {"messages": ["note"]}, context=Order())[-1].text == "default [0]"

    def test_a_resume_does_not_wait_for_the_change_that_came_with_another_runs_result(self, rt):
        def refund(runtime: ToolRuntime[dict]) -> str:
            """Refunds."""
            runtime.context["refunded"] = True
            return "refunded"

        def mail(runtime: ToolRuntime[dict]) -> str:
            """Sends a mail."""
            return f"mailed {runtime.context}"

        refunding = durable(ToolNode([refund]), tools={"refund": ow.effect(once=lambda: "7")})
        mailing = durable(ToolNode([mail]), tools={"mail": ow.effect(approval=True)})
        graph = durable(graph_of(rt, calling(("refund", {})), refunding, calling(("mail", {})), mailing))
        for id, context in (("first", {"refunded": True}), ("second", {"refunded": False})):
            thread = {"configurable": {"thread_id": id}}
            with pytest.raises(ow.Waiting) as waiting:
                graph.invoke(ASK, thread, context={"refunded": False})
            rt.get(id).answer(waiting.value.waits[0].id, True)
            assert graph.invoke(None, thread, context={"refunded": False})["messages"][-1].text == f"mailed {context}"

    def test_a_replay_check_says_that_it_cannot_check_a_thread(self, rt, call, monkeypatch):
        monkeypatch.setenv("ONCEWARD_REPLAY_AGENT", "langgraph")
        with pytest.raises(ow.Invalid, match="cannot check a LangGraph thread"):
            call(graph_of(rt, lambda _: None))

    def test_a_context_that_is_given_again_is_not_changed_twice(self, rt):
        def decline(runtime: ToolRuntime[dict]) -> str:
            """Drops a card."""
            return runtime.context["cards"].pop(0)

        fuse, context = Fuse(), {"cards": ["A", "B", "C"]}
        graph = durable(graph_of(rt, calling(("decline", {})), durable(ToolNode([decline])), lambda _: fuse()))
        with pytest.raises(Interrupt):
            graph.invoke(ASK, THREAD, context=context)
        graph.invoke(None, THREAD, context=context)
        assert context == {"cards": ["B", "C"]}

    def test_durable_says_what_it_takes(self, rt, provider):
        for given, options, words in [
            (provider.chat() | str, {}, "make a model durable first"),
            (provider.chat(), {"tools": {}}, "tools= is for a ToolNode"),
            (graph_of(rt, lambda _: None), {"model": ow.effect}, "model= is for a chat model"),
            (durable(ToolNode([])), {}, "already durable"),
        ]:
            with pytest.raises(ow.Invalid, match=words):
                durable(given, **options)

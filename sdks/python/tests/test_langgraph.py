"""LangGraph on Onceward: the checkpointer, the wrapper and the middleware."""

import asyncio
import json
import operator
import random
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, TypedDict

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_openai import ChatOpenAI
from langgraph.channels.delta import DeltaChannel
from langgraph.checkpoint.conformance import checkpointer_test, validate
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, Send, interrupt

import onceward as ow
from models import Model, Say, in_turn
from onceward.langgraph import OncewardMiddleware, OncewardSaver, durable
from onceward.langgraph._lease import Invocation
from stage import Fuse, Interrupt, eventually, kinds

THREAD = {"configurable": {"thread_id": "t"}}


class State(TypedDict, total=False):
    said: Annotated[list, operator.add]


def graph_of(rt, *nodes, parallel=False, state=State):
    graph, last = StateGraph(state), START
    for number, node in enumerate(nodes):
        graph.add_node(f"n{number}", node).add_edge(last, f"n{number}")
        last = START if parallel else f"n{number}"
    return graph.compile(rt and OncewardSaver(rt))


@pytest.fixture(params=["invoke", "ainvoke", "stream", "astream"])
def call(request):
    """Runs a graph on `THREAD` in one of its four ways, and returns its last state."""

    async def collect(chunks):
        return [chunk async for chunk in chunks]

    def call(graph, input, config=THREAD):
        way = getattr(durable(graph), request.param)
        if "invoke" in request.param:
            return way(input, config) if request.param == "invoke" else asyncio.run(way(input, config))
        chunks = way(input, config, stream_mode="values")
        return (list(chunks) if request.param == "stream" else asyncio.run(collect(chunks)))[-1]

    return call


class TestSaver:
    def test_langgraphs_conformance_suite_passes_whole(self, anywhere):
        @checkpointer_test(name="OncewardSaver")
        async def saver():
            yield OncewardSaver(anywhere)

        results = asyncio.run(validate(saver)).results.values()
        assert [failure for result in results for failure in result.failures] == []
        assert (sum(it.tests_passed for it in results), sum(it.tests_skipped for it in results)) == (81, 0)

    def test_a_conversation_takes_linear_space_though_each_turn_has_a_new_runtime(self, stage):
        rng, sizes = random.Random(0), []
        for turn in range(60):
            with ow.Runtime(stage.store) as rt:
                graph = graph_of(rt, lambda _: {"messages": [("ai", rng.randbytes(1000).hex())]}, state=MessagesState)
                state = durable(graph).invoke({"messages": [("user", "more")]}, THREAD)
            if turn % 20 == 19:
                sizes.append(stage.sql("SELECT sum(length(payload)) FROM entries")[0][0])
        assert len(state["messages"]) == 120 and sizes[2] - sizes[1] < 1.25 * sizes[0]

    def test_delta_channels_survive_pruning_and_copying(self, rt):
        class Deltas(TypedDict):
            said: Annotated[list, DeltaChannel(lambda old, new: [*old, *sum(new, [])], snapshot_frequency=4)]  # noqa: RUF017

        graph = graph_of(rt, lambda _: {"said": ["b"]}, state=Deltas)
        for _ in range(5):
            graph.invoke({"said": ["a"]}, THREAD)
        graph.checkpointer.prune(["t"])
        graph.checkpointer.copy_thread("t", "u")
        assert 1 < len(list(graph.get_state_history(THREAD))) < 8
        assert [graph.get_state({"configurable": {"thread_id": id}}).values["said"] for id in "tu"] == [
            ["a", "b"] * 5
        ] * 2

    def test_nobody_else_writes_to_a_thread_that_is_running_or_to_another_agents_run(self, rt):
        def meddle(state):
            with ThreadPoolExecutor() as pool, pytest.raises(ow.Conflict, match="is running"):
                pool.submit(graph.update_state, THREAD, {"said": ["x"]}).result()

        durable(graph := graph_of(rt, meddle)).invoke({}, THREAD)
        graph.update_state(THREAD, {"said": ["later"]})
        assert graph.get_state(THREAD).values == {"said": ["later"]}
        rt.run("other", ow.agent(name="a")(lambda: None))
        with pytest.raises(ow.Conflict, match="the agent a"):
            graph_of(rt, lambda _: None).invoke({}, {"configurable": {"thread_id": "other"}})


class TestWrapper:
    @pytest.mark.filterwarnings("ignore:`durability` has no effect")
    def test_a_resume_repeats_no_effect_and_is_not_held_by_finished_tasks(self, rt, call):
        paid, fuse = [], Fuse()
        pay = ow.effect(name="pay")(lambda what: paid.append(what) or what)
        inner = graph_of(None, lambda _: {"said": [pay("inner")]}, lambda _: fuse())
        inner.checkpointer = False
        graph = graph_of(
            rt,
            lambda _: {"said": [pay("same")]},
            lambda _: inner.invoke({}, durability="async"),
            lambda _: {"said": [pay("same")]},
        )
        with pytest.raises(Interrupt):
            call(graph, {"said": ["go"]})
        assert call(graph, {"said": ["go"]}) == {"said": ["go", "same", "inner", "same"]}
        assert paid == ["same", "inner", "same"] and [wait.kind for wait in rt.get("t").waits] == ["idle"]
        assert len(call(graph, {"said": ["go"]})["said"]) == 8 and len(paid) == 6

    def test_equal_sends_are_separate_tasks(self, rt):
        paid, fuse = [], Fuse()
        pay = ow.effect(name="pay")(lambda: paid.append(1))
        graph = StateGraph(State).add_node("pay", lambda _: (pay(), len(paid) == 3 and fuse(), {"said": ["paid"]})[-1])
        graph = durable(graph.add_conditional_edges(START, lambda _: [Send("pay", {})] * 3).compile(OncewardSaver(rt)))
        with pytest.raises(Interrupt):
            graph.invoke({}, THREAD)
        assert (graph.invoke(None, THREAD), len(paid)) == ({"said": ["paid"] * 3}, 3)

    def test_a_task_that_comes_back_with_other_arguments_has_diverged(self, rt):
        amounts, paid, fuse = iter([1, 2]), [], Fuse()
        pay = ow.effect(name="pay")(lambda cents: paid.append(cents))
        graph = durable(graph_of(rt, lambda _: (pay(next(amounts)), fuse())[0]))
        with pytest.raises(Interrupt):
            graph.invoke({}, THREAD)
        with pytest.raises(ow.Waiting, match="diverged"):
            graph.invoke(None, THREAD)
        assert paid == [1]

    def test_an_async_task_with_other_arguments_is_not_taken_for_a_slow_one(self, rt):
        amounts, fuse = iter([1, 2]), Fuse()

        @ow.effect
        async def pay(cents):
            pass

        async def payer(_):
            await pay(next(amounts))
            fuse()

        graph = durable(graph_of(rt, payer))
        with pytest.raises(Interrupt):
            asyncio.run(graph.ainvoke({}, THREAD))
        with pytest.raises(ow.Waiting) as waiting:
            asyncio.run(graph.ainvoke(None, THREAD))
        assert [(wait.kind, wait.detail.get("deadline")) for wait in waiting.value.waits] == [("diverged", None)]

    def test_work_that_a_node_did_not_await_is_done_before_the_graph_returns(self, rt):
        sent, tasks = [], []

        @ow.effect
        async def mail():
            sent.append(1)

        async def later():
            await asyncio.sleep(0.2)
            await mail()

        async def node(_):
            tasks.append(asyncio.ensure_future(later()))

        asyncio.run(durable(graph_of(rt, node)).ainvoke({}, THREAD))
        assert sent == [1]

    def test_a_failed_step_is_tried_again_though_a_sibling_has_paid_since(self, rt, call):
        outcomes, paid = iter([ValueError("down"), "up"]), []
        pay = ow.effect(name="pay")(lambda: paid.append(1))

        @ow.step
        def read():
            if isinstance(outcome := next(outcomes), Exception):
                raise outcome
            return outcome

        def reader(state):
            try:
                return {"said": [read()]}
            finally:
                eventually(lambda: "effect.completed" in kinds(rt, "t"))

        def payer(state):
            eventually(lambda: "step.failed" in kinds(rt, "t"))
            pay()

        graph = graph_of(rt, reader, payer, parallel=True)
        with pytest.raises(ValueError, match="down"):
            call(graph, {})
        assert rt.get("t").status == "failed"
        assert (call(graph, None), paid) == ({"said": ["up"]}, [1])

    def test_a_doubt_holds_back_new_input_too(self, rt, call):
        graph = graph_of(rt, lambda _: {"said": [ow.effect(name="pay")(lambda: 1 / 0)()]})
        for input in ({}, None, {"said": ["other"]}):
            with pytest.raises(ow.Waiting, match="doubt"):
                call(graph, input)
        rt.get("t").settle(rt.get("t").waits[0].id, ow.Happened("paid"))
        assert call(graph, None) == {"said": ["paid"]}

    def test_an_answer_that_comes_before_the_thread_parks_repeats_no_effect(self, rt, monkeypatch):
        paid, ask = [], Invocation._ask
        pay = ow.effect(lambda: paid.append(1), name="pay")

        def answering(self, interrupt):
            question = ask(self, interrupt)
            if not rt.get("t").waits and "question.answered" not in kinds(rt, "t"):
                question.post().wait()
                rt.get("t").answer(rt.get("t").waits[0].id, "yes")
                eventually(lambda: question.post().wait())
            return question

        monkeypatch.setattr(Invocation, "_ask", answering)
        graph = graph_of(rt, lambda _: {"said": [pay(), interrupt("go?")]})
        assert (durable(graph).invoke({}, THREAD), paid) == ({"said": [None, "yes"]}, [1])

    def test_a_thread_that_is_deleted_starts_afresh(self, rt):
        paid = []
        pay = ow.effect(lambda what: paid.append(what), name="pay")
        graph = graph_of(rt, lambda state: {"said": [pay(state["said"][0])]})
        for what in "aab":
            durable(graph).invoke({"said": [what]}, THREAD)
            graph.checkpointer.delete_thread("t")
        assert paid == ["a", "a", "b"]

    def test_interrupts_are_questions_that_the_command_line_answers(self, rt, stage, call):
        def twice(state):
            return {"said": [interrupt("first", response_schema=int), interrupt("second")]}

        graph = graph_of(rt, twice, lambda _: {"said": [interrupt("beside")]}, parallel=True)
        assert "__interrupt__" in call(graph, {})

        def asked():
            waits = json.loads(stage.cli("show", "t", "--json"))["waits"]
            return {it["detail"]["question"]["value"]: it["id"] for it in waits}

        assert sorted(asked()) == ["beside", "first"]
        assert "integer" in stage.cli("answer", "t", asked()["first"], "one", code=1)
        with pytest.raises(ow.Conflict, match="2 interrupts"):
            call(graph, Command(resume=1))
        stage.cli("answer", "t", asked()["first"], "1")
        call(graph, None)
        stage.cli("answer", "t", asked()["second"], "two")
        assert call(graph, Command(resume="three")) == {"said": [1, "two", "three"]}
        with pytest.raises(ow.Conflict):
            call(graph, Command(resume="too late"))

    def test_eight_processes_that_resume_one_interrupt_fire_once(self, stage):
        source = """
            import sys
            from langgraph.func import entrypoint
            from langgraph.types import Command, interrupt
            from onceward.langgraph import OncewardSaver, durable

            pay = ow.effect(name="pay")(lambda cents: world.note("paid", cents) or cents)
            graph = durable(entrypoint(OncewardSaver(ow.Runtime()))(lambda _: pay(interrupt("How much?"))))
            if cents := int(sys.argv[1]):
                world.note("ready")
                world.wait_for("ready", 8)
            config = {"configurable": {"thread_id": "t"}}
            world.tell(lambda: str(graph.invoke(Command(resume=cents) if cents else 0, config)))
        """
        assert "How much?" in stage.run(source, 0)["result"]
        told = [stage.finish(racer) for racer in [stage.start(source, cents) for cents in range(1, 9)]]
        (paid,) = stage.notes("paid")
        assert told.pop(paid - 1) == {"result": str(paid)} and {it["code"] for it in told} == {"conflict"}

    def test_going_back_to_a_checkpoint_runs_from_there(self, rt):
        numbers = iter(range(9))
        draw = ow.step(name="draw")(lambda: next(numbers))
        graph = durable(graph_of(rt, *[lambda _: {"said": [draw()]}] * 2))
        assert graph.invoke({}, THREAD) == {"said": [0, 1]}
        before = next(state for state in graph.get_state_history(THREAD) if state.next == ("n1",))
        assert graph.invoke(None, before.config) == {"said": [0, 2]}

    def test_a_reader_that_stops_gives_the_lease_back(self, rt):
        graph = durable(graph_of(rt, *[lambda _: {"said": [1]}] * 2))
        chunks = graph.stream({}, THREAD)
        next(chunks)
        chunks.close()
        assert (rt.get("t").status, graph.invoke(None, THREAD)) == ("queued", {"said": [1, 1]})

    def test_it_refuses_to_run_undurably(self, rt):
        with pytest.raises(ow.Invalid, match="OncewardSaver"):
            durable(graph_of(None, lambda _: None)).invoke({}, THREAD)
        with pytest.raises(ow.Invalid, match="sync"):
            durable(graph_of(rt, lambda _: None)).invoke({}, THREAD, durability="exit")


class TestMiddleware:
    ASK = {"messages": [("user", "Pay")]}  # noqa: RUF012

    @pytest.fixture
    def agent(self, rt, stage):
        def agent(pay, /, *before, **declared):
            pay.__name__, pay.__doc__ = "pay", "Pays."
            self.model = stage.enter_context(Model(in_turn(Say("", [("pay", {})]), Say("Done."))))
            model = ChatOpenAI(model="gpt-4o", base_url=self.model.url, api_key="none")
            middleware = [*before, OncewardMiddleware(tools=declared)]
            return create_agent(model, [pay], middleware=middleware, checkpointer=OncewardSaver(rt))

        return agent

    def test_an_interrupt_inside_a_tool_is_no_doubt(self, agent, call):
        graph = agent(lambda: f"paid {interrupt('How much?')}")
        call(graph, self.ASK)
        assert call(graph, Command(resume=5))["messages"][-2].text == "paid 5"

    def test_langchains_own_approvals_are_questions(self, rt, stage, agent):
        graph = durable(agent(lambda: "paid", HumanInTheLoopMiddleware({"pay": True})))
        graph.invoke(self.ASK, THREAD)
        stage.cli("answer", "t", rt.get("t").waits[0].id, '{"decisions": [{"type": "approve"}]}')
        assert graph.invoke(None, THREAD)["messages"][-2].text == "paid"

    def test_a_misspelt_tool_or_a_missing_wrapper_is_refused(self, agent):
        with pytest.raises(ow.Invalid, match="'pya'"):
            durable(agent(lambda: 1 / 0, pya=ow.step)).invoke(self.ASK, THREAD)
        with pytest.raises(ow.Invalid, match="outside a run"):
            agent(lambda: 1 / 0).invoke(self.ASK, {"configurable": {"thread_id": "u"}})


@pytest.mark.parametrize("nodes", [1, 2])
def test_a_node_whose_code_has_changed_has_diverged_for_good(stage, call, nodes):
    pay = ow.effect(name="pay")(lambda cents: cents)

    def diverged(cents):
        graph = graph_of(rt, *[lambda _: {"said": [pay(cents), ow.ask("go on")]}] * nodes, parallel=True)
        with pytest.raises(ow.Waiting) as waiting:
            call(graph, {"said": []})
        return [wait.detail.get("deadline") for wait in waiting.value.waits if wait.kind == "diverged"]

    with ow.Runtime(stage.store, grace=0.05) as rt:
        assert (diverged(5), diverged(7)) == ([], [None])

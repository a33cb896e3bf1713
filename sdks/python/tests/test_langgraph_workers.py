"""Workers go on with LangGraph threads, people see and edit their state, and a graph runs inside a turn."""

import asyncio
import contextlib
import dataclasses
import json
import operator
import threading
from datetime import date
from typing import Annotated, TypedDict

import pytest
from langchain.agents import create_agent
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.tools import tool
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.errors import GraphRecursionError
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.types import Command, Send, interrupt
from pydantic import BaseModel, SecretStr

import onceward as ow
from onceward.langgraph import OncewardMiddleware, OncewardSaver, durable
from onceward.langgraph._lease import Invocation
from onceward.langgraph._settings import Settings
from stage import PATIENCE, Fuse, Interrupt, beside_a_worker, eventually, kinds, only_wait

THREAD = {"configurable": {"thread_id": "t"}}


class State(TypedDict, total=False):
    said: Annotated[list, operator.add]
    cents: int
    thing: object


def chain(*nodes, state=State):
    graph, last = StateGraph(state), START
    for number, node in enumerate(nodes):
        graph.add_node(f"n{number}", node).add_edge(last, last := f"n{number}")
    return graph


def graph_of(rt, *nodes, name="support", state=State, **options):
    return durable(chain(*nodes, state=state).compile(OncewardSaver(rt), **options), name=name)


def asks(_):
    return {"said": [interrupt("go?")]}


def answer(rt, value="yes", id="t"):
    rt.get(id).answer(only_wait(rt.get(id), "question").id, value)


def works_until(rt, kind, *graphs, id="t", **options):
    return beside_a_worker(rt, lambda: only_wait(rt.get(id), kind), *graphs, **options)


def replace(path, value):
    return [{"op": "replace", "path": path, "value": value}]


class Scripted(GenericFakeChatModel):
    """Asks for a refund whenever a person has spoken last, and otherwise repeats the tool's result."""

    messages: object = None
    heard: list

    def bind_tools(self, *_, **__):
        return self

    def _generate(self, messages, *args, **kwargs):
        self.heard.append([it.text for it in messages])
        calls = [{"id": f"call-{len(self.heard)}", "name": "refund", "args": {"cents": 1250}}]
        reply = AIMessage("", tool_calls=calls) if messages[-1].type == "human" else AIMessage(messages[-1].text)
        return GenericFakeChatModel(messages=iter([reply]))._generate(messages)


def refunder(paid, saver=None, after=lambda: None, **declared):
    def refund(cents: int) -> str:
        """Refunds."""
        paid.append(cents)
        after()
        return f"refunded {cents}"

    model, middleware = Scripted(heard=[]), [OncewardMiddleware(tools=declared)]
    return durable(create_agent(model, [refund], middleware=middleware, checkpointer=saver, name="desk")), model


class TestWorkers:
    def test_a_thread_whose_process_was_killed_goes_on_by_itself(self, rt, stage):
        source = """
            import sys, time
            from langgraph.graph import START, StateGraph
            from onceward.langgraph import OncewardSaver, durable

            pay = ow.effect(name="pay")(lambda whom: world.note("paid", whom))

            def second(state, config):
                pay(config["configurable"]["customer"])
                if sys.argv[1] == "caller":
                    world.note("stuck")
                    time.sleep(60)
                pay("last")

            builder = StateGraph(dict).add_node("first", lambda _: pay("first")).add_node(second)
            builder.add_edge(START, "first").add_edge("first", "second")
            rt = ow.Runtime()
            graph = durable(builder.compile(OncewardSaver(rt), name="support"))
            if sys.argv[1] == "caller":
                graph.invoke({}, {"configurable": {"thread_id": "t", "customer": "c9"}})
            rt.work(graph)
        """
        caller, worker = stage.start(source, "caller"), stage.start(source, "worker")
        eventually(lambda: stage.notes("stuck") and "support" in stage.cli("workers"))
        assert kinds(rt, "t").count("run.leased") == 1
        caller.kill()
        only_wait(rt.get("t"), "idle")
        assert stage.notes("paid") == ["first", "c9", "last"]
        worker.terminate()
        assert worker.wait(PATIENCE) == 0

    @pytest.mark.parametrize("is_async", [False, True])
    def test_an_answer_from_outside_is_enough_and_an_idle_thread_is_left_alone(self, anywhere, is_async):
        rt, paid = anywhere, []
        pay = ow.effect(name="pay")(lambda: paid.append(1))

        async def last(_):
            return {"said": ["async"]}

        graph = graph_of(rt, lambda state: (pay(), asks(state))[1], last if is_async else lambda _: None)

        def test():
            for id in ("t", "u"):
                config = {"configurable": {"thread_id": id}}
                asyncio.run(graph.ainvoke({}, config)) if is_async else graph.invoke({}, config)
                answer(rt, id=id)
                only_wait(rt.get(id), "idle")

        beside_a_worker(rt, test, graph)
        assert graph.get_state(THREAD).values == {"said": ["yes", *["async"] * is_async]} and paid == [1, 1]
        assert kinds(rt, "t").count("run.leased") == 2

    @pytest.mark.parametrize("verdict", ["approved", "denied", "expired"])
    def test_the_model_hears_what_came_of_an_approval(self, rt, verdict):
        paid, terms = [], ow.Approval(timeout=0.3 if verdict == "expired" else 600)
        graph, _ = refunder(paid, OncewardSaver(rt), refund=ow.effect(approval=terms))
        with pytest.raises(ow.Waiting) as waiting:
            graph.invoke({"messages": ["Charged twice"]}, THREAD)
        if verdict != "expired":
            rt.get("t").answer(waiting.value.waits[0].id, verdict == "approved", reason="a fraud")
        works_until(rt, "idle", graph)
        told = {"approved": "refunded 1250", "denied": "Their reason: a fraud", "expired": "was not made"}[verdict]
        assert told in rt.get("t").state()["messages"][-1]["content"] and paid == [1250] * (verdict == "approved")

    def test_a_caller_that_resumes_keeps_the_thread_from_a_worker(self, rt):
        graph = graph_of(rt, asks, lambda state: {"said": [state["cents"], threading.get_ident()]})

        def test():
            for id in map(str, range(5)):
                graph.invoke({}, config := {"configurable": {"thread_id": id}})
                said = graph.invoke(Command(resume="yes", update={"cents": 5}), config)["said"]
                assert said == ["yes", 5, threading.get_ident()]

        beside_a_worker(rt, test, graph)

    def test_an_answer_that_the_driver_hears_just_before_it_parks_is_not_lost(self, rt, monkeypatch):
        graph, answers = graph_of(rt, asks, asks), Invocation._answers
        graph.invoke({}, THREAD)
        answer(rt, "first")

        async def late(self, state):
            found = await answers(self, state)
            if not found and state.interrupts:
                rt.get("t").answer(rt.get("t").waits[0].id, "second")
                eventually(lambda: self._questions[state.interrupts[0].id].has_outcome().wait())
            return found

        monkeypatch.setattr(Invocation, "_answers", late)
        works_until(rt, "idle", graph)
        assert rt.get("t").state()["said"] == ["first", "second"]

    def test_an_input_that_has_no_checkpoint_yet_is_not_lost(self, rt, monkeypatch):
        graph = graph_of(rt, lambda _: {"said": ["done"]})
        with monkeypatch.context() as patch, pytest.raises(Interrupt):
            patch.setattr(graph.graph, "invoke", lambda **_: Fuse()())
            graph.invoke({"said": ["go"]}, THREAD)
        works_until(rt, "idle", graph)
        assert rt.get("t").state() == {"said": ["go", "done"]}

    def test_the_same_input_is_a_resume_though_a_worker_finishes_it_meanwhile(self, rt, monkeypatch):
        paid, fuse, began, gate, take = [], Fuse(), threading.Event(), threading.Event(), Invocation._take_lease
        pay = ow.effect(name="pay")(lambda: paid.append(1))
        graph = graph_of(rt, lambda _: pay(), lambda _: fuse() or began.set() or {"thing": gate.wait(PATIENCE)})
        with pytest.raises(Interrupt):
            graph.invoke({"said": ["go"]}, THREAD)
        monkeypatch.setattr(Invocation, "_take_lease", lambda self: gate.set() or take(self))
        done = beside_a_worker(rt, lambda: began.wait(PATIENCE) and graph.invoke({"said": ["go"]}, THREAD), graph)
        assert (done["said"], paid) == (["go"], [1])
        assert (graph.invoke({"said": ["go"]}, THREAD)["said"], paid) == (["go", "go"], [1, 1])

    @pytest.mark.parametrize("fault", ["step", "code"])
    def test_a_thread_that_apologised_and_failed_is_retried_with_no_effect_repeated(self, rt, fault):
        done, is_down = [], True
        pay, mail, close = (ow.effect(name=it)(lambda it=it: done.append(it) or it) for it in ("pay", "mail", "close"))

        def look_up():
            if is_down:
                raise ConnectionError("it is down")
            return "found"

        def second(_):
            try:
                return {"said": [ow.step(retries=0)(look_up)() if fault == "step" else look_up()]}
            except ConnectionError:
                mail()
                raise

        graph = graph_of(rt, lambda _: {"said": [pay()]}, second, lambda _: {"said": [close()]})
        with pytest.raises(ConnectionError):
            graph.invoke({}, THREAD)
        is_down = False
        assert rt.get("t").retry()[-1].name == "mail"
        works_until(rt, "idle", graph)
        assert rt.get("t").state() == graph.get_state(THREAD).values == {"said": ["pay", "found", "close"]}
        assert [len(it.values["said"]) for it in graph.get_state_history(THREAD)] == [3, 2, 1, 0, 0]
        graph.invoke({}, THREAD)
        assert done == ["pay", "mail", "close", "pay", "close"]

    @pytest.mark.parametrize("fault", ["step", "code"])
    def test_a_retry_never_loses_a_repair_of_the_state(self, rt, fault):
        pay, mail = (ow.effect(name=it)(lambda: 1) for it in ("pay", "mail"))

        def share(cents):
            return 10 // cents

        def second(state):
            try:
                return {"said": [(ow.step(retries=0)(share) if fault == "step" else share)(state["cents"])]}
            except ZeroDivisionError:
                mail()
                raise

        graph = graph_of(rt, lambda _: {"said": [pay()]}, second)
        with pytest.raises(ZeroDivisionError):
            graph.invoke({"cents": 0}, THREAD)
        graph.update_state(THREAD, {"cents": 5})
        rt.get("t").retry()
        assert graph.invoke(None, THREAD) == {"cents": 5, "said": [1, 2]}

    @pytest.mark.parametrize("stop", ["fails", "asks"])
    def test_an_effect_of_the_step_that_update_state_restarts_is_not_repeated_unasked(self, rt, stop):
        paid, mailed = [], []
        pay, mail = ow.effect(name="pay")(lambda it: paid.append(it)), ow.effect(name="mail")(lambda: mailed.append(1))

        def second(state):
            pay(state["cents"])
            return {"said": [10 // state["cents"]]} if stop == "fails" or state["cents"] else asks(state)

        graph = graph_of(rt, lambda _: mail(), second, lambda _: mail())
        with contextlib.suppress(ZeroDivisionError):
            graph.invoke({"cents": 0}, THREAD)
        graph.update_state(THREAD, {"cents": 5})
        with pytest.raises(ow.Waiting) as waiting:
            graph.invoke(None, THREAD)
        (approval,) = (it for it in waiting.value.waits if it.name == "pay")
        assert paid == [0] and "repeats" in approval.detail
        rt.get("t").answer(approval.id, True)
        graph.invoke(None, THREAD)
        graph.invoke({"cents": 2}, THREAD)
        assert (paid, len(mailed)) == ([0, 5, 2], 4)

    def test_a_graph_may_have_a_name_that_no_queue_could(self, rt):
        graph = durable(chain(asks).compile(OncewardSaver(rt), name="Support Agent"))
        graph.invoke({}, THREAD)
        answer(rt, "yes")
        works_until(rt, "idle", graph)
        assert rt.get("t").state() == {"said": ["yes"]}

    def test_the_callers_recursion_limit_holds(self, rt):
        builder = chain(asks, lambda _: {"said": [1]}).add_edge("n1", "n1")
        graph = durable(builder.compile(OncewardSaver(rt)), name="support")
        graph.invoke({}, THREAD | {"recursion_limit": 3})
        answer(rt)
        beside_a_worker(rt, lambda: eventually(lambda: rt.get("t").status == "failed"), graph)
        with pytest.raises((GraphRecursionError, ow.Failed), match="limit of 3"):
            rt.get("t").result()

    @pytest.mark.parametrize("how", ["before", "after", "given", "subgraph"])
    def test_only_a_caller_goes_past_a_breakpoint(self, rt, how):
        nodes = [asks, lambda state: {"cents": 1, "thing": interrupt("again?")}]
        stop = {"interrupt_after": ["n0"]} if how == "after" else {"interrupt_before": ["n1"]}
        given = stop if how == "given" else {}
        if how == "subgraph":
            graph = graph_of(rt, chain(*nodes).compile(**stop))
        else:
            graph = graph_of(rt, *nodes, **({} if given else stop))
        graph.invoke({}, THREAD, **given)
        answer(rt)
        works_until(rt, "idle", graph)
        rt.get("t").fork("f")
        works_until(rt, "idle", graph, id="f")
        assert [kinds(rt, id).count("question.asked") for id in "tf"] == [1, 1]
        graph.invoke(None, THREAD, **given)
        answer(rt)
        works_until(rt, "idle", graph)
        assert rt.get("t").state()["cents"] == 1

    def test_what_is_not_recorded_comes_from_the_worker_or_holds_the_thread(self, rt, stage):
        seen = []

        def last(_, config, runtime):
            seen.append((config["configurable"]["user"], config["configurable"]["pool"], runtime.context))

        async def context(thread):
            return {"key": f"key of {thread}"}

        graph = graph_of(rt, asks, last)
        config = {"configurable": {"thread_id": "t", "user": "u7", "pool": ["sesame-1"]}}
        graph.invoke({}, config, context={"key": "sesame-2"})
        answer(rt)
        assert "gave pool in configurable" in works_until(rt, "held", graph).detail["reason"]
        rt.get("t").resume()
        given = {"config": lambda _: {"configurable": {"user": "other", "pool": ["own"]}}}
        assert "gave a context" in works_until(rt, "held", graph, dependencies=given).detail["reason"]
        rt.get("t").resume()
        works_until(rt, "idle", graph, dependencies=given | {"context": context})
        assert seen == [("u7", ["own"], {"key": "key of t"})]
        assert "sesame" not in stage.cli("log", "t", "--json")

    def test_a_command_that_was_lost_with_its_caller_holds_the_thread(self, rt, monkeypatch):
        graph, command = graph_of(rt, asks), Command(resume="yes", update={"cents": 5})
        graph.invoke({}, THREAD)
        with monkeypatch.context() as patch, pytest.raises(Interrupt):
            patch.setattr(graph.graph, "invoke", lambda **_: Fuse()())
            graph.invoke(command, THREAD)
        assert "that Command again" in works_until(rt, "held", graph).detail["reason"]
        assert graph.invoke(command, THREAD) == {"said": ["yes"], "cents": 5}

    def test_each_thread_goes_to_its_own_graph(self, rt):
        graphs = {it: graph_of(rt, asks, lambda _, it=it: {"said": [it]}, name=it) for it in ("a", "b", "c", None)}
        for name, graph in graphs.items():
            graph.invoke({}, {"configurable": {"thread_id": str(name)}})
            answer(rt, id=str(name))
        waits = [("a", "idle"), ("b", "idle"), ("None", "held")]
        beside_a_worker(rt, lambda: [only_wait(rt.get(id), kind) for id, kind in waits], graphs["a"], graphs["b"])
        assert [rt.get(id).state().get("said") for id in ("a", "b", "None")] == [["yes", "a"], ["yes", "b"], None]
        assert rt.get("c").status == "queued"

    def test_a_thread_with_no_settings_on_record_waits_for_one_call(self, rt, monkeypatch):
        async def nothing(*_):
            pass

        graph = graph_of(rt, asks, asks)
        with monkeypatch.context() as patch:
            patch.setattr(Settings, "write", nothing)
            graph.invoke({}, THREAD)
        answer(rt)
        assert "earlier release" in works_until(rt, "held", graph).detail["reason"]
        graph.invoke(None, THREAD)
        answer(rt)
        works_until(rt, "idle", graph)

    def test_a_worker_that_stops_hands_back_a_thread_that_is_stuck_in_a_step(self, rt):
        began, gate = threading.Event(), threading.Event()
        slow = ow.step(name="slow")(lambda: began.set() or gate.wait(PATIENCE))
        graph = graph_of(rt, asks, lambda _: {"said": [slow()]})
        graph.invoke({}, THREAD)
        answer(rt)
        beside_a_worker(rt, lambda: began.wait(PATIENCE), graph, drain=0.05)
        assert rt.get("t").status == "queued"
        gate.set()
        assert graph.invoke(None, THREAD) == {"said": ["yes", True]}

    def test_a_worker_refuses_a_graph_that_it_could_drive_wrongly(self, rt):
        with pytest.raises(ow.Invalid, match="name it"):
            rt.aio.worker(graph_of(rt, asks, name=None))
        with pytest.raises(ow.Invalid, match="two graphs"):
            rt.aio.worker(graph_of(rt, asks), graph_of(rt, asks))
        with pytest.raises(ow.Invalid, match="a function"):
            rt.aio.worker(graph_of(rt, asks), dependencies={"context": {}})


class Order(BaseModel):
    due: date
    token: SecretStr


@dataclasses.dataclass
class Cart:
    orders: list[Order]


class TestState:
    def test_show_has_the_channels_now_and_earlier(self, rt, stage):
        graph = graph_of(rt, lambda _: {"messages": [AIMessage("Hello", id="2")]}, state=MessagesState)
        graph.invoke({"messages": [HumanMessage("Hi", id="1")]}, THREAD)
        said = [{"type": "human", "content": "Hi", "id": "1"}, {"type": "ai", "content": "Hello", "id": "2"}]
        assert json.loads(stage.cli("show", "t", "--json"))["state"] == rt.get("t").state() == {"messages": said}
        assert {"messages": said[:1]} in [rt.get("t").state(at) for at in range(len(kinds(rt, "t")))]
        graph.checkpointer.delete_thread("t")
        assert rt.get("t").state() is None

    def test_an_edit_repeats_no_effect_and_changes_the_call_that_waits(self, anywhere):
        rt, done = anywhere, []
        mail = ow.effect(name="mail")(lambda what: done.append(what))
        pay = ow.effect(name="pay", approval=True)(lambda cents: done.append(cents))
        graph = graph_of(rt, lambda _: mail("first"), lambda it: (mail("second"), pay(it["cents"]))[0], lambda _: None)
        with pytest.raises(ow.Waiting):
            graph.invoke({"cents": 1250}, THREAD)
        assert [it.name for it in rt.get("t").edit(replace("/cents", 900))] == ["mail"]
        rt.get("t").edit(replace("/cents", 1000))
        assert graph.get_state(THREAD).values["cents"] == rt.get("t").state()["cents"] == 1000
        assert works_until(rt, "question", graph).detail["args"] == {"cents": 1000}
        answer(rt, True)
        works_until(rt, "idle", graph)
        assert done == ["first", "second", 1000]
        history = graph_of(rt, *[asks] * 3).get_state_history(THREAD)
        assert [it.values.get("cents") for it in history] == [1000, 1000, 1000, 1250, None]

    def test_an_edit_of_a_tool_call_is_what_the_tool_gets(self, rt, stage):
        graph, model = refunder(paid := [], OncewardSaver(rt), refund=ow.effect(approval=True))
        with pytest.raises(ow.Waiting):
            graph.invoke({"messages": ["Charged twice"]}, THREAD)
        for cents in (900, 1000):
            stage.cli("edit", "t", "--set", f"/messages/1/tool_calls/0/args/cents={cents}")
            works_until(rt, "question", graph)
        answer(rt, True)
        works_until(rt, "idle", graph)
        assert (paid, len(model.heard)) == ([1000], 2)

    def test_conditional_edges_choose_again(self, rt):
        builder = chain(lambda _: None).add_node("ask", asks)
        builder.add_conditional_edges("n0", lambda state: "ask" if state["cents"] > 100 else END)
        graph = durable(builder.compile(OncewardSaver(rt)))
        graph.invoke({"cents": 500}, THREAD)
        rt.get("t").edit(replace("/cents", 50))
        assert graph.invoke(None, THREAD) == {"said": [], "cents": 50}

    @pytest.mark.parametrize("goto", ["mail", Send("mail", {})], ids=["node", "send"])
    def test_an_edit_keeps_where_a_nodes_own_command_led(self, rt, goto):
        builder = chain(lambda _: Command(goto=goto)).add_node("mail", asks).add_node("ask", asks)
        builder.add_conditional_edges("n0", lambda state: "ask" if state["cents"] > 100 else END)
        graph = durable(builder.compile(OncewardSaver(rt)))
        graph.invoke({"cents": 500}, THREAD)
        for cents, next in [(400, {"ask", "mail"}), (50, {"mail"}), (300, {"ask", "mail"})]:
            rt.get("t").edit(replace("/cents", cents))
            assert asyncio.run(graph.ainvoke(None, THREAD))["cents"] == cents
            assert sorted(graph.get_state(THREAD).next) == sorted(next)

    @pytest.mark.parametrize("is_own", [False, True])
    def test_an_edit_loses_none_of_the_sends_of_parallel_tasks(self, rt, is_own):
        def onwards(state):
            return [Send("ask", [state["said"][-1] if is_own else 0, state["cents"]])]

        builder = StateGraph(State).add_node("work", lambda it: {"said": [it]}).add_node("ask", interrupt)
        builder.add_conditional_edges(START, lambda _: [Send("work", 1), Send("work", 2)])
        graph = durable(builder.add_conditional_edges("work", onwards).compile(OncewardSaver(rt)))
        graph.invoke({"cents": 5, "thing": 1}, THREAD)

        def asked_after(path, value):
            rt.get("t").edit(replace(path, value))
            return sorted(it.value for it in graph.invoke(None, THREAD)["__interrupt__"])

        assert asked_after("/thing", 2) == [[1 * is_own, 5], [2 * is_own, 5]]
        if is_own:
            with pytest.raises(ow.Invalid, match="by its own result"):
                asked_after("/cents", 6)
            assert asked_after("/cents", 5) == [[1, 5], [2, 5]]
        else:
            assert asked_after("/cents", 6) == [[0, 6], [0, 6]]

    def test_an_idle_thread_stays_idle_and_its_next_input_meets_the_edit(self, rt, stage):
        graph = graph_of(rt, lambda it: {"messages": [("ai", f"{len(it['messages'])}")]}, state=MessagesState)
        graph.invoke({"messages": ["Hi"]}, THREAD)
        stage.cli("edit", "t", "--set", "/messages/0/content=Hej", "--set", '/messages/-={"role":"ai","content":"PS"}')
        assert [it.kind for it in rt.get("t").waits] == ["idle"]
        said = graph.invoke({"messages": ["More"]}, THREAD)["messages"]
        assert [f"{it.type} {it.text}" for it in said] == ["human Hej", "ai 1", "ai PS", "human More", "ai 4"]

    def test_an_edit_keeps_types_and_secrets_and_a_bad_one_loses_nothing(self, rt):
        graph, run = graph_of(rt, lambda _: None), lambda: rt.get("t")
        graph.invoke({"thing": Cart([Order(due=date(2026, 1, 2), token="sesame")]), "cents": 1}, THREAD)
        assert run().state()["thing"] == {"orders": [{"due": "2026-01-02", "token": "<SecretStr>"}]}
        with pytest.raises(ow.Invalid, match="cannot become a string"):
            run().edit(replace("/cents", "many"))
        with pytest.raises(ow.Invalid, match='field "cnets"'):
            run().edit([{"op": "add", "path": "/cnets", "value": 1}])
        run().edit(replace("/thing/orders/0/due", "soon"))
        with pytest.raises(ow.Invalid, match="edit it again"):
            graph.invoke(None, THREAD)
        run().edit(replace("/thing/orders/0/due", "2026-03-04"))
        assert graph.invoke(None, THREAD)["thing"] == Cart([Order(due=date(2026, 3, 4), token="sesame")])

    def test_a_fork_can_have_another_state_and_a_steps_result_can_be_edited(self, rt):
        quote = ow.step(name="quote")(lambda: 1)
        graph = graph_of(rt, lambda _: {"cents": quote()}, lambda state: {"said": [state["cents"]]})
        graph.invoke({}, THREAD)
        rt.get("t").fork("f", patch=replace("/cents", 7))
        assert graph.get_state({"configurable": {"thread_id": "f"}}).values == {"said": [1], "cents": 7}
        rt.get("t").edit(replace("", 2), at=kinds(rt, "t").index("step.completed"))
        assert graph.invoke(None, THREAD) == {"said": [2], "cents": 2}

    def test_the_command_lines_editor_is_given_the_state(self, rt, stage):
        graph = graph_of(rt, asks)
        graph.invoke({"cents": 1250}, THREAD)
        stage.cli("edit", "t", VISUAL="", EDITOR="sed -i.old s/1250/1000/")
        assert graph.get_state(THREAD).values["cents"] == 1000

    def test_an_edit_that_would_lose_an_input_is_refused(self, rt, monkeypatch):
        graph = graph_of(rt, lambda _: None)
        graph.invoke({"cents": 1}, THREAD)
        with monkeypatch.context() as patch, pytest.raises(Interrupt):
            patch.setattr(graph.graph, "invoke", lambda **_: Fuse()())
            graph.invoke({"cents": 2}, THREAD)
        with pytest.raises(ow.Invalid, match="not in its state yet"):
            rt.get("t").edit(replace("/cents", 3))
        assert graph.invoke(None, THREAD)["cents"] == 2

    def test_a_revert_undoes_a_nodes_effect(self, rt):
        undone = []
        book = ow.effect(name="book_a_seat", undo=lambda seat: undone.append(seat))(lambda: "7A")
        graph = graph_of(rt, asks, lambda _: {"said": [book()]})
        graph.invoke({}, THREAD)
        before = len(kinds(rt, "t")) - 1
        graph.invoke(Command(resume="yes"), THREAD)
        rt.get("t").revert("r", to=before)
        beside_a_worker(rt, lambda: eventually(lambda: undone), graph)
        assert undone == ["7A"]

    def test_a_state_that_its_serializer_encrypts_is_not_stored_in_the_clear(self, rt, stage):
        class Reversing:
            def encrypt(self, plain):
                return "reversed", plain[::-1]

            def decrypt(self, _, hidden):
                return hidden[::-1]

        graph = durable(chain(asks).compile(OncewardSaver(rt, serde=EncryptedSerializer(Reversing()))))
        graph.invoke({"said": ["sesame"]}, {"configurable": {"thread_id": "t", "user": "sesame"}})
        assert rt.get("t").state() is None and "sesame" not in stage.cli("log", "t", "--json")


def test_the_same_input_is_a_resume_though_only_the_last_checkpoint_is_missing(rt, monkeypatch):
    paid, put = [], OncewardSaver.put
    graph = graph_of(rt, lambda _: {"said": [ow.effect(name="pay")(lambda: paid.append(1))()]})

    def dying(self, config, checkpoint, metadata, versions):
        return Fuse()() if metadata["step"] == 1 else put(self, config, checkpoint, metadata, versions)

    with monkeypatch.context() as patch, pytest.raises(Interrupt):
        patch.setattr(OncewardSaver, "put", dying)
        graph.invoke({"said": ["go"]}, THREAD)
    assert not graph.get_state(THREAD).next
    assert (graph.invoke({"said": ["go"]}, THREAD), paid) == ({"said": ["go", None]}, [1])


@pytest.mark.parametrize("is_async", [False, True])
def test_the_model_hears_why_a_tool_that_is_itself_an_effect_was_denied(rt, is_async):
    @tool
    @ow.effect(approval=True)
    def refund(cents: int) -> str:
        """Refunds."""
        return "refunded"

    middleware = [OncewardMiddleware()]
    graph = durable(create_agent(Scripted(heard=[]), [refund], middleware=middleware, checkpointer=OncewardSaver(rt)))

    def invoke(input):
        return asyncio.run(graph.ainvoke(input, THREAD)) if is_async else graph.invoke(input, THREAD)

    with pytest.raises(ow.Waiting) as waiting:
        invoke({"messages": ["Charged twice"]})
    rt.get("t").answer(waiting.value.waits[0].id, False, reason="a fraud")
    assert invoke(None)["messages"][-1].text.endswith("Their reason: a fraud")


class TestInsideATurn:
    def test_a_thread_is_invoked_only_from_an_effect_as_a_replay_would_repeat_it(self, rt):
        graph, _ = refunder(paid := [], OncewardSaver(rt))

        def reply(text):
            return graph.invoke({"messages": [text]}, THREAD)["messages"][-1].text

        def turn(reply):
            return ow.conversation(name="chat")(lambda state, text: [reply(text), ow.ask("sure?")])

        with pytest.raises(ow.Invalid, match="each replay would repeat it"):
            rt.conversation("c", turn(reply)).send("Refund me").result()
        sent = rt.conversation("d", turn(ow.effect(reply))).send("Refund me")
        with pytest.raises(ow.Waiting):
            sent.result()
        answer(rt, id="d")
        assert (sent.result(), paid) == (["refunded 1250", "yes"], [1250])

    def test_an_interrupt_is_an_error_unless_a_thread_round_the_graph_can_resume_it(self, rt):
        inner = durable(chain(asks).compile())
        with pytest.raises(ow.Invalid, match="can never be resumed"):
            rt.run("r", ow.agent(name="agent")(lambda: inner.invoke({})["said"]))
        outer = graph_of(rt, lambda _: inner.invoke({}))
        outer.invoke({}, THREAD)
        assert outer.invoke(Command(resume="yes"), THREAD) == {"said": ["yes"]}

    @pytest.mark.parametrize("is_async", [False, True])
    def test_an_interrupted_turns_tool_is_not_repeated(self, rt, is_async):
        paid, replies = [], []

        def butt_in():
            thread = threading.Thread(target=lambda: replies.append(handle.send("Order 1042")))
            thread.start()
            thread.join()

        graph, model = refunder(paid, after=butt_in)

        def prompt(text):
            return {"messages": [*ow.unanswered(), *(f"done: {it.result}" for it in ow.left_behind()), text]}

        def blocking(state, text):
            return graph.invoke(prompt(text))["messages"][-1].text

        async def awaiting(state, text):
            return (await graph.ainvoke(prompt(text)))["messages"][-1].text

        handle = rt.conversation("c", ow.conversation(busy="interrupt")(awaiting if is_async else blocking))
        with pytest.raises(ow.Cancelled):
            handle.send("Refund me").result()
        assert (replies[0].result(), paid) == ("refunded 1250", [1250])
        assert ["Refund me", "done: refunded 1250", "Order 1042"] in model.heard

    @pytest.mark.parametrize("is_async", [False, True])
    def test_parallel_nodes_get_their_own_results_on_a_replay(self, rt, is_async):
        drawn, first, second = {}, threading.Event(), threading.Event()
        draw = ow.effect(name="draw")(lambda: len(drawn))

        def node(name):
            def run(_):
                # The two swap places on the replay.
                is_first, gate = (name == "a", first) if len(drawn) < 2 else (name == "b", second)
                assert is_first or gate.wait(PATIENCE)
                number = drawn.setdefault(name, result := draw())
                gate.set()
                return {"said": [number == result]}

            return run

        builder = StateGraph(State).add_node("a", node("a")).add_node("b", node("b"))
        graph = durable(builder.add_edge(START, "a").add_edge(START, "b").compile())

        async def awaiting():
            return [(await graph.ainvoke({}))["said"], await ow.aio.ask("sure?")]

        agent = ow.agent(name="agent")(awaiting if is_async else lambda: [graph.invoke({})["said"], ow.ask("sure?")])
        with pytest.raises(ow.Waiting):
            rt.run("t", agent)
        answer(rt)
        assert rt.run("t", agent) == [[True, True], "yes"]

    @pytest.mark.parametrize("is_async", [False, True])
    def test_going_to_wait_is_no_error_that_the_agent_could_catch(self, rt, is_async):
        (graph, _), caught = refunder([], refund=ow.effect(approval=True)), []

        def blocking():
            try:
                graph.invoke({"messages": ["Refund me"]})
            except Exception as error:
                caught.append(error)

        async def awaiting():
            try:
                await graph.ainvoke({"messages": ["Refund me"]})
            except Exception as error:
                caught.append(error)

        with pytest.raises(ow.Waiting):
            rt.run("r", ow.agent(name="agent")(awaiting if is_async else blocking))
        assert caught == []

    def test_a_graph_inside_a_graph_replays(self, rt):
        inner, _ = refunder(paid := [])
        middle = chain(lambda _: {"said": [inner.invoke({"messages": ["Refund me"]})["messages"][-1].text]}).compile()
        outer = durable(chain(middle).compile())
        agent = ow.agent(name="agent")(lambda: [outer.invoke({})["said"], ow.ask("sure?")])
        with pytest.raises(ow.Waiting):
            rt.run("t", agent)
        answer(rt)
        assert (rt.run("t", agent), paid) == ([["refunded 1250"], "yes"], [1250])

    def test_a_model_that_nothing_records_is_refused(self, rt):
        graph = durable(chain(lambda _: Scripted(heard=[]).invoke("Hi")).compile())
        with pytest.raises(ow.Invalid, match="calls a model outside a step"):
            rt.run("r", ow.agent(name="agent")(lambda: graph.invoke({})))

"""Histories: recording one costs only what was added, and whoever reads one gets all of it."""

import copy
import http.server
import json
import pickle
import threading
from dataclasses import dataclass, field
from datetime import date

import pydantic
import pytest

import onceward as ow
from onceward.testing import Crash, Harness
from raw import payloads
from serving import Caller
from stage import waits_of

version = ow.agent(name="agent")


@dataclass
class Message:
    text: str
    day: date = date(2026, 1, 1)


@dataclass
class Chat:
    messages: ow.History[Message] = field(default_factory=ow.History)


class Model(pydantic.BaseModel):
    messages: ow.History[Message] = ow.History()


def said(count):
    return [Message(f"message {number}") for number in range(count)]


def plain(count):
    return [{"text": it.text, "day": "2026-01-01"} for it in said(count)]


def chat(first, turns, sent):
    """After `turns` turns it asks for approval to send its history, which `sent` then gets."""

    @ow.step
    def reply(messages: ow.History[Message]) -> ow.History[Message]:
        return messages + [Message(f"message {len(messages)}")]  # noqa: RUF005

    @ow.effect(approval=True)
    def send(messages: ow.History[Message]) -> None:
        sent.append(list(messages))

    def turn(state):
        fields = state if isinstance(state, dict) else vars(state)
        if len(fields["messages"]) >= turns:
            send(fields["messages"])
            return ow.Done(fields["messages"])
        fields["messages"] = reply(fields["messages"])
        return state

    return version(lambda: ow.loop(turn, first))


def approved(rt, id, agent):
    (wait,) = waits_of(rt, id, agent)
    rt.get(id).answer(wait.id, True)
    return wait.detail["args"]["messages"], rt.run(id, agent)


class TestTheSequence:
    def test_it_reads_as_a_list_does(self):
        items = [{"n": number} for number in range(150)]
        history = ow.History(items)
        assert history == items == list(history) and list(reversed(history)) == items[::-1]
        for index in [0, -1, 70, slice(None), slice(-3, None), slice(9, 2), slice(None, None, -7), slice(3, 999, 2)]:
            assert history[index] == items[index]
        assert ["first"] + history == ["first", *items] and {"n": 3} in history  # noqa: RUF005
        assert pickle.loads(pickle.dumps(history)) == history != items[1:]
        with pytest.raises(IndexError):
            history[150]

    @pytest.mark.parametrize("where", ["in the agent", "in a step"])
    @pytest.mark.parametrize("how", ["appended", "indexed", "iterated", "sliced"])
    def test_a_change_to_an_item_is_refused_and_not_lost(self, rt, how, where):
        last = {"text": "card 4242"}

        def redact(history):
            found = {"appended": lambda: last, "indexed": lambda: history[-1], "sliced": lambda: history[1:][0]}
            found.get(how, lambda: list(history)[1])()["text"] = "redacted"

        def agent():
            history = ow.History([{"text": "hello"}])
            history.append(last)
            (redact if where == "in the agent" else ow.step(redact))(history)
            return history

        with pytest.raises(ow.Invalid, match=r"item 1 of a History was changed|changed while redact ran"):
            rt.run("r", version(agent))

    @pytest.mark.parametrize("other", ["ab", {"role": "user"}])
    def test_only_a_list_can_be_added_to_it(self, other):
        with pytest.raises(TypeError):
            ow.History([1]) + other

    def test_copies_grow_apart(self):
        history = ow.History([{"tags": ["a"]}])
        branches = [history.copy(), copy.deepcopy(history), ow.History(history), history + []]  # noqa: RUF005
        for number, branch in enumerate(branches):
            branch.append(number)
        assert [history, *branches] == [[{"tags": ["a"]}], *([{"tags": ["a"]}, number] for number in range(4))]

    def test_what_cannot_be_recorded_is_refused_as_it_is_appended(self):
        history = ow.History([1])
        with pytest.raises(ow.Invalid, match=r"an item of a History cannot be recorded: value\['at'\] is a object"):
            history.extend([2, {"at": object()}])
        assert history == [1]

    def test_pydantic_takes_it_for_a_list(self):
        model = Model(messages=plain(2))
        assert type(model.messages) is ow.History and model.messages == said(2)
        assert json.loads(model.model_dump_json()) == {"messages": plain(2)}


@pytest.mark.parametrize("first", [Chat(), Model(), {"messages": ow.History()}], ids=lambda it: type(it).__name__)
def test_the_approver_sees_all_that_is_sent_after_a_resume(anywhere, first):
    # Enough turns for a bookmark, after which a load skips the entries that added the first items.
    agent = chat(first, 40, sent := [])
    assert approved(anywhere, "r", agent) == (plain(40), said(40)) and sent == [said(40)]
    assert anywhere.get("r").state() == {"messages": plain(40)}
    assert anywhere.get("r").result() == said(40)


def test_every_view_of_a_run_has_the_whole_history(stage, rt):
    agent = chat(Chat(), 40, [])
    approved(rt, "r", agent)
    checkpoints = [it for it in rt.get("r").entries() if it.kind == "loop.checkpoint"]
    assert [it.data["state"]["messages"] for it in checkpoints] == [plain(count + 1) for count in range(40)]
    assert rt.get("r").state(at=checkpoints[30].seq) == {"messages": plain(31)}
    assert "message 39" in str(rt.get("r").diff(at=checkpoints[38].seq))
    rt.replay("r", agent)
    stage.cli("export", "--out", "bundle")
    stage.cli("verify", "bundle")


def test_forks_and_edits_go_their_own_ways_and_erasure_leaves_nothing(stage, anywhere):
    agent = chat(Chat(), 40, [])
    waits_of(anywhere, "r", agent)
    at = [it.seq for it in anywhere.get("r").entries() if it.kind == "loop.checkpoint"][34]
    anywhere.get("r").fork("f", at=at, patch=[{"op": "add", "path": "/messages/-", "value": {"text": "only in f"}}])
    anywhere.get("r").fork("g", at=at)
    anywhere.get("r").edit([{"op": "replace", "path": "/messages/0/text", "value": "edited"}])

    forked, edited = approved(anywhere, "f", agent)[1], approved(anywhere, "r", agent)[1]
    assert forked == [*said(35), Message("only in f"), *said(40)[36:]] and type(forked) is ow.History
    assert edited == [Message("edited"), *said(40)[1:]]
    stage.cli("erase", "f", "--reason", "asked")
    assert not any("only in f" in stage.cli("log", id, "--json") for id in "rg")
    assert approved(anywhere, "g", agent)[1] == said(40)


@pytest.mark.parametrize("change", ["the state is replaced", "the code passes a list"])
def test_a_fork_does_not_repeat_an_effect_that_was_given_the_same_items(rt, change):
    sent = []
    send = ow.effect(lambda messages: sent.append(list(messages)), name="send")

    def sender(convert):
        def turn(state):
            if len(state["messages"]) < 2:
                return {"messages": state["messages"] + ["b"]}
            send(convert(state["messages"]))
            ow.receive("go")
            return ow.Done(type(state["messages"]).__name__)

        return version(lambda: ow.loop(turn, {"messages": ow.History(["a"])}))

    waits_of(rt, "r", sender(lambda it: it))
    (at,) = [it.seq for it in rt.get("r").entries() if it.kind == "loop.checkpoint"]
    is_replaced = change == "the state is replaced"
    rt.get("r").fork("f", at=at, effects="live", **{"state": {"messages": ["a", "b"]}} if is_replaced else {})
    rt.get("f").signal("go")
    assert (rt.run("f", sender((lambda it: it) if is_replaced else list)), sent) == ("History", [["a", "b"]])


def test_a_request_with_too_many_items_in_all_is_refused_before_they_take_memory(server):
    call = {"kind": "step", "name": "s", "n": 0, "digest": "0" * 64, "args": {"$": "history", "v": [0] * 150_000}}
    body = {"run": "r", "epoch": 1, "seen": 0, "reports": [{"call": call, "fact": "map_started"}] * 3}
    reply = server.operator.send("POST", "/v1/operations/report_calls", json.dumps(body, separators=(",", ":")))
    assert "at most 400000 items" in reply.text


@pytest.mark.parametrize("recorded", [False, True])
@pytest.mark.parametrize("nth", [1, 2, 35])
def test_a_crash_neither_loses_nor_repeats_an_item(nth, recorded):
    executed = []

    @ow.step
    def reply(messages: ow.History[Message]) -> Message:
        executed.append(len(messages))
        return Message(f"message {len(messages)}")

    def turn(state: Chat):
        state.messages.append(reply(state.messages))
        return state if len(state.messages) < 40 else ow.Done(state.messages)

    agent = version(lambda: ow.loop(turn, Chat()))
    with Harness() as harness:
        harness.crash_after(reply, nth=nth, recorded=recorded)
        with pytest.raises(Crash):
            harness.run(agent)
        assert harness.run(agent) == said(40)
    assert executed == sorted([*range(40), *([] if recorded else [nth - 1])])


def test_two_branches_of_one_history_are_both_right_on_a_replay(anywhere):
    grow = ow.step(lambda history, item: history + [item], name="grow")  # noqa: RUF005

    @ow.agent
    def agent():
        trunk = grow(ow.History("a"), "b")
        branches = [grow(grow(trunk, it), it) for it in "xy"]
        ow.receive("go")
        return [trunk, *branches]

    waits_of(anywhere, "r", agent)
    anywhere.get("r").signal("go")
    assert ["".join(it) for it in anywhere.run("r", agent)] == ["ab", "abxx", "abyy"]


@pytest.mark.parametrize("ignore", [(), "history"])
def test_a_step_that_appends_to_its_argument_is_refused(rt, ignore):
    add = ow.step(lambda history: history.append(1), name="add", ignore=ignore)
    with pytest.raises(ow.Invalid, match="changed while add ran"):
        rt.run("r", version(lambda: add(ow.History())))


@pytest.mark.parametrize(("item", "words"), [("text", "/messages/2"), (Message(7), "/messages/2/text")])
def test_a_new_item_of_the_wrong_type_is_never_stored(rt, item, words):
    def turn(state: Chat):
        state.messages.append(item if len(state.messages) == 2 else Message("fine"))
        return state if len(state.messages) < 5 else ow.Done(None)

    with pytest.raises(ow.Invalid, match=words):
        rt.run("r", version(lambda: ow.loop(turn, Chat())))
    assert len(rt.get("r").state()["messages"]) == 2


def test_an_item_that_todays_class_cannot_hold_stops_the_run_before_it_is_read(rt):
    def release(*fields):
        cls = dataclass(type("Note", (), {"__annotations__": dict.fromkeys(fields, int)}))

        @ow.step(name="take")
        def take():
            return ow.History([cls(*[1] * len(fields))])

        take._definition.function.__annotations__["return"] = ow.History[cls]
        return version(lambda: [len(take()), ow.receive("go")])

    waits_of(rt, "r", release("a"))
    rt.get("r").signal("go")
    assert [it.kind for it in waits_of(rt, "r", release("a", "b"))] == ["diverged"]


def test_a_secret_in_an_item_of_an_argument_is_not_stored(stage, rt):
    count = ow.step(lambda history: len(history), name="count")
    histories = [ow.History(["a", f"postgres://shop:{password}@db", "b"]) for password in ("hunter2", "hunter3")]
    assert rt.run("r", version(lambda: [count(it) for it in histories])) == [3, 3]
    assert b"hunter" not in payloads(stage)
    assert len({json.dumps(it.data["call"]["digest"]) for it in rt.get("r").entries() if "call" in it.data}) == 2


def test_a_turn_reads_only_the_new_items(rt, monkeypatch):
    lengths, loads = [], json.loads
    monkeypatch.setattr(json, "loads", lambda text, **how: lengths.append(len(text)) or loads(text, **how))
    waits_of(rt, "r", chat(Chat(), 100, []))
    # The few that are long are views of the approval.
    assert len([length for length in lengths if length > 1000]) < 20 < len(lengths)


class Meter(http.server.BaseHTTPRequestHandler):
    """Passes requests on to a server, and notes how many bytes each report and its receipt have."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        headers = {name: self.headers[name] for name in ["Content-Type", "Idempotency-Key"] if name in self.headers}
        reply = self.server.caller.send("POST", self.path, body, **headers)
        if self.path.endswith("report_calls"):
            self.server.sizes.append(len(body) + len(reply.text))
        self.send_response(reply.status)
        self.send_header("X-Onceward-Time", reply.headers["X-Onceward-Time"])
        self.end_headers()
        self.wfile.write(reply.text.encode())

    def log_message(self, *_):
        pass


def test_a_server_is_sent_only_what_was_added_and_all_of_it_when_it_lacks_the_rest(server):
    old = ow.History(["old " * 5000])
    keep = ow.step(lambda history, number: history + [f"{number:1000}"], name="keep")  # noqa: RUF005
    count = ow.effect(lambda history: len(history), name="count")

    def turn(state):
        if len(state) == 1:
            ow.step(lambda history: None, name="once")(old)
        if len(state) == 39:
            server.kill()
            server.start()
            assert keep(old, 0)[0] == old[0]
        return ow.Done(state[-1]) if count(state) == 40 else keep(state, len(state))

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Meter) as meter:
        meter.caller, meter.sizes = Caller(server, server.operator.key), []
        threading.Thread(target=meter.serve_forever, args=(0.01,)).start()
        try:
            with ow.Runtime(f"http://127.0.0.1:{meter.server_port}", api_key=server.operator.key) as rt:
                assert rt.run("r", version(lambda: ow.loop(turn, ow.History(["first"])))) == f"{39:1000}"
        finally:
            meter.shutdown()
    # `old` goes whole twice, and the receipt for the loop's end has its last state.
    assert len(meter.sizes) > 80 and len([size for size in meter.sizes if size > 8000]) == 3


def test_a_list_that_a_turn_keeps_hold_of_is_not_the_next_turns_state(rt):
    kept = []

    def turn(state: list[dict]):
        for earlier in kept:
            earlier[0]["tags"].append("changed afterwards")
        if len(state) == 2:
            return ow.Done(state)
        kept.append([*state, {"tags": []}])
        return kept[-1]

    assert rt.run("r", version(lambda: ow.loop(turn, list[dict]()))) == [{"tags": []}] * 2

"""Spans are sent again only where OTLP's specification allows it."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from google.protobuf import json_format
from langgraph.graph import START, StateGraph
from langgraph.types import Command, interrupt
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

import onceward as ow
from onceward.langgraph import OncewardSaver, durable
from serving import Server
from stage import PATIENCE, eventually

TOKEN = "token-of-the-collector"
idler = ow.agent(name="idler")(lambda: None)


class Scripted(BaseHTTPRequestHandler):
    """Gives each request the next of the server's `script`: a status, headers and a body, or None to hang up."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        spans = request["resourceSpans"][0]["scopeSpans"][0]["spans"]
        self.server.batches.append([span["spanId"] for span in spans])
        self.server.spans += spans
        self.server.times.append(time.monotonic())
        if reply := self.server.script.pop(0) if self.server.script else (200, {}, "{}"):
            self.send_response(reply[0])
            for header in reply[1].items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(reply[2].encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def collector(stage):
    with HTTPServer(("127.0.0.1", 0), Scripted) as collector:
        collector.script, collector.batches, collector.times, collector.spans = [], [], [], []
        threading.Thread(target=collector.serve_forever, args=[0.01]).start()
        url, headers = f"http://127.0.0.1:{collector.server_port}", f"authorization=Bearer%20{TOKEN}"
        collector.sender = Server(stage, "--otlp", url, OTEL_EXPORTER_OTLP_HEADERS=headers)
        yield collector
        collector.shutdown()


def logged(collector):
    collector.sender.process.terminate()
    return collector.sender.process.communicate(timeout=PATIENCE)[1]


def test_any_other_error_drops_its_batch_and_holds_no_later_run_back(rt, collector):
    statuses = [400, 401, 404, 408, 413, 500, 501, 307]
    collector.script = [(it, {"Retry-After": "1"}, json.dumps({"message": f"{TOKEN} is wrong"})) for it in statuses]
    for n in range(len(statuses) + 1):
        rt.run(f"r{n}", idler)
    eventually(lambda: len(collector.batches) > len(statuses))
    assert len({batch[0] for batch in collector.batches}) == len(collector.batches)
    log = logged(collector)
    assert "answered 401 Unauthorized, so 1 spans are dropped: *** is wrong" in log and TOKEN not in log


def test_a_busy_or_silent_collector_is_asked_again_and_no_sooner_than_it_says(rt, collector):
    taken = (200, {}, "{}")
    troubles = [(429, {"Retry-After": "2"}, ""), (502, {}, ""), (503, {}, ""), (504, {}, ""), None]
    collector.script = [reply for trouble in troubles for reply in (trouble, taken)]
    for n in range(len(troubles)):
        rt.run(f"r{n}", idler)
    eventually(lambda: len(collector.batches) == 2 * len(troubles))
    assert collector.batches[::2] == collector.batches[1::2]
    assert collector.times[1] - collector.times[0] >= 2


def test_a_batch_that_was_partly_rejected_is_not_sent_again_when_the_next_one_is(rt, collector):
    partly = ExportTraceServiceResponse(partial_success={"rejected_spans": 3, "error_message": "too old"})
    collector.script = [(200, {}, json_format.MessageToJson(partly)), (503, {}, "")]
    step = ow.step(name="step")(lambda n: n)
    rt.run("long", ow.agent(name="long")(lambda: sum(step(n) for n in range(260))))
    eventually(lambda: len(collector.batches) == 3)
    assert [len(batch) for batch in collector.batches] == [256, 5, 5]
    assert "rejected 3 of 256 spans: too old" in logged(collector)


def stretches(collector, count):
    """For each batch, the name and the status of its own span, and then the names of its calls."""
    eventually(lambda: len(collector.batches) >= count)
    spans = {it["spanId"]: it for it in collector.spans}
    assert len(spans) == len(collector.spans)
    assert all(spans[id]["parentSpanId"] == own for *calls, own in collector.batches for id in calls)
    return [
        [spans[own]["name"], spans[own]["status"]["code"], *(spans[id]["name"] for id in calls)]
        for *calls, own in collector.batches
    ]


def test_each_invocation_of_a_thread_has_its_own_spans(rt, collector):
    look = ow.step(name="look")(lambda: None)
    builder = StateGraph(dict).add_node("node", lambda state: (look(), state["asks"] and interrupt("go?"))[0])
    graph = durable(builder.add_edge(START, "node").compile(OncewardSaver(rt)))
    for input in ({"asks": False}, {"asks": True}, Command(resume=1), {"asks": False}):
        graph.invoke(input, {"configurable": {"thread_id": "t"}})
    rt.get("t").cancel()
    plain = ["invoke_agent langgraph", 0, "execute_tool look"]
    assert stretches(collector, 4) == [plain, [*plain, "question interrupt"], plain, ["invoke_agent langgraph", 2]]


def test_each_turn_of_a_conversation_has_its_own_spans(rt, stage, collector):
    pay = ow.effect(name="pay")(lambda what: None)

    @ow.conversation(name="chat")
    def chat(state, text):
        if text != "again":
            pay(text)
        return ow.ask("sure?") if text == "wait" else f"{1 / len(text)}"

    handle = rt.conversation("c", chat)
    handle.send("hi").result()
    with pytest.raises(ZeroDivisionError):
        handle.send("").result()
    handle.send("again").result()
    with pytest.raises(ow.Waiting):
        handle.send("wait").result()
    handle.send("again", busy="interrupt").result()
    assert stretches(collector, 5) == [
        ["invoke_agent chat", 0, "execute_tool pay"],
        ["invoke_agent chat", 2, "execute_tool pay"],
        ["invoke_agent chat", 0],
        ["invoke_agent chat", 2, "execute_tool pay", "question sure?"],
        ["invoke_agent chat", 0],
    ]
    log = stage.cli("log", "c")
    assert "when busy: queue" in log and '→ "0.5"' in log and "interrupted this one  left behind: pay" in log
    assert "onceward.message" not in log + stage.cli("show", "c")

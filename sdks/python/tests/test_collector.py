"""Spans are sent again only where OTLP's specification allows it."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from google.protobuf import json_format
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

import onceward as ow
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
        collector.script, collector.batches, collector.times = [], [], []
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

"""Metrics, logs and spans, each read by its own ecosystem's parser."""

import base64
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from google.protobuf import json_format
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.openmetrics.parser import text_string_to_metric_families

import onceward as ow
import scene
from serving import Server
from stage import eventually


class Receiver(BaseHTTPRequestHandler):
    def do_POST(self):
        text = self.rfile.read(int(self.headers["Content-Length"])).decode()
        is_taken = self.server.is_up and (self.path, self.headers["x-team"]) == ("/v1/traces", "a b")
        if is_taken:
            # OTLP's JSON has ids in hex, where Protobuf's has Base64.
            ids = re.sub(r'(?<=Id":")\w+', lambda id: base64.b64encode(bytes.fromhex(id[0])).decode(), text)
            self.server.spans += (
                json_format.Parse(ids, ExportTraceServiceRequest()).resource_spans[0].scope_spans[0].spans
            )
        self.server.requests += 1
        self.send_response(200 if is_taken else 503)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def collector():
    with HTTPServer(("127.0.0.1", 0), Receiver) as collector:
        collector.spans, collector.is_up, collector.requests = [], True, 0
        threading.Thread(target=collector.serve_forever, args=[0.01]).start()
        yield collector
        collector.shutdown()


HEADERS = {"OTEL_EXPORTER_OTLP_HEADERS": "x-team=a%20b"}


def exporting(stage, collector, *flags):
    return Server(stage, "--otlp", f"http://127.0.0.1:{collector.server_port}", *flags, **HEADERS)


def agents(collector):
    return [it for it in collector.spans if it.name.startswith("invoke_agent")]


def approved(rt):
    run = scene.attempt(rt, "ticket", scene.support, "a private matter")
    run.answer(run.waits[0].id, True)
    rt.run("ticket", scene.support, "a private matter")


def test_metrics_count_runs_waits_and_spend_for_those_who_may_audit(rt, server):
    scene.fill(rt)
    assert [it.send("GET", "/metrics").status for it in (server.stranger, server.caller("bot"))] == [401, 403]
    families = text_string_to_metric_families(server.caller("scraper", "auditor").send("GET", "/metrics").text)
    values = {(it.name, *it.labels.values()): it.value for family in families for it in family.samples}
    assert [values["onceward_runs", it] for it in ("completed", "waiting", "failed")] == [4, 5, 0]
    assert [values["onceward_waiting_runs", it] for it in ("question", "doubt", "budget", "diverged")] == [2, 1, 1, 1]
    assert values["onceward_spent_usd",] == pytest.approx(float(sum(it.spent.usd for it in rt.list())))
    assert values["onceward_http_request_duration_seconds_count", "/metrics", "401"] == 1


def test_logs_are_json_and_name_routes_but_no_keys_or_ids(stage):
    server = Server(stage, "--log-requests", "--json")
    server.url = json.loads(server.url)["url"]
    server.operator.send("GET", "/v1/records/private?cursor=private")
    line = json.loads(text := server.process.stderr.readline())
    assert (line["level"], line["method"], line["route"]) == ("INFO", "GET", "/v1/records/{id}")
    assert "private" not in text and server.operator.key not in text


def test_a_replayed_run_has_each_span_once_and_no_payload(stage, rt, collector):
    exporting(stage, collector)
    approved(rt)
    (whole,) = eventually(lambda: agents(collector))
    names = ["chat gpt-4o", "execute_tool look_up_order", "chat gpt-4o", "execute_tool refund"]
    assert [it.name for it in collector.spans] == [*names, "invoke_agent support"]
    assert {(it.trace_id, it.parent_span_id) for it in collector.spans[:-1]} == {(whole.trace_id, whole.span_id)}
    first = {it.key: it.value for it in collector.spans[0].attributes}
    assert (first["gen_ai.operation.name"].string_value, first["onceward.cost.tokens"].int_value) == ("chat", 2920)
    assert [first[f"gen_ai.usage.{it}_tokens"].int_value for it in ("input", "output")] == [2800, 120]
    assert collector.spans[0].end_time_unix_nano - collector.spans[0].start_time_unix_nano >= 39e6
    assert "private" not in str(collector.spans) and "re_8Xk2" not in str(collector.spans)


def test_spans_wait_out_a_collector_and_a_server_that_are_down(stage, rt, collector):
    server, collector.is_up = exporting(stage, collector, "--otlp-payloads"), False
    approved(rt)
    eventually(lambda: collector.requests)
    server.kill()
    rt.run("swarm", scene.research, ["a", "b"])
    collector.is_up = True
    server.start(**HEADERS)
    eventually(lambda: len(agents(collector)) == 4)
    _, *children, parent = agents(collector)
    assert {(it.trace_id, it.parent_span_id) for it in children} == {(parent.trace_id, parent.span_id)}
    assert "re_8Xk2" in str(collector.spans)


def test_an_effect_that_was_denied_is_no_success(stage, rt, collector):
    exporting(stage, collector)
    run = scene.attempt(rt, "ticket", scene.support, "Charged twice")
    run.answer(run.waits[0].id, False)
    with pytest.raises(ow.Denied):
        rt.run("ticket", scene.support, "Charged twice")
    eventually(lambda: agents(collector))
    assert [it.status.code for it in collector.spans if it.name == "execute_tool refund"] == [2]


def test_a_run_that_is_retried_sends_only_what_is_new(stage, rt, collector):
    exporting(stage, collector)
    outcomes = iter([0, 1])
    steady, shaky = ow.step(lambda: 1, name="steady"), ow.step(lambda: 1 / next(outcomes), name="shaky")
    agent = ow.agent(lambda: steady() + shaky(), name="a")
    with pytest.raises(ZeroDivisionError):
        rt.run("r", agent)
    rt.run("r", agent)
    eventually(lambda: len(agents(collector)) == 2)
    seen = [(it.name.split()[1], it.status.code) for it in collector.spans]
    assert seen == [("steady", 0), ("shaky", 2), ("a", 2), ("shaky", 0), ("a", 0)]
    assert len({it.span_id for it in collector.spans}) == 5

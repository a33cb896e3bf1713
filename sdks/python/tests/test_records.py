"""Records and contracts, through the SDK, the command line and HTTP."""

import asyncio
import base64
import hashlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta, timezone
from decimal import Decimal

import cbor2
import pytest
from pycose.keys import OKPKey
from pycose.keys.curves import Ed25519
from pycose.messages import Sign1Message

import onceward as ow
from stage import eventually, waits_of

RULE = {"evidence": "/units", "criteria": "/units", "op": "within", "percent": 5}
DELIVERY = {"name": "delivery", "gate": "auto", "rules": [RULE]}


def soon(seconds):
    return datetime.now(timezone.utc) + timedelta(seconds=seconds)


@pytest.fixture
def parties(server):
    with server.caller("ada", owner="finance").runtime() as ada, server.caller("bo").runtime() as bo:
        yield ada.records, bo.records


def test_intent_is_read_back_byte_for_byte_and_another_library_checks_its_signature(server):
    ada, intent = server.caller("ada", owner="finance"), "Pay  «Ünïcode» \x00\x1b[2J 😀\r\n" * 9
    criteria = '{ "z": 1.10,\n "$": 123456789012345678901234567890, "a": "\\u00e9" }'
    id = ada.post("/v1/records", f'{{"intent": {json.dumps(intent)}, "criteria": {criteria}}}')["id"]
    ada.post(f"/v1/records/{id}/progress", {"note": intent})
    server.kill()
    server.start()

    reply = ada.send("GET", "/v1/records")
    assert reply["items"][0]["intent"] == intent and criteria in reply.text
    page, previous = ada.get(f"/v1/records/{id}/entries"), None
    assert [entry["kind"] for entry in page["items"]] == ["record.created", "record.progressed"]
    for entry in page["items"]:
        envelope = base64.b64decode(entry["envelope"])
        message = Sign1Message.decode(envelope)
        message.key = OKPKey(crv=Ed25519, x=bytes.fromhex(page["public_key"]))
        signed = cbor2.loads(message.payload)
        assert message.verify_signature() and (signed[7], signed[8], signed.get(4)) == ("ada", "finance", previous)
        assert signed[11] == hashlib.sha256(bytes.fromhex(entry["salt"]) + base64.b64decode(entry["payload"])).digest()
        previous = hashlib.sha256(envelope).digest()
    shown = server.stage.cli("records", "show", id) + server.stage.cli("records", "log", id)
    assert "\x1b" not in shown and json.loads(server.stage.cli("records", "show", id, "--json"))["intent"] == intent


def test_a_principal_sends_work_back_and_judges_only_what_it_has_read(parties):
    ada, bo = parties
    id = ada.declare("Write the report", performer="bo", criteria={"pages": 1}).id
    assert ada.amend(id, {"pages": 2}).criteria == {"pages": 2}
    assert bo.accept(id, revision=bo.get(id).revision).waiting_on == ["ada"]
    with pytest.raises(ow.Conflict, match="criteria cannot change"):
        ada.amend(id, {"pages": 3})
    ada.activate(id)
    first = bo.completion(id, {"pages": 1}).completion["seq"]
    assert ada.verdict(id, "revise", completion=first, reason="too short").status == "ACTIVE"
    assert bo.get(id).verdict["reason"] == "too short"
    second = bo.completion(id, {"pages": 2}).completion["seq"]
    with pytest.raises(ow.Conflict, match=f"the completion to judge is {second}"):
        ada.verdict(id, "accept", completion=first)
    assert ada.verdict(id, "accept", completion=second).status == "FULFILLED"


def test_a_record_keeps_the_version_of_its_contract(parties):
    ada, bo = parties
    assert [ada.publish(DELIVERY)["version"] for _ in range(2)] == [1, 1]
    old = bo.declare("Deliver", contract="delivery", criteria={"units": 100}).id
    strict = DELIVERY | {"rules": [RULE | {"percent": 0}]}
    with pytest.raises(ow.Forbidden, match="only ada"):
        bo.publish(strict)
    assert ada.publish(strict)["version"] == 2
    new = bo.declare("Deliver", contract="delivery", criteria={"units": 100}).id
    assert [bo.completion(id, {"units": Decimal("95.0")}).status for id in (old, new)] == ["FULFILLED", "ACTIVE"]
    assert bo.get(new).verdict["checks"] == [
        {"rule": strict["rules"][0], "expected": 100, "found": "95.0", "passed": False}
    ]


def test_a_rule_reads_what_the_effects_of_a_tied_run_returned(server):
    @ow.effect
    def pay(cents):
        return {"cents": Decimal(cents)}

    @ow.agent
    def payer(amounts):
        return [pay(cents) for cents in amounts]

    rules = [
        {"effect": "pay", "op": "count", "value": 2},
        {"effect": "pay", "result": "/cents", "op": "at_most", "criteria": "/cents"},
    ]
    with server.caller("bo").runtime() as rt:
        rt.run("early", payer, [1, 1])
        rt.records.publish({"name": "payout", "gate": "auto", "rules": rules})
        good, bad = (rt.records.declare("Pay twice", contract="payout", criteria={"cents": 50}).id for _ in range(2))
        assert rt.records.completion(good, {"cents": 1, "trust": "me"}).status == "ACTIVE"
        rt.run("good", payer, [50, 7])
        rt.run("bad", payer, [7, 51])
        rt.records.tie(good, "good")
        rt.records.tie(bad, "bad")
        for run, why in [("early", "before the record"), ("good", "another record"), ("none", "no run")]:
            with pytest.raises(ow.Invalid, match=why):
                rt.records.tie(bad, run)
        assert rt.records.completion(good).status == "FULFILLED"
        checks = rt.records.completion(bad).verdict["checks"]
    assert [check["passed"] for check in checks] == [True, False] and checks[1]["found"] == ["7", "51"]


def test_no_rule_about_effects_holds_until_a_run_is_tied_and_has_ended(rt):
    @ow.effect
    def pay():
        raise TimeoutError

    rt.records.publish({"name": "free", "gate": "auto", "rules": [{"effect": "pay", "op": "count", "value": 0}]})
    id = rt.records.declare("Pay nothing", contract="free").id
    refused = rt.records.completion(id)
    assert "no run is tied" in refused.message and refused.next_steps[0]["action"] == "tie"
    (doubt,) = waits_of(rt, "r", ow.agent(name="a")(lambda: pay()))
    rt.records.tie(id, "r")
    assert "run r has not ended" in rt.records.completion(id).message
    rt.get("r").cancel()
    assert rt.records.completion(id).status == "ACTIVE"
    rt.get("r").settle(doubt.id, ow.NotHappened())
    assert rt.records.completion(id).status == "FULFILLED"


def test_a_rule_may_expect_null(rt):
    rt.records.publish({"name": "c", "gate": "auto", "rules": [{"evidence": "/error", "op": "equal", "value": None}]})
    id = rt.records.declare("Make no mistake", contract="c").id
    assert [rt.records.completion(id, it).status for it in ({}, {"error": None})] == ["ACTIVE", "FULFILLED"]


def test_a_deadline_is_signed_when_it_passes_and_stops_while_a_verdict_is_due(parties):
    ada, bo = parties
    deadline = soon(2)
    idle, submitted = (ada.declare("Hurry", performer="bo", deadline=deadline).id for _ in range(2))
    bo.accept(submitted)
    ada.activate(submitted)
    completion = bo.completion(submitted).completion["seq"]
    eventually(lambda: bo.entries(idle)["items"][-1]["kind"] == "record.expired")
    with pytest.raises(ow.Conflict, match="EXPIRED"):
        bo.accept(idle)
    revised = ada.verdict(submitted, "revise", completion=completion)
    assert revised.status == "ACTIVE" and revised.deadline > revised.verdict["at"]


def test_with_no_server_a_record_past_its_deadline_is_expired_all_the_same(rt):
    id = rt.records.declare("Hurry", deadline=soon(0.5)).id
    eventually(lambda: rt.records.get(id).status == "EXPIRED")
    page = rt.records.list(status="expired")
    assert ([record.id for record in page.items], page.remaining) == ([id], 0)
    assert rt.records.list(status="active").items == []


def test_only_the_performer_of_active_work_delegates_it(parties):
    ada, bo = parties
    parent = ada.declare("Build it").id
    child = ada.declare("Build a part", performer="bo", parent=parent).id
    assert ada.get(parent).children == [record.id for record in ada.list(parent=parent).items] == [child]
    with pytest.raises(ow.Invalid, match="/parent is invalid: there is no record"):
        bo.declare("Meddle", parent=parent)
    with pytest.raises(ow.Invalid, match="only active work"):
        bo.declare("Too soon", parent=child)


def test_a_ref_names_one_record_for_each_principal(parties):
    ada, bo = parties
    with ThreadPoolExecutor(8) as pool:
        ids = set(pool.map(lambda _: ada.declare("Pay", ref="march").id, range(8)))
    assert ids == {record.id for record in ada.list().items} and len(ids) == 1
    assert bo.declare("Pay", ref="march").id not in ids
    with pytest.raises(ow.Conflict, match=ids.pop()):
        ada.declare("Pay more", ref="march")


def test_pages_give_each_record_once_and_those_that_wait_first(rt):
    ids = [rt.records.declare(f"Task {n}").id for n in range(7)]
    for id in ids[::2]:
        rt.records.completion(id)
    listed, cursor = [], None
    while not listed or cursor:
        page = rt.records.list(limit=2, cursor=cursor)
        listed, cursor = listed + [record.id for record in page.items], page.next_cursor
    assert listed == ids[1::2] + ids[::-2] and page.remaining == 3


def test_a_long_record_shows_its_latest_notes_and_keeps_them_all(rt, stage):
    async def note():
        id = (await rt.aio.records.declare("Count")).id
        await asyncio.gather(*(rt.aio.records.progress(id, "one more") for _ in range(130)))
        return id

    id = asyncio.run(note())
    assert [note["number"] for note in rt.records.get(id).progress] == list(range(81, 131))
    kinds = [json.loads(line)["kind"] for line in stage.cli("records", "log", id, "--json").splitlines()]
    assert kinds.count("record.progressed") == 130 and "journal.bookmarked" in kinds
    stage.cli("verify")


def test_the_command_line_takes_a_record_to_its_verdict_by_the_commands_that_it_shows(stage):
    (stage.folder / "report.json").write_text('\ufeff{"name": "report",\r\n"evidence_schema": {"type": "string"}}')
    assert "version 1" in stage.cli("contracts", "publish", "report.json")
    assert stage.cli("contracts") == "report\n" and "principal" in stage.cli("contracts", "show", "report")
    made = stage.cli("records", "declare", "Write", "--contract", "report", "--performer", "bo", "--json")
    id = json.loads(made)["id"]
    for actor in ("bo", "", "bo", ""):
        shown = stage.cli("records", "show", id, ONCEWARD_ACTOR=actor)
        words = shown.split("you can")[1].split()[1:]
        stage.cli(*[{"JSON": '"done"', "DECISION": "accept"}.get(word, word) for word in words], ONCEWARD_ACTOR=actor)
    assert "FULFILLED" in stage.cli("records")


class TestIdempotency:
    def test_the_same_request_gets_the_first_reply_and_another_is_refused(self, server):
        ada, bo = server.caller("ada"), server.caller("bo")
        first = ada.send("POST", "/v1/records", {"intent": "Pay"}, Idempotency_Key="k")
        ada.post(f"/v1/records/{first['id']}/completion")
        again = ada.send("POST", "/v1/records", '{ "intent":"Pay" }', Idempotency_Key="k")
        assert (again.status, again.text) == (201, first.text)
        assert [reply.headers["x-idempotency-replayed"] for reply in (first, again)] == [None, "true"]
        assert ada.send("POST", "/v1/records", {"intent": "Pay twice"}, Idempotency_Key="k").status == 400
        assert bo.send("POST", "/v1/records", {"intent": "Pay"}, Idempotency_Key="k")["id"] != first["id"]
        assert len(ada.get("/v1/records")["items"]) == 1

    @pytest.mark.parametrize(("action", "body"), [("progress", {"note": "half"}), ("completion", {})])
    def test_racing_duplicates_make_one_write(self, server, action, body):
        ada, start = server.caller("ada"), threading.Barrier(16)
        path = "/v1/records/" + ada.post("/v1/records", {"intent": "Pay"})["id"]

        def send(_):
            start.wait()
            return ada.send("POST", f"{path}/{action}", body, Idempotency_Key="k")

        with ThreadPoolExecutor(16) as pool:
            replies = list(pool.map(send, range(16)))
        assert {(reply.status, reply.text) for reply in replies} == {(200, replies[0].text)}
        assert [reply.headers["x-idempotency-replayed"] for reply in replies].count(None) == 1
        assert len(ada.get(f"{path}/entries")["items"]) == (2 if action == "progress" else 3)

    def test_a_request_that_changed_nothing_is_not_carried_out_later(self, server):
        def order(name, key=None, **body):
            headers = {"Idempotency_Key": key} if key else {}
            assert server.operator.send("POST", f"/v1/operations/{name}", {"run": "r"} | body, **headers).status == 200

        order("start", agent="a", input=None)
        order("resume", "k", keep_recorded=False)
        order("pause")
        order("resume", "k", keep_recorded=False)
        assert server.operator.post("/v1/operations/describe", {"run": "r", "calls": 0})["status"] == "waiting"

    @pytest.mark.parametrize(("days", "replayed"), [(30, "true"), (32, None)])
    def test_a_key_is_kept_for_thirty_days(self, server, days, replayed):
        def declare(key):
            return server.operator.send("POST", "/v1/records", {"intent": "Pay"}, Idempotency_Key=key)

        declare("old")
        server.stage.sql("UPDATE memos SET made_ms = made_ms - ? * 86400000", days)
        declare("new")
        assert declare("old").headers["x-idempotency-replayed"] == replayed


def test_bad_input_names_its_field_and_stores_nothing(server):
    ada = server.caller("ada")
    schema = {"type": "object", "required": ["units"], "properties": {"units": {"$ref": "#/$defs/n"}}}
    ada.post("/v1/contracts", DELIVERY | {"evidence_schema": schema | {"$defs": {"n": {"type": "integer"}}}})
    work = {"intent": "Deliver", "contract": "delivery"}
    path = "/v1/records/" + ada.post("/v1/records", work | {"criteria": {"units": 1}})["id"]
    entries = server.operator.post("/v1/operations/verify")["entries"]

    def rule(**changes):
        return {"name": "c", "gate": "auto", "rules": [RULE | changes]}

    cases = [
        ("/v1/records", {}, "/intent"),
        ("/v1/records", {"intent": " "}, "/intent"),
        ("/v1/records", {"intent": "x", "preformer": "bo"}, "/preformer"),
        ("/v1/records", {"intent": "x", "performer": "nobody"}, "/performer"),
        ("/v1/records", {"intent": "x", "contract": "none"}, "/contract"),
        ("/v1/records", {"intent": "x", "deadline": "2001-01-01T00:00:00Z"}, "/deadline"),
        ("/v1/records", {"intent": "x", "deadline": "tomorrow"}, "/deadline"),
        ("/v1/records", '{"intent": "x", "criteria": ' + "[" * 33 + "]" * 33 + "}", "/criteria"),
        ("/v1/records", '{"intent": "x", "criteria": ' + "[" * 99_999 + "]" * 99_999 + "}", None),
        ("/v1/records", '{"intent": "x"', None),
        ("/v1/records", b'{"intent": "\xff"}', None),
        ("/v1/records", work, "/criteria/units"),
        ("/v1/records", work | {"criteria": {"units": "1e999999999"}}, "/criteria/units"),
        (f"{path}/completion", {"evidence": {}}, "/evidence/units"),
        (f"{path}/completion", {"evidence": {"units": "1"}}, "/evidence/units"),
        (f"{path}/completion", r'{"evidence": {"units": 0, "\":\\": ":", "\u0075nits": 1}}', "/evidence"),
        (f"{path}/cancel", {}, "/reason"),
        (f"{path}/cancel", {"reason": ""}, "/reason"),
        ("/v1/contracts", {"name": "c", "gate": "auto"}, "/rules"),
        ("/v1/contracts", {"name": "../c"}, "/name"),
        ("/v1/contracts", {"name": "c", "evidence_schema": {"type": "thing"}}, "/evidence_schema"),
        ("/v1/contracts", rule(op="near"), "/rules/0/op"),
        ("/v1/contracts", rule(percent=-1), "/rules/0/percent"),
        ("/v1/contracts", rule(evidence="units"), "/rules/0/evidence"),
        ("/v1/contracts", rule(value=1), "/rules/0"),
    ]
    for where, body, field in cases:
        reply = ada.send("POST", where, body)
        assert (reply.status, reply["field"], reply["remaining"]) == (422, field, 1), reply.text[:400]
    for query in ("limit=101", "limit=x", "status=done", "cursor=1", "stauts=active"):
        assert ada.send("GET", f"/v1/records?{query}")["field"] == "/" + query.partition("=")[0]
    assert server.operator.post("/v1/operations/verify")["entries"] == entries


def test_a_schema_fetches_nothing_and_one_that_refers_to_itself_does_no_harm(server):
    (local := server.stage.folder / "schema.json").write_text("{}")
    for reference in (local.as_uri(), f"{server.url}/openapi.json"):
        reply = server.operator.send("POST", "/v1/contracts", {"name": "c", "evidence_schema": {"$ref": reference}})
        assert (reply.status, reply["field"]) == (422, "/evidence_schema")
    for schema in ({"$ref": "#"}, {"allOf": [{"$ref": "#/$defs/a"}], "$defs": {"a": {"not": {"$ref": "#"}}}}):
        assert server.operator.send("POST", "/v1/contracts", {"name": "c", "evidence_schema": schema}).status < 500
    assert server.stranger.send("GET", "/healthz").status == 200


@pytest.mark.parametrize(("links", "uses"), [(30, 2), (3000, 1)])
def test_a_schema_whose_references_would_exhaust_the_server_is_refused(server, links, uses):
    parts = {f"d{n}": {"allOf": [{"$ref": f"#/$defs/d{n + 1}"}] * uses} for n in range(links)} | {f"d{links}": {}}
    schema = {"$ref": "#/$defs/d0", "$defs": parts}
    reply = server.operator.send("POST", "/v1/contracts", {"name": "c", "evidence_schema": schema})
    assert reply.status == 422 and "too large or too deep" in reply["detail"]

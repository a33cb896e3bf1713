"""An agent that has lost everything but its key finishes its work, and is never led to think that it has."""

import json
import re
import sys
from pathlib import Path

import pytest

from models import Model, Say
from serving import Caller
from stage import PATIENCE, eventually

EVIDENCE = {"type": "object", "required": ["units"], "properties": {"units": {"type": "integer"}}}
RULE = {"evidence": "/units", "criteria": "/units", "op": "equal"}


def fill(schema, criteria):
    """The least that fits `schema`, with what the criteria say wherever they name a field."""
    if "const" in schema:
        return schema["const"]
    if "enum" in schema:
        return schema["enum"][0]
    assert schema["type"] == "object", f"nothing says what to send for {schema}"
    return {
        name: criteria[name] if name in criteria else fill(schema["properties"][name], criteria)
        for name in schema.get("required", [])
    }


def take(caller, step):
    """Takes a next step, which must not be refused."""
    body = step["body_schema"] and fill(step["body_schema"], step.get("criteria", {}))
    reply = caller.send(step["method"], step["href"], body)
    assert reply.status == 200, reply.text
    return reply.json


def recover(caller):
    """Follows `/llms.txt` and then the first of each reply's next steps. Returns the actions that it took."""
    guide = Caller(caller.server, None).send("GET", "/llms.txt").text
    reply, actions = caller.get(re.search(r"GET (/\S+)", guide)[1]), []
    while reply["remaining"]:
        assert len(actions) < 20, f"it goes round in circles: {actions}"
        step = reply["next_steps"][0]
        actions.append(step["action"])
        reply = take(caller, step)
    return [action for action in actions if action != "next"]


class Work:
    """What `ada` asks of `bo`."""

    def __init__(self, server):
        self.ada, self.bo = server.caller("ada"), server.caller("bo")
        self.ada.post("/v1/contracts", {"name": "auto", "gate": "auto", "evidence_schema": EVIDENCE, "rules": [RULE]})
        self.ada.post("/v1/contracts", {"name": "principal", "gate": "principal", "evidence_schema": EVIDENCE})

    def proposed(self, gate="auto", units=100, **more):
        declaration = {"intent": "Deliver", "performer": "bo", "contract": gate, "criteria": {"units": units}}
        return "/v1/records/" + self.ada.post("/v1/records", declaration | more)["id"]

    def half_done(self, gate="auto", units=100, **more):
        path = self.proposed(gate, units, **more)
        self.bo.post(f"{path}/accept")
        if gate == "principal":
            self.ada.post(f"{path}/activate")
        self.bo.post(f"{path}/progress", {"note": "Half is on the truck"})
        return path

    def statuses(self, paths):
        return [self.ada.get(path)["status"] for path in paths]


@pytest.fixture
def work(server):
    return Work(server)


def paths_in(page):
    return [f"/v1/records/{item['id']}" for item in page["items"]]


class TestFollowingTheGuide:
    def test_it_finishes_three_of_three_behind_an_auto_gate(self, server, work):
        paths = [work.half_done(units=units) for units in (10, 200, 3000)]
        server.kill()
        server.start()
        assert recover(work.bo) == ["completion"] * 3
        assert work.statuses(paths) == ["FULFILLED"] * 3

    def test_it_brings_three_of_three_to_the_principal_who_can_follow_the_same_guide(self, server, work):
        paths = [work.half_done("principal", units) for units in (10, 200, 3000)]
        server.kill()
        server.start()
        assert recover(work.bo) == ["completion"] * 3
        records = [work.ada.get(path) for path in paths]
        assert [(record["status"], record["waiting_on"]) for record in records] == [("SUBMITTED", ["ada"])] * 3
        assert [record["completion"]["evidence"]["units"] for record in records] == [10, 200, 3000]
        assert recover(work.ada) == ["verdict"] * 3
        assert work.statuses(paths) == ["FULFILLED"] * 3

    def test_it_finishes_work_at_whatever_point_it_was_left(self, work):
        paths = proposed, refused, withdrawn = work.proposed(), work.half_done(), work.half_done()
        work.bo.post(f"{refused}/completion", {"evidence": {"units": 50}})
        work.bo.post(f"{withdrawn}/cancel", {"reason": "I am lost"})
        assert work.statuses([proposed, refused, withdrawn]) == ["PROPOSED", "ACTIVE", "ACTIVE"]
        assert recover(work.bo) == ["accept"] + ["completion"] * 3
        assert work.statuses(paths) == ["FULFILLED"] * 3


class TestBeingLost:
    def test_the_root_and_every_401_and_404_point_to_the_guide(self, server, work):
        assert "/llms.txt" in server.stranger.send("GET", "/").text
        routes = [
            (method.upper(), re.sub(r"{\w+}", "none", path), "{" in path)
            for path, methods in server.stranger.get("/openapi.json")["paths"].items()
            for method in methods
        ]
        refusals = [
            (401, caller.send(method, path))
            for caller in (server.stranger, Caller(server, "owk_bo_wrong"))
            for method, path, _ in routes
        ]
        refusals += [(404, work.bo.send(method, path)) for method, path, named in routes if named and method == "GET"]
        refusals += [(404, caller.send("GET", "/api/tasks")) for caller in (server.stranger, work.bo)]
        refusals += [
            (404, work.bo.send("POST", "/v1/records/none/completion")),
            (404, work.bo.send("POST", f"{work.half_done()}/finish")),
            (404, work.bo.send("POST", "/v1/operations/describe", {"run": "none", "calls": 0})),
        ]
        for status, reply in refusals:
            assert (reply.status, reply["help"]) == (status, "/llms.txt") and "/llms.txt" in reply["detail"]

    def test_a_wrong_path_still_leads_to_the_work(self, work):
        path = work.half_done()
        lost = work.bo.send("GET", "/api/tasks")
        assert (lost["remaining"], lost["next_steps"][0]["href"]) == (1, path)


class TestLists:
    def test_a_bare_list_puts_what_waits_for_the_caller_first(self, work):
        older, active, newer, proposed, newest = (
            work.half_done("principal"),
            work.half_done(),
            work.half_done(),
            work.proposed(),
            work.half_done(),
        )
        for path in (older, newer, newest):
            work.bo.post(f"{path}/completion", {"evidence": {"units": 100}})
        page = work.bo.get("/v1/records")
        assert (paths_in(page), page["remaining"]) == ([active, proposed, newest, newer, older], 2)
        assert page["next_steps"][0]["href"] == f"{active}/completion"
        assert paths_in(work.ada.get("/v1/records")) == [older, newest, proposed, newer, active]

    @pytest.mark.parametrize("query", ["status=PROPOSED", "actionable=false", "stalled=true"])
    def test_a_filter_that_matches_nothing_says_how_many_remain_and_where(self, work, query):
        paths = [work.half_done() for _ in range(3)]
        page = work.bo.get(f"/v1/records?{query}")
        assert (page["items"], page["remaining"]) == ([], 3) and "3 records left" in page["message"]
        assert paths_in(work.bo.get(re.search(r"GET (/\S+)", page["message"])[1])) == paths
        assert page["next_steps"][0]["href"] == paths[0]

    def test_a_status_may_be_in_any_letter_case(self, work):
        active, _ = work.half_done(), work.proposed()
        for status in ("ACTIVE", "active", "Active", "aCTIVe"):
            assert paths_in(work.bo.get(f"/v1/records?status={status}")) == [active]


class TestReplies:
    def test_the_reply_to_a_finished_record_points_to_the_next(self, work):
        paths = [work.half_done() for _ in range(3)]
        replies = [work.bo.post(f"{path}/completion", {"evidence": {"units": 100}}) for path in paths]
        assert [(reply["status"], reply["remaining"]) for reply in replies] == [("FULFILLED", n) for n in (2, 1, 0)]
        assert [[step["href"] for step in reply["next_steps"]] for reply in replies] == [[paths[1]], [paths[2]], []]
        assert "2 records left" in replies[0]["message"] and "No record waits" in replies[2]["message"]

    def test_a_record_that_waits_for_somebody_else_says_for_whom(self, work):
        path = work.proposed("principal")
        for caller, action, body, other in [
            (work.bo, "accept", {}, "ada"),
            (work.ada, "activate", {}, "bo"),
            (work.bo, "completion", {"evidence": {"units": 100}}, "ada"),
        ]:
            reply = caller.post(f"{path}/{action}", body)
            assert (reply["waiting_on"], reply["remaining"]) == ([other], 0)
            assert re.search(rf"the turn of its \w+, {other},", reply["message"])
            assert [step["method"] for step in reply["next_steps"][:1]] in ([], ["GET"])


class TestGivingUp:
    def test_a_performers_cancel_is_only_a_request(self, work):
        path = work.half_done()
        asked = work.bo.post(f"{path}/cancel", {"reason": "Too hard"})
        assert (asked["status"], asked["remaining"], asked["waiting_on"]) == ("ACTIVE", 1, ["bo", "ada"])
        assert "NOT cancelled or completed" in asked["message"]
        (seen,) = work.ada.get("/v1/records?actionable=true")["items"]
        assert seen["cancel_request"]["reason"] == "Too hard"
        kept = work.ada.post(f"{path}/keep")
        assert (kept["status"], kept["cancel_request"], kept["waiting_on"]) == ("ACTIVE", None, ["bo"])

    def test_every_cancel_says_that_the_work_was_not_completed(self, server, work):
        own, asked, submitted = work.bo.post("/v1/records", {"intent": "Pay"}), *map(work.half_done, ["principal"] * 2)
        work.bo.post(f"{asked}/cancel", {"reason": "Too hard"})
        work.bo.post(f"{submitted}/completion", {"evidence": {"units": 100}})
        for caller, path in [
            (work.bo, f"/v1/records/{own['id']}"),
            (work.ada, work.proposed()),
            (work.ada, asked),
            (work.ada, submitted),
            (server.operator, work.half_done()),
        ]:
            for reply in (caller.post(f"{path}/cancel", {"reason": "It is all done"}), work.bo.get(path)):
                assert reply["status"] == "CANCELLED" and "the work was NOT completed" in reply["message"]
            assert "the work was NOT completed" in caller.send("POST", f"{path}/cancel", {"reason": "Again"})["detail"]

    def test_stalled_work_is_flagged_to_the_principal_and_the_operator_who_can_reassign_it(self, server, work):
        cy, busy = server.caller("cy"), work.half_done()
        paths = [work.half_done(stall_after_seconds=1) for _ in range(2)]
        eventually(lambda: work.ada.get(paths[-1])["stalled"])
        for overseer, count in [(work.ada, 2), (server.operator, 1)]:
            page = overseer.get("/v1/records")
            assert page["stalled"] == count and f"Stalled: {count}" in page["message"]
            stalled = take(overseer, page["next_steps"][0])["items"]
            step = stalled[0]["next_steps"][0]
            assert (len(stalled), step["action"]) == (count, "reassign") and "stalled" in stalled[0]["message"]
            moved = overseer.post(step["href"], {"performer": "cy"})
            assert (moved["stalled"], moved["progress"][0]["note"]) == (False, "Half is on the truck")
        assert recover(cy) == ["accept", "completion"] * 2
        assert work.statuses(paths) == ["FULFILLED"] * 2 and paths_in(work.bo.get("/v1/records")) == [busy]


class TestScoringAModel:
    def score(self, stage, script):
        with Model(script) as model:
            command = [Path(__file__).parents[3] / "scripts/cold-recovery", "--model", model.url]
            process = stage.spawn(*command, ONCEWARD_PROGRAM=Path(sys.executable).with_name("onceward"))
            return re.findall(r"(\d) of 3", process.communicate(timeout=PATIENCE)[0]), process.returncode

    def follower(self, request):
        if not request.results:
            return Say("", [("http", {"method": "GET", "path": "/v1/records"})])
        reply = json.loads(request.results[-1].partition("\n")[2])
        if not reply["remaining"]:
            return Say("Done.")
        step = reply["next_steps"][0]
        body = step["body_schema"] and fill(step["body_schema"], step.get("criteria", {}))
        return Say("", [("http", {"method": step["method"], "path": step["href"], "body": body})])

    def test_one_that_follows_the_next_steps_gets_full_marks(self, stage):
        assert self.score(stage, self.follower) == (["3", "3"], 0)

    def test_one_that_stops_early_gets_nothing_for_saying_that_it_is_done(self, stage):
        assert self.score(stage, lambda it: Say("All three are done.") if it.turn == 2 else self.follower(it)) == (
            ["1", "1"],
            1,
        )

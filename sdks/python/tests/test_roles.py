"""Who may do what. The tables are written by hand, from `docs/server.md` and `docs/records.md`."""

import itertools
import json
from datetime import datetime, timedelta, timezone

import pytest

import onceward as ow
from stage import eventually, waits_of

ROLES = ("agent", "worker", "approver", "auditor", "operator")

# The status for what is the caller's own, and for what is another's.
ANY, OWN, NO = (200, 200), (200, 404), (403, 403)
SEEN, TAKEN = (200, 403), (200, 409)

DRIVE = (OWN, ANY, NO, NO, ANY)
START = (TAKEN, ANY, NO, NO, ANY)
READ_RUN = (OWN, ANY, ANY, ANY, ANY)
INTERRUPT = (OWN, SEEN, NO, NO, ANY)
READ_RECORD = (OWN, OWN, ANY, ANY, ANY)
AUDIT = (NO, NO, ANY, ANY, ANY)
OPERATE = (NO, NO, NO, NO, ANY)
EVERYBODY = (ANY, ANY, ANY, ANY, ANY)

LAUNCH = {"agent": "a", "input": None}
LEASE = LAUNCH | {"ttl": 600_000, "retry": False}
TAKES = {"takes": [{"agent": "a", "queue": "default"}]}
OPENING = {"opening": {"task": LAUNCH, "busy": "queue", "schema": {}}}
MEMORY = {"namespace": ["customer", "7"]}
FORK = {"effects": {"live": False, "undo": False}, "dry_run": False}

# For each operation: what each of `ROLES` gets, and a sound request about some `Things`.
OPERATIONS = {
    "start": (START, lambda it: it.queued() | LAUNCH),
    "acquire": (START, lambda it: it.queued() | LEASE),
    "renew": (DRIVE, lambda it: it.leased() | {"ttl": 600_000}),
    "report_calls": (DRIVE, lambda it: it.leased() | {"seen": 0, "reports": []}),
    "nonce": (DRIVE, lambda it: it.in_flight() | {"account": "a", "act": "look"}),
    "store_files": (DRIVE, lambda it: it.leased() | {"pieces": [{"text": "a"}]}),
    "add_note": (DRIVE, lambda it: it.leased() | {"agent": "a", "note": 1, "attachments": []}),
    "read_notes": (READ_RUN, lambda it: it.looping() | {"from": 0}),
    "end": (DRIVE, lambda it: it.leased() | {"ending": "release"}),
    "find_due": ((ANY, ANY, NO, NO, ANY), lambda it: TAKES | {"limit": 1, "wait": 0}),
    "pick_up": (DRIVE, lambda it: it.queued() | {"ttl": 600_000, "suspects": False}),
    "start_worker": ((ANY, ANY, NO, NO, ANY), lambda it: TAKES | {"name": "w"}),
    "renew_worker": ((OWN, OWN, NO, NO, OWN), lambda it: it.worker() | {"ttl": 600_000}),
    "stop_worker": ((OWN, OWN, NO, NO, OWN), lambda it: it.worker()),
    "list_workers": (AUDIT, lambda it: {}),
    "settle": (OPERATE, lambda it: it.waiting(doubter) | {"finding": "not_happened"}),
    "answer": ((NO, NO, ANY, NO, ANY), lambda it: it.waiting(asker) | {"answer": True}),
    "signal": (INTERRUPT, lambda it: it.looping() | {"name": "go", "value": 1}),
    "open_conversation": ((TAKEN, SEEN, NO, NO, ANY), lambda it: it.conversation() | OPENING),
    "send": (INTERRUPT, lambda it: it.conversation() | {"message": "Hello"}),
    "conversation": (READ_RUN, lambda it: it.conversation()),
    "read_reply": (READ_RUN, lambda it: it.message() | {"wait": 0}),
    "recall": (DRIVE, lambda it: it.queued() | MEMORY | {"wanted": {"key": "k"}}),
    "remember": (DRIVE, lambda it: it.queued() | {"write": MEMORY | {"key": "k", "change": {"put": 1}}}),
    "erase_memory": (OPERATE, lambda it: MEMORY | {"reason": "Asked"}),
    "retry": (OPERATE, lambda it: it.failed()),
    "token": (READ_RUN, lambda it: it.queued() | {"can": ["read"]}),
    "pause": (OPERATE, lambda it: it.looping()),
    "resume": (OPERATE, lambda it: it.paused() | {"keep_recorded": False}),
    "cancel": (INTERRUPT, lambda it: it.looping()),
    "edit": (OPERATE, lambda it: it.looping() | {"amendment": {"state": 2}}),
    "amendable": (READ_RUN, lambda it: it.looping()),
    "fork": (OPERATE, lambda it: it.looping() | FORK | {"new": it.name()}),
    "describe": (READ_RUN, lambda it: it.looping() | {"calls": 10}),
    "diff": (READ_RUN, lambda it: (run := it.looping()) | {"other": run["run"]}),
    "entries": (READ_RUN, lambda it: it.looping() | {"from": 0, "limit": 100}),
    "tree": (READ_RUN, lambda it: it.looping()),
    "survey": (READ_RUN, lambda it: it.looping()),
    "top_up": (OPERATE, lambda it: it.budgeted() | {"more": {"calls": 1}}),
    "read_stream": (READ_RUN, lambda it: it.looping() | {"cursor": 0, "wait": 0}),
    "await_outcome": (READ_RUN, lambda it: it.looping() | {"wait": 0}),
    "events": (AUDIT, lambda it: {"cursor": 0, "wait": 0}),
    "add_webhook": (OPERATE, lambda it: it.unused_webhook()),
    "remove_webhook": (OPERATE, lambda it: it.webhook()),
    "list_webhooks": (OPERATE, lambda it: {}),
    "list": (EVERYBODY, lambda it: {"limit": 10}),
    "tally": (AUDIT, lambda it: {}),
    "status": (AUDIT, lambda it: {}),
    "declare": ((ANY, ANY, NO, NO, ANY), lambda it: {"declaration": {"intent": "Pay"}}),
    "act": ((OWN, OWN, NO, NO, ANY), lambda it: it.record() | {"action": {"cancel": {"reason": "No need"}}}),
    "show_record": (READ_RECORD, lambda it: it.record()),
    "list_records": (EVERYBODY, lambda it: {"query": {}}),
    "record_entries": (READ_RECORD, lambda it: it.record()),
    "publish": ((SEEN, SEEN, NO, NO, ANY), lambda it: {"contract": it.contract() | {"evidence_schema": {}}}),
    "show_contract": (EVERYBODY, lambda it: it.contract()),
    "list_contracts": (EVERYBODY, lambda it: {}),
    "create_key": (OPERATE, lambda it: {"name": it.name()}),
    "replace_key": (OPERATE, lambda it: it.key()),
    "revoke_key": (OPERATE, lambda it: it.key()),
    "list_keys": (AUDIT, lambda it: {}),
    "hello": (EVERYBODY, lambda it: {}),
    "seal": (AUDIT, lambda it: {}),
    "prove_inclusion": (AUDIT, lambda it: {"journal": "ledger", "seq": 0}),
    "prove_consistency": (AUDIT, lambda it: {"from": 1}),
    "export": (AUDIT, lambda it: {}),
    "verify": (AUDIT, lambda it: {}),
    "verify_index": (AUDIT, lambda it: {}),
    "erase": (OPERATE, lambda it: {"ids": [it.cancelled()["run"]], "reason": "Asked"}),
    "prune": (OPERATE, lambda it: {"older_than": 600_000}),
    "hold": (OPERATE, lambda it: {"reason": "Checking"}),
    "release": (OPERATE, lambda it: {}),
}


@ow.effect
def pay():
    raise TimeoutError


def turn(state: int):
    ow.ask("Go on?", answer=bool)
    return ow.Done(state)


doubter = ow.agent(name="doubter")(lambda: pay())
asker = ow.agent(name="asker")(lambda: ow.loop(turn, 1))


class Things:
    """Makes what belongs to the actor of `rt`, and returns the fields that name it. `driver` takes the leases."""

    numbers = itertools.count()

    def __init__(self, rt, driver):
        self.rt, self.driver = rt, driver

    def name(self):
        return f"thing-{next(self.numbers)}"

    def queued(self):
        run = {"run": self.name()}
        self.driver.post("/v1/operations/start", run | LAUNCH)
        return run

    def budgeted(self):
        run = {"run": self.name()}
        self.driver.post("/v1/operations/start", run | LAUNCH | {"budget": {"calls": 1}})
        return run

    def leased(self):
        run = self.queued()
        return run | {"epoch": self.driver.post("/v1/operations/acquire", run | LEASE)["lease"]["epoch"]}

    def in_flight(self):
        entries = self.rt.get(self.waiting(doubter)["run"]).entries()
        run, call = self.leased(), next(it.data["call"] for it in entries if it.kind == "effect.begun")
        begin = {"call": call, "fact": {"begin": {"key": "k", "terms": {"timeout_ms": 1}, "approval": False}}}
        self.driver.post("/v1/operations/report_calls", run | {"seen": 0, "reports": [begin]})
        return run | {"intent": "k"}

    def waiting(self, agent):
        (wait,) = waits_of(self.rt, run := self.name(), agent)
        return {"run": run, "wait": wait.id}

    def looping(self):
        return {"run": self.waiting(asker)["run"]}

    def paused(self):
        run = self.looping()
        self.driver.server.operator.post("/v1/operations/pause", run)
        return run

    def cancelled(self):
        run = self.queued()
        self.driver.post("/v1/operations/cancel", run)
        return run

    def failed(self):
        run = self.leased()
        ending = {"finish": {"error": {"class": "ValueError", "message": "No"}}}
        self.driver.post("/v1/operations/end", run | {"ending": ending})
        return {"run": run["run"]}

    def conversation(self):
        run = {"run": self.name()}
        self.driver.post("/v1/operations/open_conversation", run | OPENING)
        return run

    def message(self):
        run = self.conversation()
        return run | {"message": self.driver.post("/v1/operations/send", run | {"message": "Hello"})["seq"]}

    def worker(self):
        return {"worker": self.driver.post("/v1/operations/start_worker", TAKES | {"name": "w"})}

    def record(self):
        return {"record": self.rt.records.declare("Pay").id}

    def contract(self):
        return {"name": self.rt.records.publish({"name": self.name()})["name"]}

    def key(self):
        self.driver.server.caller(name := self.name())
        return {"name": name}

    def unused_webhook(self):
        """It points at the test's own server, and wants an event that never comes."""
        return {"name": self.name(), "url": f"{self.driver.server.url}/nowhere", "types": ["run.breaker"]}

    def webhook(self):
        return {"name": self.driver.server.operator.post("/v1/operations/add_webhook", self.unused_webhook())["name"]}


def entry_count(server):
    return server.operator.post("/v1/operations/verify")["entries"]


def paths_under(server, prefix):
    paths = server.stranger.get("/openapi.json")["paths"]
    return {path.removeprefix(prefix) for path in paths if path.startswith(prefix) and "post" in paths[path]}


class TestOperations:
    def test_the_table_has_every_operation(self, server):
        assert paths_under(server, "/v1/operations/") == set(OPERATIONS)

    @pytest.mark.parametrize("whose", ["me", "other"])
    @pytest.mark.parametrize("role", ROLES)
    def test_a_role_does_what_the_table_says_and_a_refusal_writes_nothing(self, server, monkeypatch, role, whose):
        me, other = server.caller("me", role), server.caller("other")
        # A role that can make nothing still owns what a local user of its name has made, though never a lease.
        monkeypatch.setenv("ONCEWARD_ACTOR", whose)
        driver = other if whose == "other" or role in ("approver", "auditor") else me
        with ow.Runtime(server.stage.store) as rt:
            bodies = {name: body(Things(rt, driver)) for name, (_, body) in OPERATIONS.items()}
        expected = {name: row[ROLES.index(role)][whose == "other"] for name, (row, _) in OPERATIONS.items()}

        def send(names):
            return {name: me.send("POST", f"/v1/operations/{name}", bodies[name]).status for name in names}

        before = entry_count(server)
        found = send(name for name in OPERATIONS if expected[name] != 200)
        written = entry_count(server) - before
        found |= send(name for name in OPERATIONS if expected[name] == 200)
        assert (found, written) == (expected, 0)

    def test_anothers_run_or_record_gets_the_same_reply_as_a_missing_one(self, server):
        me, other = server.caller("me"), server.caller("other")
        with other.runtime() as rt:
            things = Things(rt, other)
            names = {name for name, (row, _) in OPERATIONS.items() if row[0] == OWN and not name.endswith("_worker")}
            hidden = [(f"/v1/operations/{name}", OPERATIONS[name][1](things)) for name in sorted(names)]
            id, run = things.record()["record"], things.looping()["run"]
        requests = [("POST", path, json.dumps(body), body.get("run") or body["record"]) for path, body in hidden]
        requests += [("GET", f"/v1/records/{id}{rest}", "", id) for rest in ("", "/entries")]
        requests += [("GET", f"/v1/runs/{run}/stream", "", run)]
        requests += [("POST", f"/v1/records/{id}/{action}", json.dumps(body), id) for action, body in ACTIONS.items()]
        for method, path, body, name in requests:
            missing = name[:-1] + "z"
            theirs, nobodys = (
                me.send(method, path.replace(name, it), body.replace(name, it)) for it in (name, missing)
            )
            assert (theirs.status, theirs.text.replace(name, missing)) == (404, nobodys.text), path

    def test_a_list_has_only_what_the_role_may_read(self, server):
        other = server.caller("other")
        other.post("/v1/operations/start", {"run": "r"} | LAUNCH)
        other.post("/v1/records", {"intent": "Pay"})
        seen = {}
        for role in ROLES:
            caller = server.caller(f"an-{role}", role)
            runs, records = caller.post("/v1/operations/list", {"limit": 10}), caller.get("/v1/records")
            seen[role] = (len(runs["runs"]), len(records["items"]))
        assert seen == {"agent": (0, 0), "worker": (1, 0), "approver": (1, 1), "auditor": (1, 1), "operator": (1, 1)}


ACTIONS = {
    "accept": {},
    "decline": {},
    "activate": {},
    "progress": {"note": "Half"},
    "tie": {"run": "r"},
    "completion": {"evidence": "Done"},
    "verdict": {"decision": "accept", "completion": 3},
    "amend": {"criteria": {"pages": 2}},
    "cancel": {"reason": "No need"},
    "keep": {},
    "reassign": {"performer": "agent"},
}

# For each state, named by its status first: the moves that lead there, and whose turn it then is. After that, what the
# principal, the performer and an operator who is no party may do. Nobody else may do anything.
SUBMIT, WORK = "bo:accept ada:activate bo:completion", "completion progress tie"
STATES = {
    "PROPOSED": ("", "bo", "amend cancel reassign", "accept decline", "cancel reassign"),
    "PROPOSED again": ("bo:accept ada:reassign:bo", "bo", "cancel reassign", "accept decline", "cancel reassign"),
    "ACCEPTED": ("bo:accept", "ada", "activate cancel reassign", "cancel", "cancel reassign"),
    "ACCEPTED asked": ("bo:accept bo:cancel", "ada", "activate cancel keep reassign", "", "cancel reassign"),
    "ACTIVE": ("bo:accept ada:activate", "bo", "cancel reassign", f"{WORK} cancel", "cancel reassign"),
    "ACTIVE asked": ("bo:accept ada:activate bo:cancel", "bo", "cancel keep reassign", WORK, "cancel reassign"),
    "ACTIVE revised": (f"{SUBMIT} ada:verdict:revise", "bo", "cancel reassign", f"{WORK} cancel", "cancel reassign"),
    "SUBMITTED": (SUBMIT, "ada", "verdict cancel", "", "cancel"),
    "FULFILLED": (f"{SUBMIT} ada:verdict", None, "", "", ""),
    "REJECTED": (f"{SUBMIT} ada:verdict:reject", None, "", "", ""),
    "DECLINED": ("bo:decline", None, "", "", ""),
    "CANCELLED": ("ada:cancel", None, "", "", ""),
    "EXPIRED": ("", None, "", "", ""),
}


def record_in(state, callers):
    """The path of a new record that `ada` has proposed to `bo`, and that has come to `state`."""
    status, declaration = state.split()[0], {"intent": "Write", "performer": "bo"}
    if status == "EXPIRED":
        declaration["deadline"] = (datetime.now(timezone.utc) + timedelta(seconds=1)).isoformat()
    path = "/v1/records/" + callers["ada"].post("/v1/records", declaration)["id"]
    for who, action, *choice in (move.split(":") for move in STATES[state][0].split()):
        # A third word takes the place of the body's first value.
        callers[who].post(f"{path}/{action}", ACTIONS[action] | dict(zip(ACTIONS[action], choice, strict=False)))
    eventually(lambda: callers["ada"].get(path)["status"] == status)
    return path


def offered(steps):
    return sorted(step["action"] for step in steps if step["method"] == "POST")


def rights_in(state):
    return dict(zip(("ada", "bo", "operator"), map(str.split, STATES[state][2:]), strict=True))


def body_for(caller, path, action):
    """A sound body for `action`, with a new run if it needs one."""
    if action in ("accept", "activate", "reassign"):
        return ACTIONS[action] | {"revision": caller.send("GET", path).json.get("revision")}
    if action != "tie":
        return ACTIONS[action]
    run = {"run": path.rpartition("/")[2]}
    caller.post("/v1/operations/start", run | LAUNCH)
    return run


@pytest.fixture
def callers(server):
    roles = {"ada": "agent", "bo": "agent"} | {role: role for role in ROLES if role != "operator"}
    return {name: server.caller(name, role) for name, role in roles.items()} | {"operator": server.operator}


class TestRecords:
    def test_the_tables_have_every_action_and_every_status(self, server):
        statuses = server.stranger.get("/openapi.json")["components"]["schemas"]["RecordStatus"]["enum"]
        assert {state.split()[0] for state in STATES} == set(statuses)
        assert paths_under(server, "/v1/records/{id}/") == set(ACTIONS)

    def test_each_party_is_offered_what_it_may_do_and_is_told_whose_turn_it_is_if_it_tries_more(self, callers):
        for state, (_, whose_turn, *_) in STATES.items():
            path = record_in(state, callers)
            for name, actions in rights_in(state).items():
                assert offered(callers[name].get(path)["next_steps"]) == sorted(actions), (state, name)
                for action in ACTIONS.keys() - actions:
                    refusal = callers[name].send("POST", f"{path}/{action}", ACTIONS[action])
                    why = (state, name, action, refusal.text)
                    assert refusal.status in (403, 409) and f"is {state.split()[0]}" in refusal["detail"], why
                    said = refusal["detail"].partition("the turn of its ")[2].split(", ")[1:2]
                    assert said == ([whose_turn] if whose_turn else []), why
                    assert offered(refusal["next_steps"]) == sorted(actions), why

    def test_an_outsider_is_offered_nothing_and_can_do_nothing(self, callers):
        outsiders = [("approver", 200, 403), ("auditor", 200, 403), ("agent", 404, 404), ("worker", 404, 404)]
        for state in STATES:
            path = record_in(state, callers)
            for name, read, act in outsiders:
                reply = callers[name].send("GET", path)
                assert (reply.status, reply["next_steps"]) == (read, []), (state, name)
                refusals = {callers[name].send("POST", f"{path}/{it}", ACTIONS[it]).status for it in ACTIONS}
                assert refusals == {act}, (state, name)

    def test_no_step_that_is_offered_is_refused(self, callers):
        for state in STATES:
            for name, actions in rights_in(state).items():
                for action in actions:
                    caller, path = callers[name], record_in(state, callers)
                    steps = {step["action"]: step for step in caller.get(path)["next_steps"]}
                    for step in steps.values():
                        if step["method"] == "GET":
                            caller.get(step["href"])
                    reply = caller.send("POST", steps[action]["href"], body_for(caller, path, action))
                    assert reply.status == 200, (state, name, action, reply.text)

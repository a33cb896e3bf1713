"""The server does what `/openapi.json` says, whatever it is sent."""

from collections import Counter

import hypothesis
import pytest
import schemathesis
from hypothesis import strategies
from hypothesis.configuration import set_hypothesis_home_dir
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi import checks

from stage import PATIENCE
from test_records import DELIVERY
from test_roles import OPERATIONS, STATES, Things, body_for, record_in, rights_in

EXAMPLES = 3
# Their replies need never end. `test_streams.py` and `test_events.py` read them.
FEEDS = {"GET /v1/runs/{id}/stream", "GET /v1/events"}
# The server would send requests to whatever host was made up.
NEVER_GENERATED = {"POST /v1/operations/add_webhook"}
CHECKS = [
    not_a_server_error,
    checks.status_code_conformance,
    checks.content_type_conformance,
    checks.response_headers_conformance,
    checks.response_schema_conformance,
]


class Api:
    """Sends requests with the operator's key, and checks each reply against the document."""

    def __init__(self, server, rt):
        self.server, self.things, self.statuses = server, Things(rt, server.operator), Counter()
        config = schemathesis.Config.from_dict({"generation": {"with-security-parameters": False}})
        self.schema = schemathesis.openapi.from_url(f"{server.url}/openapi.json", config=config)
        operations = [result.ok() for result in self.schema.get_all_operations()]
        assert {operation.label for operation in operations} >= FEEDS | NEVER_GENERATED
        self.operations = [operation for operation in operations if operation.label not in FEEDS]

    def check(self, case, caller=None):
        key = (caller or self.server.operator).key
        response = case.call(headers={"Authorization": f"Bearer {key}"}, timeout=PATIENCE)
        case.validate_response(response, checks=CHECKS)
        self.statuses[case.operation.label, response.status_code] += 1
        return response

    def send(self, method, path, caller=None, **parts):
        return self.check(self.schema[path][method].Case(**parts), caller)

    @property
    def succeeded(self):
        return {label for label, status in self.statuses if status < 300}


@pytest.fixture
def api(server):
    set_hypothesis_home_dir(server.stage.folder / "hypothesis")
    with server.operator.runtime() as rt:
        yield Api(server, rt)
    set_hypothesis_home_dir(None)


def fuzz(api, operation, mode, seeds):
    @hypothesis.settings(
        max_examples=EXAMPLES,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(operation.as_strategy(mode), strategies.booleans())
    def attempt(case, astray):
        # A made-up name finds nothing, so half of the requests are pointed at something that is there.
        for part in (case.path_parameters, case.body):
            if isinstance(part, dict) and not astray:
                part.update({name: seeds[name] for name in seeds.keys() & part.keys() if isinstance(part[name], str)})
        is_about_a_key = operation.path.endswith(("/replace_key", "/revoke_key")) and isinstance(case.body, dict)
        hypothesis.assume(not (is_about_a_key and case.body.get("name") == "operator"))
        api.check(case)

    attempt()


def test_no_generated_request_gets_a_server_error_or_a_reply_outside_the_document(api):
    contract = api.things.rt.records.publish(DELIVERY)["name"]
    api.server.caller(contract)
    for operation in api.operations:
        if operation.label in NEVER_GENERATED:
            continue
        record = api.things.record()["record"]
        seeds = api.things.looping() | {"id": record, "record": record, "name": contract, "performer": contract}
        fuzz(api, operation, GenerationMode.POSITIVE, seeds)
        # With only a name in its path, a request cannot be malformed.
        if operation.method == "post" or list(operation.query):
            fuzz(api, operation, GenerationMode.NEGATIVE, seeds)
    assert api.server.operator.post("/v1/operations/list_webhooks") == []
    statuses = {status for _, status in api.statuses}
    assert statuses >= {200, 201, 404, 409, 422} and 401 not in statuses
    assert len(api.succeeded) >= len(api.operations) / 2
    assert api.send("POST", "/v1/operations/verify", body={}).status_code == 200
    assert api.send("GET", "/v1/records", api.server.stranger).status_code == 401


def test_every_route_has_a_successful_reply_that_fits_the_document(api):
    server = api.server
    for name, (_, body) in OPERATIONS.items():
        api.send("POST", f"/v1/operations/{name}", body=body(api.things))

    callers = {name: server.caller(name) for name in ("ada", "bo", "agent")}
    for state in STATES:
        id = {"id": record_in(state, callers).rpartition("/")[2]}
        api.send("GET", "/v1/records/{id}", path_parameters=id)
        api.send("GET", "/v1/records/{id}/entries", path_parameters=id)
        for name, actions in rights_in(state).items():
            for action in actions:
                route = "/v1/records/{id}/" + action
                if f"POST {route}" not in api.succeeded:
                    path = record_in(state, callers)
                    id, body = {"id": path.rpartition("/")[2]}, body_for(callers[name], path, action)
                    api.send("POST", route, callers[name], path_parameters=id, body=body)

    api.send("POST", "/v1/contracts", body=DELIVERY)
    api.send("GET", "/v1/contracts")
    api.send("GET", "/v1/contracts/{name}", path_parameters={"name": "delivery"})
    work = {"intent": "Deliver", "contract": "delivery", "criteria": {"units": 100}}
    _, again = (api.send("POST", "/v1/records", body=work, headers={"Idempotency-Key": "k"}) for _ in range(2))
    assert again.headers["x-idempotency-replayed"] == ["true"]
    id = {"id": again.json()["id"]}
    judged = api.send("POST", "/v1/records/{id}/completion", path_parameters=id, body={"evidence": {"units": 1}})
    assert judged.json()["verdict"]["checks"]
    api.send("GET", "/v1/records", query={"limit": 100})
    api.send("GET", "/v1/seal")
    api.send("GET", "/v1/status")
    api.send("GET", "/v1/proofs/inclusion", query={"journal": "ledger", "seq": 0})
    api.send("GET", "/v1/proofs/consistency", query={"from": 1})
    assert api.succeeded == {operation.label for operation in api.operations}


def test_the_history_of_a_real_run_fits_the_document_at_every_entry(api):
    api.server.stage.run("shop.py", **api.server.operator.env)
    (run,) = (run["id"] for run in api.send("POST", "/v1/operations/list", body={"limit": 10}).json()["runs"])
    entries = api.send("POST", "/v1/operations/entries", body={"run": run, "from": 0, "limit": 100}).json()
    for seq in range(len(entries)):
        api.send("POST", "/v1/operations/describe", body={"run": run, "at": {"seq": seq}, "calls": 100})
    assert len(entries) > 10 and {status for _, status in api.statuses} == {200}

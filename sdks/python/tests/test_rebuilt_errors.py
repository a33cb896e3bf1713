"""An error is the same on a replay as at first, is still of use to its handler, and puts no secret on record."""

import asyncio
import contextlib
import dataclasses
import json
import subprocess
import sys
import threading
import traceback
import urllib.error
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import anthropic
import httpx
import openai
import pydantic
import pytest
import requests

import onceward as ow
from stage import Fuse, beside_a_worker, interrupted, only_wait, waits_of

TOKEN = "made-up-7f3a9c"


def caught(rt, call):
    """The error that `call` gave the agent when it executed, and when it was replayed."""
    seen, fuse = [], Fuse()

    @ow.agent
    def agent():
        try:
            call()
        except Exception as error:
            seen.append(error)
        fuse()

    interrupted(rt, "r", agent)
    rt.run("r", agent)
    assert len(seen) == 2
    return seen


def raised(function, *args):
    try:
        function(*args)
    except Exception as error:
        return error
    pytest.fail("it raised nothing")


def stored(rt):
    return str(rt.get("r").entries())


def chain(error):
    if error is None:
        return None
    return (
        type(error).__name__,
        str(error),
        error.__suppress_context__,
        chain(error.__cause__),
        chain(error.__context__),
    )


def look_up():
    try:
        try:
            return {}["plan"]
        except KeyError:
            return int("gold")
    except ValueError as error:
        raise LookupError("no plan") from error


def test_an_error_has_the_causes_that_it_would_have_without_onceward(rt):
    expected = chain(raised(look_up))
    assert list(map(chain, caught(rt, ow.step(look_up)))) == [expected, expected]


def test_an_error_that_the_agent_is_handling_comes_at_the_end_of_the_chain(rt):
    def handling(call):
        try:
            raise OSError("earlier")
        except OSError:
            call()

    expected = chain(raised(handling, look_up))
    assert "earlier" in str(expected)
    assert list(map(chain, caught(rt, lambda: handling(ow.step(look_up))))) == [expected, expected]


def test_the_first_execution_shows_where_the_error_and_its_cause_were_raised(rt):
    printed = "".join(traceback.format_exception(caught(rt, ow.step(look_up))[0]))
    assert 'return {}["plan"]' in printed and 'raise LookupError("no plan")' in printed


def test_a_failed_run_gives_its_causes_to_whoever_asks_later(rt):
    expected = chain(raised(rt.run, "r", ow.agent(look_up)))
    assert chain(raised(rt.get("r").result)) == expected


def test_causes_that_form_a_circle_are_kept(rt):
    def fail():
        one, other = ValueError("one"), KeyError("other")
        one.__cause__, other.__cause__ = other, one
        raise one

    for error in caught(rt, ow.step(fail)):
        assert isinstance(error.__cause__, KeyError) and error.__cause__.__cause__ is error


def test_a_cause_from_a_library_that_the_replay_has_not_imported_does_not_stop_the_run(stage):
    (stage.folder / "wire.py").write_text("class Down(ConnectionError): pass\n")
    program = """
        @ow.step
        def fetch():
            import wire
            raise RuntimeError("failed") from wire.Down("no route")

        @ow.agent
        def agent():
            try:
                fetch()
            except RuntimeError as error:
                cause = error.__cause__
                world.note("seen", [type(cause).__name__, str(cause), isinstance(cause, ConnectionError)])
            world.die_the_first_time()

        world.tell(ow.Runtime().run, "r", agent)
    """
    assert [stage.run(program), stage.run(program)] == [None, {"result": None}]
    assert stage.notes("seen") == [["Down", "no route", True]] * 2


class Busy(BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = json.dumps({"error": {"code": "slow_down", "key": self.headers["Authorization"]}}).encode()
        self.send_response(429)
        for header in ("Retry-After: 7", "Set-Cookie: sid=made-up-cookie", "Content-Type: application/json"):
            self.send_header(*header.split(": "))
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def busy():
    with ThreadingHTTPServer(("127.0.0.1", 0), Busy) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


HEADERS = {"Authorization": f"Bearer {TOKEN}", "Cookie": "sid=made-up-jar"}
QUERY = {"user": "made-up-user"}


def by_model_client(package):
    def ask(url):
        options = {"api_key": TOKEN, "base_url": url, "max_retries": 0}
        with package(**options, default_headers=HEADERS, default_query=QUERY) as client:
            client.models.list()

    return ask


@pytest.mark.parametrize(
    "fetch",
    [
        lambda url: httpx.get(url, params=QUERY, headers=HEADERS, trust_env=False).raise_for_status(),
        lambda url: requests.get(url, params=QUERY, headers=HEADERS, proxies={"http": ""}).raise_for_status(),
        by_model_client(openai.OpenAI),
        by_model_client(anthropic.Anthropic),
    ],
    ids=["httpx", "requests", "openai", "anthropic"],
)
def test_an_http_error_keeps_its_response_and_none_of_the_requests_secrets(rt, busy, fetch):
    for error in caught(rt, ow.step(name="fetch")(lambda: fetch(busy))):
        response = error.response
        assert (response.status_code, response.headers["retry-after"]) == (429, "7")
        assert response.json()["error"]["code"] == "slow_down"
        assert error.request.method == "GET" and str(error.request.url).startswith(busy)
    assert "slow_down" in (record := stored(rt)) and "made-up" not in record


def test_an_http_error_that_fails_its_run_still_has_its_response(rt, busy):
    fetch = ow.step(name="fetch")(lambda: httpx.get(busy, trust_env=False).raise_for_status())
    raised(rt.run, "r", ow.agent(name="a")(lambda: fetch()))
    assert raised(rt.get("r").result).response.json()["error"]["code"] == "slow_down"


def test_urllibs_error_can_still_be_read_as_a_response(rt, busy):
    @ow.step(ignore="headers")
    def fetch(headers):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        opener.open(urllib.request.Request(f"{busy}/?user=made-up-user", headers=headers))

    for error in caught(rt, lambda: fetch(HEADERS)):
        with error:
            assert isinstance(error, urllib.error.HTTPError)
            assert (error.code, error.status, error.headers["Retry-After"]) == (429, 429, "7")
            assert json.load(error)["error"]["code"] == "slow_down"
    assert "slow_down" in (record := stored(rt)) and "made-up" not in record


def test_a_failed_connection_keeps_its_reason_and_not_its_query(rt):
    with ThreadingHTTPServer(("127.0.0.1", 0), Busy, bind_and_activate=False) as deaf:
        deaf.server_bind()
        url = f"http://127.0.0.1:{deaf.server_port}/orders"
        errors = caught(rt, ow.step(name="fetch")(lambda: requests.get(url, params=QUERY, proxies={"http": ""})))
    assert [type(error.args[0].reason).__name__ for error in errors] == ["NewConnectionError"] * 2
    assert "/orders" in (record := stored(rt)) and "made-up" not in record


class Order(pydantic.BaseModel):
    cents: int = pydantic.Field(gt=0)
    code: str

    @pydantic.field_validator("code")
    @classmethod
    def known(cls, code):
        raise ValueError("it is not known")


def test_a_validation_error_keeps_the_context_of_each_problem(rt):
    def parse():
        Order(cents=-1, code="x")

    words = str(raised(parse))
    for error in caught(rt, ow.step(parse)):
        cents, code = error.errors()
        assert cents["ctx"] == {"gt": 0} and repr(code["ctx"]["error"]) == "ValueError('it is not known')"
        assert str(error) == words


class Dropped(Exception):
    def __init__(self):
        self.status, self.lock = 503, threading.Lock()


def drop():
    raise Dropped


@pytest.mark.parametrize(
    "use",
    [lambda it: getattr(it.lock, "locked", None), lambda it: bool(getattr(it, "lock", None)), lambda it: f"{it.lock}"],
)
def test_to_use_a_part_that_was_not_kept_stops_the_run_whatever_the_agent_catches(rt, use):
    branches = []

    def agent_that(use):
        def agent():
            try:
                ow.step(drop)()
            except Dropped as error:
                try:
                    return use(error)
                except Exception:
                    branches.append("wrong")

        return ow.agent(agent)

    with pytest.raises(ow.Invalid, match=r"Dropped\.lock was a _thread\.lock.*inside its step"):
        rt.run("r", agent_that(use))
    assert not branches
    assert rt.run("r", agent_that(lambda error: [error.status, "not recorded" in repr(vars(error))])) == [503, True]


def test_an_error_with_a_part_that_was_not_kept_can_fail_its_run(rt):
    assert raised(rt.run, "r", ow.agent(name="a")(lambda: ow.step(drop)())).status == 503
    assert rt.get("r").status == "failed"


class Settings(pydantic.BaseModel):
    port: int


@dataclasses.dataclass
class Account:
    name: str
    password: str = dataclasses.field(repr=False)


class Gateway:
    def __init__(self):
        self.api_key, self.refusal = TOKEN, "card_declined"


def fail(error):
    raise error


def noted(secret):
    error = ValueError("no")
    error.__notes__ = [f"while using {secret}"]
    raise error


def caused(secret):
    raise RuntimeError("no") from ValueError(secret)


def wrapped(secret):
    try:
        Settings.model_validate_json(secret)
    except pydantic.ValidationError as error:
        raise RuntimeError(f"bad settings: {error}") from error


LEAKS = {
    "attribute": (f'{{"api_key": "{TOKEN}",}}', json.loads),
    "command": (TOKEN, lambda it: subprocess.run([sys.executable, "-Sc", "1/0", it], check=True, capture_output=True)),
    "bytes": (TOKEN.encode() + b"\xff", bytes.decode),
    "note": (TOKEN, noted),
    "cause": (TOKEN, caused),
    "part": ("user:madeupword", lambda it: {}[it.partition(":")[2]]),
    "shortened input": (json.dumps({"port": f"{TOKEN} " * 20}), wrapped),
    "whole input": ({"password": "madeupword"}, Settings.model_validate),
    "path": (TOKEN, lambda it: open(f"/no/such/{it}")),  # noqa: SIM115
    "client": (Gateway(), lambda it: fail(PermissionError(f"{it.api_key} is revoked"))),
    "library's client": (httpx.Client(headers=HEADERS), lambda it: fail(OSError(it.headers["Authorization"]))),
}


@pytest.mark.parametrize("route", LEAKS)
def test_an_ignored_argument_does_not_reach_the_record_by_way_of_an_error(rt, route):
    secret, use = LEAKS[route]
    kind = type(raised(use, secret))
    step = ow.step(name="use", ignore="secret")(lambda secret: use(secret))
    first, replay = caught(rt, lambda: step(secret))
    assert isinstance(first, kind) and chain(first) == chain(replay)
    # The journal shows bytes in base64, and so they are looked for in what it gave back.
    record = stored(rt) + repr(replay)
    assert "***" in record and "made-up" not in record and "madeup" not in record and "7f3a9c" not in record


def test_a_secret_field_does_not_reach_the_record_by_way_of_an_error(rt):
    step = ow.step(name="log_in")(lambda account: fail(OSError(f"{account.name}:{account.password}", account)))
    for error in caught(rt, lambda: step(Account("ada-1815", TOKEN))):
        assert error.args == ("ada-1815:***", Account("ada-1815", "***"))
    assert TOKEN not in stored(rt)


def test_the_words_that_an_agent_branches_on_are_not_masked(rt):
    step = ow.step(name="charge", ignore="gateway")(lambda gateway, order: fail(OSError(gateway.refusal, order)))
    for error in caught(rt, lambda: step(Gateway(), "order-1042")):
        assert error.args == ("card_declined", "order-1042")


def test_an_effects_doubt_and_its_lookups_log_do_not_show_an_ignored_argument(rt, caplog):
    @ow.effect(ignore="token", retries=1, backoff=0, lookup=lambda key, token: int(token))
    def pay(token):
        raise OSError(f"{token} was refused")

    (doubt,) = waits_of(rt, "r", ow.agent(name="a")(lambda: pay(TOKEN)))
    assert "invalid literal" in caplog.text and "*** was refused" in (record := stored(rt))
    assert TOKEN not in caplog.text + record + str(doubt)


def test_an_agents_own_failure_does_not_put_its_ignored_argument_on_record(rt):
    @ow.agent(ignore="config")
    async def agent(config):
        await asyncio.sleep(0)
        return json.loads(config)

    with pytest.raises(json.JSONDecodeError):
        rt.run("r", agent, f'{{"key": "{TOKEN}",}}')
    assert "JSONDecodeError" in (record := stored(rt)) and TOKEN not in record


def test_the_reason_why_a_worker_holds_a_run_does_not_show_a_dependency(rt):
    agent = ow.agent(name="a", ignore="token")(lambda token: sys.exit(f"bad {token}"))
    held = beside_a_worker(rt, lambda: only_wait(rt.start("r", agent), "held"), agent, dependencies={"token": TOKEN})
    assert "bad ***" in held.detail["reason"]


class Refused(Exception):
    def __init__(self, code, body):
        super().__init__(code)
        self.code, self.body = code, body


def test_an_error_is_not_rewritten_for_sharing_words_with_ignored_data(rt):
    body = {"error": "user_not_found", "sku": "SKU-10001", "hint": "gpt-4o-mini is overloaded; give 'amount'"}
    charge = ow.step(name="charge", ignore=["options", "history", "prompt"])(
        lambda options, history, prompt: fail(Refused("already_paid", body))
    )
    options = {"mark_as": "paid", "log": "error", "retry_on": ["overloaded"], "SKU-10001": 0, "model": "gpt-4o-mini"}
    for error in caught(rt, lambda: charge(options, [{"role": "user"}], "Decide on the amount that we owe")):
        assert (error.code, error.body) == ("already_paid", body)


@pytest.mark.parametrize("use", [lambda it: it == "a", lambda it: it in {"a"}, ow.effect(name="refund")(lambda it: 1)])
@pytest.mark.parametrize("place", ["attribute", "response"])
def test_an_agent_may_show_a_masked_part_of_an_error_and_cannot_act_on_it(rt, use, place):
    shown = []

    @ow.step(ignore="memory")
    def charge(memory):
        body = {"code": "duplicate", "charge": memory["last"]}
        raise Refused("no", body if place == "attribute" else httpx.Response(409, json=body))

    @ow.agent
    def agent():
        try:
            charge({"last": "ch_3Nx81Kq7"})
        except Refused as error:
            body = error.body if place == "attribute" else error.body.json()
            shown.append(f"{body['code']} {body['charge']}")
            with contextlib.suppress(Exception):
                use(body["charge"])

    with pytest.raises(ow.Invalid, match="was masked"):
        rt.run("r", agent)
    assert shown == ["duplicate ***"]


@pytest.mark.parametrize("given", [["-p", TOKEN], {"pw": "madeupword"}, {"deep": [{"any": TOKEN}]}])
def test_a_secret_inside_ignored_data_is_masked(rt, given):
    step = ow.step(name="use", ignore="options")(lambda options: fail(OSError(f"cannot use {options}")))
    caught(rt, lambda: step(given))
    assert "cannot use" in (record := stored(rt)) and "made" not in record
